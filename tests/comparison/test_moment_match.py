"""Moment matching against exact leave-one-out densities, for data with outliers and draws from the exact posterior."""

import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp
from support.prediction_cases import get_case_posterior

import frmstan as fs
from frmstan.api.posterior import wrap_draws
from frmstan.comparison.moment_match import _UnconstrainedPosterior
from frmstan.draws.edits import PRIOR, ProgramEdit
from frmstan.draws.pooling import pool_draws
from frmstan.prediction.context import PredictionContext

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
DRAW_COUNT = 4000


def make_regression(predictor_count=5, outlier=12, seed=1):
    """Return exact draws of a regression with flat priors and one outlier, and each row's Student-t LOO density."""
    rng, row_count = np.random.RandomState(seed), 40
    design = np.column_stack([np.ones(row_count), rng.normal(50, 10, (row_count, predictor_count))])
    y = 3 * design[:, 1] + 20 * rng.normal(size=row_count)
    y[0] += 20 * outlier
    names = [f"x{number}" for number in range(predictor_count)]
    data = pd.DataFrame(design[:, 1:], columns=names).assign(y=y)
    covariance = np.linalg.inv(design.T @ design)
    estimate, df = covariance @ design.T @ y, row_count - design.shape[1] - 1
    residuals, leverages = y - design @ estimate, np.vecdot(design @ covariance, design)
    sigma = np.sqrt(residuals @ residuals / rng.chisquare(df, DRAW_COUNT))
    noise = rng.normal(size=(DRAW_COUNT, len(estimate))) @ np.linalg.cholesky(covariance).T
    draws = pd.DataFrame(estimate + sigma[:, None] * noise, columns=[f"b_{name}" for name in ["Intercept", *names]])
    post = fs.Model(f"y ~ {' + '.join(names)}", data, prior="flat").from_draws(draws.assign(sigma=sigma))
    variances = (residuals @ residuals - residuals**2 / (1 - leverages)) / (df - 1) / (1 - leverages)
    return post, stats.t.logpdf(residuals / (1 - leverages), df - 1, scale=np.sqrt(variances))


@pytest.mark.parametrize(("predictor_count", "outlier"), [(1, 20), (5, 12), (12, 7)])
def test_moment_match_with_outlier_matches_exact_loo(predictor_count, outlier):
    post, expected = make_regression(predictor_count, outlier)
    plain, matched = post.loo(), post.loo(moment_match=True)
    assert plain.pointwise["elpd_loo"].iloc[0] > expected[0] + 1
    assert not len(matched.unreliable)
    errors = np.abs(matched.pointwise["elpd_loo"] - expected)
    assert errors.max() < 0.3
    assert errors[0] < 4 * matched.pointwise["mcse_elpd_loo"][0]
    assert_array_equal(matched.pointwise["influence_pareto_k"], plain.pareto_k)
    is_reliable = plain.pareto_k <= 0.7
    assert_array_equal(matched.pointwise[is_reliable].iloc[:, :-1], plain.pointwise[is_reliable])
    assert_allclose(*(result.pointwise["elpd_loo"] + result.pointwise["p_loo"] for result in (plain, matched)))


def test_moment_match_in_hierarchical_model_matches_quadrature():
    rng, groups = np.random.RandomState(2), np.repeat(np.arange(25), 2)
    y = rng.normal(0, 2, 25)[groups] + rng.normal(size=50)
    y[[0, 10]] += [9, -8]
    prior = fs.set_prior("normal(0, 5)", "Intercept") + fs.set_prior("normal(0, 3)", "sd")
    model = fs.Model("y ~ (1 | g); sigma = 1", {"y": y, "g": groups}, prior=prior)
    post = model.sample(chains=2, draws=2000, seed=1, cores=1, progress=False)
    sds = np.linspace(0.02, 8, 120)
    covariances = 25 + sds[:, None, None] ** 2 * (groups[:, None] == groups) + np.eye(50)

    def integrate_density(rows):
        matrices = covariances[:, rows][:, :, rows]
        log_densities = -0.5 * (
            np.linalg.slogdet(2 * np.pi * matrices)[1] + np.linalg.solve(matrices, y[rows]) @ y[rows]
        )
        return logsumexp(log_densities + stats.norm.logpdf(sds, 0, 3))

    outliers, rows = [0, 1, 10, 11], np.arange(50)
    expected = [integrate_density(rows) - integrate_density(np.delete(rows, row)) for row in outliers]
    assert np.abs(post.loo().pointwise["elpd_loo"][outliers] - expected).max() > 1
    result = post.loo(moment_match=True)
    assert not len(result.unreliable)
    assert_allclose(result.pointwise["elpd_loo"][outliers], expected, atol=0.3)


def test_moment_match_of_saved_pickled_and_pooled_fits_is_unchanged(tmp_path):
    post = make_regression()[0]
    post.save(tmp_path / "fit")
    result = post.loo(moment_match=True).pointwise
    for other in (fs.load(tmp_path / "fit"), pickle.loads(pickle.dumps(post))):
        assert_allclose(other.loo(moment_match=True).pointwise, result)
    pooled = wrap_draws(pool_draws({1: post.draws, 2: post.draws}))
    assert_allclose(pooled.loo(moment_match=True).pointwise["elpd_loo"], result["elpd_loo"])
    with pytest.raises(fs.FrmstanError, match="pooled over imputed"):
        pooled.loo(reloo=True)


def test_moment_match_with_reloo_refits_only_remaining_rows():
    post, expected = make_regression(1, 20)
    assert post.loo(moment_match=True, reloo=True).refitted == ()
    with mock.patch("frmstan.stats.moment_matching._MAX_ITERATIONS", 0):
        result = post.loo(moment_match=True, reloo=True, seed=1, cores=1, progress=False)
    assert result.refitted == (0,)
    assert_allclose(result.pointwise["elpd_loo"][1:], expected[1:], atol=0.05)


@pytest.mark.parametrize("name", ["distributional", "ordinal", "nominal", "monotonic", "weighted"])
def test_row_log_lik_in_unconstrained_coordinates_matches_log_lik(name):
    post = get_case_posterior(name)
    posterior = _UnconstrainedPosterior(PredictionContext(post.draws))
    points = posterior.draw_points(np.random.default_rng(1))
    assert_allclose(posterior.compute_log_lik(7, points), post.log_lik()[:, 7], rtol=1e-7)


@pytest.mark.parametrize(
    ("provenance", "message"),
    [
        (ProgramEdit((PRIOR,)).to_provenance(), "moment matching.* is not available"),
        ({"approximate": True}, "exact posterior"),
        ({"target": "the likelihood"}, "exact posterior"),
        ({"is_relabeled": True}, "relabeled"),
    ],
)
def test_moment_match_for_draws_of_another_density_raises(provenance, message):
    post = wrap_draws(replace(get_case_posterior("offset").draws, provenance=provenance))
    with pytest.raises(fs.FrmstanError, match=message):
        post.loo(moment_match=True)
