"""Methods that use every response of a multivariate model."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.composite_cases import (
    DATA,
    make_composite_posterior,
)

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


def test_prior_sensitivity_multivariate_uses_every_likelihood():
    post = fs.Model("bf(y ~ w) + bf(count ~ w, family = poisson)", DATA).sample(chains=1, seed=1, progress=False)
    assert (post.prior_sensitivity(["b_y_w", "b_count_w"])["likelihood"] > 0.04).all()


def test_simulate_multivariate_has_expected_moments_and_types():
    model = fs.Model("mvbind(y, z) ~ 1", DATA)
    values = {"b_y_Intercept": 1, "b_z_Intercept": -2, "sigma_y": 1, "sigma_z": 2, "rescor__y__z": 0.6}
    simulations = pd.concat(model.simulate(200, values, seed=1))
    assert_allclose(simulations.mean(), [1, -2], atol=0.1)
    assert_allclose(simulations.cov(), [[1, 1.2], [1.2, 4]], rtol=0.08)
    post = make_composite_posterior("categories")
    (simulated,) = post.model.simulate(1, post, seed=1)
    assert simulated["o"].cat.ordered and set(simulated["f"]) <= set(DATA["f"]) and simulated["y"].dtype == float
