"""The result types of `conditional_effects`, and their plot."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.markup import format_html_block, format_html_paragraph
from frmstan.plots.canvas import open_canvas
from frmstan.plots.figure import escape_mathtext, get_colors, set_category_ticks, wrap_label
from frmstan.validation import validate_boolean, validate_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS = 100
_MAX_HTML_ROWS = 10
_STATISTIC_NAMES = ("estimate__", "se__", "lower__", "upper__")
_DODGE_WIDTH = 0.6  # the width that the series at one factor level occupy, relative to the distance between levels


class EffectTable(pd.DataFrame):
    """The prediction grid of one effect, with its estimates.

    `points` and `spaghetti` are not stored in `attrs`, because pandas copies and compares `attrs`.
    """

    _metadata: ClassVar[list[str]] = ["points", "spaghetti", "mesh"]
    points: pd.DataFrame  # the observed data
    spaghetti: pd.DataFrame | None = None  # one curve per draw
    mesh: list[list[float]]  # the x and y coordinates of a surface's full grid, before any grid point is excluded


class ConditionalEffects(dict[str, EffectTable]):
    """A table for each effect, keyed by the effect's name."""

    def _repr_html_(self) -> str:
        fragments = []
        for name, effect in self.items():
            varying_names = [column for column in effect if effect[column].nunique() > 1 or column in _STATISTIC_NAMES]
            table = effect[varying_names].drop(columns=["effect1__", "effect2__"], errors="ignore")
            fragments += [format_html_paragraph(name), table.to_html(max_rows=_MAX_HTML_ROWS, index=False)]
        return format_html_block(*fragments, format_html_paragraph("Constant columns are hidden. plot() draws these."))

    def plot(
        self, points: bool = False, rug: bool = False, columns: int | None = None, *, ax: object = None
    ) -> "Figure":
        """Return a figure with a panel for each effect and condition, arranged in `columns` columns.

        `points` adds the observed data as a scatter plot, and `rug` marks the observed predictor values on the x axis.
        `ax` is an empty subfigure to draw in, or one matplotlib axes for each panel.
        """
        panels = [(effect, label) for effect in self.values() for label in effect["cond__"].cat.categories]
        if len(panels) > _MAX_PANELS:
            raise FrmstanError(
                f"The figure would have {len(panels)} panels, but the maximum is {_MAX_PANELS}. "
                "Select fewer effects or conditions."
            )
        scales = {(effect.attrs["scale"], effect.attrs["categorical"]) for effect in self.values()}
        if validate_boolean("points", points) and scales != {("response", False)}:
            raise FrmstanError(
                "points=True cannot be used, because these effects are not on the scale of the observed response. "
                "Use rug=True instead."
            )
        condition_count = len(panels) // len(self)
        if columns is not None:
            columns = validate_integer("columns", columns, 1)
        elif 1 < condition_count < 5:
            columns = condition_count
        show_rug = validate_boolean("rug", rug)
        with open_canvas(ax, len(panels), columns, panel_size=(4.8, 3.4)) as canvas:
            remaining_axes = iter(canvas.axes)
            for effect in self.values():
                axes_by_label = dict(zip(effect["cond__"].cat.categories, remaining_axes, strict=False))
                for label, panel in axes_by_label.items():
                    _EffectPanel(panel, effect, label).plot(points, show_rug, canvas.container is not None)
                canvas.share_axis("y", list(axes_by_label.values()))
        return canvas.figure


class _EffectPanel:
    """The plot on `ax` of `effect` under the condition `condition_label`.

    A series is one value of the second predictor or one response category. Without either, the only series is None.
    """

    def __init__(self, ax: Axes, effect: EffectTable, condition_label: str) -> None:
        self.ax, self.effect, self.condition_label = ax, effect, condition_label
        self.rows, self.points = (table[table["cond__"] == condition_label] for table in (effect, effect.points))
        self.predictor_labels = [escape_mathtext(name) for name in effect.attrs["effects"]]
        self.is_factor = isinstance(effect["effect1__"].dtype, pd.CategoricalDtype)

    def plot(self, show_points: bool, show_rug: bool, has_outer_legend: bool) -> None:
        """Plot the estimates, with the observed data if `show_points` and a rug if `show_rug`.

        The legend is beside the panel if `has_outer_legend`, and otherwise inside it.
        """
        ax, effect = self.ax, self.effect
        ax.set_xlabel(self.predictor_labels[0])
        if len(effect["cond__"].cat.categories) > 1:
            ax.set_title(wrap_label(self._format_title()), fontsize="medium")
        if effect.attrs["surface"]:
            self._plot_surface(show_points or show_rug)
            return
        ax.set_ylabel(self._format_response_label())
        series_names = list(effect["effect2__"].cat.categories) if "effect2__" in effect else [None]
        series_count = len(series_names)
        x_offsets = (np.arange(series_count) - (series_count - 1) / 2) * _DODGE_WIDTH / series_count
        colors = get_colors(series_count, effect.attrs.get("ordered", False))
        container_count, line_count = len(ax.containers), len(ax.lines)  # the user's axes may not be empty
        for series_name, color, x_offset in zip(series_names, colors, x_offsets, strict=True):
            if self.is_factor:
                self._plot_intervals(series_name, color, x_offset)
            else:
                self._plot_curve(series_name, color)
        if show_points:
            self._plot_points(series_names, colors, x_offsets)
        if show_rug and not self.is_factor:
            x = self.points["effect1__"].to_numpy(float)
            ax.plot(x, np.full(len(x), 0.015), "|", color="0.3", alpha=0.5, transform=ax.get_xaxis_transform())
        if self.is_factor:
            set_category_ticks(ax, list(effect["effect1__"].cat.categories))
        if series_names != [None]:
            title = effect.attrs["response"] if effect.attrs["categorical"] else effect.attrs["effects"][1]
            handles = ax.containers[container_count:] if self.is_factor else ax.lines[line_count:][:series_count]
            labels = [wrap_label(name, 24) for name in series_names]
            layout: dict[str, Any] = {"loc": "best", "edgecolor": "none", "ncols": 1 + series_count // 14}
            if has_outer_legend:
                layout |= {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
            ax.legend(handles, labels, title=wrap_label(title, 20), fontsize="small", **layout)

    def _format_response_label(self) -> str:
        """Return the label of the axis or color bar that shows the estimates."""
        attrs = self.effect.attrs
        if attrs["categorical"]:
            return "Probability" if self.effect["upper__"].max() <= 1 else "Count"
        return escape_mathtext(attrs["response"])

    def _format_title(self) -> str:
        """Return the condition's label or, if that is only a number, the values that distinguish the condition."""
        if not self.condition_label.isdigit():
            return self.condition_label
        covariates = [
            name for name in self.effect if not str(name).endswith("__") and name not in self.effect.attrs["effects"]
        ]
        values = {name: self.rows[name].iloc[0] for name in covariates if self.effect[name].nunique(dropna=False) > 1}
        assignments = (
            f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
            for name, value in values.items()
        )
        return ", ".join(assignments) or self.condition_label

    def _select_series(self, table: pd.DataFrame, series_name: object) -> pd.DataFrame:
        """Return the rows of `table` that belong to `series_name`, or all rows if it is None."""
        return table if series_name is None else table[table["effect2__"] == series_name]

    def _plot_curve(self, series_name: object, color: str) -> None:
        """Plot the estimate of `series_name` in `color`, over its interval band or its per-draw curves."""
        from matplotlib.collections import LineCollection

        rows, spaghetti = self._select_series(self.rows, series_name), self.effect.spaghetti
        x = rows["effect1__"].to_numpy(float)
        if spaghetti is None:
            self.ax.fill_between(x, rows["lower__"], rows["upper__"], color=color, alpha=0.22, linewidth=0)
        else:
            draw_rows = self._select_series(spaghetti[spaghetti["cond__"] == self.condition_label], series_name)
            curves = draw_rows[["effect1__", "estimate__"]].to_numpy(float).reshape(-1, len(x), 2)
            alpha = min(0.6, max(0.02, 2 / len(curves) ** 0.5))
            self.ax.add_collection(LineCollection(list(curves), colors=color, alpha=alpha, linewidths=0.6))
        self.ax.plot(x, rows["estimate__"], color=color, linewidth=2)

    def _plot_intervals(self, series_name: object, color: str, x_offset: float) -> None:
        """Plot the estimate and interval of `series_name` in `color` at each factor level, shifted by `x_offset`."""
        rows = self._select_series(self.rows, series_name)
        x, lower, upper = rows["effect1__"].cat.codes + x_offset, rows["lower__"], rows["upper__"]
        self.ax.errorbar(x, (lower + upper) / 2, (upper - lower) / 2, fmt="none", color=color, capsize=4)
        self.ax.plot(x, rows["estimate__"], "o", color=color)

    def _plot_points(self, series_names: list[Any], colors: list[str], x_offsets: Any) -> None:
        """Plot the observed data in the `colors` of `series_names`. For a factor, jitter and shift by `x_offsets`."""
        points = self.points
        # An index of -1 means no series, and selects the gray color and the zero offset that are appended below.
        series_indices = pd.Index(series_names).get_indexer(pd.Index(points.get("effect2__", [None] * len(points))))
        if series_names == [None] or (series_indices < 0).mean() > 0.5:  # few rows match a numeric predictor's series
            series_indices = np.full(len(points), -1)
        x, mask = points["effect1__"].to_numpy(), np.ones(len(points), dtype=bool)
        if self.is_factor:
            level_indices = self.effect["effect1__"].cat.categories.get_indexer(pd.Index(x))
            jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(x)) * _DODGE_WIDTH / len(series_names)
            x, mask = level_indices + np.append(x_offsets, 0)[series_indices] + jitter, level_indices >= 0
        point_colors = np.array([*colors, "#555555"])[series_indices[mask]]
        self.ax.scatter(x[mask], points["resp__"][mask], s=10, c=point_colors, alpha=0.5, linewidths=0, zorder=0)

    def _plot_surface(self, show_points: bool) -> None:
        """Plot the estimates over two predictors as filled contours, with their observed values if `show_points`."""
        from matplotlib.ticker import MaxNLocator

        (x, y), estimates = self.effect.mesh, self.effect["estimate__"]
        z = self.rows.pivot(index="effect2__", columns="effect1__", values="estimate__").reindex(y, columns=x)
        levels = MaxNLocator(24).tick_values(estimates.min(), estimates.max())
        contours = self.ax.contourf(x, y, z.to_numpy(float), levels)
        self.ax.figure.colorbar(contours, ax=self.ax, label=self._format_response_label())
        self.ax.set_ylabel(self.predictor_labels[1])
        if show_points:
            self.ax.scatter(
                self.points["effect1__"], self.points["effect2__"], s=8, c="white", edgecolors="0.2", lw=0.4
            )
