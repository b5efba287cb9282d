// rating ~ period + carry + treat + (1 | subject)
// Family: cumulative; probit link for mu
//
// Likelihood:
//   rating[i] ~ ordinal(P(rating[i] <= k) = Phi(Intercept[k] - mu[i]))
//       [categories are numbered from 1, and k runs over all but the last]
// Predictors:
//   mu[i] = b_period * (period[i] - mean(period)) + b_carry * (carry[i] - mean(carry))
//       + b_treat * (treat[i] - mean(treat)) + r_subject[subject[i]]
// Terms:
//   r_subject[j] ~ normal(mean = 0, sd = sd_subject)   [for each level j of subject]
// Priors:
//   b_period, b_carry, b_treat ~ flat   [default]
//   Intercept ~ student_t(df = 3, location = 0, scale = 2.5)
//       [default; ordered; at the mean of the predictors]
//   sd_subject ~ student_t(df = 3, location = 0, scale = 2.5), lower bound = 0   [default]
//
// Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):
//   - The population-level coefficients are whitened by a fixed linear map, so they are nearly
//     uncorrelated; their priors apply on the original scale.
//   - (1 | subject) is partially centered: each level is standardized by its approximate mean and
//     sd, conditional on the other parameters. The centering weights are data and do not affect
//     the posterior.
//   - The log likelihood is expanded into terms, and the rows are partitioned by which terms
//     apply.
functions {
  // Partial centering: maps the sampled values to coefficients S u, where S S' is their prior
  // covariance and u ~ std_normal(). With C C' = I + S' information S, u = C'^-1 (C^-1 S' score +
  // sampled values). This is a bijection for any information and score, which affect only the
  // speed. The last result is the log prior density with the log-Jacobian.
  matrix partially_center(vector Intercept, vector b_with_intercept, real sd, vector z,
        data vector information, data vector score_base, data matrix score_per_Intercept,
        data matrix score_per_b) {
    int N_levels = rows(z);
    vector[N_levels] score = score_base - score_per_b * b_with_intercept
        - score_per_Intercept * Intercept;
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

  // Adds the cumulative log likelihood, up to a constant. The log likelihood is expanded into
  // terms, and the rows are partitioned by which terms apply.
  void cumulative_likelihood_lp(vector Intercept, vector mu, array[] int case2_to_rows,
        array[] int case3_to_rows, array[] int case_to_rows, array[] int position_rating,
        array[] int position_rating_case2, array[] int position_rating_case3,
        array[] int position_rating_case3_2) {
    int N_case3 = size(case3_to_rows);
    int N_case = size(case_to_rows);
    int N_case2 = size(case2_to_rows);
    vector[N_case3] mu_case3 = mu[case3_to_rows];
    vector[N_case3] Intercept_minus_mu = Intercept[position_rating_case3] - mu_case3;
    vector[N_case3] Intercept_minus_mu_case3 = Intercept[position_rating_case3_2] - mu_case3;
    vector[N_case3] Intercept_minus_mu_case3_2 =
        (Intercept_minus_mu - Intercept_minus_mu_case3) / 2;
    vector[N_case3] abs_Intercept_minus_mu = abs(Intercept_minus_mu_case3 + Intercept_minus_mu) / 2;
    target += std_normal_lcdf(Intercept[position_rating] - mu[case_to_rows]);
    target += std_normal_lcdf(-(Intercept[position_rating_case2] - mu[case2_to_rows]));
    target += log(Phi(Intercept_minus_mu_case3_2 - abs_Intercept_minus_mu)
          - Phi(-Intercept_minus_mu_case3_2 - abs_Intercept_minus_mu));
  }
}
data {
  int<lower=0> N_subject;  // levels of subject
  int<lower=0> N_rows;  // rows
  int<lower=0> N_case2;  // rows, where rating != 1 and rating > 3
  int<lower=0> N_case3;  // rows, where rating != 1 and rating <= 3
  int<lower=0> N_case;  // rows, where rating == 1

  // population-level effects
  vector[3] b_center;  // approximate posterior mean of b_period, b_carry, b_treat
  matrix[3, 3] L_b;  // Cholesky factor of their approximate covariance
  real mean_period;  // mean of period
  real mean_carry;  // mean of carry
  real mean_treat;  // mean of treat

  // (1 | subject)
  // approximate Fisher information about each level's effects
  vector[N_subject] information_subject;
  vector[N_subject] score_subject_base;  // approximate score, with the other parameters at 0
  matrix[N_subject, 3] score_subject_per_Intercept;  // decrease of the score per unit of Intercept
  matrix[N_subject, 3] score_subject_per_b;  // decrease of the score per unit of b

  // rows
  matrix[N_rows, 3] X;  // design matrix: period_centered, carry_centered, treat_centered
  array[N_rows] int<lower=1, upper=N_subject> subject;  // level of subject

  // rows, where rating != 1 and rating > 3
  array[N_case2] int<lower=1, upper=N_rows> case2_to_rows;  // index of each among the rows
  array[N_case2] int<lower=1> position_rating;  // computed from rating

  // rows, where rating != 1 and rating <= 3
  array[N_case3] int<lower=1, upper=N_rows> case3_to_rows;  // index of each among the rows
  array[N_case3] int<lower=1> position_rating_case3;  // computed from rating
  array[N_case3] int<lower=1> position_rating_case3_2;  // computed from rating

  // rows, where rating == 1
  array[N_case] int<lower=1, upper=N_rows> case_to_rows;  // index of each among the rows
  array[N_case] int<lower=1> position_rating_case;  // computed from rating

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  vector[3] b_whitened;  // whitened b_period, b_carry, b_treat

  // thresholds
  ordered[3] Intercept;  // at the mean of the predictors

  // (1 | subject)
  real<lower=0> sd_subject;
  vector[N_subject] z_subject;  // partially centered
}
transformed parameters {
  // population-level effects
  vector[3] b_with_intercept = b_center + L_b * b_whitened;  // b_period, b_carry, b_treat
}
model {
  // (1 | subject)
  // columns: r_subject, log_density (row 1)
  matrix[N_subject, 2] effects_subject =
      partially_center(Intercept, b_with_intercept, sd_subject, z_subject, information_subject,
        score_subject_base, score_subject_per_Intercept, score_subject_per_b);

  vector[N_rows] mu = X * b_with_intercept + effects_subject[subject, 1];

  // priors
  Intercept ~ student_t(3, 0, 2.5);  // default
  sd_subject ~ student_t(3, 0, 2.5);  // default

  // (1 | subject)
  target += effects_subject[1, 2];  // normal prior, with the Jacobian of the partial centering

  // likelihood
  // cumulative likelihood of rating
  cumulative_likelihood_lp(Intercept, mu, case2_to_rows, case3_to_rows, case_to_rows,
        position_rating_case, position_rating, position_rating_case3, position_rating_case3_2);
}
generated quantities {
  // population-level effects
  real b_period = b_with_intercept[1];
  real b_carry = b_with_intercept[2];
  real b_treat = b_with_intercept[3];

  // thresholds
  // with all predictors at 0
  vector[3] b_Intercept = Intercept + b_period * mean_period + b_carry * mean_carry
      + b_treat * mean_treat;

  // computed only if recover == 1
  vector[recover ? N_subject : 0] r_subject;
  if (recover) {
    // (1 | subject)
    // columns: r_subject, log_density (row 1)
    matrix[N_subject, 2] effects_subject =
        partially_center(Intercept, b_with_intercept, sd_subject, z_subject, information_subject,
          score_subject_base, score_subject_per_Intercept, score_subject_per_b);
    r_subject = effects_subject[:, 1];
  }
}
