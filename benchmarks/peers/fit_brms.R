# Fits one job of the sampling benchmark for each seed, using brms on CmdStan with its default settings.
suppressMessages(library(brms))
job <- jsonlite::fromJSON(commandArgs(TRUE)[1])
options(cmdstanr_write_stan_file_dir = job$cache_directory)
get_cpu_seconds <- function() sum(proc.time()[c(1, 2, 4, 5)])  # includes child processes
data <- read.csv(job$data_path, stringsAsFactors = TRUE)
formula <- do.call(bf, lapply(strsplit(job$formula, ";")[[1]], as.formula))
fit_model <- function(...) {
  brm(formula, data, job$family, backend = "cmdstanr", cores = job$cores, refresh = 0, silent = 2, ...)
}

if (job$is_cold_start) {
  print(summary(fit_model()))
  quit()
}
start <- get_cpu_seconds()
invisible(suppressWarnings(fit_model(chains = 1, iter = 2, seed = 1)))  # compiles, and triggers lazy loading
if (!length(job$seeds)) cat(get_cpu_seconds() - start, file = paste0(job$output_prefix, ".compile_seconds"))
for (seed in job$seeds) {
  start <- get_cpu_seconds()
  fit <- suppressWarnings(fit_model(seed = seed))
  seconds <- get_cpu_seconds() - start
  draws <- as.array(fit)
  draws <- draws[, , !dimnames(draws)[[3]] %in% c("lp__", "lprior")]
  writeBin(as.vector(draws), sprintf("%s-%d.bin", job$output_prefix, seed))
  divergences <- sum(nuts_params(fit, pars = "divergent__")$Value)
  measurements <- list(seconds = seconds, divergences = divergences)
  jsonlite::write_json(measurements, sprintf("%s-%d.json", job$output_prefix, seed), auto_unbox = TRUE)
}
