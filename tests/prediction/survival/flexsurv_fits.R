# Writes flexsurv_fits.json: flexsurv's fits to the gbsg and kidney data, with their curves. Run it in this directory.
library(flexsurv)
gbsg <- read.csv("../../../frmstan/datasets/gbsg.csv")
gbsg$entry <- ifelse(gbsg$pid %% 2 == 0, floor(gbsg$rfstime / 3), 0)
kidney <- read.csv("../../../frmstan/datasets/kidney.csv")
families <- c(
  loglogistic = "llogis", gompertz = "gompertz", weibull = "weibull", lognormal = "lnorm", Gamma = "gamma",
  exponential = "exp"
)
fit_model <- function(formula, data, distribution, ...) {
  fit <- flexsurvreg(formula, data = data, dist = distribution, ...)
  control <- list(reltol = 1e-15, maxit = 10000, parscale = fit$res.t[, "se"], ndeps = rep(1e-3, fit$npars))
  flexsurvreg(formula, data = data, dist = distribution, inits = fit$res[, "est"], control = control, ...)
}
describe_fit <- function(fit, newdata, times) {
  kinds <- c(survival = "survival", hazard = "hazard", cumhaz = "cumhaz", rmst = "rmst")
  list(
    loglik = fit$loglik, estimates = as.list(setNames(fit$res[, "est"], rownames(fit$res))),
    se = as.list(setNames(fit$res[, "se"], rownames(fit$res))),
    curves = lapply(kinds, function(kind) summary(fit, newdata, type = kind, t = times, ci = FALSE, tidy = TRUE)$est)
  )
}
# Years keep flexsurv's optimizer and its numerical Hessian accurate.
gbsg <- transform(gbsg, years = rfstime / 365, entry = entry / 365)
newdata <- data.frame(hormon = 0:1, nodes = c(1, 10))
times <- c(0.5, 2, 7)
result <- list(right_censored = lapply(families, function(distribution) {
  describe_fit(fit_model(Surv(years, status) ~ hormon + nodes, gbsg, distribution), newdata, times)
}))
result$delayed_entry <- lapply(families[1:2], function(distribution) {
  describe_fit(fit_model(Surv(entry, years, status) ~ hormon + nodes, gbsg, distribution), newdata, times)
})
result$distributional <- lapply(families[1:2], function(distribution) {
  fit <- fit_model(Surv(years, status) ~ hormon + nodes, gbsg, distribution, anc = list(shape = ~hormon))
  describe_fit(fit, newdata, times)
})
result$negative_shape <- list(gompertz = describe_fit(
  fit_model(Surv(time / 365, 1 - censored) ~ age, kidney, "gompertz"), data.frame(age = c(20, 60)), times
))
fit <- flexsurvreg(Surv(years, status) ~ hormon + nodes, data = gbsg, dist = "llogis", control = list(reltol = 1e-15))
result$standardized <- lapply(c(survival = "survival", hazard = "hazard", rmst = "rmst"), function(kind) {
  arms <- list(list(hormon = 0), list(hormon = 1))
  table <- standsurv(fit, type = kind, at = arms, t = 5, contrast = "difference", se = TRUE)
  list(estimates = c(table$at1, table$at2), se = c(table$at1_se, table$at2_se), difference_se = table$contrast2_1_se)
})
estimate <- summary(survfit(Surv(entry, years, status) ~ 1, gbsg), times = times)
result$kaplan_meier <- estimate$surv
jsonlite::write_json(result, "flexsurv_fits.json", auto_unbox = TRUE, digits = 10, pretty = TRUE)
