# Writes panel.csv and glmmtmb_structures.json: simulated data, and glmmTMB's fit of each covariance structure to it.
# Run from this directory: Rscript glmmtmb_structures.R
library(glmmTMB)
set.seed(7)
n <- 5
group_count <- 30
coordinates <- data.frame(t = c(0, 1, 2.5, 3, 5), east = c(0, 1, 0, 2, 2.5), north = c(0, 0, 1.5, 1, 3))
A <- exp(-as.matrix(dist(coordinates[, c("east", "north")])) / 3)
effects <- t(chol(A)) %*% matrix(rnorm(n * group_count), n) * c(1, 1.3, 0.8, 1.1, 1.5)
d <- expand.grid(k = 1:n, g = 1:group_count, replicate = 1:2)
d <- cbind(d, coordinates[d$k, ], x = round(rnorm(nrow(d)), 2), f = letters[d$k])
u <- effects[cbind(d$k, d$g)]
d$y <- round(1 + 0.5 * d$x + u + rnorm(nrow(d), sd = 0.6), 2)
d$count <- rpois(nrow(d), exp(1 + 0.5 * u))
d <- d[-sample(nrow(d), 20), c("y", "count", "x", "g", "f", "t", "east", "north")]
write.csv(d, "panel.csv", row.names = FALSE, quote = FALSE)

A <- round(1.5 * A, 3)
dimnames(A) <- rep(list(paste0("f", letters[1:n])), 2)
d$f <- factor(d$f)
d$g <- factor(d$g)
by_factor <- c("us", "diag", "homdiag", "cs", "homcs", "ar1", "hetar1", "toep", "homtoep")
terms <- c(
  sprintf("%s(0 + f | g)", by_factor), "ou(0 + numFactor(t) | g)",
  sprintf("%s(0 + numFactor(east, north) | g)", c("exp", "gau", "mat")),
  "rr(0 + f | g, d = 2)", "propto(0 + f | g, A)", "equalto(0 + f | g, A)"
)
fit_case <- function(formula, family) {
  model <- glmmTMB(as.formula(formula, globalenv()), d, family = family)
  list(
    formula = formula, family = family, loglik = -model$fit$objective, beta = unname(fixef(model)$cond),
    theta = I(unname(model$fit$par[names(model$fit$par) == "theta"])), sigma = sigma(model),
    covariance = matrix(VarCorr(model)$cond$g, n)
  )
}
cases <- c(
  lapply(paste("y ~ x +", terms), fit_case, "gaussian"),
  lapply(paste("count ~ x +", terms[c(6, 14)]), fit_case, "poisson")
)
result <- list(glmmTMB = as.character(packageVersion("glmmTMB")), A = unname(A), cases = cases)
jsonlite::write_json(result, "glmmtmb_structures.json", auto_unbox = TRUE, digits = I(10))
