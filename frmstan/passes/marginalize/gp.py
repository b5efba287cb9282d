"""Integrates exact Gaussian processes out of a normal likelihood, and recovers them from their conditional posterior.

The rows at each point reduce to a weighted mean `m` with precision `a`. Then `sqrt(a) m` is normal with covariance
`I + sqrt(a) K sqrt(a)`, which is well conditioned even if the covariance `K` of the process is not.
"""

from dataclasses import dataclass

import numpy as np

from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Data, Dim, Expr, FunctionScope, StdNormalDraw, const, get_dim_size, let, sum_exprs
from frmstan.ir.functions.arrays import cholesky, diagonal, matmul, scale_rows, sum_elements, take, transpose
from frmstan.ir.functions.elementwise import inv_square, log, sqrt, square
from frmstan.ir.functions.linalg import add_diag, crossprod, outer_self, solve_lower
from frmstan.ir.model import Density
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, DenseFactor
from frmstan.passes.analysis.gaussian_likelihood import GaussianLikelihood, find_gaussian_likelihoods
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.passes.analysis.segment_sums import make_level_sum_function
from frmstan.passes.plan import MARGINALIZATION_DESCRIPTION, Plan
from frmstan.passes.scopes import make_draw_scope, make_marginal_scope
from frmstan.terms.gp.exact import ExactGPTerm

_MEANS_COMMENT = (
    "The weighted mean of the residuals at each point of a Gaussian process, and the root of its precision."
)
_METHOD = (
    "The rows at each point reduce to a mean m with precision a. Given the covariance K of the Gaussian process, "
    "sqrt(a) m has the covariance I + sqrt(a) K sqrt(a)."
)
_MIN_PRECISION = 1e-100  # avoids division by zero at a point without observations


@dataclass(frozen=True, eq=False)
class _GPPointGrouping(GroupBlockSet):
    """An adapter that presents the distinct points of `gp_term` as the levels of a grouping factor."""

    gp_term: ExactGPTerm

    @property
    def index(self) -> Data:
        return self.gp_term.point_index

    @property
    def level_dim(self) -> Dim:
        return self.gp_term.values.shape[0]


def marginalize_exact_gps(plan: Plan) -> Plan:
    """Integrate out the exact Gaussian processes in `plan` that enter only a normal mean, at most one per row."""
    likelihoods = {likelihood.predictor: likelihood for likelihood in find_gaussian_likelihoods(plan)}
    for predictor in plan.model.predictors:
        likelihood, selected_terms = likelihoods.get(predictor), list[ExactGPTerm]()
        covered_rows = np.zeros(get_dim_size(likelihood.row_dim) if likelihood else 0, dtype=bool)
        for term in (term for term in predictor.terms if isinstance(term, ExactGPTerm)):
            label, row_mask = term.values.section, evaluate_constant(term.weights) != 0
            key = f"integrate out {label}"
            if likelihood is None or not likelihood.is_only_use_of({term.standardized}, [term.density], plan.model):
                reason = "marginalization requires that the process appear only in the mean of a normal likelihood"
                plan = plan.record_skipped_pass(key, reason)
                continue
            if not plan.has_other_parameters([candidate.standardized for candidate in (*selected_terms, term)]):
                plan = plan.record_skipped_pass(key, "no parameters would remain to be sampled")
                continue
            if (covered_rows & row_mask).any():
                plan = plan.record_skipped_pass(key, "another process on the same rows is already integrated out")
                continue
            decision = plan.make_decision(key, (False, True), True, "the likelihood is normal")
            plan = plan.record_decision(decision, MARGINALIZATION_DESCRIPTION.format(label))
            if decision.value:
                selected_terms.append(term)
                covered_rows |= row_mask
        if likelihood and selected_terms:
            plan = _marginalize_terms(plan, likelihood, selected_terms)
    return plan


def _marginalize_terms(plan: Plan, likelihood: GaussianLikelihood, gp_terms: list[ExactGPTerm]) -> Plan:
    """Integrate `gp_terms`, which must apply to disjoint sets of rows, out of `likelihood`."""
    other_terms = sum_exprs(term.expr for term in likelihood.predictor.terms if term not in gp_terms)
    residual = let("residual", likelihood.y - other_terms, "excluding the Gaussian process")
    weight = let("weight", inv_square(likelihood.sigma))
    section, densities = likelihood.density.section, []
    fitted: Expr = const(0)
    for term in gp_terms:
        name, sum_by_point = term.values.name, make_level_sum_function(_GPPointGrouping((), term), likelihood.row_dim)
        comment = "total precision of the rows at each point"
        precision = let(f"precision_{name}", sum_by_point(square(term.weights), weight) + _MIN_PRECISION, comment)
        scope = FunctionScope(
            "average_points", _MEANS_COMMENT, suffix=name, section=term.values.section, result_name="averages"
        )
        means = let(f"means_{name}", sum_by_point(term.weights, weight * residual) / precision, scope=scope)
        sqrt_precision = let(f"sqrt_precision_{name}", sqrt(precision), scope=scope)
        scaled_means = let(f"scaled_means_{name}", sqrt_precision * means)
        scaled_sds = let(f"scaled_sds_{name}", term.sd * sqrt_precision)
        covariance = add_diag(term.correlations * outer_self(scaled_sds), 1)
        factor = let(f"chol_marginal_{name}", cholesky(covariance), "Cholesky factor of the scaled means' covariance")
        log_jacobian = -sum_elements(log(diagonal(factor)))
        densities += [
            Density(
                "likelihood",
                std_normal().log_density(solve_lower(factor, scaled_means)),
                "means at each point",
                section,
            ),
            Density("likelihood", log_jacobian, section=section),
        ]
        fitted += term.weights * take(means, term.point_index)

        loadings = let(f"loadings_{name}", scale_rows(scaled_sds, term.cholesky_factor))
        precision_factor = let(
            f"chol_precision_{name}",
            cholesky(add_diag(crossprod(loadings), 1)),
            "Cholesky factor of the conditional precision",
        )
        conditional = ConditionalNormal(DenseFactor(precision_factor), [matmul(transpose(loadings), scaled_means)])
        (draw,) = conditional.transform([StdNormalDraw(f"noise_{name}", shape=term.values.shape)])
        plan = plan.reparameterize({term.standardized: draw}, {}, log_jacobian, make_draw_scope("values", name))
        plan = plan.replace_density(term.density)
    within_points = Density(
        "likelihood", normal(fitted, likelihood.sigma).log_density(residual), "within points", section
    )
    scope = make_marginal_scope(likelihood.response, " and ".join(term.values.section for term in gp_terms), _METHOD)
    return plan.replace_density(likelihood.density, *densities, within_points, scope=scope)
