"""The normal equations for the group effects of a weighted linear mixed model, solved without a dense design matrix."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from frmstan.ir.expr import Array
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.stats.slices import make_slices

_MAX_ITERATIONS = 200
_TOLERANCE = 1e-16  # on the squared residual norm, relative to its initial value


class NormalEquations:
    """The equations for the effects of `block_sets`, given the row `weights` of each predictor.

    `covariates[k][p]` is the design (rows by varying coefficients) of block set `k` in predictor `p`, or None if the
    set does not appear there. A right-hand side or a solution has one array for each block set, with the shape
    (levels, varying coefficients, columns). `cross_weights[p, q]` has the rows' information between predictors `p`
    and `q`, in both orders; it is 0 for absent pairs.
    """

    def __init__(
        self,
        block_sets: Sequence[GroupBlockSet],
        covariates: Sequence[Sequence[Array | None]],
        weights: Sequence[Array],
        cross_weights: Mapping[tuple[int, int], Array],
    ) -> None:
        self._cross_weights = cross_weights
        self.block_sets, self._covariates, self._weights = block_sets, covariates, weights
        self.information = [
            self.compute_cross_information(k, covariates[k], concatenate=False) for k in range(len(block_sets))
        ]

    def set_prior_variances(self, variances: Sequence[Array]) -> None:
        """Give the effects independent normal priors with `variances`, and compute each level's `covariance`."""
        self._variances = list(variances)
        pairs = zip(self.information, variances, strict=True)
        self.covariance = [invert_matrices(information + np.diag(1 / variance)) for information, variance in pairs]

    def compute_cross_information(
        self, set_index: int, designs: Sequence[Array | None], concatenate: bool = True
    ) -> Array:
        """Return `Z' W X` for each level of block set `set_index`, where `designs` has each predictor's `X` or None.

        The predictors' results are joined along the last axis if `concatenate` is true, and summed otherwise.
        """
        block_set, blocks = self.block_sets[set_index], []
        pairs = zip(self._covariates[set_index], designs, self._weights, strict=True)
        for predictor_index, (covariates, design, weight) in enumerate(pairs):
            if design is None:
                continue
            block = np.zeros((block_set.level_count, len(block_set.coefficients), design.shape[1]))
            for index, column in enumerate(() if covariates is None else covariates.T):
                block[:, index] = block_set.sum_by_level((weight * column)[:, None] * design)
            for (p, q), cross_weight in self._cross_weights.items():
                if q == predictor_index and (other := self._covariates[set_index][p]) is not None:
                    for index in np.flatnonzero(other.any(axis=0)).tolist():
                        block[:, index] += block_set.sum_by_level((cross_weight * other[:, index])[:, None] * design)
            blocks.append(block)
        return np.concatenate(blocks, axis=2) if concatenate else sum(blocks[1:], start=blocks[0])

    def compute_design_information(self, designs: Sequence[Array]) -> Array:
        """Return `X' W X` for the coefficients of all predictors, where `designs` has each predictor's `X`."""
        slices = make_slices(design.shape[1] for design in designs)
        information = np.zeros((slices[-1].stop,) * 2)
        for design, weight, columns in zip(designs, self._weights, slices, strict=True):
            information[columns, columns] = design.T @ (weight[:, None] * design)
        for (p, q), weight in self._cross_weights.items():
            information[slices[p], slices[q]] = designs[p].T @ (weight[:, None] * designs[q])
        return information

    def sum_row_information(self, set_index: int, row_information: Sequence[Array]) -> Array:
        """Return `Z' G` for each level of block set `set_index`, where `row_information` has each predictor's `G`."""
        pairs = zip(self._covariates[set_index], row_information, strict=True)
        products = [z[:, :, None] * information[:, None] for z, information in pairs if z is not None]
        return self.block_sets[set_index].sum_by_level(np.sum(products, axis=0))

    def compute_shift_information(self, set_index: int, other_index: int) -> Array:
        """Return the cross information of block set `set_index` with a common shift of all levels of `other_index`."""
        return self.compute_cross_information(set_index, self._covariates[other_index], concatenate=False)

    def compute_level_information(self, set_index: int, other_index: int) -> Array:
        """Return the cross information of block set `set_index` with each effect of `other_index`, level by level."""
        slices = make_slices(block_set.level_count * len(block_set.coefficients) for block_set in self.block_sets)
        information = self._joint_information[slices[set_index], slices[other_index]].toarray()
        return information.reshape(*self.information[set_index].shape[:2], -1)

    @cached_property
    def _joint_information(self) -> Any:
        """The sparse information matrix of all effects, ordered by block set, then level, then coefficient."""
        from scipy.sparse import csr_array, hstack

        def build_design(set_index: int, predictor_index: int) -> Any:
            values, block_set = self._covariates[set_index][predictor_index], self.block_sets[set_index]
            row_count, coefficient_count = len(self._weights[predictor_index]), len(block_set.coefficients)
            shape = (row_count, block_set.level_count * coefficient_count)
            if values is None:
                return csr_array(shape)
            columns = block_set.index.value[:, None] * coefficient_count + np.arange(coefficient_count)
            row_starts = np.arange(row_count + 1) * coefficient_count
            return csr_array((values.ravel(), columns.ravel(), row_starts), shape=shape)

        products, designs = [], []
        for predictor_index, weight in enumerate(self._weights):
            design = hstack([build_design(k, predictor_index) for k in range(len(self.block_sets))], format="csr")
            products.append(design.T @ (design * weight[:, None]))
            designs.append(design)
        products += [designs[p].T @ (designs[q] * weight[:, None]) for (p, q), weight in self._cross_weights.items()]
        return sum(products[1:], start=products[0]).tocsr()

    def _build_operator(self, set_indices: Sequence[int]) -> Callable[[Sequence[Array]], list[Array]]:
        """Return the function that multiplies effects of the block sets `set_indices` by their joint precision."""
        sizes = [block_set.level_count * len(block_set.coefficients) for block_set in self.block_sets]
        offsets = np.cumsum([0, *sizes])
        indices = np.concatenate([np.arange(offsets[k], offsets[k + 1]) for k in set_indices])
        split_points = np.cumsum([sizes[k] for k in set_indices])[:-1]
        information = self._joint_information[indices][:, indices]

        def multiply_precision(effects: Sequence[Array]) -> list[Array]:
            stacked = np.concatenate([effect.reshape(-1, effect.shape[2]) for effect in effects])
            products = np.split(information @ stacked, split_points)
            return [
                product.reshape(effect.shape) + effect / self._variances[k][:, None]
                for k, effect, product in zip(set_indices, effects, products, strict=True)
            ]

        return multiply_precision

    def solve(self, set_indices: Sequence[int], rhs: Sequence[Array]) -> list[Array]:
        """Solve for the effects of the block sets `set_indices` with all others fixed, for each column of `rhs`.

        This uses conjugate gradients with a block-diagonal preconditioner, which is exact for a single block set.
        """

        def apply_preconditioner(residuals: Sequence[Array]) -> list[Array]:
            pairs = zip(set_indices, residuals, strict=True)
            return [_multiply_matrices(self.covariance[k], residual) for k, residual in pairs]

        if len(set_indices) < 2:
            return apply_preconditioner(rhs)
        multiply_precision = self._build_operator(set_indices)
        solution, residual = [np.zeros_like(block) for block in rhs], list(rhs)
        direction = apply_preconditioner(residual)
        squared_norm = initial_squared_norm = dot_by_column(residual, direction)
        for _ in range(_MAX_ITERATIONS):
            if (squared_norm <= _TOLERANCE * initial_squared_norm).all():
                break
            product = multiply_precision(direction)
            alpha = _divide_or_zero(squared_norm, dot_by_column(direction, product))
            solution = [x + alpha * d for x, d in zip(solution, direction, strict=True)]
            residual = [r - alpha * q for r, q in zip(residual, product, strict=True)]
            preconditioned = apply_preconditioner(residual)
            squared_norm, previous_squared_norm = dot_by_column(residual, preconditioned), squared_norm
            beta = _divide_or_zero(squared_norm, previous_squared_norm)
            direction = [z + beta * d for z, d in zip(preconditioned, direction, strict=True)]
        return solution


def dot_by_column(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """Return the dot product of `first` and `second` over all effects, separately for each column."""
    return np.sum([np.einsum("jmc,jmc->c", left, right) for left, right in zip(first, second, strict=True)], axis=0)


def invert_matrices(matrices: Array) -> Array:
    """Invert a stack of `matrices`, with a fast path for size 1."""
    return 1 / matrices if matrices.shape[1] == 1 else np.linalg.inv(matrices)


def _multiply_matrices(matrices: Array, vectors: Array) -> Array:
    """Return `matrices @ vectors` for a stack of matrices, with a fast path for size 1."""
    return matrices * vectors if matrices.shape[1] == 1 else matrices @ vectors


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
