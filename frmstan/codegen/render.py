"""Rendering of a Stan syntax tree as text, with Jinja templates and line wrapping."""

import re
import textwrap
from functools import cache

import jinja2

from frmstan.codegen.stan_ast import StanAST

_MAX_LINE_LENGTH = 100
_MAX_INDENT_DEPTH = 4  # the number of open brackets that add to the indentation of a continuation line
_BREAK_POINT = re.compile(r" (?=[-+?:] |\.?[*/] )|(?<=,) |(?<= =) ")
# Only user code has these, and a line break or a moved comment could change their meaning.
_STRING_OR_BLOCK_COMMENT = re.compile(r'^(?:(?!//).)*(?:"|/\*)|\*/')


def render_program(ast: StanAST) -> str:
    """Return the source code for `ast`, with long lines wrapped."""
    template = _get_environment().get_template("program.stan.j2")
    text = template.render(header=ast.header, functions=ast.functions, blocks=ast.blocks)
    return "".join(f"{wrapped_line}\n" for line in text.splitlines() for wrapped_line in _wrap_line(line))


def render_partial_sum(**context: object) -> str:
    """Render the functions that `reduce_sum` calls, from the template variables in `context`."""
    return _get_environment().get_template("partial_sum.stan.j2").render(**context)


def render_function(**context: object) -> str:
    """Render the definition of a function, from the template variables in `context`."""
    return _get_environment().get_template("function.stan.j2").render(**context)


@cache
def _get_environment() -> jinja2.Environment:
    """Return the shared Jinja environment, in which an undefined template variable is an error."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("frmstan.templates", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _wrap_line(line: str) -> list[str]:
    """Split `line` if it is too long.

    Its comment moves above it. Its code breaks at the lowest bracket depth: after a comma if possible, and otherwise
    at the operator with the lowest precedence.
    """
    if len(line) <= _MAX_LINE_LENGTH or _STRING_OR_BLOCK_COMMENT.search(line):
        return [line]
    code, _, comment = line.partition("//")
    indent = line[: len(line) - len(line.lstrip())]
    comment_prefix = f"{indent}// "
    lines = textwrap.wrap(
        comment.strip(), _MAX_LINE_LENGTH, initial_indent=comment_prefix, subsequent_indent=comment_prefix
    )
    code, open_bracket_count = code.rstrip(), 0
    while len(code) > _MAX_LINE_LENGTH:
        offsets = [match.start() for match in _BREAK_POINT.finditer(code, _MAX_LINE_LENGTH // 3, _MAX_LINE_LENGTH)]
        if not offsets:
            break
        break_offset = min(
            offsets, key=lambda i: (_count_open_brackets(code[:i]), code[i - 1] != ",", code[i + 1] in ".*/", -i)
        )
        lines.append(code[:break_offset])
        open_bracket_count += sum(_count_open_brackets(code[:break_offset]))
        code = indent + "  " * (2 + min(open_bracket_count, _MAX_INDENT_DEPTH)) + code[break_offset + 1 :]
    return [*lines, code] if code else lines


def _count_open_brackets(code: str) -> tuple[int, int]:
    """Count the unclosed square brackets and parentheses in `code`. This order makes a break in an index rank last."""
    return code.count("[") - code.count("]"), code.count("(") - code.count(")")
