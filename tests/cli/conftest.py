import shutil

import pytest
from click.testing import CliRunner
from support.model_file import MODEL_TOML

from frmstan.cli import main
from frmstan.datasets import get_dataset_path


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """Return the working directory, which contains sleep.csv and an empty pyproject.toml."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").touch()
    shutil.copy(get_dataset_path("sleepstudy"), tmp_path / "sleep.csv")
    return tmp_path


@pytest.fixture
def run_cli(project_directory):
    """Return a function that runs a command and asserts its exit code. An unhandled exception fails the test."""

    def invoke(*arguments, exit_code=0, stdin=None):
        result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke


@pytest.fixture
def model_path(project_directory):
    """Return the path of a model file in models/ that reads sleep.csv."""
    (project_directory / "models").mkdir()
    (path := project_directory / "models/sleep.toml").write_text(MODEL_TOML)
    return path
