"""bayestestR's indices of an effect: the probability of direction, and the region of practical equivalence (ROPE)."""

import math
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.estimates.estimates import Estimates
from frmstan.ir.expr import Array


def compute_direction_probabilities(estimates: Estimates, null: object = None) -> Array:
    """Return the probability that each of `estimates` is on its more probable side of `null`, or of its null value."""
    if null is None:
        null = estimates.reported_null_value
    if not isinstance(null, Real) or not math.isfinite(null):
        raise FrmstanError(f"null must be the value of no effect, such as 0, not {null!r}.")
    probabilities = _compute_region_probabilities(estimates, np.full((len(estimates.labels), 2), float(null)), 1)
    return np.maximum(probabilities[0], probabilities[2])


def tabulate_rope(estimates: Estimates, bounds: Array, ci: object) -> pd.DataFrame:
    """Return the proportion of the central interval `ci` of each of `estimates` that is within its row of `bounds`."""
    if not isinstance(ci, Real) or not 0 < float(ci) <= 1:
        raise FrmstanError(f"ci must be a number above 0 and at most 1, such as 0.95, not {ci!r}.")
    bounds = np.broadcast_to(bounds, (len(estimates.labels), 2))
    proportions = _compute_region_probabilities(estimates, bounds, float(ci))[1]
    proportions[np.isnan(bounds[:, 0])] = np.nan
    columns = {"CI": float(ci), "ROPE_low": bounds[:, 0], "ROPE_high": bounds[:, 1], "ROPE_Percentage": proportions}
    return pd.DataFrame(columns)


def validate_rope_range(bounds: Any) -> Array:
    """Return the user's ROPE `bounds` as an array. Raise an error unless they are two increasing numbers."""
    values = list(bounds) if isinstance(bounds, list | tuple) or np.ndim(bounds) == 1 else []
    if len(values) != 2 or not all(isinstance(value, Real) for value in values) or not values[0] < values[1]:
        raise FrmstanError(f"range must be a lower and an upper bound, such as (-0.1, 0.1), not {bounds!r}.")
    return np.array(values, dtype=float)


def _compute_region_probabilities(estimates: Estimates, bounds: Array, ci: float) -> Array:
    """Return `Inference.compute_region_probabilities` of `estimates` for `ci`, and `bounds` on the reported scale."""
    if estimates.link is not None and not estimates.is_link_scale:
        if estimates.link != "log":
            raise FrmstanError(f"These estimates are back-transformed from the {estimates.link} scale. Call regrid().")
        with np.errstate(divide="ignore"):
            bounds = np.log(np.maximum(bounds, 0))
    blocks, offset = [np.empty((3, 0))], 0
    for values in estimates.iterate_value_blocks():
        lower, upper = bounds[offset : (offset := offset + values.shape[1])].T
        blocks.append(estimates.inference.compute_region_probabilities(values, lower, upper, ci))
    return np.hstack(blocks)
