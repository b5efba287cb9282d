"""Installation of CmdStan from conda-forge, with its own compiler and make."""

import asyncio
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import rattler
from filelock import FileLock

from frmstan.engines import progress
from frmstan.engines.cmdstan.compiler import is_make_safe_path
from frmstan.engines.cmdstan.macos_sdk import find_macos_sdk
from frmstan.engines.cmdstan.subprocesses import ProcessError, run_command
from frmstan.engines.cmdstan.toolchain import (
    INSTALL_MARKER_FILE,
    MIN_CMDSTAN_VERSION,
    Toolchain,
    find_managed_toolchains,
    get_conda_cmdstan_home,
    load_toolchain,
    validate_version_pin,
)
from frmstan.engines.errors import format_output_tail
from frmstan.errors import FrmstanError
from frmstan.settings import Settings, VersionPin


def install_cmdstan(settings: Settings) -> Toolchain:
    """Install and return the newest CmdStan that satisfies the pin in `settings`, or reuse a managed one that does."""
    pin, install_directory = settings.cmdstan_pin, settings.install_dir.resolve()
    if pin:
        validate_version_pin(pin)
    if not is_make_safe_path(install_directory):
        raise FrmstanError(
            f"CmdStan's makefiles cannot work in '{install_directory}'. "
            "Set FRMSTAN_INSTALL_DIR to a directory whose path has no spaces or special characters."
        )
    try:
        install_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(install_directory / "install.lock"):
            for toolchain in find_managed_toolchains(settings):
                if pin is None or pin.is_satisfied_by(toolchain.version):
                    return toolchain
            if sys.platform == "darwin":
                find_macos_sdk()  # fail before the download
            with progress.show_spinner("Looking for CmdStan on conda-forge", enabled=True):
                version, records = _resolve_packages(pin)
            return _install_toolchain(version, records, install_directory / f"cmdstan-{version}")
    except OSError as error:
        raise FrmstanError(
            f"Cannot install CmdStan in '{install_directory}': {error}. Set FRMSTAN_INSTALL_DIR to another directory."
        ) from error


def _resolve_packages(pin: VersionPin | None) -> tuple[str, list[Any]]:
    """Return the newest CmdStan version that satisfies `pin`, and the records of the conda packages to install."""
    # conda's version syntax is pip's, except that "==2.39.*" is written without the operator.
    specifiers = [re.sub(r"^==(?=.*\*)", "", str(specifier)) for specifier in (pin.specifier_set if pin else ())]
    version_spec = ",".join([f">={MIN_CMDSTAN_VERSION}", *specifiers])
    try:
        solve_coroutine = rattler.solve(
            ["conda-forge"], [f"cmdstan {version_spec}"], virtual_packages=rattler.VirtualPackage.detect()
        )
        records = asyncio.run(solve_coroutine)
    except Exception as error:  # rattler's errors share no base class
        requested_version = pin.text if pin else f"{MIN_CMDSTAN_VERSION} or later"
        raise FrmstanError(
            f"Cannot get CmdStan {requested_version} from conda-forge:\n{format_output_tail(str(error))}\n"
            "Check the version and the network connection."
        ) from error
    return next(str(record.version) for record in records if record.name.normalized == "cmdstan"), records


def _install_toolchain(version: str, records: list[Any], prefix: Path) -> Toolchain:
    """Install CmdStan `version` from the package `records` into `prefix`. Delete `prefix` on failure."""
    # Conda packages embed their path, so they are installed in place. Discovery ignores `prefix` until it has a marker.
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        with progress.show_spinner(f"Installing CmdStan {version} and its compiler", enabled=True):
            _install_packages(records, prefix)
        toolchain = load_toolchain(get_conda_cmdstan_home(prefix), "frmstan")
        if toolchain is None:
            raise FrmstanError(
                f"conda-forge's CmdStan {version} has an unrecognized directory layout. Install another version."
            )
        with progress.show_spinner("Precompiling Stan's headers, which speeds up later compilations", enabled=True):
            _precompile_headers(toolchain)
        (prefix / INSTALL_MARKER_FILE).touch()
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    # Return a new instance, because cached properties depend on the marker file.
    return Toolchain(toolchain.home, toolchain.version, toolchain.origin)


def _install_packages(records: list[Any], prefix: Path) -> None:
    """Download the conda packages in `records` and install them into `prefix`."""
    try:
        asyncio.run(rattler.install(records, target_prefix=prefix, show_progress=False))
    except Exception as error:
        raise FrmstanError(
            f"Installing CmdStan failed:\n{format_output_tail(str(error))}\nCheck the network and the free disk space."
        ) from error


def _precompile_headers(toolchain: Toolchain) -> None:
    """Build the precompiled model header of `toolchain`."""
    variables = {**toolchain.make_variables, "PRECOMPILED_HEADERS": "true"}
    environment = toolchain.build_environment
    make_command = [environment["MAKE"], "-s", *(f"{name}={value}" for name, value in variables.items())]
    try:
        output = run_command([*make_command, "print-PRECOMPILED_MODEL_HEADER"], toolchain.home, environment)
        header_target = output.split()[-1]
        run_command([*make_command, header_target], toolchain.home, environment)
    except ProcessError as error:
        raise FrmstanError(
            f"The new CmdStan cannot compile:\n{format_output_tail(str(error))}\nCheck the free memory and disk space."
        ) from error
