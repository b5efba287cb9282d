"""The user's `transform` argument of a plot."""

from collections.abc import Callable
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array


def apply_transform(transform: Any, values: Array) -> Array:
    """Return the user's `transform` of `values`. Raise `FrmstanError` unless it maps each number to one number."""
    if not callable(transform):
        raise FrmstanError(f"transform must be a function of an array, such as np.exp or np.log1p, not {transform!r}.")
    flat_values = values.ravel()
    results, first_result = _call_transform(transform, flat_values), _call_transform(transform, flat_values[:1])
    if not np.allclose(results[:1], first_result, rtol=1e-6, atol=0, equal_nan=True):
        raise FrmstanError(
            "transform must be elementwise, but its result for one value depends on the others. "
            "Use fixed constants, as in lambda y: (y - 10) / 2."
        )
    return results.reshape(values.shape)


def format_transformed_name(transform: Any, name: str) -> str:
    """Return the axis label of `name` after `transform`, which may be None."""
    if transform is None:
        return name
    function_name = getattr(transform, "__name__", "")
    return f"{function_name}({name})" if function_name.isidentifier() else f"transformed {name}"


def _call_transform(transform: Callable[[Array], Any], values: Array) -> Array:
    """Return `transform` of a copy of the vector `values`, which must have the same shape."""
    message = "transform must take an array and return one number for each element, as np.exp does."
    try:
        with np.errstate(all="ignore"):
            results = np.asarray(transform(values.astype(float)), dtype=float)
    except (TypeError, ValueError) as error:
        raise FrmstanError(f"{message} It raised: {error}") from error
    if results.shape != values.shape:
        raise FrmstanError(message)
    return results
