"""Assertions that an optimized program has the same posterior as the unoptimized program of its model."""

import math

import numpy as np

from frmstan.engines import SamplerOptions
from frmstan.engines.stanli.engine import StanliEngine, load_stanli_model
from frmstan.ir.constraints.bounds import flatten_draws, unflatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import StdNormalDraw, get_concrete_shape
from frmstan.ir.traversal import find_nodes
from frmstan.sampling.adaptation import initial_values
from frmstan.sampling.unconstrained import constrain_points, to_sampler_coordinates, unconstrain_parameters


def get_plan(model):
    return model._program.plan


def find_undescribed_data(model):
    """Return the data variables of the program of `model` that have no comment."""
    return [name for name, symbol in model._program.lowered.data_symbols.items() if symbol.comment in ("", name)]


def compute_stan_log_density(model, points):
    """Return the log density of the Stan program of `model` at each row of the unconstrained `points`."""
    stan_model = load_stanli_model(model.stancode(), model.standata())
    return np.array([stan_model.log_prob_grad(point)[0] for point in points])


def draw_points_near_estimate(model, rng, count=5, sd=0.5):
    """Draw `count` unconstrained points from a normal distribution around the initial estimate of `model`."""
    center = np.nan_to_num(initial_values.estimate_initial_point(get_plan(model)))
    return center + sd * rng.standard_normal((count, center.shape[1]))


def recover_with_log_jacobian(plan, points, noise):
    """Return the model's parameters at the unconstrained `points` and `noise`, and the log-Jacobian of the passes.

    The log-Jacobian is that of the map between the unconstrained coordinates of `plan` and of the model.
    """
    sampled = constrain_points(plan, points)
    *values, log_jacobian = Evaluator(sampled | noise).evaluate_all(*plan.recovery_map.values(), plan.log_jacobian)
    recovered = dict(zip(plan.recovery_map, values, strict=True))
    for sign, parameter_values in ((1, sampled), (-1, recovered)):
        for parameter, value in parameter_values.items():
            log_jacobian = log_jacobian + sign * parameter.constraint.compute_log_jacobian(value)
    return recovered, log_jacobian


def _find_noise_nodes(plan):
    return find_nodes(StdNormalDraw, *plan.recovery_map.values())


def draw_recovery_noise(plan, rng, count):
    """Draw `count` values of each standard normal variable from which `plan` recovers marginalized parameters."""
    return {node: rng.standard_normal((count, *get_concrete_shape(node))) for node in _find_noise_nodes(plan)}


def _unflatten_noise(noise_nodes, blocks):
    """Map each of `noise_nodes` to its block of columns, in the node's shape. Extra `blocks` are ignored."""
    return {
        node: unflatten_draws(block, get_concrete_shape(node)) for node, block in zip(noise_nodes, blocks, strict=False)
    }


def assert_same_density(model, seed=0, tolerance=1e-7):
    """Assert that the program of `model` has the log density of the unoptimized, centered program, up to a constant.

    The conditional density of the marginalized parameters and the log-Jacobian of the passes are accounted for.
    """
    rng, plan = np.random.default_rng(seed), get_plan(model)
    unoptimized = model.update(rewrite=False, reparameterize=False)
    points = draw_points_near_estimate(model, rng)
    noise = draw_recovery_noise(plan, rng, len(points))
    values, log_jacobian = recover_with_log_jacobian(plan, points, noise)
    parameters = dict(zip(unoptimized.ir.parameters, values.values(), strict=True))
    noise_log_density = -0.5 * sum(np.sum(flatten_draws(value) ** 2, axis=1) for value in noise.values())
    actual = compute_stan_log_density(model, points) + noise_log_density
    unoptimized_points = unconstrain_parameters(get_plan(unoptimized), parameters)
    expected = compute_stan_log_density(unoptimized, unoptimized_points) + log_jacobian
    assert np.isfinite(expected).all() and np.ptp(expected) > 0.01
    atol = tolerance * (1 + np.ptp(expected))
    np.testing.assert_allclose(actual - actual[0], expected - expected[0], atol=atol, rtol=0)


def assert_log_jacobian_matches(model, seed=0):
    """Assert that the log-Jacobian of the passes, with its constant, is the log determinant of central differences."""
    rng, plan = np.random.default_rng(seed), get_plan(model)
    unoptimized_plan = get_plan(model.update(rewrite=False, reparameterize=False))
    noise_nodes = _find_noise_nodes(plan)
    noise_sizes = [math.prod(get_concrete_shape(node)) for node in noise_nodes]
    step, errors = 1e-4, []
    for point in draw_points_near_estimate(model, rng, 3):
        full_point = np.concatenate([point, rng.standard_normal(sum(noise_sizes))])
        identity = np.eye(len(full_point))
        perturbed = full_point + step * np.vstack([np.zeros(len(full_point)), identity, -identity])
        points, *noise_blocks = np.split(perturbed, np.cumsum([len(point), *noise_sizes]), axis=1)
        values, log_jacobian = recover_with_log_jacobian(plan, points, _unflatten_noise(noise_nodes, noise_blocks))
        parameters = dict(zip(unoptimized_plan.parameters, values.values(), strict=True))
        forward, backward = np.split(unconstrain_parameters(unoptimized_plan, parameters)[1:], 2)
        errors.append(np.linalg.slogdet((forward - backward) / (2 * step))[1] - log_jacobian[0])
    np.testing.assert_allclose(errors, 0, atol=1e-5)


def assert_transform_round_trip(model, seed=0):
    """Assert that the recovered parameters of `model` map back to the sampler's coordinates."""
    rng, plan = np.random.default_rng(seed), get_plan(model)
    points = draw_points_near_estimate(model, rng)
    values, _ = recover_with_log_jacobian(plan, points, draw_recovery_noise(plan, rng, len(points)))
    np.testing.assert_allclose(to_sampler_coordinates(plan, values), points, atol=1e-5)


def assert_generated_noise_is_normal(model, draws=150):
    """Assert that the noise implied by the program's generated quantities is independent and standard normal."""
    plan = get_plan(model)
    noise_nodes = _find_noise_nodes(plan)
    options = SamplerOptions(chains=1, draws=draws, warmup=20, max_treedepth=2, seed=1, progress=False)
    output = StanliEngine().sample(model.stancode(), model.standata(), options).values
    symbols = (plan.substitute_parameters(variable.symbol) for variable in plan.model.variables)
    random_symbols = [symbol for symbol in symbols if find_nodes(StdNormalDraw, symbol)]
    noise_sizes = [math.prod(get_concrete_shape(node)) for node in noise_nodes]
    # The variables are affine in the noise, so their values at zero and at each unit vector determine the map.
    zero_and_unit_vectors = np.eye(sum(noise_sizes) + 1)[:, 1:]
    noise = _unflatten_noise(noise_nodes, np.split(zero_and_unit_vectors, np.cumsum(noise_sizes), axis=1))
    sampled_values, implied_noise = model._program.extract_parameter_values(output, draws), []
    for draw_index in range(draws):
        parameters = {parameter: value[[draw_index]] for parameter, value in sampled_values.items()}
        values = Evaluator(parameters | noise).evaluate_all(*random_symbols)
        at_zero, *at_unit_vectors = np.hstack([flatten_draws(value) for value in values])
        stan_values = np.hstack([flatten_draws(output[symbol.name][0, [draw_index]])[0] for symbol in random_symbols])
        loadings = (at_unit_vectors - at_zero).T
        implied_noise.append(np.linalg.lstsq(loadings, stan_values - at_zero)[0])
        np.testing.assert_allclose(at_zero + loadings @ implied_noise[-1], stan_values, atol=1e-6)
    standard_error = 1 / math.sqrt(draws)
    np.testing.assert_allclose(np.mean(implied_noise, axis=0), 0, atol=4.5 * standard_error)
    np.testing.assert_allclose(np.cov(implied_noise, rowvar=False), np.eye(sum(noise_sizes)), atol=6 * standard_error)
    assert abs(np.var(implied_noise) - 1) < 6 * standard_error / math.sqrt(sum(noise_sizes))
