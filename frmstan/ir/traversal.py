"""Traversal, substitution and naming of expression trees."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from frmstan.ir.expr import CallExpr, Expr, Let, Size, Symbol, add, divide, is_call_to, let, multiply, negate, subtract
from frmstan.ir.functions.arrays import is_column, take
from frmstan.ir.functions.elementwise import fmax, fmin

DESIGN_COMMENT_PREFIX = "design matrix: "  # precedes the list of its columns
_OPERATOR_WORDS = {add: "plus", subtract: "minus", multiply: "times", divide: "over"}
_MAX_JOINED_NAME_LENGTH = 24  # the combined length of two operand names that `derive_name` may join


def walk_nodes(roots: Iterable[Expr], should_descend: Callable[[Expr], bool] = lambda node: True) -> list[Expr]:
    """Return the distinct nodes of `roots` in post-order. A node that fails `should_descend` is treated as a leaf."""
    visited: dict[Expr, None] = {}
    parents: list[Expr] = []
    iterators = [iter(roots)]  # over the roots, and then over the arguments of each of `parents`
    while iterators:
        for node in iterators[-1]:
            if node in visited:
                continue
            if node.args and should_descend(node):
                parents.append(node)
                iterators.append(iter(node.args))
                break
            visited[node] = None
        else:
            iterators.pop()
            if parents:
                visited[parents.pop()] = None
    return list(visited)


def find_nodes[T: Expr](node_type: type[T], *roots: Expr) -> list[T]:
    """Return the distinct nodes of `roots` that are instances of `node_type`, in post-order."""
    return [node for node in walk_nodes(roots) if isinstance(node, node_type)]


def has_any_node(expr: Expr, targets: Container[Expr]) -> bool:
    """Return whether `expr` or any of its subtrees is in `targets`."""
    return any(node in targets for node in walk_nodes([expr]))


def has_solver_call(*roots: Expr) -> bool:
    """Return whether any of `roots` calls a numerical solver, so that searches must avoid extreme values."""
    return any(call.function.calls_solver for call in find_nodes(CallExpr, *roots))


def replace_args(node: Expr, args: Sequence[Expr]) -> Expr:
    """Return `node` rebuilt with the arguments `args`, or `node` itself if they are unchanged."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    if isinstance(node, Let):
        return let(node.name, args[0], node.comment, node.section, node.scope)
    assert isinstance(node, CallExpr)
    return node.function(*args)


def substitute[T: Expr](expr: Expr, replacements: Mapping[Expr, Expr] | Mapping[T, Expr]) -> Expr:
    """Replace the subtrees of `expr` that are keys of `replacements`. The inserted values are not searched."""
    return substitute_all([expr], replacements)[0]


def substitute_all[T: Expr](exprs: Sequence[Expr], replacements: Mapping[Expr, Expr] | Mapping[T, Expr]) -> list[Expr]:
    """Apply `substitute` to each of `exprs`, visiting their shared subtrees once."""
    rewritten: dict[Expr, Expr] = dict(replacements.items())
    for node in walk_nodes(exprs, lambda node: node not in replacements):
        if node not in rewritten:
            rewritten[node] = replace_args(node, [rewritten[arg] for arg in node.args])
    return [rewritten[expr] for expr in exprs]


def rewrite_bottom_up(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node of `expr`, from the leaves up."""
    rewritten: dict[Expr, Expr] = {}
    for node in walk_nodes([expr]):
        rewritten[node] = rule(replace_args(node, [rewritten[arg] for arg in node.args]))
    return rewritten[expr]


def expand_definitions(expr: Expr, for_stan: bool = False) -> Expr:
    """Inline each call in `expr` to a function that has a `definition`, such as a density.

    A function with a NumPy implementation is not inlined, unless `for_stan` is true and it has a `stan_template`.
    """

    def expand_node(node: Expr) -> Expr:
        if not isinstance(node, CallExpr) or not node.function.definition:
            return node
        is_primitive = node.function.numpy and not (for_stan and node.function.stan_template)
        return node if is_primitive else expand_definitions(node.function.definition(*node.args), for_stan)

    return rewrite_bottom_up(expr, expand_node)


def derive_name(expr: Expr) -> str:
    """Return a variable name for `expr`, such as `exp_log_mu` or `y_minus_mu`, from one path down its tree."""
    while isinstance(expr, CallExpr) and expr.function in _OPERATOR_WORDS:
        names = [_get_symbol_name(arg) for arg in expr.args]
        if all(names) and names[0] != names[1] and len("".join(names)) <= _MAX_JOINED_NAME_LENGTH:
            return f"_{_OPERATOR_WORDS[expr.function]}_".join(names)
        expr = max(expr.args, key=lambda arg: (len(arg.shape), arg.depends_on_parameters))
    if not isinstance(expr, CallExpr):
        return expr.name if isinstance(expr, Symbol) else ""
    if is_call_to(expr, take):
        return "_".join(
            filter(None, [derive_name(expr.args[0]), get_row_dim_suffix(expr) or derive_name(expr.args[1])])
        )
    first_arg_name = next(filter(None, map(derive_name, expr.args)), "")
    if is_call_to(expr, negate, fmin, fmax) or is_column(expr):
        return first_arg_name
    return "_".join(filter(None, [expr.function.name, first_arg_name]))


def describe_columns(columns: Iterable[Expr]) -> str:
    """Return a list of the names of `columns`, which are scalars, vectors, or matrices that have such a comment."""
    return ", ".join(
        (isinstance(design, Symbol) and design.shape[1:] and design.comment.removeprefix(DESIGN_COMMENT_PREFIX))
        or derive_name(design)
        or "1"
        for design in columns
    )


def get_row_dim_suffix(expr: Expr) -> str:
    """Return the suffix of the name of the first dimension of `expr`: "g" for `N_g`, and "" for `N` or no name."""
    row_dim = expr.shape[0] if expr.shape else None
    return row_dim.name.partition("_")[2] if isinstance(row_dim, Size) else ""


def _get_symbol_name(expr: Expr) -> str:
    """Return the name of the symbol that `expr` is or that it indexes with an array, or "" if there is none."""
    base = expr.args[0] if is_call_to(expr, take) and expr.shape else expr
    return base.name if isinstance(base, Symbol) else ""
