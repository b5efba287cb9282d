"""Conversion of a column from any supported storage type to numbers, logicals, text, a factor or dates."""

import datetime
from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from frmstan.data.columns import (
    MIN_UNSAFE_INTEGER,
    Factor,
    LargeIntegers,
    Numeric,
    as_factor,
    format_number_label,
    make_logical_factor,
    make_text_factor,
    merge_duplicate_levels,
)
from frmstan.data.dates import Dates, convert_time_zone, convert_to_timestamps, format_date
from frmstan.errors import FrmstanError

_DATE_TYPES = (datetime.date, np.datetime64)
_DURATION_TYPES = (datetime.time, datetime.timedelta, np.timedelta64)


class ConvertedColumn(NamedTuple):
    """A private copy of one column, as a pandas `series` and as the `column` that formulas evaluate."""

    series: "pd.Series[Any]"
    column: Numeric | Factor


def convert_column(name: str, values: Any) -> ConvertedColumn:
    """Copy and convert `values`, the column `name` of the user's table."""
    if isinstance(values, ConvertedColumn):
        return values
    series = _convert_to_series(name, values).reset_index(drop=True)
    if isinstance(series.dtype, pd.CategoricalDtype):
        return _convert_categorical(name, series)
    if isinstance(series.dtype, pd.StringDtype):
        return _convert_text(series)
    if series.dtype.kind == "M" or isinstance(series.dtype, pd.PeriodDtype):
        return _convert_dates(name, series)
    if series.dtype.kind == "b":
        return _convert_logical(series)
    if series.dtype.kind in "iuf":
        return _convert_numbers(series)
    return _convert_objects(name, series.astype(object))


def format_level(value: object) -> str:
    """Format the Python `value` as a factor level."""
    if isinstance(value, bool | np.bool_):
        return "TRUE" if value else "FALSE"
    if isinstance(value, _DATE_TYPES) and not pd.isna(value):
        return format_date(value)
    return format_number_label(_convert_to_builtin_number(value)) if isinstance(value, Real | Decimal) else str(value)


def align_dates(training: Numeric | Factor, new: ConvertedColumn) -> ConvertedColumn:
    """Give dates in `new` the time zone and unit, or the labels, that they have in the `training` column.

    Any other column is returned unchanged.
    """
    if isinstance(training, Dates):
        if (timestamps := convert_to_timestamps(new.series)) is None:
            return new
        timestamps = convert_time_zone(timestamps, training.timestamps.tz)
        return ConvertedColumn(pd.Series(timestamps), Dates.from_timestamps(timestamps, training.unit_seconds))
    categories = getattr(new.series.dtype, "categories", ())
    if isinstance(training, Factor) and (isinstance(new.column, Dates) or any(map(_is_date, categories[:1]))):
        timestamps = convert_to_timestamps(pd.Series(training.levels))
        levels = {} if timestamps is None else dict(zip(map(format_date, timestamps), training.levels, strict=True))
        factor = as_factor(new.column)
        return ConvertedColumn(
            new.series, merge_duplicate_levels(factor.codes, [levels.get(level, level) for level in factor.levels])
        )
    return new


def _is_date(value: object) -> bool:
    return isinstance(value, _DATE_TYPES)


def _convert_dates(name: str, series: "pd.Series[Any]") -> ConvertedColumn:
    """Convert `series`, the dates or date-times of the column `name`."""
    if (timestamps := convert_to_timestamps(series)) is None:
        raise FrmstanError(f"Column '{name}' mixes dates with and without a time zone. Give all of them one, or none.")
    timestamps = timestamps.copy(deep=True)
    return ConvertedColumn(pd.Series(timestamps), Dates.from_timestamps(timestamps))


def _convert_to_series(name: str, values: Any) -> "pd.Series[Any]":
    """Return `values`, the column `name` in any supported container, as a pandas series."""
    if isinstance(values, pd.Series | pd.Index):
        values = values.array
    if isinstance(values, pd.arrays.ArrowExtensionArray) and isinstance(values.dtype, pd.ArrowDtype):
        return _convert_arrow_array(values.__arrow_array__())
    if isinstance(values, list | tuple | range):
        # With an inferred dtype, a None would make pandas round large integers to float64.
        return pd.Series(values, dtype=object)
    if isinstance(values, np.ndarray | pd.api.extensions.ExtensionArray | pd.DataFrame):
        if values.ndim != 1:
            raise FrmstanError(f"Column '{name}' has {values.ndim} dimensions. Give each of its columns a name.")
        if isinstance(values, np.ndarray) and not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder())
        return pd.Series(values)
    if hasattr(values, "to_pylist"):
        return _convert_arrow_array(values)
    return _convert_narwhals_series(name, values)


def _convert_arrow_array(array: Any) -> "pd.Series[Any]":
    """Return the Arrow `array` as a pandas series."""
    # Integers with missing values would otherwise be rounded to float64.
    nullable_dtypes = {"int64": pd.Int64Dtype(), "uint64": pd.UInt64Dtype()}
    return array.to_pandas(types_mapper=lambda arrow_type: nullable_dtypes.get(str(arrow_type)))


def _convert_narwhals_series(name: str, values: Any) -> "pd.Series[Any]":
    """Return `values`, the column `name` from a library such as polars, as a pandas series."""
    import narwhals as nw

    series = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        raise FrmstanError(f"Column '{name}' is a {type(values).__name__}. Pass a list, an array or a series.")
    if isinstance(series.dtype, nw.Enum):
        labels = _convert_arrow_array(series.cast(nw.String).to_arrow())
        return pd.Series(pd.Categorical(labels, categories=list(series.dtype.categories)))
    if series.dtype == nw.Categorical:
        # Unlike an Enum, it has no declared order: its codes depend on what else the process has read.
        series = series.cast(nw.String)
    if series.dtype in (nw.Object, nw.Int128, nw.UInt128):
        return pd.Series(series.to_list(), dtype=object)
    return _convert_arrow_array(series.to_arrow())


def _convert_categorical(name: str, series: "pd.Series[Any]") -> ConvertedColumn:
    """Convert the categorical `series`, the column `name`, to a factor with the same level order."""
    labels = [format_level(category) for category in series.cat.categories.tolist()]
    factor = merge_duplicate_levels(np.array(series.cat.codes, dtype=np.intp), labels, bool(series.cat.ordered))
    if len(factor.levels) < len(labels):
        raise FrmstanError(f"Column '{name}' has distinct categories with the same label. Rename or merge them.")
    return ConvertedColumn(series.copy(), factor)


def _convert_text(series: "pd.Series[Any]") -> ConvertedColumn:
    """Convert a `series` of strings to a text factor."""
    codes, unique_values = pd.factorize(series)
    return ConvertedColumn(
        series.copy(), make_text_factor(codes, [str.__str__(value) for value in unique_values.tolist()])
    )


def _convert_logical(series: "pd.Series[Any]") -> ConvertedColumn:
    """Convert a `series` of booleans, which may have missing values, to a logical factor."""
    series = series.astype("boolean" if series.hasnans else bool).copy()
    return ConvertedColumn(series, make_logical_factor(series.to_numpy(np.float64, na_value=np.nan)))


def _convert_numbers(series: "pd.Series[Any]") -> ConvertedColumn:
    """Convert a numeric `series`. Integers beyond the precision of float64 keep their exact labels."""
    values = np.array(series.to_numpy(np.float64, na_value=np.nan))
    if series.dtype.kind == "f":
        return ConvertedColumn(pd.Series(values), Numeric(values))
    if (np.abs(values) >= MIN_UNSAFE_INTEGER).any():
        codes, unique_values = pd.factorize(series, sort=True)
        return ConvertedColumn(
            series.copy(),
            LargeIntegers(
                values, merge_duplicate_levels(codes, [format_level(value) for value in unique_values.tolist()])
            ),
        )
    return ConvertedColumn(pd.Series(values).astype("Int64" if series.hasnans else np.int64), Numeric(values))


def _convert_objects(name: str, series: "pd.Series[Any]") -> ConvertedColumn:
    """Convert the object-dtype `series`, the column `name`, according to the Python types of its values."""
    missing = series.isna().to_numpy()
    nonmissing_values = series.to_numpy()[~missing]
    value_types = set(map(type, nonmissing_values))
    kinds = {_classify_type(value_type) for value_type in value_types}
    if "duration" in kinds:
        raise FrmstanError(
            f"Column '{name}' holds durations or times of day, which have no unit that a model could assume. "
            "Convert it to numbers, such as hours, or to text if its values are labels."
        )
    if len(kinds) > 1 or "other" in kinds:
        raise _build_mixed_types_error(name, series, np.flatnonzero(~missing).tolist())
    series = series.where(~missing, np.nan)
    if kinds == {"text"}:
        return _convert_text(series)
    if kinds == {"date"}:
        return _convert_dates(name, series)
    if kinds == {"period"}:
        return _convert_dates(name, series.map(lambda period: period.start_time, na_action="ignore"))
    if kinds == {"logical"}:
        return _convert_logical(series)
    try:
        values = series.to_numpy(np.float64)
    except OverflowError:
        raise FrmstanError(
            f"Column '{name}' has a number that overflows float64. Rescale it, or store a label as text."
        ) from None
    if (np.abs(values) >= MIN_UNSAFE_INTEGER).any() and not all(
        issubclass(value_type, float) for value_type in value_types
    ):
        return _convert_numbers(pd.Series([_convert_to_builtin_number(value) for value in series], dtype=object))
    is_integer = bool(value_types) and all(issubclass(value_type, Integral) for value_type in value_types)
    return _convert_numbers(pd.Series(values).astype("Int64") if is_integer else pd.Series(values))


def _convert_to_builtin_number(value: Any) -> int | float:
    """Return `value` as an `int` if it is an integer or an integral `Decimal`, and otherwise as a `float`."""
    is_integer = isinstance(value, Integral) or (
        isinstance(value, Decimal) and value.is_finite() and value == int(value)
    )
    return int(value) if is_integer else float(value)


def _classify_type(value_type: type) -> str:
    """Return the kind of column that values of `value_type` form, or "other" if they are unsupported."""
    kinds = (
        ("date", _DATE_TYPES),
        ("period", pd.Period),
        ("duration", _DURATION_TYPES),
        ("text", str),
        ("logical", (bool, np.bool_)),
        ("number", (Real, Decimal)),
    )
    return next((kind for kind, types in kinds if issubclass(value_type, types)), "other")


def _build_mixed_types_error(name: str, series: "pd.Series[Any]", nonmissing_indices: Iterable[int]) -> FrmstanError:
    """Return the error for the column `name` with mixed or unsupported types, quoting examples from `series`."""
    examples: dict[str, str] = {}
    for index in nonmissing_indices:
        value = series.iloc[index]
        examples.setdefault(_classify_type(type(value)), f"{repr(value)[:40]} in row {index + 1}")
        if len(examples) > 1 or "other" in examples:
            break
    problem = "holds values that a model cannot use" if "other" in examples else "mixes value types"
    return FrmstanError(
        f"Column '{name}' {problem}: {' and '.join(examples.values())}. "
        "Make it all numbers or all text, with None or NaN where a value is missing."
    )
