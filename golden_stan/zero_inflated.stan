// count ~ spp + mined + (1 | site); zi ~ mined
// Family: zero_inflated_poisson; log link for mu, logit link for zi
//
// Likelihood:
//   count[i] ~ mixture(zi[i]: point_mass(0), 1 - zi[i]: poisson(mean = mu[i]))
//       [the mixture lists probability: component]
// Predictors:
//   log(mu[i]) = Intercept + X_centered[i]' b + r_site[site[i]]
//   logit(zi[i]) = Intercept_zi + b_zi_minedno * (minedno[i] - mean(minedno))
// Terms:
//   r_site[j] ~ normal(mean = 0, sd = sd_site)   [for each level j of site]
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale_log)
//       [default; at the mean of the predictors]
//   b ~ flat   [default; sppPR, sppDM, sppECMA, sppECML, sppDESML, sppDF, minedno]
//   Intercept_zi ~ logistic(location = 0, scale = 1)   [default; at the mean of the predictors]
//   b_zi_minedno ~ flat   [default]
//   sd_site ~ student_t(df = 3, location = 0, scale = prior_scale_log), lower bound = 0
//       [default]
// Data:
//   X_centered
//       [design columns, each minus its mean: sppPR, sppDM, sppECMA, sppECML, sppDESML, sppDF,
//       minedno]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - The population-level coefficients are whitened by a fixed linear map, so they are nearly
//     uncorrelated; their priors apply on the original scale.
//   - (1 | site) is partially centered: each level is standardized by its approximate mean and sd,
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

  // Adds the zero_inflated_poisson log likelihood, up to a constant. The log likelihood is expanded
  // into terms. Rows with identical inputs to a term are aggregated, and constant terms are
  // dropped.
  void zero_inflated_poisson_likelihood_lp(vector log_mu, vector logit_zi,
        data vector n_rows_row_groups, data vector n_rows_row_groups2,
        data vector n_rows_row_groups3, array[] int row_groups2_to_logit_zi,
        array[] int row_groups3_to_log_mu, array[] int row_groups_to_log_mu,
        array[] int row_groups_to_logit_zi, data vector sum_count_row_groups3) {
    int N_row_groups = rows(n_rows_row_groups);
    int N_row_groups3 = rows(n_rows_row_groups3);
    vector[N_row_groups] logit_zi_row_groups = logit_zi[row_groups_to_logit_zi];
    vector[N_row_groups3] log_mu_row_groups3 = log_mu[row_groups3_to_log_mu];
    target += dot_product(n_rows_row_groups,
          log_sum_exp(log_inv_logit(logit_zi_row_groups),
            log1m_inv_logit(logit_zi_row_groups) - exp(log_mu[row_groups_to_log_mu])));
    target += dot_product(n_rows_row_groups2, log1m_inv_logit(logit_zi[row_groups2_to_logit_zi]));
    target += dot_product(sum_count_row_groups3, log_mu_row_groups3)
        - dot_product(n_rows_row_groups3, exp(log_mu_row_groups3));
  }
}
data {
  int<lower=0> N_site;  // levels of site
  int<lower=0> N_log_mu;  // rows with the same log_mu
  int<lower=0> N_logit_zi;  // rows with the same logit_zi
  int<lower=0> N_row_groups;  // rows with the same logit_zi and log_mu, where count == 0
  int<lower=0> N_row_groups2;  // rows with the same logit_zi, where count != 0
  int<lower=0> N_row_groups3;  // rows with the same log_mu, where count != 0

  // population-level effects
  vector[8] b_center;  // approximate posterior mean of Intercept, b
  matrix[8, 8] L_b;  // Cholesky factor of their approximate covariance
  vector[7] means_X;  // means of the design matrix's columns

  // (1 | site)
  vector[N_site] information_site;  // approximate Fisher information about each level's effects
  vector[N_site] score_site_base;  // approximate score, with the other parameters at 0
  matrix[N_site, 8] score_site_per_b;  // decrease of the score per unit of b

  // rows with the same log_mu
  // design matrix: 1, sppPR, sppDM, sppECMA, sppECML, sppDESML, sppDF, minedno
  matrix[N_log_mu, 8] X;
  array[N_log_mu] int<lower=1, upper=N_site> site;  // level of site

  // rows with the same logit_zi
  vector[N_logit_zi] minedno_zi_centered;  // covariate minedno, minus its mean

  // rows with the same logit_zi and log_mu, where count == 0
  vector[N_row_groups] n_rows_row_groups;  // number of rows in each group
  // index of each among the rows with the same log_mu
  array[N_row_groups] int<lower=1, upper=N_log_mu> row_groups_to_log_mu;
  // index of each among the rows with the same logit_zi
  array[N_row_groups] int<lower=1, upper=N_logit_zi> row_groups_to_logit_zi;

  // rows with the same logit_zi, where count != 0
  vector[N_row_groups2] n_rows_row_groups2;  // number of rows in each group
  // index of each among the rows with the same logit_zi
  array[N_row_groups2] int<lower=1, upper=N_logit_zi> row_groups2_to_logit_zi;

  // rows with the same log_mu, where count != 0
  vector[N_row_groups3] n_rows_row_groups3;  // number of rows in each group
  // index of each among the rows with the same log_mu
  array[N_row_groups3] int<lower=1, upper=N_log_mu> row_groups3_to_log_mu;
  vector[N_row_groups3] sum_count_row_groups3;  // sum of count in each group

  // population-level effects on zi
  real mean_zi_minedno;  // mean of minedno

  // constants of the default priors
  real prior_location;  // median of log(count)
  real<lower=0> prior_scale_log;  // MAD of log(count), at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  vector[8] b_whitened;  // whitened Intercept, b

  // population-level effects on zi
  real Intercept_zi;  // at the mean of the predictors
  real b_zi_minedno;

  // (1 | site)
  real<lower=0> sd_site;
  vector[N_site] z_site;  // partially centered
}
model {
  // population-level effects
  vector[8] b_with_intercept = b_center + L_b * b_whitened;  // Intercept, b
  real Intercept = b_with_intercept[1];  // at the mean of the predictors

  // (1 | site)
  // columns: r_site, log_density (row 1)
  matrix[N_site, 2] effects_site =
      partially_center(b_with_intercept, sd_site, z_site, information_site, score_site_base,
        score_site_per_b);

  vector[N_log_mu] log_mu = X * b_with_intercept + effects_site[site, 1];
  vector[N_logit_zi] logit_zi = Intercept_zi + b_zi_minedno * minedno_zi_centered;

  // priors
  Intercept ~ student_t(3, prior_location, prior_scale_log);  // default
  Intercept_zi ~ logistic(0, 1);  // default
  sd_site ~ student_t(3, 0, prior_scale_log);  // default

  // (1 | site)
  target += effects_site[1, 2];  // normal prior, with the Jacobian of the partial centering

  // likelihood
  // zero_inflated_poisson likelihood of count
  zero_inflated_poisson_likelihood_lp(log_mu, logit_zi, n_rows_row_groups, n_rows_row_groups2,
        n_rows_row_groups3, row_groups2_to_logit_zi, row_groups3_to_log_mu, row_groups_to_log_mu,
        row_groups_to_logit_zi, sum_count_row_groups3);
}
generated quantities {
  // population-level effects on zi
  // intercept with all predictors at 0
  real b_zi_Intercept = Intercept_zi - b_zi_minedno * mean_zi_minedno;

  // computed only if recover == 1
  real Intercept;  // at the mean of the predictors
  vector[recover ? 7 : 0] b;  // sppPR, sppDM, sppECMA, sppECML, sppDESML, sppDF, minedno
  real b_Intercept;  // intercept with all predictors at 0
  vector[recover ? N_site : 0] r_site;
  if (recover) {
    // population-level effects
    vector[8] b_with_intercept = b_center + L_b * b_whitened;  // Intercept, b
    Intercept = b_with_intercept[1];
    b = b_with_intercept[2:8];
    b_Intercept = Intercept - dot_product(means_X, b);

    // (1 | site)
    // columns: r_site, log_density (row 1)
    matrix[N_site, 2] effects_site =
        partially_center(b_with_intercept, sd_site, z_site, information_site, score_site_base,
          score_site_per_b);
    r_site = effects_site[:, 1];
  }
}
