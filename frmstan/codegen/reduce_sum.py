"""Within-chain parallelism: selects the likelihood's sums over rows or row groups that run in `reduce_sum`.

The expressions must already be legalized. The slices are static, so the order of summation is deterministic.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from frmstan.codegen.partial_sum import PartialSumFunction, find_sliceable_args, is_reduction
from frmstan.ir.expr import (
    Data,
    Expr,
    Size,
    add,
    const,
    divide,
    get_concrete_shape,
    get_dim_size,
    is_call_to,
    multiply,
    negate,
    subtract,
    sum_exprs,
)
from frmstan.ir.model import Density
from frmstan.ir.traversal import walk_nodes
from frmstan.passes.cost import estimate_gradient_cost

_SLICES_PER_THREAD = 2
_THREADING_OVERHEAD = 3000  # the cost of starting and joining the threads, in additions
_MIN_SPEEDUP = 1.15  # estimated for two threads


def compute_grainsize(row_count: int, thread_count: int) -> int:
    """Return the maximum number of rows per slice when `thread_count` threads share `row_count` rows."""
    return max(1, math.ceil(row_count / (_SLICES_PER_THREAD * thread_count)))


def parallelize_likelihood(densities: Sequence[Density]) -> tuple[list[Density], dict[Data, int]]:
    """Return `densities` with `reduce_sum` calls where they lower the cost, and each call's grainsize and row count."""
    best_densities, parallel_cost = list(densities), 0.0
    grainsize_row_counts: dict[Data, int] = {}
    row_dims = [
        _get_summed_dim(term)
        for density in densities
        if density.role == "likelihood"
        for _, term in _iterate_weighted_terms(density.expr)
    ]
    for row_dim in sorted(dict.fromkeys(filter(None, row_dims)), key=lambda dim: -get_dim_size(dim)):
        other_densities, row_sums = _partition_densities(best_densities, row_dim)
        grainsize = Data(
            "grainsize" + row_dim.name.removeprefix("N"),
            np.asarray(1),
            kind="int",
            lower=1,
            comment=f"maximum slice size, out of {row_dim.name} rows",
            section="threads",
        )
        name_prefix = f"rows{len(grainsize_row_counts) + 1}" if grainsize_row_counts else "rows"
        partial_sum = PartialSumFunction(row_sums, row_dim, name_prefix)
        candidate = [
            *other_densities,
            replace(row_sums[0], expr=partial_sum.build_call(grainsize), comment="", scope=None),
        ]
        # Stan copies every parameter-dependent input for each slice. The estimates assume two threads.
        input_size = sum(
            math.prod(get_concrete_shape(expr)) for expr in partial_sum.inputs if expr.depends_on_parameters
        )
        copy_cost = 2 * _SLICES_PER_THREAD * input_size
        candidate_cost = parallel_cost + partial_sum.cost / 2 + copy_cost + _THREADING_OVERHEAD
        if _estimate_serial_cost(candidate) + candidate_cost < _estimate_serial_cost(best_densities) + parallel_cost:
            best_densities, parallel_cost = candidate, candidate_cost
            grainsize_row_counts[grainsize] = get_dim_size(row_dim)
    threaded_cost = _estimate_serial_cost(best_densities) + parallel_cost
    is_profitable = _estimate_serial_cost(densities) > _MIN_SPEEDUP * threaded_cost
    return (best_densities, grainsize_row_counts) if is_profitable else (list(densities), {})


def _estimate_serial_cost(densities: Sequence[Density]) -> float:
    """Estimate the gradient cost of `densities`, excluding the work inside `reduce_sum` calls."""
    return estimate_gradient_cost(density.expr for density in densities)


def _partition_densities(densities: Sequence[Density], row_dim: Size) -> tuple[list[Density], list[Density]]:
    """Return `densities` without the likelihood's sums over `row_dim`, and a density for each of those sums."""
    other_densities, row_sums = [], []
    for density in densities:
        terms = list(_iterate_weighted_terms(density.expr)) if density.role == "likelihood" else []
        row_terms = [weight * term for weight, term in terms if _get_summed_dim(term) is row_dim]
        other_terms = [weight * term for weight, term in terms if _get_summed_dim(term) is not row_dim]
        row_sums += [replace(density, expr=term) for term in row_terms]
        if not row_terms:
            other_densities.append(density)
        elif other_terms:
            other_densities.append(replace(density, expr=sum_exprs(other_terms)))
    return other_densities, row_sums


def _iterate_weighted_terms(expr: Expr, weight: Expr = const(1)) -> Iterator[tuple[Expr, Expr]]:  # noqa: B008 - immutable
    """Yield (weight, term) pairs whose products sum to `weight * expr`, with each reduction in `expr` as one term.

    A vector is a single term, which represents the sum of its elements.
    """
    if expr.shape or not _has_reduction(expr):
        yield weight, expr
    elif is_call_to(expr, add, subtract):
        yield from _iterate_weighted_terms(expr.args[0], weight)
        yield from _iterate_weighted_terms(expr.args[1], weight if is_call_to(expr, add) else -weight)
    elif is_call_to(expr, negate):
        yield from _iterate_weighted_terms(expr.args[0], -weight)
    elif is_call_to(expr, multiply, divide) and not _has_reduction(expr.args[1]):
        scaled_weight = weight * expr.args[1] if is_call_to(expr, multiply) else weight / expr.args[1]
        yield from _iterate_weighted_terms(expr.args[0], scaled_weight)
    elif is_call_to(expr, multiply) and not _has_reduction(expr.args[0]):
        yield from _iterate_weighted_terms(expr.args[1], weight * expr.args[0])
    else:
        yield weight, expr


def _has_reduction(expr: Expr) -> bool:
    """Return whether a reduction is reachable from the root of `expr` through arithmetic operators only."""
    nodes = walk_nodes([expr], lambda node: is_call_to(node, add, subtract, negate, multiply, divide))
    return any(map(is_reduction, nodes))


def _get_summed_dim(term: Expr) -> Size | None:
    """Return the dimension that `term` sums over, or None if it is not a sum that can be computed in slices."""
    vector = term.args[0] if is_reduction(term) else term
    row_dim = vector.shape[0] if vector.shape and term.depends_on_parameters else None
    return row_dim if isinstance(row_dim, Size) and find_sliceable_args(term, row_dim) else None
