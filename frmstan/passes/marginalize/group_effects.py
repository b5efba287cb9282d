"""Integrates group effects out of a normal likelihood, and recovers them from their exact conditional posterior."""

from functools import partial

from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.ir.expr import Expr, as_expr, const, let, sum_exprs
from frmstan.ir.functions.arrays import dot, sum_elements, take
from frmstan.ir.functions.elementwise import inv_square, log, square
from frmstan.ir.model import Density
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, build_level_conditional
from frmstan.passes.analysis.gaussian_likelihood import (
    GaussianLikelihood,
    QRReduction,
    find_gaussian_likelihoods,
)
from frmstan.passes.analysis.level_marginal import (
    bind_level_residuals,
    build_marginal_factor,
    build_reduced_conditional,
    build_residual_precision,
    draw_effects_after_sampling,
)
from frmstan.passes.analysis.linear_structure import MAX_UNROLLED_COEFFICIENTS, GroupBlockSet
from frmstan.passes.analysis.segment_sums import SortedRows
from frmstan.passes.analysis.standardization import STANDARDIZED_COMMENT
from frmstan.passes.likelihood.sufficient_statistics import (
    REDUCTION_DESCRIPTION,
    build_residual_density,
    decide_qr_reduction,
)
from frmstan.passes.marginalize.group_effects_wide import WideBlockMarginalizer
from frmstan.passes.marginalize.level_scales import LevelScaleReduction
from frmstan.passes.marginalize.pooled_levels import PooledMarginalizer
from frmstan.passes.plan import Plan
from frmstan.passes.scopes import MODE_METHOD, REDUCED_METHOD, make_conditional_scope, make_marginal_scope


def find_conjugate_likelihood(plan: Plan, block_set: GroupBlockSet) -> GaussianLikelihood | None:
    """Return the likelihood in `plan` that `block_set` can be integrated out of, or None. Its blocks must be linear."""
    effects = {block.effects for block in block_set.blocks}
    densities = [block.density for block in block_set.blocks]
    predictors = [predictor for predictor in plan.model.predictors if block_set.get_terms(predictor)]
    for likelihood in find_gaussian_likelihoods(plan) if plan.has_other_parameters(effects) else ():
        if predictors == [likelihood.predictor] and likelihood.is_only_use_of(effects, densities, plan.model):
            is_unrolled = len(block_set.coefficients) <= MAX_UNROLLED_COEFFICIENTS
            return likelihood if is_unrolled or WideBlockMarginalizer(likelihood, block_set).is_profitable else None
    return None


def marginalize_group_effects(plan: Plan, likelihood: GaussianLikelihood, block_set: GroupBlockSet) -> Plan:
    """Integrate the effects of `block_set` out of `likelihood`, with a QR reduction of the rows if that is cheaper."""
    if len(block_set.coefficients) > MAX_UNROLLED_COEFFICIENTS:
        return WideBlockMarginalizer(likelihood, block_set).marginalize_block(plan)
    reduction = QRReduction(plan, likelihood, block_set)
    pooled = PooledMarginalizer(plan, likelihood, block_set, reduction)
    pooling = pooled.decide_pooling()
    if pooling and pooling.value:
        return pooled.record_decisions(
            _remove_effects(plan, likelihood, block_set, *pooled.marginalize_effects(), REDUCED_METHOD), pooling
        )
    level_scales = LevelScaleReduction.find(likelihood, block_set, reduction)
    decision = level_scales.decide_reduction(plan) if level_scales else decide_qr_reduction(plan, reduction)
    if level_scales and decision.value:
        conditional, densities = level_scales.marginalize_effects()
    elif decision.value:
        conditional, densities = _marginalize_reduced_rows(likelihood, block_set, reduction)
    else:
        conditional, densities = marginalize_original_rows(likelihood, block_set)
    plan = _remove_effects(
        plan, likelihood, block_set, conditional, densities, REDUCED_METHOD if decision.value else MODE_METHOD
    )
    plan = plan.record_decision(decision, REDUCTION_DESCRIPTION)
    return plan.record_decision(pooling) if pooling else plan


def _remove_effects(
    plan: Plan,
    likelihood: GaussianLikelihood,
    block_set: GroupBlockSet,
    conditional: ConditionalNormal,
    densities: list[Density],
    method: str,
) -> Plan:
    """Draw the effects of `block_set` from `conditional` after sampling, and replace `likelihood` by `densities`.

    The sentence `method` describes `densities` in the Stan program.
    """
    plan = draw_effects_after_sampling(plan, block_set, conditional)
    return plan.replace_density(
        likelihood.density,
        *densities,
        scope=make_marginal_scope(likelihood.response, block_set.label, method, block_set.name),
    )


def _marginalize_reduced_rows(
    likelihood: GaussianLikelihood, block_set: GroupBlockSet, reduction: QRReduction
) -> tuple[ConditionalNormal, list[Density]]:
    """Return the conditional distribution of the effects and the marginal densities, from the rows of `reduction`."""
    loadings, residuals, within_residuals = reduction.rotate_rows()
    indices, make_binder = range(len(residuals)), block_set.make_name_binder
    residuals = bind_level_residuals(block_set, residuals)
    factor = build_marginal_factor(block_set, loadings, square(likelihood.sigma))
    standardized = unrolled.solve_lower(factor, residuals, make_binder("std_residual"))
    # The multivariate normal density is the product of each residual's density given the preceding residuals.
    means = [unrolled.dot_product(factor[i][:i], standardized[:i]) for i in indices]
    make_density = partial(Density, "likelihood", section=likelihood.density.section)
    densities = [make_density(normal(means[i], factor[i][i]).log_density(residuals[i])) for i in indices]
    within_row_count = likelihood.row_dim - len(residuals) * as_expr(block_set.level_dim)
    densities.append(build_residual_density(likelihood, within_residuals, within_row_count, "within levels"))
    return build_reduced_conditional(block_set, loadings, residuals, likelihood.sigma), densities


def marginalize_original_rows(
    likelihood: GaussianLikelihood, block_set: GroupBlockSet
) -> tuple[ConditionalNormal, list[Density]]:
    """Return the conditional distribution of the effects and the marginal densities, from all rows of `likelihood`.

    The marginal density is the joint density at the conditional mode times the conditional's Jacobian determinant.
    """
    rows = SortedRows(block_set, likelihood.row_dim)
    sigma = rows.restrict_expr(likelihood.sigma)
    covariates = list(map(rows.restrict_expr, block_set.get_covariates(likelihood.predictor)))
    comment = f"excluding the effects of {block_set.label}"
    residual = let("residual", rows.restrict_expr(likelihood.build_residual(block_set)), comment)
    weight = let("weight", inv_square(sigma)) if sigma.shape else const(1)
    indices, make_binder = range(len(covariates)), block_set.make_name_binder

    def build_information_entry(i: int, j: int) -> Expr:
        total = rows.sum_by_level(weight * unrolled.multiply_entries(covariates[i], covariates[j]))
        return make_binder("information")(total, i, j)

    information = [[build_information_entry(i, j) for j in range(i + 1)] for i in indices]
    score = [make_binder("score")(rows.sum_by_level(weight * residual * covariates[i]), i) for i in indices]
    scalar_weight = None if sigma.shape else build_residual_precision(sigma)
    scope = make_conditional_scope(block_set.name, block_set.label)
    conditional = build_level_conditional(block_set, information, score, scalar_weight, scope)
    u_mode = conditional.transform([const(0)] * len(score), make_binder("u_mode", STANDARDIZED_COMMENT))
    mode_entries = unrolled.multiply_matrix_vector(block_set.build_cholesky_factor(), u_mode)
    modes = [make_binder("mode")(value, i) for i, value in enumerate(mode_entries)]
    fitted = sum_exprs(
        take(mode, rows.restrict_expr(block_set.index)) * covariate
        for mode, covariate in zip(modes, covariates, strict=True)
    )
    section = likelihood.density.section
    log_likelihood = normal(fitted, sigma).log_density(residual)
    if sigma.shape:  # reuses `weight`; with a log link, `log(sigma)` simplifies to the linear predictor
        log_likelihood = -0.5 * dot(weight, square(residual - fitted)) - sum_elements(log(sigma))
    return conditional, [
        Density("likelihood", log_likelihood, "at the effects' conditional mode", section),
        *(Density("likelihood", std_normal().log_density(u), section=section) for u in u_mode),
        Density("likelihood", conditional.log_jacobian, "log determinant of the conditional scale", section),
    ]
