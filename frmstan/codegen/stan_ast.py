"""The statement-level syntax tree of a Stan program. Expressions are already strings, and templates do the layout."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class SectionComment:
    """A blank line that starts a group of statements, followed by the comment `text` unless it is empty."""

    text: str
    kind: ClassVar[str] = "section_comment"


@dataclass(frozen=True)
class Declaration:
    """A variable declaration, initialized to `value` unless that is empty."""

    type: str
    name: str
    value: str = ""
    comment: str = ""
    kind: ClassVar[str] = "declaration"


@dataclass(frozen=True)
class BinaryStatement:
    """A statement of the form `left = right`, `left ~ right` or `left += right`."""

    left: str
    operator: str
    right: str
    comment: str = ""
    kind: ClassVar[str] = "binary"


@dataclass(frozen=True)
class CallStatement:
    """A `call` to a function that returns nothing."""

    call: str
    comment: str = ""
    kind: ClassVar[str] = "call"


@dataclass(frozen=True)
class ForLoop:
    """A loop in which `index` runs from 1 to `upper_bound`."""

    index: str
    upper_bound: str
    body: tuple[Statement, ...]
    kind: ClassVar[str] = "for"


@dataclass(frozen=True)
class WhileLoop:
    """A loop that runs `body` while `condition` is true."""

    condition: str
    body: tuple[Statement, ...]
    kind: ClassVar[str] = "while"


@dataclass(frozen=True)
class IfStatement:
    """A conditional statement, with an `else` branch unless `else_body` is empty."""

    condition: str
    body: tuple[Statement, ...]
    else_body: tuple[Statement, ...] = ()
    kind: ClassVar[str] = "if"


@dataclass(frozen=True)
class ReturnStatement:
    """The statement `return value`."""

    value: str
    kind: ClassVar[str] = "return"


type Statement = (
    SectionComment | Declaration | BinaryStatement | CallStatement | ForLoop | WhileLoop | IfStatement | ReturnStatement
)


@dataclass(frozen=True)
class StanAST:
    """A program: the lines of its leading comment, its function definitions, and the statements of each block."""

    header: tuple[str, ...]
    functions: tuple[str, ...]
    blocks: dict[str, list[Statement]]  # in Stan's order; empty blocks are omitted
