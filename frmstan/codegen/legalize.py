"""Legalization: rewrites expressions into forms that Stan can express, and evaluate without redundant work."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from frmstan.codegen.names import NameTable
from frmstan.codegen.printer import ExprPrinter
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import (
    CallExpr,
    Const,
    Data,
    Expr,
    Let,
    Symbol,
    add,
    divide,
    is_call_to,
    let,
    multiply,
    negate,
    subtract,
)
from frmstan.ir.functions.arrays import is_column, stack, sum_elements, take
from frmstan.ir.functions.elementwise import exp, inv, inv_square, log, log1m, log1p, sqrt, square, where
from frmstan.ir.traversal import derive_name, find_nodes, replace_args, walk_nodes

_CHEAP_FUNCTIONS = (add, subtract, multiply, divide, negate, square, sqrt, inv, inv_square, exp, log, log1p, log1m)


def legalize_exprs(summands: Sequence[Expr], values: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Return the legalized `summands` and `values`.

    `summands` are added to the target, so Stan may sum their elements. Every element of `values` is required.
    """
    legalizer = _Legalizer()
    roots = [legalizer.legalize_root(expr, is_summand=True) for expr in summands]
    roots += [legalizer.legalize_operand(expr) for expr in values]
    roots = _eliminate_common_subexprs(roots)
    return roots[: len(summands)], roots[len(summands) :]


def is_loop_required(expr: Expr) -> bool:
    """Return whether Stan can compute the elements of the vector `expr` only one at a time."""
    functions = (call.function for call in _find_outer_elementwise_calls(expr) if call.depends_on_parameters)
    return any(not function.is_vectorized or function.is_summed for function in functions)


def is_vectorized_sum(expr: Expr) -> bool:
    """Return whether `expr` calls a Stan function that takes vectors and returns the sum over their elements."""
    return isinstance(expr, CallExpr) and expr.function.is_summed and expr.function.is_vectorized


def _is_elementwise(node: Expr) -> bool:
    """Return whether `node` applies an elementwise function to at least one vector or matrix."""
    return isinstance(node, CallExpr) and node.function.shape is None and bool(node.shape)


def _find_outer_elementwise_calls(expr: Expr) -> list[CallExpr]:
    """Return the elementwise calls that are reachable from the root of `expr` through elementwise calls only."""
    nodes = walk_nodes([expr], _is_elementwise)
    return [node for node in nodes if isinstance(node, CallExpr) and _is_elementwise(node)]


class _Legalizer:
    """A recursive rewriter that memoizes operands, so that shared subtrees stay shared."""

    def __init__(self) -> None:
        self.legalize_operand = cache(self._legalize_operand)

    def legalize_root(self, expr: Expr, is_summand: bool = False) -> Expr:
        """Legalize `expr` as the right-hand side of a statement, the only position in which it may require a loop.

        With `is_summand`, only the sum of its elements is required.
        """
        if not expr.depends_on_parameters and not is_loop_required(expr):
            return self.legalize_operand(expr)
        if not (is_summand and is_vectorized_sum(expr)) and is_loop_required(expr):
            if is_loop_required(inlined := _inline_densities(expr)):
                return self._legalize_loop_body(expr)
            expr = inlined
        return self._legalize_args(expr) if isinstance(expr, CallExpr) else self.legalize_operand(expr)

    def _legalize_operand(self, expr: Expr) -> Expr:
        """Legalize `expr` as a subexpression. If it requires a loop, bind it to a variable."""
        if isinstance(expr, Let) and not expr.depends_on_parameters and _is_cheap_constant(expr.definition):
            return expr
        if isinstance(expr, Let):
            return replace_args(expr, [self.legalize_root(expr.definition)])
        if not isinstance(expr, CallExpr):
            return expr
        if (
            not expr.depends_on_parameters
            and not is_call_to(expr, stack)
            and any(node.shape for node in walk_nodes([expr]))
        ):
            return _legalize_constant(expr)
        if not is_loop_required(expr):
            return self._legalize_args(expr)
        legalized = self.legalize_root(expr)
        return let(derive_name(expr), legalized) if is_loop_required(legalized) else legalized

    def _legalize_args(self, call: CallExpr) -> Expr:
        """Return `call` with its arguments legalized."""
        if is_call_to(call, sum_elements) and is_vectorized_sum(call.args[0]):
            return sum_elements(self.legalize_root(call.args[0], is_summand=True))
        return replace_args(call, [self.legalize_operand(arg) for arg in call.args])

    def _legalize_loop_body(self, expr: Expr) -> Expr:
        """Legalize `expr` for evaluation in a loop over its elements."""
        if _is_elementwise(expr):
            return replace_args(expr, [self._legalize_loop_body(arg) for arg in expr.args])
        legalized = self.legalize_operand(expr)
        # Hoist a vector out of the loop, or it would be recomputed in every iteration.
        return let(derive_name(expr), legalized) if legalized.shape and not _is_lookup(legalized) else legalized


def _is_cheap_constant(expr: Expr) -> bool:
    """Return whether `expr`, which depends only on data, is real arithmetic that Stan has in vectorized form."""
    return all(
        node.function in _CHEAP_FUNCTIONS and node.kind == "real"
        if isinstance(node, CallExpr)
        else isinstance(node, Data | Const) and node.kind != "index" and (node.kind == "real" or len(node.shape) < 2)
        for node in walk_nodes([expr])
    )


def _legalize_constant(expr: CallExpr) -> Expr:
    """Return `expr`, which depends only on data, as transformed data if it is cheap, and otherwise as data.

    Arithmetic on the entries of an array stays inline: stanli folds it, and CmdStan copies each operand anyway.
    """
    if _is_cheap_constant(expr):
        return expr if all(symbol.array_index for symbol in find_nodes(Data, expr)) else let(derive_name(expr), expr)
    comment = ExprPrinter(NameTable(find_nodes(Symbol, expr)), "n" if _is_elementwise(expr) else "")(expr)
    value = evaluate_constant(expr)
    return Data(derive_name(expr), value, shape=expr.shape, kind=expr.kind, comment=comment, section="precomputed data")


def _inline_densities(expr: Expr) -> Expr:
    """Replace each density among the outer elementwise calls of `expr` by its definition."""
    if not _is_elementwise(expr):
        return expr
    node = replace_args(expr, [_inline_densities(arg) for arg in expr.args])
    if isinstance(node, CallExpr) and node.function.is_summed and node.function.definition:
        return _inline_densities(node.function.definition(*node.args))
    return node


def _is_lookup(expr: Expr) -> bool:
    """Return whether `expr` only reads or indexes variables and literals."""
    if is_call_to(expr, take) or is_column(expr):
        return all(_is_lookup(arg) for arg in expr.args)
    return not isinstance(expr, CallExpr)


def _eliminate_common_subexprs(roots: list[Expr]) -> list[Expr]:
    """Return `roots`, with a variable for each parameter-dependent vector that would be computed more than once."""
    nodes = walk_nodes(roots)
    use_counts = Counter(arg for node in nodes for arg in node.args)
    # A branch of `where` is not hoisted: it may be infinite on rows that do not take it, which makes the gradient NaN.
    unconditional_nodes = set(walk_nodes(roots, lambda node: not (is_call_to(node, where) and node.shape)))
    rewritten: dict[Expr, Expr] = {}
    for node in nodes:
        rewritten[node] = replace_args(node, [rewritten[arg] for arg in node.args])
        is_repeated = use_counts[node] > 1 and isinstance(node, CallExpr) and node.depends_on_parameters and node.shape
        if is_repeated and node in unconditional_nodes and not is_column(node) and not is_loop_required(node):
            rewritten[node] = let(derive_name(node), rewritten[node])
    return [rewritten[root] for root in roots]
