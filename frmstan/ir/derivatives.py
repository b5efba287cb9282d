"""Symbolic differentiation of elementwise expressions, with finite differences for functions that have no rule."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from frmstan.ir.expr import (
    Array,
    CallExpr,
    Expr,
    Function,
    Let,
    Operand,
    Symbol,
    as_expr,
    const,
    get_literal_value,
    is_call_to,
)
from frmstan.ir.functions.elementwise import where
from frmstan.ir.traversal import expand_definitions, substitute_all, walk_nodes

# Returns the finite-difference step, given the values of all arguments and the index of the one that is varied.
type StepRule = Callable[[Sequence[Array], int], Array]


class NotElementwiseError(ValueError):
    """The error for a derivative through a function that is not elementwise."""


def build_derivative(expr: Expr, variable: Expr) -> Expr:
    """Differentiate each element of `expr` with respect to a scalar `variable`, or its element at the same index."""
    expr, variable = expand_definitions(expr), expand_definitions(variable)
    derivatives: dict[Expr, Expr] = {}
    for node in walk_nodes([expr], lambda node: node is not variable):
        derivatives[node] = (
            const(1) if node is variable else _apply_chain_rule(node, [derivatives[arg] for arg in node.args])
        )
    return derivatives[expr]


def _apply_chain_rule(node: Expr, arg_derivatives: list[Expr]) -> Expr:
    """Return the derivative of `node` from `arg_derivatives`, the derivatives of its arguments."""
    result: Expr = const(0)
    if all(get_literal_value(arg_derivative) == 0 for arg_derivative in arg_derivatives):
        return result
    if isinstance(node, Let):
        return arg_derivatives[0]
    assert isinstance(node, CallExpr)
    if node.function is where:
        return where(node.args[0], arg_derivatives[1], arg_derivatives[2])
    if node.function.shape:
        raise NotElementwiseError(f"{node.function.name} is not an elementwise function")
    for arg_index, arg_derivative in enumerate(arg_derivatives):
        if get_literal_value(arg_derivative) != 0:
            result = result + _build_partial(node, arg_index) * arg_derivative
    return result


def _build_partial(node: CallExpr, arg_index: int) -> Operand:
    """Return the partial derivative of `node` for the argument at `arg_index`, numerically if there is no rule."""
    if node.function.partials:
        return node.function.partials(*node.args)[arg_index]
    return define_finite_difference(node.function, arg_index)(*node.args)


def get_relative_step(args: Sequence[Array], arg_index: int) -> Array:
    """Return the default step for `args[arg_index]`. A positive argument, which is often a scale, stays positive."""
    x = args[arg_index]
    return 2e-3 * np.where(x > 0, np.maximum(x, 1e-4), 1 - x)


def define_finite_difference(function: Function, arg_index: int, get_step: StepRule = get_relative_step) -> Function:
    """Define the partial derivative of `function` for the argument at `arg_index`, with step sizes from `get_step`.

    It is a five-point central difference, which is accurate enough to be differenced again.
    """
    return _define_cached_difference(function, arg_index, get_step)


@cache
def _define_cached_difference(function: Function, arg_index: int, get_step: StepRule) -> Function:
    """Implement `define_finite_difference`. All arguments are required, so equal calls share one cache entry."""
    evaluate = function.numpy
    assert evaluate is not None

    def compute_difference(*args: Array) -> Array:
        x, step = args[arg_index], get_step(args, arg_index)

        def evaluate_at(step_count: int) -> Array:
            return evaluate(*args[:arg_index], x + step_count * step, *args[arg_index + 1 :])

        return (8 * (evaluate_at(1) - evaluate_at(-1)) - (evaluate_at(2) - evaluate_at(-2))) / (12 * step)

    @cache
    def build_partials() -> tuple[list[Symbol], list[Expr]]:
        """Return placeholder symbols for the arguments, and the partial derivatives of `difference` in them.

        Mixed partials commute, so each analytic partial of `function` saves one level of finite differences.
        """
        symbols = [Symbol("argument") for _ in range(function.arity)]
        first_partials = map(as_expr, function.partials(*symbols)) if function.partials else [None] * len(symbols)
        return symbols, [
            define_finite_difference(difference, index, get_step)(*symbols)
            if partial is None or is_call_to(partial, define_finite_difference(function, index, get_step))
            else build_derivative(partial, symbols[arg_index])
            for index, partial in enumerate(first_partials)
        ]

    def get_partials(*args: Expr) -> list[Expr]:
        symbols, partials = build_partials()
        return substitute_all(partials, dict(zip(symbols, args, strict=True)))

    name = f"{function.name}_d{arg_index + 1}"
    difference = Function(
        name, function.arity, compute_difference, partials=get_partials if function.arity > 0 else None
    )
    return difference
