"""The file format of a saved fit: a zip archive of JSON and NumPy arrays, as specified in docs/saved-fits.md."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.file_utils import replace_atomically
from frmstan.ir.expr import Array
from frmstan.version import __version__

FORMAT_VERSION = 2  # the newest format; a file has the oldest one whose readers interpret it correctly
_METADATA_MEMBER, _RECORD_MEMBER = "frmstan.json", "fit.json"
_FIRST_MEMBER_NAME_OFFSET = 30  # the size of the fixed fields of a zip local file header, in bytes


class CorruptArchiveError(FrmstanError):
    """The error for a file that has the signature of a saved fit, but is truncated or corrupt."""


def validate_path(path: object) -> Path:
    """Convert `path`, which must be a non-empty string or path, to a `Path` with `~` expanded."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise FrmstanError(f"Expected the path of a file, such as 'sleep.fit', not {path!r}.")
    return Path(path).expanduser()


def validate_destination(path: Path) -> bool:
    """Return whether `path` already contains a fit. Raise an error if it is not writable or has other content."""
    directory = path.resolve().parent
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise FrmstanError(f"Cannot write '{path}': '{directory}' is not a writable directory. Choose another path.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return False
    if not path.is_file() or not _has_fit_signature(path):
        raise FrmstanError(f"'{path}' exists and is not a saved fit, so it was not overwritten. Choose another path.")
    return True


def write_record(path: Path, record: Mapping[str, Any], format_version: int = 1) -> None:
    """Write `record` to an archive of `format_version` that atomically replaces `path`."""
    validate_destination(path)
    arrays: list[Array] = []
    text = json.dumps(encode_value(record, arrays), allow_nan=False)
    with replace_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo(_METADATA_MEMBER), json.dumps({"format": format_version, "written_by": __version__})
        )
        archive.writestr(zipfile.ZipInfo(_RECORD_MEMBER), text, zipfile.ZIP_DEFLATED, 1)
        for index, array in enumerate(arrays):  # not compressed, because random draws barely shrink
            with archive.open(f"arrays/{index}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_record(path: Path) -> dict[str, Any]:
    """Read the record in the archive at `path`, after checking its format version and its checksums."""
    if not _has_fit_signature(path):
        raise FrmstanError(f"'{path}' is not a saved fit. Pass a file written by save() or sample(file=...).")
    try:
        with zipfile.ZipFile(path) as archive:
            metadata = json.loads(archive.read(_METADATA_MEMBER))
            if metadata["format"] > FORMAT_VERSION:
                raise FrmstanError(
                    f"'{path}' has format {metadata['format']}, from frmstan {metadata['written_by']}, but "
                    f"frmstan {__version__} reads only formats up to {FORMAT_VERSION}. Upgrade frmstan."
                )

            # NumPy reads only as many bytes as an array's header declares, so it may never reach the CRC check.
            if corrupt_member := archive.testzip():
                raise zipfile.BadZipFile(f"member '{corrupt_member}' fails its integrity check")

            def read_array(index: int) -> Array:
                with archive.open(f"arrays/{index}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)

            return dict(decode_value(json.loads(archive.read(_RECORD_MEMBER)), read_array))
    except FrmstanError, MemoryError:
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser share no base class
        raise CorruptArchiveError(
            f"'{path}' is truncated or corrupt ({error}). Restore it from a backup, or sample again."
        ) from error


def encode_value(value: Any, arrays: list[Array]) -> Any:
    """Convert `value` to JSON types, appending its arrays to `arrays`.

    A type that JSON lacks is encoded as an object with a single key that starts with `$`.
    """
    if isinstance(value, np.generic) and not isinstance(value, str):
        return {"$scalar": encode_value(np.asarray(value), arrays)["$array"]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode_value(item, arrays) for key, item in value.items()}
        return {"$dict": encode_value([list(pair) for pair in value.items()], arrays)}
    if isinstance(value, list | tuple):
        items = [item if type(item) is str else encode_value(item, arrays) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if (array := np.asarray(value)).dtype.hasobject:
        raise FrmstanError(f"A fit cannot store a {type(value).__name__}, only numbers, text and containers of them.")
    arrays.append(array)
    return {"$array": len(arrays) - 1}


def decode_value(value: Any, read_array: Callable[[int], Array]) -> Any:
    """Decode a `value` that `encode_value` returned. `read_array` returns the stored array at an index."""
    match value:
        case list():
            return [item if type(item) is str else decode_value(item, read_array) for item in value]
        case {"$array": index}:
            return read_array(index)
        case {"$scalar": index}:
            return read_array(index)[()]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode_value(items, read_array))
        case {"$dict": pairs}:
            return dict(decode_value(pairs, read_array))
        case dict():
            return {key: decode_value(item, read_array) for key, item in value.items()}
    return value


def _has_fit_signature(path: Path) -> bool:
    """Test whether `path` starts like a zip archive whose first member is frmstan's metadata."""
    try:
        with path.open("rb") as file:
            head = file.read(_FIRST_MEMBER_NAME_OFFSET + len(_METADATA_MEMBER))
    except OSError as error:
        raise FrmstanError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    return head.startswith(b"PK\x03\x04") and head[_FIRST_MEMBER_NAME_OFFSET:] == _METADATA_MEMBER.encode()
