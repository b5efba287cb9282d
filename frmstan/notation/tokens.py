"""The tokens of a mathematical statement, which both renderers take, and the parser of `Notation` templates."""

import re
import textwrap
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Literal, NamedTuple

from frmstan.ir.expr import Data

_TEMPLATE_PART = re.compile(
    r'\{:?(?P<slot>\w*)\}|"(?P<text>[^"]*)"|(?P<number>\d[\d.]*)|(?P<function>\w+(?=\())|(?P<name>\w+)'
    r"|(?P<operator> ?(?:<=|>=|!=|\+=|[-+*/=~<>|]) ?|[,:] |.)"
)
_OPENING_BRACKETS, _CLOSING_BRACKETS = ("(", "["), (")", "]")
_BREAK_AFTER, _BREAK_BEFORE = (", ",), (" + ", " - ", " * ", " / ", " = ")


class Token(NamedTuple):
    """A piece of a statement. The `text` of an operator includes its spaces.

    A number that was computed from the data has its symbol in `constant`.
    """

    kind: Literal["name", "function", "text", "number", "operator"]
    text: str
    constant: Data | None = None


class Statement(NamedTuple):
    """One line of an equation. Either part may be empty."""

    tokens: tuple[Token, ...]
    note: str = ""


class Section(NamedTuple):
    title: str
    statements: Sequence[Statement]


class Precedence(IntEnum):
    COMPARISON = 0
    SUM = 1
    PRODUCT = 2
    POWER = 3
    ATOM = 4


class Slot(NamedTuple):
    """A `{}` of a template. An argument below `min_precedence` needs parentheses."""

    subscript: str
    min_precedence: Precedence


@lru_cache(maxsize=512)
def parse_template(template: str) -> tuple[Token | Slot, ...]:
    """Split `template`, in the syntax of `Notation`, into tokens and slots."""
    parts: list[Token | Slot] = []
    for match in _TEMPLATE_PART.finditer(template):
        kind = str(match.lastgroup)
        if kind == "slot":
            precedence = _infer_min_precedence(template[: match.start()].rstrip(), template[match.end() :].lstrip())
            parts.append(Slot(match[kind], precedence))
        else:
            parts.append(Token(kind, match[kind]))  # type: ignore[arg-type]
    return tuple(parts)


def _infer_min_precedence(before: str, after: str) -> Precedence:
    """Return the precedence that an operand needs between the template text `before` and `after`."""
    if before.endswith("^") or after.startswith(("^", "'", "[")):
        return Precedence.ATOM
    if before.endswith("/"):
        return Precedence.POWER
    if before.endswith(("*", "-", "'")) or after.startswith(("*", "/")):
        return Precedence.PRODUCT
    return Precedence.SUM if before.endswith("+") or after.startswith(("+", "-")) else Precedence.COMPARISON


def wrap_tokens(tokens: Sequence[Token], width: int) -> list[Sequence[Token]]:
    """Split `tokens` into lines of about `width` characters, at the outermost operators.

    No line breaks inside a subscript or an exponent.
    """
    lines: list[Sequence[Token]] = []
    brackets: list[bool] = []  # for each open bracket, whether it starts a subscript or an exponent
    candidates: list[tuple[int, int, int]] = []  # the cost, negated index and character offset of each break
    start = start_offset = offset = 0
    for index, (kind, text, _) in enumerate(tokens):
        if kind == "operator":
            if text in _OPENING_BRACKETS:
                brackets.append(text == "[" or (index > 0 and tokens[index - 1].text == "^"))
            elif text in _CLOSING_BRACKETS:
                brackets.pop()
            elif text in _BREAK_AFTER + _BREAK_BEFORE and not any(brackets) and offset - start_offset > width // 4:
                cost = 3 * len(brackets) + (text not in _BREAK_AFTER) + (text in (" * ", " / "))
                candidates.append((cost, -(index + (text in _BREAK_AFTER)), offset))
        offset += len(text)
        if offset - start_offset > width and candidates:
            _, negated_index, start_offset = min(candidates)
            lines.append(tokens[start:-negated_index])
            start = -negated_index
            candidates = [candidate for candidate in candidates if candidate[2] - start_offset > width // 4]
    return [*lines, tokens[start:]]


def wrap_note(note: str, width: int) -> list[str]:
    """Split `note` at spaces into lines of at most `width` characters. Names stay whole."""
    return [note] if len(note) <= width else textwrap.wrap(note, width, break_long_words=False, break_on_hyphens=False)
