// time | cens(censored) ~ age * sex + disease + (1 | patient)
// Family: weibull; log link for mu
//
// Likelihood:
//   time[i] ~ weibull(shape = shape, scale = mu[i] / Gamma(1 + 1 / shape)) with mean mu[i]
//   Rows are censored according to censored: a recorded value y contributes P(Y > y) if
//   right-censored, P(Y <= y) if left-censored.
// Predictors:
//   log(mu[i]) = Intercept + X_centered[i]' b + r_patient[patient[i]]
// Terms:
//   r_patient[j] ~ normal(mean = 0, sd = sd_patient)   [for each level j of patient]
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale_log)
//       [default; at the mean of the predictors]
//   b ~ flat   [default; age, sexfemale, diseaseGN, diseaseAN, diseasePKD, age:sexfemale]
//   sd_patient ~ student_t(df = 3, location = 0, scale = prior_scale_log), lower bound = 0
//       [default]
//   shape ~ gamma(shape = 0.01, rate = 0.01), lower bound = 0   [default; shape]
// Data:
//   X_centered
//       [design columns, each minus its mean: age, sexfemale, diseaseGN, diseaseAN, diseasePKD,
//       age:sexfemale]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - The population-level coefficients are whitened by a fixed linear map, so they are nearly
//     uncorrelated; their priors apply on the original scale.
//   - (1 | patient) is partially centered: each level is standardized by its approximate mean and
//     sd, conditional on the other parameters. The centering weights are data and do not affect
//     the posterior.
//   - The log likelihood is expanded into terms. Rows with identical inputs to a term are
//     aggregated, and constant terms are dropped.
//   - The group-level sds are sampled on a softplus scale, which shortens the tail towards 0.
functions {
  // Maps unconstrained raw values to a group-level sd.
  real softplus_sd(real raw, data real unit, data real width) {
    real softplus = width * log1p_exp(raw);
    return unit * expm1(softplus);
  }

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

  // Adds the log-Jacobian of softplus_sd.
  void softplus_sd_jacobian_lp(real raw, data real unit, data real width) {
    real softplus = width * log1p_exp(raw);
    target += log(unit) + (log(width) + softplus + log_inv_logit(raw));
  }

  // Adds the weibull log likelihood, up to a constant. The log likelihood is expanded into terms.
  // Rows with identical inputs to a term are aggregated, and constant terms are dropped.
  void weibull_likelihood_lp(vector log_mu, real shape, data vector log_time,
        data vector log_time_row_groups3, data vector log_time_row_groups4,
        data vector n_rows_row_groups, data vector n_rows_row_groups2,
        data vector n_rows_row_groups3, data vector n_rows_row_groups4,
        array[] int row_groups2_to_log_mu, array[] int row_groups3_to_log_mu,
        array[] int row_groups4_to_log_mu, array[] int row_groups_to_log_mu,
        data real total_log_time, data real total_rows) {
    target += log(shape) * total_rows + shape * total_log_time
        + shape * lgamma(1 + inv(shape)) * total_rows;
    target += -shape * dot_product(n_rows_row_groups, log_mu[row_groups_to_log_mu]);
    target += -dot_product(n_rows_row_groups2,
          exp(shape * (log_time - (log_mu[row_groups2_to_log_mu] - lgamma(1 + inv(shape))))));
    target += -dot_product(n_rows_row_groups3,
          exp(shape * (log_time_row_groups3
              - (log_mu[row_groups3_to_log_mu] - lgamma(1 + inv(shape))))));
    target += dot_product(n_rows_row_groups4,
          log1m_exp(-exp(shape * (log_time_row_groups4
                - (log_mu[row_groups4_to_log_mu] - lgamma(1 + inv(shape)))))));
  }
}
data {
  int<lower=0> N_patient;  // levels of patient
  int<lower=0> N_log_mu;  // rows with the same log_mu
  int<lower=0> N_row_groups2;  // rows with the same log_mu and log_time, where censored == 0
  int<lower=0> N_row_groups3;  // rows with the same log_mu and log_time, where censored == 1
  // rows with the same log_mu and log_time, where censored != 0 and censored != 1
  int<lower=0> N_row_groups4;
  int<lower=0> N_row_groups;  // rows with the same log_mu, where censored == 0

  // population-level effects
  vector[7] b_center;  // approximate posterior mean of Intercept, b
  matrix[7, 7] L_b;  // Cholesky factor of their approximate covariance
  vector[6] means_X;  // means of the design matrix's columns

  // (1 | patient)
  // a level's approximate standard error, the unit of the softplus of sd_patient
  real<lower=0> unit_sd_patient;
  real<lower=0> width_sd_patient;  // width of the softplus of sd_patient; 1 is the log scale
  // approximate Fisher information about each level's effects
  vector[N_patient] information_patient;
  vector[N_patient] score_patient_base;  // approximate score, with the other parameters at 0
  matrix[N_patient, 7] score_patient_per_b;  // decrease of the score per unit of b

  // rows with the same log_mu
  // design matrix: 1, age, sexfemale, diseaseGN, diseaseAN, diseasePKD, age:sexfemale
  matrix[N_log_mu, 7] X;
  array[N_log_mu] int<lower=1, upper=N_patient> patient;  // level of patient

  // rows with the same log_mu and log_time, where censored == 0
  vector[N_row_groups2] log_time;  // computed from time
  vector[N_row_groups2] n_rows_row_groups2;  // number of rows in each group
  // index of each among the rows with the same log_mu
  array[N_row_groups2] int<lower=1, upper=N_log_mu> row_groups2_to_log_mu;

  // rows with the same log_mu and log_time, where censored == 1
  vector[N_row_groups3] log_time_row_groups3;  // computed from time
  vector[N_row_groups3] n_rows_row_groups3;  // number of rows in each group
  // index of each among the rows with the same log_mu
  array[N_row_groups3] int<lower=1, upper=N_log_mu> row_groups3_to_log_mu;

  // rows with the same log_mu and log_time, where censored != 0 and censored != 1
  vector[N_row_groups4] log_time_row_groups4;  // computed from time
  vector[N_row_groups4] n_rows_row_groups4;  // number of rows in each group
  // index of each among the rows with the same log_mu
  array[N_row_groups4] int<lower=1, upper=N_log_mu> row_groups4_to_log_mu;

  // rows with the same log_mu, where censored == 0
  vector[N_row_groups] n_rows_row_groups;  // number of rows in each group
  // index of each among the rows with the same log_mu
  array[N_row_groups] int<lower=1, upper=N_log_mu> row_groups_to_log_mu;

  // sums over rows
  real total_log_time;  // sum of log_time over rows where censored == 0
  real total_rows;  // number of rows where censored == 0

  // constants of the default priors
  real prior_location;  // median of log(time)
  real<lower=0> prior_scale_log;  // MAD of log(time), at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  vector[7] b_whitened;  // whitened Intercept, b

  // (1 | patient)
  real raw_sd_patient;  // sd_patient on the softplus scale
  vector[N_patient] z_patient;  // partially centered

  // distributional parameters
  real<lower=0> shape;
}
transformed parameters {
  // (1 | patient)
  real sd_patient = softplus_sd(raw_sd_patient, unit_sd_patient, width_sd_patient);
}
model {
  // population-level effects
  vector[7] b_with_intercept = b_center + L_b * b_whitened;  // Intercept, b
  real Intercept = b_with_intercept[1];  // at the mean of the predictors

  // (1 | patient)
  // columns: r_patient, log_density (row 1)
  matrix[N_patient, 2] effects_patient =
      partially_center(b_with_intercept, sd_patient, z_patient, information_patient,
        score_patient_base, score_patient_per_b);

  vector[N_log_mu] log_mu = X * b_with_intercept + effects_patient[patient, 1];

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale_log);  // default
  sd_patient ~ student_t(3, 0, prior_scale_log);  // default
  shape ~ gamma(0.01, 0.01);  // default

  // (1 | patient)
  target += effects_patient[1, 2];  // normal prior, with the Jacobian of the partial centering

  // Jacobians of the softplus transforms
  softplus_sd_jacobian_lp(raw_sd_patient, unit_sd_patient, width_sd_patient);

  // likelihood
  // weibull likelihood of time
  weibull_likelihood_lp(log_mu, shape, log_time, log_time_row_groups3, log_time_row_groups4,
        n_rows_row_groups, n_rows_row_groups2, n_rows_row_groups3, n_rows_row_groups4,
        row_groups2_to_log_mu, row_groups3_to_log_mu, row_groups4_to_log_mu, row_groups_to_log_mu,
        total_log_time, total_rows);
}
generated quantities {
  // computed only if recover == 1
  real Intercept;  // at the mean of the predictors
  vector[recover ? 6 : 0] b;  // age, sexfemale, diseaseGN, diseaseAN, diseasePKD, age:sexfemale
  real b_Intercept;  // intercept with all predictors at 0
  vector[recover ? N_patient : 0] r_patient;
  if (recover) {
    // population-level effects
    vector[7] b_with_intercept = b_center + L_b * b_whitened;  // Intercept, b
    Intercept = b_with_intercept[1];
    b = b_with_intercept[2:7];
    b_Intercept = Intercept - dot_product(means_X, b);

    // (1 | patient)
    // columns: r_patient, log_density (row 1)
    matrix[N_patient, 2] effects_patient =
        partially_center(b_with_intercept, sd_patient, z_patient, information_patient,
          score_patient_base, score_patient_per_b);
    r_patient = effects_patient[:, 1];
  }
}
