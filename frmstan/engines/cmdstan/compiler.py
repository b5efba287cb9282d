"""Compilation of a Stan program to an executable with CmdStan."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from frmstan.engines.cache import CachedBuild, compute_cache_key
from frmstan.engines.cmdstan.subprocesses import ProcessError, run_command
from frmstan.engines.cmdstan.toolchain import Toolchain
from frmstan.engines.errors import BuildError, format_output_tail, make_stanc_error

# --O1 lays out matrices for faster gradients, but for a few programs it yields C++ that does not compile.
_STANC_LEVELS = ("O1", "O0")
# A threaded build would need separate precompiled headers: another gigabyte, which concurrent builds might both write.
_THREADING_VARIABLES = {"STAN_THREADS": "true", "PRECOMPILED_HEADERS": "false"}

# cmdstanpy takes its toolchain from os.environ and changes the working directory, so it runs in a subprocess.
_COMPILE_SCRIPT = """
import json, sys, cmdstanpy
try:
    with cmdstanpy.disable_logging():
        cmdstanpy.compile_stan_file("model.stan", **json.loads(sys.argv[1]))
except ValueError as error:
    sys.exit(str(error))
"""


def compute_build_key(program: str, toolchain: Toolchain, is_threaded: bool = False) -> str:
    """Return the cache key of the executable that `toolchain` builds from `program`, with threads if `is_threaded`."""
    threading_options = [_THREADING_VARIABLES] if is_threaded else []
    return compute_cache_key(program, _STANC_LEVELS, toolchain.fingerprint, *threading_options)


def is_make_safe_path(path: Path) -> bool:
    """Return whether both make and the shell accept `path` without quoting."""
    return re.fullmatch(r"(\w:)?[\w./+@-]+", path.as_posix()) is not None


def query_stanc_version(toolchain: Toolchain) -> str:
    """Run the stanc of `toolchain` and return its version. Raise `BuildError` if it cannot run."""
    try:
        output = run_command([toolchain.stanc_path, "--version"], toolchain.home, toolchain.environment)
    except ProcessError as error:
        raise _make_build_error(toolchain, str(error)) from error
    return output.split()[1].removeprefix("v")  # "stanc3 v2.39.0 (Unix)"


def compile_program(program: str, toolchain: Toolchain, build: CachedBuild, is_threaded: bool = False) -> None:
    """Compile `program` with `toolchain` into the empty directory of `build`, with threads if `is_threaded`."""
    build.source_path.write_bytes(program.encode())
    try:
        run_command([toolchain.stanc_path, "--info", build.source_path.name], build.directory, toolchain.environment)
    except ProcessError as error:
        raise make_stanc_error(str(error)) from error

    # make fails on a path such as "my models", which the cache directory and the temporary directory may both have.
    parent = None if is_make_safe_path(Path(tempfile.gettempdir()).resolve()) or os.name == "nt" else "/tmp"
    with tempfile.TemporaryDirectory(prefix="frmstan-", dir=parent, ignore_cleanup_errors=True) as directory_name:
        directory = Path(directory_name)
        shutil.copy(build.source_path, directory)
        make_variables = toolchain.make_variables | (_THREADING_VARIABLES if is_threaded else {})
        stanc_level = _run_make(toolchain, directory, make_variables)
        shutil.move(directory / ("model.exe" if os.name == "nt" else "model"), build.executable_path)
    metadata = {"cmdstan": toolchain.version, "stanc_level": stanc_level}
    build.manifest_path.write_text(json.dumps(metadata), encoding="utf-8")


def _run_make(toolchain: Toolchain, directory: Path, make_variables: dict[str, str]) -> str:
    """Compile model.stan in `directory` with `make_variables`, and return the stanc optimization level that worked."""
    # With this TMPDIR, the temporary files of a killed compiler are deleted along with `directory`.
    environment = {**toolchain.build_environment, "TMPDIR": str(directory)}
    for stanc_level in _STANC_LEVELS:
        options = json.dumps({"stanc_options": {stanc_level: True}, "cpp_options": make_variables})
        try:
            # Without UTF-8 mode, cmdstanpy decodes the program in the locale's encoding.
            run_command([sys.executable, "-X", "utf8", "-c", _COMPILE_SCRIPT, options], directory, environment)
        except ProcessError as error:
            output = str(error)
            # Retry only after an error in the generated C++. Retrying a build that the system killed would cache a
            # slower executable permanently.
            if not re.search(r"model\.hpp:\d+|Internal compiler error", output):
                break
        else:
            return stanc_level
    raise _make_build_error(toolchain, output)


def _make_build_error(toolchain: Toolchain, output: str) -> BuildError:
    """Return the error for a failed build with `toolchain`, quoting the error lines of `output`."""
    error_lines = [line for line in output.splitlines() if re.search(r"error\b|\*\*\*|not found|No such file", line)]
    return BuildError(
        f"{toolchain} could not compile:\n{format_output_tail(os.linesep.join(error_lines) or output)}\n"
        "Run `frmstan cmdstan install` to install CmdStan with its own compiler, "
        "or use backend='stanli', which needs no compiler."
    )
