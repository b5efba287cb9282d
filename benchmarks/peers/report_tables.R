# Prints the CPU seconds of R's counterparts of the reporting tables, for report_tables.py.

source("tests/support/brms_with_draws.R")
directory <- commandArgs(TRUE)[1]
data <- read.csv(file.path(directory, "data.csv"))
formula <- as.formula(readLines(file.path(directory, "formula.txt")))
labels <- readLines(file.path(directory, "labels.txt"))
path <- file.path(directory, "draws.bin")
draws <- matrix(readBin(path, "double", file.size(path) / 8), ncol = length(labels), dimnames = list(NULL, labels))
fit <- brms_with_draws(formula, data, draws, 4, family = bernoulli())
ml_fit <- glmmTMB::glmmTMB(formula, data, family = binomial())

measure <- function(call) min(replicate(2, sum(system.time(suppressWarnings(call()))[1:2])))
cat(jsonlite::toJSON(auto_unbox = TRUE, lapply(FUN = measure, list(
  ratios = function() posterior_summary(exp(fixef(fit, summary = FALSE)), robust = TRUE),
  p_direction = function() bayestestR::p_direction(fit),
  rope = function() bayestestR::rope(fit, verbose = FALSE),
  icc = function() performance::icc(fit, null_model = ml_fit),  # without it, performance samples a null model
  ml_icc = function() performance::icc(ml_fit),
  ranef_draws = function() as.data.frame.table(ranef(fit, summary = FALSE)$g)
))))
