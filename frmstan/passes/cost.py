"""A cost model for one gradient evaluation. It counts operations instead of timing them, so it is deterministic.

The costs were measured on stanli, where the unit, one addition with its derivative, takes about a nanosecond.
"""

import math
from collections.abc import Iterable

from frmstan.ir.expr import CallExpr, Expr, get_concrete_shape, is_call_to, negate
from frmstan.ir.functions.arrays import matmul
from frmstan.ir.traversal import expand_definitions, walk_nodes
from frmstan.passes.analysis.summands import split_summands

_VECTOR_OVERHEAD = 15  # fixed cost of one vector operation
_BUILTIN_DENSITY_FACTOR = 0.6  # cost of a built-in Stan density relative to its expanded formula
# Cost per element of the built-in densities whose formulas predict it poorly.
_BUILTIN_DENSITY_COSTS = {"bernoulli_logit_lpmf": 19, "binomial_logit_lpmf": 39, "poisson_log_lpmf": 16}
_MATRIX_ENTRY_COST = 0.5  # in a product of a matrix and a vector
_LOOP_FACTOR = 3  # cost of a function in a loop relative to its vectorized form
_MIN_SAVING = 5000  # below this, a rewrite of the row densities is not worth a less readable program
_MIN_SPEEDUP = 1.1


def is_significant_saving(original_cost: float, rewritten_cost: float) -> bool:
    """Return whether `rewritten_cost` is enough below `original_cost`, both absolutely and relatively."""
    return original_cost > max(rewritten_cost + _MIN_SAVING, rewritten_cost * _MIN_SPEEDUP)


def estimate_gradient_cost(exprs: Iterable[Expr], excluded: frozenset[Expr] = frozenset()) -> float:
    """Estimate the cost of the gradient of `exprs`, in units of one addition. Subtrees in `excluded` are free."""

    def is_counted(node: Expr) -> bool:
        return node.depends_on_parameters and node not in excluded

    cost = 0.0
    for node in walk_nodes(exprs, is_counted):
        if not isinstance(node, CallExpr) or not is_counted(node) or is_call_to(node, negate):
            continue
        function = node.function
        element_count = max(math.prod(get_concrete_shape(expr)) for expr in (node, *node.args[-1:]))
        if function.name in _BUILTIN_DENSITY_COSTS:
            cost += _VECTOR_OVERHEAD + element_count * _BUILTIN_DENSITY_COSTS[function.name]
        elif function.is_summed and function.definition and node.shape:
            formula = expand_definitions(function.definition(*node.args))
            summands = split_summands(formula, node.shape[0], distribute=False)
            factors = (factor for summand in summands for factor in summand.factors)
            formula_cost = estimate_gradient_cost(factors, frozenset(map(expand_definitions, node.args)))
            cost += _BUILTIN_DENSITY_FACTOR * (formula_cost + 3 * element_count)
        elif function.definition and function.shape:
            cost += estimate_gradient_cost([function.definition(*node.args)], frozenset(node.args))
        elif function is matmul:
            cost += _VECTOR_OVERHEAD + element_count * (1 + get_concrete_shape(node.args[0])[1] * _MATRIX_ENTRY_COST)
        else:
            overhead = _VECTOR_OVERHEAD if node.shape else 0
            cost += overhead + element_count * function.cost * (1 if function.is_vectorized else _LOOP_FACTOR)
    return cost
