"""R's functions that create factors, and those that convert between labels and numbers."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from frmstan import limits
from frmstan.data import state_keys
from frmstan.data.columns import (
    MIN_UNSAFE_INTEGER,
    Column,
    Factor,
    FloatArray,
    LargeIntegers,
    Numeric,
    TextFactor,
    as_factor,
    find_used_levels,
    make_logical_factor,
    make_text_factor,
    map_levels_to_rows,
    merge_duplicate_levels,
    parse_number,
    recode_levels,
)
from frmstan.data.dtypes import format_level
from frmstan.data.natural_order import sort_in_natural_order, strip_factor_calls
from frmstan.data.r_eval import sequences, transforms
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.data.table import format_row_number
from frmstan.errors import format_suggestion
from frmstan.formula.factor_coding import parse_categorical_call
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import get_variable_name


def convert_labels_to_numbers(scope: EvaluationScope, node: Node, column: Numeric | Factor) -> Numeric:
    """Convert `column`, the value of `node`, to numbers by parsing its labels. Logicals become 0 and 1."""
    if isinstance(column, Numeric) or column.is_logical:
        return column if isinstance(column, Numeric) else Numeric(scope.convert_to_numbers(column, node))
    values = map_levels_to_rows(column, [parse_number(level) for level in column.levels])
    row_index = scope.find_first_used_row(np.isnan(values) & (column.codes >= 0))
    if row_index is not None:
        level = column.levels[np.broadcast_to(column.codes, scope.row_mask.shape)[row_index]]
        raise node.build_error(
            f"'{get_variable_name(node)}' must hold numbers, but {format_row_number(row_index)} is '{level}'."
        )
    return LargeIntegers(values, column) if (np.abs(values) >= MIN_UNSAFE_INTEGER).any() else Numeric(values)


def _evaluate_with_observed_levels(scope: EvaluationScope, node: Node) -> Factor:
    """Evaluate `node` as a factor whose levels are the values that occur in the training data."""
    factor = as_factor(scope.evaluate_vector(node))
    levels = scope.get_or_fit(state_keys.FACTOR_VALUES, node, lambda: find_used_levels(factor.codes, factor.levels))
    return scope.match_levels(node, factor, levels, factor.is_ordered)


def _evaluate_labels(scope: EvaluationScope, node: Node) -> list[str]:
    """Evaluate the sequence `node` as factor labels."""
    return [format_level(value) for value in sequences.evaluate_sequence(scope, node)]


def _relabel_factor(scope: EvaluationScope, factor: Factor, labels_node: Node | None, is_ordered: bool) -> Factor:
    """Return `factor` with the labels that `labels_node` lists, if any. Levels with equal labels are merged."""
    if labels_node is None:
        return Factor(factor.codes, factor.levels, is_ordered)
    labels = _evaluate_labels(scope, labels_node)
    if len(labels) != len(factor.levels):
        raise labels_node.build_error(
            f"There are {len(factor.levels)} levels but {len(labels)} labels. Give one for each."
        )
    return merge_duplicate_levels(factor.codes, labels, is_ordered)


def _evaluate_factor(scope: EvaluationScope, call: Call) -> Factor:
    """Evaluate `call`, a call of `factor()` or `ordered()`."""
    if call.function == "ordered":
        arguments = call.bind_arguments("x", "levels", "labels", required=1)
    else:
        # R's fourth argument is `exclude`, so `ordered` has to be named.
        keyword_only = ("ordered",) if len(call.args) < 4 else ()
        arguments = call.bind_arguments("x", "levels", "labels", *keyword_only, required=1)
    if "levels" in arguments:
        source, levels = as_factor(scope.evaluate_vector(arguments["x"])), _evaluate_labels(scope, arguments["levels"])
        if len(set(levels)) < len(levels):
            raise arguments["levels"].build_error("A level is listed twice. Remove the duplicate.")
        codes = recode_levels(source.codes, source.levels, levels)
        row_index = scope.find_first_used_row((codes < 0) & (source.codes >= 0))
        if row_index is not None:
            level = source.levels[np.broadcast_to(source.codes, scope.row_mask.shape)[row_index]]
            raise call.build_error(
                f"'{get_variable_name(arguments['x'])}' is '{level}' in {format_row_number(row_index)}, "
                "which is not among the levels listed. List it, or remove those rows."
            )
        factor = Factor(codes, tuple(levels), source.is_ordered)
    else:
        factor = _evaluate_with_observed_levels(scope, arguments["x"])
    is_ordered = scope.evaluate_flag(arguments.get("ordered"), call.function == "ordered" or factor.is_ordered)
    if is_ordered:
        factor = _sort_text_levels(scope, call, factor)
    return _relabel_factor(scope, factor, arguments.get("labels"), is_ordered)


def _evaluate_categorical(scope: EvaluationScope, call: Call) -> Factor:
    """Return the factor of `call`, a call of `C()`. The design matrix applies its coding."""
    categorical = parse_categorical_call(call)
    levels = (("levels", categorical.levels),) if categorical.levels else ()
    reference = categorical.coding.reference if categorical.coding else None
    if isinstance(reference, float) and isinstance(scope.evaluate_vector(categorical.variable), TextFactor):
        raise call.build_error(
            f"'{get_variable_name(categorical.variable)}' holds text. Write the reference level in quotes."
        )
    return _evaluate_factor(scope, Call("factor", (categorical.variable,), levels, span=call.span))


def _sort_text_levels(scope: EvaluationScope, call: Call, factor: Factor) -> Factor:
    """Put the levels of `factor` in their natural order, if `call` makes it from text and gives no order itself."""
    source = strip_factor_calls(call)
    if (
        source is call
        or scope.transform_state.is_first_revision
        or not isinstance(scope.evaluate_vector(source), TextFactor)
    ):
        return factor
    levels = sort_in_natural_order(factor.levels) or factor.levels
    return Factor(recode_levels(factor.codes, factor.levels, levels), levels, factor.is_ordered)


def _evaluate_with_declared_levels(scope: EvaluationScope, node: Node) -> Factor:
    """Evaluate `node` as a factor. Unlike R's `factor()`, this keeps the unused levels of an existing factor."""
    value = scope.evaluate_vector(node)
    return value if type(value) is Factor and not value.is_logical else _evaluate_with_observed_levels(scope, node)


def _evaluate_as_factor(scope: EvaluationScope, call: Call) -> Factor:
    """Evaluate `call`, a call of `as.factor()` or `as.ordered()`."""
    factor = _evaluate_with_declared_levels(scope, call.bind_arguments("x", required=1)["x"])
    if call.function == "as.ordered":
        factor = _sort_text_levels(scope, call, factor)
    return Factor(factor.codes, factor.levels, factor.is_ordered or call.function == "as.ordered")


def _evaluate_relevel(scope: EvaluationScope, call: Call) -> Factor:
    """Evaluate the `relevel()` call `call`, whose `ref` is a level or its one-based index."""
    arguments = call.bind_arguments("x", "ref", required=2)
    factor, ref_values = (
        _evaluate_with_declared_levels(scope, arguments["x"]),
        sequences.evaluate_sequence(scope, arguments["ref"]),
    )
    if factor.is_ordered:
        raise call.build_error(
            "An ordered factor has no reference level. Use factor(x, ordered = FALSE) inside relevel()."
        )
    match ref_values:
        case [str(reference)]:
            if reference not in factor.levels:
                raise arguments["ref"].build_error(
                    f"There is no level '{reference}'. {format_suggestion(reference, factor.levels)}"
                )
        case [float(level_number)] if level_number in range(1, len(factor.levels) + 1):
            reference = factor.levels[int(level_number) - 1]
        case _:
            raise arguments["ref"].build_error(
                f"ref must be a level in quotes, or its index from 1 to {len(factor.levels)}."
            )
    levels = (reference, *(level for level in factor.levels if level != reference))
    return Factor(recode_levels(factor.codes, factor.levels, levels), levels)


def _evaluate_interaction(scope: EvaluationScope, call: Call) -> Factor:
    """Evaluate the `interaction()` call `call`. As in R, the levels of the first factor vary fastest."""
    if call.keywords or not call.args:
        raise call.build_error("interaction() takes one or more unnamed factors.")
    first, *others = (_evaluate_with_declared_levels(scope, argument) for argument in call.args)
    codes, levels = first.codes, first.levels
    for other in others:
        if len(levels) * len(other.levels) > limits.MAX_DESIGN_COLUMNS:
            raise call.build_error(
                f"This interaction has more than {limits.MAX_DESIGN_COLUMNS:,} levels. For groups, write (1 | a:b)."
            )
        codes = np.where((codes < 0) | (other.codes < 0), -1, codes + len(levels) * other.codes)
        levels = tuple(f"{level}.{other_level}" for other_level in other.levels for level in levels)
    if len(set(levels)) < len(levels):
        raise call.build_error(
            "Two combinations of these levels would share a label. Rename the levels that contain a dot."
        )
    return Factor(codes, levels)


def _evaluate_cut(scope: EvaluationScope, call: Call) -> Factor:
    """Evaluate the `cut()` call `call`, with R's interval labels."""
    arguments = call.bind_arguments(
        "x", "breaks", "labels", "include.lowest", "right", "dig.lab", "ordered_result", required=2
    )
    breaks = scope.get_or_fit(
        state_keys.CUT_BREAKS, call, lambda: _fit_breaks(scope, arguments["x"], arguments["breaks"])
    )
    values = scope.evaluate_numeric(arguments["x"])
    is_right_closed = scope.evaluate_flag(arguments.get("right"), True)
    includes_lowest = scope.evaluate_flag(arguments.get("include.lowest"), False)
    codes = np.searchsorted(breaks, values, side="left" if is_right_closed else "right") - 1
    codes[codes == len(breaks) - 1] = -1

    min_digits = int(np.clip(scope.evaluate_scalar(arguments["dig.lab"]), 1, 17)) if "dig.lab" in arguments else 3
    candidate_labels = (
        [f"{point:.{digits}g}".replace("inf", "Inf") for point in breaks] for digits in range(min_digits, 18)
    )
    # Use the fewest digits that give every break a distinct label.
    break_labels = next(labels for labels in candidate_labels if len(set(labels)) == len(labels))
    levels = [
        f"({lower},{upper}]" if is_right_closed else f"[{lower},{upper})" for lower, upper in pairwise(break_labels)
    ]
    if includes_lowest:
        closed_index = 0 if is_right_closed else len(levels) - 1
        codes[values == breaks[0 if is_right_closed else -1]] = closed_index
        levels[closed_index] = f"[{levels[closed_index][1:-1]}]"
    is_ordered = scope.evaluate_flag(arguments.get("ordered_result"), False)
    return _relabel_factor(scope, Factor(codes, tuple(levels)), arguments.get("labels"), is_ordered)


def _fit_breaks(scope: EvaluationScope, variable: Node, breaks_node: Node) -> FloatArray:
    """Return the cut points that `breaks_node` lists.

    If it is a number of intervals, they divide the range of `variable` equally. As in R, the outer two are then moved
    outward by 0.1% of the range.
    """
    elements = sequences.evaluate_sequence(scope, breaks_node)
    numbers = sorted({value for value in elements if isinstance(value, float)})
    if len(elements) == len(numbers) > 1:
        return np.array(numbers)
    if len(elements) != 1 or elements[0] not in range(2, limits.MAX_DESIGN_COLUMNS):
        raise breaks_node.build_error(
            "breaks must be a number of intervals, or two or more distinct cut points, as in c(0, 18, 65, Inf)."
        )
    values = transforms.evaluate_nonmissing(scope, variable)
    if not (margin := np.ptp(values) / 1000):
        raise variable.build_error(f"'{get_variable_name(variable)}' does not vary, so it cannot be cut. Remove it.")
    breaks = np.linspace(values.min(), values.max(), int(numbers[0]) + 1)
    breaks[[0, -1]] += -margin, margin
    return breaks


def _evaluate_as_numeric(scope: EvaluationScope, call: Call) -> Numeric:
    """Evaluate `call`: `as.numeric()`, `as.double()` or `as.integer()`. A factor gives its one-based codes."""
    node = call.bind_arguments("x", required=1)["x"]
    value = scope.evaluate_vector(node)
    if type(value) is Factor and not value.is_logical:
        return Numeric(map_levels_to_rows(value, np.arange(1, len(value.levels) + 1)))
    values = convert_labels_to_numbers(scope, node, value).values
    return Numeric(np.trunc(values) if call.function == "as.integer" else values)


def _evaluate_as_character(scope: EvaluationScope, call: Call) -> TextFactor:
    factor = as_factor(scope.evaluate_vector(call.bind_arguments("x", required=1)["x"]))
    return make_text_factor(factor.codes, factor.levels)


def _evaluate_as_logical(scope: EvaluationScope, call: Call) -> Factor:
    return make_logical_factor(scope.evaluate_numeric(call.bind_arguments("x", required=1)["x"]))


FUNCTIONS: dict[str, Callable[[EvaluationScope, Call], Column]] = {
    "C": _evaluate_categorical,
    "factor": _evaluate_factor,
    "ordered": _evaluate_factor,
    "as.factor": _evaluate_as_factor,
    "as.ordered": _evaluate_as_factor,
    "relevel": _evaluate_relevel,
    "interaction": _evaluate_interaction,
    "cut": _evaluate_cut,
    "as.numeric": _evaluate_as_numeric,
    "as.double": _evaluate_as_numeric,
    "as.integer": _evaluate_as_numeric,
    "as.character": _evaluate_as_character,
    "as.logical": _evaluate_as_logical,
}
