"""A fast screen for variables that fail the convergence criteria, which avoids ranking the draws of all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Array
from frmstan.stats import convergence

MAX_RHAT, MIN_ESS = 1.01, 400
_BATCHES_PER_HALF_CHAIN = 20
_MIN_BATCH_LENGTH = 10
_SAFETY_FACTOR = 2  # for the error of the approximations
_CHUNK_SIZE = 50  # variables per call of `measure`
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True)
class ScreeningResult:
    """R-hat and the minimum of bulk and tail ESS for the variables at `indices`. NaN means undefined."""

    indices: Array
    rhats: Array
    ess_values: Array

    @property
    def max_rhat(self) -> float:
        return float(np.nan_to_num(self.rhats, nan=np.inf, posinf=np.inf).max(initial=1))

    @property
    def min_ess(self) -> float:
        return float(np.nan_to_num(self.ess_values, nan=0).min(initial=np.inf))

    def is_poor(self, weight: float = 1) -> bool:
        """Return whether the criteria fail even at half of `weight`, so that the chains may be in different modes."""
        return not self.is_acceptable(weight / 2)

    def is_acceptable(self, weight: float = 1) -> bool:
        """Return whether the criteria hold for draws that make up the proportion `weight` of a posterior."""
        return (self.max_rhat - 1) * weight <= MAX_RHAT - 1 + 1e-15 and self.min_ess >= MIN_ESS * weight


def score_variables(chains: Array) -> Array:
    """Return a score for each variable of `chains` (variables, chains, draws). Below 1, it safely meets the criteria.

    The score approximates R-hat and ESS by batch means of coarse ranks of the draws and of their distances from the
    median, and of the indicators of both tails. It is infinite for a variable with tied quantiles.
    """
    variable_count, chain_count, chain_length = chains.shape
    batch_length = chain_length // (2 * _BATCHES_PER_HALF_CHAIN)
    if batch_length < _MIN_BATCH_LENGTH:
        return np.full(variable_count, 2.0)
    with np.errstate(all="ignore"):
        # Single precision halves the time of sorting. A variable that it cannot resolve has tied quantiles.
        chains = chains[:, :, : 2 * _BATCHES_PER_HALF_CHAIN * batch_length].astype(np.float32)
        ranks, quantiles = _compute_coarse_ranks(chains)
        distances = np.abs(chains - quantiles[len(_QUANTILES) // 2])
        distance_ranks, distance_quantiles = _compute_coarse_ranks(distances)
        is_resolved = (np.diff([quantiles, distance_quantiles], axis=1) > 0).all(axis=(0, 1)).ravel()
        series = np.stack([ranks, distance_ranks, ranks == 0, ranks == len(_QUANTILES)], dtype=np.float32)
        means = series.reshape(-1, batch_length) @ np.full(batch_length, 1 / batch_length, np.float32)
        means, draws = (values.reshape(len(series), variable_count, -1) for values in (means, series))
        variance = np.vecdot(draws, draws) / draws.shape[2] - means.mean(axis=2) ** 2
        inverse_ess = means.var(axis=2, ddof=1) / variance / means.shape[2]
        half_chain_means = means.reshape(len(series), variable_count, 2 * chain_count, -1).mean(axis=3)
        excess_rhat = (half_chain_means.var(axis=2, ddof=1) / variance - 2 / chain_length) / 2
        scores = _SAFETY_FACTOR * np.maximum(MIN_ESS * inverse_ess, excess_rhat / (MAX_RHAT - 1)).max(axis=0)
    return np.where(is_resolved & ~np.isnan(scores), scores, np.inf)


def _compute_coarse_ranks(chains: Array) -> tuple[Array, Array]:
    """Return the number of `_QUANTILES` below each draw in `chains`, and those quantiles along a new first axis."""
    quantiles = np.array(convergence.compute_quantiles(chains, *_QUANTILES), chains.dtype)[:, :, None, None]
    ranks = np.zeros(chains.shape, np.int8)
    for quantile in quantiles:
        ranks += (chains > quantile).view(np.int8)
    return ranks, quantiles


def measure_flagged_variables(scores: Array, measure: Callable[[Array], Array]) -> ScreeningResult:
    """Measure the variables whose `scores` are above 1, highest first, until some fail or none remains.

    `measure` takes indices of variables, and returns a row of R-hat, bulk ESS and tail ESS for each.
    """
    flagged_indices = np.argsort(-scores, kind="stable")[: np.sum(scores > 1)]
    result = ScreeningResult(flagged_indices[:0], np.empty(0), np.empty(0))
    for start in range(0, len(flagged_indices), _CHUNK_SIZE):
        diagnostics = measure(flagged_indices[start : start + _CHUNK_SIZE])
        rhats, sample_sizes = np.append(result.rhats, diagnostics[:, 0]), diagnostics[:, 1:].min(axis=1)
        result = ScreeningResult(flagged_indices[: len(rhats)], rhats, np.append(result.ess_values, sample_sizes))
        if not result.is_acceptable():
            break
    return result
