"""The layout of a frame's rows as time series: sorted by group, and by time within each group."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from frmstan.data.columns import BoolArray, Factor, FloatArray, IntArray
from frmstan.data.grouping import build_grouping_factor
from frmstan.data.model_frame import ModelFrame
from frmstan.data.ordered_values import read_times
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import get_variable_name


@dataclass(frozen=True, eq=False)
class TimeSeriesLayout:
    """Rows sorted into series. Every array except `row_ranks` is in sorted order, or has an entry per series."""

    sort_order: IntArray  # the original index of each sorted row
    groups: IntArray  # the index of each sorted row's series among the levels of the grouping
    times: FloatArray
    skipped_steps: IntArray  # the number of time steps without a row that directly precede each sorted row

    @classmethod
    def from_frame(
        cls, frame: ModelFrame, time: Node | None, grouping_columns: tuple[Node, ...], needs_order: bool
    ) -> TimeSeriesLayout:
        """Sort the rows of `frame`, and raise an error if a time repeats within a series.

        Without `time` the rows keep their order, and without `grouping_columns` they are one series. `needs_order` is
        true if the order of the times affects the model.
        """
        series = cls.from_keys(*read_row_keys(frame, time, grouping_columns, needs_order))
        is_repeated = (np.diff(series.times) == 0) & (series.positions[1:] > 0)
        if time is not None and is_repeated.any():
            first, second = (frame.describe_row(row) for row in series.sort_order[is_repeated.argmax() :][:2])
            is_training = frame is frame.training_frame
            alternative = "" if is_training else ", or pass incl_autocor=False to predict without this term"
            raise time.build_error(
                f"'{get_variable_name(time)}' is the same in {first} and {second}, which are in one series. "
                f"Each time can occur only once in a series. Identify the series with gr{alternative}."
            )
        return series

    @classmethod
    def from_keys(cls, groups: IntArray, times: FloatArray) -> TimeSeriesLayout:
        """Sort rows by `groups` and `times`, with no skipped time steps."""
        order = np.lexsort((times, groups))
        return cls(order, groups[order], times[order], np.zeros(len(order), dtype=np.intp))

    def get_row_keys(self) -> tuple[IntArray, FloatArray]:
        """Return the groups and the times in the original row order."""
        return self.groups[self.row_ranks], self.times[self.row_ranks]

    def select_rows(self, mask: BoolArray) -> TimeSeriesLayout:
        """Return the layout of the sorted rows in `mask`. The other rows become skipped time steps."""
        subset = TimeSeriesLayout.from_keys(self.groups[mask], self.times[mask])
        skipped_steps = np.diff(np.cumsum(self.skipped_steps + 1)[mask], prepend=0) - 1
        return replace(subset, skipped_steps=np.where(subset.positions > 0, skipped_steps, 0))

    def select_series(self, series_indices: IntArray) -> TimeSeriesLayout:
        """Return a layout with a copy of the series at each of `series_indices`, which may repeat.

        Its `sort_order` has the original index of each copied row.
        """
        lengths = self.lengths[series_indices]
        groups = np.repeat(np.arange(len(lengths)), lengths)
        indices = np.arange(len(groups)) + (self.start_indices[series_indices] + lengths - np.cumsum(lengths))[groups]
        return TimeSeriesLayout(self.sort_order[indices], groups, self.times[indices], self.skipped_steps[indices])

    @cached_property
    def series_index(self) -> IntArray:
        """The index of each sorted row's series among those that have rows."""
        return np.unique(self.groups, return_inverse=True)[1]

    @cached_property
    def row_ranks(self) -> IntArray:
        """The sorted index of each original row, which is the inverse permutation of `sort_order`."""
        return np.argsort(self.sort_order)

    @cached_property
    def lengths(self) -> IntArray:
        return np.bincount(self.series_index)

    @cached_property
    def start_indices(self) -> IntArray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def positions(self) -> IntArray:
        """The index of each sorted row within its series."""
        return np.arange(len(self.sort_order)) - self.start_indices[self.series_index]

    @property
    def time_differences(self) -> FloatArray:
        """The time since the previous row, for each sorted row that continues a series."""
        return np.diff(self.times)[self.positions[1:] > 0]

    def group_by_pattern(self, codes: IntArray) -> list[IntArray]:
        """Return the indices of the series with each pattern, which is a sequence of the sorted rows' `codes`."""
        series_by_pattern: dict[bytes, list[int]] = {}
        for index, pattern in enumerate(np.split(codes, self.start_indices[1:])):
            series_by_pattern.setdefault(pattern.tobytes(), []).append(index)
        return [np.array(indices) for indices in series_by_pattern.values()]


def get_time_factor(frame: ModelFrame, time: Node) -> Factor:
    """Evaluate `time` on `frame` as a factor with the levels of the training rows."""
    factor = frame.evaluate_column(Call("factor", (time,), span=time.span))
    assert isinstance(factor, Factor)
    return factor


def read_row_keys(
    frame: ModelFrame, time: Node | None, grouping_columns: tuple[Node, ...], needs_order: bool
) -> tuple[IntArray, FloatArray]:
    """Return each row's group and time, with the arguments of `TimeSeriesLayout.from_frame`. Times may repeat."""
    groups = _read_groups(frame, grouping_columns)
    return groups, _number_rows(frame, grouping_columns) if time is None else read_times(frame, time, needs_order)


def _read_groups(frame: ModelFrame, columns: tuple[Node, ...]) -> IntArray:
    """Return each row's index among the groups that `columns` define, or 0 if there are no `columns`."""
    return build_grouping_factor(frame, columns).level_indices if columns else np.zeros(frame.row_count, dtype=np.intp)


def _number_rows(frame: ModelFrame, columns: tuple[Node, ...]) -> FloatArray:
    """Return each row's position in its group of `columns`. Rows that were dropped for missing values are counted."""
    subset = ModelFrame(frame.table, frame.subset_mask, frame.transform_state, frame.training_frame)
    series = TimeSeriesLayout.from_keys(_read_groups(subset, columns), np.zeros(subset.row_count))
    return series.positions[series.row_ranks][np.searchsorted(subset.row_indices, frame.row_indices)].astype(float)
