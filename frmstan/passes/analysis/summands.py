"""Expands a per-row log density into a sum of products, each of a data column and a function of the parameters."""

from dataclasses import dataclass, field, replace

from frmstan.ir.expr import (
    CallExpr,
    Dim,
    Expr,
    add,
    const,
    divide,
    get_literal_value,
    is_call_to,
    multiply,
    negate,
    subtract,
)
from frmstan.ir.functions.elementwise import inv, log1p_exp, where
from frmstan.passes.analysis.row_dependence import has_row_dim

type RowCase = tuple[tuple[Expr, bool], ...]  # selects rows: conditions on the data, each with its required truth value

_MAX_PRODUCTS = 16  # summands that distributing one product may create


@dataclass(frozen=True)
class Summand:
    """The product `scalar * weight * factors` in the rows that `case` selects, and 0 in the other rows."""

    scalar: Expr = field(default_factory=lambda: const(1))  # equal in all rows
    weight: Expr = field(default_factory=lambda: const(1))  # depends only on the data
    factors: tuple[Expr, ...] = ()  # depend on both the row and the parameters
    case: RowCase = ()

    @property
    def depends_on_parameters(self) -> bool:
        return self.scalar.depends_on_parameters or bool(self.factors)

    def multiply_by(self, other: Summand) -> Summand:
        """Return the product with `other`, which applies to the rows that both cases select."""
        case = tuple(dict.fromkeys(self.case + other.case))
        return Summand(self.scalar * other.scalar, self.weight * other.weight, self.factors + other.factors, case)


def split_summands(expr: Expr, row_dim: Dim, distribute: bool) -> list[Summand]:
    """Expand `expr` into summands over `row_dim`, omitting those that do not depend on the parameters.

    A product of two parameter-dependent operands is expanded only if `distribute` is true.
    """

    def negate_summands(summands: list[Summand]) -> list[Summand]:
        return [replace(summand, scalar=-summand.scalar) for summand in summands]

    def split_node(node: Expr) -> list[Summand]:
        if not has_row_dim(node, row_dim):
            return [] if get_literal_value(node) == 0 else [Summand(scalar=node)]
        if not node.depends_on_parameters:
            return [Summand(weight=node)]
        if is_call_to(node, add, subtract) and not match_log1p_sum_exp(node):
            first, second = map(split_node, node.args)
            return first + (second if is_call_to(node, add) else negate_summands(second))
        if is_call_to(node, negate):
            return negate_summands(split_node(node.args[0]))
        if is_call_to(node, where) and not node.args[0].depends_on_parameters and has_row_dim(node.args[0], row_dim):
            condition, if_true, if_false = node.args
            branches = ((True, split_node(if_true)), (False, split_node(if_false)))
            return [
                Summand(case=((condition, is_true),)).multiply_by(summand)
                for is_true, summands in branches
                for summand in summands
            ]
        if is_call_to(node, multiply, divide):
            left, right = node.args[0], node.args[1] if is_call_to(node, multiply) else inv(node.args[1])
            has_constant_operand = not (left.depends_on_parameters and right.depends_on_parameters)
            if distribute or has_constant_operand:
                products = [first.multiply_by(second) for first in split_node(left) for second in split_node(right)]
                if len(products) <= _MAX_PRODUCTS or has_constant_operand:
                    return products
        return [Summand(factors=(node,))]

    return [summand for summand in split_node(expr) if summand.depends_on_parameters]


def match_log1p_sum_exp(node: Expr) -> list[Expr]:
    """Return the `logits` if `node` computes `log(1 + sum(exp(logits)))` with `log1p_exp`, or else an empty list.

    Each logit after the first extends the running `total` to `total + log1p_exp(logit - total)`.
    """
    if is_call_to(node, log1p_exp):
        return [node.args[0]]
    if is_call_to(node, add) and is_call_to(node.args[1], log1p_exp):
        total, difference = node.args[0], node.args[1].args[0]
        if is_call_to(difference, subtract) and difference.args[1] is total and (logits := match_log1p_sum_exp(total)):
            return [*logits, difference.args[0]]
    return []


def is_worth_splitting(summands: list[Summand]) -> bool:
    """Return whether one statement for all `summands` would need a loop over the rows that separate statements avoid.

    Stan needs a loop to branch between cases, or to add a density or a non-vectorized function to another summand.
    """
    calls = (factor for summand in summands for factor in summand.factors if isinstance(factor, CallExpr))
    needs_loop = any(call.function.is_summed or not call.function.is_vectorized for call in calls)
    return any(summand.case for summand in summands) or (needs_loop and len(summands) > 1)
