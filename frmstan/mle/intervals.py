"""Wald and profile likelihood confidence intervals, for the model's variables and for the elements of `theta`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from statistics import NormalDist

import numpy as np

from frmstan.errors import emit_warning
from frmstan.ir.expr import Array
from frmstan.mle.objective.objective import ObjectivePoint
from frmstan.mle.optimize.bfgs import maximize_bfgs
from frmstan.mle.solution import MLSolution

_ArrayFunction = Callable[[Array], Array]
_Link = tuple[_ArrayFunction, _ArrayFunction, _ArrayFunction]  # a map to the real line, its derivative and its inverse
_Quantity = Callable[[Array], tuple[Array, Array]]  # maps `x` to the value and gradient of a scalar

# By parameter class: the scale of the interval of a variable that depends on several elements of `theta`.
_LINKS_BY_CLASS: dict[str, _Link] = {
    "sd": (np.log, lambda sd: 1 / sd, np.exp),
    "cor": (np.arctanh, lambda r: 1 / (1 - r**2), np.tanh),
    "simo": (lambda p: np.log(p / (1 - p)), lambda p: 1 / (p * (1 - p)), lambda eta: 1 / (1 + np.exp(-eta))),
}
_IDENTITY_LINK: _Link = (np.asarray, np.ones_like, np.asarray)
_ARCSINH_LINK: _Link = (np.arcsinh, lambda theta: 1 / np.hypot(1, theta), np.sinh)
_MAX_ABS_THETA = 1e9  # replaces an infinite confidence limit, so that it can be transformed


def compute_confidence_intervals(solution: MLSolution, labels: Sequence[str], level: float, use_profile: bool) -> Array:
    """Return the lower and upper confidence limits at `level` for `labels` of `solution`, one row per label.

    The intervals are profile likelihood intervals if `use_profile` is true, and Wald intervals otherwise. A variable
    that depends on only one element of `theta` gets the transformed interval of that element.
    """
    z = NormalDist().inv_cdf((1 + level) / 2)
    theta_map, parameter_vector = solution.theta_map, solution.objective.parameter_vector
    compute_interval = partial(_compute_profile_interval if use_profile else _compute_wald_interval, solution, z)
    rows_by_label = {label: row for row, label in enumerate(solution.labels)}
    classes = [variable.class_ for variable in solution.variables for _ in variable.labels]

    @cache
    def compute_theta_interval(index: int) -> Array:
        # An estimate on a plateau can be very large. On the arcsinh scale, a few steps cover the distance.
        column = theta_map.order[index]
        is_on_plateau = solution.is_se_missing[index] and not solution.maximum.is_at_bound[column]
        link = _ARCSINH_LINK if is_on_plateau else _IDENTITY_LINK
        interval = compute_interval(
            lambda x: (theta_map.compute_theta(x)[index], theta_map.compute_jacobian(x)[index]), *link
        )
        return np.clip(interval, *solution.get_bounds(theta_map.labels[index]))

    def compute_label_interval(label: str) -> Array:
        if label in theta_map.labels:
            return compute_theta_interval(theta_map.labels.index(label))
        row = rows_by_label[label]
        if not len(indices := np.flatnonzero(solution.dependency_mask[row])):
            return np.full(2, solution.estimates[row])
        if len(indices) == 1:
            thetas = np.tile(solution.theta, (2, 1))
            thetas[:, indices[0]] = np.clip(compute_theta_interval(indices[0]), -_MAX_ABS_THETA, _MAX_ABS_THETA)
            if not np.isfinite(thetas).all():
                return np.full(2, np.nan)
            return np.sort(solution.compute_natural_values(theta_map.to_unstandardized(thetas))[:, row])
        if not use_profile and np.isnan(solution.standard_errors[row]):
            return np.full(2, np.nan)

        def evaluate_variable(x: Array) -> tuple[Array, Array]:
            values = solution.compute_natural_values(parameter_vector.unstandardize_points(x[None]))
            return values[0, row], solution.compute_natural_jacobian(x)[row]

        return compute_interval(evaluate_variable, *_LINKS_BY_CLASS.get(classes[row], _IDENTITY_LINK))

    with np.errstate(all="ignore"):
        return np.array([compute_label_interval(label) for label in labels]).reshape(-1, 2)


def _compute_standard_error(solution: MLSolution, gradient: Array) -> float:
    """Return the delta-method standard error, or NaN, of a scalar with `gradient` at the maximum of `solution`."""
    return float(solution.uncertainty.compute_standard_errors(gradient @ solution.uncertainty.directions))


def _compute_wald_interval(
    solution: MLSolution,
    z: float,
    quantity: _Quantity,
    link: _ArrayFunction,
    link_derivative: _ArrayFunction,
    inverse_link: _ArrayFunction,
) -> Array:
    """Return the estimate of `quantity` plus and minus `z` standard errors on the scale of `link`, back-transformed."""
    value, gradient = quantity(solution.point.x)
    standard_error = _compute_standard_error(solution, link_derivative(value) * gradient)
    return inverse_link(link(value) + np.array([-z, z]) * standard_error)


@dataclass(frozen=True, eq=False)
class _PenalizedPoint:
    """The objective at `point`, minus a quadratic penalty on the distance of a quantity from a target value.

    A maximum of the penalized objective lies on the profile likelihood of the quantity, at `quantity_value`.
    """

    point: ObjectivePoint
    quantity_value: float  # on the link scale
    penalty_residual: float  # the distance from the target, divided by the scale of the penalty
    residual_gradient: Array  # of `penalty_residual`

    @property
    def x(self) -> Array:
        return self.point.x

    @property
    def value(self) -> float:
        return self.point.value - self.penalty_residual**2 / 2 if math.isfinite(self.penalty_residual) else -math.inf

    @cached_property
    def gradient(self) -> Array:
        return self.point.gradient - self.penalty_residual * self.residual_gradient


def _compute_profile_interval(
    solution: MLSolution,
    z: float,
    quantity: _Quantity,
    link: _ArrayFunction,
    link_derivative: _ArrayFunction,
    inverse_link: _ArrayFunction,
) -> Array:
    """Return the two values of `quantity` at which its profile log likelihood is `z**2 / 2` below the maximum.

    The search runs on the scale of `link`. A limit that the profile never reaches is infinite on that scale.
    """
    from scipy.optimize import brentq

    objective, optimum = solution.objective, solution.point
    value, gradient = quantity(optimum.x)
    link_gradient = link_derivative(value) * gradient
    center, standard_error = float(link(value)), _compute_standard_error(solution, link_gradient)
    if math.isnan(standard_error):
        standard_error = float(np.linalg.norm(link_gradient @ solution.uncertainty.bound_directions)) or math.nan
    is_transformed = gradient[objective.parameter_vector.is_transformed].any()
    initial_value = quantity(solution.maximum.initial_point)[0]
    if math.isnan(standard_error):
        step_scale, max_step = 0.25, 0.5
    elif is_transformed:
        step_scale, max_step = min(standard_error, 0.5), 1.5
    else:
        step_scale, max_step = standard_error, math.inf
    penalty_scale = 0.2 * step_scale

    def penalize_point(point: ObjectivePoint, target: float) -> _PenalizedPoint:
        value, gradient = quantity(point.x)
        link_value = float(link(value))
        residual_gradient = link_derivative(value) * gradient / penalty_scale
        return _PenalizedPoint(point, link_value, (link_value - target) / penalty_scale, residual_gradient)

    def estimate_penalized_curvature(penalized: _PenalizedPoint) -> Array:
        penalty_curvature = np.outer(penalized.residual_gradient, penalized.residual_gradient)
        return objective.estimate_curvature(penalized.point) + penalty_curvature

    def find_limit(sign: int) -> float:
        """Return the lower limit if `sign` is -1, and the upper limit if it is 1, on the link scale."""
        maxima = {0.0: penalize_point(optimum, center)}  # by the distance of the target from `center`

        def compute_root_residual(distance: float) -> float:
            """Return `z` minus the square root of the profile deviance, for the target at `distance`."""
            if distance not in maxima:
                target = center + sign * distance
                nearest = maxima[max(solved for solved in maxima if solved < distance)]
                maxima[distance], _ = maximize_bfgs(
                    lambda x, warm_start: penalize_point(objective.evaluate(x, warm_start.point), target),
                    penalize_point(nearest.point, target),
                    estimate_penalized_curvature,
                    objective.parameter_vector,
                    1e-8,
                )
                if maxima[distance].point.value > optimum.value + 1e-3:
                    emit_warning(
                        "Profiling found a higher likelihood than that of the fit, so the fit is only a local maximum."
                    )
            return z - math.sqrt(2 * max(optimum.value - maxima[distance].point.value, 0))

        inner, outer = 0.0, z * step_scale  # distances, which increase until they bracket the limit
        for _ in range(40):
            if compute_root_residual(outer) < 0:
                compute_root_residual(root := brentq(compute_root_residual, inner, outer, xtol=1e-4 * step_scale))
                return maxima[root].quantity_value
            change = abs(maxima[outer].quantity_value - maxima[inner].quantity_value)
            if change < 0.05 * (outer - inner):  # the boundary of the likelihood's domain was reached
                return maxima[outer].quantity_value
            is_past_initial_value = sign * (quantity(maxima[outer].x)[0] - initial_value) > 0
            if is_past_initial_value and abs(compute_root_residual(outer) - compute_root_residual(inner)) < 1e-3:
                break
            inner, outer = outer, outer + min(outer / 2, max_step)
        return sign * math.inf

    return inverse_link(np.array([find_limit(-1), find_limit(1)]))
