# Writes brms_numbers.json: brms's results for the draws of tests/support/prediction_cases.py. From the project root:
#
#   python tests/support/prediction_cases.py DIRECTORY && Rscript tests/prediction/brms_numbers.R DIRECTORY

source("tests/support/brms_with_draws.R")
directory <- commandArgs(TRUE)[1]
read_table <- function(name) {
  table <- read.csv(file.path(directory, name))
  table$flag <- as.logical(table$flag)
  table
}
data <- read_table("data.csv")
newdata <- read_table("newdata.csv")
input <- jsonlite::fromJSON(file.path(directory, "cases.json"), simplifyDataFrame = FALSE, simplifyMatrix = FALSE)

call_method <- function(method, fit, arguments, ...) {
  if (is.character(arguments$re_formula)) arguments$re_formula <- as.formula(arguments$re_formula)
  if (!is.null(arguments$conditions)) arguments$conditions <- as.data.frame(arguments$conditions)
  do.call(method, c(list(fit, ...), arguments))
}

# Reshape an array by category to a matrix with one row per observation and category, ordered by observation.
stack_categories <- function(x) if (length(dim(x)) == 3) matrix(aperm(x, c(3, 1, 2)), ncol = dim(x)[2]) else x

serialize_effect <- function(frame) {
  result_columns <- frame[grep("__$", names(frame))]
  list(
    columns = names(frame), values = lapply(result_columns, function(x) if (is.factor(x)) as.character(x) else x),
    levels = as.list(levels(frame$effect2__)), points = nrow(attr(frame, "points"))
  )
}

results <- lapply(names(input$cases), function(name) {
  case <- input$cases[[name]]
  family <- if (grepl("(", case[[2]], fixed = TRUE)) eval(str2lang(case[[2]])) else case[[2]]
  is_bf_call <- startsWith(case[[1]][1], "bf(")
  formula <- if (is_bf_call) eval(str2lang(case[[1]])) else do.call(bf, lapply(case[[1]], as.formula))
  draws <- read_draws(file.path(directory, paste0(name, ".csv")))
  fit <- brms_with_draws(formula, data, draws, input$chains, family = family)
  loo_result <- loo(fit)
  selected_rows <- seq(1, nrow(data), by = 3)
  list(
    log_lik = log_lik(fit, newdata, draw_ids = c(7, 300)),
    fitted = lapply(c(list(list()), case[[3]]), function(arguments) {
      stack_categories(call_method(fitted, fit, arguments, newdata))
    }),
    effects = lapply(case[[4]], function(arguments) {
      lapply(call_method(conditional_effects, fit, arguments, resolution = input$resolution), serialize_effect)
    }),
    loo = loo_result$estimates,
    loo_rows = cbind(loo_result$pointwise[, 1:2], do.call(cbind, loo_result$diagnostics))[selected_rows, ],
    waic = waic(fit)$estimates,
    r2 = tryCatch(bayes_R2(fit), error = function(condition) list())
  )
})
names(results) <- names(input$cases)
results$versions <- sapply(c("brms", "loo"), function(name) as.character(packageVersion(name)), simplify = FALSE)
jsonlite::write_json(results, "tests/prediction/brms_numbers.json", digits = I(8), auto_unbox = TRUE)
