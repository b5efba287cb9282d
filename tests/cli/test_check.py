"""The `check` command."""

from support.model_file import FORMULA, MODEL_TOML


def test_check_reports_drift_and_update_rewrites_program(run_cli, model_path):
    program_path = model_path.with_suffix(".stan")
    assert "(missing)" in run_cli("check", exit_code=3).stdout
    assert not program_path.exists()
    run_cli("check", "--update")
    assert program_path.read_text() == run_cli("stancode", FORMULA, "sleep.csv").stdout
    program_path.write_bytes(program_path.read_bytes().replace(b"\n", b"\r\n"))
    assert run_cli("check").stdout == ""

    model_path.write_text(MODEL_TOML + 'prior = "prior(normal(0, 12.5), class = b)"')
    diff = run_cli("check", str(model_path), exit_code=3).stdout
    added_lines = [line for line in diff.splitlines() if line.startswith("+")]
    assert any("12.5" in line for line in added_lines)
    run_cli("check", "--update", "models")
    run_cli("check")


def test_check_invalid_model_keeps_its_program_and_updates_others(run_cli, model_path):
    model_path.with_name("bad.toml").write_text(MODEL_TOML.replace("Days", "Dayz"))
    model_path.with_name("bad.stan").write_text("old")
    assert "bad.toml" in run_cli("check", "--update", exit_code=1).stderr
    assert model_path.with_name("bad.stan").read_text() == "old"
    run_cli("check", str(model_path))


def test_check_uses_model_directories_and_cmdstan_pin_from_settings(
    run_cli, project_directory, model_path, monkeypatch
):
    model_path.parent.rename(project_directory / "analysis")
    assert "[tool.frmstan]" in run_cli("check", exit_code=1).stderr  # finding no model file is an error
    (project_directory / "pyproject.toml").write_text('[tool.frmstan]\nmodels = ["analysis"]\n')
    monkeypatch.chdir(project_directory / "analysis")
    run_cli("check", "--update")
    assert "1 unchanged" in run_cli("check").stderr
    monkeypatch.setenv("FRMSTAN_CMDSTAN", "2.99.0")
    assert "frmstan cmdstan install" in run_cli("check", exit_code=1).stderr
