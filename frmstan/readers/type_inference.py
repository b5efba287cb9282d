"""Type inference for columns of text: numbers, logical values, dates or labels. An ambiguous column is an error."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from frmstan.data.columns import MIN_UNSAFE_INTEGER, AmbiguousNumeric, BoolArray, FloatArray, parse_number
from frmstan.data.dates import ISO_PATTERN, convert_to_timestamps
from frmstan.data.dtypes import ConvertedColumn, convert_column
from frmstan.data.natural_order import sort_in_natural_order
from frmstan.data.table import format_row_number
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.readers.options import FactorSpec, ReadOptions
from frmstan.readers.raw_table import RawTable, match_pattern

type TrainingLevels = Mapping[str, Collection[str]]
_MISSING_MARKERS = ("NA", ".", "N/A", "n/a", "#N/A", "<NA>", "NaN", "NULL")
# These mark missing values only in a numeric column, because in a text column they could be labels.
_NUMERIC_MISSING_MARKERS = ("nan", "null", "None", "na")
_OTHER_MARK = {".": ",", ",": "."}
_GROUPING_CHARACTERS = " '\u2019\xa0\u202f"
_AMBIGUOUS_MARK_PATTERN = r"^[-+\x{2212}]?[1-9]\d{0,2}[.,]\d{3}$"
# Negative numbers in accounting notation: (1.5) or 1.5-.
_ACCOUNTING_NEGATIVE_PATTERN = r"^\(\d[\d.,]*\)$|^\d[\d.,]*-$"
# Amounts of money, percentages, measurements with a unit, dates and times.
_QUANTITY_PATTERN = (
    r"^[-+(]?[$€£¥] ?-?\d|^[-+]?[\d.,]+( ?[%$€£]| \pL{1,4})$|\d[.,]\d+\pL{1,4}$"
    r"|^\d+[-/.]\d+[-/.]\d+|^\d+:\d\d"
)
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_PATTERN = (
    r"^(\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|\d{4}[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ]?{_MONTH}[- ]?(\d\d){{1,2}}|{_MONTH}\.? \d\d?, \d{{4}})($|[ T:]\d)"
)
# The order of day and month is unambiguous if the year comes first, or has four digits and the month is named.
_UNAMBIGUOUS_DATE_PATTERN = rf"^(\d{{4}}/(0?[1-9]|1[0-2])/\d\d?|\d\d?[- ]{_MONTH}[- ]\d{{4}}|{_MONTH} \d\d?, \d{{4}})$"
_MAX_NUMBER_LIKE_LEVELS = 10
# Dashes, question marks and spreadsheet error values such as #DIV/0!.
_PLACEHOLDER_PATTERN = r"^([-?\x{2013}\x{2014}]+|#[A-Z/0]+[!?])$"
_GENOTYPE_PATTERN = re.compile(r"(([a-z])/?\2)+", re.IGNORECASE)  # AA, Aa or aaBb, where the case is the allele


def _build_number_pattern(mark: str, allow_thousands: bool = False) -> str:
    """Return the pattern of a number with the decimal `mark`, and with thousands separators if `allow_thousands`."""
    integer = (
        rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_GROUPING_CHARACTERS}]\d{{3}})+)" if allow_thousands else r"\d+"
    )
    return rf"^[-+\x{{2212}}]?(({integer}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"


class TextColumn:
    """A dictionary-encoded column of text: its `unique_values`, and `codes` that index them, with -1 for missing."""

    def __init__(self, name: str, texts: Any, missing_markers: set[str]) -> None:
        self.name = name
        trimmed = pc.utf8_trim_whitespace(texts)
        masked = pc.if_else(pc.is_in(trimmed, pa.array(missing_markers, pa.string())), None, trimmed)
        encoded = pa.chunked_array(masked if isinstance(masked, pa.ChunkedArray) else [masked]).combine_chunks()
        encoded = encoded.dictionary_encode()
        self.unique_values = encoded.dictionary
        self.codes = encoded.indices.fill_null(-1).to_numpy()

    def describe_first_match(self, mask: BoolArray) -> str:
        """Format the first of `unique_values` that `mask` selects, with the number of its first row."""
        code = int(mask.argmax())
        return f"'{self.unique_values[code].as_py()[:40]}' in {format_row_number(int((self.codes == code).argmax()))}"

    def expand_to_rows(self, values: Any) -> "pd.Series[Any]":
        """Convert `values`, which correspond to `unique_values`, to a series with a value for each row."""
        return pd.Series(pd.array(values).take(self.codes, allow_fill=True))

    def to_labels(self, spec: FactorSpec | None = None) -> "pd.Series[Any]":
        """Return the column as the factor that `spec` declares, or as strings if `spec` is None."""
        labels = self.unique_values.to_pylist()
        if spec is None:
            return self.expand_to_rows(pd.array(labels, dtype="string"))
        numbers = [parse_number(label.replace(",", ".")) for label in labels]
        is_numeric = not any(map(math.isnan, numbers))
        natural_order = sort_in_natural_order(labels) if spec.is_ordered else None
        if spec.is_ordered and not spec.levels and not is_numeric and natural_order is None:
            raise FrmstanError(
                f"The labels of column '{self.name}' have no natural order. Specify the order of the levels, as in "
                f"--ordered '{self.name}={','.join(labels[:9])}'."
            )
        if spec.levels and (is_unlisted := ~np.isin(labels, spec.levels)).any():
            raise FrmstanError(
                f"Column '{self.name}' has {self.describe_first_match(is_unlisted)}, which is not among the levels "
                "listed in --factor or --ordered. Add it to that list."
            )
        levels = list(natural_order or sorted(labels))
        if is_numeric:
            levels = [label for _, label in sorted(zip(numbers, labels, strict=True))]
        return self.expand_to_rows(pd.Categorical(labels, spec.levels or levels, ordered=spec.is_ordered))


class ColumnTypeInferrer:
    """The parser of the columns of a `RawTable`. It infers a column's type only when that column is requested."""

    def __init__(self, raw_table: RawTable, options: ReadOptions, training_levels: TrainingLevels) -> None:
        self._training_levels = training_levels
        self._raw_table = raw_table
        self._options = options
        self._factor_specs = options.factor_specs

    def parse_column(self, index: int) -> Any:
        """Parse column `index` as a declared factor, or else as the first type that fits.

        The types are tried in this order: numbers, logical values, dates and labels.
        """
        name, texts = self._raw_table.column_names[index], self._raw_table.columns[index]
        default_markers = set(_MISSING_MARKERS).difference(self._options.not_na, self._training_levels.get(name, ()))
        column = TextColumn(name, texts, {"", *self._options.na, *default_markers})
        if name in self._factor_specs or name in self._training_levels:
            return column.to_labels(self._factor_specs.get(name))
        if (numbers := self._parse_numbers(column)) is not None:
            return numbers
        words = set(column.unique_values.to_pylist())
        if {word.lower() for word in words} <= {"true", "false"} or words == {"T", "F"}:
            return column.expand_to_rows([word[0] in "Tt" for word in column.unique_values.to_pylist()])
        if (dates := self._parse_dates(column)) is not None:
            return dates
        _validate_labels(column, self._options.not_na)
        return column.to_labels()

    def _parse_dates(self, column: TextColumn) -> "pd.Series[Any] | None":
        """Parse `column` as dates in an unambiguous format or in the user's `date_format`.

        If that fails, raise an error if most of its unique values look like dates, and return None otherwise.
        """
        texts, date_format = column.unique_values.to_pandas(), self._options.date_format
        is_parsed = match_pattern(column.unique_values, ISO_PATTERN)
        if date_format is not None:
            try:
                parsed = pd.to_datetime(texts, format=date_format, errors="coerce", utc="%z" in date_format)
            except (ValueError, re.error) as error:
                raise FrmstanError(f"--date-format {date_format!r} is invalid: {error}.") from None
            if parsed.notna().all():
                return column.expand_to_rows(parsed)
            is_parsed = is_parsed if is_parsed.all() else parsed.notna().to_numpy()
        if is_parsed.all() and (timestamps := convert_to_timestamps(texts)) is not None:
            return column.expand_to_rows(timestamps)
        if date_format is None and match_pattern(column.unique_values, _UNAMBIGUOUS_DATE_PATTERN).all():
            parsed = pd.to_datetime(texts, format="mixed", errors="coerce")
            if (is_parsed := parsed.notna().to_numpy()).all():
                return column.expand_to_rows(parsed)
        if (is_parsed | match_pattern(column.unique_values, _DATE_PATTERN)).mean() <= 0.5:
            return None
        if is_parsed.all():  # every value has the ISO format, so find the date that does not exist
            is_parsed = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True).notna().to_numpy()
        raise FrmstanError(
            f"Column '{column.name}' seems to contain dates, but {column.describe_first_match(~is_parsed)} is not "
            f"valid in the format {date_format or '%Y-%m-%d'}. Correct it, or pass --date-format, such as "
            f"--date-format %d/%m/%Y, or {_format_factor_remedy(column)}."
        )

    def _parse_numbers(self, column: TextColumn) -> ConvertedColumn | None:
        """Parse `column` as numbers. Return None if it is not numeric, and raise an error if it is ambiguous."""
        texts, user_mark = column.unique_values, self._options.decimal
        markers = pa.array(set(_NUMERIC_MISSING_MARKERS).difference(self._options.not_na), pa.string())
        is_marker = pc.is_in(texts, markers)
        is_missing = is_marker.to_numpy(zero_copy_only=False)
        for mark in user_mark or ".,":
            # A value such as 1,234.5 determines the meaning of both marks.
            both_marks_pattern = rf"\d[{_OTHER_MARK[mark]}{_GROUPING_CHARACTERS}]\d{{3}}[{mark}]\d"
            is_mark_certain = bool(user_mark or match_pattern(texts, both_marks_pattern).any())
            is_number = match_pattern(texts, _build_number_pattern(mark, allow_thousands=is_mark_certain))
            if (is_number | is_missing).all() and not is_missing.all():
                break
        else:
            _reject_malformed_numbers(column, is_missing, user_mark)
            return None
        if not is_mark_certain:
            self._validate_decimal_mark(column, mark)
        normalized = pc.if_else(is_marker, "nan", texts)
        if is_mark_certain or mark == "," or not pc.all(pc.string_is_ascii(normalized)).as_py():
            normalized = pc.replace_substring_regex(normalized, f"[{_OTHER_MARK[mark]}{_GROUPING_CHARACTERS}]", "")
            normalized = pc.replace_substring(pc.replace_substring(normalized, ",", "."), "\u2212", "-")
        values = np.array(normalized.cast(pa.float64()))
        values[np.isin(values, [parse_number(marker.replace(",", ".")) for marker in self._options.na])] = np.nan
        return _build_numeric_column(column, normalized, values)

    def _validate_decimal_mark(self, column: TextColumn, mark: str) -> None:
        """Raise an error if `mark` in `column` could also be a thousands separator or a list separator."""
        separator, is_conventional = self._raw_table.separator, mark == "." and self._raw_table.separator != ";"
        if is_conventional and (separator == "," or "," not in self._certain_decimal_marks):
            return
        has_mark = pc.match_substring(column.unique_values, mark).to_numpy(zero_copy_only=False)
        is_ambiguous = match_pattern(column.unique_values, _AMBIGUOUS_MARK_PATTERN)
        is_mark_certain = (has_mark & ~is_ambiguous).any() or self._certain_decimal_marks == {mark}
        if has_mark.any() and (separator == "," or not is_mark_certain):
            raise FrmstanError(
                f"Column '{column.name}' has {column.describe_first_match(has_mark)}, in which '{mark}' is ambiguous. "
                f"Pass --decimal '{mark}' if it is the decimal mark, --decimal '{_OTHER_MARK[mark]}' if it separates "
                f"thousands, or {_format_factor_remedy(column)}."
            )

    @cached_property
    def _certain_decimal_marks(self) -> set[str]:
        """The marks that are unambiguously decimal marks in the first 50 rows of any column."""
        head_values = pc.utf8_trim_whitespace(
            pa.array([text for column in self._raw_table.columns for text in column[:50].to_pylist()])
        )
        is_unambiguous = ~match_pattern(head_values, _AMBIGUOUS_MARK_PATTERN)
        return {mark for mark in ".," if (match_pattern(head_values, rf"^-?\d+[{mark}]\d+$") & is_unambiguous).any()}


def _format_factor_remedy(column: TextColumn) -> str:
    """Return the clause of an error message that suggests --factor for `column`."""
    name = column.name if re.fullmatch(r"[\w.]+", column.name) else repr(column.name)
    return f"--factor {name} if the column contains labels"


def _build_numeric_column(column: TextColumn, normalized_texts: Any, values: FloatArray) -> ConvertedColumn:
    """Expand `values`, which were parsed from the unique `normalized_texts`, to the rows of `column`.

    If different texts have the same value, such as 007 and 7, the result raises an error when it is used as a factor.
    """
    has_large_value = (np.abs(values) >= MIN_UNSAFE_INTEGER).any()
    if has_large_value and match_pattern(normalized_texts, r"^([-+]?\d{1,300}|nan)$").all():
        integers = [
            None if math.isnan(value) else int(text)
            for text, value in zip(normalized_texts.to_pylist(), values, strict=True)
        ]
        numbers = pd.Series(integers, dtype=object)  # long identifiers keep every digit
    else:
        numbers = pd.Series(values)
    converted = convert_column(column.name, numbers.array.take(column.codes, allow_fill=True))
    is_duplicate = (numbers.duplicated() & numbers.notna()).to_numpy()
    if not is_duplicate.any():
        return converted
    is_same_number = (numbers == numbers[int(is_duplicate.argmax())]).to_numpy()
    error_message = (
        f"Column '{column.name}' has {column.describe_first_match(is_same_number)} and "
        f"{column.describe_first_match(is_duplicate)}, which are equal as numbers but different as labels. "
        f"Write them identically, or keep them distinct with {_format_factor_remedy(column)}."
    )
    return ConvertedColumn(converted.series, AmbiguousNumeric(np.append(values, np.nan)[column.codes], error_message))


def reject_mostly_numeric_text(name: str, texts: Any) -> None:
    """Raise an error if the `texts` of column `name` are mostly, but not all, numbers.

    A format with column types stores a numeric column as text if it contained even one word when it was written.
    """
    column = TextColumn(name, texts.cast(pa.string()), set())
    is_number = match_pattern(column.unique_values, _build_number_pattern("."))
    if _MAX_NUMBER_LIKE_LEVELS < is_number.sum() < len(is_number) and is_number.mean() >= 0.5:
        raise FrmstanError(
            f"Column '{name}' is stored as text, and contains numbers but also "
            f"{column.describe_first_match(~is_number)}. Correct the file, or pass {_format_factor_remedy(column)}."
        )


def _reject_malformed_numbers(column: TextColumn, is_missing: BoolArray, user_mark: str | None) -> None:
    """Raise an error if `column`, which could not be parsed as numbers, is mostly numeric.

    `is_missing` flags the unique values that are missing value markers. `user_mark` is the value of --decimal.
    """
    matches_by_mark = {
        mark: match_pattern(column.unique_values, _build_number_pattern(mark, allow_thousands=True)) for mark in ".,"
    }
    is_number = matches_by_mark["."] | matches_by_mark[","]
    row_counts = np.bincount(column.codes + 1)[1:]
    is_text = ~is_number & ~is_missing
    is_negative = match_pattern(column.unique_values, _ACCOUNTING_NEGATIVE_PATTERN)
    if is_negative.any() and not (is_text & ~is_negative).any():
        raise FrmstanError(
            f"Column '{column.name}' has {column.describe_first_match(is_negative)}. Write negative numbers with a "
            f"leading minus sign, or pass {_format_factor_remedy(column)}."
        )
    is_mostly_text = is_number.sum() < is_text.sum() and row_counts[is_number].sum() < row_counts[is_text].sum()
    if not is_number.any() or is_mostly_text:
        return
    if is_text.any():
        raise FrmstanError(
            f"Column '{column.name}' contains numbers, but also {column.describe_first_match(is_text)}. Correct that "
            f"value, or pass --na {column.unique_values[int(is_text.argmax())].as_py()[:40]!r} if it marks a missing "
            f"value, or {_format_factor_remedy(column)}."
        )
    mark = user_mark or max(matches_by_mark, key=lambda candidate: matches_by_mark[candidate].sum())
    if (is_invalid := ~matches_by_mark[mark] & ~is_missing).any():
        problem = f"is not a number if '{mark}' is the decimal mark. Correct that value, or pass another --decimal"
    else:
        is_invalid = ~match_pattern(column.unique_values, _build_number_pattern(mark)) & ~is_missing
        problem = f"seems to contain a thousands separator. Pass --decimal '{mark}' if it does"
    raise FrmstanError(
        f"Column '{column.name}' has {column.describe_first_match(is_invalid)}, which {problem}, "
        f"or {_format_factor_remedy(column)}."
    )


def _validate_labels(column: TextColumn, allowed_markers: Collection[str]) -> None:
    """Raise an error if the values of `column` are unlikely to be intended as the levels of a factor.

    `allowed_markers` are the placeholders, such as "?", that the user has declared to be labels.
    """
    labels = column.unique_values.to_pylist()
    is_quantity = match_pattern(column.unique_values, _QUANTITY_PATTERN)
    if is_quantity.sum() > len(labels) / 2:
        message = (
            f"Column '{column.name}' has values such as {column.describe_first_match(is_quantity)}, which are text, so "
            f"each would be a factor level. Write numbers without units or symbols, or pass "
            f"{_format_factor_remedy(column)}."
        )
        # A few repeated values, such as doses, are experimental conditions. Otherwise the values are measurements.
        if is_quantity.sum() > min(_MAX_NUMBER_LIKE_LEVELS, (column.codes >= 0).sum() / 2):
            raise FrmstanError(message)
        emit_warning(message)
    allowed_labels = pa.array([*allowed_markers, *(["-", "--"] if "+" in labels else [])], pa.string())
    is_allowed = pc.is_in(column.unique_values, allowed_labels).to_numpy(zero_copy_only=False)
    is_marker = match_pattern(column.unique_values, _PLACEHOLDER_PATTERN) & ~is_allowed
    if is_marker.any():
        marker = labels[int(is_marker.argmax())]
        raise FrmstanError(
            f"Column '{column.name}' has {column.describe_first_match(is_marker)}. Pass --na {marker!r} if it marks a "
            f"missing value, or --not-na {marker!r} if it is a label."
        )
    if all(map(_GENOTYPE_PATTERN.fullmatch, labels)):
        return
    label_by_normal_form: dict[str, str] = {}
    for label in labels:
        normal_form = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        first_label = label_by_normal_form.setdefault(normal_form, label)
        if first_label != label:
            raise FrmstanError(
                f"Column '{column.name}' has the labels {format_names([first_label, label])}, which differ only in "
                "case, spacing or Unicode form. Write them identically, or keep them distinct with "
                f"{_format_factor_remedy(column)}."
            )
