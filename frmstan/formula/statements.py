"""Parsing of the statements of a model formula: the response's formula, a parameter's formula, or a setting."""

from contextlib import suppress

from frmstan.errors import FrmstanError
from frmstan.formula.from_formulaic import is_formulaic_formula, translate_formula
from frmstan.formula.literals import read_number
from frmstan.formula.parser import parse_expression_list
from frmstan.formula.syntax import (
    Binary,
    Call,
    Logical,
    Name,
    Node,
    Unary,
    find_variable_names,
    split_operands,
    walk_tree,
)


def parse_statements(source: object) -> list[Node]:
    """Return the statements of `source`, a string with `;` between them or a `formulaic.Formula`."""
    if is_formulaic_formula(source):
        return [translate_formula(source)]
    if not isinstance(source, str):
        raise FrmstanError(f"A formula must be a string such as 'y ~ x', but this is a {type(source).__name__}.")
    return parse_expression_list(source)


def convert_args_to_statements(call: Call) -> list[Node]:
    """Return the arguments of the `bf()` call `call` as statements, with keywords as `name = value` assignments."""
    assignments = (Binary("=", Name(name, span=call.span), value, span=value.span) for name, value in call.keywords)
    return [*call.args, *assignments]


def split_formula_sides(node: Node, error_message: str) -> tuple[Node, Node]:
    """Return the two sides of `node`. Raise `error_message` if it is not a two-sided formula."""
    if not (isinstance(node, Binary) and node.op == "~"):
        raise node.build_error(error_message)
    for descendant in (*walk_tree(node.left), *walk_tree(node.right)):
        if isinstance(descendant, Unary | Binary) and descendant.op == "~":
            raise descendant.build_error(
                "A formula has only one '~'. Separate the formulas of other parameters with ';'."
            )
    return node.left, node.right


def parse_left_side(left: Node) -> tuple[Node, tuple[Call, ...]]:
    """Split the left-hand side `left` into the response and its addition terms, such as `trials(n)`."""
    response, *after_bar = split_operands(left, "|")
    if not find_variable_names(response):
        raise response.build_error("The response must name a column of the data, without quotes.")
    additions: dict[str, Call] = {}
    for addition in (addition for segment in after_bar for addition in split_operands(segment, "+")):
        if not isinstance(addition, Call):
            raise addition.build_error(
                "The response's '|' must be followed by calls such as trials(n) or weights(w), joined by '+'."
            )
        if addition.function in additions:
            raise addition.build_error(f"{addition.function}() is given twice. Remove one.")
        additions[addition.function] = addition
    return response, tuple(additions.values())


def read_parameter_constant(node: Node) -> float:
    """Return the finite number `node` to which a parameter is fixed."""
    if not isinstance(node, Logical):
        with suppress(FrmstanError):
            return read_number(node)
    raise node.build_error(
        "A parameter can be fixed only to a finite number. To predict it, write '~' in place of '='."
    )
