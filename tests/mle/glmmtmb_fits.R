# Writes glmmtmb_fits.json: glmmTMB's and lme4's results for models of the data sets that ship with frmstan.
# Run from this directory: Rscript glmmtmb_fits.R
library(glmmTMB)
read_dataset <- function(name) read.csv(sprintf("../../frmstan/datasets/%s.csv", name))
salamanders <- transform(read_dataset("Salamanders"), mined = factor(mined, c("yes", "no")))
sleep <- read_dataset("sleepstudy")

make_case <- function(dataset, formula, family, model) {
  list(
    dataset = dataset, formula = formula, family = family, loglik = -model$fit$objective, bic = BIC(model),
    theta = unname(model$fit$par), vcov = unname(model$sdr$cov.fixed)
  )
}
slopes_fit <- glmmTMB(Reaction ~ Days + (Days | Subject), sleep)
zero_inflated_fit <- glmmTMB(count ~ mined + (1 | site), salamanders, poisson, ziformula = ~mined)
cases <- list(
  make_case("sleepstudy", "Reaction ~ Days + (Days | Subject)", "gaussian", slopes_fit),
  make_case("Salamanders", "count ~ mined + (1 | site); zi ~ mined", "zero_inflated_poisson", zero_inflated_fit),
  make_case(
    "Salamanders", "count ~ cover + (1 | site) + (1 | spp); zi ~ DOY + (1 | site)", "zero_inflated_poisson",
    glmmTMB(count ~ cover + (1 | site) + (1 | spp), salamanders, poisson, ziformula = ~ DOY + (1 | site))
  ),
  make_case(
    "Salamanders", "count ~ mined + (1 | site) + (1 | site:spp); shape ~ DOY", "negbinomial",
    glmmTMB(count ~ mined + (1 | site) + (1 | site:spp), salamanders, nbinom2, dispformula = ~DOY)
  ),
  make_case(
    "cbpp", "incidence | trials(size) ~ factor(period) + (1 | herd)", "binomial(link = 'cloglog')",
    glmmTMB(cbind(incidence, size - incidence) ~ factor(period) + (1 | herd), read_dataset("cbpp"), binomial("cloglog"))
  ),
  make_case(
    "sleepstudy", "Reaction ~ Days + (1 | Subject); sigma ~ Days + (1 | Subject)", "gaussian",
    glmmTMB(
      Reaction ~ Days + (1 | Subject), sleep,
      dispformula = ~ Days + (1 | Subject), start = list(beta = c(250, 10), betadisp = c(3, 0), theta = 3, thetadisp = -1)
    )
  ),
  make_case(
    "kidney", "time ~ age + (1 | patient)", "Gamma",
    glmmTMB(time ~ age + (1 | patient), read_dataset("kidney"), Gamma("log"))
  )
)

student_fit <- glmmTMB(
  Reaction ~ Days + (Days || Subject), sleep, t_family, start = list(beta = c(250, 10), theta = c(3, 2))
)
effects <- as.data.frame(ranef(slopes_fit))
rows <- c(1, 100, 644)
result <- list(
  versions = list(glmmTMB = as.character(packageVersion("glmmTMB")), lme4 = as.character(packageVersion("lme4"))),
  cases = cases,
  student = list(loglik = -student_fit$fit$objective, nu = unname(family_params(student_fit))),
  ranef = list(estimate = effects$condval, error = effects$condsd),
  fitted = lapply(predict(zero_inflated_fit, salamanders[rows, ], type = "response", se.fit = TRUE), unname),
  profile = unname(confint(lme4::lmer(Reaction ~ Days + (Days | Subject), sleep, REML = FALSE), quiet = TRUE))
)
jsonlite::write_json(result, "glmmtmb_fits.json", auto_unbox = TRUE, digits = I(10))
