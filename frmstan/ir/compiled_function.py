"""Fast repeated evaluation of expressions, which are scheduled and constant-folded once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, CallExpr, Expr, Symbol
from frmstan.ir.schedule import EvaluationSchedule, Operation, align_rank, make_operation
from frmstan.ir.traversal import walk_nodes


class CompiledFunction:
    """A callable that maps values of `inputs` to values of `outputs`, all with a leading axis of draws.

    `outputs` must be results of `expand_definitions`. Nodes that do not depend on `inputs` are evaluated once, from
    `constants` and the training data.
    """

    def __init__(
        self, outputs: Sequence[Expr], inputs: Sequence[Expr], constants: Mapping[Expr, Array] | None = None
    ) -> None:
        self._inputs, self._evaluate_constant = inputs, Evaluator(constants)
        self._variable_nodes = set(inputs)
        for node in walk_nodes(outputs):
            if not self._variable_nodes.isdisjoint(node.args):
                self._variable_nodes.add(node)
        self._constants: dict[Expr, Any] = {}
        computed_nodes = self._variable_nodes.difference(inputs)
        self._schedule = EvaluationSchedule(outputs, computed_nodes.__contains__, self._select_operation)
        for output in outputs:
            self._fold_operand(output)

    def __call__(self, values: Sequence[Array]) -> list[Array]:
        memory = self._constants.copy()
        memory.update(zip(self._inputs, values, strict=False))
        return self._schedule.run(memory)

    def _select_operation(self, node: Expr) -> Operation:
        """Return the operation of `node`: a direct NumPy call, unless an argument's rank needs aligning at run time."""
        if not isinstance(node, CallExpr):
            return make_operation(node)
        function, rank = node.function.numpy, len(node.shape)
        assert function is not None
        if node.function.shape:
            return function, [self._fold_operand(arg) for arg in node.args]
        is_ufunc = isinstance(function, np.ufunc)
        operands = [
            arg if arg in self._variable_nodes else self._fold_elementwise_operand(arg, rank, is_ufunc)
            for arg in node.args
        ]
        unaligned_indices = [
            index for index, arg in enumerate(node.args) if arg in self._variable_nodes and len(arg.shape) != rank
        ]

        def call_aligned(*args: Array) -> Any:
            values = list(args)
            for index in unaligned_indices:
                values[index] = align_rank(values[index], rank)
            return function(*values)

        return call_aligned if unaligned_indices else function, operands

    def _fold_operand(self, node: Expr) -> Expr:
        """Store the value of `node` if it is constant, and return `node`."""
        if node not in self._variable_nodes:
            self._constants[node] = self._evaluate_constant(node)
        return node

    def _fold_elementwise_operand(self, node: Expr, rank: int, is_ufunc: bool) -> Expr:
        """Store the value of the constant `node`, aligned to `rank`, under a new symbol, and return the symbol.

        If `is_ufunc`, the value is converted to float, for which a ufunc is fastest.
        """
        symbol, value = Symbol("constant"), align_rank(self._evaluate_constant(node), rank)
        if not is_ufunc:
            self._constants[symbol] = value
        else:
            self._constants[symbol] = float(value.item()) if value.size == 1 else value.astype(float, copy=False)
        return symbol
