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
}
data {
  int<lower=0> N_Subject;  // levels of Subject
  int<lower=0> N;  // rows

  // response
  vector[N] Reaction;  // response Reaction

  // population-level effects
  vector[N] Days_centered;  // covariate Days, minus its mean
  real mean_Days;  // mean of Days

  // groups of Subject
  array[N] int<lower=1, upper=N_Subject> Subject;  // level of Subject
  vector[N] Days;  // covariate Days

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
  matrix[N_Subject, 2] z_Subject;  // non-centered

  // distributional parameters
  real<lower=0> sigma;  // residual scale
}
transformed parameters {
  // (1 + Days | Subject)
  // Cholesky factor of the covariance
  matrix[2, 2] scale_Subject = diag_pre_multiply(sd_Subject, L_Subject);
  matrix[N_Subject, 2] r_Subject = z_Subject * scale_Subject';  // columns: Intercept, Days
}
model {
  vector[N] mu = Intercept + b_Days * Days_centered + r_Subject[Subject, 1]
      + r_Subject[Subject, 2] .* Days;

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale);  // default
  sd_Subject ~ student_t(3, 0, prior_scale);  // default
  L_Subject ~ lkj_corr_cholesky(1);  // default
  sigma ~ student_t(3, 0, prior_scale);  // default

  // (1 + Days | Subject)
  to_vector(z_Subject) ~ std_normal();

  // likelihood
  Reaction ~ normal(mu, sigma);
}
generated quantities {
  // population-level effects
  real b_Intercept = Intercept - b_Days * mean_Days;  // intercept with all predictors at 0

  // (1 + Days | Subject)
  // Intercept with Days
  vector[1] cor_Subject = below_diagonal(multiply_lower_tri_self_transpose(L_Subject));
}
