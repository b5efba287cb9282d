// count ~ zAge + zBase * Trt + (1 | patient) + (1 | obs)
// Family: poisson; log link for mu
//
// Likelihood:
//   count[i] ~ poisson(mean = mu[i])
// Predictors:
//   log(mu[i]) = Intercept + X_centered[i]' b + r_patient[patient[i]] + r_obs[obs[i]]
// Terms:
//   r_patient[j] ~ normal(mean = 0, sd = sd_patient)   [for each level j of patient]
//   r_obs[j] ~ normal(mean = 0, sd = sd_obs)   [for each level j of obs]
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale_log)
//       [default; at the mean of the predictors]
//   b ~ flat   [default; zAge, zBase, Trt1, zBase:Trt1]
//   sd_patient, sd_obs ~ student_t(df = 3, location = 0, scale = prior_scale_log),
//       lower bound = 0   [default]
// Data:
//   X_centered   [design columns, each minus its mean: zAge, zBase, Trt1, zBase:Trt1]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - The population-level coefficients are whitened by a fixed linear map, so they are nearly
//     uncorrelated; their priors apply on the original scale.
//   - (1 | patient) is partially centered: each level is standardized by its approximate mean and
//     sd, conditional on the other parameters. The centering weights are data and do not affect
//     the posterior.
//   - (1 | obs) is partially centered: each level is standardized by its approximate mean and sd,
//     conditional on the other parameters. The centering weights are data and do not affect the
//     posterior.
//   - The log likelihood is expanded into terms. Rows with identical inputs to a term are
//     aggregated, and constant terms are dropped.
functions {
  // Partial centering: maps the sampled values to coefficients S u, where S S' is their prior
  // covariance and u ~ std_normal(). With C C' = I + S' information S, u = C'^-1 (C^-1 S' score +
  // sampled values). This is a bijection for any information and score, which affect only the
  // speed. The last result is the log prior density with the log-Jacobian.
  matrix partially_center(vector b_with_intercept, real sd, vector z, data vector information,
        data vector score_base, data matrix score_per_b) {
    int N_levels = rows(z);
    vector[N_levels] score = score_base - score_per_b * b_with_intercept;
    // ratio of prior sd to conditional sd
    vector[N_levels] chol_precision = sqrt(1 + rep_vector(square(sd), N_levels) .* information);
    vector[N_levels] whitened_mean = sd * score ./ chol_precision;
    vector[N_levels] u = (whitened_mean + z) ./ chol_precision;  // standardized effects
    vector[N_levels] r = sd * u;
    real log_density = -0.5 * dot_self(u) - sum(log(chol_precision));
    matrix[N_levels, 2] result;
    result[:, 1] = r;
    result[1, 2] = log_density;
    return result;
  }

  // As partially_center, for other arguments.
  matrix partially_center_2(vector b_with_intercept, vector r_patient, real sd, vector z,
        data vector information, array[] int patient_of_obs, data vector score_base,
        data matrix score_per_b, data vector score_per_r_patient) {
    int N_levels = rows(z);
    vector[N_levels] score = score_base - score_per_b * b_with_intercept
        - score_per_r_patient .* r_patient[patient_of_obs];
    // ratio of prior sd to conditional sd
    vector[N_levels] chol_precision = sqrt(1 + rep_vector(square(sd), N_levels) .* information);
    vector[N_levels] whitened_mean = sd * score ./ chol_precision;
    vector[N_levels] u = (whitened_mean + z) ./ chol_precision;  // standardized effects
    vector[N_levels] r = sd * u;
    real log_density = -0.5 * dot_self(u) - sum(log(chol_precision));
    matrix[N_levels, 2] result;
    result[:, 1] = r;
    result[1, 2] = log_density;
    return result;
  }

  // Adds the poisson log likelihood, up to a constant. The log likelihood is expanded into terms.
  // Rows with identical inputs to a term are aggregated, and constant terms are dropped.
  void poisson_likelihood_lp(vector log_mu, data vector n_rows_log_mu,
        data vector sum_count_log_mu) {
    target += dot_product(sum_count_log_mu, log_mu) - dot_product(n_rows_log_mu, exp(log_mu));
  }
}
data {
  int<lower=0> N_patient;  // levels of patient
  int<lower=0> N_obs;  // levels of obs
  int<lower=0> N_log_mu;  // rows with the same log_mu

  // population-level effects
  vector[5] b_center;  // approximate posterior mean of Intercept, b
  matrix[5, 5] L_b;  // Cholesky factor of their approximate covariance
  vector[4] means_X;  // means of the design matrix's columns

  // (1 | patient)
  // approximate Fisher information about each level's effects
  vector[N_patient] information_patient;
  vector[N_patient] score_patient_base;  // approximate score, with the other parameters at 0
  matrix[N_patient, 5] score_patient_per_b;  // decrease of the score per unit of b

  // (1 | obs)
  vector[N_obs] information_obs;  // approximate Fisher information about each level's effects
  // level of patient that contains each level of obs
  array[N_obs] int<lower=1, upper=N_patient> patient_of_obs;
  vector[N_obs] score_obs_base;  // approximate score, with the other parameters at 0
  matrix[N_obs, 5] score_obs_per_b;  // decrease of the score per unit of b
  vector[N_obs] score_obs_per_r_patient;  // decrease of the score per unit of r_patient

  // rows with the same log_mu
  matrix[N_log_mu, 5] X;  // design matrix: 1, zAge, zBase, Trt1, zBase:Trt1
  array[N_log_mu] int<lower=1, upper=N_patient> patient;  // level of patient
  array[N_log_mu] int<lower=1, upper=N_obs> obs;  // level of obs
  vector[N_log_mu] n_rows_log_mu;  // number of rows in each group
  vector[N_log_mu] sum_count_log_mu;  // sum of count in each group

  // constants of the default priors
  real prior_location;  // median of log(count)
  real<lower=0> prior_scale_log;  // MAD of log(count), at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  vector[5] b_whitened;  // whitened Intercept, b

  // (1 | patient)
  real<lower=0> sd_patient;
  vector[N_patient] z_patient;  // partially centered

  // (1 | obs)
  real<lower=0> sd_obs;
  vector[N_obs] z_obs;  // partially centered
}
transformed parameters {
  // population-level effects
  vector[5] b_with_intercept = b_center + L_b * b_whitened;  // Intercept, b
  real Intercept = b_with_intercept[1];  // at the mean of the predictors
}
model {
  // (1 | patient)
  // columns: r_patient, log_density (row 1)
  matrix[N_patient, 2] effects_patient =
      partially_center(b_with_intercept, sd_patient, z_patient, information_patient,
        score_patient_base, score_patient_per_b);
  vector[N_patient] r_patient = effects_patient[:, 1];

  // (1 | obs)
  // columns: r_obs, log_density (row 1)
  matrix[N_obs, 2] effects_obs = partially_center_2(b_with_intercept, r_patient, sd_obs, z_obs,
        information_obs, patient_of_obs, score_obs_base, score_obs_per_b, score_obs_per_r_patient);

  vector[N_log_mu] log_mu = X * b_with_intercept + effects_patient[patient, 1]
      + effects_obs[obs, 1];

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale_log);  // default
  sd_patient ~ student_t(3, 0, prior_scale_log);  // default
  sd_obs ~ student_t(3, 0, prior_scale_log);  // default

  // (1 | patient)
  target += effects_patient[1, 2];  // normal prior, with the Jacobian of the partial centering

  // (1 | obs)
  target += effects_obs[1, 2];  // normal prior, with the Jacobian of the partial centering

  // likelihood
  poisson_likelihood_lp(log_mu, n_rows_log_mu, sum_count_log_mu);  // poisson likelihood of count
}
generated quantities {
  // population-level effects
  vector[4] b = b_with_intercept[2:5];  // zAge, zBase, Trt1, zBase:Trt1
  real b_Intercept = Intercept - dot_product(means_X, b);  // intercept with all predictors at 0

  // computed only if recover == 1
  vector[recover ? N_patient : 0] r_patient;
  vector[recover ? N_obs : 0] r_obs;
  if (recover) {
    // (1 | patient)
    // columns: r_patient, log_density (row 1)
    matrix[N_patient, 2] effects_patient =
        partially_center(b_with_intercept, sd_patient, z_patient, information_patient,
          score_patient_base, score_patient_per_b);
    r_patient = effects_patient[:, 1];

    // (1 | obs)
    // columns: r_obs, log_density (row 1)
    matrix[N_obs, 2] effects_obs =
        partially_center_2(b_with_intercept, r_patient, sd_obs, z_obs, information_obs,
          patient_of_obs, score_obs_base, score_obs_per_b, score_obs_per_r_patient);
    r_obs = effects_obs[:, 1];
  }
}
