# Reference maxima for robustness_mle.py. Usage: Rscript maximize_glmmtmb.R jobs.json results.json
suppressMessages(suppressWarnings(library(glmmTMB)))
paths <- commandArgs(trailingOnly = TRUE)

run_job <- function(job) {
  data <- as.data.frame(lapply(job$data, unlist))
  model_structure <- glmmTMB(as.formula(job$formula), data, eval(str2lang(job$family)), doFit = FALSE)
  objective <- fitTMB(model_structure, doOptim = FALSE)
  is_theta <- names(objective$par) == "theta"
  set.seed(1)
  initial_thetas <- list(0, 1.2, -2, rnorm(sum(is_theta)), rnorm(sum(is_theta), sd = 1.5))
  maxima <- sapply(initial_thetas, function(theta) {
    start <- replace(objective$par * 0, is_theta, theta)
    tryCatch(-nlminb(start, objective$fn, objective$gr)$objective, error = function(error) -Inf)
  })
  loglik_at_theta <- if (length(job$theta)) -as.numeric(objective$fn(unlist(job$theta))) else NA
  list(maximum = max(maxima[is.finite(maxima)]), loglik_at_theta = loglik_at_theta)
}

results <- suppressWarnings(lapply(jsonlite::read_json(paths[1]), run_job))
jsonlite::write_json(results, paths[2], auto_unbox = TRUE, digits = NA, na = "null")
