"""Survival, hazard, cumulative hazard and restricted mean curves as tables of estimates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, format_names
from frmstan.estimates.estimates import Estimates, Inference, compute_group_codes, find_ordered_levels, make_unique_name
from frmstan.estimates.table import EstimateTable, tabulate_estimates
from frmstan.ir.expr import Array, sum_exprs
from frmstan.prediction.arguments import PredictionOptions
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.averages import PredictionAverager
from frmstan.prediction.effects.predictors import PredictorInfo
from frmstan.prediction.survival.curves import CurveEvaluator
from frmstan.prediction.survival.event_time import EventTimeDistribution
from frmstan.validation import validate_boolean, validate_choice

_VALUE_NAMES = {
    "survival": "Survival probability",
    "hazard": "Hazard",
    "cumhaz": "Cumulative hazard",
    "rmst": "Restricted mean survival time",
}
_DEFAULT_INTERVAL_COUNT = 100
_MAX_STORED_VALUES = 2**23  # a larger result is recomputed in blocks whenever its draws are needed


class SurvivalOptions(PredictionOptions, total=False):
    """The keyword arguments of `survival`."""

    by: str | Sequence[str] | None
    at: Mapping[str, Any] | None
    weights: object
    average: bool | None
    re_formula: object
    groups: str
    probs: Sequence[float]
    robust: bool
    hdi: float | None


@dataclass(frozen=True, eq=False)
class _CurveValues:
    """The `DeferredValues` of the curves of `curve_evaluator`, ordered by scenario, curve and time."""

    curve_evaluator: CurveEvaluator
    layout: _CurveLayout

    def compute_columns(self, indices: Array) -> Array:
        """Return the columns `indices`."""
        layout, grid_indices = self.layout, self.curve_evaluator.grid_indices
        shape = (len(layout.contexts), layout.curve_codes.max() + 1, len(grid_indices))
        scenario_indices, curve_indices, time_indices = np.unravel_index(indices, shape)
        values = np.empty((len(indices), layout.contexts[0].ndraws))
        for scenario_index in np.unique(scenario_indices):
            is_selected = scenario_indices == scenario_index
            codes, positions = np.unique(curve_indices[is_selected], return_inverse=True)
            rows = np.flatnonzero(np.isin(layout.curve_codes, codes) & (layout.row_weights > 0))
            curves = self.curve_evaluator.compute_curves(
                layout.contexts[scenario_index].evaluator.select_rows(rows),
                np.searchsorted(codes, layout.curve_codes[rows]),
                layout.row_weights[rows],
            )
            values[is_selected] = curves[positions, grid_indices[time_indices[is_selected]]]
        return values.T


@dataclass(frozen=True, eq=False)
class _StackedValues:
    """The `DeferredValues` whose draws are those of each of `parts`, in sequence."""

    parts: Sequence[_CurveValues]

    def compute_columns(self, indices: Array) -> Array:
        """Return the columns `indices`."""
        blocks = [part.compute_columns(indices) for part in self.parts]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


@dataclass(frozen=True, eq=False)
class _CurveLayout:
    """The curves of a table, each of which has a row of `labels`. `variables` and `by` are as in `Estimates`."""

    contexts: Sequence[PredictionContext]  # one per scenario
    curve_codes: Array  # each row's curve within a scenario
    row_weights: Array
    labels: pd.DataFrame
    variables: Sequence[str]
    by: Sequence[str]


def tabulate_survival(
    draws: Draws, inference: Inference, newdata: object, times: object, kind: str, options: SurvivalOptions
) -> EstimateTable:
    """Return the curves of `draws`, summarized by `inference`. The other parameters are those of `survival`."""
    value_name = _VALUE_NAMES[validate_choice("kind", kind, _VALUE_NAMES)]
    if options.get("nlpar") is not None:
        raise FrmstanError("survival() applies to the response, so it does not accept nlpar.")
    build_layouts = _build_average_layouts if _is_average(newdata, options) else _build_row_layouts
    layouts = build_layouts(draws, newdata, {"incl_autocor": True, **options}, resolve_re_formula(options))
    distributions = [EventTimeDistribution(part.contexts[0], options.get("groups") == "marginal") for part in layouts]
    layout = layouts[0]
    time_values = _resolve_times(times, kind, layout.contexts[0])
    time_name = make_unique_name("time", layout.labels.columns)
    curve_indices, time_indices = np.divmod(np.arange(len(layout.labels) * len(time_values)), len(time_values))
    labels = layout.labels.take(curve_indices).reset_index(drop=True)
    labels[time_name] = time_values[time_indices]
    curve_evaluators = (CurveEvaluator(distribution, kind, time_values) for distribution in distributions)
    values = _StackedValues(list(map(_CurveValues, curve_evaluators, layouts, strict=True)))
    is_stored = len(labels) * inference.evaluation_count <= _MAX_STORED_VALUES
    estimates = Estimates(
        labels,
        values.compute_columns(np.arange(len(labels))) if is_stored else values,
        inference,
        value_name,
        tuple(layout.variables or [time_name]),
        (*layout.by, time_name) if layout.variables else tuple(layout.by),
        curve_axis=time_name if layout.variables else None,
        ordered_levels=find_ordered_levels(layout.contexts[0].submodel),
        value_range=(0, 1 if kind == "survival" else math.inf),
    )
    table = tabulate_estimates(estimates)
    for context in layout.contexts:
        inference.validate_context(context)
    return table


def resolve_re_formula(options: SurvivalOptions) -> object:
    """Return the random effects that the options `re_formula` and `groups` in `options` condition on."""
    groups = validate_choice("groups", options.get("groups", "conditional"), ("conditional", "zero", "marginal"))
    if options.get("re_formula") is not None and groups != "conditional":
        raise FrmstanError("Pass either re_formula or groups, not both.")
    return options.get("re_formula") if groups == "conditional" else "~0"


def _build_average_layouts(draws: Draws, newdata: object, options: Any, re_formula: object) -> list[_CurveLayout]:
    """Return the averages over `newdata` with `options` and `re_formula`, for each imputation of `draws`."""
    averager = PredictionAverager(draws, options | {"newdata": newdata, "scale": "linear"}, re_formula)
    return list(map(_build_average_layout, averager.split_by_imputation()))


def _build_average_layout(averager: PredictionAverager) -> _CurveLayout:
    """Return one curve per scenario and subgroup of `averager`."""
    averager.expr = sum_exprs(averager.response.dpars.values())
    scenarios, subgroups = averager.scenarios, averager.subgroup_labels
    contexts = [averager.prepare_scenario(scenario, lambda data: {}) for scenario in scenarios]
    if len(scenarios) > 1:
        averager.reject_simulated_differences(set(scenarios[0]))
    rows = [scenario | subgroup for scenario in scenarios for subgroup in subgroups]
    variables = list(scenarios[0] if len(scenarios) > 1 else subgroups[0])
    by = [name for name in rows[0] if name not in variables]
    labels = pd.DataFrame(rows, pd.RangeIndex(len(rows)))
    return _CurveLayout(contexts, averager.subgroup_codes, averager.row_weights, labels, variables, by)


def _build_row_layouts(draws: Draws, newdata: object, options: Any, re_formula: object) -> list[_CurveLayout]:
    """Return a single layout, with one curve per row of `newdata`, with `options` and `re_formula`.

    The labels omit the response's columns, and have a row number if the model's columns do not identify the rows.
    """
    context = PredictionContext(draws, newdata, **(options | {"re_formula": re_formula}))
    predictor_info, table = PredictorInfo(context.submodel), context.table
    outcome_columns = {*predictor_info.response_columns, *predictor_info.get_addition_columns("cens", "trunc")}
    outcome_columns -= set(predictor_info.get_predictor_names())
    table.columns = pd.Index(column_names := list(map(str, table.columns.tolist())), dtype=object)
    labels = table.take([index for index, name in enumerate(column_names) if name not in outcome_columns], axis=1)
    names = [name for name in labels.columns if name in predictor_info.data and labels[name].nunique(dropna=False) > 1]
    if compute_group_codes(labels, names).max() + 1 < len(labels):
        names = [make_unique_name("row", labels.columns)]
        labels.insert(0, names[0], np.arange(len(labels)))
    return [_CurveLayout([context], np.arange(len(labels)), np.ones(len(labels)), labels, names, ())]


def _is_average(newdata: object, options: SurvivalOptions) -> bool:
    """Return whether `options` ask for averages of the rows of `newdata`, rather than a curve for each row."""
    averaging_names = [name for name in ("by", "at", "weights") if options.get(name) is not None]
    if (average := options.get("average")) is None:
        return newdata is None or bool(averaging_names)
    if not validate_boolean("average", average) and averaging_names:
        raise FrmstanError(f"average=False gives a curve for each row, so omit {format_names(averaging_names)}.")
    return average


def _resolve_times(times: object, kind: str, context: PredictionContext) -> Array:
    """Return the user's `times`, or a regular grid up to the last training time of `context` for the curve `kind`."""
    if times is None:
        grid = np.linspace(0, np.nanmax(context.response.observed.value), _DEFAULT_INTERVAL_COUNT + 1)
        return grid[1:] if kind == "hazard" else grid  # the hazard at 0 may be infinite
    elements: Any = times if pd.api.types.is_list_like(times) else [times]
    values = pd.Series(list(elements)).to_numpy()
    if values.dtype.kind not in "iuf" or not values.size or not (np.isfinite(values) & (values >= 0)).all():
        raise FrmstanError("times must be one or more finite, non-negative numbers, in the unit of the response.")
    return values.astype(float)
