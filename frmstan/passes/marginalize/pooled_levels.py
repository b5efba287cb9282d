"""The marginal likelihood of a grouping factor's effects, evaluated on pooled levels and cross-products."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Data, Expr, FunctionScope, Size, as_expr, const, sum_exprs
from frmstan.ir.functions.arrays import dot, dot_self, take
from frmstan.ir.functions.elementwise import inv_square, log, square
from frmstan.ir.model import Density
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.conditional_normal import ConditionalNormal
from frmstan.passes.analysis.gaussian_likelihood import (
    MAX_MATRIX_ELEMENTS,
    SUFFICIENT_STATISTICS_SECTION,
    ColumnBlock,
    GaussianLikelihood,
    QRReduction,
    build_level_residuals,
    build_linear_residual,
    build_reduced_residual,
    declare_triangular_factors,
)
from frmstan.passes.analysis.level_marginal import (
    bind_level_residuals,
    build_marginal_factor,
    build_reduced_conditional,
)
from frmstan.passes.analysis.level_pooling import PooledLevels, label_projections
from frmstan.passes.analysis.level_qr import compute_level_norms, compute_qr_by_level, project_out
from frmstan.passes.analysis.linear_structure import GroupBlockSet, stack_columns
from frmstan.passes.analysis.unrolled_linalg import ExprMatrix, ExprVector
from frmstan.passes.likelihood.sufficient_statistics import REDUCTION_DESCRIPTION
from frmstan.passes.marginalize.cross_products import NESTED, CrossProducts, SecondFactor
from frmstan.passes.plan import Decision, Plan
from frmstan.passes.working_model.fit import fit_working_model

_POOLING_DESCRIPTION = "Levels with the same design are pooled by an orthogonal transformation across levels."
_CROSS_PRODUCTS_DESCRIPTION = "The effects of {} enter through cross-products of the design matrices."
_SECTION = SUFFICIENT_STATISTICS_SECTION
_MAX_SECOND_FACTOR_TERMS = 8  # the program has one term for each pair of coefficients of the two factors
# Costs are in elements of a dense matrix product, as in `QRReduction`.
_MIN_SAVING = 10_000  # about 4 microseconds; less is negligible next to the sampler's own work
_MAX_RELATIVE_COST = 0.8
_MAX_SUBTRACTED_SUM_OF_SQUARES = 1e9  # in units of sigma^2; its rounding error in the log density is about 1e-6


@dataclass(frozen=True)
class WithinLevelResiduals:
    """The variation within levels: its sum of squares is that of `(residuals - loadings r, remainder)`.

    `r` has the second factor's effects, and each of `residuals` is a vector over its levels.
    """

    residuals: ExprVector
    loadings: ExprMatrix
    remainder: Expr

    def subtract_effects(self, effects: ExprVector) -> list[Expr]:
        """Return the vectors whose sum of squares is that within levels, if `r` equals `effects`."""
        fitted = unrolled.multiply_matrix_vector(self.loadings, effects)
        return [*(value - fitted[i] for i, value in enumerate(self.residuals)), self.remainder]


class PooledMarginalizer:
    """The marginalization of `block_set` under `likelihood`, given the analysis of its columns in `reduction`."""

    def __init__(
        self, plan: Plan, likelihood: GaussianLikelihood, block_set: GroupBlockSet, reduction: QRReduction
    ) -> None:
        self._plan, self._reduction, self.likelihood, self.block_set = plan, reduction, likelihood, block_set
        self._response = likelihood.response
        second = SecondFactor.find(block_set, likelihood.predictor) if reduction.is_linear else None
        self.second = second if second and len(second.terms) <= _MAX_SECOND_FACTOR_TERMS else None
        second_index = self.second.block_set.index if self.second else False
        self._other_blocks = [block for block in reduction.column_blocks if block.level_index is not second_index]
        self._form_key = plan.make_choice_key("cross products", self._response)
        is_nested = self.second is not None and self.second.parent_levels is not None
        self.is_nested = is_nested and plan.fixed_choices.get(self._form_key, NESTED) == NESTED

    def decide_pooling(self, is_required: bool = False) -> Decision | None:
        """Decide whether to pool the levels, by default if that is cheaper or `is_required`.

        Return None if the likelihood has no sufficient statistics.
        """
        plan, reduction, block_set = self._plan, self._reduction, self.block_set
        if not reduction.is_linear or self.likelihood.sigma.shape:
            return None
        key = plan.make_choice_key("pool levels", self._response)
        if plan.fixed_choices.get(reduction.choice_key) is False:
            return plan.make_decision(key, (False,), False, f"'{reduction.choice_key}' is disabled")
        if reduction.row_count * sum(block.column_count for block in self._other_blocks) > MAX_MATRIX_ELEMENTS:
            return plan.make_decision(key, (False,), False, "the other terms have too many columns")
        if key in plan.fixed_choices or self._form_key in plan.fixed_choices or is_required:
            return plan.make_decision(key, (False, True), True, "another choice requires it")
        if (cost := self._unpooled_cost) < _MIN_SAVING:
            return Decision(key, False, "the gradient is cheap without it")
        if self.second and not self.is_nested and not self._is_subtraction_accurate(self.second):
            return Decision(
                key, False, "cross-products would lose precision, as sigma is small relative to the effects"
            )
        is_profitable = self.estimate_cost() < min(_MAX_RELATIVE_COST * cost, cost - _MIN_SAVING)
        reason = (
            f"{block_set.level_count:,} levels with {len(self._design_levels):,} distinct designs reduce to "
            f"{self.pooled.count:,}, which changes the estimated cost by a factor of {self.estimate_cost() / cost:.2g}"
        )
        return Decision(key, bool(is_profitable), reason)

    @property
    def is_affordable(self) -> bool:
        """Whether the gradient costs at most slightly more with pooling than without."""
        return bool(self.estimate_cost() < self._unpooled_cost / _MAX_RELATIVE_COST + _MIN_SAVING)

    def record_decisions(self, plan: Plan, pooling: Decision) -> Plan:
        """Record in `plan` the decision to apply `pooling`, and the form of the cross-products."""
        statistics = plan.make_decision(self._reduction.choice_key, (True,), True, "they are pooled across levels")
        plan = plan.record_decision(statistics, REDUCTION_DESCRIPTION).record_decision(pooling, _POOLING_DESCRIPTION)
        if self.second is None:
            return plan
        description = _CROSS_PRODUCTS_DESCRIPTION.format(self.second.block_set.label)
        return plan.record_decision(self._form_decision, description)

    def estimate_cost(self) -> float:
        """Estimate the cost of a gradient on the pooled levels."""
        size, column_count = len(self.block_set.coefficients), self._projections.shape[2]
        cost = self._estimate_factor_cost(len(self._design_levels)) + column_count**2
        cost += self.pooled.count * size * (column_count + 8 * size + 16)
        if self.second is None:
            return cost
        term_count = len(self.second.terms)
        cost += self.second.block_set.level_count * term_count * (column_count + 4 * term_count + 12)
        return cost + self._cross_products.estimate_costs(self.pooled)[str(self._form_decision.value)]

    def marginalize_effects(self) -> tuple[ConditionalNormal, list[Density]]:
        """Return the conditional distribution of the effects and the marginal densities."""
        residuals, within = self.build_pooled_residuals(), self.build_within_residuals()
        if self.second is None:
            return self.build_conditional([]), self.build_densities(self.standardize(residuals), [within.remainder])
        products = self.build_products()
        residuals = [residual - product for residual, product in zip(residuals, products, strict=True)]
        effects = self.second.effects if self.is_nested else self.second.deviations
        subtracted = [] if self.is_nested else products
        densities = self.build_densities(self.standardize(residuals), within.subtract_effects(effects), subtracted)
        return self.build_conditional(products), densities

    def build_products(self) -> list[Expr]:
        """Return the second factor's contribution to each residual of the pooled levels."""
        products = self._cross_products.build_products(str(self._form_decision.value), self.pooled, self.pooled_dim)
        comment = "The contribution of the second grouping factor's effects to the residuals of the pooled levels."
        name, label = self.block_set.name, self.block_set.label
        scope = FunctionScope("multiply_cross_products", comment, suffix=name, section=label, result_name="cross")
        bind_name = self.block_set.make_name_binder("cross", "contribution of the second grouping factor", scope)
        return [bind_name(product, i) for i, product in enumerate(products)]

    def declare_nested_loadings(self) -> tuple[list[list[Expr]], Data]:
        """Declare the pooled levels' loadings on the effects of their parent levels, and the index of those levels."""
        return self._cross_products.declare_nested_loadings(self.pooled, self.pooled_dim)

    def build_pooled_residuals(self) -> list[Expr]:
        """Return the residuals of the pooled levels, before the second factor's contribution."""
        comment = f"each level of {self.block_set.index.name}, reduced by QR and pooled across levels"
        return [
            build_linear_residual(
                self.likelihood,
                self._column_blocks,
                rows,
                self.block_set.make_name("pooled"),
                self.pooled_dim,
                comment,
                self.block_set.make_array_index(i),
            )
            for i, rows in enumerate(self.pooled.matrices.swapaxes(0, 1))
        ]

    def standardize(self, vector: ExprVector, prefix: str = "std_residual") -> list[Expr]:
        """Solve each pooled level's marginal Cholesky factor for `vector`, and name the result with `prefix`."""
        return unrolled.solve_lower(self._pooled_factor, vector, self.block_set.make_name_binder(prefix))

    def build_within_residuals(self) -> WithinLevelResiduals:
        """Reduce the variation within levels by a QR decomposition for each level of the second factor."""
        column_blocks, augmented = self._column_blocks, self._rotation[0].copy(order="F")
        residuals: ExprVector = []
        loadings: ExprMatrix = []
        if second := self.second:
            # Within a nested level, a covariate that the first factor also has is projected out entirely.
            absorbed = self.block_set.get_covariates(self.likelihood.predictor) if self.is_nested else []
            kept = [m for m, term in enumerate(second.terms) if term.covariate not in absorbed]
            covariates = second.covariates[:, kept].copy(order="F")
            original_norms = compute_level_norms(second.block_set, covariates) if kept else np.zeros(0)
            if self.is_nested:
                project_out(self.block_set, self._level_qr[0], covariates)
            q_columns, r_factors = compute_qr_by_level(second.block_set, covariates, original_norms)
            projections = project_out(second.block_set, q_columns, augmented)
            residuals = build_level_residuals(self.likelihood, second.block_set, column_blocks, projections)
            rows = declare_triangular_factors(second.block_set, "R", r_factors, second.block_set.level_dim)
            loadings = [
                [row[kept.index(m)] if m in kept else const(0) for m in range(len(second.terms))] for row in rows
            ]
        remainder = build_reduced_residual(
            self.likelihood, column_blocks, augmented, "within", "within-level variation"
        )
        return WithinLevelResiduals(residuals, loadings, remainder)

    def build_densities(
        self, standardized: ExprVector, within: ExprVector, subtracted: ExprVector = ()
    ) -> list[Density]:
        """Return the densities of the pooled levels' `standardized` residuals and of the residuals `within` levels.

        The sum of squares of `subtracted` is removed from that of `within`.
        """
        block_set, sigma, section = self.block_set, self.likelihood.sigma, self.likelihood.density.section
        counts, comment = np.bincount(self._design_index).astype(float), "number of levels with each design"
        level_counts = Data(
            f"n_levels_{block_set.name}", counts, shape=(self._design_dim,), comment=comment, section=_SECTION
        )
        log_determinant = dot(level_counts, unrolled.build_log_determinant(self._design_factor))
        sum_of_squares = sum_exprs(map(dot_self, within)) - sum_exprs(map(dot_self, subtracted))
        row_count = self.likelihood.row_dim - len(standardized) * as_expr(block_set.level_dim)
        within_density = -0.5 * sum_of_squares * inv_square(sigma) - row_count * log(sigma)
        return [
            Density(
                "likelihood", -0.5 * sum_exprs(map(dot_self, standardized)) - log_determinant, "pooled levels", section
            ),
            Density("likelihood", within_density, "within levels", section),
        ]

    def build_conditional(self, products: ExprVector) -> ConditionalNormal:
        """Return the distribution of the original levels' effects, given the result `products` of `build_products`."""
        block_set, pooled, shape = self.block_set, self.pooled, (self.block_set.level_dim,)
        residuals = build_level_residuals(self.likelihood, block_set, self._column_blocks, self._projections)
        name, comment = f"pooled_level_{block_set.name}", "pooled level that holds each level's mean"
        cell = Data(
            name, pooled.cell_index, shape=shape, kind="index", upper=self.pooled_dim, comment=comment, section=_SECTION
        )
        name, comment = f"pooling_weight_{block_set.name}", "weight of each level in that mean"
        weight = Data(name, 1 / pooled.cell_weights[pooled.cell_index], shape=shape, comment=comment, section=_SECTION)
        for i, product in enumerate(products):
            residuals[i] -= weight * take(product, cell)
        loadings = declare_triangular_factors(block_set, "R", self._level_qr[1], block_set.level_dim)
        return build_reduced_conditional(
            block_set, loadings, bind_level_residuals(block_set, residuals), self.likelihood.sigma
        )

    @cached_property
    def pooled(self) -> PooledLevels:
        designs = self._design_index
        cells = self._cross_products.label_cells(designs) if self.second else designs
        return PooledLevels.from_levels(self._projections, self._rotation[2], designs, cells)

    @cached_property
    def pooled_dim(self) -> Size:
        return Size(f"N_pooled_{self.block_set.name}", self.pooled.count, "levels after pooling")

    @cached_property
    def _form_decision(self) -> Decision:
        costs = self._cross_products.estimate_costs(self.pooled)
        crossed_forms = [form for form in costs if form != NESTED]
        default = NESTED if self.is_nested else min(crossed_forms, key=costs.__getitem__)
        reason = "the factors are nested" if self.is_nested else "this form has the lowest estimated cost"
        return self._plan.make_decision(self._form_key, list(costs), default, reason)

    @cached_property
    def _column_blocks(self) -> list[ColumnBlock]:
        """The columns of `X`, which exclude the second factor's effects but not their mean if it is crossed."""
        second = self.second
        return second.add_mean_columns(self._other_blocks) if second and not self.is_nested else self._other_blocks

    @cached_property
    def _level_qr(self) -> tuple[list[Array], Array]:
        covariates = self.block_set.get_covariates(self.likelihood.predictor)
        return compute_qr_by_level(self.block_set, stack_columns(covariates, self._reduction.row_count))

    @cached_property
    def _rotation(self) -> tuple[Array, Array, Array]:
        """`(I - Q Q') [X y]`, and each level's `Q' [X y]` and column norms of `[X y]`."""
        augmented = self._reduction.build_augmented_matrix(self._column_blocks)
        norms = compute_level_norms(self.block_set, augmented)
        return augmented, project_out(self.block_set, self._level_qr[0], augmented), norms

    @property
    def _projections(self) -> Array:
        return self._rotation[1]

    @cached_property
    def _cross_products(self) -> CrossProducts:
        assert self.second is not None
        return CrossProducts(self.second, self._level_qr[0])

    @cached_property
    def _design_index(self) -> Array:
        r_factors = self._level_qr[1]
        return label_projections(r_factors, np.linalg.norm(r_factors, axis=1), np.zeros(len(r_factors), dtype=int))

    @cached_property
    def _design_levels(self) -> Array:
        """A level that has each design."""
        return np.unique(self._design_index, return_index=True)[1]

    @cached_property
    def _design_dim(self) -> Size:
        return Size(f"N_designs_{self.block_set.name}", len(self._design_levels), "distinct designs of the levels")

    @cached_property
    def _design_factor(self) -> ExprMatrix:
        """The Cholesky factor of the marginal covariance of each design."""
        r_factors = self._level_qr[1][self._design_levels]
        loadings = declare_triangular_factors(self.block_set, "R_design", r_factors, self._design_dim)
        return build_marginal_factor(self.block_set, loadings, square(self.likelihood.sigma))

    @cached_property
    def _pooled_factor(self) -> ExprMatrix:
        name, values, shape = f"design_{self.block_set.name}", self.pooled.design_index, (self.pooled_dim,)
        comment = "design of each pooled level"
        design = Data(
            name, values, shape=shape, kind="index", upper=self._design_dim, comment=comment, section=_SECTION
        )
        return [[take(entry, design) if entry.shape else entry for entry in row] for row in self._design_factor]

    @property
    def _unpooled_cost(self) -> int:
        row_cost = min(self._reduction.original_cost, self._reduction.reduced_cost)
        return row_cost + self._estimate_factor_cost(self.block_set.level_count)

    def _estimate_factor_cost(self, factor_count: int) -> int:
        """Estimate the cost of `factor_count` marginal Cholesky factors and their determinants."""
        size = len(self.block_set.coefficients)
        return factor_count * (4 * size**3 + 24 * size**2 + 60)

    def _is_subtraction_accurate(self, second: SecondFactor) -> bool:
        """Return whether the working model shows that `|Z r|^2` of `second` is not huge relative to `sigma^2`."""
        if (fit := fit_working_model(self._plan.model)) is None:
            return False
        sigma, *deviations = Evaluator(fit.collect_estimates()).evaluate_all(self.likelihood.sigma, *second.deviations)
        fitted = np.vecdot(second.covariates, np.concatenate(deviations).T[second.block_set.index.value])
        return bool(fitted @ fitted < _MAX_SUBTRACTED_SUM_OF_SQUARES * sigma[0] ** 2)
