"""Shared fixtures. Tests use the embedded engine and a temporary cache, whatever CmdStan is installed or pinned.

A test that needs CmdStan has the marker `cmdstan`, or depends on the fixture `installed_cmdstans`. It is skipped if no
CmdStan is installed, or fails if FRMSTAN_TEST_REQUIRE_CMDSTAN=1.
"""

import os
import signal
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test workers already use every core

import pytest
from packaging.version import Version
from support.cmdstan_stub import MAKE_SCRIPT, make_cmdstan_stub, write_script

import frmstan as fs
from frmstan.engines import select_engine
from frmstan.engines.cmdstan.toolchain import find_toolchains
from frmstan.settings import load_settings


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and the subprocesses that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if "installed_cmdstans" in item.fixturenames:
            item.add_marker("cmdstan")


@pytest.fixture(scope="session", autouse=True)
def _isolated_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FRMSTAN_BACKEND", "stanli")
        patch.setenv("FRMSTAN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FRMSTAN_CMDSTAN", raising=False)
        yield


@pytest.fixture(autouse=True)
def _cmdstan_marker(request):
    if request.node.get_closest_marker("cmdstan"):
        request.getfixturevalue("installed_cmdstans")


@pytest.fixture(scope="session")
def installed_cmdstans(_isolated_settings):
    """The supported toolchains that are installed, oldest first."""
    toolchains = [toolchain for toolchain in find_toolchains(load_settings()) if toolchain.is_supported]
    if not toolchains:
        fail_or_skip = pytest.fail if os.environ.get("FRMSTAN_TEST_REQUIRE_CMDSTAN") == "1" else pytest.skip
        fail_or_skip("No CmdStan is installed; run `frmstan cmdstan install`.")
    return sorted(toolchains, key=lambda toolchain: Version(toolchain.version))


@pytest.fixture(scope="session")
def cmdstan_engine(installed_cmdstans):
    """The engine of the newest installed CmdStan, after its self-check."""
    return select_engine("cmdstan", installed_cmdstans[-1].version, progress=False)


@pytest.fixture(scope="session")
def oldest_stanc(installed_cmdstans):
    """The path of the oldest installed CmdStan's stanc."""
    return installed_cmdstans[0].stanc_path


@pytest.fixture(scope="session")
def sleep():
    """A varying-slopes model of the sleepstudy data set that also samples its prior."""
    data = fs.load_dataset("sleepstudy")
    return fs.Model(
        "Reaction ~ Days + (Days | Subject)", data, prior="prior(normal(0, 10), class = b)", sample_prior="yes"
    )


@pytest.fixture(scope="session")
def post(sleep):
    """The posterior of `sleep`, sampled once per session."""
    return sleep.sample(chains=2, draws=600, seed=1, progress=False)


@pytest.fixture
def isolated_home(tmp_path, monkeypatch):
    """Return a home and working directory with no CmdStan, no settings and an empty cache."""
    for variable in ("CMDSTAN", "CONDA_PREFIX", "FRMSTAN_BACKEND", "FRMSTAN_INSTALL_DIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FRMSTAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MAKE", str(write_script(tmp_path / "make", MAKE_SCRIPT)))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").touch()
    return tmp_path


@pytest.fixture
def stub_directory(isolated_home, monkeypatch):
    """Return the directory of a stub CmdStan 2.39.0, which is the only installation that can be found."""
    directory = make_cmdstan_stub(isolated_home / "stub", "2.39.0")
    monkeypatch.setenv("CMDSTAN", str(directory))
    return directory
