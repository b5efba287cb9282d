"""Reading of data files. The format is detected from the content, so any format can be read from a pipe."""

import bz2
import gzip
import lzma
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from frmstan.data.table import Table
from frmstan.errors import FrmstanError, MissingColumnError, format_names, format_suggestion
from frmstan.readers.extra_rows import drop_qualtrics_headers, drop_totals
from frmstan.readers.options import ReadOptions
from frmstan.readers.r_files import R_SIGNATURES, RDataFrame, read_r_object
from frmstan.readers.raw_table import RawTable, read_delimited_text, read_workbook
from frmstan.readers.statistical_files import find_statistical_format, read_statistical_file
from frmstan.readers.type_inference import ColumnTypeInferrer, TrainingLevels
from frmstan.readers.typed_files import ARROW_SIGNATURES, build_arrow_table, build_coded_table, read_arrow_file

STANDARD_INPUT = Path("-")
_DECOMPRESSORS = {rb"\x1f\x8b": gzip.decompress, rb"BZh\d1AY&SY": bz2.decompress, rb"\xfd7zXZ\x00": lzma.decompress}
_WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
# The exceptions that the parsing libraries raise for a corrupt file.
_FORMAT_ERRORS = (
    *(pa.ArrowException, zlib.error, lzma.LZMAError),
    *(EOFError, LookupError, TypeError, ValueError, NotImplementedError, AssertionError),
)


def read_data(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] = (),
    names: str | Sequence[str] = (),
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    skip: int | None = None,
    skip_footer: int | None = None,
    keep_totals: bool = False,
    date_format: str | None = None,
    catalog: str | os.PathLike[str] | None = None,
    na: str | Sequence[str] = (),
    not_na: str | Sequence[str] = (),
    factor: str | Sequence[str] = (),
    ordered: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
) -> Table:
    """Read the data file at `path`, for use in `Model` or as `newdata`. `to_pandas()` converts the result.

    The file is delimited text, a workbook, Parquet, Feather, or a data file of R, Stata, SPSS or SAS. `columns` keeps
    only those columns, and locates the header and the sheet by them. `names` names the columns of a file that has no
    header. The other arguments are the command line's options of the same names.
    """
    options = ReadOptions(
        names=_to_tuple(names),
        sep=sep,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        skip=skip,
        skip_footer=skip_footer,
        keep_totals=keep_totals or None,
        date_format=date_format,
        catalog=None if catalog is None else os.fspath(catalog),
        na=_to_tuple(na),
        not_na=_to_tuple(not_na),
        factor=_to_tuple(factor),
        ordered=_to_tuple(ordered),
        numeric=_to_tuple(numeric),
    )
    table = read_table(Path(path).expanduser(), options, selected_names := _to_tuple(columns))
    return table.select_columns(selected_names) if selected_names else table


def read_table(
    path: Path, options: ReadOptions, expected_names: Collection[str], training_levels: TrainingLevels | None = None
) -> Table:
    """Read the table at `path`, in any supported format, according to `options`.

    `expected_names` are the column names by which the header is located. For new data, `training_levels` has the levels
    of each factor in the training data.
    """
    with _report_errors("standard input" if path == STANDARD_INPUT else f"'{path}'"):
        table = _parse_table(_read_content(path), options, expected_names, training_levels)
        if expected_names and not any(name in table for name in expected_names):
            raise FrmstanError(
                f"Its columns are {format_names(name[:60] for name in table.column_names)}, but the model uses "
                f"{format_names(expected_names)}. Check their spelling, locate the header with --sep, --skip or "
                "--sheet, or pass --names if there is no header."
            )
    for name in (*options.factor_specs, *options.numeric):
        if name not in table:
            raise MissingColumnError(
                f"The data has no column '{name}', which is named in --factor, --ordered or --numeric. "
                f"{format_suggestion(name, table.column_names)}"
            )
    return table


def read_matrix(path: Path) -> pd.DataFrame:
    """Read the labeled square matrix at `path`, which is delimited text, a workbook, Parquet, Feather or .rds."""
    with _report_errors(f"the matrix '{path}'"):
        content = _read_content(path)
        if content.startswith(ARROW_SIGNATURES):
            matrix = read_arrow_file(content).to_pandas()
            return matrix.set_index(matrix.columns[0]) if matrix.shape[1] == len(matrix) + 1 else matrix
        if not content.startswith(R_SIGNATURES):
            return _parse_matrix(_read_raw_table(content, ReadOptions(), ()))
        value = read_r_object(content)
        if isinstance(value, RDataFrame):
            has_row_names = value.row_names.dtype.kind == "U"
            return pd.DataFrame(value.columns).set_axis(value.row_names if has_row_names else value.names)
        if getattr(value, "ndim", None) != 2:
            raise FrmstanError("It does not contain a base R matrix. Save one with saveRDS(as.matrix(x)).")
        return value.to_pandas() if hasattr(value, "dims") else pd.DataFrame(value)


def _to_tuple(values: object) -> tuple[str, ...]:
    return tuple(map(str, values)) if isinstance(values, Collection) and not isinstance(values, str) else (str(values),)


@contextmanager
def _report_errors(source: str) -> Iterator[None]:
    """Convert the errors of reading `source` to a `FrmstanError` that names it."""
    try:
        yield
    except FrmstanError as error:
        raise FrmstanError(f"Cannot read {source}. {error}") from None
    except OSError as error:
        raise FrmstanError(f"Cannot read {source}: {error.strerror or error}.") from None
    except _FORMAT_ERRORS as error:
        raise FrmstanError(f"Cannot read {source}: it is damaged, or in an unsupported format ({error}).") from None


def _read_content(path: Path) -> bytes:
    """Return the bytes of `path` or of standard input, decompressed if they are gzip, bzip2 or xz data."""
    content = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, content):
            return decompress(content)
    return content


def _read_raw_table(content: bytes, options: ReadOptions, expected_names: Collection[str]) -> RawTable:
    read_raw_table = read_workbook if content.startswith(_WORKBOOK_SIGNATURES) else read_delimited_text
    return read_raw_table(content, options, expected_names)


def _parse_table(
    content: bytes, options: ReadOptions, expected_names: Collection[str], training_levels: TrainingLevels | None
) -> Table:
    """Detect the format of `content` and parse it. The other parameters are those of `read_table`."""
    is_training_data, training_levels = training_levels is None, training_levels or {}
    if content.startswith(ARROW_SIGNATURES):
        return build_arrow_table(read_arrow_file(content), options, expected_names, training_levels)
    if content.startswith(R_SIGNATURES):
        options.reject_fields_except("an R data file", *ReadOptions.CODED_FIELDS)
        if not isinstance(data := read_r_object(content), RDataFrame):
            raise FrmstanError(
                "It contains an R object that is not a data frame. Save one with saveRDS(as.data.frame(x))."
            )
        table = build_coded_table(data.names, data.columns, data.row_count, options, training_levels)
        return table.set_row_names(None if np.ma.is_masked(data.row_names) else data.row_names)
    if (file_format := find_statistical_format(content)) is not None:
        columns = read_statistical_file(content, file_format, options)
        row_count = max((len(column.codes) for column in columns.values()), default=0)
        return build_coded_table(list(columns), columns, row_count, options, training_levels)
    raw_table = drop_qualtrics_headers(_read_raw_table(content, options, expected_names))
    # New data may legitimately have a row for the mean of a predictor.
    raw_table = raw_table if options.keep_totals else drop_totals(raw_table, reject_summaries=is_training_data)
    inferrer = ColumnTypeInferrer(raw_table, options, training_levels)
    return Table(raw_table.column_names, raw_table.row_count, inferrer.parse_column).set_row_names(raw_table.row_names)


def _parse_matrix(raw_table: RawTable) -> pd.DataFrame:
    """Convert `raw_table` to a square numeric matrix. Without row labels, the column names label the rows too."""
    names, columns, row_names = raw_table.column_names, raw_table.columns, raw_table.row_names
    if row_names is None and len(names) == raw_table.row_count + 1:
        names, columns, row_names = names[1:], columns[1:], columns[0]
    remedy = "Save it as CSV, with labels in the first row and the first column."
    if len(names) != raw_table.row_count:
        raise FrmstanError(
            f"It has {raw_table.row_count} rows and {len(names)} named columns, so it is not square. {remedy}"
        )
    entries = RawTable(["entries"], [pa.concat_arrays(columns)], raw_table.separator)
    try:
        inferrer = ColumnTypeInferrer(entries, ReadOptions(), {})
        values = Table(entries.column_names, entries.row_count, inferrer.parse_column).to_pandas()
        matrix = values.to_numpy(float).reshape(len(names), -1).T
    except FrmstanError, TypeError, ValueError:
        raise FrmstanError(
            f"Its entries must be numbers, with a consistent decimal mark and no thousands separator. {remedy}"
        ) from None
    return pd.DataFrame(matrix, names if row_names is None else [name.strip() for name in row_names.to_pylist()], names)
