"""Formatting of numbers, strings and names as R source text."""

import math
import re
from decimal import Decimal

NAME_PATTERN = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
R_CONSTANTS = frozenset({"NULL", "NA", "NaN", "NA_integer_", "NA_real_", "NA_character_"})
ESCAPE_SEQUENCES = {"n": "\n", "t": "\t", "r": "\r", "a": "\a", "b": "\b", "f": "\f", "v": "\v", "\\": "\\"}

_RESERVED_WORDS = R_CONSTANTS | {"TRUE", "FALSE", "Inf", "if", "else", "for", "in", "while", "repeat", "function"}
_RESERVED_WORDS |= {"next", "break"}
_ESCAPE_BY_CHARACTER = {character: f"\\{letter}" for letter, character in ESCAPE_SEQUENCES.items()}


def deparse_number(value: float, exact: bool = False) -> str:
    """Format `value` with 15 significant digits, or with enough to round-trip if `exact`.

    As in R, scientific notation is used where it is shorter.
    """
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    digits = Decimal(repr(float(value)) if exact else f"{value:.15g}").normalize()
    mantissa, _, exponent = f"{digits:e}".partition("e")
    return min(f"{digits:f}", f"{mantissa}e{int(exponent):+03d}", key=len)


def deparse_name(text: str) -> str:
    """Return the name `text`, in backticks unless it is a syntactic R name."""
    is_syntactic = re.fullmatch(NAME_PATTERN, text) and text not in _RESERVED_WORDS and not text.startswith("_")
    return text if is_syntactic else quote_string(text, "`")


def quote_string(text: str, delimiter: str = '"') -> str:
    """Return `text` enclosed in `delimiter`, with R's escape sequences."""
    return (
        delimiter
        + "".join(f"\\{delimiter}" if character == delimiter else _escape_character(character) for character in text)
        + delimiter
    )


def _escape_character(character: str) -> str:
    """Return the escape sequence of `character`, or the character itself if it needs none."""
    if character in _ESCAPE_BY_CHARACTER:
        return _ESCAPE_BY_CHARACTER[character]
    return character if character.isprintable() else f"\\U{ord(character):08x}"
