"""The parts that residual structures share: the parsed term, and the index data that puts rows in time order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.data import state_keys
from frmstan.data.model_frame import ModelFrame
from frmstan.data.ordered_values import count_time_steps, find_time_step
from frmstan.formula.group_options import split_grouping_columns
from frmstan.formula.syntax import Call, Node
from frmstan.ir.expr import Array, Data, Expr, Size, Symbol, let
from frmstan.ir.functions.arrays import cumulative_sum, take
from frmstan.ir.parameter_class import ParameterClass, SummarySection
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.autocor.functions import linear_recurrence
from frmstan.terms.autocor.series import TimeSeriesLayout, get_time_factor, read_row_keys
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.regular_grid import count_grid_steps
from frmstan.terms.term_kind import PredictorBuilder

SERIES_FUNCTIONS = ("ar", "ma", "arma", "cosy", "unstr")
_ARMA_FUNCTIONS = ("ar", "ma", "arma")
CONSECUTIVE_ROWS_REMEDY = "To count each row as one step, as brms does, pass the rows' ranks in their series as time."
_IRREGULAR_TIMES_REMEDY = (
    f"For continuous time, write ou(0 + numFactor(time) | group) or gp(time). {CONSECUTIVE_ROWS_REMEDY}"
)
_NEW_TIMES_REMEDY = "Put the new times on that grid, or pass incl_autocor=False to predict without this term."


def declare_autocorrelation_classes(*names: str) -> tuple[ParameterClass, ...]:
    """Return the classes `names`, which the summary lists as correlation structures."""
    return tuple(ParameterClass(name, summary_section=SummarySection(30, "Correlation Structures")) for name in names)


def sort_into_series(frame: ModelFrame, call: Call, arguments: Mapping[str, Node]) -> TimeSeriesLayout:
    """Sort the rows of `frame` by the `arguments` named `gr` and `time` of `call`."""
    if call.function == "unstr":
        get_time_factor(frame, arguments["time"])  # rejects a time that has no fitted correlations
    return TimeSeriesLayout.from_frame(frame, *_get_series_arguments(call, arguments))


def _get_series_arguments(call: Call, arguments: Mapping[str, Node]) -> tuple[Node | None, tuple[Node, ...], bool]:
    """Return the time of `call`, its grouping columns, and whether the order of the times matters."""
    return arguments.get("time"), split_grouping_columns(arguments.get("gr")), call.function in _ARMA_FUNCTIONS


@dataclass(frozen=True, eq=False)
class ResidualTerm:
    """The call of a residual structure, with its arguments by name and the builders that it adds to."""

    call: Call
    arguments: Mapping[str, Node]
    predictor_builder: PredictorBuilder
    model_builder: ModelBuilder
    parameters: dict[str, Expr] = field(default_factory=dict, compare=False)  # those added so far, by class

    @property
    def section(self) -> str:
        """The title of the term's section in the Stan program."""
        return str(self.call)

    def define_symbol(self, name: str, value: Expr, comment: str = "") -> Symbol:
        """Bind `value` to `name`, qualified by the predictor's prefix, in the term's section."""
        return let(self.predictor_builder.format_name(name), value, comment, self.section)

    def add_scalar(self, class_: str, default_prior: DefaultPrior) -> Symbol:
        """Add and report a scalar parameter of `class_`."""
        symbol = self.parameters[class_] = self.predictor_builder.add_scalar(class_, default_prior, self.section)
        return symbol

    def add_vector(self, class_: str, default_prior: DefaultPrior, size: int) -> Symbol:
        """Add and report a vector parameter of `class_`, whose `size` elements have the same prior."""
        name, prior_key = self.predictor_builder.format_name(class_), self.predictor_builder.make_prior_key(class_)
        specs = [ParameterSpec(f"{name}[{lag + 1}]", prior_key, default_prior, name) for lag in range(size)]
        symbol = self.parameters[class_] = self.model_builder.add_reported_vector(class_, name, specs, "", self.section)
        return symbol


class TimeIndex:
    """The index data of the series of `term`, and operations on vectors in time order: by series, and then by time.

    `to_time_order` and `to_row_order` convert between that order and the order of the data's rows. With
    `reduced`, a layout and its number of rows, the index describes that layout instead of the training rows.
    """

    def __init__(self, term: ResidualTerm, reduced: tuple[TimeSeriesLayout, Size] | None = None) -> None:
        self.term, self.has_time = term, "time" in term.arguments
        self._name_suffix = "_reduced" if reduced else ""
        self._data_by_name: dict[str, Data] = {}
        self._sizes_by_name: dict[str, Size] = {}
        self._series_cache: WeakKeyDictionary[ModelFrame, TimeSeriesLayout] = WeakKeyDictionary()
        self.training_series, self.row_count = reduced or (
            self.get_series(term.model_builder.frame),
            term.model_builder.row_count,
        )
        self.series_count = self.make_size("N_series", len(self.training_series.start_indices), "time series")
        self._sort_order = self.make_index_data(
            "time_order", lambda series: series.sort_order, comment="row indices, sorted by series and time"
        )
        self._row_ranks = self.make_index_data(
            "time_rank", lambda series: series.row_ranks, comment="rank of each row in time order"
        )
        self.series_index = self.make_data(
            "series",
            lambda series: series.series_index,
            kind="index",
            upper=self.series_count,
            comment="series of each row",
        )
        self.positions = self.make_data(
            "time_step", lambda series: series.positions, comment="number of preceding rows in the series"
        )
        self.lengths = self.make_data(
            "length", lambda series: series.lengths, self.series_count, comment="length of each series"
        )

    def get_series(self, rows: ModelFrame | TimeSeriesLayout) -> TimeSeriesLayout:
        """Return the cached layout of the frame `rows`, or `rows` itself if it is a layout."""
        if isinstance(rows, TimeSeriesLayout):
            return rows
        if rows not in self._series_cache:
            series = sort_into_series(rows, self.term.call, self.term.arguments)
            self._series_cache[rows] = self._count_skipped_steps(series)
        return self._series_cache[rows]

    def read_row_keys(self, frame: ModelFrame) -> tuple[Array, Array]:
        """Return the group and the time of each row of `frame`, which need not form valid series."""
        return read_row_keys(frame, *_get_series_arguments(self.term.call, self.term.arguments))

    def build_series(self, groups: Array, times: Array) -> TimeSeriesLayout:
        """Build the layout of rows with these `groups` and `times`, using the time step of the training data."""
        return self._count_skipped_steps(TimeSeriesLayout.from_keys(groups, times))

    def _count_skipped_steps(self, series: TimeSeriesLayout) -> TimeSeriesLayout:
        """Return `series` with the number of time steps that are skipped before each row."""
        call, time, training_frame = self.term.call, self.term.arguments.get("time"), self.term.model_builder.frame
        transform_state = training_frame.transform_state
        if call.function not in _ARMA_FUNCTIONS or transform_state.is_first_revision:
            return series
        differences = series.time_differences
        time_step = transform_state.get_or_fit(
            state_keys.format_time_step_key(call), lambda: find_time_step(differences) if time else 1.0
        )
        if time:
            remedy = _NEW_TIMES_REMEDY if training_frame in self._series_cache else _IRREGULAR_TIMES_REMEDY
            subject = f"{call.function}()"
            step_counts = count_grid_steps(
                training_frame, time, series.times, differences, time_step, subject=subject, remedy=remedy
            )
        else:
            step_counts = count_time_steps(differences, time_step)
        skipped_steps = np.zeros_like(series.skipped_steps)
        skipped_steps[series.positions > 0] = step_counts - 1
        return replace(series, skipped_steps=skipped_steps)

    def make_size(self, name: str, count: int, comment: str = "") -> Size:
        """Return the size `name`, which is created with the value `count` on the first call."""
        size = Size(self._format_name(name), count, comment, self.term.section)
        return self._sizes_by_name.setdefault(name, size)

    def _format_name(self, name: str) -> str:
        return self.term.predictor_builder.format_name(name + self._name_suffix)

    def make_data(
        self, name: str, compute: Callable[[TimeSeriesLayout], Array], size: Size | None = None, **data_options: Any
    ) -> Data:
        """Return the data `name`, whose value is `compute` of a layout. `size` defaults to the number of rows.

        Calls with the same `name` return the same node.
        """

        def encode(rows: ModelFrame | TimeSeriesLayout) -> Array:
            return compute(self.get_series(rows))

        if name not in self._data_by_name:
            value, shape, section = compute(self.training_series), (size or self.row_count,), self.term.section
            self._data_by_name[name] = Data(
                self._format_name(name), value, shape=shape, encode=encode, section=section, **data_options
            )
        return self._data_by_name[name]

    def make_index_data(
        self, name: str, compute: Callable[[TimeSeriesLayout], Array], size: Size | None = None, comment: str = ""
    ) -> Data:
        """Create the data `name` as `make_data` does, for a function `compute` that returns row indices."""
        return self.make_data(name, compute, size, kind="index", upper=self.row_count, comment=comment)

    def to_time_order(self, values: Expr) -> Expr:
        """Permute `values` from row order to time order. A scalar is returned unchanged."""
        return take(values, self._sort_order) if values.shape else values

    def to_row_order(self, values: Expr) -> Expr:
        """Permute `values` from time order to row order."""
        return take(values, self._row_ranks)

    def make_lag_mask(self, lag: int) -> Data:
        """Create data that is 1 for each row with at least `lag` earlier rows in its series, and otherwise 0."""
        comment = f"1 if the series has a row at lag {lag}"
        return self.make_data(f"has_lag_{lag}", lambda series: (series.positions >= lag) * 1.0, comment=comment)

    def lag_values(self, values: Expr, lag: int) -> Expr:
        """Shift `values` by `lag` rows within each series, with zeros in the first `lag` rows."""
        lagged_index = self.make_index_data(
            f"lag_{lag}",
            lambda series: np.maximum(np.arange(len(series.positions)) - lag, 0),
            comment=f"index of the row at lag {lag}",
        )
        return take(values, lagged_index) * (self.has_previous if lag == 1 else self.make_lag_mask(lag))

    @cached_property
    def has_previous(self) -> Data:
        return self.make_lag_mask(1)

    def solve_recurrence(self, inputs: Expr, coefficients: Expr) -> Expr:
        """Return x with x[n] = `inputs`[n] + `coefficients`[n] x[n - 1]. A series' first coefficient must be 0."""
        return linear_recurrence(inputs, coefficients, self.doubling_count)

    @cached_property
    def doubling_count(self) -> Size:
        """The number of iterations that recursive doubling needs for a recurrence over the longest series."""
        count = (int(self.training_series.lengths.max()) - 1).bit_length()
        return self.make_size("N_doublings", count, "doubling steps that span the longest series")

    def sum_by_series(self, name: str, values: Expr) -> Expr:
        """Return the sum of `values` in each series. `name` is the suffix of the cumulative sum's Stan name."""
        cumulative = self.term.define_symbol(f"cumulative_{name}", cumulative_sum(values))
        last = self.make_index_data(
            "last",
            lambda series: series.start_indices + series.lengths - 1,
            self.series_count,
            "last row of each series",
        )
        previous_last = self.make_index_data(
            "previous_last",
            lambda series: np.maximum(series.start_indices - 1, 0),
            self.series_count,
            "last row of the preceding series",
        )
        has_previous = self.make_data(
            "has_previous_series",
            lambda series: (series.start_indices > 0) * 1.0,
            self.series_count,
            comment="0 for the first series",
        )
        return take(cumulative, last) - has_previous * take(cumulative, previous_last)

    def take_first_by_series(self, values: Expr) -> Expr:
        """Return the first of `values` in each series."""
        comment = "start index of each series"
        return take(
            values, self.make_index_data("first", lambda series: series.start_indices, self.series_count, comment)
        )
