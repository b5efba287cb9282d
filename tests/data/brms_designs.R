# Writes brms_designs.json: brms's design matrices and grouping factors for many formulas on one small table.
# Run in this directory: LANG=C.UTF-8 Rscript brms_designs.R
suppressMessages(library(brms))
library(splines)
invisible(Sys.setlocale("LC_COLLATE", "C"))
set.seed(1)
n <- 18
shuffle_values <- function(values) sample(rep_len(values, n))
data <- data.frame(
  y = round(rnorm(n), 2), x = round(rnorm(n), 2), z = round(runif(n, 0.1, 3), 2), year = shuffle_values(2001:2009),
  k = shuffle_values(c(10L, 2L, 300L)), dose = shuffle_values(c(0.5, 1, 1e-4)), t = shuffle_values(c(TRUE, FALSE)),
  a = shuffle_values(c("b", "B", "a")), g = shuffle_values(c("u", "v")), symbols = shuffle_values(c("a b", "x-1", "(50,+)", "é/2", "$?^*=")),
  f = factor(shuffle_values(c("low", "mid", "high")), c("none", "low", "mid", "high")),
  o = factor(shuffle_values(c("s", "m", "l", "xl", "xxl")), c("s", "m", "l", "xl", "xxl"), ordered = TRUE)
)

# Values are stored as three weighted sums of each column, which any incorrect entry would change.
weights <- sapply(1:3, function(j) sin(j * seq_len(n)))
make_record <- function(rhs, matrix) {
  list(rhs = rhs, labels = I(as.character(colnames(matrix))), sums = unname(crossprod(matrix, weights)))
}
make_population_case <- function(rhs, table = data) make_record(rhs, standata(as.formula(paste("y ~", rhs)), table)$X)

listed_formulas <- c(
  "1", "a", "f", "o", "t", "symbols", "0 + t", "t:x", "0 + o", "a * g", "a:g", "0 + a:g", "a + a:g", "a / g", "g %in% a",
  "x:z + a:x", "x:a + x:g", "0 + x:a + g", "0 + x:a + a:g", "z:x + x + z", "g:a + a", "0 + a + 1", "x - 0", "a - 1",
  "-1 + (1 + x)", "(x + a + g)^2 - a:g", "(x + z + g + t)^3", "(x + z) / (a + g)", "(x + z) %in% (a + g)", "o * g",
  "0 + Intercept + a", "0 + Intercept + a:g", "x + offset(z) + (1 | g)", "poly(year, 5)", "poly(x, 1)",
  "poly(x, 2) * g", "poly(x, degree = 3, raw = TRUE)", "poly(degree = 2L, x)", "scale(x) + scale(z, scale = FALSE)",
  "scale(z, center = FALSE) + scale(x, 1, 2)", "I((z - 76)^2) + I(z / 10) + I(x ** 2)", "I(-x^2) + I(2^-x * 3)",
  "I(x %% 0.3) + I(x %/% 0.3)", "I(x * 1e5) + I(x * 1e-4 + 123456.7) + I(x + 0x10)", "I(x > 0 & !t) + I(!x >= 0.5)",
  "I(a == 'b') + I(f != \"low\") + I(k == '10')", "I(o > 'm') + I(a < 'a')", "I(k %in% 1:10) + I(a %in% c('a', 'B'))",
  "I(t * x) + I(t + 1) + I(t == TRUE)", "log(z) + log(z, 2) + log(z, base = 3) + log10(z) + log1p(z)",
  "exp(x) + sqrt(z) + abs(x) + sin(2 * z) + plogis(x) + pnorm(x)", "floor(x) + ceiling(x) + round(x) + round(x, 1)",
  "pmin(x, 0) + pmax(x, z, 1)", "ifelse(x > 0, z, 0) + ifelse(t, 'yes', 'no')", "ifelse(x > 0, a, 'other')",
  "I(x - mean(x)) + I(z / sd(z)) + I(z - median(z)) + I((x - min(x)) / (max(x) - min(x))) + I(x / var(x))",
  "factor(k) + factor(dose)", "as.factor(k) * x", "factor(t) + factor(z > 1)", "ordered(k)", "factor(o, ordered = FALSE)",
  "factor(k, levels = c(300, 2, 10), labels = c('A', 'B', 'A'))", "factor(a, c('b', 'a', 'B'), ordered = TRUE)",
  "relevel(f, ref = 'high') + relevel(factor(k), 2)", "as.numeric(f) + as.integer(x) + as.numeric(factor(a))",
  "as.numeric(as.character(factor(k))) + as.character(k)", "interaction(a, g)", "cut(z, c(0, 1.2345, 2, Inf))",
  "cut(year, seq(2001, 2009, 4), include.lowest = TRUE)", "cut(x, c(-Inf, 0, 10), right = FALSE)",
  "cut(z, 0:3, labels = c('l', 'm', 'h'), ordered_result = TRUE)",
  "cut(x, 3) + cut(year, 4)", "bs(x) + bs(z, df = 6)", "0 + bs(year, knots = c(2006, 2003), degree = 2, intercept = TRUE)",
  "bs(x, 2, degree = 1, Boundary.knots = c(-1, 1)):g", "bs(z, 5, Boundary.knots = c(0.5, 2))", "ns(x) + ns(z, 2) + ns(year, 5)",
  "0 + ns(x, df = 4, intercept = TRUE)", "ns(z, knots = 1.5, Boundary.knots = c(1, 2))", "splines::ns(x, 3) + base::log(z)"
)
draw_terms <- function(depth) {
  if (depth == 0 || runif(1) < 0.15) return(sample(c("x", "z", "a", "g", "t"), 1))
  op <- sample(c("+", "+", "+", ":", ":", "*", "/", "%in%"), 1)
  text <- paste(draw_terms(depth - 1), op, draw_terms(depth - 1))
  sprintf(sample(c("%s", "%s", "(%s)", "(%s)", "(%s + g + x)^2"), 1), text)
}
random_formulas <- unique(replicate(as.integer(Sys.getenv("RANDOM_FORMULAS", 50)), paste0(
  sample(c("", "", "0 + "), 1), draw_terms(2), sample(c("", "", " + a - x", " - a:g"), 1)
)))

make_contrast_case <- function(rhs, column, kind) {
  table <- data
  table[[column]] <- factor(table[[column]])
  contrasts(table[[column]]) <- paste0("contr.", kind)
  c(make_population_case(rhs, table), list(contrasts = setNames(list(kind), column)))
}

make_group_case <- function(effects, group) {
  formula <- as.formula(sprintf("y ~ (%s | %s)", effects, group))
  fit <- brm(formula, data, empty = TRUE)
  stan <- standata(fit)
  matrix <- sapply(stan[grep("^Z_", names(stan))], as.numeric)
  colnames(matrix) <- fit$ranef$coef
  levels <- as.character(attr(fit$ranef, "levels")[[1]])
  c(make_record(effects, matrix), list(group = group, levels = levels, index = as.integer(stan$J_1)))
}

result <- list(
  versions = paste(R.version.string, "; brms", packageVersion("brms")),
  data = data,
  population = c(
    lapply(c(listed_formulas, random_formulas), make_population_case),
    Map(make_contrast_case, c("a * g", "f", "a * x", "o", "x:a"), c("a", "f", "a", "o", "a"),
        c("sum", "helmert", "poly", "treatment", "sum"), USE.NAMES = FALSE)
  ),
  group_terms = Map(
    make_group_case, c("1", "x", "0 + a", "z:x + x", "a * t", "o", "1", "1", "1"),
    c("k", "f", "dose", "a", "t", "symbols", "k:g", "f:a", "g:k:t"), USE.NAMES = FALSE
  )
)
json <- jsonlite::toJSON(result, dataframe = "columns", auto_unbox = TRUE, digits = I(12))
writeLines(gsub('{"rhs"', '\n{"rhs"', json, fixed = TRUE), "brms_designs.json")
