"""Conditional effects and smooths: predictions along one or two columns, with the other columns held fixed.

A posterior and a maximum likelihood fit differ only in their `IntervalMethod`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, emit_warning, format_names, format_suggestion
from frmstan.families.catalog.cox import get_max_time
from frmstan.ir.expr import Array, sum_exprs
from frmstan.ir.prediction_hooks import HasPlotSpec
from frmstan.plots.effects import ConditionalEffects, EffectTable
from frmstan.prediction import quantities
from frmstan.prediction.arguments import PredictionOptions, select_responses
from frmstan.prediction.chunked_evaluator import Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.grids import (
    CONDITION_COLUMN,
    EffectGridBuilder,
    complete_conditions,
    filter_grid_by_distance,
    notify_if_single_trial,
    select_data_points,
)
from frmstan.prediction.effects.predictors import PredictorInfo
from frmstan.stats.summaries import compute_interval_probs, summarize_draws
from frmstan.validation import make_rng, reject_unknown_arguments, validate_boolean, validate_choice, validate_integer

_CATEGORY_COLUMN = "cats__"
_STATISTIC_COLUMNS = ("estimate__", "se__", "lower__", "upper__")


@dataclass(frozen=True)
class IntervalMethod:
    """A named method that computes the estimate and the interval at each grid point."""

    name: str
    summarize: Callable[[Array], Array]  # maps draws by points to points by (estimate, error, lower, upper)


def make_credible_interval_method(prob: object, robust: object) -> IntervalMethod:
    """Return the method for central credible intervals of probability `prob`, around the median if `robust`."""
    probs, is_robust = compute_interval_probs(prob), validate_boolean("robust", robust)
    return IntervalMethod("posterior", lambda values: summarize_draws(values, probs, is_robust))


def conditional_effects(
    draws: Draws,
    interval_method: IntervalMethod,
    /,
    effects: str | Sequence[str] | None = None,
    conditions: object = None,
    int_conditions: Any = None,
    re_formula: object = "~0",
    *,
    method: str = "posterior_epred",
    categorical: bool | None = None,
    resolution: int = 100,
    spaghetti: bool = False,
    surface: bool = False,
    too_far: float = 0,
    select_points: float = 0,
    dpar: str | None = None,
    **options: Unpack[PredictionOptions],
) -> ConditionalEffects:
    """Return one table per response and effect, computed from `draws` and summarized by `interval_method`.

    The other parameters are those of the public `conditional_effects` method.
    """
    # A maximum likelihood fit forwards its keyword arguments without validation.
    reject_unknown_arguments("conditional_effects", options, PredictionOptions.__annotations__)
    options, result = _apply_default_options(options), ConditionalEffects()
    method = quantities.METHOD_ALIASES[validate_choice("method", method, quantities.METHOD_ALIASES)]
    parameter = dpar or options.get("nlpar")
    scale = "linear" if method == "posterior_linpred" else "response" if parameter is None else "parameter"
    for resp in select_responses(draws.model.submodels, options.get("resp")):
        options["resp"], predictor_info = resp, PredictorInfo(draws.model.submodels[resp])
        grid_builder = _make_grid_builder(predictor_info, int_conditions, resolution, surface)
        by_category = _resolve_categorical(
            PredictionContext(draws, None, re_formula, **options), categorical, method, parameter
        )
        selected_effects = _select_effects(predictor_info, effects, by_category)
        condition_table = complete_conditions(predictor_info, conditions)
        uses_numeric_mean = method == "posterior_epred" and parameter is None and not by_category
        value_name = parameter or resp
        if scale == "response":
            notify_if_single_trial(predictor_info, conditions)
            if np.isfinite(max_time := get_max_time(predictor_info.submodel.response.distribution)):
                value_name = f"min({resp}, {max_time:.6g})"
        for effect in selected_effects:
            grid = _build_filtered_grid(grid_builder, effect, condition_table, too_far)
            context = PredictionContext(draws, grid, re_formula, **options)
            quantity = (
                quantities.build_numeric_mean_quantity(context)
                if uses_numeric_mean
                else quantities.build_method_quantity(context, method, dpar)
            )
            table = _build_effect_table(grid_builder, effect, grid, context, quantity, interval_method, spaghetti)
            max_distance = _validate_distance("select_points", select_points)
            table.points = select_data_points(predictor_info, effect, condition_table, max_distance)
            table.attrs.update(response=value_name, categorical=by_category, ordinal=False, scale=scale)
            table.attrs["ordered"] = _has_ordered_series(predictor_info, effect, by_category)
            prefix = f"{resp}.{resp}_" if len(draws.model.submodels) > 1 else ""
            result[prefix + ":".join((*effect, _CATEGORY_COLUMN) if by_category else effect)] = table
    if not result:
        raise FrmstanError(
            "The model has no population-level predictor to show. Set effects to a column name, or use fitted()."
        )
    return result


def conditional_smooths(
    draws: Draws,
    interval_method: IntervalMethod,
    smooths: str | Sequence[str] | None,
    int_conditions: Any,
    resolution: int,
    spaghetti: bool,
    surface: bool,
    too_far: float,
    options: PredictionOptions,
) -> ConditionalEffects:
    """Return one table per smooth term, computed from `draws` and summarized by `interval_method`.

    The other parameters are those of the public `conditional_smooths` method.
    """
    result = ConditionalEffects()
    if options.get("nlpar") is not None:
        raise FrmstanError(
            "conditional_smooths() returns the smooths of every parameter. Omit nlpar, and index the result instead."
        )
    for (resp, parameter, label), terms in _find_smooth_terms(draws, smooths, options.get("resp")).items():
        options["resp"], predictor_info = resp, PredictorInfo(draws.model.submodels[resp])
        grid_builder = _make_grid_builder(predictor_info, int_conditions, resolution, surface)
        smooth_columns = terms[0].plot_spec.smooth_columns
        effect, panel_columns = smooth_columns[:2], smooth_columns[2:]
        conditions = grid_builder.build_crossed_conditions(panel_columns) or None
        condition_table = complete_conditions(predictor_info, conditions)
        grid = _build_filtered_grid(grid_builder, effect, condition_table, too_far)
        context = PredictionContext(draws, grid, **options)
        quantity = quantities.to_quantity(sum_exprs(term.expr for term in terms))
        smooth_grid = grid.drop(columns=[name for name in predictor_info.column_names if name not in smooth_columns])
        has_spaghetti = spaghetti and not grid_builder.is_surface(effect)
        table = _build_effect_table(
            grid_builder, effect, smooth_grid, context, quantity, interval_method, has_spaghetti
        )
        table.points = select_data_points(predictor_info, effect, condition_table, 0)
        table.attrs.update(response=f"{parameter}: {label}", categorical=False, ordinal=False, scale="linear")
        table.attrs["ordered"] = _has_ordered_series(predictor_info, effect, False)
        result[f"{parameter}: {label}"] = table
    return result


def _has_ordered_series(predictor_info: PredictorInfo, effect: Sequence[str], by_category: bool) -> bool:
    """Return whether the curves of `effect` are ordinal categories if `by_category`, or else an ordered factor's."""
    if by_category:
        return predictor_info.submodel.family.support.is_ordinal
    return len(effect) == 2 and bool(getattr(predictor_info.data[effect[1]].dtype, "ordered", False))


def _find_smooth_terms(draws: Draws, smooths: object, resp: object) -> dict[tuple[str, str, str], list[HasPlotSpec]]:
    """Return the terms that `smooths` and `resp` select, keyed by response, parameter and smooth label."""
    terms_by_key: dict[tuple[str, str, str], list[HasPlotSpec]] = {}
    for response_name in select_responses(draws.model.submodels, resp):
        for builder in draws.model.submodels[response_name].predictor_builders:
            parameter = f"mu_{builder.prefix}".rstrip("_") if builder.dpar.name == "mu" else builder.prefix
            for term in builder.terms:
                if isinstance(term, HasPlotSpec) and term.plot_spec.smooth_label:
                    label = term.plot_spec.smooth_label.replace(" ", "")
                    terms_by_key.setdefault((response_name, parameter, label), []).append(term)
    if not terms_by_key:
        raise FrmstanError("The model has no smooth terms. Use conditional_effects().")
    valid_labels = [key[2] for key in terms_by_key]
    selected_labels = (
        valid_labels
        if smooths is None
        else [validate_choice("smooths", label.replace(" ", ""), valid_labels) for label in _to_string_list(smooths)]
    )
    return {key: terms for key, terms in terms_by_key.items() if key[2] in selected_labels}


def _apply_default_options(options: PredictionOptions) -> PredictionOptions:
    """Return `options` with the defaults for effects, and a fixed seed so that all effects show the same new level."""
    return {
        "allow_new_levels": True,
        "incl_autocor": False,
        **options,
        "seed": int(make_rng(options.get("seed")).integers(2**63)),
    }


def _make_grid_builder(
    predictor_info: PredictorInfo, int_conditions: Any, resolution: object, surface: object
) -> EffectGridBuilder:
    """Validate `int_conditions`, `resolution` and `surface`, and return their grid builder."""
    return EffectGridBuilder(
        predictor_info,
        {} if int_conditions is None else int_conditions,
        validate_integer("resolution", resolution, 2, 10**6),
        validate_boolean("surface", surface),
    )


def _validate_distance(name: str, value: object) -> float:
    """Return `value`, the argument `name`, as a non-negative distance relative to the range of the data."""
    if not isinstance(value, Real) or not float(value) >= 0:
        raise FrmstanError(f"{name} must be a non-negative proportion of the data's range, such as 0.1, not {value!r}.")
    return float(value)


def _build_filtered_grid(
    grid_builder: EffectGridBuilder, effect: Sequence[str], condition_table: pd.DataFrame, too_far: object
) -> pd.DataFrame:
    """Return the grid of `effect`. A surface omits the points farther than a nonzero `too_far` from the data."""
    grid, max_distance = grid_builder.build_grid(effect, condition_table), _validate_distance("too_far", too_far)
    if max_distance and grid_builder.is_surface(effect):
        return filter_grid_by_distance(grid_builder.predictor_info, grid, effect, max_distance)
    return grid


def _resolve_categorical(context: PredictionContext, categorical: object, method: str, dpar: str | None) -> bool:
    """Return whether to show one curve per category, and validate `categorical` against `method` and `dpar`."""
    response = context.response
    if dpar is None and method == "posterior_linpred" and len(quantities.build_linpred_expr(context).shape) > 1:
        raise FrmstanError(
            f"Each category has its own linear predictor. Choose dpar from {format_names(response.dpars)}."
        )
    predicts_categories = dpar is None and method != "posterior_linpred" and quantities.has_categories(context)
    predicts_probabilities = predicts_categories and method == "posterior_epred"
    by_category = predicts_probabilities if categorical is None else validate_boolean("categorical", categorical)
    if by_category and not predicts_probabilities:
        raise FrmstanError(
            "categorical=True shows the expected proportion of each category, so it requires a response with "
            'categories, method="posterior_epred" and no dpar.'
        )
    if predicts_categories and not by_category and not quantities.is_ordinal(context):
        raise FrmstanError(
            f"The categories of the {response.family} family have no order, so they cannot be shown as one number. "
            'Use categorical=True with method="posterior_epred", or choose a dpar.'
        )
    return by_category


def _to_string_list(value: object) -> list[str]:
    """Return `value`, a string or a non-empty iterable of strings, as a list."""
    strings: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not strings or not all(isinstance(item, str) for item in strings):
        raise FrmstanError(
            f"Effects and smooths must be named by a string, such as 'x' or 'x:z', or a list of strings, not {value!r}."
        )
    return strings


def _select_effects(predictor_info: PredictorInfo, effects: object, by_category: bool) -> list[tuple[str, ...]]:
    """Return the columns of each of `effects`, or of the default effects. `by_category` excludes interactions."""
    if effects is None:
        selected = predictor_info.get_default_effects()
    else:
        selected = _parse_effects(predictor_info, _to_string_list(effects))
    if by_category and (interactions := [":".join(effect) for effect in selected if len(effect) == 2]):
        selected = [effect for effect in selected if len(effect) == 1]
        message = (
            f"The interaction {format_names(interactions)} cannot be shown with one curve per category. "
            "Move one of its columns to conditions."
        )
        if not selected:
            raise FrmstanError(message)
        emit_warning(message)
    return selected


def _parse_effects(predictor_info: PredictorInfo, labels: list[str]) -> list[tuple[str, ...]]:
    """Split `labels` such as "x:z" into columns. Unknown columns give a warning, or an error if no effect is left."""
    valid_names = [name for name in predictor_info.column_names if name not in predictor_info.response_columns]
    effects, unknown_names = [], []
    for label in labels:
        effect = (label,) if label in valid_names else tuple(name.strip().strip("`") for name in label.split(":"))
        if len(effect) > 2 or len(set(effect)) < len(effect):
            raise FrmstanError(
                f"The effect '{label}' must name one column or two distinct columns. Move any others to conditions."
            )
        unknown_names += [name for name in effect if name not in valid_names]
        if all(name in valid_names for name in effect):
            effects.append(effect)
    if unknown_names:
        suggestion = format_suggestion(unknown_names[0], valid_names)
        message = f"The model has no predictor {format_names(unknown_names)}. {suggestion}"
        if not effects:
            raise FrmstanError(message)
        emit_warning(message)
    return list(dict.fromkeys(effects))


def _build_effect_table(
    grid_builder: EffectGridBuilder,
    effect: Sequence[str],
    grid: pd.DataFrame,
    context: PredictionContext,
    quantity: Quantity,
    interval_method: IntervalMethod,
    spaghetti: object,
) -> EffectTable:
    """Return `grid` with the summary of `quantity` by `interval_method`. `spaghetti` attaches the individual draws."""
    is_surface, curves = grid_builder.is_surface(effect), None
    if validate_boolean("spaghetti", spaghetti) and is_surface:
        raise FrmstanError("spaghetti=True cannot be combined with surface=True. Set one of them to False.")
    if spaghetti and not grid_builder.predictor_info.is_factor(effect[0]):
        curves = context.evaluator.compute_array(quantity)
    blocks = (block for _, block in context.evaluator.iterate_row_blocks(quantity)) if curves is None else [curves]
    statistics = np.concatenate(
        [interval_method.summarize(block.reshape(len(block), -1)).reshape(*block.shape[1:], 4) for block in blocks]
    )
    if statistics.ndim == 3:
        grid, effect = _repeat_grid_by_category(grid, context.response.categories), (*effect, _CATEGORY_COLUMN)
    table = EffectTable(grid.assign(**dict(zip(_STATISTIC_COLUMNS, statistics.T.reshape(4, -1), strict=True))))
    table.attrs = {"effects": list(effect), "surface": is_surface, "band": interval_method.name}
    if is_surface:
        table.mesh = [list(grid_builder.get_axis_values(name, spans_range=True)) for name in effect]
    if curves is not None:
        table.spaghetti = _build_spaghetti_table(grid, np.moveaxis(curves, 1, -1).ravel(), context.draw_ids)
    return table


def _repeat_grid_by_category(grid: pd.DataFrame, labels: Sequence[str]) -> pd.DataFrame:
    """Repeat `grid` once per category in `labels`, with the category as the second effect."""
    category_codes, row_indices = np.divmod(np.arange(len(labels) * len(grid)), len(grid))
    repeated = grid.take(row_indices).reset_index(drop=True)
    categories = pd.Series(pd.Categorical.from_codes(category_codes, pd.Index(labels)))
    repeated.insert(list(grid).index(CONDITION_COLUMN) + 1, _CATEGORY_COLUMN, categories)
    return repeated.assign(effect2__=repeated[_CATEGORY_COLUMN])


def _build_spaghetti_table(grid: pd.DataFrame, values: Array, draw_ids: Array) -> pd.DataFrame:
    """Repeat `grid` once for each of `draw_ids`, with the flattened draws `values` as the estimates."""
    draw_indices, row_indices = np.divmod(np.arange(len(values)), len(grid))
    return grid.take(row_indices).reset_index(drop=True).assign(estimate__=values, sample__=draw_ids[draw_indices])
