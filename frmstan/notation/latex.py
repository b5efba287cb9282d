"""Renders the sections of an equation as LaTeX that needs only amsmath, and that KaTeX and MathJax also accept."""

import re
from collections.abc import Sequence

from frmstan.notation.tokens import Section, Statement, Token, wrap_note, wrap_tokens

_WIDTH = 66  # in characters of the text form, for the text width of an article
_GREEK_LETTERS = """
    alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega
    Gamma Lambda Phi Sigma Omega
"""
_SYMBOLS = {name: f"\\{name}" for name in _GREEK_LETTERS.split()}
_OPERATORS = {
    "~": r"\sim",
    "*": r"\cdot",
    "<=": r"\le",
    ">=": r"\ge",
    "!=": r"\ne",
    "+=": r"\mathrel{+}=",
    "|": r"\mid",
    ":": r"\colon",
    ",": r",\;",
    "'": r"^{\top}",
    "": r"\;",
}
# These are set in math mode, because MathJax expands no macros inside \text.
_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\backslash ",
    "~": r"{\sim}",
    "^": r"\hat{\ }",
    "<": "{<}",
    ">": "{>}",
    "|": "{|}",
}
_TEXT_PART = re.compile("[{0}]|[^{0}]+".format(re.escape("".join(_ESCAPES))))


def render_latex(sections: Sequence[Section]) -> str:
    """Return the rows of an `align*` or `aligned` environment for `sections`."""
    blocks = []
    for title, statements in sections:
        rows = [rf"&\textbf{{{title}}}", *(row for statement in statements for row in _render_statement(statement))]
        blocks.append(" \\\\\n".join(rows))
    return " \\\\[1ex]\n".join(blocks)


def _render_statement(statement: Statement) -> list[str]:
    """Return the rows of `statement`. Its note follows in parentheses, in the same row if it fits."""
    if not statement.tokens:
        return [rf"&\quad {_escape_text(line)}" for line in wrap_note(statement.note, _WIDTH)]
    lines = wrap_tokens(statement.tokens, _WIDTH)
    rows = [(r"&\qquad\quad {}" if index else r"&\quad ") + _render_tokens(line) for index, line in enumerate(lines)]
    if not statement.note:
        return rows
    note = f"({statement.note})"
    if sum(len(token.text) for token in lines[-1]) + len(note) <= _WIDTH:
        return [*rows[:-1], rf"{rows[-1]} \quad {_escape_text(note)}"]
    return rows + [rf"&\qquad\quad {_escape_text(line)}" for line in wrap_note(note, _WIDTH)]


def _render_tokens(tokens: Sequence[Token]) -> str:
    """Return the LaTeX of `tokens`, in which every subscript and exponent is complete."""
    parts: list[str] = []
    closers: list[str] = []
    previous = Token("operator", " ")
    for token in tokens:
        is_exponent = previous == Token("operator", "^")
        if token.kind != "operator":
            parts.append(f"{{{_render_operand(token)}}}" if is_exponent else _render_operand(token))
        elif token.text == "(":
            parts.append("{" if is_exponent else "(")
            closers.append("}" if is_exponent else ")")
        elif token.text == "[":
            if previous.kind == "name" and previous.text.partition("_")[2]:  # extend the subscript of the name
                parts[-1] = parts[-1][:-1] + r",\,"
            else:
                parts.append("_{")
            closers.append("}")
        elif token.text in (")", "]"):
            parts.append(closers.pop() if closers else ")")  # it may have been opened in an earlier row
        else:
            operator = _OPERATORS.get(token.text.strip(), token.text.strip())
            parts.append(operator if token.text in ("^", "'") else f" {operator} ")
        previous = token
    return "".join(parts)


def _render_operand(token: Token) -> str:
    """Return the LaTeX of `token`. The part of a name after its first underscore is a subscript."""
    if token.kind == "number":
        return re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", token.text).replace("inf", r"\infty ")
    if token.kind == "text":
        return _escape_text(token.text)
    stem, _, subscript = token.text.partition("_") if token.kind == "name" else (token.text, "", "")
    is_symbol = stem in _SYMBOLS and (token.kind == "name" or stem.istitle())  # gamma() and beta() are distributions
    if is_symbol or token == Token("name", "sum"):
        latex = f"\\{stem} "
    else:
        latex = stem if len(stem) == 1 and stem.isascii() and stem.isalpha() else _escape_text(stem)
    return f"{latex}_{{{_SYMBOLS.get(subscript) or _escape_text(subscript)}}}" if subscript else latex


def _escape_text(text: str) -> str:
    """Return LaTeX for math mode that prints `text` literally."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    parts = [_ESCAPES.get(part) or rf"\text{{{part}}}" for part in _TEXT_PART.findall(printable)]
    return parts[0] if len(parts) == 1 else f"{{{''.join(parts)}}}"
