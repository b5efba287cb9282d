"""The `contrasts` argument: named codings and contrast matrices."""

import numpy as np
import pandas as pd
import pytest
from support.data_frames import build_design, build_training_frame

from frmstan.errors import FrmstanError

LEVELS = ["low", "mid", "high"]
FACTOR_DATA = pd.DataFrame({"f": pd.Categorical(LEVELS, LEVELS)})


def test_contrast_matrix_rows_match_levels_by_label():
    matrix = pd.DataFrame({"High vs rest": [2, -1, -1], "mid": [0, -1, 1]}, index=["high", "low", "mid"])
    design = build_design("f", FACTOR_DATA, contrasts={"f": matrix})
    assert (design.labels, design.matrix.tolist()) == (("fHighvsrest", "fmid"), [[-1, -1], [-1, 1], [2, 0]])
    assert build_design("f", FACTOR_DATA, contrasts={"f": np.array([[-1], [0], [1]])}).labels == ("f1",)


@pytest.mark.parametrize("key", ["k", "factor(k)"])
def test_contrasts_keyed_by_column_or_call_apply_to_factor_call(key):
    design = build_design("factor(k)", {"k": [4, 6]}, {"k": [6]}, {key: "sum"})
    assert (design.labels, design.matrix.tolist()) == (("factork1",), [[-1]])


@pytest.mark.parametrize(
    ("contrasts", "message"),
    [
        ("sum", "must be a dict"),
        ({"x": "sum"}, "not a factor of the model"),
        ({"ff": "sum"}, "Did you mean 'f'"),
        ({"f": "helmet"}, "Did you mean 'helmert'"),
        ({"f": None}, "has 0 rows"),
        ({"f": np.eye(3)}, "independent"),
        ({"f": np.eye(2)}, "has 2 rows"),
        ({"f": [["a"], ["b"], ["c"]]}, "must hold numbers"),
        ({"f": pd.DataFrame({"c": [1, 0, -1]}, index=["low", "mid", "top"])}, "one for each level"),
    ],
)
def test_invalid_contrasts_raise(contrasts, message):
    with pytest.raises(FrmstanError, match=message):
        build_training_frame("f + x", FACTOR_DATA.assign(x=[1, 2, 3]), contrasts)
