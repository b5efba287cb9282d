"""Options shared by the prediction methods, and their validation."""

from collections.abc import Collection, Sequence
from typing import TypedDict

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.validation import validate_choice, validate_integer


class PredictionOptions(TypedDict, total=False):
    """The keyword arguments that every prediction method accepts."""

    resp: str | Sequence[str] | None
    nlpar: str | None
    ndraws: int | None
    draw_ids: object
    allow_new_levels: bool
    sample_new_levels: str
    incl_autocor: bool
    seed: int | np.random.Generator | None


def select_draws(total_draws: int, ndraws: object, draw_ids: object) -> slice | Array:
    """Return an index into `total_draws` draws that selects either `draw_ids` or `ndraws` evenly spaced draws.

    Even spacing gives every method the same draws, and minimizes their autocorrelation.
    """
    if draw_ids is None:
        count = total_draws if ndraws is None else validate_integer("ndraws", ndraws, 1, total_draws)
        return slice(None) if count == total_draws else np.arange(count) * total_draws // count
    if ndraws is not None:
        raise FrmstanError("Pass either ndraws or draw_ids, not both.")
    ids = np.atleast_1d(np.asarray(draw_ids))
    if ids.ndim > 1 or ids.dtype.kind not in "iu" or not ids.size or ids.min() < 0 or ids.max() >= total_draws:
        raise FrmstanError(
            f"draw_ids must be integers from 0 to {total_draws - 1}. They index the draws of all chains combined."
        )
    return ids


def select_responses(valid_names: Collection[str], resp: object) -> list[str]:
    """Return the distinct response names in `resp`, or all of `valid_names` if `resp` is None."""
    names = valid_names if resp is None else resp if isinstance(resp, list | tuple) and resp else [resp]
    return list(dict.fromkeys(validate_choice("resp", name, valid_names) for name in names))
