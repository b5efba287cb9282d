"""The command line under simulated Windows and macOS behavior."""

import errno
import ntpath
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from frmstan import file_utils
from frmstan.cli import output
from frmstan.cli.error_handling import ErrorHandlingGroup
from frmstan.errors import FrmstanError


@pytest.mark.parametrize("argument", ["~0", "~ (1 | g)", "y ~ a*b", "*", "y ~ x %PATH% z"])
def test_command_group_on_windows_passes_arguments_unexpanded(project_directory, monkeypatch, argument):
    group = ErrorHandlingGroup(
        commands=[click.Command("echo", params=[click.Argument(["text"])], callback=lambda text: text)]
    )
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(os.path, "expanduser", ntpath.expanduser)
    monkeypatch.setattr(os.path, "expandvars", ntpath.expandvars)
    monkeypatch.setenv("USERPROFILE", r"C:\Users\ann")
    monkeypatch.setenv("USERNAME", "ann")
    monkeypatch.setattr(sys, "argv", ["frmstan", "echo", argument])
    assert group(standalone_mode=False) == argument


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_validate_output_paths_on_case_insensitive_platform_rejects_aliases(project_directory, monkeypatch, platform):
    monkeypatch.setattr(output, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(FrmstanError, match="it is an input"):
        output.validate_output_paths([Path("sleep.csv")], table_paths=[Path("Sleep.CSV")])
    with pytest.raises(FrmstanError, match="it is another output"):
        output.validate_output_paths([], table_paths=[Path("caf\u00e9.csv"), Path("cafe\u0301.csv")])


def test_write_text_to_closed_pipe_on_windows_raises_broken_pipe_error(monkeypatch):
    def raise_einval(_):
        raise OSError(errno.EINVAL, "Invalid argument")

    stdout = SimpleNamespace(buffer=SimpleNamespace(write=raise_einval))
    monkeypatch.setattr(output, "sys", SimpleNamespace(platform="win32", stdout=stdout))
    with pytest.raises(BrokenPipeError):
        output.write_text("text")


def test_write_text_to_open_file_on_windows_keeps_it_and_names_remedy(tmp_path, monkeypatch):
    def deny_replace(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    (path := tmp_path / "summary.csv").write_bytes(b"old")
    monkeypatch.setattr(file_utils, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "replace", deny_replace)
    with pytest.raises(FrmstanError, match="Close any program that has it open"):
        output.write_text("new", path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"old"}


@pytest.mark.parametrize(
    ("command", "option"), [("stancode", "-o"), ("sample", "-o"), ("sample", "--draws-file"), ("mle", "--summary-file")]
)
def test_command_with_read_only_output_exits_before_building_model(
    run_cli, project_directory, monkeypatch, command, option
):
    (path := project_directory / "published.csv").touch(0o444)
    monkeypatch.delattr("frmstan.cli.model_file.ModelConfig.build_model")
    assert "read-only" in run_cli(command, "Reaction ~ Days", "sleep.csv", option, path.name, exit_code=1).stderr
