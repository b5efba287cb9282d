"""The observed response and its posterior predictive replicates, with the reductions that `pp_check` plots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from frmstan.comparison import loo_predict
from frmstan.data.columns import as_factor
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.expr import Array
from frmstan.plots.transform import apply_transform
from frmstan.prediction import quantities
from frmstan.prediction.censoring import impute_censored_responses
from frmstan.prediction.context import PredictionContext
from frmstan.stats.summaries import summarize_draws

_MAX_GROUP_PANELS = 60


@dataclass(frozen=True, eq=False)
class CheckPanel:
    """One panel of a posterior predictive check, with the rows that it shows."""

    title: str
    row_indices: Array


class PredictiveReplicates:
    """The observed and simulated responses of `context`, with one panel per level of the column `group`.

    Each reduction makes one pass over the simulations in blocks, so they are never all in memory. With
    `imputes_censored`, each censored response is replaced by a draw from its censoring interval.
    """

    def __init__(
        self, context: PredictionContext, nchains: int, group: str | None, imputes_censored: bool = True
    ) -> None:
        self.context, self._nchains = context, nchains
        self.observed = context.get_data_values(context.response.observed)
        if self.observed.ndim > 1:
            raise FrmstanError("pp_check() needs one number or category for each row. Use posterior_predict().")
        self._simulated = quantities.build_predictive_quantity(context)
        observed_rows = np.flatnonzero(quantities.get_observed_mask(context))
        is_censored = quantities.get_censored_mask(context)
        if is_censored.all():
            raise FrmstanError(
                "Every row is censored, so there is no observed value to compare with. Use posterior_predict()."
            )
        if imputes_censored and is_censored.any():
            # Dropping censored rows would cause selection bias: even a correct model would fail the check.
            self.observed = next(context.evaluator.iterate_draw_blocks(impute_censored_responses(context)))[0]
            emit_warning(
                f"{is_censored.sum():,} censored rows are shown at values drawn from the model within their censoring "
                "intervals, so the check cannot detect misfit in those rows. For right censoring, type='km_overlay' "
                "needs no imputation."
            )
        self.panels = (
            [CheckPanel("", observed_rows)] if group is None else self._build_group_panels(group, observed_rows)
        )

    def transform_values(self, transform: object, requires_positive: bool) -> None:
        """Apply the user's `transform`, if any, to the observed and the simulated responses.

        Raise `FrmstanError` for a result that a plot would omit: one that is not finite or, with `requires_positive`,
        not positive.
        """

        def convert(values: Array, source: str) -> Array:
            results = values if transform is None else apply_transform(transform, values)
            if (is_invalid := np.isfinite(values) & ~np.isfinite(results)).any():
                raise FrmstanError(
                    f"transform is not finite at the {source} response {values[is_invalid][0]:.6g}. "
                    "Choose one that is, such as np.log1p for zeros or np.arcsinh for negative values."
                )
            if requires_positive and (results <= 0).any():
                raise FrmstanError(
                    f"log_scale=True needs positive values, but the {source} values include {np.nanmin(results):.6g}. "
                    "Use transform=np.log1p for zeros, or transform=np.arcsinh for negative values."
                )
            return results

        simulate = self._simulated
        self.observed = convert(self.observed, "observed")
        self._simulated = lambda chunk: convert(simulate(chunk), "simulated")

    def _build_group_panels(self, group: str, row_indices: Array) -> list[CheckPanel]:
        """Split `row_indices` into one panel per level of the column `group`."""
        factor = as_factor(self.context.frame.table.get_column(group))
        codes, labels = factor.codes[self.context.frame.row_indices][row_indices], (*factor.levels, "NA")
        if len(distinct_codes := np.unique(codes)) > _MAX_GROUP_PANELS:
            raise FrmstanError(
                f"'{group}' has {len(distinct_codes):,} levels, but at most {_MAX_GROUP_PANELS} panels are supported. "
                "Pass the rows of fewer levels as newdata."
            )
        return [CheckPanel(f"{group} = {labels[code]}", row_indices[codes == code]) for code in distinct_codes]

    def reduce_each_draw(self, reduce: Callable[[Array], Array]) -> list[Array]:
        """Apply `reduce` to each panel's simulations (draws by rows). `reduce` must preserve the axis of draws."""
        blocks = self.context.evaluator.iterate_draw_blocks(self._simulated)
        reduced = [[reduce(block[:, panel.row_indices]) for panel in self.panels] for block in blocks]
        return [np.concatenate(panel_blocks) for panel_blocks in zip(*reduced, strict=True)]

    def summarize_rows(self, probs: Sequence[float]) -> Array:
        """Return the mean, sd and quantiles `probs` of each row's simulations."""
        return np.concatenate(
            [summarize_draws(block, probs) for _, block in self.context.evaluator.iterate_row_blocks(self._simulated)]
        )

    def summarize_loo_rows(self, probs: Sequence[float]) -> Array:
        """Return the mean, sd and quantiles `probs` of each row's leave-one-out predictive distribution."""
        return loo_predict.compute_loo_summary(self.context, self._nchains, self._simulated, probs)

    def compute_loo_pit(self) -> Array:
        """Return the leave-one-out probability integral transform of each observed value."""
        return loo_predict.compute_loo_pit(self.context, self._nchains, self.observed)
