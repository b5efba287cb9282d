"""Outlining: moves the expressions of each `FunctionScope` into a Stan function, and replaces them by calls.

A function contains the results of its scope, and every variable that only those results need. A variable that is needed
elsewhere too stays in the calling block and becomes an argument, so outlining computes nothing twice.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter

from frmstan.codegen.function_builder import FunctionBuilder
from frmstan.codegen.guards import find_outer_symbols
from frmstan.codegen.legalize import is_loop_required
from frmstan.codegen.names import NameTable
from frmstan.codegen.packing import PackedResults
from frmstan.codegen.printer import ExprPrinter
from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.expr import Expr, FunctionScope, Let, StdNormalDraw, Symbol, is_call_to, let, sum_exprs
from frmstan.ir.functions.arrays import column_stack, dot_self, sum_elements, take
from frmstan.ir.model import Density
from frmstan.ir.traversal import find_nodes, replace_args, substitute_all, walk_nodes


def reuse_target_results(densities: Sequence[Density], outputs: Sequence[Expr]) -> list[Expr]:
    """Return `outputs` in terms of the scopes' results in `densities`, so that both can call the same function.

    The two versions of a result have the same value. They differ if a later pass has rewritten only the target.
    """
    target_results = {_get_result_key(node): node for node in find_nodes(Let, *_get_roots(densities)) if node.scope}
    replacements = {
        node: target_results[key]
        for node in find_nodes(Let, *outputs)
        if node.scope and (key := _get_result_key(node)) in target_results
    }
    return substitute_all(outputs, replacements)


def _get_result_key(result: Let) -> object:
    return result.scope, result.name, result.shape


def _get_roots(densities: Sequence[Density]) -> list[Expr]:
    return [expr for density in densities for expr in density.exprs]


def _sum_log_density(expr: Expr) -> Expr:
    """Return the sum of `expr` up to a constant. Without `~`, Stan's standard normal is slower than its kernel."""
    is_std_normal = is_call_to(expr, std_normal.log_density) and len(expr.shape) == 1
    return -0.5 * dot_self(expr.args[0]) if is_std_normal else sum_elements(expr)


def _summarize_densities(densities: Sequence[Density], total: Expr, note: str = "") -> Density:
    """Return the density `total`, which replaces the `densities` of one scope. `note` extends its comment."""
    first = densities[0]
    return Density(first.role, total, first.scope.summary + note if first.scope else "", first.section)


class Outliner:
    """The outlining of the legalized `densities` and `outputs`. Variables in `model_names` stay in their blocks.

    The new functions have other names than `function_names`.
    """

    def __init__(
        self,
        densities: Sequence[Density],
        outputs: Sequence[Expr],
        model_names: Collection[str],
        function_names: Collection[str],
    ) -> None:
        self._densities, self._outputs, self._model_names = densities, outputs, model_names
        self._target_nodes = set(walk_nodes(_get_roots(densities)))
        self._nodes = walk_nodes([*_get_roots(densities), *outputs])
        self._results: dict[FunctionScope, list[Let]] = {density.scope: [] for density in densities if density.scope}
        for node in self._nodes:
            if isinstance(node, Let) and node.scope and node.depends_on_parameters:
                self._results.setdefault(node.scope, []).append(node)
        self._scopes: dict[Expr, FunctionScope] = {
            result: scope for scope, results in self._results.items() for result in results
        }
        # A predictor that only one branch of a guard needs is computed in that branch, so it cannot stay outside.
        unconditional = find_outer_symbols(densities)
        self._model_symbols = {
            node for node in unconditional if node.name in model_names and node.depends_on_parameters
        }
        self._owners = self._assign_owners()
        self._builder = FunctionBuilder(self._results, function_names)
        self._replacements: dict[Expr, Expr] = {}
        self._packed_results: dict[Expr, PackedResults] = {}
        self._density_replacements: dict[FunctionScope, Density] = {}

    def outline_scopes(self) -> tuple[list[Density], list[Expr]]:
        """Return the densities and the outputs with calls in place of the scopes."""
        inputs = {scope: self._find_inputs(scope) for scope in self._results}
        dependencies = {
            scope: [
                self._scopes[node]
                for node in walk_nodes(symbols, lambda node: node not in self._scopes)
                if node in self._scopes
            ]
            for scope, symbols in inputs.items()
        }
        for scope in TopologicalSorter(dependencies).static_order():
            self._outline_scope(scope, inputs[scope])
        remaining = [
            self._density_replacements[key] if isinstance(key, FunctionScope) else key
            for key in dict.fromkeys(density.scope or density for density in self._densities)
        ]
        roots = [*_get_roots(remaining), *self._outputs]
        rewritten = substitute_all(roots, self._replacements)
        updated = dict(zip(roots, self._inline_unpacking(rewritten), strict=True))
        densities = [density.rewrite_exprs(updated.__getitem__) for density in remaining]
        return densities, [updated[output] for output in self._outputs]

    def _assign_owners(self) -> dict[Expr, FunctionScope | None]:
        """Return the only scope that needs each node, or None if there are several or a block needs it."""
        owners: dict[Expr, FunctionScope | None] = dict.fromkeys(self._outputs, None)

        def add_use(node: Expr, scope: FunctionScope | None) -> None:
            owners[node] = scope if owners.get(node, scope) is scope else None

        for density in self._densities:
            for expr in density.exprs:
                add_use(expr, density.scope)
        for node in reversed(self._nodes):
            is_transformed_data = not node.depends_on_parameters and node in self._target_nodes
            if node in self._scopes or node in self._model_symbols or is_transformed_data:
                owners[node] = self._scopes.get(node)
            for arg in node.args:
                add_use(arg, owners[node])
        return owners

    def _get_scope_densities(self, scope: FunctionScope) -> list[Density]:
        return [density for density in self._densities if density.scope is scope]

    def _find_inputs(self, scope: FunctionScope) -> list[Symbol]:
        """Return the symbols that the function of `scope` needs from its caller."""
        roots = [*self._results[scope], *_get_roots(self._get_scope_densities(scope))]
        # A variable between two results cannot be an argument, so it is local even if another function needs it too.
        dependents: set[Expr] = set(self._results[scope])
        for node in self._nodes if dependents else ():
            if not dependents.isdisjoint(node.args):
                dependents.add(node)

        def is_local(node: Expr) -> bool:
            if not isinstance(node, Let | StdNormalDraw):
                return not isinstance(node, Symbol)
            is_recomputed = scope.is_inexpensive and node.depends_on_parameters and node not in self._model_symbols
            return self._owners[node] is scope or node in dependents or is_recomputed

        return [node for node in walk_nodes(roots, is_local) if isinstance(node, Symbol) and not is_local(node)]

    def _outline_scope(self, scope: FunctionScope, inputs: list[Symbol]) -> None:
        """Build the function of `scope`, which needs `inputs`, and record the replacements of its results."""
        results, densities = self._results[scope], self._get_scope_densities(scope)
        values: dict[Expr, Expr] = dict(zip(inputs, substitute_all(inputs, self._replacements), strict=True))
        arguments = list(dict.fromkeys(map(self._select_argument, values.values())))
        if not results:
            call = self._builder.build_increment_call(scope, densities, values, arguments)
            self._density_replacements[scope] = _summarize_densities(densities, call, self._describe_predictors(scope))
            return
        if len(results) == 1 and not densities:
            (result,) = results
            call = self._builder.build_value_call(scope, result, values, arguments)
            self._replacements[result] = let(result.name, call, result.comment, result.section)
            return
        log_density = let("log_density", sum_exprs(_sum_log_density(density.expr) for density in densities))
        packed = PackedResults([*self._sort_results(results), *([log_density] if densities else [])])
        call = self._builder.build_packed_call(scope, packed, values, arguments)
        self._unpack_results(scope, packed, call)
        if densities:
            value = packed.select_result(log_density)
            self._density_replacements[scope] = _summarize_densities(densities, value)

    def _describe_predictors(self, scope: FunctionScope) -> str:
        """Return a comment with the definitions of the model's predictors that the function of `scope` computes."""
        roots = [density.expr for density in self._get_scope_densities(scope)]
        nodes = walk_nodes(roots, lambda node: self._owners[node] is scope)
        local_symbols = [node for node in nodes if isinstance(node, Let) and self._owners[node] is scope]
        predictors = [symbol for symbol in local_symbols if symbol.name in self._model_names]
        addends = set(find_nodes(Let, *predictors))
        shown = [symbol for symbol in local_symbols if symbol in addends and not is_loop_required(symbol.definition)]
        printer = ExprPrinter(NameTable(find_nodes(Symbol, *shown)))
        definitions = [f"{printer(symbol)} = {printer(symbol.definition)}" for symbol in reversed(shown)]
        return f", where {'; '.join(definitions)}" if definitions else ""

    def _sort_results(self, results: list[Let]) -> list[Let]:
        """Return `results` in the column order of the matrix that stacks them, or else in the order of their names."""
        matrix = self._find_stacked_matrix(results)
        if matrix:
            return sorted(results, key=matrix.definition.args.index)
        return sorted(results, key=lambda result: result.name)

    def _find_stacked_matrix(self, results: list[Let]) -> Let | None:
        """Return the variable whose columns are exactly `results`, if there is one."""
        matrices = (node for node in self._nodes if isinstance(node, Let) and is_call_to(node.definition, column_stack))
        return next((matrix for matrix in matrices if Counter(matrix.definition.args) == Counter(results)), None)

    def _select_argument(self, value: Expr) -> Expr:
        """Return `value`, or the matrix that it is unpacked from if that holds several results of its scope."""
        packed = self._packed_results.get(value)
        return packed.symbol if packed and sum(result.scope is not None for result in packed.results) > 1 else value

    def _unpack_results(self, scope: FunctionScope, packed: PackedResults, call: Expr) -> None:
        """Bind `call`, which returns `packed`, to a variable, and replace the results of `scope` by its parts."""
        results = packed.results[: len(self._results[scope])]
        matrix = self._find_stacked_matrix(results)
        if matrix and results == packed.results:
            packed.symbol = self._replacements[matrix] = let(matrix.name, call, matrix.comment, matrix.section)
        else:
            name = "_".join(filter(None, [scope.result_name, scope.suffix]))
            packed.symbol = let(name, call, packed.describe_layout(), scope.section)
            if matrix:
                self._replacements[matrix] = replace_args(matrix, [packed.select_columns(0, len(results))])
        for result in results:
            unpacked = let(result.name, packed.select_result(result), result.comment, scope.section)
            self._replacements[result], self._packed_results[unpacked] = unpacked, packed

    def _inline_unpacking(self, roots: list[Expr]) -> list[Expr]:
        """Return `roots` with the packed matrices indexed in place, except where a variable saves copying a column.

        A lookup needs no copy. A root and an argument of a generated function remain variables.
        """
        nodes = walk_nodes(roots)
        copy_counts = Counter(arg for node in nodes if not _is_lookup(node) for arg in node.args)
        arguments = {arg for node in nodes if is_call_to(node, *self._builder.functions) for arg in node.args}
        rewritten: dict[Expr, Expr] = {}
        for node in nodes:
            args = [rewritten[arg] for arg in node.args]
            for index, arg in enumerate(node.args):
                is_single_use = copy_counts[arg] == 1 and arg not in arguments
                if arg in self._packed_results and (is_single_use or _is_lookup(node)):
                    args[index] = args[index].args[0]
            rewritten[node] = replace_args(node, args)
        return [rewritten[root] for root in roots]


def _is_lookup(node: Expr) -> bool:
    return is_call_to(node, take) and len(node.shape) == 1
