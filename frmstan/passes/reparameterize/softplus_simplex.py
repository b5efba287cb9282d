"""A softplus transform for the simplex of a baseline hazard's spline weights.

The likelihood is nearly normal in the weights, and often extends to 0 for some of them. On Stan's log scale, that gives
long tails and curved correlations. The transform is applied to each weight's ratio to the most precise weight.
"""

from collections.abc import Sequence

import numpy as np

from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Data, Expr, Parameter, const, let
from frmstan.ir.functions.arrays import concatenate, sum_elements, take
from frmstan.ir.functions.elementwise import log
from frmstan.ir.model import Density
from frmstan.ir.traversal import find_nodes, has_any_node
from frmstan.passes.analysis.linear_structure import find_unbounded_terms
from frmstan.passes.plan import Plan
from frmstan.passes.reparameterize.softplus import SOFTPLUS_JACOBIAN_SECTION, SoftplusTransform
from frmstan.passes.scopes import make_softplus_scopes
from frmstan.passes.working_model.fit import NO_WORKING_MODEL_REASON, fit_working_model

CHOICE_KEY = "softplus baseline"
_DESCRIPTION = "The baseline hazard's weights are sampled on a softplus scale, which shortens their tails towards 0."
_WIDTH_FACTOR = 0.5  # relative to the approximate posterior sd of a ratio
_DIFFERENCE_STEP = 1e-6
_MAX_ITERATIONS = 20
_CONVERGENCE_TOLERANCE = 0.1  # on the change in a log weight


def transform_baseline_weights(plan: Plan) -> Plan:
    """Sample the spline weights of each baseline hazard in `plan` on a softplus scale."""
    symbols = (variable.symbol for variable in plan.model.variables if variable.class_ == "sbhaz")
    simplexes = [symbol for symbol in symbols if isinstance(symbol, Parameter) and symbol in plan.parameters]
    if not simplexes:
        return plan
    fit = fit_working_model(plan.model)
    estimates = fit.collect_estimates() if fit else {}
    likelihoods = [response.likelihood.expr for response in plan.model.responses]
    likelihoods = [likelihood for likelihood in likelihoods if has_any_node(likelihood, {*simplexes})]
    if not {*simplexes, *find_nodes(Parameter, *likelihoods)} <= {*estimates}:
        return plan.record_skipped_pass(CHOICE_KEY, NO_WORKING_MODEL_REASON)
    decision = plan.make_decision(CHOICE_KEY, (False, True), True, "the likelihood is nearly normal in the weights")
    if decision.value:
        for simplex in simplexes:
            weights, sds = _estimate_weights(likelihoods, simplex, estimates)
            reference = int(np.argmin(sds / weights))
            widths = np.minimum(_WIDTH_FACTOR * sds / weights[reference], 1)
            if len(simplexes) == 1:
                plan = _shift_intercept(plan, simplex, reference, weights[reference])
            plan = _transform_simplex(plan, simplex, reference, widths)
    return plan.record_decision(decision, _DESCRIPTION)


def _estimate_weights(
    likelihoods: Sequence[Expr], simplex: Parameter, estimates: dict[Parameter, Array]
) -> tuple[Array, Array]:
    """Return the mode and the posterior sds of the weights in `simplex`, by Fisher scoring on their logarithms.

    The weights need not sum to 1 here, so that their sum absorbs an error in the intercept of `estimates`. The working
    model updates the two in turn, which stalls if few events inform one of the weights.
    """
    weights = estimates[simplex][0]
    size = len(weights)
    for _ in range(_MAX_ITERATIONS):
        points = weights * np.exp(_DIFFERENCE_STEP * np.eye(size + 1)[:, 1:])
        gradient, information = 1 - size * weights / weights.sum(), np.eye(size)  # of a uniform prior on the simplex
        for values in Evaluator(estimates | {simplex: points}).evaluate_all(*likelihoods):
            scores = np.nan_to_num((values[1:] - values[0]) / _DIFFERENCE_STEP, posinf=0, neginf=0)
            if len(scores):  # otherwise the likelihood does not depend on `simplex`
                gradient, information = gradient + scores.sum(axis=1), information + scores @ scores.T
        covariance = np.linalg.pinv(information, hermitian=True)
        step = covariance @ gradient
        weights = weights * np.exp(step / max(1, np.abs(step).max()))
        if np.abs(step).max() < _CONVERGENCE_TOLERANCE:
            break
    return weights, weights * np.sqrt(np.diag(covariance))


def _shift_intercept(plan: Plan, simplex: Parameter, reference: int, estimate: float) -> Plan:
    """Sample the log hazard's intercept plus the log of the weight at `reference`, relative to its `estimate`.

    The data determine that sum much more precisely than either addend, which would form a curved ridge.
    """
    name, section = simplex.name, simplex.section
    comment = "the index of the most precise weight"
    index = Data(f"reference_{name}", np.asarray(reference), kind="index", comment=comment, section=section)
    center = Data(f"center_{name}", np.asarray(estimate), lower=0, comment="its approximate value", section=section)
    for response in plan.model.responses:
        predictor = response.predictors.get("mu")
        if predictor and response.links["mu"] == "log" and has_any_node(response.likelihood.expr, {simplex}):
            for term in find_unbounded_terms(predictor):
                if term.covariate is const(1) and isinstance(term.coefficient, Parameter):
                    return plan.shift_parameter(term.coefficient, log(center / take(simplex, index)))
    return plan


def _transform_simplex(plan: Plan, simplex: Parameter, reference: int, widths: Array) -> Plan:
    """Sample the ratios of the elements of `simplex` to the one at the index `reference`, with the given `widths`."""
    name, section, size = simplex.name, simplex.section, len(widths)
    others = np.delete(np.arange(size), reference)

    def make_index(prefix: str, values: Array, comment: str) -> Data:
        return Data(
            f"{prefix}_{name}", values, shape=values.shape, kind="index", upper=size, comment=comment, section=section
        )

    order = make_index("order", np.argsort([reference, *others]), "1 for the most precise weight")
    softplus = SoftplusTransform.from_widths(simplex, widths[others])
    ratios = let(f"ratios_{name}", concatenate([const(1), softplus.value]), "to the most precise weight", section)
    log_jacobian = sum_elements(softplus.log_derivative) - size * log(sum_elements(ratios))
    other_weights, reference_weights = (
        take(simplex, make_index("source", indices, "")) for indices in (others, np.full(size - 1, reference))
    )
    scope, jacobian_scope = make_softplus_scopes("simplex", "the spline weights of a baseline hazard", name)
    inverse_map = {softplus.raw: softplus.invert(other_weights / reference_weights)}
    plan = plan.reparameterize({simplex: take(ratios, order) / sum_elements(ratios)}, inverse_map, log_jacobian, scope)
    return plan.add_density(Density("jacobian", log_jacobian, section=SOFTPLUS_JACOBIAN_SECTION, scope=jacobian_scope))
