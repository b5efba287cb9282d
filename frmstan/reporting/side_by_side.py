"""The table of several fits side by side, with a column of formatted estimates for each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from frmstan.posterior.report_table import ReportTable, build_report_table
from frmstan.posterior.sections import COEFFICIENTS_TITLE
from frmstan.posterior.summary import Summary


@dataclass(frozen=True, eq=False)
class FitColumn:
    """The results of one fit. `ratios`, if given, replaces the coefficients, and `statistics` are the last rows."""

    summary: Summary
    ratios: pd.DataFrame | None
    row_count: int
    statistics: Mapping[str, float]


def tabulate_fits(columns: Mapping[str, FitColumn], digits: int, notes: Sequence[str]) -> ReportTable:
    """Return `columns` side by side, with at least `digits` decimals, and with `notes`. An absent entry is empty."""
    entries = {name: _format_parameters(column, digits) for name, column in columns.items()}
    # A key has the section too, because a covariate can have the name of a parameter.
    all_keys = dict.fromkeys(key for column in entries.values() for key in column)
    titles = list(dict.fromkeys([COEFFICIENTS_TITLE, *(title for title, _ in all_keys)]))
    keys = sorted(all_keys, key=lambda key: titles.index(key[0]))
    for name, column in columns.items():
        entries[name]["counts", "Observations"] = str(column.row_count)
        entries[name] |= {("counts", f"{group}: levels"): str(n) for group, n in column.summary.level_counts.items()}
        entries[name] |= {("fit", label): f"{value:.1f}" for label, value in column.statistics.items()}
    footer_keys = dict.fromkeys(key for column in entries.values() for key in column if key not in all_keys)
    keys += sorted(footer_keys, key=lambda key: key[0])
    rows = {name: [column.get(key, "") for key in keys] for name, column in entries.items()}
    return build_report_table(pd.DataFrame(rows, pd.Index([label for _, label in keys], name="term")), notes)


def _format_parameters(column: FitColumn, digits: int) -> dict[tuple[str, str], str]:
    """Return the text of each parameter of `column`, with at least `digits` decimals, by section and row name."""
    entries = {}
    for (title, group), section in column.summary.sections.items():
        table = section.iloc[:, [0, 2, 3]].add_prefix(f"{group}: " if group else "", axis=0)
        if title == COEFFICIENTS_TITLE and (ratios := column.ratios) is not None:
            table = ratios.iloc[:, [2, 4, 5]].set_axis(ratios["term"] + " (" + ratios["ratio"] + ")")
        for name, estimate, lower, upper in table.itertuples():
            entries[title, name] = _format_interval(estimate, lower, upper, digits)
    return entries


def _format_interval(estimate: float, lower: float, upper: float, digits: int) -> str:
    """Return `estimate` and the limits `lower` and `upper`, with `digits` decimals, or more if they are too close."""
    if not upper - lower > 1e-12 * abs(estimate):  # a constant, or an estimate without a standard error
        return f"{estimate:z.{digits}f}" if abs(estimate) >= 0.1 else f"{estimate:z.{max(digits, 1)}g}"
    if math.isfinite(upper - lower):
        digits = max(digits, min(digits, 2) - 1 - math.floor(math.log10(upper - lower)))
    texts = [f"{value:z.{digits}{'e' if abs(value) >= 1e9 else 'f'}}" for value in (estimate, lower, upper)]
    return "{} [{}, {}]".format(*texts)
