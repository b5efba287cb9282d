"""Merges a predictor's data columns into one matrix. In Stan, one matrix product is faster than a sum of vectors."""

from collections.abc import Mapping
from functools import cache

from frmstan.ir.expr import Data, Expr, Let, Size, const, get_concrete_shape, is_call_to, multiply, sum_exprs
from frmstan.ir.functions.arrays import matmul
from frmstan.ir.traversal import DESIGN_COMMENT_PREFIX, describe_columns, replace_args, rewrite_bottom_up
from frmstan.passes.analysis.linear_structure import concatenate_coefficients, flatten_sum, stack_columns
from frmstan.passes.plan import Plan

type LinearAddends = Mapping[Expr, tuple[Expr, Expr]]  # addend -> (its data columns, their coefficients)


def merge_design_columns(plan: Plan) -> Plan:
    """Rewrite the linear addends of each predictor in `plan` as one matrix-vector product."""
    merge_cached = cache(_merge_predictor_columns)  # densities that share a predictor must share its matrix
    return plan.rewrite_target(lambda expr: rewrite_bottom_up(expr, merge_cached))


def _merge_predictor_columns(node: Expr) -> Expr:
    """Merge the linear addends and intercepts of `node` if it is a named sum. Return any other `node` unchanged."""
    if not (
        isinstance(node, Let)
        and node.depends_on_parameters
        and len(node.shape) == 1
        and isinstance(node.shape[0], Size)
    ):
        return node
    addends = flatten_sum(node.definition)
    linear_addends = find_linear_addends(addends)
    # An intercept and one column are cheap, and more readable unmerged.
    if sum(get_concrete_shape(design)[1] if design.shape[1:] else 1 for design, _ in linear_addends.values()) < 2:
        return node
    intercepts = {
        addend: (const(1), addend)
        for addend in addends
        if addend.depends_on_parameters and not addend.shape and addends.count(addend) == 1
    }
    if len(linear_addends := {**intercepts, **linear_addends}) < 2:
        return node
    other_addends = [addend for addend in addends if addend not in linear_addends]
    return replace_args(node, [sum_exprs([matmul(*build_matmul_operands(linear_addends, node)), *other_addends])])


def find_linear_addends(addends: list[Expr]) -> LinearAddends:
    """Return the `addends` that are data columns times coefficients, except any that occur more than once."""
    linear_addends = {}
    for addend in (addend for addend in addends if addends.count(addend) == 1):
        if (
            is_call_to(addend, matmul)
            and not addend.args[0].depends_on_parameters
            and isinstance(addend.args[1].shape[0], int)
        ):
            linear_addends[addend] = addend.args[0], addend.args[1]
        elif (
            is_call_to(addend, multiply)
            and not addend.args[0].shape
            and addend.args[1].shape
            and not addend.args[1].depends_on_parameters
        ):
            linear_addends[addend] = addend.args[1], addend.args[0]
    return linear_addends


def build_matmul_operands(linear_addends: LinearAddends, like: Expr) -> tuple[Expr, Expr]:
    """Return a matrix and a vector whose product is the sum of `linear_addends`. The matrix has the rows of `like`."""
    designs, coefficients = zip(*linear_addends.values(), strict=True)
    if len(designs) == 1 and len(designs[0].shape) == 2:
        return designs[0], concatenate_coefficients(coefficients)
    values = stack_columns(designs, get_concrete_shape(like)[0])
    comment = DESIGN_COMMENT_PREFIX + describe_columns(designs)
    shape, section = (like.shape[0], values.shape[1]), getattr(designs[-1], "section", "")
    return Data("X", values, shape=shape, comment=comment, section=section), concatenate_coefficients(coefficients)
