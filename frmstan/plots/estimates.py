"""The plot of a table of estimates: points with intervals, or lines with ribbons."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.plots.canvas import is_single_axes, open_canvas
from frmstan.plots.figure import escape_mathtext, get_colors, set_category_ticks, wrap_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS = 100
_DODGE_WIDTH = 0.6  # the width that the series at one level occupy, relative to the distance between levels
_INCHES_PER_LEVEL, _MAX_PANEL_HEIGHT = 0.24, 20.0
_MAX_VERTICAL_LEVELS, _MAX_LABELED_LEVELS = 10, 80


def plot_estimates(
    table: pd.DataFrame,
    limit_names: tuple[str, str],
    label_names: Sequence[str],
    roles: Mapping[str, Sequence[str]],
    value_name: str,
    null_value: float | None,
    ax: object,
    allows_curves: bool,
    ordered_levels: Mapping[str, Sequence[str]],
) -> Figure:
    """Plot the column "Estimate" of `table`, with the interval `limit_names`, on an axis labeled `value_name`.

    `roles` has the user's columns for "x", "color" and "panel", and `label_names` fill the others. Effects, which have
    a `null_value`, get a reference line. A factor gets horizontal intervals for effects or for many levels. A single
    `ax` gets no panels, and a single panel is titled by the labels that have only one value. Without `allows_curves`,
    a numeric axis also gets points. The columns in `ordered_levels` get ordered colors.
    """
    x_names, color_names, panel_names = _assign_roles(table, label_names, roles, allows_panels=not is_single_axes(ax))
    hidden_names = [name for name in label_names if name not in (*x_names, *color_names)]
    panel_names = panel_names or [name for name in hidden_names if table[name].nunique(dropna=False) == 1]
    is_numeric = len(x_names) == 1 and _is_numeric(table[x_names[0]])
    is_dense = is_numeric and not allows_curves
    x_codes, x_labels = _encode_levels(table, x_names)
    is_horizontal = not is_numeric and (null_value is not None or len(x_labels) > _MAX_VERTICAL_LEVELS)
    color_codes, color_labels = _encode_levels(table, color_names)
    panel_codes, panel_labels = _encode_levels(table, panel_names, include_names=True)
    if len(panel_labels) > _MAX_PANELS:
        raise FrmstanError(
            f"The figure would have {len(panel_labels)} panels, but the maximum is {_MAX_PANELS}. Select fewer rows."
        )
    height = _INCHES_PER_LEVEL * len(x_labels) * max(1, len(color_labels) / 2) if is_horizontal else 0
    panel_size = (4.8, float(np.clip(height + 1, 3.4, _MAX_PANEL_HEIGHT)))
    series_count, handles = len(color_labels), {}
    offsets = (np.arange(series_count) - (series_count - 1) / 2) * _DODGE_WIDTH / series_count
    x = table[x_names[0]].to_numpy(float) if is_numeric else x_codes + offsets[color_codes]
    values, colors = (
        table[["Estimate", *limit_names]].to_numpy(float),
        _select_colors(color_names, color_labels, ordered_levels),
    )
    with open_canvas(ax, len(panel_labels), panel_size=panel_size, shares_axes=True) as canvas:
        for panel_index, panel_ax in enumerate(canvas.axes):
            for series_index in np.unique(color_codes[panel_codes == panel_index]):
                rows = np.flatnonzero((panel_codes == panel_index) & (color_codes == series_index))
                rows = rows[np.argsort(x[rows], kind="stable")]
                is_curve = allows_curves and is_numeric and len(rows) > 1 and len(np.unique(x[rows])) == len(rows)
                handles[series_index] = _plot_series(
                    panel_ax, x[rows], values[rows], colors[series_index], is_curve, is_horizontal, is_dense
                )
            if null_value is not None:
                add_line = panel_ax.axvline if is_horizontal else panel_ax.axhline
                add_line(null_value, color="0.6", linewidth=0.8, linestyle="--", zorder=0)
            axis_labels = [escape_mathtext(", ".join(x_names)), escape_mathtext(value_name)]
            if is_horizontal:
                step = -(-len(x_labels) // _MAX_LABELED_LEVELS)
                panel_ax.set_yticks(range(0, len(x_labels), step), map(escape_mathtext, x_labels[::step]))
                panel_ax.set_ylim(len(x_labels) - 0.4, -0.6)
                axis_labels.reverse()
            elif not is_numeric:
                set_category_ticks(panel_ax, x_labels)
            panel_ax.set(xlabel=axis_labels[0], ylabel=axis_labels[1])
            if panel_names:
                panel_ax.set_title(wrap_label(panel_labels[panel_index]), fontsize="medium")
        if color_names:
            canvas.add_legend(
                {wrap_label(label): handles[index] for index, label in enumerate(color_labels)},
                "outside right center",
                1 + series_count // 14,
                title=wrap_label(", ".join(color_names), 24),
                fontsize="small",
            )
    return canvas.figure


def _select_colors(
    names: Sequence[str], labels: Sequence[str], ordered_levels: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return a color for each of the `labels` of the columns `names`, by its rank if they are in `ordered_levels`."""
    levels = ordered_levels.get(names[0], ()) if len(names) == 1 else ()
    colors_by_level = dict(zip(levels, get_colors(len(levels), is_ordered=True), strict=True))
    return [colors_by_level[label] for label in labels] if set(labels) <= set(levels) else get_colors(len(labels))


def _assign_roles(
    table: pd.DataFrame, label_names: Sequence[str], roles: Mapping[str, Sequence[str]], allows_panels: bool
) -> tuple[list[str], list[str], list[str]]:
    """Return the columns of `table` for the x axis, the colors and the panels: `roles`, completed by `label_names`."""
    if roles.get("panel") and not allows_panels:
        raise FrmstanError("One ax cannot hold several panels. Pass one axes for each panel, or omit panel.")
    assigned_names = {name for names in roles.values() for name in names}
    free_names = [name for name in label_names if name not in assigned_names]
    # A column that is nested in the previous one, as the contrasts of each term are, shares its role.
    units: list[list[str]] = []
    for name in (name for name in free_names if table[name].nunique(dropna=False) > 1):
        if units and table.groupby(name, observed=True)[units[-1][0]].nunique().max() == 1:
            units[-1].append(name)
        else:
            units.append([name])
    if "x" not in roles:
        x_names = units.pop(0) if units else free_names[:1]
    else:
        x_names = list(roles["x"])
        if units and not table.duplicated([*assigned_names, *chain(*units[1:])]).any():
            units.pop(0)  # the default x axis is redundant
    color_names = list(roles["color"]) if "color" in roles else units.pop(0) if units else []
    if allows_panels:
        return x_names, color_names, [*roles.get("panel", ()), *chain(*units)]
    return x_names, [*color_names, *chain(*units)], []


def _is_numeric(column: pd.Series[Any]) -> bool:
    """Return whether `column` has several numbers that are not only 0 and 1."""
    return column.dtype.kind in "iuf" and column.nunique() > 1 and not column.isin([0, 1]).all()


def _encode_levels(table: pd.DataFrame, names: Sequence[str], include_names: bool = False) -> tuple[Any, list[str]]:
    """Return each row's code for the columns `names` of `table`, and the label of each code."""
    if not names:
        return np.zeros(len(table), dtype=int), [""]
    codes = table.groupby(list(names), sort=False, observed=True, dropna=False).ngroup().to_numpy()
    labels = [
        ", ".join(
            (f"{name} = " if include_names else "") + (f"{value:.4g}" if isinstance(value, float) else str(value))
            for name, value in zip(names, row, strict=True)
        )
        for row in table[list(names)].take(np.unique(codes, return_index=True)[1]).itertuples(index=False)
    ]
    return codes, labels


def _plot_series(ax: Axes, x: Any, values: Any, color: str, is_curve: bool, is_horizontal: bool, is_dense: bool) -> Any:
    """Plot `values`, whose columns are estimates and limits, at `x` on `ax` in `color`. Return the legend handle.

    `is_curve` selects a line with a ribbon. Other intervals may be `is_horizontal`, and are faint if `is_dense`.
    """
    estimates, lower, upper = values.T
    if is_curve:
        ax.fill_between(x, lower, upper, color=color, alpha=0.22, linewidth=0)
        return ax.plot(x, estimates, color=color, linewidth=2)[0]
    (ax.hlines if is_horizontal else ax.vlines)(
        x, lower, upper, color=color, linewidth=1.5, alpha=0.25 if is_dense else 1
    )
    return ax.plot(
        *((estimates, x) if is_horizontal else (x, estimates)), "o", color=color, markersize=3 if is_dense else 5
    )[0]
