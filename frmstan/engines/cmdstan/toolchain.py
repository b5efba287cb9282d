"""Discovery of CmdStan installations, and the environment in which each one compiles and runs."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from frmstan.engines.cache import compute_cache_key, get_file_signature
from frmstan.engines.cmdstan.macos_sdk import find_macos_sdk
from frmstan.errors import FrmstanError, print_notice
from frmstan.settings import Settings, VersionPin

MIN_CMDSTAN_VERSION = "2.37.0"  # the oldest version that cmdstanpy supports
INSTALL_MARKER_FILE = "frmstan-installed"  # written last, so that discovery ignores an incomplete installation

_WINDOWS = os.name == "nt"
_EXE = ".exe" if _WINDOWS else ""
_CONDA_BIN = Path("Library/bin" if _WINDOWS else "bin")
_BUILD_VARIABLE = re.compile(r"(CXX|CPP|LD|TBB)(FLAGS|LIBS)?(_(?!LIBRARY_PATH).*)?|STAN.*|O|PRECOMPILED_HEADERS")


@dataclass(frozen=True)
class Toolchain:
    """A CmdStan installation in the directory `home`. `origin` names the search location where it was found."""

    home: Path
    version: str
    origin: str

    def __str__(self) -> str:
        return f"CmdStan {self.version} at '{self.home}'"

    @property
    def stanc_path(self) -> Path:
        return self.home / "bin" / f"stanc{_EXE}"

    @property
    def is_supported(self) -> bool:
        return Version(self.version) >= Version(MIN_CMDSTAN_VERSION)

    @cached_property
    def _conda_prefix(self) -> Path | None:
        """The conda environment that contains this installation, if any."""
        prefix = self.home.joinpath(*[".."] * (len(_CONDA_BIN.parts) + 1)).resolve()
        return prefix if (prefix / "conda-meta").is_dir() else None

    @cached_property
    def _conda_compiler(self) -> Path | None:
        """The C++ compiler of this installation's conda environment, if any."""
        if self._conda_prefix is None:
            return None
        # The "c++" link is unsuitable, because the makefiles distinguish GCC from Clang by the executable's name.
        conda_bin = self.home.parent
        return next((path for name in ("clang++", "g++") for path in sorted(conda_bin.glob(f"*-{name}{_EXE}"))), None)

    @cached_property
    def make_variables(self) -> dict[str, str]:
        """The variables for make's command line, where they override make/local."""
        if self._conda_prefix is None or self._conda_compiler is None:
            return {}
        # An empty STAN_TARGETS skips make's scan for changed headers, which never change in a conda package.
        variables = {"STAN_TARGETS": "", "CXXFLAGS": "-DNDEBUG"}
        if (self._conda_prefix / INSTALL_MARKER_FILE).exists():
            variables["PRECOMPILED_HEADERS"] = "true"
        return variables

    @cached_property
    def environment(self) -> dict[str, str]:
        """The environment for this toolchain's child processes."""
        environment = {**os.environ, "CMDSTAN": str(self.home)}
        environment.pop("MAKEFLAGS", None)  # inherited if make started this Python process
        search_directories = [self.home / "stan/lib/stan_math/lib/tbb"]
        if self._conda_compiler:
            # Drop the flags that `conda activate` sets, so that activation does not change the build.
            environment = {name: value for name, value in environment.items() if not _BUILD_VARIABLE.fullmatch(name)}
            conda_bin = self.home.parent
            # On Windows, make is an MSYS2 package, as are the shell and the utilities that the makefiles call.
            make_directory = conda_bin.parent / "usr" / "bin" if _WINDOWS else conda_bin
            make = make_directory / f"make{_EXE}"
            search_directories += [conda_bin, make_directory]
            environment["CXX"] = self._conda_compiler.as_posix()
            environment["MAKE"] = make.as_posix() if make.is_file() else environment.get("MAKE", "make")
        if _WINDOWS:  # Windows has no rpath, and finds shared libraries through PATH
            environment["PATH"] = os.pathsep.join([*map(str, search_directories), environment.get("PATH", "")])
        return environment

    @cached_property
    def build_environment(self) -> dict[str, str]:
        """The environment for make. It is separate from `environment` because on macOS it costs a subprocess."""
        if self._conda_compiler and sys.platform == "darwin":
            return self.environment | {"SDKROOT": find_macos_sdk()}
        return self.environment

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tools and settings that affect a build. Every fit needs it, so it starts no subprocess."""
        local_path = self.home / "make" / "local"
        local_settings = local_path.read_text(encoding="utf-8", errors="replace") if local_path.is_file() else ""
        variables = {name: value for name, value in self.environment.items() if _BUILD_VARIABLE.fullmatch(name)}
        compilers = [
            *re.findall(r"^\s*CXX\s*[:?]?=\s*(\S+)", local_settings, re.MULTILINE),
            *variables.get("CXX", "clang++" if sys.platform == "darwin" else "g++").split(),
        ]
        tools = [self.stanc_path, *map(shutil.which, [*compilers, self.environment.get("MAKE", "make")])]
        signatures = [get_file_signature(Path(tool)) for tool in tools if tool]
        return compute_cache_key(str(self), local_settings, sorted(variables.items()), self.make_variables, signatures)


def load_toolchain(home: Path, origin: str) -> Toolchain | None:
    """Return the toolchain in `home`, labeled with `origin`, or None if `home` contains no built CmdStan."""
    try:
        makefile = (home / "makefile").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    version_match = re.search(r"^CMDSTAN_VERSION\s*:?=\s*(\d+\.\d+\.\d+)", makefile, re.MULTILINE)
    toolchain = Toolchain(home.resolve(), version_match[1], origin) if version_match else None
    return toolchain if toolchain and toolchain.stanc_path.is_file() else None


def get_conda_cmdstan_home(prefix: Path) -> Path:
    """Return the directory in which the conda environment `prefix` would have CmdStan."""
    return prefix / _CONDA_BIN / "cmdstan"


def find_managed_toolchains(settings: Settings) -> list[Toolchain]:
    """Return the toolchains that `frmstan cmdstan install` put in `settings.install_dir`, newest first."""
    marker_paths = settings.install_dir.glob(f"cmdstan-*/{INSTALL_MARKER_FILE}")
    return _load_sorted_toolchains((get_conda_cmdstan_home(path.parent) for path in marker_paths), "frmstan")


def find_toolchains(settings: Settings) -> list[Toolchain]:
    """Return every installed CmdStan in order of preference, including those in `settings.install_dir`."""
    toolchains_by_home: dict[Path, Toolchain] = {}
    for toolchain in _iterate_candidates(settings):
        if toolchain:
            toolchains_by_home.setdefault(toolchain.home, toolchain)
    return list(toolchains_by_home.values())


def _iterate_candidates(settings: Settings) -> Iterator[Toolchain | None]:
    """Yield the toolchain, or None, for each search location in order of preference. Duplicates are possible."""
    if configured_home := os.environ.get("CMDSTAN"):
        toolchain = load_toolchain(Path(configured_home).expanduser(), "CMDSTAN")
        if toolchain is None:
            print_notice(
                f"Skipping '{configured_home}', set by the environment variable CMDSTAN: it contains no built CmdStan."
            )
        yield toolchain
    for prefix in filter(None, (os.environ.get("CONDA_PREFIX"), sys.prefix)):
        yield load_toolchain(get_conda_cmdstan_home(Path(prefix)), "conda")
    yield from find_managed_toolchains(settings)
    yield from _load_sorted_toolchains((Path.home() / ".cmdstan").glob("cmdstan-*"), "~/.cmdstan")


def _load_sorted_toolchains(homes: Iterable[Path], origin: str) -> list[Toolchain]:
    """Return the toolchains in the directories `homes`, labeled with `origin`, newest first."""
    toolchains = filter(None, (load_toolchain(home, origin) for home in homes))
    return sorted(toolchains, key=lambda toolchain: Version(toolchain.version), reverse=True)


def require_toolchains(settings: Settings) -> list[Toolchain]:
    """Return the supported toolchains that satisfy any pin in `settings`, or raise `FrmstanError` if there is none.

    This compiles nothing, and does not run the self-check.
    """
    installed, pin = find_toolchains(settings), settings.cmdstan_pin
    matches = [
        toolchain
        for toolchain in installed
        if toolchain.is_supported and (pin is None or pin.is_satisfied_by(toolchain.version))
    ]
    if matches:
        return matches
    search_result = f"found only {', '.join(map(str, installed))}" if installed else "found none"
    if pin is None:
        raise FrmstanError(
            f"frmstan needs CmdStan {MIN_CMDSTAN_VERSION} or later for this operation, but {search_result}. "
            "Run `frmstan cmdstan install`, or use backend='stanli'."
        )
    validate_version_pin(pin)
    command = f'frmstan cmdstan install "{pin.text}"'
    raise FrmstanError(f"CmdStan {pin.text} is pinned by {pin.source}, but frmstan {search_result}. Run `{command}`.")


def validate_version_pin(pin: VersionPin) -> None:
    """Raise `FrmstanError` if `pin` allows only versions older than `MIN_CMDSTAN_VERSION`."""
    min_version = Version(MIN_CMDSTAN_VERSION)
    for specifier in pin.specifier_set:
        version = Version(specifier.version.removesuffix(".*"))
        is_too_old = version <= min_version if specifier.operator == "<" else version < min_version
        if is_too_old and specifier.operator in ("<", "<=", "==") and not specifier.contains(MIN_CMDSTAN_VERSION):
            raise FrmstanError(
                f"CmdStan {pin.text} is pinned by {pin.source}, but frmstan needs {MIN_CMDSTAN_VERSION} or later. "
                "Change the pin."
            )
