"""An optimized program recovers the model's parameters in its generated quantities block."""

import numpy as np
import pytest
from support.densities import get_plan

import frmstan as fs
from frmstan.engines import SamplerOptions, select_engine
from frmstan.sampling.recovery import recover_variables


def sample_program(model, draw_count):
    """Return the engine's output for the program of `model`, with Stan's default initialization and adaptation."""
    options = SamplerOptions(chains=1, draws=draw_count, warmup=150, seed=1, progress=False)
    return select_engine("stanli", None, progress=False).sample(model.stancode(), model.standata(), options).values


def test_generated_quantities_match_recover_variables(simulate_data):
    model = fs.Model("count ~ x + z + (x | g) + (1 | h)", simulate_data(1), "poisson")
    output = sample_program(model, 5)
    parameter_values = model._program.extract_parameter_values(output, 5)
    expected_values = recover_variables(get_plan(model), parameter_values, np.random.default_rng(0))
    for variable, expected in expected_values.items():
        np.testing.assert_allclose(output[variable.symbol.name][0], expected, atol=1e-10)


@pytest.mark.parametrize("use_sufficient_statistics", [True, False])
def test_generated_marginalized_effects_follow_closed_form_conditional(use_sufficient_statistics, simulate_data):
    data = simulate_data(1)
    model = fs.Model("y ~ 0 + z + (x | g)", data, rewrite={"sufficient statistics": use_sufficient_statistics})
    output = sample_program(model, 300)
    draws = [output[name][0] for name in ("b_z", "sd_g", "L_g", "sigma", "r_g")]
    standardized = []
    for level, rows in data.groupby("g"):
        design = np.column_stack([np.ones(len(rows)), rows.x])
        for b, sd, cholesky_factor, sigma, r in zip(*draws, strict=True):
            scale = sd[:, None] * cholesky_factor
            precision = np.linalg.inv(scale @ scale.T) + design.T @ design / sigma**2
            mean = np.linalg.solve(precision, design.T @ (rows.y.to_numpy() - b * rows.z.to_numpy()) / sigma**2)
            standardized.append(np.linalg.cholesky(precision).T @ (r[level] - mean))
    np.testing.assert_allclose(np.mean(standardized, axis=0), 0, atol=0.09)
    np.testing.assert_allclose(np.cov(standardized, rowvar=False), np.eye(2), atol=0.12)
