// Reaction ~ Days + (Days | Subject)
// Family: gaussian; identity link for mu
//
// Likelihood:
//   Reaction[i] ~ normal(mean = mu[i], sd = sigma)
// Predictors:
//   mu[i] = Intercept + b_Days * (Days[i] - mean(Days)) + r_Subject[Subject[i], Intercept]
//       + r_Subject[Subject[i], Days] * Days[i]
// Terms:
//   r_Subject[j] ~ multi_normal(mean = 0, covariance = Sigma_Subject)
//       [for each level j of Subject; elements: Intercept, Days]
//   Sigma_Subject = diag(sd_Subject) Omega_Subject diag(sd_Subject)
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale)
//       [default; at the mean of the predictors]
//   b_Days ~ flat   [default]
//   sd_Subject ~ student_t(df = 3, location = 0, scale = prior_scale), lower bound = 0
//       [default; Intercept, Days]
//   Omega_Subject ~ lkj(shape = 1)   [default; correlation matrix]
//   sigma ~ student_t(df = 3, location = 0, scale = prior_scale), lower bound = 0
//       [default; residual scale]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - (1 + Days | Subject) is integrated out analytically, since both it and the likelihood are
//     normal. It is drawn from its conditional distribution in generated quantities.
//   - The likelihood is normal, so a QR decomposition reduces the data to sufficient statistics.
functions {
  // The entries below the diagonal, row by row: (2, 1), (3, 1), (3, 2) and so on.
  vector below_diagonal(matrix m) {
    vector[choose(rows(m), 2)] entries;
    for (i in 2:rows(m)) {
      for (j in 1:(i - 1)) {
        entries[choose(i - 1, 2) + j] = m[i, j];
      }
    }
    return entries;
  }

  // Adds the normal log likelihood with normal effects integrated out, up to a constant. A QR
  // decomposition has reduced each level's rows to one residual per effect, with covariance sigma^2
  // I + R covariance R', and to variation within levels, with sd sigma.
  void marginal_likelihood_lp(vector coefficients, vector residual1, vector residual2,
        matrix scale, real sigma, data array[,] vector R, data matrix X_within,
        data vector y_within, int N) {
    int N_levels = rows(residual1);
    real scale11 = scale[1, 1];
    real covariance11 = square(scale11);
    real scale21 = scale[2, 1];
    real covariance21 = scale21 * scale11;
    real covariance22 = square(scale21) + square(scale[2, 2]);
    // Cholesky factor of the marginal covariance
    vector[N_levels] chol_marginal11 =
        sqrt(square(sigma) + (square(R[1][1]) * covariance11
            + 2 * (R[1][2] .* R[1][1]) * covariance21 + square(R[1][2]) * covariance22));
    vector[N_levels] chol_marginal21 =
        (R[2][2] .* R[1][1] * covariance21 + R[2][2] .* R[1][2] * covariance22) ./ chol_marginal11;
    vector[N_levels] std_residual1 = residual1 ./ chol_marginal11;
    vector[N_levels] chol_marginal22 =
        sqrt(square(sigma) + square(R[2][2]) * covariance22 - square(chol_marginal21));
    residual1 ~ normal(0, chol_marginal11);
    residual2 ~ normal(chol_marginal21 .* std_residual1, chol_marginal22);
    // within levels
    target += -0.5 * dot_self(y_within - X_within * coefficients) * inv_square(sigma)
        - (N - 2 * N_levels) * log(sigma);
  }

  // Draws the effects that the model block integrates out from their normal distribution given the
  // data and the other parameters.
  matrix draw_effects_rng(vector residual1, vector residual2, matrix scale, real sigma,
        data array[,] vector R) {
    int N_levels = rows(residual1);
    real scale11 = scale[1, 1];
    real precision = inv_square(sigma);  // residual precision
    real scale21 = scale[2, 1];
    vector[N_levels] noise1 = to_vector(normal_rng(zeros_vector(N_levels), 1));
    real scale22 = scale[2, 2];
    vector[N_levels] noise2 = to_vector(normal_rng(zeros_vector(N_levels), 1));
    vector[N_levels] score1 = R[1][1] .* residual1;
    vector[N_levels] score2 = R[1][2] .* residual1 + R[2][2] .* residual2;
    vector[N_levels] information11 = square(R[1][1]);
    vector[N_levels] information21 = R[1][2] .* R[1][1];
    vector[N_levels] information22 = square(R[1][2]) + square(R[2][2]);
    // Cholesky factor of the conditional precision
    vector[N_levels] chol_precision11 =
        sqrt(1 + (precision * square(scale11) * information11
            + precision * (2 * (scale21 * scale11)) * information21
            + precision * square(scale21) * information22));
    vector[N_levels] whitened_mean1 =
        (precision * scale11 * score1 + precision * scale21 * score2) ./ chol_precision11;
    vector[N_levels] chol_precision21 =
        (precision * (scale22 * scale11) * information21
          + precision * (scale22 * scale21) * information22) ./ chol_precision11;
    vector[N_levels] chol_precision22 =
        sqrt(1 + precision * square(scale22) * information22 - square(chol_precision21));
    vector[N_levels] whitened_mean2 =
        (precision * scale22 * score2 - chol_precision21 .* whitened_mean1) ./ chol_precision22;
    vector[N_levels] u2 = (whitened_mean2 + noise2) ./ chol_precision22;
    // standardized effects
    vector[N_levels] u1 = (whitened_mean1 + noise1 - chol_precision21 .* u2) ./ chol_precision11;
    vector[N_levels] r_Intercept = scale11 * u1;
    vector[N_levels] r_Days = scale21 * u1 + scale22 * u2;
    matrix[N_levels, 2] result;
    result[:, 1] = r_Intercept;
    result[:, 2] = r_Days;
    return result;
  }
}
data {
  int<lower=0> N;  // rows
  int<lower=0> N_Subject;  // levels of Subject

  // sufficient statistics
  // Reaction: each level of Subject, reduced by QR to one row per effect
  array[2] vector[N_Subject] y_level_Subject;
  // columns 1, Days_centered: each level of Subject, reduced by QR to one row per effect
  array[2] matrix[N_Subject, 2] X_level_Subject;
  // upper triangular R of each QR decomposition of the covariates of (1 + Days | Subject)
  array[2, 2] vector[N_Subject] R_Subject;
  matrix[3, 2] X_within;  // columns 1, Days_centered: within-level variation, reduced by QR
  vector[3] y_within;  // Reaction: within-level variation, reduced by QR

  // population-level effects
  real mean_Days;  // mean of Days

  // constants of the default priors
  real prior_location;  // median of Reaction
  real<lower=0> prior_scale;  // MAD of Reaction, at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  real Intercept;  // at the mean of the predictors
  real b_Days;

  // (1 + Days | Subject)
  vector<lower=0>[2] sd_Subject;  // Intercept, Days
  cholesky_factor_corr[2] L_Subject;  // Cholesky factor of the correlations

  // distributional parameters
  real<lower=0> sigma;  // residual scale
}
model {
  vector[2] coefficients = [Intercept, b_Days]';

  // (1 + Days | Subject)
  // Cholesky factor of the covariance
  matrix[2, 2] scale_Subject = diag_pre_multiply(sd_Subject, L_Subject);
  // per level, excluding that level's effects
  vector[N_Subject] residual1_Subject = y_level_Subject[1] - X_level_Subject[1] * coefficients;
  vector[N_Subject] residual2_Subject = y_level_Subject[2] - X_level_Subject[2] * coefficients;

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale);  // default
  sd_Subject ~ student_t(3, 0, prior_scale);  // default
  L_Subject ~ lkj_corr_cholesky(1);  // default
  sigma ~ student_t(3, 0, prior_scale);  // default

  // likelihood
  // gaussian likelihood of Reaction, with (1 + Days | Subject) integrated out
  marginal_likelihood_lp(coefficients, residual1_Subject, residual2_Subject, scale_Subject, sigma,
        R_Subject, X_within, y_within, N);
}
generated quantities {
  // population-level effects
  real b_Intercept = Intercept - b_Days * mean_Days;  // intercept with all predictors at 0

  // (1 + Days | Subject)
  // Intercept with Days
  vector[1] cor_Subject = below_diagonal(multiply_lower_tri_self_transpose(L_Subject));

  // computed only if recover == 1
  matrix[recover ? N_Subject : 0, 2] r_Subject;  // columns: Intercept, Days
  if (recover) {
    vector[2] coefficients = [Intercept, b_Days]';

    // (1 + Days | Subject)
    // Cholesky factor of the covariance
    matrix[2, 2] scale_Subject = diag_pre_multiply(sd_Subject, L_Subject);
    // per level, excluding that level's effects
    vector[N_Subject] residual1_Subject = y_level_Subject[1] - X_level_Subject[1] * coefficients;
    vector[N_Subject] residual2_Subject = y_level_Subject[2] - X_level_Subject[2] * coefficients;
    r_Subject = draw_effects_rng(residual1_Subject, residual2_Subject, scale_Subject, sigma,
          R_Subject);
  }
}
