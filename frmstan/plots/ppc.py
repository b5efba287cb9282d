"""Posterior predictive check plots: one function per type of check, with one panel per group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.expr import Array
from frmstan.plots.figure import (
    DARK_BLUE,
    LIGHT_BLUE,
    MID_BLUE,
    escape_mathtext,
    estimate_density,
    get_colors,
    set_category_ticks,
)
from frmstan.stats.summaries import compute_interval_probs, summarize_draws

if TYPE_CHECKING:
    from matplotlib.axes import Axes

OBSERVED_LABEL, SIMULATED_LABEL = "observed", "simulated"
_MAX_BARS = 200
_ECDF_GRID_SIZE = 512
_UNIFORM_SAMPLE_COUNT = 100  # the number of reference densities in the LOO-PIT overlay


@dataclass(frozen=True)
class CheckStatistic:
    """A named test statistic."""

    name: str
    compute: Callable[[Array], Array]  # maps a (draws, rows) array to one value per draw


class ReplicateSource(Protocol):
    """Reductions of the simulated responses, which may be too large to hold in memory as one array."""

    def reduce_each_draw(self, reduce: Callable[[Array], Array]) -> list[Array]:
        """Return `reduce` applied to the (draws, rows) array of each panel."""

    def summarize_rows(self, probs: Sequence[float]) -> Array:
        """Return the mean, the sd and the quantiles at `probs` of each row's predictive distribution."""

    def summarize_loo_rows(self, probs: Sequence[float]) -> Array:
        """Return the columns of `summarize_rows` for `probs`, from the leave-one-out predictive distributions."""

    def compute_loo_pit(self) -> Array:
        """Return each row's leave-one-out probability integral transform."""


@dataclass(frozen=True)
class ObservedResponse:
    """The observed values of a response, with its support."""

    name: str
    values: Array
    is_discrete: bool
    categories: Sequence[str]  # labels of the codes from `lower` upwards, if any
    is_ordinal: bool
    lower: float  # bounds of the support
    upper: float


@dataclass(frozen=True)
class PredictiveCheck:
    """The data, options and panels that a plotting function in this module takes."""

    replicates: ReplicateSource
    observed: ObservedResponse
    panel_row_indices: Sequence[Array]
    axes: Sequence[Axes]
    statistics: Sequence[CheckStatistic]
    x_name: str | None
    x_values: Array  # one per row; the level codes for a factor
    x_labels: Sequence[str] | None  # the levels of a factor
    prob: float | None
    prob_outer: float
    uses_loo: bool
    log_scale: bool
    rng: np.random.Generator

    @property
    def response_label(self) -> str:
        return escape_mathtext(self.observed.name)

    def to_axis_scale(self, values: Array) -> Array:
        """Return `values` on the scale in which their axis is linear, where densities and bins are computed."""
        return np.log(values) if self.log_scale else values.astype(float)

    def from_axis_scale(self, values: Array) -> Array:
        """Return the inverse of `to_axis_scale` at `values`."""
        return np.exp(values) if self.log_scale else values

    def estimate_density(self, values: Array, limits: tuple[float, float]) -> tuple[Array, Array]:
        """Return a grid in the response's units, and the density of `values`, which like `limits` are on axis scale."""
        grid, density = estimate_density(values, limits)
        return self.from_axis_scale(grid), density

    def split_by_panel(self, values: Array) -> Iterator[tuple[Axes, Array]]:
        """Yield each panel with its rows of `values`."""
        return ((ax, values[indices]) for ax, indices in zip(self.axes, self.panel_row_indices, strict=True))

    def reduce_by_panel(self, reduce: Callable[[Array], Array]) -> Iterator[tuple[Axes, Array, Array]]:
        """Yield each panel with `reduce` applied to its observed values and to each draw of its simulated values."""
        for (ax, y), simulated in zip(
            self.split_by_panel(self.observed.values), self.replicates.reduce_each_draw(reduce), strict=True
        ):
            yield ax, reduce(y[None])[0], simulated


def _plot_overlay(
    ax: Axes, observed: Any, simulated: Sequence[Any], simulated_label: str = SIMULATED_LABEL, **style: Any
) -> None:
    """Plot the `observed` curve over the `simulated` curves on `ax`, with `style`. Each curve is an (x, y) pair."""
    alpha = min(0.9, max(0.15, 4 / len(simulated) ** 0.5))
    for index, curve in enumerate(simulated):
        ax.plot(*curve, color=LIGHT_BLUE, linewidth=0.9, alpha=alpha, label=None if index else simulated_label, **style)
    ax.plot(*observed, color=DARK_BLUE, linewidth=2, label=OBSERVED_LABEL, **style)


def _compute_x_limits(y: Array, simulated: Array) -> tuple[float, float]:
    """Return a range that covers `y`, and `simulated` except for its extreme tails, which could dominate the axis."""
    y = y[np.isfinite(y)]  # an imputed time is infinite if the event never occurs
    finite_values = np.append(simulated[np.isfinite(simulated)], y)
    lower, upper = np.quantile(finite_values, (0.001, 0.999))
    return float(min(lower, y.min())), float(max(upper, y.max()))


def plot_density_overlay(check: PredictiveCheck) -> None:
    """Plot the density of the observed response in `check` over that of each simulated data set."""
    for ax, y, simulated in check.reduce_by_panel(check.to_axis_scale):
        limits = _compute_x_limits(y, simulated)
        curves = [check.estimate_density(values, limits) for values in (y, *simulated)]
        _plot_overlay(ax, curves[0], curves[1:])
        ax.set(xlabel=check.response_label, ylabel="Density", yticks=[])
        ax.set_ylim(bottom=0, auto=None)


def plot_ecdf_overlay(check: PredictiveCheck) -> None:
    """Plot the empirical CDF of the observed response in `check` over that of each simulated data set."""
    for ax, y, simulated in check.reduce_by_panel(lambda values: np.sort(check.to_axis_scale(values))):
        regular_grid = np.linspace(*_compute_x_limits(y, simulated), _ECDF_GRID_SIZE)
        grid = np.unique(np.append(regular_grid, y[:: 1 + len(y) // 2000]))
        x = check.from_axis_scale(grid)
        curves = [(x, np.searchsorted(values, grid, "right") / len(y)) for values in (y, *simulated)]
        _plot_overlay(ax, curves[0], curves[1:], drawstyle="steps-post")
        ax.set(xlabel=check.response_label, ylabel="Cumulative proportion")


def _get_ungrouped_values(check: PredictiveCheck) -> tuple[Array, Array]:
    """Return the observed and the (draws, rows) simulated values of `check`, which has one group, on axis scale."""
    (row_indices,) = check.panel_row_indices
    (simulated,) = check.replicates.reduce_each_draw(check.to_axis_scale)
    return check.to_axis_scale(check.observed.values[row_indices]), simulated


def plot_histograms(check: PredictiveCheck) -> None:
    """Plot histograms of the observed response in `check` and of each simulated data set, in separate panels."""
    y, simulated = _get_ungrouped_values(check)
    lower, upper = _compute_x_limits(y, simulated)
    bins = np.histogram_bin_edges(y, _select_bins(np.append(y, simulated.clip(lower, upper))), (lower, upper))
    for ax, values, color, label in _iterate_dataset_panels(check, y, simulated):
        ax.stairs(np.histogram(values, bins)[0], check.from_axis_scale(bins), fill=True, color=color, label=label)


def plot_densities(check: PredictiveCheck) -> None:
    """Plot densities of the observed response in `check` and of each simulated data set, in separate panels."""
    y, simulated = _get_ungrouped_values(check)
    for ax, values, color, label in _iterate_dataset_panels(check, y, simulated):
        ax.fill_between(*check.estimate_density(values, _compute_x_limits(y, simulated)), color=color, label=label)


def _iterate_dataset_panels(
    check: PredictiveCheck, y: Array, simulated: Array
) -> Iterator[tuple[Axes, Array, str, str]]:
    """Yield a panel of `check`, the values, a color and a label for `y` and then for each draw in `simulated`."""
    for index, (ax, values) in enumerate(zip(check.axes, (y, *simulated), strict=True)):
        yield (ax, values, MID_BLUE, SIMULATED_LABEL) if index else (ax, values, DARK_BLUE, OBSERVED_LABEL)
        ax.set(xlabel=check.response_label, yticks=[])


def plot_boxplots(check: PredictiveCheck) -> None:
    """Plot box plots of the observed response in `check` and of each simulated data set, side by side."""
    for ax, y, simulated in check.reduce_by_panel(lambda values: values.astype(float)):
        outlier_style = {"marker": ".", "markersize": 3, "markeredgecolor": MID_BLUE}
        artists = ax.boxplot(
            [y, *simulated], patch_artist=True, medianprops={"color": "white"}, flierprops=outlier_style
        )
        for index, box in enumerate(artists["boxes"]):
            box.set(facecolor=MID_BLUE if index else DARK_BLUE, label=SIMULATED_LABEL if index else OBSERVED_LABEL)
        ax.set(ylabel=check.response_label, xticks=[])


def plot_statistic(check: PredictiveCheck) -> None:
    """Plot a histogram of the statistic in `check` over the simulated data sets, with a line at its observed value."""
    (statistic,) = check.statistics
    for ax, observed, simulated in check.reduce_by_panel(statistic.compute):
        finite_values = simulated[np.isfinite(simulated)]
        if omitted_count := simulated.size - finite_values.size:
            emit_warning(
                f"The histogram omits {omitted_count:,} of {simulated.size:,} simulated data sets, whose "
                f"'{statistic.name}' is not finite. Use a statistic such as the median, or type='ecdf_overlay'."
            )
        if check.log_scale and min(finite_values.min(initial=1), observed) <= 0:
            raise FrmstanError(f"log_scale=True needs a positive statistic, but '{statistic.name}' is not. Omit it.")
        scaled_values = check.to_axis_scale(finite_values)
        bins = list(check.from_axis_scale(np.histogram_bin_edges(scaled_values, _select_bins(scaled_values))))
        finite_values = finite_values.clip(bins[0], bins[-1])  # against rounding in the outer edges
        ax.hist(finite_values, bins, color=LIGHT_BLUE, edgecolor=MID_BLUE, linewidth=0.4, label=SIMULATED_LABEL)
        ax.axvline(float(observed), color=DARK_BLUE, linewidth=2.5, label=OBSERVED_LABEL)
        ax.set(xlabel=f"{escape_mathtext(statistic.name)} of {check.response_label}", yticks=[])


def _select_bins(values: Array) -> Any:
    """Return a bin count or bin edges for a histogram of `values`.

    For discrete values, such as counts or proportions, every bin covers the same number of possible values.
    """
    unique_values = np.unique(values)
    if not 1 < len(unique_values) < min(len(values) / 4, 300):
        return 30
    step = np.diff(unique_values).min()
    bin_width = step * np.ceil(np.ptp(unique_values) / step / 30)
    return np.arange(unique_values[0] - step / 2, unique_values[-1] + bin_width, bin_width)


def plot_statistic_2d(check: PredictiveCheck) -> None:
    """Plot the two statistics in `check` against each other, for the observed and each simulated data set."""
    for ax, observed, simulated in check.reduce_by_panel(
        lambda y: np.column_stack([statistic.compute(y) for statistic in check.statistics])
    ):
        ax.scatter(
            simulated[:, 0], simulated[:, 1], s=9, color=MID_BLUE, alpha=0.4, linewidths=0, label=SIMULATED_LABEL
        )
        ax.scatter(observed[0], observed[1], s=70, color=DARK_BLUE, edgecolors="white", label=OBSERVED_LABEL)
        x_label, y_label = (
            f"{escape_mathtext(statistic.name)} of {check.response_label}" for statistic in check.statistics
        )
        ax.set(xlabel=x_label, ylabel=y_label)


def _iterate_panels_sorted_by_x(check: PredictiveCheck, *columns: Array) -> Iterator[tuple[Axes, Array]]:
    """Yield each panel of `check` with an array whose rows are x and `columns`, sorted by x. A factor is jittered."""
    x, levels = check.x_values, check.x_labels
    if levels is not None:
        x = x + np.random.default_rng(0).uniform(-0.3, 0.3, len(x))
    for ax, table in check.split_by_panel(np.column_stack([x, *columns])):
        yield ax, table[np.argsort(table[:, 0], kind="stable")].T
        ax.set_xlabel("Row" if check.x_name is None else escape_mathtext(check.x_name))
        if levels is not None:
            set_category_ticks(ax, levels)


def _iterate_interval_panels(check: PredictiveCheck) -> Iterator[tuple[Axes, Array, str]]:
    """Yield each panel of `check` with its predictive intervals and their legend label.

    The rows of the array are x, the observed response, the median, and the bounds of the inner and outer intervals.
    """
    prob, prob_outer = 0.5 if check.prob is None else check.prob, check.prob_outer
    summarize = check.replicates.summarize_loo_rows if check.uses_loo else check.replicates.summarize_rows
    summary = summarize((0.5, *compute_interval_probs(prob), *compute_interval_probs(prob_outer, "prob_outer")))
    if prob > prob_outer:
        raise FrmstanError(f"prob ({prob:g}) cannot be more than prob_outer ({prob_outer:g}).")
    source = f"{SIMULATED_LABEL} (leave-one-out)" if check.uses_loo else SIMULATED_LABEL
    for ax, series in _iterate_panels_sorted_by_x(check, check.observed.values, summary[:, 2:]):
        ax.set_ylabel(check.response_label)
        yield ax, series, f"{source}: median, {100 * prob:g}% and {100 * prob_outer:g}%"


def plot_intervals(check: PredictiveCheck) -> None:
    """Plot each observed value in `check` with its predictive median and intervals, as vertical lines."""
    for ax, (x, y, median, lower, upper, outer_lower, outer_upper), label in _iterate_interval_panels(check):
        ax.vlines(x, outer_lower, outer_upper, color=LIGHT_BLUE, linewidth=1)
        ax.vlines(x, lower, upper, color=MID_BLUE, linewidth=2, label=label)
        ax.plot(x, median, "o", color="white", markeredgecolor=MID_BLUE, markersize=3.5)
        ax.plot(x, y, "o", color=DARK_BLUE, markersize=2.5, label=OBSERVED_LABEL)


def plot_ribbon(check: PredictiveCheck) -> None:
    """Plot each observed value in `check` with its predictive median and intervals, as continuous bands."""
    for ax, (x, y, median, lower, upper, outer_lower, outer_upper), label in _iterate_interval_panels(check):
        ax.fill_between(x, outer_lower, outer_upper, color=LIGHT_BLUE, alpha=0.6, linewidth=0)
        ax.fill_between(x, lower, upper, color=MID_BLUE, alpha=0.6, linewidth=0, label=label)
        ax.plot(x, median, color=MID_BLUE, linewidth=1)
        ax.plot(x, y, "o", color=DARK_BLUE, markersize=2.5, label=OBSERVED_LABEL)


def plot_average_scatter(check: PredictiveCheck) -> None:
    """Plot each observed value in `check` against its predictive mean."""
    mean = check.replicates.summarize_rows(())[:, 0]
    for ax, table in check.split_by_panel(np.column_stack([mean, check.observed.values])):
        ax.scatter(table[:, 0], table[:, 1], s=12, color=DARK_BLUE, alpha=0.5, linewidths=0)
        start, step = table[0, 0], np.ptp(table) / 1000 or 1
        ax.axline((start, start), (start + step, start + step), color=MID_BLUE, linestyle="--")
        ax.set(xlabel="Predictive mean", ylabel=check.response_label)


def plot_average_error_scatter(check: PredictiveCheck) -> None:
    """Plot each row's mean predictive error against the x variable of `check`, or else against its predictive mean."""
    mean = check.replicates.summarize_rows(())[:, 0]
    errors = check.observed.values - mean
    panels = (
        _iterate_panels_sorted_by_x(check, errors)
        if check.x_name
        else ((ax, table.T) for ax, table in check.split_by_panel(np.column_stack([mean, errors])))
    )
    for ax, series in panels:
        ax.scatter(series[0], series[1], s=12, color=DARK_BLUE, alpha=0.5, linewidths=0)
        ax.axhline(0, color=MID_BLUE, linestyle="--")
        ax.set(xlabel="Predictive mean", ylabel=f"{check.response_label} minus its predictive mean")


def _iterate_count_panels(check: PredictiveCheck) -> Iterator[tuple[Axes, Array, float, Array, Array]]:
    """Yield each panel of `check` with the bin centers, the bin width, the observed counts and a summary.

    The summary's columns are the mean, sd, median and interval bounds of each bin's simulated counts.
    """
    from matplotlib.ticker import MaxNLocator

    response, y = check.observed, check.observed.values
    if not response.is_discrete:
        raise FrmstanError('This check counts each value, so it needs a discrete response. Use type="dens_overlay".')
    labels, margin = response.categories, np.ptp(y) // 2 + 10
    min_value = int(response.lower) if labels else int(max(response.lower, y.min() - margin))
    max_value = min_value + len(labels) - 1 if labels else int(min(response.upper, y.max() + margin))
    bin_width = 1 if labels else (max_value - min_value) // _MAX_BARS + 1
    bin_count = (max_value - min_value) // bin_width + 1

    def count_by_bin(values: Array) -> Array:
        bin_indices = np.clip((values - min_value) // bin_width, 0, bin_count - 1).astype(int)
        flat_indices = bin_indices + bin_count * np.arange(len(values))[:, None]
        return np.bincount(flat_indices.ravel(), minlength=bin_count * len(values)).reshape(-1, bin_count)

    for ax, observed, simulated in check.reduce_by_panel(count_by_bin):
        summary = summarize_draws(simulated, (0.5, *compute_interval_probs(0.9 if check.prob is None else check.prob)))
        nonempty_bins = np.flatnonzero(observed + summary[:, -1])
        bins = np.arange(bin_count) if labels else np.arange(nonempty_bins.min(), nonempty_bins.max() + 1)
        centers = bins if labels else min_value + bin_width * bins + (bin_width - 1) / 2
        yield ax, centers, bin_width, observed[bins], summary[bins]
        is_clipped_below = bins[0] == 0 and min_value > response.lower
        is_clipped_above = bins[-1] == bin_count - 1 and max_value < response.upper
        has_overflow_bin = (is_clipped_below or is_clipped_above) and not labels
        note = " (an outermost bar includes all values beyond it)" if has_overflow_bin else ""
        ax.set_xlabel(check.response_label + note)
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=(1, 2, 5, 10)))
        if labels:
            set_category_ticks(ax, labels)


def _plot_observed_bars(
    check: PredictiveCheck, ax: Axes, x: Array, heights: Array, bin_width: float, bottoms: Array | float = 0
) -> None:
    """Plot bars of `heights` at `x` on `ax`, from `bottoms`. The ordinal categories of `check` get ordered colors."""
    style: dict[str, Any] = {"color": LIGHT_BLUE, "label": OBSERVED_LABEL}
    if check.observed.is_ordinal:
        style = {"color": get_colors(len(x), is_ordered=True), "alpha": 0.55}
        ax.fill([], [], color="0.75", label=OBSERVED_LABEL)  # a legend entry in no category's color
    ax.bar(x, heights, 0.8 * bin_width, bottoms, edgecolor=MID_BLUE, linewidth=0.5, **style)


def plot_bars(check: PredictiveCheck) -> None:
    """Plot the observed count of each response value in `check`, with the simulated counts' median and interval."""
    for ax, x, width, observed, summary in _iterate_count_panels(check):
        _, _, median, lower, upper = summary.T
        _plot_observed_bars(check, ax, x, observed, width)
        size, y_errors = 5 if len(x) < 30 else 1.5, (median - lower, upper - median)
        ax.errorbar(
            x, median, y_errors, fmt="o", color=DARK_BLUE, markersize=size, linewidth=size / 3, label=SIMULATED_LABEL
        )
        ax.set_ylabel("Count")


def plot_rootogram(check: PredictiveCheck) -> None:
    """Plot a hanging rootogram of `check`. Each bar hangs from its expected count, and ideally ends at zero."""
    for ax, x, width, observed, summary in _iterate_count_panels(check):
        (sqrt_mean, _, _, sqrt_lower, sqrt_upper), sqrt_observed = np.sqrt(summary.T), np.sqrt(observed)
        ax.use_sticky_edges = False
        _plot_observed_bars(check, ax, x, sqrt_observed, width, sqrt_mean - sqrt_observed)
        ax.fill_between(x, sqrt_lower, sqrt_upper, color=DARK_BLUE, alpha=0.2, linewidth=0)
        ax.plot(x, sqrt_mean, color=DARK_BLUE, linewidth=2, label="expected")
        ax.axhline(0, color="0.3", linewidth=0.8)
        ax.set_ylabel("Square root of the count")


def _estimate_unit_interval_density(values: Array) -> tuple[Array, Array]:
    """Return a grid on (0, 1) and the kernel density of `values` on it, reflected at 0 and 1 to avoid boundary bias."""
    grid = (np.arange(100) + 0.5) / 100
    bandwidth = max(0.02, 0.26 * len(values) ** -0.2)
    reflected_grids = np.stack([grid, -grid, 2 - grid])[:, None]
    kernel = np.exp(-0.5 * ((grid[:, None] - reflected_grids) / bandwidth) ** 2).sum(axis=0)
    density = kernel @ np.histogram(values, len(grid), (0, 1))[0]
    return grid, density / density.mean()


def plot_loo_pit_overlay(check: PredictiveCheck) -> None:
    """Plot the density of the LOO-PIT values of `check` over the densities of uniform samples of the same size."""
    for ax, pit in check.split_by_panel(check.replicates.compute_loo_pit()):
        uniform_curves = [
            _estimate_unit_interval_density(check.rng.random(len(pit))) for _ in range(_UNIFORM_SAMPLE_COUNT)
        ]
        _plot_overlay(ax, _estimate_unit_interval_density(pit), uniform_curves, "uniform samples")
        ax.set(xlabel="LOO-PIT", ylabel="Density", xlim=(0, 1))
        ax.set_ylim(bottom=0, auto=None)


def plot_loo_pit_qq(check: PredictiveCheck) -> None:
    """Plot the sorted LOO-PIT values of `check` against the quantiles of the uniform distribution."""
    for ax, pit in check.split_by_panel(check.replicates.compute_loo_pit()):
        ax.plot((0, 1), (0, 1), color=MID_BLUE, linestyle="--")
        ax.plot((np.arange(len(pit)) + 0.5) / len(pit), np.sort(pit), "o", color=DARK_BLUE, markersize=2.5)
        ax.set(xlabel="Uniform quantile", ylabel="LOO-PIT")
