"""Atomic file replacement."""

import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frmstan.errors import FrmstanError

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def reject_read_only(path: Path) -> None:
    """Raise `FrmstanError` if `path` is an existing file that is read-only.

    A rename ignores the permissions of the file that it replaces, and `os.access` ignores the mode bits for root.
    """
    if path.is_file() and not (os.access(path, os.W_OK) and path.stat().st_mode & _WRITE_BITS):
        raise FrmstanError(f"Cannot write '{path}': the file is read-only. Make it writable, or choose another path.")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the `with` block succeeds."""
    reject_read_only(path)
    target = path.resolve()  # a symbolic link keeps pointing at the new content
    temporary_path = target.with_name(f".{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield temporary_path
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        # Windows denies the replacement of a file that any program has open.
        is_locked = sys.platform == "win32" and isinstance(error, PermissionError)
        remedy = "Close any program that has it open, or choose another path" if is_locked else "Choose another path"
        raise FrmstanError(f"Cannot write '{path}': {error.strerror or error}. {remedy}.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()
