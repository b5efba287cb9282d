"""For the same draws, every deterministic method returns brms's values, which brms_numbers.R stores."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.prediction_cases import CASES, RESOLUTION, get_case_posterior, make_newdata

import frmstan as fs
from frmstan.data.dtypes import format_level

BRMS = json.loads(Path(__file__).with_name("brms_numbers.json").read_text())
pytestmark = [pytest.mark.parametrize("name", CASES), pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")]


def assert_matches(actual, expected):
    assert_allclose(np.asarray(actual, dtype=float), expected, rtol=2e-7, atol=1e-9)


def test_log_lik_of_newdata_matches_brms(name):
    assert_matches(get_case_posterior(name).log_lik(make_newdata(), draw_ids=[6, 299]), BRMS[name]["log_lik"])


def test_fitted_matches_brms(name):
    for arguments, expected in zip([{}, *CASES[name][2]], BRMS[name]["fitted"], strict=True):
        assert_matches(get_case_posterior(name).fitted(make_newdata(), **arguments), expected)


def test_conditional_effects_match_brms(name):
    for arguments, expected in zip(CASES[name][3], BRMS[name]["effects"], strict=True):
        effects = get_case_posterior(name).conditional_effects(resolution=RESOLUTION, **arguments)
        assert list(effects) == list(expected)
        for frame, expected_frame in zip(effects.values(), expected.values(), strict=True):
            assert list(frame)[-len(expected_frame["values"]) :] == list(expected_frame["values"])
            assert frame.columns[0] == expected_frame["columns"][0]
            assert set(frame) == {column for column in expected_frame["columns"] if not {":", "("} & set(column)}
            for column, values in expected_frame["values"].items():
                if isinstance(frame[column].dtype, pd.CategoricalDtype):
                    assert list(map(format_level, frame[column])) == list(map(format_level, values))
                else:
                    assert_matches(frame[column], values)
            if expected_frame["levels"]:
                assert list(map(format_level, frame["effect2__"].cat.categories)) == expected_frame["levels"]
            if name != "nominal":  # for this family, brms keeps only the rows whose response is the first category
                assert len(frame.points) == expected_frame["points"]


def test_loo_matches_brms(name):
    result = get_case_posterior(name).loo()
    assert_matches(result.estimates, BRMS[name]["loo"])
    pointwise = result.pointwise[["elpd_loo", "mcse_elpd_loo", "pareto_k", "n_eff", "r_eff"]]
    assert_matches(pointwise[::3], BRMS[name]["loo_rows"])


def test_waic_matches_brms(name):
    assert_matches(get_case_posterior(name).waic().estimates, BRMS[name]["waic"])


def test_bayes_r2_matches_brms(name):
    if BRMS[name]["r2"]:
        assert_matches(get_case_posterior(name).bayes_r2(), BRMS[name]["r2"])
    else:
        with pytest.raises(fs.FrmstanError, match="no order"):
            get_case_posterior(name).bayes_r2()
