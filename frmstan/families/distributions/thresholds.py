"""The thresholds of an ordinal response, and their lookup for each row."""

from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Expr, Function, get_literal_value, sum_exprs
from frmstan.ir.functions.arrays import take, take_constant
from frmstan.ir.functions.elementwise import fmax, fmin

as_index = Function(
    "position", 1, lambda k: k.astype(np.intp), shape=lambda k: k.shape, kind=lambda k: "index", row_arg_indices=(0,)
)


def take_element(vector: Expr, index: Expr) -> Expr:
    """Return the element of `vector` at the zero-based `index`, which may differ between rows."""
    literal_index = get_literal_value(index)
    return take(vector, as_index(index)) if literal_index is None else take_constant(vector, int(literal_index))


@dataclass(frozen=True)
class Thresholds:
    """The thresholds of an ordinal response. With `thres(gr = )`, each group of rows has a separate set."""

    values: Expr  # the thresholds of all groups, concatenated
    max_count: int  # the largest number of thresholds in a group
    count: Expr  # the number of thresholds in the row's group
    offset: Expr  # the index in `values` at which the row's group starts
    centering_shift: Expr  # the amount that centering the predictors subtracts from the thresholds and from mu
    # Pairs of a covariate and its coefficients, one for each threshold.
    category_specific_terms: tuple[tuple[Expr, Expr], ...] = ()

    @property
    def is_shared_by_rows(self) -> bool:
        """Whether all rows have the same thresholds."""
        return get_literal_value(self.offset) is not None and not self.category_specific_terms

    def get_threshold(self, k: Expr) -> Expr:
        """Return threshold `k` (one-based, clamped to the valid range) minus its category-specific effects."""
        return take_element(self.values, self._get_index(k)) - self.sum_category_effects(k)

    def sum_category_effects(self, k: Expr) -> Expr:
        """Return the sum of the category-specific effects for threshold `k`."""
        return sum_exprs(
            [covariate * take_element(slopes, self._get_index(k)) for covariate, slopes in self.category_specific_terms]
        )

    def _get_index(self, k: Expr) -> Expr:
        """Return the index in `values` of the row's threshold `k` (one-based, clamped to the valid range)."""
        return self.offset + fmin(fmax(k, 1), self.count) - 1
