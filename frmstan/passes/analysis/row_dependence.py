"""Finds the inputs on which each row of an expression depends, and restricts expressions to a subset of the rows."""

from collections.abc import Callable
from functools import cache, cached_property

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, CallExpr, Data, Dim, Expr, Let, Size
from frmstan.ir.functions.arrays import take
from frmstan.ir.traversal import derive_name, find_nodes, replace_args, walk_nodes


def has_row_dim(expr: Expr, row_dim: Dim) -> bool:
    """Return whether the first dimension of `expr` is `row_dim`."""
    return bool(expr.shape) and expr.shape[0] is row_dim


def get_row_argument_indices(expr: Expr, row_dim: Dim) -> tuple[int, ...]:
    """Return the indices of the arguments of `expr` whose row n determines row n of the result.

    The result is empty if `expr` is constant, lacks `row_dim`, or combines values from different rows.
    """
    if not expr.depends_on_parameters or not has_row_dim(expr, row_dim):
        return ()
    if isinstance(expr, CallExpr) and expr.function.shape:
        return tuple(index for index in expr.function.row_arg_indices if has_row_dim(expr.args[index], row_dim))
    return tuple(index for index, arg in enumerate(expr.args) if has_row_dim(arg, row_dim))


def find_row_inputs(expr: Expr, row_dim: Dim) -> tuple[Expr, ...]:
    """Return the inputs that make `expr` vary along `row_dim`: data columns, and nodes that are not row-wise."""
    inputs: dict[Expr, None] = {}
    reachable = {expr} if has_row_dim(expr, row_dim) else set()
    for node in reversed(walk_nodes([expr], lambda node: bool(get_row_argument_indices(node, row_dim)))):
        if node in reachable:
            if arg_indices := get_row_argument_indices(node, row_dim):
                reachable.update(node.args[index] for index in arg_indices)
            else:
                inputs[node] = None
    return tuple(reversed(inputs))


class RowSubset:
    """The rows `row_indices` of `row_dim`, with a dimension of their own called `N_<name>`.

    `find_shared_value` may return the restriction of a named expression by indexing another subset's result, so that
    it is computed only once.
    """

    def __init__(
        self,
        row_dim: Dim,
        row_indices: Array,
        name: str,
        comment: str = "",
        find_shared_value: Callable[[Let], Expr | None] = lambda binding: None,
    ) -> None:
        self.row_dim, self.row_indices, self.name = row_dim, row_indices, name
        self._find_shared_value = find_shared_value
        self.subset_dim = Size(f"N_{name}", len(row_indices), comment)
        self.section = comment
        self.restrict_expr = cache(self._restrict_expr)

    def make_data(self, name: str, values: Array, comment: str) -> Data:
        """Declare the vector `values`, with one element for each row of the subset, as data called `name`."""
        return Data(name, values, shape=(self.subset_dim,), comment=comment, section=self.section)

    def make_index(self, name: str, values: Array, upper: Dim, comment: str) -> Data:
        """Declare `values`, with one index into `upper` for each row of the subset, as data called `name`."""
        return Data(
            name, values, shape=(self.subset_dim,), kind="index", upper=upper, comment=comment, section=self.section
        )

    def _restrict_expr(self, expr: Expr) -> Expr:
        """Return `expr` on the subset's rows. The selection is applied to the data where possible."""
        if not has_row_dim(expr, self.row_dim):
            return expr
        if not expr.depends_on_parameters:
            lower, upper, comment = (
                (expr.lower, expr.upper, expr.comment)
                if isinstance(expr, Data)
                else (None, None, _describe_inputs(expr))
            )
            return Data(
                derive_name(expr),
                evaluate_constant(expr)[self.row_indices],
                shape=(self.subset_dim, *expr.shape[1:]),
                kind=expr.kind,
                lower=lower,
                upper=upper,
                comment=comment,
                section=self.section,
            )
        if isinstance(expr, Let) and (shared_value := self._find_shared_value(expr)) is not None:
            return shared_value
        if arg_indices := get_row_argument_indices(expr, self.row_dim):
            return replace_args(
                expr, [self.restrict_expr(arg) if index in arg_indices else arg for index, arg in enumerate(expr.args)]
            )
        return take(expr, self._row_index_data)

    @cached_property
    def _row_index_data(self) -> Expr:
        return self.make_index(f"row_of_{self.name}", self.row_indices, self.row_dim, "index of each among all rows")


def _describe_inputs(constant: Expr) -> str:
    """Return a comment that names the data from which `constant` is computed."""
    return f"computed from {', '.join(dict.fromkeys(symbol.name for symbol in find_nodes(Data, constant)))}"
