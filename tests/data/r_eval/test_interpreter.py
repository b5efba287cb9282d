"""The evaluation of R expressions on the columns of a table."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.data_frames import build_design, build_design_from_frame, build_training_frame

from frmstan.data.r_eval.interpreter import FUNCTIONS
from frmstan.errors import FrmstanError
from frmstan.formula.parser import parse_expression
from frmstan.ir.functions.elementwise import FUNCTIONS_BY_R_NAME

NUMERIC_DATA = {"x": [2, 4, 6, 8]}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("I(x^2)", [1, 4, 9]),
        ("step(x - 2)", [0, 1, 1]),
        ("10", [10, 10, 10]),
        ("cos(pi * x)", [-1, 1, -1]),
        ("x < 2 | x > 2", [1, 0, 1]),
        ("scale(x, scale = F)", [-1, 0, 1]),
        ("ifelse(x > 1, log(x - 1), 0)", [0, 0, np.log(2)]),
        pytest.param(" + ".join(["x"] * 2000), [2000, 4000, 6000], id="long sum"),
    ],
)
def test_evaluate_numeric_follows_r_semantics(expression, expected):
    np.testing.assert_allclose(
        build_training_frame("x", {"x": [1, 2, 3]}).evaluate_numeric(parse_expression(expression)), expected
    )


def test_column_shadows_builtin_name_only_if_in_training_data():
    assert build_design("I(pi + T)", {"pi": [1, 2], "T": [10, 20]}).matrix.tolist() == [[11], [22]]
    assert build_design("I(pi * x)", NUMERIC_DATA, {"x": [1], "pi": [0]}).matrix.tolist() == [[np.pi]]


MIXED_DATA = pd.DataFrame({"x": [1.5, -2, 0, 4], "f": list("abab"), "t": [True, False, True, True]})
MIXED_DATA["o"] = pd.Categorical(list("baab"), ordered=True)
ATOMS = ["x", "x", "f", "t", "o", "0", "1", "2", "Inf", "'a'", "TRUE", "NA", "1:2", "c(-3, 1, 5)", "c('b', 'a')", "c()"]
functions = st.sampled_from([*FUNCTIONS, "seq", "exp", "step", "fmax"]) | st.sampled_from(["factor", "cut", "ifelse"])
operators = st.sampled_from(["+", "/", "^", "%%", "%in%", "==", "<", "&", "|", ":"])
expressions = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds("({} {} {})".format, inner, operators, inner)
        | st.builds("{}({})".format, functions, st.lists(inner, min_size=1, max_size=3).map(", ".join))
    ),
    max_leaves=5,
)


def test_accepted_expression_is_finite_and_independent_of_other_rows():
    accepted = set()

    @settings(derandomize=True, database=None, deadline=None, max_examples=600)
    @given(expressions)
    def check_expression(expression):
        rhs = f"I({expression})"
        try:
            frame = build_training_frame(rhs, MIXED_DATA)
            training_matrix = build_design_from_frame(frame, rhs).matrix
        except FrmstanError:
            return
        accepted.add(expression)
        assert np.isfinite(training_matrix).all()
        np.testing.assert_allclose(
            build_design_from_frame(frame.build_prediction_frame(MIXED_DATA[2:3]), rhs).matrix, training_matrix[2:3]
        )

    check_expression()
    assert len(accepted) >= 60


def test_every_elementwise_function_is_callable_in_formula():
    frame = build_training_frame("x", {"x": [0.5]})
    for name, function in FUNCTIONS_BY_R_NAME.items():
        arguments = ", ".join(["x + 1" if name == "acosh" else "x"] * function.arity)
        assert frame.evaluate_numeric(parse_expression(f"`{name}`({arguments})")).shape == (1,)
