"""The adjacency graph of the areas of `car()`, and the constants that its density needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from frmstan.data.columns import FloatArray, IntArray
from frmstan.data.data2 import get_data2_matrix, validate_symmetric
from frmstan.data.model_frame import ModelFrame
from frmstan.formula.syntax import Node
from frmstan.terms.autocor.row_labels import match_matrix_rows

_SOLVE_CHUNK_SIZE = 256  # right-hand sides per sparse solve, which limits memory


@dataclass(frozen=True, eq=False)
class AdjacencyGraph:
    """An undirected graph of areas. W is its adjacency matrix, and D the diagonal matrix of its degrees."""

    adjacency: Any  # a sparse symmetric matrix of positive weights
    labels: Sequence[str]

    @classmethod
    def from_data2(cls, frame: ModelFrame, node: Node, levels: Sequence[str] | None) -> AdjacencyGraph:
        """Read the matrix `node`, restricted to `levels` as in brms. If `levels` is None, each row is an area."""
        matrix = get_data2_matrix(frame, node)
        indices = (
            match_matrix_rows(frame, node) if levels is None else matrix.find_row_indices(levels, node, "the areas")
        )
        weights = matrix.sparse[indices][:, indices]
        adjacency = (weights != 0).astype(float)
        if (adjacency != adjacency.T).nnz or adjacency.diagonal().any() or (weights < 0).nnz or not adjacency.nnz:
            raise node.build_error(
                f"'{node}' must be an adjacency matrix: symmetric, non-negative, zero on the diagonal, and positive "
                "for at least one pair of areas in the data. Correct the matrix."
            )
        if (weights != adjacency).nnz and not frame.transform_state.is_first_revision:
            adjacency = validate_symmetric(weights, node, f"For neighbors of equal weight, pass ({node} > 0).")
        return cls(adjacency, [frame.describe_row(row) for row in range(frame.row_count)] if levels is None else levels)

    @cached_property
    def edges(self) -> IntArray:
        """The index pairs (i, j) of adjacent areas with i < j, one pair per row."""
        pairs = np.column_stack(self.adjacency.nonzero()).astype(np.intp)
        return pairs[pairs[:, 0] < pairs[:, 1]]

    @cached_property
    def edge_weights(self) -> FloatArray:
        return np.asarray(self.adjacency[self.edges[:, 0], self.edges[:, 1]])

    @cached_property
    def degrees(self) -> FloatArray:
        """Each area's total edge weight, which with weights of 1 is its number of neighbors."""
        return np.asarray(self.adjacency.sum(axis=1))

    @cached_property
    def component_count(self) -> int:
        """The number of connected components."""
        from scipy.sparse.csgraph import connected_components

        return int(connected_components(self.adjacency)[0])

    def compute_eigenvalues(self) -> FloatArray:
        """Return the eigenvalues of D^-1 W, clipped at their exact upper bound 1 to remove rounding error."""
        scale = self.degrees**-0.5
        return np.minimum(np.linalg.eigvalsh(scale[:, None] * self.adjacency.toarray() * scale), 1)

    def compute_log_determinant(self) -> float:
        """Return the log determinant of D - W on the subspace of zero-sum vectors, by the matrix-tree theorem."""
        return float(np.log(np.abs(self._reduced_laplacian_lu.U.diagonal())).sum() + np.log(len(self.degrees)))

    def compute_bym2_scaling_factor(self) -> float:
        """Return the geometric mean of the diagonal of the pseudo-inverse of D - W."""
        size, solve = len(self.degrees), self._reduced_laplacian_lu.solve
        diagonal_chunks = [
            np.diagonal(solve(np.eye(size - 1, min(_SOLVE_CHUNK_SIZE, size - 1 - start), -start)), -start).copy()
            for start in range(0, size - 1, _SOLVE_CHUNK_SIZE)
        ]
        # The pseudo-inverse is the inverse of the reduced Laplacian, padded with zeros and double-centered.
        row_means = np.append(solve(np.ones(size - 1)), 0) / size
        return float(np.exp(np.log(np.concatenate([*diagonal_chunks, [0]]) - 2 * row_means + row_means.mean()).mean()))

    @cached_property
    def _reduced_laplacian_lu(self) -> Any:
        """The sparse LU factorization of D - W without its last row and column."""
        from scipy.sparse.csgraph import laplacian
        from scipy.sparse.linalg import splu

        return splu(laplacian(self.adjacency).tocsc()[:-1, :-1], permc_spec="MMD_AT_PLUS_A")
