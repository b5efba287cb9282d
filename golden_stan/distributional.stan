// Reaction ~ Days + (1 | s | Subject); sigma ~ Days + (1 | s | Subject)
// Family: student; identity link for mu, log link for sigma
//
// Likelihood:
//   Reaction[i] ~ student_t(df = nu, location = mu[i], scale = sigma[i])
// Predictors:
//   mu[i] = Intercept + b_Days * (Days[i] - mean(Days)) + r_Subject[Subject[i], Intercept]
//   log(sigma[i]) = Intercept_sigma + b_sigma_Days * (Days[i] - mean(Days))
//       + r_Subject[Subject[i], sigma_Intercept]
// Terms:
//   r_Subject[j] ~ multi_normal(mean = 0, covariance = Sigma_Subject)
//       [for each level j of Subject; elements: Intercept, sigma_Intercept]
//   Sigma_Subject = diag(sd_Subject) Omega_Subject diag(sd_Subject)
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale)
//       [default; at the mean of the predictors]
//   b_Days, b_sigma_Days ~ flat   [default]
//   Intercept_sigma ~ student_t(df = 3, location = 0, scale = prior_scale_log)
//       [default; at the mean of the predictors]
//   sd_Subject[1] ~ student_t(df = 3, location = 0, scale = prior_scale), lower bound = 0
//       [default; sd_Subject__Intercept]
//   sd_Subject[2] ~ student_t(df = 3, location = 0, scale = prior_scale), lower bound = 0
//       [default; sd_Subject__sigma_Intercept]
//   Omega_Subject ~ lkj(shape = 1)   [default; correlation matrix]
//   nu ~ gamma(shape = 2, rate = 0.1), lower bound = 1   [default; degrees of freedom]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - (1 + sigma_Intercept | Subject) is jointly centered: the levels are rotated, each axis is
//     sampled in units of its approximate conditional sd, and the population-level coefficients
//     are shifted to match. Any weights give the same posterior.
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

  // Partial centering: maps the sampled values to coefficients S u, where S S' is their prior
  // covariance and u ~ std_normal(). With C C' = I + S' information S, u = C'^-1 (C^-1 S' score +
  // sampled values). This is a bijection for any information and score, which affect only the
  // speed. The last result is the log prior density with the log-Jacobian.
  matrix partially_center(matrix scale, vector z1, vector z2, data array[,] vector information,
        data matrix rotation, data array[] vector score_base) {
    int N_levels = rows(z1);
    real scale11 = scale[1, 1];
    real scale21 = scale[2, 1];
    real scale22 = scale[2, 2];
    // Cholesky factor of the conditional precision
    vector[N_levels] chol_precision11 =
        sqrt(1 + (square(scale11) * information[1][1]
            + 2 * (scale21 * scale11) * information[2][1] + square(scale21) * information[2][2]));
    vector[N_levels] whitened_mean1 =
        (scale11 * score_base[1] + scale21 * score_base[2]) ./ chol_precision11;
    vector[N_levels] chol_precision21 =
        (scale22 * scale11 * information[2][1] + scale22 * scale21 * information[2][2])
        ./ chol_precision11;
    vector[N_levels] chol_precision22 =
        sqrt(1 + square(scale22) * information[2][2] - square(chol_precision21));
    vector[N_levels] whitened_mean2 =
        (scale22 * score_base[2] - chol_precision21 .* whitened_mean1) ./ chol_precision22;
    vector[N_levels] u2 = (whitened_mean2 + z2) ./ chol_precision22;
    // rotated standardized effects
    vector[N_levels] u1 = (whitened_mean1 + z1 - chol_precision21 .* u2) ./ chol_precision11;
    vector[N_levels] u_levels1 = rotation * u1;
    vector[N_levels] r_Intercept = scale11 * u_levels1;
    vector[N_levels] u_levels2 = rotation * u2;
    vector[N_levels] r_sigma_Intercept = scale21 * u_levels1 + scale22 * u_levels2;
    real log_density = -0.5 * dot_self(u1) - 0.5 * dot_self(u2)
        - sum(log(chol_precision11 .* chol_precision22));
    matrix[N_levels, 3] result;
    result[:, 1] = r_Intercept;
    result[:, 2] = r_sigma_Intercept;
    result[1, 3] = log_density;
    return result;
  }
}
data {
  int<lower=0> N_Subject;  // levels of Subject
  int<lower=0> N;  // rows

  // response
  vector[N] Reaction;  // response Reaction

  // population-level effects
  vector[2] b_shift_base;  // approximate shift, with the other parameters at 0
  // decrease of the shift per unit of r_Subject
  array[2] matrix[2, N_Subject] b_shift_per_r_Subject;
  vector[N] Days_centered;  // covariate Days, minus its mean
  real mean_Days;  // mean of Days

  // (1 + sigma_Intercept | Subject)
  // approximate Fisher information about each level's effects
  array[2, 2] vector[N_Subject] information_Subject;
  // orthogonal, levels by axes; the score and information have an element per axis
  matrix[N_Subject, N_Subject] rotation_Subject;
  // approximate score, with the other parameters at 0
  array[2] vector[N_Subject] score_Subject_base;

  // population-level effects on sigma
  vector[2] b_shift_sigma_base;  // approximate shift, with the other parameters at 0
  // decrease of the shift per unit of r_Subject
  array[2] matrix[2, N_Subject] b_shift_sigma_per_r_Subject;
  vector[N] Days_sigma_centered;  // covariate Days, minus its mean
  real mean_sigma_Days;  // mean of Days

  // groups of Subject
  array[N] int<lower=1, upper=N_Subject> Subject;  // level of Subject

  // constants of the default priors
  real prior_location;  // median of Reaction
  real<lower=0> prior_scale;  // MAD of Reaction, at least 2.5
  real<lower=0> prior_scale_log;  // MAD of log(Reaction), at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  real Intercept_unshifted;  // Intercept minus its shift
  real b_Days_unshifted;  // b_Days minus its shift

  // population-level effects on sigma
  real Intercept_sigma_unshifted;  // Intercept_sigma minus its shift
  real b_sigma_Days_unshifted;  // b_sigma_Days minus its shift

  // (1 + sigma_Intercept | Subject)
  vector<lower=0>[2] sd_Subject;  // Intercept, sigma_Intercept
  cholesky_factor_corr[2] L_Subject;  // Cholesky factor of the correlations
  vector[N_Subject] z1_Subject;  // partially centered
  vector[N_Subject] z2_Subject;  // partially centered

  // distributional parameters
  real<lower=1> nu;  // degrees of freedom
}
model {
  // (1 + sigma_Intercept | Subject)
  // Cholesky factor of the covariance
  matrix[2, 2] scale_Subject = diag_pre_multiply(sd_Subject, L_Subject);
  // columns: r_Subject_Intercept, r_Subject_sigma_Intercept, log_density (row 1)
  matrix[N_Subject, 3] effects_Subject =
      partially_center(scale_Subject, z1_Subject, z2_Subject, information_Subject,
        rotation_Subject, score_Subject_base);
  vector[N_Subject] r_Subject_Intercept = effects_Subject[:, 1];
  vector[N_Subject] r_Subject_sigma_Intercept = effects_Subject[:, 2];

  // population-level effects
  // change in the conditional mean due to the jointly centered effects
  vector[2] b_shift = b_shift_base - b_shift_per_r_Subject[1] * r_Subject_Intercept
      - b_shift_per_r_Subject[2] * r_Subject_sigma_Intercept;
  real Intercept = Intercept_unshifted + b_shift[1];  // at the mean of the predictors

  // population-level effects on sigma
  // change in the conditional mean due to the jointly centered effects
  vector[2] b_shift_sigma = b_shift_sigma_base
      - b_shift_sigma_per_r_Subject[1] * r_Subject_Intercept
      - b_shift_sigma_per_r_Subject[2] * r_Subject_sigma_Intercept;
  // at the mean of the predictors
  real Intercept_sigma = Intercept_sigma_unshifted + b_shift_sigma[1];

  // population-level effects
  real b_Days = b_Days_unshifted + b_shift[2];

  // population-level effects on sigma
  real b_sigma_Days = b_sigma_Days_unshifted + b_shift_sigma[2];

  vector[N] mu = Intercept + b_Days * Days_centered + effects_Subject[Subject, 1];
  vector[N] log_sigma = Intercept_sigma + b_sigma_Days * Days_sigma_centered
      + effects_Subject[Subject, 2];

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale);  // default
  Intercept_sigma ~ student_t(3, 0, prior_scale_log);  // default
  sd_Subject[1] ~ student_t(3, 0, prior_scale);  // default
  sd_Subject[2] ~ student_t(3, 0, prior_scale);  // default
  L_Subject ~ lkj_corr_cholesky(1);  // default
  nu ~ gamma(2, 0.1);  // default

  // (1 + sigma_Intercept | Subject)
  target += effects_Subject[1, 3];  // normal prior, with the Jacobian of the partial centering

  // likelihood
  Reaction ~ student_t(nu, mu, exp(log_sigma));
}
generated quantities {
  // (1 + sigma_Intercept | Subject)
  // Intercept with sigma_Intercept
  vector[1] cor_Subject = below_diagonal(multiply_lower_tri_self_transpose(L_Subject));

  // computed only if recover == 1
  real Intercept;  // at the mean of the predictors
  real b_Days;
  real b_Intercept;  // intercept with all predictors at 0
  real Intercept_sigma;  // at the mean of the predictors
  real b_sigma_Days;
  real b_sigma_Intercept;  // intercept with all predictors at 0
  matrix[recover ? N_Subject : 0, 2] r_Subject;  // columns: Intercept, sigma_Intercept
  if (recover) {
    // (1 + sigma_Intercept | Subject)
    // Cholesky factor of the covariance
    matrix[2, 2] scale_Subject = diag_pre_multiply(sd_Subject, L_Subject);
    // columns: r_Subject_Intercept, r_Subject_sigma_Intercept, log_density (row 1)
    matrix[N_Subject, 3] effects_Subject =
        partially_center(scale_Subject, z1_Subject, z2_Subject, information_Subject,
          rotation_Subject, score_Subject_base);
    vector[N_Subject] r_Subject_Intercept = effects_Subject[:, 1];
    vector[N_Subject] r_Subject_sigma_Intercept = effects_Subject[:, 2];

    // population-level effects
    // change in the conditional mean due to the jointly centered effects
    vector[2] b_shift = b_shift_base - b_shift_per_r_Subject[1] * r_Subject_Intercept
        - b_shift_per_r_Subject[2] * r_Subject_sigma_Intercept;
    Intercept = Intercept_unshifted + b_shift[1];
    b_Days = b_Days_unshifted + b_shift[2];
    b_Intercept = Intercept - b_Days * mean_Days;

    // population-level effects on sigma
    // change in the conditional mean due to the jointly centered effects
    vector[2] b_shift_sigma = b_shift_sigma_base
        - b_shift_sigma_per_r_Subject[1] * r_Subject_Intercept
        - b_shift_sigma_per_r_Subject[2] * r_Subject_sigma_Intercept;
    Intercept_sigma = Intercept_sigma_unshifted + b_shift_sigma[1];
    b_sigma_Days = b_sigma_Days_unshifted + b_shift_sigma[2];
    b_sigma_Intercept = Intercept_sigma - b_sigma_Days * mean_sigma_Days;

    // (1 + sigma_Intercept | Subject)
    r_Subject = effects_Subject[:, 1:2];
  }
}
