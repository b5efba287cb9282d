"""The formatting of tables and paragraphs as terminal text and as notebook HTML."""

import html
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from frmstan.markup import format_html_block

_MAX_DECIMALS = 6
_SCIENTIFIC_THRESHOLD = 1e9  # magnitudes from here up are printed in scientific notation
_RELATIVE_ROUNDING_ERROR = 1e-14  # draws that vary by less than this are constant
_LINE_WIDTH = 100
_MAX_HTML_ROWS = 60


class NamedTables(dict[str, Any]):
    """A dict of tables, or of such dicts, that prints each table under its name."""

    def __repr__(self) -> str:
        return "\n\n".join(f"{name}\n{table!r}" for name, table in _flatten_tables(self))

    def _repr_html_(self) -> str:
        fragments = (
            f"<p><b>{html.escape(name)}</b></p>{table.to_html(max_rows=_MAX_HTML_ROWS)}"
            if isinstance(table, pd.DataFrame)
            else f"<p><b>{html.escape(name)}</b>: an array of shape {table.shape}</p>"
            for name, table in _flatten_tables(self)
        )
        return format_html_block(*fragments)


def _flatten_tables(tables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each table in the nested mapping `tables`, with its keys joined by colons."""
    for name, value in tables.items():
        if isinstance(value, pd.DataFrame) and value.columns.nlevels > 1:  # too wide to print as one table
            value = {inner_name: value[inner_name] for inner_name in value.columns.unique(0)}
        if isinstance(value, Mapping):
            yield from ((f"{name}: {inner_name}", table) for inner_name, table in _flatten_tables(value))
        else:
            yield name, value


def format_estimates(table: pd.DataFrame, fixed_decimals: Mapping[str, int]) -> pd.DataFrame:
    """Return `table` as text, with the number of decimals in `fixed_decimals` for the columns that it names.

    Other columns get two decimals, or more if `Est.Error` needs them to show two significant digits.
    """
    is_constant = table["Est.Error"] < _RELATIVE_ROUNDING_ERROR * table["Estimate"].abs()
    errors = table["Est.Error"].mask(is_constant, 0).to_numpy()
    table = table.assign(**{"Est.Error": errors})
    row_decimals = [1 - math.floor(math.log10(error)) if 0 < error < 0.01 else 2 for error in errors]
    common_decimals = max((decimals for decimals in row_decimals if decimals <= _MAX_DECIMALS), default=2)

    def format_entry(value: Any, column: str, row: int) -> str:
        if not isinstance(value, float | np.floating):
            return str(value)
        value = float(value)
        if not math.isfinite(value):
            return "NA" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
        needs_more_decimals = column not in fixed_decimals and row_decimals[row] > _MAX_DECIMALS
        if needs_more_decimals and abs(value) >= 0.01:
            return f"{value:.{row_decimals[row]}f}" if row_decimals[row] < 15 else f"{value:.{common_decimals}f}"
        if abs(value) >= _SCIENTIFIC_THRESHOLD or needs_more_decimals:
            return f"{value:.3e}"
        return f"{value:z.{fixed_decimals.get(column, common_decimals)}f}"

    entries = {
        column: [format_entry(value, column, row) for row, value in enumerate(table[column])]
        for column in table.columns
    }
    return pd.DataFrame(entries, table.index)


def wrap_paragraph(text: str) -> str:
    """Wrap `text` at spaces to `_LINE_WIDTH` characters."""
    return textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
