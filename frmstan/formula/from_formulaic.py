"""Translation of a `formulaic.Formula` into a syntax tree. Its Python expressions are parsed, never evaluated."""

import ast
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from frmstan import limits
from frmstan.errors import FrmstanError
from frmstan.formula.deparse import deparse_name, deparse_number, quote_string
from frmstan.formula.parser import parse_expression
from frmstan.formula.python_syntax import CODINGS
from frmstan.formula.syntax import Binary, Node, Paren

if TYPE_CHECKING:
    import formulaic

type FormulaSource = str | formulaic.Formula

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
    ast.Mod: "%%",
    ast.FloorDiv: "%/%",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.UAdd: "+",
    ast.USub: "-",
    ast.Invert: "!",
}
# Other names could take a meaning that formulaic does not give them: its `cs` is a spline, and brms's is not.
_SUPPORTED_FUNCTIONS = {
    "C",
    "I",
    "Q",
    "abs",
    "bs",
    "center",
    "exp",
    "log",
    "log2",
    "log10",
    "poly",
    "scale",
    "standardize",
}
_QUOTED_PATTERN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`([^`]*)`""")
_NUMPY_NAME = re.compile(r"(np|numpy)\.\w+")
_REMEDY = "Compute it as a column of the data, or write the formula as a string."


@dataclass(frozen=True, eq=False, repr=False)
class FormulaicTerms(Paren):
    """A right-hand side from formulaic. The coding of its factors is resolved once the data is known."""

    def deparse(self, exact: bool = False) -> str:
        return self.inner.deparse(exact)


def is_formulaic_formula(value: object) -> bool:
    """Check whether `value` is a `formulaic.Formula`, which it cannot be unless formulaic is already imported."""
    module = sys.modules.get("formulaic")
    return module is not None and isinstance(value, module.Formula)


def translate_formula(formula: Any) -> Node:
    """Return the statement `response ~ terms` that is equivalent to the `formulaic.Formula` `formula`."""
    from formulaic import SimpleFormula

    sides = {} if isinstance(formula, SimpleFormula) else formula._to_dict(recurse=False)
    if set(sides) != {"lhs", "rhs"} or not all(isinstance(side, SimpleFormula) for side in sides.values()):
        raise FrmstanError(
            "A formulaic.Formula must have one response and one right-hand side, as in 'y ~ x'. In formulaic, '|' "
            "separates parts: for group terms or additions such as trials(), write the formula as a string."
        )
    responses = [factor for term in sides["lhs"] for factor in term.factors]
    if len(responses) != 1:
        raise FrmstanError(
            f"A formulaic.Formula must have one response, not '{sides['lhs']}'. For several, use mvbf()."
        )
    terms = [":".join(map(_translate_factor, term.factors)) for term in sides["rhs"] if not _is_intercept(term)]
    has_intercept = any(map(_is_intercept, sides["rhs"]))
    rhs = " + ".join(terms if has_intercept else ["0", *terms]) or "1"
    statement = parse_expression(f"{_translate_factor(responses[0])} ~ {rhs}")
    assert isinstance(statement, Binary)
    return Binary("~", statement.left, FormulaicTerms(statement.right, span=statement.right.span), span=statement.span)


def _is_intercept(term: Any) -> bool:
    """Check whether formulaic's `term` is the constant 1."""
    return [(factor.expr, factor.eval_method.value) for factor in term.factors] == [("1", "literal")]


def _translate_factor(factor: Any) -> str:
    """Return formulaic's `factor` as text in the formula grammar."""
    if factor.eval_method.value == "literal":
        raise FrmstanError(f"The constant factor {factor.expr} is not supported. Multiply inside I(), as in I(2 * x).")
    if factor.kind.value != "unknown":
        raise FrmstanError(
            f"The factor '{factor.expr}' sets kind='{factor.kind.value}'. Use C() or convert the column."
        )
    if factor.eval_method.value == "lookup":
        return deparse_name(factor.expr)
    source = _QUOTED_PATTERN.sub(lambda match: match[0] if match[1] is None else f"Q({match[1]!r})", factor.expr)
    try:
        tree = ast.parse(source.strip(), mode="eval").body
        text = _translate_expression(tree)
    except SyntaxError, RecursionError, OverflowError:
        raise FrmstanError(
            f"'{factor.expr[:80]}' is not a valid Python expression nested at most {limits.MAX_FORMULA_DEPTH} deep."
        ) from None
    return text if isinstance(tree, ast.Call | ast.Name) else f"I({text})"


def _translate_expression(node: ast.expr) -> str:
    """Return the Python expression `node` as text in the formula grammar."""
    match node:
        case ast.Name(name):
            return deparse_name(name)
        case ast.Constant(bool(value)):
            return str(value).upper()
        case ast.Constant(int(number) | float(number)):
            return deparse_number(float(number), exact=True)
        case ast.Constant(str(text)):
            return quote_string(text)
        case ast.Attribute(ast.Name("np" | "numpy" | "contr" as package), name):
            return deparse_name(f"{package}.{name}")
        case ast.List(elements) | ast.Tuple(elements):
            return f"c({', '.join(map(_translate_expression, elements))})"
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)] + _translate_operand(operand)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]) if type(operator) in _OPERATORS:
            return f"{_translate_operand(left)} {_OPERATORS[type(operator)]} {_translate_operand(right)}"
        case ast.BinOp(op=ast.BitXor()):
            raise FrmstanError(
                f"In formulaic, the '^' of '{ast.unparse(node)}' is exclusive or. For a power, use '**'."
            )
        case ast.Call(function, args, keywords) if _is_supported_function(ast.unparse(function)):
            arguments = [_translate_expression(arg) for arg in args]
            arguments += [f"{keyword.arg or '`**`'} = {_translate_expression(keyword.value)}" for keyword in keywords]
            return f"{ast.unparse(function)}({', '.join(arguments)})"
    raise FrmstanError(f"'{ast.unparse(node)}' in a formulaic.Formula is not supported. {_REMEDY}")


def _translate_operand(node: ast.expr) -> str:
    """Translate `node`, in parentheses if it has an operator: Python's and R's precedences differ."""
    text = _translate_expression(node)
    return f"({text})" if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare) else text


def _is_supported_function(name: str) -> bool:
    """Check whether the function `name` means the same in formulaic and in a formula string."""
    return (
        name in _SUPPORTED_FUNCTIONS
        or (name in CODINGS and name not in ("sum", "SAS"))
        or bool(_NUMPY_NAME.fullmatch(name))
    )
