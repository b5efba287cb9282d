"""QR decompositions of the rows of each level of a grouping factor, computed for all levels at once."""

from collections.abc import Sequence

import numpy as np

from frmstan.ir.expr import Array
from frmstan.passes.analysis.linear_structure import GroupBlockSet

RANK_TOLERANCE = 1e-13  # a projected column below this fraction of its original norm is rounding error


def compute_level_norms(block_set: GroupBlockSet, matrix: Array) -> Array:
    """Return the norm of each column of `matrix` within each level of `block_set`."""
    return np.sqrt(block_set.sum_by_level(matrix**2))


def project_out(block_set: GroupBlockSet, directions: Sequence[Array], matrix: Array) -> Array:
    """Orthogonalize the columns of `matrix` in place against `directions`, within each level of `block_set`.

    Return the projection coefficients as an array of levels by directions by columns.
    """
    projections = np.zeros((block_set.level_count, len(directions), matrix.shape[1]))
    for direction_index, direction in enumerate(directions):
        for column_index, column in enumerate(matrix.T):
            for _ in range(2):  # the second iteration removes the rounding error of the first
                projection = block_set.sum_by_level(direction * column)
                column -= direction * projection[block_set.index.value]
                projections[:, direction_index, column_index] += projection
    return projections


def compute_qr_by_level(
    block_set: GroupBlockSet, covariates: Array, original_norms: Array | None = None
) -> tuple[list[Array], Array]:
    """Return the columns of Q and the R factors of each level's `covariates`, which are overwritten.

    A level of `block_set` whose covariates are rank deficient gets zero columns in Q. If `covariates` are the result of
    a projection, `original_norms` must be their `compute_level_norms` before it.
    """
    column_count = covariates.shape[1]
    if original_norms is None:
        original_norms = compute_level_norms(block_set, covariates)
    q_columns, r_factors = [], np.zeros((block_set.level_count, column_count, column_count))
    for i in range(column_count):
        norms = compute_level_norms(block_set, covariates[:, i])
        is_independent = norms > RANK_TOLERANCE * original_norms[:, i]
        inverse_norms = np.divide(1, norms, out=np.zeros_like(norms), where=is_independent)
        q_columns.append(covariates[:, i] * inverse_norms[block_set.index.value])
        r_factors[:, [i], i:] = project_out(block_set, q_columns[i:], covariates[:, i:])
    return q_columns, r_factors
