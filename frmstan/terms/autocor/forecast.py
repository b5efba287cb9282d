"""Forecasts under a residual structure: new rows, conditional on the observed residuals of their series."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from frmstan.data.columns import as_factor, is_missing
from frmstan.data.model_frame import ModelFrame
from frmstan.formula.syntax import Node, find_variable_names
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Data, Expr, Parameter, StdNormalDraw
from frmstan.ir.prediction_hooks import NewDataContext
from frmstan.ir.traversal import find_nodes
from frmstan.terms.autocor.residual_covariances import ResidualCovariance
from frmstan.terms.autocor.series import TimeSeriesLayout
from frmstan.terms.autocor.time_index import TimeIndex


@dataclass(frozen=True, eq=False)
class ForecastRows:
    """The new rows, joined with the fitted rows that they are conditioned on. Arrays are in the order of `series`."""

    time_index: TimeIndex
    new_rows: NewDataContext
    series: TimeSeriesLayout
    new_indices: Array  # the index in `series` of each new row
    fitted_indices: Array  # the index in `series` of each fitted row that is included
    fitted_rows: Array  # the index in the training data of each of those rows

    @classmethod
    def from_responses(cls, time_index: TimeIndex, new_data: NewDataContext, responses: Array) -> ForecastRows:
        """Add the fitted rows to each series whose rows in `new_data` have no `responses` and no fitted time."""
        times = time_index.get_series(new_data.frame).get_row_keys()[1]
        return cls._from_keys(time_index, new_data, times, _find_continued_groups(time_index, new_data, responses))

    @classmethod
    def from_latent(cls, time_index: TimeIndex, new_data: NewDataContext, response_node: Node) -> ForecastRows:
        """Add the fitted rows of every series in `new_data`. A new row at a fitted time is identified with that row."""
        groups, times = time_index.get_series(new_data.frame).get_row_keys()
        if not new_data.uses_fitted_rows:
            return cls._from_keys(time_index, new_data, times, groups[:0])
        if not time_index.has_time:
            times = _infer_times(time_index, new_data.frame, response_node)
        return cls._from_keys(time_index, new_data, times, np.unique(groups))

    @classmethod
    def _from_keys(
        cls, time_index: TimeIndex, new_data: NewDataContext, times: Array, continued_groups: Array
    ) -> ForecastRows:
        """Join the rows of `new_data`, at `times`, with the fitted rows of `continued_groups`."""
        fitted_keys = np.column_stack(time_index.training_series.get_row_keys())
        fitted_rows = np.flatnonzero(np.isin(fitted_keys[:, 0], continued_groups))
        new_keys = np.column_stack([time_index.get_series(new_data.frame).get_row_keys()[0], times])
        keys, indices = np.unique(np.vstack([new_keys, fitted_keys[fitted_rows]]), axis=0, return_inverse=True)
        series = time_index.build_series(keys[:, 0].astype(np.intp), keys[:, 1])
        return cls(time_index, new_data, series, indices[: len(times)], indices[len(times) :], fitted_rows)

    def combine_values(self, at_new_rows: Array | float, at_fitted_rows: Expr) -> Array:
        """Combine the values `at_new_rows` and the expression `at_fitted_rows` into the shape (draws, joined rows)."""
        values = np.empty((self.new_rows.ndraws, len(self.series.sort_order)))
        values[:, self.new_indices] = np.reshape(at_new_rows, (-1, 1)) if np.ndim(at_new_rows) < 2 else at_new_rows
        if len(self.fitted_rows):
            fitted = self.new_rows.evaluate_on_training(at_fitted_rows)
            values[:, self.fitted_indices] = fitted[:, self.fitted_rows] if at_fitted_rows.shape else fitted[:, None]
        return values

    def draw_std_normal(self) -> Array:
        """Draw independent standard normal values, with the shape (draws, joined rows)."""
        return self.new_rows.rng.standard_normal((self.new_rows.ndraws, len(self.series.sort_order)))

    def apply_operator(
        self, operator: Callable[[Expr], Expr], values: Array, series: TimeSeriesLayout | None = None
    ) -> Array:
        """Evaluate `operator` on `values` in the order of `series`, which by default has all of the joined rows."""
        operand = StdNormalDraw("operand", shape=(self.time_index.row_count,))
        expr, layout = operator(operand), series or self.series

        def encode(data: Data) -> Array:
            return data.encode(layout) if data.encode else data.value

        parameters = {
            parameter: self.new_rows.evaluate_on_training(parameter) for parameter in find_nodes(Parameter, expr)
        }
        return Evaluator({**parameters, operand: values}, get_data=encode)(expr)


@dataclass(frozen=True, eq=False)
class ConditionalProcess:
    """A zero-mean process with the covariance C on `rows`, conditional on its `values` wherever `is_observed`."""

    rows: ForecastRows
    covariance: ResidualCovariance
    values: Array
    is_observed: Array

    @cached_property
    def mean(self) -> Array:
        return self._interpolate(self.values)

    def draw_deviations(self) -> Array:
        """Draw normal deviations from `mean`, as an unconditional draw minus its interpolation (Matheron's rule)."""
        unconditional = self.rows.apply_operator(self.covariance.correlate, self.rows.draw_std_normal())
        return unconditional - self._interpolate(unconditional)

    def draw_student_scales(self, nu: Array) -> Array:
        """Draw the factors that turn the deviations into those of a multivariate t with `nu` degrees of freedom."""
        series = self.rows.series
        products = np.where(self.is_observed, self.values, 0) * self._multiply_by_precision(self.values)
        squared_distances = np.add.reduceat(products, series.start_indices, axis=1)
        conditional_nu = nu[:, None] + np.add.reduceat(self.is_observed.astype(int), series.start_indices)
        chi_squares = self.rows.new_rows.rng.chisquare(conditional_nu, squared_distances.shape)
        return np.sqrt((nu[:, None] + squared_distances) / chi_squares)[:, series.series_index]

    def _interpolate(self, values: Array) -> Array:
        """Return C[:, observed] C[observed, observed]^-1 `values`[observed]."""
        return self.rows.apply_operator(self.covariance.multiply_by_covariance, self._multiply_by_precision(values))

    def _multiply_by_precision(self, values: Array) -> Array:
        """Return C[observed, observed]^-1 `values`[observed], padded with zeros."""
        result = np.zeros_like(values)
        if self.is_observed.any():
            observed_series = self.rows.series.select_rows(self.is_observed)
            result[:, self.is_observed] = self.rows.apply_operator(
                self.covariance.multiply_by_precision, values[:, self.is_observed], observed_series
            )
        return result


def read_responses(frame: ModelFrame, node: Node, observed: Data) -> Array:
    """Return the response `node` in the rows of `frame`, with NaN in those that are to be forecast."""
    assert observed.encode is not None
    values, table = np.full(frame.row_count, np.nan), frame.table
    names = [name for name in find_variable_names(node) if name in frame.training_frame.table]
    if all(name in table for name in names):
        is_present = ~np.any([is_missing(table.get_column(name))[frame.row_indices] for name in names], axis=0)
        if is_present.all():
            return observed.encode(frame)
        if is_present.any():
            values[is_present] = observed.encode(
                ModelFrame(table, is_present, frame.transform_state, frame.training_frame)
            )
    return values


def has_observed_residuals(time_index: TimeIndex, new_data: NewDataContext, responses: Array) -> bool:
    """Check whether `new_data` has `responses` or continues a fitted series. If not, its means need no valid series."""
    return not np.isnan(responses).all() or len(_find_continued_groups(time_index, new_data, responses)) > 0


def _find_continued_groups(time_index: TimeIndex, new_data: NewDataContext, responses: Array) -> Array:
    """Return the fitted groups whose rows in `new_data` have times, none of them fitted, and no `responses`."""
    time, frame = time_index.term.arguments.get("time"), new_data.frame
    if time is None or not new_data.uses_fitted_rows:
        return np.zeros(0, dtype=np.intp)
    if any(name in frame.training_frame.table and name not in frame.table for name in find_variable_names(time)):
        return np.zeros(0, dtype=np.intp)
    groups, times = time_index.read_row_keys(frame)
    excluded_groups = groups[~np.isnan(responses) | (_find_fitted_rows(time_index, groups, times) >= 0)]
    return np.setdiff1d(np.intersect1d(groups, time_index.training_series.groups), excluded_groups)


def _find_fitted_rows(time_index: TimeIndex, groups: Array, times: Array) -> Array:
    """Return the training row with each pair of `groups` and `times`, or -1."""
    fitted_keys = pd.MultiIndex.from_arrays(time_index.training_series.get_row_keys())
    return np.asarray(fitted_keys.get_indexer(pd.MultiIndex.from_arrays([groups, times])))


def _infer_times(time_index: TimeIndex, frame: ModelFrame, response_node: Node) -> Array:
    """Return a time for each row of `frame`, for a term without `time`.

    The rows continue their fitted series, unless they repeat its values of `response_node`.
    """
    series, training = time_index.get_series(frame), time_index.training_series
    names = [name for name in find_variable_names(response_node) if name in frame.training_frame.table]
    new_responses, fitted_responses = (_read_response_labels(source, names) for source in (frame, frame.training_frame))
    series_by_group = {group: index for index, group in enumerate(training.groups[training.start_indices].tolist())}
    times = series.positions.astype(float)
    for start, length in zip(series.start_indices, series.lengths, strict=True):
        if (series_index := series_by_group.get(series.groups[start])) is None:
            continue
        fitted_indices = training.start_indices[series_index] + np.arange(training.lengths[series_index])
        fitted_times, expected = training.times[fitted_indices], fitted_responses[training.sort_order[fitted_indices]]
        responses = new_responses[series.sort_order[start : start + length]]
        positions = fitted_times[fitted_times < length].astype(int)
        if len(positions) and (responses[positions] == expected[: len(positions)]).all():
            continue  # these are the original rows, including any that were dropped, so their positions are their times
        repeated_count = min(length, len(fitted_indices))
        if (responses[:repeated_count] != expected[:repeated_count]).any():
            repeated_count = 0
        future_times = fitted_times[-1] + 1 + np.arange(length - repeated_count)
        times[start : start + length] = np.concatenate([fitted_times[:repeated_count], future_times])
    return times[series.row_ranks]


def _read_response_labels(frame: ModelFrame, names: list[str]) -> Array:
    """Return the label of each row of `frame` in the columns `names`, with None for missing values."""
    labels = np.full((frame.row_count, len(names)), None)
    for index, name in enumerate(names):
        if name in frame.table:
            factor = as_factor(frame.table.get_column(name))
            labels[:, index] = np.array([*factor.levels, None])[factor.codes[frame.row_indices]]
    return labels
