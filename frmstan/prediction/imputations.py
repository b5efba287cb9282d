"""Prediction contexts for a fit pooled over multiple imputations, which pair each draw with its own data set."""

from itertools import groupby
from typing import Unpack

import numpy as np

from frmstan.binding.rebind import replace_data
from frmstan.draws.container import Draws
from frmstan.draws.edits import MODEL_FORMULAS
from frmstan.errors import FrmstanError, capture_warnings
from frmstan.prediction.arguments import PredictionOptions, select_draws
from frmstan.prediction.context import PredictionContext
from frmstan.validation import make_rng


def build_imputation_contexts(
    draws: Draws, newdata: object = None, re_formula: object = None, **options: Unpack[PredictionOptions]
) -> list[PredictionContext]:
    """Return one context per consecutive run of the selected `draws` that belongs to a single imputation.

    There is only one context if `draws` is not pooled, or if `newdata` is provided.
    """
    imputation_count = draws.imputation_count
    if imputation_count == 1 or newdata is not None:
        return [PredictionContext(draws, newdata, re_formula, **options)]
    if len(draws.imputed_tables) != imputation_count:
        raise FrmstanError(
            "This pooled fit has only the first imputed data set, as it is from an ArviZ tree or frmstan 0.1.0. "
            "Use the result of sample_many(...).pool(), which has the data set of every draw, or pass newdata."
        )
    draws_per_imputation, rng = draws.ndraws // imputation_count, make_rng(options.pop("seed", None))
    draw_selection = select_draws(draws.ndraws, options.pop("ndraws", None), options.pop("draw_ids", None))
    draw_ids = np.arange(draws.ndraws)[draw_selection]
    runs = [
        (index, np.array(list(ids)) % draws_per_imputation)
        for index, ids in groupby(draw_ids, lambda draw_id: draw_id // draws_per_imputation)
    ]
    draws_by_imputation = {index: _select_imputation(draws, index) for index in dict(runs)}
    return [
        PredictionContext(
            draws_by_imputation[index],
            None,
            re_formula,
            **(options | {"draw_ids": ids, "seed": int(rng.integers(2**63))}),
        )
        for index, ids in runs
    ]


def _select_imputation(draws: Draws, index: int) -> Draws:
    """Return the part of `draws` from imputation `index`, with the model bound to that imputation's data."""
    draws.edit.validate_result(MODEL_FORMULAS)  # the result has no provenance
    imputation_count = draws.imputation_count
    data = draws.imputed_tables[index]
    if len(data) == len(draws.model.frame.table):
        data = data.select_columns(data.column_names)
        data.index = draws.model.frame.table.index
    with capture_warnings():  # already emitted when the model was fitted
        model = replace_data(draws.model, data)
    if not np.array_equal(model.frame.row_indices, draws.model.frame.row_indices):
        raise FrmstanError(
            "The imputed data sets have different complete rows. Impute the same rows in every data set."
        )
    values_by_labels = {
        variable.labels: np.split(value, imputation_count)[index] for variable, value in draws.values.items()
    }
    values = {variable: values_by_labels[variable.labels] for variable in model.ir.variables}
    return Draws(model, values, draws.nchains // imputation_count)
