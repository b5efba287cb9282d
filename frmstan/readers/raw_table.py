"""Parsing of delimited text and workbooks into named columns of text.

The header is the row that contains the most of the model's column names. This determines the separator, the worksheet
and the end of any title lines. A wrong choice cannot go unnoticed, because the model's columns would be missing.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from frmstan import limits
from frmstan.data.columns import BoolArray, IntArray
from frmstan.errors import FrmstanError, format_names, format_suggestion, print_notice
from frmstan.readers.delimited import get_line_number, parse_fields
from frmstan.readers.options import ReadOptions

Row = Sequence[str]
_SEPARATORS = ",;\t| "
_HEAD_CHARACTERS = 2_000_000


class RawTable(NamedTuple):
    """A table before type inference.

    `columns` and any `row_names` are Arrow arrays of unparsed text. `separator` is None for a workbook.
    """

    column_names: list[str]
    columns: list[Any]
    separator: str | None
    row_names: Any = None

    @property
    def row_count(self) -> int:
        return len(self.columns[0])

    def slice_rows(self, start: int, stop: int | None = None) -> RawTable:
        """Return the rows from `start` up to `stop`."""
        row_names = None if self.row_names is None else self.row_names[start:stop]
        return self._replace(columns=[column[start:stop] for column in self.columns], row_names=row_names)


class _Header(NamedTuple):
    """A candidate header row. `match_count` is the number of expected column names among its `names`."""

    match_count: int
    line_index: int
    names: list[str]


class _Records(NamedTuple):
    """The data rows of a file. `columns` are padded with nulls, and `indices` are the original row indices."""

    columns: list[Any]
    indices: IntArray

    @classmethod
    def from_columns(cls, columns: list[Any], first_row: int, footer_count: int | None) -> _Records:
        """Select the non-blank rows of `columns` from `first_row` onward, except the last `footer_count` of them."""
        indices = np.flatnonzero(_has_value(columns, len(columns[0])))
        indices = indices[indices >= first_row]
        indices = indices[: max(len(indices) - (footer_count or 0), 0)]
        if len(indices) and indices[-1] - indices[0] + 1 == len(indices):  # a slice copies nothing
            return cls([column[indices[0] : indices[-1] + 1] for column in columns], indices)
        return cls([column.take(indices) for column in columns], indices)

    def has_field(self, index: int) -> BoolArray:
        """Flag the rows that have a field at `index`, even an empty one."""
        if index >= len(self.columns):
            return np.zeros(len(self.indices), dtype=bool)
        return self.columns[index].is_valid().to_numpy(zero_copy_only=False)

    def has_value_from(self, index: int) -> BoolArray:
        """Flag the rows that have a field that is not blank, at `index` or later."""
        return _has_value(self.columns[index:], len(self.indices))


def read_delimited_text(content: bytes, options: ReadOptions, expected_names: Collection[str]) -> RawTable:
    """Parse `content` as delimited text with `options`. `expected_names` locate the header and select the separator."""
    options.reject_fields_except("a text file", "sep", "encoding", *ReadOptions.RAW_TABLE_FIELDS)
    text = _decode(content, options.encoding or "utf-8")
    lines = io.StringIO(text[:_HEAD_CHARACTERS], newline="")
    head_lines = list(itertools.islice(lines, (options.skip or 0) + limits.MAX_PREAMBLE_LINES + 1))
    separator, header = _find_separator(head_lines, options, expected_names)
    body = text[sum(map(len, head_lines[: header.line_index])) :]
    has_quoted_header = body.startswith('"') and head_lines[header.line_index].rstrip().endswith('"')
    next_row = _split_line("".join(head_lines[header.line_index + 1 :][:1]), separator)
    if has_quoted_header and (separator == " " or len(next_row) == len(header.names) + 1):
        body = _translate_write_table(body, separator)
    # A name may have a line break, so the first record is split, and not the first line.
    field_count = len(options.column_names or _split_line(body[:_HEAD_CHARACTERS], separator))
    columns = parse_fields(body, separator, field_count, header.line_index)
    names = list(options.column_names) or [column[0].as_py().strip() for column in columns if column[0].is_valid]
    records = _Records.from_columns(columns, int(not options.names), options.skip_footer)
    if not options.names and _has_row_names(records, names, has_quoted_header, separator):
        names = ["", *names]
    required_field_count = max(index for index, name in enumerate(names) if name) + 1
    if (is_invalid := ~records.has_field(required_field_count - 1) | records.has_value_from(len(names))).any():
        index = int(records.indices[is_invalid.argmax()])
        row = [column[index].as_py() for column in columns if column[index].is_valid]
        may_lack_header = not header.match_count and not options.names
        message = _describe_invalid_row(
            row, required_field_count, get_line_number(columns, index, header.line_index), options
        )
        raise FrmstanError(f"{message} If the file has no header, pass --names." if may_lack_header else message)
    return _build_raw_table(names, records, separator)


def read_workbook(content: bytes, options: ReadOptions, expected_names: Collection[str]) -> RawTable:
    """Read one sheet of the xlsx, xlsb, xls or ods workbook in `content`. `expected_names` locate sheet and header."""
    options.reject_fields_except("a workbook", "sheet", *ReadOptions.RAW_TABLE_FIELDS)
    has_merged_cells = b"opendocument" not in content[:100]  # calamine cannot read merged cells in ods files
    sheets = _open_sheets(content, options.sheet, has_merged_cells)
    head_length = (options.skip or 0) + limits.MAX_PREAMBLE_LINES + 1
    headers = {
        title: _find_header(_read_sheet_rows(sheet, options, head_length), options, expected_names)
        for title, sheet in sheets.items()
    }
    scores = {title: (header.match_count, bool(header.names)) for title, header in headers.items()}
    best_titles = [title for title in sheets if scores[title] == max(scores.values())]
    header = _validate_header(headers[best_titles[0]], options)
    if len(best_titles) > 1:
        raise FrmstanError(
            f"The data could be in any of the sheets {format_names(best_titles)}. Choose one with --sheet."
        )
    rows, first_row = _read_sheet_rows(sheets[best_titles[0]], options), header.line_index + (not options.names)
    # A cell that is merged over several rows is stored only in the first of them.
    for (top, left), (bottom, _) in sheets[best_titles[0]].merged_cell_ranges if has_merged_cells else ():
        for row in rows[top + 1 : bottom + 1] if top >= first_row else ():
            row[left : left + 1] = rows[top][left : left + 1]
    columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
    records = _Records.from_columns(columns, first_row, options.skip_footer)
    names = list(options.column_names) or header.names
    if options.names and (len(header.names) < len(names) or records.has_value_from(len(names)).any()):
        raise FrmstanError(
            f"--names has {len(names)} names, but the sheet has {len(header.names)} columns, counted from column A."
        )
    return _build_raw_table(names, records, None)


def match_pattern(texts: Any, pattern: str) -> BoolArray:
    """Flag the elements of the Arrow array `texts` in which the regular expression `pattern` occurs."""
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _decode(content: bytes, encoding: str) -> str:
    """Decode `content` with `encoding`, and remove any byte order mark."""
    remedy = "Specify its encoding, such as --encoding cp1252 or --encoding utf-16, or save it as CSV, xlsx or Parquet."
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise FrmstanError(f"There is no text encoding '{encoding}'. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeError:
        raise FrmstanError(f"It is not {encoding} text. {remedy}") from None
    if "\0" in text:
        raise FrmstanError(f"It contains NUL bytes, so it is not {encoding} text. {remedy}")
    return text


def _split_line(line: str, separator: str) -> Row:
    with suppress(csv.Error):
        return next(csv.reader(io.StringIO(line, newline=""), delimiter=separator, skipinitialspace=True), [])
    return []


def _find_separator(
    head_lines: list[str], options: ReadOptions, expected_names: Collection[str]
) -> tuple[str, _Header]:
    """Return the separator that gives the best header in `head_lines`, and that header."""
    headers = {
        separator: _find_header([_split_line(line, separator) for line in head_lines], options, expected_names)
        for separator in options.separator or _SEPARATORS
    }

    def score_separator(separator: str) -> tuple[int, ...]:
        header = headers[separator]
        if options.names:  # in a row of data, a comma may be a decimal mark
            return (
                len(header.names) == len(options.column_names),
                len(header.names) > 1,
                separator != " ",
                separator != ",",
            )
        # A title or a name may contain spaces, so any other separator with as many matches is preferred.
        return header.match_count, separator != " " and len(header.names) > 1, len(header.names)

    separator = max(headers, key=score_separator)
    return separator, _validate_header(headers[separator], options)


def _find_header(rows: Sequence[Row], options: ReadOptions, expected_names: Collection[str]) -> _Header:
    """Find the row of `rows` with the most `expected_names`.

    If `options.skip` or `options.names` is set, return the first non-blank row after the skipped lines instead.
    """
    stripped_rows = ((index, [text.strip() for text in row]) for index, row in enumerate(rows))
    nonblank_rows = [
        _Header(len(set(names).intersection(expected_names)), index, names)
        for index, names in stripped_rows
        if any(names) and index >= (options.skip or 0)
    ]
    candidates = nonblank_rows if options.skip is None and not options.names else nonblank_rows[:1]
    return max(candidates, key=lambda header: header.match_count, default=_Header(0, 0, []))


def _validate_header(header: _Header, options: ReadOptions) -> _Header:
    """Return `header`, after checking that it is not empty and does not duplicate `options.names`."""
    if not header.names:
        raise FrmstanError("It is empty." if not options.skip else f"It has nothing after line {options.skip}.")
    line_number = header.line_index + 1
    if options.names and header.names == list(options.column_names):
        raise FrmstanError(f"Line {line_number} is a header with the same names as --names. Omit --names.")
    if header.line_index and options.skip is None and not options.names:
        print_notice(f"Reading line {line_number} of the data as its header.")
    return header


def _translate_write_table(text: str, separator: str) -> str:
    """Convert `text` from the dialect of R's write.table(), which has backslash escapes and unquoted date-times."""
    text = text.replace('\\"', '""')
    return re.sub(r"( \d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d)", r"\1T\2", text) if separator == " " else text


def _has_row_names(records: _Records, names: list[str], has_quoted_header: bool, separator: str) -> bool:
    """Test whether `records` start with row names that have no entry in `names`, as written by R's write.table().

    An extra field in every row could also come from an unquoted separator, so further evidence is required: a quoted
    header, consecutive row numbers, or row names equal to `names`.
    """
    if not (records.has_field(len(names)).all() and records.has_value_from(len(names)).any()):
        return False
    row_names = records.columns[0].to_pylist()
    is_numbered = separator != "," and row_names == [str(number + 1) for number in range(len(row_names))]
    return len(set(row_names)) == len(row_names) and (has_quoted_header or is_numbered or row_names == names)


def _describe_invalid_row(row: Row, required_field_count: int, line_number: int, options: ReadOptions) -> str:
    """Return the error message for `row`, at `line_number`, which has too few or too many fields."""
    expectation = (
        f"--names has {required_field_count} names"
        if options.names
        else f"The header has {required_field_count} fields"
    )
    remedy = (
        "Complete or remove that line, or pass --skip-footer N if the last N lines are notes."
        if len(row) < required_field_count
        else "Quote each field that contains the separator, and name every column."
    )
    return f"{expectation}, but line {line_number} has {len(row)}: {format_names(row)}. {remedy}"


def _open_sheets(content: bytes, title: str | None, load_merged_cells: bool) -> dict[str, Any]:
    """Return the worksheets of the workbook in `content` by title: only the one named `title`, unless that is None."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        titles = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if title is not None and title not in titles:
            raise FrmstanError(f"It has no sheet '{title}'. {format_suggestion(title, titles)}")
        titles = titles if title is None else [title]
        return {name: workbook.get_sheet_by_name(name, load_merged_cells=load_merged_cells) for name in titles}
    except CalamineError as error:
        raise FrmstanError(f"It is damaged, encrypted, or an archive that is not a workbook ({error}).") from None


def _read_sheet_rows(sheet: Any, options: ReadOptions, row_count: int | None = None) -> list[list[str]]:
    """Return the first `row_count` rows of `sheet`, or all rows, as text with the decimal mark of `options`."""

    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", options.decimal or ".")
        return str(getattr(value, "value", value))  # an error, such as #DIV/0!, has its text in `value`

    rows = sheet.to_python(skip_empty_area=False, nrows=row_count, preserve_errors=True)
    return [[format_cell(value) for value in row] for row in rows]


def _has_value(columns: Sequence[Any], row_count: int) -> BoolArray:
    """Flag the rows in which any of `columns` is neither null nor blank."""
    has_value = np.zeros(row_count, dtype=bool)
    for column in columns:
        if has_value.all():
            break
        has_value |= pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False).to_numpy(zero_copy_only=False)
    return has_value


def _build_raw_table(names: list[str], records: _Records, separator: str | None) -> RawTable:
    """Build a table from the columns of `records` that have `names`, without the rows that are blank in all of them.

    An unnamed first column becomes the row names.
    """
    columns = [column for name, column in zip(names, records.columns, strict=False) if name]
    row_names = None if names[0] else records.columns[0]
    if not (has_value := _has_value(columns, len(records.indices))).all():
        columns = [column.filter(has_value) for column in columns]
        row_names = None if row_names is None else row_names.filter(has_value)
    return RawTable([name for name in names if name], columns, separator, row_names)
