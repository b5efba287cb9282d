"""Constant sequences: the right operand of `%in%`, and the `levels`, `labels` and `breaks` arguments.

They are a separate type from columns, so R's recycling of a short vector along the rows cannot happen.
"""

import math

from frmstan import limits
from frmstan.data.columns import Numeric, is_missing
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.formula.syntax import Binary, Call, Node, Paren

FUNCTION_NAMES = ("c", "seq")


def evaluate_sequence(scope: EvaluationScope, node: Node) -> list[float | str]:
    """Return the elements of `node`: a call of `c()` or `seq()`, a range `a:b`, or a scalar."""
    match node:
        case Paren(inner):
            return evaluate_sequence(scope, inner)
        case Call("c"):
            elements: list[float | str] = []
            for argument in node.children:
                elements += evaluate_sequence(scope, argument)
                _check_length(len(elements), node)
            return elements
        case Call("seq"):
            arguments = node.bind_arguments("from", "to", "by", required=2)
            step = scope.evaluate_scalar(arguments["by"]) if "by" in arguments else None
            return _generate_sequence(
                scope.evaluate_scalar(arguments["from"]), scope.evaluate_scalar(arguments["to"]), step, node
            )
        case Binary(":", start, stop):
            return _generate_sequence(scope.evaluate_scalar(start), scope.evaluate_scalar(stop), None, node)
    value = scope.evaluate_vector(node)
    if is_missing(value).tolist() != [False]:
        raise node.build_error("Expected a list of values, such as c('a', 'b') or 1:3.")
    if isinstance(value, Numeric):
        return [float(value.values[0])]
    return [bool(value.codes[0]) if value.is_logical else value.levels[value.codes[0]]]


def _generate_sequence(start: float, stop: float, step: float | None, node: Node) -> list[float | str]:
    """Return R's `seq(start, stop, step)`. A `step` of None is 1 or -1. Errors underline `node`."""
    if step is None:
        step = 1 if stop >= start else -1
    if step == 0 or not math.isfinite(step) or not (stop - start) / step >= 0:
        raise node.build_error(
            "This sequence does not terminate. 'by' must be finite, nonzero and have the sign of to - from."
        )
    # The tolerance keeps the last value of seq(0, 0.3, 0.1).
    step_count = (stop - start) / step + 1e-10
    _check_length(step_count, node)
    clamp = min if step > 0 else max
    return [clamp(start + index * step, stop) for index in range(int(step_count) + 1)]


def _check_length(length: float, node: Node) -> None:
    """Raise an error at `node` if `length` exceeds the limit on sequences."""
    if length > limits.MAX_SEQUENCE_LENGTH:
        raise node.build_error(
            f"This sequence has more than {limits.MAX_SEQUENCE_LENGTH:,} values. Compare with '<' and '>' instead."
        )
