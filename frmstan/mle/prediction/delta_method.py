"""The normal approximation around a fit, represented as `Draws` so that the prediction code can evaluate it."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from frmstan.draws.container import Draws
from frmstan.ir.expr import Array
from frmstan.mle.solution import MLSolution
from frmstan.mle.uncertainty import EstimateUncertainty

STEP_SIZE = 1e-4  # of the finite differences, in standard errors
_MAX_DIRECTIONS = 1000
_MAX_ARRAY_ELEMENTS = 2 * 10**7
_MAX_SIMULATED_DRAWS = 4000


def build_point_estimate_draws(solution: MLSolution) -> Draws:
    """Return a single draw at the estimates in `solution`, with the group effects at their conditional modes."""
    point = solution.point
    return Draws(
        solution.model, solution.objective.evaluate_variables(point.x[None], point.std_normal_effects[None]), 1
    )


def perturb_estimates(solution: MLSolution, use_joint_covariance: bool) -> Draws:
    """Return the estimates in `solution`, then a finite-difference step along each direction of their uncertainty.

    Without `use_joint_covariance` there are fewer steps, which are valid only for a quantity that depends on one level
    of one grouping factor.
    """
    objective, point = solution.objective, solution.point
    points = _compute_perturbed_points(solution)
    std_normal_effects = np.empty((len(points), 0))
    if mode := point.conditional_mode:
        perturbed_modes = [
            (objective.evaluate(x, point).conditional_mode or mode).likelihood_state.std_normal_effects
            for x in points[1:]
        ]
        steps = _compute_joint_steps(solution) if use_joint_covariance else _compute_level_steps(solution)
        std_normal_effects = np.vstack(
            [point.std_normal_effects, *perturbed_modes, point.std_normal_effects + STEP_SIZE * steps]
        )
        points = np.vstack([points, np.broadcast_to(point.x, (len(steps), len(point.x)))])
    return Draws(solution.model, objective.evaluate_variables(points, std_normal_effects), 1)


def perturb_outer_estimates(solution: MLSolution) -> Draws:
    """Return the steps of `perturb_estimates` for `solution`, without the effects that are integrated out."""
    return Draws(solution.model, solution.objective.evaluate_variables(_compute_perturbed_points(solution)), 1)


def _compute_perturbed_points(solution: MLSolution) -> Array:
    """Return the maximum of `solution`, then a step from it along each direction of its uncertainty."""
    x = solution.point.x
    return x + STEP_SIZE * np.vstack([np.zeros(len(x)), solution.uncertainty.directions.T])


def _compute_joint_steps(solution: MLSolution) -> Array:
    """Return rows whose outer products sum to the conditional covariance of the effects in `solution`.

    The sum is exact for up to `_MAX_DIRECTIONS` effects, and is a random sketch for more.
    """
    mode = solution.point.conditional_mode
    assert mode is not None
    effect_count = len(mode.likelihood_state.std_normal_effects)
    if effect_count <= _MAX_DIRECTIONS:
        return mode.curvature.factorization.transform_noise(np.eye(effect_count)).T
    direction_count = int(np.clip(_MAX_ARRAY_ELEMENTS // effect_count, 200, _MAX_DIRECTIONS))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (effect_count, direction_count))
    return mode.curvature.factorization.transform_noise(signs / np.sqrt(direction_count)).T


def _compute_level_steps(solution: MLSolution) -> Array:
    """Return rows whose outer products sum to the conditional covariance in `solution` within each level only."""
    mode = solution.point.conditional_mode
    assert mode is not None
    design, blocks = mode.laplace.design, []
    for index, (factor, columns) in enumerate(zip(design.grouping_factors, design.factor_slices, strict=True)):
        blocks.append(np.zeros((factor.rank, design.effect_count)))
        cholesky_factors = np.linalg.cholesky(mode.curvature.factorization.inverse_blocks[index, index])
        blocks[-1][:, columns] = cholesky_factors.reshape(-1, factor.rank).T
    return np.vstack(blocks)


def simulate_normal_draws(solution: MLSolution, use_joint_covariance: bool, rng: np.random.Generator) -> Draws:
    """Return antithetic draws from the normal approximation around `solution`, generated with `rng`.

    The effects are normal on their natural scale, and the other parameters on the unconstrained scale.
    `use_joint_covariance` is passed to `perturb_estimates`.
    """
    perturbed, objective = perturb_estimates(solution, use_joint_covariance), solution.objective
    element_count = sum(value[0].size for value in perturbed.values.values())
    draw_count = int(np.clip(_MAX_ARRAY_ELEMENTS // element_count, 200, _MAX_SIMULATED_DRAWS))
    half_noise = rng.standard_normal((draw_count // 2, perturbed.ndraws - 1))
    noise = np.vstack([half_noise, -half_noise])
    uncertainty, parameter_vector = solution.uncertainty, objective.parameter_vector
    rank = uncertainty.covariance_factor.shape[1]
    noise[:, rank : uncertainty.directions.shape[1]] = 0
    points = solution.point.x + noise[:, :rank] @ uncertainty.covariance_factor.T
    values = objective.evaluate_variables(np.clip(points, parameter_vector.lower_bounds, parameter_vector.upper_bounds))
    for variable, value in perturbed.values.items():
        if variable not in values:
            values[variable] = value[0] + np.tensordot(noise, (value[1:] - value[0]) / STEP_SIZE, 1)
    return Draws(solution.model, values, 1)


def compute_standard_errors(values: Array, uncertainty: EstimateUncertainty, has_separation: bool) -> Array:
    """Return the standard errors of `values`, which were evaluated at steps along the directions of `uncertainty`.

    With `has_separation`, a probability that rounds to 0 or 1 has zero finite differences, so its result is NaN.
    """
    se = uncertainty.compute_standard_errors((values[1:] - values[0]) / STEP_SIZE)
    return np.where(se * STEP_SIZE <= 1e-13 * np.abs(values[0]), np.nan, se) if has_separation else se


@dataclass(frozen=True)
class WaldSummarizer:
    """The delta-method summary of a quantity that was evaluated at the draws of `perturb_estimates`.

    The interval is symmetric on the logit scale if `value_range` is within 0 and 1, and on the log scale if it is
    positive.
    """

    probs: tuple[float, ...]
    value_range: tuple[float, float]
    solution: MLSolution

    def __call__(self, values: Array) -> Array:
        """Return the estimate, standard error and quantiles at `probs` of `values`, along a new last axis."""
        estimate = values[0]
        se = compute_standard_errors(values, self.solution.uncertainty, bool(self.solution.convergence.separation))
        z_scores = np.array([NormalDist().inv_cdf(prob) for prob in self.probs])
        limits = compute_wald_limits(estimate[..., None], z_scores * se[..., None], self.value_range)
        return np.concatenate([np.stack([estimate, se], axis=-1), limits], axis=-1)


def compute_wald_limits(estimate: Array, margin: Array, value_range: tuple[float, float]) -> Array:
    """Return `estimate` plus `margin`, which is added on the logit or log scale if `value_range` is in its domain."""
    is_positive = (estimate > 0) & (value_range[0] >= 0)
    is_probability = is_positive & (estimate < 1) & (value_range[1] <= 1)
    with np.errstate(all="ignore"):
        logit_limits = 1 / (1 + (1 / estimate - 1) * np.exp(-margin / (estimate * (1 - estimate))))
        log_limits = estimate * np.exp(margin / estimate)
    return np.select([is_probability, is_positive], [logit_limits, log_limits], estimate + margin)
