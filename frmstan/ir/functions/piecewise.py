"""Scalar functions with one formula for each range of their arguments, such as a series for a far tail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from frmstan.ir.derivatives import build_derivative
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Function, Operand, Symbol, as_expr, const, get_literal_value

# A condition and a formula. The first branch whose condition is true applies.
type PiecewiseBranch = tuple[Operand, Operand]
OTHERWISE = const(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class PiecewiseFunction(Function):
    """A function defined by `branches`, from which its Stan definition is generated unless it has a `stan_template`."""

    parameters: tuple[Symbol, ...]
    branches: tuple[tuple[Expr, Expr], ...]
    comment: str


def define_piecewise(
    name: str,
    parameter_names: str,
    build_branches: Callable[..., Sequence[PiecewiseBranch]],
    comment: str = "",
    *,
    stan_template: str = "",
    cost: float = 1,
) -> PiecewiseFunction:
    """Define the piecewise function `name`, whose derivatives of every order are taken branch by branch.

    `build_branches` takes one symbol for each of the comma-separated `parameter_names`. Its last condition is
    `OTHERWISE`. `comment` documents the generated Stan function. `stan_template` and `cost` are as in `Function`.
    """
    parameters = tuple(Symbol(parameter_name.strip()) for parameter_name in parameter_names.split(","))
    branches = tuple((as_expr(condition), as_expr(formula)) for condition, formula in build_branches(*parameters))

    def evaluate_branches(*arguments: Array) -> Array:
        arrays = np.broadcast_arrays(*(np.asarray(argument, dtype=float) for argument in arguments))
        result, remaining = np.empty(arrays[0].shape), np.ones(arrays[0].shape, dtype=bool)
        evaluate_everywhere = Evaluator(dict(zip(parameters, arguments, strict=True)))
        for condition, formula in branches:
            selected = remaining & (evaluate_everywhere(condition) != 0)
            if selected.all():
                return np.broadcast_to(evaluate_everywhere(formula), selected.shape).astype(float)
            if selected.any():
                subset = {parameter: array[selected] for parameter, array in zip(parameters, arrays, strict=True)}
                result[selected] = Evaluator(subset)(formula)
            remaining &= ~selected
        return result

    @cache
    def get_partial(index: int) -> Function:
        def differentiate_branches(*symbols: Symbol) -> list[PiecewiseBranch]:
            original_branches = build_branches(*symbols)
            return [
                (condition, build_derivative(as_expr(formula), symbols[index]))
                for condition, formula in original_branches
            ]

        return define_piecewise(f"{name}_d{index + 1}", parameter_names, differentiate_branches)

    return PiecewiseFunction(
        name,
        len(parameters),
        lambda *arguments: evaluate_branches(*map(np.atleast_1d, arguments)).reshape(np.broadcast(*arguments).shape),
        partials=lambda *arguments: [get_partial(index)(*arguments) for index in range(len(parameters))],
        stan_template=stan_template,
        is_vectorized=bool(stan_template),
        cost=cost,
        parameters=parameters,
        branches=branches,
        comment=comment,
    )


def build_polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """Build a polynomial in `x` in Horner's form, from `coefficients` in increasing order of degree."""
    result = as_expr(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = coefficient + (x * result if get_literal_value(result) is None else result * x)
    return result
