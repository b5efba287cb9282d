"""Tables of estimates from a maximum likelihood fit, against its coefficients, `fitted` and SciPy."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.estimate_cases import get_case_fit, get_unbalanced_data

import frmstan as fs
from frmstan.mle.prediction.multiplicity import ComparisonFamily

DATA = get_unbalanced_data()


def test_hypothesis_on_means_is_wald_test_of_coefficient():
    fit = get_case_fit("logistic")
    z = fit.estimates["b_hq"] / fit.se["b_hq"]
    table = fit.emmeans("h").hypothesis(["q = p", "q > p", "q < p"]).hypothesis
    assert_allclose(table["p"], [2 * stats.norm.sf(abs(z)), stats.norm.sf(z), stats.norm.cdf(z)], rtol=1e-6)


def test_draws_of_pickled_means_have_covariance_of_estimates():
    means = pickle.loads(pickle.dumps(get_case_fit("logistic").emmeans("f")))
    assert_allclose(means.draws.mean(axis=0), means["Estimate"])
    assert_allclose(means.contrast("pairwise").draws.std(axis=0), means.contrast("pairwise")["Est.Error"], rtol=0.05)
    assert_allclose(means.contrast("consec").draws, np.diff(means.draws), atol=1e-9)


def test_emmeans_with_smooth_and_group_effects_match_fitted():
    fit = fs.Model("y ~ s(x, k = 5) + (1 | g)", DATA.assign(y=DATA["y"] + DATA["x"] ** 2)).mle()
    for re_formula, at in (("~0", {"x": [0, 2]}), (None, {"x": [0, 2], "g": "B"})):
        assert_allclose(fit.emmeans("x", at=at, re_formula=re_formula).iloc[:, 1:], fit.fitted(at, re_formula), 1e-6)


def test_emmeans_with_inverse_link_have_ordered_limits():
    fit = fs.Model("size ~ f", DATA, "Gamma(link = 'inverse')").mle()
    linear, response = (fit.emmeans("f", scale=scale) for scale in ("linear", "response"))
    assert_allclose(response[["Q2.5", "Q97.5"]], 1 / linear[["Q97.5", "Q2.5"]])


def test_delta_method_with_simulated_values_raises():
    with pytest.raises(fs.FrmstanError, match="Set k in gp"):
        fs.Model("y ~ h + gp(k)", DATA.assign(y=DATA["y"] + np.sin(DATA["k"] / 2) * 3)).mle().emmeans("h")
    with pytest.raises(fs.FrmstanError, match="Omit allow_new_levels"):
        get_case_fit("mixed poisson").avg_predictions(allow_new_levels=True)


@pytest.mark.parametrize("df", [2, 30, np.inf])
@pytest.mark.parametrize(("method", "tolerance"), [("tukey", 1e-5), ("mvt", 0.02)])
def test_pairwise_adjustment_of_independent_means_is_studentized_range(method, tolerance, df):
    first, second = np.triu_indices(5, 1)
    family, z = ComparisonFamily(method, np.eye(5)[:, first] - np.eye(5)[:, second], df), np.linspace(0, 4.5, 10)
    assert_allclose(family.compute_p_values(z), stats.studentized_range.sf(np.sqrt(2) * z, 5, df), tolerance)
    assert_allclose(stats.studentized_range.sf(-np.sqrt(2) * family.compute_quantile(0.025), 5, df), 0.05, tolerance)


def test_slopes_of_logistic_model_have_closed_form_standard_errors():
    fit = fs.Model("won ~ x", DATA, "bernoulli").mle()
    (intercept, slope), x = fit.estimates, DATA["x"].to_numpy()
    mean = 1 / (1 + np.exp(-intercept - slope * x))
    gradient = mean * (1 - mean) * np.array([slope * (1 - 2 * mean), 1 + slope * (1 - 2 * mean) * x])
    assert_allclose(fit.slopes()["Est.Error"] ** 2, (gradient * (fit.vcov().to_numpy() @ gradient)).sum(axis=0), 5e-4)
