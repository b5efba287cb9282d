"""The ICC matches performance's for glmmTMB's fits, and its definition in each posterior draw."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.synthetic_draws import make_synthetic_draws, make_synthetic_posterior

import frmstan as fs
from frmstan.api.posterior import wrap_draws
from frmstan.draws.pooling import pool_draws

CASES, REFERENCES = (
    json.loads(Path(__file__).with_name(f"r_{name}.json").read_text(encoding="utf-8"))["icc"]
    for name in ("cases", "references")
)
RNG = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "y": RNG.normal(size=40),
        "x": RNG.normal(2, size=40),
        "count": RNG.poisson(3, 40),
        "rating": [1, 2, 3, 4] * 10,
        "g": RNG.choice(list("abcd"), 40),
        "h": RNG.choice(list("abcd"), 40),
    }
).assign(arm=lambda data: np.where(data["g"] == "a", "ctl", "trt"))


def make_posterior(formula, family="gaussian", **arguments):
    fit = make_synthetic_posterior(fs.Model(formula, DATA, family, **arguments), 1, 11)
    return fit, fit.as_draws()


@pytest.mark.parametrize("name", CASES)
def test_icc_maximum_likelihood_matches_performance(name):
    dataset, formula, family = CASES[name]
    data, null_model = fs.load_dataset(dataset), None
    if formula.startswith("I("):
        family = family.replace("binomial", "bernoulli")
    formula = formula.replace("cbind(incidence, size - incidence)", "incidence | trials(size)")
    if family in ("poisson", "nbinom2"):
        null_model = fs.Model(f"count ~ {formula[formula.index('(1') :]}", data, family).mle()
    fit = fs.Model(formula, data, family).mle()
    table = fit.icc(null_model=null_model)
    np.testing.assert_allclose(table["Estimate"], REFERENCES[name], rtol=1e-3)
    assert ((table["Q2.5"] > 0) & (table["Q2.5"] < table["Estimate"]) & (table["Q97.5"] < 1)).all()
    np.testing.assert_allclose(fit.icc()["Estimate"], REFERENCES[name], atol=0.02)


def test_icc_random_slopes_match_definition():
    fit, draws = make_posterior("y ~ x + (x | g) + (1 | h); sigma ~ x + (1 | h)")
    sd, slope_sd, x = draws["sd_g__Intercept"], draws["sd_g__x"], DATA["x"]
    g = sd**2 + 2 * sd * slope_sd * draws["cor_g__Intercept__x"] * x.mean() + slope_sd**2 * (x**2).mean()
    h = draws["sd_h__Intercept"] ** 2
    total = g + h + (fit.posterior_epred(dpar="sigma") ** 2).mean(axis=1)
    totals = (total, total + draws["b_x"] ** 2 * x.var())
    np.testing.assert_allclose(fit.icc().draws.T, [(g + h) / total for total in totals])
    table = fit.icc(by_group=True).sort_values(["group", "ICC"])
    np.testing.assert_allclose(table.draws.T, [variance / total for variance in (g, h) for total in totals])


def test_icc_fixed_variance_includes_smooth_but_not_offset():
    fit, draws = make_posterior("count ~ s(x, k = 4) + offset(y) + (1 | g)", "negbinomial")
    predictor, variance = fit.posterior_linpred(re_formula="~0"), draws["sd_g__Intercept"] ** 2
    total = variance + np.log1p(1 / DATA["count"].mean() + 1 / draws["shape"])
    fixed_variance = (predictor - DATA["y"].to_numpy()).var(axis=1, ddof=1)
    np.testing.assert_allclose(fit.icc().draws.T, [variance / total, variance / (total + fixed_variance)])


def test_icc_pooled_imputations_use_data_of_each_draw():
    model = fs.Model("y ~ x + (x | g)", DATA)
    fits = [make_synthetic_posterior(model.refitted_to(DATA.assign(x=scale * DATA["x"])), 1, 11) for scale in (1, 3)]
    pooled = wrap_draws(pool_draws({index: fit.draws for index, fit in enumerate(fits)}))
    np.testing.assert_allclose(pooled.icc().draws, np.vstack([fit.icc().draws for fit in fits]))


def test_icc_ordinal_uses_latent_variance():
    fit, draws = make_posterior("rating ~ x + (1 | g)", "cumulative")
    variance = draws["sd_g__Intercept"] ** 2
    np.testing.assert_allclose(fit.icc().draws[:, 0], variance / (variance + np.pi**2 / 3))


def make_intercept_posterior(formula, family, **values):
    """Return a posterior with one draw, in which the sd is 1, the effects are 0, and other variables have `values`."""
    model = fs.Model(formula, DATA.assign(time=np.exp(DATA["y"])), family)
    draws = make_synthetic_draws(model, 1, 1)
    effects = dict.fromkeys(draws.filter(regex="^r_").columns, 0.0)
    return model.from_draws(draws.assign(sd_g__Intercept=1.0, **effects, **values))


def simulate_responses(fit):
    return fit.posterior_predict(DATA.iloc[np.zeros(100_000, dtype=int)], seed=1)[0]


@pytest.mark.parametrize(
    ("family", "values", "transform"),
    [
        ("student", {"sigma": 1.5, "nu": 7}, np.asarray),
        ("skew_normal", {"sigma": 1.5, "alpha": 4}, np.asarray),
        ("lognormal", {"sigma": 0.7}, np.log),
        ("exponential", {}, np.log),
        ("weibull", {"shape": 1.7}, np.log),
        ("loglogistic", {"shape": 2.5}, np.log),
    ],
)
def test_icc_residual_variance_matches_simulated_variance_on_link_scale(family, values, transform):
    fit = make_intercept_posterior("time ~ (1 | g)", family, **values)
    assert 1 / fit.icc().draws[0, 0] - 1 == pytest.approx(transform(simulate_responses(fit)).var(), rel=0.03)


@pytest.mark.filterwarnings("ignore:The maximum is on the boundary")
def test_icc_cox_matches_variance_of_log_cumulative_hazard():
    fit = fs.Model("time | cens(censored) ~ sex + (1 | patient)", fs.load_dataset("kidney"), "cox").mle()
    variance = fit.estimates["sd_patient__Intercept"] ** 2
    assert fit.icc()["Estimate"][0] == pytest.approx(variance / (variance + stats.gumbel_l.var()))


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("geometric", {}),
        ("negbinomial2", {"sigma": 0.6}),
        ("nbinom1", {"phi": 1.8}),
        ("nbinom12", {"phi": 1.8, "psi": 3}),
        ("tweedie", {"phi": 1.8, "power": 1.3}),
        ("Gamma(link = 'log')", {"shape": 2.5}),
    ],
)
def test_icc_residual_variance_matches_simulated_coefficient_of_variation(family, values):
    intercept = np.log(np.average(DATA["rating"], weights=DATA["count"]))
    fit = make_intercept_posterior("rating | weights(count) ~ (1 | g)", family, b_Intercept=intercept, **values)
    responses = simulate_responses(fit)
    expected = np.log1p(responses.var() / responses.mean() ** 2)
    assert 1 / fit.icc().draws[0, 0] - 1 == pytest.approx(expected, rel=0.02)


def test_icc_per_trial_equals_bernoulli_definition():
    fit = fs.Model("incidence | trials(size) ~ period + (1 | herd)", fs.load_dataset("cbpp"), "binomial").mle()
    variance = fit.estimates["sd_herd__Intercept"] ** 2
    assert fit.icc(per_trial=True)["Estimate"][0] == pytest.approx(variance / (variance + np.pi**2 / 3))
    assert "per_trial=True" in repr(fit.icc())


@pytest.mark.parametrize(
    ("term", "weights"),
    [
        ("mm(g, h)", [np.where(DATA["g"] == DATA["h"], 1, 0.5).mean()]),
        ("gr(g, by = arm)", [(DATA["g"] == "a").mean(), (DATA["g"] != "a").mean()]),
        ("gr(g, cov = A)", [DATA["g"].map({"a": 1.5, "b": 2.5, "c": 3.5, "d": 4.5}).mean()]),
    ],
)
def test_icc_structured_effects_average_row_variances(term, weights):
    matrix = pd.DataFrame(np.diag([1, 2, 3, 4]) + 0.5, list("abcd"), list("abcd"))
    fit, draws = make_posterior(f"y ~ (1 | {term})", data2={"A": matrix} if "cov" in term else None)
    variance = draws.filter(regex="^sd_") ** 2 @ weights
    np.testing.assert_allclose(fit.icc().draws.T, [variance / (variance + draws["sigma"] ** 2)] * 2)


def test_icc_multivariate_uses_selected_response():
    fit, draws = make_posterior("bf(y ~ (1 | p | g)) + bf(x | subset(count > 2) ~ (0 + y | p | g)) + set_rescor(FALSE)")
    variance = draws["sd_g__x_y"] ** 2 * (DATA["y"][DATA["count"] > 2] ** 2).mean()
    np.testing.assert_allclose(fit.icc(resp="x").draws[:, 0], variance / (variance + draws["sigma_x"] ** 2))
    with pytest.raises(fs.FrmstanError, match="resp="):
        fit.icc()


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ x", "gaussian", "needs a random effect"),
        ("count ~ (1 | g)", "zero_inflated_poisson", "no residual variance"),
        ("y ~ a * x; a ~ (1 | g); nl = TRUE", "gaussian", "non-linear"),
        ("y ~ (1 | g) + ar(gr = g)", "gaussian", "autocorrelation"),
        ("h ~ (1 | g)", "categorical", "categorical family"),
    ],
)
def test_icc_undefined_raises(formula, family, message):
    with pytest.raises(fs.FrmstanError, match=message):
        make_posterior(formula, family)[0].icc()
