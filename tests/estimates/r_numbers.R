# Writes r_numbers.json: the results of emmeans and marginaleffects for tests/support/estimate_cases.py. From the project root:
#
#   python tests/support/estimate_cases.py DIRECTORY && Rscript tests/estimates/r_numbers.R DIRECTORY

source("tests/support/brms_with_draws.R")
suppressMessages({library(emmeans); library(marginaleffects)})
emm_options(msg.interaction = FALSE, msg.nesting = FALSE)
options(marginaleffects_posterior_center = mean, marginaleffects_safe = FALSE)
set.seed(1)
directory <- commandArgs(TRUE)[1]
data <- read.csv(file.path(directory, "data.csv"))
input <- jsonlite::fromJSON(file.path(directory, "cases.json"), simplifyDataFrame = FALSE, simplifyMatrix = FALSE)

# Return the labels and the posterior mean, or the estimate, standard error, limits and any p-value.
serialize_result <- function(result, is_posterior) {
  if (!inherits(result, "emmGrid")) {
    names <- if (is_posterior) "estimate" else c("estimate", "std.error", "conf.low", "conf.high")
    return(list(values = unname(as.matrix(as.data.frame(result)[names]))))
  }
  table <- if (is_posterior) summary(result, point.est = mean) else summary(result, infer = TRUE)
  estimate <- attr(table, "estName")
  has_tests <- result@misc$estType %in% c("pairs", "contrast")
  names <- if (is_posterior) estimate else c(estimate, "SE", attr(table, "clNames"), if (has_tests) "p.value")
  table <- as.data.frame(table)
  labels <- table[seq_len(match(estimate, names(table)) - 1)]
  list(labels = lapply(labels, function(x) as.list(as.character(x))), values = unname(as.matrix(table[names])))
}

run_calls <- function(m, calls, is_posterior) {
  sapply(calls, function(code) serialize_result(eval(str2lang(code)), is_posterior), simplify = FALSE)
}
parse_family <- function(text) if (grepl("(", text, fixed = TRUE)) eval(str2lang(text)) else text

results <- list()
for (name in names(input$posterior)) {
  case <- input$posterior[[name]]
  draws <- read_draws(file.path(directory, paste0(name, ".csv")))
  fit <- brms_with_draws(eval(str2lang(case[[1]])), data, draws, input$chains, family = parse_family(case[[2]]))
  results[[name]] <- run_calls(fit, case[[3]], TRUE)
}
for (name in names(input$ml)) {
  case <- input$ml[[name]]
  fit <- do.call(glmmTMB::glmmTMB, list(as.formula(case[[1]]), quote(data), family = case[[2]]))
  results[[name]] <- run_calls(fit, case[[3]], FALSE)
}
packages <- c("brms", "emmeans", "glmmTMB", "marginaleffects")
results$versions <- sapply(packages, function(name) as.character(packageVersion(name)), simplify = FALSE)
jsonlite::write_json(results, "tests/estimates/r_numbers.json", digits = I(9), auto_unbox = TRUE, na = "null")
