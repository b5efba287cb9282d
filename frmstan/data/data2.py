"""The named square matrices of the `data2` argument. The transform state holds them, so saved fits include them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from frmstan.data import state_keys
from frmstan.data.columns import FloatArray, IntArray
from frmstan.data.dtypes import format_level
from frmstan.data.model_frame import ModelFrame
from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.formula.syntax import Name, Node

_MAX_SPARSE_DENSITY = 0.1
_SYMMETRY_TOLERANCE = 1e-8  # relative to the largest entry; allows for values that were rounded in a file


@dataclass(frozen=True, eq=False)
class LabeledMatrix:
    """A dense or sparse square matrix, with the same labels on its rows and columns, or with none."""

    size: int
    entries: FloatArray  # the dense matrix, or the values at `nonzero_indices`
    nonzero_indices: IntArray | None  # the row indices and the column indices; None if dense
    labels: tuple[str, ...] | None
    has_default_axes: bool = False  # a DataFrame whose axes count from 0, which may or may not be meant as labels

    @property
    def dense(self) -> FloatArray:
        """The matrix as a NumPy array."""
        return self.entries if self.nonzero_indices is None else np.asarray(self.sparse.toarray())

    @property
    def sparse(self) -> Any:
        """The matrix as a SciPy CSR array."""
        from scipy.sparse import csr_array

        return csr_array(
            self.entries if self.nonzero_indices is None else (self.entries, self.nonzero_indices),
            (self.size, self.size),
        )

    def resolve_row_labels(self, levels: Sequence[str], node: Node, subject: str) -> tuple[str, ...]:
        """Return the row labels. An unlabeled matrix is accepted only if `levels` are its row numbers.

        For the error message, `node` names the matrix and `subject` names the factor that has `levels`.
        """
        labels = self.labels or infer_index_labels(levels, self.size)
        if labels is None:
            raise node.build_error(
                f"'{node}' has no labels to match to the levels of {subject}. "
                f"Pass pd.DataFrame({node}, index=levels, columns=levels), with the levels in the order of its rows."
            )
        return labels

    def find_row_indices(self, levels: Sequence[str], node: Node, subject: str) -> IntArray:
        """Return the row index of each of `levels`. `node` and `subject` are as in `resolve_row_labels`."""
        labels = self.resolve_row_labels(levels, node, subject)
        row_indices = {label: index for index, label in enumerate(labels)}
        if absent := [level for level in levels if level not in row_indices]:
            raise node.build_error(
                f"'{node}' has no row for {format_names(absent)} of {subject}. "
                f"Its labels are {format_names(labels, 4)}. Add the rows, or correct the labels."
            )
        return np.array([row_indices[level] for level in levels], dtype=np.intp)

    def get_submatrix(self, indices: IntArray) -> FloatArray:
        """Return the rows and columns at `indices`, as a dense matrix."""
        return self.dense[np.ix_(indices, indices)]


def build_state_from_data2(data2: object) -> TransformState:
    """Return the initial transform state of a new model, which holds the validated matrices of `data2`."""
    if data2 is not None and not (isinstance(data2, Mapping) and all(isinstance(name, str) for name in data2)):
        raise FrmstanError('data2 must be a dict of matrices by name, such as {"A": A}.')
    matrices = {name: _convert_matrix(name, matrix) for name, matrix in (data2 or {}).items()}
    records = {name: _serialize_matrix(matrix) for name, matrix in matrices.items()}
    return TransformState({state_keys.DATA2: records} if records else None)


def get_data2_matrices(transform_state: TransformState) -> dict[str, LabeledMatrix]:
    """Return the matrices in `transform_state` by name, in a form that `build_state_from_data2` accepts."""
    return {
        name: _deserialize_matrix(record)
        for name, record in dict(transform_state.items()).get(state_keys.DATA2, {}).items()
    }


def _serialize_matrix(matrix: LabeledMatrix) -> dict[str, Any]:
    """Return the record of `matrix` that saved fits store."""
    record = {"size": matrix.size, "entries": matrix.entries, "cells": matrix.nonzero_indices, "labels": matrix.labels}
    return record | {"has_default_axes": True} if matrix.has_default_axes else record


def _deserialize_matrix(record: Mapping[str, Any]) -> LabeledMatrix:
    """Rebuild a matrix from the `record` of `_serialize_matrix`."""
    has_default_axes = record.get("has_default_axes", False)
    return LabeledMatrix(record["size"], record["entries"], record["cells"], record["labels"], has_default_axes)


def get_data2_matrix(frame: ModelFrame, node: Node) -> LabeledMatrix:
    """Return the matrix of `frame`'s model that the name `node` refers to."""
    matrices = get_data2_matrices(frame.transform_state)
    if not isinstance(node, Name):
        raise node.build_error('Expected the name of a matrix in data2, such as A for data2={"A": A}.')
    if node.text not in matrices:
        remedy = format_suggestion(node.text, matrices) if matrices else f"Pass data2={{{node.text!r}: matrix}}."
        raise node.build_error(f"data2 has no matrix '{node.text}'. {remedy}")
    return matrices[node.text]


def validate_symmetric(values: Any, node: Node, remedy: str = "Correct it.") -> Any:
    """Return the matrix `values` made exactly symmetric, or raise an error at `node` that ends with `remedy`."""
    differences = abs(values - values.T)
    if differences.max() > _SYMMETRY_TOLERANCE * abs(values).max():
        raise node.build_error(
            f"'{node}' must be symmetric, but differs from its transpose by {differences.max():.3g}. {remedy}"
        )
    return (values + values.T) / 2


def compute_covariance_cholesky(values: FloatArray, node: Node) -> FloatArray:
    """Return the Cholesky factor of the user's covariance matrix `values`. Errors underline `node`."""
    try:
        return np.asarray(np.linalg.cholesky(validate_symmetric(values, node)), dtype=np.float64)
    except np.linalg.LinAlgError:
        raise node.build_error(
            f"'{node}' must be positive definite, but its smallest eigenvalue is {np.linalg.eigvalsh(values)[0]:.3g}. "
            "Check that it is a covariance matrix, and that no row repeats or combines others."
        ) from None


def infer_index_labels(levels: Sequence[str], size: int) -> tuple[str, ...] | None:
    """Return `size` row numbers as labels, from 0 or from 1, if exactly one of those contains all `levels`."""
    numberings = (tuple(map(str, range(start, start + size))) for start in (0, 1))
    matches = [labels for labels in numberings if set(levels) <= set(labels)]
    return matches[0] if len(matches) == 1 else None


def _convert_matrix(name: str, matrix: Any) -> LabeledMatrix:
    """Validate and convert `matrix`, the entry `name` of `data2`: an array, a DataFrame or a sparse matrix."""
    if isinstance(matrix, LabeledMatrix):
        return matrix
    if hasattr(matrix, "coords"):  # xarray
        matrix = matrix.to_pandas()
    sparse = matrix.tocoo() if hasattr(matrix, "tocoo") else None
    try:
        values = np.array(matrix if sparse is None else sparse.data)
        values = values.astype(np.float64, casting="unsafe" if values.dtype == object else "same_kind")
    except TypeError, ValueError:
        raise FrmstanError(f"'{name}' in data2 must hold only numbers. A DataFrame's labels go in its index.") from None
    shape = values.shape if sparse is None else sparse.shape
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise FrmstanError(f"'{name}' in data2 must be a square matrix, but its shape is {shape}.")
    if not np.isfinite(values).all():
        raise FrmstanError(f"'{name}' in data2 has missing or infinite entries. Replace them with finite numbers.")
    if sparse is not None:
        return LabeledMatrix(int(shape[0]), values, np.array([sparse.row, sparse.col], dtype=np.intp), None)
    row_labels, column_labels = (
        _read_axis_labels(name, getattr(matrix, "axes", [None])[0]),
        _read_axis_labels(name, getattr(matrix, "columns", None)),
    )
    if row_labels and column_labels and set(row_labels) == set(column_labels):
        values = values[:, pd.Index(column_labels).get_indexer(pd.Index(row_labels))]
    elif row_labels and column_labels and set(row_labels) & set(column_labels):
        unmatched_labels = sorted(set(row_labels) ^ set(column_labels))
        raise FrmstanError(
            f"'{name}' in data2 has {format_names(unmatched_labels)} on only one axis. "
            "Give the rows and the columns the same labels."
        )
    labels = row_labels or column_labels
    has_default_axes = labels is None and isinstance(matrix, pd.DataFrame)
    if np.count_nonzero(values) > _MAX_SPARSE_DENSITY * values.size:
        return LabeledMatrix(len(values), values, None, labels, has_default_axes)
    return LabeledMatrix(len(values), values[values != 0], np.array(values.nonzero()), labels, has_default_axes)


def _read_axis_labels(name: str, axis: Any) -> tuple[str, ...] | None:
    """Return the labels of the pandas index `axis` of the matrix `name`, or None if it has none."""
    if axis is None or (isinstance(axis, pd.RangeIndex) and axis.equals(pd.RangeIndex(len(axis)))):
        return None  # pandas's default for an unlabeled axis
    labels = tuple(map(format_level, axis))
    if duplicates := [label for label, count in Counter(labels).items() if count > 1]:
        raise FrmstanError(
            f"'{name}' in data2 has the label {format_names(duplicates)} more than once. Make them distinct."
        )
    return labels
