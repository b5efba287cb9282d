"""Converts IR expressions and `Notation` objects to tokens, and records which symbols they use."""

from collections import deque
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from frmstan.ir.expr import (
    CallExpr,
    Const,
    Data,
    Dim,
    Expr,
    Function,
    Size,
    Symbol,
    add,
    as_expr,
    divide,
    is_call_to,
    multiply,
    negate,
    subtract,
)
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.arrays import is_column, matmul, stack, take, tcrossprod
from frmstan.ir.notation import MAX_LISTED_ITEMS, Annotation, Notation, shorten_list
from frmstan.notation.tokens import Precedence, Statement, Token, parse_template

_ROW_INDEX = (Token("name", "i"),)
_OPENING_PARENTHESIS, _CLOSING_PARENTHESIS = Token("operator", "("), Token("operator", ")")
_SUM_OPERATORS = {add: Token("operator", " + "), subtract: Token("operator", " - ")}
# The elementwise functions that are not printed as a call of their Stan name.
_TEMPLATES: dict[Function, tuple[str, Precedence]] = {
    multiply: ("{} * {}", Precedence.PRODUCT),
    divide: ("{} / {}", Precedence.PRODUCT),
    negate: ("-{}", Precedence.SUM),
    f.inv: ("1 / {}", Precedence.PRODUCT),
    f.inv_sqrt: ("1 / sqrt({})", Precedence.PRODUCT),
    f.inv_square: ("1 / {}^2", Precedence.PRODUCT),
    f.square: ("{}^2", Precedence.POWER),
    f.power: ("{}^{}", Precedence.POWER),
    f.log1p: ("log(1 + {})", Precedence.ATOM),
    f.log1m: ("log(1 - {})", Precedence.ATOM),
    f.log1p_exp: ("log(1 + exp({}))", Precedence.ATOM),
    f.expm1: ("exp({}) - 1", Precedence.SUM),
    f.tgamma: ("Gamma({})", Precedence.ATOM),
    f.where: ("ifelse({}, {}, {})", Precedence.ATOM),
    f.equal: ("({} = {})", Precedence.ATOM),
    f.not_equal: ("({} != {})", Precedence.ATOM),
    f.less: ("({} < {})", Precedence.ATOM),
    f.less_equal: ("({} <= {})", Precedence.ATOM),
    f.greater: ("({} > {})", Precedence.ATOM),
    f.greater_equal: ("({} >= {})", Precedence.ATOM),
}

type Subscript = Sequence[Token] | None


class Printed(NamedTuple):
    tokens: list[Token]
    precedence: Precedence = Precedence.ATOM


class NotationPrinter:
    """A printer that applies `annotations`, and appends each new symbol or annotated expression to `pending`.

    A vector whose length is one of `row_counts` is printed for the row `i`. Only data may have one of `column_names`.
    `column_labels` has the names of the columns of some matrices.
    """

    def __init__(
        self,
        annotations: Mapping[Expr, Annotation],
        row_counts: Container[Dim],
        column_names: Collection[str],
        column_labels: Mapping[Expr, Sequence[str]],
    ) -> None:
        self._annotations, self._row_counts = annotations, row_counts
        self._column_names, self._column_labels = column_names, column_labels
        self.pending: deque[Expr] = deque()
        self.visited: set[Expr] = set()
        self._names: dict[Symbol, str] = {}
        self._symbols_by_name: dict[str, Symbol] = {}
        self._notes: list[str] = []

    def print_statement(self, notation: Notation) -> Statement:
        """Return the statement `notation`, with its note and those of its parts."""
        self._notes = []
        tokens = self._print_notation(notation, _ROW_INDEX)
        return Statement(tuple(tokens), "; ".join(dict.fromkeys(filter(None, self._notes))))

    def _print_notation(self, notation: Notation, row_index: Subscript) -> list[Token]:
        """Return the tokens of `notation`, in which vectors over the rows have the subscript `row_index`."""
        tokens, arguments = [], iter(notation.arguments)
        self._notes.append(notation.note)
        for part in parse_template(notation.template):
            if isinstance(part, Token):
                tokens.append(part)
                continue
            argument = next(arguments)
            if isinstance(argument, str):
                tokens.append(Token("text", argument))
            elif isinstance(argument, Notation):
                tokens += self._print_notation(argument, None if part.subscript == "all" else row_index)
            else:
                expr = as_expr(argument)
                if part.subscript:
                    index: Subscript = None if part.subscript == "all" else [Token("name", part.subscript)]
                else:
                    index = row_index if expr.shape and expr.shape[0] in self._row_counts else None
                tokens += _parenthesize(self._print_expr(expr, index), part.min_precedence)
        return tokens

    def _print_expr(self, expr: Expr, index: Subscript) -> Printed:
        """Print the element or row `index` of `expr`, or all of it if `index` is None."""
        index = index if expr.shape else None
        annotation = self._annotations.get(expr)
        if (annotation or isinstance(expr, Symbol)) and expr not in self.visited:
            self.visited.add(expr)
            self.pending.append(expr)
        if annotation and isinstance(annotation.display, Notation):
            return Printed(self._print_notation(annotation.display, index))
        if annotation and isinstance(annotation.display, Expr):
            return self._print_expr(annotation.display, index)
        if isinstance(expr, Data) and not index and (constant := _print_data_constant(expr)):
            return constant
        if isinstance(expr, Symbol):
            return _add_subscript(
                Printed([Token("text" if isinstance(expr, Data) else "name", self._get_name(expr))]), index
            )
        if isinstance(expr, Const):
            return _add_subscript(_print_constant(expr), index)
        assert isinstance(expr, CallExpr)
        return self._print_array_call(expr, index) if expr.function.shape else self._print_elementwise_call(expr, index)

    def _print_elementwise_call(self, call: CallExpr, index: Subscript) -> Printed:
        """Print the element `index` of `call`, whose function is elementwise."""
        function, args = call.function, call.args
        if function in _SUM_OPERATORS:
            return self._print_sum(call, index)
        if function is f.exp and (product := self._exponentiate(args[0])) and product is not call:
            return self._print_expr(product, index)
        if function is f.exp and (divisor := self._get_divisor(call)):
            return self._print_expr(1 / divisor, index)
        if function is multiply and (divisor := self._get_divisor(args[1])):
            function, args = divide, (args[0], divisor)
        operands = [self._print_expr(arg, index) for arg in args]
        if function is f.power and len(operands[1].tokens) > 1:  # the LaTeX renderer takes one token or one group
            operands[1] = operands[1]._replace(precedence=Precedence.COMPARISON)
        if function not in _TEMPLATES:
            return _print_call(function.name, operands)
        template, precedence = _TEMPLATES[function]
        return Printed(_fill_template(template, operands), precedence)

    def _print_sum(self, expr: Expr, index: Subscript) -> Printed:
        """Print the element `index` of the sum `expr`. The loop avoids a level of recursion for each addend."""
        calls: list[CallExpr] = []
        while (
            isinstance(expr, CallExpr) and expr.function in _SUM_OPERATORS and not (calls and expr in self._annotations)
        ):
            calls.append(expr)
            expr = expr.args[0]
        tokens = self._print_expr(expr, index).tokens
        for call in reversed(calls):
            min_precedence = Precedence.SUM if call.function is add else Precedence.PRODUCT
            tokens += [
                _SUM_OPERATORS[call.function],
                *_parenthesize(self._print_expr(call.args[1], index), min_precedence),
            ]
        return Printed(tokens, Precedence.SUM)

    def _print_array_call(self, call: CallExpr, index: Subscript) -> Printed:
        """Print the element or row `index` of `call`, whose function takes entire vectors or matrices."""
        function, args = call.function, call.args
        if function is take:
            return self._print_expr(args[0], self._print_expr(args[1], index).tokens)
        if is_column(call) and isinstance(args[1], Const):
            labels = self._column_labels.get(args[0])
            column = Token("text", labels[args[1].value]) if labels else _print_constant(args[1]).tokens[0]
            return self._print_expr(args[0], [*(index or [Token("text", ".")]), Token("operator", ", "), column])
        if function is matmul and index and len(call.shape) == 1:
            operands = [self._print_expr(args[0], index), self._print_expr(args[1], None)]
            return Printed(_fill_template("{}' {}", operands), Precedence.PRODUCT)
        operands = [self._print_expr(arg, None) for arg in args]
        if function is tcrossprod:
            return _add_subscript(Printed(_fill_template("{} {}'", operands * 2), Precedence.PRODUCT), index)
        return _add_subscript(_print_call("" if function is stack else function.name, operands), index)

    def _get_divisor(self, factor: Expr) -> Expr | None:
        """Return `x` if `factor` is a form of `1 / x` that has no name of its own, else None."""
        if factor in self._annotations:
            return None
        if is_call_to(factor, f.inv, f.inv_sqrt):
            return factor.args[0] if is_call_to(factor, f.inv) else f.sqrt(factor.args[0])
        is_negative_exponent = is_call_to(factor, f.exp) and is_call_to(factor.args[0], negate)
        return self._exponentiate(factor.args[0].args[0]) if is_negative_exponent else None

    def _exponentiate(self, expr: Expr) -> Expr | None:
        """Return `exp(expr)` as a product if `expr` is a sum of logarithms, else None."""
        if (power := f.exp(expr)) in self._annotations:
            return power
        if not isinstance(expr, CallExpr):
            return None
        if expr.function in _SUM_OPERATORS:
            right = self._exponentiate(expr.args[1])
            left = right and self._exponentiate(expr.args[0])
            return left and right and (left * right if expr.function is add else left / right)
        x = expr.args[0] if expr.args else expr
        match expr.function:
            case f.log:
                return x
            case f.log1m:
                return 1 - x
            case f.lgamma:
                return f.tgamma(x)
            case f.log_inv_logit:
                return f.inv_logit(x)
            case f.log1m_inv_logit:
                return 1 - f.inv_logit(x)
            case f.log1m_exp:
                return 1 - f.exp(x)
        return None

    def _get_name(self, symbol: Symbol) -> str:
        """Return the name of `symbol`, with a number appended if a different symbol or a column already has it."""
        if symbol not in self._names:
            name, count = symbol.name, 1
            while (name in self._column_names and not isinstance(symbol, Data)) or not _is_same_variable(
                self._symbols_by_name.setdefault(name, symbol), symbol
            ):
                count += 1
                name = f"{symbol.name}_{count}"
            self._names[symbol] = name
        return self._names[symbol]


def _is_same_variable(first: Symbol, second: Symbol) -> bool:
    """Return whether `first` and `second` are one symbol, or two encodings of one column by different terms."""
    if isinstance(first, Data) and isinstance(second, Data):
        return first is second or first.kind != second.kind or np.array_equal(first.value, second.value)
    return first is second


def _print_data_constant(data: Data) -> Printed | None:
    """Print the value of `data` as one token if it is a scalar or a vector of fixed length, else return None."""
    if (
        isinstance(data, Size)
        or data.kind == "index"
        or data.shape[1:]
        or any(isinstance(dim, Size) for dim in data.shape)
    ):
        return None
    if np.size(data.value) > MAX_LISTED_ITEMS and np.ptp(data.value):
        return Printed([Token("text", data.name, data)])
    text = shorten_list([f"{value:.7g}" for value in np.ravel(data.value)])
    return Printed([Token("text", f"({text})", data)]) if data.shape else _print_number(text, data)


def _print_number(text: str, constant: Data | None = None) -> Printed:
    """Print the number `text`, which is the value of `constant` if that is passed."""
    is_atom = not text.startswith("-") and "e" not in text
    return Printed([Token("number", text, constant)], Precedence.ATOM if is_atom else Precedence.SUM)


def _print_constant(constant: Const) -> Printed:
    """Print the literal `constant`. Indices are one-based, and a run of them is a range."""
    values = [value + (constant.kind == "index") for value in (constant.value if constant.shape else [constant.value])]
    numbers = [_print_number(f"{value:.10g}") for value in values]
    if not constant.shape:
        return numbers[0]
    if len(values) > 2 and all(value == values[0] + offset for offset, value in enumerate(values)):
        return Printed(_fill_template('({}, {}, "...", {})', [*numbers[:2], numbers[-1]]))
    if len(values) > 3 and len(set(values)) == 1:
        return Printed(_fill_template('({}, "...", {})', numbers[:2]))
    return _print_call("", numbers)


def _print_call(name: str, operands: Sequence[Printed]) -> Printed:
    """Print the call of the function `name` on `operands`, or their tuple if `name` is empty."""
    tokens = _fill_template(f"({', '.join(['{}'] * len(operands))})", operands)
    return Printed([Token("function", name), *tokens] if name else tokens)


def _fill_template(template: str, operands: Sequence[Printed]) -> list[Token]:
    """Return the tokens of `template`, with `operands` in its slots."""
    tokens, remaining = [], iter(operands)
    for part in parse_template(template):
        tokens += [part] if isinstance(part, Token) else _parenthesize(next(remaining), part.min_precedence)
    return tokens


def _parenthesize(operand: Printed, min_precedence: Precedence) -> list[Token]:
    """Return the tokens of `operand`, in parentheses if its precedence is below `min_precedence`."""
    if operand.precedence >= min_precedence:
        return operand.tokens
    if (token := operand.tokens[0]).constant and len(operand.tokens) == 1:
        return [token._replace(text=f"({token.text})")]  # so that its sign cannot change a header, which has its name
    return [_OPENING_PARENTHESIS, *operand.tokens, _CLOSING_PARENTHESIS]


def _add_subscript(base: Printed, index: Subscript) -> Printed:
    """Return `base` with the subscript `index`, or unchanged if that is None."""
    return base if index is None else Printed(_fill_template("{}[{}]", [base, Printed(list(index))]))
