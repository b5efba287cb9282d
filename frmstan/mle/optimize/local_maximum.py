"""Local optimization from one initial point, the Hessian at the maximum, and the detection of irregular maxima."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.ir.expr import Array
from frmstan.mle.objective.objective import Objective, ObjectivePoint
from frmstan.mle.objective.parameter_vector import OuterParameterVector
from frmstan.mle.optimize.bfgs import MAX_ITERATIONS, compute_inverse_sqrt, compute_negative_hessian, maximize_bfgs
from frmstan.mle.uncertainty import (
    EstimateUncertainty,
    compute_covariance_factor,
    find_ascent_directions,
    find_null_space,
)

LOGLIK_TOLERANCE = 1e-8
_MAX_REMAINING_GAIN = 1e-4
_PLATEAU_STEP = 1.5
_MAX_STANDARD_ERROR = 30  # a transformed coordinate with a larger standard error is considered unidentified


@dataclass(frozen=True, eq=False)
class LocalMaximum:
    """A local maximum of the objective, with its diagnostics. All arrays are indexed by the coordinates of `x`."""

    initial_point: Array
    point: ObjectivePoint
    negative_hessian: Array
    remaining_gain: float  # the increase that another Newton step predicts
    uncertainty: EstimateUncertainty
    iteration_count: int
    is_unidentified: Array  # transformed coordinates that the likelihood does not determine
    separation_direction: Array  # along which the likelihood increases indefinitely; zeros if there is none
    is_at_bound: Array  # coordinates on a bound that the priors set
    is_indefinite: Array  # coordinates involved in a direction in which `negative_hessian` is not positive
    ascent_directions: Array  # columns along which the likelihood is convex, as at a saddle point
    is_degenerate: bool  # the likelihood is unbounded here, or the point is an artifact of rounding

    @property
    def is_stationary(self) -> bool:
        return self.remaining_gain < _MAX_REMAINING_GAIN

    @property
    def is_laplace_failure(self) -> bool:
        """Whether the optimizer stopped at a pole or a discontinuity of the Laplace approximation."""
        mode = self.point.conditional_mode
        return bool(mode and not mode.is_log_concave and (mode.is_near_pole or not self.is_stationary))

    def is_near(self, point: ObjectivePoint) -> bool:
        """Return whether `point` is lower than this maximum, and within a fraction of a standard error of it."""
        difference = point.x - self.point.x
        is_regular = self.is_stationary and not self.uncertainty.null_directions.size
        return bool(
            is_regular and point.value < self.point.value and abs(difference @ self.negative_hessian @ difference) < 0.1
        )


def is_near_pole(point: ObjectivePoint) -> bool:
    """Return whether `point` is near a pole of the Laplace approximation."""
    return bool(point.conditional_mode and point.conditional_mode.is_near_pole)


def find_local_maximum(
    objective: Objective,
    point: ObjectivePoint,
    tolerance: float,
    include_effects: bool = True,
    max_iterations: int = MAX_ITERATIONS,
    is_fixed: Array | None = None,
    known_maximum: LocalMaximum | None = None,
) -> tuple[ObjectivePoint, int]:
    """Maximize `objective` from `point` to `tolerance`, and return the last point and the iteration count.

    The coordinates in the mask `is_fixed` are held constant, and the random effects are 0 unless `include_effects` is
    true. The iteration stops after `max_iterations`, or on entering the quadratic region around `known_maximum`.
    """
    evaluate = partial(objective.evaluate, include_effects=include_effects)
    is_nonlinear = any(
        density_input.nonlinear_function
        for density, _ in point.density_inputs
        for density_input in density.inputs
        if density not in objective.prior_densities
    )

    def compute_curvature(point: ObjectivePoint) -> Array:
        matrix = (
            compute_negative_hessian(evaluate, point, objective.estimate_curvature(point))
            if is_nonlinear and not point.conditional_mode
            else point.estimate_information()
        )
        return matrix if is_fixed is None else _decouple_coordinates(matrix, is_fixed) + np.diag(1e30 * is_fixed)

    def should_stop(point: ObjectivePoint) -> bool:
        return is_near_pole(point) or bool(known_maximum and known_maximum.is_near(point))

    use_newton = not point.conditional_mode and not is_nonlinear
    return maximize_bfgs(
        evaluate,
        point,
        compute_curvature,
        objective.parameter_vector,
        tolerance,
        use_newton,
        max_iterations,
        should_stop,
    )


def refine_maximum(
    objective: Objective, initial_x: Array, point: ObjectivePoint, iteration_count: int, is_precise: bool
) -> LocalMaximum:
    """Refine `point` with the Hessian of `objective` until the gain is negligible, and return it with diagnostics.

    `point` was reached from `initial_x` in `iteration_count` iterations. `is_precise` means that it is already
    optimized to `LOGLIK_TOLERANCE`.
    """
    if not is_precise:
        point, step_count = find_local_maximum(objective, point, LOGLIK_TOLERANCE, max_iterations=120)
        iteration_count += step_count
    parameter_vector, is_transformed = objective.parameter_vector, objective.parameter_vector.is_transformed
    lower_bounds, upper_bounds = parameter_vector.lower_bounds, parameter_vector.upper_bounds
    has_exact_hessian = not point.conditional_mode and not any(
        density_input.nonlinear_function for density, _ in point.density_inputs for density_input in density.inputs
    )
    tolerance = 1e-22 if has_exact_hessian else LOGLIK_TOLERANCE / 100
    for _ in range(6):
        information = objective.estimate_curvature(point, min_curvature=1e-4)
        point, separation_direction, separation_basis = _find_separation(objective, point, information)
        regularizer = (objective.gram_matrix @ separation_basis) @ (objective.gram_matrix @ separation_basis).T
        inner_point = _backtrack_along_plateaus(objective, initial_x, point)
        curvature = regularizer + np.nan_to_num(
            point.estimate_information()
            if has_exact_hessian
            else compute_negative_hessian(objective.evaluate, inner_point, information + regularizer)
        )
        is_on_plateau = np.abs(inner_point.x - point.x) > _PLATEAU_STEP
        if is_on_plateau.any():
            curvature = _decouple_coordinates(curvature, is_on_plateau) * ~is_on_plateau
        # Correlation coordinates are compared on a relative scale: they are large if a predictor's mean is far from 0.
        squared_scales = 1 + parameter_vector.is_correlation_scale * point.x**2
        # Damp steps further out on a plateau, which gain nothing and lose precision.
        is_flat = is_transformed & (np.abs(curvature.diagonal()) < 1e-5) & (np.abs(point.gradient) < 1e-5)
        damped_curvature = curvature + np.diag(
            1.0 * ((is_flat | is_on_plateau) & ~parameter_vector.is_correlation_scale)
        )
        is_blocked = _find_active_bounds(parameter_vector, point, information) * point.gradient < 0
        damped_curvature = _decouple_coordinates(damped_curvature, is_blocked)
        next_point, step_count = maximize_bfgs(
            objective.evaluate, point, damped_curvature, parameter_vector, tolerance, False, 100, is_near_pole
        )
        gain, point, iteration_count = next_point.value - point.value, next_point, iteration_count + step_count
        if gain < 1e-5 or is_near_pole(point):
            break
    bound_signs = _find_active_bounds(parameter_vector, point, information)
    if (is_at_bound := bound_signs != 0).any():
        point = objective.evaluate(
            np.select([bound_signs > 0, bound_signs < 0], [lower_bounds, upper_bounds], point.x), point
        )
    if has_exact_hessian:  # recompute it, because a zero eigenvalue has an error as large as the last step
        curvature = np.nan_to_num(point.estimate_information()) + regularizer
        curvature = _decouple_coordinates(curvature, is_on_plateau) * ~is_on_plateau
    regularized = curvature + np.diag(1e-6 * is_transformed / squared_scales)
    inverse_sqrt = compute_inverse_sqrt(_decouple_coordinates(regularized, is_at_bound)) * ~is_at_bound[:, None]
    variances = np.square(inverse_sqrt).sum(axis=1) / squared_scales
    conditional_precisions = np.abs(curvature.diagonal()) * squared_scales
    is_on_ridge = (variances > 1) & (variances * conditional_precisions > 1e4)
    # Far from the initial point, a small curvature can be rounding error.
    has_diverged = (np.abs(point.x - initial_x) > 10) & (conditional_precisions < 0.1)
    is_unidentified = (
        is_transformed & ~is_at_bound & ((variances > _MAX_STANDARD_ERROR**2) | is_on_ridge | has_diverged)
    )
    is_free = ~is_unidentified & ~is_at_bound
    null_directions, is_indefinite = find_null_space(curvature, is_free)
    # The distance from a bound over which the log likelihood decreases by about 1.
    distances = 1 / np.sqrt(np.abs(curvature.diagonal()) + point.gradient**2 + is_transformed + np.finfo(float).tiny)
    uncertainty = EstimateUncertainty(
        compute_covariance_factor(regularized, ~is_at_bound, is_unidentified),
        np.column_stack([np.diag(np.sqrt(squared_scales))[:, is_unidentified], separation_basis, null_directions]),
        np.diag(bound_signs * np.minimum(distances, (upper_bounds - lower_bounds) / 2))[:, is_at_bound],
    )
    remaining_gain = float(np.square((point.gradient * ~is_unidentified) @ inverse_sqrt).sum() / 2)
    # Where the log likelihood approaches its limit exponentially, the remaining gain is about equal to the gradient.
    remaining_gain += float(np.abs(point.gradient * np.sqrt(squared_scales))[is_unidentified & ~is_on_plateau].sum())
    return LocalMaximum(
        initial_x,
        point,
        curvature,
        remaining_gain,
        uncertainty,
        iteration_count,
        is_unidentified,
        separation_direction,
        is_at_bound,
        is_indefinite,
        find_ascent_directions(curvature, is_free),
        _is_degenerate(objective, point, inverse_sqrt, remaining_gain),
    )


def _backtrack_along_plateaus(objective: Objective, initial_x: Array, point: ObjectivePoint) -> ObjectivePoint:
    """Move each distant log-scale coordinate of `point` toward `initial_x` while `objective` stays nearly constant.

    Far out on a plateau, as with a residual sd of 1e-6 and a random effect per row, rounding error dominates finite
    differences of the gradient.
    """
    parameter_vector, min_value = objective.parameter_vector, point.value - 2e-3
    is_log_or_logit = parameter_vector.is_transformed & ~parameter_vector.is_correlation_scale
    for column in np.flatnonzero(is_log_or_logit & (np.abs(point.x - initial_x) > 8)):
        step = 0.99 * _PLATEAU_STEP * np.sign(initial_x - point.x) * (np.arange(parameter_vector.size) == column)
        while (
            abs(point.x[column] - initial_x[column]) > 5
            and (trial := objective.evaluate(point.x + step, point)).value > min_value
        ):
            point = trial
    return point


def _is_degenerate(objective: Objective, point: ObjectivePoint, inverse_sqrt: Array, remaining_gain: float) -> bool:
    """Return whether `objective` is unbounded near `point`, or has a value there that no likelihood can have.

    `inverse_sqrt` is a square root of the covariance of the estimates, and `remaining_gain` the predicted increase.
    """
    responses = objective.model.responses
    if point.loglik > 1e-6 and all(response.distribution.is_discrete for response in responses):
        return True
    standard_errors = np.linalg.norm(inverse_sqrt, axis=1)
    # In a perfect fit, only rounding error keeps the standard errors above 0.
    if ((standard_errors > 0) & (standard_errors < 1e-13 * np.abs(point.x))).any():
        return True
    if point.conditional_mode and not point.conditional_mode.is_log_concave:  # see `is_laplace_failure`
        return False
    # These densities have a pole where the boundary of their support reaches an observation.
    has_poles = any(name.startswith(("ndt", "xi")) for response in responses for name in response.dpars)
    return not remaining_gain < (_MAX_REMAINING_GAIN if has_poles else 10)


def _decouple_coordinates(matrix: Array, mask: Array) -> Array:
    """Return `matrix` with the off-diagonal entries in the rows and columns of `mask` set to 0."""
    return np.where((mask | mask[:, None]) & ~np.eye(len(mask), dtype=bool), 0, matrix)


def _find_active_bounds(parameter_vector: OuterParameterVector, point: ObjectivePoint, information: Array) -> Array:
    """Return 1 for each coordinate of `point` on a lower bound of `parameter_vector`, -1 on an upper bound, or 0.

    The tolerance is relative to the standard errors that `information` implies.
    """
    max_tolerances = 1e-7 * np.fmin(parameter_vector.data_scales, 1)
    tolerances = np.minimum(1e-7 / np.sqrt(np.abs(information.diagonal())), max_tolerances)
    tolerances += 1e-14 * np.abs(point.x)
    is_at_lower = point.x - parameter_vector.lower_bounds <= tolerances
    is_at_upper = parameter_vector.upper_bounds - point.x <= tolerances
    return 1.0 * is_at_lower - is_at_upper


def _find_separation(
    objective: Objective, point: ObjectivePoint, information: Array
) -> tuple[ObjectivePoint, Array, Array]:
    """Test `point` for separation, and return the point, the separation direction, and a basis of such directions.

    The direction is the component of the coefficients in the null space of `information`, provided that `objective`
    does not decrease along it. If a bound limits that component, the returned point is moved to the bound.
    """
    parameter_vector, gram, size = objective.parameter_vector, objective.gram_matrix, len(point.x)
    lower_bounds, upper_bounds = parameter_vector.lower_bounds, parameter_vector.upper_bounds
    is_free = ~parameter_vector.is_transformed & (_find_active_bounds(parameter_vector, point, information) == 0)
    columns = np.flatnonzero(gram.diagonal() * is_free)
    block = np.ix_(columns, columns)
    whitening = compute_inverse_sqrt(gram[block])
    eigenvalues, eigenvectors = np.linalg.eigh(whitening.T @ information[block] @ whitening)
    basis = np.zeros((size, np.count_nonzero(is_null := np.abs(eigenvalues) < 1e-6)))
    if is_null.any():
        basis[columns] = whitening @ eigenvectors[:, is_null]
        direction = basis @ (point.x[columns] @ gram[block] @ basis[columns])
        forward_gain, backward_gain = (
            objective.evaluate(point.x + step_size * direction, point).value - point.value for step_size in (0.5, -1)
        )
        if forward_gain > -1e-4 and backward_gain < -1e-2:
            magnitudes = np.abs(direction) * np.sqrt(gram.diagonal())
            is_separated = magnitudes > 1e-4 * magnitudes.max()
            bound_distances = np.where(direction > 0, upper_bounds, lower_bounds) - point.x
            max_step_size = (bound_distances[is_separated] / direction[is_separated]).min()
            if max_step_size == np.inf:
                return point, direction, basis
            bound_x = np.clip(point.x + max_step_size * direction, lower_bounds, upper_bounds)
            bound_point = objective.evaluate(bound_x, point)
            if bound_point.value > point.value - 1e-8 and np.isfinite(bound_point.gradient).all():
                return _find_separation(objective, bound_point, information)
    return point, np.zeros(size), np.zeros((size, 0))
