"""A Stan expression to evaluate for a batch of argument values, and the result of that."""

from dataclasses import dataclass
from typing import NamedTuple

from frmstan.ir.expr import Array


class Argument(NamedTuple):
    """The type of an argument's elements, and whether Stan requires it to be data.

    The shape of its value makes it a scalar, a vector or a matrix, or for integers an array.
    """

    is_integer: bool = False
    is_data: bool = False

    @property
    def is_static(self) -> bool:
        """Whether the argument's values are compiled into the program."""
        return self.is_integer or self.is_data


@dataclass(frozen=True, eq=False)
class StanExpression:
    """The Stan expression `template`, a format string of `arguments`, which may call the functions in `source`.

    Its value is a scalar or a vector.
    """

    template: str
    arguments: tuple[Argument, ...]
    source: str = ""

    @property
    def abbreviation(self) -> str:
        """The expression without its arguments, for messages."""
        return f"{self.template.partition('(')[0]}()"


class BatchResult(NamedTuple):
    """The `values` of a batch. They are NaN where `is_rejected`, and `message` is Stan's first error."""

    values: Array
    is_rejected: Array
    message: str
