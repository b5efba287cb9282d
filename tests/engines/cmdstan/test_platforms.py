"""The CmdStan engine with the directory layouts and behavior of Windows and macOS simulated."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from support.cmdstan_stub import MAKE_SCRIPT, make_cmdstan_stub, write_script

from frmstan.cli import main
from frmstan.engines.cache import EngineCache
from frmstan.engines.cmdstan import compiler, install, subprocesses, toolchain
from frmstan.engines.cmdstan.stan_csv import read_stan_csv
from frmstan.engines.errors import BuildError
from frmstan.settings import load_settings

NON_ASCII_PROGRAM = "// größe ~ 体重"
WINDOWS_OS = SimpleNamespace(**vars(os) | {"name": "nt"})


def compile_into_cache(selected_toolchain, cache_directory, program="a program"):
    def populate_build(build):
        compiler.compile_program(program, selected_toolchain, build)

    return EngineCache(cache_directory).get_or_create_build("0" * 32, populate_build)


@pytest.fixture
def macos_toolchain(isolated_home, monkeypatch):
    """Return a conda toolchain in the macOS layout. Its make logs SDKROOT, and `bin` is first on PATH."""
    for module in (toolchain, install):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin", prefix=sys.prefix))
    monkeypatch.delenv("SDKROOT", raising=False)
    monkeypatch.setenv("PATH", str(isolated_home / "env/bin"), prepend=os.pathsep)
    cmdstan_directory = make_cmdstan_stub(isolated_home / "env/bin/cmdstan", "2.39.0")
    (isolated_home / "env/conda-meta").mkdir()
    write_script(cmdstan_directory.parent / "arm64-apple-darwin20.0.0-clang++", "")
    write_script(cmdstan_directory.parent / "make", MAKE_SCRIPT + 'echo "$SDKROOT" >> sdk.log\n')
    return toolchain.load_toolchain(cmdstan_directory, "conda")


def test_build_environment_on_macos_keeps_user_sdkroot(macos_toolchain, monkeypatch):
    monkeypatch.setenv("SDKROOT", "/custom.sdk")
    assert macos_toolchain.build_environment["SDKROOT"] == "/custom.sdk"


@pytest.mark.slow
def test_make_on_macos_receives_sdkroot_from_xcrun(macos_toolchain, isolated_home, monkeypatch):
    expected, environments = "/SDKs/My MacOSX.sdk", []
    write_script(isolated_home / "env/bin/xcrun", "#!/bin/sh\necho 'xcrun: warning' >&2\necho '/SDKs/My MacOSX.sdk'\n")
    compile_into_cache(macos_toolchain, isolated_home / "cache")
    monkeypatch.setattr(install, "run_command", lambda _, __, environment: environments.append(environment) or "header")
    install._precompile_headers(macos_toolchain)
    assert (macos_toolchain.home / "sdk.log").read_text().splitlines() == [expected]
    assert [environment["SDKROOT"] for environment in environments] == [expected] * 2


def test_macos_without_sdk_raises_before_download_or_compile(macos_toolchain, isolated_home, monkeypatch):
    write_script(isolated_home / "env/bin/xcrun", "#!/bin/sh\necho 'invalid active developer path' >&2\nexit 1\n")
    monkeypatch.delattr(install, "_resolve_packages")
    assert macos_toolchain.fingerprint  # a cache hit needs no SDK
    with pytest.raises(BuildError, match="xcode-select --install"):
        install.install_cmdstan(load_settings())
    with pytest.raises(BuildError, match="xcode-select --install"):
        compile_into_cache(macos_toolchain, isolated_home / "cache")


@pytest.mark.slow
def test_toolchain_in_windows_layout_finds_make_compiler_and_libraries(isolated_home, monkeypatch):
    for name, value in {"_WINDOWS": True, "_EXE": ".exe", "_CONDA_BIN": Path("Library/bin")}.items():
        monkeypatch.setattr(toolchain, name, value)
    library_directory = isolated_home / "env/Library"
    cmdstan_directory = make_cmdstan_stub(library_directory / "bin/cmdstan", "2.39.0")
    (cmdstan_directory / "bin/stanc").rename(cmdstan_directory / "bin/stanc.exe")
    (isolated_home / "env/conda-meta").mkdir()
    (library_directory / "usr/bin").mkdir(parents=True)
    make = write_script(library_directory / "usr/bin/make.exe", MAKE_SCRIPT + 'mv "$target" "$target.exe"\n')
    cxx = write_script(library_directory / "bin/x86_64-w64-mingw32-g++.exe", "")
    monkeypatch.setenv("CONDA_PREFIX", str(isolated_home / "env"))
    monkeypatch.setattr(compiler, "os", WINDOWS_OS)

    [windows_toolchain] = toolchain.find_toolchains(load_settings())
    environment = windows_toolchain.build_environment
    assert (environment["MAKE"], environment["CXX"]) == (make.as_posix(), cxx.as_posix())
    expected_directories = [
        cmdstan_directory / "stan/lib/stan_math/lib/tbb",
        library_directory / "bin",
        library_directory / "usr/bin",
    ]
    assert environment["PATH"].split(os.pathsep)[:3] == list(map(str, expected_directories))
    assert compile_into_cache(windows_toolchain, isolated_home / "cache").is_complete


@pytest.mark.slow
def test_non_ascii_program_outside_utf8_locale_compiles_and_is_listed(stub_directory, isolated_home, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    build = compile_into_cache(
        toolchain.load_toolchain(stub_directory, "CMDSTAN"), isolated_home / "cache", NON_ASCII_PROGRAM
    )
    assert build.source_path.read_bytes() == NON_ASCII_PROGRAM.encode()
    result = CliRunner(charset="cp1252").invoke(main, ["cache", "list"])
    assert result.stdout_bytes.decode().endswith("größe ~ 体重\n")


def test_read_stan_csv_with_crlf_line_endings_returns_same_values(tmp_path):
    (path := tmp_path / "draws.csv").write_bytes(b"# settings\r\na,b\r\n# adaptation\r\n1,2.5\r\n3,-inf\r\n# \r\n")
    names, table = read_stan_csv(path, 2)
    assert names == ["a", "b"]
    np.testing.assert_array_equal(table, [[1, 2.5], [3, -np.inf]])


def test_kill_process_group_on_windows_calls_taskkill_on_process_tree(monkeypatch):
    commands = []
    monkeypatch.setattr(subprocesses, "os", SimpleNamespace(name="nt"))  # Windows has no killpg
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
    subprocesses._kill_process_group(SimpleNamespace(pid=123))
    assert commands == [["taskkill", "/F", "/T", "/PID", "123"]]
