"""Evaluation of data expressions as ordered categories or as times, and counting of the steps between times."""

import re

import numpy as np

from frmstan.data import state_keys
from frmstan.data.columns import (
    Factor,
    FloatArray,
    IntArray,
    TextFactor,
    as_factor,
    find_used_levels,
    format_number_label,
)
from frmstan.data.model_frame import ModelFrame
from frmstan.data.natural_order import (
    compute_natural_positions,
    count_months,
    has_misleading_text_order,
    sort_in_natural_order,
    strip_factor_calls,
)
from frmstan.data.r_eval.num_factor import parse_coordinates
from frmstan.errors import FrmstanError, format_names
from frmstan.formula.syntax import Call, Name, Node
from frmstan.formula.term_algebra import get_variable_name

# The allowed distance of a time difference from a multiple of the step, in steps. It admits months measured in days.
_TOLERANCE_PER_STEP, _MAX_TOLERANCE = 0.1, 0.25
_CALENDAR_CODE = re.compile(r"(19|20)\d\d([1-4]|\d{2,4})")  # 20241, 202403 or 20240331


def resolve_order(frame: ModelFrame, node: Node, subject: str) -> Node:
    """Return `node`, or for text the expression that gives its labels their natural order.

    `subject` names what needs the order, for the error that is raised if there is none.
    """
    source = strip_factor_calls(node)
    if frame.transform_state.is_first_revision or not isinstance(_evaluate_training_factor(frame, source), TextFactor):
        return node
    ordered = Call("ordered", (source,), span=node.span)
    column = _evaluate_training_factor(frame, ordered)  # a refit on some of the rows keeps all levels
    assert column is not None
    if sort_in_natural_order(column.levels) is None:
        raise _build_order_error(source, column, subject, "ordered")
    return ordered


def compute_level_times(frame: ModelFrame, node: Node) -> dict[str, float]:
    """Return the time of each level that `node` has in the training data of `frame`.

    Text needs a natural order. A factor keeps its declared order, with the labels' own spacing where the two agree.
    """
    key = state_keys.format_expression_key(state_keys.LEVEL_TIMES, node)
    return frame.transform_state.get_or_fit(key, lambda: _fit_level_times(frame, node))


def _fit_level_times(frame: ModelFrame, node: Node) -> dict[str, float]:
    """Compute the times that `compute_level_times` stores."""
    source = strip_factor_calls(node)
    column = _evaluate_training_factor(frame, source) or _evaluate_training_factor(frame, node)
    assert column is not None
    positions = compute_natural_positions(column.levels)
    is_alphabetical = _is_sorted_by_default(column)
    is_missorted = isinstance(source, Name) and is_alphabetical and has_misleading_text_order(column.levels)
    if isinstance(column, TextFactor) or is_missorted:
        if positions is None:
            raise _build_order_error(source, column, "A time", "factor")
    elif positions is not None and (np.diff(positions) < 0).all():
        positions = -positions
    elif positions is None or not ((np.diff(positions) > 0).all() or is_alphabetical):
        positions = np.arange(len(column.levels), dtype=float)
    return dict(zip(column.levels, positions.tolist(), strict=True))


def read_times(frame: ModelFrame, node: Node, needs_order: bool) -> FloatArray:
    """Return the time `node` in each row of `frame`. Without `needs_order`, labels are numbered in level order."""
    source = strip_factor_calls(node)
    if (fitted_dates := frame.training_frame.evaluate_dates(source)) is not None:
        dates = frame.evaluate_dates(source)
        assert dates is not None
        months = count_months(dates.timestamps, fitted_dates.timestamps)
        return dates.values if months is None else months
    if (training_factor := _evaluate_training_factor(frame, source)) is None:
        return frame.evaluate_numeric(source)
    if frame.transform_state.is_first_revision:
        level_times = _compute_first_revision_times(node, training_factor)
    elif needs_order:
        level_times = compute_level_times(frame, node)
    else:
        level_times = {level: float(code) for code, level in enumerate(training_factor.levels)}
    factor = _read_labels(frame, source)
    if new_labels := [label for label in find_used_levels(factor.codes, factor.levels) if label not in level_times]:
        level_times = _extend_level_times(level_times, new_labels, source, needs_order)
    return np.array([level_times.get(label, np.nan) for label in factor.levels])[factor.codes]


def find_time_step(differences: FloatArray) -> float:
    """Return the length of one step: the mean of the smallest `differences` between consecutive times."""
    return float(differences[differences < 1.5 * differences.min()].mean()) if len(differences) else 1.0


def count_time_steps(differences: FloatArray, time_step: float) -> IntArray:
    """Return each of `differences` as a number of steps, or 0 where it is not a multiple of `time_step`."""
    counts = np.round(differences / time_step)
    is_multiple = np.abs(differences / time_step - counts) <= np.minimum(_TOLERANCE_PER_STEP * counts, _MAX_TOLERANCE)
    return np.where(is_multiple, counts, 0).astype(np.intp)


def reject_calendar_codes(frame: ModelFrame, times: FloatArray, node: Node) -> None:
    """Raise an error if `times` are numbers such as 202412 and 202501, whose differences are not durations."""
    source = strip_factor_calls(node)
    factor = _evaluate_training_factor(frame, source)
    # Dates of the 2020s are day numbers such as 20241, which resemble quarters.
    if frame.training_frame.evaluate_dates(source) or (
        factor and not all(map(_CALENDAR_CODE.fullmatch, factor.levels))
    ):
        return
    labels = [format_number_label(time) for time in np.unique(times).tolist()]
    if all(map(_CALENDAR_CODE.fullmatch, labels)) and len({label[: max(4, len(label) - 2)] for label in labels}) > 1:
        raise node.build_error(
            f"'{get_variable_name(node)}' holds calendar codes such as {labels[0]}, "
            "whose differences are not durations. Convert it to dates, or to a count of periods."
        )


def _evaluate_training_factor(frame: ModelFrame, node: Node) -> Factor | None:
    """Return `node` in the training data with all of its levels, or None if it is neither a factor nor text."""
    column = None if frame.training_frame.evaluate_dates(node) else frame.training_frame.evaluate_with_all_levels(node)
    return column if isinstance(column, Factor) else None


def _is_sorted_by_default(factor: Factor) -> bool:
    """Check whether `factor` has the alphabetical levels that pandas and R give text when no order is declared."""
    return not factor.is_ordered and list(factor.levels) == sorted(factor.levels)


def _compute_first_revision_times(node: Node, training_factor: Factor) -> dict[str, float]:
    """Return the level times of a fit saved by frmstan 0.1.0, which sorted non-numeric text by code point."""
    levels = find_used_levels(training_factor.codes, training_factor.levels)
    numbers = parse_coordinates(levels) if isinstance(training_factor, TextFactor) and isinstance(node, Name) else None
    times = numbers[:, 0] if numbers is not None and numbers.shape[1] == 1 else np.arange(len(levels), dtype=float)
    return dict(zip(levels, times.tolist(), strict=True))


def _read_labels(frame: ModelFrame, node: Node) -> Factor:
    """Return `node` as a factor. Unlike a predictor, a column of times can have new labels in new data."""
    if isinstance(node, Name) and node.text in frame.table:
        factor = as_factor(frame.table.get_column(node.text))
        if (codes := factor.codes[frame.row_indices]).min() >= 0:
            return Factor(codes, factor.levels)
    column = frame.evaluate_with_all_levels(node)
    assert isinstance(column, Factor)
    return column


def _extend_level_times(
    level_times: dict[str, float], new_labels: list[str], node: Node, needs_order: bool
) -> dict[str, float]:
    """Return `level_times` with times for `new_labels`. Raise an error if the existing times would change."""
    labels, times = [*level_times, *new_labels], np.array(list(level_times.values()))
    if not needs_order:
        return dict(
            zip(labels, [*times.tolist(), *(times.max() + 1 + np.arange(len(new_labels))).tolist()], strict=True)
        )
    positions = compute_natural_positions(labels)
    for extended in () if positions is None else (positions, -positions):
        if np.array_equal(extended[: len(times)], times):
            return dict(zip(labels, extended.tolist(), strict=True))
    raise node.build_error(
        f"'{get_variable_name(node)}' has the new times {format_names(new_labels, 4)}, "
        "whose position among the fitted ones is unknown. "
        "Refit with numbers, or with a categorical whose categories include them."
    )


def _build_order_error(node: Node, column: Factor, subject: str, function: str) -> FrmstanError:
    """Build the error for text with no natural order. `function` is the R function that can give it one."""
    return node.build_error(
        f"{subject} needs an order, but the labels of '{get_variable_name(node)}' have no unambiguous one: "
        f"{format_names(column.levels)}. List them in order, as in {function}({node}, levels = c(...)), "
        "or make the column an ordered categorical."
    )
