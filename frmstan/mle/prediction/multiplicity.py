"""Adjustments of two-sided Wald tests and intervals for multiple comparisons."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np

from frmstan.ir.expr import Array
from frmstan.stats.chunking import iterate_chunk_slices

# The name of each method in the notes of a table.
ADJUSTMENT_NAMES = {
    "none": "",
    "tukey": "Tukey's method",
    "dunnettx": "an approximation to Dunnett's method",
    "mvt": "the joint distribution of the statistics",
    "sidak": "Sidak's method",
    "bonferroni": "Bonferroni's method",
    "scheffe": "Scheffe's method",
    "holm": "Holm's method",
    "hochberg": "Hochberg's method",
    "fdr": "the false discovery rate of Benjamini and Hochberg",
    "BY": "the false discovery rate of Benjamini and Yekutieli",
}
COVARIANCE_METHODS = ("mvt", "scheffe")
STEPWISE_METHODS = ("holm", "hochberg", "fdr", "BY")  # these have no intervals of their own, so they use Bonferroni's
_QUADRATURE_GRID, _QUADRATURE_STEP = np.linspace(-9, 9, 181, retstep=True)
_DIRECTION_COUNT, _DIRECTION_BIN_COUNT = 2**15, 2**8
_RANGE_KNOTS = 30 * np.linspace(0, 1, 201) ** 2  # of the spline for Tukey's tail, which is below 1e-190 at the last


class ComparisonFamily:
    """The tests with `df` degrees of freedom that `method` adjusts together.

    `derivatives` has a column for each test. The `COVARIANCE_METHODS` take its cross product as their covariance.
    """

    def __init__(self, method: str, derivatives: Array, df: float = math.inf) -> None:
        count = derivatives.shape[1]
        self._method, self._count, self._df = "none" if count == 1 else method, count, df
        self._get_critical_value = cache(self._compute_critical_value)
        self._compute_tail: Callable[[Array], Array] | None = None  # of the largest absolute statistic
        tukey_tail, sidak_tail = partial(_compute_tukey_tail, count, df), partial(_compute_sidak_tail, count, df)
        if self._method == "tukey":
            self._compute_tail = tukey_tail
        elif self._method == "sidak":
            self._compute_tail = sidak_tail
        elif self._method == "dunnettx":  # the weighted average that R's emmeans uses by default
            self._compute_tail = lambda z: ((count - 1) * tukey_tail(z) + sidak_tail(z)) / count
        elif self._method in COVARIANCE_METHODS:
            factor = _factor_correlations(derivatives)
            projections = _simulate_max_projections(factor) if self._method == "mvt" else np.ones(1)
            self._compute_tail = partial(_compute_radial_tail, len(factor), df, projections)

    def compute_p_values(self, z: Array) -> Array:
        """Return the adjusted p-values of the statistics `z`."""
        p_values, count = 2 * compute_upper_tail(np.abs(z), self._df), self._count
        if self._compute_tail is not None:
            return np.clip(self._compute_tail(np.abs(z)), p_values, 1)
        if self._method not in STEPWISE_METHODS:
            return np.minimum(p_values * (count if self._method == "bonferroni" else 1), 1)
        order, ranks = np.argsort(p_values), np.arange(1, count + 1)
        multipliers = count + 1 - ranks if self._method in ("holm", "hochberg") else count / ranks
        scaled = p_values[order] * multipliers * ((1 / ranks).sum() if self._method == "BY" else 1)
        adjusted = (
            np.maximum.accumulate(scaled) if self._method == "holm" else np.minimum.accumulate(scaled[::-1])[::-1]
        )
        return np.minimum(adjusted, 1)[np.argsort(order)]

    def compute_quantile(self, prob: float) -> float:
        """Return the number of standard errors from an estimate to its simultaneous confidence limit at `prob`."""
        alpha = float(f"{2 * min(prob, 1 - prob):.12g}")  # so that both limits share a cache entry
        return math.copysign(self._get_critical_value(alpha), prob - 0.5) if alpha < 1 else 0

    def _compute_critical_value(self, alpha: float) -> float:
        """Return the absolute statistic whose adjusted p-value is `alpha`."""
        from scipy.optimize import brentq

        compute_tail = self._compute_tail
        upper = compute_upper_quantile(alpha / 2 / (1 if self._method == "none" else self._count), self._df)
        if compute_tail is None:
            return upper
        while compute_tail(np.array([upper]))[0] > alpha:
            upper *= 2
        return float(brentq(lambda z: compute_tail(np.array([z]))[0] - alpha, 0, upper, xtol=1e-10))


def compute_upper_tail(z: Array, df: float) -> Array:
    """Return the probability that a t variable with `df` degrees of freedom, which may be infinite, exceeds `z`."""
    from scipy.special import stdtr

    return stdtr(df, -z)


def compute_upper_quantile(prob: float, df: float) -> float:
    """Return the value whose `compute_upper_tail` for `df` is `prob`."""
    from scipy.special import stdtrit

    return -float(stdtrit(df, prob))


def _compute_sidak_tail(count: int, df: float, z: Array) -> Array:
    """Return the probability that one of `count` independent t variables with `df` exceeds `z` in absolute value."""
    with np.errstate(divide="ignore"):
        return -np.expm1(count * np.log1p(-2 * compute_upper_tail(z, df)))


def _compute_tukey_tail(pair_count: int, df: float, z: Array) -> Array:
    """Return `_compute_range_tail` for `pair_count` and `z`, integrated over an sd with `df` degrees of freedom."""
    if math.isinf(df):
        return _compute_range_tail(pair_count, z)
    spread = 1 / math.sqrt(2 * df)  # of the log of the estimated sd
    log_sds = np.arange(-30 / df - 8 * spread, 8 * spread, min(0.1, spread / 2))
    weights = np.exp(df * (log_sds - np.expm1(2 * log_sds) / 2))
    compute_log_tail, result = _interpolate_log_range_tail(pair_count), np.empty(len(z))
    for chunk in iterate_chunk_slices(len(z), len(log_sds)):
        scaled_z = np.minimum(z[chunk, None] * np.exp(log_sds), _RANGE_KNOTS[-1])
        result[chunk] = np.exp(compute_log_tail(scaled_z)) @ weights
    return result / weights.sum()


@lru_cache
def _interpolate_log_range_tail(pair_count: int) -> Callable[[Array], Array]:
    """Return a spline through the log of `_compute_range_tail` for `pair_count`."""
    from scipy.interpolate import CubicSpline

    spline: Callable[[Array], Array] = CubicSpline(_RANGE_KNOTS, np.log(_compute_range_tail(pair_count, _RANGE_KNOTS)))
    return spline


def _compute_range_tail(pair_count: int, z: Array) -> Array:
    """Return the probability that one of all `pair_count` standardized differences of some means exceeds `z` in size.

    This is the tail of the range of independent normal variables, which is integrated over their maximum.
    """
    from scipy.special import ndtr

    mean_count, result = (1 + math.sqrt(1 + 8 * pair_count)) / 2, np.empty(len(z))
    for chunk in iterate_chunk_slices(len(z), len(_QUADRATURE_GRID)):
        width = math.sqrt(2) * z[chunk, None]
        maximum = _QUADRATURE_GRID + width / 2
        cdf = ndtr(maximum)
        with np.errstate(divide="ignore"):
            exceedance = -np.expm1((mean_count - 1) * np.log1p(-np.minimum(ndtr(maximum - width) / cdf, 1)))
        result[chunk] = (np.exp(-0.5 * maximum**2) * cdf ** (mean_count - 1) * exceedance).sum(axis=1)
    return result * mean_count * _QUADRATURE_STEP / math.sqrt(2 * math.pi)


def _factor_correlations(derivatives: Array) -> Array:
    """Return a matrix of full row rank whose cross product is the correlation matrix that `derivatives` imply."""
    _, singular_values, vectors = np.linalg.svd(derivatives / np.linalg.norm(derivatives, axis=0), full_matrices=False)
    # The threshold is above the error of the finite differences.
    return (singular_values[:, None] * vectors)[singular_values > 1e-4 * singular_values[0]]


def _simulate_max_projections(factor: Array) -> Array:
    """Return equally likely values of the largest absolute projection of a random direction on `factor`'s columns."""
    rng, maxima = np.random.default_rng(0), np.empty(_DIRECTION_COUNT)
    for chunk in iterate_chunk_slices(_DIRECTION_COUNT, factor.shape[1]):
        directions = rng.standard_normal((len(factor), chunk.stop - chunk.start))
        maxima[chunk] = np.abs(factor.T @ directions).max(axis=0) / np.linalg.norm(directions, axis=0)
    return np.sort(maxima).reshape(_DIRECTION_BIN_COUNT, -1).mean(axis=1)


def _compute_radial_tail(rank: int, df: float, projections: Array, z: Array) -> Array:
    """Return the probability that the norm of a t vector with `df`, times one of `projections`, exceeds `z`.

    The vector has `rank` elements. Its norm is integrated exactly, so only its direction needs simulation.
    """
    from scipy.special import chdtrc, fdtrc

    squared_norms = np.square(z[:, None] / projections)
    return (chdtrc(rank, squared_norms) if math.isinf(df) else fdtrc(rank, df, squared_norms / rank)).mean(axis=1)
