"""The arguments of the public functions that take several fits, by position, by keyword or in a dict."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from types import NoneType
from typing import Any

from frmstan.errors import FrmstanError
from frmstan.validation import reject_unknown_arguments

_OPTION_TYPES = (Number, Iterable, NoneType)  # a keyword with such a value is a misspelled option, not a fit


def collect_fits[T](
    function: Any,
    fits: tuple[object, ...],
    named_fits: Mapping[str, object],
    unwrap_fit: Callable[[str, object], T],
) -> dict[str, T]:
    """Return the arguments `fits` and `named_fits` of `function` by name, each converted by `unwrap_fit`.

    A dict in `fits` supplies names, and other items are numbered.
    """
    pairs: list[tuple[str, object]] = []
    for number, fit in enumerate(fits, 1):
        if isinstance(fit, Mapping):
            pairs += [(str(name), item) for name, item in fit.items()]
        else:
            pairs.append((f"model{number}", fit))
    option_names = [name for name, value in named_fits.items() if isinstance(value, _OPTION_TYPES)]
    reject_unknown_arguments(function.__name__, option_names, list(function.__kwdefaults__ or ()))
    pairs += named_fits.items()
    fits_by_name = {name: unwrap_fit(name, fit) for name, fit in pairs}
    if len(fits_by_name) < max(2, len(pairs)):
        raise FrmstanError(f"{function.__name__}() needs at least two fits, each with a unique name.")
    return fits_by_name
