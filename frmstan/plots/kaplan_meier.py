"""The Kaplan-Meier overlay: the observed survival curve over those of simulated data sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from frmstan.ir.expr import Array
from frmstan.plots.canvas import is_single_axes, open_canvas
from frmstan.plots.figure import DARK_BLUE, MID_BLUE, escape_mathtext, get_colors, wrap_label
from frmstan.plots.ppc import OBSERVED_LABEL, SIMULATED_LABEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

type StepCurve = tuple[Array, Array]  # event times, and the survival probability after each

_MAX_CENSORING_MARKS = 100  # more would hide the curve


@dataclass(frozen=True, eq=False)
class KaplanMeierGroup:
    """The Kaplan-Meier curves of one group of rows, which are drawn over `time_range`."""

    title: str
    observed: StepCurve
    simulated: Sequence[StepCurve]
    censored_times: Array
    time_range: tuple[float, float]


def plot_kaplan_meier_overlay(
    groups: Sequence[KaplanMeierGroup], time_name: str, is_ordered: bool, ax: object
) -> Figure:
    """Plot `groups` against `time_name`, in one panel each unless the user's `ax` is a single axes.

    In that case the groups get colors, which are sequential if `is_ordered`.
    """
    from matplotlib.lines import Line2D

    panel_count = 1 if is_single_axes(ax) else len(groups)
    panel_size = (3.2, 2.8) if panel_count > 1 else (6.4, 4.2)
    with open_canvas(ax, panel_count, panel_size=panel_size, shares_axes=True) as canvas:
        handles = {}
        if panel_count < len(groups):
            for group, color in zip(groups, get_colors(len(groups), is_ordered), strict=True):
                handles[wrap_label(group.title)] = _plot_group(canvas.axes[0], group, color, color)
        else:
            for panel, group in zip(canvas.axes, groups, strict=True):
                handles[OBSERVED_LABEL] = _plot_group(panel, group, DARK_BLUE, MID_BLUE)
                if group.title:
                    panel.set_title(wrap_label(group.title, 30), fontsize="medium")
        for panel in canvas.axes:
            panel.set(xlabel=escape_mathtext(time_name), ylabel="Survival probability", ylim=(0, 1.02))
        handles[SIMULATED_LABEL] = Line2D([], [], color="0.6" if panel_count < len(groups) else MID_BLUE, linewidth=0.8)
        canvas.merge_axis_labels()
        canvas.add_legend(handles, "outside upper center", 2)
    return canvas.figure


def _plot_group(ax: Axes, group: KaplanMeierGroup, observed_color: str, simulated_color: str) -> Line2D:
    """Plot `group` on `ax` with `observed_color` and `simulated_color`, and return the line of the observed curve."""
    alpha = min(0.6, max(0.05, 1.5 / len(group.simulated) ** 0.5))
    for curve in group.simulated:
        ax.step(*_extend_curve(curve, group), where="post", color=simulated_color, linewidth=0.8, alpha=alpha, zorder=1)
    times, survival = _extend_curve(group.observed, group)
    if 0 < len(group.censored_times) <= _MAX_CENSORING_MARKS:
        heights = survival[np.searchsorted(times, group.censored_times, "right") - 1]
        ax.scatter(group.censored_times, heights, marker="|", color=observed_color, linewidths=1, zorder=2)
    return ax.step(times, survival, where="post", color=observed_color, linewidth=2, label=OBSERVED_LABEL)[0]


def _extend_curve(curve: StepCurve, group: KaplanMeierGroup) -> StepCurve:
    """Return `curve` with a point at each end of the time range of `group`."""
    (start, end), survival = group.time_range, np.append(1, curve[1])
    return np.concatenate([[start], np.maximum(curve[0], start), [end]]), np.append(survival, survival[-1])
