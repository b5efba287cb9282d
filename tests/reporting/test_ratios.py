"""Each ratio equals the ratio of the predicted quantity that it is named after."""

import numpy as np
import pandas as pd
import pytest
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

RNG = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "x": RNG.normal(size=48),
        "sigma_x": RNG.normal(size=48),
        "g": list("abc") * 16,
        "binary": RNG.integers(0, 2, 48),
        "count": RNG.poisson(2, 48),
        "rating": [1, 2, 3, 4] * 12,
        "time": RNG.gamma(3, size=48),
    }
)
NEWDATA = pd.DataFrame({"x": [0.3, 1.3], "rating": 1})


def make_posterior(formula, family="gaussian"):
    return make_synthetic_posterior(fs.Model(formula, DATA, family), 1, 21)


def get_odds(probability):
    return probability / (1 - probability)


def get_stopping_probability(p):
    return p[..., 1] / p[..., 1:].sum(axis=-1)


@pytest.mark.parametrize(
    ("response", "family", "name", "transform"),
    [
        ("binary", "bernoulli", "odds ratio", get_odds),
        ("binary", "bernoulli(link = 'cloglog')", "hazard ratio", lambda p: -np.log1p(-p)),
        ("binary", "bernoulli(link = 'log')", "risk ratio", np.asarray),
        ("count", "zero_inflated_poisson", "rate ratio", np.asarray),
        ("time", "Gamma", "mean ratio", np.asarray),
        ("time", "lognormal", "geometric mean ratio", np.asarray),
        ("time | cens(binary)", "lognormal", "time ratio", np.asarray),
        ("time | cens(-binary)", "lognormal", "geometric mean ratio", np.asarray),
        ("time | cens(-binary)", "Gamma", "mean ratio", np.asarray),
        ("time", "weibull", "time ratio", np.asarray),
        ("log10(time)", "gaussian", "geometric mean ratio", lambda mean: 10**mean),
        ("rating", "cumulative", "odds ratio of a higher category", lambda p: get_odds(p[..., 2:].sum(axis=-1))),
        ("rating", "acat", "odds ratio of the next category", lambda p: p[..., 2] / p[..., 1]),
        *(
            ("rating", family, "odds ratio of continuing", lambda p: 1 / get_odds(get_stopping_probability(p)))
            for family in ("sratio", "cratio")
        ),
        *(
            ("rating", family, "hazard ratio of stopping", lambda p: -np.log1p(-p[..., 0]))
            for family in ("sratio(link = 'cloglog')", "cumulative(link = 'cloglog')")
        ),
    ],
)
def test_ratios_equal_ratio_of_predictions(response, family, name, transform):
    fit = make_posterior(f"{response} ~ x", family)
    table, values = fit.ratios(), transform(fit.posterior_epred(NEWDATA))
    assert table[["term", "ratio"]].to_numpy().tolist() == [["x", name]]
    np.testing.assert_allclose(table.draws[:, 0], values[:, 1] / values[:, 0], rtol=1e-6)
    assert table["Estimate"][0] == pytest.approx(np.median(table.draws))


@pytest.mark.filterwarnings("ignore:The maximum is on the boundary")
@pytest.mark.parametrize("family", ["weibull", "exponential", "gompertz", "cox"])
def test_ratios_hazard_equals_ratio_of_hazard_curves(family):
    fit = fs.Model("time ~ x", DATA, family).mle()
    table, hazards = fit.ratios(hazard=True), fit.survival(NEWDATA, [2.0], "hazard")["Estimate"]
    assert table["ratio"].tolist() == ["hazard ratio"]
    assert table["Estimate"][0] == pytest.approx(hazards[1] / hazards[0], rel=1e-6)


def test_ratios_maximum_likelihood_match_two_by_two_table():
    data = pd.DataFrame({"events": [12, 25], "size": [50, 55], "arm": ["a", "b"]})
    row = fs.Model("events | trials(size) ~ arm", data, "binomial").mle().ratios().iloc[0]
    odds_ratio, se = (25 / 30) / (12 / 38), np.sqrt(1 / 12 + 1 / 38 + 1 / 25 + 1 / 30)
    expected = [*(odds_ratio * np.exp(np.array([0, -1.959964, 1.959964]) * se)), np.log(odds_ratio) / se]
    np.testing.assert_allclose(row[["Estimate", "Q2.5", "Q97.5", "z"]].astype(float), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "family", "expected"),
    [
        ("count ~ 0 + g + x", "poisson", {"x": "rate ratio"}),
        ("count ~ 0 + Intercept + x", "poisson", {"x": "rate ratio"}),
        ("count ~ x + s(sigma_x, k = 4); hu ~ x", "hurdle_poisson", {"x": "rate ratio", "hu_x": "odds ratio of hu"}),
        ("time ~ sigma_x; sigma ~ g", "gaussian", dict.fromkeys(["sigma_gb", "sigma_gc"], "ratio of sigma")),
        ("time ~ x; shape ~ x", "weibull", {"x": "mean ratio", "shape_x": "ratio of shape"}),
        ("time ~ x; shape ~ x", "gompertz", {"x": "ratio of mu"}),
        ("rating ~ x; disc ~ 0 + x", "cumulative", {"disc_x": "ratio of disc"}),
        ("rating ~ cs(x)", "acat", {f"x[{k}]": "odds ratio of the next category" for k in (1, 2, 3)}),
        ("g ~ x", "categorical", dict.fromkeys(["mub_x", "muc_x"], "odds ratio against the reference category")),
        ("count ~ x; theta1 ~ x", "mixture(poisson, geometric)", dict.fromkeys(["mu1_x", "mu2_x"], "rate ratio")),
        (
            "bf(time ~ x) + bf(count ~ x, family = poisson) + bf(binary ~ x, family = bernoulli)",
            "gaussian",
            {"count_x": "rate ratio", "binary_x": "odds ratio"},
        ),
    ],
)
def test_ratios_include_only_log_ratios(formula, family, expected):
    table = make_posterior(formula, family).ratios()
    assert dict(zip(table["term"], table["ratio"], strict=True)) == expected
    assert "no ratio, because" in repr(table)


@pytest.mark.parametrize(
    ("formula", "family", "arguments", "message"),
    [
        ("binary ~ x", "bernoulli(link = 'probit')", {}, "probit link"),
        ("rating ~ x", "cratio(link = 'cloglog')", {}, "cloglog link"),
        ("count ~ a * x; a ~ g; nl = TRUE", "poisson", {}, "non-linear parameter"),
        ("count ~ x", "poisson", {"pars": ["x", "Intercept"]}, "not a comparison"),
        ("time ~ x", "loglogistic", {"hazard": True}, "proportional hazards"),
    ],
)
def test_ratios_without_log_ratio_raise(formula, family, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        make_posterior(formula, family).ratios(**arguments)


def test_ratios_constant_coefficient_has_no_test():
    table = fs.Model("count ~ x + binary", DATA, "poisson", prior="prior(constant(0.2), coef = x)").mle().ratios()
    assert table["Estimate"][0] == pytest.approx(np.exp(0.2))
    assert table[["z", "p"]].isna().to_numpy().tolist() == [[True, True], [False, False]]
    assert table.hypothesis("x > 1").hypothesis["p"].isna().all()
