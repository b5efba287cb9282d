"""Rewrites the logistic terms of a likelihood so that each row needs one `log1p_exp` per linear predictor.

`log_inv_logit(x)` and `log1m_inv_logit(x)` each cost more than `log1p_exp(x)`, and differ only by `x`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import CallExpr, Data, Expr, const, get_concrete_shape, get_literal_value, is_call_to, negate
from frmstan.ir.functions.elementwise import log1m_inv_logit, log1p_exp, log_inv_logit
from frmstan.ir.traversal import derive_name, rewrite_bottom_up
from frmstan.passes.analysis.row_sums import RowSum, join_row_sums, split_row_sums
from frmstan.passes.cost import estimate_gradient_cost, is_significant_saving
from frmstan.passes.likelihood import glm_fusion
from frmstan.passes.likelihood.factor_exp import estimate_factored_cost
from frmstan.passes.plan import Plan
from frmstan.passes.scopes import make_likelihood_scope

CHOICE_KEY = "merge logistic terms"
_BUILTIN_DENSITIES = ("bernoulli_logit_lpmf", "binomial_logit_lpmf")
_DESCRIPTION = "The likelihood uses log_inv_logit(x) = x - log1p_exp(x) and log1m_inv_logit(x) = -log1p_exp(x)."


def merge_logistic_terms(plan: Plan) -> Plan:
    """Rewrite the logistic terms of each likelihood in `plan` with `log1p_exp`, if that is cheaper."""
    for response in plan.model.responses:
        densities = plan.density_replacements.get(response.likelihood, ())
        statements = [density.expr for density in densities if density.role == "likelihood"]
        if not (merged := _merge_statements(statements)):
            continue
        original_cost = estimate_factored_cost(statements)
        merged_cost = estimate_factored_cost(merged)
        reason = f"merging multiplies the gradient cost by about {merged_cost / max(original_cost, 1):.2g}"
        is_profitable = is_significant_saving(original_cost, merged_cost)
        if not is_profitable:
            reason = "the saving per gradient would be negligible"
        elif glm_fusion.CHOICE_KEY in plan.fixed_choices:
            is_profitable, reason = False, f"the choice '{glm_fusion.CHOICE_KEY}' needs the built-in density"
        decision = plan.make_decision(plan.make_choice_key(CHOICE_KEY, response), (False, True), is_profitable, reason)
        plan = plan.record_decision(decision, _DESCRIPTION)
        if decision.value:
            scope = make_likelihood_scope(response, _DESCRIPTION, densities)
            plan = plan.replace_density(
                response.likelihood,
                *(density for density in densities if density.role != "likelihood"),
                *(replace(response.likelihood, expr=statement, scope=scope) for statement in merged),
            )
    return plan


def estimate_simplified_cost(statements: Sequence[Expr]) -> float:
    """Estimate the gradient cost of the likelihood `statements` after this pass and `factor_exponentials`."""
    cost = estimate_gradient_cost(statements)
    if not is_significant_saving(cost, 0):
        return cost
    cost, merged = estimate_factored_cost(statements), _merge_statements(statements)
    merged_cost = estimate_factored_cost(merged) if merged else cost
    return merged_cost if is_significant_saving(cost, merged_cost) else cost


def _merge_statements(statements: Sequence[Expr]) -> list[Expr]:
    """Return `statements` with their logistic terms merged, up to a constant, or an empty list if they have none."""
    row_sums: list[RowSum] = []
    unchanged = []
    for statement in statements:
        rewritten = rewrite_bottom_up(statement, _replace_log_logistic)
        original_sums = split_row_sums(rewritten)
        expanded_sums = [term for row_sum in original_sums for term in _expand_builtin_density(row_sum)]
        if rewritten is statement and expanded_sums == original_sums:
            unchanged.append(statement)
        else:
            row_sums += expanded_sums
    if not row_sums:
        return []
    all_values = {row_sum.values for row_sum in row_sums if get_literal_value(row_sum.scalar) is not None}
    reflected = [term for row_sum in row_sums for term in _reflect_log1p_exp(row_sum, all_values)]
    return [*join_row_sums(_collect_like_terms(reflected)), *unchanged]


def _replace_log_logistic(node: Expr) -> Expr:
    """Return `node` in terms of `log1p_exp` if it is a vector of log logistic probabilities, and otherwise `node`."""
    if node.shape and node.depends_on_parameters and is_call_to(node, log_inv_logit, log1m_inv_logit):
        return -log1p_exp(-node.args[0] if is_call_to(node, log_inv_logit) else node.args[0])
    return node


def _expand_builtin_density(row_sum: RowSum) -> Iterator[RowSum]:
    """Yield the terms of `row_sum`, without the binomial coefficient if it is a Bernoulli or binomial logit density."""
    density, scalar = row_sum.values, row_sum.scalar
    if isinstance(density, CallExpr) and density.function.name in _BUILTIN_DENSITIES:
        successes, *trials, logit = density.args
        has_constant_weights = not any(arg.depends_on_parameters for arg in (scalar, successes, *trials))
        if logit.shape and has_constant_weights and all(arg.shape for arg in (successes, *trials)):
            yield RowSum(scalar, row_sum.weight * successes, logit)
            yield RowSum(-scalar, row_sum.weight * (trials[0] if trials else 1), log1p_exp(logit))
            return
    yield row_sum


def _reflect_log1p_exp(row_sum: RowSum, all_values: set[Expr]) -> Iterator[RowSum]:
    """Yield `row_sum`, with `log1p_exp(-x)` as `log1p_exp(x) - x` if `log1p_exp(x)` is among `all_values`.

    A `scalar` that is a parameter could amplify the rounding error of that difference without bound, so it is excluded.
    """
    values = row_sum.values
    if is_call_to(values, log1p_exp) and is_call_to(values.args[0], negate):
        logit = -values.args[0]
        if log1p_exp(logit) in all_values and get_literal_value(row_sum.scalar) is not None:
            yield RowSum(-row_sum.scalar, row_sum.weight, logit)
            yield replace(row_sum, values=log1p_exp(logit))
            return
    yield row_sum


def _collect_like_terms(row_sums: Sequence[RowSum]) -> Iterator[RowSum]:
    """Yield one sum for the `row_sums` that have the same `scalar` and `values`, with a real vector as its weight."""
    weights: dict[tuple[Expr, Expr], Expr] = {}
    for row_sum in row_sums:
        if row_sum.values.shape and row_sum.is_vectorized:
            key = (row_sum.scalar, row_sum.values)
            weights[key] = weights.get(key, const(0)) + row_sum.weight
        else:
            yield row_sum
    for (scalar, values), weight in weights.items():
        if not weight.shape:
            yield RowSum(scalar * weight, const(1), values)
            continue
        if not isinstance(weight, Data) or weight.kind != "real":
            name = derive_name(values)
            weight_values = np.broadcast_to(evaluate_constant(weight), get_concrete_shape(values)).astype(float)
            comment = f"multiplies {name} in the log likelihood"
            weight = Data(f"weight_{name}", weight_values, shape=values.shape, comment=comment, section="likelihood")
        yield RowSum(scalar, weight, values)
