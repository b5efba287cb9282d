"""Criteria computed without refitting: PSIS-LOO, WAIC and the Bayesian R²."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from frmstan.binding.response.additions import read_censoring_types, read_likelihood_weights
from frmstan.comparison.elpd_result import ElpdResult, ScoredRows
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.prediction import quantities
from frmstan.prediction.censoring import impute_censored_responses
from frmstan.prediction.chunked_evaluator import Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.stats import psis
from frmstan.stats.chunking import iterate_chunk_slices


def get_scored_rows(context: PredictionContext, unit_codes: Array | None = None) -> ScoredRows:
    """Return the observations of `context`. Rows with equal `unit_codes` are scored jointly."""
    frame, observed = context.frame, quantities.get_observed_response(context)
    weights, censoring_codes = (
        np.column_stack([read_values(submodel.formula, submodel.frame) for submodel in context.submodels])
        for read_values in (read_likelihood_weights, read_censoring_types)
    )
    return ScoredRows(observed, frame.row_indices, len(frame.table), unit_codes, weights, censoring_codes)


def iterate_log_lik_blocks(
    context: PredictionContext,
    build_quantity: Callable[[PredictionContext], Quantity] = quantities.build_log_lik_quantity,
) -> Iterator[tuple[slice, Array]]:
    """Yield row slices of `context`, each with the log likelihood of `build_quantity` as rows by draws.

    The caller may overwrite it.
    """
    if context.model.specification.sample_prior == "only":
        raise FrmstanError('These draws ignore the data (sample_prior="only"), so they cannot be cross-validated.')
    if context.draws.imputation_count > 1:
        raise FrmstanError("These draws are pooled over imputed data sets. Cross-validate a fit to each one instead.")
    for row_slice, block in context.evaluator.iterate_row_blocks(build_quantity(context)):
        if not (is_finite := np.isfinite(block.sum(axis=0))).all():
            row_label = context.frame.describe_row(row_slice.start + int(is_finite.argmin()))
            raise FrmstanError(
                f"The log likelihood of {row_label} is not finite in some draws. Inspect the values with log_lik()."
            )
        yield row_slice, block.T


def log_mean_exp(values: Array) -> Array:
    """Return `log(mean(exp(values)))` over the last axis, without overflow."""
    maximum = np.nan_to_num(values.max(axis=-1, keepdims=True), neginf=0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - maximum).mean(axis=-1)) + maximum[..., 0]


def estimate_loo(context: PredictionContext, nchains: int) -> ElpdResult:
    """Return PSIS-LOO for the observed rows of `context`, whose draws come from `nchains` chains."""
    blocks = [_compute_loo_block(block, nchains) for _, block in iterate_log_lik_blocks(context)]
    elpd, lpd, mcse, n_eff, pareto_k, r_eff = np.hstack(blocks)
    diagnostics = {"mcse_elpd_loo": mcse, "pareto_k": pareto_k, "n_eff": n_eff, "r_eff": r_eff}
    table = ElpdResult.build_pointwise_table("loo", context.frame.index, elpd, lpd - elpd, **diagnostics)
    return ElpdResult("loo", table[quantities.get_observed_mask(context)], context.ndraws, get_scored_rows(context))


def replace_loo_estimates(result: ElpdResult, estimates: Mapping[int, psis.LooEstimate]) -> ElpdResult:
    """Return the LOO `result` with new `estimates` for the pointwise rows at their keys."""
    table = result.pointwise
    values, lpd = table.to_numpy(copy=True), (table["elpd_loo"] + table["p_loo"]).to_numpy()
    for index, (elpd, *diagnostics) in estimates.items():
        values[index] = [elpd, lpd[index] - elpd, -2 * elpd, *diagnostics]
    return replace(result, pointwise=pd.DataFrame(values, table.index, table.columns))


def _compute_loo_block(log_lik: Array, nchains: int) -> Array:
    """Return the elpd, lpd, MCSE, ESS, Pareto k and relative efficiency of each row. This overwrites `log_lik`."""
    r_eff = psis.compute_relative_efficiency(log_lik, nchains)
    min_log_lik = log_lik.min(axis=1)
    log_ratios = np.subtract(min_log_lik[:, None], log_lik, out=log_lik)
    log_ratios.sort()
    smoothed_tails, pareto_k = psis.smooth_tails(log_ratios, r_eff)
    elpd, lpd, variance, ess = np.hstack(
        [
            _compute_weighted_estimates(log_ratios[row_slice], smoothed_tails[row_slice])
            for row_slice in iterate_chunk_slices(*log_ratios.shape)
        ]
    )
    mcse = np.sqrt(np.log1p(variance / r_eff))
    return np.array([elpd + min_log_lik, lpd + min_log_lik, mcse, ess * r_eff, pareto_k, r_eff])


def _compute_weighted_estimates(log_ratios: Array, smoothed_tails: Array) -> Array:
    """Return each row's elpd, lpd, relative variance of exp(elpd) and ESS, from its sorted importance `log_ratios`.

    `smoothed_tails` replaces the largest log ratios. A ratio is the reciprocal of the likelihood, so outside the tail
    the product of weight and likelihood is 1.
    """
    tail_start = log_ratios.shape[1] - smoothed_tails.shape[1]
    weights, products = np.exp(log_ratios), np.ones_like(log_ratios)
    weights[:, tail_start:] = np.exp(smoothed_tails)
    products[:, tail_start:] = np.exp(smoothed_tails - log_ratios[:, tail_start:])
    weight_sum, product_sum = weights.sum(axis=1), products.sum(axis=1)
    weights /= weight_sum[:, None]
    deviations = products / product_sum[:, None] - weights
    variance, ess = np.vecdot(deviations, deviations), 1 / np.vecdot(weights, weights)
    return np.array([np.log(product_sum / weight_sum), log_mean_exp(-log_ratios), variance, ess])


def estimate_waic(context: PredictionContext) -> ElpdResult:
    """Return WAIC for the observed rows of `context`."""
    chunks = (
        block[row_slice]
        for _, block in iterate_log_lik_blocks(context)
        for row_slice in iterate_chunk_slices(*block.shape)
    )
    lpd, penalty = np.hstack([[log_mean_exp(chunk), chunk.var(axis=1, ddof=1)] for chunk in chunks])
    table = ElpdResult.build_pointwise_table("waic", context.frame.index, lpd - penalty, penalty)
    return ElpdResult("waic", table[quantities.get_observed_mask(context)], context.ndraws, get_scored_rows(context))


def average_elpd_results(results: Sequence[ElpdResult]) -> ElpdResult:
    """Average each row's criterion over the imputations' `results`, and keep its largest Pareto k."""
    if len(results) == 1:
        return results[0]
    first = results[0]
    values = np.stack([result.pointwise.to_numpy() for result in results])
    table = pd.DataFrame(values.mean(axis=0), first.pointwise.index, first.pointwise.columns)
    if first.kind == "loo":
        table["pareto_k"] = np.max([result.pareto_k for result in results], axis=0)
        table["mcse_elpd_loo"] = np.linalg.norm(values[:, :, 3], axis=0) / len(results)
        table["n_eff"] *= len(results)
    return replace(first, pointwise=table)


def compute_bayes_r2_draws(context: PredictionContext) -> Array:
    """Return `var(mean) / (var(mean) + var(residual))` over the observed rows of `context`, for each draw."""
    is_observed, r2_blocks = quantities.get_observed_mask(context), []
    if is_observed.sum() < 2:
        raise FrmstanError("R² compares variances over rows, so it needs at least two observed rows.")
    mean_blocks = context.evaluator.iterate_draw_blocks(quantities.build_numeric_mean_quantity(context))
    response_blocks = context.evaluator.iterate_draw_blocks(impute_censored_responses(context))
    for means, responses in zip(mean_blocks, response_blocks, strict=True):
        selected_rows = slice(None) if is_observed.all() else is_observed
        if np.isinf(means).any():
            raise FrmstanError("R² is undefined, because the expected response is infinite in some draws. Use loo().")
        explained_variance = means[:, selected_rows].var(axis=1)
        residual_variance = (responses - means)[:, selected_rows].var(axis=1)
        r2_blocks.append(explained_variance / (explained_variance + residual_variance))
    return np.concatenate(r2_blocks)
