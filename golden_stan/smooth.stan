// accel ~ s(times); sigma ~ s(times, k = 5)
// Family: gaussian; identity link for mu, log link for sigma
//
// Likelihood:
//   accel[i] ~ normal(mean = mu[i], sd = sigma[i])
// Predictors:
//   mu[i] = Intercept + bs_stimes_1 * Xs_stimes_1[i] + Zs_stimes_1[i]' s_stimes_1
//   log(sigma[i]) = Intercept_sigma + bs_sigma_stimes_1 * Xs_sigma_stimes_1[i]
//       + Zs_sigma_stimes_1[i]' s_sigma_stimes_1
// Terms:
//   s_stimes_1[k] ~ normal(mean = 0, sd = sds_stimes_1)
//       [penalized basis coefficients of s(times)]
//   s_sigma_stimes_1[k] ~ normal(mean = 0, sd = sds_sigma_stimes_1)
//       [penalized basis coefficients of s(times, k = 5) on sigma]
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale)   [default]
//   Intercept_sigma ~ student_t(df = 3, location = 0, scale = prior_scale_log)   [default]
//   bs_stimes_1, bs_sigma_stimes_1 ~ flat   [default]
//   sds_stimes_1, sds_sigma_stimes_1 ~ student_t(df = 3, location = 0, scale = prior_scale),
//       lower bound = 0   [default; smoothing sd]
// Data:
//   Xs_stimes_1   [unpenalized basis function; s(times)]
//   Zs_stimes_1   [penalized basis functions; s(times)]
//   Xs_sigma_stimes_1   [unpenalized basis function; s(times, k = 5) on sigma]
//   Zs_sigma_stimes_1   [penalized basis functions; s(times, k = 5) on sigma]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - Penalized coefficients are standardized by their approximate mean and sd, conditional on
//     their scales. The centering weights are data and do not affect the posterior.
//   - The log likelihood is expanded into terms. Rows with identical inputs to a term are
//     aggregated, and constant terms are dropped.
functions {
  // Partial centering: maps the sampled values to coefficients S u, where S S' is their prior
  // covariance and u ~ std_normal(). With C C' = I + S' information S, u = C'^-1 (C^-1 S' score +
  // sampled values). This is a bijection for any information and score, which affect only the
  // speed. The last result is the log prior density with the log-Jacobian.
  matrix partially_center(real sds_stimes_1, vector w, data matrix axes, data vector information,
        data vector score) {
    // ratio of prior sd to conditional sd
    vector[8] chol_precision = sqrt(1 + square(sds_stimes_1) * information);
    // standardized by the prior sd
    vector[8] u = (sds_stimes_1 * score ./ chol_precision + w) ./ chol_precision;
    vector[8] zs_stimes_1 = axes * u;  // standardized
    real log_density = -0.5 * dot_self(u) - sum(log(chol_precision));
    matrix[8, 2] result;
    result[:, 1] = zs_stimes_1;
    result[1, 2] = log_density;
    return result;
  }

  // As partially_center, for other arguments.
  matrix partially_center_2(real sds_sigma_stimes_1, vector w, data matrix axes,
        data vector information, data vector score) {
    // ratio of prior sd to conditional sd
    vector[3] chol_precision = sqrt(1 + square(sds_sigma_stimes_1) * information);
    // standardized by the prior sd
    vector[3] u = (sds_sigma_stimes_1 * score ./ chol_precision + w) ./ chol_precision;
    vector[3] zs_sigma_stimes_1 = axes * u;  // standardized
    real log_density = -0.5 * dot_self(u) - sum(log(chol_precision));
    matrix[3, 2] result;
    result[:, 1] = zs_sigma_stimes_1;
    result[1, 2] = log_density;
    return result;
  }

  // Adds the gaussian log likelihood, up to a constant. The log likelihood is expanded into terms.
  // Rows with identical inputs to a term are aggregated, and constant terms are dropped.
  void gaussian_likelihood_lp(vector log_sigma, vector mu, data vector mean_accel,
        data vector n_rows_log_sigma, data vector n_rows_row_groups,
        array[] int row_groups_to_log_sigma, array[] int row_groups_to_mu,
        data vector sum_squares_accel) {
    target += -0.5 * dot_product(sum_squares_accel
          + n_rows_row_groups .* square(mean_accel - mu[row_groups_to_mu]),
          exp(-2 * log_sigma[row_groups_to_log_sigma]));
    target += -dot_product(n_rows_log_sigma, log_sigma);
  }
}
data {
  int<lower=0> N_log_sigma;  // rows with the same log_sigma
  int<lower=0> N_mu;  // rows with the same mu
  int<lower=0> N_row_groups;  // rows with the same mu and log_sigma

  // population-level effects
  vector[2] b_center;  // approximate posterior mean of Intercept, bs_stimes_1
  matrix[2, 8] b_sensitivity;  // sensitivity to the penalized coefficients
  matrix[2, 2] L_b;  // Cholesky factor of their approximate covariance

  // s(times)
  matrix[8, 8] axes_s_stimes_1;  // orthogonal rotation, under which the prior is invariant
  vector[8] information_s_stimes_1;  // approximate Fisher information along each axis
  vector[8] score_s_stimes_1;  // approximate score of the coefficients at 0

  // population-level effects on sigma
  vector[2] b_center_sigma;  // approximate posterior mean of Intercept_sigma, bs_sigma_stimes_1
  matrix[2, 3] b_sensitivity_sigma;  // sensitivity to the penalized coefficients
  matrix[2, 2] L_b_sigma;  // Cholesky factor of their approximate covariance

  // s(times, k = 5) on sigma
  matrix[3, 3] axes_s_sigma_stimes_1;  // orthogonal rotation, under which the prior is invariant
  vector[3] information_s_sigma_stimes_1;  // approximate Fisher information along each axis
  vector[3] score_s_sigma_stimes_1;  // approximate score of the coefficients at 0

  // rows with the same log_sigma
  matrix[N_log_sigma, 5] X;  // design matrix: 1, Xs_sigma_stimes_1, penalized basis functions
  vector[N_log_sigma] n_rows_log_sigma;  // number of rows in each group

  // rows with the same mu
  matrix[N_mu, 10] X_mu;  // design matrix: 1, Xs_stimes_1, penalized basis functions

  // rows with the same mu and log_sigma
  vector[N_row_groups] mean_accel;  // mean of accel in each group
  vector[N_row_groups] n_rows_row_groups;  // number of rows in each group
  // index of each among the rows with the same log_sigma
  array[N_row_groups] int<lower=1, upper=N_log_sigma> row_groups_to_log_sigma;
  // index of each among the rows with the same mu
  array[N_row_groups] int<lower=1, upper=N_mu> row_groups_to_mu;
  vector[N_row_groups] sum_squares_accel;  // sum of squares of accel within groups

  // constants of the default priors
  real prior_location;  // median of accel
  real<lower=0> prior_scale;  // MAD of accel, at least 2.5
  real<lower=0> prior_scale_log;  // MAD of log(accel), at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  vector[2] b_whitened;  // whitened Intercept, bs_stimes_1

  // population-level effects on sigma
  vector[2] b_whitened_sigma;  // whitened Intercept_sigma, bs_sigma_stimes_1

  // s(times)
  real<lower=0> sds_stimes_1;  // smoothing sd
  vector[8] w_s_stimes_1;  // partially centered

  // s(times, k = 5) on sigma
  real<lower=0> sds_sigma_stimes_1;  // smoothing sd
  vector[3] w_s_sigma_stimes_1;  // partially centered
}
model {
  // s(times)
  // columns: zs_stimes_1, log_density (row 1)
  matrix[8, 2] standardized_s_stimes_1 =
      partially_center(sds_stimes_1, w_s_stimes_1, axes_s_stimes_1, information_s_stimes_1,
        score_s_stimes_1);
  vector[8] s_stimes_1 = sds_stimes_1 * standardized_s_stimes_1[:, 1];

  // population-level effects
  // Intercept, bs_stimes_1
  vector[2] b_with_intercept = b_center - b_sensitivity * s_stimes_1 + L_b * b_whitened;
  real Intercept = b_with_intercept[1];

  // s(times, k = 5) on sigma
  // columns: zs_sigma_stimes_1, log_density (row 1)
  matrix[3, 2] standardized_s_sigma_stimes_1 =
      partially_center_2(sds_sigma_stimes_1, w_s_sigma_stimes_1, axes_s_sigma_stimes_1,
        information_s_sigma_stimes_1, score_s_sigma_stimes_1);
  vector[3] s_sigma_stimes_1 = sds_sigma_stimes_1 * standardized_s_sigma_stimes_1[:, 1];

  // population-level effects on sigma
  // Intercept_sigma, bs_sigma_stimes_1
  vector[2] b_with_intercept_sigma = b_center_sigma - b_sensitivity_sigma * s_sigma_stimes_1
      + L_b_sigma * b_whitened_sigma;
  real Intercept_sigma = b_with_intercept_sigma[1];

  // s(times, k = 5) on sigma
  real bs_sigma_stimes_1 = b_with_intercept_sigma[2];

  vector[5] coefficients = append_row([Intercept_sigma, bs_sigma_stimes_1]', s_sigma_stimes_1);

  // s(times)
  real bs_stimes_1 = b_with_intercept[2];

  vector[10] coefficients_2 = append_row([Intercept, bs_stimes_1]', s_stimes_1);
  vector[N_log_sigma] log_sigma = X * coefficients;
  vector[N_mu] mu = X_mu * coefficients_2;

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale);  // default
  Intercept_sigma ~ student_t(3, 0, prior_scale_log);  // default
  sds_stimes_1 ~ student_t(3, 0, prior_scale);  // default
  sds_sigma_stimes_1 ~ student_t(3, 0, prior_scale);  // default

  // s(times)
  // normal prior, with the Jacobian of the partial centering
  target += standardized_s_stimes_1[1, 2];

  // s(times, k = 5) on sigma
  // normal prior, with the Jacobian of the partial centering
  target += standardized_s_sigma_stimes_1[1, 2];

  // likelihood
  // gaussian likelihood of accel
  gaussian_likelihood_lp(log_sigma, mu, mean_accel, n_rows_log_sigma, n_rows_row_groups,
        row_groups_to_log_sigma, row_groups_to_mu, sum_squares_accel);
}
generated quantities {
  // computed only if recover == 1
  vector[recover ? 8 : 0] s_stimes_1;
  real Intercept;
  real b_Intercept;
  vector[recover ? 3 : 0] s_sigma_stimes_1;
  real Intercept_sigma;
  real b_sigma_Intercept;
  real bs_stimes_1;
  real bs_sigma_stimes_1;
  if (recover) {
    // s(times)
    // columns: zs_stimes_1, log_density (row 1)
    matrix[8, 2] standardized_s_stimes_1 =
        partially_center(sds_stimes_1, w_s_stimes_1, axes_s_stimes_1, information_s_stimes_1,
          score_s_stimes_1);
    s_stimes_1 = sds_stimes_1 * standardized_s_stimes_1[:, 1];

    // population-level effects
    // Intercept, bs_stimes_1
    vector[2] b_with_intercept = b_center - b_sensitivity * s_stimes_1 + L_b * b_whitened;
    Intercept = b_with_intercept[1];
    b_Intercept = Intercept;

    // s(times, k = 5) on sigma
    // columns: zs_sigma_stimes_1, log_density (row 1)
    matrix[3, 2] standardized_s_sigma_stimes_1 =
        partially_center_2(sds_sigma_stimes_1, w_s_sigma_stimes_1, axes_s_sigma_stimes_1,
          information_s_sigma_stimes_1, score_s_sigma_stimes_1);
    s_sigma_stimes_1 = sds_sigma_stimes_1 * standardized_s_sigma_stimes_1[:, 1];

    // population-level effects on sigma
    // Intercept_sigma, bs_sigma_stimes_1
    vector[2] b_with_intercept_sigma = b_center_sigma - b_sensitivity_sigma * s_sigma_stimes_1
        + L_b_sigma * b_whitened_sigma;
    Intercept_sigma = b_with_intercept_sigma[1];
    b_sigma_Intercept = Intercept_sigma;

    // s(times)
    bs_stimes_1 = b_with_intercept[2];

    // s(times, k = 5) on sigma
    bs_sigma_stimes_1 = b_with_intercept_sigma[2];
  }
}
