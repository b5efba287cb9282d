"""Precedence and validation of settings."""

import pytest

from frmstan.errors import FrmstanError
from frmstan.settings import load_settings


def test_load_settings_prefers_arguments_then_environment_then_pyproject(isolated_home, monkeypatch):
    assert (load_settings().backend, load_settings().cmdstan_pin) == ("auto", None)
    (isolated_home / "pyproject.toml").write_text('[tool.frmstan]\nbackend = "cmdstan"\ncmdstan = "2.37.0"')
    assert load_settings().backend == "cmdstan"
    monkeypatch.setenv("FRMSTAN_BACKEND", "stanli")
    assert (load_settings().backend, load_settings().cmdstan_pin.text) == ("stanli", "2.37.0")
    monkeypatch.setenv("FRMSTAN_CMDSTAN", "2.38.0")
    assert load_settings().cmdstan_pin.source == "the environment variable FRMSTAN_CMDSTAN"
    explicit_settings = load_settings("auto", "2.39.0")
    assert (explicit_settings.backend, explicit_settings.cmdstan_pin.text) == ("auto", "2.39.0")


def test_load_settings_relative_path_resolves_from_nearest_pyproject(isolated_home, monkeypatch):
    monkeypatch.delenv("FRMSTAN_CACHE_DIR")
    (isolated_home / "pyproject.toml").write_text('[tool.frmstan]\nbackend = "cmdstan"')
    (isolated_home / "study" / "notes").mkdir(parents=True)
    (isolated_home / "study" / "pyproject.toml").write_text('[tool.frmstan]\ncache_dir = "built"')
    monkeypatch.chdir(isolated_home / "study" / "notes")
    assert (load_settings().cache_dir, load_settings().backend) == (isolated_home / "study" / "built", "auto")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('cmdstn = "2.39.0"', "Did you mean 'cmdstan'"),
        ("cmdstan = 2.40", "string in quotes"),
        ('cmdstan = "latest"', "such as '2.39.0'"),
        ('cmdstan = ","', "such as '2.39.0'"),
        ('backend = "stanly"', "Did you mean 'stanli'"),
        ("backend = ", "Cannot read settings"),
    ],
)
def test_load_settings_invalid_value_raises_with_file_name(isolated_home, line, message):
    (isolated_home / "pyproject.toml").write_text(f"[tool.frmstan]\n{line}")
    with pytest.raises(FrmstanError, match=message) as raised:
        load_settings()
    assert "pyproject.toml" in str(raised.value)


@pytest.mark.parametrize(
    ("pin", "expected_versions"),
    [("2.39.0", ["2.39.0"]), ("2.39", ["2.39.0", "2.39.1"]), (">=2.37, <2.39.1", ["2.37.0", "2.39.0"])],
)
def test_cmdstan_pin_version_or_range_accepts_matching_versions(isolated_home, pin, expected_versions):
    versions = ["2.36.0", "2.37.0", "2.39.0", "2.39.1", "2.40.0"]
    assert list(filter(load_settings(cmdstan=pin).cmdstan_pin.is_satisfied_by, versions)) == expected_versions
