"""The source code of a whole Stan program, split into blocks and statements."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from frmstan.errors import FrmstanError
from frmstan.user_code.syntax import Declaration, parse_declarations, split_statements
from frmstan.user_code.tokens import Snippet, Token, Tokens, find_closing_index, find_top_level_indices

OUTPUT_BLOCKS = ("parameters", "transformed parameters", "generated quantities")
_OTHER_LINE_BREAKS = re.compile(r"[\v\f\x1c-\x1e\x85\u2028\u2029]")  # stanc does not end a comment at these


@dataclass(frozen=True, eq=False)
class ProgramSource:
    """The `text` of a Stan program. `name` identifies it in messages."""

    text: str
    name: str = "the generated program"

    def __post_init__(self) -> None:
        Snippet(self.text, f"'{self.name}'", ()).reject_directives()  # before stanc can read an included file

    @classmethod
    def from_file(cls, stan_file: object) -> ProgramSource:
        """Read the program at the path `stan_file`. A `ProgramSource` is returned unchanged."""
        if isinstance(stan_file, ProgramSource):
            return stan_file
        if not isinstance(stan_file, str | os.PathLike) or "\n" in str(stan_file):
            raise FrmstanError(
                f"stan_file must be the path of a Stan program, not {stan_file!r:.60}. Write the code to a file first."
            )
        path = Path(stan_file).expanduser()
        try:
            return cls(path.read_text(encoding="utf-8-sig"), path.name)
        except OSError as error:
            raise FrmstanError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
        except UnicodeDecodeError:
            raise FrmstanError(f"'{path}' is not UTF-8 text. Save the Stan program in that encoding.") from None

    @cached_property
    def snippet(self) -> Snippet:
        # A snippet drops leading blank lines, which would shift the line numbers.
        is_first_line_blank = not self.text.partition("\n")[0].strip()
        text = _OTHER_LINE_BREAKS.sub(" ", self.text)
        return Snippet.from_text("//" * is_first_line_blank + text, f"'{self.name}'")

    @cached_property
    def blocks(self) -> dict[str, Tokens]:
        """The tokens between the braces of each block, by block name."""
        blocks: dict[str, Tokens] = {}
        tokens, start = self.snippet.tokens, 0
        for index in find_top_level_indices(tokens, "{"):
            end = find_closing_index(tokens, index)
            blocks[" ".join(token.text for token in tokens[start:index])] = tokens[index + 1 : end]
            start = end + 1
        return blocks

    def split_statements(self, tokens: Tokens) -> Iterator[Tokens]:
        """Yield the top-level statements of `tokens`."""
        return split_statements(replace(self.snippet, tokens=tuple(tokens)))

    def parse_declarations(self, *block_names: str) -> dict[str, Declaration]:
        """Return the top-level declarations of the blocks `block_names`, by variable name."""
        return {
            declaration.name.text: declaration
            for block_name in block_names
            for statement in self.split_statements(self.blocks.get(block_name, ()))
            for declaration in parse_declarations(self.snippet, statement)
        }

    def get_line_number(self, token: Token) -> int:
        """Return the one-based number of the line that has `token`."""
        return self.snippet.text.count("\n", 0, token.offset) + 1

    def has_same_tokens(self, other: ProgramSource) -> bool:
        """Return whether `other` differs from this program only in comments and whitespace."""
        return [token.text for token in self.snippet.tokens] == [token.text for token in other.snippet.tokens]
