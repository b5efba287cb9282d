"""Chooses the parameterization of each block of group effects: centered, non-centered, partial or marginalized."""

from dataclasses import replace

from frmstan.errors import FrmstanError, format_names
from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Parameter
from frmstan.ir.functions.arrays import matmul, matrix_inverse, transpose
from frmstan.ir.model import Density, GroupBlock, ModelIR, Response
from frmstan.passes.analysis.linear_structure import (
    MAX_UNROLLED_COEFFICIENTS,
    GroupBlockSet,
    build_block_sets,
    is_linear_block,
)
from frmstan.passes.analysis.standardization import apply_scale, build_scale_log_jacobian
from frmstan.passes.marginalize.group_effects import find_conjugate_likelihood, marginalize_group_effects
from frmstan.passes.marginalize.location_scale import LOCATION_SCALE_DESCRIPTION, LocationScaleBlocks
from frmstan.passes.marginalize.nested_factors import NestedFactors
from frmstan.passes.plan import CENTERED, MARGINALIZATION_DESCRIPTION, NON_CENTERED, PARTIALLY_CENTERED, Decision, Plan
from frmstan.passes.reparameterize.block_set_centering import (
    center_with_level_information,
    center_with_mean_information,
    shift_by_conditional_mean,
)
from frmstan.passes.reparameterize.joint_centering import find_joint_sets
from frmstan.passes.reparameterize.skew_centering import SKEW_CENTERED, SKEW_CENTERING_DESCRIPTION, find_skew_centering
from frmstan.passes.working_model.correlated_residuals import has_unreliable_information
from frmstan.passes.working_model.fit import NO_WORKING_MODEL_REASON, fit_working_model

CENTERED_TOTALS, MARGINALIZED = "centred totals", "integrated out"
_DESCRIPTIONS = {
    PARTIALLY_CENTERED: (
        "{} is partially centered: each level is standardized by its approximate mean and sd, conditional on "
        "the other parameters. The centering weights are data and do not affect the posterior."
    ),
    CENTERED_TOTALS: (
        "{} is shifted by its approximate mean given the other parameters, which does not affect the posterior."
    ),
    MARGINALIZED: MARGINALIZATION_DESCRIPTION,
    SKEW_CENTERED: SKEW_CENTERING_DESCRIPTION,
}
_MIN_RELIABILITY = 0.1  # below this value of 1 - shrinkage, the default is the non-centered form


def parameterize_group_blocks(plan: Plan) -> Plan:
    """Choose and apply a parameterization for every `GroupBlock` in the model of `plan`."""
    model = plan.model
    block_sets = build_block_sets(model, (block for block in model.blocks if is_linear_block(model, block)))
    for set_index, block_set in [*enumerate(block_sets)][len(find_joint_sets(plan)) :]:
        if block_set.blocks[0].effects not in plan.parameters:  # an earlier pass has marginalized it
            continue
        responses = _find_responses(model, block_set)
        later_sets = [other for other in block_sets[set_index + 1 :] if responses & _find_responses(model, other)]
        if len(later_sets) == 1:
            plan = _marginalize_nested_sets(plan, block_set, later_sets[0])
        if not any(decision.key == block_set.blocks[0].term_label for decision in plan.decisions):
            plan = _parameterize_block_set(plan, block_set, set_index, not later_sets)
    for block in model.blocks:
        if not any(block in block_set.blocks for block_set in block_sets):
            suffix = ", or user code reads them" if plan.model.user_effects.addition else ""
            plan = _apply_basic_form(plan, block, f"its effects do not enter the model linearly{suffix}")
    return plan


def _find_responses(model: ModelIR, block_set: GroupBlockSet) -> set[Response]:
    """Return the responses of `model` whose predictors contain `block_set`."""
    return {response for response in model.responses if any(map(block_set.get_terms, response.predictors.values()))}


def _marginalize_nested_sets(plan: Plan, outer: GroupBlockSet, inner: GroupBlockSet) -> Plan:
    """Marginalize `outer` and `inner` if they are nested and `plan` permits it. Otherwise return `plan` unchanged."""
    keys = [block.term_label for block in (*outer.blocks, *inner.blocks)]
    if not plan.is_optimized or any(plan.fixed_choices.get(key, MARGINALIZED) != MARGINALIZED for key in keys):
        return plan
    is_required = any(block.term_label in plan.fixed_choices for block in outer.blocks)
    if (nested := NestedFactors.find(plan, outer, inner, is_required)) is None:
        return plan
    for block_set in (outer, inner):
        plan = _record_form(plan, block_set, MARGINALIZED, "the likelihood is normal, and the factors are nested")
    return nested.marginalize_effects(plan)


def _parameterize_block_set(plan: Plan, block_set: GroupBlockSet, set_index: int, is_last: bool) -> Plan:
    """Choose and apply one parameterization for `block_set`, which has index `set_index` in the working model.

    `is_last` is true if no later set shares a response with it. Only then can it be marginalized, because later sets
    are centered conditionally on earlier ones.
    """
    fixed_keys = [block.term_label for block in block_set.blocks if block.term_label in plan.fixed_choices]
    fixed_forms = [plan.fixed_choices[key] for key in fixed_keys]
    if not plan.is_optimized or {CENTERED, NON_CENTERED} & set(fixed_forms):
        reason = "the parameterization of another term with the same grouping factor is fixed"
        return _apply_basic_forms(plan, block_set, reason)
    if len(set(fixed_forms)) > 1:
        raise FrmstanError(
            f"The terms {block_set.label} must have the same parameterization, but rewrite sets "
            f"{format_names(fixed_forms)}. Choose one value for all of them."
        )
    likelihood = find_conjugate_likelihood(plan, block_set) if is_last else None
    if likelihood and set(fixed_forms) <= {MARGINALIZED}:
        reason = "the likelihood is normal, and no other grouping factor has more levels"
        plan = _record_form(plan, block_set, MARGINALIZED, reason)
        return marginalize_group_effects(plan, likelihood, block_set)
    if (fit := fit_working_model(plan.model)) is None:
        return _apply_basic_forms(plan, block_set, NO_WORKING_MODEL_REASON)
    split = LocationScaleBlocks.find(plan, block_set) if is_last else None
    if split and (MARGINALIZED in fixed_forms or (not fixed_forms and split.is_profitable(plan))):
        reason = "the likelihood is normal, and sigma is constant within each level"
        plan = _record_form(plan, block_set, MARGINALIZED, reason, LOCATION_SCALE_DESCRIPTION)
        return split.marginalize_mean_effects(plan, fit, set_index)
    reliability = fit.compute_reliability(set_index)
    is_centered_only = any(block.centered_only_reason for block in block_set.blocks)
    if not fixed_forms and not is_centered_only and has_unreliable_information(plan.model, block_set):
        return _apply_basic_forms(plan, block_set, "the working model cannot estimate the residual correlation")
    reason = f"a level's observations have about {reliability:.0%} of the weight in its estimated effect"
    skew, default = find_skew_centering(plan, fit, set_index) if is_last else None, PARTIALLY_CENTERED
    if skew and skew.is_profitable:
        default, reason = SKEW_CENTERED, f"{skew.monotone_fraction:.0%} of the levels have only extreme responses"
    elif not fixed_forms and reliability < _MIN_RELIABILITY and not is_centered_only:
        return _apply_basic_forms(plan, block_set, reason)
    valid_forms = [CENTERED] if is_centered_only else [CENTERED, NON_CENTERED]
    valid_forms += [CENTERED_TOTALS, PARTIALLY_CENTERED]
    if likelihood or split:
        valid_forms.append(MARGINALIZED)
    if skew:
        valid_forms.append(SKEW_CENTERED)
    form = str(plan.make_decision(fixed_keys[0] if fixed_keys else "", valid_forms, default, reason).value)
    plan = _record_form(plan, block_set, form, reason)
    if skew and form == SKEW_CENTERED:
        return skew.apply_to_plan(plan)
    if form == CENTERED_TOTALS:
        return shift_by_conditional_mean(plan, fit, set_index)
    if len(block_set.coefficients) > MAX_UNROLLED_COEFFICIENTS:
        return center_with_mean_information(plan, fit, set_index)
    return center_with_level_information(plan, fit, set_index)


def _record_form(plan: Plan, block_set: GroupBlockSet, form: str, reason: str, description: str = "") -> Plan:
    """Record `form` and `reason` for each block of `block_set`. `description` replaces the default one of `form`."""
    for block in block_set.blocks:
        decision = plan.make_decision(block.term_label, (form,), form, reason)
        plan = plan.record_decision(decision, (description or _DESCRIPTIONS[form]).format(block_set.label))
    return plan


def _apply_basic_forms(plan: Plan, block_set: GroupBlockSet, reason: str) -> Plan:
    """Call `_apply_basic_form` for each block of `block_set`."""
    for block in block_set.blocks:
        plan = _apply_basic_form(plan, block, reason)
    return plan


def _apply_basic_form(plan: Plan, block: GroupBlock, reason: str) -> Plan:
    """Make `block` non-centered, unless the user or its covariance structure requires the centered form."""
    valid_forms = (CENTERED,) if block.centered_only_reason else (NON_CENTERED, CENTERED)
    decision: Decision = plan.make_decision(block.term_label, valid_forms, valid_forms[0], reason)
    decision = replace(decision, reason=block.centered_only_reason or decision.reason)
    return (_apply_noncentering(plan, block) if decision.value == NON_CENTERED else plan).record_decision(decision)


def _apply_noncentering(plan: Plan, block: GroupBlock) -> Plan:
    """Sample standard normal values `z` instead of the effects of `block`, which become `z` times its scale."""
    effects, scale = block.effects, block.scale
    z = Parameter(f"z{effects.name[1:]}", REAL, shape=effects.shape, comment="non-centered", section=block.term_label)
    standardized = matmul(effects, transpose(matrix_inverse(scale))) if scale.shape else effects / scale
    plan = plan.reparameterize({effects: apply_scale(block, z)}, {z: standardized}, build_scale_log_jacobian(block))
    return plan.replace_density(block.density, Density("latent", std_normal().log_density(z), section=block.term_label))
