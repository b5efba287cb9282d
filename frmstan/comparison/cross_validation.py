"""Entry points for the predictive criteria of one fit: PSIS-LOO, WAIC, K-fold cross-validation and R²."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from frmstan.comparison import loo_predict, loo_waic
from frmstan.comparison.elpd_result import MAX_P_WAIC, ElpdResult
from frmstan.comparison.folds import assign_folds, assign_series_folds, get_group_codes
from frmstan.comparison.loo_waic import average_elpd_results, get_scored_rows, iterate_log_lik_blocks, log_mean_exp
from frmstan.comparison.refits import RefitFunction, iterate_held_out_log_liks
from frmstan.comparison.series import build_held_out_quantity, find_series_codes, merge_partitions
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.correlated_response import CorrelatedResponse
from frmstan.ir.expr import Array
from frmstan.prediction import quantities
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.imputations import build_imputation_contexts
from frmstan.prediction.tables import tabulate_row_statistics
from frmstan.stats.psis import LooEstimate, compute_pareto_k_threshold, compute_relative_efficiency
from frmstan.stats.summaries import build_summary_table, validate_probs
from frmstan.validation import make_rng, validate_boolean, validate_choice

_MIN_EFFECTIVE_DRAWS = 10  # with fewer, the Monte Carlo error of a log density exceeds 0.3


def compute_loo(
    draws: Draws,
    resp: str | None = None,
    refit: RefitFunction | None = None,
    k_threshold: float | None = None,
    seed: object = None,
    moment_match: bool = False,
) -> ElpdResult:
    """Return PSIS-LOO for `resp`.

    Rows whose Pareto k exceeds `k_threshold` are scored by moment matching if `moment_match`, and those in which it
    still does are scored by `refit`, if given.
    """
    if not isinstance(k_threshold, Real | None):
        raise FrmstanError(f"k_threshold must be a number, such as 0.7, not {k_threshold!r}.")
    if moment_match:  # imported here because it loads the engine, which a saved fit does not need
        from frmstan.comparison.moment_match import apply_moment_matching, validate_moment_matching_fit

        validate_moment_matching_fit(draws)
    contexts, rng = build_imputation_contexts(draws, resp=resp), make_rng(seed)
    results = [loo_waic.estimate_loo(context, context.draws.nchains) for context in contexts]
    result = psis_result = average_elpd_results(results)
    default_threshold = compute_pareto_k_threshold(result.ndraws)
    threshold = default_threshold if k_threshold is None else k_threshold
    if moment_match:
        match_moments = partial(apply_moment_matching, k_threshold=threshold, rng=make_rng(seed or 0))
        result = average_elpd_results(list(map(match_moments, results, contexts, strict=True)))
    if refit is not None:
        result = _apply_reloo(result, draws, contexts[0], result.pareto_k > threshold, refit, resp, rng)
    if moment_match:
        result = replace(result, pointwise=result.pointwise.assign(influence_pareto_k=psis_result.pareto_k))
    if unreliable_count := len(result.unreliable):
        advice_prefix = "Sample 2,200 draws or more, or use" if default_threshold < 0.7 else "Use"
        emit_warning(
            f"Pareto k is above {default_threshold:.2g} in {unreliable_count:,} of {len(result.pointwise):,} rows, so "
            f"loo is unreliable for those rows. {advice_prefix} {'' if moment_match else 'loo(moment_match=True), '}"
            "loo(reloo=True) to refit without each of them, or kfold() if there are many."
        )
    return result


def _apply_reloo(
    result: ElpdResult,
    draws: Draws,
    context: PredictionContext,
    needs_refit: Array,
    refit: RefitFunction,
    resp: str | None,
    rng: np.random.Generator,
) -> ElpdResult:
    """Return `result` with exact values from `refit` of `draws` for the pointwise rows in the mask `needs_refit`."""
    observed_rows, estimates = np.flatnonzero(quantities.get_observed_mask(context)), {}
    refits = iterate_held_out_log_liks(draws, refit, list(observed_rows[needs_refit, None]), resp, rng)
    for (held_out_row,), log_lik in refits:
        index, elpd = int(np.searchsorted(observed_rows, held_out_row)), float(log_mean_exp(log_lik[:, 0]))
        r_eff = compute_relative_efficiency(log_lik.T, 1)[0]
        n_eff = r_eff * len(log_lik)
        mcse = np.sqrt(np.log1p(np.exp(log_lik - elpd).var() / n_eff))
        estimates[index] = LooEstimate(elpd, mcse, result.pareto_k[index], n_eff, r_eff)
    return replace(loo_waic.replace_loo_estimates(result, estimates), is_refitted=needs_refit)


def summarize_loo_predictions(context: PredictionContext, method: str, probs: Sequence[float]) -> pd.DataFrame:
    """Tabulate the mean, sd and quantiles `probs` of the leave-one-out prediction of `method` for each row."""
    valid_probs = validate_probs(probs)
    quantities.reject_nominal_response(context, "loo_predict()")
    statistics = loo_predict.compute_loo_summary(
        context, context.draws.nchains, quantities.build_method_quantity(context, method), valid_probs
    )
    return tabulate_row_statistics(context, statistics, valid_probs)


def compute_waic(draws: Draws, resp: str | None = None) -> ElpdResult:
    """Return WAIC for `resp`, and warn if it is unreliable."""
    result = average_elpd_results(
        [loo_waic.estimate_waic(context) for context in build_imputation_contexts(draws, resp=resp)]
    )
    if unreliable_count := len(result.unreliable):
        emit_warning(
            f"p_waic is above {MAX_P_WAIC} in {unreliable_count:,} of {len(result.pointwise):,} rows. Prefer loo()."
        )
    return result


def compute_kfold(
    draws: Draws,
    refit: RefitFunction,
    fold_count: int | None = None,
    folds: object = None,
    group: str | None = None,
    joint: bool | str = False,
    resp: str | None = None,
    seed: object = None,
    shared_unit_codes: Array | None = None,
) -> ElpdResult:
    """Return K-fold cross-validation, in which `refit` scores each fold. `fold_count` is the `K` of `kfold()`.

    The rows of a series, and those with equal `shared_unit_codes`, are held out together and scored jointly.
    """
    context, rng = PredictionContext(draws, resp=resp), make_rng(seed)
    group_codes = None if group is None else get_group_codes(context.frame, group)
    series_codes = merge_partitions([shared_unit_codes, find_series_codes(draws.model)])
    if series_codes is None:
        fold_codes = assign_folds(context.row_count, fold_count, folds, group_codes, rng)
    else:
        fold_codes = assign_series_folds(series_codes, fold_count, folds, group_codes, rng)
    unit_codes = _assign_joint_units(joint, fold_codes, group_codes)
    if group_codes is not None and joint != "group" and str(folds) not in ("None", "grouped", "stratified"):
        raise FrmstanError('group has no effect with these folds. Omit group, or use folds="grouped" or "stratified".')
    if joint == "obs" and any(isinstance(submodel.response, CorrelatedResponse) for submodel in context.submodels):
        raise FrmstanError("The rows of a series have correlated residuals, so they are scored jointly. Omit joint.")
    unit_codes = series_codes if joint is False else unit_codes
    held_out_sets = [np.flatnonzero(fold_codes == fold) for fold in range(fold_codes.max() + 1)]
    lpd = _compute_in_sample_lpd(context, unit_codes)
    elpd, effective_counts = np.empty((2, len(lpd)))
    for rows, log_lik in iterate_held_out_log_liks(draws, refit, held_out_sets, resp, rng):
        units, unit_log_lik = (rows, log_lik.T) if unit_codes is None else _sum_by_unit(log_lik.T, unit_codes[rows])
        elpd[units] = log_mean_exp(unit_log_lik)
        if unit_codes is not None:
            effective_counts[units] = len(log_lik) * np.exp(2 * elpd[units] - log_mean_exp(2 * unit_log_lik))
    if unit_codes is not None and (count := int((effective_counts < _MIN_EFFECTIVE_DRAWS).sum())):
        emit_warning(
            f"The joint density of {count:,} of {len(elpd):,} held-out sets of rows depends on fewer than "
            f"{_MIN_EFFECTIVE_DRAWS} effective draws, so their elpd is noisy and tends to be too low. Pass more draws "
            "to kfold(), or score smaller sets."
        )
    index = context.frame.index if unit_codes is None else None
    table = ElpdResult.build_pointwise_table("kfold", index, elpd, lpd - elpd)
    table = table[quantities.get_observed_mask(context)] if unit_codes is None else table
    return ElpdResult("kfold", table, draws.ndraws, get_scored_rows(context, unit_codes), fold_codes)


def compute_bayes_r2(contexts: list[PredictionContext], summary: bool, robust: bool, probs: Sequence[float]) -> Any:
    """Return the Bayesian R² over the draws of `contexts`, the result of `build_imputation_contexts`."""
    return _report_r2(contexts, loo_waic.compute_bayes_r2_draws, summary, robust, probs)


def compute_loo_r2(contexts: list[PredictionContext], summary: bool, robust: bool, probs: Sequence[float]) -> Any:
    """Return the leave-one-out R² over the draws of `contexts`, the result of `build_imputation_contexts`."""
    return _report_r2(
        contexts,
        lambda context: loo_predict.compute_loo_r2_draws(context, context.draws.nchains),
        summary,
        robust,
        probs,
    )


def _report_r2(
    contexts: list[PredictionContext],
    compute_r2_draws: Callable[[PredictionContext], Array],
    summary: object,
    robust: object,
    probs: object,
) -> Any:
    """Apply `compute_r2_draws` to each response of `contexts`. Return a table if `summary`, and otherwise the draws."""
    first_context = contexts[0]
    for response_context in first_context.split_by_response():
        if quantities.is_ordinal(response_context):
            emit_warning("R² treats the category codes of an ordinal response as continuous, so it may be misleading.")
        elif quantities.has_categories(response_context):
            raise FrmstanError("R² is not defined for categories with no order. Use loo() or pp_check().")
    if first_context.nlpar is not None:
        raise FrmstanError("R² applies to the response, so it does not accept nlpar.")
    r2_draws = np.vstack(
        [np.column_stack(list(map(compute_r2_draws, context.split_by_response()))) for context in contexts]
    )
    is_multivariate = len(first_context.model.submodels) > 1
    labels = [f"R2{name}" for name in first_context.response_names] if is_multivariate else ["R2"]
    if validate_boolean("summary", summary):
        return build_summary_table(r2_draws, labels, probs, validate_boolean("robust", robust))
    return r2_draws


def _assign_joint_units(joint: object, fold_codes: Array, group_codes: Array | None) -> Array | None:
    """Return each row's unit, a set of rows scored by their joint density, or None if `joint` scores single rows.

    With joint="group", a group that spans several folds is a separate unit in each.
    """
    if joint is False or joint == "obs":
        return None
    if joint is True or validate_choice("joint", joint, ("obs", "fold", "group")) == "fold":
        return fold_codes
    if group_codes is None:
        raise FrmstanError('joint="group" requires a grouping column. Pass its name as group=.')
    return np.unique(group_codes * (fold_codes.max() + 1) + fold_codes, return_inverse=True)[1]


def _sum_by_unit(log_lik: Array, unit_codes: Array) -> tuple[Array, Array]:
    """Return the distinct `unit_codes`, and the sum of `log_lik` (rows by draws) over the rows of each."""
    order = np.argsort(unit_codes, kind="stable")
    units, offsets = np.unique(unit_codes[order], return_index=True)
    return units, np.add.reduceat(log_lik[order], offsets)


def _compute_in_sample_lpd(context: PredictionContext, unit_codes: Array | None) -> Array:
    """Return the log predictive density under the full fit of each row of `context`, or each unit of `unit_codes`."""
    if unit_codes is None:
        return np.concatenate([log_mean_exp(block) for _, block in iterate_log_lik_blocks(context)])
    totals = np.zeros((unit_codes.max() + 1, context.ndraws))
    for row_slice, block in iterate_log_lik_blocks(context, build_held_out_quantity):
        units, unit_log_lik = _sum_by_unit(block, unit_codes[row_slice])
        totals[units] += unit_log_lik
    return log_mean_exp(totals)
