"""The model's data as the `observed_data` and `constant_data` groups of an ArviZ tree."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from frmstan.binding.response.additions import read_censored_ranges
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.binding.submodel import Submodel
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.syntax import find_variable_names
from frmstan.ir.expr import Array
from frmstan.posterior.arviz_layout import Dimension, iterate_unused_names
from frmstan.prediction.effects.predictors import PredictorInfo

type LabeledArray = tuple[Array, Sequence[Dimension]]


def get_array_name(submodel: Submodel) -> str:
    """Return the name of the response of `submodel` in every group of the tree."""
    return sanitize_coef_label(submodel.response.name)


def has_shared_rows(submodels: Sequence[Submodel]) -> bool:
    """Return whether all `submodels` use the same rows, which `subset()` prevents."""
    return len({submodel.response.row_count for submodel in submodels}) == 1


def build_response_dimensions(submodels: Sequence[Submodel]) -> dict[str, list[Dimension]]:
    """Return the row dimension, and the category dimension if any, of each response in `submodels`."""
    names = list(map(get_array_name, submodels))
    # `plot_lm` matches a predictor to a response by the name of the dimension.
    is_shared = len(submodels) > 1 and has_shared_rows(submodels)
    dimensions = {}
    for name, submodel in zip(names, submodels, strict=True):
        row_name = next(iterate_unused_names("row" if is_shared else f"{name}_row", names))
        dimensions[name] = [Dimension(row_name, _convert_row_labels(submodel.frame.index))]
        if submodel.response.observed.value.ndim > 1:
            dimensions[name].append(Dimension(f"{name}_category", submodel.response.categories))
    return dimensions


def build_constant_data(
    submodels: Sequence[Submodel], dimensions: Mapping[str, Sequence[Dimension]]
) -> dict[str, LabeledArray]:
    """Return the columns that `submodels` read and their event indicators, along the row `dimensions`."""
    arrays: dict[str, LabeledArray] = {}
    indicators: dict[str, LabeledArray] = {}
    # ArviZ reads an array with the name of a response as its event indicator, so no column may have such a name.
    used_names = {*dimensions, *(dimension.name for axes in dimensions.values() for dimension in axes)}
    exported_columns = set()
    response_columns = {column for submodel in submodels for column in find_variable_names(submodel.formula.response)}
    for submodel in submodels:
        response_name = get_array_name(submodel)
        row_dimension = dimensions[response_name][:1]
        suffix = "" if has_shared_rows(submodels) else f"__{response_name}"
        for column in _select_columns(submodel, response_columns):
            if column + suffix not in exported_columns:
                exported_columns.add(column + suffix)
                name = next(iterate_unused_names(column + suffix, {*used_names, *arrays}))
                arrays[name] = _convert_column(submodel.frame.data[column]), row_dimension
        if (indicator := _compute_event_indicator(submodel)) is not None:
            indicators[response_name] = indicator, row_dimension
    return arrays | indicators


def _select_columns(submodel: Submodel, response_columns: set[str]) -> list[str]:
    """Return the columns that `submodel` reads, without the `response_columns` that are not predictors.

    Numeric predictors come first, because `plot_lm` uses the first array by default.
    """
    predictor_info = PredictorInfo(submodel)
    predictors = sorted(predictor_info.get_predictor_names(), key=predictor_info.is_factor)
    other_columns = [name for name in predictor_info.column_names if name not in response_columns]
    return list(dict.fromkeys([*predictors, *other_columns]))


def _compute_event_indicator(submodel: Submodel) -> Array | None:
    """Return 1 for each observed row of `submodel` and 0 for each right-censored one.

    Return None if there is no `cens()` term or there is other censoring, to which Kaplan-Meier does not apply.
    """
    response_spec = ResponseSpec.from_formula(submodel.formula, submodel.family)
    if "cens" not in response_spec.additions:
        return None
    lower, upper = read_censored_ranges(response_spec, submodel.frame)
    return None if np.isfinite(upper).any() else np.isneginf(lower).astype(int)


def _convert_row_labels(index: pd.Index) -> Any:
    """Return `index` as coordinates, or positions if its labels are not unique."""
    labels = _convert_column(pd.Series(index.to_flat_index()))
    return labels if pd.Index(labels).is_unique else np.arange(len(index))


def _convert_column(column: "pd.Series[Any]") -> Array:
    """Copy `column` to a NumPy dtype that netCDF and Zarr can store. A missing label becomes an empty string."""
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = column.dt.tz_localize(None)
    if column.dtype.kind in "biuf" and column.hasnans:
        return column.to_numpy(float, na_value=np.nan, copy=True)
    if column.dtype.kind in "biufmM":
        return column.to_numpy(copy=True)
    return np.where(column.isna(), "", np.array(list(map(str, column)), dtype=str))
