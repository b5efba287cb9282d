# Times emmeans and marginaleffects for estimates.py. Usage: Rscript estimates.R DIRECTORY FORMULA CHAIN_COUNT TASK...

source("tests/support/brms_with_draws.R")
suppressMessages({library(emmeans); library(marginaleffects)})
emm_options(msg.interaction = FALSE)
options(marginaleffects_safe = FALSE)
arguments <- commandArgs(TRUE)
data <- read.csv(file.path(arguments[1], "data.csv"), stringsAsFactors = TRUE)
draws <- read_draws(file.path(arguments[1], "draws.csv"))
formula <- as.formula(arguments[2])
fits <- list(
  posterior = brms_with_draws(formula, data, draws, as.integer(arguments[3]), family = poisson()),
  mle = glmmTMB::glmmTMB(formula, data, family = poisson())
)

measure_min_seconds <- function(code, m) {
  seconds <- c()
  while (length(seconds) < 3 && sum(seconds) < 2) {
    seconds <- c(seconds, sum(system.time(suppressWarnings(eval(str2lang(code))), gcFirst = FALSE)[1:2]))
  }
  min(seconds)
}
results <- lapply(fits, function(m) sapply(arguments[-(1:3)], measure_min_seconds, m, simplify = FALSE))
cat(jsonlite::toJSON(results, auto_unbox = TRUE))
