"""Construction of the Stan statements that declare and define symbols, and that add densities to the target."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeGuard

from frmstan.codegen.legalize import is_loop_required, is_vectorized_sum
from frmstan.codegen.names import NameTable, sanitize_comment
from frmstan.codegen.printer import ExprPrinter
from frmstan.codegen.stan_ast import (
    BinaryStatement,
    CallStatement,
    Declaration,
    ForLoop,
    IfStatement,
    SectionComment,
    Statement,
)
from frmstan.ir.expr import CallExpr, Data, Expr, Let, Size, StdNormalDraw, Symbol, as_expr, divide, is_call_to
from frmstan.ir.functions.elementwise import where
from frmstan.ir.model import Density
from frmstan.ir.traversal import walk_nodes

_MAX_COMMENT_LENGTH = 400


class StatementBuilder:
    """A factory for the statements of one Stan program or function, whose identifiers are in `names`.

    With `has_sections`, a comment precedes the statements of each section.
    """

    def __init__(self, names: NameTable, has_sections: bool = True) -> None:
        self.names, self._has_sections = names, has_sections
        self.printer = ExprPrinter(names)
        self.loop_index = names.allocate_name("n")
        self.row_printer = ExprPrinter(names, self.loop_index)

    def build_declarations(self, symbols: Iterable[Symbol]) -> list[Statement]:
        """Return the statements that declare `symbols` without values, as the data and parameters blocks do."""
        return self._join_sections(
            ("" if isinstance(symbol, Size) else symbol.section, [self._build_declaration(symbol)])
            for symbol in symbols
        )

    def build_definitions(self, symbols: Iterable[Symbol]) -> list[Statement]:
        """Return the statements that declare and compute `symbols`, which must be in dependency order."""
        return self._join_sections(
            (symbol.section, self._build_definition(symbol)) for symbol in _sort_by_row_dim(symbols)
        )

    def build_optional_outputs(self, flag: Data, symbols: Sequence[Symbol], outputs: Sequence[Expr]) -> list[Statement]:
        """Return statements that compute `symbols` only if `flag` is 1.

        The symbols in `outputs` are declared at block level, with size zero if `flag` is 0. The others are local.
        """
        flag_name = self.names[flag]
        declarations: list[Statement] = [SectionComment(f"computed only if {flag_name} == 1")]
        for symbol in (symbol for symbol in symbols if symbol in outputs):
            sizes = [self.printer(as_expr(dim)) for dim in symbol.shape]
            conditional_sizes = [f"{flag_name} ? {size} : 0" for size in sizes[:1]] + sizes[1:]
            declarations.append(self._build_declaration(symbol, conditional_sizes))
        body = self._join_sections(
            (symbol.section, self._build_definition(symbol, is_declared=symbol in outputs))
            for symbol in _sort_by_row_dim(symbols)
        )
        return [*declarations, IfStatement(flag_name, tuple(body))]

    def build_target_increments(self, densities: Iterable[Density]) -> list[Statement]:
        """Return the statements that add `densities` to the log density."""
        return self._join_sections((density.section, [self._build_increment(density)]) for density in densities)

    def _build_declaration(self, symbol: Symbol, sizes: Sequence[str] = ()) -> Declaration:
        """Return the declaration of `symbol`. `sizes` overrides the sizes in its shape."""
        name = self.names[symbol]
        comment = "" if symbol.comment == name else sanitize_comment(symbol.comment, _MAX_COMMENT_LENGTH)
        return Declaration(self.printer.format_type(symbol, sizes), name, "", comment)

    def _build_definition(self, symbol: Symbol, is_declared: bool = False) -> list[Statement]:
        """Return the statements that compute `symbol`, including its declaration unless `is_declared`."""
        name, declaration = self.names[symbol], self._build_declaration(symbol)
        if not isinstance(symbol, Let):
            value = self._format_std_normal_rng(symbol)
        elif is_loop_required(symbol.definition):
            loop = self._build_loop(
                symbol.definition, lambda value: BinaryStatement(f"{name}[{self.loop_index}]", "=", value)
            )
            return [loop] if is_declared else [declaration, loop]
        else:
            value = self.printer(symbol.definition)
        return [BinaryStatement(name, "=", value) if is_declared else replace(declaration, value=value)]

    def _format_std_normal_rng(self, symbol: Symbol) -> str:
        """Return the code that generates standard normal variates in the shape of `symbol`."""
        sizes = [self.printer(as_expr(dim)) for dim in symbol.shape]
        if not sizes:
            return "std_normal_rng()"
        rng_call = f"normal_rng(zeros_vector({' * '.join(sizes)}), 1)"
        return f"to_vector({rng_call})" if len(sizes) == 1 else f"to_matrix({rng_call}, {', '.join(sizes)})"

    def _build_increment(self, density: Density) -> Statement:
        """Return the statement that adds `density` to the target, with `~` where possible."""
        expr, comment = density.expr, sanitize_comment(density.comment)
        if is_loop_required(expr) and not is_vectorized_sum(expr):
            return self._build_loop(expr, lambda value: BinaryStatement("target", "+=", value))
        if isinstance(expr, CallExpr) and expr.function.name.endswith("_lp"):
            return CallStatement(self.printer(expr), comment)
        # A formula on the left of `~` would suggest a missing Jacobian, and stanc warns of it.
        if is_stan_density_call(expr) and not is_call_to(expr.args[0], divide):
            variate, distribution = self.printer.format_sampling_statement(expr)
            return BinaryStatement(variate, "~", distribution, comment)
        return BinaryStatement("target", "+=", self.printer(expr), comment)

    def _build_loop(self, expr: Expr, build_statement: Callable[[str], Statement]) -> ForLoop:
        """Return a loop over the vector `expr`, whose body is `build_statement` applied to one element's code."""

        def build_body(value: Expr) -> Statement:
            if not is_call_to(value, where):
                return build_statement(self.row_printer(value))
            condition, if_true, if_false = value.args
            return IfStatement(self.row_printer(condition), (build_body(if_true),), (build_body(if_false),))

        return ForLoop(self.loop_index, self.printer(as_expr(expr.shape[0])), (build_body(expr),))

    def _join_sections(self, groups: Iterable[tuple[str, list[Statement]]]) -> list[Statement]:
        """Concatenate the (section, statements) pairs in `groups`, with a comment wherever the section changes."""
        statements: list[Statement] = []
        previous_section = ""
        for section, group_statements in groups:
            if section != previous_section and self._has_sections:
                statements.append(SectionComment(sanitize_comment(section, _MAX_COMMENT_LENGTH)))
            previous_section = section
            statements += group_statements
        return statements


def is_stan_density_call(expr: Expr) -> TypeGuard[CallExpr]:
    """Return whether `expr` is a direct call to an `_lpdf` or `_lpmf` function, and so can be written with `~`."""
    return (
        isinstance(expr, CallExpr)
        and expr.function.name.endswith(("_lpdf", "_lpmf"))
        and not expr.function.stan_template
    )


def _sort_by_row_dim(symbols: Iterable[Symbol]) -> list[Symbol]:
    """Sort `symbols` so that those with the same row dimension are adjacent, and each follows its dependencies."""
    symbols, node_ranks = list(symbols), dict[Expr, int]()
    row_dims = dict.fromkeys(
        symbol.shape[0] for symbol in symbols if symbol.shape and isinstance(symbol.shape[0], Size)
    )
    dim_ranks: dict[int | Size, int] = {row_dim: rank for rank, row_dim in enumerate(row_dims, 1)}
    for node in walk_nodes(symbols):
        rank = dim_ranks.get(node.shape[0], 0) if isinstance(node, Symbol) and node.shape and node.args else 0
        node_ranks[node] = max([rank, *(node_ranks[arg] for arg in node.args)])
    return sorted(symbols, key=node_ranks.__getitem__)


def find_intermediates(roots: Iterable[Expr]) -> list[Symbol]:
    """Return the variables that the program must define to compute `roots`, in dependency order."""
    return [node for node in walk_nodes(roots) if isinstance(node, Let | StdNormalDraw)]
