"""The evaluation schedule of every NumPy interpreter: the order of nodes, their last uses, and the NumPy calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from frmstan.ir.expr import Array, CallExpr, Expr
from frmstan.ir.traversal import walk_nodes

# A function, and the nodes whose values are its arguments.
type Operation = tuple[Callable[..., Any], Sequence[Expr]]


def align_rank(value: Array, rank: int) -> Array:
    """Append axes of length 1 to `value`, so that it broadcasts against draws of an expression of `rank`."""
    return value.reshape(value.shape + (1,) * (rank + 1 - value.ndim))


def apply_node(node: Expr, *args: Array) -> Array:
    """Return the value of `node`, a `CallExpr` or a `Let`, from `args`, which have a leading axis of draws."""
    if not isinstance(node, CallExpr):
        return args[0]
    function = node.function
    assert function.numpy is not None
    if function.shape is None:
        rank = len(node.shape)
        return np.asarray(function.numpy(*[arg if arg.ndim > rank else align_rank(arg, rank) for arg in args]))
    return np.asarray(function.numpy(*args))


def make_operation(node: Expr) -> Operation:
    """Return the default operation for `node`, a `CallExpr` or a `Let`."""
    return partial(apply_node, node), node.args


class EvaluationSchedule:
    """The operations that compute `outputs`, in dependency order.

    `select_operation` gives the operation of each node that satisfies `is_computed`. The other nodes are `inputs`.
    """

    def __init__(
        self,
        outputs: Sequence[Expr],
        is_computed: Callable[[Expr], bool],
        select_operation: Callable[[Expr], Operation],
    ) -> None:
        self.outputs = outputs
        self.inputs: list[Expr] = []
        self._steps: list[tuple[Expr, Callable[..., Any], Sequence[Expr], list[Expr]]] = []
        used_later = set(outputs)
        for node in reversed(walk_nodes(outputs, is_computed)):
            if not is_computed(node):
                self.inputs.append(node)
                continue
            function, operands = select_operation(node)
            last_uses = []
            for operand in operands:
                if operand not in used_later:
                    used_later.add(operand)
                    last_uses.append(operand)
            self._steps.append((node, function, operands, last_uses))
        self.inputs.reverse()
        self._steps.reverse()

    def run(self, values: dict[Expr, Any]) -> list[Array]:
        """Return the values of `outputs`. `values` holds the inputs, and is modified in place as working memory."""
        for node, function, operands, last_uses in self._steps:
            values[node] = function(*[values[operand] for operand in operands])
            for operand in last_uses:  # free memory early: arrays of draws by rows are large
                del values[operand]
        return [values[output] for output in self.outputs]
