"""Parsing of delimited text into columns of fields, with Arrow's CSV reader."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from frmstan.errors import FrmstanError

# A record may have a row name and a trailing separator in addition to the header's fields.
_EXTRA_FIELDS = 2
_BLOCK_BYTES = 2**23  # the maximum record length; much larger blocks parse more slowly
_RECORD = re.compile(r'(?:[^"\r\n]++|"[^"]*+"|")++')


def parse_fields(text: str, separator: str, field_count: int, line_offset: int) -> list[Any]:
    """Split `text` at `separator` into columns, with a row for every record, including blank ones.

    A record is expected to have `field_count` fields, and is padded with nulls. `text` starts after `line_offset` lines
    of its file.
    """
    is_aligned = separator == " "
    # Arrow ends a field at every space, so the width of space-aligned text depends on the number of spaces in a record.
    column_count = (
        max(line[0].count(" ") for line in _RECORD.finditer(text)) + 1 if is_aligned else field_count + _EXTRA_FIELDS
    )
    names, long_rows = [str(index) for index in range(column_count)], []

    def record_long_row(row: Any) -> str:
        long_rows.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(text.encode()),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            pad_short_rows=True,
            invalid_row_handler=record_long_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=is_aligned,
            quoted_strings_can_be_null=False,
            check_utf8=False,
        ),
    )
    columns = [column.combine_chunks() for column in table.columns]
    if '"' in text:
        _validate_quotes(text, separator, columns, line_offset)
    for row in long_rows:
        if row.text.replace(separator, "").strip():
            raise FrmstanError(
                f"There are {field_count} columns, but line {line_offset + row.number} has {row.actual_columns} "
                f"fields: {row.text[:80]!r}. Quote each field that contains the separator, and name every column."
            )
    return _shift_fields_left(columns) if is_aligned else columns


def get_line_number(columns: list[Any], row_index: int, line_offset: int) -> int:
    """Return the line number at which row `row_index` of `columns` starts, given `line_offset` preceding lines."""
    inner_line_count = sum(pc.sum(pc.count_substring(column[:row_index], "\n")).as_py() or 0 for column in columns)
    return line_offset + row_index + inner_line_count + 1


def _validate_quotes(text: str, separator: str, columns: list[Any], line_offset: int) -> None:
    """Raise an error if `text` has a space before an opening quote, or an unclosed quote.

    Arrow would read the first kind of quote as part of the value, and would join the lines after the second.
    """
    for column in columns if ' "' in text and separator != " " else ():
        if (row_index := pc.index(pc.match_substring_regex(column, '^ +"'), True).as_py()) >= 0:
            raise FrmstanError(
                f"Line {get_line_number(columns, row_index, line_offset)} has a space between the separator and a "
                "quotation mark, which CSV does not allow. Remove such spaces, or save the file again as CSV."
            )
    if len(columns[0]) == (text.count("\n") or text.count("\r")) + (not text.endswith(("\n", "\r"))):
        return
    boundary = rf"{re.escape(separator)}\r\n"
    quoted, unquoted = rf'"(?:[^"]++|"")*+" *(?![^{boundary}])', rf'[^"{boundary}][^{boundary}]*+'
    valid_prefix = re.match(rf"(?:{quoted}|{unquoted}|[{boundary}])*+", text)
    if valid_prefix is not None and valid_prefix.end() < len(text):
        line_number = line_offset + len(text[: valid_prefix.end() + 1].splitlines())
        raise FrmstanError(
            f"The quotation marks from line {line_number} onward are unbalanced. "
            "Close each quoted field, and double any quotation mark inside it."
        )


def _shift_fields_left(columns: list[Any]) -> list[Any]:
    """Move the nulls in `columns`, which result from consecutive spaces, to the end of each row."""
    is_null = np.column_stack([column.is_null().to_numpy(zero_copy_only=False) for column in columns])
    row_count, fields = len(is_null), pa.concat_arrays(columns)
    source_columns = np.argsort(is_null, axis=1, kind="stable").T[: max((~is_null).sum(axis=1).max(), 1)]
    return [fields.take(source_column * row_count + np.arange(row_count)) for source_column in source_columns]
