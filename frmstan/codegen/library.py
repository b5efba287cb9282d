"""Stan definitions of the functions that are not built into Stan."""

from collections.abc import Iterable
from importlib.resources import files

from frmstan.codegen.names import NameTable
from frmstan.codegen.render import render_function
from frmstan.codegen.stan_ast import IfStatement, ReturnStatement, Statement
from frmstan.codegen.statements import StatementBuilder
from frmstan.ir.expr import CallExpr, Function, Let
from frmstan.ir.functions.piecewise import OTHERWISE, PiecewiseFunction
from frmstan.ir.traversal import find_nodes


def collect_function_sources(functions: Iterable[Function]) -> tuple[str, ...]:
    """Return the Stan definitions that `functions` require, without duplicates and with dependencies first.

    A piecewise function's definition is generated. Any other function's is its `stan_source`, or else the file of its
    name in templates/functions/. A function that has neither is built into Stan.
    """
    sources: list[str] = []
    for function in functions:
        if isinstance(function, PiecewiseFunction) and not function.stan_template:
            calls = find_nodes(CallExpr, *(formula for _, formula in function.branches))
            sources += [*collect_function_sources(call.function for call in calls), _format_piecewise(function)]
            continue
        file = files("frmstan.templates") / "functions" / f"{function.name}.stan"
        sources += collect_function_sources(function.dependencies)
        sources.append(function.stan_source or (file.read_text(encoding="utf-8") if file.is_file() else ""))
    return tuple(dict.fromkeys(source.strip() for source in sources if source))


def _format_piecewise(function: PiecewiseFunction) -> str:
    """Format `function` as a scalar Stan function with one early return for each branch."""
    names = NameTable(
        [*function.parameters, *find_nodes(Let, *(expr for branch in function.branches for expr in branch))]
    )
    builder = StatementBuilder(names)
    condition_symbols = find_nodes(Let, *(condition for condition, _ in function.branches))
    body: list[Statement] = builder.build_definitions(condition_symbols)
    for condition, formula in function.branches:
        branch_definitions = builder.build_definitions(
            symbol for symbol in find_nodes(Let, formula) if symbol not in condition_symbols
        )
        statements = (*branch_definitions, ReturnStatement(builder.printer(formula)))
        body += statements if condition is OTHERWISE else [IfStatement(builder.printer(condition), statements)]
    parameters = [f"real {names[parameter]}" for parameter in function.parameters]
    return render_function(
        name=function.name, return_type="real", comment=function.comment, parameters=parameters, body=body
    )
