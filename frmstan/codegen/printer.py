"""Formatting of expressions as Stan code, either vectorized or for one iteration of a loop."""

import math
import re
from collections.abc import Sequence

from frmstan.codegen.data_arrays import ArrayEntry, DataArray
from frmstan.codegen.names import NameTable
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import (
    CallExpr,
    Const,
    Data,
    Expr,
    Parameter,
    Symbol,
    add,
    as_expr,
    divide,
    is_call_to,
    multiply,
    negate,
    subtract,
)
from frmstan.ir.functions import arrays
from frmstan.ir.functions import elementwise as f

# Operator precedences in Stan: a higher value binds more tightly.
_TERNARY, _SUM, _PRODUCT, _UNARY, _ATOM = 0, 5, 6, 7, 9
_INFIX_OPERATORS = {
    f.logical_or: ("||", 1),
    f.logical_and: ("&&", 2),
    f.equal: ("==", 3),
    f.not_equal: ("!=", 3),
    f.less: ("<", 4),
    f.less_equal: ("<=", 4),
    f.greater: (">", 4),
    f.greater_equal: (">=", 4),
    add: ("+", _SUM),
    subtract: ("-", _SUM),
    multiply: ("*", _PRODUCT),
    divide: ("/", _PRODUCT),
    arrays.matmul: ("*", _PRODUCT),
}
_NAMED_CONSTANTS = {
    math.pi: ("pi()", _ATOM),
    2 * math.pi: ("2 * pi()", _PRODUCT),
    f.LOG_SQRT_TWO_PI: ("0.5 * log(2 * pi())", _PRODUCT),
    math.inf: ("positive_infinity()", _ATOM),
    -math.inf: ("negative_infinity()", _ATOM),
}
_DISTRIBUTION_SUFFIXES = ("_lpdf", "_lpmf", "_lcdf", "_lccdf")  # these functions take `|` after the first argument
# A placeholder in a `stan_template` that is an entire function argument, and so needs no parentheses.
_ARGUMENT_PLACEHOLDER = re.compile(r"(?:(?<=\w\()|(?<=, ))\{\d+\}(?=[,)])")


class ExprPrinter:
    """A callable that formats an expression as Stan code, with the identifiers in `names`.

    With `loop_index`, each vector in an elementwise expression is formatted as its element at that index.
    """

    def __init__(self, names: NameTable, loop_index: str = "") -> None:
        self._names = names
        self._loop_index = loop_index

    def __call__(self, expr: Expr) -> str:
        return self._format_expr(expr)[0]

    def format_sampling_statement(self, density: CallExpr) -> tuple[str, str]:
        """Return the left and right sides of the statement for `density`, as in `y ~ normal(mu, sigma)`."""
        variate, *arguments = self._format_density_args(density)
        return variate, f"{density.function.name[: -len('_lpdf')]}({', '.join(arguments)})"

    def format_type(self, symbol: Symbol, sizes: Sequence[str] = ()) -> str:
        """Return the sized and constrained Stan type of `symbol`. `sizes` overrides the sizes in its shape."""
        sizes = sizes or [self(as_expr(dim)) for dim in symbol.shape]
        bounds: dict[str, Expr] = {}
        if isinstance(symbol, Parameter):
            if not isinstance(symbol.constraint, Bounds):
                return f"{symbol.constraint.stan_type}[{sizes[0]}]"
            bounds = symbol.constraint.stan_arguments
        elif isinstance(symbol, Data):
            data_bounds = {"lower": 1 if symbol.kind == "index" else symbol.lower, "upper": symbol.upper}
            bounds = {side: as_expr(bound) for side, bound in data_bounds.items() if bound is not None}
        constraint = f"<{', '.join(f'{side}={self(bound)}' for side, bound in bounds.items())}>" if bounds else ""
        if symbol.kind != "real":
            return f"array[{', '.join(sizes)}] int{constraint}" if sizes else f"int{constraint}"
        if not sizes:
            return f"real{constraint}"
        prefix = f"array[{', '.join(map(str, symbol.array_shape))}] " if isinstance(symbol, DataArray) else ""
        return f"{prefix}{('vector', 'matrix')[len(sizes) - 1]}{constraint}[{', '.join(sizes)}]"

    def _format_expr(self, expr: Expr) -> tuple[str, int]:
        """Return the code for `expr`, and the precedence of its outermost operator."""
        if self._loop_index and not expr.shape:
            return ExprPrinter(self._names)._format_expr(expr)
        if isinstance(expr, Const):
            code, precedence = _format_literal(expr)
            return (f"{code}[{self._loop_index}]", _ATOM) if self._loop_index else (code, precedence)
        if isinstance(expr, Symbol | ArrayEntry):
            name = self._names[expr] if isinstance(expr, Symbol) else self._format_array_entry(expr)
            return f"{name}[{self._loop_index}]" if self._loop_index else name, _ATOM
        assert isinstance(expr, CallExpr)
        function, args = expr.function, expr.args
        if function is arrays.take or arrays.is_column(expr):
            return self._format_indexing(expr), _ATOM
        if function in _INFIX_OPERATORS:
            return self._format_infix(expr)
        if function is negate:
            min_precedence = _PRODUCT if is_call_to(args[0], multiply, divide) else _ATOM
            return f"-{self._format_operand(args[0], min_precedence)}", _PRODUCT
        if function is f.where:
            return "{} ? {} : {}".format(*(self._format_operand(arg, _TERNARY + 1) for arg in args)), _TERNARY
        if function is arrays.transpose:
            return f"{self._format_operand(args[0], _ATOM)}'", _ATOM
        if function is arrays.stack:
            return f"[{', '.join(map(self, args))}]'", _ATOM
        if function is arrays.column_stack:
            code = self(args[-1])
            for arg in args[-2::-1]:
                code = f"append_col({self(arg)}, {code})"
            return code, _ATOM
        if function is arrays.sum_elements and isinstance(args[0], CallExpr) and args[0].function.is_summed:
            return self._format_expr(args[0])
        if function.has_integer_arrays:  # no `to_vector`
            return function.stan_template.format(*map(self, args)), _ATOM
        if function.stan_template:
            placeholders = re.findall(r"\{(\d+)\}", _ARGUMENT_PLACEHOLDER.sub("", function.stan_template))
            operand_indices = {int(index) for index in placeholders}
            operands = (
                self._format_operand(arg, _ATOM if index in operand_indices else _TERNARY)
                for index, arg in enumerate(args)
            )
            return function.stan_template.format(*operands), _ATOM
        if function.name.endswith(_DISTRIBUTION_SUFFIXES):
            variate, *arguments = self._format_density_args(expr)
            return f"{function.name}({variate}{' | ' if arguments else ''}{', '.join(arguments)})", _ATOM
        return f"{function.name}({', '.join(self._format_operand(arg, _TERNARY) for arg in args)})", _ATOM

    def _format_array_entry(self, entry: ArrayEntry) -> str:
        """Return the code for `entry`. In CmdStan, `x[i][j]` is a reference, whereas `x[i, j]` makes a copy."""
        return self._names[entry.args[0]] + "".join(f"[{index + 1}]" for index in entry.index)

    def _format_operand(self, expr: Expr, min_precedence: int) -> str:
        """Return the code for `expr`, in parentheses if its precedence is below `min_precedence`."""
        code, precedence = self._format_expr(expr)
        if expr.shape and expr.kind == "int" and not self._loop_index:
            return f"to_vector({code})"  # Stan has no arithmetic on arrays
        return code if precedence >= min_precedence else f"({code})"

    def _format_infix(self, call: CallExpr) -> tuple[str, int]:
        """Return the code for `call` to a binary operator, and the operator's precedence."""
        (operator, precedence), (left, right) = _INFIX_OPERATORS[call.function], call.args
        left_code, right_code = self._format_operand(left, precedence), self._format_operand(right, precedence + 1)
        if right_code.startswith("-"):
            right_code = f"({right_code})"
        if call.function is divide and (self._loop_index or not call.shape) and _is_int(left) and _is_int(right):
            left_code = f"{left_code}.0" if isinstance(left, Const) else f"1.0 * {left_code}"  # no integer division
        has_vector_right = right.shape and not self._loop_index
        if has_vector_right and (call.function is divide or (call.function is multiply and left.shape)):
            operator = f".{operator}"
        return f"{left_code} {operator} {right_code}", precedence

    def _format_indexing(self, call: CallExpr) -> str:
        """Return the code for `call`, which selects elements of a vector or a column of a matrix."""
        vector_printer = ExprPrinter(self._names)
        container, index = call.args
        if arrays.is_column(call):
            matrix_code = vector_printer._format_operand(container, _ATOM)
            return f"{matrix_code}[{self._loop_index or ':'}, {vector_printer(index)}]"
        if arrays.is_column(container):
            matrix_code = vector_printer._format_operand(container.args[0], _ATOM)
            return f"{matrix_code}[{self(index)}, {vector_printer(container.args[1])}]"
        code, precedence = vector_printer._format_expr(container)
        return (
            f"{code if precedence == _ATOM else f'({code})'}[{_format_range(index, self._loop_index) or self(index)}]"
        )

    def _format_density_args(self, density: CallExpr) -> list[str]:
        """Return the code for each argument of `density`. Matrices are flattened if the function sums its elements."""
        is_summed = density.function.is_summed
        return [f"to_vector({self(arg)})" if is_summed and len(arg.shape) > 1 else self(arg) for arg in density.args]


def format_argument_type(symbol: Symbol) -> str:
    """Return the unsized Stan type of the function argument `symbol`."""
    if symbol.kind != "real":
        return ("int", "array[] int", "array[,] int")[len(symbol.shape)]
    stan_type = ("real", "vector", "matrix")[len(symbol.shape)]
    if isinstance(symbol, DataArray):
        stan_type = f"array[{',' * (len(symbol.array_shape) - 1)}] {stan_type}"
    return stan_type if symbol.depends_on_parameters else f"data {stan_type}"


def _is_int(expr: Expr) -> bool:
    """Return whether an element of `expr` has the type int in Stan, as it does for some whose `kind` is "real"."""
    if is_call_to(expr, f.where):
        return all(map(_is_int, expr.args[1:]))
    if is_call_to(expr, add, subtract, multiply, negate, f.absolute):
        return all(map(_is_int, expr.args))
    return expr.kind == "int" or is_call_to(expr, f.sign)


def _format_range(index: Expr, loop_index: str) -> str:
    """Return `index` as `first:last` if it is a literal of consecutive indices and `loop_index` is empty, else ""."""
    indices: tuple[int, ...] = index.value if isinstance(index, Const) and index.shape and not loop_index else ()
    is_consecutive = len(indices) > 1 and indices == tuple(range(indices[0], indices[-1] + 1))
    return f"{indices[0] + 1}:{indices[-1] + 1}" if is_consecutive else ""


def _format_literal(const: Const) -> tuple[str, int]:
    """Return the code for `const`, with indices converted to one-based, and its precedence."""
    if const.kind == "index":
        return "{" + ", ".join(str(i + 1) for i in const.value) + "}" if const.shape else str(const.value + 1), _ATOM
    if const.shape:
        return f"[{', '.join(_format_number(value)[0] for value in const.value)}]'", _ATOM
    return _format_number(const.value)


def _format_number(value: float) -> tuple[str, int]:
    """Return the code for `value`, and its precedence."""
    if math.isnan(value):
        return "not_a_number()", _ATOM
    return _NAMED_CONSTANTS.get(value) or (repr(value), _UNARY if value < 0 else _ATOM)
