"""Lowering of guarded densities: a branch between a fast form and a form that is stable at all parameter values."""

from collections.abc import Collection, Sequence

from frmstan.codegen.stan_ast import BinaryStatement, Declaration, IfStatement, SectionComment, Statement, WhileLoop
from frmstan.codegen.statements import StatementBuilder
from frmstan.ir.expr import Expr, Let, Symbol
from frmstan.ir.model import Density
from frmstan.ir.traversal import find_nodes
from frmstan.passes.plan import GuardedDensity


def remove_guard(density: Density) -> Density:
    """Return `density` without its fast form, if it has one."""
    return Density(density.role, density.expr, density.comment, density.section, scope=density.scope)


def find_outer_symbols(densities: Sequence[Density]) -> set[Symbol]:
    """Return the symbols that `densities` need, except for those that only one branch of a guard needs."""
    symbols = set(find_nodes(Symbol, *(density.exprs[0] for density in densities)))
    for guard in (density for density in densities if isinstance(density, GuardedDensity)):
        symbols |= set(find_nodes(Symbol, guard.fast_expr)) & set(find_nodes(Symbol, guard.expr))
    return symbols


def build_target_statements(
    builder: StatementBuilder, densities: Sequence[Density], symbols: Sequence[Symbol]
) -> list[Statement]:
    """Return statements that define `symbols` and add `densities` to the target. A branch defines its own symbols."""
    guards = [density for density in densities if isinstance(density, GuardedDensity)]
    outer_symbols = find_outer_symbols(densities) if guards else set(symbols)
    branch_symbols = set(symbols) - outer_symbols
    return [
        *builder.build_definitions(symbol for symbol in symbols if symbol in outer_symbols),
        *builder.build_target_increments(density for density in densities if density not in guards),
        *(statement for guard in guards for statement in _build_guarded_increment(builder, guard, branch_symbols)),
    ]


def _build_guarded_increment(
    builder: StatementBuilder, guard: GuardedDensity, branch_symbols: Collection[Symbol]
) -> list[Statement]:
    """Return statements that add one branch of `guard` to the target. Each defines the `branch_symbols` it needs."""
    flag = builder.names.allocate_name("is_pending")

    def build_branch(expr: Expr, comment: str) -> tuple[Statement, ...]:
        local_symbols = (symbol for symbol in find_nodes(Let, expr) if symbol in branch_symbols)
        return (
            SectionComment(comment),
            *builder.build_definitions(local_symbols),
            BinaryStatement("target", "+=", builder.printer(expr)),
            BinaryStatement(flag, "=", "0"),
        )

    # stanli interprets a branch on a parameter element by element, two to three times slower, unless it is in a loop
    # whose trip count appears to depend on the parameters. Hence each branch clears the flag itself.
    branch = IfStatement(
        builder.printer(guard.condition),
        build_branch(guard.fast_expr, "fast form"),
        build_branch(guard.expr, "the same value, without overflow"),
    )
    return [
        SectionComment("the loop runs once, and lets the stanli interpreter vectorize the branches"),
        Declaration("int", flag, "1"),
        WhileLoop(flag, (branch,)),
    ]
