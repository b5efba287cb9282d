"""Batches of small weighted least-squares fits, which give starting points for mode searches and optimization."""

import numpy as np

from frmstan.ir.expr import Array

_RIDGE = 1e-13  # relative to the diagonal
_BACKGROUND_WEIGHT = 1e-8  # of the rows outside a random subset


def solve_normal_equations(gram: Array, right_side: Array) -> Array:
    """Solve batches of `gram @ x = right_side`, with a ridge that is negligible unless the columns are collinear."""
    diagonal = gram.diagonal(0, -2, -1)
    scales = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scaled = np.nan_to_num(gram / scales[..., None] / scales[..., None, :]) + _RIDGE * np.eye(gram.shape[-1])
    return np.linalg.solve(scaled, (right_side / scales)[..., None])[..., 0] / scales


def fit_weighted_least_squares(design: Array, target: Array, weights: Array) -> tuple[Array, Array]:
    """Regress `target` on `design`, and return a row of coefficients and a row of residuals for each row of `weights`.

    The ridge shrinks toward the unweighted fit, which therefore determines the coefficients that `weights` do not.
    """
    unweighted_coefficients = solve_normal_equations(design.T @ design, target @ design)
    weighted = design.T * weights[:, None, :]
    coefficients = unweighted_coefficients + solve_normal_equations(
        weighted @ design, weighted @ (target - design @ unweighted_coefficients)
    )
    return coefficients, target - coefficients @ design.T


def fit_random_subsets(design: Array, target: Array, fit_count: int, rng: np.random.Generator) -> Array:
    """Return the residuals of `fit_count` regressions of `target` on `design`, each fitted to a random subset of rows.

    A subset is drawn with replacement, and has as many rows as `design` has columns.
    """
    row_count, column_count = design.shape
    weights = np.full((fit_count, row_count), _BACKGROUND_WEIGHT)
    np.put_along_axis(weights, rng.integers(row_count, size=(fit_count, column_count)), 1, axis=1)
    return fit_weighted_least_squares(design, target, weights)[1]
