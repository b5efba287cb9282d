"""The `cmdstan`, `cache` and `doctor` commands, with a stub of conda-forge."""

import pytest
from click.testing import CliRunner
from support.cmdstan_stub import make_cmdstan_stub
from support.conda_stub import patch_conda_channel

from frmstan.cli.toolchain import cache, cmdstan, doctor
from frmstan.errors import FrmstanError


def invoke_command(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


@pytest.mark.slow
def test_toolchain_commands_after_install_report_installation_and_cache(isolated_home, monkeypatch):
    channel = patch_conda_channel(monkeypatch)
    directory = isolated_home / ".frmstan/cmdstan-2.38.1/bin/cmdstan"
    make_cmdstan_stub(directory, "2.38.1")  # no completion marker, as after a killed installation
    assert invoke_command(cmdstan, "list").stdout == ""
    for _ in range(2):
        assert invoke_command(cmdstan, "install", "2.38").stdout == f"{directory}\n"
    assert len(channel.requested_specs) == 1
    assert invoke_command(cmdstan, "list").stdout == f"2.38.1\tfrmstan\t{directory}\n"
    assert invoke_command(cmdstan, "path").stdout == f"{directory}\n"
    with pytest.raises(FrmstanError, match=r"2\.39\.0 is pinned"):
        invoke_command(cmdstan, "path", "2.39.0")
    assert "sampling uses: cmdstan 2.38.1" in invoke_command(doctor).stdout

    (user_file := isolated_home / "cache/programs/thesis.stan").touch()
    assert "self-check" in invoke_command(cache, "list").stdout
    invoke_command(cache, "clear")
    assert [*isolated_home.glob("cache/programs/*"), *isolated_home.glob("cache/checks/*")] == [user_file]


def test_install_command_directory_with_space_raises(isolated_home, monkeypatch):
    patch_conda_channel(monkeypatch)
    monkeypatch.setenv("FRMSTAN_INSTALL_DIR", str(isolated_home / "my tools"))
    with pytest.raises(FrmstanError, match="FRMSTAN_INSTALL_DIR"):
        invoke_command(cmdstan, "install")


@pytest.mark.parametrize("command", [cmdstan, *cmdstan.commands.values(), cache, *cache.commands.values(), doctor])
def test_help_of_each_toolchain_command_has_example(command):
    assert "Example:" in invoke_command(command, "--help").stdout
