"""The marginal and conditional distributions of a level whose rows are reduced to one residual per effect.

The residuals are normal with covariance `sigma^2 I + R L L' R'`, where `R` holds the level's loadings and `L L'` is the
covariance of its effects.
"""

from frmstan.ir.expr import Expr, StdNormalDraw, const, let
from frmstan.ir.functions.elementwise import inv_square
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, build_level_conditional
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.passes.analysis.standardization import STANDARDIZED_COMMENT, standardize_block_set
from frmstan.passes.analysis.unrolled_linalg import ExprMatrix, ExprVector
from frmstan.passes.plan import Plan
from frmstan.passes.scopes import make_draw_scope


def bind_level_residuals(block_set: GroupBlockSet, residuals: ExprVector) -> list[Expr]:
    """Bind `residuals`, one vector over the levels for each coefficient of `block_set`, to Stan variables."""
    bind_name = block_set.make_name_binder("residual", "per level, excluding that level's effects")
    return [bind_name(residual, i) for i, residual in enumerate(residuals)]


def build_marginal_factor(block_set: GroupBlockSet, loadings: ExprMatrix, variance: Expr) -> ExprMatrix:
    """Return the Cholesky factor of the residuals' covariance, given the `loadings` and the `variance` of one row."""
    scale, make_binder = block_set.build_cholesky_factor(), block_set.make_name_binder
    covariance = [
        [make_binder("covariance")(unrolled.dot_product(scale[i], scale[j]), i, j) for j in range(i + 1)]
        for i in range(len(scale))
    ]

    def build_entry(i: int, j: int) -> Expr:
        return int(i == j) * variance + unrolled.build_quad_form_entry(loadings, covariance, i, j, const(1))

    comment = "Cholesky factor of the marginal covariance" if len(scale) > 1 else "marginal sd of the residuals"
    return unrolled.cholesky(len(scale), build_entry, make_binder("chol_marginal", comment))


def build_reduced_conditional(
    block_set: GroupBlockSet, loadings: ExprMatrix, residuals: ExprVector, sigma: Expr
) -> ConditionalNormal:
    """Return the distribution of the effects of `block_set` given the levels' `loadings`, `residuals` and `sigma`."""
    columns = unrolled.transpose(loadings)

    def bind_information(i: int, j: int) -> Expr:
        return let(block_set.make_name("information", i, j), unrolled.dot_product(columns[i], columns[j]))

    information = [[bind_information(i, j) for j in range(i + 1)] for i in range(len(columns))]
    bind_name = block_set.make_name_binder("score")
    score = [bind_name(value, i) for i, value in enumerate(unrolled.multiply_matrix_vector(columns, residuals))]
    return build_level_conditional(block_set, information, score, build_residual_precision(sigma))


def build_residual_precision(sigma: Expr) -> Expr:
    """Return the inverse square of `sigma` as a Stan variable."""
    return let("precision", inv_square(sigma), "residual precision")


def draw_standardized_effects(block_set: GroupBlockSet, conditional: ConditionalNormal) -> list[Expr]:
    """Return the standardized effects of `block_set`, drawn from `conditional` with new `StdNormalDraw` symbols."""
    indices, shape = range(len(block_set.coefficients)), (block_set.level_dim,)
    z = [StdNormalDraw(block_set.make_name("noise", i), shape=shape) for i in indices]
    return conditional.transform(z, block_set.make_name_binder("u", STANDARDIZED_COMMENT))


def draw_effects_after_sampling(plan: Plan, block_set: GroupBlockSet, conditional: ConditionalNormal) -> Plan:
    """Remove the effects of `block_set` and their densities from `plan`, and recover them from `conditional`."""
    standardization = standardize_block_set(block_set)
    effects = standardization.recover_parameters(draw_standardized_effects(block_set, conditional))
    log_jacobian = standardization.log_jacobian + conditional.log_jacobian
    plan = plan.reparameterize(effects, {}, log_jacobian, make_draw_scope("effects", block_set.name))
    return plan.replace_densities(standardization.densities)
