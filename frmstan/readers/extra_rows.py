"""Detection of rows in a text file or worksheet that are not observations: Qualtrics's extra headers, and totals."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from frmstan.data.columns import QUALTRICS_IMPORT_ID, BoolArray, FloatArray
from frmstan.errors import FrmstanError, print_notice
from frmstan.readers.raw_table import RawTable, match_pattern

# The Excel export and the legacy CSV export have no ImportId row, so they are identified by a column name together
# with the question text below it.
_QUALTRICS_QUESTIONS = {("StartDate", "Start Date"), ("ResponseId", "Response ID"), ("V1", "ResponseID")}

_SUM_WORDS = (
    "totals?|grand total|sub-?total|sum|all|overall|gesamt|insgesamt|summe|gesamtergebnis|totale|totaal"
    "|totalt|somme|suma|soma|итого|всего|合计|总计|合計"
)
_STATISTIC_WORDS = "mean|average|avg|median|mittelwert|moyenne|promedio"
# A pivot table or a subtotal names its group too, as in "North Total" or "Total (n = 20)".
_SUM_PATTERN = rf"(?i)^\s*(({_SUM_WORDS}):?|(grand |sub)?total ?\(.*|.* (sub)?total)\s*$"
_STATISTIC_PATTERN = rf"(?i)^\s*({_STATISTIC_WORDS}):?\s*$"
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_MIN_UNLABELED_ADDENDS = 3
_MAX_FOOTER_ROWS = 6
_MAX_UNLABELED_ROWS = 10_000


def drop_qualtrics_headers(raw_table: RawTable) -> RawTable:
    """Drop from `raw_table` the rows of questions and import identifiers that Qualtrics writes below the header."""
    rows = list(zip(*(column[:2].to_pylist() for column in raw_table.columns), strict=True))
    header_row_count = max(
        (index + 1 for index, row in enumerate(rows) if any(map(QUALTRICS_IMPORT_ID.match, row))), default=0
    )
    if (
        rows
        and not header_row_count
        and _QUALTRICS_QUESTIONS.intersection(zip(raw_table.column_names, rows[0], strict=True))
    ):
        header_row_count = 1
    if header_row_count:
        noun = "row" if header_row_count == 1 else "rows"
        print_notice(f"Skipping {header_row_count} more header {noun} of this Qualtrics export.")
    return raw_table.slice_rows(header_row_count)


def drop_totals(raw_table: RawTable, reject_summaries: bool) -> RawTable:
    """Drop the last row of `raw_table` if it is labeled as a total and is the sum of the other rows.

    With `reject_summaries`, raise an error for any other row that seems to summarize the rest.
    """
    if raw_table.row_count < 2:
        return raw_table
    for column in [*([] if raw_table.row_names is None else [raw_table.row_names]), *raw_table.columns]:
        if not _may_contain_labels(column):
            continue
        encoded = column.dictionary_encode()
        is_sum, is_statistic = (
            match_pattern(encoded.dictionary, pattern)[encoded.indices.to_numpy()]
            for pattern in (_SUM_PATTERN, _STATISTIC_PATTERN)
        )
        if not (is_labeled := is_sum | is_statistic).any() or is_labeled.all():
            continue
        numeric_columns = [
            _parse_numbers(other_column) for other_column in raw_table.columns if other_column is not column
        ]
        if is_sum[-1] and is_labeled.sum() == 1 and any(_is_sum(values[-1], values[:-1]) for values in numeric_columns):
            print_notice(
                f"Skipping the last row of the data, '{column[-1].as_py().strip()}', which is the sum of the others."
            )
            return drop_totals(raw_table.slice_rows(0, -1), reject_summaries)
        if reject_summaries and _is_summary(raw_table, numeric_columns, is_sum, is_labeled):
            index = int(is_labeled.argmax())
            raise _create_summary_error(raw_table, index, f"is labeled '{column[index].as_py().strip()}', and")
    if reject_summaries and _is_unlabeled_total(raw_table):
        raise _create_summary_error(raw_table, raw_table.row_count - 1, "contains the sums of the rows above, and")
    return raw_table


def _create_summary_error(raw_table: RawTable, index: int, reason: str) -> FrmstanError:
    """Create the error for the summary row at `index`. `reason` is the clause that describes the evidence."""
    footer_count = raw_table.row_count - index
    is_footer = index > 0 and footer_count <= _MAX_FOOTER_ROWS
    remedy = f"Pass --skip-footer {footer_count} to end the data above it" if is_footer else "Remove such rows"
    return FrmstanError(
        f"Row {index + 1} {reason} seems to summarize other rows. "
        f"{remedy}, or pass --keep-totals if it is an observation."
    )


def _is_summary(
    raw_table: RawTable, numeric_columns: list[FloatArray], is_sum: BoolArray, is_labeled: BoolArray
) -> bool:
    """Test whether the rows flagged by `is_labeled` summarize the other rows of `numeric_columns`.

    `is_sum` flags those of them whose label denotes a sum. A label alone is not enough, because "average" or "Total"
    may be a factor level.
    """
    indices = np.flatnonzero(is_labeled)
    blocks = np.split(np.arange(raw_table.row_count), indices)
    blocks = [block[~is_labeled[block]] for block in blocks]
    numeric_columns = [values for values in numeric_columns if np.isfinite(values[~is_labeled]).any()]
    for adjacent_blocks in (blocks[:-1], blocks[1:]):  # subtotals follow their rows, or precede them
        pairs = [(index, block) for index, block in zip(indices, adjacent_blocks, strict=True) if len(block) > 1]
        if pairs and any(
            all(_is_sum(values[index], values[block]) for index, block in pairs) for values in numeric_columns
        ):
            return True
    if is_sum.sum() > 1 and any(_is_stratified_sum(values[is_sum], values[~is_labeled]) for values in numeric_columns):
        return True
    # Otherwise, summaries are adjacent, and are the first row or among the last few.
    if (
        len(indices) > 3
        or np.ptp(indices) >= len(indices)
        or not (indices[0] >= max(raw_table.row_count - _MAX_FOOTER_ROWS, 1) or indices.tolist() == [0])
    ):
        return False
    index = int(indices[0])
    other_rows = slice(1, None) if index == 0 else slice(0, index)
    if any(not column[index].as_py().strip() and _has_no_blanks(column[other_rows]) for column in raw_table.columns):
        return True
    # The largest value is no evidence of a sum in a column of row numbers, or for a replicated treatment named "all".
    measurements = [values for values in numeric_columns if not (np.diff(values) == 1).all()]
    is_only_sum = is_sum[index] and is_sum.sum() == 1
    if is_only_sum and any(values[index] > np.nanmax(values[~is_labeled]) for values in measurements):
        return True
    return any(_is_average(values[index], values[other_rows]) for values in numeric_columns)


def _is_unlabeled_total(raw_table: RawTable) -> bool:
    """Test whether the last row of `raw_table` contains column sums.

    If its label is blank, one sum is enough. Otherwise all of its numbers must be sums, and there must be at least two.
    """
    has_blank = any(not column[-1].as_py().strip() and _has_no_blanks(column[:-1]) for column in raw_table.columns)
    if not has_blank and raw_table.row_count > _MAX_UNLABELED_ROWS:
        return False
    sum_count = 0
    for column in raw_table.columns:
        if np.isnan(_parse_numbers(column[-1:])[0]):
            continue
        values = _parse_numbers(column)
        if _is_sum(values[-1], values[:-1]) and np.count_nonzero(np.nan_to_num(values[:-1])) >= _MIN_UNLABELED_ADDENDS:
            sum_count += 1
        elif not has_blank:
            return False
    return sum_count >= (1 if has_blank else 2)


def _is_sum(value: float, addends: FloatArray) -> bool:
    """Test whether `value` is the sum of the finite `addends`, of which at least two must be nonzero."""
    addends = addends[np.isfinite(addends)]
    if not np.isfinite(value) or value == 0 or np.count_nonzero(addends) < 2:
        return False
    # Each number that is not an integer may have been rounded for display.
    unit = _get_rounding_unit(np.append(addends, value))
    tolerance = min(unit * np.sqrt(len(addends)), 0.01 * abs(value)) if unit < 1 else 0
    return bool(abs(addends.sum() - value) <= tolerance + 1e-9 * abs(value))


def _is_stratified_sum(totals: FloatArray, addends: FloatArray) -> bool:
    """Test whether `totals`, such as one for each year, add up to the sum of at least twice as many `addends`."""
    return bool(np.count_nonzero(np.nan_to_num(addends)) >= 2 * len(totals) and _is_sum(float(totals.sum()), addends))


def _is_average(value: float, values: FloatArray) -> bool:
    """Test whether `value` is the mean or the median of the finite `values`, up to rounding."""
    values = values[np.isfinite(values)]
    if not np.isfinite(value) or len(np.unique(values)) < 2:
        return False
    tolerance = 0.501 * _get_rounding_unit(np.array([value])) + 1e-9 * abs(value)
    return bool(min(abs(values.mean() - value), abs(np.median(values) - value)) <= tolerance)


def _get_rounding_unit(values: FloatArray) -> float:
    """Return the largest of 1, 0.1, 0.01 and so on of which all `values` are multiples, or 0 if it is very small."""
    return next((10.0**-digits for digits in range(10) if (np.round(values, digits) == values).all()), 0.0)


def _may_contain_labels(column: Any) -> bool:
    """Test the first and last values of `column` for letters, to avoid searching the whole of a numeric column."""
    return bool(match_pattern(pa.concat_arrays([column[:10], column[-10:]]), r"\pL").any())


def _has_no_blanks(column: Any) -> bool:
    return not match_pattern(column, r"^\s*$").any()


def _parse_numbers(column: Any) -> FloatArray:
    """Parse `column` as numbers, with NaN for other text. The numbers are only compared, so they are not validated."""
    has_decimal_comma = match_pattern(column, r",(\d{1,2}|\d{4,})\D*$|^\s*-?0,").any()
    texts = pc.replace_substring_regex(column, rf"[{'.' if has_decimal_comma else ','}\s'%$€£\x{{a0}}]", "")
    texts = pc.replace_substring(texts, ",", ".")
    return np.asarray(pc.if_else(match_pattern(texts, _NUMBER_PATTERN), texts, "nan").cast(pa.float64()))
