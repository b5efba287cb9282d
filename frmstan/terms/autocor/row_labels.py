"""Matches the rows of a matrix to the observations, for `fcor()`, `sar()` and `car()` without `gr`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from frmstan.data.columns import IntArray, as_factor, recode_levels
from frmstan.data.data2 import LabeledMatrix, get_data2_matrices, get_data2_matrix, infer_index_labels
from frmstan.data.dtypes import format_level
from frmstan.data.grouping import build_grouping_factor
from frmstan.data.model_frame import ModelFrame
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError, format_names
from frmstan.formula.syntax import Name, Node, find_variable_names
from frmstan.formula.term_algebra import ExpandedTerms
from frmstan.terms.term_kind import find_term_calls


def match_matrix_rows(frame: ModelFrame, node: Node, label_columns: tuple[Node, ...] = ()) -> IntArray:
    """Return the index in the matrix `node` of each row of `frame`.

    The rows' labels are in `label_columns`, or else in the data's index or in the one column that has them.
    A matrix without labels is matched by position.
    """
    matrix = get_data2_matrix(frame, node)
    if label_columns:
        return _match_by_columns(frame, node, label_columns)
    if matrix.labels is None or frame.transform_state.is_first_revision:
        return _match_by_position(frame, node)
    candidates = match_label_columns(frame.table, matrix)
    if (index_match := _match_index(frame.table.index, matrix.labels)) is not None:
        # An index of integers may only number the rows, so it does not override a column.
        candidates = (candidates if frame.table.index.dtype.kind in "iu" else {}) | {"the index": index_match}
    candidates = {
        name: indices[frame.row_indices]
        for name, indices in candidates.items()
        if indices[frame.row_indices].min() >= 0
    }
    if len({indices.tobytes() for indices in candidates.values()}) == 1:
        return next(iter(candidates.values()))
    cause = "neither the index nor any column of the data contains one of those labels in every row"
    if candidates:
        cause = f"{format_names(candidates)} contain those labels in different orders"
    raise node.build_error(
        f"'{node}' has the labels {format_names(matrix.labels, 4)}, but {cause}. Name the column that holds each row's "
        f"label with gr. To match by position, pass {node}.to_numpy()."
    )


def find_label_columns(
    functions: Sequence[str], terms: ExpandedTerms, table: Table, transform_state: TransformState
) -> list[Node]:
    """Return the columns of `table` that match the row labels of the matrices that calls of `functions` use."""
    names = {name for call in find_term_calls(terms, *functions) for name in find_variable_names(call)}
    used_matrices = (matrix for name, matrix in get_data2_matrices(transform_state).items() if name in names)
    return [Name(column) for matrix in used_matrices for column in match_label_columns(table, matrix)]


def match_label_columns(table: Table, matrix: LabeledMatrix) -> dict[str, IntArray]:
    """Return each row's index in `matrix`, for each column of `table` that gives every row its own label."""
    matches = {}
    for name in table.column_names if matrix.labels else ():
        try:
            factor = as_factor(table.get_column(name))
        except FrmstanError:
            continue  # a column that the model does not use may have an unsupported type
        if _is_unique_match(indices := recode_levels(factor.codes, factor.levels, matrix.labels or ()), matrix.size):
            matches[name] = indices
    return matches


def _match_index(index: pd.Index, labels: Sequence[str]) -> IntArray | None:
    """Return the position in `labels` of each value of `index`, or None unless the match is one-to-one."""
    values: Sequence[str] = [format_level(value) for value in index]
    if index.equals(pd.RangeIndex(len(index))):
        # A default index numbers the rows, which R counts from 1 and pandas from 0.
        values = infer_index_labels(labels, len(index)) or ()
    indices = recode_levels(np.arange(len(values)), values, labels)
    return indices if values and _is_unique_match(indices, len(labels)) else None


def _is_unique_match(indices: IntArray, label_count: int) -> bool:
    """Check that `indices` are distinct, and cover all rows or all labels.

    An unmatched row has the index -1, and is allowed because it may be dropped later.
    """
    matched = indices[indices >= 0]
    return len(np.unique(matched)) == len(matched) == min(len(indices), label_count)


def _match_by_columns(frame: ModelFrame, node: Node, label_columns: tuple[Node, ...]) -> IntArray:
    """Return the index in the matrix `node` of each row's label in `label_columns`, which must be unique."""
    groups = build_grouping_factor(frame, label_columns)
    if (row_counts := np.bincount(groups.level_indices)).max() > 1:
        raise label_columns[0].build_error(
            f"gr must give each row its own label, but {row_counts.max():,} rows have "
            f"'{groups.levels[row_counts.argmax()]}'. For several rows per label, write (1 | gr(g, cov = {node}))."
        )
    return get_data2_matrix(frame, node).find_row_indices(groups.levels, node, "gr")[groups.level_indices]


def _match_by_position(frame: ModelFrame, node: Node) -> IntArray:
    """Return the positions of the rows in use, in a matrix that has either those rows or all of the table's."""
    matrix, index = get_data2_matrix(frame, node), frame.table.index
    if matrix.size not in (frame.row_count, len(frame.table)):
        raise node.build_error(
            f"'{node}' has {matrix.size:,} rows, but the data has {frame.row_count:,}. "
            "It needs a row and a column for each row of the data, in the same order."
        )
    if matrix.has_default_axes and set(index) == set(range(matrix.size)) and not index.is_monotonic_increasing:
        raise node.build_error(
            f"'{node}' has the default labels 0 to {matrix.size - 1:,}, and the data's index has them in another "
            f"order. To match by label, pass data.sort_index(); to match by position, pass {node}.to_numpy()."
        )
    return np.arange(matrix.size) if matrix.size == frame.row_count else frame.row_indices
