"""The error for a `Surv()` response shows an equivalent left-hand side."""

import re

import numpy as np
import pytest

import frmstan as fs

DATA = {"start": [0, 1, 0], "stop": [2.0, 3, 4], "status": [1, 0, 1]}


@pytest.mark.parametrize(
    ("response", "expected", "expected_codes"),
    [
        ("Surv(stop, status)", "stop | cens(1 - status)", [0, 1, 0]),
        ("survival::Surv(stop, event = status == 1)", "stop | cens(status != 1)", [0, 1, 0]),
        ("Surv(stop, status > 0)", "stop | cens(1 - (status > 0))", [0, 1, 0]),
        ("Surv(start, stop, status)", "stop | cens(1 - status) + trunc(lb = start)", [0, 1, 0]),
        ("Surv(stop, status, type = 'left')", "stop | cens(status - 1)", [0, -1, 0]),
    ],
)
@pytest.mark.parametrize("family", [None, "cox"])
def test_surv_response_error_shows_equivalent_formula(response, expected, expected_codes, family):
    with pytest.raises(fs.FrmstanError, match=re.escape(f"Write '{expected} ~ ...'")):
        fs.Model(f"{response} ~ 1", DATA, family)
    np.testing.assert_array_equal(fs.Model(f"{expected} ~ 1", DATA, rewrite=False).standata()["cens"], expected_codes)


@pytest.mark.parametrize(
    ("response", "expected"),
    [("Surv(stop)", "'stop ~ ...'"), ("Surv(start, stop, type = 'interval2')", "'start | cens(kind, stop) ~ ...'")],
)
def test_surv_response_without_status_error_shows_formula(response, expected):
    with pytest.raises(fs.FrmstanError, match=re.escape(expected)):
        fs.Model(f"{response} ~ 1", DATA)
