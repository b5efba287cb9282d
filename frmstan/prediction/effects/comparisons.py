"""Average marginal effects: comparisons between two values of a predictor, and slopes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.formula.syntax import Name
from frmstan.ir.expr import Array
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.averages import ArrayFunction, Estimand, OverridesFunction, PredictionAverager
from frmstan.prediction.effects.grids import validate_column_names
from frmstan.validation import convert_to_list, validate_choice

_RELATIVE_STEP = 1e-4  # times a column's sd; small, yet the delta method can difference the result again


class Comparison(NamedTuple):
    """A function `compute` of the predictions before and after a change. `label` is a template for those two values."""

    label: str
    compute: Callable[[Array, Array], Array]
    value_name: str
    null_value: float = 0
    needs_probabilities: bool = False


def _compute_odds_ratio(low: Array, high: Array) -> Array:
    """Return the odds of the probabilities `high` divided by those of `low`."""
    if not all(((side >= 0) & (side <= 1)).all() for side in (low, high)):
        raise FrmstanError('An odds ratio needs probabilities between 0 and 1. Use comparison="ratio" or "difference".')
    return high * (1 - low) / (low * (1 - high))


COMPARISONS = {
    "difference": Comparison("{1} - {0}", lambda low, high: high - low, "Difference"),
    "ratio": Comparison("{1} / {0}", lambda low, high: high / low, "Ratio", 1),
    "lnratio": Comparison("ln({1} / {0})", lambda low, high: np.log(high / low), "Log ratio"),
    "odds_ratio": Comparison("odds({1}) / odds({0})", _compute_odds_ratio, "Odds ratio", 1, True),
    "lnor": Comparison(
        "ln(odds({1}) / odds({0}))", lambda low, high: np.log(_compute_odds_ratio(low, high)), "Log odds ratio", 0, True
    ),
    "lift": Comparison("({1} - {0}) / {0}", lambda low, high: (high - low) / low, "Lift"),
}
SLOPE_NAMES = {"dydx": "Slope", "eyex": "Elasticity", "eydx": "Semi-elasticity", "dyex": "Semi-elasticity"}
_FACTOR_CONTRASTS: dict[str, Callable[[list[Any]], Any]] = {
    "reference": lambda levels: ((levels[0], level) for level in levels[1:]),
    "sequential": pairwise,
    "pairwise": lambda levels: combinations(levels, 2),
}


@dataclass(frozen=True, eq=False)
class PredictorValue:
    """One side of a comparison, with its `label` and the function that returns its columns."""

    label: object
    get_overrides: OverridesFunction


def compute_comparisons(averager: PredictionAverager, variables: object, comparison: Comparison) -> list[Estimand]:
    """Return the `comparison` of the average predictions of `averager` for each contrast of `variables`."""
    compute_averages = cache(lambda value: averager.compute_averages(value.get_overrides))
    return [
        Estimand(labels, comparison.compute(compute_averages(low), compute_averages(high)))
        for labels, low, high in iterate_changes(averager, variables, comparison)
    ]


def iterate_changes(
    averager: PredictionAverager, variables: object, comparison: Comparison
) -> Iterator[tuple[dict[str, str], PredictorValue, PredictorValue]]:
    """Yield the labels under `comparison` and the two sides of each contrast of `variables` in `averager`."""
    if comparison.needs_probabilities:
        averager.reject_multiple_trials()
    # The unchanged rows are evaluated as new data, so that their simulated terms match those of the changed rows.
    baseline = PredictorValue(None, lambda data: {name: data[name] for name in data.columns})
    for name, contrast in _parse_variables(averager, variables, averager.predictor_info.get_predictor_names()).items():
        for low, high in _list_value_pairs(averager, name, contrast, baseline):
            label = comparison.label.format(name if low is baseline else low.label, high.label)
            yield {"term": name, "contrast": label}, low, high


def compute_slopes(averager: PredictionAverager, variables: object, slope: str) -> list[Estimand]:
    """Return the average `slope`, a key of `SLOPE_NAMES`, of the prediction of `averager` for each of `variables`."""
    estimands = []
    for name in select_slope_variables(averager, variables):
        slopes = []
        for scenario in averager.scenarios:
            low, high, multiplier, transform = build_central_difference(averager, name, scenario, slope)
            low_sum, high_sum = (averager.compute_weighted_sum(side, multiplier, transform) for side in (low, high))
            slopes.append(high_sum - low_sum)
        estimands.append(Estimand({"term": name}, np.stack(slopes, axis=1)))
    return estimands


def select_slope_variables(averager: PredictionAverager, variables: object) -> list[str]:
    """Return the columns `variables`, or by default all continuous predictors of `averager`. Each must have a slope."""
    predictor_info = averager.predictor_info
    if isinstance(variables, Mapping):
        raise FrmstanError(
            "A slope has no contrast, so variables cannot be a dict. Pass column names, and set their values with at=."
        )
    continuous_names = list(filter(predictor_info.is_continuous, predictor_info.get_predictor_names()))
    names = list(_parse_variables(averager, variables, continuous_names))
    for name in names:
        if not predictor_info.is_continuous(name):
            raise FrmstanError(
                f"'{name}' is discrete in this model, so it has no slope. Use avg_comparisons() or comparisons()."
            )
        averager.reject_grouping_shift(name)
    return names


def build_central_difference(
    averager: PredictionAverager, name: str, scenario: Mapping[str, Any], slope: str
) -> tuple[PredictionContext, PredictionContext, Array, ArrayFunction]:
    """Return the parts of `slope` along the column `name` of `averager` under `scenario`.

    They are a lower and an upper context, a multiplier for each row, and a transform of the predictions. The slope is
    the multiplier times the difference of the transformed predictions.
    """
    x = _read_numeric_column(averager, averager.assign_columns(scenario), name)
    low, high = bracket_values(x, averager.predictor_info.get_numeric_values(name))
    return (
        averager.prepare_scenario(scenario, lambda data: {name: low}),
        averager.prepare_scenario(scenario, lambda data: {name: high}),
        (x if slope.endswith("ex") else 1) / (high - low),
        lambda values: np.log(np.abs(values)) if slope.startswith("ey") else np.asarray(values),
    )


def bracket_values(x: Array, training_values: Array) -> tuple[Array, Array]:
    """Return the two points of a central difference at each of `x`, in a column with `training_values`."""
    scale = training_values.std() or 1.0
    # A positive column may be log-transformed, so its step is proportional to its value near zero.
    step = _RELATIVE_STEP * np.where((x > 0) & (training_values.min() > 0), np.minimum(x, scale), scale)
    return x - step, x + step


def _parse_variables(averager: PredictionAverager, variables: object, default_names: list[str]) -> dict[str, Any]:
    """Map each column of `variables`, or of `default_names` if that is None, to its contrast or to None."""
    predictor_info = averager.predictor_info
    names: Any = default_names if variables is None else variables
    if not isinstance(names, Mapping):
        names = convert_to_list(names)
    valid_names = [name for name in predictor_info.column_names if name not in predictor_info.response_columns]
    validate_column_names("variables", names, valid_names)
    if not names:
        raise FrmstanError(
            "There is no predictor to compute this effect for. Set variables to one of the model's columns."
        )
    return dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)


def _read_numeric_column(averager: PredictionAverager, data: pd.DataFrame, name: str) -> Array:
    """Return the column `name` of `data` as numbers. Missing values are an error."""
    if data[name].isna().any():
        raise FrmstanError(
            f"'{name}' has missing values, which cannot be incremented. Compare two of its values, set its value "
            "with at=, or pass complete rows as newdata."
        )
    return averager.predictor_info.frame.build_prediction_frame(data).evaluate_numeric(Name(name))


def _list_value_pairs(
    averager: PredictionAverager, name: str, contrast: Any, baseline: PredictorValue
) -> list[tuple[PredictorValue, PredictorValue]]:
    """Return the pairs that `contrast` defines on column `name` of `averager`. An increment starts from `baseline`."""
    predictor_info = averager.predictor_info
    fix_value = cache(lambda value: PredictorValue(value, lambda data: {name: value}))
    if contrast is None and not predictor_info.is_factor(name) and set(predictor_info.get_levels(name)) == {0, 1}:
        contrast = (0, 1)
    if len(values := convert_to_list(contrast)) == 2:
        pairs = [tuple(values)]
    elif predictor_info.is_factor(name) or (name in predictor_info.integer_columns and not isinstance(contrast, Real)):
        contrast_type = validate_choice(
            f"The contrast for '{name}', if it is not a pair of levels,",
            "reference" if contrast is None else contrast,
            _FACTOR_CONTRASTS,
        )
        pairs = list(_FACTOR_CONTRASTS[contrast_type](predictor_info.get_levels(name)))
    elif contrast is None or isinstance(contrast, Real) or (isinstance(contrast, str) and contrast == "sd"):
        averager.reject_grouping_shift(name)
        if contrast == "sd":
            increment = predictor_info.get_numeric_values(name).std(ddof=1)
        else:
            increment = 1 if contrast is None else float(contrast)
        shifted = PredictorValue(
            f"({name} + {increment:.4g})", lambda data: {name: _read_numeric_column(averager, data, name) + increment}
        )
        return [(baseline, shifted)]
    else:
        raise FrmstanError(
            f"The contrast for '{name}' must be a numeric increment, \"sd\" or two values, not {contrast!r}."
        )
    if name in averager.scenarios[0]:
        raise FrmstanError(f"'{name}' cannot be both compared between two values and fixed by at. Remove it from at.")
    return [(fix_value(low), fix_value(high)) for low, high in pairs]
