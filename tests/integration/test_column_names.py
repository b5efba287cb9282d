"""The names of columns and levels do not change the log density of the generated program."""

import random
import re
import subprocess
import warnings

import numpy as np
import pandas as pd
import pytest
import stanli

import frmstan as fs
from frmstan.formula.deparse import deparse_name

IDENTIFIERS = """
    target real sigma mu N lp__ data Y X K i n b_x sd_g r_g z_g L_g N_g x_centered lprior größe 体重 a.b a_b 2x
    normal_lpdf exp log rows fabs std EOF T pi e class if _x x__ mean sum prior_only shape
"""
COLUMN_NAMES = [
    *IDENTIFIERS.split(),
    *["a b", "a  b", "*/ target += 1; /*", "x\ntarget += 1;", "#include <x>", "{{ 1 }}", "{% raw %}", "x\\", 'say "x"'],
    *["x" * 300, "x" * 301, "`", "\u202e", "x\rreject(1);", "%s{0}"],
]
LEVELS = [
    "x_1",
    "x1",
    "x.1",
    "?!",
    "é",
    "e",
    "*/ }",
    "\n}",
    "//",
    "1",
    "NA",
    "{{ a }}",
    "#include",
    "体",
    "重",
    "\\",
    "[1,2]",
]
MODELS = [
    ("{y} ~ {x} * {f} + {z} + (1 + {x} | {g})", "gaussian"),
    ("{k} | trials({n}) ~ log({z}) + (0 + {f} || {g})", "binomial"),
    ("{y} ~ {x} + (1 | {g}); sigma ~ {z} + {f}", "student"),
    ("{k} ~ {x} + offset({z}) + (1 | {g}) + (1 | {f})", "negbinomial"),
    ("{f} ~ {x} + (1 | {g})", "categorical"),
    ("{y} | weights({z}) ~ s({x}, k = 4, by = {f}) + mo({k})", "skew_normal"),
]
_rng = np.random.default_rng(1)
NUMERIC_COLUMNS = {"y": _rng.normal(size=36), "k": _rng.integers(0, 6, 36), "n": _rng.integers(6, 9, 36)}
NUMERIC_COLUMNS |= {"x": _rng.normal(size=36), "z": _rng.uniform(1, 2, 36)}
FACTOR_CODES = {"f": np.arange(36) % 3, "g": np.arange(36) // 6}
PLACEHOLDERS = [*NUMERIC_COLUMNS, *FACTOR_CODES]


def build_model(template, family, names, levels, **options):
    """Build the formula `template` with each placeholder's column named by `names`, and `levels` for the factors."""
    factors = {placeholder: pd.Categorical.from_codes(codes, levels) for placeholder, codes in FACTOR_CODES.items()}
    data = {names[placeholder]: column for placeholder, column in (NUMERIC_COLUMNS | factors).items()}
    formula = template.format(**{placeholder: deparse_name(name) for placeholder, name in names.items()})
    with warnings.catch_warnings(action="ignore", category=fs.FrmstanWarning):
        return fs.Model(formula, data, family, **options)


def sample_names_and_levels(seed, count, program=""):
    """Return `count` random pairs of column names and factor levels.

    Up to half of the candidate names are identifiers of `program`, which are the most likely to collide.
    """
    rng = random.Random(seed)
    identifiers = set(re.findall(r"[A-Za-z]\w+", re.sub("//.*", "", program))) - {*COLUMN_NAMES, "Intercept"}
    candidates = COLUMN_NAMES + rng.sample(sorted(identifiers), min(len(identifiers), len(COLUMN_NAMES)))
    return [
        (dict(zip(PLACEHOLDERS, rng.sample(candidates, len(PLACEHOLDERS)), strict=True)), rng.sample(LEVELS, 6))
        for _ in range(count)
    ]


def compute_log_density_and_gradient(model):
    program = stanli.Model(stan_code=model.stancode(), data=model.standata())
    value, gradient = program.log_prob_grad(np.random.default_rng(2).normal(0, 0.3, program.n_unconstrained))
    return np.append(value, gradient)


@pytest.mark.parametrize("rewrite", [True, False])
@pytest.mark.parametrize(("template", "family"), MODELS, ids=[family for _, family in MODELS])
def test_log_density_with_unusual_names_is_unchanged(template, family, rewrite):
    simple_names = {placeholder: placeholder for placeholder in PLACEHOLDERS}
    reference_model = build_model(template, family, simple_names, list("abcdef"), rewrite=rewrite)
    expected, compared_count = compute_log_density_and_gradient(reference_model), 0
    for names, levels in sample_names_and_levels(f"{family}{rewrite}", 6, reference_model.stancode()):
        try:
            model = build_model(template, family, names, levels, rewrite=rewrite)
        except fs.FrmstanError as error:
            assert "ename" in str(error)  # two labels collide, and the message says to rename one
            continue
        actual = compute_log_density_and_gradient(model)
        np.testing.assert_allclose(actual, expected, rtol=1e-9, err_msg=f"{names} {levels}")
        labels = [label for variable in model.ir.variables for label in variable.labels]
        assert len(set(labels)) == len(labels)
        compared_count += 1
    assert compared_count >= 3


def test_stancode_with_unusual_names_passes_oldest_stanc(oldest_stanc, tmp_path):
    for names, levels in sample_names_and_levels(1, 12):
        (tmp_path / "model.stan").write_bytes(build_model(*MODELS[0], names, levels).stancode().encode())
        result = subprocess.run([oldest_stanc, "model.stan"], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("formula", "columns"),
    [("y ~ q + q2", {"q": ["1", "2"] * 18, "q2": NUMERIC_COLUMNS["x"]}), ("y ~ f", {"f": ["a", "b c", "bc"] * 12})],
)
def test_model_with_colliding_coefficient_names_raises(formula, columns):
    with pytest.raises(fs.FrmstanError, match="ename"):
        fs.Model(formula, NUMERIC_COLUMNS | columns)
