"""The syntax tree of R expressions.

A sum of thousands of terms is a tree whose left spine is thousands of nodes deep. To stay within the recursion limit,
traverse it with `walk_tree` or `Binary.flatten_chain`, never recursively. The parser limits all other nesting.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from frmstan.errors import FrmstanError, format_suggestion
from frmstan.formula.deparse import deparse_name, deparse_number, quote_string
from frmstan.formula.span import Span

_EMPTY_SPAN = Span("", 0, 0)
_UNSPACED_OPERATORS = frozenset({"/", "^", ":", "%%", "%/%", "$", "@", "::", ":::"})


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A node of the syntax tree. Equality is structural, and ignores source location and formatting."""

    span: Span = field(default=_EMPTY_SPAN, kw_only=True)

    @property
    def children(self) -> tuple[Node, ...]:
        """The direct subexpressions, in source order."""
        return ()

    def deparse(self, exact: bool = False) -> str:
        """Return the expression as R prints it, with numbers rounded to 15 significant digits unless `exact`."""
        raise NotImplementedError

    def build_error(self, message: str, error_type: type[FrmstanError] = FrmstanError) -> FrmstanError:
        """Return an `error_type` with `message` that underlines this node in its source text."""
        if self.span.source:
            return self.span.build_error(message, error_type)
        text = str(self)
        return Span(text, 0, len(text)).build_error(message, error_type)

    def _get_identity(self) -> object:
        """Return the value that identifies this node, apart from its type and its children."""
        return self.deparse(exact=True)

    @cached_property
    def _structural_key(self) -> tuple[object, ...]:
        return tuple((type(node).__name__, node._get_identity(), len(node.children)) for node in walk_tree(self))

    @property
    def unquoted_key(self) -> tuple[object, ...]:
        """A structural key that is the same for a name written in backticks and in `Q()`, unlike equality."""
        return tuple(
            (Name if isinstance(node, Name) else type(node), node._get_identity(), len(node.children))
            for node in walk_tree(self)
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Node) and self._structural_key == other._structural_key)

    def __hash__(self) -> int:
        return hash(self._structural_key)

    def __str__(self) -> str:
        return self.deparse()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"


@dataclass(frozen=True, eq=False, repr=False)
class Name(Node):
    """An identifier. `text` has no backticks."""

    text: str

    def deparse(self, exact: bool = False) -> str:
        return deparse_name(self.text)

    def _get_identity(self) -> object:
        return self.text


@dataclass(frozen=True, eq=False, repr=False)
class Number(Node):
    """A numeric literal. It is never negative: `-1` is a `Unary`. As in R's term labels, `2L` deparses as 2."""

    value: float

    def deparse(self, exact: bool = False) -> str:
        return deparse_number(self.value, exact)


@dataclass(frozen=True, eq=False, repr=False)
class String(Node):
    """A string literal."""

    value: str

    def deparse(self, exact: bool = False) -> str:
        return quote_string(self.value)


@dataclass(frozen=True, eq=False, repr=False)
class Logical(Node):
    """`TRUE` or `FALSE`."""

    value: bool

    def deparse(self, exact: bool = False) -> str:
        return "TRUE" if self.value else "FALSE"


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    """`NULL`, `NaN`, `NA` or a typed `NA`, or a coding in `C()`. Empty `text` is the omitted argument in `x[, 1]`."""

    text: str

    def deparse(self, exact: bool = False) -> str:
        return self.text


@dataclass(frozen=True, eq=False, repr=False)
class Paren(Node):
    """A parenthesized expression."""

    inner: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner,)

    def deparse(self, exact: bool = False) -> str:
        return f"({self.inner.deparse(exact)})"

    def _get_identity(self) -> object:
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Node):
    """A prefix operation."""

    op: str
    operand: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.operand,)

    def deparse(self, exact: bool = False) -> str:
        return self.op + self.operand.deparse(exact)

    def _get_identity(self) -> object:
        return self.op


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Node):
    """An infix operation, including `~`, `=`, `$` and `::`."""

    op: str
    left: Node
    right: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.left, self.right)

    def flatten_chain(self) -> tuple[Node, list[Binary]]:
        """Return the leftmost operand and the operations applied to it: `a * b + c` gives `a`, [`* b`, `+ c`]."""
        operations: list[Binary] = []
        leftmost: Node = self
        while isinstance(leftmost, Binary):
            operations.append(leftmost)
            leftmost = leftmost.left
        return leftmost, operations[::-1]

    def deparse(self, exact: bool = False) -> str:
        leftmost, operations = self.flatten_chain()
        rest = (
            (operation.op if operation.op in _UNSPACED_OPERATORS else f" {operation.op} ")
            + operation.right.deparse(exact)
            for operation in operations
        )
        return leftmost.deparse(exact) + "".join(rest)

    def _get_identity(self) -> object:
        return self.op

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a flat list of operations, since the default would recurse down the left spine."""
        leftmost, operations = self.flatten_chain()
        return _rebuild_chain, (leftmost, [(operation.op, operation.right, operation.span) for operation in operations])


def _rebuild_chain(node: Node, operations: Iterable[tuple[str, Node, Span]]) -> Node:
    """Apply `operations` to `node`. Unpickling calls this, to avoid recursion on a long chain."""
    for op, right, span in operations:
        node = Binary(op, node, right, span=span)
    return node


@dataclass(frozen=True, eq=False, repr=False)
class Index(Node):
    """A subscript: `target[args]`, or `target[[args]]` if `has_double_brackets`."""

    target: Node
    args: tuple[Node, ...]
    has_double_brackets: bool = False

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.target, *self.args)

    def deparse(self, exact: bool = False) -> str:
        inside = ", ".join(arg.deparse(exact) for arg in self.args)
        return self.target.deparse(exact) + (f"[[{inside}]]" if self.has_double_brackets else f"[{inside}]")

    def _get_identity(self) -> object:
        return self.has_double_brackets


@dataclass(frozen=True, eq=False, repr=False)
class Call(Node):
    """A function call. `function` includes any package prefix, as in "stats::poly".

    `keyword_indices` holds the position of each keyword argument. It is empty if they follow all positional ones.
    """

    function: str
    args: tuple[Node, ...] = ()
    keywords: tuple[tuple[str, Node], ...] = ()
    keyword_indices: tuple[int, ...] = ()

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(value for _, value in self._get_ordered_arguments())

    def bind_arguments(self, *names: str, required: int = 0) -> dict[str, Node]:
        """Match the arguments to the parameters `names`: keywords first, then the others by position.

        The first `required` parameters must have an argument.
        """
        bound: dict[str, Node] = {}
        for name, value in self.keywords:
            if name not in names:
                raise self.build_error(f"{self.function}() has no argument '{name}'. {format_suggestion(name, names)}")
            if name in bound:
                raise value.build_error(f"{self.function}() is given '{name}' twice. Remove one.")
            bound[name] = value
        unbound_names = [name for name in names if name not in bound]
        if len(self.args) > len(unbound_names):
            valid_names = ", ".join(names) or "none"
            raise self.args[len(unbound_names)].build_error(
                f"{self.function}() has too many arguments. It takes {valid_names}."
            )
        bound.update(zip(unbound_names, self.args, strict=False))
        for name in names[:required]:
            if name not in bound:
                raise self.build_error(f"{self.function}() needs the argument '{name}'.")
        return bound

    def deparse(self, exact: bool = False) -> str:
        arguments = (
            value.deparse(exact) if name is None else f"{deparse_name(name)} = {value.deparse(exact)}"
            for name, value in self._get_ordered_arguments()
        )
        segments = self.function.split("::")
        is_qualified = len(segments) == 2 and all(deparse_name(segment) == segment for segment in segments)
        return f"{self.function if is_qualified else deparse_name(self.function)}({', '.join(arguments)})"

    def _get_ordered_arguments(self) -> list[tuple[str | None, Node]]:
        """Return the arguments in source order, as pairs of a keyword (or None) and a value."""
        arguments: list[tuple[str | None, Node]] = [(None, value) for value in self.args]
        for index, keyword in enumerate(self.keywords):
            arguments.insert(self.keyword_indices[index] if self.keyword_indices else len(arguments), keyword)
        return arguments

    def _get_identity(self) -> object:
        return self.function, tuple(name for name, _ in self._get_ordered_arguments())


def walk_tree(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants in preorder."""
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(node.children))


def find_variable_names(node: Node) -> tuple[str, ...]:
    """Return the distinct variable names in `node`, in order of appearance, as R's `all.vars` does."""
    return tuple(dict.fromkeys(descendant.text for descendant in walk_tree(node) if isinstance(descendant, Name)))


def split_operands(node: Node, *ops: str) -> list[Node]:
    """Split `node` at the operators `ops`: splitting `a + b * c + d` at "+" gives `a`, `b * c` and `d`."""
    operands, stack = [], [node]
    while stack:
        node = stack.pop()
        if isinstance(node, Binary) and node.op in ops:
            stack += [node.right, node.left]
        else:
            operands.append(node)
    return operands
