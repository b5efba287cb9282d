"""Pools the levels of a grouping factor that have the same design, which is their R factor.

Such levels' reduced residuals have the same covariance `V`, so an orthogonal transformation across the levels preserves
the sum of `e' V^-1 e`. The result is a smaller number of *pooled levels*, which have the same likelihood.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from frmstan.ir.expr import Array
from frmstan.passes.analysis.level_qr import RANK_TOLERANCE

_SIGNIFICANT_DIGITS = 12  # values that agree to this many digits differ only by the order in which rows were summed


def label_projections(projections: Array, norms: Array, labels: Array) -> Array:
    """Split the classes in `labels` so that the matrices in `projections` are equal within each, up to rounding.

    `norms` has the norm of each column before the projection. The result numbers the classes from 0.
    """
    scales = np.where(norms > 0, norms, 1)
    keys = np.column_stack([(projections / scales[:, None]).reshape(len(scales), -1), np.log(scales)])
    for key in (keys.round(_SIGNIFICANT_DIGITS) + 0.0).T:  # adding 0 converts -0 to 0
        labels = pd.factorize(labels * len(labels) + pd.factorize(key)[0])[0]
    return labels


@dataclass(frozen=True)
class PooledLevels:
    """The scaled mean of each *cell* of levels, followed by the deviations from those means, reduced to their rank.

    The levels of a cell have the same design, and the same loadings on any effects that have no column in `matrices`.
    Those effects therefore enter only the means.
    """

    matrices: Array  # `Q' [X y]` of each pooled level
    design_index: Array  # of each pooled level
    cell_index: Array  # of each original level
    representatives: Array  # an original level for each cell
    cell_weights: Array  # the square root of the number of levels in each cell

    @classmethod
    def from_levels(cls, matrices: Array, norms: Array, design_index: Array, cell_index: Array) -> PooledLevels:
        """Pool levels, given each one's `matrices` `Q' [X y]`, column `norms` of `[X y]`, design and cell."""
        _, representatives, counts = np.unique(cell_index, return_index=True, return_counts=True)
        # Subtracting a member of the cell first keeps a large mean out of the sums.
        deviations = matrices - matrices[representatives[cell_index]]
        offsets = np.zeros((len(counts), *matrices.shape[1:]))
        np.add.at(offsets, cell_index, deviations)
        offsets /= counts[:, None, None]
        deviations -= offsets[cell_index]
        weights = np.sqrt(counts)
        pooled = [(matrices[representatives] + offsets) * weights[:, None, None]]
        designs = [design_index[representatives]]
        shared_levels = np.flatnonzero(counts[cell_index] > 1)
        for design, positions in pd.Series(shared_levels).groupby(design_index[shared_levels]).indices.items():
            levels = shared_levels[positions]
            pooled.append(_reduce_to_rank(deviations[levels], np.linalg.norm(norms[levels], axis=0)))
            designs.append(np.full(len(pooled[-1]), design))
        return cls(np.concatenate(pooled), np.concatenate(designs), cell_index, representatives, weights)

    @property
    def count(self) -> int:
        """The number of pooled levels."""
        return len(self.matrices)

    def expand_cells(self, values: Array) -> Array:
        """Return the pooled levels' values of a loading that has `values` at the `representatives`."""
        result = np.zeros((self.count, *values.shape[1:]))
        result[: len(values)] = (values.T * self.cell_weights).T
        return result


def _reduce_to_rank(matrices: Array, norms: Array) -> Array:
    """Return the fewest matrices whose entries have the same cross-products as those of `matrices`.

    `norms` has the scale of each column, relative to which rounding error is measured.
    """
    scales = np.where(norms > 0, norms, 1)
    _, singular_values, directions = np.linalg.svd((matrices / scales).reshape(len(matrices), -1), full_matrices=False)
    rows = (singular_values[:, None] * directions)[singular_values > RANK_TOLERANCE]
    return np.asarray(rows.reshape(len(rows), *matrices.shape[1:]) * scales)
