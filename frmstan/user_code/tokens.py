"""The lexer for user-supplied Stan code, which rejects anything that could leave its block or reach a file."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from frmstan.errors import FrmstanError

_TOKEN_PATTERN = re.compile(
    r"""(?P<space>\s+) | (?P<comment>//[^\n]*|/\*.*?\*/) | (?P<string>"[^"\n\\]*") | (?P<name>[A-Za-z]\w*)
    | (?P<number>(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?i?)
    | (?P<operator>\.[*/]=?|\.\^|%/%|[-+*<>=!]=|/=|&&|\|\||/(?!\*)|[-+*%^\\'!<>=?:;,|~.(){}\[\]])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_INVALID_CHARACTER_MESSAGES = {
    "#": "Directives such as #include are not allowed. Pass the contents of the file as scode.",
    '"': "A string must end on its line, and cannot contain a backslash.",
    "/": "This comment has no closing */.",
}


class Token(NamedTuple):
    """A lexeme of a `Snippet`. `kind` is "name", "number", "string" or "operator", and `offset` is its start."""

    kind: str
    text: str
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.text)


type Tokens = Sequence[Token]


@dataclass(frozen=True)
class Snippet:
    """A fragment of Stan code with balanced brackets. `origin` names it in error messages."""

    text: str
    origin: str
    tokens: tuple[Token, ...]

    @classmethod
    def from_text(cls, text: str, origin: str) -> Snippet:
        """Tokenize `text`. Raise `FrmstanError` for a directive, an invalid character or an unmatched bracket."""
        # `splitlines` recognizes more line breaks than stanc, so they are normalized before comments are located.
        text = textwrap.dedent("\n".join(text.splitlines())).strip()
        source = cls(text, origin, ())
        source.reject_directives()
        tokens = tuple(source._scan_tokens())
        source._validate_brackets(tokens)
        return cls(text, origin, tokens)

    def build_error(self, offset: int, message: str) -> FrmstanError:
        """Return an error with `message` that quotes the line of the character at `offset`."""
        line_index = self.text.count("\n", 0, offset)
        line = self.text.split("\n")[line_index].strip()
        return FrmstanError(f"Error in line {line_index + 1} of {self.origin}:\n  {line}\n{message}")

    def get_text(self, tokens: Tokens) -> str:
        """Return the text from the first to the last of `tokens`."""
        return self.text[tokens[0].offset : tokens[-1].end] if tokens else ""

    def reject_directives(self) -> None:
        """Raise an error if the text has `#include` or a control character, even in a comment."""
        if forbidden := re.search(r"#\s*include|[\x00-\x08\x0e-\x1f\x7f]", self.text):
            raise self._build_character_error(forbidden.start())

    def _scan_tokens(self) -> Iterator[Token]:
        offset = 0
        while offset < len(self.text):
            if (match := _TOKEN_PATTERN.match(self.text, offset)) is None:
                raise self._build_character_error(offset)
            if match[0] == "profile":
                raise self.build_error(offset, "profile statements are not allowed, because they write a file.")
            if match.lastgroup not in ("space", "comment"):
                yield Token(str(match.lastgroup), match[0], offset)
            offset = match.end()

    def _build_character_error(self, offset: int) -> FrmstanError:
        character = self.text[offset]
        default_message = f"Stan does not allow the character {character!r} here."
        return self.build_error(offset, _INVALID_CHARACTER_MESSAGES.get(character, default_message))

    def _validate_brackets(self, tokens: Tokens) -> None:
        unclosed: list[Token] = []
        for token in tokens:
            if token.text in _CLOSING_BRACKETS:
                unclosed.append(token)
            elif token.text in _CLOSING_BRACKETS.values():
                if token.text not in (_CLOSING_BRACKETS[opening.text] for opening in unclosed):
                    raise self.build_error(token.offset, f"This '{token.text}' has no matching opening bracket.")
                if _CLOSING_BRACKETS[unclosed[-1].text] != token.text:
                    break
                unclosed.pop()
        if unclosed:
            raise self.build_error(unclosed[-1].offset, f"This '{unclosed[-1].text}' is never closed.")


def find_closing_index(tokens: Tokens, index: int) -> int:
    """Return the index in `tokens` of the bracket that closes the one at `index`."""
    depth = 0
    for closing_index in range(index, len(tokens)):
        text = tokens[closing_index].text
        depth += (text in _CLOSING_BRACKETS) - (text in _CLOSING_BRACKETS.values())
        if not depth:
            return closing_index
    return len(tokens)


def find_top_level_indices(tokens: Tokens, *texts: str) -> Iterator[int]:
    """Yield the index of each of `tokens` that is one of `texts` and is outside all brackets."""
    index = 0
    while index < len(tokens):
        if tokens[index].text in texts:
            yield index
        index = find_closing_index(tokens, index) + 1


def split_tokens(tokens: Tokens, *separators: str) -> list[Tokens]:
    """Split `tokens` at each of `separators` that is outside all brackets. No tokens give an empty list."""
    ends = [*find_top_level_indices(tokens, *separators), len(tokens)]
    return [tokens[start + 1 : end] for start, end in zip([-1, *ends], ends, strict=False)] if tokens else []
