"""The sparse design matrix Z of the random effects, and the blocks of Z'WZ.

Z has a row for each pair of a linear predictor and a row of the data. Lambda is the block-diagonal covariance factor.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np

from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.expr import Array, Expr
from frmstan.mle.laplace.random_effects import RandomEffectTerm, split_std_normal_draws
from frmstan.stats.slices import make_slices

_KRONECKER_THRESHOLD = 64  # with at least this many blocks of at most this size, one Kronecker product is faster
_SCIPY_ENTRY_THRESHOLD = 5000  # a sparse matrix with fewer entries is a `_SmallSparseMatrix`


class _SmallSparseMatrix:
    """A sparse matrix in coordinate format, for sizes at which SciPy's import and call overhead would dominate."""

    def __init__(self, values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> None:
        self._values, self._rows, self._columns, self._shape = values, rows, columns, shape

    def __matmul__(self, vector: Array) -> Array:
        return np.bincount(self._rows, self._values * vector[self._columns], self._shape[0])

    def transpose(self) -> _SmallSparseMatrix:
        return _SmallSparseMatrix(self._values, self._columns, self._rows, self._shape[::-1])


class GroupingFactorDesign:
    """The columns of Z for `terms`, which share a grouping factor. The effects are ordered by level, then by term."""

    def __init__(self, terms: Sequence[RandomEffectTerm], predictor_count: int) -> None:
        ranks = [term.rank for term in terms]
        self.terms, self.level_count, self.level_indices = terms, terms[0].level_count, terms[0].level_indices
        self.covariates = np.column_stack([term.covariates for term in terms])
        self.predictor_indices = np.concatenate([term.predictor_indices for term in terms])
        (row_count, self.column_count), self.rank = self.covariates.shape, sum(ranks)
        self.term_slices = list(
            zip(make_slices([len(term.predictor_indices) for term in terms]), make_slices(ranks), strict=True)
        )
        # Store only each row's nonzero entries, padded to a common length: ar1() has one among many columns.
        max_nonzero_count = int(np.count_nonzero(self.covariates, axis=1).max())
        self.nonzero_columns = np.broadcast_to(np.arange(max_nonzero_count), (row_count, max_nonzero_count))
        if max_nonzero_count < self.column_count:
            self.nonzero_columns = np.argsort(self.covariates == 0, axis=1, kind="stable")[:, :max_nonzero_count]
        self.nonzero_values = np.take_along_axis(self.covariates, self.nonzero_columns, axis=1)
        self.is_dense = self.level_count == 1 and 8 * max_nonzero_count > self.column_count
        entry_indices = (
            self.predictor_indices[self.nonzero_columns] * row_count + np.arange(row_count)[:, None],
            self.level_indices[:, None] * self.column_count + self.nonzero_columns,
        )
        shape = predictor_count * row_count, self.level_count * self.column_count
        self.design_matrix = (
            np.zeros(shape) if self.is_dense else _build_sparse_matrix(self.nonzero_values, *entry_indices, shape)
        )
        if self.is_dense:
            self.design_matrix[entry_indices] = self.nonzero_values
        self.design_transpose = self.design_matrix.transpose()

    def compute_covariance_factor(self, x: Array) -> Array:
        """Return the block of Lambda for one level at `x`. It is block diagonal, with one block per term."""
        if len(self.terms) == 1:
            return self.terms[0].covariance_factor(x)
        covariance_factor = np.zeros((self.column_count, self.rank))
        for term, slices in zip(self.terms, self.term_slices, strict=True):
            covariance_factor[slices] = term.covariance_factor(x)
        return covariance_factor


def _build_sparse_matrix(values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> Any:
    """Return a sparse matrix of `shape` that has `values` at `rows` and `columns`."""
    if values.size < _SCIPY_ENTRY_THRESHOLD:
        return _SmallSparseMatrix(values.ravel(), rows.ravel(), columns.ravel(), shape)
    from scipy import sparse

    return sparse.coo_array((values.ravel(), (rows.ravel(), columns.ravel())), shape=shape)


class CrossProductBlock:
    """The part of Z'WZ for the grouping factors `left` and `right`: one block per pair of levels that share a row."""

    def __init__(self, left: GroupingFactorDesign, right: GroupingFactorDesign, predictor_count: int) -> None:
        row_count = len(left.level_indices)
        self._left, self._right, self._weights_shape = left, right, (predictor_count, predictor_count, row_count)
        if left is right:
            block_indices = left.level_indices
            self.level_pairs = (np.arange(left.level_count),) * 2
        else:
            row_codes = left.level_indices * right.level_count + right.level_indices
            pair_codes, block_indices = np.unique(row_codes, return_inverse=True)
            self.level_pairs = np.divmod(pair_codes, right.level_count)
        self._blocks_shape = (len(self.level_pairs[0]), left.column_count, right.column_count)
        self._is_dense = left.is_dense and right.is_dense
        if not self._is_dense:
            left_columns, right_columns = left.nonzero_columns[:, :, None], right.nonzero_columns[:, None, :]
            predictor_pairs = (
                left.predictor_indices[left_columns] * predictor_count + right.predictor_indices[right_columns]
            )
            # The linear map from the flattened weights to the flattened blocks.
            self._weights_to_blocks = _build_sparse_matrix(
                left.nonzero_values[:, :, None] * right.nonzero_values[:, None, :],
                (block_indices[:, None, None] * left.column_count + left_columns) * right.column_count + right_columns,
                predictor_pairs * row_count + np.arange(row_count)[:, None, None],
                (int(np.prod(self._blocks_shape)), int(np.prod(self._weights_shape))),
            )

    @cached_property
    def _blocks_to_rows(self) -> Any:
        return self._weights_to_blocks.transpose()

    @cached_property
    def _dense_submatrices(self) -> list[tuple[tuple[int, int], tuple[Array, ...], Array, Array]]:
        """Each pair of linear predictors, with its indices in the block and its left and right covariates."""
        left, right = self._left, self._right
        submatrices = []
        for pair in product(np.unique(left.predictor_indices), np.unique(right.predictor_indices)):
            left_mask, right_mask = left.predictor_indices == pair[0], right.predictor_indices == pair[1]
            submatrices.append(
                (pair, np.ix_(left_mask, right_mask), left.covariates[:, left_mask], right.covariates[:, right_mask])
            )
        return submatrices

    def compute_gram_blocks(self, weights: Array) -> Array:
        """Return the blocks of Z'WZ for `weights`, which are indexed by two linear predictors and the row."""
        if not self._is_dense:
            return (self._weights_to_blocks @ weights.ravel()).reshape(self._blocks_shape)
        blocks = np.empty(self._blocks_shape)
        for pair, indices, left, right in self._dense_submatrices:
            blocks[0][indices] = left.T @ (weights[pair][:, None] * right)
        return blocks

    def compute_row_covariances(self, blocks: Array) -> Array:
        """Return each row's covariances of the linear predictors, from `blocks` of the covariance of the effects.

        This is the adjoint of `compute_gram_blocks`.
        """
        if not self._is_dense:
            return (self._blocks_to_rows @ blocks.ravel()).reshape(self._weights_shape)
        covariances = np.zeros(self._weights_shape)
        for pair, indices, left, right in self._dense_submatrices:
            covariances[pair] = np.einsum("nj,nj->n", left @ blocks[0][indices], right)
        return covariances


def compute_sandwich_products(left: Array, blocks: Array, right: Array) -> Array:
    """Return `left.T @ block @ right` for each block in `blocks`."""
    if blocks[0].size > _KRONECKER_THRESHOLD or len(blocks) < _KRONECKER_THRESHOLD:
        return left.T @ blocks @ right
    kronecker = (left[:, None, :, None] * right[None, :, None, :]).reshape(blocks[0].size, -1)
    return np.dot(blocks.reshape(len(blocks), -1), kronecker).reshape(len(blocks), left.shape[1], right.shape[1])


class RandomEffectsDesign:
    """The design matrix Z of `terms`, for `predictor_count` linear predictors, partitioned by grouping factor.

    The first grouping factor is the one with the most effects in independent levels.
    """

    def __init__(self, terms: Sequence[RandomEffectTerm], predictor_count: int) -> None:
        groups: list[list[RandomEffectTerm]] = []
        for term in terms:
            matches = (
                group
                for group in groups
                if group[0].level_count == term.level_count
                and np.array_equal(group[0].level_indices, term.level_indices)
            )
            if (matching_group := next(matches, None)) is None:
                groups.append([term])
            else:
                matching_group.append(term)
        factors = [GroupingFactorDesign(group, predictor_count) for group in groups]
        self.grouping_factors = sorted(factors, key=lambda factor: -(factor.level_count - 1) * factor.rank)
        self.factor_slices = make_slices([factor.level_count * factor.rank for factor in self.grouping_factors])
        self.effect_count, self._predictor_count = self.factor_slices[-1].stop, predictor_count
        self.cross_products = {
            (i, j): CrossProductBlock(self.grouping_factors[i], self.grouping_factors[j], predictor_count)
            for i, j in combinations_with_replacement(range(len(groups)), 2)
        }

    def split_by_factor(self, u: Array) -> list[Array]:
        """Split the vector `u` into one matrix per grouping factor, with a row per level."""
        return [
            u[factor_slice].reshape(factor.level_count, factor.rank)
            for factor, factor_slice in zip(self.grouping_factors, self.factor_slices, strict=True)
        ]

    def multiply_z(self, effects: Sequence[Array]) -> Array:
        """Return Z b, with a row per linear predictor. `effects` holds b as one matrix per grouping factor."""
        total = self.grouping_factors[0].design_matrix @ effects[0].ravel()
        for factor, b in zip(self.grouping_factors[1:], effects[1:], strict=True):
            total += factor.design_matrix @ b.ravel()
        return total.reshape(self._predictor_count, -1)

    def multiply_z_lambda(self, covariance_factors: Sequence[Array], u: Array) -> Array:
        """Return Z Lambda `u`, where `covariance_factors` are the blocks of Lambda."""
        pairs = zip(self.split_by_factor(u), covariance_factors, strict=True)
        return self.multiply_z([np.dot(factor_u, covariance_factor.T) for factor_u, covariance_factor in pairs])

    def multiply_z_transpose(self, values: Array) -> list[Array]:
        """Return Z' `values`, as one matrix per grouping factor, with a row per level."""
        return [
            (factor.design_transpose @ values.ravel()).reshape(factor.level_count, -1)
            for factor in self.grouping_factors
        ]

    def multiply_z_lambda_transpose(self, covariance_factors: Sequence[Array], values: Array) -> Array:
        """Return Lambda' Z' `values`, where `covariance_factors` are the blocks of Lambda."""
        pairs = zip(self.multiply_z_transpose(values), covariance_factors, strict=True)
        return np.concatenate(
            [np.dot(level_sums, covariance_factor).ravel() for level_sums, covariance_factor in pairs]
        )

    def to_std_normal_draws(self, draws: Array) -> dict[Expr, Array]:
        """Split `draws`, which has one `u` per row, into draws of each term's standard normal symbols."""
        values: dict[Expr, Array] = {}
        for factor, factor_slice in zip(self.grouping_factors, self.factor_slices, strict=True):
            by_level = draws[:, factor_slice].reshape(len(draws), factor.level_count, factor.rank)
            for term, (_, u_slice) in zip(factor.terms, factor.term_slices, strict=True):
                values |= split_std_normal_draws(flatten_draws(by_level[:, :, u_slice]), term.std_normal_symbols)
        return values
