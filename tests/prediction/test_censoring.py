"""R², residuals and predictive checks impute censored responses within their censoring intervals."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import frmstan as fs

RNG = np.random.default_rng(0)
X = RNG.normal(size=1500)
LATENT = 100 + 10 * X + RNG.normal(0, 10, len(X))


def build_censored_posterior():
    """Build a posterior whose draws equal the true values, for data with 40% of their responses censored at 104."""
    data = {"x": X, "y": np.minimum(LATENT, 104), "c": LATENT > 104}
    return fs.Model("y | cens(c) ~ x", data).from_draws(
        {"b_Intercept": [100.0] * 20, "b_x": [10.0] * 20, "sigma": [10.0] * 20}
    )


def test_bayes_r2_censored_responses_match_complete_data():
    post = build_censored_posterior()
    expected = np.var(10 * X) / (np.var(10 * X) + np.var(LATENT - 10 * X))
    assert post.bayes_r2(summary=False, seed=1).mean() == pytest.approx(expected, abs=0.015)
    with pytest.raises(fs.FrmstanError, match=r"censored. Use bayes_r2"):
        post.loo_r2()


def test_pp_check_censored_responses_match_complete_data():
    with pytest.warns(fs.FrmstanWarning, match="censored rows are shown at values drawn"):
        axes = build_censored_posterior().pp_check("stat", seed=1).axes[0]
    assert axes.lines[0].get_xdata()[0] == pytest.approx(LATENT.mean(), abs=0.5)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_residuals_censored_responses_use_conditional_mean(family):
    data = {"y": [4, 4, 4, 4], "c": ["none", "right", "left", "interval"], "end": [0, 0, 0, 7]}
    values = {"b_Intercept": [5.0 if family == "gaussian" else np.log(5)] * 4000, "sigma": 2.0}
    post = fs.Model("y | cens(c, end) ~ 1", data, family).from_draws(pd.DataFrame(values))
    if family == "gaussian":
        means = stats.truncnorm([-0.5, -np.inf, -0.5], [np.inf, -0.5, 1], 5, 2).mean()
    else:
        means = [stats.poisson(5).expect(lb=low, ub=high, conditional=True) for low, high in ((5, 60), (0, 4), (5, 7))]
    expected = np.array([4, *means]) - 5
    np.testing.assert_allclose(post.residuals(method="posterior_epred", ndraws=2)["Estimate"], expected, atol=1e-6)
    np.testing.assert_allclose(post.residuals(seed=1)["Estimate"], expected, atol=0.15)
