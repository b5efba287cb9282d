"""Linear algebra for multivariate normal distributions. The NumPy implementations take a leading axis of draws."""

import numpy as np

from frmstan.ir.expr import Array, Function


def _solve_lower(factor: Array, values: Array) -> Array:
    """Solve `factor @ x = values` for a lower triangular `factor` by forward substitution, vectorized over draws."""
    solution = np.array(np.broadcast_to(values, (max(len(factor), len(values)), *values.shape[1:])), dtype=float)
    for k in range(solution.shape[1]):
        solution[:, k] -= np.einsum("sj,sj...->s...", factor[:, k, :k], solution[:, :k])
        solution[:, k] /= factor[:, k, k].reshape(-1, *[1] * (values.ndim - 2))
    return solution


def _solve_upper(factor: Array, values: Array) -> Array:
    """Solve `factor.T @ x = values` for a lower triangular `factor` by back substitution."""
    return _solve_lower(factor.swapaxes(1, 2)[:, ::-1, ::-1], values[:, ::-1])[:, ::-1]


def _add_to_diagonal(matrix: Array, value: Array) -> Array:
    return matrix + value.reshape(len(value), -1, 1) * np.eye(matrix.shape[1])


# Both take a lower triangular factor; the second solves with its transpose.
solve_lower = Function("mdivide_left_tri_low", 2, _solve_lower, shape=lambda factor, values: values.shape)
solve_upper = Function(
    "solve_upper",
    2,
    _solve_upper,
    shape=lambda factor, values: values.shape,
    stan_template="mdivide_right_tri_low({1}', {0})'",
)
add_diag = Function("add_diag", 2, _add_to_diagonal, shape=lambda matrix, value: matrix.shape)
# The results of these two are exactly symmetric, as Stan's Cholesky decomposition requires.
outer_self = Function(
    "outer_self", 1, lambda v: v[:, :, None] * v[:, None], shape=lambda v: v.shape * 2, stan_template="({0} * {0}')"
)
crossprod = Function("crossprod", 1, lambda m: m.swapaxes(1, 2) @ m, shape=lambda m: m.shape[1:] * 2)
