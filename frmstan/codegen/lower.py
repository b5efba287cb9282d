"""Lowering: assigns each symbol and density of a plan to a block of the Stan program, and builds its statements."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from frmstan.codegen.data_arrays import merge_array_entries
from frmstan.codegen.guards import build_target_statements, remove_guard
from frmstan.codegen.legalize import legalize_exprs
from frmstan.codegen.library import collect_function_sources
from frmstan.codegen.names import NameTable, sanitize_comment
from frmstan.codegen.outline import Outliner, reuse_target_results
from frmstan.codegen.reduce_sum import parallelize_likelihood
from frmstan.codegen.stan_ast import StanAST
from frmstan.codegen.statements import StatementBuilder, find_intermediates
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import (
    CallExpr,
    Data,
    Expr,
    Function,
    Let,
    Parameter,
    Size,
    Symbol,
    as_expr,
    get_concrete_shape,
)
from frmstan.ir.model import Density, Variable
from frmstan.ir.traversal import find_nodes, substitute_all
from frmstan.passes.plan import Plan

_ROLE_ORDER = ("prior", "latent", "jacobian", "likelihood")
_MAX_SMALL_OUTPUT_SIZE = 6  # elements of a derived variable; writing more to CSV costs more than sampling


@dataclass(frozen=True)
class LoweredProgram:
    """A program's syntax tree, with the Stan identifiers of its inputs and parameters."""

    ast: StanAST
    data_symbols: dict[str, Data]
    parameter_names: dict[Parameter, str]
    recovery_flag_name: str  # the data flag that enables the large generated quantities, or "" if there are none
    grainsize_row_counts: dict[str, int]  # the row count of each `reduce_sum` call, by the name of its grainsize
    variable_names: dict[Variable, str]  # the model's variables that the program writes


def lower_plan(plan: Plan, header: Sequence[str], is_threaded: bool = False) -> LoweredProgram:
    """Lower `plan` to a program that starts with the comment lines `header`. `is_threaded` permits `reduce_sum`."""
    variable_exprs = [plan.substitute_parameters(variable.symbol) for variable in plan.model.variables]
    densities, outputs = _legalize_plan(plan, variable_exprs, is_threaded)
    # Collected now: a `reduce_sum` call or an outlined function hides the calls that it wraps.
    functions = _find_functions(densities, outputs)
    densities, grainsize_row_counts = parallelize_likelihood(densities) if is_threaded else (densities, {})
    functions |= _find_functions(densities, [])
    user_functions = plan.model.user_functions
    optional_flags = [plan.is_optimized and _is_large_output(output) for output in outputs]
    if plan.is_optimized:
        function_names = [*user_functions.names, *(function.name for function in functions)]
        densities, outputs = _outline_scopes(plan, densities, outputs, function_names)
        functions |= _find_functions(densities, outputs)
    summands = [expr for density in densities for expr in density.exprs]

    optional_outputs = list(itertools.compress(outputs, optional_flags))
    recovery_flag = Data(
        "recover",
        np.asarray(1),
        kind="int",
        lower=0,
        upper=1,
        comment="0 skips the large generated quantities; frmstan passes 0 and computes them itself",
        section="output",
    )
    data = _collect_data([*summands, *outputs, *plan.parameters])
    if optional_outputs:
        data.append(recovery_flag)
    intermediates = find_intermediates([*summands, *outputs])
    symbols = [*plan.parameters, *(output for output in outputs if isinstance(output, Symbol)), *data, *intermediates]
    names = NameTable(symbols, reserved=(*user_functions.names, *(function.name for function in functions)))
    builder = StatementBuilder(names)

    target_symbols = [symbol for symbol in find_intermediates(summands) if symbol.depends_on_parameters]
    required_outputs = (output for output in outputs if output not in optional_outputs)
    output_symbols = [symbol for symbol in find_intermediates(required_outputs) if symbol.depends_on_parameters]
    optional_symbols = [
        symbol
        for symbol in find_intermediates(optional_outputs)
        if symbol.depends_on_parameters and symbol not in output_symbols
    ]
    generated = builder.build_definitions(symbol for symbol in output_symbols if symbol not in target_symbols)
    if optional_outputs:
        generated += builder.build_optional_outputs(recovery_flag, optional_symbols, optional_outputs)
    blocks = {
        "data": builder.build_declarations(data),
        "transformed data": builder.build_definitions(
            symbol for symbol in intermediates if not symbol.depends_on_parameters
        ),
        "parameters": builder.build_declarations(plan.parameters),
        "transformed parameters": builder.build_definitions(
            symbol for symbol in output_symbols if symbol in target_symbols
        ),
        "model": build_target_statements(
            builder, densities, [symbol for symbol in target_symbols if symbol not in output_symbols]
        ),
        "generated quantities": generated,
    }
    ast = StanAST(
        tuple(map(sanitize_comment, header)),
        tuple(dict.fromkeys(filter(None, (user_functions.source, *collect_function_sources(functions))))),
        {name: statements for name, statements in blocks.items() if statements},
    )
    output_names = (names[output] for output in outputs if isinstance(output, Symbol))
    variable_names = {
        variable: names[expr] if isinstance(expr, Parameter) else next(output_names)
        for variable, expr in zip(plan.model.variables, variable_exprs, strict=True)
        if expr.depends_on_parameters and isinstance(expr, Parameter | Let)
    }
    return LoweredProgram(
        ast,
        {names[symbol]: symbol for symbol in data},
        {parameter: names[parameter] for parameter in plan.parameters},
        names[recovery_flag] if optional_outputs else "",
        {names[grainsize]: row_count for grainsize, row_count in grainsize_row_counts.items()},
        variable_names,
    )


def _legalize_plan(plan: Plan, variable_exprs: Sequence[Expr], is_threaded: bool) -> tuple[list[Density], list[Expr]]:
    """Return the legalized densities of `plan`, and those of `variable_exprs` that the program must compute."""
    densities = sorted(
        (density for density in plan.target_densities if density.expr.depends_on_parameters),
        key=lambda density: _ROLE_ORDER.index(density.role),
    )
    if is_threaded:  # `reduce_sum` slices the stable form
        densities = [remove_guard(density) for density in densities]
    outputs = [expr for expr in variable_exprs if expr.depends_on_parameters and isinstance(expr, Let)]
    exprs = [expr for density in densities for expr in density.exprs]
    summands, legalized_outputs = legalize_exprs(exprs, reuse_target_results(densities, outputs))
    legalized = dict(zip(exprs, summands, strict=True))
    return [density.rewrite_exprs(legalized.__getitem__) for density in densities], legalized_outputs


def _outline_scopes(
    plan: Plan, densities: Sequence[Density], outputs: Sequence[Expr], function_names: Collection[str]
) -> tuple[list[Density], list[Expr]]:
    """Return `densities` and `outputs` with the algebra of the passes in functions, and its data in arrays."""
    roots = [*(expr for density in densities for expr in density.exprs), *outputs]
    merged = dict(zip(roots, substitute_all(roots, merge_array_entries(roots)), strict=True))
    model_symbols = find_nodes(Symbol, *(density.expr for density in plan.model.densities))
    return Outliner(
        [density.rewrite_exprs(merged.__getitem__) for density in densities],
        [merged[output] for output in outputs],
        {symbol.name for symbol in model_symbols},
        function_names,
    ).outline_scopes()


def _find_functions(densities: Sequence[Density], outputs: Sequence[Expr]) -> dict[Function, None]:
    """Return the functions that `densities` and `outputs` call, as an ordered set."""
    calls = find_nodes(CallExpr, *(expr for density in densities for expr in density.exprs), *outputs)
    return dict.fromkeys(call.function for call in calls)


def _is_large_output(output: Expr) -> bool:
    """Return whether `output`, or an intermediate variable that it depends on, is large or grows with the data.

    The result of a function counts as large, because it may be packed with others.
    """
    return any(
        any(isinstance(dim, Size) for dim in symbol.shape)
        or np.prod(get_concrete_shape(symbol)) > _MAX_SMALL_OUTPUT_SIZE
        or (isinstance(symbol, Let) and symbol.scope is not None and not symbol.scope.is_inexpensive)
        for symbol in find_intermediates([output])
    )


def _collect_data(roots: Sequence[Expr]) -> list[Data]:
    """Return the data that `roots` and their sizes and bounds use: sizes first, then the rest grouped by section."""
    exprs = list(roots)
    for symbol in find_nodes(Symbol, *roots):
        exprs += map(as_expr, symbol.shape)
        if isinstance(symbol, Data):
            exprs += [as_expr(bound) for bound in (symbol.lower, symbol.upper) if bound is not None]
        elif isinstance(symbol, Parameter) and isinstance(symbol.constraint, Bounds):
            exprs += symbol.constraint.stan_arguments.values()
    data = find_nodes(Data, *exprs)
    leading_ranks = {"": 0, "response": 1}
    sections = sorted(
        dict.fromkeys(symbol.section for symbol in data),
        key=lambda section: leading_ranks.get(section, 3 if "prior" in section else 2),
    )
    return sorted(data, key=lambda symbol: -1 if isinstance(symbol, Size) else sections.index(symbol.section))
