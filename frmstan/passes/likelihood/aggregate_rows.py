"""Aggregates rows with equal predictors, and splits a likelihood into its cases so that no loop contains a branch.

A log density is a sum of summands, each a data column times a function of the parameters. For a group of rows in which
that function has the same value, it is evaluated once and multiplied by the column's sum. For an exponential family,
these sums are the sufficient statistics. If the function also depends on the response, only rows with equal responses
are aggregated, and the sum is their count.
"""

import math
from dataclasses import replace

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import (
    Array,
    CallExpr,
    Data,
    Expr,
    Size,
    const,
    get_dim_size,
    get_literal_value,
    is_call_to,
    subtract,
)
from frmstan.ir.functions.arrays import dot, sum_elements
from frmstan.ir.functions.elementwise import expm1, expm1_minus_x, square
from frmstan.ir.model import Density
from frmstan.ir.traversal import derive_name, expand_definitions, find_nodes
from frmstan.passes.analysis.row_dependence import has_row_dim
from frmstan.passes.analysis.row_partition import PartitionCache, RowPartition
from frmstan.passes.analysis.summands import Summand, is_worth_splitting, split_summands
from frmstan.passes.likelihood.logistic_terms import estimate_simplified_cost
from frmstan.passes.plan import Plan
from frmstan.passes.scopes import make_likelihood_scope

AGGREGATE_ROWS_KEY, SPLIT_CASES_KEY = "pool rows", "split cases"
_MIN_SPEEDUP = 1.1  # estimated, for aggregation to be the default
_AGGREGATION_DESCRIPTION = (
    "The log likelihood is expanded into terms. Rows with identical inputs to a term are aggregated, "
    "and constant terms are dropped."
)
_SPLIT_DESCRIPTION = "The log likelihood is expanded into terms, and the rows are partitioned by which terms apply."


def aggregate_rows(plan: Plan) -> Plan:
    """Aggregate the rows of each likelihood in `plan` if that is cheaper, or else split it into its cases."""
    for response in plan.model.responses:
        density, row_dim = response.likelihood, response.row_count
        aggregate_key = plan.make_choice_key(AGGREGATE_ROWS_KEY, response)
        split_key = plan.make_choice_key(SPLIT_CASES_KEY, response)
        if density not in plan.density_replacements:
            plan = plan.record_skipped_pass(aggregate_key, "there is no likelihood with independent observations")
        if not plan.has_original_density(density):
            continue
        log_likelihood = plan.substitute_parameters(density.expr)
        summands = split_summands(log_likelihood, row_dim, distribute=False)
        split_densities = None
        if is_worth_splitting(summands):
            split_densities = _build_densities(density, summands, PartitionCache(row_dim, is_aggregated=False))
        partition_cache = PartitionCache(row_dim, is_aggregated=True)
        expanded = split_summands(expand_definitions(log_likelihood, for_stan=True), row_dim, distribute=True)
        aggregated_densities = _build_densities(density, expanded, partition_cache)
        baseline_cost, aggregated_cost = (
            max(estimate_simplified_cost([statement.expr for statement in statements]), 1)
            for statements in (split_densities or [replace(density, expr=log_likelihood)], aggregated_densities)
        )
        speedup = baseline_cost / aggregated_cost
        group_count = max((len(partition.row_indices) for partition in partition_cache.partitions.values()), default=1)
        reason = (
            f"{get_dim_size(row_dim):,} rows form {group_count:,} groups, "
            f"and aggregating them multiplies the gradient cost by about {1 / speedup:.2g}"
        )
        decision = plan.make_decision(aggregate_key, (False, True), speedup > _MIN_SPEEDUP, reason)
        plan = plan.record_decision(decision, _AGGREGATION_DESCRIPTION)
        if decision.value:
            plan = plan.replace_density(
                density, *aggregated_densities, scope=make_likelihood_scope(response, _AGGREGATION_DESCRIPTION)
            )
        elif split_densities:
            reason = "the data determine which terms of the likelihood apply to each row"
            decision = plan.make_decision(split_key, (False, True), True, reason)
            plan = plan.record_decision(decision, _SPLIT_DESCRIPTION)
            if decision.value:
                plan = plan.replace_density(
                    density, *split_densities, scope=make_likelihood_scope(response, _SPLIT_DESCRIPTION)
                )
    return plan


def _build_densities(original: Density, summands: list[Summand], partition_cache: PartitionCache) -> list[Density]:
    """Rebuild `original` from its `summands`, with one statement per partition.

    A summand that is still a vector, such as a built-in density, gets a separate statement.
    """
    statements: dict[object, Expr] = {}
    for index, summand in enumerate(summands):
        if not len(partition_cache.get_case_rows(summand.case)) and _has_discrete_density(summand):
            continue  # the embedded engine cannot pass an empty integer array to a density
        partition, value = _sum_over_rows(summand, partition_cache)
        key = index if value.shape else partition
        statements[key] = statements.get(key, const(0)) + value
    return [replace(original, expr=value) for value in statements.values()]


def _has_discrete_density(summand: Summand) -> bool:
    """Return whether `summand` calls a built-in density of an integer outcome."""
    calls = find_nodes(CallExpr, *summand.factors)
    return any(call.function.is_summed and call.args[0].kind != "real" for call in calls)


def _sum_over_rows(summand: Summand, partition_cache: PartitionCache) -> tuple[RowPartition | None, Expr]:
    """Return the partition that `summand` is evaluated on, if any, and an expression whose elements add to its sum."""
    scalar, weight, factors = summand.scalar, summand.weight, summand.factors
    if not factors:
        return None, scalar * partition_cache.get_total_weight(weight, summand.case)
    for index, factor in enumerate(factors):
        if (
            partition_cache.is_aggregated
            and (operands := _match_deviance(factor, partition_cache.row_dim))
            and np.all(evaluate_constant(weight) >= 0)
        ):
            column, location = operands
            multiplier = math.prod(factors[:index] + factors[index + 1 :], start=const(1))
            partition = partition_cache.get_partition(location * multiplier, summand.case)
            return partition, scalar * _sum_deviances(partition, weight, factor, column, location, multiplier)
    product = math.prod(factors, start=const(1))
    partition = partition_cache.get_partition(product, summand.case)
    is_weighted = partition_cache.is_aggregated or bool(weight.shape)
    if any(isinstance(factor, CallExpr) and not factor.function.is_vectorized for factor in factors):
        # Incrementing the target inside the loop is twice as fast as filling a vector for a dot product.
        group_weights = partition.get_weight_sums(weight) if is_weighted else const(1)
        return partition, scalar * group_weights * partition.restrict_expr(product)
    if is_weighted:
        return partition, scalar * dot(partition.get_weight_sums(weight), partition.restrict_expr(product))
    restricted = partition.restrict_expr(product)
    return partition, restricted if get_literal_value(scalar) == 1 else scalar * sum_elements(restricted)


def _match_deviance(factor: Expr, row_dim: Size) -> tuple[Expr, Expr] | None:
    """Return the data `column` and the `location` if `factor` is a normal or gamma deviance of `column - location`."""
    if is_call_to(factor, square, expm1_minus_x) and is_call_to(factor.args[0], subtract):
        operands = factor.args[0].args
        column, location = (
            sorted(operands, key=lambda arg: arg.depends_on_parameters) if is_call_to(factor, square) else operands
        )
        if not column.depends_on_parameters and has_row_dim(column, row_dim):
            return column, location
    return None


def _sum_deviances(
    partition: RowPartition, weight: Expr, deviance: Expr, column: Expr, location: Expr, multiplier: Expr
) -> Expr:
    """Sum `weight * multiplier * deviance` over the rows of `partition`. `deviance` compares `column` with `location`.

    The sum is decomposed into deviances within and between groups, because raw sufficient statistics lose precision
    when the mean is large.
    """
    weights, values = evaluate_constant(weight), evaluate_constant(column)
    group_weights = partition.get_weight_sums(weight)

    def compute_means(values: Array) -> Array:
        return partition.sum_by_group(weights * values) / np.where(group_weights.value > 0, group_weights.value, 1)

    def subtract_means(means: Array) -> Array:
        return values - np.append(means, 0)[partition.group_codes]

    is_normal = is_call_to(deviance, square)
    with np.errstate(all="ignore"):
        means = compute_means(values)
        if not is_normal:  # `column` is the log response, and a group's center is the log of its mean response
            means += np.log1p(compute_means(np.expm1(subtract_means(means))))
        residuals = subtract_means(means)
        within = partition.sum_by_group(weights * (residuals**2 if is_normal else np.expm1(residuals) - residuals))
    prefixes = ("mean", "sum_squares") if is_normal else ("center", "deviance")
    mean_name, sum_name = (f"{prefix}_{derive_name(column)}" for prefix in prefixes)
    mean_comment = f"{prefixes[0]} of {derive_name(column)} in each group"
    sum_comment = f"{'sum of squares' if is_normal else 'deviance'} of {derive_name(column)} within groups"
    difference = partition.make_data(mean_name, means, mean_comment) - partition.restrict_expr(location)
    between = square(difference) if is_normal else expm1(difference) - difference
    if not multiplier.shape:
        return dot(group_weights, between) + Data(
            sum_name, within.sum(), comment=sum_comment, section=partition.section
        )
    return dot(
        partition.make_data(sum_name, within, sum_comment) + group_weights * between,
        partition.restrict_expr(multiplier),
    )
