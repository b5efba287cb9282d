"""Predictions as tables: summary statistics by row, or every draw joined to the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError, format_names
from frmstan.ir.expr import Array, Expr
from frmstan.ir.model import Response
from frmstan.prediction.chunked_evaluator import Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.stats.summaries import format_statistic_names, summarize_draws, validate_probs
from frmstan.validation import validate_boolean


def get_category_labels(response: Response, column_count: int) -> Sequence[str]:
    """Return labels for the `column_count` entries on the last axis of a prediction of `response`.

    They are numbers from 1 if there is not one entry per category, as is the case for linear predictors.
    """
    if len(response.categories) == column_count:
        return response.categories
    return [str(index + 1) for index in range(column_count)]


def _get_last_axis_labels(context: PredictionContext, column_count: int) -> tuple[str, Sequence[str]]:
    """Return the name and the `column_count` labels of the last axis of a prediction of `context`."""
    if len(context.response_names) > 1:
        return "response", context.response_names
    return "category", get_category_labels(context.response, column_count)


def summarize_rows(
    context: PredictionContext, quantity: Quantity, probs: object, robust: object, exprs: Sequence[Expr] = ()
) -> pd.DataFrame:
    """Tabulate the mean and sd (median and MAD if `robust`) and the quantiles `probs` of `quantity` by row.

    If `exprs` are given, they must determine `quantity`, which is then summarized once per distinct row.
    """
    valid_probs, is_robust = validate_probs(probs), validate_boolean("robust", robust)
    evaluator, row_codes = context.evaluator, np.arange(context.row_count)
    if exprs:
        evaluator, _, row_codes = evaluator.select_distinct_rows(exprs)
    statistics = np.concatenate(
        [summarize_draws(block, valid_probs, is_robust) for _, block in evaluator.iterate_row_blocks(quantity)]
    )
    return tabulate_row_statistics(context, statistics[row_codes], valid_probs)


def tabulate_row_statistics(context: PredictionContext, statistics: Array, probs: Sequence[float]) -> pd.DataFrame:
    """Convert `statistics`, whose quantiles are at `probs`, to a table indexed by the rows of `context`.

    The axes of `statistics` are rows, optionally categories or responses, and statistics.
    """
    index = context.frame.index
    if statistics.ndim == 3:
        axis_name, labels = _get_last_axis_labels(context, statistics.shape[1])
        levels: Any = [index.to_flat_index(), labels]
        index = pd.MultiIndex.from_product(levels, names=[index.name or "row", axis_name])
    return pd.DataFrame(statistics.reshape(-1, statistics.shape[-1]), index, format_statistic_names(probs))


def tabulate_category_proportions(context: PredictionContext, codes: Quantity, first_code: int) -> pd.DataFrame:
    """Tabulate by row the proportion of the simulated `codes` in each category. Codes start at `first_code`."""
    labels = context.response.categories
    proportions = [
        np.column_stack([(block == code).mean(axis=0) for code in range(first_code, first_code + len(labels))])
        for _, block in context.evaluator.iterate_row_blocks(codes)
    ]
    return pd.DataFrame(np.concatenate(proportions), context.frame.index, [f"P(Y = {label})" for label in labels])


def build_long_table(context: PredictionContext, values: Array, column_name: str) -> pd.DataFrame:
    """Join `values`, as the column `column_name`, to the data of `context`.

    The result is ordered by row, category and draw. Its index columns have tidybayes's names, but are zero-based.
    """
    data, category_count = context.table, values.shape[2] if values.ndim == 3 else 1
    row_indices = np.repeat(np.arange(context.row_count), category_count * context.ndraws)
    draw_ids = np.tile(context.draw_ids, context.row_count * category_count)
    columns: dict[str, object] = {".row": row_indices}
    columns[".chain"], columns[".iteration"] = np.divmod(draw_ids, context.draws.ndraws // context.draws.nchains)
    columns[".draw"] = draw_ids
    if values.ndim == 3:
        codes = np.tile(np.repeat(np.arange(category_count), context.ndraws), context.row_count)
        _, labels = _get_last_axis_labels(context, category_count)
        columns[".category"] = pd.Categorical.from_codes(codes, pd.Index(labels))
    columns[column_name] = np.moveaxis(values, 0, -1).ravel()
    if conflicts := [name for name in columns if name in data.columns]:
        raise FrmstanError(f"The data already has the column {format_names(conflicts)}. Rename or drop it.")
    return data.take(row_indices).reset_index(drop=True).assign(**columns)  # type: ignore[arg-type]
