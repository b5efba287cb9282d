"""Dense and sparse factorizations of the Schur complement that remains after eliminating the largest grouping factor.

With crossed factors it is dense, and LAPACK factorizes it. If it is large and its factor stays sparse, as with nested
factors, QDLDL does. Both raise LinAlgError unless the matrix is positive definite.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from frmstan.ir.expr import Array

_DENSE_ENTRY_THRESHOLD = 100_000  # a matrix with at most this many entries is always dense
_MAX_SPARSE_DENSITY = 0.08  # above this proportion of nonzero entries, BLAS is faster than sparse arithmetic
_SPARSE_COST_RATIO = 1000  # the cost of one operation in the sparse inverse, relative to one in LAPACK
_MAX_CHUNK_ENTRIES = 2**20


class SparsityPattern:
    """A callable that builds a dense or sparse matrix of `shape` from the values at `rows` and `columns`."""

    def __init__(self, rows: Array, columns: Array, shape: tuple[int, int]) -> None:
        self.row_indices, self.column_indices, self.shape = rows, columns, shape
        self.is_dense = shape[0] * shape[1] <= max(_DENSE_ENTRY_THRESHOLD, len(rows) / _MAX_SPARSE_DENSITY)
        if not self.is_dense:
            # Each entry holds the index of its value.
            self._index_matrix = sparse.csr_array((np.arange(len(rows)), (rows, columns)), shape=shape)

    def __call__(self, values: Array) -> Any:
        if not self.is_dense:
            index_matrix = self._index_matrix
            return sparse.csr_array(
                (values[index_matrix.data], index_matrix.indices, index_matrix.indptr), shape=self.shape
            )
        matrix = np.zeros(self.shape)
        matrix[self.row_indices, self.column_indices] = values
        return matrix

    def compute_product_entries(self, left: Any, right: Any) -> Array:
        """Return the entries of `left @ right` in this pattern. A large dense product is computed in chunks."""
        if self.is_dense or sparse.issparse(right):
            return (left @ right)[self.row_indices, self.column_indices]
        values, index_matrix = np.empty(len(self.row_indices)), self._index_matrix
        chunk_size = max(1, _MAX_CHUNK_ENTRIES // self.shape[1])
        for start in range(0, self.shape[0], chunk_size):
            stop = min(start + chunk_size, self.shape[0])
            indices = index_matrix.data[index_matrix.indptr[start] : index_matrix.indptr[stop]]
            chunk = left[start:stop] @ right
            values[indices] = chunk[self.row_indices[indices] - start, self.column_indices[indices]]
        return values


class DenseCholesky:
    """The Cholesky factorization of `matrix` by LAPACK."""

    def __init__(self, matrix: Any) -> None:
        self._factor, status = lapack.dpotrf(matrix.toarray() if sparse.issparse(matrix) else matrix, lower=True)
        if status:
            raise np.linalg.LinAlgError
        self.log_determinant = 2 * np.log(self._factor.diagonal()).sum()

    def solve(self, vector: Array) -> Array:
        return lapack.dpotrs(self._factor, vector, lower=True)[0]

    def compute_inverse(self) -> Array:
        """Return the full inverse of the matrix."""
        lower = lapack.dpotri(self._factor, lower=True)[0]
        inverse = np.add(lower, lower.T, order="C")
        np.fill_diagonal(inverse, lower.diagonal())
        return inverse

    def transform_noise(self, noise: Array) -> Array:
        """Transform each column of the standard normal `noise` to have the inverse of the matrix as its covariance."""
        return solve_triangular(self._factor, noise, lower=True, trans="T")


class SparseCholesky:
    """The LDL' factorization of `matrix` by QDLDL. `pattern` holds the entries of the inverse that are needed."""

    def __init__(self, matrix: Any, pattern: sparse.coo_array) -> None:
        import qdldl

        try:
            self._solver = qdldl.Solver(sparse.csc_matrix(matrix))
        except RuntimeError as error:
            raise np.linalg.LinAlgError from error
        self.strict_lower_factor, self._pivots, self._permutation = self._solver.factors()
        if not (self._pivots > 0).all():
            raise np.linalg.LinAlgError
        self._pattern, self.log_determinant = pattern, np.log(self._pivots).sum()

    def solve(self, vector: Array) -> Array:
        return self._solver.solve(vector)

    @cached_property
    def _inverse_factor(self) -> sparse.csr_array:
        """A matrix R such that R R' is the inverse.

        N = `strict_lower_factor` is nilpotent, so the product (I + N)^-1 = (I - N)(I + N^2)(I + N^4)... is finite.
        """
        power = -sparse.csr_array(self.strict_lower_factor)
        inverse = sparse.eye_array(len(self._pivots), format="csr")
        while power.nnz:
            inverse, power = inverse + power @ inverse, power @ power
        return sparse.csr_array(inverse.T @ sparse.diags_array(self._pivots**-0.5))[np.argsort(self._permutation)]

    def compute_inverse(self) -> sparse.csr_array:
        """Return the entries of the inverse of the matrix that are in the pattern."""
        rows, columns = self._pattern.coords
        values = self._inverse_factor[rows].multiply(self._inverse_factor[columns]).sum(axis=1)
        return sparse.csr_array((values, (rows, columns)), shape=self._pattern.shape)

    def transform_noise(self, noise: Array) -> Array:
        """Transform each column of the standard normal `noise` to have the inverse of the matrix as its covariance."""
        return self._inverse_factor @ noise


def select_factorization(
    border: SparsityPattern, corner: SparsityPattern
) -> Callable[[Any], DenseCholesky | SparseCholesky]:
    """Return the faster factorization for the Schur complement of a matrix with the patterns `border` and `corner`."""
    if border.is_dense or corner.is_dense:
        return DenseCholesky
    ones = border(np.ones(len(border.row_indices)))
    pattern = ones.T @ ones + corner(np.ones(len(corner.row_indices)))
    size = pattern.shape[0]
    if pattern.nnz > _MAX_SPARSE_DENSITY * size**2:
        return DenseCholesky
    # Measure the fill-in on a diagonally dominant matrix with the same pattern.
    trial = SparseCholesky(pattern + sparse.diags_array(pattern.sum(axis=1)), pattern)
    operation_count = np.square(np.diff(trial.strict_lower_factor.tocsc().indptr), dtype=float).sum()
    is_sparse_faster = _SPARSE_COST_RATIO * operation_count < size**3
    return partial(SparseCholesky, pattern=pattern.tocoo()) if is_sparse_faster else DenseCholesky
