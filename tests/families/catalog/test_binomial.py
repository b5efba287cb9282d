"""The coding of a Bernoulli response."""

import numpy as np
import pytest
from families.examples import build_posterior, make_response_table
from scipy import special, stats

import frmstan as fs


@pytest.mark.parametrize(
    ("y", "expected_codes"),
    [([1, 1, 1], [1, 1, 1]), ([0, 0, 0], [0, 0, 0]), (["yes", "no", "yes"], [1, 0, 1]), ([True] * 3, [1, 1, 1])],
)
def test_bernoulli_response_of_any_type_is_coded_as_zero_or_one(y, expected_codes):
    posterior = build_posterior("y ~ 1", make_response_table(y), "bernoulli", b_Intercept=1)
    np.testing.assert_allclose(posterior.log_lik()[0], stats.bernoulli(special.expit(1)).logpmf(expected_codes))


def test_explain_with_bernoulli_labels_reports_success_label():
    assert "A success is y = 'yes'" in fs.Model("y ~ 1", make_response_table(["yes", "no"]), "bernoulli").explain()
