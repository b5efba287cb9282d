"""Grouping factors, stored as one level index per row rather than as an indicator matrix."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from frmstan.data import state_keys
from frmstan.data.columns import Factor, IntArray, Numeric, as_factor, find_used_levels, recode_levels
from frmstan.data.model_frame import ModelFrame
from frmstan.data.r_eval.unsupported import reject_unsupported_syntax
from frmstan.errors import MissingColumnError, format_suggestion
from frmstan.formula.labels import sanitize_level_label
from frmstan.formula.syntax import Name, Node


@dataclass(frozen=True, eq=False)
class GroupingFactor:
    """The group of each row. `level_indices` are zero-based indices into `levels + new_levels`.

    `new_levels` are the groups that do not occur in the training data.
    """

    levels: tuple[str, ...]
    level_indices: IntArray
    new_levels: tuple[str, ...] = ()


def build_grouping_factor(frame: ModelFrame, nodes: tuple[Node, ...]) -> GroupingFactor:
    """Group the rows of `frame` by the column in `nodes`, or by the combinations of several columns.

    In new data, a missing value or an absent column counts as the label "NA".
    """
    names = [_validate_grouping_column(frame.training_frame, node) for node in nodes]
    level_indices: IntArray | None = None

    def fit_groups() -> list[list[str]]:
        nonlocal level_indices
        labels_by_column, training_indices = _fit_groups([_read_factor(frame.training_frame, name) for name in names])
        level_indices = training_indices if frame is frame.training_frame else None
        return labels_by_column

    # The label of each group in each grouping column.
    labels_by_column = frame.transform_state.get_or_fit(state_keys.format_group_levels_key(nodes), fit_groups)
    labels_key = state_keys.format_group_labels_key(nodes)
    levels = tuple(frame.transform_state.get_or_fit(labels_key, lambda: _build_unique_labels(labels_by_column)))
    if level_indices is not None:
        return GroupingFactor(levels, level_indices)
    return GroupingFactor(levels, *_match_groups(labels_by_column, [_read_factor(frame, name) for name in names]))


def _validate_grouping_column(training_frame: ModelFrame, node: Node) -> str:
    """Return the column name `node`. Raise an error unless `training_frame` has it, with no infinite values."""
    if not isinstance(node, Name):
        reject_unsupported_syntax(node)
        raise node.build_error(
            "A grouping factor must be a column name, as in (1 | g) or (1 | a:b). Numeric columns are read as labels."
        )
    if node.text not in training_frame.table:
        raise node.build_error(
            f"The data has no column '{node.text}'. {format_suggestion(node.text, training_frame.table.column_names)}",
            MissingColumnError,
        )
    column = training_frame.table.get_column(node.text)
    if isinstance(column, Numeric) and (is_infinite := np.isinf(column.values)[training_frame.row_indices]).any():
        row_description = training_frame.describe_row(int(is_infinite.argmax()))
        raise node.build_error(f"'{node.text}' is infinite in {row_description}. Correct or remove that row.")
    return node.text


def _read_factor(frame: ModelFrame, name: str) -> Factor:
    """Return the column `name` as a factor on the rows of `frame`. An absent column is missing in every row."""
    if name not in frame.table:
        return Factor(np.full(frame.row_count, -1), ())
    factor = as_factor(frame.table.get_column(name))
    return Factor(factor.codes[frame.row_indices], factor.levels)


def _factorize_rows(columns: Sequence[IntArray]) -> tuple[IntArray, IntArray]:
    """Number the distinct rows of the code arrays `columns` in order of first appearance.

    Return the group index of each row, and the index of one row of each group.
    """
    group_indices = np.zeros(len(columns[0]), dtype=np.intp)
    for codes in columns:
        group_indices, _ = pd.factorize(group_indices * (codes.max() + 2) + codes + 1)
    representative_rows = np.empty(group_indices.max() + 1, dtype=np.intp)
    representative_rows[group_indices] = np.arange(len(group_indices))
    return group_indices, representative_rows


def _fit_groups(factors: list[Factor]) -> tuple[list[list[str]], IntArray]:
    """Return the label that each of `factors` has in each observed group, and the group index of each row."""
    if len(factors) == 1:
        levels = find_used_levels(factors[0].codes, factors[0].levels)
        return [levels], recode_levels(factors[0].codes, factors[0].levels, levels)
    group_indices, representative_rows = _factorize_rows([factor.codes for factor in factors])
    label_tuples = list(zip(*(_get_row_labels(factor, representative_rows) for factor in factors), strict=True))
    # brms sorts combined groups by their joined labels, whatever order the columns' own levels have.
    sort_keys = [("_".join(labels), labels) for labels in label_tuples]
    order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    return [_get_row_labels(factor, representative_rows[order]) for factor in factors], np.argsort(order)[group_indices]


def _get_row_labels(factor: Factor, row_indices: IntArray) -> list[str]:
    """Return the labels of `factor` at `row_indices`, with "NA" for a missing value."""
    return np.array([*factor.levels, "NA"], dtype=object)[factor.codes[row_indices]].tolist()


def _match_groups(labels_by_column: list[list[str]], factors: list[Factor]) -> tuple[IntArray, tuple[str, ...]]:
    """Match the rows of `factors` to the training groups `labels_by_column`.

    Return the group index of each row, and the labels of the new groups. The training groups are factorized together
    with the rows and precede them, so they keep their indices.
    """
    columns = []
    for labels, factor in zip(labels_by_column, factors, strict=True):
        all_levels = list(dict.fromkeys((*labels, *factor.levels)))
        training_codes = recode_levels(np.arange(len(labels)), labels, all_levels)
        columns.append(np.concatenate([training_codes, recode_levels(factor.codes, factor.levels, all_levels)]))
    group_indices, representative_rows = _factorize_rows(columns)
    group_count = len(labels_by_column[0])
    new_label_tuples = zip(
        *(_get_row_labels(factor, representative_rows[group_count:] - group_count) for factor in factors), strict=True
    )
    return group_indices[group_count:], tuple(map("_".join, new_label_tuples))


def _build_unique_labels(labels_by_column: list[list[str]]) -> list[str]:
    """Return one label per group, joining its entries in `labels_by_column` with '_'.

    In labels that would collide once sanitized, whitespace, '%' and (for several columns) '_' are percent-encoded.
    """
    label_tuples = list(zip(*labels_by_column, strict=True))
    labels = ["_".join(label_tuple) for label_tuple in label_tuples]
    ambiguous_pattern = re.compile(r"[%\s_]" if len(labels_by_column) > 1 else r"[%\s]", re.ASCII)
    while len(counts := Counter(sanitized := list(map(sanitize_level_label, labels)))) < len(labels):
        for index in (index for index, label in enumerate(sanitized) if counts[label] > 1):
            labels[index] = "_".join(
                ambiguous_pattern.sub(lambda match: f"%{ord(match[0]):02X}", component)
                for component in label_tuples[index]
            )
    return labels
