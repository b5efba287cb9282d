"""Per-level sums, computed as differences of a cumulative sum. Stan's sparse matrix product is several times slower."""

from collections.abc import Callable

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Data, Expr, Size, const, let
from frmstan.ir.functions.arrays import cumulative_sum, take
from frmstan.ir.traversal import derive_name
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.passes.analysis.row_dependence import RowSubset


class SortedRows(RowSubset):
    """All rows of `row_dim`, sorted by their level in `block_set` so that each level is a contiguous segment."""

    def __init__(self, block_set: GroupBlockSet, row_dim: Size) -> None:
        row_levels, name = block_set.index.value, block_set.index.name
        super().__init__(row_dim, np.argsort(row_levels, kind="stable"), "sorted", f"rows, sorted by {name}")
        self._block_set, shape, section = block_set, (block_set.level_dim,), self.section
        # Level j has the sorted rows after boundaries[j], up to and including boundaries[j + 1].
        boundaries = np.searchsorted(row_levels[self.row_indices], np.arange(block_set.level_count + 1)) - 1
        self._previous_row, self._last_row = (
            Data(
                f"{prefix}_{name}",
                indices.clip(0),
                shape=shape,
                kind="index",
                upper=self.subset_dim,
                comment=comment,
                section=section,
            )
            for prefix, indices, comment in (
                ("previous_end", boundaries[:-1], "last row of the preceding level"),
                ("end", boundaries[1:], "last row of each level"),
            )
        )
        # Prepending 0 to the cumulative sum would be simpler, but append_row disables stanc's struct-of-arrays layout.
        mask = 1.0 * ((boundaries[:-1] >= 0) | (boundaries[1:] < 0))
        self._has_previous = Data(
            f"has_previous_{name}", mask, shape=shape, comment="0 for the first level", section=section
        )

    def sum_by_level(self, values: Expr) -> Expr:
        """Sum `values`, a scalar or a vector over the sorted rows, within each level."""
        block_set = self._block_set
        if not values.depends_on_parameters:
            constants = np.broadcast_to(evaluate_constant(values), len(self.row_indices))
            totals = np.bincount(block_set.index.value[self.row_indices], constants, block_set.level_count)
            name = f"sum_{derive_name(values) or 'rows'}_{block_set.index.name}"
            comment = f"{f'sum of {derive_name(values)}' if values.shape else 'number of rows'} in each level"
            return Data(name, totals, shape=(block_set.level_dim,), comment=comment, section=self.section)
        if not values.shape:
            return values * self.sum_by_level(const(1))
        cumulative = let("cumulative", cumulative_sum(values))
        return take(cumulative, self._last_row) - self._has_previous * take(cumulative, self._previous_row)


def make_level_sum_function(block_set: GroupBlockSet, row_dim: Size) -> Callable[[Expr, Expr], Expr]:
    """Return a function that sums `weights * values` within each level of `block_set`.

    Each argument is a scalar or a vector over `row_dim` in the original row order. `weights` must be data.
    """
    sorted_rows = SortedRows(block_set, row_dim)

    def sum_weighted_values(weights: Expr, values: Expr) -> Expr:
        if values.shape:
            return sorted_rows.sum_by_level(sorted_rows.restrict_expr(weights * values))
        return values * sorted_rows.sum_by_level(sorted_rows.restrict_expr(weights))

    return sum_weighted_values
