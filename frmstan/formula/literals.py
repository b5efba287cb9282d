"""Parsing of constant arguments, such as `k = 5`, `bs = c("cr", "cc")` or `iso = FALSE`."""

import math
from collections.abc import Mapping

from frmstan.formula.syntax import Call, Constant, Logical, Name, Node, String
from frmstan.formula.to_ir import to_expr
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Expr

_MAX_REP_LENGTH = 100_000


def drop_null_arguments(arguments: Mapping[str, Node]) -> dict[str, Node]:
    """Return `arguments` without those that are NA or NULL, which select the default in R."""
    return {name: node for name, node in arguments.items() if node not in (Constant("NA"), Constant("NULL"))}


def read_elements(node: Node) -> list[Node]:
    """Return the elements of `node` if it is `c(...)` or `rep(x, times)`, and otherwise `[node]`."""
    if isinstance(node, Call) and node.function == "c" and node.children:
        return [element for child in node.children for element in read_elements(child)]
    if isinstance(node, Call) and node.function == "rep":
        arguments = node.bind_arguments("x", "times", required=2)
        repeated = read_elements(arguments["x"])
        return repeated * read_integer(arguments["times"], 1, _MAX_REP_LENGTH // len(repeated))
    return [node]


def read_number(node: Node, require_finite: bool = True) -> float:
    """Evaluate the constant arithmetic `node`. NaN is an error, and so is infinity if `require_finite`."""

    def reject_name(name: Name) -> Expr:
        raise name.build_error(f"Expected a number, not a name. Replace '{name.text}' with its value.")

    value = float(evaluate_constant(to_expr(node, reject_name)))
    if math.isnan(value) or (require_finite and math.isinf(value)):
        raise node.build_error("This must be a finite number.")
    return value


def read_positive_number(node: Node) -> float:
    """Evaluate `node`, which must be a finite positive constant."""
    if (value := read_number(node)) <= 0:
        raise node.build_error("This must be a positive number.")
    return value


def read_integer(node: Node, minimum: int, maximum: int) -> int:
    """Evaluate `node`, which must be an integer from `minimum` to `maximum` inclusive."""
    value = read_number(node)
    if not (value.is_integer() and minimum <= value <= maximum):
        raise node.build_error(f"This must be an integer from {minimum:,} to {maximum:,}.")
    return int(value)


def read_flag(node: Node | None, default: bool) -> bool:
    """Return the value of the logical literal `node`, or `default` if it is None."""
    match node:
        case None:
            return default
        case Logical(value):
            return value
        case Name("T" | "F" | "True" | "False" as name):
            return name in ("T", "True")
    raise node.build_error("This must be TRUE or FALSE.")


def read_string(node: Node) -> str:
    """Return the value of `node`, which must be a string literal."""
    if not isinstance(node, String):
        raise node.build_error("This must be a quoted string.")
    return node.value
