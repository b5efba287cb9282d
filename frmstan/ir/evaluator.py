"""The NumPy interpreter of expressions. Every value has a leading axis of draws, of length 1 for a constant."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.ir.expr import Array, CallExpr, Const, Data, Expr, Let
from frmstan.ir.schedule import EvaluationSchedule, Operation, make_operation
from frmstan.ir.traversal import expand_definitions

# Expanding the definition of a density takes longer than evaluating it on small data.
_EXPANSION_CACHE: WeakKeyDictionary[Expr, Expr] = WeakKeyDictionary()


def get_training_value(data: Data) -> Array:
    return data.value


class Evaluator:
    """An interpreter that evaluates expressions at fixed `values`, and caches the values of symbols.

    The keys of `values` may be any subtrees, not only parameters. `definitions` has expressions for the symbols that
    are not in `values`. `get_data` returns the value of a `Data` node, and is called only for the required nodes.
    """

    def __init__(
        self,
        values: Mapping[Any, Array] | None = None,
        definitions: Mapping[Any, Expr] | None = None,
        get_data: Callable[[Data], Array] = get_training_value,
    ) -> None:
        self._cache: dict[Expr, Array] = dict(values or {})
        self._definitions = definitions or {}
        self._get_data = get_data

    def __call__(self, expr: Expr) -> Array:
        return self._cache[expr] if expr in self._cache else self.evaluate_all(expr)[0]

    def evaluate_all(self, *exprs: Expr) -> list[Array]:
        """Return the values of `exprs`, evaluating their shared subtrees once."""
        cache = self._cache
        schedule = EvaluationSchedule(exprs, lambda node: node not in cache, self._select_operation)
        with np.errstate(all="ignore"):
            return schedule.run({node: cache[node] for node in schedule.inputs})

    def _select_operation(self, node: Expr) -> Operation:
        """Return the operation that computes `node`."""
        if not isinstance(node, CallExpr):
            return partial(self._evaluate_symbol, node), node.args
        return make_operation(node) if node.function.numpy else (partial(self._evaluate_expansion, node), node.args)

    def _evaluate_symbol(self, node: Expr, *args: Array) -> Array:
        """Cache and return the value of `node`, a literal or a symbol. Only a `Let` has a value in `args`."""
        if isinstance(node, Let):
            value = args[0]
        elif isinstance(node, Const):
            value = np.asarray(node.value, dtype=float if node.kind == "real" else int)[None]
        elif isinstance(node, Data):
            value = np.asarray(self._get_data(node))[None]
        else:
            value = self(self._definitions[node])
        self._cache[node] = value
        return value

    def _evaluate_expansion(self, node: CallExpr, *args: Array) -> Array:
        """Return the value of `node` at `args` by expanding its function, which has no NumPy implementation."""
        if node not in _EXPANSION_CACHE:
            assert node.function.definition is not None
            _EXPANSION_CACHE[node] = node.function.definition(*node.args)
        values = {**self._cache, **dict(zip(node.args, args, strict=True))}
        return Evaluator(values, self._definitions, self._get_data)(_EXPANSION_CACHE[node])


class RepeatedEvaluator:
    """An interpreter for many evaluations of `outputs`, which schedules them and computes their constants only once."""

    def __init__(self, outputs: Sequence[Expr]) -> None:
        def is_computed(node: Expr) -> bool:
            return node.depends_on_parameters and isinstance(node, CallExpr | Let)

        self._schedule = EvaluationSchedule(list(map(expand_definitions, outputs)), is_computed, make_operation)
        constants = [node for node in self._schedule.inputs if not node.depends_on_parameters]
        self._constants = dict(zip(constants, Evaluator().evaluate_all(*constants), strict=True))

    def __call__(self, values: Mapping[Expr, Array]) -> list[Array]:
        """Return the outputs at `values`, which has every parameter and `StdNormalDraw` that they depend on."""
        with np.errstate(all="ignore"):
            return self._schedule.run({**self._constants, **values})


def evaluate_constant(expr: Expr) -> Array:
    """Return the value of `expr`, which depends only on the training data, without the axis of draws."""
    return Evaluator()(expand_definitions(expr))[0]
