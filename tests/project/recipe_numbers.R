# Prints frequentist estimates and standard errors for the tables of docs/recipes.md, on the link scale.
# Run it at the root of the repository.
suppressMessages({library(emmeans); library(glmmTMB); library(mgcv)})
read <- function(name) read.csv(file.path("frmstan/datasets", paste0(name, ".csv")), stringsAsFactors = TRUE)
show <- function(name, estimates, errors) cat(name, round(estimates, 3), "|", round(errors, 3), "\n")
show_contrasts <- function(name, means, method) with(summary(contrast(means, method)), show(name, estimate, SE))

fit <- glmmTMB(breaks ~ wool * tension, warpbreaks, family = nbinom2)
show_contrasts("factorial", emmeans(fit, ~ wool | tension), "pairwise")

trials <- transform(read("bcg"), y = log(tpos / (tpos + tneg) / cpos * (cpos + cneg)),
                    v = 1 / tpos - 1 / (tpos + tneg) + 1 / cpos - 1 / (cpos + cneg))
weights <- function(tau) 1 / (trials$v + tau^2)
pooled <- function(tau) weighted.mean(trials$y, weights(tau))
deviance <- function(tau) sum(weights(tau) * (trials$y - pooled(tau))^2 - log(weights(tau))) + log(sum(weights(tau)))
tau <- optimize(deviance, c(0, 3))$minimum
show("meta_analysis", c(pooled(tau), tau), sum(weights(tau))^-0.5)

visits <- na.omit(reshape(read("BtheB"), 5:8, "bdi", "index", "patient", direction = "long"))
visits$visit <- factor(visits$index)
visits$treatment <- relevel(visits$treatment, "TAU")
fit <- gls(bdi ~ (treatment + bdi.pre) * visit + drug + length, visits,
           corSymm(form = ~ index | patient), varIdent(form = ~ 1 | visit))
show_contrasts("mmrm", emmeans(fit, ~ treatment | visit, mode = "df.error"), "revpairwise")

fit <- glmmTMB(sch.wide ~ stype + meals + (1 | county), read("apistrat"), family = binomial)
cells <- transform(read("apicounts"), p = predict(fit, read("apicounts"), type = "response", allow.new.levels = TRUE))
show("mrp", c(with(cells, weighted.mean(p, schools)), by(cells, cells$stype, with, weighted.mean(p, schools))), NA)

people <- read("VerbAgg")
answers <- cbind(id = people$id, stack(people[grep("Do", names(people))]))
fit <- lme4::glmer(values ~ 0 + ind + (1 | id), answers, binomial, nAGQ = 9, control = lme4::glmerControl("bobyqa"))
with(as.data.frame(coef(summary(fit)))[order(-lme4::fixef(fit)), ], show("irt", Estimate, `Std. Error`))

chicks <- transform(read("ChickWeight"), Diet = factor(Diet), Chick = factor(Chick))
fit <- gamm(log(weight) ~ Diet + s(Time, by = Diet, k = 5), correlation = corCAR1(0.9, ~ Time | Chick), data = chicks,
            random = list(Chick = ~ 0 + Time), method = "REML")
fit$gam$call <- call("gam", formula(fit$gam))  # which emmeans requires
means <- emmeans(fit$gam, ~ Diet | Time, at = list(Time = c(10, 21)), data = chicks)
show_contrasts("gamm", means, "trt.vs.ctrl")
