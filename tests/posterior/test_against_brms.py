"""For the same draws, the summary methods return brms's names and values, which brms_summaries.R stores."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

CASES = json.loads(Path(__file__).with_name("brms_cases.json").read_text())
BRMS = json.loads(Path(__file__).with_name("brms_summaries.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:The effective sample size")


@pytest.fixture(scope="module", params=CASES)
def reference_case(request):
    """The posterior, brms's results and the specification of each case."""
    case = CASES[request.param]
    data = fs.load_dataset(case["data"])
    model = fs.Model(fs.bf(*case["formula"]), data, case["family"], case.get("prior"), sample_prior="yes")
    return make_synthetic_posterior(model), BRMS[request.param], case


def to_floats(values):
    """Convert `values` from R's JSON to floats, with NaN for "NA"."""
    return np.where(np.asarray(values, dtype=object) == "NA", np.nan, np.asarray(values, dtype=object)).astype(float)


def assert_table_matches(table, expected):
    assert [list(table.index), list(table.columns)] == expected["names"]
    np.testing.assert_allclose(table, to_floats(expected["values"]), rtol=1e-6, atol=1e-12)


def assert_array_matches(table, expected):
    """Compare `table`, which has two column levels, with the three-dimensional R array `expected`."""
    rows, stats, names = expected["names"]
    assert list(table.columns) == [(name, stat) for name in names for stat in stats]
    assert list(table.index) == rows
    actual = table.to_numpy().reshape(len(rows), len(names), len(stats)).swapaxes(1, 2)
    np.testing.assert_allclose(actual, to_floats(expected["values"]), rtol=1e-6, atol=1e-12)


def test_summary_matches_brms(reference_case):
    post, brms, _ = reference_case
    summary = post.summary()
    tables = {**summary.random, "fixed": summary.fixed, "spec_pars": summary.spec_pars}
    tables["splines"] = summary.sections.get(("Smoothing Spline Hyperparameters", ""), ())
    assert {name for name, table in tables.items() if len(table)} == set(brms["summary"])
    for name, expected in brms["summary"].items():
        assert_table_matches(tables[name], expected)
    assert_table_matches(post.summary(prob=0.8, robust=True, mc_se=True).fixed, brms["robust_summary"]["fixed"])
    assert_table_matches(post.summary(mc_se=True).fixed, brms["mc_se_summary"]["fixed"])


def test_fixef_ranef_and_coef_match_brms(reference_case):
    post, brms, _ = reference_case
    assert_table_matches(post.fixef(probs=(0.1, 0.5)), brms["fixef"])
    if brms["ranef"] is None:
        with pytest.raises(fs.FrmstanError, match="no group-level effects"):
            post.ranef()
        return
    for actual, expected in ((post.ranef(), brms["ranef"]), (post.coef(robust=True, probs=[0.9]), brms["coef"])):
        assert set(actual) == set(expected)
        for group, table in actual.items():
            assert_array_matches(table.iloc[[0, -1]], expected[group])


def test_varcorr_matches_brms(reference_case):
    post, brms, _ = reference_case
    if brms["varcorr"] is None:
        with pytest.raises(fs.FrmstanError, match="no covariances"):
            post.varcorr()
        return
    actual = post.varcorr(probs=[0.25])
    expected_keys = {group: list(tables) for group, tables in brms["varcorr"].items()}
    assert {group: list(tables) for group, tables in actual.items()} == expected_keys
    for group, expected in brms["varcorr"].items():
        sd = actual[group]["sd"]
        assert_table_matches(sd.rename({"sigma": ""}) if group == "residual__" else sd, expected["sd"])
        for kind in list(expected)[1:]:
            assert_array_matches(actual[group][kind], expected[kind])


def test_rhat_and_neff_ratio_match_brms(reference_case):
    post, brms, _ = reference_case
    for actual, expected in ((post.rhat(), brms["rhat"]), (post.neff_ratio(), brms["neff_ratio"])):
        np.testing.assert_allclose(actual[list(expected)], np.ravel(list(expected.values())), rtol=1e-6)


def test_hypothesis_matches_brms(reference_case):
    post, brms, case = reference_case
    for arguments, rows in zip(case["hypotheses"], brms["hypotheses"], strict=True):
        result = post.hypothesis(**{key.replace("class", "class_"): value for key, value in arguments.items()})
        actual, expected = result.hypothesis.head(4), pd.DataFrame(rows)
        assert list(actual.columns) == list(expected.columns)
        for name in actual:
            if name in ("Group", "Hypothesis", "Star"):
                assert list(actual[name]) == list(expected[name])
            else:  # R's density estimate bins the draws, so density ratios are less precise
                tolerance = 2e-4 if name in ("Evid.Ratio", "Post.Prob") else 1e-6
                np.testing.assert_allclose(actual[name], to_floats(expected[name]), rtol=tolerance, err_msg=name)
