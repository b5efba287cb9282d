# Times brms on the draws that summaries.py wrote. Usage: Rscript summaries_brms.R DIRECTORY FORMULA CHAIN_COUNT

source("tests/support/brms_with_draws.R")
arguments <- commandArgs(TRUE)
get_path <- function(name) file.path(arguments[1], name)
labels <- jsonlite::fromJSON(get_path("names.json"))
draws <- matrix(readBin(get_path("draws.bin"), "double", file.size(get_path("draws.bin")) / 8), ncol = length(labels))
colnames(draws) <- labels
fit <- brms_with_draws(as.formula(arguments[2]), read.csv(get_path("data.csv")), draws, as.integer(arguments[3]))

measure_min_seconds <- function(task) {
  seconds <- c()
  while (length(seconds) < 5 && sum(seconds) < 2) seconds <- c(seconds, sum(system.time(suppressWarnings(task()))[1:2]))
  min(seconds)
}
tasks <- list(
  summary = function() capture.output(summary(fit)),
  ranef = function() ranef(fit),
  coef = function() coef(fit),
  hypothesis = function() hypothesis(fit, "x > 0"),
  rhat = function() rhat(fit),
  neff_ratio = function() neff_ratio(fit),
  save = function() saveRDS(fit, get_path("fit.rds")),
  load = function() readRDS(get_path("fit.rds"))
)
cat(jsonlite::toJSON(lapply(tasks, measure_min_seconds), auto_unbox = TRUE))
