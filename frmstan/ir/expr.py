"""The typed expression tree in which all of a model's mathematics is written.

Nodes are interned: equal trees are the same object, so `is` compares them and they hash in constant time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type ElementKind = Literal["real", "int", "index"]  # an index is zero-based here, and one-based in Stan
type Dim = int | Size
type Shape = tuple[Dim, ...]
type Operand = Expr | float


class Expr:
    """A scalar, vector or matrix expression. Arithmetic is elementwise, and scalars are broadcast."""

    shape: Shape = ()
    kind: ElementKind = "real"
    args: tuple[Expr, ...] = ()
    depends_on_parameters: bool = False  # whether the value varies between draws
    __array_ufunc__ = None  # makes a NumPy left operand defer to the reflected operators

    def __add__(self, other: Operand) -> Expr:
        return add(self, other)

    def __radd__(self, other: Operand) -> Expr:
        return add(other, self)

    def __sub__(self, other: Operand) -> Expr:
        return subtract(self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return subtract(other, self)

    def __mul__(self, other: Operand) -> Expr:
        return multiply(self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return multiply(other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return divide(self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return divide(other, self)

    def __neg__(self) -> Expr:
        return negate(self)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A scalar or short vector literal. Create it with `const`."""

    value: Any
    kind: ElementKind = "real"
    shape: Shape = ()


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Expr):
    """A named node. `name` is a hint, from which the code generator derives a valid and unique identifier."""

    name: str
    _: KW_ONLY
    shape: Shape = ()
    kind: ElementKind = "real"
    comment: str = ""
    section: str = ""  # the term or rewrite that it belongs to

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Data(Symbol):
    """A symbol with a fixed `value`. For per-row data, `encode` computes the value from another `ModelFrame`."""

    value: Array
    _: KW_ONLY
    lower: Operand | None = None
    upper: Operand | None = None
    encode: Callable[[Any], Array] | None = None
    array_index: tuple[int, ...] = ()  # symbols with the same name and shape are declared as one Stan array


class Size(Data):
    """A dimension that is passed to Stan as data rather than as a literal, such as the number of rows."""

    def __init__(self, name: str, count: int, comment: str = "", section: str = "") -> None:
        super().__init__(name, np.asarray(count), kind="int", lower=0, comment=comment, section=section)


class Constraint(Protocol):
    """A parameter's support, with Stan's transform from unconstrained values. Arrays have a leading axis of draws."""

    @property
    def stan_type(self) -> str:
        """Stan's name for the constrained type, or "" for a real, vector or matrix."""

    def get_unconstrained_size(self, shape: tuple[int, ...]) -> int:
        """Return the number of unconstrained values for a parameter of the given `shape`."""

    def constrain(self, unconstrained: Array, shape: tuple[int, ...]) -> Array:
        """Map each row of `unconstrained` to a value of the given `shape` within the support."""

    def unconstrain(self, value: Array) -> Array:
        """Map each draw of `value` to a row of unconstrained values."""

    def compute_log_jacobian(self, value: Array) -> Array:
        """Return the log-Jacobian of `constrain` at the point that it maps to `value`."""


@dataclass(frozen=True, eq=False, repr=False)
class Parameter(Symbol):
    """An unknown of the model, whose support is `constraint`."""

    constraint: Constraint
    depends_on_parameters = True


class StdNormalDraw(Symbol):
    """Independent standard normal variates, generated for each draw, for example to recover marginalized parameters."""

    depends_on_parameters = True


@dataclass(frozen=True, eq=False)
class FunctionScope:
    """A Stan function that computes the `Let` nodes and densities that refer to it. It has no effect on their values.

    The `Let` nodes, its results, must be scalars or have the same number of rows.
    """

    name: str
    comment: str  # precedes the function, so it should not name a term: equal functions are printed once
    _: KW_ONLY
    summary: str = ""  # the comment on the statement that adds its densities to the target
    suffix: str = ""  # is removed from the names inside the function, as "g" is from `sd_g`
    section: str = ""  # of the variable that receives several results
    result_name: str = "effects"  # of that variable, before `suffix`
    is_inexpensive: bool = False  # whether it may recompute variables that other expressions need too


@dataclass(frozen=True, eq=False, repr=False)
class Let(Symbol):
    """A named intermediate result. Create it with `let`."""

    args: tuple[Expr] = ()  # type: ignore[assignment]
    depends_on_parameters: bool = False
    scope: FunctionScope | None = None

    @property
    def definition(self) -> Expr:
        return self.args[0]


@dataclass(frozen=True, eq=False)
class CallExpr(Expr):
    """A function applied to arguments. Create it by calling the `Function`."""

    function: Function
    args: tuple[Expr, ...] = ()
    shape: Shape = ()
    kind: ElementKind = "real"
    depends_on_parameters: bool = False

    def __repr__(self) -> str:
        return f"{self.function.name}({', '.join(map(repr, self.args))})"


@dataclass(frozen=True, eq=False)
class Function:
    """An operation that can be printed as Stan and evaluated in NumPy. It requires `numpy` or `definition`."""

    name: str
    arity: int  # -1 for any number of arguments
    numpy: Callable[..., Any] | None = None
    _: KW_ONLY
    definition: Callable[..., Expr] | None = None  # builds an equivalent expression from simpler functions
    partials: Callable[..., Sequence[Operand]] | None = None  # builds the derivative for each argument
    simplify: Callable[..., Expr | None] | None = None  # returns a simpler equivalent of a call, or None
    shape: Callable[..., Shape] | None = None  # None if elementwise; otherwise `numpy` takes the axis of draws
    kind: Callable[..., ElementKind] | None = None  # None if the result is real
    row_arg_indices: tuple[int, ...] = ()  # with `shape`: the result's row n depends only on row n of these arguments
    stan_template: str = ""  # a format string for the Stan call, if it is not `name(arguments)`
    stan_source: str = ""  # its Stan definition, if it is neither built in nor in the template library
    dependencies: tuple[Function, ...] = ()  # the functions that `stan_source` calls
    is_vectorized: bool = True  # whether the Stan function takes any mix of scalars and vectors
    is_summed: bool = False  # whether the Stan function returns the sum over elements, as a density does
    has_integer_arrays: bool = False  # whether `stan_template` takes integer arrays as they are, not as vectors
    calls_solver: bool = False  # whether it runs a numerical solver, which can take seconds at extreme arguments
    cost: float = 1  # of evaluating one element and its derivative, relative to an addition

    def __call__(self, *operands: Operand) -> Expr:
        """Return the node that applies this function to `operands`, simplified or constant-folded if possible."""
        args = tuple(map(as_expr, operands))
        if self.simplify and (simplified := self.simplify(*args)) is not None:
            return simplified
        if (folded := self._fold_literals(args)) is not None:
            return folded
        shape = self.shape(*args) if self.shape else max((arg.shape for arg in args), key=len, default=())
        kind = self.kind(*args) if self.kind else "real"
        return _intern_node(
            (self, args), lambda: CallExpr(self, args, shape, kind, any(arg.depends_on_parameters for arg in args))
        )

    def _fold_literals(self, args: tuple[Expr, ...]) -> Expr | None:
        """Return the result as a literal if `args` are scalar literals and it is short or integral, else None."""
        values = [get_literal_value(arg) for arg in args]
        if self.shape or self.numpy is None or None in values:
            return None
        with np.errstate(all="ignore"):
            value = float(self.numpy(*np.asarray(values, dtype=float)))
        # log(2) is more readable than its 16 digits. Integers are always folded, as their product may overflow in Stan.
        return const(value) if len(repr(value)) <= 10 or value.is_integer() else None


_INTERNED_NODES: WeakValueDictionary[object, Any] = WeakValueDictionary()


def _intern_node[T: Expr](key: object, make_node: Callable[[], T]) -> T:
    """Return the interned node for `key`, calling `make_node` if there is none."""
    node = _INTERNED_NODES.get(key)
    return node if node is not None else _INTERNED_NODES.setdefault(key, make_node())


def const(value: float | Sequence[float], kind: ElementKind | None = None) -> Const:
    """Return the literal for `value`. `kind` defaults to "int" for an integral scalar, and otherwise to "real"."""
    if isinstance(value, Sequence):
        # (1, 2) and (1.0, 2.0) are equal keys, so they must print identically.
        values = tuple(map(_normalize_number, value))
        return _intern_node((values, kind), lambda: Const(values, kind or "real", (len(values),)))
    scalar = _normalize_number(value)
    scalar_kind = kind or ("int" if isinstance(scalar, int) else "real")
    return _intern_node((repr(scalar), scalar_kind), lambda: Const(scalar, scalar_kind))


def _normalize_number(value: float) -> float:
    """Return `value` as an int if Stan's 32-bit int can represent it, and otherwise as a float."""
    return int(value) if abs(value) < 2**31 and value == int(value) else float(value)


def let(
    name: str, definition: Operand, comment: str = "", section: str = "", scope: FunctionScope | None = None
) -> Let:
    """Return the node that binds `name` to `definition`. `comment`, `section` and `scope` shape the Stan program."""
    body = as_expr(definition)
    # Promote to real: Stan truncates integer division, and `~` drops terms that depend only on ints as constants.
    kind = "real" if body.kind == "int" and (body.depends_on_parameters or not body.shape) else body.kind
    return _intern_node(
        (name, body, comment, section, scope),
        lambda: Let(
            name,
            (body,),
            body.depends_on_parameters,
            scope,
            shape=body.shape,
            kind=kind,
            comment=comment,
            section=section,
        ),
    )


def as_expr(operand: Operand) -> Expr:
    """Return `operand` as an expression, converting a number to a literal."""
    return operand if isinstance(operand, Expr) else const(operand)


def sum_exprs(terms: Iterable[Expr]) -> Expr:
    """Return the elementwise sum of `terms`, added from left to right, or the literal 0 if there are none."""
    return sum(terms, start=const(0))


def get_literal_value(expr: Expr) -> float | None:
    """Return the value of `expr` if it is a scalar literal, else None."""
    return expr.value if isinstance(expr, Const) and not expr.shape else None


def is_call_to(expr: Expr, *functions: Function) -> bool:
    """Return whether `expr` is a call to one of `functions`."""
    return isinstance(expr, CallExpr) and expr.function in functions


def get_dim_size(dim: Dim) -> int:
    """Return the length of `dim` on the training data."""
    return dim if isinstance(dim, int) else int(dim.value)


def get_concrete_shape(expr: Expr) -> tuple[int, ...]:
    """Return the shape of `expr` on the training data, as integers."""
    return tuple(map(get_dim_size, expr.shape))


def _infer_arithmetic_kind(*args: Expr) -> ElementKind:
    """Return "int" if all `args` are integers, else "real"."""
    return "int" if all(arg.kind == "int" for arg in args) else "real"


def _strip_negation(expr: Expr) -> Expr | None:
    """Return `-expr` if `expr` is a negation or a negative literal, else None."""
    if is_call_to(expr, negate):
        return expr.args[0]
    value = get_literal_value(expr)
    return const(-value) if value is not None and value < 0 else None


def _simplify_sum(a: Expr, b: Expr) -> Expr | None:
    """Return a simpler form of `a + b`, or None."""
    if get_literal_value(a) == 0:
        return b
    if get_literal_value(b) == 0:
        return a
    return None if (negated := _strip_negation(b)) is None else a - negated


def _simplify_difference(a: Expr, b: Expr) -> Expr | None:
    """Return a simpler form of `a - b`, or None."""
    if get_literal_value(b) == 0:
        return a
    if get_literal_value(a) == 0:
        return -b
    return None if (negated := _strip_negation(b)) is None else a + negated


def _simplify_product(a: Expr, b: Expr) -> Expr | None:
    """Return a simpler form of `a * b`, or None."""
    for factor, other in ((a, b), (b, a)):
        if get_literal_value(factor) == 0:
            return factor
        if get_literal_value(factor) == 1:
            return other
        if (negated := _strip_negation(factor)) is not None and get_literal_value(other) is None:
            return -(negated * b if factor is a else a * negated)
    return None


def _simplify_quotient(a: Expr, b: Expr) -> Expr | None:
    """Return a simpler form of `a / b`, or None."""
    if get_literal_value(b) == 1 or (get_literal_value(a) == 0 and get_literal_value(b) is None):
        return a
    return -(a.args[0] / b) if is_call_to(a, negate) else None


add: Function = Function(
    "add", 2, np.add, partials=lambda a, b: (1, 1), simplify=_simplify_sum, kind=_infer_arithmetic_kind
)
subtract: Function = Function(
    "subtract",
    2,
    np.subtract,
    partials=lambda a, b: (1, -1),
    simplify=_simplify_difference,
    kind=_infer_arithmetic_kind,
)
multiply: Function = Function(
    "multiply", 2, np.multiply, partials=lambda a, b: (b, a), simplify=_simplify_product, kind=_infer_arithmetic_kind
)
divide: Function = Function(
    "divide", 2, np.divide, partials=lambda a, b: (1 / b, -(a / b) / b), simplify=_simplify_quotient
)
negate: Function = Function(
    "negate", 1, np.negative, partials=lambda a: (-1,), simplify=_strip_negation, kind=_infer_arithmetic_kind
)
