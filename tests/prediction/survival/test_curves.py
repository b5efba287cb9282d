"""Survival curves against closed forms, quadrature and the likelihood of censored rows."""

import numpy as np
import pandas as pd
import pytest
from families.examples import ETA, MEAN, NUMERIC_EXAMPLES, build_posterior
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from support.synthetic_draws import make_synthetic_draws, make_synthetic_posterior

import frmstan as fs
from frmstan.estimates import survival
from frmstan.prediction import chunked_evaluator

KIDNEY = fs.load_dataset("kidney").assign(time=lambda data: data.time / 100)
TIMES = np.array([3.0, 0.05, 1.0])  # not sorted
POSITIVE_FAMILIES = (
    "lognormal shifted_lognormal Gamma exponential weibull frechet inverse.gaussian loglogistic gompertz"
)


def compute_row_survival(posterior, data, times, **options):
    """Return the survival probabilities as draws by rows by times, from the likelihood of right-censored rows."""
    return np.exp(np.stack([posterior.log_lik(data.assign(time=time, censored=1), **options) for time in times], -1))


def build_cox_posterior():
    model = fs.Model("time | cens(censored) + bhaz(gr = sex) ~ scale(age) + (1 | patient)", KIDNEY, "cox")
    draws = make_synthetic_draws(model, 1, 24)
    for sex in ("male", "female"):
        weights = draws.filter(like=f"sbhaz[{sex}")
        draws[weights.columns] = special.softmax(weights, axis=1)
    return model.from_draws(draws, "own")


@pytest.mark.parametrize("name", [*POSITIVE_FAMILIES.split(), "hurdle_weibull"])
def test_survival_of_each_family_matches_quadrature_of_reference_density(name):
    example = NUMERIC_EXAMPLES[name]
    posterior = build_posterior("y ~ 1", {"y": [1.0, 2]}, name, b_Intercept=ETA, **example.dpars)
    times = np.array([0.5, 1.2])

    def integrate_density(time, power):
        return integrate.quad(lambda y: y**power * np.exp(example.log_density(np.array([y]))[0]), 0, time)[0]

    probability = 1 - example.dpars.get("hu", 0) - np.array([integrate_density(time, 0) for time in times])
    expected = {
        "survival": probability,
        "cumhaz": -np.log(probability),
        "hazard": np.exp(example.log_density(times)) / probability,
        "rmst": times * probability + [integrate_density(time, 1) for time in times],
    }
    for kind, values in expected.items():
        assert_allclose(posterior.survival(times=times, kind=kind).draws[0], values, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("shape", [0.2, 1, 40])
def test_weibull_curves_at_zero_and_far_tail_match_closed_form(shape):
    posterior = build_posterior("y ~ 1", {"y": [1.0, 2]}, "weibull", b_Intercept=ETA, shape=shape)
    times, scale = np.array([0, 1e-6, 2, 1e5]), MEAN / special.gamma(1 + 1 / shape)
    with np.errstate(divide="ignore"):
        cumhaz, hazard = (times / scale) ** shape, shape / scale * (times / scale) ** (shape - 1)
    rmst = MEAN * special.gammainc(1 / shape, cumhaz)
    for kind, expected in {"cumhaz": cumhaz, "hazard": hazard, "rmst": rmst}.items():
        assert_allclose(
            posterior.survival(times=times, kind=kind).draws[0], expected, rtol=1e-7, atol=1e-15, err_msg=kind
        )


def test_survival_of_truncated_distributional_mixture_ignores_truncation():
    model = fs.Model(
        "time | trunc(lb = 0.01) ~ 1; shape1 ~ 0 + age; sigma2 = 0.5",
        KIDNEY.assign(age=KIDNEY.age / 100),
        "mixture(loglogistic, lognormal)",
    )
    values = {"b_mu1_Intercept": 0, "b_mu2_Intercept": 1, "b_shape1_age": 2, "theta1": 0.3, "theta2": 0.7}
    table = model.from_draws(pd.DataFrame([values])).survival({"age": [0.5]}, TIMES)
    assert_allclose(table.draws[0], 0.3 * stats.fisk.sf(TIMES, np.e) + 0.7 * stats.lognorm.sf(TIMES, 0.5, scale=np.e))


@pytest.mark.parametrize("re_formula", [None, "~0"])
def test_cox_curves_with_strata_and_frailty_match_likelihood(re_formula):
    posterior, rows, grid = build_cox_posterior(), KIDNEY.head(3), np.linspace(0, 3, 1501)

    def compute_draws(kind, times):
        return posterior.survival(rows, times, kind, re_formula=re_formula).draws.reshape(24, 3, -1)

    expected = compute_row_survival(posterior, rows, TIMES, re_formula=re_formula)
    assert_allclose(compute_draws("survival", TIMES), expected)
    density = np.exp(posterior.log_lik(rows.assign(time=3, censored=0), re_formula))
    assert_allclose(compute_draws("hazard", 3)[..., 0], density / expected[..., 0])
    assert_allclose(
        compute_draws("rmst", 3)[..., 0], integrate.simpson(compute_draws("survival", grid), grid), rtol=1e-6
    )


def test_cox_curves_end_at_last_knot_where_rmst_is_expected_value():
    posterior, last_knot = build_cox_posterior(), KIDNEY.time.max() + np.ptp(KIDNEY.time) / 50
    table = posterior.survival(times=last_knot, kind="rmst", average=False)
    assert_allclose(table.draws, posterior.posterior_epred(), rtol=1e-8)
    assert posterior.conditional_effects("age")["age"].attrs["response"] == "min(time, 5.732)"
    for kind in ("survival", "hazard", "cumhaz", "rmst"):
        with pytest.raises(fs.FrmstanError, match=r"defined only up to 5\.732"):
            posterior.survival(times=[1, 5.74], kind=kind)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_standardized_curves_are_those_of_pooled_rows(is_chunked, monkeypatch):
    if is_chunked:
        monkeypatch.setattr(chunked_evaluator, "CHUNK_SIZE", 20)
        monkeypatch.setattr(survival, "_MAX_STORED_VALUES", 0)
    model = fs.Model("time | cens(censored) ~ sex + disease + (1 | patient); shape ~ sex", KIDNEY, "weibull")
    posterior, weights = make_synthetic_posterior(model, 1, 20), np.arange(len(KIDNEY)) % 3
    options = {"times": TIMES, "at": {"sex": ["female", "male"]}, "by": "disease", "weights": weights}
    subgroup_weights = pd.get_dummies(KIDNEY.disease).to_numpy().T * weights
    subgroup_weights = subgroup_weights / subgroup_weights.sum(axis=1, keepdims=True)
    scenarios = [KIDNEY.assign(sex=sex) for sex in options["at"]["sex"]]
    probability = np.hstack([subgroup_weights @ compute_row_survival(posterior, data, TIMES) for data in scenarios])
    log_densities = [[posterior.log_lik(data.assign(time=time, censored=0)) for time in TIMES] for data in scenarios]
    density = np.hstack([subgroup_weights @ np.exp(np.stack(values, -1)) for values in log_densities])
    for kind, expected in (
        ("survival", probability),
        ("cumhaz", -np.log(probability)),
        ("hazard", density / probability),
    ):
        table = posterior.survival(kind=kind, **options)
        assert_allclose(table.draws, expected.reshape(20, -1), atol=1e-14)
    assert table[["sex", "disease", "time"]].iloc[4].tolist() == ["female", "GN", 0.05]


def test_marginal_curves_match_quadrature_over_frailty():
    model = fs.Model("time ~ (1 | patient)", KIDNEY, "lognormal")
    posterior = make_synthetic_posterior(model, 1, 4)
    draws = {name: values.to_numpy()[:, None] for name, values in posterior.as_draws().items()}
    marginal = stats.lognorm(np.hypot(draws["sigma"], draws["sd_patient__Intercept"]), 0, np.exp(draws["b_Intercept"]))
    for kind, expected in (("survival", marginal.sf(TIMES)), ("hazard", marginal.pdf(TIMES) / marginal.sf(TIMES))):
        assert_allclose(posterior.survival(times=TIMES, kind=kind, groups="marginal").draws, expected, rtol=1e-3)


def test_survival_of_multivariate_model_uses_selected_response():
    model = fs.Model("bf(time | cens(censored) ~ sex, family = exponential) + bf(age ~ 1)", KIDNEY)
    posterior = make_synthetic_posterior(model, 1, 4)
    means = posterior.posterior_epred({"sex": ["male"]}, resp="time")
    assert_allclose(posterior.survival({"sex": ["male"]}, TIMES, "cumhaz", resp="time").draws, TIMES / means)
    for resp, message in ((None, "Set resp="), ("age", "the gaussian family takes numbers")):
        with pytest.raises(fs.FrmstanError, match=message):
            posterior.survival(resp=resp)


def test_default_curves_plot_against_time_and_contrast_at_each_time():
    posterior = make_synthetic_posterior(fs.Model("time | cens(censored) ~ sex", KIDNEY, "weibull"), 1, 20)
    table, ax = posterior.survival(by="sex"), Figure().add_subplot()
    assert table.plot(ax=ax) is ax.figure and len(ax.lines) == 2
    assert_allclose(ax.lines[1].get_xydata(), table.query("sex == 'female'")[["time", "Estimate"]])
    assert_allclose(table["time"][:101], np.linspace(0, KIDNEY.time.max(), 101))
    assert_allclose(table.contrast("pairwise").draws, table.draws[:, :101] - table.draws[:, 101:], atol=1e-15)
    assert list(posterior.survival(KIDNEY[["time", "censored", "sex"]], 1))[:4] == ["row", "sex", "time", "Estimate"]


def test_mle_confidence_limits_stay_within_range():
    fit = fs.Model("time | cens(censored) ~ sex", KIDNEY, "weibull").mle()
    table = fit.survival({"sex": ["male", "female"]}, [1e-3, 8])
    assert (table["Q2.5"] > 0).all() and (table["Q97.5"] < 1).all()
    contrast = table.contrast("pairwise")
    assert_allclose(contrast["Estimate"] - contrast["Q2.5"], stats.norm.ppf(0.975) * contrast["Est.Error"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"times": times}, "times must be") for times in (-1, [], [1, np.nan], "5", [[1, 2]], np.inf)),
        ({"kind": "hazzard"}, "'hazard'"),
        ({"average": False, "by": "sex"}, "omit 'by'"),
        ({"groups": "zero", "re_formula": "~0"}, "not both"),
    ],
)
def test_survival_with_invalid_argument_raises_error(arguments, message):
    posterior = build_posterior("time ~ sex", KIDNEY, "exponential", b_Intercept=0, b_sexfemale=0)
    with pytest.raises(fs.FrmstanError, match=message):
        posterior.survival(**arguments)


@pytest.mark.parametrize(("family", "shape"), [("gompertz", -0.5), ("loglogistic", 0.8)])
def test_residuals_and_r2_with_infinite_mean_raise(family, shape):
    data = {"y": [1.0, 2, 3], "censored": [0, 1, 0]}
    posterior = build_posterior("y | cens(censored) ~ 1", data, family, b_Intercept=ETA, shape=shape)
    with pytest.raises(fs.FrmstanError, match="residuals of censored rows are undefined"):
        posterior.residuals(method="posterior_epred")
    with pytest.raises(fs.FrmstanError, match="expected response is infinite"):
        posterior.bayes_r2()
