"""Translation of R arithmetic on parameters, rather than on data, into an IR expression."""

import math
from collections.abc import Callable, Mapping

from frmstan.errors import format_suggestion
from frmstan.formula.syntax import Binary, Call, Name, Node, Number, Paren, Unary
from frmstan.ir.expr import Expr, Function, const
from frmstan.ir.functions.elementwise import FUNCTIONS_BY_R_NAME

_STAN_CONSTANTS = {"pi": math.pi, "e": math.e}


def to_expr(
    node: Node,
    resolve: Callable[[Name], Expr],
    functions: Mapping[str, Function] = FUNCTIONS_BY_R_NAME,
    translate_subtree: Callable[[Node], Expr | None] = lambda node: None,
) -> Expr:
    """Translate `node` into an expression that calls only `functions`.

    `resolve` returns the expression for a name, or raises an error. `translate_subtree` is tried first on every
    subtree, and returns None to leave it to the default rules.
    """
    if (translated := translate_subtree(node)) is not None:
        return translated
    match node:
        case Number(value):
            return const(value)
        case Name():
            return resolve(node)
        case Paren(inner) | Unary("+", inner):
            return to_expr(inner, resolve, functions, translate_subtree)
        case Unary("-", operand):
            return -to_expr(operand, resolve, functions, translate_subtree)
        case Binary():
            leftmost, operations = node.flatten_chain()
            result = to_expr(leftmost, resolve, functions, translate_subtree)
            for operation in operations:
                if operation.op not in functions:
                    raise operation.build_error(
                        f"The operator '{operation.op}' cannot be used here. Use +, -, *, / and ^."
                    )
                result = functions[operation.op](
                    result, to_expr(operation.right, resolve, functions, translate_subtree)
                )
            return result
        case Call(name, (), ()) if name in _STAN_CONSTANTS:
            return const(_STAN_CONSTANTS[name])
        case Call(name, args, keywords):
            if name not in functions:
                raise node.build_error(
                    f"Unknown function '{name}'. {format_suggestion(name, filter(str.isidentifier, functions))}"
                )
            function = functions[name]
            if keywords or len(args) != function.arity:
                noun = "arguments" if function.arity > 1 else "argument"
                raise node.build_error(f"Here {name}() takes {function.arity} unnamed {noun}.")
            return function(*(to_expr(arg, resolve, functions, translate_subtree) for arg in args))
    raise node.build_error("Expected a number, or arithmetic on numbers.")
