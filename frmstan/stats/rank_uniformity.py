"""A test of the uniformity of ranks, based on their empirical CDF (Säilynoja, Bürkner and Vehtari 2022).

Under uniformity, the number of ranks below each value is binomial. The statistic is the minimum tail probability of
these cumulative counts. Its p-value is the exact probability that any count has a tail probability at most that large.
Ranks are integers from 0 to `value_count - 1`.
"""

import numpy as np
from scipy import stats

from frmstan.ir.expr import Array


def compute_cumulative_counts(ranks: Array, value_count: int) -> Array:
    """Return the number of `ranks` below each of 1, 2, ..., `value_count - 1`."""
    return np.cumsum(np.bincount(ranks, minlength=value_count))[:-1]


def compute_p_value(ranks: Array, value_count: int) -> float:
    """Return the p-value of the hypothesis that `ranks` are uniform on `value_count` values."""
    tail_probs = _compute_tail_probabilities(len(ranks), value_count)
    min_tail_prob = tail_probs[np.arange(value_count - 1), compute_cumulative_counts(ranks, value_count)].min()
    return _compute_exit_probability(tail_probs > min_tail_prob * (1 + 1e-9))


def compute_confidence_band(rank_count: int, value_count: int, alpha: float) -> tuple[Array, Array]:
    """Return simultaneous lower and upper bounds, at level `1 - alpha`, for `compute_cumulative_counts`.

    The bounds are for `rank_count` ranks that are uniform on `value_count` values.
    """
    tail_probs, low, high = _compute_tail_probabilities(rank_count, value_count), alpha / (2 * value_count), alpha
    for _ in range(20):  # bisection of the pointwise level, on the log scale
        midpoint = np.sqrt(low * high)
        low, high = (low, midpoint) if _compute_exit_probability(tail_probs > midpoint) > alpha else (midpoint, high)
    band_mask = tail_probs > low
    return band_mask.argmax(axis=1), rank_count - band_mask[:, ::-1].argmax(axis=1)


def apply_holm_correction(p_values: Array) -> Array:
    """Return `p_values` adjusted by Holm's method, which controls the family-wise error rate under any dependence."""
    sort_order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[sort_order] = np.maximum.accumulate(p_values[sort_order] * np.arange(len(sort_order), 0, -1))
    return np.minimum(adjusted, 1)


def _compute_tail_probabilities(rank_count: int, value_count: int) -> Array:
    """Return the smaller tail probability of each count from 0 to `rank_count` (columns) below each value (rows)."""
    counts = np.arange(rank_count + 1)
    distribution = stats.binom(rank_count, np.arange(1, value_count)[:, None] / value_count)
    return np.minimum(distribution.cdf(counts), distribution.sf(counts - 1))


def _compute_exit_probability(band_mask: Array) -> float:
    """Return the probability that any cumulative count of uniform ranks is outside `band_mask` (values by counts).

    The counts per value are independent Poisson variables conditioned on their total, so each step is a convolution.
    """
    value_count, rank_count = len(band_mask) + 1, band_mask.shape[1] - 1
    counts = np.arange(rank_count + 1)
    increment_pmf = np.trim_zeros(stats.poisson.pmf(counts, rank_count / value_count), "b")
    # The probability that the remaining values bring each cumulative count to `rank_count`.
    remainder_pmfs = stats.poisson.pmf(
        rank_count - counts, rank_count * np.arange(value_count - 1, 0, -1)[:, None] / value_count
    )
    in_band_pmf, exit_probability = (counts == 0).astype(float), 0.0
    for is_in_band, remainder_pmf in zip(band_mask, remainder_pmfs, strict=True):
        count_pmf = np.convolve(in_band_pmf, increment_pmf)[: rank_count + 1]
        exit_probability += count_pmf[~is_in_band] @ remainder_pmf[~is_in_band]
        in_band_pmf = count_pmf * is_in_band
    return min(1.0, float(exit_probability / stats.poisson.pmf(rank_count, rank_count)))
