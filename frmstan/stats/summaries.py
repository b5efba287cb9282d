"""Summary statistics of draws: point estimate, error, quantiles and highest density interval (HDI)."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.stats.chunking import iterate_chunk_slices

DEFAULT_PROBS = (0.025, 0.975)
_MAD_TO_SD = 1.4826


def summarize_draws(
    draws: Array, probs: Sequence[float] = DEFAULT_PROBS, robust: bool = False, hdi: float | None = None
) -> Array:
    """Reduce the leading axis of `draws` to statistics, which form the last axis of the result.

    They are the mean and sd (the median and MAD if `robust`), the quantiles at `probs`, and the bounds of the HDI
    with probability `hdi`, if given. A NaN among a variable's draws makes all of its statistics NaN.
    """
    columns = np.asarray(draws).reshape(len(draws), -1)
    result = np.empty((columns.shape[1], 2 + len(probs) + (0 if hdi is None else 2)))
    with np.errstate(invalid="ignore", divide="ignore"):
        for chunk in iterate_chunk_slices(len(result), len(columns)):
            sorted_draws = np.array(columns[:, chunk].T, dtype=float, order="C")
            sorted_draws.sort()
            statistics = [
                *_compute_location_and_scale(sorted_draws, robust),
                *(_compute_quantile(sorted_draws, prob) for prob in probs),
            ]
            statistics += [] if hdi is None else _compute_hdi(sorted_draws, hdi)
            result[chunk] = np.where(np.isnan(sorted_draws[:, -1]), np.nan, statistics).T
    return result.reshape(*np.shape(draws)[1:], result.shape[1])


def format_statistic_names(probs: Sequence[float] = DEFAULT_PROBS, hdi: float | None = None) -> list[str]:
    """Return the names of the statistics that `summarize_draws` computes for `probs` and `hdi`."""
    hdi_names = [] if hdi is None else [f"l-{100 * hdi:.10g}% HDI", f"u-{100 * hdi:.10g}% HDI"]
    return ["Estimate", "Est.Error", *(f"Q{100 * prob:.10g}" for prob in probs), *hdi_names]


def build_summary_table(
    draws: Array, index: Any = None, probs: object = DEFAULT_PROBS, robust: bool = False, hdi: float | None = None
) -> pd.DataFrame:
    """Return a table with a row for each column of `draws`, labeled by `index`.

    `probs`, `robust` and `hdi` are as in `summarize_draws`. `probs` and `hdi` are user input, and are validated here.
    """
    valid_probs, hdi_prob = validate_probs(probs), None if hdi is None else validate_interval_prob(hdi, "hdi")
    return pd.DataFrame(
        summarize_draws(draws, valid_probs, robust, hdi_prob), index, format_statistic_names(valid_probs, hdi_prob)
    )


def validate_probs(probs: object) -> tuple[float, ...]:
    """Return `probs`, one number or several, as a tuple. Raise `FrmstanError` unless all are in [0, 1]."""
    values: list[Any] = list(probs) if isinstance(probs, Iterable) and not isinstance(probs, str) else [probs]
    if not all(isinstance(prob, Real) and 0 <= float(prob) <= 1 for prob in values):
        raise FrmstanError(f"probs must be numbers from 0 to 1, such as (0.025, 0.975), not {probs!r}.")
    return tuple(map(float, values))


def validate_interval_prob(prob: object, name: str = "prob") -> float:
    """Return `prob`, the argument `name`, as a float. Raise `FrmstanError` unless it is strictly between 0 and 1."""
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise FrmstanError(f"{name} must be a number between 0 and 1, such as 0.95, not {prob!r}.")
    return float(prob)


def compute_interval_probs(prob: object, name: str = "prob") -> tuple[float, float]:
    """Validate `prob`, the argument `name`, and return the quantile levels of the central interval of that mass."""
    tail_prob = (1 - validate_interval_prob(prob, name)) / 2
    return tail_prob, 1 - tail_prob


def compute_kde_bandwidth(values: Array) -> float:
    """Return R's default bandwidth (`bw.nrd0`) for a Gaussian kernel density estimate of `values`."""
    _, sd, lower_quartile, upper_quartile = summarize_draws(values, (0.25, 0.75))
    sd = np.nan_to_num(sd)  # the sd of a single value is NaN
    scale = min(sd, (upper_quartile - lower_quartile) / 1.34) or sd or abs(values[0]) or 1
    return float(0.9 * scale * len(values) ** -0.2)


def _compute_location_and_scale(sorted_draws: Array, robust: bool) -> tuple[Array, Array]:
    """Return the mean and sd of each row of `sorted_draws`, or the median and MAD if `robust`."""
    location = _compute_quantile(sorted_draws, 0.5) if robust else sorted_draws.mean(axis=1)
    deviations = sorted_draws - location[:, None]
    if not robust:
        return location, np.sqrt(np.vecdot(deviations, deviations) / (sorted_draws.shape[1] - 1))
    np.abs(deviations, out=deviations).sort()
    return location, _MAD_TO_SD * _compute_quantile(deviations, 0.5)


def _compute_quantile(sorted_draws: Array, prob: float) -> Array:
    """Return the linearly interpolated quantile at `prob` of each row of `sorted_draws`."""
    index = prob * (sorted_draws.shape[1] - 1)
    lower, upper, fraction = sorted_draws[:, math.floor(index)], sorted_draws[:, math.ceil(index)], index % 1
    return np.where(lower == upper, lower, (1 - fraction) * lower + fraction * upper)


def _compute_hdi(sorted_draws: Array, prob: float) -> list[Array]:
    """Return the bounds of the shortest interval that holds the proportion `prob` of each row of `sorted_draws`."""
    draw_count = sorted_draws.shape[1]
    span = min(math.floor(prob * draw_count), draw_count - 1)
    lower_indices = np.argmin(sorted_draws[:, span:] - sorted_draws[:, : draw_count - span], axis=1)
    rows = np.arange(len(sorted_draws))
    return [sorted_draws[rows, lower_indices], sorted_draws[rows, lower_indices + span]]
