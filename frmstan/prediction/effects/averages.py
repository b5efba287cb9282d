"""Predictions averaged over rows within each draw: the basis of average predictions, comparisons and slopes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from frmstan.data.columns import Numeric
from frmstan.data.table import Table
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, format_names
from frmstan.ir.correlated_response import CorrelatedResponse
from frmstan.ir.expr import Array, Expr
from frmstan.ir.traversal import expand_definitions
from frmstan.prediction import quantities
from frmstan.prediction.arguments import PredictionOptions
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.grids import parse_predictor_values, validate_column_names
from frmstan.prediction.effects.predictors import PredictorInfo
from frmstan.prediction.effects.quadrature import marginalize_group_effects
from frmstan.prediction.imputations import build_imputation_contexts
from frmstan.prediction.tables import get_category_labels
from frmstan.validation import convert_to_list, make_rng, validate_boolean, validate_choice

type ArrayFunction = Callable[[Array], Array]
# Takes the data of a scenario, and returns further columns to assign.
type OverridesFunction = Callable[[pd.DataFrame], Mapping[str, Any]]


class RowEffectOptions(PredictionOptions, total=False):
    """The keyword arguments of `comparisons` and `slopes`."""

    newdata: object
    at: Mapping[str, Any] | None
    scale: str
    dpar: str | None
    groups: str
    probs: Sequence[float]
    robust: bool
    hdi: float | None


class AverageOptions(RowEffectOptions, total=False):
    """The keyword arguments of `avg_predictions`, `avg_comparisons` and `avg_slopes`."""

    by: str | Sequence[str] | None
    weights: object
    pairwise: bool


@dataclass(frozen=True)
class Estimand:
    """The draws of one average prediction, comparison or slope, with the `labels` of its rows in the result."""

    labels: Mapping[str, object]
    draws: Array  # axes: draws, scenarios of `at`, subgroups of `by`, and optionally categories


class PredictionAverager:
    """A prediction from `draws`, with the rows, weights, subgroups and scenarios that `options` averages it over.

    A subgroup is the set of rows with equal values in the `by` columns. A scenario is one combination of the values
    in `at`, which is assigned to every row. `re_formula` selects the effects that groups="conditional" includes.
    `validate_context` is called with each context that is evaluated.
    """

    def __init__(
        self,
        draws: Draws,
        options: AverageOptions,
        re_formula: object = None,
        validate_context: Callable[[PredictionContext], None] = lambda context: None,
    ) -> None:
        self._options, self._validate_context = options, validate_context
        self._draws, self.is_pairwise = draws, validate_boolean("pairwise", options.get("pairwise", False))
        ir = draws.model.ir
        prediction_options: Any = {
            name: value for name, value in options.items() if name in PredictionOptions.__annotations__
        }
        # A mean conditional on the neighboring responses would treat a changed predictor as a changed residual.
        prediction_options.setdefault(
            "incl_autocor", not any(isinstance(response, CorrelatedResponse) for response in ir.responses)
        )
        # A fixed seed gives both sides of a comparison the same effects for new levels.
        self._prediction_options: PredictionOptions = prediction_options | {
            "seed": int(make_rng(options.get("seed")).integers(2**63))
        }
        self._newdata = options.get("newdata")
        context = PredictionContext(draws, self._newdata, **self._prediction_options)
        self.response, self._table = context.response, context.frame.table
        self.row_indices = context.frame.row_indices  # in the user's table
        self.data, self.predictor_info = context.frame.data, PredictorInfo(context.submodel)
        scale = validate_choice("scale", options.get("scale", "response"), ("response", "linear"))
        build_expr = quantities.build_mean_expr if scale == "response" else quantities.build_linpred_expr
        self.expr = build_expr(context, options.get("dpar"))
        groups = validate_choice("groups", options.get("groups", "conditional"), ("conditional", "zero", "marginal"))
        self._re_formula = re_formula if groups == "conditional" else "~0"
        if groups == "marginal":
            self.expr = marginalize_group_effects(ir, self.expr)
        self._simulated_term_columns: set[str] = set()
        self.scenarios = self._build_scenarios(options.get("at"))
        self.subgroup_codes, self.subgroup_labels = self._assign_subgroups(options.get("by"), context)
        self.row_weights = self._normalize_weights(options.get("weights"), context)

    def split_by_imputation(self) -> list[PredictionAverager]:
        """Return averagers that pair the selected draws of a pooled fit, in order, with their own imputed data sets.

        The result is `[self]` with `newdata`, or if the draws have only one data set.
        """
        if self._newdata is not None or len(self._draws.imputed_tables) < 2:
            return [self]
        averagers = []
        for context in build_imputation_contexts(self._draws, **self._prediction_options):
            options = self._options.copy()
            options["ndraws"], options["draw_ids"] = None, context.draw_ids
            options["seed"] = int(context.rng.integers(2**63))
            averager = PredictionAverager(context.draws, options, self._re_formula, self._validate_context)
            if not pd.DataFrame(averager.subgroup_labels).equals(pd.DataFrame(self.subgroup_labels)):
                raise FrmstanError(
                    "The subgroups of by differ between the imputed data sets. Use at instead of by, or pass newdata."
                )
            # The compared levels and increments must not depend on the data set.
            averager.predictor_info, averager.scenarios = self.predictor_info, self.scenarios
            averager._simulated_term_columns = self._simulated_term_columns
            averagers.append(averager)
        return averagers

    def compute_averages(self, get_overrides: OverridesFunction = lambda data: {}) -> Array:
        """Return the averages in the layout of `Estimand.draws`, with the further columns of `get_overrides`."""
        contexts = (self.prepare_scenario(scenario, get_overrides) for scenario in self.scenarios)
        return np.stack([self.compute_weighted_sum(context) for context in contexts], axis=1)

    def reject_grouping_shift(self, name: str) -> None:
        """Raise an error if incrementing the column `name` would create new levels of a grouping factor in use."""
        if self._re_formula is None and name in self.predictor_info.grouping_columns:
            raise FrmstanError(
                f"'{name}' is also a grouping factor, so shifting its values would create new levels. "
                'Use groups="zero" or "marginal".'
            )

    def reject_multiple_trials(self) -> None:
        """Raise an error if the prediction is an expected count of several trials, which has no odds."""
        info, options = self.predictor_info, self._options
        if options.get("scale") == "linear" or options.get("dpar") or options.get("nlpar"):
            return
        for call, scenario in product(info.get_addition_calls("trials"), self.scenarios):
            frame = info.frame.build_prediction_frame(self.assign_columns(scenario))
            if (frame.evaluate_numeric(call.children[0]) != 1).any():
                raise FrmstanError(
                    f"An odds ratio needs probabilities, but with {call} the predictions are expected counts. Pass "
                    'dpar="mu", or set the number of trials to 1 with at.'
                )

    def assign_columns(self, overrides: Mapping[str, Any]) -> pd.DataFrame:
        """Return the data with the columns in `overrides` replaced."""
        columns = {name: self.data[name] for name in self.data.columns}
        return pd.DataFrame({**columns, **overrides}, self.data.index, copy=False)

    def create_context(self, overrides: Mapping[str, Any]) -> PredictionContext:
        """Return the context of the rows to average over, with the columns in `overrides` replaced."""
        newdata = self.assign_columns(overrides) if overrides else self._newdata
        context = PredictionContext(self._draws, newdata, self._re_formula, **self._prediction_options)
        context.uses_fitted_rows = False  # a shifted time is not a time point of the fitted series
        if self._newdata is None:
            context.keep_imputed_values(overrides)
        return context

    def prepare_scenario(self, scenario: Mapping[str, Any], get_overrides: OverridesFunction) -> PredictionContext:
        """Return the validated context for `expr`, with the values of `scenario` and then those of `get_overrides`."""
        context = self.create_context({**scenario, **get_overrides(self.assign_columns(scenario))})
        context.prepare_expr(expand_definitions(self.expr))
        self._validate_context(context)
        self._simulated_term_columns |= context.simulated_term_columns
        return context

    def compute_weighted_sum(
        self, context: PredictionContext, row_multiplier: Array | float = 1, transform: ArrayFunction = np.asarray
    ) -> Array:
        """Return the weighted sum in each subgroup of `row_multiplier` times `transform` of `context`'s prediction.

        The axes of the result are draws, subgroups, and optionally categories.
        """
        weights = self.row_weights * row_multiplier
        return sum_rows_by_group(context, self.expr, self.subgroup_codes, len(self.subgroup_labels), weights, transform)

    def reject_simulated_differences(self, compared_columns: set[str]) -> None:
        """Raise the error of `describe_simulated_differences` for `compared_columns`, if there is one."""
        if message := self.describe_simulated_differences(compared_columns):
            raise FrmstanError(message)

    def describe_simulated_differences(self, compared_columns: Iterable[str]) -> str:
        """Return an error message if the term of one of `compared_columns` was simulated anew at each of its values."""
        if not (simulated_columns := sorted(self._simulated_term_columns.intersection(compared_columns))):
            return ""
        return (
            f"The term for {format_names(simulated_columns)} is simulated separately at each value, so differences "
            "between values would have the wrong variance. Use emmeans(), put all the values in one newdata for "
            "posterior_epred(), or set k in gp()."
        )

    def get_category_names(self, values: Array, ndim: int) -> Sequence[str]:
        """Return the labels of the last axis of `values` if it has `ndim` axes, and otherwise no labels."""
        return get_category_labels(self.response, values.shape[-1]) if values.ndim == ndim else ()

    def _build_scenarios(self, at: object) -> list[dict[str, Any]]:
        """Return every combination of the column values in `at`."""
        if at is not None and not isinstance(at, Mapping):
            raise FrmstanError("at must be a dict from columns to their values, such as {'dose': [0, 10]}.")
        at = at or {}
        predictor_info = self.predictor_info
        valid_names = [name for name in predictor_info.column_names if name not in predictor_info.response_columns]
        validate_column_names("at", at, valid_names)
        column_values = (parse_predictor_values(predictor_info, name, values) for name, values in at.items())
        return [dict(zip(at, combination, strict=True)) for combination in product(*column_values)]

    def _get_column(self, name: object, context: PredictionContext) -> pd.Series[Any]:
        """Return the column `name` in the rows of `context`."""
        if self._newdata is None and name not in self._table.column_names:
            raise FrmstanError(f"The model does not use a column '{name}'. Pass a table that contains it as newdata.")
        table = self._table.select_columns([str(name)]).to_pandas()
        return table.iloc[context.frame.row_indices, 0].reset_index(drop=True)

    def _assign_subgroups(self, by: object, context: PredictionContext) -> tuple[Array, list[dict[str, Any]]]:
        """Return the subgroup code of each row of `context`, and each subgroup's values of the `by` columns."""
        names = [] if by is None else convert_to_list(by)
        if not names:
            return np.zeros(context.row_count, dtype=int), [{}]
        if conflicts := [name for name in names if name in self.scenarios[0]]:
            raise FrmstanError(
                f"{format_names(conflicts)} is in both at and by. Remove it from by: each value in at already has a "
                "separate result."
            )
        columns = pd.DataFrame({name: self._get_column(name, context) for name in names})
        codes = columns.groupby(list(columns), observed=True, dropna=False).ngroup().to_numpy()
        first_rows = columns.take(np.unique(codes, return_index=True)[1])
        return codes, [dict(zip(map(str, first_rows), row, strict=True)) for row in first_rows.itertuples(index=False)]

    def _normalize_weights(self, weights: object, context: PredictionContext) -> Array:
        """Return `weights` (a column name, an array or None), scaled to sum to 1 in each subgroup."""
        values = self._get_column(weights, context) if isinstance(weights, str) else weights
        table = Table.from_data({"weights": np.ones(context.row_count) if values is None else values})
        column = table.get_column("weights")
        if not isinstance(column, Numeric) or len(column.values) != context.row_count:
            raise FrmstanError(
                f"weights must name a numeric column, or be {context.row_count} numbers: one for each row."
            )
        totals = np.bincount(self.subgroup_codes, column.values)
        if not (np.isfinite(totals).all() and column.values.min() >= 0 and totals.min() > 0):
            raise FrmstanError("weights must be finite and non-negative, with a positive sum for each average.")
        return column.values / totals[self.subgroup_codes]


def sum_rows_by_group(
    context: PredictionContext,
    expr: Expr,
    group_codes: Array,
    group_count: int,
    weights: Array,
    transform: ArrayFunction = np.asarray,
) -> Array:
    """Sum `weights` times `transform` of `expr` over the rows of `context` with each of `group_count` `group_codes`.

    The axes of the result are draws, groups, and optionally categories.
    """
    evaluator, row_indices, row_codes = context.evaluator.select_distinct_rows([expr], [group_codes])
    weights, group_codes, totals = np.bincount(row_codes, weights), group_codes[row_indices], None

    @cache
    def sort_by_group(start: int, stop: int) -> tuple[Array, Array, Array]:
        order = np.argsort(group_codes[start:stop], kind="stable")
        return order, *np.unique(group_codes[start:stop][order], return_index=True)

    for chunk in evaluator:
        values = np.moveaxis(transform(chunk.evaluate(expr)), 1, -1)
        if totals is None:
            totals = np.zeros((context.ndraws, *values.shape[1:-1], group_count))
        order, groups, offsets = sort_by_group(chunk.row_slice.start, chunk.row_slice.stop)
        weighted = values * weights[chunk.row_slice]
        totals[chunk.draw_slice, ..., groups] += np.add.reduceat(weighted.take(order, axis=-1), offsets, axis=-1)
    assert totals is not None
    return np.moveaxis(totals, -1, 1)
