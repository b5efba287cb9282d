"""Predictions that are computed once per distinct row."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.prediction_cases import CASES, get_case_posterior, make_newdata, make_posterior

from frmstan.prediction.context import PredictionContext

ROW_INDICES = np.random.default_rng(0).integers(4, size=120)


def make_repeated_newdata():
    return make_newdata().iloc[ROW_INDICES].reset_index(drop=True)


@pytest.mark.parametrize("case", CASES)
def test_predictions_of_repeated_rows_equal_those_of_distinct_rows(case):
    post, distinct, repeated = get_case_posterior(case), make_newdata(), make_repeated_newdata()
    for method in (post.posterior_epred, post.log_lik):
        assert_allclose(method(repeated), method(distinct)[:, ROW_INDICES], rtol=1e-10)
    expected = post.fitted(distinct).to_numpy().reshape(len(distinct), -1)[ROW_INDICES]
    assert_allclose(post.fitted(repeated).to_numpy().reshape(len(repeated), -1), expected, rtol=1e-10)


def test_select_distinct_rows_ignores_excluded_group_terms():
    post, newdata = get_case_posterior("varying slopes"), {"x": [0, 0, 0, 1], "f": "a", "g": [2, 10, 2, 2]}
    for re_formula, expected in ((None, [0, 1, 0, 2]), ("~0", [0, 0, 0, 1])):
        context = PredictionContext(post.draws, newdata, re_formula)
        assert context.evaluator.select_distinct_rows([context.response.dpars["mu"]]).row_codes.tolist() == expected


def test_weighted_averages_of_repeated_rows_match_direct_averages():
    post, newdata = get_case_posterior("ordinal"), make_repeated_newdata()
    newdata["subgroup"], weights = np.arange(len(newdata)) % 3, np.linspace(0, 2, len(newdata))
    values = post.posterior_epred(make_newdata())[:, ROW_INDICES]
    expected = [np.average(values[:, index::3], axis=1, weights=weights[index::3]) for index in range(3)]
    assert_allclose(post.avg_predictions(newdata=newdata, by="subgroup", weights=weights).draws, np.hstack(expected))


def assert_independent_columns(values):
    correlations = np.corrcoef(values, rowvar=False)[np.triu_indices(values.shape[1], 1)]
    assert np.abs(correlations).max() < 5 / np.sqrt(len(values))


def test_simulated_responses_of_equal_rows_have_independent_noise():
    post, newdata = get_case_posterior("varying slopes"), make_repeated_newdata()
    assert_independent_columns(post.posterior_predict(newdata, seed=1) - post.posterior_epred(newdata))


def test_new_levels_of_equal_rows_have_independent_effects():
    post = get_case_posterior("varying slopes")
    newdata = pd.DataFrame({"x": 1, "f": "a", "g": np.repeat(1000 + np.arange(20), 6)})
    effects = post.posterior_epred(newdata, allow_new_levels=True, seed=1) - post.posterior_epred(newdata, "~0")
    assert_allclose(effects[:, ::6], effects[:, 5::6])
    assert_independent_columns(effects[:, ::6])


def test_imputed_predictors_of_equal_rows_are_independent():
    post = make_posterior("bf(y ~ mi(x)) + bf(x | mi() ~ z) + set_rescor(FALSE)")
    means = post.posterior_epred(pd.DataFrame({"x": np.full(120, np.nan), "z": 1}), resp="y", seed=1)
    deviations = means - means.mean(axis=1, keepdims=True)
    assert_independent_columns(deviations / deviations.std(axis=1, keepdims=True))
