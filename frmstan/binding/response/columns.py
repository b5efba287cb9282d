"""Helpers that read and validate the columns of a formula's left-hand side."""

from collections.abc import Callable

import numpy as np

from frmstan.data.model_frame import ModelFrame
from frmstan.families.support import COUNTS, Support
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import get_variable_name
from frmstan.ir.expr import Array, Data, Dim

RESPONSE_SECTION = "response"


def make_response_data(
    name: str,
    encode: Callable[[ModelFrame], Array],
    support: Support,
    frame: ModelFrame,
    shape: tuple[Dim, ...],
    comment: str,
) -> Data:
    """Create the data `name` with the value `encode(frame)`. Its Stan type and bounds follow from `support`."""
    return Data(
        name,
        encode(frame),
        shape=shape,
        kind="int" if support.is_integer and len(shape) == 1 else "real",
        lower=support.lower if np.isfinite(support.lower) else None,
        upper=support.upper if support.upper < COUNTS.upper else None,
        comment=comment,
        section=RESPONSE_SECTION,
        encode=encode,
    )


def read_column_in_support(support: Support, subject: str, node: Node, frame: ModelFrame) -> Array:
    """Evaluate `node` on `frame`. If a value is outside `support`, raise an error that starts with `subject`."""
    values = frame.evaluate_numeric(node)
    if (is_invalid := ~support.contains(values)).any():
        invalid_row = describe_first_invalid_row(values, is_invalid, node, frame)
        raise node.build_error(f"{subject} must be {support}, but {invalid_row}. Correct the data.")
    return values.astype(int) if support.is_integer else values


def describe_first_invalid_row(values: Array, is_invalid: Array, node: Node, frame: ModelFrame) -> str:
    """Return a clause with the name of `node`, the first of `values` that `is_invalid`, and its row in `frame`."""
    row, other_count = int(is_invalid.argmax()), int(is_invalid.sum()) - 1
    suffix = f" (and {other_count:,} more {'rows' if other_count > 1 else 'row'})" if other_count else ""
    return f"'{get_variable_name(node)}' is {values[row]:.15g} in {frame.describe_row(row)}{suffix}"
