"""Random-walk Metropolis on the marginal likelihood."""

import math
from typing import Any

import numpy as np

from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.mle.mcmc import results
from frmstan.mle.solution import MLSolution
from frmstan.validation import validate_integer

_MODE_TOLERANCE = 1e-7  # for the conditional mode of the effects; the log density is then accurate to about 1e-4


def run_metropolis(
    solution: MLSolution, chains: object, draws: object, warmup: object, seed: object, thin: object, tune: object
) -> Draws:
    """Sample the objective of `solution`, with normal proposals from the covariance of its estimates.

    Each of the `chains` discards `warmup` iterations, then keeps one in `thin` until it has `draws`. `tune` multiplies
    the proposal sds.
    """
    chain_count, draw_count = validate_integer("chains", chains, 1), validate_integer("draws", draws, 1)
    warmup_count, thinning = validate_integer("warmup", warmup, 0), validate_integer("thin", thin, 1)
    base_seed = int(np.random.default_rng().integers(2**31)) if seed is None else validate_integer("seed", seed, 0)
    results.require_standard_errors(solution, "metropolis()")
    proposal_factor = solution.theta_map.inverse_matrix @ (
        _validate_proposal_scales(tune, solution.theta_map.labels)[:, None] * solution.covariance_factor
    )
    iteration_count = warmup_count + draw_count * thinning
    runs = [
        _run_chain(solution, proposal_factor, iteration_count, np.random.default_rng([base_seed, chain]), bool(chain))
        for chain in range(chain_count)
    ]
    points, log_densities, is_accepted = (np.array(traces)[:, warmup_count:] for traces in zip(*runs, strict=True))
    points = points[:, thinning - 1 :: thinning].reshape(chain_count * draw_count, -1)
    provenance = {
        "algorithm": "random-walk Metropolis",
        "target": results.describe_target_density(solution, include_priors=True, is_marginal=True),
        "acceptance_rate": float(is_accepted.mean()),
        "chains": chain_count,
        "draws": draw_count,
        "warmup": warmup_count,
        "thin": thinning,
        "seed": base_seed,
    }
    values = solution.unstandardized_objective.evaluate_variables(points)
    stats = {"lp__": log_densities[:, thinning - 1 :: thinning]}
    theta_draws = solution.theta_map.from_unstandardized(points)
    return results.build_draws(
        solution, solution.model_with_fit_priors, values, chain_count, stats, "", provenance, theta_draws
    )


def _validate_proposal_scales(tune: Any, labels: list[str]) -> Array:
    """Return a proposal sd multiplier for each of `labels`. `tune` is None, a number, a sequence or a mapping."""
    if hasattr(tune, "keys") and set(tune.keys()) == set(labels):
        tune = [tune[label] for label in labels]
    scales = np.asarray(2.38 / math.sqrt(len(labels)) if tune is None else tune)
    if scales.dtype.kind not in "iuf" or scales.shape not in ((), (len(labels),)) or not (scales > 0).all():
        raise FrmstanError(
            f"tune must be a positive number, or {len(labels)} positive numbers in the order of fit.theta, "
            f"not {tune!r}."
        )
    return np.broadcast_to(scales, len(labels))


def _run_chain(
    solution: MLSolution, proposal_factor: Array, iteration_count: int, rng: np.random.Generator, use_jitter: bool
) -> tuple[Array, Array, Array]:
    """Return the point, its log density and whether the proposal was accepted, for `iteration_count` iterations.

    `proposal_factor` is a square root of the proposal covariance. The chain starts at the maximum in `solution`, or
    with `use_jitter` at a draw from the normal approximation.
    """
    evaluate, point = solution.unstandardized_objective.evaluate, solution.unstandardized_point
    is_feasible, size = solution.objective.parameter_vector.is_feasible, len(proposal_factor)
    if use_jitter:  # dispersed initial points let R-hat detect chains that are too short
        jitter = solution.theta_map.inverse_matrix @ solution.covariance_factor @ rng.standard_normal(size)
        jittered_point = evaluate(point.x + jitter, point)
        point = jittered_point if math.isfinite(jittered_point.value) and is_feasible(jittered_point.x) else point
    steps = rng.standard_normal((iteration_count, size)) @ proposal_factor.T
    max_decreases = rng.standard_exponential(iteration_count)  # minus the logs of uniform draws
    points, log_densities = np.empty_like(steps), np.empty(iteration_count)
    is_accepted = np.zeros(iteration_count, bool)
    for iteration, step in enumerate(steps):
        proposal = evaluate(point.x + step, point, _MODE_TOLERANCE)
        if proposal.value > point.value - max_decreases[iteration] and is_feasible(proposal.x):
            point, is_accepted[iteration] = proposal, True
        points[iteration], log_densities[iteration] = point.x, point.value
    return points, log_densities, is_accepted
