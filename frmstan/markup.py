"""Escaping of users' text for HTML, LaTeX, Markdown and spreadsheets."""

import html
import re

_SPREADSHEET_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?"
_ESTIMATE_PATTERN = re.compile(rf"{_NUMBER}( \[{_NUMBER}, {_NUMBER}\])?")  # a number, or one with an interval
_MARKDOWN_PATTERN = re.compile(r"[\\`*_|<>~$&]|\](?=[(\[])")
_LATEX_TRANSLATION = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # at the start of a row, they would be arguments of \\
    | dict.fromkeys("\r\n", " ")
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def escape_spreadsheet_formula(label: str) -> str:
    """Prefix `label` with an apostrophe if a spreadsheet would evaluate it as a formula, as it would =A1."""
    is_formula = _SPREADSHEET_FORMULA_PATTERN.match(label) and not _ESTIMATE_PATTERN.fullmatch(label)
    return f"'{label}" if is_formula else label


def escape_latex(text: str) -> str:
    """Return `text` as it must be written in a cell of a LaTeX table."""
    return text.translate(_LATEX_TRANSLATION)


def escape_markdown(text: str) -> str:
    """Return `text` as it must be written in a cell of a Markdown table."""
    return _MARKDOWN_PATTERN.sub(r"\\\g<0>", " ".join(text.splitlines()))


def format_html_paragraph(text: str) -> str:
    """Return `text`, escaped, as an HTML paragraph."""
    return f"<p>{html.escape(text)}</p>"


def format_html_block(*fragments: str) -> str:
    """Join the HTML `fragments` in a `div` whose classes stop MathJax from reading a user's `$` as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(fragments)}</div>'
