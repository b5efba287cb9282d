"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry 2024), vectorized over observations.

Arrays are observations by draws. ArviZ has the same method, but loops over observations and uses one tail length.
"""

import math
from typing import NamedTuple

import numpy as np

from frmstan.ir.expr import Array
from frmstan.stats.chunking import iterate_chunk_slices
from frmstan.stats.convergence import ess_mean

_MIN_TAIL_LENGTH = 5
_PRIOR_SHAPE, _PRIOR_COUNT = 0.5, 10  # a weak prior on k, which regularizes the estimate from a short tail


class LooEstimate(NamedTuple):
    """The log predictive density of one left-out observation, with its diagnostics."""

    elpd: float
    mcse: float
    pareto_k: float
    n_eff: float
    r_eff: float


def compute_pareto_k_threshold(ndraws: int) -> float:
    """Return the largest Pareto k for which importance sampling with `ndraws` draws is reliable."""
    return min(1 - 1 / math.log10(max(ndraws, 2)), 0.7)


def compute_relative_efficiency(log_lik: Array, chain_count: int) -> Array:
    """Return the ESS of each row of `exp(log_lik)` divided by the number of draws, or 1 where the ESS is undefined.

    Each row consists of `chain_count` consecutive chains.
    """
    observation_count, ndraws = log_lik.shape
    chain_length = ndraws // chain_count
    ess = np.empty(observation_count)
    for chunk in iterate_chunk_slices(observation_count, ndraws):
        likelihoods = np.exp(log_lik[chunk] - log_lik[chunk].max(axis=1, keepdims=True))
        ess[chunk] = ess_mean(likelihoods.reshape(-1, chain_count, chain_length))
    return np.nan_to_num(ess / ndraws, nan=1.0)


def compute_log_weights(log_ratios: Array, r_eff: Array | float = 1.0) -> tuple[Array, Array]:
    """Return the smoothed, normalized log weights and the Pareto k of each row of `log_ratios`.

    `r_eff` is the relative efficiency of each row, which sets its tail length.
    """
    sort_order = np.argsort(log_ratios, axis=1)
    sorted_log_ratios = np.take_along_axis(log_ratios, sort_order, axis=1)
    sorted_log_ratios -= sorted_log_ratios[:, -1:].copy()
    tails, pareto_k = smooth_tails(sorted_log_ratios, r_eff)
    sorted_log_ratios[:, -tails.shape[1] :] = tails
    log_weights = np.empty_like(sorted_log_ratios)
    log_normalizers = np.log(np.exp(sorted_log_ratios).sum(axis=1, keepdims=True))
    np.put_along_axis(log_weights, sort_order, sorted_log_ratios - log_normalizers, axis=1)
    return log_weights, pareto_k


def smooth_tails(sorted_log_ratios: Array, r_eff: Array | float) -> tuple[Array, Array]:
    """Return smoothed replacements for the last columns of `sorted_log_ratios`, and the Pareto k of each row.

    Each row must be in ascending order with a maximum of 0, and `r_eff` sets its tail length. k is inf where the tail
    cannot be fitted, and -inf where all ratios are equal, so that importance sampling is exact.
    """
    observation_count, ndraws = sorted_log_ratios.shape
    efficiencies = np.broadcast_to(r_eff, observation_count)
    tail_lengths = np.ceil(np.minimum(0.2 * ndraws, 3 * np.sqrt(ndraws / efficiencies))).astype(int)
    tails, pareto_k = sorted_log_ratios[:, -tail_lengths.max() :].copy(), np.full(observation_count, np.inf)
    for tail_length in np.unique(tail_lengths[tail_lengths >= _MIN_TAIL_LENGTH]).tolist():
        matching_rows = np.flatnonzero(tail_lengths == tail_length)
        for rows in (matching_rows[chunk] for chunk in iterate_chunk_slices(len(matching_rows), 40 * tail_length)):
            with np.errstate(all="ignore"):
                cutoff = np.exp(sorted_log_ratios[rows, -tail_length - 1, None])
                shape, scale = _fit_generalized_pareto(np.exp(sorted_log_ratios[rows, -tail_length:]) - cutoff)
                log_survival = np.log1p(-(np.arange(tail_length) + 0.5) / tail_length)
                log_quantiles = np.log(cutoff + scale * np.expm1(-shape * log_survival) / shape)
            is_fitted = np.isfinite(shape[:, 0]) & (sorted_log_ratios[rows, -tail_length] < 0)
            tails[rows[is_fitted], -tail_length:] = np.minimum(log_quantiles[is_fitted], 0)
            pareto_k[rows[is_fitted]] = shape[is_fitted, 0]
    return tails, np.where(sorted_log_ratios[:, 0] == 0, -np.inf, pareto_k)


def _fit_generalized_pareto(exceedances: Array) -> tuple[Array, Array]:
    """Return a column of shapes and a column of scales, fitted to the sorted rows of `exceedances`.

    The estimate is Zhang and Stephens's (2009) posterior mean over a grid of theta = -shape / scale.
    """
    tail_length = exceedances.shape[1]
    grid_size = 30 + math.isqrt(tail_length)
    quartile = exceedances[:, math.floor(tail_length / 4 + 0.5) - 1, None]
    grid = 1 / exceedances[:, -1:] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * quartile)
    terms = -grid[:, :, None] * exceedances[:, None, :]
    grid_shapes = np.log1p(terms, out=terms).mean(axis=2)
    profile_log_lik = tail_length * (np.log(-grid / grid_shapes) - grid_shapes - 1)
    weights = np.exp(profile_log_lik - profile_log_lik.max(axis=1, keepdims=True))
    theta = (np.vecdot(grid, weights) / weights.sum(axis=1))[:, None]
    shape = np.log1p(-theta * exceedances).mean(axis=1, keepdims=True)
    return (tail_length * shape + _PRIOR_COUNT * _PRIOR_SHAPE) / (tail_length + _PRIOR_COUNT), -shape / theta
