"""Single-panel plots of one variable, whose draws are a (chains, draws) array."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from frmstan.ir.expr import Array
from frmstan.plots.figure import DARK_BLUE, LIGHT_BLUE, MID_BLUE, estimate_density, get_colors

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HISTOGRAM_BIN_COUNT, _RANK_BIN_COUNT, _MAX_LAG = 30, 20, 20


def plot_histogram(ax: Axes, chains: Array) -> None:
    """Plot on `ax` a histogram of the pooled draws in `chains`."""
    counts, bin_edges = np.histogram(chains, _HISTOGRAM_BIN_COUNT)
    ax.stairs(counts, bin_edges, fill=True, facecolor=MID_BLUE, edgecolor=DARK_BLUE, linewidth=0.6)
    hide_y_axis(ax)


def plot_density(ax: Axes, chains: Array) -> None:
    """Plot on `ax` the kernel density estimate of the pooled draws in `chains`."""
    ax.fill_between(*estimate_density(chains.ravel()), facecolor=LIGHT_BLUE, edgecolor=DARK_BLUE)
    hide_y_axis(ax)


def plot_density_by_chain(ax: Axes, chains: Array) -> None:
    """Plot on `ax` a kernel density estimate for each of `chains`."""
    for chain, color in zip(chains, get_colors(len(chains)), strict=True):
        ax.plot(*estimate_density(chain), color=color, linewidth=1)
    hide_y_axis(ax)


def plot_trace(ax: Axes, chains: Array) -> None:
    """Plot on `ax` the draws of each of `chains` against their index."""
    for chain, color in zip(chains, get_colors(len(chains)), strict=True):
        ax.plot(chain, color=color, linewidth=0.5, alpha=0.7)
    ax.margins(x=0)


def plot_ranks(ax: Axes, chains: Array) -> None:
    """Plot on `ax` a histogram of each chain's ranks among all `chains`. With good mixing, each is uniform."""
    ranks = pd.Series(chains.ravel()).rank().to_numpy().reshape(chains.shape)
    bin_edges = np.linspace(0.5, chains.size + 0.5, _RANK_BIN_COUNT + 1)
    for chain_ranks, color in zip(ranks, get_colors(len(chains)), strict=True):
        ax.stairs(np.histogram(chain_ranks, bin_edges)[0], bin_edges, baseline=None, color=color)
    ax.axhline(chains.shape[1] / _RANK_BIN_COUNT, color="grey", linestyle="--", linewidth=0.8)
    ax.set_ylim(0, 1.1 * ax.get_ylim()[1], auto=None)


def plot_autocorrelation(ax: Axes, chains: Array) -> None:
    """Plot on `ax` the autocorrelation function of each of `chains`."""
    lags = range(min(_MAX_LAG + 1, chains.shape[1]))
    for chain, color in zip(chains - chains.mean(axis=1, keepdims=True), get_colors(len(chains)), strict=True):
        autocovariances = np.array([chain[lag:] @ chain[: len(chain) - lag] for lag in lags])
        ax.plot(lags, autocovariances / (autocovariances[0] or np.nan), color=color, linewidth=1)
    ax.axhline(0, color="grey", linewidth=0.8)
    ax.locator_params(axis="x", integer=True)


def hide_y_axis(ax: Axes) -> None:
    """Hide the y axis of `ax` and start it at zero, for a density or histogram whose scale is uninformative."""
    ax.set_yticks([])
    ax.set_ylim(bottom=0, auto=None)  # autoscaling stays on, for the panels that share this axis
    ax.spines["left"].set_visible(False)
    ax.locator_params(axis="x", nbins=5)
