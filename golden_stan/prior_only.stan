// time ~ age + sex + (1 | patient)
// Family: lognormal; identity link for mu
// Prior only: the likelihood is omitted.
//
// Likelihood:
//   time[i] ~ lognormal(mean of log = mu[i], sd of log = sigma)
//   Prior only: the likelihood is omitted.
// Predictors:
//   mu[i] = Intercept + b_age * (age[i] - mean(age))
//       + b_sexfemale * (sexfemale[i] - mean(sexfemale)) + r_patient[patient[i]]
// Terms:
//   r_patient[j] ~ normal(mean = 0, sd = sd_patient)   [for each level j of patient]
// Priors:
//   Intercept ~ student_t(df = 3, location = prior_location, scale = prior_scale_log)
//       [default; at the mean of the predictors]
//   b_age, b_sexfemale ~ normal(mean = 0, sd = 1)   [set by the user]
//   sd_patient ~ student_t(df = 3, location = 0, scale = prior_scale_log), lower bound = 0
//       [default]
//   sigma ~ student_t(df = 3, location = 0, scale = prior_scale_log), lower bound = 0
//       [default; residual scale]
data {
  int<lower=0> N_patient;  // levels of patient

  // population-level effects
  real mean_age;  // mean of age
  real mean_sexfemale;  // mean of sexfemale

  // constants of the default priors
  real prior_location;  // median of log(time)
  real<lower=0> prior_scale_log;  // MAD of log(time), at least 2.5

  // output
  // 0 skips the large generated quantities; frmstan passes 0 and computes them itself
  int<lower=0, upper=1> recover;
}
parameters {
  // population-level effects
  real Intercept;  // at the mean of the predictors
  real b_age;
  real b_sexfemale;

  // (1 | patient)
  real<lower=0> sd_patient;
  vector[N_patient] z_patient;  // non-centered

  // distributional parameters
  real<lower=0> sigma;  // residual scale
}
model {
  // priors
  Intercept ~ student_t(3, prior_location, prior_scale_log);  // default
  b_age ~ normal(0, 1);  // set by the user
  b_sexfemale ~ normal(0, 1);  // set by the user
  sd_patient ~ student_t(3, 0, prior_scale_log);  // default
  sigma ~ student_t(3, 0, prior_scale_log);  // default

  // (1 | patient)
  z_patient ~ std_normal();
}
generated quantities {
  // population-level effects
  // intercept with all predictors at 0
  real b_Intercept = Intercept - b_age * mean_age - b_sexfemale * mean_sexfemale;

  // computed only if recover == 1
  vector[recover ? N_patient : 0] r_patient;
  if (recover) {
    // (1 | patient)
    r_patient = sd_patient * z_patient;
  }
}
