"""Sums the terms of a linear predictor on the distinct values of their inputs, and looks each sum up once per row.

For example, `a + r_school[school] + r_class[class]` becomes `(a + r_school[school_of_class] + r_class)[class]`.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from frmstan.ir.expr import Array, Data, Expr, Let, Size, get_dim_size, is_call_to, let, multiply, sum_exprs
from frmstan.ir.functions.arrays import matmul, take, take_constant
from frmstan.ir.traversal import replace_args, rewrite_bottom_up, walk_nodes
from frmstan.passes.analysis.linear_structure import flatten_sum
from frmstan.passes.analysis.row_dependence import RowSubset, find_row_inputs, has_row_dim
from frmstan.passes.analysis.row_partition import PartitionCache
from frmstan.passes.analysis.term_clusters import TermCluster, cluster_terms
from frmstan.passes.cost import estimate_gradient_cost
from frmstan.passes.likelihood import glm_fusion
from frmstan.passes.likelihood.logistic_terms import estimate_simplified_cost
from frmstan.passes.likelihood.merge_columns import merge_design_columns
from frmstan.passes.plan import Plan

CHOICE_KEY = "partial predictors"
_MIN_ROWS = 300  # by default, shorter predictors are not analyzed
_MIN_SAVING = 2000  # in additions per gradient
_MIN_SPEEDUP = 1.02
_MIN_SAVING_PER_ROW = 0.2  # of one partial predictor, per row of the full predictor
_COLUMN_COST = 0.5  # per row, of one column in a matrix product
_PRODUCT_COST = 1.5  # per row, of a matrix product apart from its columns
_DESCRIPTION = "Terms of a linear predictor are summed on the distinct values of their inputs, and then looked up."


class _Term(NamedTuple):
    """An `addend` of a predictor, or the part of a matrix product `addend` for the column `column_index`."""

    addend: Expr
    column_index: int | None = None


def split_partial_predictors(plan: Plan) -> Plan:
    """Rewrite each linear predictor in `plan` as a sum of lookups in partial predictors, if that is cheaper.

    The choice is recorded only if the rewrite is profitable or the user has fixed it.
    """
    is_fixed = CHOICE_KEY in plan.fixed_choices
    if not is_fixed and glm_fusion.CHOICE_KEY in plan.fixed_choices:
        return plan  # that choice exists only while the predictor has its design matrix
    rewrite_node = cache(partial(_rewrite_predictor, min_row_count=1 if is_fixed else _MIN_ROWS))
    rewritten = plan.rewrite_target(lambda expr: rewrite_bottom_up(expr, rewrite_node))
    reason = ""
    if not is_fixed:
        if _get_target_exprs(rewritten) == _get_target_exprs(plan):
            return plan
        original_cost, cost = (
            estimate_simplified_cost(_get_target_exprs(merge_design_columns(candidate)))
            for candidate in (plan, rewritten)
        )
        if original_cost < max(cost + _MIN_SAVING, cost * _MIN_SPEEDUP):
            return plan
        reason = f"summing terms on distinct values multiplies the gradient cost by about {cost / original_cost:.2g}"
    decision = plan.make_decision(CHOICE_KEY, (False, True), True, reason)
    return (rewritten if decision.value else plan).record_decision(decision, _DESCRIPTION)


def _get_target_exprs(plan: Plan) -> list[Expr]:
    return [density.expr for density in plan.target_densities]


def _rewrite_predictor(node: Expr, min_row_count: int) -> Expr:
    """Rewrite `node` if it is a named vector with at least `min_row_count` rows. Return any other `node` unchanged."""
    if not (isinstance(node, Let) and node.depends_on_parameters and len(node.shape) == 1):
        return node
    row_dim = node.shape[0]
    if not isinstance(row_dim, Size) or get_dim_size(row_dim) < min_row_count:
        return node
    min_saving = _MIN_SAVING_PER_ROW * get_dim_size(row_dim)
    return replace_args(node, [_rewrite_sum(node.definition, row_dim, f"{node.name}_part", min_saving)])


def _rewrite_sum(total: Expr, row_dim: Size, name_prefix: str, min_saving: float) -> Expr:
    """Return `total` with a lookup for each cluster of its terms that saves more than `min_saving`.

    Each partial predictor is rewritten in turn. Its name is `name_prefix` and a number.
    """
    terms = list(_split_terms(total))
    if len(terms) < 2:
        return total
    lookups: list[Expr] = []
    clusters = _select_clusters(terms, row_dim, min_saving)
    for number, cluster in enumerate(clusters, start=1):
        name = f"{name_prefix}{number}"
        first_rows = np.unique(cluster.level_codes, return_index=True)[1]
        levels = RowSubset(row_dim, first_rows, name, f"distinct inputs of {name}")
        addends = _join_terms([terms[index] for index in cluster.term_indices])
        level_sum = sum_exprs(map(levels.restrict_expr, addends))
        partial_predictor = let(name, _rewrite_sum(level_sum, levels.subset_dim, f"{name}_", min_saving))
        level_index = Data(
            f"index_{name}",
            cluster.level_codes.astype(int),
            shape=(row_dim,),
            kind="index",
            upper=levels.subset_dim,
            comment=f"element of {name} for each row",
            section=levels.section,
        )
        lookups.append(take(partial_predictor, level_index))
    clustered_indices = {index for cluster in clusters for index in cluster.term_indices}
    remaining_terms = [term for index, term in enumerate(terms) if index not in clustered_indices]
    return sum_exprs([*_join_terms(remaining_terms), *lookups]) if lookups else total


def _split_terms(total: Expr) -> Iterator[_Term]:
    """Yield the addends of `total`, with one term for each column of a design matrix that occurs once."""
    addends = flatten_sum(total)
    for addend in addends:
        is_product = is_call_to(addend, matmul) and isinstance(addend.args[0], Data) and addends.count(addend) == 1
        if is_product and isinstance(column_count := addend.args[0].shape[1], int):
            yield from (_Term(addend, index) for index in range(column_count))
        else:
            yield _Term(addend)


def _join_terms(terms: Sequence[_Term]) -> list[Expr]:
    """Return addends whose sum is that of `terms`, with one matrix product for the columns of each design matrix."""
    addends = []
    columns_by_product: dict[Expr, list[int]] = {}
    for addend, column_index in terms:
        if column_index is None:
            addends.append(addend)
        else:
            columns_by_product.setdefault(addend, []).append(column_index)
    return [*(_select_columns(product, columns) for product, columns in columns_by_product.items()), *addends]


def _select_columns(product: Expr, columns: list[int]) -> Expr:
    """Return the part of the matrix-vector `product` that belongs to `columns`."""
    design, coefficients = product.args
    assert isinstance(design, Data)
    if len(columns) == design.shape[1]:
        return product
    comment = f"columns {', '.join(str(index + 1) for index in columns)} of the {design.comment}"
    shape = (design.shape[0], len(columns))
    selected = Data(design.name, design.value[:, columns], shape=shape, comment=comment, section=design.section)
    return matmul(selected, take_constant(coefficients, columns))


def _select_clusters(terms: Sequence[_Term], row_dim: Size, min_saving: float) -> list[TermCluster]:
    """Return the clusters of `terms` for which a lookup saves more than `min_saving`."""
    row_count, partition_cache = get_dim_size(row_dim), PartitionCache(row_dim, is_aggregated=True)
    singletons = [
        TermCluster.from_term(index, _compute_level_codes(term, partition_cache), _estimate_row_cost(term, row_dim))
        for index, term in enumerate(terms)
    ]
    clusters = cluster_terms(singletons, row_count)
    column_indices = {index for index, term in enumerate(terms) if _is_design_column(term)}

    def estimate_saving(cluster: TermCluster) -> float:
        # The cluster that has all the columns also saves the matrix product itself.
        has_all_columns = bool(column_indices) and column_indices.issubset(cluster.term_indices)
        row_cost = cluster.row_cost + _PRODUCT_COST * has_all_columns
        return row_cost * row_count - cluster.estimate_lookup_cost(row_count)

    return [
        cluster
        for cluster in clusters
        if estimate_saving(cluster) > min_saving and any(terms[index].addend.shape for index in cluster.term_indices)
    ]


def _compute_level_codes(term: _Term, partition_cache: PartitionCache) -> Array:
    """Return a code for each row, such that `term` has the same value in rows with the same code."""
    addend, row_dim = term.addend, partition_cache.row_dim
    if term.column_index is not None:
        design = addend.args[0]
        assert isinstance(design, Data)
        codes = pd.factorize(design.value[:, term.column_index], use_na_sentinel=False)[0]
    elif addend.shape and not has_row_dim(addend, row_dim):
        codes = np.arange(get_dim_size(row_dim))
    else:
        codes = partition_cache.compute_group_codes(frozenset(find_row_inputs(addend, row_dim)))
    return np.asarray(codes, dtype=np.int32)


def _is_design_column(term: _Term) -> bool:
    """Return whether `term` is an intercept, or a coefficient times a data column."""
    addend = term.addend
    is_slope = is_call_to(addend, multiply) and not addend.args[0].shape and not addend.args[1].depends_on_parameters
    return term.column_index is not None or not addend.shape or is_slope


def _estimate_row_cost(term: _Term, row_dim: Size) -> float:
    """Estimate the cost of computing `term` for one row of `row_dim` and adding it to the predictor."""
    if _is_design_column(term):
        return _COLUMN_COST
    nodes = walk_nodes([term.addend], lambda node: has_row_dim(node, row_dim))
    shared_nodes = frozenset(node for node in nodes if not has_row_dim(node, row_dim))
    return 1 + estimate_gradient_cost([term.addend], shared_nodes) / get_dim_size(row_dim)
