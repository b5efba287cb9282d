"""The store of all state that is fitted to the training data and reused for new data."""

from collections.abc import Callable, ItemsView, Mapping
from typing import Any

from frmstan.data import state_keys

_CURRENT_REVISION = 2


class TransformState:
    """Factor levels, column means, spline bases and other fitted state, by key.

    Values are NumPy arrays or JSON-serializable, so a fit is saved without pickle.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._values = {state_keys.REVISION: _CURRENT_REVISION, **(saved or {})}

    @property
    def is_first_revision(self) -> bool:
        """Whether frmstan 0.1.0 built the model. The terms of such a fit keep the meaning that they had in 0.1.0."""
        return self.get_or_fit(state_keys.REVISION, lambda: _CURRENT_REVISION) == 1

    def get_or_fit[T](self, key: str, compute: Callable[[], T]) -> T:
        """Return the value stored under `key`, first storing the result of `compute` if there is none."""
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()
