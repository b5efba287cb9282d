"""Leave-one-out predictions, PIT values and R², by Pareto-smoothed importance sampling (PSIS)."""

from collections.abc import Iterator, Sequence

import numpy as np

from frmstan.comparison.loo_waic import iterate_log_lik_blocks
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.expr import Array
from frmstan.prediction import quantities
from frmstan.prediction.chunked_evaluator import Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.stats import psis
from frmstan.stats.chunking import iterate_chunk_slices


def compute_loo_summary(context: PredictionContext, nchains: int, quantity: Quantity, probs: Sequence[float]) -> Array:
    """Return the leave-one-out mean, sd and quantiles `probs` of `quantity` for each row of `context`."""
    blocks = []
    for _, weights, values in _iterate_weighted_blocks(context, nchains, quantity):
        mean = np.vecdot(weights, values)
        statistics = [mean, np.sqrt(np.vecdot(weights, (values - mean[:, None]) ** 2))]
        if probs:
            order, rows = np.argsort(values, axis=1), np.arange(len(values))
            cumulative_weights = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)[:, :-1]
            statistics += [values[rows, order[rows, (cumulative_weights < prob).sum(axis=1)]] for prob in probs]
        blocks.append(np.column_stack(statistics))
    return np.concatenate(blocks)


def compute_loo_pit(context: PredictionContext, nchains: int, observed: Array) -> Array:
    """Return the leave-one-out probability integral transform of `observed`. Ties, as in counts, are randomized."""
    blocks = []
    simulated = quantities.build_predictive_quantity(context)
    for row_slice, weights, values in _iterate_weighted_blocks(context, nchains, simulated):
        prob_below, prob_tied = (
            np.vecdot(weights, compare(values, observed[row_slice, None])) for compare in (np.less, np.equal)
        )
        blocks.append(prob_below + prob_tied * context.rng.random(len(prob_below)))
    return np.clip(np.concatenate(blocks), 0, 1)


def compute_loo_r2_draws(context: PredictionContext, nchains: int) -> Array:
    """Return draws of the leave-one-out R² of `context`, from a Bayesian bootstrap of the rows.

    See Gelman, Goodrich, Gabry and Vehtari (2019), appendix.
    """
    if quantities.get_censored_mask(context).any():
        raise FrmstanError("loo_r2() needs exact responses, but some are censored. Use bayes_r2() or loo().")
    is_observed = quantities.get_observed_mask(context)
    observed = quantities.get_observed_response(context)[is_observed]
    mean = quantities.build_numeric_mean_quantity(context)
    residuals = observed - compute_loo_summary(context, nchains, mean, ())[is_observed, 0]
    centered, r2_blocks = np.column_stack([residuals - residuals.mean(), observed - observed.mean()]), []
    for draw_slice in iterate_chunk_slices(context.ndraws, len(observed)):
        weights = context.rng.dirichlet(np.ones(len(observed)), draw_slice.stop - draw_slice.start)
        residual_variance, total_variance = (weights @ centered**2 - (weights @ centered) ** 2).T
        r2_blocks.append(np.maximum(1 - residual_variance / total_variance, -1))
    return np.concatenate(r2_blocks)


def _iterate_weighted_blocks(
    context: PredictionContext, nchains: int, quantity: Quantity
) -> Iterator[tuple[slice, Array, Array]]:
    """Yield row slices of `context`, each with its PSIS weights and its values of `quantity`, both rows by draws."""
    unreliable_count = 0
    for (row_slice, log_lik), (_, values) in zip(
        iterate_log_lik_blocks(context), context.evaluator.iterate_row_blocks(quantity), strict=True
    ):
        if values.ndim > 2:
            raise FrmstanError(
                "Leave-one-out predictions require one number per row. Set resp= to a single response without "
                "categories."
            )
        log_weights, pareto_k = psis.compute_log_weights(-log_lik, psis.compute_relative_efficiency(log_lik, nchains))
        unreliable_count += int((pareto_k > psis.compute_pareto_k_threshold(context.ndraws)).sum())
        yield row_slice, np.exp(log_weights), values.T
    if unreliable_count:
        emit_warning(
            f"Pareto k is too high in {unreliable_count:,} of {context.row_count:,} rows, so their leave-one-out "
            "predictions are unreliable."
        )
