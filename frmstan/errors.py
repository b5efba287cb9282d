"""Exception and warning classes, and helpers that format and emit messages."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from frmstan.spelling import find_similar_names

_PACKAGE_DIRECTORY = Path(__file__).parent
_captured_warnings: ContextVar[list[str] | None] = ContextVar("captured_warnings", default=None)


class FrmstanError(Exception):
    """The base class of frmstan's errors. The message names the cause and the remedy."""


class MissingColumnError(FrmstanError):
    """The error for a column that the model or the caller names but the data does not have."""


class FrmstanWarning(UserWarning):
    """The base class of frmstan's warnings."""


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the messages of this thread's `emit_warning` calls, which then do not warn.

    `warnings.catch_warnings` would affect every thread.
    """
    messages: list[str] = []
    token = _captured_warnings.set(messages)
    try:
        yield messages
    finally:
        _captured_warnings.reset(token)


def emit_warning(message: str) -> None:
    """Emit `message` as a `FrmstanWarning`, attributed to the first stack frame outside the package."""
    if (captured_messages := _captured_warnings.get()) is not None:
        captured_messages.append(message)
        return
    frame, stack_level = sys._getframe(), 1
    while frame.f_back is not None and Path(frame.f_code.co_filename).is_relative_to(_PACKAGE_DIRECTORY):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, FrmstanWarning, stacklevel=stack_level)


def print_notice(message: str) -> None:
    """Print the informational `message` to standard error. Standard output is reserved for results."""
    print(message, file=sys.stderr)


def format_names(items: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` of `items`, quoted and comma-separated, followed by the number omitted."""
    quoted = [f"'{item}'" for item in items]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def find_closest_name(name: str, valid_names: Iterable[str]) -> str | None:
    """Return the entry of `valid_names` that `name` very likely stands for, or None unless there is exactly one."""
    matches = find_similar_names(name, valid_names)
    return matches[0] if len(matches) == 1 else None


def format_likely_names(name: str, valid_names: Iterable[str]) -> str:
    """Return a question that names the entries of `valid_names` that `name` very likely stands for, or else ""."""
    matches = " or ".join(f"'{match}'" for match in find_similar_names(name, valid_names))
    return matches and f"Did you mean {matches}?"


def format_suggestion(name: str, valid_names: Iterable[str], max_count: int = 20) -> str:
    """Return a sentence that suggests what `name` stands for in `valid_names`, or else lists `max_count` of them."""
    choices = list(dict.fromkeys(valid_names))
    if not choices:
        return "There are no valid choices."
    return format_likely_names(name, choices) or f"Choose from {format_names(choices, max_count)}."
