"""Construction of tables from the file formats that store column types, with --factor and --ordered applied."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from frmstan.data.arrow_columns import get_index_names, read_index, restore_column
from frmstan.data.columns import as_factor, parse_number
from frmstan.data.dtypes import convert_column
from frmstan.data.table import Table
from frmstan.errors import FrmstanError
from frmstan.readers.options import FactorSpec, ReadOptions
from frmstan.readers.type_inference import TextColumn, TrainingLevels, reject_mostly_numeric_text
from frmstan.readers.value_labels import CodedColumn

ARROW_SIGNATURES = (b"PAR1\x15", b"ARROW1\0")


def read_arrow_file(content: bytes) -> Any:
    """Parse the Parquet or Feather file in `content` into an Arrow table."""
    import pyarrow.parquet

    if content.startswith(b"PAR1"):
        return pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read()
    return pa.ipc.open_file(content).read_all()


def build_arrow_table(
    arrow_table: Any, options: ReadOptions, expected_names: Collection[str], training_levels: TrainingLevels
) -> Table:
    """Wrap `arrow_table` in a `Table`.

    A pandas index becomes a column only if it is in `expected_names`, so that `y ~ .` does not include it.
    """
    options.reject_fields_except("a Parquet or Feather file", "factor", "ordered")
    unused_names = [name for name in get_index_names(arrow_table) if name not in expected_names]
    row_names, arrow_table = read_index(arrow_table, unused_names), arrow_table.drop_columns(unused_names)
    fetch_column = partial(_fetch_arrow_column, arrow_table, options.factor_specs, training_levels)
    return Table(arrow_table.column_names, arrow_table.num_rows, fetch_column).set_row_names(row_names)


def build_coded_table(
    names: Sequence[str],
    columns: Mapping[str, Any],
    row_count: int,
    options: ReadOptions,
    training_levels: TrainingLevels,
) -> Table:
    """Wrap `columns`, which are series or `CodedColumn`s, in a `Table`. Those in `training_levels` are factors."""
    return Table(names, row_count, partial(_fetch_coded_column, names, columns, options, training_levels))


def _fetch_arrow_column(
    arrow_table: Any, factor_specs: dict[str, FactorSpec], training_levels: TrainingLevels, index: int
) -> Any:
    """Return column `index` of `arrow_table`, as a factor if it is in `factor_specs`."""
    name, column = arrow_table.column_names[index], arrow_table.column(index)
    if name in factor_specs:
        has_levels = bool(factor_specs[name].levels)
        return _apply_factor_spec(
            name, column if has_levels else restore_column(arrow_table, index), factor_specs[name]
        )
    if name not in training_levels and str(column.type) in ("string", "large_string", "string_view"):
        reject_mostly_numeric_text(name, column)
    return restore_column(arrow_table, index)


def _fetch_coded_column(
    names: Sequence[str], columns: Mapping[str, Any], options: ReadOptions, training_levels: TrainingLevels, index: int
) -> Any:
    """Return the column `names[index]` of `columns`, with its value labels and `options` applied."""
    name, factor_specs = names[index], options.factor_specs
    column = columns[name]
    if isinstance(column, CodedColumn):
        column = column.decode(name, options, is_factor=name in factor_specs or name in training_levels)
    elif isinstance(column, pd.Series):
        column = _mask_missing(column, options.na)
    if name in options.numeric and getattr(column, "dtype", np.dtype(object)).kind not in "iuf":
        raise FrmstanError(f"Column '{name}' has no numeric codes in this file. Omit --numeric {name}.")
    if name in factor_specs:
        return _apply_factor_spec(name, column, factor_specs[name])
    if name not in training_levels and isinstance(getattr(column, "dtype", None), pd.StringDtype):
        reject_mostly_numeric_text(name, pa.array(column))
    return column


def _mask_missing(column: "pd.Series[Any]", markers: Sequence[str]) -> "pd.Series[Any]":
    """Replace the values or categories of `column` that are in `markers` with missing values."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_categories([marker for marker in markers if marker in column.cat.categories])
    return column.mask(column.isin([*markers, *map(parse_number, markers)])) if markers else column


def _apply_factor_spec(name: str, values: Any, spec: FactorSpec) -> Any:
    """Convert the `values` of column `name` to the factor that `spec` declares."""
    converted = convert_column(name, values)
    if isinstance(converted.series.dtype, pd.CategoricalDtype) and not spec.levels:
        return pd.Categorical(converted.series, ordered=spec.is_ordered)
    factor = as_factor(converted.column)
    texts = pa.array(factor.levels, pa.string()).take(pa.array(factor.codes, mask=factor.codes < 0))
    return TextColumn(name, texts, set()).to_labels(spec)
