# Writes r_references.json. r_references.py writes the draws and runs this script.

source("tests/support/brms_with_draws.R")
input_directory <- commandArgs(TRUE)[1]
chains <- as.integer(commandArgs(TRUE)[2])
cases <- jsonlite::read_json("tests/reporting/r_cases.json", simplifyVector = TRUE)

read_dataset <- function(name) {
  data <- read.csv(file.path("frmstan/datasets", paste0(name, ".csv")), stringsAsFactors = TRUE)
  for (column in intersect(names(data), c("Trt", if (name == "cbpp") "period"))) data[[column]] <- factor(data[[column]])
  if (name == "kidney") data$sex <- factor(data$sex, c("male", "female"))
  data
}

describe_draws <- function(name, case) {
  draws <- read_draws(file.path(input_directory, paste0(name, ".csv")))
  fit <- brms_with_draws(bf(as.formula(case[2])), read_dataset(case[1]), draws, chains, family = eval(str2lang(case[3])))
  coefficients <- draws[startsWith(names(draws), "b_")]
  range <- bayestestR::rope_range(fit, verbose = FALSE)
  compute_rope <- function(...) I(bayestestR::rope(coefficients, ...)$ROPE_Percentage)
  list(
    names = names(coefficients), limit = range[2], pd = bayestestR::p_direction(coefficients)$pd,
    default = compute_rope(range = range), full = compute_rope(range = c(-0.3, 0.6), ci = 1),
    central = compute_rope(range = c(-0.3, 0.6), ci = 0.89)
  )
}

compute_icc <- function(case) {
  observations <<- read_dataset(case[1])  # performance refits the null model in the global environment
  family <- eval(str2lang(case[3]), asNamespace("glmmTMB"))
  fit <- eval(bquote(glmmTMB::glmmTMB(.(as.formula(case[2], globalenv())), observations, family = .(family))))
  unlist(performance::icc(fit)[c("ICC_adjusted", "ICC_unadjusted")], use.names = FALSE)
}

references <- list(rope = Map(describe_draws, names(cases$rope), cases$rope), icc = lapply(cases$icc, compute_icc))
jsonlite::write_json(references, "tests/reporting/r_references.json", auto_unbox = TRUE, digits = 10)
