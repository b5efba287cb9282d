"""Snapshot tests of generated Stan. After an intended change, run `frmstan check --update golden_stan`."""

import subprocess
from pathlib import Path

import pytest

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "golden_stan"
MODEL_NAMES = sorted({path.stem for path in GOLDEN_DIRECTORY.iterdir() if path.suffix in (".toml", ".stan")})


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_golden_program_matches_generated_program(run_cli, name):
    assert "1 unchanged" in run_cli("check", str(GOLDEN_DIRECTORY / f"{name}.toml")).stderr


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_golden_program_parses_with_oldest_stanc(oldest_stanc, tmp_path, name):
    command = [oldest_stanc, GOLDEN_DIRECTORY / f"{name}.stan", f"--o={tmp_path / 'model.hpp'}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
