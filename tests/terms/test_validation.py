"""The operator `^` in a formula sets the order of interactions, and is rejected where it looks like a power."""

import numpy as np
import pandas as pd
import pytest
from support.term_data import build_term_model

import frmstan as fs

WEEKS = np.tile([10, 2, 11, 8, 1, 9], 3)
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"week": WEEKS, "g": np.repeat(["a", "b", "c"], 6), "y": RNG.normal(70, 9, 18), "x": RNG.normal(size=18)}
)


@pytest.mark.parametrize("rhs", ["x^2", "(x - 1)^2", "log(week)^2", "(x^2 | g)", "s(x)^2", "1; sigma ~ x^3"])
def test_formula_power_of_number_raises(rhs):
    with pytest.raises(fs.FrmstanError, match=r"For a power, write I\("):
        build_term_model(rhs, DATA)


@pytest.mark.parametrize(("rhs", "expanded"), [("g^2", "g"), (".^2", "x"), ("(x + week)^2", "x * week")])
def test_formula_order_of_interaction_expands(rhs, expanded):
    data = DATA[["y", "x"]] if "." in rhs else DATA
    assert build_term_model(rhs, data).get_prior().equals(build_term_model(expanded, data).get_prior())
