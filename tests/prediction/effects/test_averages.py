"""Average predictions, comparisons and slopes, against closed forms and direct computation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.prediction_cases import get_case_posterior, get_training_data, make_posterior

import frmstan as fs

DATA = get_training_data()


def get_draws(post, name):
    return post.as_draws()[name].to_numpy()


def test_avg_predictions_with_by_and_weights_equal_weighted_group_means():
    post = get_case_posterior("offset")
    result = post.avg_predictions(newdata=DATA, by="f", at={"x": [0, 1]}, weights="size")
    assert result[["x", "f"]].to_numpy().tolist() == [[x, f] for x in (0, 1) for f in "abc"]
    rows = DATA[DATA["f"] == "b"].assign(x=1)
    assert_allclose(result.draws[:, 4], np.average(post.posterior_epred(rows), axis=1, weights=rows["size"]))
    assert_allclose(result["Estimate"], result.draws.mean(axis=0))


def test_avg_predictions_with_pairwise_return_differences():
    post = get_case_posterior("varying slopes")
    means, pairs = (post.avg_predictions(by="f", pairwise=pairwise) for pairwise in (False, True))
    assert list(pairs["f"]) == ["b - a", "c - a", "c - b"]
    assert_allclose(pairs.draws, means.draws[:, [1, 2, 2]] - means.draws[:, [0, 0, 1]])


def test_avg_comparisons_and_slopes_recover_coefficients():
    post = make_posterior("won ~ x + f + log(z)", "bernoulli")
    linear = post.avg_comparisons({"x": 2, "f": "pairwise", "z": (1, np.e)}, scale="linear")
    x, b, c, z = (get_draws(post, f"b_{name}") for name in ("x", "fb", "fc", "logz"))
    assert_allclose(linear.draws.T, [2 * x, b, c, c - b, z], atol=1e-12)
    odds = post.avg_comparisons("x", newdata=DATA.head(1), comparison="odds_ratio")
    assert_allclose(odds.draws[:, 0], np.exp(x))
    logistic_derivative = post.posterior_epred() * (1 - post.posterior_epred())
    slopes = post.avg_slopes()
    assert list(slopes["term"]) == ["x", "z"]
    assert_allclose(
        slopes.draws.T,
        [x * logistic_derivative.mean(axis=1), z * (logistic_derivative / DATA["z"].to_numpy()).mean(axis=1)],
        1e-5,
    )


def test_avg_comparisons_with_new_level_use_same_effect_on_both_sides():
    post = make_posterior("y ~ x + (1 | g)")
    result = post.avg_comparisons("x", newdata={"x": [1], "g": [7]}, allow_new_levels=True)
    assert_allclose(result.draws[:, 0], get_draws(post, "b_x"), atol=1e-12)


def test_marginal_avg_predictions_of_probit_model_match_closed_form():
    post = make_posterior("won ~ x + (1 + x | g) + (1 | h)", "bernoulli(link = 'probit')")
    sd_intercept, sd_slope, rho, sd_h = (
        get_draws(post, name) for name in ("sd_g__Intercept", "sd_g__x", "cor_g__Intercept__x", "sd_h__Intercept")
    )
    variance = sd_intercept**2 + 2 * rho * sd_intercept * sd_slope + sd_slope**2 + sd_h**2
    mean = post.posterior_linpred({"x": [1]}, "~0")[:, 0]
    marginal, zero = (
        post.avg_predictions(newdata={"x": [1]}, groups=groups).draws[:, 0] for groups in ("marginal", "zero")
    )
    assert_allclose(marginal, stats.norm.cdf(mean / np.sqrt(1 + variance)), atol=1e-5)
    assert_allclose(zero, stats.norm.cdf(mean))


def test_marginal_avg_predictions_with_correlated_dpar_effects_match_quadrature():
    """Under the log link, weighting by exp(u) shifts the mean of the effect on `zi` by its covariance with u."""
    post = make_posterior("count ~ (1 | i | g); zi ~ (1 | i | g)", "zero_inflated_poisson(link_zi = 'logit')")
    sd_mu, sd_zi, rho = (
        get_draws(post, name) for name in ("sd_g__Intercept", "sd_g__zi_Intercept", "cor_g__Intercept__zi_Intercept")
    )
    grid = np.linspace(-8, 8, 401)[:, None]
    logit_zi = get_draws(post, "b_zi_Intercept") + rho * sd_mu * sd_zi + sd_zi * grid
    poisson_probability = np.average(1 / (1 + np.exp(logit_zi)), axis=0, weights=stats.norm.pdf(grid[:, 0]))
    result = post.avg_predictions(newdata={"g": [1]}, groups="marginal")
    expected = np.exp(get_draws(post, "b_Intercept") + sd_mu**2 / 2) * poisson_probability
    assert_allclose(result.draws[:, 0], expected, rtol=1e-5)


def test_avg_predictions_of_categorical_model_have_one_row_per_category():
    result = get_case_posterior("nominal").avg_predictions()
    assert list(result["category"]) == ["bus", "car", "foot"]
    assert_allclose(result.draws, get_case_posterior("nominal").posterior_epred().mean(axis=1))


@pytest.mark.parametrize(
    ("formula", "call", "message"),
    [
        ("y ~ I(dose > 1)", lambda post: post.avg_slopes("dose"), "is discrete"),
        ("y ~ gp(dose)", lambda post: post.avg_slopes("dose", ndraws=2), "simulated separately"),
        ("y ~ dose + (1 | dose)", lambda post: post.avg_slopes(allow_new_levels=True), "also a grouping factor"),
        ("y ~ x", lambda post: post.avg_predictions(by="f"), "as newdata"),
        ("y ~ x", lambda post: post.avg_predictions(weights="x"), "non-negative"),
        ("y ~ x", lambda post: post.avg_predictions(weights=[1, 2]), "one for each row"),
        ("y ~ x", lambda post: post.avg_predictions(pairwise=True), "results to compare"),
        ("y ~ x", lambda post: post.avg_predictions(at={"z": 1}), "at names 'z'"),
        ("y ~ x", lambda post: post.avg_comparisons(comparison="odds_ratio"), "needs probabilities"),
        ("y ~ f", lambda post: post.avg_comparisons(at={"f": "a"}), "Remove it from at"),
        ("y ~ f", lambda post: post.avg_predictions(re_formula="~0"), "groups"),
    ],
)
def test_averages_with_invalid_arguments_raise(formula, call, message):
    with pytest.raises(fs.FrmstanError, match=message):
        call(make_posterior(formula))


def test_avg_comparisons_odds_ratio_of_expected_counts_raises():
    model = fs.Model("y | trials(n) ~ x", {"y": [0, 1, 0, 2], "n": [9, 8, 7, 9], "x": [0, 0, 1, 1]}, "binomial")
    post = model.from_draws(pd.DataFrame({"b_Intercept": [-4, -5], "b_x": [0.5, 1]}))
    with pytest.raises(fs.FrmstanError, match="expected counts"):
        post.avg_comparisons("x", comparison="odds_ratio")
    for options in ({"dpar": "mu"}, {"at": {"n": 1}}):
        assert_allclose(post.avg_comparisons("x", comparison="lnor", **options).draws[:, 0], [0.5, 1])
