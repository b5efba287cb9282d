"""Cross-validation under a residual structure, whose independent units are whole series instead of rows."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.submodel import Submodel
from frmstan.errors import FrmstanError
from frmstan.ir.correlated_response import CorrelatedDistribution, CorrelatedResponse
from frmstan.ir.expr import Array, Expr, add
from frmstan.prediction import quantities
from frmstan.prediction.chunked_evaluator import Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.terms.autocor.series_response import LatentSeriesTerm, SeriesResponse
from frmstan.terms.autocor.time_index import CONSECUTIVE_ROWS_REMEDY, TimeIndex


def find_series_codes(model: BoundModel) -> Array | None:
    """Return the series of each row of `model`, or None if it has no residual structure.

    Series of different responses that share a row are merged. Raise an error if no series can be held out.
    """
    time_indices = [index for submodel in model.submodels.values() for index in _find_time_indices(submodel)]
    layouts = [index.training_series for index in time_indices]
    if any(len(layout.sort_order) != model.frame.row_count for layout in layouts):
        raise FrmstanError("A model with a residual structure and subset() cannot be refitted. Use loo().")
    if any(not index.has_time and index.training_series.skipped_steps.any() for index in time_indices):
        raise FrmstanError(
            "The residual structure counts rows as time steps, including those dropped for missing values, which a "
            f"refit does not have. Pass a time column to it. {CONSECUTIVE_ROWS_REMEDY}"
        )
    codes = merge_partitions([layout.series_index[layout.row_ranks] for layout in layouts])
    if codes is not None and not codes.any():
        raise FrmstanError(
            "The residuals of all rows are correlated, as they form one series, so no rows can be held out. "
            "Use loo() without reloo, or identify independent series with gr."
        )
    return codes


def _find_time_indices(submodel: Submodel) -> list[TimeIndex]:
    """Return the `TimeIndex` of the residual structure of `submodel`, if any. Reject a structure without series."""
    response = submodel.response
    if isinstance(response, SeriesResponse):
        return [response.structure.time_index]
    if isinstance(response, CorrelatedResponse):
        raise FrmstanError(
            "This model has residuals that are correlated across all rows, so refitting it without some rows would "
            "change the model. Use loo() without reloo."
        )
    terms = (term for predictor in response.predictors.values() for term in predictor.terms)
    return [term.time_index for term in terms if isinstance(term, LatentSeriesTerm)]


def merge_partitions(partitions: Sequence[Array | None]) -> Array | None:
    """Return codes for the smallest sets of rows that split no set of `partitions`. None stands for single rows."""
    codes = [partition for partition in partitions if partition is not None]
    if len(codes) < 2:
        return next(iter(codes), None)
    labels, previous = codes[0], None
    while previous is None or not np.array_equal(labels, previous):
        previous = labels
        for partition in codes:
            min_labels = np.full(partition.max() + 1, labels.max())
            np.minimum.at(min_labels, partition, labels)
            labels = min_labels[partition]
    return np.unique(labels, return_inverse=True)[1]


def validate_held_out_series(model: BoundModel, held_out_sets: Sequence[Array]) -> None:
    """Raise an error unless each of `held_out_sets` has only whole series of `model`, at times that a refit keeps."""
    if (series_codes := find_series_codes(model)) is None:
        return
    structures = [response.structure for response in model.ir.responses if isinstance(response, SeriesResponse)]
    time_codes = [
        structure.time_codes[structure.time_index.training_series.row_ranks]
        for structure in structures
        if structure.correlation_cholesky is not None
    ]
    for rows in held_out_sets:
        if np.isin(series_codes, series_codes[rows]).sum() != len(rows):
            raise FrmstanError(
                "This model has residuals that are correlated within series, so a refit must omit whole series. "
                "Use kfold() with its default folds or with a group that contains whole series, or loo() without reloo."
            )
        if not all(np.isin(codes[rows], np.delete(codes, rows)).all() for codes in time_codes):
            raise FrmstanError(
                "A refit would have no row at one of the times of unstr(), so it could not estimate the correlations "
                "of that time. Choose other folds, or drop the rows at that time."
            )


def build_held_out_quantity(context: PredictionContext) -> Quantity:
    """Return a value for each row of `context`, whose sum over whole series is their joint log likelihood.

    It differs from the pointwise log likelihood where that is conditional on the other rows of the series.
    """
    if context.model.rescor is not None:
        return quantities.build_log_lik_quantity(context)
    return quantities.to_quantity(reduce(add, map(_build_held_out_expr, context.split_by_response())))


def _build_held_out_expr(context: PredictionContext) -> Expr:
    """Return the expression of `build_held_out_quantity` for the single response of `context`."""
    log_lik, distribution = quantities.build_log_lik_expr(context), context.response.distribution
    if isinstance(distribution, CorrelatedDistribution) and distribution.joint_log_density_terms is not None:
        return distribution.joint_log_density_terms
    return log_lik
