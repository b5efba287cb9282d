"""Generates the Stan function of a `FunctionScope`, and the call to it."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from frmstan.codegen.data_arrays import DataArray
from frmstan.codegen.guards import build_target_statements
from frmstan.codegen.legalize import is_loop_required
from frmstan.codegen.names import NameTable, sanitize_comment, sanitize_identifier
from frmstan.codegen.packing import PackedResults
from frmstan.codegen.printer import format_argument_type
from frmstan.codegen.render import render_function
from frmstan.codegen.stan_ast import BinaryStatement, Declaration, ReturnStatement, Statement
from frmstan.codegen.statements import StatementBuilder, find_intermediates
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import (
    CallExpr,
    Const,
    Data,
    Expr,
    Function,
    FunctionScope,
    Let,
    Parameter,
    Shape,
    Size,
    StdNormalDraw,
    Symbol,
    is_call_to,
    let,
)
from frmstan.ir.functions.arrays import is_column, take
from frmstan.ir.model import Density
from frmstan.ir.traversal import substitute_all, walk_nodes

# Builds the statements of a function, given a builder and the function's version of each of the scope's expressions.
type _BodyBuilder = Callable[[StatementBuilder, dict[Expr, Expr]], list[Statement]]


class FunctionBuilder:
    """A factory for the functions of `scopes` in a program that has `function_names`. Equal functions are shared.

    In the methods, `values` maps each input of the scope to the caller's expression for it, and `arguments` are the
    caller's variables from which those expressions are computed.
    """

    def __init__(self, scopes: Iterable[FunctionScope], function_names: Iterable[str]) -> None:
        self.functions: list[Function] = []  # one for each call
        self._function_names = set(function_names)
        self._default_names = {sanitize_identifier(scope.name) for scope in scopes}
        # The name and the source of each function, keyed by its source under the default name.
        self._definitions: dict[str, tuple[str, str]] = {}
        self._first_names: dict[str, str] = {}  # of the first function that has each comment

    def build_increment_call(
        self, scope: FunctionScope, densities: Sequence[Density], values: Mapping[Expr, Expr], arguments: Sequence[Expr]
    ) -> Expr:
        """Return a call to a function that adds `densities` to the target."""

        def build_body(builder: StatementBuilder, local_exprs: dict[Expr, Expr]) -> list[Statement]:
            local_densities = [density.rewrite_exprs(local_exprs.__getitem__) for density in densities]
            return build_target_statements(builder, local_densities, find_intermediates(local_exprs.values()))

        roots = [expr for density in densities for expr in density.exprs]
        return self._build_call(scope, roots, values, arguments, None, build_body)

    def build_value_call(
        self, scope: FunctionScope, result: Let, values: Mapping[Expr, Expr], arguments: Sequence[Expr]
    ) -> Expr:
        """Return a call to a function that returns `result`."""
        root = result if is_loop_required(result.definition) else result.definition

        def build_body(builder: StatementBuilder, local_exprs: dict[Expr, Expr]) -> list[Statement]:
            definitions = builder.build_definitions(find_intermediates(local_exprs.values()))
            return [*definitions, ReturnStatement(builder.printer(local_exprs[root]))]

        return self._build_call(scope, [root], values, arguments, result.shape, build_body)

    def build_packed_call(
        self, scope: FunctionScope, packed: PackedResults, values: Mapping[Expr, Expr], arguments: Sequence[Expr]
    ) -> Expr:
        """Return a call to a function that returns the results in `packed`."""

        def build_body(builder: StatementBuilder, local_exprs: dict[Expr, Expr]) -> list[Statement]:
            name = builder.names.allocate_name("result")
            return [
                *builder.build_definitions(find_intermediates(local_exprs.values())),
                Declaration(builder.printer.format_type(Symbol(name, shape=packed.shape)), name),
                *(
                    BinaryStatement(name + packed.format_index(result), "=", builder.printer(local_exprs[result]))
                    for result in packed.results
                ),
                ReturnStatement(name),
            ]

        return self._build_call(scope, packed.results, values, arguments, packed.shape, build_body)

    def _build_call(
        self,
        scope: FunctionScope,
        roots: Sequence[Expr],
        values: Mapping[Expr, Expr],
        arguments: Sequence[Expr],
        shape: Shape | None,
        build_body: _BodyBuilder,
    ) -> Expr:
        """Return a call to the function that computes `roots`. It returns `shape`, or adds to the target if None."""
        symbols = [argument for argument in arguments if isinstance(argument, Symbol)]
        symbols.sort(key=lambda symbol: (not symbol.depends_on_parameters, isinstance(symbol, Size), symbol.name))
        parameters = {symbol: _make_parameter(symbol) for symbol in symbols}
        local_values = dict(zip(values, substitute_all(list(values.values()), parameters), strict=True))
        local_exprs = dict(zip(roots, _bind_repeated_entries(substitute_all(roots, local_values)), strict=True))
        intermediates = find_intermediates(local_exprs.values())
        dims = (dim for local_shape in (shape or (), *(node.shape for node in intermediates)) for dim in local_shape)
        loop_dims = (node.shape[0] for node in local_exprs.values() if is_loop_required(node))
        sizes = dict.fromkeys(dim for dim in (*dims, *loop_dims, *symbols) if isinstance(dim, Size))
        size_sources = {size: source for size in sizes if (source := _find_size_source(size, parameters.values()))}
        parameters |= {size: size for size in sizes}
        parameters = {symbol: parameter for symbol, parameter in parameters.items() if symbol not in size_sources}

        local_symbols = [*parameters.values(), *size_sources, *intermediates]
        names = NameTable(
            local_symbols, self._function_names | self._default_names, _shorten_names(local_symbols, scope.suffix)
        )
        body: list[Statement] = [
            Declaration("int", names[size], f"{function_name}({names[source]})")
            for size, (function_name, source) in size_sources.items()
        ]
        body += build_body(StatementBuilder(names, has_sections=False), local_exprs)
        has_rng = any(isinstance(symbol, StdNormalDraw) for symbol in intermediates)
        name, stan_source = self._define_function(
            sanitize_identifier(scope.name),
            "_lp" if shape is None else "_rng" if has_rng else "",
            return_type="void" if shape is None else ("real", "vector", "matrix")[len(shape)],
            comment=sanitize_comment(scope.comment),
            parameters=[f"{format_argument_type(symbol)} {names[symbol]}" for symbol in parameters.values()],
            body=body,
        )
        template = f"{name}({', '.join(f'{{{index}}}' for index in range(len(parameters)))})"
        function = Function(
            name,
            -1,
            shape=lambda *_: shape or (),
            stan_template=template,
            stan_source=stan_source,
            has_integer_arrays=True,
        )
        self.functions.append(function)
        # Calling `function` would give a constant if all its arguments are, even if it generates random variates.
        return CallExpr(function, tuple(parameters), shape or (), depends_on_parameters=True)

    def _define_function(self, stem: str, suffix: str, comment: str, **context: object) -> tuple[str, str]:
        """Return the name and source of the function with the template `context`, with a number if `stem` is taken."""
        source = render_function(name=stem + suffix, comment=comment, **context)
        if source not in self._definitions:
            candidates = (f"{stem}_{count}{suffix}" if count > 1 else stem + suffix for count in itertools.count(1))
            name = next(candidate for candidate in candidates if candidate not in self._function_names)
            variant = f"As {first_name}, for other arguments." if (first_name := self._first_names.get(comment)) else ""
            self._definitions[source] = name, render_function(name=name, comment=variant or comment, **context)
            self._first_names.setdefault(comment, name)
            self._function_names.add(name)
        return self._definitions[source]


def _make_parameter(argument: Symbol) -> Symbol:
    """Return the function parameter that receives `argument`. Unlike a `Let`, it has no definition."""
    if not isinstance(argument, Let | StdNormalDraw):
        return argument
    if argument.depends_on_parameters:
        return Parameter(argument.name, REAL, shape=argument.shape, kind=argument.kind)
    return Data(argument.name, np.empty(0), shape=argument.shape, kind=argument.kind)


def _bind_repeated_entries(roots: list[Expr]) -> list[Expr]:
    """Return `roots` with a variable, such as `scale21`, for each entry of a matrix argument that they read twice."""
    replacements: dict[Expr, Expr] = {}
    use_counts = Counter(arg for user in walk_nodes(roots) for arg in user.args)
    for node, count in use_counts.items():
        if count > 1 and is_call_to(node, take) and is_column(node.args[0]):
            (matrix, column_index), row_index = node.args[0].args, node.args[1]
            if (
                isinstance(matrix, Parameter)
                and isinstance(row_index, Const)
                and isinstance(column_index, Const)
                and not node.shape
            ):
                stem, separator, suffix = matrix.name.partition("_")
                replacements[node] = let(
                    f"{stem}{row_index.value + 1}{column_index.value + 1}{separator}{suffix}", node
                )
    return substitute_all(roots, replacements)


def _find_size_source(size: Size, parameters: Iterable[Symbol]) -> tuple[str, Symbol] | None:
    """Return a Stan function and one of `parameters` whose result is `size`, or None if `size` must be passed."""
    for parameter in parameters:
        if size in parameter.shape[:1] and not isinstance(parameter, DataArray):
            return "rows" if parameter.kind == "real" else "size", parameter
    return None


def _shorten_names(symbols: Sequence[Symbol], suffix: str) -> dict[Symbol, str]:
    """Return the names of `symbols` without `suffix`, except for those that would then be ambiguous."""
    pattern = re.compile(rf"(?<!_of)(?<!^N)_{re.escape(suffix)}(?=_|$)")
    names = {symbol: pattern.sub("", symbol.name, 1) if suffix else symbol.name for symbol in symbols}
    names |= {symbol: "N_levels" for symbol in symbols if symbol.name == f"N_{suffix}"}
    counts = Counter(names.values())
    return {symbol: name for symbol, name in names.items() if counts[name] == 1}
