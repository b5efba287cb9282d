# Writes brms_numbers.json: brms's results for the models in tests/support/composite_cases.py. From the project's root:
#
#   python tests/support/composite_cases.py DIRECTORY && Rscript tests/binding/brms_numbers.R DIRECTORY

source("tests/support/brms_with_draws.R")
input_directory <- commandArgs(TRUE)[1]
data <- read.csv(file.path(input_directory, "data.csv"))
data$o <- ordered(data$o, c("low", "mid", "high", "top"))
data$early <- as.logical(data$early)
cases <- jsonlite::fromJSON(file.path(input_directory, "cases.json"))

# Return `value`, or the error message if brms fails to compute it.
try_evaluate <- function(value) tryCatch(suppressWarnings(suppressMessages(value)), error = conditionMessage)
# Return the sum of each draw's values, weighted by their positions.
compute_checksum <- function(values) rowSums(matrix(values * seq_along(values), nrow(values)), na.rm = TRUE)

results <- sapply(names(cases), simplify = FALSE, function(name) try_evaluate({
  formula <- eval(str2lang(cases[[name]]))
  p <- default_prior(formula, data)
  fit <- brms_with_draws(formula, data, read_draws(file.path(input_directory, paste0(name, ".csv"))))
  responses <- if (is.mvbrmsformula(formula)) as.list(formula$responses) else list(NULL)
  list(
    priors = paste(p$class, p$coef, p$group, p$resp, p$dpar, p$nlpar, p$prior, sep = "|"),
    log_lik = try_evaluate(lapply(responses, function(resp) compute_checksum(log_lik(fit, resp = resp)))),
    epred = try_evaluate(lapply(responses, function(resp) compute_checksum(posterior_epred(fit, resp = resp)))),
    joint = try_evaluate(compute_checksum(log_lik(fit)))
  )
}))
results$versions <- list(brms = as.character(packageVersion("brms")))
jsonlite::write_json(results, "tests/binding/brms_numbers.json", digits = I(10), auto_unbox = TRUE)
