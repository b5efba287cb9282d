"""Discovery of CmdStan installations."""

from support.cmdstan_stub import make_cmdstan_stub

from frmstan.engines.cmdstan.toolchain import INSTALL_MARKER_FILE, find_toolchains, require_toolchains
from frmstan.settings import load_settings


def test_find_toolchains_several_installations_orders_by_preference(isolated_home, monkeypatch):
    monkeypatch.setenv("CMDSTAN", str(make_cmdstan_stub(isolated_home / "explicit", "2.37.0")))
    monkeypatch.setenv("CONDA_PREFIX", str(make_cmdstan_stub(isolated_home / "env/bin/cmdstan", "2.38.0").parents[1]))
    for version in ("2.39.0", "2.100.0"):
        make_cmdstan_stub(isolated_home / f".cmdstan/cmdstan-{version}", version)
        make_cmdstan_stub(isolated_home / f".frmstan/cmdstan-{version}/bin/cmdstan", version)
    (isolated_home / ".frmstan/cmdstan-2.39.0" / INSTALL_MARKER_FILE).touch()
    assert [(toolchain.origin, toolchain.version) for toolchain in find_toolchains(load_settings())] == [
        ("CMDSTAN", "2.37.0"),
        ("conda", "2.38.0"),
        ("frmstan", "2.39.0"),
        ("~/.cmdstan", "2.100.0"),
        ("~/.cmdstan", "2.39.0"),
    ]
    assert require_toolchains(load_settings(cmdstan=">2.37,<2.39"))[0].origin == "conda"
