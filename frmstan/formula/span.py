"""Source locations of syntax nodes, which error messages underline."""

import unicodedata
from typing import NamedTuple

from frmstan.errors import FrmstanError

_CONTEXT_LENGTH = 40
_MAX_UNDERLINE_LENGTH = 80


class Span(NamedTuple):
    """The range `source[start:end]` of a source text."""

    source: str
    start: int
    end: int

    def extend_to(self, last: Span) -> Span:
        """Return the span from the start of this one to the end of `last`."""
        return Span(self.source, self.start, last.end)

    def build_error(self, message: str, error_type: type[FrmstanError] = FrmstanError) -> FrmstanError:
        """Return an `error_type` with `message` and the source line, this span underlined. A long line is truncated."""
        before = self.source[: self.start].rpartition("\n")[2].lstrip()
        line = self.source[self.start :].partition("\n")[0]
        length = min(self.end - self.start, _MAX_UNDERLINE_LENGTH)
        underlined, after = line[:length], line[length:].rstrip()
        if len(before) > 2 * _CONTEXT_LENGTH:
            before = "..." + before[-_CONTEXT_LENGTH:]
        if len(after) > 2 * _CONTEXT_LENGTH:
            after = after[:_CONTEXT_LENGTH] + "..."
        excerpt = "".join(character if character.isprintable() else " " for character in before + underlined + after)
        underline = " " * _compute_display_width(before) + "^" * max(_compute_display_width(underlined), 1)
        return error_type(f"{message}\n  {excerpt}\n  {underline}")


def _compute_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if not unicodedata.combining(character)
    )
