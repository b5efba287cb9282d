"""Comparisons and slopes in each row of the data, whose draws are computed on demand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from frmstan.estimates.estimates import Estimates, Inference, cross_labels, find_ordered_levels
from frmstan.estimates.table import EstimateTable, tabulate_estimates
from frmstan.ir.expr import Array
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects import comparisons
from frmstan.prediction.effects.averages import PredictionAverager
from frmstan.prediction.quantities import to_quantity

# Takes row indices, and returns an effect in those rows with the axes draws, rows, and optionally categories.
type _RowEffect = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class _RowEffectValues:
    """The `DeferredValues` of `effects`. Their columns are ordered by effect, row and category."""

    effects: Sequence[_RowEffect]
    row_count: int
    category_count: int
    evaluation_count: int

    def compute_columns(self, indices: Array) -> Array:
        """Return the columns `indices`."""
        effect_indices, rows, categories = np.unravel_index(
            indices, (len(self.effects), self.row_count, self.category_count)
        )
        result = np.empty((self.evaluation_count, len(indices)))
        for effect_index in np.unique(effect_indices).tolist():
            mask = effect_indices == effect_index
            distinct_rows, row_codes = np.unique(rows[mask], return_inverse=True)
            values = self.effects[effect_index](distinct_rows).reshape(self.evaluation_count, -1)
            columns = row_codes * self.category_count + categories[mask]
            if mask.all():
                return values.take(columns, axis=1)
            result[:, mask] = values.take(columns, axis=1)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        # The effects are closures, so a pickle stores their values.
        column_count = len(self.effects) * self.row_count * self.category_count
        return np.asarray, (self.compute_columns(np.arange(column_count)),)


def tabulate_row_comparisons(
    averager: PredictionAverager, variables: object, comparison: comparisons.Comparison, inference: Inference
) -> EstimateTable:
    """Return the `comparison` for each contrast of `variables` in each row of `averager`, summarized by `inference`."""
    scenarios = averager.scenarios

    @cache
    def build_prediction(value: comparisons.PredictorValue, scenario_index: int) -> _RowEffect:
        return _build_prediction(averager, averager.prepare_scenario(scenarios[scenario_index], value.get_overrides))

    def build_effect(low: _RowEffect, high: _RowEffect) -> _RowEffect:
        return lambda rows: comparison.compute(low(rows), high(rows))

    changes = list(comparisons.iterate_changes(averager, variables, comparison))
    effects = [
        build_effect(build_prediction(low, index), build_prediction(high, index))
        for _, low, high in changes
        for index in range(len(scenarios))
    ]
    labels = [labels for labels, _, _ in changes]
    return _tabulate_effects(averager, labels, effects, inference, comparison.value_name, comparison.null_value)


def tabulate_row_slopes(
    averager: PredictionAverager, variables: object, slope: str, inference: Inference
) -> EstimateTable:
    """Return the `slope` for each of `variables` in each row of `averager`, summarized by `inference`."""

    def build_effect(name: str, scenario: Mapping[str, Any]) -> _RowEffect:
        low_context, high_context, multiplier, transform = comparisons.build_central_difference(
            averager, name, scenario, slope
        )
        low, high = _build_prediction(averager, low_context), _build_prediction(averager, high_context)

        def compute_slopes(rows: Array) -> Array:
            difference = transform(high(rows)) - transform(low(rows))
            return difference * multiplier[rows].reshape(-1, *[1] * (difference.ndim - 2))

        return compute_slopes

    names = comparisons.select_slope_variables(averager, variables)
    effects = [build_effect(name, scenario) for name in names for scenario in averager.scenarios]
    labels = [{"term": name} for name in names]
    return _tabulate_effects(averager, labels, effects, inference, comparisons.SLOPE_NAMES[slope], 0)


def _build_prediction(averager: PredictionAverager, context: PredictionContext) -> _RowEffect:
    """Return the function that evaluates the prediction of `averager` in some rows of `context`."""
    evaluator = context.evaluator
    return lambda rows: evaluator.select_rows(rows).compute_array(to_quantity(averager.expr))


def _tabulate_effects(
    averager: PredictionAverager,
    term_labels: Sequence[Mapping[str, str]],
    effects: Sequence[_RowEffect],
    inference: Inference,
    value_name: str,
    null_value: float,
) -> EstimateTable:
    """Return the table of `effects`, which has an entry for each of `term_labels` and each scenario of `averager`.

    `inference`, `value_name` and `null_value` are as in `Estimates`.
    """
    averager.reject_simulated_differences({labels["term"] for labels in term_labels})
    category_names = averager.get_category_names(effects[0](np.array([0])), 3)
    categories = pd.DataFrame([{"category": name} for name in category_names] or [{}])
    rows = averager.data.drop(columns=list(averager.scenarios[0]))
    rows.insert(0, "rowid", averager.row_indices, allow_duplicates=True)
    labels, (term_names, scenario_names, row_names, category_columns) = cross_labels(
        [pd.DataFrame(term_labels), pd.DataFrame(averager.scenarios), rows, categories]
    )
    values = _RowEffectValues(effects, len(rows), len(categories), inference.evaluation_count)
    by = (*category_columns, *scenario_names, *term_names)
    error = averager.describe_simulated_differences(averager.scenarios[0])
    return tabulate_estimates(
        Estimates(
            labels,
            values,
            inference,
            value_name,
            (row_names[0],),
            by,
            ordered_levels=find_ordered_levels(averager.predictor_info.submodel),
            null_value=null_value,
            comparison_error=error,
            is_row_level=True,
        )
    )
