"""Transforms of constrained parameters to unconstrained coordinates. They match glmmTMB's where it has one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import REAL, Bounds, flatten_draws
from frmstan.ir.derivatives import NotElementwiseError, build_derivative
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Function, Parameter, const, get_concrete_shape
from frmstan.ir.functions.arrays import concatenate, diagonal, dot, min_element, sum_elements, take_constant
from frmstan.ir.functions.elementwise import (
    absolute,
    exp,
    greater,
    inv_logit,
    log,
    log1m_inv_logit,
    log_inv_logit,
    where,
)
from frmstan.ir.model import Bijector

_ZERO = const(0)


@dataclass(frozen=True, eq=False)
class ParameterTransform:
    """The map between one model parameter and its unconstrained coordinates."""

    unconstrained_symbol: Parameter  # a scalar or a vector
    constrained_value: Expr  # the model's parameter, in terms of `unconstrained_symbol`
    unconstrain: Callable[[Array], Array]  # maps draws of the parameter to rows of coordinates
    log_jacobian: Expr | None = _ZERO  # elementwise where possible; None if it is unavailable
    link_name: str = ""  # the prefix of the coordinates' labels; empty if the parameter is untransformed
    barrier: Expr = _ZERO  # minus infinity where `constrained_value` violates the parameter's constraint
    initial_values: tuple[float, ...] = ()  # provided if zeros would violate the constraint


def build_transform(parameter: Parameter, bijector: Bijector | None) -> ParameterTransform:
    """Return the transform of `parameter`: `bijector` if it is provided, or else the default for its constraint."""
    constraint = parameter.constraint
    size = constraint.get_unconstrained_size(get_concrete_shape(parameter))
    shape = (size,) if parameter.shape else ()
    unconstrained = Parameter(f"{parameter.name}_free", REAL, shape=shape, section=parameter.section)
    if len(parameter.shape) < 2 and bijector is not None:
        value, inverse = bijector.constrain(unconstrained), bijector.unconstrain(parameter)
        try:
            log_jacobian = log(absolute(build_derivative(value, unconstrained)))
        except NotElementwiseError:
            log_jacobian = None
        return ParameterTransform(
            unconstrained,
            value,
            lambda draws: flatten_draws(Evaluator({parameter: draws})(inverse)),
            log_jacobian,
            "free",
        )
    if len(parameter.shape) < 2 and isinstance(constraint, Bounds):
        return _build_interval_transform(parameter, constraint, unconstrained)
    if constraint.stan_type not in _BUILDERS_BY_STAN_TYPE:
        raise FrmstanError(f"mle() cannot estimate '{parameter.name}' in {parameter.section}. Use sample().")
    return _BUILDERS_BY_STAN_TYPE[constraint.stan_type](parameter, unconstrained)


def build_zero_mean_transform(parameter: Parameter) -> ParameterTransform:
    """Return a transform that fixes the mean of the vector `parameter` at 0, for when that mean is not identified."""
    size = get_concrete_shape(parameter)[0]
    unconstrained = Parameter(f"{parameter.name}_free", REAL, shape=(size - 1,), section=parameter.section)
    value = _build_sum_to_zero_transform(parameter, unconstrained).constrained_value
    barrier = _build_order_barrier(value, size) if parameter.constraint.stan_type == "ordered" else _ZERO
    initial_values = tuple(np.linspace(-1, 1, size)[:-1])
    return ParameterTransform(
        unconstrained,
        value,
        lambda draws: (draws.T - draws.mean(axis=1)).T[:, :-1],
        barrier=barrier,
        initial_values=initial_values,
    )


def _build_interval_transform(parameter: Parameter, bounds: Bounds, unconstrained: Parameter) -> ParameterTransform:
    """Return the identity, log or logit transform of `parameter`, if 0, 1 or 2 of its `bounds` are finite."""
    endpoints = bounds.finite_endpoints
    if not endpoints:
        return ParameterTransform(parameter, parameter, flatten_draws)
    if len(endpoints) == 1:
        distance = exp(unconstrained)
        value = endpoints["lower"] + distance if "lower" in endpoints else endpoints["upper"] - distance
        link_name = {0.0: "log", 1.0: "logm1"}.get(bounds.endpoints[0], "loggap")
        return ParameterTransform(unconstrained, value, bounds.unconstrain, unconstrained, link_name)
    width = endpoints["upper"] - endpoints["lower"]
    log_jacobian = log_inv_logit(unconstrained) + log1m_inv_logit(unconstrained) + log(width)
    value = endpoints["lower"] + width * inv_logit(unconstrained)
    return ParameterTransform(unconstrained, value, bounds.unconstrain, log_jacobian, "logit")


def _compute_normalized_cholesky(below_diagonal: Array, size: Array) -> Array:
    """Fill a unit lower-triangular matrix of order `size` from `below_diagonal`, and scale each row to length 1."""
    rows, columns = np.tril_indices(size[0], -1)
    factor = np.zeros((len(below_diagonal), size[0], size[0])) + np.eye(size[0])
    factor[:, rows, columns] = below_diagonal
    return factor / np.sqrt(np.square(factor).sum(axis=2, keepdims=True))


normalized_cholesky = Function(
    "normalized_cholesky",
    2,
    _compute_normalized_cholesky,
    shape=lambda below_diagonal, size: (size.value, size.value),
    stan_source="""\
// Fills a unit lower-triangular matrix row by row, and scales each row to length 1.
matrix normalized_cholesky(vector below, int n) {
  matrix[n, n] L = identity_matrix(n);
  int next = 1;
  for (i in 2:n) {
    for (j in 1:(i - 1)) {
      L[i, j] = below[next];
      next += 1;
    }
  }
  return diag_pre_multiply(inv_sqrt(rows_dot_self(L)), L);
}
""",
)


def _build_correlation_transform(parameter: Parameter, unconstrained: Parameter) -> ParameterTransform:
    """Return glmmTMB's transform of `parameter`, a Cholesky factor of correlations: each row over its diagonal."""
    size = get_concrete_shape(parameter)[0]
    value, (rows, columns) = normalized_cholesky(unconstrained, size), np.tril_indices(size, -1)
    log_jacobian = dot(const([row + 2.0 for row in range(size)]), log(diagonal(value)))
    return ParameterTransform(
        unconstrained, value, lambda draws: draws[:, rows, columns] / draws[:, rows, rows], log_jacobian, "free"
    )


def _build_ordered_transform(
    parameter: Parameter, unconstrained: Parameter, is_positive: bool = False
) -> ParameterTransform:
    """Return the identity transform of the ordered `parameter`, or the log if `is_positive`, with an order barrier.

    Unlike a transform to log differences, this makes `vcov` the covariance of the thresholds themselves.
    """
    size = get_concrete_shape(parameter)[0]
    barrier = _build_order_barrier(unconstrained, size) if size > 1 else _ZERO
    initial_values = tuple(np.linspace(-1, 1, size))
    if is_positive:
        value = exp(unconstrained)
        return ParameterTransform(unconstrained, value, np.log, unconstrained, "log", barrier, initial_values)
    return ParameterTransform(
        unconstrained, unconstrained, flatten_draws, barrier=barrier, initial_values=initial_values
    )


def _build_order_barrier(values: Expr, size: int) -> Expr:
    """Return a log density that is 0 if the `size` elements of `values` strictly increase, and -inf otherwise."""
    differences = take_constant(values, list(range(1, size))) - take_constant(values, list(range(size - 1)))
    return where(greater(min_element(differences), 0), 0, -math.inf)


def _build_simplex_transform(parameter: Parameter, unconstrained: Parameter) -> ParameterTransform:
    """Return the transform of the simplex `parameter` to the log ratios of its elements to the first."""
    odds = exp(concatenate([const(0.0, "real"), unconstrained]))
    value = odds / sum_elements(odds)
    return ParameterTransform(
        unconstrained, value, lambda draws: np.log(draws[:, 1:] / draws[:, :1]), sum_elements(log(value)), "logratio"
    )


def _build_sum_to_zero_transform(parameter: Parameter, unconstrained: Parameter) -> ParameterTransform:
    """Return the transform of the sum-to-zero vector `parameter` that drops its last element."""
    value = concatenate([unconstrained, -sum_elements(unconstrained)])
    return ParameterTransform(unconstrained, value, lambda draws: draws[:, :-1])


_BUILDERS_BY_STAN_TYPE: dict[str, Callable[[Parameter, Parameter], ParameterTransform]] = {
    "cholesky_factor_corr": _build_correlation_transform,
    "ordered": _build_ordered_transform,
    "positive_ordered": partial(_build_ordered_transform, is_positive=True),
    "simplex": _build_simplex_transform,
    "sum_to_zero_vector": _build_sum_to_zero_transform,
}
