"""TOML model files."""

import json

import numpy as np
import pandas as pd
import pytest
from support.model_file import FORMULA, MODEL_TOML

import frmstan as fs


def test_model_file_keys_configure_model_and_options_override_them(run_cli, project_directory, model_path):
    data = pd.read_csv("sleep.csv").assign(half=lambda frame: frame.Days // 5)
    data.to_csv("german.csv", sep=":", decimal=",", encoding="utf-16")
    model_path.write_text(f"""
        formula = ["{FORMULA} + half", "sigma ~ Days"]
        data = "../german.csv"
        family = "student"
        prior = ["prior(normal(0, 9), class = b)", "prior(gamma(3, 1), class = nu)"]
        sample_prior = "only"
        reparameterize = false
        contrasts = {{ half = "sum" }}
        read = {{ sep = ":", decimal = ",", encoding = "utf-16", factor = "half" }}
    """)
    expected = fs.Model(
        f"{FORMULA} + half; sigma ~ Days",
        data.astype({"half": "category"}),
        "student",
        "prior(normal(0, 9), class = b) + prior(gamma(3, 1), class = nu)",
        contrasts={"half": "sum"},
        reparameterize=False,
    )
    assert run_cli("stancode", str(model_path), "--sample-prior", "no").stdout == expected.stancode()
    assert "proper" in run_cli("stancode", str(model_path), exit_code=1).stderr.lower()


def test_model_file_knots_are_passed_to_model(run_cli, model_path):
    formula, knots = "Reaction ~ s(Days, bs = 'cc', k = 5)", {"Days": [-0.5, 9.5]}
    model_path.write_text(MODEL_TOML.replace(FORMULA, formula) + f"knots.Days = {knots['Days']}")
    expected = fs.Model(formula, pd.read_csv("sleep.csv"), knots=knots).standata()
    for name, value in json.loads(run_cli("standata", str(model_path)).stdout).items():
        np.testing.assert_allclose(np.ravel(value), np.ravel(expected[name]), atol=1e-9)


def test_model_file_with_explain_choices_reproduces_program(run_cli, model_path):
    default_program, centered_program = (
        run_cli("stancode", str(model_path), *options).stdout for options in ([], ["--no-reparameterize"])
    )
    model_path.write_text(MODEL_TOML + run_cli("explain", str(model_path), "--no-reparameterize", "--choices").stdout)
    assert run_cli("stancode", str(model_path)).stdout == centered_program != default_program


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("formula = y ~ x", "not valid TOML"),
        ('data = "../sleep.csv"', "no formula"),
        ('formula = "y ~ x"', "specifies no data"),
        (MODEL_TOML + 'famly = "poisson"', "Did you mean 'family'"),
        (MODEL_TOML + "family = 3", "a quoted string"),
        (MODEL_TOML + 'sep = ";"', "under [read]"),
        (MODEL_TOML + '[read]\nfamily = "poisson"', "above the first"),
        (MODEL_TOML + '[read]\nskip = "2"', "an integer"),
        (MODEL_TOML + 'dataset = "sleepstudy"', "Remove one"),
        (MODEL_TOML + "[rewrite]\nnothing = true", "no choice called"),
    ],
)
def test_model_file_invalid_content_exits_with_error(run_cli, model_path, text, message):
    model_path.write_text(text)
    assert message in run_cli("stancode", str(model_path), exit_code=1).stderr
