# Writes glmmtmb_fits.json: simulated data, and glmmTMB's estimates and log likelihood for each of its families.
# Run it in this directory.
library(glmmTMB)
set.seed(7)
n <- 80
x <- round(rnorm(n), 2)
mu <- exp(1 + 0.8 * x)
count <- rnbinom(n, mu = mu, size = mu / (0.8 + mu / 2))
proportion <- round(rbeta(n, 5 * plogis(0.4 * x), 5 * plogis(-0.4 * x)), 3)
boundary_draw <- runif(n)
data <- data.frame(
  x, count,
  positive = pmax(count, 1),
  overdispersed = rnbinom(n, mu = mu^2, size = mu^2 / (1.5 + mu^2 / 4)),
  zeros = count * rbinom(n, 1, 0.7),
  amount = round(rgamma(n, shape = 1.5 * rpois(n, sqrt(mu)), scale = sqrt(mu) / 1.5), 2),
  proportion = ifelse(boundary_draw < 0.15, 0, ifelse(boundary_draw > 0.8, 1, proportion))
)

fit_family <- function(family, response, get_dpars, zi = FALSE) {
  # bell() itself requires the gsl package, which the fit does not need.
  family_object <- if (family == "bell") modifyList(poisson(), list(family = "bell")) else get(family)()
  model <- glmmTMB(reformulate("x", response), data, family_object, ziformula = if (zi) ~1 else ~0)
  b <- unname(fixef(model)$cond)
  list(
    family = paste0(if (zi) "zero_inflated_", family),
    response = response,
    loglik = as.numeric(logLik(model)),
    estimates = c(list(b_Intercept = b[1], b_x = b[2]), get_dpars(model), if (zi) list(zi = plogis(fixef(model)$zi[[1]])))
  )
}
get_no_dpars <- function(model) list()
get_phi <- function(model) list(phi = sigma(model))
get_shape <- function(model) list(shape = sigma(model))
get_psi <- function(model) unname(model$fit$par[names(model$fit$par) == "psi"])
fits <- list(
  fit_family("nbinom1", "count", get_phi),
  fit_family("nbinom2", "count", get_shape),
  fit_family("nbinom12", "overdispersed", function(model) c(get_phi(model), psi = exp(get_psi(model)))),
  fit_family("genpois", "count", get_phi),
  fit_family("compois", "count", get_phi),
  fit_family("bell", "count", get_no_dpars),
  fit_family("truncated_poisson", "positive", get_no_dpars),
  fit_family("truncated_nbinom1", "positive", get_phi),
  fit_family("truncated_nbinom2", "positive", get_shape),
  fit_family("truncated_genpois", "positive", get_phi),
  fit_family("truncated_compois", "positive", get_phi),
  fit_family("nbinom1", "zeros", get_phi, zi = TRUE),
  fit_family("truncated_poisson", "zeros", get_no_dpars, zi = TRUE),
  fit_family("tweedie", "amount", function(model) c(get_phi(model), power = 1 + plogis(get_psi(model)))),
  fit_family("ordbeta", "proportion", function(model) c(get_phi(model), `cutpoints[1]` = get_psi(model)[1], `cutpoints[2]` = get_psi(model)[2]))
)
reference <- list(glmmTMB = as.character(packageVersion("glmmTMB")), data = as.list(data), fits = fits)
jsonlite::write_json(reference, "glmmtmb_fits.json", auto_unbox = TRUE, digits = 12, pretty = TRUE)
