"""The partial sum function of `reduce_sum`: a sum over rows, as a Stan function of a slice of those rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from frmstan.codegen.legalize import is_loop_required, is_vectorized_sum
from frmstan.codegen.names import NameTable
from frmstan.codegen.printer import format_argument_type
from frmstan.codegen.render import render_partial_sum
from frmstan.codegen.stan_ast import BinaryStatement, Declaration, Statement
from frmstan.codegen.statements import StatementBuilder, is_stan_density_call
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import CallExpr, Const, Data, Expr, Function, Let, Parameter, Size, Symbol, is_call_to
from frmstan.ir.functions.arrays import column_stack, dot, dot_self, sum_elements, take
from frmstan.ir.model import Density
from frmstan.ir.traversal import derive_name, find_nodes, replace_args
from frmstan.passes.analysis.row_dependence import has_row_dim
from frmstan.passes.cost import estimate_gradient_cost

_SLICE_PARAMETER_NAMES = ("slice", "start", "end")


def is_reduction(expr: Expr) -> bool:
    """Return whether `expr` computes a sum over the rows of its first argument."""
    is_glm = isinstance(expr, CallExpr) and expr.function.name.endswith("_glm_lpmf")
    return is_glm or is_call_to(expr, dot, dot_self, sum_elements)


def find_sliceable_args(expr: Expr, row_dim: Size) -> tuple[int, ...]:
    """Return the indices of the arguments of `expr` that can be sliced along `row_dim` to compute a slice of `expr`.

    The result is empty if `expr` must be computed in full, for example because each row depends on other rows.
    """
    if isinstance(expr, Let):
        is_sliceable = expr.depends_on_parameters and expr.shape and find_sliceable_args(expr.definition, row_dim)
        return (0,) if is_sliceable else ()
    if not isinstance(expr, CallExpr) or not (has_row_dim(expr, row_dim) or is_reduction(expr)):
        return ()
    indices = tuple(index for index, arg in enumerate(expr.args) if has_row_dim(arg, row_dim))
    if expr.function.shape and not is_reduction(expr) and not is_call_to(expr, column_stack):
        return tuple(index for index in expr.function.row_arg_indices if index in indices)
    return indices


class PartialSumFunction:
    """A Stan function that sums `densities` over a slice of `row_dim`. Its name starts with `name_prefix`.

    `inputs` are the expressions that the caller evaluates and passes in: those that are the same for all rows, and
    those that cannot be computed slice by slice. `cost` is the estimated gradient cost of all slices together.
    """

    def __init__(self, densities: Sequence[Density], row_dim: Size, name_prefix: str) -> None:
        self._row_dim, self._name_prefix = row_dim, name_prefix
        self._arguments: dict[tuple[Expr, bool], Symbol] = {}  # keyed by the input and whether it is sliced
        self._rewrite_cached = cache(self._rewrite_expr)
        self._densities = [
            replace(density, expr=self._rewrite_summand(density.expr), section="") for density in densities
        ]
        self.inputs = [expr for expr, _ in self._arguments]
        self.cost = estimate_gradient_cost(density.expr for density in self._densities)

    def build_call(self, grainsize: Data) -> Expr:
        """Return the `reduce_sum_static` call that sums over all rows, in slices of at most `grainsize`."""
        placeholders = ", ".join(f"{{{index}}}" for index in range(2, 2 + len(self.inputs)))
        prefix = self._name_prefix
        function = Function(
            f"{prefix}_slice_lpmf",
            -1,
            shape=lambda *_: (),
            stan_template=f"reduce_sum_static({prefix}_slice_lupmf, rep_array(0, {{0}}), {{1}}, {placeholders})",
            stan_source=self._render_source(),
            has_integer_arrays=True,
            cost=0,
        )
        return function(self._row_dim, grainsize, *self.inputs)

    def _rewrite_summand(self, expr: Expr) -> Expr:
        """Rewrite `expr`, a vector or a sum over rows times scalar factors, in terms of the function's arguments."""
        is_sliceable = bool(find_sliceable_args(expr, self._row_dim))
        if is_sliceable or not any(find_sliceable_args(factor, self._row_dim) for factor in _find_factors(expr)):
            return self._rewrite_cached(expr, is_sliceable)
        return replace_args(expr, [self._rewrite_summand(arg) for arg in expr.args])

    def _rewrite_expr(self, expr: Expr, is_sliced: bool) -> Expr:
        """Rewrite `expr`, or its slice if `is_sliced`, with a new function argument in place of each input."""
        if is_sliced and (sliceable_indices := find_sliceable_args(expr, self._row_dim)):
            args = [self._rewrite_cached(arg, index in sliceable_indices) for index, arg in enumerate(expr.args)]
            return replace_args(expr, args)
        if isinstance(expr, Const):
            return expr
        if is_call_to(expr, take) and not expr.shape and isinstance(expr.args[1], Const):
            return replace_args(expr, [self._rewrite_cached(arg, False) for arg in expr.args])
        name = derive_name(expr) or "constant"
        self._arguments[expr, is_sliced] = argument = (
            Parameter(name, REAL, shape=expr.shape, kind=expr.kind)
            if expr.depends_on_parameters
            else Data(name, np.empty(0), shape=expr.shape, kind=expr.kind)
        )
        return argument

    def _render_source(self) -> str:
        """Return the Stan definitions of the function and of the wrapper that slices its arguments."""
        summands, arguments = [density.expr for density in self._densities], self._arguments
        intermediates = find_nodes(Let, *summands)
        reserved = [*_SLICE_PARAMETER_NAMES, *(call.function.name for call in find_nodes(CallExpr, *summands))]
        names = NameTable([self._row_dim, *arguments.values(), *intermediates], reserved)
        builder = _AccumulatingStatementBuilder(names)
        declarations = [f"{format_argument_type(symbol)} {names[symbol]}" for symbol in arguments.values()]
        return render_partial_sum(
            name_prefix=self._name_prefix,
            row_count_name=names[self._row_dim],
            accumulator_name=builder.accumulator_name,
            parameters=[f"int {names[self._row_dim]}", *declarations],
            wrapper_parameters=["array[] int slice", "int start", "int end", *declarations],
            sliced_arguments=[
                f"{names[symbol]}[start:end]" if is_sliced else names[symbol]
                for (_, is_sliced), symbol in arguments.items()
            ],
            body=[
                *builder.build_definitions(intermediates),
                Declaration("real", builder.accumulator_name, "0"),
                *builder.build_target_increments(self._densities),
            ],
        )


class _AccumulatingStatementBuilder(StatementBuilder):
    """A builder that adds densities to a local variable, because a partial sum function cannot access the target."""

    def __init__(self, names: NameTable) -> None:
        super().__init__(names)
        self.accumulator_name = names.allocate_name("lp")

    def _build_increment(self, density: Density) -> Statement:
        """Return the statement that adds `density` to the accumulator."""
        expr = density.expr
        if is_loop_required(expr) and not is_vectorized_sum(expr):
            return self._build_loop(expr, lambda value: BinaryStatement(self.accumulator_name, "+=", value))
        code = self.printer(sum_elements(expr))
        if is_stan_density_call(expr):  # use `_lupdf` or `_lupmf`, which drop constant terms as `~` does
            name = expr.function.name
            code = f"{name[:-3]}u{name[-3:]}{code.removeprefix(name)}"
        return BinaryStatement(self.accumulator_name, "+=", code)


def _find_factors(expr: Expr) -> list[Expr]:
    """Return the operands of the scalar elementwise calls at the root of `expr`, or `[expr]` if there are none."""
    is_scalar_call = isinstance(expr, CallExpr) and not expr.function.shape and not expr.shape
    return [factor for arg in expr.args for factor in _find_factors(arg)] if is_scalar_call else [expr]
