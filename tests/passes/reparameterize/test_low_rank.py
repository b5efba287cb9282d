"""Low-rank centering of collinear coefficients under a shrinkage prior is exact, and removes their correlations."""

import numpy as np
import pandas as pd
import pytest
from support.densities import assert_log_jacobian_matches, assert_same_density, assert_transform_round_trip

import frmstan as fs
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.sampling.unconstrained import get_parameter_slices

COLUMN_COUNT = 28
FORMULA = " + ".join(f"x{index}" for index in range(COLUMN_COUNT))
HORSESHOE = "prior(horseshoe(), class = b)"


def simulate_factor_data(row_count=200, factor_count=3, noise_sd=0.01):
    """Return predictors that are combinations of `factor_count` factors plus noise, and two responses."""
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(row_count, factor_count))
    noise = rng.normal(0, noise_sd, (row_count, COLUMN_COUNT))
    data = pd.DataFrame(factors @ rng.normal(size=(factor_count, COLUMN_COUNT)) + noise).add_prefix("x")
    y = data.x0 - data.x1 + rng.normal(0, 0.5, row_count)
    return data.assign(y=y, binary=(y > 0).astype(int), g=np.arange(row_count) % 4)


@pytest.mark.parametrize(
    ("formula", "family", "prior", "row_count"),
    [
        (f"y ~ {FORMULA}", "gaussian", HORSESHOE, 20),
        (f"y ~ {FORMULA} + s(g, k = 3)", "gaussian", "prior(R2D2(), class = b)", 60),
        (f"binary ~ {FORMULA} + (1 | g)", "bernoulli", HORSESHOE, 60),
    ],
    ids=["more columns than rows", "smooth", "group effects"],
)
def test_low_rank_centering_with_collinear_columns_preserves_posterior(formula, family, prior, row_count):
    model = fs.Model(formula, simulate_factor_data(row_count), family, prior, rewrite={"low rank b": True})
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


def test_low_rank_centering_at_unequal_scales_standardizes_coefficients():
    model = fs.Model(f"y ~ {FORMULA}", simulate_factor_data(), prior=HORSESHOE)
    assert model.choices["low rank b"] and model.standata()["rank_b"] == 3
    in_process_model = InProcessModel(model.stancode(), model.standata(), 1)
    slices = {parameter.name: indices for parameter, indices in get_parameter_slices(model._program.plan).items()}
    point = np.zeros(in_process_model.unconstrained_size)
    point[slices["hs_local"]] = np.random.default_rng(1).normal(0, 2, COLUMN_COUNT)
    points = np.vstack([point, point + np.eye(len(point))[slices["w_b"]]])
    gradient, *shifted = (in_process_model.log_density_gradient(row)[1][slices["w_b"]] for row in points)
    np.testing.assert_allclose(gradient, 0, atol=0.2)
    np.testing.assert_allclose(gradient - shifted, np.eye(COLUMN_COUNT), atol=0.1)


def test_low_rank_centering_with_other_rank_gives_same_program():
    first, second = (
        fs.Model(f"y ~ {FORMULA}", simulate_factor_data(factor_count=count), prior=HORSESHOE) for count in (2, 3)
    )
    assert first.standata()["rank_b"] != second.standata()["rank_b"]
    assert first.stancode() == second.stancode()


def test_low_rank_centering_with_independent_columns_is_skipped():
    model = fs.Model(f"y ~ {FORMULA}", simulate_factor_data(noise_sd=100), prior=HORSESHOE)
    assert model.choices["low rank b"] is False
