# Times glmmTMB for maximum_likelihood.py. Usage: Rscript fit_glmmtmb.R jobs.json results.json
suppressMessages(suppressWarnings(library(glmmTMB)))
paths <- commandArgs(trailingOnly = TRUE)
get_cpu_seconds <- function() sum(proc.time()[1:2])

fit_model <- function(job, data) {
  glmmTMB(as.formula(job$formula), data, eval(str2lang(job$family)), ziformula = as.formula(job$zi))
}

# Runs 10,000 steps with the inverse Hessian as proposal covariance, and returns the last half, thinned by 5.
run_metropolis <- function(fit) {
  point <- fit$fit$par
  cholesky_factor <- t(chol(vcov(fit, full = TRUE)))
  log_density <- -fit$obj$fn(point)
  chain <- matrix(0, 10000, length(point))
  for (step in seq_len(nrow(chain))) {
    proposal <- point + drop(cholesky_factor %*% rnorm(length(point)))
    proposal_log_density <- -fit$obj$fn(proposal)
    if (isTRUE(log(runif(1)) < proposal_log_density - log_density)) {
      point <- proposal
      log_density <- proposal_log_density
    }
    chain[step, ] <- point
  }
  chain[seq(5005, 10000, 5), ]
}

run_job <- function(job) {
  data <- read.csv(job$data_path, stringsAsFactors = TRUE)
  seconds <- numeric()
  while (length(seconds) < 7 && sum(seconds) < 3) {
    start <- get_cpu_seconds()
    fit <- fit_model(job, data)
    seconds <- c(seconds, get_cpu_seconds() - start)
  }
  result <- list(seconds = median(seconds), loglik = -fit$fit$objective)
  if (job$run_metropolis) {
    set.seed(1)
    start <- get_cpu_seconds()
    result$draws <- run_metropolis(fit)
    result$metropolis_seconds <- get_cpu_seconds() - start
  }
  result
}

jsonlite::write_json(lapply(jsonlite::read_json(paths[1]), run_job), paths[2], auto_unbox = TRUE, digits = NA)
