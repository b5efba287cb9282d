"""The on-disk cache of compiled programs and of toolchain self-check results."""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frmstan.errors import FrmstanError
from frmstan.file_utils import replace_atomically

_KEY_LENGTH = 32
# The cache directory may also contain the user's files, so only entries that match this pattern are removed.
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{{_KEY_LENGTH}}}(\.partial-[0-9a-f]+)?")


def compute_cache_key(*components: object) -> str:
    """Return a hexadecimal hash of `components`, which must be JSON-serializable."""
    return hashlib.sha256(json.dumps(components).encode()).hexdigest()[:_KEY_LENGTH]


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return the size and modification time of `path`, which detect changes to a large file without reading it."""
    status = path.stat()
    return status.st_size, int(status.st_mtime)  # archives, such as a CI cache, drop fractional seconds


@dataclass(frozen=True)
class CachedBuild:
    """The cache directory of one compiled program."""

    directory: Path

    @property
    def executable_path(self) -> Path:
        return self.directory / "model.exe"  # Windows requires the suffix, and other systems ignore it

    @property
    def source_path(self) -> Path:
        return self.directory / "model.stan"

    @property
    def manifest_path(self) -> Path:
        return self.directory / "manifest.json"

    @property
    def metadata(self) -> dict[str, Any]:
        """The CmdStan version and the stanc optimization level that the manifest records."""
        return json.loads(self.manifest_path.read_bytes())

    @property
    def is_complete(self) -> bool:
        return all(path.is_file() for path in (self.executable_path, self.source_path, self.manifest_path))

    @property
    def size_in_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.directory.iterdir())


@dataclass(frozen=True)
class EngineCache:
    """A cache in `directory` that concurrent processes can share."""

    directory: Path

    def get_or_create_build(self, key: str, populate: Callable[[CachedBuild], None]) -> CachedBuild:
        """Return the build for `key`. On a cache miss, one process calls `populate` while the others wait for it."""
        build = CachedBuild(self.directory / "programs" / key)
        if build.is_complete:
            return build
        with self._lock_build(key):
            if not build.is_complete:
                self._delete_build_directories(key)
                # The name is unique, because a compiler that a killed process started may still be writing.
                partial_build = CachedBuild(build.directory.with_name(f"{key}.partial-{uuid.uuid4().hex[:8]}"))
                partial_build.directory.mkdir(parents=True)
                try:
                    populate(partial_build)
                    partial_build.directory.rename(build.directory)
                finally:
                    shutil.rmtree(partial_build.directory, ignore_errors=True)
        return build

    def list_builds(self) -> list[CachedBuild]:
        """Return the complete builds, newest first."""
        builds = [CachedBuild(path) for path in self._list_entries("programs") if not path.suffix]
        return sorted(
            (build for build in builds if build.is_complete), key=lambda build: -build.manifest_path.stat().st_mtime
        )

    def read_check_result(self, key: str) -> dict[str, str] | None:
        """Return the self-check result stored for the toolchain `key`, or None if it is missing or unreadable."""
        try:
            return json.loads((self.directory / "checks" / key).read_bytes())
        except OSError, ValueError:
            return None

    def write_check_result(self, key: str, result: dict[str, str] | None) -> None:
        """Store the self-check `result` for the toolchain `key`, or delete the stored one if `result` is None.

        Write errors are ignored: without a stored result, the check runs again on the next use.
        """
        path = self.directory / "checks" / key
        with suppress(OSError, FrmstanError):
            if result is None:
                path.unlink()
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(result), encoding="utf-8")

    def remove_build(self, key: str) -> None:
        """Remove the build for `key`, after waiting for any process that is compiling it."""
        with self._lock_build(key):
            self._delete_build_directories(key)

    def clear(self) -> None:
        """Remove every build and self-check result, after waiting for compilations in progress."""
        for key in {path.stem for path in self._list_entries("programs")}:
            self.remove_build(key)
        for path in self._list_entries("checks"):
            self.write_check_result(path.name, None)

    def _list_entries(self, subdirectory: str) -> list[Path]:
        """Return the paths in `subdirectory` that are named like cache entries."""
        return [path for path in (self.directory / subdirectory).glob("*") if _ENTRY_NAME.fullmatch(path.name)]

    def _delete_build_directories(self, key: str) -> None:
        """Delete the complete and partial builds for `key`. The caller must hold its lock."""
        for path in self._list_entries("programs"):
            if path.stem == key:
                shutil.rmtree(path)

    @contextmanager
    def _lock_build(self, key: str) -> Iterator[None]:
        """Hold the inter-process lock for `key`, and convert file system errors to `FrmstanError`."""
        from filelock import FileLock  # a cache hit needs no lock, and the import is slow

        try:
            (self.directory / "locks").mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / "locks" / key):
                yield
        except OSError as error:
            if error.errno is None:  # not from a system call: for example, a signal handler's TimeoutError
                raise
            raise FrmstanError(
                f"Cannot write to the cache directory '{self.directory}': {error}. "
                "Set FRMSTAN_CACHE_DIR to another directory."
            ) from error
