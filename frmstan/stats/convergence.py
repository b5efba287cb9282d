"""R-hat and effective sample size (ESS), as defined by Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

`chains` has shape (variables, chains, draws). Each diagnostic returns one number per variable, which is NaN for a
constant variable. ArviZ has the same functions, but takes longer to import than a small model takes to fit.
"""

from functools import lru_cache
from statistics import NormalDist

import numpy as np

from frmstan.ir.expr import Array

_MIN_CHAIN_LENGTH = 3  # after splitting
_DIRECT_LAG_COUNT = 16  # lags whose autocovariances are computed without an FFT


def rhat(chains: Array) -> Array:
    """Return the rank-normalized split R-hat of `chains`: the maximum of the bulk and the folded R-hat."""
    folded = np.abs(chains - compute_quantiles(chains, 0.5)[0][:, None, None])
    return np.fmax(*(_compute_raw_rhat(_normalize_ranks(_split_chains(values))) for values in (chains, folded)))


def ess_bulk(chains: Array) -> Array:
    """Return the ESS of the split and rank-normalized `chains`."""
    return compute_raw_ess(_normalize_ranks(_split_chains(chains)))


def ess_tail(chains: Array) -> Array:
    """Return the minimum of the ESS of the 5% and 95% quantiles of `chains`."""
    quantiles = compute_quantiles(chains, 0.05, 0.95)
    return np.minimum(*(_compute_indicator_ess(chains, quantile) for quantile in quantiles))


def ess_mean(chains: Array) -> Array:
    """Return the ESS of the mean of `chains`."""
    return compute_raw_ess(_split_chains(chains))


def mcse_mean(chains: Array) -> Array:
    """Return the Monte Carlo standard error of the mean of `chains`."""
    return chains.std(axis=(1, 2), ddof=1) / np.sqrt(ess_mean(chains))


def mcse_median(chains: Array) -> Array:
    """Return the Monte Carlo standard error of the median of `chains`.

    It is half the difference between the order statistics one standard error above and below the median.
    """
    from scipy.special import betaincinv

    sorted_draws = np.sort(chains.reshape(len(chains), chains.shape[1] * chains.shape[2]), axis=1)
    beta_shape = _compute_indicator_ess(chains, np.median(sorted_draws, axis=1)) / 2 + 1
    lower_prob = np.nan_to_num(betaincinv(beta_shape, beta_shape, NormalDist().cdf(-1)))
    rows, draw_count = np.arange(len(sorted_draws)), sorted_draws.shape[1]
    lower_rank = np.maximum(np.floor(lower_prob * draw_count), 1).astype(int)
    upper_rank = np.ceil((1 - lower_prob) * draw_count).astype(int)
    half_width = (sorted_draws[rows, upper_rank - 1] - sorted_draws[rows, lower_rank - 1]) / 2
    return np.where(np.isnan(beta_shape), np.nan, half_width)


def _compute_indicator_ess(chains: Array, thresholds: Array) -> Array:
    """Return the ESS of the indicator `chains <= thresholds`, with one threshold per variable."""
    return ess_mean((chains <= thresholds[:, None, None]).astype(float))


def _split_chains(chains: Array) -> Array:
    """Split each of `chains` into two halves. If the length is odd, the middle draw is dropped."""
    half_length = chains.shape[2] // 2
    return np.concatenate([chains[:, :, :half_length], chains[:, :, chains.shape[2] - half_length :]], axis=1)


@lru_cache(maxsize=4)
def _get_normal_score_table(draw_count: int) -> Array:
    """Return the normal scores of the ranks 1, 1.5, 2, ..., `draw_count`. Ties can have half-integer mean ranks."""
    probs = (np.arange(2, 2 * draw_count + 1) / 2 - 3 / 8) / (draw_count + 1 / 4)
    return np.array(list(map(NormalDist().inv_cdf, probs.tolist())))


def _normalize_ranks(chains: Array) -> Array:
    """Replace each draw in `chains` by the normal score of its rank within its variable. Ties get their mean rank."""
    draw_count = chains.shape[1] * chains.shape[2]
    values = chains.reshape(len(chains), draw_count)
    sort_order = (np.argsort(values, axis=1) + draw_count * np.arange(len(values))[:, None]).ravel()
    sorted_values = values.ravel()[sort_order]
    is_run_start = np.ones(len(sorted_values), dtype=bool)
    is_run_start[1:] = sorted_values[1:] != sorted_values[:-1]
    is_run_start[:: max(draw_count, 1)] = True
    score_table = _get_normal_score_table(draw_count)
    sorted_scores = np.tile(score_table[::2], len(values))
    if len(duplicate_indices := np.flatnonzero(~is_run_start)):
        tied_indices = np.union1d(duplicate_indices - 1, duplicate_indices)
        run_starts = tied_indices[is_run_start[tied_indices]]
        run_lengths = np.diff(np.flatnonzero(is_run_start[tied_indices]), append=len(tied_indices))
        sorted_scores[tied_indices] = np.repeat(
            score_table[2 * (run_starts % draw_count) + run_lengths - 1], run_lengths
        )
    scores = np.empty(len(sort_order))
    scores[sort_order] = sorted_scores
    return scores.reshape(chains.shape)


def _compute_raw_rhat(chains: Array) -> Array:
    """Return the R-hat of `chains` without splitting or rank normalization."""
    chain_length = chains.shape[2]
    if chain_length < 2:
        return np.full(len(chains), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        between_variance = chains.mean(axis=2).var(axis=1, ddof=1)
        within_variance = chains.var(axis=2, ddof=1).mean(axis=1)
        rhats = np.sqrt(between_variance / within_variance + (chain_length - 1) / chain_length)
        return np.where(_is_nonconstant(chains), rhats, np.nan)


def compute_raw_ess(chains: Array) -> Array:
    """Return the ESS of `chains` without splitting or rank normalization."""
    variable_count, chain_count, chain_length = chains.shape
    if chain_length < _MIN_CHAIN_LENGTH:
        return np.full(variable_count, np.nan)
    means = chains.mean(axis=2, keepdims=True)
    centered: Array = chains - means
    between_variance = means.var(axis=1, ddof=1) if chain_count > 1 else np.zeros((variable_count, 1))
    lag_count = 2 * max(1, (chain_length - 2) // 2)  # the last few lags are too noisy to use
    # Well-mixed chains decorrelate within a few lags, for which dot products are faster than an FFT.
    lag_products = [
        np.vecdot(centered[..., lag:], centered[..., : chain_length - lag])
        for lag in range(min(lag_count, _DIRECT_LAG_COUNT))
    ]
    autocovariances = np.stack(lag_products, axis=2).mean(axis=1) / chain_length
    tau, is_truncated = _estimate_autocorrelation_time(autocovariances, between_variance, chain_length)
    if lag_count > _DIRECT_LAG_COUNT and not is_truncated.all():
        fft_length = 1 << (2 * chain_length - 1).bit_length()
        spectrum = np.fft.rfft(centered[~is_truncated], fft_length)
        mean_power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
        autocovariances = np.fft.irfft(mean_power, fft_length)[:, :lag_count] / chain_length
        tau[~is_truncated], _ = _estimate_autocorrelation_time(
            autocovariances, between_variance[~is_truncated], chain_length
        )
    draw_count = chain_count * chain_length
    return np.where(_is_nonconstant(chains), draw_count / np.maximum(tau, 1 / np.log10(draw_count)), np.nan)


def _estimate_autocorrelation_time(
    autocovariances: Array, between_variance: Array, chain_length: int
) -> tuple[Array, Array]:
    """Return each variable's integrated autocorrelation time, and whether its sum ended within the available lags.

    `autocovariances` is variables by lags, averaged over chains of `chain_length` draws, and `between_variance` is the
    variance of the chain means. Geyer's initial monotone sequence sums pairs of autocorrelations while positive.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = autocovariances[:, :1]
        within_variance = variance * chain_length / (chain_length - 1)
        autocorrelations = 1 - (within_variance - autocovariances) / (variance + between_variance)
    autocorrelations[:, 0] = 1
    pair_sums = autocorrelations[:, ::2] + autocorrelations[:, 1::2]
    is_nonpositive, pair_count = ~(pair_sums > 0), pair_sums.shape[1]
    is_truncated = is_nonpositive.any(axis=1)
    rows, last_pair = np.arange(len(pair_sums)), np.where(is_truncated, is_nonpositive.argmax(axis=1), pair_count - 1)
    is_included = np.arange(pair_count) < last_pair[:, None]
    monotone_sum = np.where(is_included, np.minimum.accumulate(pair_sums, axis=1), 0).sum(axis=1)
    last_even_lag = autocorrelations[rows, 2 * last_pair]
    last_term = np.where((last_even_lag > 0) | (pair_sums[rows, last_pair] >= 0), last_even_lag, 0)
    return np.where(last_pair > 0, 2 * monotone_sum - 1 + last_term, 2), is_truncated


def compute_quantiles(chains: Array, *probs: float) -> list[Array]:
    """Return, for each of `probs`, the linearly interpolated quantile of every variable in `chains`."""
    # A vectorized sort is several times faster than the partition in np.quantile.
    sorted_draws = np.sort(chains.reshape(len(chains), chains.shape[1] * chains.shape[2]), axis=1)
    indices = np.multiply(probs, sorted_draws.shape[1] - 1)
    lower, upper = (sorted_draws[:, round_indices(indices).astype(int)] for round_indices in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        return list((lower + (upper - lower) * (indices % 1)).T)


def _is_nonconstant(chains: Array) -> Array:
    return np.ptp(chains, axis=(1, 2)) > 0
