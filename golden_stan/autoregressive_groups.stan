// count ~ zBase + ar1(0 + visit | patient)
// Family: negbinomial; log link for mu
//
// Likelihood:
//   count[i] ~ neg_binomial_2(mean = mu[i], shape = shape)   [variance = mean + mean^2 / shape]
// Predictors:
//   log(mu[i]) = Intercept + b_zBase * (zBase[i] - mean(zBase))
//       + r_patient[patient[i], visit1] * visit1[i] + r_patient[patient[i], visit2] * visit2[i]
//       + r_patient[patient[i], visit3] * visit3[i] + r_patient[patient[i], visit4] * visit4[i]
// Terms:
//   r_patient[j] ~ multi_normal(mean = 0, covariance = Sigma_patient)
//       [for each level j of patient; elements: visit1, visit2, visit3, visit4]
//   Sigma_patient = sd_patient^2 * Omega_patient
//   Omega_patient[k, l] = rho_patient^d   [d is the number of time steps between k and l]
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale_log)
//       [default; at the mean of the predictors]
//   b_zBase ~ flat   [default]
//   sd_patient ~ student_t(df = 3, location = 0, scale = prior_scale_log), lower bound = 0
//       [default; shared by all coefficients]
//   rho_patient ~ uniform(min = -1, max = 1), lower bound = -1, upper bound = 1
//       [default; correlation of adjacent coefficients]
//   shape ~ inv_gamma(shape = 0.4, scale = 0.3), lower bound = 0
//       [default; inverse overdispersion]
// Data:
//   visit1   [covariate visit1]
//   visit2   [covariate visit2]
//   visit3   [covariate visit3]
//   visit4   [covariate visit4]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - ar1(0 + visit | patient) is partially centered: each level is standardized by its
//     approximate mean and sd, conditional on the other parameters. The centering weights are data
//     and do not affect the posterior.
//   - The log likelihood is expanded into terms. Rows with identical inputs to a term are
//     aggregated, and constant terms are dropped.
functions {
  // The Cholesky factor of the correlations of a Markov chain, given those between adjacent
  // elements.
  matrix markov_cholesky(vector steps) {
    int n = rows(steps) + 1;
    matrix[n, n] upper_factor = rep_matrix(0, n, n);
    upper_factor[1, 1] = 1;
    for (i in 2:n) {
      upper_factor[1:(i - 1), i] = steps[i - 1] * upper_factor[1:(i - 1), i - 1];
      upper_factor[i, i] = sqrt(1 - square(steps[i - 1]));
    }
    return upper_factor';
  }

  // log(Gamma(a + n) / (Gamma(a) * a^n)), by Stirling's series where a is large.
  real log_rising_ratio(real a, real n) {
    if (a > 1e+100) {
      return 0;
    }
    if (a > 100) {
      real total = a + n;
      return (total - 0.5) * log1p(n / a) - n
          + ((inv(total) - inv(a)) / 12 - (pow(total, -3) - pow(a, -3)) / 360);
    }
    if (n == 0) {
      return 0;
    }
    return lgamma(a + n) - lgamma(a) - n * log(a);
  }

  // Partial centering: maps the sampled values to coefficients S u, where S S' is their prior
  // covariance and u ~ std_normal(). With C C' = I + S' information S, u = C'^-1 (C^-1 S' score +
  // sampled values). This is a bijection for any information and score, which affect only the
  // speed. The last result is the log prior density with the log-Jacobian.
  matrix partially_center(real Intercept, real b_zBase, matrix scale, vector z1, vector z2,
        vector z3, vector z4, data array[,] vector information, data array[] vector score_base,
        data array[] matrix score_per_b) {
    int N_levels = rows(z1);
    real scale11 = scale[1, 1];
    vector[2] coefficients = [Intercept, b_zBase]';
    real scale21 = scale[2, 1];
    real scale31 = scale[3, 1];
    real scale41 = scale[4, 1];
    real scale44 = scale[4, 4];
    real scale22 = scale[2, 2];
    real scale32 = scale[3, 2];
    real scale42 = scale[4, 2];
    real scale33 = scale[3, 3];
    real scale43 = scale[4, 3];
    vector[N_levels] score1 = score_base[1] - score_per_b[1] * coefficients;
    vector[N_levels] score2 = score_base[2] - score_per_b[2] * coefficients;
    vector[N_levels] score3 = score_base[3] - score_per_b[3] * coefficients;
    vector[N_levels] score4 = score_base[4] - score_per_b[4] * coefficients;
    // Cholesky factor of the conditional precision
    vector[N_levels] chol_precision11 =
        sqrt(1 + (square(scale11) * information[1][1]
            + 2 * (scale21 * scale11) * information[2][1] + square(scale21) * information[2][2]
            + 2 * (scale31 * scale11) * information[3][1]
            + 2 * (scale31 * scale21) * information[3][2] + square(scale31) * information[3][3]
            + 2 * (scale41 * scale11) * information[4][1]
            + 2 * (scale41 * scale21) * information[4][2]
            + 2 * (scale41 * scale31) * information[4][3] + square(scale41) * information[4][4]));
    vector[N_levels] whitened_mean1 =
        (scale11 * score1 + scale21 * score2 + scale31 * score3 + scale41 * score4)
        ./ chol_precision11;
    vector[N_levels] chol_precision41 =
        (scale44 * scale11 * information[4][1] + scale44 * scale21 * information[4][2]
          + scale44 * scale31 * information[4][3] + scale44 * scale41 * information[4][4])
        ./ chol_precision11;
    vector[N_levels] chol_precision21 =
        (scale22 * scale11 * information[2][1] + scale22 * scale21 * information[2][2]
          + scale32 * scale11 * information[3][1]
          + (scale32 * scale21 + scale22 * scale31) * information[3][2]
          + scale32 * scale31 * information[3][3] + scale42 * scale11 * information[4][1]
          + (scale42 * scale21 + scale22 * scale41) * information[4][2]
          + (scale42 * scale31 + scale32 * scale41) * information[4][3]
          + scale42 * scale41 * information[4][4]) ./ chol_precision11;
    vector[N_levels] chol_precision22 =
        sqrt(1 + (square(scale22) * information[2][2]
            + 2 * (scale32 * scale22) * information[3][2] + square(scale32) * information[3][3]
            + 2 * (scale42 * scale22) * information[4][2]
            + 2 * (scale42 * scale32) * information[4][3] + square(scale42) * information[4][4])
          - square(chol_precision21));
    vector[N_levels] chol_precision42 =
        (scale44 * scale22 * information[4][2] + scale44 * scale32 * information[4][3]
          + scale44 * scale42 * information[4][4] - chol_precision41 .* chol_precision21)
        ./ chol_precision22;
    vector[N_levels] whitened_mean2 =
        (scale22 * score2 + scale32 * score3 + scale42 * score4
          - chol_precision21 .* whitened_mean1) ./ chol_precision22;
    vector[N_levels] chol_precision31 =
        (scale33 * scale11 * information[3][1] + scale33 * scale21 * information[3][2]
          + scale33 * scale31 * information[3][3] + scale43 * scale11 * information[4][1]
          + scale43 * scale21 * information[4][2]
          + (scale43 * scale31 + scale33 * scale41) * information[4][3]
          + scale43 * scale41 * information[4][4]) ./ chol_precision11;
    vector[N_levels] chol_precision32 =
        (scale33 * scale22 * information[3][2] + scale33 * scale32 * information[3][3]
          + scale43 * scale22 * information[4][2]
          + (scale43 * scale32 + scale33 * scale42) * information[4][3]
          + scale43 * scale42 * information[4][4] - chol_precision31 .* chol_precision21)
        ./ chol_precision22;
    vector[N_levels] chol_precision33 =
        sqrt(1 + (square(scale33) * information[3][3]
            + 2 * (scale43 * scale33) * information[4][3] + square(scale43) * information[4][4])
          - (square(chol_precision31) + square(chol_precision32)));
    vector[N_levels] chol_precision43 =
        (scale44 * scale33 * information[4][3] + scale44 * scale43 * information[4][4]
          - (chol_precision41 .* chol_precision31 + chol_precision42 .* chol_precision32))
        ./ chol_precision33;
    vector[N_levels] whitened_mean3 =
        (scale33 * score3 + scale43 * score4
          - (chol_precision31 .* whitened_mean1 + chol_precision32 .* whitened_mean2))
        ./ chol_precision33;
    vector[N_levels] chol_precision44 =
        sqrt(1 + square(scale44) * information[4][4]
          - (square(chol_precision41) + square(chol_precision42) + square(chol_precision43)));
    vector[N_levels] whitened_mean4 =
        (scale44 * score4 - (chol_precision41 .* whitened_mean1
            + chol_precision42 .* whitened_mean2 + chol_precision43 .* whitened_mean3))
        ./ chol_precision44;
    vector[N_levels] u4 = (whitened_mean4 + z4) ./ chol_precision44;
    vector[N_levels] u3 = (whitened_mean3 + z3 - chol_precision43 .* u4) ./ chol_precision33;
    vector[N_levels] u2 = (whitened_mean2 + z2
          - (chol_precision42 .* u4 + chol_precision32 .* u3)) ./ chol_precision22;
    // standardized effects
    vector[N_levels] u1 = (whitened_mean1 + z1
          - (chol_precision41 .* u4 + chol_precision31 .* u3 + chol_precision21 .* u2))
        ./ chol_precision11;
    vector[N_levels] r_visit1 = scale11 * u1;
    vector[N_levels] r_visit2 = scale21 * u1 + scale22 * u2;
    vector[N_levels] r_visit3 = scale31 * u1 + scale32 * u2 + scale33 * u3;
    vector[N_levels] r_visit4 = scale41 * u1 + scale42 * u2 + scale43 * u3 + scale44 * u4;
    real log_density = -0.5 * dot_self(u1) - 0.5 * dot_self(u2) - 0.5 * dot_self(u3)
        - 0.5 * dot_self(u4) - sum(log(chol_precision11 .* chol_precision22 .* chol_precision33
            .* chol_precision44));
    matrix[N_levels, 5] result;
    result[:, 1] = r_visit1;
    result[:, 2] = r_visit2;
    result[:, 3] = r_visit3;
    result[:, 4] = r_visit4;
    result[1, 5] = log_density;
    return result;
  }

  // Adds the negbinomial log likelihood, up to a constant. The log likelihood is expanded into
  // terms. Rows with identical inputs to a term are aggregated, and constant terms are dropped.
  void negbinomial_likelihood_lp(vector log_mu, real shape, array[] int count,
        data vector n_rows_count, data vector n_rows_log_mu, data vector sum_count_log_mu) {
    int N_log_mu = rows(log_mu);
    int N_count = size(count);
    vector[N_log_mu] log1p_exp_log_mu = log1p_exp(log_mu - log(shape));
    for (n in 1:N_count) {
      target += n_rows_count[n] * log_rising_ratio(shape, count[n]);
    }
    target += dot_product(sum_count_log_mu, log_mu)
        - dot_product(sum_count_log_mu, log1p_exp_log_mu)
        - shape * dot_product(n_rows_log_mu, log1p_exp_log_mu);
  }
}
data {
  int<lower=0> N_patient;  // levels of patient
  int<lower=0> N_log_mu;  // rows with the same log_mu
  int<lower=0> N_count;  // rows with the same count

  // ar1(0 + visit | patient)
  // approximate Fisher information about each level's effects
  array[4, 4] vector[N_patient] information_patient;
  // approximate score, with the other parameters at 0
  array[4] vector[N_patient] score_patient_base;
  array[4] matrix[N_patient, 2] score_patient_per_b;  // decrease of the score per unit of b

  // rows with the same log_mu
  vector[N_log_mu] zBase_centered;  // covariate zBase, minus its mean
  array[N_log_mu] int<lower=1, upper=N_patient> patient;  // level of patient
  vector[N_log_mu] visit1;  // covariate visit1
  vector[N_log_mu] visit2;  // covariate visit2
  vector[N_log_mu] visit3;  // covariate visit3
  vector[N_log_mu] visit4;  // covariate visit4
  vector[N_log_mu] n_rows_log_mu;  // number of rows in each group
  vector[N_log_mu] sum_count_log_mu;  // sum of count in each group

  // rows with the same count
  array[N_count] int<lower=0> count;  // response count
  vector[N_count] n_rows_count;  // number of rows in each group

  // population-level effects
  real mean_zBase;  // mean of zBase

  // constants of the default priors
  real prior_location;  // median of log(count)
  real<lower=0> prior_scale_log;  // MAD of log(count), at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  real Intercept;  // at the mean of the predictors
  real b_zBase;

  // ar1(0 + visit | patient)
  real<lower=0> sd_patient;  // shared by all coefficients
  real<lower=-1, upper=1> rho_patient;  // correlation of adjacent coefficients
  vector[N_patient] z1_patient;  // partially centered
  vector[N_patient] z2_patient;  // partially centered
  vector[N_patient] z3_patient;  // partially centered
  vector[N_patient] z4_patient;  // partially centered

  // distributional parameters
  real<lower=0> shape;  // inverse overdispersion
}
model {
  // ar1(0 + visit | patient)
  // Cholesky factor of the covariance
  matrix[4, 4] scale_patient = sd_patient * markov_cholesky(rep_vector(rho_patient, 3));
  // columns: r_patient_visit1, r_patient_visit2, r_patient_visit3, r_patient_visit4, log_density
  // (row 1)
  matrix[N_patient, 5] effects_patient =
      partially_center(Intercept, b_zBase, scale_patient, z1_patient, z2_patient, z3_patient,
        z4_patient, information_patient, score_patient_base, score_patient_per_b);

  vector[N_log_mu] log_mu = Intercept + b_zBase * zBase_centered
      + effects_patient[patient, 1] .* visit1 + effects_patient[patient, 2] .* visit2
      + effects_patient[patient, 3] .* visit3 + effects_patient[patient, 4] .* visit4;

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale_log);  // default
  sd_patient ~ student_t(3, 0, prior_scale_log);  // default
  rho_patient ~ uniform(-1, 1);  // default
  shape ~ inv_gamma(0.4, 0.3);  // default

  // ar1(0 + visit | patient)
  target += effects_patient[1, 5];  // normal prior, with the Jacobian of the partial centering

  // likelihood
  // negbinomial likelihood of count
  negbinomial_likelihood_lp(log_mu, shape, count, n_rows_count, n_rows_log_mu, sum_count_log_mu);
}
generated quantities {
  // population-level effects
  real b_Intercept = Intercept - b_zBase * mean_zBase;  // intercept with all predictors at 0

  // computed only if recover == 1
  matrix[recover ? N_patient : 0, 4] r_patient;  // columns: visit1, visit2, visit3, visit4
  if (recover) {
    // ar1(0 + visit | patient)
    // Cholesky factor of the covariance
    matrix[4, 4] scale_patient = sd_patient * markov_cholesky(rep_vector(rho_patient, 3));
    // columns: r_patient_visit1, r_patient_visit2, r_patient_visit3, r_patient_visit4, log_density
    // (row 1)
    matrix[N_patient, 5] effects_patient =
        partially_center(Intercept, b_zBase, scale_patient, z1_patient, z2_patient, z3_patient,
          z4_patient, information_patient, score_patient_base, score_patient_per_b);
    r_patient = effects_patient[:, 1:4];
  }
}
