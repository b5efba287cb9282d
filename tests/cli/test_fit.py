"""The `sample`, `mle`, `summary` and `predict` commands."""

import io
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import frmstan as fs

FORMULA = "Reaction ~ Days + (1 | Subject)"
SAMPLER_OPTIONS = ("--chains", "2", "--draws", "1000", "--seed", "1")


def test_sample_summary_and_predict_commands_match_python_api(run_cli, project_directory):
    output_options = ("-o", "sleep.fit", "--draws-file", "draws.parquet", "--summary-file", "summary.tsv")
    sample_result = run_cli("sample", FORMULA, "sleep.csv", *SAMPLER_OPTIONS, *output_options)
    assert "Priors:" in sample_result.stderr
    post = fs.load("sleep.fit")
    assert sample_result.stdout == run_cli("summary", "sleep.fit").stdout == f"{post}\n"
    draws = pd.read_parquet("draws.parquet").set_index(["chain", "draw"])
    np.testing.assert_array_equal(draws, post.as_draws())
    assert len(draws) == 2000
    assert pd.read_csv("summary.tsv", sep="\t", index_col=0).Estimate["b_Days"] == pytest.approx(10.47, abs=0.2)
    printed_draws = pd.read_csv(
        io.StringIO(run_cli("summary", "sleep.fit", "--draws-file", "-").stdout), index_col=[0, 1]
    )
    np.testing.assert_allclose(printed_draws, draws, rtol=1e-12)

    newdata_text = "Reaction;Days;Subject\n?;0,5;308\n?;9;1\n"
    assert "--allow-new-levels" in run_cli("predict", "sleep.fit", "-", stdin=newdata_text, exit_code=1).stderr
    run_cli(
        "predict",
        "sleep.fit",
        "-",
        "--expected",
        "--re-formula",
        "~0",
        "--prob",
        "0.5",
        "-o",
        "new.csv",
        stdin=newdata_text,
    )
    table = pd.read_csv("new.csv")
    assert list(table) == [".row", "Days", "Estimate", "Est.Error", "Q25", "Q75"]
    np.testing.assert_allclose(table.Estimate, draws.b_Intercept.mean() + draws.b_Days.mean() * np.array([0.5, 9]))
    predictions = pd.read_csv(io.StringIO(run_cli("predict", "sleep.fit", "--seed", "2").stdout))
    np.testing.assert_allclose(predictions.Estimate, post.predict(seed=2).Estimate)


def test_sample_without_convergence_writes_outputs_and_exits_with_4(run_cli, project_directory):
    result = run_cli("sample", FORMULA, "sleep.csv", "--draws", "20", "--seed", "1", "-o", "sleep.fit", exit_code=4)
    assert "Warning: The effective sample size is below 400" in result.stdout
    assert run_cli("summary", "sleep.fit").stdout == result.stdout


def test_mle_without_convergence_writes_summary_and_exits_with_4(run_cli, project_directory):
    (project_directory / "separated.csv").write_text("x,y\n" + "".join(f"{x},{int(x > 5)}\n" for x in range(12)))
    run_cli("mle", "y ~ x", "separated.csv", "--family", "bernoulli", "--summary-file", "summary.csv", exit_code=4)
    assert list(pd.read_csv("summary.csv")["variable"]) == ["b_Intercept", "b_x"]


def test_mle_applies_prior_from_option_but_not_from_model_file(run_cli, project_directory):
    prior = "prior(normal(0, 0.1), class = b)"
    (project_directory / "m.toml").write_text(f'formula = "{FORMULA}"\ndata = "sleep.csv"\nprior = "{prior}"')
    assert "are ignored" in run_cli("mle", "m.toml", "--summary-file", "ml.csv").stderr
    estimates = pd.read_csv("ml.csv", index_col="variable").Estimate
    np.testing.assert_allclose(estimates[["b_Days", "sd_Subject__Intercept"]], [10.46729, 36.0121], rtol=1e-4)  # lme4
    stdout = run_cli("mle", "m.toml", "--prior", prior, "--summary-file", "-").stdout
    assert pd.read_csv(io.StringIO(stdout), index_col="variable").Estimate["b_Days"] < 1


def test_predict_keeps_labels_as_text_and_escapes_spreadsheet_formulas(run_cli, project_directory):
    labels = ["007", "7", "=1+1", "NA", "-3", "@x"]
    data = pd.DataFrame({"y": np.arange(24) % 6 * 10 + np.sin(np.arange(24)), "+g": labels * 4})
    fs.Model("y ~ 0 + `+g`", data).sample(2, 500, seed=1, progress=False).save("g.fit")
    stdout = run_cli("predict", "g.fit", "-", "--expected", stdin="+g\n" + "\n".join(labels)).stdout
    table = pd.read_csv(io.StringIO(stdout), keep_default_na=False)
    assert table["'+g"].tolist() == ["007", "7", "'=1+1", "NA", "-3", "'@x"]
    np.testing.assert_allclose(table.Estimate, np.arange(6) * 10, atol=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "no/sleep.fit"], "no directory"),
        (["-o", "draws.csv"], "--draws-file"),
        (["-o", "pyproject.toml"], "not a saved fit"),
        (["--draws-file", "draws.xls"], ".parquet"),
        (["--draws-file", "a.csv", "--summary-file", "./a.csv"], "another output"),
    ],
)
def test_sample_invalid_output_path_exits_before_sampling(run_cli, project_directory, monkeypatch, options, message):
    (project_directory / "pyproject.toml").write_text("[project]")
    monkeypatch.delattr(fs.Model, "sample")
    assert message in run_cli("sample", FORMULA, "sleep.csv", *options, exit_code=1).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_sample_signal_exits_without_traceback_or_output_file(project_directory, signal_number):
    long_run_options = ("--no-rewrite", "--chains", "1", "--warmup", "10000000", "-o", "sleep.fit")
    command = [sys.executable, "-m", "frmstan", "sample", FORMULA, "sleep.csv", *long_run_options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Priors:" in process.stderr.readline()
            process.send_signal(signal_number)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + signal_number
    assert len(list(project_directory.iterdir())) == 2


def test_sample_and_predict_commands_with_python_syntax_match_least_squares(run_cli):
    rng = np.random.default_rng(0)
    weights, doses = rng.uniform(50, 90, 60), np.resize([2, 5, 10], 60)
    log_weights = np.log(weights) - np.log(weights).mean()
    design = np.column_stack(
        [np.ones(60), (doses == 2) * 1 - (doses == 10), (doses == 5) * 1 - (doses == 10), log_weights]
    )
    response = design @ [10, 1, -2, 4] + rng.normal(0, 0.1, 60)
    data = pd.DataFrame({"y": response, "dose": doses, "body weight": weights, "unused": None})
    data.to_csv("trial.csv", index=False)
    formula = 'y ~ C(dose, Sum) + center(np.log(Q("body weight"))); center = False'
    run_cli("sample", formula, "trial.csv", *SAMPLER_OPTIONS, "-o", "trial.fit")
    coefficients = np.linalg.lstsq(design, response)[0]
    np.testing.assert_allclose(fs.load("trial.fit").fixef().Estimate, coefficients, atol=0.02)

    # Two rows have another mean, and lack a level, so the prediction needs the training data's transforms.
    output = run_cli("predict", "trial.fit", "-", "--expected", stdin=data[1:3].to_csv(index=False)).stdout
    np.testing.assert_allclose(pd.read_csv(io.StringIO(output)).Estimate, design[1:3] @ coefficients, atol=0.02)
