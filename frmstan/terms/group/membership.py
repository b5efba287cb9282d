"""The group levels that each row belongs to (one, or several under `mm()`), with their weights and strata."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from frmstan.data.columns import FloatArray, IntArray, as_factor, recode_levels
from frmstan.data.grouping import GroupingFactor, build_grouping_factor
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import format_names
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import GroupTerm, get_variable_name


@dataclass(frozen=True, eq=False)
class GroupStrata:
    """The strata of a grouping factor, which are the levels of its `by` variable, and each group level's stratum."""

    labels: tuple[str, ...]
    stratum_by_level: IntArray  # new levels follow the fitted levels


def compute_memberships(frame: ModelFrame, term: GroupTerm) -> GroupingFactor:
    """Return the grouping factor of `term` in `frame`, whose `level_indices` has a column for each membership.

    A label that is not in the training data becomes one new level for each stratum in which it occurs.
    """
    membership_columns = [(node,) for node in term.grouping] if term.options.is_multi_membership else [term.grouping]
    factors = [build_grouping_factor(frame, columns) for columns in membership_columns]
    grouping = (
        GroupingFactor(factors[0].levels, factors[0].level_indices[:, None], factors[0].new_levels)
        if len(factors) == 1
        else _merge_grouping_factors(factors)
    )
    if not (term.options.by and grouping.new_levels):
        return grouping
    stratum_labels, stratum_codes = _encode_strata(frame, term)
    indices, fitted_count = grouping.level_indices.copy(), len(grouping.levels)
    is_new = indices >= fitted_count
    new_indices, keys = pd.factorize((indices[is_new] - fitted_count) * len(stratum_labels) + stratum_codes[is_new])
    indices[is_new] = fitted_count + new_indices
    new_levels = tuple(grouping.new_levels[key // len(stratum_labels)] for key in keys)
    return GroupingFactor(grouping.levels, indices, new_levels)


def compute_group_strata(frame: ModelFrame, term: GroupTerm) -> GroupStrata:
    """Return the strata of `term` in `frame`. Raise an error if a level of the training data is in several strata."""
    grouping, (labels, codes) = compute_memberships(frame, term), _encode_strata(frame, term)
    stratum_by_level = np.zeros(len(grouping.levels) + len(grouping.new_levels), dtype=np.intp)
    stratum_by_level[grouping.level_indices] = codes
    if frame is not frame.training_frame:
        stratum_by_level[: len(grouping.levels)] = compute_group_strata(frame.training_frame, term).stratum_by_level
    elif len(split_levels := np.unique(grouping.level_indices[stratum_by_level[grouping.level_indices] != codes])):
        by = term.options.by[0]
        raise by.build_error(
            f"Each level of {term.group_name} must lie in one level of '{get_variable_name(by)}', but "
            f"{format_names((grouping.levels[level] for level in split_levels), 3)} lie in several. "
            f"For a separate sd in each level of '{get_variable_name(by)}', write (0 + {by} || {term.group_name})."
        )
    return GroupStrata(labels, stratum_by_level)


def compute_membership_weights(frame: ModelFrame, term: GroupTerm) -> FloatArray:
    """Return the `mm()` weights of `term` in `frame`, a column per membership. Rows sum to 1 unless `scale = FALSE`."""
    nodes = term.options.weights
    weights = np.column_stack([frame.evaluate_numeric(node) for node in nodes])
    if not term.options.normalizes_weights:
        return weights
    row_sums = weights.sum(axis=1, keepdims=True)
    if (is_invalid := (weights < 0).any(axis=1) | (row_sums[:, 0] == 0)).any():
        raise nodes[0].build_error(
            f"The weights in {frame.describe_row(int(is_invalid.argmax()))} are negative or all zero, so they cannot "
            "be scaled to sum to 1. Correct them, or write scale = FALSE."
        )
    return weights / row_sums


def _merge_grouping_factors(factors: list[GroupingFactor]) -> GroupingFactor:
    """Return one factor over the union of the levels of `factors`, with a column of level indices for each."""
    levels = tuple(dict.fromkeys(level for factor in factors for level in factor.levels))
    all_levels = tuple(dict.fromkeys((*levels, *(level for factor in factors for level in factor.new_levels))))
    indices = np.column_stack(
        [recode_levels(factor.level_indices, factor.levels + factor.new_levels, all_levels) for factor in factors]
    )
    return GroupingFactor(levels, indices, all_levels[len(levels) :])


def _encode_strata(frame: ModelFrame, term: GroupTerm) -> tuple[tuple[str, ...], IntArray]:
    """Return the stratum labels of `term`, and the stratum code of each row of `frame` for each membership."""

    def wrap_in_factor(node: Node) -> Node:
        return Call("factor", (node,), span=node.span)

    columns = (frame.evaluate_column(wrap_in_factor(node)) for node in term.options.by)
    factors = [as_factor(column) for column in columns]  # type: ignore[arg-type]
    labels = tuple(dict.fromkeys(level for factor in factors for level in factor.levels))
    return labels, np.column_stack([recode_levels(factor.codes, factor.levels, labels) for factor in factors])
