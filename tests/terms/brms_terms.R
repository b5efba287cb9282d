# Writes brms_terms.json: brms's bases and default priors for smooths, Gaussian processes and special terms.
# Run from this directory: Rscript brms_terms.R
suppressMessages(library(brms))

# Return the same table as make_term_data() in tests/support/term_data.py.
make_term_data <- function(row_count = 48, first_row = 1) {
  i <- first_row - 1 + seq_len(row_count)
  get_fraction <- function(prime) (i * sqrt(prime)) %% 1
  labels <- c("low", "mid", "high", "top")
  d <- data.frame(
    x = 4 * get_fraction(2)^2, z = 8 * get_fraction(3) - 3, w = get_fraction(5) - 0.4,
    sx = 0.1 + get_fraction(5) / 5, month = i %% 12 + 1,
    f = factor(c("a", "b c", "d")[i %% 3 + 1]), o = ordered(labels[i %/% 2 %% 4 + 1], labels),
    k = c(2, 3, 5, 7)[i %/% 3 %% 4 + 1], g = i %% 5, two = factor(c("no", "yes")[i %% 2 + 1])
  )
  d$y <- sin(d$x) + d$z / 4 + get_fraction(7)
  d
}
build_formula <- function(rhs) {
  formulas <- strsplit(paste("y ~", rhs), ";")[[1]]
  do.call(bf, lapply(formulas, as.formula))
}
# Return three training rows, and three rows outside the training range.
make_newdata <- function(d) {
  rbind(d[1:3, ], transform(d[4:6, ], x = c(-0.5, 4.6, 2), z = c(6, 0, -4), month = c(0.5, 13, 26)))
}
build_empty_fit <- function(rhs, d, ...) suppressMessages(brm(build_formula(rhs), d, empty = TRUE, ...))

# A basis is defined only up to the signs and order of its columns, so the inner products of its rows are stored.
describe_smooth <- function(rhs, rows = 48, knots = NULL) {
  d <- make_term_data(rows)
  s <- standata(build_empty_fit(rhs, d, knots = knots), newdata = make_newdata(d), internal = TRUE)
  compute_gram <- function(m) tcrossprod(m)[upper.tri(diag(6), diag = TRUE)]
  blocks <- unname(lapply(s[grepl("^Zs", names(s))], compute_gram))
  list(rhs = rhs, rows = rows, knots = knots, penalized = blocks, unpenalized = compute_gram(s$Xs))
}
smooths <- c(
  lapply(c(
    "s(x)", "s(x, k = 3)", "s(month, k = 5)", "s(x, m = 1)", "s(x, m = 3)", "s(x, z)", "s(x, z, w, k = 20)",
    "s(x, by = f, k = 5)", "s(x, by = o, k = 5)", "s(x, by = w, k = 5)", "s(x, bs = 'cr')", "s(x, bs = 'cr', k = 3)",
    "s(x, bs = 'cr', by = w, k = 5)", "s(x, bs = 'cc', k = 4)", "s(month, bs = 'cc')", "s(month, bs = 'cc', by = w)",
    "t2(x)", "t2(x, z)", "t2(x, z, k = c(3, 4))", "t2(x, z, bs = 'tp')", "t2(z, x, bs = c('cr', 'cc'))",
    "t2(month, z, bs = c('cc', 'cr'))", "t2(x, z, by = w, k = 4)", "t2(x, z, w, k = 4)",
    "t2(x, z, w, d = c(2, 1), k = c(6, 3))"
  ), describe_smooth),
  lapply(c("s(x, k = 7)", "s(x, z, k = 9)"), describe_smooth, rows = 2300),
  list(
    describe_smooth("s(month, bs = 'cc', k = 6)", knots = list(month = c(0.5, 12.5))),
    describe_smooth("s(x, bs = 'cr', k = 4)", knots = list(x = c(0.2, 1, 1.5, 3))),
    describe_smooth("s(x, k = 4)", knots = list(x = c(0.2, 1, 1.5, 2.2, 3, 3.9)))
  )
)

# The spline columns of standata(), which from_draws() needs to convert brms's draws.
basis_conversions <- lapply(c(
  "s(x, by = two, k = 4) + t2(z, w, k = 4); sigma ~ s(z, w, k = 6)"
), function(rhs) {
  s <- standata(build_formula(rhs), make_term_data(24))
  list(rhs = rhs, rows = 24, standata = lapply(s[grepl("^[XZ]s", names(s))], function(m) matrix(m, 24)))
})

approximations <- lapply(c(
  "gp(x, k = 3)", "gp(x, z, k = 2, c = c(1.2, 2))", "gp(k, k = 3, scale = FALSE)", "gp(month, k = 2, gr = FALSE)"
), function(rhs) {
  s <- standata(build_formula(rhs), make_term_data(40))
  list(rhs = rhs, basis = unname(s$Xgp_1[if (is.null(s$Jgp_1)) 1:4 else s$Jgp_1[1:4], ]), frequencies = s$slambda_1)
})

priors <- lapply(c(
  "s(x, by = f) + t2(x, z) + s(w, by = z); sigma ~ s(log(x), by = o, k = 4)",
  "mo(o) * x + mo(k, id = 'a'):z + mo(k, id = 'a') + mo(o):mo(k) + (mo(o) | g)",
  "0 + two:mo(k)", "two * mo(o)",
  "me(x, sx) * z + I(me(x, sx)^2) + me(k, k, gr = k) + me(I(k^2), 0.1, gr = k); sigma ~ me(w, sx)",
  "gp(x, z, iso = FALSE, by = f) + gp(w, by = z); sigma ~ gp(x, k = 5)",
  "gp(k) + gp(month, scale = FALSE) + gp(as.numeric(g > 2)) + gp(x, by = f, cmc = FALSE) + gp(log(x), w, by = o)"
), function(rhs) {
  p <- suppressWarnings(default_prior(build_formula(rhs), make_term_data()))
  list(rhs = rhs, rows = paste(p$class, p$coef, p$group, p$dpar, p$prior, sep = "|"))
})

versions <- vapply(c("brms", "mgcv"), function(name) as.character(packageVersion(name)), "")
jsonlite::write_json(
  list(
    versions = as.list(versions), smooths = smooths, basis_conversions = basis_conversions,
    approximations = approximations, priors = priors
  ),
  "brms_terms.json", auto_unbox = TRUE, digits = I(9), null = "null"
)
