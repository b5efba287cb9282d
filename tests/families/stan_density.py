"""Comparison of a model's Stan program with the NumPy implementation of its log density."""

import numpy as np

from frmstan.engines.stanli.engine import load_stanli_model
from frmstan.sampling.density_check import compute_log_target
from frmstan.sampling.unconstrained import constrain_points, get_parameter_slices


def assert_stan_density_matches(model, radius=0.5, center=0.0):
    """Assert that Stan and NumPy agree on `model` at random unconstrained points within `radius` of `center`.

    Stan drops constants, so log densities are compared as differences between points. The tolerance of the gradient
    allows for the low precision of the gradient of Stan's normal CDF.
    """
    plan, stan_model = model._program.plan, load_stanli_model(model.stancode(), model.standata())
    dimension = max(parameter_slice.stop for parameter_slice in get_parameter_slices(plan).values())
    points = center + radius * np.random.default_rng(1).uniform(-1, 1, (4, dimension))
    values, gradients = zip(*map(stan_model.log_prob_grad, points), strict=True)

    def compute_numpy_log_density(points):
        return compute_log_target(plan, constrain_points(plan, points))[0]

    assert np.isfinite(values).all()
    np.testing.assert_allclose(np.diff(values), np.diff(compute_numpy_log_density(points)), rtol=1e-9, atol=1e-7)
    steps = 1e-5 * np.eye(dimension)
    central_differences = (
        compute_numpy_log_density(points[0] + steps) - compute_numpy_log_density(points[0] - steps)
    ) / 2e-5
    np.testing.assert_allclose(gradients[0], central_differences, rtol=1e-3, atol=1e-3)
