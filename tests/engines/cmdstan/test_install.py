"""Installation of CmdStan from a stub of conda-forge."""

import pytest
import rattler
from support.conda_stub import patch_conda_channel

from frmstan.engines.cmdstan.install import install_cmdstan
from frmstan.errors import FrmstanError
from frmstan.settings import load_settings


@pytest.mark.parametrize("pin", ["2.38", "2.38.1", "==2.38.*", ">=2.38, <2.40", "~=2.38.0", "!=2.39.*"])
def test_install_cmdstan_with_pin_requests_equivalent_conda_spec(isolated_home, monkeypatch, pin):
    channel = patch_conda_channel(monkeypatch)
    settings = load_settings(cmdstan=pin)
    install_cmdstan(settings)
    conda_spec = rattler.VersionSpec(channel.requested_specs[0].removeprefix("cmdstan "))
    for version in ("2.37.0", "2.38.0", "2.38.1", "2.39.0", "2.39.1", "2.40.0"):
        assert conda_spec.matches(rattler.Version(version)) == settings.cmdstan_pin.is_satisfied_by(version)


@pytest.mark.parametrize(
    ("install_error", "expected_error"), [(KeyboardInterrupt, KeyboardInterrupt), (RuntimeError, FrmstanError)]
)
def test_install_cmdstan_interrupted_removes_directory(isolated_home, monkeypatch, install_error, expected_error):
    patch_conda_channel(monkeypatch).install_error = install_error
    with pytest.raises(expected_error):
        install_cmdstan(load_settings())
    assert list(isolated_home.glob(".frmstan/cmdstan-*")) == []
