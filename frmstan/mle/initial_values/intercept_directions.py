"""The direction in `x` that shifts each predictor or scalar parameter by a constant, for setting initial values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.families.links import LINKS
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, const
from frmstan.ir.model import Response
from frmstan.mle.objective.objective import Objective
from frmstan.mle.objective.parameter_vector import DensityInput
from frmstan.mle.objective.transforms import ParameterTransform
from frmstan.stats.least_squares import solve_normal_equations


@dataclass(frozen=True, eq=False)
class InterceptDirection:
    """The `direction` that, added to `x[columns]`, raises a predictor or a scalar parameter by 1 on the link scale."""

    columns: Array
    direction: Array
    offset: float  # the mean link value when `x[columns]` is 0
    design_matrix: Array  # rows by `columns`; one row for a scalar
    apply_link: Callable[[float], float]  # from the natural scale to the link scale; NaN outside the domain

    @classmethod
    def from_predictor(cls, predictor: DensityInput, link: str) -> InterceptDirection:
        """Return the direction of `predictor`, by regressing a constant on its design matrix. `link` names its link."""
        is_used = predictor.gram_matrix.diagonal() > 0
        design = predictor.design_matrix if is_used.all() else predictor.design_matrix[:, is_used]
        direction = solve_normal_equations(predictor.gram_matrix[np.ix_(is_used, is_used)], design.sum(axis=0))
        offset = float(predictor.offset.mean())
        return cls(predictor.columns[is_used], direction, offset, design, partial(_apply_link, link))

    def set_link_value(self, x: Array, link_value: float) -> Array:
        """Return a copy of `x` with the predictor constant at `link_value`."""
        updated = x.copy()
        updated[self.columns] = (link_value - self.offset) * self.direction
        return updated

    def set_natural_value(self, x: Array, value: float) -> Array:
        """Return `x` with the parameter constant at `value` on its natural scale, or `x` if that is out of range."""
        link_value = self.apply_link(value)
        return self.set_link_value(x, link_value) if math.isfinite(link_value) else x

    def shift_link_value(self, x: Array, increment: float) -> Array:
        """Return a copy of `x` with the predictor raised by `increment`."""
        updated = x.copy()
        updated[self.columns] += increment * self.direction
        return updated


def find_intercept_directions(objective: Objective, response: Response) -> dict[str, InterceptDirection]:
    """Return the direction in `objective` of each estimated distributional or non-linear parameter of `response`."""
    parameter_vector = objective.parameter_vector
    intercepts = {
        name: InterceptDirection.from_predictor(
            objective.inputs_by_predictor[predictor], response.links.get(name, "identity")
        )
        for name, predictor in response.predictors.items()
        if predictor in objective.inputs_by_predictor
    }
    for name, parameter in response.dpars.items():
        if parameter in parameter_vector.transforms and not parameter.shape:
            transform = parameter_vector.transforms[parameter]
            columns = parameter_vector.indices[transform.unconstrained_symbol]
            intercepts[name] = InterceptDirection(
                columns, np.ones(1), 0, np.ones((1, 1)), partial(_unconstrain_scalar, transform)
            )
    return {name: intercept for name, intercept in intercepts.items() if len(intercept.columns)}


def subsample_rows(row_count: int, max_count: int) -> Array:
    """Return all `row_count` row indices, or a reproducible random sample of `max_count` if there are more."""
    if row_count <= max_count:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, max_count, replace=False))


def _unconstrain_scalar(transform: ParameterTransform, value: float) -> float:
    return float(transform.unconstrain(np.array([value]))[0, 0])


def _apply_link(link: str, value: float) -> float:
    """Return an approximation of `link` at `value`, or NaN.

    `LINKS` defines only inverse links, so this selects the candidate whose inverse is closest to `value`.
    """
    if link == "identity" or link not in LINKS:
        return value
    mu = np.float64(value)
    candidates = np.array([np.log(mu), np.log(mu / (1 - mu)), np.log(mu - 1), mu, 1 / mu, mu**-2, mu**0.5, mu - 1 / mu])
    if link == "log":
        return float(candidates[0])
    candidates = np.append(candidates, np.tan(mu / 2))
    candidates = candidates[np.isfinite(candidates)]
    relative_errors = np.abs(evaluate_constant(LINKS[link].inverse(const(candidates.tolist()))) / mu - 1)
    relative_errors = np.nan_to_num(relative_errors, nan=np.inf)
    return float(candidates[relative_errors.argmin()]) if relative_errors.min() < 0.5 else math.nan
