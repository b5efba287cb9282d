"""The result of `loo`, `waic` or `kfold`: an estimate of the expected log predictive density (ELPD)."""

import html
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.markup import format_html_block, format_html_paragraph
from frmstan.plots.canvas import open_canvas
from frmstan.plots.figure import DARK_BLUE, MID_BLUE
from frmstan.stats.psis import compute_pareto_k_threshold

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_P_WAIC = 0.4
_DEVIANCE_NAMES = {"loo": "looic", "waic": "waic", "kfold": "kfoldic"}


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """The observations that a criterion was computed on. Two results are comparable only if these match."""

    observed: Array
    row_indices: Array  # into the user's table
    table_row_count: int
    joint_unit_codes: Array | None = None  # rows with the same code were scored by their joint density
    weights: Array | float = 1  # of the likelihood, as rows by responses
    censoring_codes: Array | int = 0  # in the same layout

    def describe_difference(self, other: ScoredRows) -> str:
        """Return a clause that says how these rows differ from `other`, or an empty string if they match."""
        if len(self.observed) != len(other.observed):
            return f"one has {len(self.observed):,} rows and the other {len(other.observed):,}"
        if self.table_row_count == other.table_row_count and not np.array_equal(self.row_indices, other.row_indices):
            return "they dropped different rows"
        if self.observed.shape != other.observed.shape or not np.allclose(
            self.observed, other.observed, rtol=1e-12, atol=0, equal_nan=True
        ):
            return "their responses differ in value or in order"
        if not np.allclose(self.weights, other.weights, rtol=1e-12, atol=0):
            return "their likelihoods have different weights"
        if np.not_equal(self.censoring_codes, other.censoring_codes).any():
            return "their responses differ in censoring"
        if not np.array_equal(np.asarray(self.joint_unit_codes), np.asarray(other.joint_unit_codes)):
            return "they scored different sets of rows jointly"
        return ""


@dataclass(frozen=True, eq=False, repr=False)
class ElpdResult:
    """An ELPD estimate by the criterion `kind`. `pointwise` has a row per observation, and `estimates` its totals."""

    kind: str
    pointwise: pd.DataFrame
    ndraws: int
    scored_rows: ScoredRows
    folds: Array | None = None
    is_refitted: Array | np.bool_ = np.False_  # mask of the rows that `loo` scored by refitting

    @classmethod
    def build_pointwise_table(
        cls, kind: str, index: pd.Index | None, elpd: Array, penalty: Array, **diagnostics: Array
    ) -> pd.DataFrame:
        """Tabulate `elpd`, `penalty`, the deviance and `diagnostics` under the column names of criterion `kind`."""
        columns = {f"elpd_{kind}": elpd, f"p_{kind}": penalty, _DEVIANCE_NAMES[kind]: -2 * elpd, **diagnostics}
        return pd.DataFrame(columns, index)

    @property
    def estimates(self) -> pd.DataFrame:
        """The total ELPD, effective number of parameters and information criterion, with standard errors."""
        values = self.pointwise.iloc[:, :3]
        with np.errstate(invalid="ignore"):
            standard_errors = values.std(skipna=False) * len(values) ** 0.5
        return pd.DataFrame({"Estimate": values.sum(skipna=False), "SE": standard_errors})

    @property
    def elpd(self) -> float:
        """The total expected log predictive density."""
        return float(self.estimates["Estimate"].iloc[0])

    @property
    def se(self) -> float:
        """The standard error of `elpd`."""
        return float(self.estimates["SE"].iloc[0])

    @property
    def p(self) -> float:
        """The effective number of parameters."""
        return float(self.estimates["Estimate"].iloc[1])

    @property
    def pareto_k(self) -> Array:
        """The Pareto k diagnostic of each row. Only a result of `loo` has it."""
        if self.kind != "loo":
            raise FrmstanError(f"Only loo() has Pareto k, but this is a result of {self.kind}().")
        return self.pointwise["pareto_k"].to_numpy()

    @property
    def unreliable(self) -> Array:
        """The index labels of the rows whose Pareto k or `p_waic` exceeds its threshold, unless they were refitted."""
        labels = self.pointwise.index.to_numpy()
        if self.kind == "loo":
            return labels[(self.pareto_k > compute_pareto_k_threshold(self.ndraws)) & ~self.is_refitted]
        return labels[(self.pointwise.iloc[:, 1].to_numpy() > MAX_P_WAIC) & (self.kind == "waic")]

    @property
    def refitted(self) -> tuple[object, ...]:
        """The index labels of the rows that `loo` scored exactly, by refitting."""
        return tuple(self.pointwise.index[np.flatnonzero(self.is_refitted)])

    def plot(self, *, ax: object = None) -> "Figure":
        """Plot each row's Pareto k, with the threshold above which `loo` is unreliable, in the matplotlib axes `ax`."""
        pareto_k, threshold = self.pareto_k, compute_pareto_k_threshold(self.ndraws)
        with open_canvas(ax, panel_size=(6.4, 3.8)) as canvas:
            (panel,) = canvas.axes
            panel.plot(pareto_k, "+", color=DARK_BLUE)
            panel.axhline(threshold, color=MID_BLUE, linestyle="--")
            panel.set(xlabel="Row", ylabel="Pareto k")
        return canvas.figure

    def __repr__(self) -> str:
        sections = (self._format_title(), self.estimates.to_string(float_format="%.1f"), self._format_diagnostics())
        return "\n\n".join(filter(None, sections))

    def _repr_html_(self) -> str:
        return format_html_block(
            format_html_paragraph(self._format_title()),
            self.estimates.to_html(float_format="{:.1f}".format),
            f"<pre>{html.escape(self._format_diagnostics())}</pre>",
        )

    def _format_title(self) -> str:
        """Return the sentence that is printed above the estimates."""
        if self.folds is not None:
            return f"Based on {self.folds.max() + 1}-fold cross-validation."
        return f"Computed from {self.ndraws:,} draws and {len(self.pointwise):,} rows."

    def _format_diagnostics(self) -> str:
        """Return the text on reliability that is printed below the estimates, or an empty string."""
        unreliable_count, threshold = len(self.unreliable), compute_pareto_k_threshold(self.ndraws)
        if self.kind != "loo":
            if not unreliable_count:
                return ""
            return f"p_waic is above {MAX_P_WAIC} in {unreliable_count:,} rows. Prefer loo()."
        refit_note = f"Rows left out by refitting: {len(self.refitted):,}.\n" if self.refitted else ""
        if not unreliable_count:
            mcse = float(np.linalg.norm(self.pointwise["mcse_elpd_loo"]))
            quantifier = "All other" if self.refitted else "All"
            return f"{refit_note}MCSE of elpd_loo is {mcse:.1f}. {quantifier} Pareto k are good (k <= {threshold:.2g})."
        very_bad_count, row_count = int(((self.pareto_k > 1) & ~self.is_refitted).sum()), len(self.pointwise)
        counts = {
            f"good (k <= {threshold:.2g})": row_count - unreliable_count,
            "bad (k <= 1)": unreliable_count - very_bad_count,
            "very bad": very_bad_count,
        }
        percentages = {name: f"{count / row_count:.1%}" for name, count in counts.items()}
        table = pd.DataFrame({"Count": counts, "Pct.": percentages})
        return f"{refit_note}Pareto k:\n{table.to_string()}"
