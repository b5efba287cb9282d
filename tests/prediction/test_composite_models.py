"""Predictions of multivariate, non-linear, mixture and missing-value models, against direct computation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.prediction_cases import get_training_data, make_newdata, make_posterior

import frmstan as fs
from frmstan.prediction.predict import compute_total_log_lik

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
DATA, NEWDATA = get_training_data(), make_newdata()


def get_draw_columns(post, *names):
    """Return the draws of each variable in `names` as a column vector."""
    return (post.as_draws()[[name]].to_numpy() for name in names)


def make_bivariate_posterior(first="y ~ x + (1 | i | g)", second="size ~ z + (1 | i | g)", data=None, rescor=False):
    return make_posterior(f"bf({first}) + bf({second}) + set_rescor({str(rescor).upper()})", training_data=data)


def test_multivariate_predictions_stack_responses_on_last_axis():
    post, newdata = make_bivariate_posterior(), NEWDATA.assign(g=7)
    options = {"allow_new_levels": True, "seed": 1}
    means = post.posterior_epred(newdata, **options)
    for index, name in enumerate(("y", "size")):
        assert_allclose(means[:, :, index], post.posterior_epred(newdata, resp=name, **options))
    assert post.fitted(newdata, **options)["Estimate"][2, "size"] == pytest.approx(means[:, 2, 1].mean())
    assert_allclose(
        post.residuals(method="posterior_epred", summary=False), DATA[["y", "size"]].to_numpy() - post.posterior_epred()
    )
    assert_allclose(post.log_lik(), post.log_lik(combine=False).sum(axis=2))
    assert post.waic().elpd != post.waic(resp="y").elpd
    assert list(post.bayes_r2().index) == ["R2y", "R2size"]
    effects = post.conditional_effects(resolution=3, robust=False)
    assert list(effects) == ["y.y_x", "size.size_z"]
    curve = effects["size.size_z"]
    assert_allclose(curve["estimate__"], post.posterior_epred(curve, "~0", resp="size").mean(axis=0))
    for single_response_method in (post.pp_check, post.avg_predictions):
        with pytest.raises(fs.FrmstanError, match="one response at a time"):
            single_response_method()


def test_log_lik_and_predictions_with_rescor_use_joint_distribution():
    post = make_bivariate_posterior(rescor=True)
    sigma_y, sigma_size, rho = get_draw_columns(post, "sigma_y", "sigma_size", "rescor__y__size")

    def whiten_residuals(values):
        a, b = np.moveaxis(values - post.posterior_epred(), 2, 0)
        return a / sigma_y, (b / sigma_size - rho * a / sigma_y) / np.sqrt(1 - rho**2)

    log_densities = sum(map(stats.norm.logpdf, whiten_residuals(DATA[["y", "size"]].to_numpy())))
    assert_allclose(post.log_lik(), log_densities - np.log(sigma_y * sigma_size * np.sqrt(1 - rho**2)))
    assert_allclose(compute_total_log_lik(post.draws), post.log_lik().sum(axis=1))
    residuals = whiten_residuals(post.posterior_predict(seed=1))
    assert_allclose(np.cov([z.ravel() for z in residuals]), np.eye(2), atol=0.03)


def test_predictions_with_subset_require_single_response():
    post = make_bivariate_posterior("y | subset(flag) ~ x + (1 | g)", "size ~ z + (1 | g)")
    assert_allclose(post.posterior_epred(resp="y"), post.posterior_epred(DATA[DATA["flag"]], resp="y"))
    assert len(post.loo(resp="y").pointwise) == DATA["flag"].sum()
    assert_allclose(
        compute_total_log_lik(post.draws), sum(post.log_lik(resp=name).sum(axis=1) for name in ("y", "size"))
    )
    with pytest.raises(fs.FrmstanError, match="different rows"):
        post.fitted()


def test_predictions_of_nonlinear_model_match_formula():
    post = make_posterior(
        "y ~ a * exp(b * x); a ~ z; b ~ 1 + (1 | g); nl = TRUE",
        prior="prior(normal(0, 1), nlpar = a) + prior(normal(0, 1), nlpar = b)",
    )
    a, b = (post.posterior_epred(NEWDATA, nlpar=name) for name in "ab")
    intercept, slope = get_draw_columns(post, "b_a_Intercept", "b_a_z")
    assert_allclose(a, intercept + slope * NEWDATA["z"].to_numpy())
    assert_allclose(post.posterior_linpred(NEWDATA), a * np.exp(b * NEWDATA["x"].to_numpy()))
    assert_allclose(
        post.avg_slopes("x", newdata=NEWDATA).draws[:, 0], (b * post.posterior_epred(NEWDATA)).mean(axis=1), atol=1e-7
    )
    assert set(post.conditional_effects(resolution=2)) == {"x", "z"}
    with pytest.raises(fs.FrmstanError, match="does not accept nlpar"):
        post.predict(nlpar="a")


def test_pp_mixture_matches_bayes_rule():
    model = fs.Model("y ~ 1", DATA, "mixture(gaussian, gaussian)")
    draws = {"b_mu1_Intercept": -1, "b_mu2_Intercept": 1, "sigma1": 1, "sigma2": 2, "theta1": 0.3, "theta2": 0.7}
    post = model.from_draws(pd.DataFrame(draws, range(2), dtype=float))
    weights = stats.norm.pdf(DATA[["y"]], [-1, 1], [1, 2]) * [0.3, 0.7]
    assert_allclose(post.pp_mixture()["Estimate"].unstack("component"), weights / weights.sum(axis=1, keepdims=True))


def test_missing_values_are_excluded_from_loo_and_simulated_in_newdata():
    post = make_bivariate_posterior("y ~ mi(z)", "z | mi() ~ x", DATA.assign(z=DATA["z"].mask(DATA.index < 3)))
    assert list(post.loo(resp="z").pointwise.index) == list(range(3, 36))
    assert np.isfinite(post.bayes_r2()).all(axis=None)
    intercept, slope, sigma = get_draw_columns(post, "b_y_Intercept", "bsp_y_miz", "sigma_z")
    newdata = pd.DataFrame({"x": 1.0, "z": [2.0, np.nan]})
    imputed = (post.posterior_epred(newdata, resp="y", seed=1) - intercept) / slope
    assert_allclose(imputed[:, 0], 2)
    standardized = (imputed - post.posterior_epred(newdata, resp="z")) / sigma
    assert stats.kstest(standardized[:, 1], "norm").pvalue > 0.001
