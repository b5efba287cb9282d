"""Samples the other terms of a binary model's predictor on the marginal (population-averaged) scale.

With few observations per level, the data determine mainly `x / sqrt(sd^2 + width^2)`, where `x` is the sum of the other
terms, `sd` belongs to the varying intercept, and `width` to the link's distribution function. All coefficients and
other effects therefore grow with `sd`. Here the earlier passes' maps give them at the working model's `sd`, and they
are then multiplied by the ratio of that root to its value there.
"""

import math
from dataclasses import replace

import numpy as np

from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Data, Expr, Let, Parameter, as_expr, get_concrete_shape, let, sum_exprs
from frmstan.ir.functions.elementwise import log, sqrt, square
from frmstan.ir.model import Density, GroupBlock, GroupEffectTerm, Response
from frmstan.ir.traversal import derive_name, has_any_node, replace_args, substitute_all, walk_nodes
from frmstan.passes.analysis.linear_structure import find_unbounded_terms
from frmstan.passes.plan import Plan
from frmstan.passes.working_model.level_likelihood import LevelLikelihoods
from frmstan.passes.working_model.result import WorkingModel, get_sds

CHOICE_KEY = "marginal scale"
_DESCRIPTION = (
    "The other terms of the linear predictor are sampled on the marginal scale, and multiplied by a factor that grows "
    "with the sd of {}. Their priors apply on the original scale."
)
_LOG_STEP = 0.1
_MAX_PRIOR_INFORMATION = 0.05  # about the log of a common factor, per level; the likelihood has about as much


def sample_on_marginal_scale(
    plan: Plan, fit: WorkingModel, set_index: int, response: Response, levels: LevelLikelihoods
) -> Plan:
    """Make the other terms of the mean of `response` proportional to the marginal sd of block set `set_index`."""
    key, block_set = plan.make_choice_key(CHOICE_KEY, response), fit.block_sets[set_index]
    predictor = response.predictors["mu"]
    population_terms = find_unbounded_terms(predictor)
    other_terms = [term for term in predictor.terms if term not in (*population_terms, *block_set.get_terms(predictor))]
    coefficients = [term.coefficient for term in population_terms if isinstance(term.coefficient, Parameter)]
    blocks = list(dict.fromkeys(term.block for term in other_terms if isinstance(term, GroupEffectTerm)))
    if not coefficients or not all(isinstance(term, GroupEffectTerm) for term in other_terms):
        return plan.record_skipped_pass(key, "it needs a predictor with only unbounded coefficients and random effects")
    scaled = {*coefficients, *(block.effects for block in blocks), *(get_sds(block.scale) for block in blocks)}
    earlier_blocks = {block for other in fit.block_sets[:set_index] for block in other.blocks}
    is_scalable = all(block in earlier_blocks and _has_sampled_sds(plan, block) for block in blocks)
    if not is_scalable or has_any_node(block_set.blocks[0].scale, scaled):
        return plan.record_skipped_pass(key, "another random-effect term cannot be rescaled")
    densities = [
        density
        for density in plan.model.densities
        if has_any_node(density.expr, scaled) and not any(density is block.density for block in blocks)
    ]
    if not all(map(plan.has_original_density, densities)):
        return plan.record_skipped_pass(key, "another pass has rewritten a density of these terms")
    is_prior_weak = _compute_prior_information(fit, coefficients, densities) < _MAX_PRIOR_INFORMATION * len(
        levels.width
    )
    reason = "the coefficients grow with the sd" if is_prior_weak else "the priors fix the scale of the coefficients"
    decision = plan.make_decision(key, (False, True), is_prior_weak, reason)
    if decision.value:
        factor = _build_scale_factor(fit, set_index, levels)
        plan = _scale_parameters(plan, factor, coefficients, blocks, densities)
    return plan.record_decision(decision, _DESCRIPTION.format(block_set.label))


def _has_sampled_sds(plan: Plan, block: GroupBlock) -> bool:
    """Return whether the scale of `block` is proportional to positive sds that `plan` samples."""
    sds = get_sds(block.scale)
    return isinstance(sds, Parameter) and sds.constraint == POSITIVE and sds in plan.parameters


def _compute_prior_information(fit: WorkingModel, coefficients: list[Parameter], densities: list[Density]) -> float:
    """Return the curvature of the priors in `densities` in the log of a factor that multiplies all `coefficients`."""
    estimates, factors = fit.collect_estimates(), 1 + _LOG_STEP * np.array([-1, 0, 1])
    estimates |= {parameter: np.multiply.outer(factors, estimates[parameter][0]) for parameter in coefficients}
    priors = [prior.expr for prior in densities if prior.role == "prior" and has_any_node(prior.expr, coefficients)]
    second_differences = (np.diff(value, 2, axis=0).sum() for value in Evaluator(estimates).evaluate_all(*priors))
    return -float(sum(second_differences)) / _LOG_STEP**2


def _build_scale_factor(fit: WorkingModel, set_index: int, levels: LevelLikelihoods) -> Expr:
    """Return the marginal sd of block set `set_index`, relative to its value in `fit`."""
    block_set, widths = fit.block_sets[set_index], levels.width[levels.direction != 0]
    section, variance = block_set.label, np.mean(widths**2) if len(widths) else 1.0
    link_variance, reference_variance = (
        Data(block_set.make_name(name), np.asarray(value), lower=0, comment=comment, section=section)
        for name, value, comment in (
            ("link_variance", variance, "mean squared width of the levels' likelihoods"),
            ("reference_variance", variance + fit.variances[set_index][0], "that plus the approximate squared sd"),
        )
    )
    factor = sqrt((square(block_set.blocks[0].scale) + link_variance) / reference_variance)
    return let(block_set.make_name("scale_factor"), factor, "from the marginal to the conditional scale")


def _scale_parameters(
    plan: Plan, factor: Expr, coefficients: list[Parameter], blocks: list[GroupBlock], densities: list[Density]
) -> Plan:
    """Multiply the recovered `coefficients` and effects of `blocks` by `factor`, and rebuild the model's `densities`.

    The sds of `blocks` are still sampled, so the earlier maps receive them divided by `factor`. A block's density at
    the unscaled effects and sds equals its density at the scaled ones times their Jacobian, so it is not rebuilt.
    """
    effects = [block.effects for block in blocks]
    scaled, sds = [*coefficients, *effects], [get_sds(block.scale) for block in blocks]
    renamed = {
        parameter: replace(parameter, name=f"{parameter.name}_marginal")
        for parameter in scaled
        if parameter in plan.parameters
    }
    unscaled_symbols = {plan.recovery_map[parameter] for parameter in scaled}
    rewritten: dict[Expr, Expr] = dict(renamed.items())
    rewritten |= {sd: let(f"{derive_name(sd)}_marginal", sd / factor) for sd in sds}
    roots = [*(density.expr for density in plan.target_densities), *plan.recovery_map.values(), plan.log_jacobian]
    for node in walk_nodes(roots):
        if node not in rewritten:
            args = [rewritten[arg] for arg in node.args]
            if isinstance(node, Let) and node in unscaled_symbols:
                rewritten[node] = let(f"{node.name}_marginal", args[0], "", node.section, node.scope)
            else:
                rewritten[node] = replace_args(node, args)

    recovery_map = {key: value if key in sds else rewritten[value] for key, value in plan.recovery_map.items()}
    for parameter in scaled:
        value = factor * recovery_map[parameter]
        recovery_map[parameter] = let(parameter.name, value, parameter.comment, parameter.section)
    divided = {parameter: parameter / factor for parameter in (*scaled, *sds)}
    inverse_map = dict(zip(plan.inverse_map, substitute_all([*plan.inverse_map.values()], divided), strict=True))
    coefficient_count = sum(math.prod(get_concrete_shape(parameter)) for parameter in coefficients)
    effect_count = sum_exprs(as_expr(block.effects.shape[0]) * len(block.coefficients) for block in blocks)
    plan = replace(
        plan.rewrite_target(rewritten.__getitem__),
        parameters=tuple(renamed.get(parameter, parameter) for parameter in plan.parameters),
        recovery_map=recovery_map,
        inverse_map=inverse_map | {new: divided[old] for old, new in renamed.items()},
        log_jacobian=rewritten[plan.log_jacobian] + (coefficient_count + effect_count) * log(factor),
    )
    for density in densities:
        plan = plan.replace_density(density, density)
    return plan.add_density(Density("jacobian", coefficient_count * log(factor), "Jacobian of the marginal scale"))
