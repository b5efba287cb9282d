"""The data frame of results for publication, which displays notes and exports users' text as text."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pandas as pd

from frmstan.markup import (
    escape_latex,
    escape_markdown,
    escape_spreadsheet_formula,
    format_html_block,
    format_html_paragraph,
)
from frmstan.posterior.formatting import wrap_paragraph

_DISPLAY_WIDTH = 120  # a wider table wraps, because pandas would otherwise hide its estimates


class ReportTable(pd.DataFrame):
    """A data frame with notes, whose exports escape each label and text value for the target format."""

    _metadata: ClassVar[list[str]] = ["_notes"]
    _notes: tuple[str, ...] = ()

    @property
    def _constructor(self) -> type[ReportTable]:
        return type(self)

    def to_latex(self, *args: Any, escape: bool | None = True, **keywords: Any) -> Any:
        """Call pandas's `to_latex` with `args` and `keywords`. With `escape=False`, the text is LaTeX code."""
        table = self._escape_text(escape_latex if escape else str, keywords)
        return table.to_latex(*args, escape=False, **keywords)

    def to_markdown(self, *args: Any, **keywords: Any) -> Any:
        """Call pandas's `to_markdown` with `args` and `keywords`, with a column for each level of the index."""
        table = self._escape_text(escape_markdown, keywords)
        if keywords.pop("index", True):
            table = table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
        text_indices = [index for index, dtype in enumerate(table.dtypes) if dtype.kind == "O"]
        keywords.setdefault("disable_numparse", text_indices if len(table) else False)  # "007" must not become 7
        return table.astype(object).to_markdown(*args, index=False, **keywords)

    def to_csv(self, *args: Any, **keywords: Any) -> Any:
        """Call pandas's `to_csv` with `args` and `keywords`. Text that would be a formula gets an apostrophe."""
        return self._escape_text(escape_spreadsheet_formula, keywords).to_csv(*args, **keywords)

    def to_excel(self, *args: Any, **keywords: Any) -> None:  # type: ignore[misc]
        """Call pandas's `to_excel` with `args` and `keywords`. Text that would be a formula gets an apostrophe."""
        self._escape_text(escape_spreadsheet_formula, keywords).to_excel(*args, **keywords)

    def __repr__(self) -> str:
        with pd.option_context("display.max_columns", None, "display.width", _DISPLAY_WIDTH):
            return "\n".join([super().__repr__(), *map(wrap_paragraph, self._get_notes())])

    def _repr_html_(self) -> str | None:
        table_html = pd.DataFrame(self)._repr_html_()  # type: ignore[operator]
        return table_html and format_html_block(table_html, *map(format_html_paragraph, self._get_notes()))

    def _get_notes(self) -> Sequence[str]:
        """Return the sentences that are displayed below the table."""
        return self._notes

    def _escape_text(self, escape: Callable[[str], str], keywords: dict[str, Any]) -> pd.DataFrame:
        """Return a plain copy with `escape` applied to its text, and update the column names in `keywords` to match."""

        def escape_value(value: Any) -> Any:
            if isinstance(value, tuple):  # a label of a MultiIndex
                return tuple(map(escape_value, value))
            return escape(value) if isinstance(value, str) else value

        if keywords.get("columns") is not None:
            keywords["columns"] = list(map(escape_value, keywords["columns"]))
        if isinstance(formatters := keywords.get("formatters"), dict):
            keywords["formatters"] = {escape_value(name): formatter for name, formatter in formatters.items()}
        table = pd.DataFrame(self).rename(index=escape_value, columns=escape_value)
        for index, dtype in enumerate(table.dtypes):
            if dtype.kind == "O":
                table.isetitem(index, table.iloc[:, index].astype(object).map(escape_value).array)
        table.index.names, table.columns.names = (list(map(escape_value, axis.names)) for axis in table.axes)
        return table


def build_report_table(table: pd.DataFrame, notes: Sequence[str] = ()) -> ReportTable:
    """Return `table` as a `ReportTable` that displays `notes`."""
    result = ReportTable(table)
    result._notes = tuple(notes)
    return result
