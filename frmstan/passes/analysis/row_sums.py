"""Converts between the statements of a likelihood and a flat list of weighted sums over rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from frmstan.ir.expr import CallExpr, Expr, add, const, get_literal_value, is_call_to, multiply, negate, subtract
from frmstan.ir.functions.arrays import dot, sum_elements
from frmstan.ir.traversal import walk_nodes
from frmstan.passes.analysis.summands import match_log1p_sum_exp


@dataclass(frozen=True)
class RowSum:
    """The number `scalar * sum(weight * values)`. `weight` is a data vector or the literal 1."""

    scalar: Expr
    weight: Expr
    values: Expr

    @property
    def is_vectorized(self) -> bool:
        """Whether Stan computes `values` as a vector, without a loop or a built-in density."""
        nodes = walk_nodes([self.values], lambda node: isinstance(node, CallExpr))
        calls = (node for node in nodes if isinstance(node, CallExpr) and node.depends_on_parameters)
        return all(call.function.is_vectorized and not call.function.is_summed for call in calls)

    def build_expr(self) -> Expr:
        """Return an expression whose elements add to this sum. It is a scalar if `is_vectorized`."""
        if not self.is_vectorized:
            return self.scalar * self.weight * self.values
        return self.scalar * (dot(self.weight, self.values) if self.weight.shape else sum_elements(self.values))


def split_row_sums(statement: Expr) -> list[RowSum]:
    """Return sums that add to the sum of the elements of `statement`, constants included."""

    def split_node(node: Expr, scalar: Expr, weight: Expr) -> Iterator[RowSum]:
        args = node.args
        if is_call_to(node, negate):
            yield from split_node(args[0], -scalar, weight)
        elif is_call_to(node, add, subtract) and args[0].shape == args[1].shape and not match_log1p_sum_exp(node):
            yield from split_node(args[0], scalar, weight)
            yield from split_node(args[1], scalar if is_call_to(node, add) else -scalar, weight)
        elif is_call_to(node, multiply) and not args[0].shape:
            yield from split_node(args[1], scalar * args[0], weight)
        elif is_call_to(node, multiply, dot) and len(args[0].shape) == 1 and _is_data_times_vector(*args):
            yield from split_node(args[1], scalar, weight * args[0])
        elif is_call_to(node, sum_elements):
            yield from split_node(args[0], scalar, weight)
        else:
            yield RowSum(scalar, weight, node)

    return list(split_node(statement, const(1), const(1)))


def _is_data_times_vector(left: Expr, right: Expr) -> bool:
    """Return whether `left` is data, and `right` has the same shape and depends on the parameters."""
    return not left.depends_on_parameters and right.depends_on_parameters and left.shape == right.shape


def join_row_sums(row_sums: Iterable[RowSum]) -> list[Expr]:
    """Return statements for `row_sums`: one scalar for those that are vectorized, and one for each of the others."""
    total: Expr = const(0)
    statements = []
    for row_sum in row_sums:
        if row_sum.is_vectorized:
            total += row_sum.build_expr()
        else:
            statements.append(row_sum.build_expr())
    return statements if get_literal_value(total) == 0 else [total, *statements]
