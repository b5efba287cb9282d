"""The Laplace approximation to the integral over standard normal effects u, and its gradient.

With linear predictors eta = offset(x) + Z Lambda(x) u, row log densities l and weights W = -l'', the approximation is
sum(l) - u'u / 2 - log det(H) / 2 at the mode of u, where H = I + Lambda' Z'WZ Lambda.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.expr import Array
from frmstan.mle.laplace.block_cholesky import BlockCholesky, MatrixBlocks, SymbolicFactorization
from frmstan.mle.laplace.design import RandomEffectsDesign, compute_sandwich_products
from frmstan.mle.objective.row_density import RowLogDensity

MODE_TOLERANCE = 1e-18  # for the squared Newton decrement; the error of the result is about its square root
_MAX_NEWTON_ITERATIONS = 200
_MIN_STEP_SIZE = 1e-8
_MAX_VARIANCE = 10  # conditional variance of an element of u, whose prior variance is 1


@dataclass(frozen=True, eq=False)
class _LikelihoodState:
    """The joint log density at one value of u, and the likelihood's derivatives with respect to the predictors."""

    std_normal_effects: Array
    input_values: list[Array]  # of the inputs of the row density
    joint_log_density: float
    scores: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class _JointCurvature:
    """The factorization of H, and the matrices that H was built from."""

    covariance_factors: list[Array]  # the blocks of Lambda
    weights: Array
    gram_blocks: MatrixBlocks  # of Z'WZ
    factorization: BlockCholesky


class LaplaceApproximation:
    """The integral of the likelihood `row_density` over the random effects in `design`."""

    def __init__(self, row_density: RowLogDensity, design: RandomEffectsDesign) -> None:
        self.row_density, self.design, self._symbolic = row_density, design, SymbolicFactorization(design)

    def find_mode(self, x: Array, warm_start: ConditionalMode | None, tolerance: float) -> ConditionalMode:
        """Return the mode of u at the outer parameters `x`, to `tolerance`. Raise LinAlgError if none is found.

        `warm_start` is the mode at a nearby `x`, and only saves time.
        """
        offsets = [density_input(x) for density_input in self.row_density.inputs]
        covariance_factors = [factor.compute_covariance_factor(x) for factor in self.design.grouping_factors]
        curvature = warm_start.curvature if warm_start else None
        state, min_log_density = None, np.inf
        if warm_start and not self.row_density.is_quadratic:
            # Start at the mode under the quadratic expansion of the likelihood around `warm_start`.
            nearby = warm_start.likelihood_state
            curvature = self._compute_curvature(covariance_factors, warm_start.curvature.weights, curvature)
            shifts = np.array([nearby.input_values[k] - offsets[k] for k in range(self.row_density.predictor_count)])
            working_scores = nearby.scores + (curvature.weights * shifts).sum(axis=1)
            right_side = self.design.multiply_z_lambda_transpose(covariance_factors, working_scores)
            state = self._evaluate_likelihood(offsets, covariance_factors, curvature.factorization.solve(right_side))
            min_log_density = nearby.joint_log_density - max(100, abs(nearby.joint_log_density))
        if state is None or not state.joint_log_density > min_log_density:
            zero_state = self._evaluate_likelihood(offsets, covariance_factors, np.zeros(self.design.effect_count))
            state = state if state and state.joint_log_density > zero_state.joint_log_density else zero_state
        return ConditionalMode(self, x, *self._run_newton(offsets, covariance_factors, state, curvature, tolerance))

    def _run_newton(
        self,
        offsets: list[Array],
        covariance_factors: list[Array],
        state: _LikelihoodState,
        curvature: _JointCurvature | None,
        tolerance: float,
    ) -> tuple[_LikelihoodState, _JointCurvature]:
        """Maximize the joint density over u by damped Newton steps from `state`, and return the final state and H.

        `curvature` is reused if it is still valid. Raise LinAlgError unless the iteration converges to `tolerance`.
        """
        previous_decrement = np.inf
        for _ in range(_MAX_NEWTON_ITERATIONS if np.isfinite(state.joint_log_density) else 0):
            try:
                curvature, is_concave = self._compute_curvature(covariance_factors, state.weights, curvature), True
            except np.linalg.LinAlgError:
                positive_weights = np.abs(state.weights) * np.eye(len(state.weights))[:, :, None]
                curvature, is_concave = self._compute_curvature(covariance_factors, positive_weights, None), False
            u = state.std_normal_effects
            gradient = self.design.multiply_z_lambda_transpose(covariance_factors, state.scores) - u
            step = curvature.factorization.solve(gradient)
            decrement = gradient @ step
            # A tiny decrement that has stopped decreasing is rounding error.
            if is_concave and (decrement < tolerance or previous_decrement / 4 < decrement < 1e-10):
                return state, curvature
            step_size, min_log_density = 1.0, state.joint_log_density - 1e-11 * (1 + abs(state.joint_log_density))
            while True:
                trial = self._evaluate_likelihood(offsets, covariance_factors, u + step_size * step)
                if min_log_density <= trial.joint_log_density < np.inf:
                    break
                if (step_size := step_size / 4) < _MIN_STEP_SIZE:
                    raise np.linalg.LinAlgError
            state, previous_decrement = trial, decrement
            if self.row_density.is_quadratic and is_concave and step_size == 1:
                return state, curvature
        raise np.linalg.LinAlgError

    def _evaluate_likelihood(
        self, offsets: list[Array], covariance_factors: Sequence[Array], u: Array
    ) -> _LikelihoodState:
        """Evaluate the likelihood at `offsets` plus Z Lambda `u`, where Lambda has the blocks `covariance_factors`."""
        values = offsets.copy()
        for index, effects in enumerate(self.design.multiply_z_lambda(covariance_factors, u)):
            values[index] = offsets[index] + effects
        loglik, scores, weights = self.row_density.evaluate_with_derivatives(values)
        return _LikelihoodState(u, values, loglik - 0.5 * (u @ u), scores, weights)

    def _compute_curvature(
        self, covariance_factors: list[Array], weights: Array, previous: _JointCurvature | None
    ) -> _JointCurvature:
        """Build and factorize H for `covariance_factors` and `weights`, reusing the unchanged parts of `previous`."""
        if previous and (
            previous.weights is weights or (self.row_density.is_quadratic and np.array_equal(previous.weights, weights))
        ):
            if all(
                (old == new).all() for old, new in zip(previous.covariance_factors, covariance_factors, strict=True)
            ):
                return previous
            gram_blocks = previous.gram_blocks
        else:
            gram_blocks = {
                key: cross_product.compute_gram_blocks(weights)
                for key, cross_product in self.design.cross_products.items()
            }
        blocks = {
            (i, j): compute_sandwich_products(covariance_factors[i], gram, covariance_factors[j])
            for (i, j), gram in gram_blocks.items()
        }
        return _JointCurvature(covariance_factors, weights, gram_blocks, BlockCholesky(self._symbolic, blocks))


@dataclass(frozen=True, eq=False)
class ConditionalMode:
    """The mode of u at the outer parameters `x`, with the marginal log likelihood and its derivatives."""

    laplace: LaplaceApproximation
    x: Array
    likelihood_state: _LikelihoodState
    curvature: _JointCurvature

    @property
    def marginal_loglik(self) -> float:
        return float(self.likelihood_state.joint_log_density - 0.5 * self.curvature.factorization.log_determinant)

    @property
    def is_log_concave(self) -> bool:
        """Whether every row's log density is concave in each linear predictor at the mode."""
        return self.laplace.row_density.is_quadratic or not (self.likelihood_state.weights.diagonal() < 0).any()

    @property
    def is_near_pole(self) -> bool:
        """Whether H is nearly singular. As the mode vanishes, det(H) tends to 0 and the approximation to infinity."""
        if self.is_log_concave:
            return False
        inverse = self.curvature.factorization.inverse_blocks
        return any(inverse[i, j].diagonal(0, 1, 2).max() > _MAX_VARIANCE for i, j in inverse if i == j)

    @cached_property
    def _row_derivatives(self) -> tuple[Array, Array]:
        """The results of `RowLogDensity.compute_adjoints` for the conditional covariances of the linear predictors."""
        covariance_factors, inverse = self.curvature.covariance_factors, self.curvature.factorization.inverse_blocks
        covariances = np.zeros_like(self.likelihood_state.weights)
        for (i, j), cross_product in self.laplace.design.cross_products.items():
            by_row = cross_product.compute_row_covariances(
                compute_sandwich_products(covariance_factors[i].T, inverse[i, j], covariance_factors[j].T)
            )
            covariances += by_row if i == j else by_row + by_row.swapaxes(0, 1)
        return self.laplace.row_density.compute_adjoints(self.likelihood_state.input_values, covariances)

    def add_gradient(self, gradient: Array) -> None:
        """Add the gradient of `marginal_loglik` with respect to `x` to `gradient`."""
        row_density, design, state = self.laplace.row_density, self.laplace.design, self.likelihood_state
        covariance_factors, factorization = self.curvature.covariance_factors, self.curvature.factorization
        adjoints, mixed_derivatives = self._row_derivatives
        level_scores, u_by_factor = (
            design.multiply_z_transpose(state.scores),
            design.split_by_factor(state.std_normal_effects),
        )
        if row_density.is_quadratic:
            lambda_adjoints = [scores.T @ u for scores, u in zip(level_scores, u_by_factor, strict=True)]
        else:
            # The determinant also depends on x through the mode. One adjoint solve covers all coordinates of x.
            determinant_adjoints = adjoints[: row_density.predictor_count] - state.scores
            u_adjoint = factorization.solve(
                design.multiply_z_lambda_transpose(covariance_factors, determinant_adjoints)
            )
            predictor_shifts = design.multiply_z_lambda(covariance_factors, u_adjoint)
            adjoints = adjoints + (predictor_shifts[:, None] * mixed_derivatives).sum(axis=0)
            level_adjoints = design.multiply_z_transpose(adjoints[: row_density.predictor_count])
            by_factor = zip(level_adjoints, u_by_factor, level_scores, design.split_by_factor(u_adjoint), strict=True)
            lambda_adjoints = [adjoint.T @ u + scores.T @ v for adjoint, u, scores, v in by_factor]
        for density_input, adjoint in zip(row_density.inputs, adjoints, strict=True):
            density_input.accumulate_gradient(self.x, adjoint, gradient)
        for (i, j), gram in self.curvature.gram_blocks.items():
            inverse = factorization.inverse_blocks[i, j]
            lambda_adjoints[i] -= _sum_block_products(gram, covariance_factors[j], inverse)
            if i != j:
                lambda_adjoints[j] -= _sum_block_products(
                    gram.swapaxes(1, 2), covariance_factors[i], inverse.swapaxes(1, 2)
                )
        for factor, adjoint in zip(design.grouping_factors, lambda_adjoints, strict=True):
            for term, slices in zip(factor.terms, factor.term_slices, strict=True):
                derivatives = term.covariance_factor.compute_derivatives(self.x)
                gradient[term.covariance_factor.columns] += (derivatives * adjoint[slices]).sum(axis=(1, 2))

    def estimate_information(self) -> Array:
        """Return an estimate of the negative Hessian of `marginal_loglik` that needs no further factorization.

        For coefficients it is the Schur complement of the joint density's negative Hessian. For covariance parameters
        it is the average information.
        """
        row_density, design, state, x = self.laplace.row_density, self.laplace.design, self.likelihood_state, self.x
        score_derivatives = np.zeros((len(x), *state.scores.shape))
        mixed_by_input = self._row_derivatives[1].swapaxes(0, 1)
        for density_input, mixed_derivatives in zip(row_density.inputs, mixed_by_input, strict=True):
            for columns, jacobian in density_input.compute_jacobians(x):
                score_derivatives[columns] += jacobian.T[:, None] * mixed_derivatives
        joint_information = row_density.estimate_information(x, state.input_values)
        information = joint_information - self._compute_schur_correction(score_derivatives)

        level_scores, u = design.multiply_z_transpose(state.scores), design.split_by_factor(state.std_normal_effects)
        # By index in x: the derivative of the covariance of the effects, times Z' scores, for each grouping factor.
        effect_shifts: dict[int, list[Array]] = {}
        factor_pairs = zip(design.grouping_factors, self.curvature.covariance_factors, strict=True)
        for index, (factor, covariance_factor) in enumerate(factor_pairs):
            for term, (effect_slice, u_slice) in zip(factor.terms, factor.term_slices, strict=True):
                derivatives = term.covariance_factor.compute_derivatives(x)
                for column, derivative in zip(term.covariance_factor.columns, derivatives, strict=True):
                    shift = effect_shifts.setdefault(column, [np.zeros_like(scores) for scores in level_scores])[index]
                    shift[:, effect_slice] += (
                        u[index][:, u_slice] @ derivative.T
                        + level_scores[index][:, effect_slice] @ derivative @ covariance_factor[effect_slice, u_slice].T
                    )
        if effect_shifts:
            covariance_columns, count = list(effect_shifts), len(effect_shifts)
            working_variates = np.array([design.multiply_z(shifts) for shifts in effect_shifts.values()])
            weighted_variates = (state.weights * working_variates[:, None]).sum(axis=2)
            weighted_gram = working_variates.reshape(count, -1) @ weighted_variates.reshape(count, -1).T
            average_information = (weighted_gram - self._compute_schur_correction(weighted_variates)) / 2
            information[np.ix_(covariance_columns, covariance_columns)] += average_information
        return information

    def _compute_schur_correction(self, vectors: Array) -> Array:
        """Return G H^-1 G', where each row of G is Lambda' Z' times one of `vectors`."""
        design, curvature = self.laplace.design, self.curvature
        projections = np.array(
            [design.multiply_z_lambda_transpose(curvature.covariance_factors, vector) for vector in vectors]
        )
        return projections @ np.array([curvature.factorization.solve(projection) for projection in projections]).T


def _sum_block_products(gram_blocks: Array, covariance_factor: Array, inverse_blocks: Array) -> Array:
    """Return the sum of `gram @ covariance_factor @ inverse.T` over the pairs of `gram_blocks` and `inverse_blocks`."""
    block_count, row_count, column_count = gram_blocks.shape
    products = np.dot(gram_blocks.swapaxes(0, 1).reshape(-1, column_count), covariance_factor).reshape(row_count, -1)
    return products @ inverse_blocks.swapaxes(1, 2).reshape(block_count * covariance_factor.shape[1], -1)
