"""Evaluation of row-wise expressions in chunks of draws by rows that fit in the CPU cache.

A subexpression that does not vary by both draw and row is evaluated once in full, and each chunk takes a slice of it.
An expression with few distinct rows is evaluated once on those. Responses are still simulated for each row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from frmstan.ir.expr import Array, CallExpr, Expr, Let, Size, get_concrete_shape, is_call_to
from frmstan.ir.functions.arrays import column_stack, take
from frmstan.ir.schedule import EvaluationSchedule, Operation, apply_node, make_operation
from frmstan.ir.traversal import expand_definitions, walk_nodes
from frmstan.passes.analysis.row_dependence import has_row_dim
from frmstan.passes.analysis.row_partition import compute_row_codes
from frmstan.stats.chunking import CHUNK_SIZE, iterate_slices

_MAX_BLOCK_SIZE = 2**22  # elements in a row block, which holds every draw of a range of rows
_MIN_ROWS_PER_DISTINCT_ROW = 4  # for an expression to be evaluated on its distinct rows and then indexed
_MIN_DISTINCT_ROW_DRAWS = 20  # with fewer draws, finding the distinct rows costs more than it saves

# Computes a predicted quantity on one chunk, as draws by rows, with an optional last axis of categories or responses.
type Quantity = Callable[[Chunk], Array]


class ValueSource(Protocol):
    """The provider of the values that `ChunkedEvaluator` does not compute chunk by chunk."""

    def prepare_expr(self, expr: Expr) -> None:
        """Set up the replacement values that `expr` needs. This is called before any node of `expr` is evaluated."""

    def has_replacement(self, node: Expr) -> bool:
        """Return whether `node` has a replacement value, so that it is not computed from its arguments."""

    def evaluate_full(self, node: Expr) -> Array:
        """Return the value of `node` for all draws and rows."""


@dataclass(frozen=True)
class _RowSubsetSource:
    """The values of `source` in the rows `row_indices` of `row_dimension`."""

    source: ValueSource
    row_dimension: Size
    row_indices: Array

    def prepare_expr(self, expr: Expr) -> None:
        self.source.prepare_expr(expr)

    def has_replacement(self, node: Expr) -> bool:
        return self.source.has_replacement(node)

    def evaluate_full(self, node: Expr) -> Array:
        value = self.source.evaluate_full(node)
        return value[:, self.row_indices] if has_row_dim(node, self.row_dimension) else value


class DistinctRows(NamedTuple):
    """An `evaluator` of the rows `row_indices`. `row_codes` maps each original row to the one that represents it."""

    evaluator: ChunkedEvaluator
    row_indices: Array
    row_codes: Array


class ChunkedEvaluator:
    """A partition of `ndraws` by `row_count` values into chunks. `row_dimension` is the size node of the row axis."""

    def __init__(self, source: ValueSource, row_dimension: Size, row_count: int, ndraws: int) -> None:
        self.row_dimension, self.row_count, self.ndraws, self._source = row_dimension, row_count, ndraws, source
        self.get_schedule = cache(self._build_schedule)
        self._evaluate_full = cache(source.evaluate_full)
        self.get_distinct_values = cache(self._compute_distinct_values)

    def select_distinct_rows(self, exprs: Sequence[Expr], keys: Sequence[Array] = ()) -> DistinctRows:
        """Select one row for each distinct combination of the inputs of `exprs` and the vectors `keys`.

        All rows are kept if an input varies by both draw and row, as latent variables and simulated noise do. A new
        group level has its own index, so it is distinct from every other level.
        """
        inputs = {
            node: value
            for expr in exprs
            for node, value in self.get_schedule(expr, frozenset())[1].items()
            if self.has_row_axis(node)
        }
        row_codes = row_indices = np.arange(self.row_count)
        if self.ndraws >= _MIN_DISTINCT_ROW_DRAWS and all(len(value) == 1 for value in inputs.values()):
            row_codes = compute_row_codes([*keys, *(value[0] for value in inputs.values())], self.row_count)
            row_indices = np.unique(row_codes, return_index=True)[1]
        if len(row_indices) == self.row_count:
            return DistinctRows(self, row_indices, row_codes)
        return DistinctRows(self.select_rows(row_indices), row_indices, row_codes)

    def select_rows(self, row_indices: Array) -> ChunkedEvaluator:
        """Return an evaluator of the rows `row_indices`, in that order."""
        source = _RowSubsetSource(self._source, self.row_dimension, row_indices)
        return ChunkedEvaluator(source, self.row_dimension, len(row_indices), self.ndraws)

    def _compute_distinct_values(self, expr: Expr) -> tuple[Array, Array] | None:
        """Return all draws of `expr` in its distinct rows, and each row's index among those, or None if too large."""
        if self.ndraws * self.row_count <= CHUNK_SIZE or not (expr.depends_on_parameters and self.has_row_axis(expr)):
            return None
        evaluator, _, row_codes = self.select_distinct_rows([expr])
        size = self.ndraws * evaluator.row_count * math.prod(get_concrete_shape(expr)[1:])
        if evaluator.row_count * _MIN_ROWS_PER_DISTINCT_ROW > self.row_count or size > _MAX_BLOCK_SIZE:
            return None
        return evaluator.compute_array(lambda chunk: chunk.evaluate(expr)), row_codes

    def compute_array(self, quantity: Quantity) -> Array:
        """Return the full array of `quantity`, as draws by rows."""
        result = None
        for row_slice in self._iterate_row_slices():
            for chunk in self._iterate_chunks(row_slice):
                values = quantity(chunk)
                if result is None:
                    result = np.empty((self.ndraws, self.row_count, *values.shape[2:]), values.dtype)
                np.copyto(result[chunk.draw_slice, row_slice], values)
        assert result is not None
        return result

    def iterate_row_blocks(self, quantity: Quantity) -> Iterator[tuple[slice, Array]]:
        """Yield successive row slices, each with all draws of `quantity` in those rows.

        The draws of a row are contiguous in memory. The blocks share one buffer, so each overwrites the previous one.
        """
        buffer = None
        for row_slice in self._iterate_row_slices():
            row_count = row_slice.stop - row_slice.start
            for chunk in self._iterate_chunks(row_slice):
                values = quantity(chunk)
                if buffer is None:
                    buffer = np.moveaxis(np.empty((row_count, *values.shape[2:], self.ndraws)), -1, 0)
                buffer[chunk.draw_slice, :row_count] = values
            assert buffer is not None
            yield row_slice, buffer[:, :row_count]

    def iterate_draw_blocks(self, quantity: Quantity) -> Iterator[Array]:
        """Yield all rows of `quantity` for successive ranges of draws."""
        for draw_slice in iterate_slices(self.ndraws, max(1, CHUNK_SIZE // self.row_count)):
            row_slices = iterate_slices(self.row_count, CHUNK_SIZE)
            yield np.concatenate([quantity(Chunk(self, draw_slice, row_slice)) for row_slice in row_slices], axis=1)

    def __iter__(self) -> Iterator[Chunk]:
        return (chunk for row_slice in self._iterate_row_slices() for chunk in self._iterate_chunks(row_slice))

    def _iterate_row_slices(self) -> Iterator[slice]:
        return iterate_slices(self.row_count, min(CHUNK_SIZE, max(16, _MAX_BLOCK_SIZE // self.ndraws)))

    def _iterate_chunks(self, row_slice: slice) -> Iterator[Chunk]:
        """Iterate over the chunks that cover all draws of `row_slice`."""
        draws_per_chunk = CHUNK_SIZE // (row_slice.stop - row_slice.start)
        return (Chunk(self, draw_slice, row_slice) for draw_slice in iterate_slices(self.ndraws, draws_per_chunk))

    def has_row_axis(self, node: Expr) -> bool:
        return has_row_dim(node, self.row_dimension)

    def find_unchunked_nodes(self, expr: Expr) -> list[Expr]:
        """Return the nodes of `expr` that are evaluated in full, even for a subset of the rows."""
        return walk_nodes(node for node in walk_nodes([expr], self._is_chunked) if not self._is_chunked(node))

    def _is_chunked(self, node: Expr) -> bool:
        """Return whether `node` varies by both draw and row, and can be computed from a subset of the rows."""
        if not (node.depends_on_parameters and self.has_row_axis(node)) or self._source.has_replacement(node):
            return False
        if not isinstance(node, CallExpr):
            return isinstance(node, Let)
        function = node.function
        if function.shape is None or function is column_stack or self.row_dimension in node.args:
            return True
        return function.row_arg_indices != () and all(
            index in function.row_arg_indices for index, arg in enumerate(node.args) if self.has_row_axis(arg)
        )

    def _build_schedule(self, expr: Expr, cached: frozenset[Expr]) -> tuple[EvaluationSchedule, dict[Expr, Array]]:
        """Return the schedule of `expr` and its `Let` nodes, and the full values of its inputs not in `cached`."""
        expr = expand_definitions(expr)
        self._source.prepare_expr(expr)

        def is_computed(node: Expr) -> bool:
            return self._is_chunked(node) and node not in cached

        let_nodes = [node for node in walk_nodes([expr], is_computed) if isinstance(node, Let) and is_computed(node)]
        schedule = EvaluationSchedule([expr, *let_nodes], is_computed, _select_operation)
        return schedule, {node: self._evaluate_full(node) for node in schedule.inputs if node not in cached}


class Chunk:
    """The draws `draw_slice` by the rows `row_slice` of a `ChunkedEvaluator`."""

    def __init__(self, evaluator: ChunkedEvaluator, draw_slice: slice, row_slice: slice) -> None:
        self._evaluator, self.draw_slice, self.row_slice = evaluator, draw_slice, row_slice
        self.shape = (draw_slice.stop - draw_slice.start, row_slice.stop - row_slice.start)
        self._let_cache: dict[Expr, Array] = {}  # several expressions may share a linear predictor

    def evaluate(self, expr: Expr) -> Array:
        """Return the value of `expr` in this chunk, as draws by rows, followed by any further axes of `expr`.

        A scalar is broadcast over the rows. Any other `expr` without a row axis gets one of length 1.
        """
        if distinct_values := self._evaluator.get_distinct_values(expr):
            values, row_codes = distinct_values
            return values[self.draw_slice].take(row_codes[self.row_slice], axis=1)
        schedule, full_values = self._evaluator.get_schedule(expr, frozenset(self._let_cache))
        inputs = {node: self._slice_value(node, full_value) for node, full_value in full_values.items()}
        with np.errstate(all="ignore"):
            value, *let_values = schedule.run(inputs | self._let_cache)
        node, *let_nodes = schedule.outputs
        self._let_cache.update(zip(let_nodes, let_values, strict=True))
        if not self._evaluator.has_row_axis(node):
            value = value[:, None]
        row_count = self.shape[1] if self._evaluator.has_row_axis(node) or not node.shape else 1
        return np.broadcast_to(value, (self.shape[0], row_count, *value.shape[2:]))

    def _slice_value(self, node: Expr, full_value: Array) -> Array:
        """Restrict `full_value`, the value of `node`, to this chunk's draws and rows."""
        if node is self._evaluator.row_dimension:
            return np.array([self.shape[1]])
        value = full_value[self.draw_slice] if len(full_value) > 1 else full_value
        return value[:, self.row_slice] if self._evaluator.has_row_axis(node) else value


def _select_operation(node: Expr) -> Operation:
    return (partial(_take_rows, node), node.args) if is_call_to(node, take) else make_operation(node)


def _take_rows(node: Expr, values: Array, indices: Array) -> Array:
    """Evaluate the `take` call `node` on `values`, with one chunk's `indices`."""
    if values.shape[1] > indices.shape[1] and not values.flags.c_contiguous:
        return values[:, indices[0]]  # np.take would first copy the effects of every group
    return apply_node(node, values, indices)
