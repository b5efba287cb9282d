"""Prediction grids for conditional effects, and the observed data points that are plotted with them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from frmstan.data.columns import as_factor
from frmstan.data.dtypes import format_level
from frmstan.data.table import Table
from frmstan.errors import FrmstanError, format_names, format_suggestion, print_notice
from frmstan.prediction.effects.predictors import PredictorInfo

CONDITION_COLUMN = "cond__"
_MAX_GRID_ROWS = 5_000_000


@dataclass(frozen=True)
class EffectGridBuilder:
    """A builder of prediction grids, with the user's options that apply to every effect."""

    predictor_info: PredictorInfo
    int_conditions: Mapping[str, Any]
    resolution: int
    surface: bool

    def __post_init__(self) -> None:
        if not isinstance(self.int_conditions, Mapping):
            raise FrmstanError("int_conditions must be a dict from columns to their values, such as {'z': [-1, 0, 1]}.")
        validate_column_names("int_conditions", self.int_conditions, self.predictor_info.column_names)

    def is_surface(self, effect: Sequence[str]) -> bool:
        """Return whether `effect` is shown as a surface, which requires two numeric columns."""
        return self.surface and len(effect) == 2 and not any(map(self.predictor_info.is_factor, effect))

    def get_axis_values(self, name: str, spans_range: bool) -> dict[Any, str | None]:
        """Map the grid values of column `name`, in order, to their user-provided labels or to None.

        Unless `int_conditions` lists them, they cover the column's range if `spans_range`, and are otherwise a few
        representative values.
        """
        predictor_info = self.predictor_info
        if name in self.int_conditions:
            return parse_predictor_values(predictor_info, name, self.int_conditions[name])
        if spans_range:
            return dict.fromkeys(predictor_info.get_range_values(name, self.resolution))
        return dict.fromkeys(predictor_info.get_representative_values(name))

    def build_grid(self, effect: Sequence[str], conditions: pd.DataFrame) -> pd.DataFrame:
        """Return every combination of a row of `conditions` with the axis values of the columns in `effect`."""
        axes = [self.get_axis_values(name, index == 0 or self.is_surface(effect)) for index, name in enumerate(effect)]
        shape = (len(conditions), *map(len, axes))
        if np.prod(shape, dtype=float) > _MAX_GRID_ROWS:
            raise FrmstanError(
                f"The grid for {':'.join(effect)} would have over {_MAX_GRID_ROWS:,} rows. Use a lower resolution."
            )
        condition_indices, *axis_indices = np.indices(shape).reshape(len(shape), -1)
        effect_columns = {
            name: self.predictor_info.build_column(name, axis).array[indices]
            for name, axis, indices in zip(effect, axes, axis_indices, strict=True)
        }
        fixed_columns = {
            name: values.array[condition_indices] for name, values in conditions.items() if name not in effect_columns
        }
        numbered_columns = {f"effect{number}__": values for number, values in enumerate(effect_columns.values(), 1)}
        grid = pd.DataFrame(effect_columns | fixed_columns | numbered_columns)
        if len(effect) == 2 and not self.predictor_info.is_factor(effect[1]) and not self.is_surface(effect):
            labels = _build_axis_labels(axes[1])
            grid["effect2__"] = pd.Categorical.from_codes(len(labels) - 1 - axis_indices[1], pd.Index(labels[::-1]))
        return grid

    def build_crossed_conditions(self, names: Sequence[str]) -> dict[str, list[Any]]:
        """Return conditions with every combination of the representative values of the columns `names`."""
        rows = list(product(*(self.get_axis_values(name, spans_range=False) for name in names)))
        return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def parse_predictor_values(
    predictor_info: PredictorInfo, name: str, values: Any, sort: bool = True
) -> dict[Any, str | None]:
    """Map each of the user's `values` for column `name` to its label or to None. `sort` sorts numeric values.

    `values` is a scalar, an iterable, a dict from labels to values, or a function of the column that returns one.
    """
    values = values(predictor_info.data[name].copy()) if callable(values) else values
    if isinstance(values, Mapping):
        labels: dict[Any, str | None] = {value: str(key) for key, value in values.items()}
    else:
        labels = dict.fromkeys(values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
    if not labels:
        raise FrmstanError(f"No values are given for '{name}'. Pass at least one.")
    if predictor_info.is_factor(name):
        return labels
    if not all(isinstance(value, Real) and np.isfinite(float(value)) for value in labels):
        raise FrmstanError(f"'{name}' is numeric, so its values must be finite numbers, not {format_names(labels)}.")
    return {value: labels[value] for value in sorted(labels)} if sort else labels


def _build_axis_labels(axis: Mapping[float, str | None]) -> list[Any]:
    """Return the labels of `axis`, or else its values rounded to two decimals, or more if needed to stay distinct."""
    if None not in axis.values():
        return list(axis.values())
    digits = 2
    while len({round(float(value), digits) for value in axis}) < len(axis):
        digits += 1
    return [round(float(value), digits) for value in axis]


def validate_column_names(argument: str, names: Iterable[object], valid_names: Sequence[str]) -> None:
    """Raise an error that names `argument` if any of `names` is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            suggestion = format_suggestion(str(name), valid_names)
            raise FrmstanError(f"{argument} names '{name}', which the model does not use. {suggestion}")


def complete_conditions(predictor_info: PredictorInfo, conditions: object) -> pd.DataFrame:
    """Return `conditions` as one labeled row per panel, with reference values for the columns that it omits."""
    provided = _parse_conditions(conditions)
    provided_names = provided.columns.drop(CONDITION_COLUMN)
    validate_column_names("conditions", provided_names, predictor_info.column_names)
    names = [*provided_names, *(name for name in predictor_info.column_names if name not in provided)]
    columns = {
        name: predictor_info.build_column(
            name, provided[name] if name in provided else [predictor_info.get_reference_value(name)] * len(provided)
        )
        for name in names
    }
    columns |= {
        name: np.full(len(provided), np.nan) for name in predictor_info.grouping_only_columns if name not in provided
    }
    labels = provided[CONDITION_COLUMN]
    return pd.DataFrame(columns | {CONDITION_COLUMN: pd.Categorical(labels, labels)})


def notify_if_single_trial(predictor_info: PredictorInfo, conditions: object) -> None:
    """Print a notice if the response has `trials()` and `conditions` does not set the number of trials."""
    trials_columns = predictor_info.trials_columns
    if trials_columns and not any(name in _parse_conditions(conditions) for name in trials_columns):
        print_notice(f"Showing the response for one trial. For more, set {format_names(trials_columns)} in conditions.")


def _parse_conditions(conditions: object) -> pd.DataFrame:
    """Return the distinct rows of `conditions`, labeled by its `cond__` column, its index or the row number."""
    if conditions is None:
        return pd.DataFrame({CONDITION_COLUMN: ["1"]})
    table = Table.from_data(conditions).to_pandas()
    if not len(table):
        raise FrmstanError("conditions has no rows. Omit it, or pass one row per panel.")
    labels = pd.Series(table.index + 1)
    if CONDITION_COLUMN in table:
        labels = table[CONDITION_COLUMN]
    elif isinstance(conditions, pd.DataFrame) and not pd.api.types.is_integer_dtype(conditions.index):
        labels = pd.Series(conditions.index.to_flat_index())
    table = table.assign(**{CONDITION_COLUMN: labels.map(str)})[~table.duplicated()].reset_index(drop=True)
    if table[CONDITION_COLUMN].duplicated().any():
        raise FrmstanError("The rows of conditions have duplicate labels. Make its index or 'cond__' column unique.")
    return table


def filter_grid_by_distance(
    predictor_info: PredictorInfo, grid: pd.DataFrame, effect: Sequence[str], max_distance: float
) -> pd.DataFrame:
    """Return the rows of `grid` within `max_distance` of a data point, with `effect` scaled to the unit square."""
    from scipy.spatial import KDTree

    grid_points, data_points = grid[list(effect)].to_numpy(float), predictor_info.data[list(effect)].to_numpy(float)
    extent = np.maximum(np.ptp(grid_points, axis=0), np.finfo(float).tiny)
    distances, _ = KDTree(data_points / extent).query(grid_points / extent)
    if not (distances <= max_distance).any():
        raise FrmstanError(f"No point of the surface is within too_far={max_distance:g} of the data. Increase too_far.")
    return grid[distances <= max_distance].reset_index(drop=True)


def select_data_points(
    predictor_info: PredictorInfo, effect: Sequence[str], conditions: pd.DataFrame, max_distance: float
) -> pd.DataFrame:
    """Return the observations to plot with `effect` in each panel of `conditions`.

    An observation must match the panel's levels of the other factors. If `max_distance` is nonzero, it must also be
    within that proportion of the range of each other numeric column from the panel's value.
    """
    data, frame = predictor_info.data, predictor_info.frame
    observed = predictor_info.submodel.response.observed.value
    points = data[list(effect)].assign(resp__=observed if observed.ndim == 1 else np.nan)
    panel_columns = [name for name in predictor_info.column_names if conditions[name].nunique() > 1]
    fixed_columns = {*predictor_info.get_predictor_names(), *predictor_info.grouping_only_columns, *panel_columns}
    fixed_columns -= {*effect, *predictor_info.response_columns}
    rows_by_panel = []
    for panel_index in range(len(conditions)):
        row_mask = np.ones(len(data), dtype=bool)
        for name in fixed_columns:
            value = conditions[name].iloc[panel_index]
            if predictor_info.is_factor(name) and not pd.isna(value):
                factor = as_factor(frame.table.get_column(name))
                row_mask &= (np.array(factor.levels) == format_level(value))[factor.codes[frame.row_indices]]
            elif max_distance and not predictor_info.is_factor(name):
                values = data[name].to_numpy(float)
                row_mask &= np.abs(values - value) <= max_distance * np.ptp(values)
        rows_by_panel.append(np.flatnonzero(row_mask))
    row_indices = np.concatenate(rows_by_panel)
    panel_indices = np.repeat(np.arange(len(rows_by_panel)), [len(rows) for rows in rows_by_panel])
    points = points.take(row_indices).reset_index(drop=True)
    points[CONDITION_COLUMN] = conditions[CONDITION_COLUMN].array[panel_indices]
    if not set(effect) & set(predictor_info.trials_columns):
        # Rescale the observed counts to the number of trials that the curve is predicted for.
        for call in predictor_info.get_addition_calls("trials"):
            trials = call.bind_arguments("x")["x"]
            points["resp__"] *= (
                frame.build_prediction_frame(conditions).evaluate_numeric(trials)[panel_indices]
                / np.maximum(frame.evaluate_numeric(trials), 1)[row_indices]
            )
    return points.assign(**{f"effect{number}__": points[name] for number, name in enumerate(effect, 1)})
