"""The translation of simple Stan arithmetic to IR expressions, which the optimizer can analyze and NumPy evaluates."""

import ast
from collections.abc import Callable

from frmstan.ir.expr import add, const, divide, get_literal_value, multiply, subtract
from frmstan.ir.functions.arrays import matmul, take_constant
from frmstan.ir.functions.elementwise import FUNCTIONS_BY_R_NAME, power
from frmstan.user_code.tokens import Token, Tokens
from frmstan.user_code.values import INT_TYPE, REAL_TYPE, StanType, StanValue

# Python's parser reads Stan's arithmetic once these operators are replaced by ones of the same precedence.
_PYTHON_OPERATORS = {"^": "**", ".*": "@", "./": "//"} | {text: text for text in "+-*/(),[]"}
_OPERATOR_FUNCTIONS = {
    ast.Add: add,
    ast.Sub: subtract,
    ast.Mult: multiply,
    ast.Div: divide,
    ast.MatMult: multiply,
    ast.FloorDiv: divide,
    ast.Pow: power,
}
_UNARY_FUNCTION_NAMES = ("exp", "expm1", "log", "log1p", "sqrt", "square", "inv", "inv_logit", "logit", "tanh")


class _UnsupportedExpressionError(Exception):
    """The signal that an expression is outside the translated subset of Stan."""


def translate_arithmetic(tokens: Tokens, resolve: Callable[[Token], StanValue]) -> StanValue | None:
    """Translate the expression `tokens`, or return None unless it is a name or arithmetic on scalars and vectors.

    `resolve` returns the variable for a name.
    """
    if any(
        token.kind == "string" or (token.kind == "operator" and token.text not in _PYTHON_OPERATORS) for token in tokens
    ):
        return None
    # A name is replaced by its index, so that it cannot be a Python keyword.
    words = (
        f"_{index}" if token.kind == "name" else _PYTHON_OPERATORS.get(token.text, token.text)
        for index, token in enumerate(tokens)
    )

    def translate_node(node: ast.expr) -> StanValue:
        match node:
            case ast.Constant(int(value) | float(value)):
                return StanValue(const(value), INT_TYPE if isinstance(value, int) else REAL_TYPE)
            case ast.Name(name):
                return resolve(tokens[int(name[1:])])
            case ast.UnaryOp(ast.USub(), operand):
                argument = _require_arithmetic_type(translate_node(operand))
                return StanValue(-argument.expr, argument.stan_type)
            case ast.BinOp(left, operator, right):
                return _apply_operator(type(operator), translate_node(left), translate_node(right))
            case ast.Call(ast.Name(name), [operand], []) if tokens[int(name[1:])].text in _UNARY_FUNCTION_NAMES:
                argument = _require_arithmetic_type(translate_node(operand))
                result = FUNCTIONS_BY_R_NAME[tokens[int(name[1:])].text](argument.expr)
                return StanValue(result, argument.stan_type if result.shape else REAL_TYPE)
            case ast.Subscript(container, index):
                return _select_element(translate_node(container), translate_node(index))
        raise _UnsupportedExpressionError

    try:
        return translate_node(ast.parse(" ".join(words), mode="eval").body)
    except SyntaxError, RecursionError, MemoryError, _UnsupportedExpressionError:
        return None


def _require_arithmetic_type(value: StanValue) -> StanValue:
    """Return `value` if it is a scalar or a vector."""
    if value.stan_type.array_rank or value.stan_type.base_type not in ("int", "real", "vector"):
        raise _UnsupportedExpressionError
    return value


def _apply_operator(operator: type[ast.operator], left: StanValue, right: StanValue) -> StanValue:
    """Apply `operator` to `left` and `right`, if Stan defines it for their types as the IR does."""
    left_shape, right_shape = left.stan_type.shape, _require_arithmetic_type(right).stan_type.shape
    if operator is ast.Mult and left.stan_type == StanType("matrix", (*left_shape[:1], *right_shape)) and right_shape:
        return StanValue(matmul(left.expr, right.expr), StanType("vector", left_shape[:1]))
    _require_arithmetic_type(left)
    is_integer = left.stan_type == right.stan_type == INT_TYPE and operator is not ast.Pow
    if (
        operator not in _OPERATOR_FUNCTIONS
        or (is_integer and operator in (ast.Div, ast.FloorDiv))
        or (left_shape and right_shape and (left_shape != right_shape or operator is ast.Mult))
        or (right_shape and operator is ast.Div)
        or ((left_shape or right_shape) and operator is ast.Pow)
    ):
        raise _UnsupportedExpressionError
    result, shape = _OPERATOR_FUNCTIONS[operator](left.expr, right.expr), left_shape or right_shape
    if len(result.shape) != len(shape):  # a product with the literal 0 simplifies to a scalar
        raise _UnsupportedExpressionError
    return StanValue(result, StanType("vector", shape) if shape else INT_TYPE if is_integer else REAL_TYPE)


def _select_element(container: StanValue, index: StanValue) -> StanValue:
    """Return the element of the one-dimensional, real `container` at the literal, one-based `index`."""
    number, shape = get_literal_value(index.expr), container.stan_type.shape
    is_real = container.stan_type.base_type != "int"
    if not (is_real and len(shape) == 1 and index.stan_type == INT_TYPE and number and 1 <= number <= shape[0]):
        raise _UnsupportedExpressionError
    return StanValue(take_constant(container.expr, int(number) - 1), REAL_TYPE)
