// incidence | trials(size) ~ period + (1 | herd)
// Family: binomial; logit link for mu
//
// Likelihood:
//   incidence[i] ~ binomial(trials = size[i], probability = mu[i])
// Predictors:
//   logit(mu[i]) = Intercept + b_period1 * (period1[i] - mean(period1))
//       + b_period2 * (period2[i] - mean(period2)) + b_period3 * (period3[i] - mean(period3))
//       + r_herd[herd[i]]
// Terms:
//   r_herd[j] ~ normal(mean = 0, sd = sd_herd)   [for each level j of herd]
// Priors:
//   Intercept ~ student_t(df = 3, location = 0, scale = 2.5)
//       [default; at the mean of the predictors]
//   b_period1, b_period2, b_period3 ~ flat   [default]
//   sd_herd ~ student_t(df = 3, location = 0, scale = 2.5), lower bound = 0   [default]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - (1 | herd) is jointly centered: the levels are rotated, each axis is sampled in units of its
//     approximate conditional sd, and the population-level coefficients are shifted to match. Any
//     weights give the same posterior.
//   - The population-level coefficients are whitened by a fixed linear map, so they are nearly
//     uncorrelated; their priors apply on the original scale.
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
  matrix partially_center(real sd, vector z, data vector information, data matrix rotation,
        data vector score_base) {
    int N_levels = rows(z);
    // ratio of prior sd to conditional sd
    vector[N_levels] chol_precision = sqrt(1 + rep_vector(square(sd), N_levels) .* information);
    vector[N_levels] whitened_mean = sd * score_base ./ chol_precision;
    vector[N_levels] u = (whitened_mean + z) ./ chol_precision;  // rotated standardized effects
    vector[N_levels] u_levels = rotation * u;
    vector[N_levels] r = sd * u_levels;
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
}
data {
  int<lower=0> N_herd;  // levels of herd
  int<lower=0> N;  // rows

  // response
  array[N] int<lower=0> incidence;  // response incidence
  array[N] int<lower=0> size;  // trials

  // population-level effects
  vector[4] b_center;  // approximate posterior mean of Intercept, b_period1, b_period2, b_period3
  matrix[4, 4] L_b;  // Cholesky factor of their approximate covariance
  vector[4] b_shift_base;  // approximate shift, with the other parameters at 0
  matrix[4, N_herd] b_shift_per_r_herd;  // decrease of the shift per unit of r_herd
  matrix[N, 4] X;  // design matrix: 1, period1_centered, period2_centered, period3_centered
  real mean_period1;  // mean of period1
  real mean_period2;  // mean of period2
  real mean_period3;  // mean of period3

  // (1 | herd)
  // a level's approximate standard error, the unit of the softplus of sd_herd
  real<lower=0> unit_sd_herd;
  real<lower=0> width_sd_herd;  // width of the softplus of sd_herd; 1 is the log scale
  vector[N_herd] information_herd;  // approximate Fisher information about each level's effects
  // orthogonal, levels by axes; the score and information have an element per axis
  matrix[N_herd, N_herd] rotation_herd;
  vector[N_herd] score_herd_base;  // approximate score, with the other parameters at 0

  // groups of herd
  array[N] int<lower=1, upper=N_herd> herd;  // level of herd

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  vector[4] b_whitened;  // whitened Intercept, b_period1, b_period2, b_period3

  // (1 | herd)
  real raw_sd_herd;  // sd_herd on the softplus scale
  vector[N_herd] z_herd;  // partially centered
}
transformed parameters {
  // (1 | herd)
  real sd_herd = softplus_sd(raw_sd_herd, unit_sd_herd, width_sd_herd);
}
model {
  // population-level effects
  // Intercept, b_period1, b_period2, b_period3
  vector[4] b_with_intercept = b_center + L_b * b_whitened;

  // (1 | herd)
  // columns: r_herd, log_density (row 1)
  matrix[N_herd, 2] effects_herd =
      partially_center(sd_herd, z_herd, information_herd, rotation_herd, score_herd_base);

  // population-level effects
  // change in the conditional mean due to the jointly centered effects
  vector[4] b_shift = b_shift_base - b_shift_per_r_herd * effects_herd[:, 1];
  vector[4] b_shifted = b_with_intercept + b_shift;  // Intercept, b_period1, b_period2, b_period3
  real Intercept = b_shifted[1];  // at the mean of the predictors

  vector[N] logit_mu = X * b_shifted + effects_herd[herd, 1];

  // priors
  Intercept ~ student_t(3, 0, 2.5);  // default
  sd_herd ~ student_t(3, 0, 2.5);  // default

  // (1 | herd)
  target += effects_herd[1, 2];  // normal prior, with the Jacobian of the partial centering

  // Jacobians of the softplus transforms
  softplus_sd_jacobian_lp(raw_sd_herd, unit_sd_herd, width_sd_herd);

  // likelihood
  incidence ~ binomial_logit(size, logit_mu);
}
generated quantities {
  // computed only if recover == 1
  real Intercept;  // at the mean of the predictors
  real b_period1;
  real b_period2;
  real b_period3;
  real b_Intercept;  // intercept with all predictors at 0
  vector[recover ? N_herd : 0] r_herd;
  if (recover) {
    // population-level effects
    // Intercept, b_period1, b_period2, b_period3
    vector[4] b_with_intercept = b_center + L_b * b_whitened;

    // (1 | herd)
    // columns: r_herd, log_density (row 1)
    matrix[N_herd, 2] effects_herd =
        partially_center(sd_herd, z_herd, information_herd, rotation_herd, score_herd_base);

    // population-level effects
    // change in the conditional mean due to the jointly centered effects
    vector[4] b_shift = b_shift_base - b_shift_per_r_herd * effects_herd[:, 1];
    vector[4] b_shifted = b_with_intercept + b_shift;  // Intercept, b_period1, b_period2, b_period3
    Intercept = b_shifted[1];
    b_period1 = b_shifted[2];
    b_period2 = b_shifted[3];
    b_period3 = b_shifted[4];
    b_Intercept = Intercept - b_period1 * mean_period1 - b_period2 * mean_period2
        - b_period3 * mean_period3;

    // (1 | herd)
    r_herd = effects_herd[:, 1];
  }
}
