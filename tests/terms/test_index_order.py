"""The elements of indexed variables, such as `fgp` and `Xme`, are numbered as in brms."""

import numpy as np
import pandas as pd
import pytest
from support.term_data import build_term_model, make_random_draws

import frmstan as fs

# The expected orders are those of brms 2.23's standata() for this table.
DATA = pd.DataFrame(
    {
        "y": np.arange(8.0),
        "x": [3, 1, 2, 3, 5, 1, 4, 0.0],
        "g": list("bacbacba"),
        "t": [3, 2, 1, 1, 1, 2, 2, 3],
        "f": ["u", "v"] * 4,
    }
)


@pytest.mark.parametrize(
    ("rhs", "name", "expected_rows"),
    [
        ("gp(x)", "fgp_gpx", [0, 1, 2, 4, 6, 7]),
        ("gp(x, gr = FALSE)", "fgp_gpx", range(8)),
        ("gp(x, by = f)", "fgp_gpxfv", [1, 3, 7]),
        ("gp(x) + ar(t, g)", "fgp_gpx", [4, 1, 7, 3, 6, 2]),
        ("me(x, 0.1) + ar(t, g)", "Xme_mex", [4, 1, 7, 3, 6, 0, 2, 5]),
    ],
)
def test_indexed_variable_follows_brms_order(rhs, name, expected_rows):
    model = build_term_model(f"0 + {rhs}", DATA)
    draws = make_random_draws(model)
    draws[draws.filter(like="bsp_").columns] = 1.0
    values = draws[[f"{name}[{index + 1}]" for index in range(len(expected_rows))]]
    np.testing.assert_allclose(model.from_draws(draws).posterior_linpred()[:, expected_rows], values)


def test_missing_value_indices_with_series_follow_brms_order():
    formula = fs.bf("y ~ mi(x) + ar(t, g)") + fs.bf("x | mi() ~ 1")
    model = fs.Model(formula, DATA.assign(x=DATA["x"].mask(DATA.index.isin([0, 4]))))
    draws = make_random_draws(model).assign(b_y_Intercept=0.0, bsp_y_mix=1.0)
    predictions = model.from_draws(draws).posterior_linpred(resp="y")
    np.testing.assert_allclose(predictions[:, [4, 0]], draws[["Ymi_x[1]", "Ymi_x[6]"]])
