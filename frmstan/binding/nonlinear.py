"""Translates non-linear formulas to IR: arithmetic on data columns and on parameters that have their own formulas."""

from collections.abc import Callable, Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter

from frmstan.binding.nonlinear_calls import UserCallTranslator, find_builtin_function
from frmstan.binding.response.columns import describe_first_invalid_row
from frmstan.data.columns import Factor
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import FrmstanError, format_names
from frmstan.families.support import INTEGERS
from frmstan.formula.literals import read_integer
from frmstan.formula.syntax import Binary, Call, Name, Node, Unary, find_variable_names, walk_tree
from frmstan.formula.term_algebra import get_variable_name
from frmstan.formula.to_ir import to_expr
from frmstan.ir.expr import Array, ElementKind, Expr, Function, const
from frmstan.ir.functions import elementwise as f
from frmstan.terms.builder import ModelBuilder

_COMPARISONS = {
    "<": f.less,
    "<=": f.less_equal,
    ">": f.greater,
    ">=": f.greater_equal,
    "==": f.equal,
    "!=": f.not_equal,
}
_LOG_SCALE_FUNCTIONS = (f.log1m_exp, f.log_inv_logit, f.log1m_inv_logit, f.log_sum_exp, f.log_diff_exp)
_FUNCTIONS: dict[str, Function] = {
    **f.FUNCTIONS_BY_R_NAME,
    **_COMPARISONS,
    **{function.name: function for function in _LOG_SCALE_FUNCTIONS},
    "pmin": f.fmin,
    "pmax": f.fmax,
    "ifelse": Function("ifelse", 3, simplify=lambda test, yes, no: f.where(_to_condition(test), yes, no)),
}
_ARITHMETIC_OPERATORS = ("+", "-", "*", "/", "^")


def _to_condition(value: Expr) -> Expr:
    """Return an integer expression that is nonzero where `value` is."""
    return value if value.kind == "int" else f.not_equal(value, 0)


def sort_formulas_by_dependency(formulas: Mapping[str, Node]) -> list[str]:
    """Return the names of `formulas` in topological order: a formula follows the formulas that it uses."""
    dependencies = {
        name: [variable for variable in find_variable_names(node) if variable in formulas]
        for name, node in formulas.items()
    }
    try:
        return list(TopologicalSorter(dependencies).static_order())
    except CycleError as error:
        cycle = format_names(dict.fromkeys(error.args[1]))
        raise FrmstanError(f"The formula of {cycle} depends on itself. Remove the circular dependency.") from None


class NonlinearTranslator:
    """A translator of one response's non-linear formulas. The caller adds to `parameters` between calls."""

    def __init__(self, parameters: Mapping[str, Expr], builder: ModelBuilder) -> None:
        self._parameters, self._builder = parameters, builder
        self._covariates: dict[Node, Expr] = {}
        self._integer_covariates: dict[Node, Expr] = {}
        stanvars = builder.user_scope.stanvars
        self._user_function_names, self._is_looped = stanvars.function_names, True
        self._user_calls = UserCallTranslator(stanvars, builder.row_count, self._translate, self._translate_integer)

    def __call__(self, node: Node, is_looped: bool) -> Expr:
        """Translate the formula `node`. `is_looped` is its setting `loop`."""
        self._is_looped = is_looped
        return self._translate(node)

    @property
    def integer_covariates(self) -> list[Node]:
        """The expressions of columns that were passed to integer arguments."""
        return list(self._integer_covariates)

    def _translate(self, node: Node) -> Expr:
        return to_expr(node, self._resolve_name, _FUNCTIONS, self._translate_subtree)

    def _translate_subtree(self, node: Node) -> Expr | None:
        """Translate `node` if it is a covariate or calls a Stan function, and otherwise return None."""
        if isinstance(node, Call) and node.function in self._user_function_names:
            return self._user_calls.translate_call(node, self._is_looped)
        calls_user_function = any(
            isinstance(child, Call) and child.function in self._user_function_names for child in walk_tree(node)
        )
        if not calls_user_function and (covariate := self._translate_data_expression(node)) is not None:
            return covariate
        if isinstance(node, Call) and node.function not in _FUNCTIONS and not node.keywords:
            function = find_builtin_function(node.function, len(node.args))
            return function(*map(self._translate, node.args)) if function else None
        return None

    def _translate_integer(self, node: Node, requires_rows: bool) -> Expr:
        """Translate `node` for an integer argument: to a literal if it reads no column, unless `requires_rows`."""
        names = find_variable_names(node)
        if any(name in self._parameters for name in names):
            raise node.build_error("The Stan function takes an integer here, so this cannot depend on a parameter.")
        if not (names or requires_rows):
            return const(read_integer(node, int(INTEGERS.lower), int(INTEGERS.upper)))
        if node not in self._integer_covariates:
            self._integer_covariates[node] = self._make_row_data(node, _encode_integer_covariate, "int")
        return self._integer_covariates[node]

    def _resolve_name(self, name: Name) -> Expr:
        return self._parameters[name.text] if name.text in self._parameters else self._get_covariate(name)

    def _translate_data_expression(self, node: Node) -> Expr | None:
        """Return `node` as a covariate if it is a comparison or an R function of columns only, and otherwise None.

        An expression such as `arm == "b"` therefore has the same meaning as in a linear formula.
        """
        match node:
            case Call(function) if function not in _FUNCTIONS or function == "ifelse":
                pass
            case Binary(op) | Unary(op) if op not in _ARITHMETIC_OPERATORS:
                pass
            case _:
                return None
        names = find_variable_names(node)
        return self._get_covariate(node) if names and not any(name in self._parameters for name in names) else None

    def _get_covariate(self, node: Node) -> Expr:
        """Return the row data of `node`, which is created on first use."""
        if node not in self._covariates:
            self._covariates[node] = self._make_row_data(node, _encode_covariate, "real")
        return self._covariates[node]

    def _make_row_data(self, node: Node, encode: Callable[[Node, ModelFrame], Array], kind: ElementKind) -> Expr:
        """Create the row data of `kind` that `encode` computes from `node`."""
        name, comment = (
            (get_variable_name(node), f"covariate {node}") if isinstance(node, Name) else ("covariate", str(node))
        )
        return self._builder.make_row_data(
            name, partial(encode, node), kind=kind, comment=comment, section="non-linear formula"
        )


def _encode_integer_covariate(node: Node, frame: ModelFrame) -> Array:
    """Evaluate `node` on `frame` as `_encode_covariate` does, and require integers."""
    values = _encode_covariate(node, frame)
    if (is_invalid := ~INTEGERS.contains(values)).any():
        invalid_row = describe_first_invalid_row(values, is_invalid, node, frame)
        raise node.build_error(f"The Stan function takes an integer here, but {invalid_row}.")
    return values.astype(int)


def _encode_covariate(node: Node, frame: ModelFrame) -> Array:
    """Evaluate `node` on `frame` as numbers. A factor with two levels is coded as 0 and 1."""
    column = frame.evaluate_column(node)
    if not isinstance(column, Factor) or column.is_logical:
        return frame.evaluate_numeric(node)
    if len(column.levels) != 2:
        raise node.build_error(
            "A covariate of a non-linear formula must be numeric or a factor with two levels, but this has the levels "
            f"{format_names(column.levels)}. Put it in a parameter's formula instead."
        )
    return column.codes.astype(float)
