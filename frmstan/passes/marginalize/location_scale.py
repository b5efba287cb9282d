"""Integrates out the effects on the mean in a block that also has effects on `sigma`, as in `(1 | p | g)`.

Given the effects on `sigma`, those on the mean are still normal. With the coefficients of `sigma` ordered first, and
the Cholesky factor of the covariance partitioned as `[A 0; B C]`, the effects on `sigma` are `A u`, and those on the
mean have mean `B u` and covariance `C C'`. The sampler keeps `u`, which is partially centered.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Array, Data, Expr, FunctionScope, Parameter, const, get_literal_value, sum_exprs
from frmstan.ir.functions.arrays import take
from frmstan.ir.functions.elementwise import sqrt
from frmstan.ir.model import Density, GroupBlock
from frmstan.ir.traversal import has_any_node, substitute
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, build_level_conditional
from frmstan.passes.analysis.gaussian_likelihood import GaussianLikelihood, QRReduction, find_gaussian_likelihoods
from frmstan.passes.analysis.level_marginal import draw_standardized_effects
from frmstan.passes.analysis.linear_structure import MAX_UNROLLED_COEFFICIENTS, GroupBlockSet
from frmstan.passes.analysis.standardization import (
    STANDARDIZED_COMMENT,
    assemble_effects,
    standardize_block_set,
)
from frmstan.passes.analysis.unrolled_linalg import ExprMatrix
from frmstan.passes.likelihood.sufficient_statistics import REDUCTION_DESCRIPTION, decide_qr_reduction
from frmstan.passes.marginalize.group_effects import marginalize_original_rows
from frmstan.passes.marginalize.level_scales import LevelScaleReduction
from frmstan.passes.plan import Plan
from frmstan.passes.reparameterize.conditional_mean import ConditionalMean
from frmstan.passes.scopes import (
    MODE_METHOD,
    REDUCED_METHOD,
    make_centering_scope,
    make_draw_scope,
    make_marginal_scope,
)
from frmstan.passes.working_model.result import WorkingModel

LOCATION_SCALE_DESCRIPTION = (
    "The effects of {} on the mean are marginalized exactly, given those on sigma, which are partially centered. "
    "The generated quantities draw them from their conditional distribution."
)
_EM_ITERATIONS = 10


@dataclass(frozen=True, eq=False)
class _CoefficientSubset(GroupBlockSet):
    """The coefficients at `indices` of a block set, which are `factor` times standardized values."""

    indices: list[int]
    factor: ExprMatrix
    suffix: str  # of its Stan identifiers

    @cached_property
    def coefficients(self) -> list[tuple[GroupBlock, int]]:
        return [GroupBlockSet(self.blocks).coefficients[index] for index in self.indices]

    @property
    def name(self) -> str:
        return GroupBlockSet(self.blocks).name + self.suffix

    def build_cholesky_factor(self) -> list[list[Expr]]:
        return [list(row) for row in self.factor]


class LocationScaleBlocks:
    """A `block_set` whose coefficients at `mean_indices` are in the mean of `likelihood`, and the others in `sigma`."""

    def __init__(self, likelihood: GaussianLikelihood, block_set: GroupBlockSet, mean_indices: list[int]) -> None:
        self._likelihood, self._block_set = likelihood, block_set
        scale_indices = [index for index in range(len(block_set.coefficients)) if index not in mean_indices]
        rows, size = block_set.build_cholesky_factor(), len(scale_indices)
        factor = _triangularize([rows[index] for index in scale_indices + mean_indices], block_set)
        blocks = block_set.blocks
        self._scale_set = _CoefficientSubset(blocks, scale_indices, [row[:size] for row in factor[:size]], "_sigma")
        self._mean_set = _CoefficientSubset(blocks, mean_indices, [row[size:] for row in factor[size:]], "")
        self._regression = [row[:size] for row in factor[size:]]

    @classmethod
    def find(cls, plan: Plan, block_set: GroupBlockSet) -> LocationScaleBlocks | None:
        """Return the split of `block_set` if `plan` uses it only in the mean and `sigma` of one normal likelihood."""
        effects, priors = {block.effects for block in block_set.blocks}, [block.density for block in block_set.blocks]
        for likelihood in find_gaussian_likelihoods(plan):
            mean_mask, scale_mask = np.zeros((2, len(block_set.coefficients)), dtype=bool)
            for predictor in plan.model.predictors:
                mask = mean_mask if predictor is likelihood.predictor else scale_mask
                mask |= [get_literal_value(covariate) != 0 for covariate in block_set.get_covariates(predictor)]
            other_densities = (
                density for density in plan.model.densities if density not in (likelihood.density, *priors)
            )
            if (
                (mean_mask != scale_mask).all()
                and all(0 < mask.sum() <= MAX_UNROLLED_COEFFICIENTS for mask in (mean_mask, scale_mask))
                and not any(has_any_node(density.expr, effects) for density in other_densities)
                and not has_any_node(likelihood.sigma, {likelihood.predictor.symbol})
            ):
                return cls(likelihood, block_set, np.flatnonzero(mean_mask).tolist())
        return None

    def is_profitable(self, plan: Plan) -> bool:
        """Return whether the levels have sufficient statistics in `plan`. Without them, sampling is faster."""
        reduction = QRReduction(plan, self._likelihood, self._mean_set)
        level_scales = LevelScaleReduction.find(self._likelihood, self._mean_set, reduction)
        return level_scales is not None and bool(level_scales.decide_reduction(plan).value)

    def marginalize_mean_effects(self, plan: Plan, fit: WorkingModel, set_index: int) -> Plan:
        """Return `plan` without the effects on the mean. `set_index` is the index of the block set in `fit`."""
        block_set, mean_set, scale_set = self._block_set, self._mean_set, self._scale_set
        centering, shape = self._build_centering(plan, fit, set_index), (block_set.level_dim,)
        z = [
            Parameter(
                scale_set.make_name("z", i), REAL, shape=shape, comment="partially centered", section=block_set.label
            )
            for i in range(len(scale_set.indices))
        ]
        u = centering.transform(z, scale_set.make_name_binder("u", STANDARDIZED_COMMENT))
        scope = make_centering_scope(scale_set.name, block_set.label)
        bind_effect = scale_set.make_name_binder("r", "effects on sigma", scope)
        scale_effects = [bind_effect(unrolled.dot_product(row, u), i) for i, row in enumerate(scale_set.factor)]
        model_effects = [block.select_effect(index) for block, index in scale_set.coefficients]
        standardized = unrolled.solve_lower(scale_set.factor, model_effects, unrolled.leave_unnamed)
        bind_mean = mean_set.make_name_binder("prior_mean", "of the effects on the mean, given those on sigma", scope)
        prior_means = [bind_mean(unrolled.dot_product(row, u), i) for i, row in enumerate(self._regression)]

        sigma = substitute(self._likelihood.sigma, dict(zip(model_effects, scale_effects, strict=True)))
        plan, conditional, densities = self._build_marginal(plan, replace(self._likelihood, sigma=sigma), prior_means)
        deviations = unrolled.multiply_matrix_vector(mean_set.factor, draw_standardized_effects(mean_set, conditional))
        vectors = dict(zip(scale_set.indices, scale_effects, strict=True))
        bind_draw = mean_set.make_name_binder(
            "r_mean", "effects on the mean", make_draw_scope("effects", mean_set.name)
        )
        vectors |= {index: bind_draw(prior_means[i] + deviations[i], i) for i, index in enumerate(mean_set.indices)}
        standardization = standardize_block_set(block_set)
        plan = plan.reparameterize(
            assemble_effects(block_set, [vectors[index] for index in sorted(vectors)]),
            dict(zip(z, centering.invert(standardized), strict=True)),
            standardization.log_jacobian + centering.log_jacobian + conditional.log_jacobian,
        )
        priors = [
            Density("latent", std_normal().log_density(value), section=block_set.label, scope=scope) for value in u
        ]
        jacobian = Density(
            "latent", centering.log_jacobian, "Jacobian of the partial centering", block_set.label, scope=scope
        )
        plan = plan.replace_densities(standardization.densities, *priors, jacobian)
        return plan.replace_density(self._likelihood.density, *densities)

    def _build_marginal(
        self, plan: Plan, likelihood: GaussianLikelihood, prior_means: list[Expr]
    ) -> tuple[Plan, ConditionalNormal, list[Density]]:
        """Marginalize the effects on the mean of `likelihood`, minus their `prior_means`.

        Return `plan` with the decision on sufficient statistics, the conditional distribution and the densities.
        """
        mean_set = self._mean_set
        reduction = QRReduction(plan, likelihood, mean_set)
        level_scales = LevelScaleReduction.find(likelihood, mean_set, reduction)
        decision = level_scales.decide_reduction(plan) if level_scales else decide_qr_reduction(plan, reduction)
        plan = plan.record_decision(decision, REDUCTION_DESCRIPTION)
        if level_scales and decision.value:
            method, (conditional, densities) = REDUCED_METHOD, level_scales.marginalize_effects(prior_means)
        else:
            covariates = mean_set.get_covariates(likelihood.predictor)
            fitted = sum_exprs(take(mean, mean_set.index) * covariates[i] for i, mean in enumerate(prior_means))
            shifted = replace(likelihood, y=likelihood.y - fitted)
            method, (conditional, densities) = MODE_METHOD, marginalize_original_rows(shifted, mean_set)
        scope = make_marginal_scope(
            likelihood.response, f"the effects of {mean_set.label} on the mean", method, mean_set.name
        )
        return plan, conditional, [replace(density, scope=scope) for density in densities]

    def _build_centering(self, plan: Plan, fit: WorkingModel, set_index: int) -> ConditionalNormal:
        """Return the working model's conditional distribution of `u`.

        The likelihood informs `u` through the effects on `sigma`, `A u`, and through the mean `B u` of the others.
        """
        scale_set, mean_set, shape = self._scale_set, self._mean_set, (self._block_set.level_dim,)
        order = scale_set.indices + mean_set.indices
        is_scale = np.isin(np.arange(len(order)), scale_set.indices)
        is_same_predictor = is_scale[:, None] == is_scale
        information = fit.information[set_index] * is_same_predictor
        precision = information + np.diag(1 / fit.variances[set_index])
        covariance = _estimate_covariance(information, np.matvec(precision, fit.effects[set_index]), precision)
        discount = self._compute_discount(information, covariance)
        information = discount @ information
        joint_set = _CoefficientSubset(scale_set.blocks, order, [*scale_set.factor, *self._regression], "")

        def declare_information(row: int, column: int) -> Expr:
            if not is_same_predictor[row, column]:
                return const(0)
            return Data(
                joint_set.make_name("information"),
                information[:, row, column],
                shape=shape,
                comment="approximate Fisher information about each level's effects",
                section=joint_set.label,
                array_index=(row, column),
            )

        lower_triangle = [
            [declare_information(row, column) for column in order[: i + 1]] for i, row in enumerate(order)
        ]
        scores = ConditionalMean(plan, fit, set_index).build_weighted_means(discount @ precision, "score")
        return build_level_conditional(joint_set, lower_triangle, [scores[index] for index in order])

    def _compute_discount(self, information: Array, covariance: Array) -> Array:
        """Return each level's matrix that converts its `information` and score to those of the marginal likelihood.

        `covariance` is that of all effects. Those on `sigma` lose the degrees of freedom spent on the mean.
        """
        scale_indices, mean_indices = np.array(self._scale_set.indices), np.array(self._mean_set.indices)
        mean_block = (..., mean_indices[:, None], mean_indices)
        conditional_covariance = np.linalg.inv(np.linalg.inv(covariance)[mean_block])
        shrinkage = np.linalg.inv(np.eye(len(mean_indices)) + information[mean_block] @ conditional_covariance)
        row_counts = np.bincount(self._block_set.index.value, minlength=len(information))
        degrees_of_freedom = row_counts - len(mean_indices) + np.einsum("jab,jba->j", shrinkage, shrinkage)
        discount = np.zeros_like(information)
        discount[mean_block] = shrinkage
        discount[:, scale_indices, scale_indices] = (degrees_of_freedom / np.maximum(row_counts, 1)).clip(0, 1)[:, None]
        return discount


def _estimate_covariance(information: Array, scores: Array, precision: Array) -> Array:
    """Estimate the covariance of effects with each level's `information` and `scores` by the EM algorithm.

    `precision` has each level's posterior precision under the initial estimate.
    """
    for _ in range(_EM_ITERATIONS):
        posterior_covariance = np.linalg.inv(precision)
        means = np.matvec(posterior_covariance, scores)
        covariance = means.T @ means / len(means) + posterior_covariance.mean(axis=0)
        precision = information + np.linalg.inv(covariance)
    return np.asarray(covariance)


def _triangularize(rows: ExprMatrix, block_set: GroupBlockSet) -> ExprMatrix:
    """Return the lower triangular `F` for which `F F' = rows rows'`. Its entries are named for `block_set`.

    Gram-Schmidt stays accurate at correlations near 1, where a Cholesky decomposition of the product would fail.
    """
    factor: list[list[Expr]] = [[const(0)] * len(rows) for _ in rows]
    comment = "The Cholesky factor of the effects' covariance, with the effects on sigma first, by Gram-Schmidt."
    scope = FunctionScope(
        "reorder_cholesky", comment, suffix=block_set.name, section=block_set.label, result_name="reordered"
    )
    bind_name = block_set.make_name_binder("chol_reordered", scope=scope)
    bind_direction = block_set.make_name_binder("basis", "orthonormal basis of the rows of the covariance factor")
    remainders = [list(row) for row in rows]
    for j in range(len(rows)):
        factor[j][j] = bind_name(sqrt(unrolled.dot_product(remainders[j], remainders[j])), j, j)
        direction = [bind_direction(value / factor[j][j], j, m) for m, value in enumerate(remainders[j])]
        for i in range(j + 1, len(rows)):
            factor[i][j] = bind_name(unrolled.dot_product(remainders[i], direction), i, j)
            remainders[i] = [value - factor[i][j] * direction[m] for m, value in enumerate(remainders[i])]
    return factor
