"""Interval and Cholesky factor constraints, with Stan's transforms. Arrays have a leading axis of draws."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Expr, Operand, as_expr, const, get_literal_value
from frmstan.ir.functions.arrays import max_element, min_element
from frmstan.ir.functions.elementwise import greater_equal, less_equal, where


def flatten_draws(value: Array) -> Array:
    """Flatten each draw of `value` into one row, in column-major order as in Stan."""
    return value.reshape(len(value), math.prod(value.shape[1:]), order="F")


def unflatten_draws(rows: Array, shape: tuple[int, ...]) -> Array:
    """Reshape each of `rows` to `shape`. This is the inverse of `flatten_draws`."""
    return rows.reshape(len(rows), *shape, order="F")


@dataclass(frozen=True)
class Bounds:
    """An interval constraint on every element. Either bound may be infinite, or an expression of the data."""

    lower: Operand = -math.inf
    upper: Operand = math.inf
    stan_type = ""

    @property
    def finite_endpoints(self) -> dict[str, Expr]:
        """The bounds that are not infinite literals, keyed by "lower" and "upper"."""
        bounds = {"lower": as_expr(self.lower), "upper": as_expr(self.upper)}
        return {side: bound for side, bound in bounds.items() if get_literal_value(bound) not in (math.inf, -math.inf)}

    @property
    def stan_arguments(self) -> dict[str, Expr]:
        """The arguments in the angle brackets of a Stan declaration."""
        return self.finite_endpoints

    @cached_property
    def endpoints(self) -> tuple[float, float]:
        """The lower and upper bounds, evaluated on the training data."""
        return float(evaluate_constant(as_expr(self.lower))), float(evaluate_constant(as_expr(self.upper)))

    def is_superset(self, other: Bounds) -> bool:
        return self.endpoints[0] <= other.endpoints[0] and other.endpoints[1] <= self.endpoints[1]

    def build_support_guard(self, value: Expr) -> Expr:
        """Build a log density that is 0 if all elements of `value` are within the bounds, and -inf otherwise."""
        log_density: Expr = const(0)
        for side, bound in self.finite_endpoints.items():
            is_within = (
                greater_equal(min_element(value), bound) if side == "lower" else less_equal(max_element(value), bound)
            )
            log_density = where(is_within, log_density, -math.inf)
        return log_density

    def get_unconstrained_size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape)

    def constrain(self, unconstrained: Array, shape: tuple[int, ...]) -> Array:
        (lower, upper), x = self.endpoints, unflatten_draws(unconstrained, shape)
        with np.errstate(over="ignore"):
            if math.isfinite(lower) and math.isfinite(upper):
                return lower + (upper - lower) / (1 + np.exp(-x))
            return lower + np.exp(x) if math.isfinite(lower) else upper - np.exp(x) if math.isfinite(upper) else x

    def unconstrain(self, value: Array) -> Array:
        from_lower, from_upper = self._compute_log_distances(value)
        if from_lower is not None and from_upper is not None:
            return from_lower - from_upper
        return from_lower if from_lower is not None else from_upper if from_upper is not None else flatten_draws(value)

    def compute_log_jacobian(self, value: Array) -> Array:
        log_distances = [
            log_distance for log_distance in self._compute_log_distances(value) if log_distance is not None
        ]
        log_width = math.log(self.endpoints[1] - self.endpoints[0]) if len(log_distances) == 2 else 0
        return np.sum(sum(log_distances) - log_width, axis=1) if log_distances else np.zeros(len(value))

    def _compute_log_distances(self, value: Array) -> tuple[Array | None, Array | None]:
        """Return `log(value - lower)` and `log(upper - value)`, flattened, with None for an infinite bound."""
        (lower, upper), x = self.endpoints, flatten_draws(value)
        with np.errstate(divide="ignore", invalid="ignore"):
            return (
                np.log(x - lower) if math.isfinite(lower) else None,
                np.log(upper - x) if math.isfinite(upper) else None,
            )


REAL = Bounds()
POSITIVE = Bounds(0)
UNIT_INTERVAL = Bounds(0, 1)


@dataclass(frozen=True)
class ScaledReals(Bounds):
    """The real line, on which the unconstrained value is in units of `multiplier`, an expression of the data."""

    multiplier: Expr = field(kw_only=True)

    @property
    def stan_arguments(self) -> dict[str, Expr]:
        return {"multiplier": self.multiplier}

    def constrain(self, unconstrained: Array, shape: tuple[int, ...]) -> Array:
        return unflatten_draws(unconstrained, shape) * evaluate_constant(self.multiplier)

    def unconstrain(self, value: Array) -> Array:
        return flatten_draws(value) / evaluate_constant(self.multiplier)

    def compute_log_jacobian(self, value: Array) -> Array:
        return np.full(len(value), math.prod(value.shape[1:]) * math.log(evaluate_constant(self.multiplier)))


@dataclass(frozen=True)
class CholeskyFactorCorr:
    """Stan's `cholesky_factor_corr` transform. The unconstrained values are the atanh of the partial correlations."""

    stan_type = "cholesky_factor_corr"

    def get_unconstrained_size(self, shape: tuple[int, ...]) -> int:
        return shape[0] * (shape[0] - 1) // 2

    def constrain(self, unconstrained: Array, shape: tuple[int, ...]) -> Array:
        rows, columns = np.tril_indices(shape[0], -1)
        partial_correlations = np.tile(np.eye(shape[0]), (len(unconstrained), 1, 1))
        partial_correlations[:, rows, columns] = np.tanh(unconstrained)
        remaining = np.cumprod(
            1 - partial_correlations**2, axis=2
        )  # each row's squared norm to the right of each column
        column_scales = np.sqrt(np.concatenate([np.ones_like(remaining[:, :, :1]), remaining[:, :, :-1]], axis=2))
        return partial_correlations * column_scales

    def unconstrain(self, value: Array) -> Array:
        rows, columns = np.tril_indices(value.shape[1], -1)
        return np.arcsinh(value[:, rows, columns] / np.sqrt(self._sum_trailing_squares(value)[:, rows, columns + 1]))

    def compute_log_jacobian(self, value: Array) -> Array:
        rows, columns = np.tril_indices(value.shape[1], -1)
        trailing_sums = self._sum_trailing_squares(value)
        return np.sum(
            np.log(trailing_sums[:, rows, columns + 1]) - 0.5 * np.log(trailing_sums[:, rows, columns]), axis=1
        )

    @staticmethod
    def _sum_trailing_squares(value: Array) -> Array:
        """Return, for each entry of `value`, the sum of squares from that entry to the end of its row."""
        return np.cumsum(value[:, :, ::-1] ** 2, axis=2)[:, :, ::-1]
