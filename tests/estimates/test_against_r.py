"""Estimates have the labels, order and values of R's emmeans and marginaleffects, which r_numbers.R stores."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.estimate_cases import ML_CASES, POSTERIOR_CASES, get_case_fit, get_case_posterior

from frmstan.data.dtypes import format_level

R_RESULTS = json.loads(Path(__file__).with_name("r_numbers.json").read_text())


def list_calls(cases):
    return [(name, code) for name, (_, _, calls) in cases.items() for code in calls]


def assert_labels_match(table, expected):
    for name, labels in expected.get("labels", {}).items():
        column = table["category" if name == "rep.meas" and name not in table else name]
        assert list(map(format_level, column)) == labels


@pytest.mark.parametrize(("name", "code"), list_calls(POSTERIOR_CASES))
def test_posterior_estimates_on_same_draws_match_r(name, code):
    table, expected = POSTERIOR_CASES[name][2][code](get_case_posterior(name)), R_RESULTS[name][code]
    assert_labels_match(table, expected)
    assert_allclose(table[["Estimate"]], np.array(expected["values"], dtype=float), rtol=1e-6, atol=2e-8)
    assert_allclose(table.draws.mean(axis=0), table["Estimate"], atol=1e-12)


@pytest.mark.parametrize(("name", "code"), list_calls(ML_CASES))
def test_maximum_likelihood_estimates_match_glmmtmb(name, code):
    table, expected = ML_CASES[name][2][code](get_case_fit(name)), R_RESULTS[name][code]
    assert_labels_match(table, expected)
    values = np.array(expected["values"], dtype=float)
    is_simulated = "mvt" in code or code.endswith("'consec')")  # R integrates these by Monte Carlo
    columns = ["Estimate", "Est.Error", "Q2.5", "Q97.5", "p"][: values.shape[1]]
    assert_allclose(table[columns], values, rtol=3e-4, atol=3e-3 if is_simulated else 5e-5)
