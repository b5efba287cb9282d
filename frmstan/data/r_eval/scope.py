"""The context in which the functions of a formula evaluate their arguments."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from frmstan.data import state_keys
from frmstan.data.columns import (
    BoolArray,
    Column,
    Factor,
    FloatArray,
    Matrix,
    Numeric,
    map_levels_to_rows,
    parse_number,
    recode_levels,
)
from frmstan.data.dates import Dates
from frmstan.data.table import Table, format_row_number
from frmstan.data.transform_state import TransformState
from frmstan.errors import format_names, format_suggestion
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import get_variable_name


class EvaluationScope(ABC):
    """A `table` with its transform state. `row_mask` marks the rows in use, the only ones that are validated.

    For new data, `training_table` is the table that the model was built on. For training data it is None.
    """

    def __init__(
        self, table: Table, row_mask: BoolArray, transform_state: TransformState, training_table: Table | None = None
    ) -> None:
        self.table = table
        self.row_mask = row_mask
        self.transform_state = transform_state
        self.training_table = training_table
        self._allows_missing = False

    def make_nullable_scope(self) -> EvaluationScope:
        """Return a scope in which new data, like training data, may have missing values."""
        scope = type(self)(self.table, self.row_mask, self.transform_state, self.training_table)
        scope._allows_missing = True
        return scope

    @abstractmethod
    def evaluate_node(self, node: Node) -> Column:
        """Evaluate `node` on every row of the table."""

    def evaluate_vector(self, node: Node) -> Numeric | Factor:
        """Evaluate `node`, which must be a single column."""
        value = self.evaluate_node(node)
        if isinstance(value, Matrix):
            raise node.build_error(
                "This expression has several columns, so it can only be a term of its own or part of an interaction."
            )
        return value

    def evaluate_numeric(self, node: Node) -> FloatArray:
        """Evaluate `node`, which must be a numeric or logical column."""
        return self.convert_to_numbers(self.evaluate_vector(node), node)

    def convert_to_numbers(self, value: Numeric | Factor, node: Node) -> FloatArray:
        """Return `value`, the result of `node`, as numbers. Logicals become 0 and 1; dates and labels are errors."""
        reject_dates(value, node)
        if isinstance(value, Numeric):
            return value.values
        if value.is_logical:
            return map_levels_to_rows(value, [0.0, 1.0])
        # List non-numeric labels first: in a mostly numeric column, they are the entries that made it text.
        levels = sorted(value.levels, key=lambda level: not np.isnan(parse_number(level)))
        raise node.build_error(
            f"Numbers are needed here, but '{get_variable_name(node)}' holds labels: {format_names(levels, 3)}. "
            "If it should be numeric, convert the column."
        )

    def evaluate_scalar(self, node: Node) -> float:
        """Evaluate `node`, which must be a single non-missing number."""
        values = self.evaluate_numeric(node)
        if len(values) != 1 or np.isnan(values[0]):
            raise node.build_error("This must be a single number.")
        return float(values[0])

    def evaluate_flag(self, node: Node | None, default: bool) -> bool:
        """Evaluate `node`, which must be a single logical. Return `default` if it is None."""
        if node is None:
            return default
        value = self.evaluate_vector(node)
        if not (isinstance(value, Factor) and value.is_logical and len(value.codes) == 1):
            raise node.build_error("This must be TRUE or FALSE.")
        return bool(value.codes[0] == 1)

    def get_or_fit[T](self, kind: str, node: Node, compute: Callable[[], T]) -> T:
        """Return the state of type `kind` for `node`, first storing the result of `compute` if there is none."""
        return self.transform_state.get_or_fit(state_keys.format_expression_key(kind, node), compute)

    def find_first_used_row(self, mask: BoolArray) -> int | None:
        """Return the index of the first row in use where `mask` is True, or None."""
        matches = mask & self.row_mask
        return int(matches.argmax()) if matches.any() else None

    def match_levels(self, node: Node, factor: Factor, levels: list[str], is_ordered: bool) -> Factor:
        """Recode `factor`, the value of `node`, to `levels`. Raise an error if a row in use has another label."""
        codes = recode_levels(factor.codes, factor.levels, levels)
        row_index = self.find_first_used_row((codes < 0) & (factor.codes >= 0))
        if row_index is not None:
            level = factor.levels[np.broadcast_to(factor.codes, self.row_mask.shape)[row_index]]
            raise node.build_error(
                f"'{get_variable_name(node)}' has the level '{level}' in {format_row_number(row_index)}, "
                f"which the model was not fitted to. {format_suggestion(level, levels)}"
            )
        return Factor(codes, tuple(levels), is_ordered)


def reject_dates(value: Column, node: Node) -> None:
    """Raise an error if `value` holds dates, where `node` must be numbers or a factor."""
    if isinstance(value, Dates):
        unit = "seconds" if value.unit_seconds == 1 else "days"
        raise node.build_error(
            f"'{get_variable_name(node)}' holds dates, which can be numbers or labels. "
            f"Write as.numeric({node}) for {unit} since 1970-01-01, or factor({node}) for a level per date."
        )
