# Prints the CPU seconds of loo's, brms's and lme4's model comparison functions, and loo's results, as JSON.
# Arguments: the directory with data.csv, small.csv, large.csv and elpd.csv, and the path of brms_with_draws.R.
arguments <- commandArgs(trailingOnly = TRUE)
source(arguments[2])
read_table <- function(name) read_draws(file.path(arguments[1], paste0(name, ".csv")))
data <- read_table("data")
draws <- read_table("large")
elpd <- as.matrix(read_table("elpd"))
small <- brms_with_draws(y ~ x, data, read_table("small"), chains = 4)
large <- brms_with_draws(y ~ x + z, data, draws, chains = 4)
ml_fits <- lapply(c(y ~ x + (1 | g), y ~ x + z + (1 | g)), lme4::lmer, data = data, REML = FALSE)

# brms's own callbacks need a compiled model. These are vectorized over the draws, which makes them faster than brms's.
design <- cbind(1, data$x, data$z)
points <- cbind(draws$b_Intercept, draws$b_x, draws$b_z, log(draws$sigma))
compute_log_lik <- function(x, upars, i, ...) dnorm(data$y[i], drop(upars[, 1:3] %*% design[i, ]), exp(upars[, 4]), TRUE)
compute_log_posterior <- function(x, upars, ...) {
  -0.5 * colSums((data$y - tcrossprod(design, upars[, 1:3]))^2) * exp(-2 * upars[, 4]) - (nrow(data) - 1) * upars[, 4]
}
match_moments <- function() {
  result <<- loo::loo_moment_match(
    list(), loo(large), function(x, ...) points, function(x, i, ...) compute_log_lik(x, points, i),
    function(x, pars, ...) pars, compute_log_posterior, compute_log_lik
  )
}
tasks <- list(
  moment_match = match_moments,
  stacking = function() loo::stacking_weights(elpd),
  pseudobma = function() loo::pseudobma_weights(elpd),
  pp_average = function() pp_average(small, large, weights = c(1, 2)),
  posterior_average = function() posterior_average(small, large, weights = c(1, 2), missing = 0),
  anova = function() anova(ml_fits[[1]], ml_fits[[2]])
)
seconds <- lapply(tasks, function(task) sum(system.time(suppressWarnings(task()))[1:2]))
output <- list(seconds = seconds, outlier_elpd = result$pointwise[1, "elpd_loo"])
cat(jsonlite::toJSON(output, auto_unbox = TRUE))
