"""Structured correlation matrices and their Cholesky factors. NumPy implementations take a leading axis of draws."""

import math

import numpy as np

from frmstan.ir.constraints.bounds import flatten_draws, unflatten_draws
from frmstan.ir.expr import Array, Data, Expr, Function, Operand, Size, as_expr, get_concrete_shape, get_dim_size, let
from frmstan.ir.functions.arrays import concatenate, matmul, take, transpose
from frmstan.ir.functions.elementwise import exp, fmax, lgamma, log, log1p, sqrt, square
from frmstan.ir.functions.linalg import solve_lower

_QUADRATURE_NODE_COUNT = 96  # gives the Matérn correlation to about 1e-10

to_matrix = Function(
    "to_matrix",
    3,
    lambda values, rows, columns: unflatten_draws(values, (rows[0], columns[0])),
    shape=lambda values, rows, columns: tuple(dim if isinstance(dim, Size) else dim.value for dim in (rows, columns)),
)
to_vector = Function("to_vector", 1, flatten_draws, shape=lambda matrix: (math.prod(get_concrete_shape(matrix)),))
_outer = Function(
    "outer",
    2,
    lambda a, b: a[:, :, None] * b[:, None],
    shape=lambda a, b: (*a.shape, *b.shape),
    stan_template="({0} * {1}')",
)
solve_lower_right = Function(
    "mdivide_right_tri_low", 2, lambda rows, factor: rows @ np.linalg.inv(factor), shape=lambda rows, _: rows.shape
)
rows_dot_self = Function("rows_dot_self", 1, lambda m: np.square(m).sum(axis=2), shape=lambda m: m.shape[:1])


def scale_effects(standardized: Expr, scale: Expr) -> Expr:
    """Multiply `standardized` effects, one row per level, by `scale`: an sd, or a factor of their covariance matrix."""
    return matmul(standardized, transpose(scale)) if scale.shape else scale * standardized


def standardize_effects(effects: Expr, scale: Expr) -> Expr:
    """Apply the inverse of `scale_effects` to `effects`. A matrix `scale` must be lower triangular."""
    return transpose(solve_lower(scale, transpose(effects))) if scale.shape else effects / scale


def std_multi_t_log_density(df: Expr, size: Operand, squared_norm: Expr) -> Expr:
    """Return the standard multivariate t log density, with `df`, at a vector of `size` elements and `squared_norm`."""
    constant = lgamma((df + size) / 2) - lgamma(df / 2) - 0.5 * log(math.pi * df) * size
    return constant - (df + size) / 2 * log1p(squared_norm / df)


def build_patterned_matrix(first: Operand, others: Expr, pattern: Array, name: str, comment: str, section: str) -> Expr:
    """Build a matrix that has `first` where `pattern` is 0, and the k-th element of `others` where it is k.

    `name`, `comment` and `section` describe the index array that stores `pattern`.
    """
    values = concatenate([as_expr(first), others])
    indices = Data(name, pattern.ravel("F"), shape=(pattern.size,), kind="index", comment=comment, section=section)
    return to_matrix(take(values, indices), *pattern.shape)


def _compute_markov_cholesky(adjacent_correlations: Array) -> Array:
    """Return the Cholesky factor of a Markov chain's correlation matrix, from its `adjacent_correlations`."""
    size = adjacent_correlations.shape[1] + 1
    factor = np.zeros((len(adjacent_correlations), size, size))
    factor[:, 0, 0] = 1
    for i, correlation in enumerate(adjacent_correlations.T, 1):
        factor[:, i, :i] = correlation[:, None] * factor[:, i - 1, :i]
        factor[:, i, i] = np.sqrt(1 - correlation**2)
    return factor


def _run_durbin_levinson(values: Array, is_partial: bool) -> Array:
    """Convert `values` from partial autocorrelations to autocorrelations if `is_partial`, otherwise the reverse."""
    pacf, acf, weights, variance = values.copy(), values.copy(), values[:, :0], np.ones(len(values))
    for k in range(values.shape[1]):
        predicted = (weights[:, ::-1] * acf[:, :k]).sum(axis=1)
        if is_partial:
            acf[:, k] = predicted + pacf[:, k] * variance
        else:
            pacf[:, k] = (acf[:, k] - predicted) / variance
        weights = np.column_stack([weights - pacf[:, k, None] * weights[:, ::-1], pacf[:, k]])
        variance = variance * (1 - pacf[:, k] ** 2)
    return acf if is_partial else pacf


markov_cholesky = Function(
    "markov_cholesky",
    1,
    _compute_markov_cholesky,
    shape=lambda adjacent_correlations: (get_dim_size(adjacent_correlations.shape[0]) + 1,) * 2,
)
autocorrelations = Function(
    "autocorrelations", 1, lambda pacf: _run_durbin_levinson(pacf, True), shape=lambda v: v.shape
)
partial_autocorrelations = Function(
    "partial_autocorrelations", 1, lambda acf: _run_durbin_levinson(acf, False), shape=lambda v: v.shape
)


def matern_correlation(distances: Expr, min_distance: Expr, smoothness: Expr, section: str) -> Expr:
    """Build the Matérn correlation at positive `distances`, in units of the range, whose minimum is `min_distance`.

    Stan has no Bessel function of real order, so this computes the mean of exp(-d^2 / 4u) over
    u ~ gamma(`smoothness`, 1) by the trapezoid rule in log u, which converges geometrically.
    """
    grid = np.linspace(0, 1, _QUADRATURE_NODE_COUNT)
    unit_nodes = Data(
        "nodes", grid, shape=(_QUADRATURE_NODE_COUNT,), comment="evenly spaced from 0 to 1", section=section
    )
    gamma_tail_cutoff = log(smoothness) - 30 / smoothness - 8 / sqrt(smoothness)
    start = let(
        "log_u_start",
        fmax(2 * log(min_distance) - math.log(160), gamma_tail_cutoff),
        "the integrand is negligible below this",
        section,
    )
    width = let("log_u_width", log(smoothness + 8 * sqrt(smoothness) + 30) - start, "", section)
    log_u = let("log_u", start + width * unit_nodes, "a Matern kernel is a gamma mixture of Gaussian ones", section)
    weights = exp(smoothness * log_u - exp(log_u) - lgamma(smoothness)) * (width / (_QUADRATURE_NODE_COUNT - 1))
    return matmul(exp(_outer(-0.25 * square(distances), exp(-log_u))), weights)
