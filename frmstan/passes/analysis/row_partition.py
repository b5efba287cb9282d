"""Partitions the rows into groups within which an expression has the same value."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import pandas as pd

from frmstan.families.distributions.thresholds import as_index
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, CallExpr, Data, Expr, Let, Size, get_dim_size, get_literal_value, is_call_to
from frmstan.ir.functions.arrays import take
from frmstan.ir.traversal import derive_name, find_nodes
from frmstan.passes.analysis.row_dependence import RowSubset, find_row_inputs, has_row_dim
from frmstan.passes.analysis.summands import RowCase

type RowInputs = frozenset[Expr]

# The operator of each comparison function, and the operator of its negation.
_COMPARISON_OPERATORS = {
    "equal": ("==", "!="),
    "unequal": ("!=", "=="),
    "less": ("<", ">="),
    "at_most": ("<=", ">"),
    "greater": (">", "<="),
    "at_least": (">=", "<"),
}


class RowPartition(RowSubset):
    """The rows of `case`, grouped by their values of `inputs`. As a `RowSubset`, it is the first row of each group.

    `group_codes` has the group of each row, or -1 for a row outside `case`.
    """

    def __init__(
        self, partition_cache: PartitionCache, inputs: RowInputs, case: RowCase, name: str, comment: str
    ) -> None:
        case_rows = partition_cache.get_case_rows(case)
        self._case_rows, self.group_codes = case_rows, np.full(get_dim_size(partition_cache.row_dim), -1)
        self.group_codes[case_rows] = pd.factorize(partition_cache.compute_group_codes(inputs)[case_rows])[0]
        first_rows = np.empty(self.group_codes.max() + 1, dtype=int)
        first_rows[self.group_codes[case_rows][::-1]] = case_rows[::-1]  # reversed, as the last assignment wins
        super().__init__(partition_cache.row_dim, first_rows, name, comment, self._take_from_source)
        self._partition_cache = partition_cache
        self.get_source_index, self.get_weight_sums = cache(self._make_source_index), cache(self._make_weight_sums)

    def sum_by_group(self, values: Array) -> Array:
        """Sum `values`, a scalar or a vector over all rows, within each group."""
        values = np.broadcast_to(values, len(self.group_codes))
        return np.bincount(self.group_codes[self._case_rows], values[self._case_rows], len(self.row_indices))

    def _make_weight_sums(self, weight: Expr) -> Data:
        """Declare the sum of the constant `weight` within each group as data."""
        name = f"sum_{derive_name(weight)}" if weight.shape else "n_rows"
        comment = f"sum of {derive_name(weight)} in each group" if weight.shape else "number of rows in each group"
        return self.make_data(f"{name}_{self.name}", self.sum_by_group(evaluate_constant(weight)), comment)

    def _make_source_index(self, source: RowPartition) -> Data:
        """Declare the index that maps each group to the group of `source` that contains it."""
        name, comment = f"{self.name}_to_{source.name}", f"index of each among the {source.section}"
        return self.make_index(name, source.group_codes[self.row_indices], source.subset_dim, comment)

    def _take_from_source(self, binding: Let) -> Expr | None:
        """Index the value of `binding` on the partition by its inputs, so that a predictor is computed only once.

        Return None if this is that partition.
        """
        source = self._partition_cache.get_partition(binding, ())
        return None if source is self else take(source.restrict_expr(binding), self.get_source_index(source))


class PartitionCache:
    """The partitions of `row_dim`, created on demand.

    If `is_aggregated`, rows with equal inputs form one group. Otherwise each row is a separate group.
    """

    def __init__(self, row_dim: Size, is_aggregated: bool) -> None:
        self.row_dim, self.is_aggregated = row_dim, is_aggregated
        self.partitions: dict[tuple[RowInputs, RowCase], RowPartition] = {}
        self._get_input_codes, self.get_case_rows = cache(self._compute_input_codes), cache(self._find_case_rows)
        self.get_total_weight = cache(self._make_total_weight)

    def get_partition(self, expr: Expr, case: RowCase) -> RowPartition:
        """Return the partition of the rows of `case` by the row inputs of `expr`."""
        inputs = find_row_inputs(expr, self.row_dim) if self.is_aggregated else ()
        inputs = tuple(dict.fromkeys(source for node in inputs for source in self._get_index_sources(node)))
        key = (frozenset(inputs), case)
        if key not in self.partitions:
            predictors = [
                node for node in find_nodes(Let, expr) if has_row_dim(node, self.row_dim) and node.depends_on_parameters
            ]
            predictor_inputs = {node for predictor in predictors for node in find_row_inputs(predictor, self.row_dim)}
            labels = [predictor.name for predictor in predictors]
            labels += [derive_name(node) for node in inputs if node not in predictor_inputs]
            subject = f"rows with the same {' and '.join(labels)}" if self.is_aggregated else "rows"
            comment = ", ".join(filter(None, [subject, _format_case(case)]))
            name = "row_groups" if self.is_aggregated else "case" if case else "rows"
            name = labels[0] if self.is_aggregated and not case and len(labels) == 1 else name
            duplicate_count = sum(partition.name.startswith(name) for partition in self.partitions.values())
            unique_name = f"{name}{duplicate_count + 1}" if duplicate_count else name
            self.partitions[key] = RowPartition(self, key[0], case, unique_name, comment)
        return self.partitions[key]

    def _get_index_sources(self, node: Expr) -> list[Expr]:
        """Return the data columns that `node` is computed from if it is a threshold's index, or else `[node]`.

        An ordinal response's lower and upper thresholds then share one partition.
        """
        if not is_call_to(node, as_index) or node.depends_on_parameters:
            return [node]
        return [data for data in find_nodes(Data, node) if has_row_dim(data, self.row_dim)]

    def _make_total_weight(self, weight: Expr, case: RowCase) -> Data:
        """Declare the sum of the constant `weight` over the rows of `case` as data."""
        weights = np.broadcast_to(evaluate_constant(weight), get_dim_size(self.row_dim))
        total = weights[self.get_case_rows(case)].sum(dtype=float)
        name = f"total_{derive_name(weight)}" if weight.shape else "total_rows"
        comment = f"{f'sum of {derive_name(weight)} over' if weight.shape else 'number of'} rows {_format_case(case)}"
        return Data(name, np.asarray(total), comment=comment.strip(), section="sums over rows")

    def _find_case_rows(self, case: RowCase) -> Array:
        """Return the indices of the rows that satisfy all conditions of `case`."""
        row_mask = np.ones(get_dim_size(self.row_dim), dtype=bool)
        for condition, is_true in case:
            row_mask &= (evaluate_constant(condition) != 0) == is_true
        return np.flatnonzero(row_mask)

    def compute_group_codes(self, inputs: RowInputs) -> Array:
        """Return a code for each row. Two rows share a code only if all `inputs` are data and equal in both."""
        row_count = get_dim_size(self.row_dim)
        if not self.is_aggregated or any(node.depends_on_parameters for node in inputs):
            return np.arange(row_count)
        return _combine_codes(map(self._get_input_codes, inputs), row_count)

    def _compute_input_codes(self, constant: Expr) -> Array:
        """Return a code for each row of the vector or matrix `constant`. Equal rows have equal codes."""
        return compute_row_codes([evaluate_constant(constant)], get_dim_size(self.row_dim))


def compute_row_codes(arrays: Iterable[Array], row_count: int) -> Array:
    """Return a code for each of the `row_count` rows of `arrays`, counting from 0. Equal rows have equal codes."""
    columns = (column for array in arrays for column in array.reshape(row_count, -1).T)
    return _combine_codes((pd.factorize(column, use_na_sentinel=False)[0] for column in columns), row_count)


def _combine_codes(code_columns: Iterable[Array], row_count: int) -> Array:
    """Return one code for each distinct combination of `code_columns`, whose values are less than `row_count`."""
    codes = np.zeros(row_count, dtype=np.int64)
    for column in code_columns:
        codes, unique_values = pd.factorize(codes * row_count + column)
        if len(unique_values) == row_count:
            break
    return codes


def _format_case(case: RowCase) -> str:
    """Format `case` for a Stan comment. An equality makes the other conditions on its column redundant."""
    conditions = [_format_condition(condition, is_true) for condition, is_true in case]
    fixed_columns = tuple(text.partition("==")[0] for text in conditions if " == " in text)
    required_conditions = [text for text in conditions if " == " in text or not text.startswith(fixed_columns)]
    return f"where {' and '.join(required_conditions)}" if case else ""


def _format_condition(condition: Expr, is_true: bool) -> str:
    """Format `condition` as text, negated unless `is_true`."""
    if not isinstance(condition, CallExpr) or condition.function.name not in _COMPARISON_OPERATORS:
        return f"{derive_name(condition)} is {'not 0' if is_true else '0'}"
    left, right = (derive_name(arg) or f"{get_literal_value(arg):g}" for arg in condition.args)
    operator, negated_operator = _COMPARISON_OPERATORS[condition.function.name]
    return f"{left} {operator if is_true else negated_operator} {right}"
