"""Finds the line of a Stan program that causes an error. stanli reports no line at run time, so it is bisected."""

import bisect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from frmstan.engines.errors import BuildError
from frmstan.engines.options import SamplerOptions
from frmstan.engines.stanli.engine import InProcessModel, StanliEngine
from frmstan.errors import FrmstanError, capture_warnings
from frmstan.user_code.program_source import ProgramSource
from frmstan.user_code.tokens import find_closing_index

_LOCATION = re.compile(r"\bline (\d+), column")
_NUMBER = re.compile(r"-?\d[\d.]*(e[-+]?\d+)?")
_PROBE_OPTIONS = SamplerOptions(chains=1, draws=200, warmup=100, max_treedepth=5, seed=1, progress=False)
_MAX_SYNTAX_ERROR_LINES = 24  # stanc lists every signature of a function


@contextmanager
def add_error_line(source: ProgramSource, data: Mapping[str, Any]) -> Iterator[None]:
    """Re-raise an engine's error with the line of `source` that causes it on `data`, if there is one."""
    try:
        yield
    except BuildError:
        raise
    except FrmstanError as error:
        if (line_number := find_error_line(source.text, data, error)) is None:
            raise
        line = "".join(source.text.split("\n")[line_number - 1 : line_number]).strip()
        details, cause = str(error), str(error.__cause__ or "")
        if _LOCATION.search(cause):  # stanc's full message, without the advice for generated programs
            lines = cause.replace("'string'", f"'{source.name}'").strip().splitlines()
            details = "\n".join(lines[:_MAX_SYNTAX_ERROR_LINES])
        raise type(error)(f"Error in line {line_number} of '{source.name}':\n  {line}\n{details}") from None


def find_error_line(program: str, data: Mapping[str, Any], error: FrmstanError) -> int | None:
    """Return the number of the line of `program` at which either engine raised `error` on `data`, or None."""
    if location := _LOCATION.search(f"{error.__cause__ or ''}\n{error}"):
        return int(location[1])
    if not (failure := _probe_failure(program, data)):
        return None
    prefixes = list(_iterate_prefixes(ProgramSource(program)))
    index = bisect.bisect_left(prefixes, True, key=lambda prefix: _probe_failure(prefix[1], data) == failure)
    return prefixes[index][0] if index < len(prefixes) else None


def _iterate_prefixes(source: ProgramSource) -> Iterator[tuple[int, str]]:
    """Yield the first line number of each statement of `source`, and the program that ends with that statement.

    A function is not cut, because it would lack its return value. Nor is a `while` loop, which might never end.
    """
    tokens, text = source.snippet.tokens, source.snippet.text
    index = start = find_closing_index(tokens, 1) + 1 if "functions" in source.blocks else 0
    depth, loop_end = 0, -1
    while index < len(tokens):
        token = tokens[index]
        if token.text == "while" and index > loop_end:
            statement = next(source.split_statements(tokens[index:]))
            loop_end = index + len(statement) - 1
        depth += (token.text == "{") - (token.text == "}")
        if index == loop_end or (token.text == ";" and index > loop_end):
            yield source.get_line_number(tokens[start]), text[: token.end] + "}" * depth
        is_brace = token.text in ("{", "}") and tokens[index - 1].text not in ("=", "(", ",", "[")
        if (token.text == ";" or is_brace) and index >= loop_end:
            start = index + 1
        index += 1


def _probe_failure(program: str, data: Mapping[str, Any]) -> str:
    """Return the error of a short run of `program` on `data` without its numbers, or "" if the run succeeds."""
    try:
        with capture_warnings():
            model = InProcessModel(program, data, _PROBE_OPTIONS.seed)
            if model.unconstrained_size:
                StanliEngine().sample(program, model, _PROBE_OPTIONS)
    except FrmstanError as error:
        return _NUMBER.sub("", str(error))
    return ""
