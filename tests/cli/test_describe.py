"""The commands that need no engine."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.cli import main

FORMULA = "Reaction ~ Days + (Days | Subject)"


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)], ids=str)
def test_command_help_has_example_and_version_is_printed(run_cli, command):
    assert "Example:" in run_cli(*command, "--help").stdout
    assert run_cli(*command, "--version").stdout == f"frmstan {fs.__version__}\n"


def test_describe_commands_match_python_api(run_cli, project_directory):
    priors = ["prior(normal(0, 9), class = b)", "prior(lkj(2), class = cor)"]
    arguments = (FORMULA, "sleep.csv", "--family", "student", "--prior", priors[0], "--prior", priors[1])
    model = fs.Model(FORMULA, pd.read_csv("sleep.csv"), "student", priors)
    assert run_cli("stancode", *arguments).stdout == model.stancode()
    assert run_cli("stancode", *arguments, "--no-rewrite").stdout == model.update(rewrite=False).stancode()
    assert run_cli("explain", *arguments).stdout == f"{model.explain()}\n"
    assert run_cli("priors", *arguments).stdout == f"{model.prior_summary()!r}\n"
    assert run_cli("standata", *arguments, "-o", "data.json").stdout == ""
    actual_data = json.loads((project_directory / "data.json").read_text())
    assert actual_data.keys() == model.standata().keys()
    for name, value in model.standata().items():
        np.testing.assert_allclose(np.ravel(actual_data[name]), np.ravel(value), rtol=1e-9, atol=1e-9)


def test_standata_from_stdin_matches_file_and_warns_on_stderr(run_cli):
    text = run_cli("dataset", "SleepStudy").stdout
    piped_result = run_cli("standata", FORMULA, "-", stdin=text + ".,3,308\n")
    assert piped_result.stdout == run_cli("standata", FORMULA, "sleep.csv").stdout
    assert piped_result.stderr == "Warning: Dropped 1 of 181 rows with missing values in 'Reaction'.\n"


def test_standata_contrasts_factor_and_data2_options_configure_model(run_cli, project_directory):
    labels = ["007", "7", "8"]
    matrix = pd.DataFrame([[1, 0.5, 0], [0.5, 2, 0], [0, 0, 3]], labels, labels)
    data = pd.DataFrame({"y": np.arange(12.0) ** 2, "dose": [5, 10] * 6, "g": labels * 4})
    matrix.to_csv("A.csv")
    data.to_csv("d.csv")
    formula = "y ~ dose + (1 | gr(g, cov = A))"
    options = ("--factor", "dose=10,5", "--factor", "g", "--contrasts", "dose=sum", "--data2", "A=A.csv")
    data["dose"] = pd.Categorical(data.dose, [10, 5])
    expected = fs.Model(formula, data, data2={"A": matrix}, contrasts={"dose": "sum"}).standata()
    for name, value in json.loads(run_cli("standata", formula, "d.csv", *options).stdout).items():
        np.testing.assert_allclose(np.ravel(value), np.ravel(expected[name]))


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["Reaction ~ Dayz", "sleep.csv"], 1, "Did you mean 'Days'"),
        (["Reaction ~ (", "absent.csv"], 1, "^"),
        ([FORMULA, "absent.csv"], 1, "No such file"),
        ([FORMULA, "."], 1, "Cannot read '.'"),
        ([FORMULA, "sleep.csv", "--family", "poison"], 1, "Did you mean 'poisson'"),
        ([FORMULA, "sleep.csv", "--factor", "subject"], 1, "Did you mean 'Subject'"),
        ([FORMULA, "sleep.csv", "--encoding", "rot13"], 1, "no text encoding"),
        ([FORMULA, "sleep.csv", "--data2", "A=sleep"], 1, "Cannot read the matrix"),
        ([FORMULA, "sleep.csv", "-o", "./sleep.csv"], 1, "an input"),
        ([FORMULA, "sleep.csv", "-o", "no/model.stan"], 1, "no directory"),
        ([FORMULA, "sleep.csv", "--contrasts", "sum"], 2, "COLUMN=KIND"),
        (["sleep.csv", FORMULA], 2, "formula in quotes"),
        ([FORMULA], 2, "data file"),
    ],
)
def test_stancode_invalid_arguments_report_error_and_keep_output_file(
    run_cli, project_directory, arguments, exit_code, message
):
    (project_directory / "model.stan").write_text("old")
    result = run_cli("stancode", "-o", "model.stan", *arguments, exit_code=exit_code)
    assert message in result.stderr
    assert (result.stdout, (project_directory / "model.stan").read_text()) == ("", "old")
    assert len(list(project_directory.iterdir())) == 3


@pytest.mark.slow
def test_stancode_closed_pipe_exits_silently_with_141(project_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "frmstan", "stancode", FORMULA, "sleep.csv"]
    result = subprocess.run(command, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (result.returncode, result.stderr) == (141, b"")


def test_help_model_usage_paragraph_has_no_extra_indentation(run_cli):
    paragraph = next(text for text in run_cli("stancode", "--help").stdout.split("\n\n") if "Pass a FORMULA" in text)
    assert all(line == f"  {' '.join(line.split())}" for line in paragraph.splitlines())
