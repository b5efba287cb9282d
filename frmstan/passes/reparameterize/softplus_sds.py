"""A softplus transform for group-level sds whose posterior extends to 0.

On Stan's log scale, such a posterior has a long left tail and a steep right edge, and mixes slowly. The transform is
applied to `sd / unit`, where `unit` is the standard error of a level's own estimate. Above it, the log scale is nearly
normal.
"""

import numpy as np

from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.expr import Array, Data, Parameter, get_concrete_shape
from frmstan.ir.functions.arrays import sum_elements
from frmstan.ir.functions.elementwise import log
from frmstan.ir.model import Density
from frmstan.passes.plan import CENTERED, Plan
from frmstan.passes.reparameterize.softplus import SOFTPLUS_JACOBIAN_SECTION, SoftplusTransform
from frmstan.passes.scopes import make_softplus_scopes
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.passes.working_model.result import WorkingModel, get_sds

_KEY = "softplus sds"
_DESCRIPTION = "The group-level sds are sampled on a softplus scale, which shortens the tail towards 0."
_MAX_DEPTH = 8  # of the log likelihood at an sd of 0 below its maximum; beyond it, the tail is negligible
# The width is this factor over the root of the level count. Both were tuned on simulated data with 3 to 150 levels.
_WIDTH_FACTOR, _MIN_WIDTH = 0.35, 0.05


def transform_group_sds(plan: Plan) -> Plan:
    """Sample the group-level sds of `plan` on a softplus scale, if the data cannot separate one of them from 0."""
    if not plan.model.blocks or (fit := fit_working_model(plan.model)) is None:
        return plan
    constants = {sd: values for sd, values in _compute_constants(fit).items() if sd in plan.parameters}
    if not constants:
        return plan
    is_near_zero = any((widths < 1).any() for _, widths in constants.values())
    # The mode search detects the collapse of centered effects from their sd's bound.
    is_centered = any(decision.value == CENTERED for decision in plan.decisions)
    # The choice is listed only if it applies, so a copy of `model.choices` that omits it must keep it off.
    has_fixed_forms = all(block.term_label in plan.fixed_choices for block in plan.model.blocks)
    if _KEY not in plan.fixed_choices and (is_centered or has_fixed_forms or not is_near_zero):
        return plan
    decision = plan.make_decision(_KEY, (False, True), True, "an sd may be near 0")
    if decision.value:
        for sd, (units, widths) in constants.items():
            plan = _transform_sd(plan, sd, units, widths)
    return plan.record_decision(decision, _DESCRIPTION)


def _compute_constants(fit: WorkingModel) -> dict[Parameter, tuple[Array, Array]]:
    """Return the unit and the width for each element of each sd parameter of the block sets of `fit`."""
    constants = {}
    for block_set, information, variances in zip(fit.block_sets, fit.information, fit.variances, strict=True):
        mean_information = np.einsum("jmm->m", information) / block_set.level_count
        units = np.where(mean_information > 0, mean_information, 1 / variances) ** -0.5
        ratios = variances / units**2
        depths = block_set.level_count / 2 * (ratios - np.log1p(ratios))
        widths = np.where(depths < _MAX_DEPTH, max(_WIDTH_FACTOR / block_set.level_count**0.5, _MIN_WIDTH), 1)
        for block in block_set.blocks:
            sd, mask = get_sds(block.scale), [owner is block for owner, _ in block_set.coefficients]
            shape = get_concrete_shape(sd)
            if isinstance(sd, Parameter) and sd.constraint == POSITIVE and np.prod(shape) == sum(mask):
                constants[sd] = units[mask].reshape(shape), widths[mask].reshape(shape)
    return constants


def _transform_sd(plan: Plan, sd: Parameter, units: Array, widths: Array) -> Plan:
    """Sample an unconstrained parameter instead of `sd`, with the transform's `units` and `widths`."""
    comment = f"a level's approximate standard error, the unit of the softplus of {sd.name}"
    unit = Data(f"unit_{sd.name}", units, shape=sd.shape, lower=0, comment=comment, section=sd.section)
    softplus = SoftplusTransform.from_widths(sd, widths)
    log_jacobian = sum_elements(log(unit) + softplus.log_derivative)
    scope, jacobian_scope = make_softplus_scopes("sd", "a group-level sd", sd.name)
    plan = plan.reparameterize(
        {sd: unit * softplus.value}, {softplus.raw: softplus.invert(sd / unit)}, log_jacobian, scope
    )
    return plan.add_density(Density("jacobian", log_jacobian, section=SOFTPLUS_JACOBIAN_SECTION, scope=jacobian_scope))
