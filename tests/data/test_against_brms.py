"""Design matrices and grouping factors against those of brms, which brms_designs.R writes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.data_frames import build_design_from_frame, build_grouping_from_data, build_training_frame

from frmstan.data.design_matrix import build_design_matrix
from frmstan.data.transform_state import TransformState
from frmstan.formula.parser import parse_expression
from frmstan.formula.term_algebra import expand_terms

REFERENCE = json.loads(Path(__file__).with_name("brms_designs.json").read_text(encoding="utf-8"))
DATA = pd.DataFrame(REFERENCE["data"]).astype(
    {
        "f": pd.CategoricalDtype(["none", "low", "mid", "high"]),
        "o": pd.CategoricalDtype(["s", "m", "l", "xl", "xxl"], ordered=True),
    }
)
WEIGHTS = np.sin(np.outer(np.arange(1, len(DATA) + 1), [1, 2, 3]))


def parametrize_cases(kind):
    return pytest.mark.parametrize("case", REFERENCE[kind], ids=lambda case: case["rhs"])


def build_case_frame(case):
    """Build the frame of `case`. Polynomial contrasts on text need a declared order: R's is by code point."""
    contrasts = case.get("contrasts") or {}
    dtypes = {name: "category" for name, coding in contrasts.items() if name == "a" and "poly" in coding}
    return build_training_frame(case["rhs"], DATA.astype(dtypes), contrasts)


def assert_design_matches(case, frame, terms):
    actual = build_design_matrix(frame, terms.population_terms, terms.has_intercept)
    intercept_labels = ["Intercept"] if terms.has_intercept else []
    assert [*intercept_labels, *actual.labels] == case["labels"]
    matrix = np.column_stack([np.ones((len(DATA), int(terms.has_intercept))), actual.matrix])
    np.testing.assert_allclose(matrix.T @ WEIGHTS, np.reshape(case["sums"], (-1, 3)), rtol=1e-9, atol=1e-10)


@parametrize_cases("population")
def test_population_design_matches_brms(case):
    assert_design_matches(case, build_case_frame(case), expand_terms(parse_expression(case["rhs"])))


@parametrize_cases("population")
def test_single_new_row_with_restored_state_matches_training_design(case):
    frame = build_case_frame(case)
    training_design = build_design_from_frame(frame, case["rhs"])
    saved_state = {
        key: value.copy() if isinstance(value, np.ndarray) else json.loads(json.dumps(value))
        for key, value in frame.transform_state.items()
    }
    restored_frame = build_training_frame(
        case["rhs"], frame.table.to_pandas(), case.get("contrasts"), TransformState(saved_state)
    )
    for row in (3, 10):
        newdata = {name: [DATA[name].tolist()[row]] for name in DATA}
        actual = build_design_from_frame(restored_frame.build_prediction_frame(newdata), case["rhs"])
        assert actual.labels == training_design.labels
        np.testing.assert_allclose(actual.matrix, training_design.matrix[[row]], rtol=1e-14)


@parametrize_cases("group_terms")
def test_group_term_design_and_levels_match_brms(case):
    rhs = f"({case['rhs']} | {case['group']})"
    assert_design_matches(
        case, build_training_frame(rhs, DATA), expand_terms(parse_expression(rhs)).group_terms[0].effects
    )
    for actual in (
        build_grouping_from_data(case["group"], DATA),
        build_grouping_from_data(case["group"], DATA, newdata=DATA),
    ):
        assert list(actual.levels) == case["levels"]
        assert (actual.level_indices + 1).tolist() == case["index"]
        assert actual.new_levels == ()
