"""Model frames: the selection of rows, and the encoding of new data with the training state."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support.data_frames import build_design, build_training_frame

from frmstan.data.model_frame import ModelFrame
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError, FrmstanWarning
from frmstan.formula.parser import parse_expression

NUMERIC_DATA = {"x": [2, 4, 6, 8]}
LEVELS = ["low", "mid", "high"]
FACTOR_DATA = pd.DataFrame({"f": pd.Categorical(LEVELS, LEVELS)})


@pytest.mark.parametrize(
    ("rhs", "expected"),
    [("scale( x )", [1.936492]), ("poly(x, 2)", [1.118034, 2.5]), ("I(x - mean(x))", [5]), ("I(x / max(x))", [1.25])],
)
def test_transform_on_new_data_uses_training_state(rhs, expected):
    for new_values in ([10], [10, -50, 3]):
        np.testing.assert_allclose(build_design(rhs, NUMERIC_DATA, {"x": new_values}).matrix[0], expected, rtol=1e-6)


def test_transform_state_is_fitted_before_rows_are_dropped():
    with pytest.warns(FrmstanWarning):
        design = build_design("scale(x) + z", {"x": [2, 4, None, 6], "z": [1, 2, 3, None]})
    assert design.matrix[:, 0].tolist() == [-1, 0]


@pytest.mark.parametrize("new_values", [["high", "low"], pd.Categorical(["high", "low"], ["top", "high", "low"])])
def test_new_factor_values_match_levels_by_label(new_values):
    assert build_design("f + as.numeric(f)", FACTOR_DATA, {"f": new_values}).matrix.tolist() == [[0, 1, 3], [0, 0, 1]]


@pytest.mark.parametrize("training_values", [[4, 6], [4.0, 6.0], ["4", "6"], pd.Categorical([4, 6])])
@pytest.mark.parametrize("new_values", [[6], [6.0], ["6"], pd.Categorical([6])])
def test_numeric_levels_match_across_dtypes(training_values, new_values):
    assert build_design("factor(k)", {"k": training_values}, {"k": new_values}).matrix.tolist() == [[1]]


def test_boolean_column_accepts_zero_and_one_in_new_data():
    assert build_design("t", {"t": [True, False]}, {"t": [0, 1]}).matrix.tolist() == [[0], [1]]


def test_unused_level_is_dropped_and_raises_in_new_data():
    assert build_design("f", FACTOR_DATA[1:]).labels == ("fhigh",)
    with pytest.raises(FrmstanError, match="level 'low' in row 1"):
        build_design("f", FACTOR_DATA[1:], FACTOR_DATA)


@pytest.mark.parametrize(
    ("rhs", "newdata", "message"),
    [
        ("f", {"f": ["low", "top"]}, "'f' has the level 'top' in row 2"),
        ("I(f == 'low')", {"f": ["Low"]}, "Did you mean 'low'"),
        ("factor(x)", {"x": [2, 3]}, "'x' has the level '3' in row 2"),
        ("f", {"f": ["low", None]}, "'f' is missing in row 2"),
        ("scale(x)", {"x": [np.nan, 1]}, "'x' is missing in row 1"),
        ("x", {"x": ["1", "n/a"]}, "row 2 is 'n/a'"),
        ("log(x)", {"x": [1, 0]}, "infinite in row 2"),
        ("x", {"f": ["low"]}, "new data has no column 'x'"),
        ("x", {"x": []}, "no rows"),
    ],
)
def test_invalid_new_data_raises(rhs, newdata, message):
    with pytest.raises(FrmstanError, match=message):
        build_design(rhs, FACTOR_DATA.assign(x=[2, 4, 6]), newdata)


def test_new_data_requires_only_evaluated_columns():
    prediction_frame = build_training_frame("x + f", FACTOR_DATA.assign(x=[2, 4, 6])).build_prediction_frame(
        {"x": [1, 5]}
    )
    assert prediction_frame.evaluate_numeric(parse_expression("offset(x / 2)")).tolist() == [0.5, 2.5]


def test_rows_with_missing_values_are_dropped_by_position_with_one_warning():
    data = {"y": [1, 2, 3, 4, 5], "x": [1, None, 3, 4, 7], "z": [0, 1, None, 1, 2], "unused": [None] * 5}
    with pytest.warns(FrmstanWarning, match="Dropped 2 of 5 rows with missing values in 'x', 'z'") as caught:
        frame = build_training_frame("y + x + z", pd.DataFrame(data, index=[0, 1, 0, 1, 0]))
    frame = pickle.loads(pickle.dumps(frame))
    assert len(caught) == 1
    assert frame.evaluate_numeric(parse_expression("y")).tolist() == frame.data["y"].tolist() == [1, 4, 5]
    assert (frame.row_count, len(frame.table)) == (3, 5)
    assert (frame.row_indices.tolist(), frame.describe_row(1)) == ([0, 3, 4], "row 4")


def test_invalid_value_in_dropped_row_is_ignored():
    with pytest.warns(FrmstanWarning):
        assert build_design("log(x) + z", {"x": [-1, 1], "z": [None, 2]}).matrix.tolist() == [[0, 2]]


def test_reserved_and_non_syntactic_column_names_keep_their_values():
    names = ["target", "real", "sigma", "größe", "a.b", "a b", "repeat"]
    values = np.arange(21.0).reshape(3, 7)
    design = build_design(" + ".join(f"`{name}`" for name in names), pd.DataFrame(values, columns=names))
    assert design.labels == ("target", "real", "sigma", "größe", "a.b", "ab", "repeat")
    np.testing.assert_array_equal(design.matrix, values)


def test_column_named_intercept_does_not_replace_intercept():
    assert build_design("0 + Intercept + x", {"Intercept": [5, 6], "x": [1, 2]}).labels == ("x",)


def test_numeric_text_with_one_non_numeric_value_requires_explicit_factor():
    data = {"x": [*map(str, range(30)), "n/a"]}
    with pytest.raises(FrmstanError, match="numbers except for 'n/a'"):
        build_design("x", data)
    assert len(build_design("factor(x)", data).labels) == 30


def test_oversized_design_raises_before_allocation():
    ids = np.arange(3000)
    with pytest.raises(FrmstanError, match="27,000,000,000 columns"):
        build_design("factor(a):factor(b):factor(c)", {"a": ids, "b": ids, "c": ids})


def test_optional_column_accepts_missing_and_infinite_values():
    data = Table.from_data({"y": [1, 2, 3], "upper": [np.inf, None, 4]})
    frame = ModelFrame.from_training_data(
        data, [parse_expression("y")], TransformState(), optional_nodes=[parse_expression("upper")]
    )
    np.testing.assert_array_equal(frame.evaluate_nullable(parse_expression("upper")), [np.inf, np.nan, 4])
    np.testing.assert_array_equal(
        frame.build_prediction_frame({"upper": [None, 5]}).evaluate_nullable(parse_expression("upper + 1")), [np.nan, 6]
    )


def test_evaluate_with_all_levels_includes_unobserved_levels():
    frame = ModelFrame.from_training_data(
        Table.from_data(FACTOR_DATA.iloc[[0, 2]]), [parse_expression("f")], TransformState()
    )
    assert frame.evaluate_with_all_levels(parse_expression("f")).levels == tuple(LEVELS)
    assert frame.evaluate_with_all_levels(parse_expression("f")).codes.tolist() == [0, 2]
    prediction_frame = frame.build_prediction_frame({"f": ["mid", "low"]})
    assert prediction_frame.evaluate_with_all_levels(parse_expression("f")).codes.tolist() == [1, 0]
