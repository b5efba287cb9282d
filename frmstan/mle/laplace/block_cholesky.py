"""The block Cholesky factorization of H = I + Lambda' Z'WZ Lambda, and its inverse on the sparsity pattern of H.

H is partitioned as [[A, B], [B', C]]. The *leading* part A belongs to the largest grouping factor and is block
diagonal, so it is eliminated level by level. That leaves the Schur complement C - B' A^-1 B, where B is the *border*
and C the *corner*. A matrix that is not positive definite raises LinAlgError.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from frmstan.ir.expr import Array
from frmstan.mle.laplace.design import RandomEffectsDesign

# For each pair of grouping factor indices, an array with one block per pair of levels that share a row.
type MatrixBlocks = Mapping[tuple[int, int], Array]


class SymbolicFactorization:
    """The positions in H of the entries of each block, which depend only on the grouping factors of `design`."""

    def __init__(self, design: RandomEffectsDesign) -> None:
        self.design, self.leading_size = design, design.factor_slices[0].stop
        self.border_keys = [key for key in design.cross_products if key[0] == 0 < key[1]]
        self.corner_keys = [key for key in design.cross_products if key[0] > 0]
        if not (corner_size := design.effect_count - self.leading_size):
            return
        # Imported here because a model with one grouping factor does not need SciPy.
        from frmstan.mle.laplace.schur import SparsityPattern, select_factorization

        rows, columns = self._compute_entry_indices(self.border_keys)
        self.border_pattern = SparsityPattern(rows, columns - self.leading_size, (self.leading_size, corner_size))
        rows, columns = self.corner_indices = self._compute_entry_indices(self.corner_keys) - self.leading_size
        self.is_mirrored = np.concatenate(
            [np.full(np.prod(self.get_block_shape(key)), key[0] < key[1]) for key in self.corner_keys]
        )
        self.is_on_diagonal = rows == columns
        self.corner_pattern = SparsityPattern(
            np.r_[rows, columns[self.is_mirrored]], np.r_[columns, rows[self.is_mirrored]], (corner_size, corner_size)
        )
        self.factorize_schur = select_factorization(self.border_pattern, self.corner_pattern)

    def get_block_shape(self, key: tuple[int, int]) -> tuple[int, int, int]:
        """Return the number of blocks for the pair of grouping factors `key`, and their row and column counts."""
        factors = self.design.grouping_factors
        return len(self.design.cross_products[key].level_pairs[0]), factors[key[0]].rank, factors[key[1]].rank

    def _compute_entry_indices(self, keys: Sequence[tuple[int, int]]) -> Array:
        """Return the row indices and the column indices in H of all entries of the blocks for `keys`."""
        indices = []
        for key in keys:
            row_levels, column_levels = self.design.cross_products[key].level_pairs
            _, row_count, column_count = self.get_block_shape(key)
            row_slice, column_slice = self.design.factor_slices[key[0]], self.design.factor_slices[key[1]]
            rows = row_slice.start + (row_levels[:, None] * row_count + np.arange(row_count))[:, :, None]
            columns = column_slice.start + (column_levels[:, None] * column_count + np.arange(column_count))[:, None, :]
            indices.append(np.reshape(np.broadcast_arrays(rows, columns), (2, -1)))
        return np.concatenate(indices, axis=1)

    def split_blocks(self, values: Array, keys: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Array]:
        """Split the flat array `values` into the blocks for `keys`. This is the inverse of `_flatten_blocks`."""
        blocks, start = {}, 0
        for key in keys:
            block_count, row_count, column_count = self.get_block_shape(key)
            stop = start + block_count * row_count * column_count
            blocks[key], start = values[start:stop].reshape(block_count, row_count, column_count), stop
        return blocks


def _multiply_blocks(left: Array, right: Array) -> Array:
    """Return `left @ right` for stacks of blocks. Broadcasting is faster if the inner dimension is 1."""
    return left * right if left.shape[2] == 1 else left @ right


class BlockCholesky:
    """The factorization of H, from its structure `symbolic` and the `blocks` of Lambda' Z'WZ Lambda."""

    def __init__(self, symbolic: SymbolicFactorization, blocks: MatrixBlocks) -> None:
        self._symbolic, leading_blocks = symbolic, blocks[0, 0]
        if leading_blocks.shape[1] == 1:
            self._leading_inverse, self.log_determinant = 1 / (1 + leading_blocks), np.log1p(leading_blocks).sum()
        else:
            leading_blocks = leading_blocks + np.eye(leading_blocks.shape[1])
            self.log_determinant = 2 * np.log(np.linalg.cholesky(leading_blocks).diagonal(0, 1, 2)).sum()
            self._leading_inverse = np.linalg.inv(leading_blocks)
        if symbolic.border_keys:
            levels = {key: symbolic.design.cross_products[key].level_pairs[0] for key in symbolic.border_keys}
            # A^-1 B, as blocks and as a matrix.
            self._solved_blocks = {
                key: _multiply_blocks(self._leading_inverse[levels[key]], blocks[key]) for key in levels
            }
            self._solved_border = symbolic.border_pattern(_flatten_blocks(self._solved_blocks, symbolic.border_keys))
            self._solved_border_transpose = self._solved_border.T
            border = symbolic.border_pattern(_flatten_blocks(blocks, symbolic.border_keys))
            corner_entries = _flatten_blocks(blocks, symbolic.corner_keys) + symbolic.is_on_diagonal
            corner = symbolic.corner_pattern(np.concatenate([corner_entries, corner_entries[symbolic.is_mirrored]]))
            self._schur_factorization = symbolic.factorize_schur(corner - border.T @ self._solved_border)
            self.log_determinant += self._schur_factorization.log_determinant
        if not np.isfinite(self.log_determinant):
            raise np.linalg.LinAlgError

    def solve(self, vector: Array) -> Array:
        """Return `H^-1 @ vector`."""
        head = vector[: self._symbolic.leading_size]
        leading = _multiply_blocks(self._leading_inverse, head.reshape(len(self._leading_inverse), -1, 1)).ravel()
        if not self._symbolic.border_keys:
            return leading
        trailing = self._schur_factorization.solve(vector[len(head) :] - self._solved_border_transpose @ head)
        return np.concatenate([leading - self._solved_border @ trailing, trailing])

    def transform_noise(self, noise: Array) -> Array:
        """Transform each column of the independent standard normal `noise` to have the covariance H^-1."""
        head, inverse = noise[: self._symbolic.leading_size], self._leading_inverse
        leading = (np.linalg.cholesky(inverse) @ head.reshape(*inverse.shape[:2], -1)).reshape(head.shape)
        if not self._symbolic.border_keys:
            return leading
        trailing = self._schur_factorization.transform_noise(noise[len(head) :])
        return np.concatenate([leading - self._solved_border @ trailing, trailing])

    @cached_property
    def inverse_blocks(self) -> MatrixBlocks:
        """The blocks of H^-1 at the positions where H has blocks."""
        symbolic, leading_blocks = self._symbolic, self._leading_inverse.copy()
        if not symbolic.border_keys:
            return {(0, 0): leading_blocks}
        schur_inverse = self._schur_factorization.compute_inverse()
        border_entries = -symbolic.border_pattern.compute_product_entries(self._solved_border, schur_inverse)
        border_blocks = symbolic.split_blocks(border_entries, symbolic.border_keys)
        block_size = leading_blocks[0].size
        for key, solved in self._solved_blocks.items():
            indices = symbolic.design.cross_products[key].level_pairs[0][:, None] * block_size + np.arange(block_size)
            products = _multiply_blocks(border_blocks[key], solved.swapaxes(1, 2))
            level_sums = np.bincount(indices.ravel(), products.ravel(), leading_blocks.size)
            leading_blocks -= level_sums.reshape(leading_blocks.shape)
        corner_blocks = symbolic.split_blocks(schur_inverse[tuple(symbolic.corner_indices)], symbolic.corner_keys)
        return {(0, 0): leading_blocks, **border_blocks, **corner_blocks}


def _flatten_blocks(blocks: MatrixBlocks, keys: Sequence[tuple[int, int]]) -> Array:
    """Concatenate the entries of `blocks` for `keys` into one flat array."""
    return np.concatenate([blocks[key].ravel() for key in keys])
