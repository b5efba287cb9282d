"""Rewrites a logistic regression to use Stan's `bernoulli_logit_glm`, which allocates no intermediate vectors.

In benchmarks, Stan's other `_glm` densities were no faster than the output of the other passes.
"""

from frmstan.ir.expr import CallExpr, Expr, Function, Let, const, is_call_to, let, sum_exprs
from frmstan.ir.functions.arrays import matmul, sum_elements, take
from frmstan.ir.functions.elementwise import log1p_exp
from frmstan.passes.analysis.linear_structure import flatten_sum
from frmstan.passes.likelihood.merge_columns import build_matmul_operands, find_linear_addends
from frmstan.passes.plan import Plan

CHOICE_KEY = "fuse"


def _build_glm_log_density(y: Expr, design: Expr, intercept: Expr, coefficients: Expr) -> Expr:
    logit = intercept + matmul(design, coefficients)
    return sum_elements(y * logit - log1p_exp(logit))


_bernoulli_logit_glm = Function("bernoulli_logit_glm_lpmf", 4, definition=_build_glm_log_density, shape=lambda *_: ())


def fuse_glm_densities(plan: Plan) -> Plan:
    """Replace each `bernoulli_logit` density in `plan` that has a design matrix by its GLM form."""
    replacements = {
        density.expr: fused for density in plan.target_densities if (fused := _fuse_density(density.expr)) is not None
    }
    if not replacements:
        return plan
    reason = "Stan has a GLM density for logistic regression that includes the design matrix product"
    return plan.apply_optional_rewrite(CHOICE_KEY, lambda expr: replacements.get(expr, expr), reason)


def _fuse_density(density: Expr) -> Expr | None:
    """Return the GLM form of `density`, or None if it is not a logistic regression on data columns."""
    if not (isinstance(density, CallExpr) and density.function.name == "bernoulli_logit_lpmf" and density.shape):
        return None
    y, logit = density.args
    addends = flatten_sum(logit.definition if isinstance(logit, Let) else logit)
    if not (linear_addends := find_linear_addends(addends)):
        return None
    design, coefficients = build_matmul_operands(linear_addends, y)
    scalar_sum = sum_exprs(addend for addend in addends if not addend.shape)
    vectors = [addend for addend in addends if addend.shape and addend not in linear_addends]
    if vectors and is_call_to(vectors[0], take):  # it is cheaper to add the intercept to each level than to each row
        vectors[0], scalar_sum = take(scalar_sum + vectors[0].args[0], vectors[0].args[1]), const(0)
    intercept = sum_exprs([scalar_sum, *vectors])
    intercept = let("other_terms", intercept, "remaining terms of the linear predictor") if vectors else intercept
    return _bernoulli_logit_glm(y, design, intercept, coefficients)
