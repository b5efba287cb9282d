"""The per-row score and curvature of a log density, for the working model and for `mle()`."""

from collections.abc import Sequence

from frmstan.ir.derivatives import build_derivative
from frmstan.ir.expr import Expr


class RowDerivatives:
    """The derivatives of the elementwise `log_density` with respect to `inputs`, each built once and on demand."""

    def __init__(self, log_density: Expr, inputs: Sequence[Expr]) -> None:
        self._inputs = inputs
        self._derivatives: dict[tuple[int, ...], Expr] = {(): log_density}

    def get_score(self, index: int) -> Expr:
        """Return the first derivative with respect to `inputs[index]`."""
        return self._differentiate((index,))

    def get_curvature(self, first_index: int, second_index: int) -> Expr:
        """Return the second derivative with respect to `inputs[first_index]` and `inputs[second_index]`."""
        return self._differentiate((min(first_index, second_index), max(first_index, second_index)))

    def _differentiate(self, indices: tuple[int, ...]) -> Expr:
        """Return the cached derivative with respect to the inputs at `indices`, in that order."""
        if indices not in self._derivatives:
            self._derivatives[indices] = build_derivative(self._differentiate(indices[:-1]), self._inputs[indices[-1]])
        return self._derivatives[indices]
