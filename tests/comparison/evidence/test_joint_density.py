"""The log Jacobians of the optimizer's passes include every constant, as bridge sampling requires."""

import numpy as np
import pytest
from support import term_data
from support.densities import draw_points_near_estimate, draw_recovery_noise, get_plan, recover_with_log_jacobian

import frmstan as fs
from frmstan.ir.constraints.bounds import unflatten_draws
from frmstan.ir.expr import get_concrete_shape
from frmstan.sampling.unconstrained import unconstrain_parameters

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + z + (x | g) + (1 | f)",
        "y ~ x + (x + z + f | g)",
        "y ~ w + s(x, k = 5) + s(z, k = 4) + (1 | g)",
        "y ~ w + gp(month)",
        "count ~ x + z + (x | g) + (1 | f)",
        "count ~ x + (x + z + f | g)",
        "count ~ w + s(x, k = 5) + gp(z, k = 4) + gp(month)",
        "count ~ x + z + (1 | mm(g, k))",
        "count ~ x + z + (1 | gr(g, dist = 'student'))",
    ],
)
def test_log_jacobian_of_optimized_plan_matches_finite_differences(formula):
    model = fs.Model(formula, term_data.make_term_data(120), "poisson" if "count" in formula else None)
    rng = np.random.default_rng(0)
    plan, unoptimized_plan = get_plan(model), get_plan(model.update(rewrite=False, reparameterize=False))
    point, noise_draws = draw_points_near_estimate(model, rng, 1)[0], draw_recovery_noise(plan, rng, 1)
    center = np.concatenate([point, *(noise.ravel() for noise in noise_draws.values())])
    # The rows are the center, then a forward step in each coordinate, then a backward step in each.
    stencil = center + 1e-5 * np.vstack([np.zeros(len(center)), np.eye(len(center)), -np.eye(len(center))])
    offsets = np.cumsum([len(point), *(noise.size for noise in noise_draws.values())])
    points, *noise_blocks, _ = np.split(stencil, offsets, axis=1)
    stencil_noise = {
        symbol: unflatten_draws(block, get_concrete_shape(symbol))
        for symbol, block in zip(noise_draws, noise_blocks, strict=True)
    }
    values, log_jacobians = recover_with_log_jacobian(plan, points, stencil_noise)
    parameter_values = dict(zip(unoptimized_plan.parameters, values.values(), strict=True))
    forward, backward = np.split(unconstrain_parameters(unoptimized_plan, parameter_values)[1:], 2)
    assert np.linalg.slogdet((forward - backward) / 2e-5)[1] == pytest.approx(log_jacobians[0], abs=1e-4)
