# Writes r_transforms.json: R's model matrices on ill-conditioned inputs. Run it in this directory.
library(splines)
set.seed(1)
u <- runif(30)
training <- data.frame(
  x = round(u * 10, 3), year = 1990 + seq_len(30), ms = 1.7e12 + round(u * 8.64e7), tied = rep(c(0, 1, 2, 2, 2, 2, 2, 3, 5, 8), 3),
  incomplete = replace(round(u * 10, 3), c(3, 17), NA), g = factor(rep(c("a", "b", "c", "d", "e"), 6)), many = factor(sprintf("l%02d", rep(1:15, 2)))
)
new <- transform(training[1:3, ], x = c(-4, 5, 13), year = c(1980, 2000, 2030), ms = 1.7e12 + c(-1e7, 5e7, 1e8), tied = c(-1, 2, 9), incomplete = c(-1, 4, 12))
formulas <- c(
  "scale(ms)", "scale(incomplete)", "scale(x, center = FALSE)", "scale(year, center = 2000, scale = 10)",
  "poly(x, 10)", "poly(year, 8)", "poly(ms, 4)", "poly(tied, 4)",
  "bs(x, df = 6)", "bs(ms, df = 5)", "bs(tied, df = 6)", "bs(incomplete, df = 5, degree = 2)", "bs(year, df = 9, degree = 7)",
  "bs(x, df = 5, intercept = TRUE, Boundary.knots = c(2, 8))", "bs(year, knots = c(2000, 2010), degree = 1)", "ns(incomplete, df = 3)",
  "C(g)", "C(g, sum)", "C(g, contr.sum)", "C(g, helmert)", "C(g, poly)", "C(g, SAS)", "C(g, contr.treatment, base = 2)",
  "C(many, contr.helmert)", "C(g, sum) * x"
)
cases <- lapply(formulas, function(rhs) {
  frame <- suppressWarnings(model.frame(reformulate(rhs), training))
  design <- model.matrix(terms(frame), frame)
  case <- list(rhs = rhs, names = I(colnames(design)[-1]), training = unname(design[1:10, -1, drop = FALSE]))
  if (!startsWith(rhs, "C(")) case$new <- unname(suppressWarnings(model.matrix(terms(frame), new))[, -1, drop = FALSE])
  case
})
jsonlite::write_json(list(version = R.version.string, training = as.list(training), new = as.list(new), cases = cases),
  "r_transforms.json", digits = I(14), na = "null", auto_unbox = TRUE)
