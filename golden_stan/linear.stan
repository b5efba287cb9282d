// Reaction ~ Days
// Family: gaussian; identity link for mu
//
// Likelihood:
//   Reaction[i] ~ normal(mean = mu[i], sd = sigma)
// Predictors:
//   mu[i] = Intercept + b_Days * (Days[i] - mean(Days))
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale)
//       [default; at the mean of the predictors]
//   b_Days ~ normal(mean = 0, sd = 20)   [set by the user]
//   sigma ~ exponential(rate = 0.02), lower bound = 0   [set by the user; residual scale]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - The likelihood is normal, so a QR decomposition reduces the data to sufficient statistics.
functions {
  // Adds the normal log likelihood, up to a constant. A QR decomposition has reduced the response
  // and the design matrix to a few rows that have the same residual sum of squares.
  void reduced_likelihood_lp(real Intercept, real b_Days, real sigma, data matrix X_reduced,
        data vector y_reduced, int N) {
    vector[2] coefficients = [Intercept, b_Days]';
    // all rows
    target += -0.5 * dot_self(y_reduced - X_reduced * coefficients) * inv_square(sigma)
        - N * log(sigma);
  }
}
data {
  int<lower=0> N;  // rows

  // sufficient statistics
  matrix[3, 2] X_reduced;  // columns 1, Days_centered: all rows, reduced by QR
  vector[3] y_reduced;  // Reaction: all rows, reduced by QR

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

  // distributional parameters
  real<lower=0> sigma;  // residual scale
}
model {
  // priors
  Intercept ~ student_t(3, prior_location, prior_scale);  // default
  b_Days ~ normal(0, 20);  // set by the user
  sigma ~ exponential(0.02);  // set by the user

  // likelihood
  // gaussian likelihood of Reaction, from sufficient statistics
  reduced_likelihood_lp(Intercept, b_Days, sigma, X_reduced, y_reduced, N);
}
generated quantities {
  // population-level effects
  real b_Intercept = Intercept - b_Days * mean_Days;  // intercept with all predictors at 0
}
