"""BFGS maximization from an initial estimate of the curvature, and the Hessian by finite differences.

SciPy's optimizers support neither warm starts of the objective nor step limits, and both matter here: one long step
toward a small log sd reaches a plateau, where the gradient is too small to return.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from frmstan.ir.expr import Array

MAX_ITERATIONS = 500
_MAX_STALLS = 6  # consecutive steps that the line search reduces to almost 0, as at a discontinuity or a barrier
_PLATEAU_GRADIENT = 3e-7  # on an exponential plateau, the remaining gain is about equal to the gradient
_DIFFERENCE_STEP = 1e-4  # in standard errors


class EvaluatedPoint(Protocol):
    """The value and gradient of an objective at `x`."""

    @property
    def x(self) -> Array: ...

    @property
    def value(self) -> float: ...

    @property
    def gradient(self) -> Array: ...


class CoordinateProperties(Protocol):
    """The scale and the bounds of each coordinate of `x`."""

    is_transformed: Array  # on a log, logit or correlation scale
    is_correlation_scale: Array  # transformed, and approaching the limit algebraically instead of exponentially
    lower_bounds: Array
    upper_bounds: Array
    has_bounds: bool


def compute_inverse_sqrt(matrix: Array) -> Array:
    """Return R such that R R' is the inverse of the symmetric `matrix`, after making its eigenvalues positive."""
    scales = np.sqrt(np.abs(matrix.diagonal()))
    scales[scales == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / scales / scales[:, None])
    return eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1e-13)) / scales[:, None]


def maximize_bfgs[P: EvaluatedPoint](
    evaluate: Callable[[Array, P], P],
    point: P,
    curvature: Array | Callable[[P], Array],
    coordinates: CoordinateProperties,
    tolerance: float,
    use_newton: bool = False,
    max_iterations: int = MAX_ITERATIONS,
    should_stop: Callable[[P], bool] | None = None,
) -> tuple[P, int]:
    """Maximize from `point` within the bounds of `coordinates`, and return the last point and the iteration count.

    `evaluate` takes `x` and a nearby point as a warm start. `curvature` estimates the negative Hessian. With
    `use_newton` it is recomputed in every iteration. Otherwise it is recomputed only after a large early gain or a
    failed line search, and BFGS updates it in between. The iteration ends when the predicted gain is below
    `tolerance`, when `should_stop` returns true, or after `max_iterations`.
    """
    initial_x, inverse, same_sign_steps, stall_count = point.x, None, np.zeros(len(point.x)), 0
    for iteration in range(max_iterations):
        if should_stop and should_stop(point):
            return point, iteration
        is_recomputed = inverse is None
        if inverse is None:
            inverse_sqrt = compute_inverse_sqrt(np.nan_to_num(curvature(point) if callable(curvature) else curvature))
            inverse = inverse_sqrt @ inverse_sqrt.T
        max_steps = _compute_max_steps(point, initial_x, coordinates)
        step, expected_change = _compute_limited_step(inverse, point.gradient, max_steps), point.gradient
        if (
            coordinates.has_bounds
            and ((point.x + step < coordinates.lower_bounds) | (point.x + step > coordinates.upper_bounds)).any()
        ):
            lower = np.maximum(coordinates.lower_bounds - point.x, -max_steps)
            upper = np.minimum(coordinates.upper_bounds - point.x, max_steps)
            step, expected_change = _solve_bounded_step(inverse, point.gradient, lower, upper)
        slope = float(step @ point.gradient)
        if not slope > 2 * tolerance:
            return point, iteration
        next_point, step_size = _run_line_search(evaluate, point, step, slope)
        if next_point is None:
            if is_recomputed:
                return point, iteration
            inverse = None
            continue
        stall_count = stall_count + 1 if step_size < 1e-3 else 0
        if stall_count == _MAX_STALLS:
            return next_point, iteration + 1
        gain = next_point.value - point.value
        if use_newton or (callable(curvature) and iteration < 8 and gain > 3):
            inverse = None
        else:
            gradient_change = point.gradient - next_point.gradient
            inverse = _update_inverse(inverse, step_size * step, gradient_change, step_size * expected_change)
        # Count each transformed coordinate's consecutive long steps in one direction, with the sign of that direction.
        displacement = next_point.x - point.x
        min_long_step = 0.1 * np.where(coordinates.is_correlation_scale, np.maximum(np.abs(point.x), 1), 2)
        is_long_step = coordinates.is_transformed & (np.abs(displacement) > min_long_step)
        continued_steps = np.where(same_sign_steps * displacement > 0, same_sign_steps, 0)
        same_sign_steps = np.where(is_long_step, continued_steps + np.sign(displacement), 0)
        is_diverging = (np.abs(same_sign_steps) >= 3) & (np.abs(next_point.gradient * displacement) > 1e-6)
        if gain < 0.01 and is_diverging.any():
            next_point = _extrapolate_step(evaluate, next_point, np.sign(same_sign_steps) * is_diverging, coordinates)
            same_sign_steps = np.zeros_like(same_sign_steps)
        point = next_point
    return point, max_iterations


def _compute_max_steps(point: EvaluatedPoint, initial_x: Array, coordinates: CoordinateProperties) -> Array:
    """Return the maximum step from `point` in each of `coordinates`, which grows with the distance from `initial_x`.

    A log-scale coordinate that is far out on a plateau is nearly fixed, because rounding error dominates further out.
    """
    distances = np.abs(point.x - initial_x)
    is_on_plateau = (distances > 5) & (np.abs(point.gradient) < _PLATEAU_GRADIENT)
    max_log_steps = np.where(is_on_plateau, 1e-3, 1 + 0.5 * np.minimum(distances, 3))
    max_steps = np.where(coordinates.is_transformed, max_log_steps, np.inf)
    return np.where(coordinates.is_correlation_scale, 1 + 0.5 * distances, max_steps)


def _extrapolate_step[P: EvaluatedPoint](
    evaluate: Callable[[Array, P], P], point: P, signs: Array, coordinates: CoordinateProperties
) -> P:
    """Return a point far along `signs` from `point` if the objective still increases there, and otherwise `point`.

    This shortens the slow convergence toward an sd of 0 or a correlation of 1.
    """
    is_correlation = coordinates.is_correlation_scale
    log_distances = np.log1p(3 * np.abs(point.gradient) / _PLATEAU_GRADIENT).clip(0, 8)
    step = signs * np.where(is_correlation, 100 * np.abs(point.x), log_distances)
    trial = evaluate(np.clip(point.x + step, coordinates.lower_bounds, coordinates.upper_bounds), point)
    is_increasing = trial.value > point.value and (trial.gradient * step)[~is_correlation].min(initial=0) >= 0
    return trial if is_increasing and trial.gradient @ step > 0 else point


def _compute_limited_step(inverse: Array, gradient: Array, max_steps: Array) -> Array:
    """Return the step `inverse @ gradient`, with curvature added to each coordinate that would exceed `max_steps`."""
    step = inverse @ gradient
    for _ in range(3 * len(step)):
        index = int((ratios := np.abs(step) / max_steps).argmax())
        if not ratios[index] > 1.01:
            return step
        column = inverse[index]
        inverse = inverse - np.outer(column, column) * ((1 - 1 / ratios[index]) / column[index])
        step = inverse @ gradient
    return step / max(1, (np.abs(step) / max_steps).max())


def _solve_bounded_step(inverse: Array, gradient: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the best step between `lower` and `upper`, and the decrease in the gradient that is predicted for it.

    The step maximizes the quadratic model with `gradient` and the inverse negative Hessian `inverse`.
    """
    from scipy.optimize import lsq_linear

    if not (np.isfinite(inverse).all() and np.isfinite(gradient).all()):
        return np.zeros_like(gradient), gradient
    scales, hessian_sqrt = np.sqrt(np.abs(inverse.diagonal())), compute_inverse_sqrt(inverse)
    bounds = lower / scales, upper / scales
    step = scales * lsq_linear(hessian_sqrt.T * scales, hessian_sqrt.T @ (inverse @ gradient), bounds, "bvls", 1e-14).x
    return step, hessian_sqrt @ (hessian_sqrt.T @ step)


def _run_line_search[P: EvaluatedPoint](
    evaluate: Callable[[Array, P], P], point: P, step: Array, slope: float
) -> tuple[P | None, float]:
    """Backtrack along `step` from `point`, and return the accepted point, or None, and the step size.

    `slope` is the directional derivative along `step`.
    """
    step_size, rounding_error = 1.0, 1e-13 * abs(point.value) + 1e-9
    for _ in range(40):
        trial = evaluate(point.x + step_size * step, point)
        gain = trial.value - point.value
        if gain > 1e-4 * step_size * slope and np.isfinite(trial.gradient).all():
            return trial, step_size
        if step_size * slope < 10 * rounding_error:  # the values differ only by rounding, so compare the slopes
            is_accepted = gain > -rounding_error and abs(trial.gradient @ step) < 0.9 * slope
            return trial if is_accepted else None, step_size
        step_size *= max(0.1, 0.5 / (1 - min(gain, 0) / (step_size * slope)))  # quadratic interpolation
    return None, step_size


def _update_inverse(inverse: Array, step: Array, gradient_change: Array, expected_change: Array) -> Array:
    """Return the BFGS update of `inverse` for `step`, over which the gradient decreased by `gradient_change`.

    Powell's damping applies if that decrease is much smaller than `expected_change`.
    """
    observed_curvature, expected_curvature = step @ gradient_change, step @ expected_change
    if observed_curvature < 0.2 * expected_curvature:
        damping = 0.8 * expected_curvature / (expected_curvature - observed_curvature)
        gradient_change = expected_change + damping * (gradient_change - expected_change)
        observed_curvature = step @ gradient_change
    predicted_step = inverse @ gradient_change
    step_weight = 0.5 + 0.5 * (gradient_change @ predicted_step) / observed_curvature
    half_update = np.outer(step, step_weight * step - predicted_step) / observed_curvature
    return inverse + half_update + half_update.T


def compute_negative_hessian[P: EvaluatedPoint](
    evaluate: Callable[[Array, P], P], point: P, approximation: Array
) -> Array:
    """Return the negative Hessian at `point`, by finite differences of the gradient that `evaluate` returns.

    The differences are taken along directions that whiten `approximation`, an estimate of the result.
    """
    directions = compute_inverse_sqrt(approximation) * _DIFFERENCE_STEP
    differences = []
    for direction in directions.T:
        difference = point.gradient - evaluate(point.x + direction, point).gradient
        if not np.isfinite(difference).all():  # the forward step left the domain
            difference = evaluate(point.x - direction, point).gradient - point.gradient
        differences.append(difference)
    whitened, inverse_directions = np.array(differences) @ directions, np.linalg.inv(directions)
    return inverse_directions.T @ (whitened + whitened.T) @ inverse_directions / 2
