"""The effects that predictions draw for new levels of a grouping factor."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.prediction_cases import get_case_posterior, make_newdata

import frmstan as fs


def test_new_level_effects_have_covariance_of_each_draw():
    post, level_count = get_case_posterior("varying slopes"), 200
    newdata = pd.DataFrame({"g": np.repeat(np.arange(level_count) + 1000, 2), "x": [0, 1] * level_count, "f": "a"})
    group_effects = post.posterior_epred(newdata, allow_new_levels=True, seed=1) - post.posterior_epred(newdata, "~0")
    draws = post.as_draws()
    z_intercept = group_effects[:, ::2] / draws[["sd_g__Intercept"]].to_numpy()
    z_slope = (group_effects[:, 1::2] - group_effects[:, ::2]) / draws[["sd_g__x"]].to_numpy()
    correlation = draws[["cor_g__Intercept__x"]].to_numpy()
    residuals = (z_slope - correlation * z_intercept) / np.sqrt(1 - correlation**2)
    assert_allclose(np.cov([z_intercept.ravel(), residuals.ravel()]), np.eye(2), atol=0.02)


@pytest.mark.parametrize(("strategy", "varies_by_draw"), [("uncertainty", True), ("old_levels", False)])
def test_resampled_new_level_takes_all_effects_from_one_fitted_level(strategy, varies_by_draw):
    post, newdata = get_case_posterior("trials"), {"x": 2, "f": "a", "n": 1, "g": [2, 10, 41, 300, 7]}
    values = post.posterior_linpred(newdata, allow_new_levels=True, sample_new_levels=strategy, seed=1)
    matches = values[:, :4] == values[:, 4:]
    assert matches.any(axis=1).all()
    assert (len(set(matches.argmax(axis=1))) > 1) == varies_by_draw


def test_missing_group_values_or_column_form_one_new_level():
    post, newdata = get_case_posterior("varying slopes"), {"x": [1, 1], "f": "a"}
    absent = post.posterior_epred(newdata, allow_new_levels=True, seed=1)
    assert_array_equal(absent[:, 0], absent[:, 1])
    assert_array_equal(absent, post.posterior_epred({**newdata, "g": [None, None]}, allow_new_levels=True, seed=1))
    with pytest.raises(fs.FrmstanError, match="'g' is missing in some rows"):
        post.posterior_epred(newdata)


def test_new_level_effects_with_same_seed_are_equal_across_methods():
    post, newdata = get_case_posterior("distributional"), make_newdata().assign(g=7)
    options = {"allow_new_levels": True, "seed": 3}
    nu, mu, sigma = (post.posterior_epred(newdata, dpar=name, **options) for name in ("nu", "mu", "sigma"))
    assert_allclose(post.log_lik(newdata, **options), stats.t.logpdf(newdata["y"], nu, mu, sigma))
    pit = stats.t.cdf(post.posterior_predict(newdata, **options), nu, mu, sigma)
    assert stats.kstest(pit.ravel(), "uniform").pvalue > 0.001
