"""NumPy routines for sums, integrals and quantiles over the response's values, where no closed form exists."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Const, Expr, Symbol
from frmstan.ir.traversal import expand_definitions, substitute, walk_nodes

_NEGLIGIBLE_LOG_RATIO = 40  # a term whose log is this far below the largest one is negligible
_MAX_TERMS = 200_000
_CHUNK_SIZE = 50_000  # the number of terms evaluated at once, over all series
_MAX_BRACKET_EXPANSIONS, _BISECTION_STEPS = 200, 56
_QUADRATURE_STEP = 1 / 16
_QUADRATURE_NODES = np.arange(-3.5, 3.5, _QUADRATURE_STEP)


@dataclass(frozen=True)
class UnivariateFunction:
    """An expression as a function of the response `y`. `arguments` are its subexpressions that do not depend on `y`."""

    arguments: tuple[Expr, ...]
    body: Expr
    symbols: tuple[Symbol, ...]

    @classmethod
    def from_formula(cls, formula: Callable[[Expr], Expr]) -> UnivariateFunction:
        """Create the function `formula(y)`, with a symbol for each maximal subexpression that is independent of `y`."""
        y = Symbol("y")
        body = expand_definitions(formula(y))
        dependent_nodes: dict[Expr, None] = {y: None}
        for node in walk_nodes([body]):
            if any(arg in dependent_nodes for arg in node.args):
                dependent_nodes[node] = None
        candidates = (body, *(arg for node in dependent_nodes for arg in node.args))
        placeholders = {
            node: Symbol("argument")
            for node in candidates
            if node not in dependent_nodes and not isinstance(node, Const)
        }
        return cls(tuple(placeholders), substitute(body, placeholders), (y, *placeholders.values()))

    def __call__(self, y: Array, *arguments: Array) -> Array:
        return Evaluator(dict(zip(self.symbols, (y, *arguments), strict=True)))(self.body)


def scan_series(
    log_term: Callable[..., Array],
    arguments: Sequence[Array],
    bounds: tuple[Array | float, Array | float],
    visit: Callable[[Array, Array, Array], Array | bool],
    stride: Array | float = 1,
) -> None:
    """Evaluate `log_term(k, *arguments)` in chunks, for `k` from `bounds[0]` to `bounds[1]` in steps of `stride`.

    Each element of the broadcast inputs is one series, which stops early when its terms become negligible, so the terms
    must be unimodal. `visit(indices, k, log_terms)` receives each chunk, with a row for each term and a column for each
    active series, and returns a mask of the series to continue.
    """
    first, last, step, *active_arguments = (array.ravel() for array in np.broadcast_arrays(*bounds, stride, *arguments))
    indices, max_log_term, term_count = np.arange(first.size), np.full(first.size, -np.inf), 0
    with np.errstate(all="ignore"):
        while term_count < _MAX_TERMS:
            chunk_length = max(min(_CHUNK_SIZE // max(len(indices), 1), term_count + 32), 1)
            k = first + step * np.arange(term_count, term_count + chunk_length, dtype=float)[:, None]
            log_terms = log_term(k, *active_arguments)
            log_terms = np.where(np.isfinite(log_terms) & (k <= last), log_terms, -np.inf)
            max_log_term, term_count = np.maximum(max_log_term, log_terms.max(axis=0)), term_count + chunk_length
            is_active = (
                visit(indices, k, log_terms)
                & (log_terms[-1] > max_log_term - _NEGLIGIBLE_LOG_RATIO)
                & (first + step > first)
            )
            if not is_active.any():
                return
            if not is_active.all():
                first, last, step, indices, max_log_term, *active_arguments = (
                    array[is_active] for array in (first, last, step, indices, max_log_term, *active_arguments)
                )
    raise FrmstanError(
        f"A sum over the response's values did not converge after {_MAX_TERMS:,} terms: for some draws the counts "
        "are too large, or their tail is too heavy. Use narrower priors, or less extreme predictors."
    )


def compute_series_moments(
    log_term: Callable[..., Array],
    arguments: Sequence[Array],
    bounds: tuple[Array | float, Array | float],
    stride: Array | float = 1,
) -> tuple[Array, Array, Array]:
    """Return the log of the sum of a series, and the mean and variance of `k` with the terms as weights.

    `log_term`, `arguments`, `bounds` and `stride` are as in `scan_series`.
    """
    shape = np.broadcast_shapes(*map(np.shape, (*bounds, stride, *arguments)))
    log_sum, (mean, variance) = np.full(math.prod(shape), -np.inf), np.zeros((2, math.prod(shape)))

    def accumulate_moments(indices: Array, k: Array, log_terms: Array) -> bool:
        log_scale: Array = np.maximum(log_sum[indices], log_terms.max(axis=0, initial=-1e300))
        weights, previous_weight = np.exp(log_terms - log_scale), np.exp(log_sum[indices] - log_scale)
        total_weight = previous_weight + weights.sum(axis=0)
        new_mean = (previous_weight * mean[indices] + (weights * k).sum(axis=0)) / total_weight
        previous_squares = previous_weight * (variance[indices] + (mean[indices] - new_mean) ** 2)
        sum_of_squares = previous_squares + (weights * (k - new_mean) ** 2).sum(axis=0)
        log_sum[indices] = log_scale + np.log(total_weight)
        mean[indices], variance[indices] = new_mean, sum_of_squares / total_weight
        return True

    scan_series(log_term, arguments, bounds, accumulate_moments, stride)
    return log_sum.reshape(shape) + np.log(stride), mean.reshape(shape), variance.reshape(shape)


def sum_series_near_mode(
    log_term: Callable[..., Array], arguments: Sequence[Array], min_k: int, mode: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """Return `compute_series_moments` of the infinite series `log_term(k, *arguments)`, for `k` from `min_k`.

    `mode` and `variance` approximate those of `k`. If the terms form a wide, smooth peak, two terms per standard
    deviation give the sum to rounding error.
    """
    sd = np.sqrt(variance)
    first = np.maximum(np.floor(mode - 9 * sd - 1), min_k)
    stride = np.where(first > min_k, np.maximum(np.floor(sd / 2), 1), 1)
    return compute_series_moments(log_term, arguments, (first, np.inf), stride)


def compute_discrete_quantile(
    log_pmf: Callable[..., Array], arguments: Sequence[Array], first: Array, p: Array
) -> Array:
    """Return the smallest integer from `first` at which the CDF of `log_pmf(k, *arguments)` is at least `p`."""
    quantiles, remaining_prob = np.full(p.size, np.nan), p.flatten()

    def subtract_probabilities(indices: Array, k: Array, log_terms: Array) -> Array:
        remainders = remaining_prob[indices] - np.cumsum(np.exp(log_terms), axis=0)
        # If rounding makes the probabilities sum to less than `p`, use the last value with positive probability.
        term_index = np.minimum((remainders > 0).sum(axis=0), (log_terms > -np.inf).sum(axis=0) - 1)
        candidates: Array = k[term_index, np.arange(len(indices))]
        quantiles[indices[term_index >= 0]] = candidates[term_index >= 0]
        remaining_prob[indices] = remainders[-1]
        return remaining_prob[indices] > 0

    scan_series(log_pmf, arguments, (np.broadcast_to(first, p.shape), np.inf), subtract_probabilities)
    return quantiles.reshape(p.shape)


def solve_by_bisection(function: Callable[[Array], Array], target: Array, lower: Array, upper: Array) -> Array:
    """Solve `function(y) = target` for an increasing `function`, between `lower` and `upper`, which may be infinite."""
    low = np.where(np.isfinite(lower), lower, np.minimum(upper, 1) - 1)
    high, step = np.where(np.isfinite(upper), upper, low + 1), 1.0
    for _ in range(_MAX_BRACKET_EXPANSIONS):
        expand_down = np.isinf(lower) & (function(low) >= target)
        expand_up = np.isinf(upper) & (function(high) < target)
        if not (expand_down | expand_up).any():
            break
        step *= 4
        low, high = (
            np.where(expand_up, high, low - step * expand_down),
            np.where(expand_down, low, high + step * expand_up),
        )
    for _ in range(_BISECTION_STEPS):
        midpoint = (low + high) / 2
        is_above_target = function(midpoint) >= target
        low, high = np.where(is_above_target, low, midpoint), np.where(is_above_target, midpoint, high)
    high = np.where(expand_up, np.inf, high)  # a defective distribution has a point mass at infinity
    return np.where((low < 0) & (high >= 0), 0, high)  # there may be a point mass at zero


def integrate_mean(log_density: Callable[[Array], Array], lower: Array, upper: Array, split_point: Array) -> Array:
    """Return the mean of `log_density`, which is normalized between `lower` and `upper`.

    Each side of `split_point` is integrated by double-exponential quadrature.
    """
    with np.errstate(all="ignore"):
        split_point = np.clip(split_point, lower, upper)
        width = np.nan_to_num(np.exp(-log_density(split_point)), nan=1, posinf=1).clip(1e-12, 1e12)
        mass, moment = np.zeros((2, *width.shape))
        for sign, max_distance in ((-1, split_point - lower), (1, upper - split_point)):
            for node in _QUADRATURE_NODES:
                distance = width * math.exp(math.pi / 2 * math.sinh(node))
                contraction = 1 / (1 + distance / max_distance)
                offset = sign * distance * contraction
                weight = np.exp(log_density(split_point + offset)) * distance * contraction**2 * math.cosh(node)
                weight = np.where(np.isfinite(weight), weight, 0)
                mass, moment = mass + weight, moment + weight * offset
        return split_point + moment / mass
