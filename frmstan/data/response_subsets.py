"""The model frame of each response in a multivariate model, where `subset()` can give responses different rows."""

from collections.abc import Callable, ItemsView, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from frmstan.data import state_keys
from frmstan.data.columns import BoolArray, is_missing
from frmstan.data.contrasts import validate_contrasts
from frmstan.data.grouping import build_grouping_factor
from frmstan.data.model_frame import ModelFrame, is_contrast_key_used
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.formula.syntax import Node, find_variable_names


class ResponseColumns(NamedTuple):
    """The data expressions that one response evaluates. Missing values in `optional_nodes` drop no row."""

    response_name: str
    subset: Node | None
    required_nodes: Sequence[Node]
    optional_nodes: Sequence[Node]
    groupings: Sequence[tuple[Node, ...]]  # grouping factors, whose levels are shared with the other responses


class _NamespacedState(TransformState):
    """A view of `model_state` that stores new entries under the namespace of one response.

    An entry that the model already has is shared, unless the response has its own.
    """

    def __init__(self, model_state: TransformState, response_name: str) -> None:
        self._model_state, self._response_name = model_state, response_name

    def get_or_fit[T](self, key: str, compute: Callable[[], T]) -> T:
        namespaced_key = state_keys.format_subset_key(self._response_name, key)
        is_shared = key in self._model_state and namespaced_key not in self._model_state
        return self._model_state.get_or_fit(key if is_shared else namespaced_key, compute)

    def items(self) -> ItemsView[str, Any]:
        return self._model_state.items()


def build_training_frames(
    table: Table, responses: Sequence[ResponseColumns], transform_state: TransformState, contrasts: object
) -> list[ModelFrame]:
    """Return the training frame of the model on `table`, followed by that of each of `responses`.

    A missing value drops its row only if a response that requires the column includes that row in its subset.
    """
    required_nodes = [node for response in responses for node in response.required_nodes]
    optional_nodes = [node for response in responses for node in response.optional_nodes]
    if not (subsets := [response.subset for response in responses if response.subset]):
        return [ModelFrame.from_training_data(table, required_nodes, transform_state, contrasts, optional_nodes)] * (
            1 + len(responses)
        )
    subset_frame = ModelFrame.from_training_data(
        table, subsets, transform_state, None, [*required_nodes, *optional_nodes]
    )
    table, masks = subset_frame.table, [_evaluate_subset_mask(subset_frame, response.subset) for response in responses]
    row_mask = np.logical_or.reduce(masks) & ~_find_incomplete_rows(table, responses, masks)
    codings, frames = validate_contrasts(contrasts), [ModelFrame(table, row_mask, transform_state)]
    unmatched_contrasts = {
        key: coding for key, coding in codings.items() if not is_contrast_key_used(key, required_nodes)
    }
    frames[0].set_contrasts([], unmatched_contrasts)  # raises an error if there are any
    for response, mask in zip(responses, masks, strict=True):
        if not (row_mask & mask).any():
            raise FrmstanError(
                f"No complete row is left for the response '{response.response_name}'. Check its subset()."
            )
        frames.append(
            ModelFrame(
                table, row_mask & mask, _NamespacedState(transform_state, response.response_name), subset_mask=mask
            )
        )
        frames[-1].set_contrasts(response.required_nodes, _select_contrasts(response, codings))
    for nodes in dict.fromkeys(nodes for response in responses for nodes in response.groupings):
        grouping_masks = [mask for response, mask in zip(responses, masks, strict=True) if nodes in response.groupings]
        build_grouping_factor(
            ModelFrame(table, row_mask & np.logical_or.reduce(grouping_masks), transform_state), nodes
        )
    return frames


def _select_contrasts(response: ResponseColumns, codings: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of `codings` whose keys refer to a variable of `response`."""
    return {key: coding for key, coding in codings.items() if is_contrast_key_used(key, response.required_nodes)}


def _evaluate_subset_mask(frame: ModelFrame, subset: Node | None) -> BoolArray:
    """Return a mask over `frame.table` of the rows in use that `subset` selects. None selects all of them."""
    values = np.ones(frame.row_count) if subset is None else frame.evaluate_numeric(subset)
    if subset is not None and not np.isin(values, (0, 1)).all():
        raise subset.build_error("subset() needs TRUE or FALSE in each row, as in subset(arm == 'a').")
    mask = np.zeros(len(frame.table), dtype=bool)
    mask[frame.row_indices] = values == 1
    return mask


def _find_incomplete_rows(table: Table, responses: Sequence[ResponseColumns], masks: Sequence[BoolArray]) -> BoolArray:
    """Return a mask of the rows where one of `responses` lacks a required value within its mask, and warn of them."""
    is_incomplete, incomplete_columns = np.zeros(len(table), dtype=bool), {}
    for response, mask in zip(responses, masks, strict=True):
        for name in (name for node in response.required_nodes for name in find_variable_names(node) if name in table):
            if (missing := is_missing(table.get_column(name)) & mask).any():
                is_incomplete |= missing
                incomplete_columns[name] = True
    if incomplete_columns:
        emit_warning(
            f"Dropped {is_incomplete.sum():,} of {len(table):,} rows "
            f"with missing values in {format_names(incomplete_columns)}."
        )
    return is_incomplete
