"""Non-linear, multivariate, mixture and missing-value models, as formula text that both frmstan and brms accept.

`python tests/support/composite_cases.py OUTPUT_DIRECTORY` writes the cases, their data and their draws for
tests/binding/brms_numbers.R.
"""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from support.term_data import make_random_draws, make_term_data

import frmstan as fs

ROW_COUNT = 30
NO_RESCOR = " + set_rescor(FALSE)"


def _make_data():
    """Return the term data with extra columns. Those whose names end in "mis" have missing values."""
    data = make_term_data(ROW_COUNT)
    row_index = np.arange(ROW_COUNT)
    return data.assign(
        g=data["g"].map("g{}".format),
        f=data["f"].str.replace(" ", ""),
        size=data["x"] + 0.5,
        weight=data["sx"] * 2,
        n=data["count"] + data["k"],
        t=row_index // 5,
        early=row_index < 18,
        cut=(row_index % 4 == 1).astype(int),
        ymis=data["y"].mask(row_index % 7 == 2),
        zmis=data["z"].mask(row_index % 6 == 3),
        sizemis=(data["x"] + 0.5).mask(row_index % 8 == 1),
    )


DATA = _make_data()

NONLINEAR_CASES = {
    "nl groups": "bf(y ~ a * exp(b * w), a ~ z + (1 | p | g), b ~ 1 + (1 | p | g), sigma ~ w, nl = TRUE)",
    "nl counts": "bf(count ~ a + b * log(size), a ~ 0 + f + offset(w), b ~ mo(o), nl = TRUE, family = negbinomial())",
    "nl nested": "bf(y ~ a * w + b, nl = TRUE) + nlf(a ~ exp(c) + z) + lf(b ~ x, center = TRUE) + lf(c ~ two)",
    "nl sigma": "bf(y ~ x + (1 | g)) + nlf(sigma ~ a * sqrt(size), a ~ w)",
    "nl guessing": "bf(count | trials(n) ~ 0.2 + 0.7 * inv_logit(e), e ~ w, nl = TRUE, family = binomial('identity'))",
    "nl ordinal": "bf(o ~ a * exp(b * w), a ~ 0 + z, b ~ 1, nl = TRUE, family = cumulative())",
    "nl nominal": "bf(f ~ a * w, a ~ z, nl = TRUE, family = categorical())",
    "nl censored": "bf(size | cens(cut) + weights(weight) ~ a - w^2 * b, a + b ~ 1, nl = TRUE, family = lognormal())",
    "nl ar": "bf(y ~ a * exp(b * w), a + b ~ 1, autocor = ~ ar(t, g), nl = TRUE)",
    "nl ar covariance": "bf(y ~ a * exp(b * w), a + b ~ 1, nl = TRUE) + acformula(~ ar(t, g, cov = TRUE))",
    "nl smooths": "bf(y ~ a * inv_logit(b), a ~ s(x, k = 4), b ~ gp(z, k = 3), nl = TRUE)",
}
MULTIVARIATE_CASES = {
    "rescor": "bf(mvbind(y, z, size) ~ w + (1 | p | g)) + set_rescor(TRUE)",
    "rescor student": "bf(y ~ w, sigma ~ x) + bf(z ~ f + (w | g)) + student() + set_rescor(TRUE)",
    "rescor se": "bf(mvbind(y, z) | se(sx, sigma = TRUE) + weights(weight) ~ w) + set_rescor(TRUE)",
    "rescor nl": "bf(y ~ a * exp(b * w), a + b ~ 1 + (1 | p | g), nl = TRUE) + bf(z ~ (1 | p | g)) + set_rescor(TRUE)",
    "families": "bf(count ~ w + (1 | p | g), zi ~ (1 | p | g)) + zero_inflated_poisson() "
    "+ bf(size ~ mo(o) + (w | p | g), family = Gamma('log'))",
    "categories": "bf(o ~ w + (1 | p | g), family = cumulative()) + bf(f ~ z, family = categorical()) + bf(y ~ x)",
    "autocorrelation": "bf(y ~ w + ar(t, g)) + bf(z ~ w + cosy(t, g))" + NO_RESCOR,
    "smooths": "bf(mvbind(y, z) ~ s(x, k = 4) + gp(w, k = 3) + (1 | gr(g, by = g > 'g1z')))" + NO_RESCOR,
    "subset": "bf(y | subset(early) ~ w + f + (1 | p | g)) + bf(z | subset(!early) ~ x + (1 | p | g))" + NO_RESCOR,
}
MIXTURE_CASES = {
    "mixture": "bf(y ~ w + (1 | g), mu2 ~ z, sigma1 ~ w, family = mixture(gaussian, gaussian))",
    "mixture weights": "bf(y ~ 1, theta1 ~ w + (1 | g), theta3 ~ z, family = mixture(gaussian, nmix = 3))",
    "mixture fixed": "bf(y ~ w, theta1 = 1, theta2 = 3, sigma2 = 'sigma1', family = mixture(gaussian, student))",
    "mixture counts": "bf(count ~ mo(o), theta2 ~ w, family = mixture(poisson, negbinomial))",
    "mixture trials": "bf(count | trials(n) + weights(weight) ~ w, family = mixture(binomial, binomial))",
    "mixture censored": "bf(size | cens(cut) ~ w, family = mixture(lognormal, weibull))",
    "mixture truncated": "bf(y | trunc(lb = -2) ~ w, family = mixture(gaussian, gaussian))",
    "mixture se": "bf(y | se(sx, sigma = TRUE) ~ 1, family = mixture(gaussian, gaussian))",
    "mixture angles": "bf(w ~ 1, family = mixture(von_mises, von_mises))",
    "mixture nl": "bf(y ~ 1, family = mixture(gaussian, gaussian, order = 'none')) + nlf(mu1 ~ a * exp(w), a ~ z)",
    "mixture multivariate": "bf(y ~ w + (1 | p | g), family = mixture(gaussian, gaussian)) + bf(z ~ (1 | p | g))",
}
MISSING_VALUE_CASES = {
    "missing": "bf(ymis | mi() ~ w + (1 | g), sigma ~ w)",
    "missing chained": "bf(ymis | mi() ~ mi(zmis) * x + f + (mi(zmis) | g)) + bf(zmis | mi() ~ w + mi(sizemis)) "
    "+ bf(sizemis | mi() ~ w, family = lognormal())" + NO_RESCOR,
    "missing counts": "bf(count ~ mi(zmis) * mo(o), shape ~ mi(zmis), family = negbinomial()) + bf(zmis | mi() ~ x)",
    "missing rescor": "bf(ymis | mi() ~ w) + bf(zmis | mi() ~ x + (1 | g)) + set_rescor(TRUE)",
    "missing nl": "bf(y ~ a * exp(w), a ~ mi(zmis), nl = TRUE) + bf(zmis | mi() + trunc(lb = -4) ~ x)" + NO_RESCOR,
    "missing bounded": "bf(sizemis | mi() + trunc(lb = 0.4, ub = 5) ~ w)",
    "measurement error rescor": "bf(ymis | mi(sx) ~ w) + bf(zmis | mi() ~ x) + bf(size ~ 1) + set_rescor(TRUE)",
    "measurement error": "bf(ymis | mi(sx) ~ w + (1 | g))",
    "measurement error in predictor": "bf(y ~ mi(zmis) + w) + bf(zmis | mi(sx) ~ x, family = student())" + NO_RESCOR,
}
CASES = NONLINEAR_CASES | MULTIVARIATE_CASES | MIXTURE_CASES | MISSING_VALUE_CASES


def build_composite_model(name, data=DATA, **options):
    """Build the model `CASES[name]` on `data`, passing `options` to `Model`."""
    return fs.Model(CASES[name], data, **options)


@cache
def make_composite_posterior(name, draw_count=40):
    """Return a posterior of the case `name` with `draw_count` random draws."""
    model = build_composite_model(name)
    return model.from_draws(make_random_draws(model, draw_count))


def make_random_posterior(formula, **options):
    """Return a posterior of `formula` on `DATA` with two random draws, passing `options` to `Model`."""
    model = fs.Model(formula, DATA, **options)
    return model.from_draws(make_random_draws(model, 2))


def get_first_draw(post):
    return post.as_draws().iloc[0]


def add_proper_priors(model):
    """Return `model` with a standard normal prior in row_index of each flat prior."""
    flat_priors = model.get_prior().query("prior == '(flat)' and source != '(vectorized)'")
    prior_keys = flat_priors[["class", "coef", "group", "resp", "dpar", "nlpar"]].to_numpy()
    return model.update(prior=[fs.set_prior("normal(0, 1)", *prior_key) for prior_key in prior_keys])


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    DATA.to_csv(output_directory / "data.csv", index=False)
    for name in CASES:
        pd.DataFrame(make_composite_posterior(name, 2).as_draws()).to_csv(output_directory / f"{name}.csv", index=False)
    (output_directory / "cases.json").write_text(json.dumps(CASES))
