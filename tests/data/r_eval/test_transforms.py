"""Contrasts, scaling and bases against R's model matrices, which r_transforms.R writes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.data_frames import build_design, build_design_from_frame, build_training_frame

from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError
from frmstan.formula.labels import sanitize_coef_label

REFERENCE = json.loads(Path(__file__).with_name("r_transforms.json").read_text())
TRAINING, NEW = pd.DataFrame(REFERENCE["training"]), pd.DataFrame(REFERENCE["new"])


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["rhs"])
def test_design_on_ill_conditioned_input_matches_r(case):
    frame = build_training_frame(case["rhs"], TRAINING)
    actual = build_design_from_frame(frame, case["rhs"])
    np.testing.assert_allclose(actual.matrix[:10], case["training"], rtol=1e-9, atol=1e-10)
    if "new" in case:
        np.testing.assert_allclose(
            build_design_from_frame(frame.build_prediction_frame(NEW), case["rhs"]).matrix,
            case["new"],
            rtol=1e-8,
            atol=1e-10,
        )
    if "base = " not in case["rhs"]:  # R names these columns by the level's index
        assert list(actual.labels) == list(map(sanitize_coef_label, case["names"]))


def test_poly_of_timestamps_at_high_degree_is_orthonormal():
    basis = build_design("poly(ms, 40)", {"ms": 1.7e12 + 3.6e6 * np.arange(2000)}).matrix
    np.testing.assert_allclose(basis.T @ basis, np.eye(40), atol=1e-12)


def test_poly_with_unstable_degree_raises():
    with pytest.raises(FrmstanError, match="numerically unstable"):
        build_design("poly(x, 40)", {"x": np.random.default_rng(0).lognormal(sigma=3, size=300)})


def test_polynomial_contrasts_with_many_levels_are_orthonormal():
    basis = build_design("ordered(x)", {"x": np.arange(95)}).matrix
    np.testing.assert_allclose(basis.T @ basis, np.eye(94), atol=1e-12)


def test_poly_state_in_format_1_is_read_and_written_unchanged():
    stored = np.array([[5, 2], [0, 5**0.5], [0, 3.2**0.5]])  # the recurrence for x = 2, 4, 6, 8
    frame = build_training_frame(
        "poly(x, 2)", {"x": [0, 1, 10]}, transform_state=TransformState({"poly:poly(x, 2)": stored})
    )
    np.testing.assert_allclose(build_design_from_frame(frame, "poly(x, 2)").matrix[2], [1.25**0.5, 2.5])
    frame = build_training_frame("poly(x, 2)", {"x": [2, 4, 6, 8]})
    build_design_from_frame(frame, "poly(x, 2)")
    np.testing.assert_allclose(dict(frame.transform_state.items())["poly:poly(x, 2)"], stored, atol=1e-14)


@pytest.mark.slow
def test_model_with_default_contrasts_does_not_import_formulaic():
    script = """
import sys, frmstan as fs
fs.Model("np.log(Reaction) ~ C(Subject) + ordered(Days)", fs.load_dataset("sleepstudy")).stancode()
assert "formulaic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
