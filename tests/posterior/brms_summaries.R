# Writes brms_summaries.json: brms's summaries of fixed draws. brms_summaries.py writes the draws and runs this script.

source("tests/support/brms_with_draws.R")
invisible(Sys.setlocale("LC_COLLATE", "C"))
input_directory <- commandArgs(TRUE)[1]
chains <- as.integer(commandArgs(TRUE)[2])

serialize_matrix <- function(x) list(names = unname(dimnames(as.array(as.matrix(x)))), values = unname(as.matrix(x)))
serialize_array <- function(x) list(names = unname(dimnames(x)), values = unname(x))
serialize_first_and_last <- function(x) serialize_array(x[c(1, dim(x)[1]), , , drop = FALSE])

summarize_case <- function(name, case) {
  input <- jsonlite::fromJSON(file.path(input_directory, paste0(name, ".json")))
  data <- as.data.frame(input$columns)
  for (column in names(input$levels)) data[[column]] <- factor(data[[column]], input$levels[[column]])
  draws <- read_draws(file.path(input_directory, paste0(name, ".csv")))
  fit <- brms_with_draws(
    do.call(bf, lapply(case$formula, as.formula)), data, draws, chains, family = case$family, sample_prior = "yes",
    prior = if (!is.null(case$prior)) eval(str2lang(case$prior))
  )
  serialize_tables <- function(s) {
    lapply(Filter(NROW, c(s$random, unclass(s)[c("fixed", "spec_pars", "splines")])), serialize_matrix)
  }
  test_hypothesis <- function(arguments) {
    arguments$hypothesis <- unlist(arguments$hypothesis)
    head(do.call(hypothesis, c(list(fit), arguments))$hypothesis, 4)
  }
  has_groups <- nrow(fit$ranef) > 0
  selected_variables <- names(draws)[unique(round(seq(1, ncol(draws), length.out = 6)))]
  list(
    summary = serialize_tables(summary(fit)),
    robust_summary = serialize_tables(summary(fit, prob = 0.8, robust = TRUE, mc_se = TRUE))["fixed"],
    mc_se_summary = serialize_tables(summary(fit, mc_se = TRUE))["fixed"],
    fixef = serialize_matrix(fixef(fit, probs = c(0.1, 0.5))),
    ranef = if (has_groups) lapply(ranef(fit), serialize_first_and_last),
    coef = if (has_groups) lapply(coef(fit, robust = TRUE, probs = 0.9), serialize_first_and_last),
    varcorr = if (has_groups) lapply(VarCorr(fit, probs = 0.25), lapply, serialize_array),
    rhat = as.list(rhat(fit)[selected_variables]),
    neff_ratio = as.list(neff_ratio(fit)[selected_variables]),
    hypotheses = lapply(case$hypotheses, test_hypothesis)
  )
}

cases <- jsonlite::read_json("tests/posterior/brms_cases.json")
results <- suppressWarnings(Map(summarize_case, names(cases), cases))
diagnostics <- mget(c("rhat", "ess_bulk", "ess_tail", "mcse_mean", "mcse_median"), asNamespace("posterior"))
compute_diagnostics <- function(x) {
  lapply(diagnostics, function(f) apply(x, 1, function(v) suppressWarnings(f(t(matrix(v, dim(x)[2]))))))
}
results$pathological <- lapply(jsonlite::fromJSON(file.path(input_directory, "pathological.json")), compute_diagnostics)
results$versions <- lapply(c(brms = "brms", posterior = "posterior"), function(p) as.character(packageVersion(p)))
text <- vapply(results, jsonlite::toJSON, "", digits = I(8), auto_unbox = FALSE, null = "null", na = "string")
writeLines(c("{", paste0('"', names(text), '": ', text, collapse = ",\n"), "}"), "tests/posterior/brms_summaries.json")
