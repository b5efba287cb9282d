"""Mathematical notation that families and terms attach to the IR, for `Model.equation` and a program's header.

It is optional: an expression or a density without it is printed as it is defined.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from frmstan.ir.expr import Expr

MAX_LISTED_ITEMS = 8

type NotationArgument = Expr | Notation | str | float


class Notation:
    """A formula or a statement: `template`, with each `{}` replaced by one of `arguments`.

    `template` is ASCII mathematics, with subscripts in square brackets and prose in double quotes. A string argument
    stays text, so names from the data belong in `arguments` or in `note`, which is prose beside the statement.
    An expression with an element per row gets the subscript `i`. `{:j}` selects the subscript `j`, and `{:all}` none.
    """

    def __init__(self, template: str, *arguments: NotationArgument, note: str = "") -> None:
        self.template, self.arguments, self.note = template, arguments, note


@dataclass(frozen=True)
class Annotation:
    """The notation of one expression.

    `display` replaces the expression wherever it occurs. `statements` replace its definition, and the log densities in
    `replaced_densities`, which they must imply.
    """

    statements: tuple[Notation, ...]
    display: Notation | Expr | None
    replaced_densities: tuple[Expr, ...]


@runtime_checkable
class HasNotation(Protocol):
    """A distribution that has a notation."""

    def to_notation(self, y: Expr) -> Notation:
        """Return the right-hand side of the statement that the variate `y` has this distribution."""


class HasLogDensity(Protocol):
    def log_density(self, y: Expr) -> Expr: ...


def describe_distribution(distribution: HasLogDensity, y: Expr) -> Notation:
    """Return the notation of `distribution` for the variate `y`, or its log density if it has no notation."""
    if isinstance(distribution, HasNotation):
        return distribution.to_notation(y)
    return describe_log_density(distribution.log_density(y))


def describe_log_density(log_density: Expr) -> Notation:
    """Return the notation of the distribution that `log_density` defines."""
    return Notation('distribution("log density" = {})', log_density)


def join_notations(items: Iterable[NotationArgument], separator: str = ", ") -> Notation:
    """Join `items` with the template text `separator`."""
    arguments = tuple(items)
    return Notation(separator.join(["{}"] * len(arguments)), *arguments)


def describe_call(name: str, arguments: Iterable[tuple[str, NotationArgument]], note: str = "") -> Notation:
    """Return the notation `name(label = value, ...)` for the pairs in `arguments`. `name` must be an identifier."""
    return Notation(name + "({})", join_notations(Notation("{} = {}", *pair) for pair in arguments), note=note)


def describe_mixture(*components: tuple[Expr, Notation]) -> Notation:
    """Return the notation of a mixture of `components`, which are pairs of a probability and a distribution."""
    pairs = (Notation("{}: {}", *component) for component in components)
    return Notation("mixture({})", join_notations(pairs), note="the mixture lists probability: component")


def describe_multivariate(mean: NotationArgument, matrix: NotationArgument, df: Expr | None = None) -> Notation:
    """Return the multivariate normal with `mean` and the covariance `matrix`, or the Student-t if `df` is passed."""
    if df is None:
        return describe_call("multi_normal", [("mean", mean), ("covariance", matrix)])
    return describe_call("multi_student_t", [("df", df), ("location", mean), ("scale matrix", matrix)])


def describe_scaled_matrix(scale: Expr, matrix: NotationArgument) -> Notation:
    """Return `matrix` with its rows and columns multiplied by `scale`, which is a scalar or a vector."""
    if scale.shape:
        return Notation("diag({:all}) {} diag({:all})", scale, matrix, scale)
    return Notation("{}^2 * {}", scale, matrix)


def shorten_list(items: Sequence[str]) -> str:
    """Join `items` with commas. Of a long list, only the first few, the last and the count remain."""
    if len(items) <= MAX_LISTED_ITEMS:
        return ", ".join(items)
    return f"{', '.join(items[:3])}, ..., {items[-1]} ({len(items)} in all)"
