"""The optimizer's entry point and the order in which its passes run."""

from collections.abc import Callable, Mapping

from frmstan.errors import FrmstanError, format_suggestion
from frmstan.ir.model import ModelIR
from frmstan.passes.likelihood.aggregate_rows import aggregate_rows
from frmstan.passes.likelihood.factor_exp import factor_exponentials
from frmstan.passes.likelihood.glm_fusion import fuse_glm_densities
from frmstan.passes.likelihood.index_dummies import index_dummy_columns
from frmstan.passes.likelihood.index_effects import index_group_effects
from frmstan.passes.likelihood.logistic_terms import merge_logistic_terms
from frmstan.passes.likelihood.merge_columns import merge_design_columns
from frmstan.passes.likelihood.partial_predictors import split_partial_predictors
from frmstan.passes.likelihood.sufficient_statistics import apply_qr_reduction
from frmstan.passes.marginalize.gp import marginalize_exact_gps
from frmstan.passes.marginalize.missing_values import marginalize_latent_values
from frmstan.passes.marginalize.series_effects import rewrite_series_likelihoods
from frmstan.passes.plan import CENTERED, NON_CENTERED, ChoiceValue, Plan
from frmstan.passes.reparameterize.derived_blocks import center_derived_block
from frmstan.passes.reparameterize.group_blocks import parameterize_group_blocks
from frmstan.passes.reparameterize.joint_centering import center_sets_jointly, shift_coefficients
from frmstan.passes.reparameterize.penalized import center_penalized_terms
from frmstan.passes.reparameterize.residual_correlations import whiten_residual_correlations
from frmstan.passes.reparameterize.softplus_sds import transform_group_sds
from frmstan.passes.reparameterize.softplus_simplex import transform_baseline_weights
from frmstan.passes.reparameterize.whiten import whiten_coefficients

PASSES: tuple[Callable[[Plan], Plan], ...] = (
    marginalize_exact_gps,
    marginalize_latent_values,
    center_penalized_terms,
    whiten_residual_correlations,
    center_sets_jointly,
    whiten_coefficients,
    shift_coefficients,
    transform_baseline_weights,
    rewrite_series_likelihoods,
    parameterize_group_blocks,
    center_derived_block,
    apply_qr_reduction,
    aggregate_rows,
    index_group_effects,
    index_dummy_columns,
    split_partial_predictors,
    merge_logistic_terms,
    fuse_glm_densities,
    merge_design_columns,
    transform_group_sds,
    factor_exponentials,
)


def optimize_model(model: ModelIR, reparameterize: bool | str, rewrite: bool | Mapping[str, ChoiceValue]) -> Plan:
    """Run the passes on `model` and return the resulting plan.

    `reparameterize` is "auto", True (non-centered group effects) or False (centered). `rewrite` is True, False (no
    optimization), or a mapping that fixes some choices by key.
    """
    fixed_choices = dict(rewrite) if isinstance(rewrite, Mapping) else {}
    user_code = model.user_effects.likelihood_change or model.user_effects.predictor_change
    if reparameterize != "auto" or rewrite is False or user_code:
        for block in model.blocks:
            key = block.term_label
            form = CENTERED if reparameterize is False or block.centered_only_reason else NON_CENTERED
            if fixed_choices.setdefault(key, form) != form:
                raise FrmstanError(
                    f"reparameterize={reparameterize} contradicts the choice for '{key}' in rewrite. "
                    "Remove one of the two settings."
                )
    plan = Plan.from_model(model, fixed_choices, is_optimized=rewrite is not False)
    if user_code and plan.is_optimized:
        plan = plan.record_skipped_pass("rewrites", f"they assume the family's likelihood, which {user_code} changes")
    for run_pass in PASSES if plan.is_optimized and not user_code else (parameterize_group_blocks,):
        plan = run_pass(plan)
    valid_keys = [decision.key for decision in plan.decisions]
    for key in fixed_choices:
        if key not in valid_keys:
            raise FrmstanError(f"This model has no choice called '{key}'. {format_suggestion(str(key), valid_keys)}")
    return plan
