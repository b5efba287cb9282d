"""Locates the macOS SDK, which holds the system headers and libraries that conda-forge's Clang lacks."""

import os
from pathlib import Path

from frmstan.engines.cmdstan.subprocesses import ProcessError, run_command
from frmstan.engines.errors import BuildError, format_output_tail


def find_macos_sdk() -> str:
    """Return the value for SDKROOT: the variable's own if it is set, otherwise the path that xcrun reports."""
    if sdk_path := os.environ.get("SDKROOT"):
        return sdk_path
    try:
        output = run_command(["xcrun", "--sdk", "macosx", "--show-sdk-path"], Path.home(), os.environ)
    except ProcessError as error:
        raise BuildError(
            f"CmdStan's compiler needs the macOS SDK, and xcrun did not find it:\n{format_output_tail(str(error))}\n"
            "Run `xcode-select --install`, or use backend='stanli', which needs no compiler."
        ) from error
    return output.strip().rpartition("\n")[2]  # warnings precede the path
