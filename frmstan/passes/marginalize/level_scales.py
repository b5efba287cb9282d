"""Sufficient statistics of a marginalized grouping factor whose levels each have their own residual sd."""

from dataclasses import dataclass

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Data, Expr, Size, is_call_to, let, sum_exprs
from frmstan.ir.functions.arrays import dot, dot_self, sum_elements, take
from frmstan.ir.functions.elementwise import log, square
from frmstan.ir.model import Density
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.conditional_normal import ConditionalNormal
from frmstan.passes.analysis.gaussian_likelihood import (
    SUFFICIENT_STATISTICS_SECTION,
    GaussianLikelihood,
    QRReduction,
    build_level_residuals,
    build_linear_residual,
    declare_triangular_factors,
)
from frmstan.passes.analysis.level_marginal import (
    bind_level_residuals,
    build_marginal_factor,
    build_reduced_conditional,
)
from frmstan.passes.analysis.level_qr import compute_qr_by_level
from frmstan.passes.analysis.linear_structure import GroupBlockSet, stack_columns
from frmstan.passes.analysis.row_dependence import RowSubset, find_row_inputs
from frmstan.passes.analysis.unrolled_linalg import ExprVector
from frmstan.passes.plan import Decision, Plan

_SECTION = SUFFICIENT_STATISTICS_SECTION
_MAX_FACTOR_ELEMENTS = 1e7  # of all levels' R factors


class _LevelRows(RowSubset):
    """One row of each level of `block_set`, over the dimension of the levels."""

    def __init__(self, block_set: GroupBlockSet, row_dim: Size) -> None:
        row_indices = np.zeros(block_set.level_count, dtype=int)
        row_indices[block_set.index.value] = np.arange(len(block_set.index.value))
        super().__init__(row_dim, row_indices, block_set.name, f"one row for each level of {block_set.index.name}")
        assert isinstance(block_set.level_dim, Size)
        self._index, self.subset_dim = block_set.index, block_set.level_dim

    def is_constant_within_levels(self, expr: Expr) -> bool:
        """Return whether `expr` has the same value in all rows of a level, for any values of the parameters."""
        inputs = find_row_inputs(expr, self.row_dim)
        if any(node.depends_on_parameters for node in inputs):
            return False
        level_rows = self.row_indices[self._index.value]
        return all(np.array_equal(values[level_rows], values) for values in map(evaluate_constant, inputs))

    def _restrict_expr(self, expr: Expr) -> Expr:
        if is_call_to(expr, take) and expr.args[1] is self._index and expr.args[0].shape[0] is self.subset_dim:
            return expr.args[0]
        return super()._restrict_expr(expr)


@dataclass(frozen=True)
class LevelScaleReduction:
    """The QR reduction of each level of `block_set`, where `sigma` is a vector over those levels."""

    likelihood: GaussianLikelihood
    block_set: GroupBlockSet
    reduction: QRReduction
    sigma: Expr

    @classmethod
    def find(
        cls, likelihood: GaussianLikelihood, block_set: GroupBlockSet, reduction: QRReduction
    ) -> LevelScaleReduction | None:
        """Return the reduction if the `sigma` of `likelihood` differs only between the levels of `block_set`."""
        factor_size = block_set.level_count * (reduction.column_count + len(block_set.coefficients) + 1) ** 2
        if not likelihood.sigma.shape or not reduction.is_linear or factor_size > _MAX_FACTOR_ELEMENTS:
            return None
        if not reduction.has_acceptable_size:
            return None
        rows = _LevelRows(block_set, likelihood.row_dim)
        if not rows.is_constant_within_levels(likelihood.sigma):
            return None
        return cls(likelihood, block_set, reduction, rows.restrict_expr(likelihood.sigma))

    def decide_reduction(self, plan: Plan) -> Decision:
        """Decide whether to apply the reduction, given its estimated cost and the choices fixed in `plan`."""
        reduction, size = self.reduction, len(self.block_set.coefficients)
        reduced_row_count = np.minimum(self._count_rows(), reduction.column_count + size + 1).sum()
        weighted_sums_cost = reduction.row_count * 20 * (size + 1) * (size + 2) // 2
        is_cheaper = reduced_row_count * (reduction.column_count + 20) < reduction.original_cost + weighted_sums_cost
        comparison = "cheaper" if is_cheaper else "more expensive"
        reason = f"sigma is constant within each level, whose statistics are {comparison} to evaluate than its rows"
        return plan.make_decision(reduction.choice_key, (False, True), bool(is_cheaper), reason)

    def marginalize_effects(self, prior_means: ExprVector = ()) -> tuple[ConditionalNormal, list[Density]]:
        """Return the conditional distribution of the effects minus their `prior_means`, and the marginal densities."""
        block_set, column_blocks, size = self.block_set, self.reduction.column_blocks, len(self.block_set.coefficients)
        covariates = stack_columns(block_set.get_covariates(self.likelihood.predictor), self.reduction.row_count)
        augmented = np.asfortranarray(np.hstack([covariates, self.reduction.build_augmented_matrix(column_blocks)]))
        r_factors = compute_qr_by_level(block_set, augmented)[1]
        loadings = declare_triangular_factors(block_set, "R", r_factors[:, :size, :size], block_set.level_dim)
        residuals = build_level_residuals(self.likelihood, block_set, column_blocks, r_factors[:, :size, size:])
        if prior_means:
            residuals = [residuals[i] - unrolled.dot_product(row, prior_means) for i, row in enumerate(loadings)]
        residuals = bind_level_residuals(block_set, residuals)
        variance = let("variance", square(self.sigma), "residual variance of each level")
        factor = build_marginal_factor(block_set, loadings, variance)
        standardized = unrolled.solve_lower(factor, residuals, block_set.make_name_binder("std_residual"))
        level_density = -0.5 * sum_exprs(map(dot_self, standardized))
        level_density -= sum_elements(unrolled.build_log_determinant(factor))
        section = self.likelihood.density.section
        return build_reduced_conditional(block_set, loadings, residuals, self.sigma), [
            Density("likelihood", level_density, "one residual for each effect", section),
            Density(
                "likelihood", self._build_within_density(r_factors[:, size:, size:], variance), "within levels", section
            ),
        ]

    def _build_within_density(self, r_factors: Array, variance: Expr) -> Expr:
        """Return the log density of the variation within levels, from the levels' `r_factors` and `variance`."""
        block_set = self.block_set
        is_nonzero = np.diagonal(r_factors, axis1=1, axis2=2) != 0
        is_nonzero[0, -1] = True  # Stan's matrix product requires at least one row
        row_dim, comment = (
            Size("N_within", is_nonzero.sum(), "rows after QR reduction"),
            "within-level variation, reduced by QR",
        )
        residual = build_linear_residual(
            self.likelihood, self.reduction.column_blocks, r_factors[is_nonzero], "within", row_dim, comment
        )
        residual = let("residual_within", residual)
        name, levels = f"{block_set.index.name}_within", is_nonzero.nonzero()[0]
        comment = "level of each reduced row"
        index = Data(
            name, levels, shape=(row_dim,), kind="index", upper=block_set.level_dim, comment=comment, section=_SECTION
        )
        name, values = f"df_{block_set.name}", self._count_rows() - float(len(block_set.coefficients))
        comment = "number of rows minus number of effects"
        degrees_of_freedom = Data(name, values, shape=(block_set.level_dim,), comment=comment, section=_SECTION)
        return -0.5 * dot(residual / take(variance, index), residual) - dot(degrees_of_freedom, log(self.sigma))

    def _count_rows(self) -> Array:
        """Return the number of rows of each level."""
        return np.bincount(self.block_set.index.value, minlength=self.block_set.level_count)
