"""Reduces a normal likelihood to sufficient statistics, so that the gradient cost is independent of the row count."""

from frmstan.ir.expr import Expr, FunctionScope, as_expr
from frmstan.ir.functions.arrays import dot_self
from frmstan.ir.functions.elementwise import inv_square, log
from frmstan.ir.model import Density
from frmstan.passes.analysis.gaussian_likelihood import GaussianLikelihood, QRReduction, find_gaussian_likelihoods
from frmstan.passes.plan import Decision, Plan
from frmstan.passes.scopes import summarize_likelihood

REDUCTION_DESCRIPTION = "The likelihood is normal, so a QR decomposition reduces the data to sufficient statistics."
_FUNCTION_COMMENT = (
    "Adds the normal log likelihood, up to a constant. A QR decomposition has reduced the response and the design "
    "matrix to a few rows that have the same residual sum of squares."
)


def apply_qr_reduction(plan: Plan) -> Plan:
    """Replace each normal likelihood in `plan` by its QR reduction, where that is applicable and cheaper."""
    for likelihood in find_gaussian_likelihoods(plan):
        reduction = QRReduction(plan, likelihood, None)
        decision = decide_qr_reduction(plan, reduction)
        if decision.value:
            _, _, residuals = reduction.rotate_rows()
            density = build_residual_density(likelihood, residuals, likelihood.row_dim, "all rows")
            summary = f"{summarize_likelihood(likelihood.response)}, from sufficient statistics"
            scope = FunctionScope("reduced_likelihood", _FUNCTION_COMMENT, summary=summary)
            plan = plan.replace_density(likelihood.density, density, scope=scope)
        plan = plan.record_decision(decision, REDUCTION_DESCRIPTION)
    return plan


def decide_qr_reduction(plan: Plan, reduction: QRReduction) -> Decision:
    """Decide whether to apply `reduction`, given its estimated cost and the choices fixed in `plan`."""
    if reduction.rejection_reason:
        return plan.make_decision(reduction.choice_key, (False,), False, reduction.rejection_reason)
    comparison = "cheaper" if reduction.is_profitable else "more expensive"
    reason = f"the statistics of {reduction.column_count:,} columns are {comparison} to evaluate than the original rows"
    return plan.make_decision(reduction.choice_key, (False, True), reduction.is_profitable, reason)


def build_residual_density(
    likelihood: GaussianLikelihood, residuals: Expr, row_count: Expr | int, comment: str
) -> Density:
    """Return the density of `row_count` rows of `likelihood` whose residual sum of squares is that of `residuals`."""
    value = -0.5 * dot_self(residuals) * inv_square(likelihood.sigma) - as_expr(row_count) * log(likelihood.sigma)
    return Density("likelihood", value, comment, likelihood.density.section)
