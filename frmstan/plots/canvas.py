"""The panels that a plot draws in: those of a new figure, or the axes that the user passes as `ax`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from frmstan.errors import FrmstanError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase


@dataclass(frozen=True)
class Canvas:
    """The panels `axes` of one plot, in row-major order.

    `container` is the figure or subfigure that holds this plot alone. It is None if the user passed the axes, and then
    nothing outside them may change.
    """

    axes: list[Axes]
    container: FigureBase | None

    @property
    def figure(self) -> Figure:
        """The top-level figure, which has `savefig`."""
        figure = self.axes[0].get_figure(root=True)
        assert figure is not None
        return figure

    def add_legend(self, handles: Mapping[str, Any], location: str, column_count: int = 1, **style: Any) -> None:
        """Add a legend of `handles` by label, with `style`, to the first of the user's axes.

        A container gets it at `location` instead, in `column_count` columns.
        """
        if not handles:
            return
        entries = list(handles.values()), list(handles)
        if self.container is None:
            self.axes[0].legend(*entries, loc="best", **{"fontsize": "small", "edgecolor": "none", **style})
        else:
            layout: dict[str, Any] = {"loc": location, "ncols": column_count}
            self.container.legend(*entries, frameon=False, **layout | style)

    def merge_axis_labels(self) -> None:
        """Replace the axis labels of several panels, which must be equal, by one pair for the container."""
        if self.container is not None and len(self.axes) > 1:
            self.container.supxlabel(self.axes[0].get_xlabel(), fontsize="medium")
            self.container.supylabel(self.axes[0].get_ylabel(), fontsize="medium")
            for ax in self.axes:
                ax.set(xlabel="", ylabel="")

    def share_axis(self, name: Literal["x", "y"], axes: Sequence[Axes]) -> None:
        """Give the axis `name` of the finished panels `axes` one range. The user's axes are not linked."""
        if len(axes) < 2:
            return
        limits = np.array([getattr(ax, f"get_{name}lim")() for ax in axes])
        shared_limits = sorted((limits.min(), limits.max()), reverse=bool(limits[0, 0] > limits[0, 1]))
        for ax in axes:
            if self.container is not None and ax is not axes[0]:
                getattr(ax, f"share{name}")(axes[0])
            getattr(ax, f"set_{name}lim")(shared_limits, auto=None)


@contextmanager
def open_canvas(
    ax: object,
    panel_count: int = 1,
    column_count: int | None = None,
    panel_size: tuple[float, float] = (4.2, 3.2),
    shares_axes: bool = False,
) -> Iterator[Canvas]:
    """Yield a canvas of `panel_count` panels for the user's `ax`: None, an empty (sub)figure, or one axes per panel.

    A new figure has panels of `panel_size` inches, and is closed if drawing fails. By default, `column_count` makes the
    grid roughly square. `shares_axes` gives all panels the same ranges.
    """
    from matplotlib.figure import FigureBase

    default_column_count = 3 if panel_count == 3 else math.ceil(math.sqrt(panel_count))
    column_count = min(panel_count, column_count or default_column_count)
    row_count = math.ceil(panel_count / column_count)
    size = max(5.6, panel_size[0] * column_count), max(3.8, panel_size[1] * row_count)
    with _open_figure(ax, size) as target:
        if isinstance(target, FigureBase):
            canvas = Canvas(_add_panels(target, panel_count, row_count, column_count), target)
        else:
            canvas = Canvas(_validate_axes(target, panel_count), None)
        yield canvas
        if shares_axes:
            canvas.share_axis("x", canvas.axes)
            canvas.share_axis("y", canvas.axes)


def is_single_axes(ax: object) -> bool:
    """Return whether the user's `ax` is one axes, alone or in a collection."""
    from matplotlib.axes import Axes

    items = _flatten_axes(ax)
    return len(items) == 1 and isinstance(items[0], Axes)


@contextmanager
def _open_figure(ax: object, size: tuple[float, float]) -> Iterator[object]:
    """Yield `ax` or, if it is None, a new pyplot figure of `size` inches that is closed after an error."""
    if ax is not None:
        yield ax
        return
    import matplotlib.pyplot as plt

    figure = plt.figure(figsize=size, layout="constrained")
    try:
        yield figure
    except Exception:
        plt.close(figure)
        raise


def _add_panels(container: FigureBase, panel_count: int, row_count: int, column_count: int) -> list[Axes]:
    """Add `panel_count` axes to the empty `container`, on a grid of `row_count` by `column_count`."""
    if container.axes:
        raise FrmstanError("The figure passed as ax already has axes. Pass some of those, or an empty subfigure.")
    grid = container.add_gridspec(row_count, column_count)
    axes = [container.add_subplot(grid[index]) for index in range(panel_count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def _flatten_axes(ax: object) -> list[Any]:
    """Return the items of `ax` in row-major order. It may be nested sequences, an array, `array.flat` or a dict."""
    if isinstance(ax, Mapping):
        ax = list(ax.values())
    if isinstance(ax, np.ndarray):
        ax = ax.flat
    if isinstance(ax, list | tuple | np.flatiter):
        return [item for element in ax for item in _flatten_axes(element)]
    return [ax]


def _validate_axes(ax: object, panel_count: int) -> list[Axes]:
    """Return the user's `ax` as a list. Raise `FrmstanError` unless it has `panel_count` distinct axes."""
    from matplotlib.axes import Axes

    axes = _flatten_axes(ax)
    if invalid_items := [item for item in axes if not isinstance(item, Axes)]:
        raise FrmstanError(
            "ax must be a matplotlib Axes, a sequence or array of them, or an empty figure or subfigure, "
            f"but it is or contains a value of type {type(invalid_items[0]).__name__}."
        )
    if (axes_count := len(set(axes))) != panel_count or len(axes) != panel_count:
        raise FrmstanError(
            f"This plot has {panel_count} panel{'s' * (panel_count > 1)}, but ax has {axes_count} axes"
            f"{', with repeats' * (axes_count < len(axes))}. Pass one axes for each panel, or an empty subfigure."
        )
    return axes
