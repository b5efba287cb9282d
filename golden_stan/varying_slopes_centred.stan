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
//   - The likelihood is normal, so a QR decomposition reduces the data to sufficient statistics.
functions {
  // Each row of r is normal with mean zero and covariance L * L'. Constants are dropped.
  real multi_normal_rows_lpdf(matrix r, matrix L) {
    return -0.5 * dot_self(to_vector(mdivide_left_tri_low(L, r')))
        - rows(r) * sum(log(diagonal(L)));
  }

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

  // Adds the normal log likelihood, up to a constant. A QR decomposition has reduced the response
  // and the design matrix to a few rows that have the same residual sum of squares.
  void reduced_likelihood_lp(real Intercept, real b_Days, matrix r_Subject, real sigma,
        data matrix X_reduced, data matrix r_Subject_reduced, data matrix r_Subject_reduced_within,
        data vector y_reduced, int N) {
    vector[2] coefficients = [Intercept, b_Days]';
    // all rows
    target += -0.5 * dot_self(y_reduced - X_reduced * coefficients
          - r_Subject_reduced * r_Subject[:, 1] - r_Subject_reduced_within * r_Subject[:, 2])
        * inv_square(sigma) - N * log(sigma);
  }
}
data {
  int<lower=0> N;  // rows
  int<lower=0> N_Subject;  // levels of Subject
  int<lower=0> N_within;  // rows after QR reduction

  // sufficient statistics
  matrix[N_within, 2] X_reduced;  // columns 1, Days_centered: all rows, reduced by QR
  // columns 1 in each level of Subject: all rows, reduced by QR
  matrix[N_within, N_Subject] r_Subject_reduced;
  // columns Days in each level of Subject: all rows, reduced by QR
  matrix[N_within, N_Subject] r_Subject_reduced_within;
  vector[N_within] y_reduced;  // Reaction: all rows, reduced by QR

  // population-level effects
  real mean_Days;  // mean of Days

  // constants of the default priors
  real prior_location;  // median of Reaction
  real<lower=0> prior_scale;  // MAD of Reaction, at least 2.5
}
parameters {
  // population-level effects
  real Intercept;  // at the mean of the predictors
  real b_Days;

  // (1 + Days | Subject)
  vector<lower=0>[2] sd_Subject;  // Intercept, Days
  cholesky_factor_corr[2] L_Subject;  // Cholesky factor of the correlations
  matrix[N_Subject, 2] r_Subject;  // columns: Intercept, Days

  // distributional parameters
  real<lower=0> sigma;  // residual scale
}
model {
  // (1 + Days | Subject)
  // Cholesky factor of the covariance
  matrix[2, 2] scale_Subject = diag_pre_multiply(sd_Subject, L_Subject);

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale);  // default
  sd_Subject ~ student_t(3, 0, prior_scale);  // default
  L_Subject ~ lkj_corr_cholesky(1);  // default
  sigma ~ student_t(3, 0, prior_scale);  // default

  // (1 + Days | Subject)
  r_Subject ~ multi_normal_rows(scale_Subject);

  // likelihood
  // gaussian likelihood of Reaction, from sufficient statistics
  reduced_likelihood_lp(Intercept, b_Days, r_Subject, sigma, X_reduced, r_Subject_reduced,
        r_Subject_reduced_within, y_reduced, N);
}
generated quantities {
  // population-level effects
  real b_Intercept = Intercept - b_Days * mean_Days;  // intercept with all predictors at 0

  // (1 + Days | Subject)
  // Intercept with Days
  vector[1] cor_Subject = below_diagonal(multiply_lower_tri_self_transpose(L_Subject));
}
