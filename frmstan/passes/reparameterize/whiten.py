"""Samples the population-level coefficients of a predictor in coordinates where they are uncorrelated.

The map is linear and fixed, so its Jacobian is constant, and the priors stay on the original coefficients.
"""

from collections.abc import Sequence

import numpy as np

from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Array, Data, Operand, Parameter, let
from frmstan.ir.functions.arrays import concatenate, matmul
from frmstan.ir.model import PopulationTerm, Predictor
from frmstan.passes.analysis.linear_structure import count_term_columns, find_unbounded_terms, split_coefficients
from frmstan.passes.plan import Plan
from frmstan.passes.reparameterize.joint_centering import find_joint_sets
from frmstan.passes.working_model.fit import NO_WORKING_MODEL_REASON, fit_working_model
from frmstan.passes.working_model.joint_precision import get_joint_precision
from frmstan.passes.working_model.result import WorkingModel

_MIN_COEFFICIENTS = 3  # an intercept and one centered column are already uncorrelated
_DESCRIPTION = (
    "The population-level coefficients are whitened by a fixed linear map, so they are nearly uncorrelated; "
    "their priors apply on the original scale."
)


def whiten_coefficients(plan: Plan) -> Plan:
    """Whiten the unbounded coefficients of each predictor in `plan`, unless an earlier pass has transformed them."""
    for predictor in plan.model.predictors:
        key = f"whiten {predictor.prefix}" if predictor.prefix else "whiten"
        terms = find_unbounded_terms(predictor)
        coefficient_count = sum(map(count_term_columns, terms))
        if coefficient_count < 2 or any(term.coefficient not in plan.parameters for term in terms):
            continue
        if coefficient_count < _MIN_COEFFICIENTS and not plan.fixed_choices.get(key):
            reason = "whitening has little benefit with only two coefficients"
            plan = plan.record_decision(plan.make_decision(key, (False, True), False, reason))
        elif not (fit := fit_working_model(plan.model)) or (factor := _compute_factor(plan, fit, predictor)) is None:
            plan = plan.record_skipped_pass(key, NO_WORKING_MODEL_REASON)
        else:
            singular_values = np.linalg.svd(factor / np.linalg.norm(factor, axis=1, keepdims=True), compute_uv=False)
            axis_ratio = singular_values[0] / singular_values[-1]
            reason = (
                "the largest and smallest principal axes of the standardized coefficients' posterior "
                f"have a ratio of about {axis_ratio:.2g}"
            )
            decision = plan.make_decision(key, (False, True), True, reason)
            if decision.value:
                estimates = fit.coefficients[fit.get_coefficient_range(predictor)]
                plan = apply_whitening(plan, predictor, fit.population_terms[predictor], estimates, factor)
            plan = plan.record_decision(decision, _DESCRIPTION)
    return plan


def _compute_factor(plan: Plan, fit: WorkingModel, predictor: Predictor) -> Array | None:
    """Return the Cholesky factor of the coefficient covariance of `predictor` in `fit`, or None if unavailable.

    The covariance is conditional on the effects that are jointly centered in `plan`.
    """
    if predictor not in fit.population_terms:
        return None
    precision, indices = fit.precision, fit.get_coefficient_range(predictor)
    if set_count := len(find_joint_sets(plan)):
        joint = get_joint_precision(fit, set_count)
        start = joint.predictor_slices[predictor].start
        precision, indices = joint.precision, range(start, start + len(indices))
    try:
        return compute_covariance_cholesky(precision[np.ix_(indices, indices)])
    except np.linalg.LinAlgError:
        return None


def compute_covariance_cholesky(precision: Array) -> Array:
    """Return the lower Cholesky factor of the inverse of `precision`, without forming that inverse."""
    return np.tril(np.linalg.inv(np.linalg.cholesky(precision[::-1, ::-1])).T[::-1, ::-1])


def apply_whitening(
    plan: Plan,
    predictor: Predictor,
    terms: Sequence[PopulationTerm],
    estimates: Array,
    cholesky_factor: Array,
    shift: Operand = 0,
) -> Plan:
    """Sample `w` instead of the coefficients of `terms`, which become `estimates - shift + cholesky_factor @ w`.

    `shift` must not depend on those coefficients. `predictor` supplies the suffix of the new names.
    """
    size = len(cholesky_factor)
    coefficients = [term.coefficient for term in terms]
    section, suffix = coefficients[0].section, f"_{predictor.prefix}" if predictor.prefix else ""
    names = ", ".join(coefficient.name for coefficient in coefficients)
    center = (
        Data(
            f"b_center{suffix}",
            estimates,
            shape=(size,),
            comment=f"approximate posterior mean of {names}",
            section=section,
        )
        - shift
    )
    comment = "Cholesky factor of their approximate covariance"
    factor = Data(f"L_b{suffix}", cholesky_factor, shape=(size, size), comment=comment, section=section)
    whitened = Parameter(f"b_whitened{suffix}", REAL, shape=(size,), comment=f"whitened {names}", section=section)
    values = split_coefficients(
        let(f"b_with_intercept{suffix}", center + matmul(factor, whitened), names, section), terms
    )
    inverse_factor = Data("inverse", np.linalg.inv(cholesky_factor), shape=(size, size))
    inverse_map = {whitened: matmul(inverse_factor, concatenate(coefficients) - center)}
    recovery_map = {
        coefficient: value
        for coefficient, value in zip(coefficients, values, strict=True)
        if isinstance(coefficient, Parameter)
    }
    return plan.reparameterize(recovery_map, inverse_map, float(np.log(np.diag(cholesky_factor)).sum()))
