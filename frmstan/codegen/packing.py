"""The layout in which a Stan function returns several results at once.

stanli has no tuples, and an array of vectors disables stanc's struct-of-arrays layout, so the results are assigned to
the columns of a matrix. A scalar is the first element of its column: a vector of terms would cost more to sum.
"""

import itertools
from collections.abc import Sequence

from frmstan.ir.expr import Expr, Function, Let, Shape, get_dim_size
from frmstan.ir.functions.arrays import column, matrix_entry, take_constant

_select_columns = Function(
    "select_columns",
    3,
    shape=lambda matrix, first, last: (matrix.shape[0], last.value - first.value + 1),
    stan_template="{0}[:, {1}:{2}]",
)


class PackedResults:
    """A matrix of `results`, which are scalars or have the same number of rows, or a vector if all are scalars."""

    symbol: Expr  # the caller's variable that holds it

    def __init__(self, results: Sequence[Let]) -> None:
        self.results = list(results)
        offsets = [0, *itertools.accumulate(get_dim_size((*result.shape, 1, 1)[1]) for result in results)]
        self._ranges = dict(zip(results, itertools.pairwise(offsets), strict=True))
        self.shape: Shape = (*max((result.shape[:1] for result in results), key=len), offsets[-1])

    def select_result(self, result: Let) -> Expr:
        """Return the part of `symbol` that holds `result`."""
        start, stop = self._ranges[result]
        if len(self.shape) == 1:
            return take_constant(self.symbol, start)
        if not result.shape:
            return matrix_entry(self.symbol, 0, start)
        return column(self.symbol, start) if len(result.shape) == 1 else self.select_columns(start, stop)

    def select_columns(self, start: int, stop: int) -> Expr:
        """Return the columns of `symbol` from the zero-based `start` up to `stop`."""
        return _select_columns(self.symbol, start + 1, stop)

    def format_index(self, result: Let) -> str:
        """Return the Stan index of the part that holds `result`, such as `[:, 2]`."""
        start, stop = self._ranges[result]
        if len(self.shape) == 1:
            return f"[{stop}]"
        return (f"[1, {stop}]", f"[:, {stop}]", f"[:, {start + 1}:{stop}]")[len(result.shape)]

    def describe_layout(self) -> str:
        """Return a comment that lists the results in order."""
        names = (
            f"{result.name} (row 1)" if len(self.shape) > 1 and not result.shape else result.name
            for result in self.results
        )
        return f"{'columns' if len(self.shape) > 1 else 'elements'}: {', '.join(names)}"
