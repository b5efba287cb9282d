"""R's operators and elementwise functions."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from frmstan.data.columns import (
    Column,
    Factor,
    FloatArray,
    Numeric,
    TextFactor,
    as_factor,
    make_logical_factor,
    make_text_factor,
    map_levels_to_rows,
    recode_levels,
)
from frmstan.data.dtypes import format_level
from frmstan.data.r_eval import sequences
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.errors import format_names
from frmstan.formula.syntax import Binary, Call, Node, Unary
from frmstan.ir.functions.elementwise import FUNCTIONS_BY_R_NAME

_COMPARISONS: dict[str, Callable[..., Any]] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_INTEGER_DIVISION_OPERATORS: dict[str, Callable[..., Any]] = {"%%": np.mod, "%/%": np.floor_divide}
_REMEDIES = {
    "&&": "Write '&'.",
    "||": "Write '|'.",
    ":": "Inside a function it does not form an interaction: multiply with '*', or use interaction().",
}


def evaluate_unary(scope: EvaluationScope, node: Unary) -> Numeric | Factor:
    """Evaluate the prefix operation `node`."""
    if node.op not in ("+", "-", "!"):
        raise node.build_error(f"'{node.op}' cannot be used here.")
    values = scope.evaluate_numeric(node.operand)
    if node.op == "!":
        return make_logical_factor(np.where(np.isnan(values), np.nan, values == 0))
    return Numeric(-values if node.op == "-" else values)


def evaluate_binary(scope: EvaluationScope, left: Numeric | Factor, node: Binary) -> Numeric | Factor:
    """Evaluate the infix operation `node`, whose left operand has the value `left`."""
    if node.op == "%in%":
        return _evaluate_membership(left, sequences.evaluate_sequence(scope, node.right))
    if node.op in _COMPARISONS:
        left_values, right_values = _convert_comparison_operands(scope, left, scope.evaluate_vector(node.right), node)
        has_missing = np.isnan(left_values) | np.isnan(right_values)
        return make_logical_factor(np.where(has_missing, np.nan, _COMPARISONS[node.op](left_values, right_values)))
    if node.op not in ("+", "-", "*", "/", "^", "&", "|", *_INTEGER_DIVISION_OPERATORS):
        raise node.build_error(f"'{node.op}' cannot be used here. {_REMEDIES.get(node.op, 'Compute it in the data.')}")
    left_values, right_values = scope.convert_to_numbers(left, node.left), scope.evaluate_numeric(node.right)
    if node.op in ("&", "|"):
        # Three-valued logic: one operand can determine the result even where the other is missing.
        is_or = node.op == "|"
        is_determined = (
            (np.abs(left_values) > 0) | (np.abs(right_values) > 0)
            if is_or
            else (left_values == 0) | (right_values == 0)
        )
        otherwise = np.where(np.isnan(left_values) | np.isnan(right_values), np.nan, not is_or)
        return make_logical_factor(np.where(is_determined, is_or, otherwise))
    if node.op in _INTEGER_DIVISION_OPERATORS:
        return Numeric(_INTEGER_DIVISION_OPERATORS[node.op](left_values, right_values))
    return _apply_function(node.op, left_values, right_values)


def evaluate_elementwise_call(scope: EvaluationScope, call: Call) -> Numeric:
    """Evaluate `call`, a call of one of the IR's elementwise functions."""
    names = ("x", "y", "z")[: FUNCTIONS_BY_R_NAME[call.function].arity]
    arguments = call.bind_arguments(*names, required=len(names))
    return _apply_function(call.function, *(scope.evaluate_numeric(arguments[name]) for name in names))


def _apply_function(name: str, *arguments: FloatArray) -> Numeric:
    """Apply the NumPy implementation of the R function or operator `name` to `arguments`."""
    function = FUNCTIONS_BY_R_NAME[name].numpy
    assert function is not None
    return Numeric(np.asarray(function(*arguments), dtype=np.float64))


def _has_labels(value: Numeric | Factor) -> bool:
    """Check whether `value` is text or a factor other than a logical."""
    return isinstance(value, Factor) and not value.is_logical


def _convert_comparison_operands(
    scope: EvaluationScope, left: Numeric | Factor, right: Numeric | Factor, node: Binary
) -> tuple[FloatArray, FloatArray]:
    """Convert `left` and `right` to numbers for which the comparison `node` gives the same result as in R."""
    if not (_has_labels(left) or _has_labels(right)):
        return scope.convert_to_numbers(left, node.left), scope.convert_to_numbers(right, node.right)
    sides = as_factor(left), as_factor(right)
    levels = sorted({*sides[0].levels, *sides[1].levels})
    if node.op not in ("==", "!=") and not (isinstance(left, TextFactor) and isinstance(right, TextFactor)):
        ordered_factor = next((side for side in sides if side.is_ordered), None)
        if ordered_factor is None:
            # R returns NA for an unordered factor, and compares text with a number as strings, so that "10" < 9.
            raise node.build_error(
                f"'{node.op}' needs numbers or an ordered factor, but one side holds unordered labels."
            )
        if unknown_levels := set(levels) - set(ordered_factor.levels):
            raise node.build_error(
                f"Cannot compare with {format_names(sorted(unknown_levels))}: "
                f"the ordered factor has only the levels {format_names(ordered_factor.levels)}."
            )
        levels = list(ordered_factor.levels)
    left_ranks, right_ranks = (
        map_levels_to_rows(side, recode_levels(np.arange(len(side.levels)), side.levels, levels)) for side in sides
    )
    return left_ranks, right_ranks


def _evaluate_membership(left: Numeric | Factor, members: list[float | str]) -> Factor:
    """Evaluate `left %in% members`. The result is missing where `left` is."""
    if isinstance(left, Numeric) and not any(isinstance(member, str) for member in members):
        return make_logical_factor(np.where(np.isnan(left.values), np.nan, np.isin(left.values, members)))
    factor = as_factor(left)
    if factor.is_logical:
        members = [member == 1 if member in (0, 1) else member for member in members]
    labels = set(map(format_level, members))
    return make_logical_factor(map_levels_to_rows(factor, [float(level in labels) for level in factor.levels]))


def _evaluate_identity(scope: EvaluationScope, call: Call) -> Column:
    return scope.evaluate_node(call.bind_arguments("x", required=1)["x"])


def _evaluate_offset(scope: EvaluationScope, call: Call) -> Numeric:
    return Numeric(scope.evaluate_numeric(call.bind_arguments("object", required=1)["object"]))


def _evaluate_ifelse(scope: EvaluationScope, call: Call) -> Numeric | Factor:
    """Evaluate the `ifelse()` call `call`. The result is text if either branch is."""
    arguments = call.bind_arguments("test", "yes", "no", required=3)
    test = scope.evaluate_numeric(arguments["test"])
    yes, no = (_evaluate_branch(scope, arguments[name]) for name in ("yes", "no"))
    if isinstance(yes, TextFactor) or isinstance(no, TextFactor):
        yes_factor, no_factor = as_factor(yes), as_factor(no)
        codes = np.where(
            test != 0, yes_factor.codes, np.where(no_factor.codes < 0, -1, no_factor.codes + len(yes_factor.levels))
        )
        return make_text_factor(np.where(np.isnan(test), -1, codes), yes_factor.levels + no_factor.levels)
    values = np.where(test != 0, scope.convert_to_numbers(yes, call), scope.convert_to_numbers(no, call))
    values = np.where(np.isnan(test), np.nan, values)
    return make_logical_factor(values) if isinstance(yes, Factor) and isinstance(no, Factor) else Numeric(values)


def _evaluate_branch(scope: EvaluationScope, node: Node) -> Numeric | Factor:
    """Evaluate `node`, a branch of `ifelse()`, which must not be a factor."""
    value = scope.evaluate_vector(node)
    if _has_labels(value) and not isinstance(value, TextFactor):
        raise node.build_error(
            "In R, ifelse() turns a factor into its codes. Convert it explicitly with as.character() or as.integer()."
        )
    return value


def _evaluate_log(scope: EvaluationScope, call: Call) -> Numeric:
    """Evaluate the `log()` call `call`, with an optional `base`."""
    arguments = call.bind_arguments("x", "base", required=1)
    values = scope.evaluate_numeric(arguments["x"])
    if "base" not in arguments:
        return Numeric(np.log(values))
    # As in R, these two bases are exact at their powers, which floor(log(x, 10)) relies on.
    base = scope.evaluate_numeric(arguments["base"])
    return Numeric(
        np.select([base == 10, base == 2], [np.log10(values), np.log2(values)], np.log(values) / np.log(base))
    )


def _evaluate_round(scope: EvaluationScope, call: Call) -> Numeric:
    """Evaluate the `round()` call `call`, with R's rounding rule."""
    arguments = call.bind_arguments("x", "digits", required=1)
    values = scope.evaluate_numeric(arguments["x"])
    if "digits" not in arguments:
        return Numeric(np.round(values))
    # R takes the nearer of the two candidates as doubles, and the even one in a tie; np.round scales first.
    multiplier = 10.0 ** np.floor(np.clip(scope.evaluate_scalar(arguments["digits"]), -300, 300) + 0.5)
    scaled_floor = np.floor(values * multiplier)
    lower, upper = scaled_floor / multiplier, np.ceil(values * multiplier) / multiplier
    lower_distance, upper_distance = values - lower, upper - values
    rounds_down = (lower_distance < upper_distance) | ((lower_distance == upper_distance) & (scaled_floor % 2 == 0))
    return Numeric(np.where(rounds_down, lower, upper))


def _evaluate_elementwise_extreme(ufunc: np.ufunc, scope: EvaluationScope, call: Call) -> Numeric:
    """Evaluate `call`, a call of `pmin()` or `pmax()`, by reducing its arguments with `ufunc`."""
    if call.keywords or not call.args:
        raise call.build_error(f"{call.function}() takes one or more unnamed arguments.")
    return Numeric(reduce(ufunc, (scope.evaluate_numeric(argument) for argument in call.args)))


FUNCTIONS: dict[str, Callable[[EvaluationScope, Call], Column]] = {
    "I": _evaluate_identity,
    "offset": _evaluate_offset,
    "ifelse": _evaluate_ifelse,
    "log": _evaluate_log,
    "round": _evaluate_round,
    "pmin": partial(_evaluate_elementwise_extreme, np.minimum),
    "pmax": partial(_evaluate_elementwise_extreme, np.maximum),
}
