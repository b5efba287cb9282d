"""The result type of marginal means, contrasts, averages and curves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd

from frmstan.data.dtypes import format_level
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.estimates import contrasts
from frmstan.estimates.estimates import Estimates, compute_group_codes, make_unique_name
from frmstan.estimates.indices import compute_direction_probabilities, tabulate_rope, validate_rope_range
from frmstan.ir.expr import Array
from frmstan.plots.estimates import plot_estimates
from frmstan.posterior.hypothesis import HypothesisResult, validate_alpha
from frmstan.posterior.hypothesis_parser import parse_hypotheses
from frmstan.posterior.report_table import ReportTable
from frmstan.validation import convert_to_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type ColumnNames = str | Sequence[str] | None


class EstimateTable(ReportTable):
    """A summary table with one row per estimate, which keeps each row's draws through sorting and filtering.

    A row is matched to its draws by the values in its unmodified columns, so the index is free to change.
    """

    _metadata: ClassVar[list[str]] = ["_source"]
    _source: tuple[Estimates, pd.DataFrame] | None = None  # the estimates, and the table as it was created

    @property
    def draws(self) -> Array:
        """The draws, with one column for each row. A maximum likelihood fit simulates its normal approximation."""
        estimates, indices = self._match_unmodified_rows()
        return estimates.apply_inverse_link(estimates.inference.convert_to_draws(estimates.get_values(indices)))

    def gather_draws(self) -> pd.DataFrame:
        """Return `draws` in long format: the row's labels, ".chain", ".iteration", ".draw" and ".value"."""
        estimates, draws = self._select_estimates(), self.draws
        columns = {name: np.tile(values, len(self)) for name, values in estimates.inference.build_draw_index().items()}
        labels = estimates.labels.take(np.repeat(np.arange(len(self)), len(draws))).reset_index(drop=True)
        for name, values in {**columns, ".value": draws.T.ravel()}.items():
            labels[make_unique_name(name, labels.columns)] = values
        return labels

    def contrast(
        self,
        method: contrasts.ContrastMethod | None = None,
        by: ColumnNames = None,
        *,
        interaction: contrasts.ContrastMethod | Sequence[contrasts.ContrastMethod] | None = None,
        ref: object = None,
        adjust: str | None = None,
    ) -> EstimateTable:
        """Return contrasts between the rows, in their current order, within each `by` group.

        - `method`: "eff" (the default), "del.eff", "pairwise", "revpairwise", "trt.vs.ctrl", "trt.vs.ctrlk", "consec",
          "poly", or a dict from names to weights. The weights are one number per row of a group, or a dict by level.
        - `by`: the columns that define the groups, instead of the table's own. `[]` compares all rows.
        - `interaction`: a method for each variable, or one for all, whose products are the contrasts.
        - `ref`: the control level of "trt.vs.ctrl". The default is the first.
        - `adjust`: for a maximum likelihood fit, "tukey", "dunnettx", "mvt", "sidak", "bonferroni", "scheffe", "holm",
          "hochberg", "fdr", "BY" or "none". The default depends on `method`, as in emmeans.
        """
        estimates = self._select_comparable_estimates()
        if by is not None:
            key_names = (*estimates.variables, *estimates.by)
            by_names = _validate_names("by", by, list(estimates.labels.columns))
            variables = tuple(name for name in key_names if name not in by_names)
            estimates = replace(estimates, variables=variables, by=by_names)
        if interaction is None:
            method = "eff" if method is None else method
            return tabulate_estimates(contrasts.compute_contrasts(estimates, method, ref, adjust))
        if method is not None:
            raise FrmstanError("Pass either method or interaction, not both.")
        return tabulate_estimates(contrasts.compute_interaction_contrasts(estimates, interaction, ref, adjust))

    def p_direction(self, null: float | None = None) -> EstimateTable:
        """Return the table with "pd", the probability that each row is on its more probable side of `null`.

        The default is the value of no effect: 0 for a difference and 1 for a ratio.
        """
        return self.assign(pd=compute_direction_probabilities(self._select_estimates(), null))

    def rope(self, range: Sequence[float], ci: float = 0.95) -> EstimateTable:
        """Return the table with the proportion of each row's central interval `ci` within the two bounds `range`."""
        table = tabulate_rope(self._select_estimates(), validate_rope_range(range), ci)
        return self.assign(**{str(name): column.to_numpy() for name, column in table.items()})

    def regrid(self) -> EstimateTable:
        """Return the estimates on the response scale, without a link, so that their contrasts are differences."""
        estimates = replace(self._select_estimates(), is_link_scale=False)
        return tabulate_estimates(
            replace(
                estimates,
                values=estimates.apply_inverse_link(estimates.get_values(np.arange(len(self)))),
                link=None,
                null_value=estimates.reported_null_value,
            )
        )

    def hypothesis(
        self, hypothesis: str | Sequence[str] | Mapping[str, str], *, alpha: float = 0.05
    ) -> HypothesisResult:
        """Test `hypothesis` about the rows at level `alpha`, with the syntax and result of `Posterior.hypothesis`.

        A row is named by its labels, joined by colons, as in "low:A > high:A". A label may follow its column's name, as
        in "dose10", and other characters need backticks. "b1", "b2", ... are the rows in their current order.
        """
        estimates, hypotheses = self._select_comparable_estimates(), parse_hypotheses(hypothesis)
        indices_by_name = _index_row_names(estimates)
        for name in (name for parsed in hypotheses for name in parsed.symbols_by_name):
            if name not in indices_by_name:
                raise FrmstanError(f"The table has no row '{name}'. {format_suggestion(name, indices_by_name)}")
            if len(indices_by_name[name]) > 1:
                raise FrmstanError(f"Several rows of the table are named '{name}'. Use b1, b2, ... for its rows.")

        def get_row_values(name: str) -> Array:
            return estimates.apply_inverse_link(estimates.get_values(np.array(list(indices_by_name[name]))))

        values = [
            parsed.evaluate({name: get_row_values(name) for name in parsed.symbols_by_name}) for parsed in hypotheses
        ]
        return estimates.inference.test_hypotheses(hypotheses, np.hstack(values), validate_alpha(alpha))

    def plot(  # type: ignore[override]
        self, x: ColumnNames = None, color: ColumnNames = None, panel: ColumnNames = None, *, ax: object = None
    ) -> Figure:
        """Plot the estimates and intervals: points for a factor, and a line with a ribbon for a numeric variable.

        `x`, `color` and `panel` name label columns. By default, the first variable is `x`, the next gives the colors,
        and the rest give the panels. `ax` is an empty subfigure to draw in, or one matplotlib axes for each panel. With
        a single axes, the rest also give colors.
        """
        estimates = self._match_rows()[0]
        table = self._get_columns()
        limit_names = [name for name in self._get_source()[1].columns[estimates.labels.shape[1] :] if name in table]
        limit_names = [name for name in limit_names if name.endswith("HDI")] or sorted(
            (name for name in limit_names if name.startswith("Q")), key=lambda name: float(name[1:])
        )
        if "Estimate" not in table or len(limit_names) < 2 or not len(table):
            raise FrmstanError("plot() needs a table with rows, the column 'Estimate' and two interval limits.")
        roles = {"x": x, "color": color, "panel": panel}
        curve_axis = estimates.curve_axis
        if x is None and curve_axis in table and curve_axis not in (color, panel) and table[curve_axis].nunique() > 1:
            roles["x"] = curve_axis
            if color is None and panel is None and (names := [name for name in estimates.variables if name in table]):
                roles["color"] = names
        variables = () if estimates.is_row_level and x is not None else estimates.variables
        return plot_estimates(
            table,
            (limit_names[0], limit_names[-1]),
            [name for name in (*variables, *estimates.by) if name in table],
            {
                role: _validate_names(role, names, list(table.columns))
                for role, names in roles.items()
                if names is not None
            },
            estimates.value_name + (f" ({estimates.link} scale)" if estimates.is_link_scale else ""),
            estimates.reported_null_value,
            ax,
            allows_curves=not estimates.is_row_level,
            ordered_levels=estimates.ordered_levels,
        )

    def _get_notes(self) -> list[str]:
        """Return the sentences that are displayed below the table."""
        if self._source is None:
            return []
        estimates = self._source[0]
        scale_notes = [f"The results are on the {estimates.link} scale."] if estimates.is_link_scale else []
        return [*estimates.notes, *scale_notes, *estimates.inference.describe_estimates(estimates)]

    def _get_source(self) -> tuple[Estimates, pd.DataFrame]:
        if self._source is None:
            raise FrmstanError(
                "This table was combined or reshaped, so it has no draws. Use the draws of the original tables."
            )
        return self._source

    def _get_columns(self) -> pd.DataFrame:
        """Return a plain table of the columns and the named index levels."""
        table = pd.DataFrame(self)
        levels = [name for name in table.index.names if name is not None and name not in table.columns]
        return (table.reset_index(levels) if levels else table).reset_index(drop=True)

    def _match_rows(self) -> tuple[Estimates, Array]:
        """Return the estimates that the table was created from, and the index among them of each current row."""
        (estimates, original), table = self._get_source(), self._get_columns()
        if table.equals(original):
            return estimates, np.arange(len(table))
        names = [name for name in original.columns if name in table and table[name].isin(original[name]).all()]
        codes = compute_group_codes(pd.concat([original[names], table[names]]), names)
        original_codes, row_codes = codes[: len(original)], codes[len(original) :]
        if (np.bincount(original_codes, minlength=codes.max() + 1)[row_codes] != 1).any():
            raise FrmstanError(
                "The rows of this table no longer identify their draws, because its columns were changed or removed. "
                "Keep the label columns or 'Estimate' unchanged."
            )
        return estimates, np.unique(original_codes, return_index=True)[1][row_codes]

    def _match_unmodified_rows(self) -> tuple[Estimates, Array]:
        """Return the result of `_match_rows`. Raise an error if "Estimate" was changed other than by rounding."""
        (estimates, indices), table = self._match_rows(), self._get_columns()
        if "Estimate" in table and table["Estimate"].dtype.kind in "iuf":
            values = table["Estimate"].to_numpy(float, na_value=np.nan)
            original = self._get_source()[1]["Estimate"].to_numpy()[indices]
            candidates = (original if digits is None else original.round(digits) for digits in (None, *range(16)))
            if not any(np.allclose(values, candidate, 1e-6, 0, equal_nan=True) for candidate in candidates):
                raise FrmstanError(
                    "The column 'Estimate' was changed, so the draws no longer describe this table. Use contrast(), "
                    "regrid() or the draws of the original table."
                )
        return estimates, indices

    def _select_comparable_estimates(self) -> Estimates:
        """Return the estimates of the current rows. Raise an error if their draws cannot be compared."""
        estimates = self._select_estimates()
        if estimates.comparison_error:
            raise FrmstanError(estimates.comparison_error)
        return estimates

    def _select_estimates(self) -> Estimates:
        """Return the estimates of the current rows, with the current values of their label columns."""
        (estimates, indices), table = self._match_unmodified_rows(), self._get_columns()
        labels = estimates.labels.take(indices).reset_index(drop=True)
        for name in labels.columns.intersection(table.columns):
            labels[name] = table[name]
        return estimates.select_rows(indices, labels)


def tabulate_estimates(estimates: Estimates) -> EstimateTable:
    """Return the summary table of `estimates`. A label column with the name of a statistic gets an underscore."""
    summary = estimates.inference.summarize_estimates(estimates)
    reserved_names = [*summary.columns, *estimates.labels.columns]
    names = {
        name: make_unique_name(name, reserved_names) if name in summary else name for name in estimates.labels.columns
    }
    estimates = replace(
        estimates,
        labels=estimates.labels.set_axis(list(names.values()), axis=1).set_axis(summary.index),
        variables=tuple(names[name] for name in estimates.variables),
        by=tuple(names[name] for name in estimates.by),
    )
    original = pd.concat([estimates.labels, summary], axis=1)
    table = EstimateTable(original.copy())
    table._source = estimates, original
    return table


def _validate_names(argument: str, names: object, valid_names: Sequence[str]) -> tuple[str, ...]:
    """Return `names`, one column name or several, as a tuple. Raise an error about `argument` for an unknown one."""
    name_list = convert_to_list(names)
    if unknown_names := [name for name in name_list if name not in valid_names]:
        raise FrmstanError(
            f"{argument} names {format_names(unknown_names)}, but the table's columns are {format_names(valid_names)}."
        )
    return tuple(dict.fromkeys(name_list))


def _index_row_names(estimates: Estimates) -> dict[str, set[int]]:
    """Map each name that a hypothesis may use for a row of `estimates` to the rows that have it."""
    labels, key_names = estimates.labels, [*estimates.variables, *estimates.by]
    indices_by_name: dict[str, set[int]] = {}
    for names in ([name for name in key_names if labels[name].nunique() > 1], key_names):
        for index, row in enumerate(labels[names].itertuples(index=False)):
            texts = [format_level(value) for value in row]
            for row_name in (":".join(texts), ":".join(name + text for name, text in zip(names, texts, strict=True))):
                indices_by_name.setdefault(row_name, set()).add(index)
    if not any(re.fullmatch(r"b\d+", name) for name in indices_by_name):  # a level named "b2" must not mean row 2
        indices_by_name |= {f"b{index + 1}": {index} for index in range(len(labels))}
    return indices_by_name
