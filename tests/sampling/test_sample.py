"""`Model.sample` draws from the right posterior, reproducibly."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import frmstan as fs


def sample_draws(model, **settings):
    return model.sample(**{"seed": 1, "progress": False, **settings}).as_draws()


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e9, 1), (0, 1e-6), (0, 1e8)])
def test_sample_of_regression_with_flat_priors_matches_closed_form(offset, unit):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(40, 3)) @ [[1, 1, 1], [0, 0.05, 0], [0, 0, 1e3]]
    y = x @ [1, 2, 0.001] + rng.normal(size=40)
    data = pd.DataFrame(x, columns=["a", "b", "c"]).assign(y=offset + unit * y)
    draws = sample_draws(fs.Model("y ~ a + b + c", data, prior="flat"))
    design = np.column_stack([np.ones(40), x])
    estimates, (sum_of_squares,), *_ = np.linalg.lstsq(design, y)
    df = 40 - 4 - 1  # the prior is flat on sigma, not on log(sigma)
    scales = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * sum_of_squares / df)
    for name, location, scale in zip(["b_a", "b_b", "b_c"], estimates[1:], scales[1:], strict=True):
        assert stats.kstest(draws[name] / unit, stats.t(df, location, scale).cdf).statistic < 0.04
    assert stats.kstest(sum_of_squares / (draws["sigma"] / unit) ** 2, stats.chi2(df).cdf).statistic < 0.04


@pytest.mark.slow
def test_sample_with_each_parameterization_gives_same_variables_and_posterior():
    model = fs.Model("count ~ zBase + (1 | patient)", fs.load_dataset("epilepsy"), "poisson")
    expected = sample_draws(model.update(rewrite=False)).drop(columns="lp__")
    for reparameterize in ("auto", True, False):
        actual = sample_draws(model.update(reparameterize=reparameterize)).drop(columns="lp__")
        assert list(actual) == list(expected)
        assert ((actual.mean() - expected.mean()).abs() / expected.std()).max() < 0.2
        assert np.abs(np.log(actual.std() / expected.std())).max() < 0.15


def test_sample_with_same_seed_gives_same_draws_for_any_core_count(sleepstudy_model):
    expected = sample_draws(sleepstudy_model, draws=50, cores=1)
    pd.testing.assert_frame_equal(expected, sample_draws(sleepstudy_model, draws=50, cores=2), check_exact=True)
    assert not expected.equals(sample_draws(sleepstudy_model, draws=50, seed=2))


@pytest.mark.filterwarnings("ignore:The chains have not converged")
@pytest.mark.slow
def test_sample_of_mixture_with_one_chain_avoids_minor_modes():
    rng = np.random.default_rng(0)
    z = rng.standard_normal(600)
    y = rng.standard_normal(600) + 6 * (rng.logistic(size=600) < z)
    model = fs.Model("y ~ 1; theta2 ~ z", {"y": y, "z": z}, "mixture(gaussian, gaussian)")
    for seed in range(6):
        draws = sample_draws(model, chains=1, draws=50, seed=seed, backend="stanli")
        assert draws["b_mu2_Intercept"].mean() == pytest.approx(6, abs=0.3)
