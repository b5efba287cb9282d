"""The model frame: the rows that a model uses, and the values of formula expressions on them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from frmstan.data import state_keys
from frmstan.data.columns import (
    BoolArray,
    Column,
    Factor,
    FloatArray,
    IntArray,
    Matrix,
    Numeric,
    find_used_levels,
    is_missing,
)
from frmstan.data.contrasts import FactorCoding, build_coding, resolve_coding, validate_contrasts
from frmstan.data.dates import Dates
from frmstan.data.r_eval.interpreter import BUILTIN_CONSTANTS, ExpressionInterpreter
from frmstan.data.r_eval.scope import reject_dates
from frmstan.data.r_eval.unsupported import reject_unsupported_syntax
from frmstan.data.table import Table, format_row_number
from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError, MissingColumnError, emit_warning, format_names, format_suggestion
from frmstan.formula.deparse import deparse_number
from frmstan.formula.factor_coding import CategoricalCall, find_categorical_call
from frmstan.formula.syntax import Name, Node, find_variable_names, walk_tree
from frmstan.formula.term_algebra import get_variable_name


class ModelFrame:
    """Training data or new data, on which expressions are evaluated in the same way.

    `table` has all of the user's rows, since `scale` and `poly` are fitted before incomplete rows are dropped.
    `row_indices` are the positions in it of the `row_count` rows in use. `subset_mask` marks the rows that `subset()`
    selects, complete or not. For training data, `training_frame` is the frame itself.
    """

    def __init__(
        self,
        table: Table,
        row_mask: BoolArray,
        transform_state: TransformState,
        training_frame: ModelFrame | None = None,
        subset_mask: BoolArray | None = None,
    ) -> None:
        self.table = table
        self.subset_mask = np.ones(len(table), dtype=bool) if subset_mask is None else subset_mask
        self.row_indices = np.flatnonzero(row_mask)
        self.row_count = len(self.row_indices)
        self.transform_state = transform_state
        self.training_frame: ModelFrame = training_frame or self
        self._scope = ExpressionInterpreter(
            table, row_mask, transform_state, training_frame.table if training_frame else None
        )
        self._column_cache: dict[Node, Column] = {}
        self._codings: dict[Node, FactorCoding] = training_frame._codings if training_frame else {}

    @classmethod
    def from_training_data(
        cls,
        table: Table,
        nodes: Iterable[Node],
        transform_state: TransformState,
        contrasts: object = None,
        optional_nodes: Iterable[Node] = (),
    ) -> ModelFrame:
        """Build the frame of `table` for a model that evaluates `nodes`, with the user's `contrasts`.

        A row is dropped if a column in `nodes` is missing there. The columns in `optional_nodes` are included for
        `evaluate_nullable`, and their missing values drop no row.
        """
        nodes = list(nodes)
        required_names = _find_used_columns(table, nodes)
        table = table.select_columns([*required_names, *_find_used_columns(table, list(optional_nodes))])
        if not len(table):
            raise FrmstanError("The data has no rows.")
        frame = cls(table, _find_complete_rows(table.select_columns(required_names)), transform_state)
        frame.set_contrasts(nodes, validate_contrasts(contrasts))
        return frame

    def build_prediction_frame(self, data: object) -> ModelFrame:
        """Return a frame of the new `data`. It keeps every row, and requires a column only when it is evaluated."""
        table = Table.from_data(data).align_dates_with(self.training_frame.table)
        if not len(table):
            raise FrmstanError("The new data has no rows.")
        return ModelFrame(table, np.ones(len(table), dtype=bool), self.transform_state, self.training_frame)

    @cached_property
    def data(self) -> pd.DataFrame:
        """The model's columns, restricted to the rows in use."""
        model_table = self.table.select_columns(
            name for name in self.training_frame.table.column_names if name in self.table
        )
        return model_table.to_pandas().take(self.row_indices).reset_index(drop=True)

    @property
    def index(self) -> pd.Index:
        """The user's index labels of the rows in use, which align results with the user's table."""
        return self.table.index.take(self.row_indices)

    def describe_row(self, row: int) -> str:
        """Format `row`, an index into the rows in use, as its row number in the user's table."""
        return format_row_number(int(self.row_indices[row]))

    def evaluate_column(self, node: Node) -> Column:
        """Evaluate `node` on the rows in use. A factor has the levels that occur in the training rows."""
        if node not in self._column_cache:
            if self.training_frame is not self:
                # Evaluate on the training data first, so that transform state is never fitted to new data.
                self.training_frame.evaluate_column(node)
            with np.errstate(all="ignore"):
                self._column_cache[node] = self._finalize_column(node, self._scope.evaluate_node(node))
        return self._column_cache[node]

    def evaluate_numeric(self, node: Node) -> FloatArray:
        """Evaluate `node` as one finite number per row. Logicals become 0 and 1."""
        column = self.evaluate_column(node)
        if isinstance(column, Matrix):
            raise node.build_error("Expected one number per row, but this expression has several columns.")
        return self._scope.convert_to_numbers(column, node)

    def evaluate_dates(self, node: Node) -> Dates | None:
        """Return the dates of `node` in the rows in use, or None if it does not hold dates."""
        with np.errstate(all="ignore"):
            if self.training_frame is not self:
                self.training_frame.evaluate_dates(node)
            value = self._scope.evaluate_node(node)
        if type(value) is not Dates:
            return None
        return Dates.from_timestamps(value.timestamps[self.row_indices], value.unit_seconds)

    def evaluate_nullable(self, node: Node) -> FloatArray:
        """Evaluate `node` as one number per row, allowing infinite and missing values."""
        if self.training_frame is not self:
            self.training_frame.evaluate_nullable(node)
        with np.errstate(all="ignore"):
            return self._select_rows(self._scope.make_nullable_scope().evaluate_numeric(node))

    def evaluate_with_all_levels(self, node: Node) -> Column:
        """Evaluate `node` like `evaluate_column`, but keep a factor's declared levels even if they are unused."""
        if self.training_frame is not self:
            self.training_frame.evaluate_with_all_levels(node)
        with np.errstate(all="ignore"):
            value = self._scope.evaluate_node(node)
        if isinstance(value, Factor):
            return replace(value, codes=self._select_codes(node, value))
        return self.evaluate_column(node)

    def get_contrasts(self, node: Node, factor: Factor) -> FactorCoding:
        """Return the coding of `factor`, the value of `node`: the user's contrasts, or else R's default."""
        if node in self._codings:
            return self._codings[node]
        if categorical := find_categorical_call(node):
            return self._build_categorical_coding(categorical, factor)
        return resolve_coding("poly" if factor.is_ordered else "treatment", get_variable_name(node), factor.levels)

    def _build_categorical_coding(self, categorical: CategoricalCall, factor: Factor) -> FactorCoding:
        """Return the contrasts that the `C()` call `categorical` specifies for its value `factor`."""
        name, declared = get_variable_name(categorical.variable), self.evaluate_with_all_levels(categorical.call)
        assert isinstance(declared, Factor)
        if categorical.levels and (unused := [level for level in declared.levels if level not in factor.levels]):
            raise categorical.levels.build_error(
                f"No row in use has the level {format_names(unused)} of '{name}'. Remove it."
            )
        if categorical.coding:
            return build_coding(categorical.coding, name, factor.levels)
        if factor.is_ordered:
            raise categorical.call.build_error(
                f"'{name}' is ordered, so C() means treatment contrasts in Python and polynomial ones in R. "
                f"Write C({categorical.variable}, Treatment) or C({categorical.variable}, Poly)."
            )
        return resolve_coding("treatment", name, factor.levels)

    def _finalize_column(self, node: Node, value: Column) -> Column:
        """Restrict `value`, the result of `node`, to the rows in use and to the training levels, and validate it."""
        reject_dates(value, node)
        if isinstance(value, Factor):
            codes = self._select_codes(node, value)
            if value.is_logical:
                return Factor(codes, value.levels, is_logical=True)
            levels = self._scope.get_or_fit(
                state_keys.FACTOR_LEVELS, node, lambda: find_used_levels(codes, value.levels)
            )
            codes = self._select_rows(self._scope.match_levels(node, value, levels, value.is_ordered).codes)
            return Factor(codes, tuple(levels), value.is_ordered)
        values = self._select_rows(value.values)
        if not np.isfinite(values).all():
            invalid_index = tuple(np.argwhere(~np.isfinite(values))[0])
            raise self._build_invalid_value_error(
                node, int(invalid_index[0]), "not a number" if np.isnan(values[invalid_index]) else "infinite"
            )
        return Matrix(values, value.labels) if isinstance(value, Matrix) else Numeric(values)

    def _select_codes(self, node: Node, factor: Factor) -> IntArray:
        """Return the codes of `factor` in the rows in use. Raise an error at `node` if one is missing."""
        codes = self._select_rows(factor.codes)
        if codes.min() < 0:
            raise self._build_invalid_value_error(node, int(codes.argmin()), "missing")
        return codes

    def _select_rows(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in the rows in use, broadcasting a scalar."""
        return np.broadcast_to(values, (len(self.table), *values.shape[1:]))[self.row_indices]

    def _build_invalid_value_error(self, node: Node, row: int, problem: str) -> FrmstanError:
        """Return the error that `node` is `problem` (such as "infinite") in `row`, quoting its numeric inputs."""
        inputs = []
        for name in () if isinstance(node, Name) else find_variable_names(node)[:4]:
            column = self.table.get_column(name) if name in self.table else None
            if isinstance(column, Numeric):
                inputs.append(f"{name} is {deparse_number(column.values[self.row_indices[row]])}")
        location = self.describe_row(row) + (f", where {' and '.join(inputs)}" if inputs else "")
        remedy = "Correct or remove that row" + ("." if isinstance(node, Name) else ", or change the expression.")
        return node.build_error(f"'{get_variable_name(node)}' is {problem} in {location}. {remedy}")

    def set_contrasts(self, nodes: Sequence[Node], contrasts: dict[str, object]) -> None:
        """Apply the user's `contrasts` to the factors among `nodes`.

        A key is a factor as written in the formula, or the only column that it reads: 'cyl' matches `factor(cyl)`.
        """
        for key, requested in contrasts.items():
            matches = [node for node in nodes if _matches_key(node, key)]
            exact_matches = [node for node in matches if not isinstance(node, Name) or node.text == key]
            factors = self._evaluate_factors(exact_matches) or self._evaluate_factors(
                node for node in nodes if find_variable_names(node) == (key,)
            )
            if not factors:
                suggestion = format_suggestion(key, map(get_variable_name, self._evaluate_factors(nodes)))
                raise FrmstanError(f"contrasts names '{key}', which is not a factor of the model. {suggestion}")
            for node, factor in factors.items():
                if (categorical := find_categorical_call(node)) and categorical.coding:
                    raise node.build_error(f"contrasts names '{key}', whose coding C() already sets. Remove one.")
                if node in self._codings:
                    raise FrmstanError(f"contrasts names '{get_variable_name(node)}' twice. Remove one.")
                self._codings[node] = resolve_coding(requested, key, factor.levels)

    def _evaluate_factors(self, nodes: Iterable[Node]) -> dict[Node, Factor]:
        """Return the value of each of `nodes` that is a factor."""
        nodes = (node for node in nodes if self.evaluate_dates(node) is None)
        return {node: column for node in nodes if isinstance(column := self.evaluate_column(node), Factor)}


def is_contrast_key_used(key: str, nodes: Iterable[Node]) -> bool:
    """Check whether `key`, a key of the `contrasts` argument, can refer to one of `nodes`."""
    return any(_matches_key(node, key) or find_variable_names(node) == (key,) for node in nodes)


def _matches_key(node: Node, key: str) -> bool:
    """Check whether `node` is written as `key`, ignoring spaces."""
    return get_variable_name(node).replace(" ", "") == key.replace(" ", "")


def _find_used_columns(table: Table, nodes: list[Node]) -> list[str]:
    """Return the columns of `table` that `nodes` read. Raise an error for an unknown name or unsupported syntax."""
    column_names: dict[str, None] = {}
    for node in nodes:
        reject_unsupported_syntax(node)
        find_categorical_call(node)  # reports a misspelled coding, which would otherwise be taken for a column
        for name in (descendant for descendant in walk_tree(node) if isinstance(descendant, Name)):
            if name.text in table:
                column_names[name.text] = None
            elif name.text.lower() == "intercept":
                raise name.build_error(
                    f"The data has no column '{name.text}'. For the constant, write '0 + Intercept'.",
                    MissingColumnError,
                )
            elif name.text not in BUILTIN_CONSTANTS:
                raise name.build_error(
                    f"The data has no column '{name.text}'. {format_suggestion(name.text, table.column_names)}",
                    MissingColumnError,
                )
    return list(column_names)


def _find_complete_rows(table: Table) -> BoolArray:
    """Return a mask of the rows of `table` with no missing value, and warn if there are other rows."""
    row_mask = np.ones(len(table), dtype=bool)
    incomplete_columns = []
    for name in table.column_names:
        missing = is_missing(table.get_column(name))
        if missing.all():
            raise FrmstanError(f"Column '{name}' is missing in every row. Remove it from the model.")
        if missing.any():
            row_mask &= ~missing
            incomplete_columns.append(name)
    if not row_mask.any():
        raise FrmstanError(
            f"No row is complete: each has a missing value in one of {format_names(incomplete_columns)}."
        )
    if incomplete_columns:
        dropped_count = len(table) - int(row_mask.sum())
        emit_warning(
            f"Dropped {dropped_count:,} of {len(table):,} rows "
            f"with missing values in {format_names(incomplete_columns)}."
        )
    return row_mask
