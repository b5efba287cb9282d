"""Renders the sections of an equation as plain text."""

from collections.abc import Mapping, Sequence

from frmstan.ir.expr import Data
from frmstan.notation.tokens import Section, Statement, wrap_note, wrap_tokens

_WIDTH = 96  # with the comment marker, a line fits in a Stan program
_INDENT, _CONTINUATION_INDENT = " " * 2, " " * 6


def render_text(sections: Sequence[Section], constant_names: Mapping[Data, str] | None = None) -> list[str]:
    """Return the lines of `sections`.

    With `constant_names`, a number that was computed from the data is printed by its name instead of its value.
    """
    lines = []
    for title, statements in sections:
        lines.append(f"{title}:")
        for statement in statements:
            lines += _render_statement(statement, constant_names)
    return lines


def _render_statement(statement: Statement, constant_names: Mapping[Data, str] | None) -> list[str]:
    """Return the lines of `statement`. Its note follows in square brackets, on the same line if it fits."""
    tokens = statement.tokens
    if constant_names is not None:
        tokens = tuple(
            token._replace(text=constant_names.get(token.constant, token.constant.name)) if token.constant else token
            for token in tokens
        )
    if not tokens:
        return [_INDENT + line for line in wrap_note(statement.note, _WIDTH - len(_INDENT))]
    lines = [
        (_CONTINUATION_INDENT if index else _INDENT) + "".join(token.text for token in line).strip()
        for index, line in enumerate(wrap_tokens(tokens, _WIDTH - len(_CONTINUATION_INDENT) - 2))
    ]
    if not statement.note:
        return lines
    note = f"[{statement.note}]"
    if len(last_line := f"{lines[-1]}   {note}") <= _WIDTH:
        return [*lines[:-1], last_line]
    return lines + [_CONTINUATION_INDENT + line for line in wrap_note(note, _WIDTH - len(_CONTINUATION_INDENT))]
