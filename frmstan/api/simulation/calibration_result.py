"""The result of simulation-based calibration: the ranks, their uniformity test and their plots."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError, format_names
from frmstan.plots.canvas import open_canvas
from frmstan.plots.figure import DARK_BLUE, LIGHT_BLUE, MID_BLUE, wrap_label
from frmstan.posterior.formatting import wrap_paragraph
from frmstan.stats import rank_uniformity
from frmstan.validation import validate_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RANKED_DRAW_COUNT = 99
LOG_LIK_COLUMN = "log_lik"
SIGNIFICANCE_LEVEL = 0.01
_RANK_COUNT = RANKED_DRAW_COUNT + 1
_MAX_PANELS = 60


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `Model.calibrate`.

    `ranks` has one row per fit, with the number of its 99 thinned draws that are below each true value in `truth`.
    `failures` and `warnings` have the error and the warnings of each fit that had any.
    """

    ranks: pd.DataFrame
    truth: pd.DataFrame
    failures: Mapping[Hashable, str]
    warnings: Mapping[Hashable, tuple[str, ...]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each variable's mean fractional rank, coverage of its 50% and 90% credible intervals, and p-values.

        `p` is from the test of uniformity, and `p_holm` adjusts it for the number of variables by Holm's method.
        """
        fractional_ranks = (self.ranks + 0.5) / _RANK_COUNT
        p_values = np.array(
            [rank_uniformity.compute_p_value(ranks.to_numpy(), _RANK_COUNT) for _, ranks in self.ranks.items()]
        )
        coverage = {f"cover_{width}": ((fractional_ranks - 0.5).abs() < width / 200).mean() for width in (50, 90)}
        return pd.DataFrame(
            {
                "mean_rank": fractional_ranks.mean(),
                **coverage,
                "p": p_values,
                "p_holm": rank_uniformity.apply_holm_correction(p_values),
            }
        )

    @property
    def ok(self) -> bool:
        """Whether every fit ran, and no variable's `p_holm` rejects uniformity at the 1% level."""
        return not self.failures and not self._nonuniform_labels

    @property
    def _nonuniform_labels(self) -> list[str]:
        return list(self.table.index[self.table["p_holm"] < SIGNIFICANCE_LEVEL])

    def __repr__(self) -> str:
        conclusion = (
            f"The ranks of {format_names(self._nonuniform_labels)} are not uniform"
            if self._nonuniform_labels
            else "The ranks are consistent with uniformity"
        )
        notes = [
            f"{conclusion} (exact test of their distribution function, with Holm's correction, "
            f"at the {SIGNIFICANCE_LEVEL:.0%} level)."
        ]
        if self.failures:
            notes.append(
                f"Fits that failed, and whose absence may bias the ranks: {len(self.failures):,}. See .failures."
            )
        if self.warnings:
            notes.append(f"Fits that gave a warning: {len(self.warnings):,}. See .warnings.")
        title = f"Simulation-based calibration: {len(self.ranks):,} fits"
        return "\n\n".join([title, self.table.round(3).to_string(), wrap_paragraph(" ".join(notes))])

    def plot(self, type: str = "hist", *, ax: object = None) -> "Figure":
        """Plot the ranks of each variable, with a 99% band for uniform ranks.

        `type` is "hist" for histograms, or "ecdf" for the empirical distribution function minus the uniform one.
        `ax` is an empty subfigure to draw in, or one matplotlib axes for each variable.
        """
        plot_functions = {"hist": self._plot_histograms, "ecdf": self._plot_ecdf_differences}
        plot_panels = plot_functions[validate_choice("type", type, ("hist", "ecdf"))]
        if (panel_count := self.ranks.shape[1]) > _MAX_PANELS:
            raise FrmstanError(
                f"{panel_count:,} variables are too many to plot. Select fewer with calibrate(variable=)."
            )
        y_label = "Fits" if type == "hist" else "ECDF minus the uniform CDF"
        with open_canvas(ax, panel_count, panel_size=(3.0, 2.3), shares_axes=True) as canvas:
            plot_panels(canvas.axes)
            for panel, name in zip(canvas.axes, self.ranks, strict=True):
                panel.set_title(wrap_label(name, 30), fontsize="medium")
                panel.set(xlabel=f"Rank of the true value among {RANKED_DRAW_COUNT} draws", ylabel=y_label)
            canvas.merge_axis_labels()
        return canvas.figure

    def _plot_histograms(self, axes: list["Axes"]) -> None:
        """Plot each variable's rank histogram on one of `axes`, with a pointwise band."""
        from scipy.stats import binom

        fit_count = len(self.ranks)
        bin_count = 20 if fit_count >= 400 else 10 if fit_count >= 100 else 5
        for ax, (_, ranks) in zip(axes, self.ranks.items(), strict=True):
            ax.axhspan(
                *binom.interval(1 - SIGNIFICANCE_LEVEL, fit_count, 1 / bin_count),
                color=LIGHT_BLUE,
                alpha=0.6,
                linewidth=0,
            )
            ax.hist(ranks, bin_count, range=(0, _RANK_COUNT), color=MID_BLUE, edgecolor=DARK_BLUE, alpha=0.8)

    def _plot_ecdf_differences(self, axes: list["Axes"]) -> None:
        """Plot each variable's rank ECDF minus the uniform CDF on one of `axes`, with a simultaneous band."""
        fit_count, rank_grid = len(self.ranks), np.arange(1, _RANK_COUNT)
        lower, upper = (
            bound / fit_count - rank_grid / _RANK_COUNT
            for bound in rank_uniformity.compute_confidence_band(fit_count, _RANK_COUNT, SIGNIFICANCE_LEVEL)
        )
        for ax, (_, ranks) in zip(axes, self.ranks.items(), strict=True):
            ax.fill_between(rank_grid, lower, upper, color=LIGHT_BLUE, linewidth=0)
            ax.plot(
                rank_grid,
                rank_uniformity.compute_cumulative_counts(ranks.to_numpy(), _RANK_COUNT) / fit_count
                - rank_grid / _RANK_COUNT,
                color=DARK_BLUE,
            )
