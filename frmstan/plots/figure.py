"""Colors, labels and other utilities that all plots share. matplotlib is imported lazily."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from frmstan.ir.expr import Array
from frmstan.stats.summaries import compute_kde_bandwidth

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DARK_BLUE, MID_BLUE, LIGHT_BLUE = "#03396c", "#6497b1", "#b3cde0"
# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
_CATEGORICAL_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_KDE_GRID_SIZE = 512
_MAX_TICKS, _MAX_WRAPPED_TICKS = 18, 6
_AXIS_WIDTH_IN_CHARACTERS, _TICK_WIDTH_IN_CHARACTERS = 36, 20


def escape_mathtext(text: object) -> str:
    """Return `text` with each `$` escaped, so that matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")


def wrap_label(text: object, width: int = _AXIS_WIDTH_IN_CHARACTERS) -> str:
    """Return `text` escaped, in lines of at most `width` characters."""
    return escape_mathtext(textwrap.fill(str(text), width))


def get_colors(count: int, is_ordered: bool = False) -> list[str]:
    """Return `count` distinct colors: from viridis if `is_ordered` or if the Okabe-Ito palette has too few."""
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    if count <= len(_CATEGORICAL_COLORS) and not is_ordered:
        return list(_CATEGORICAL_COLORS[:count])
    return [to_hex(color) for color in colormaps["viridis"](np.linspace(0, 0.9, count))]


def estimate_density(values: Array, limits: tuple[float, float] | None = None) -> tuple[Array, Array]:
    """Return a grid and the Gaussian kernel density estimate of `values` on it, with R's default bandwidth.

    The grid spans `limits`, which defaults to the range of the finite `values`.
    """
    values = values[np.isfinite(values)]
    lower, upper = limits or (float(values.min()), float(values.max()))
    bandwidth = compute_kde_bandwidth(values)
    counts, bin_edges = np.histogram(values, _KDE_GRID_SIZE, (lower - 3 * bandwidth, upper + 3 * bandwidth))
    grid, step = (bin_edges[1:] + bin_edges[:-1]) / 2, bin_edges[1] - bin_edges[0]
    kernel = np.exp(-0.5 * (np.arange(1 - _KDE_GRID_SIZE, _KDE_GRID_SIZE) * step / bandwidth) ** 2)
    density = np.convolve(counts, kernel / kernel.sum(), "valid") / (len(values) * step)
    is_in_range = (grid >= lower - step) & (grid <= upper + step)
    return grid[is_in_range], density[is_in_range]


def set_category_ticks(ax: Axes, labels: Sequence[object]) -> None:
    """Put `labels` at 0, 1, ... on the x axis of `ax`, rotating them or omitting some if they would overlap."""
    step = math.ceil(len(labels) / _MAX_TICKS)
    tick_labels = [escape_mathtext(label) for label in labels[::step]]
    if len(labels) <= _MAX_WRAPPED_TICKS:
        tick_labels = [wrap_label(label, _TICK_WIDTH_IN_CHARACTERS) for label in labels]
    has_overlap = len(tick_labels) * (max(map(len, tick_labels)) + 1) > _AXIS_WIDTH_IN_CHARACTERS
    rotated_style: dict[str, Any] = {"rotation": 45 if len(tick_labels) < 12 else 90, "rotation_mode": "anchor"}
    rotated_style |= {"ha": "right", "va": "center"}
    ax.set_xticks(range(0, len(labels), step), tick_labels, **(rotated_style if has_overlap else {}))
    ax.set_xlim(-0.6, len(labels) - 0.4)


def set_log_scale(ax: Axes, name: Literal["x", "y"]) -> None:
    """Make the axis `name` of `ax` logarithmic after plotting, with decimal tick labels if it spans few decades."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    getattr(ax, f"set_{name}scale")("log")
    axis = getattr(ax, f"{name}axis")
    decade_count = np.ptp(np.log10(axis.get_view_interval()))
    if decade_count < 5:
        subs = (1, 2, 5) if decade_count < 3 else (1,)
        axis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)) if decade_count < 0.9 else LogLocator(subs=subs))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
