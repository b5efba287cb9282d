"""Reduces weighted sums of linear predictors over rows to dot products with sufficient statistics."""

from collections.abc import Container, Iterable

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import (
    Array,
    Data,
    Expr,
    Let,
    add,
    const,
    get_concrete_shape,
    get_literal_value,
    is_call_to,
    multiply,
    negate,
    subtract,
    sum_exprs,
)
from frmstan.ir.functions.arrays import dot, matmul, take
from frmstan.ir.traversal import derive_name
from frmstan.passes.analysis.row_sums import RowSum

_SECTION = "sufficient statistics"


def is_linear_sum(row_sum: RowSum) -> bool:
    """Return whether `row_sum` has constant weights, and a named vector, a sum or a lookup as its `values`."""
    values = row_sum.values
    return (
        len(values.shape) == 1
        and (isinstance(values, Let) or is_call_to(values, take, add, subtract))
        and get_literal_value(row_sum.scalar) is not None
        and row_sum.is_vectorized
    )


def reduce_linear_sums(row_sums: Iterable[RowSum], computed: Container[Expr]) -> Expr:
    """Return the total of `row_sums`, constants included, with the weights moved through every linear operation.

    Each of `row_sums` must satisfy `is_linear_sum`. The nodes in `computed` are available anyway and are not expanded.
    """
    statistics: dict[Expr, Array] = {}

    def propagate_weights(node: Expr, weights: Array) -> None:
        args = node.args
        if not node.depends_on_parameters:
            node, weights = const(1), weights * evaluate_constant(node)
        if not node.shape:
            statistics[node] = statistics.get(node, 0) + weights.sum()
        elif node in computed:
            statistics[node] = statistics.get(node, 0) + weights
        elif isinstance(node, Let) and not node.scope:
            propagate_weights(node.definition, weights)
        elif is_call_to(node, add, subtract, negate):
            if not is_call_to(node, negate):
                propagate_weights(args[0], weights)
            propagate_weights(args[-1], weights if is_call_to(node, add) else -weights)
        elif is_call_to(node, take) and not args[1].depends_on_parameters:
            level_count = get_concrete_shape(args[0])[0]
            propagate_weights(args[0], np.bincount(evaluate_constant(args[1]), weights, level_count).astype(float))
        elif is_call_to(node, matmul) and not args[0].depends_on_parameters:
            propagate_weights(args[1], weights @ evaluate_constant(args[0]))
        elif is_call_to(node, multiply) and not all(arg.depends_on_parameters for arg in args):
            column, coefficient = sorted(args, key=lambda arg: arg.depends_on_parameters)
            propagate_weights(coefficient, weights * evaluate_constant(column))
        else:
            statistics[node] = statistics.get(node, 0) + weights

    for row_sum in row_sums:
        weights = evaluate_constant(row_sum.scalar * row_sum.weight).astype(float)
        propagate_weights(row_sum.values, np.broadcast_to(weights, get_concrete_shape(row_sum.values)))
    return sum_exprs(_multiply_by_statistic(node, np.asarray(weights)) for node, weights in statistics.items())


def _multiply_by_statistic(node: Expr, weights: Array) -> Expr:
    """Declare `weights` as data, and return their dot product with the scalar or vector `node`."""
    name = derive_name(node) or "constant"
    comment = f"multiplies {name} in the log likelihood"
    statistic = Data(f"statistic_{name}", weights, shape=node.shape, comment=comment, section=_SECTION)
    return dot(statistic, node) if node.shape else statistic * node
