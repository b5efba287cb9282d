"""Plots of parameter draws and convergence diagnostics. The keys of `PLOT_TYPES` are bayesplot's names.

Each function draws in `target`, which is the user's `ax`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.plots import panels
from frmstan.plots.canvas import Canvas, open_canvas
from frmstan.plots.figure import (
    DARK_BLUE,
    LIGHT_BLUE,
    MID_BLUE,
    escape_mathtext,
    estimate_density,
    get_colors,
    wrap_label,
)
from frmstan.stats.summaries import summarize_draws

MAX_PANELS, _MAX_ROWS, _MAX_PAIRS_VARIABLES = 36, 200, 7
_MAX_LEGEND_CHAINS = 8
_DIVERGENCE_COLOR = "#d62728"


@dataclass(frozen=True)
class ChainData:
    """The draws to plot. The diagnostics are callables, because approximate draws have none."""

    names: list[str]
    chains: Array  # (variables, chains, draws)
    is_divergent: Array  # (chains, draws)
    compute_rhat: Callable[[], Array]
    compute_ess: Callable[[], Array]
    inner_probs: tuple[float, float] = (0.25, 0.75)
    outer_probs: tuple[float, float] = (0.05, 0.95)

    @property
    def draws(self) -> Array:
        """The draws with the chains concatenated, as (variables, draws)."""
        return self.chains.reshape(len(self.names), -1)


def plot_histograms_and_traces(data: ChainData, target: object) -> Figure:
    """Plot a histogram and a trace for each variable in `data`."""
    with open_canvas(target, 2 * len(data.names), 2 if len(data.names) <= 8 else 4, (4.2, 1.7)) as canvas:
        axes = canvas.axes
        for name, chains, histogram_ax, trace_ax in zip(data.names, data.chains, axes[::2], axes[1::2], strict=True):
            panels.plot_histogram(histogram_ax, chains)
            _plot_trace_with_divergences(trace_ax, chains, data.is_divergent)
            _set_title(histogram_ax, name)
            _set_title(trace_ax, name)
        _add_chain_legend(canvas, data, show_divergences=True)
    return canvas.figure


def plot_hypotheses(titles: Sequence[str], samples: pd.DataFrame, priors: pd.DataFrame, target: object) -> Figure:
    """Plot the density of each column of `samples` under `titles`, over the same column of `priors` if it exists."""
    if len(titles) > MAX_PANELS:
        raise FrmstanError(f"{len(titles):,} hypotheses are too many for one figure. Plot columns of .samples instead.")
    with open_canvas(target, len(titles), panel_size=(3.8, 2.4)) as canvas:
        for ax, title, column in zip(canvas.axes, titles, samples, strict=True):
            draws = samples[column].to_numpy()
            ax.fill_between(*estimate_density(draws), facecolor=MID_BLUE, edgecolor=DARK_BLUE, alpha=0.8, zorder=2)
            if column in priors:
                # Plot the prior only near the posterior and zero: its full range would dwarf the posterior.
                lower, upper = min(draws.min(), 0), max(draws.max(), 0)
                prior_draws, margin = priors[column].to_numpy(), (upper - lower) / 2
                limits = max(prior_draws.min(), lower - margin), min(prior_draws.max(), upper + margin)
                if limits[0] < limits[1]:
                    grid, density = estimate_density(prior_draws, limits)
                    ax.fill_between(grid, density, facecolor=LIGHT_BLUE, edgecolor=MID_BLUE, alpha=0.8, zorder=1)
            ax.axvline(0, color="black", linestyle="--", linewidth=0.8)
            panels.hide_y_axis(ax)
            _set_title(ax, title)
        if priors.shape[1]:
            handles = {"Posterior": Patch(color=MID_BLUE), "Prior": Patch(color=LIGHT_BLUE)}
            canvas.add_legend(handles, "outside lower center", 2)
    return canvas.figure


def _set_title(ax: Axes, text: str) -> None:
    """Set the title of `ax` to `text`, wrapped and escaped."""
    ax.set_title(wrap_label(text), fontsize="medium")


def _plot_trace_with_divergences(ax: Axes, chains: Array, is_divergent: Array) -> None:
    """Plot the traces of `chains` on `ax`, and mark each draw at which `is_divergent` is true for any chain."""
    panels.plot_trace(ax, chains)
    draw_indices = np.flatnonzero(is_divergent.any(axis=0))
    ax.vlines(draw_indices, 0, 0.06, color=_DIVERGENCE_COLOR, linewidth=0.8, transform=ax.get_xaxis_transform())


def _add_chain_legend(canvas: Canvas, data: ChainData, show_divergences: bool = False) -> None:
    """Add a legend to `canvas` for the chains in `data`, and for its divergences if `show_divergences`."""
    chain_count = data.chains.shape[1]
    colors = get_colors(chain_count) if 1 < chain_count <= _MAX_LEGEND_CHAINS else []
    handles = {f"Chain {index}": Line2D([], [], color=color) for index, color in enumerate(colors)}
    if show_divergences and data.is_divergent.any():
        handles["Divergent"] = Line2D([], [], color=_DIVERGENCE_COLOR, marker="|", linestyle="")
    canvas.add_legend(handles, "outside lower center", 5 if show_divergences else 4, fontsize=8)


def _plot_facets(
    plot_panel: Callable[[Axes, Array], None],
    data: ChainData,
    target: object,
    show_legend: bool = True,
    x_label: str = "",
) -> Figure:
    """Call `plot_panel` for each variable in `data`, on a panel with `x_label`. `show_legend` adds a chain legend."""
    with open_canvas(target, len(data.names), panel_size=(3.4, 2.3)) as canvas:
        for ax, name, chains in zip(canvas.axes, data.names, data.chains, strict=True):
            plot_panel(ax, chains)
            ax.set_xlabel(x_label)
            _set_title(ax, name)
        if show_legend:
            _add_chain_legend(canvas, data, show_divergences=x_label == "Draw")
    return canvas.figure


def _plot_traces(data: ChainData, target: object) -> Figure:
    """Plot a trace for each variable in `data`."""
    plot_panel = partial(_plot_trace_with_divergences, is_divergent=data.is_divergent)
    return _plot_facets(plot_panel, data, target, x_label="Draw")


@contextmanager
def _open_row_canvas(
    data: ChainData, target: object, x_label: str, row_height: float = 0.28
) -> Iterator[tuple[Canvas, Axes, Array]]:
    """Open one panel with `x_label` and a row of `row_height` inches for each variable in `data`, from the top down.

    Yield the canvas, the panel and the y coordinate of each row.
    """
    width = 5 + 0.085 * max(map(len, data.names))
    with open_canvas(target, panel_size=(width, 1 + row_height * len(data.names))) as canvas:
        (ax,), y = canvas.axes, -np.arange(len(data.names))
        ax.set_yticks(y, [escape_mathtext(name) for name in data.names])
        ax.set(ylim=(y[-1] - 0.7, 0.9), xlabel=x_label)
        yield canvas, ax, y


def _plot_intervals(data: ChainData, target: object) -> Figure:
    """Plot the median and the inner and outer credible intervals of each variable in `data`."""
    percentages = [f"{100 * (upper - lower):.10g}%" for lower, upper in (data.inner_probs, data.outer_probs)]
    x_label = f"Median, with {percentages[0]} and {percentages[1]} intervals"
    with _open_row_canvas(data, target, x_label) as (canvas, ax, y):
        summary = summarize_draws(data.draws.T, (*data.inner_probs, *data.outer_probs), robust=True)
        median, _, inner_lower, inner_upper, outer_lower, outer_upper = summary.T
        ax.hlines(y, outer_lower, outer_upper, color=MID_BLUE, linewidth=1.2)
        ax.hlines(y, inner_lower, inner_upper, color=DARK_BLUE, linewidth=3.5)
        ax.plot(median, y, "o", markerfacecolor=LIGHT_BLUE, markeredgecolor=DARK_BLUE, markersize=5)
        if outer_lower.min() < 0 < outer_upper.max():
            ax.axvline(0, color="lightgrey", zorder=0)
    return canvas.figure


def _plot_areas(data: ChainData, target: object) -> Figure:
    """Plot the density of each variable in `data`, with its median marked and its inner interval shaded."""
    percentage = f"{100 * (data.inner_probs[1] - data.inner_probs[0]):.10g}%"
    x_label = f"Density, with the median and the {percentage} interval"
    with _open_row_canvas(data, target, x_label, row_height=0.5) as (canvas, ax, baselines):
        for baseline, draws in zip(baselines, data.draws, strict=True):
            grid, density = estimate_density(draws)
            lower, median, upper = np.quantile(draws, sorted((*data.inner_probs, 0.5)))
            y = baseline + 0.8 * density / density.max()
            ax.fill_between(
                grid, baseline, y, where=list((lower <= grid) & (grid <= upper)), color=LIGHT_BLUE, linewidth=0
            )
            ax.fill_between(grid, baseline, y, facecolor="none", edgecolor=DARK_BLUE, linewidth=0.8)
            ax.vlines(median, baseline, np.interp(median, grid, y), color=DARK_BLUE)
    return canvas.figure


def _plot_rhat(data: ChainData, target: object) -> Figure:
    """Plot the R-hat of each variable in `data`."""
    return _plot_stems(data, target, "R-hat", data.compute_rhat(), 1, (1.01, 1.05))


def _plot_ess_ratio(data: ChainData, target: object) -> Figure:
    """Plot the ratio of the effective sample size to the number of draws for each variable in `data`."""
    ess_ratios = data.compute_ess() / data.is_divergent.size
    return _plot_stems(data, target, "Effective sample size / number of draws", ess_ratios, 0, (0.1,))


def _plot_stems(
    data: ChainData, target: object, x_label: str, values: Array, baseline: float, thresholds: tuple[float, ...]
) -> Figure:
    """Plot a stem from `baseline` to each of `values`, one per variable in `data`, and dashed lines at `thresholds`."""
    with _open_row_canvas(data, target, x_label) as (canvas, ax, y):
        ax.hlines(y, baseline, values, color=MID_BLUE)
        ax.plot(values, y, "o", color=DARK_BLUE, markersize=5)
        for threshold in thresholds:
            ax.axvline(threshold, color="grey", linestyle="--", linewidth=0.8)
    return canvas.figure


def _plot_pairs(data: ChainData, target: object) -> Figure:
    """Plot a lower-triangular scatter plot matrix of `data`, with divergent draws highlighted."""
    variable_count, draws, is_divergent = len(data.names), data.draws, data.is_divergent.ravel()
    if variable_count < 2:
        raise FrmstanError("A pairs plot needs at least two variables. Select more with the argument variable.")
    with open_canvas(target, variable_count * variable_count, variable_count, (2.1, 2.0)) as canvas:
        for (row, column), ax in zip(np.ndindex(variable_count, variable_count), canvas.axes, strict=True):
            if column > row:
                (ax.set_axis_off if canvas.container is None else ax.remove)()
                continue
            if column == row:
                panels.plot_histogram(ax, data.chains[row])
            else:
                ax.plot(draws[column], draws[row], ".", color=DARK_BLUE, markersize=2, alpha=0.25, rasterized=True)
                ax.plot(
                    draws[column, is_divergent], draws[row, is_divergent], ".", color=_DIVERGENCE_COLOR, markersize=4
                )
            ax.locator_params(axis="x", nbins=4)
            ax.tick_params(labelsize=8, labelbottom=row == variable_count - 1, labelleft=column == 0)
            if row == variable_count - 1:
                ax.set_xlabel(wrap_label(data.names[column], 22), fontsize=9)
            if column == 0 and row > 0:
                ax.set_ylabel(wrap_label(data.names[row], 22), fontsize=9)
        if is_divergent.any():
            handle = Line2D([], [], color=_DIVERGENCE_COLOR, marker=".", linestyle="")
            canvas.add_legend({"Divergent": handle}, "upper right")
    return canvas.figure


# The plotting function and the maximum number of variables for each plot type.
PLOT_TYPES: dict[str, tuple[Callable[[ChainData, object], Figure], int]] = {
    "intervals": (_plot_intervals, _MAX_ROWS),
    "areas": (_plot_areas, _MAX_ROWS // 2),
    "hist": (partial(_plot_facets, panels.plot_histogram, show_legend=False), MAX_PANELS),
    "dens": (partial(_plot_facets, panels.plot_density, show_legend=False), MAX_PANELS),
    "dens_overlay": (partial(_plot_facets, panels.plot_density_by_chain), MAX_PANELS),
    "trace": (_plot_traces, MAX_PANELS),
    **dict.fromkeys(("rank", "rank_overlay"), (partial(_plot_facets, panels.plot_ranks, x_label="Rank"), MAX_PANELS)),
    "acf": (partial(_plot_facets, panels.plot_autocorrelation, x_label="Lag"), MAX_PANELS),
    "pairs": (_plot_pairs, _MAX_PAIRS_VARIABLES),
    "rhat": (_plot_rhat, _MAX_ROWS),
    "neff": (_plot_ess_ratio, _MAX_ROWS),
}
