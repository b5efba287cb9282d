"""The default initial points, which are on the scale of the data and ignore group effects."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.families.initial_values import (
    SCALE_DPARS,
    compute_working_response,
    is_rate_dpar,
    list_intercept_candidates,
)
from frmstan.ir.expr import Array
from frmstan.ir.model import Response
from frmstan.ir.traversal import has_solver_call
from frmstan.mle.initial_values.intercept_directions import InterceptDirection, find_intercept_directions
from frmstan.mle.initial_values.nonlinear import find_nonlinear_initial_points
from frmstan.mle.objective.objective import Objective, ObjectivePoint

_DEFAULT_VALUE = 0.5  # inside the domain of nearly every inverse link
# An auxiliary parameter changes only if the log likelihood rises this much per row. Otherwise it could start where
# the gradient vanishes, such as at a large `nu`.
_MIN_GAIN_PER_ROW = 0.2


def find_initial_points(objective: Objective) -> list[ObjectivePoint]:
    """Return a point of `objective` with a plausible constant for each predictor, and more for non-linear formulas."""
    parameter_vector, x = objective.parameter_vector, np.zeros(objective.parameter_vector.size)
    for transform in parameter_vector.transforms.values():
        if transform.initial_values:
            x[parameter_vector.indices[transform.unconstrained_symbol]] = transform.initial_values
    # Factor loadings of zero are a saddle point.
    x[objective.is_covariance_parameter & ~parameter_vector.is_transformed] = _DEFAULT_VALUE
    intercepts_by_response = {
        response: find_intercept_directions(objective, response) for response in objective.model.responses
    }
    for response, intercepts in intercepts_by_response.items():
        x = _match_sample_moments(x, response, intercepts)
    points = [_evaluate_within_bounds(objective, x)]
    for response, intercepts in intercepts_by_response.items():
        base_point = _tune_means(objective, points[0], response, intercepts)
        nonlinear_fits = find_nonlinear_initial_points(objective, base_point.x, response, intercepts)
        candidates = [base_point, *(_evaluate_within_bounds(objective, fit) for fit in nonlinear_fits)]
        points = [tune_auxiliary_dpars(objective, candidate, response, intercepts) for candidate in candidates]
        if len(intercepts_by_response) > 1:
            points = [max(points, key=lambda point: point.value)]
    if not (finite_points := [point for point in points if np.isfinite(point.value)]):
        raise FrmstanError(
            "mle() found no starting values at which the likelihood is finite. Use a link that keeps each parameter "
            "in its range, such as the family's default, and check any bounds that the priors set."
        )
    return finite_points


def is_scale_dpar(name: str, response: Response) -> bool:
    """Return whether the parameter `name` of `response` is a scale, in the units of the working response."""
    return name.rstrip("0123456789") in SCALE_DPARS and not response.distribution.is_discrete


def is_auxiliary_dpar(name: str, response: Response) -> bool:
    """Return whether `name` is a distributional parameter of `response` other than a mean."""
    return name in response.dpars and not name.startswith("mu")


def _evaluate_within_bounds(objective: Objective, x: Array) -> ObjectivePoint:
    """Evaluate `objective`, without group effects, at the projection of `x` into the bounds."""
    return objective.evaluate(objective.parameter_vector.project_into_bounds(x), include_effects=False)


def _match_sample_moments(x: Array, response: Response, intercepts: Mapping[str, InterceptDirection]) -> Array:
    """Return `x` with the means and scales of `response` at their sample values, and other `intercepts` at defaults."""
    y = response.observed.value.ravel().astype(float)
    for name, intercept in intercepts.items():
        x = intercept.set_link_value(x, _DEFAULT_VALUE)
        if name == "mu" and not response.categories:
            x = intercept.set_natural_value(x, 1 / y.mean() if is_rate_dpar(name, response) else y.mean())
        elif response.is_mixture and re.fullmatch(r"mu\d+", name):  # in increasing order, as the model may require
            working_y = compute_working_response(response, name)
            x = intercept.set_link_value(x, working_y.mean() + 0.1 * (int(name[2:]) - 1) * (working_y.std() or 1))
        elif is_scale_dpar(name, response):
            sd = y.std() if response.is_mixture else compute_working_response(response).std()
            x = intercept.set_natural_value(x, sd)
        elif is_rate_dpar(name, response):  # a constant hazard
            x = intercept.set_link_value(x, 0)
        elif name == "xi":  # near 0 every response is within the support
            x = intercept.set_link_value(x, 0.01)
        elif name.startswith("ndt"):
            x = intercept.set_natural_value(x, _estimate_ndt(y))
    return x


def _estimate_ndt(y: Array) -> float:
    """Return a non-decision time slightly below the minimum of `y`."""
    return float(max(y.min() / 2, y.min() - 0.5 * (np.median(y) - y.min())) * (1 - 1e-12))


def _tune_means(
    objective: Objective, best_point: ObjectivePoint, response: Response, intercepts: Mapping[str, InterceptDirection]
) -> ObjectivePoint:
    """Return `best_point` after trying, for the means in `intercepts`, the values that common links imply."""
    y = response.observed.value.ravel().astype(float)
    log_mean = math.nan
    if y.max() > 0:
        log_mean = np.log(y[y > 0] - (_estimate_ndt(y) if "ndt" in intercepts else 0)).mean()
    circular_mean = np.angle(np.exp(1j * y).sum()) if response.family == "von_mises" else math.nan
    mean_names = [name for name in intercepts if not is_auxiliary_dpar(name, response)]
    for name in [name for name in mean_names if name not in response.dpars] if response.is_mixture else mean_names[:1]:
        link_values = [log_mean, np.tan(circular_mean / 2), 0, -1]
        if (name != "mu" or not np.isfinite(best_point.value)) and not has_solver_call(response.likelihood.expr):
            link_values += list_intercept_candidates(y.mean())
        for link_value in filter(np.isfinite, link_values):
            trial = _evaluate_within_bounds(objective, intercepts[name].set_link_value(best_point.x, link_value))
            if trial.value > best_point.value:
                best_point = trial
    return best_point


def tune_auxiliary_dpars(
    objective: Objective, best_point: ObjectivePoint, response: Response, intercepts: Mapping[str, InterceptDirection]
) -> ObjectivePoint:
    """Return `best_point` after a coarse line search along each auxiliary parameter of `response` in `intercepts`."""
    y = response.observed.value.ravel().astype(float)
    min_gain = _MIN_GAIN_PER_ROW * len(y)
    for name, intercept in intercepts.items():
        if not is_auxiliary_dpar(name, response):
            continue
        fallback_values = () if np.isfinite(best_point.value) else (np.log(y.std()), y.std(), 2.5, -1)
        for link_value in filter(np.isfinite, fallback_values):
            trial = _evaluate_within_bounds(objective, intercept.set_link_value(best_point.x, link_value))
            if trial.value > best_point.value:
                best_point = trial
        for sign in (1, -1):
            origin = best_point
            for x in _generate_search_points(partial(intercept.shift_link_value, origin.x), sign):
                if not (trial := _evaluate_within_bounds(objective, x)).value > best_point.value + min_gain:
                    break
                best_point = trial
            if best_point is not origin:
                break
    return best_point


def _generate_search_points(shift: Callable[[float], Array], sign: int) -> Iterator[Array]:
    """Yield the results of `shift` for evenly spaced increments in the direction of `sign`."""
    return (shift(sign * 1.5 * step_count) for step_count in range(1, 25))
