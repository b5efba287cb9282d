"""Forest and caterpillar plots: one interval for each level of a grouping factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from frmstan.ir.expr import Array
from frmstan.plots.canvas import open_canvas
from frmstan.plots.figure import DARK_BLUE, MID_BLUE, escape_mathtext, set_log_scale, wrap_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POOLED_COLOR, _OBSERVED_COLOR = "#d55e00", "0.55"
_MAX_LABELED_LEVELS, _MAX_LABEL_LENGTH = 120, 60
_MIN_FONT_SIZE, _MAX_FONT_SIZE = 4.0, 10.0
_OBSERVED_OFFSETS = (0.12, 0.62)  # the range below a level's row that its observations occupy


@dataclass(frozen=True, eq=False)
class LevelIntervals:
    """The intervals of one panel. Each is a row of an estimate, a lower limit and an upper limit."""

    value_name: str
    levels: Sequence[str]
    intervals: Array  # one for each of `levels`, from the top down
    null_value: float | None
    pooled: Array | None
    observed: Array  # there may be none
    observed_level_indices: Array


def plot_level_intervals(
    panels: Sequence[LevelIntervals], group: str, prob: float, log_scale: bool, annotate: bool | None, ax: object
) -> Figure:
    """Plot `panels`, whose intervals of probability `prob` belong to the levels of `group`, in the user's `ax`.

    `log_scale` makes the x axis logarithmic. `annotate` prints the values to the right of each panel: if it is None,
    only in a figure or subfigure, where they cannot overlap another plot.
    """
    with open_canvas(ax, len(panels), min(len(panels), 3), _compute_panel_size(panels[0], annotate)) as canvas:
        handles: dict[str, Any] = {}
        for panel_ax, panel in zip(canvas.axes, panels, strict=True):
            plot = _LevelPanel(panel_ax, panel)
            handles |= plot.plot_intervals()
            if log_scale:
                set_log_scale(panel_ax, "x")
            plot.plot_null_value(log_scale)
            plot.add_labels(group, canvas.container is not None if annotate is None else annotate)
            panel_ax.set_xlabel(wrap_label(f"{panel.value_name}, with {100 * prob:.10g}% intervals", 56))
        if len(panels[0].observed):
            canvas.add_legend(handles, "outside upper center", len(handles))
    return canvas.figure


def _compute_panel_size(panel: LevelIntervals, annotate: bool | None) -> tuple[float, float]:
    """Return the inches that `panel` needs, with a column of values unless `annotate` is False."""
    if len(panel.levels) > _MAX_LABELED_LEVELS:
        return 5.6, 5.6
    label_width = 0.085 * min(max(map(len, panel.levels)), _MAX_LABEL_LENGTH)
    row_height = 0.3 if len(panel.observed) else 0.2
    return 4.2 + label_width + 1.8 * (annotate is not False), 1.4 + row_height * len(panel.levels)


class _LevelPanel:
    """The plot of `panel` on `ax`. If the rows are too narrow for text, it has thin lines and no level labels."""

    def __init__(self, ax: Axes, panel: LevelIntervals) -> None:
        self.ax, self.panel = ax, panel
        level_count = len(panel.levels)
        self.row_unit = max(1, level_count / 40)  # the height of the pooled row, which stays visible among thousands
        self.pooled_y = level_count - 0.5 + self.row_unit
        bottom = level_count - 0.5 + self.row_unit * (0.3 if panel.pooled is None else 1.7)
        ax.set_ylim(bottom, -0.3 - 0.4 * self.row_unit)
        self.row_points = 72 * ax.bbox.height / ax.figure.dpi / (bottom + 1)
        self.has_labels = level_count <= _MAX_LABELED_LEVELS and self.row_points >= _MIN_FONT_SIZE

    def plot_intervals(self) -> dict[str, Any]:
        """Plot the estimated, observed and pooled intervals, and return their legend handles by label."""
        ax, panel = self.ax, self.panel
        y = np.arange(len(panel.levels))
        handles = {"Model estimate": self._plot_series(y, panel.intervals, MID_BLUE, DARK_BLUE, "o", zorder=3)}
        if len(panel.observed):
            handles["Observed"] = self._plot_series(
                self._compute_observed_y(), panel.observed, "0.75", _OBSERVED_COLOR, "s", zorder=1
            )
        if panel.pooled is not None:
            estimate, lower, upper = panel.pooled
            half_height = min(0.35 * self.row_unit, 7 / self.row_points)
            diamond_y = self.pooled_y + half_height * np.array([0, 1, 0, -1])
            ax.fill([lower, estimate, upper, estimate], diamond_y, color=_POOLED_COLOR, zorder=5)
            ax.axvline(estimate, color=_POOLED_COLOR, linewidth=0.9, zorder=2 if self.has_labels else 5)
        return handles

    def _plot_series(self, y: Array, intervals: Array, line_color: str, color: str, marker: str, zorder: int) -> Any:
        """Plot `intervals` at `y` in `line_color`, and their estimates as a `marker` in `color`. Return a handle."""
        from matplotlib.lines import Line2D

        estimates, lower, upper = intervals.T
        line_width = float(np.clip(self.row_points / 4, 0.25, 1.6))
        style: dict[str, Any] = {"rasterized": len(y) > 1000, "zorder": zorder}
        self.ax.hlines(y, lower, upper, color=line_color, linewidth=line_width, **style)
        size = float(np.clip(self.row_points / 2.5, 1.8, 5)) * (1 if marker == "o" else 0.8)
        self.ax.plot(estimates, y, marker, color=color, markersize=size, markeredgewidth=0, **style)
        return Line2D([], [], color=line_color, marker=marker, markerfacecolor=color, markeredgewidth=0, markersize=5)

    def _compute_observed_y(self) -> Array:
        """Return the y coordinate of each observation. Those of one level are evenly spaced below its row."""
        level_indices = self.panel.observed_level_indices
        order, counts = np.argsort(level_indices, kind="stable"), np.bincount(level_indices)
        ranks = np.argsort(order) - (counts.cumsum() - counts)[level_indices]
        y: Array = level_indices + np.interp((ranks + 1) / (counts[level_indices] + 1), (0, 1), _OBSERVED_OFFSETS)
        return y

    def plot_null_value(self, log_scale: bool) -> None:
        """Mark the value of no effect, unless it is too far from the intervals on the axis that `log_scale` selects."""
        null_value = self.panel.null_value
        if null_value is None or (log_scale and null_value <= 0):
            return
        values = np.array([*self.ax.get_xlim(), null_value])
        lower, upper, null = np.log(values) if log_scale else values
        if abs(null - (lower + upper) / 2) < abs(upper - lower):
            self.ax.axvline(null_value, color="0.3", linewidth=0.8, linestyle="--", zorder=2 if self.has_labels else 5)

    def add_labels(self, group: str, annotate: bool) -> None:
        """Label the rows with the levels of `group` if they fit, and with their values too if `annotate`."""
        ax, panel = self.ax, self.panel
        count = len(panel.levels) if self.has_labels else 0
        y, intervals = [float(index) for index in range(count)], list(panel.intervals[:count])
        labels = [escape_mathtext(_shorten_label(level)) for level in panel.levels[:count]]
        if panel.pooled is not None:
            y, labels, intervals = [*y, self.pooled_y], [*labels, "Pooled"], [*intervals, panel.pooled]
        font_size = min(self.row_points, _MAX_FONT_SIZE) if self.has_labels else _MAX_FONT_SIZE
        ax.set_yticks(y, labels, fontsize=font_size)
        ax.tick_params(axis="y", length=0)
        ax.set_ylabel(wrap_label(group if self.has_labels else f"{group} ({len(panel.levels):,} levels)"))
        if annotate and intervals:
            value_axis = ax.secondary_yaxis("right")
            value_axis.set_ticks(y, _format_intervals(np.array(intervals)), fontsize=0.9 * font_size)
            value_axis.tick_params(length=0)
            value_axis.spines["right"].set_visible(False)


def _shorten_label(label: str) -> str:
    """Return `label` on one line, without its middle if it is longer than `_MAX_LABEL_LENGTH`."""
    label, half_length = " ".join(label.split()), _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half_length]}…{label[1 - half_length :]}"


def _format_intervals(intervals: Array) -> list[str]:
    """Format each of `intervals` as "estimate [lower, upper]", with two or more digits of the narrowest width."""
    widths = intervals[:, 2] - intervals[:, 1]
    min_digits = 0 if (np.abs(intervals[:, 0]) >= 100).any() else 2
    digits = int(np.clip(1 - np.floor(np.log10(widths[widths > 0].min(initial=np.inf))), min_digits, 12))
    return ["{:.{n}f} [{:.{n}f}, {:.{n}f}]".format(*interval, n=digits) for interval in intervals]
