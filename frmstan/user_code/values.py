"""The representation of Stan variables of any type as IR expressions, which are scalars, vectors or matrices."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array, Data, Dim, ElementKind, Expr, get_concrete_shape, get_dim_size
from frmstan.ir.functions.arrays import take
from frmstan.user_code.syntax import RANKS_BY_TYPE

USER_SECTION = "stanvars"


@dataclass(frozen=True)
class StanType:
    """An unconstrained Stan type. `shape` has the sizes of the array, then those of its element."""

    base_type: str  # a key of `RANKS_BY_TYPE`
    shape: tuple[int, ...] = ()

    @classmethod
    def from_expr(cls, expr: Expr) -> StanType:
        """Return the type that `expr` has in a generated program."""
        shape = get_concrete_shape(expr)
        return cls(("real", "vector", "matrix")[len(shape)] if expr.kind == "real" else "int", shape)

    @property
    def array_rank(self) -> int:
        return len(self.shape) - RANKS_BY_TYPE[self.base_type]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ir_type(self) -> StanType:
        """The type of the IR expression. What the IR cannot represent is flattened in column-major order."""
        is_integer = self.base_type == "int"
        shape = self.shape if len(self.shape) <= (1 if is_integer else 2) else (self.size,)
        return StanType("int" if is_integer else ("real", "vector", "matrix")[len(shape)], shape)

    def format_sized(self) -> str:
        """Return the type as in a declaration, such as `array[2] vector[3]`."""
        array_shape, element_shape = list(self.shape[: self.array_rank]), list(self.shape[self.array_rank :])
        return f"{f'array{array_shape} ' if array_shape else ''}{self.base_type}{element_shape or ''}"

    def format_unsized(self) -> str:
        """Return the type as in a function's signature, such as `array[,] int`."""
        return f"{f'array[{"," * (self.array_rank - 1)}] ' if self.array_rank else ''}{self.base_type}"


REAL_TYPE, INT_TYPE = StanType("real"), StanType("int")


@dataclass(frozen=True)
class StanValue:
    """A variable that user code can read: `expr` in the IR, which the code sees with `stan_type`."""

    expr: Expr
    stan_type: StanType

    @classmethod
    def from_expr(cls, expr: Expr) -> StanValue:
        """Return `expr` with the type that it has in a generated program."""
        return cls(expr, StanType.from_expr(expr))

    @classmethod
    def from_array(cls, name: str, value: Array, stan_type: StanType) -> StanValue:
        """Return the data variable `name` of `stan_type`, which holds `value`."""
        shape, is_integer = stan_type.ir_type.shape, stan_type.base_type == "int"
        kind: ElementKind = "int" if is_integer else "real"
        elements = np.asarray(value, dtype=int if is_integer else float).reshape(shape, order="F")
        return cls(
            Data(name, elements, shape=shape, kind=kind, comment="used by the user's code", section=USER_SECTION),
            stan_type,
        )


def format_element_labels(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Return the label of each element of the variable `name` of `shape`, in column-major order."""
    indices = (",".join(str(position + 1) for position in reversed(index)) for index in np.ndindex(shape[::-1]))
    return tuple(f"{name}[{index}]" if index else name for index in indices)


def take_training_rows(vector: Expr, row_count: Dim, message: str) -> Expr:
    """Return `vector` as a function of each of the `row_count` training rows. New data raise the error `message`."""
    rows, encode = np.arange(get_dim_size(row_count)), partial(_reject_new_data, message)
    index = Data(
        "row_index", rows, shape=(row_count,), kind="index", encode=encode, comment="1 to N", section=USER_SECTION
    )
    return take(vector, index)


def _reject_new_data(message: str, _: object) -> Array:
    raise FrmstanError(message)
