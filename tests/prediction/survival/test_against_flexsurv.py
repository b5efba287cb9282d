"""Maximum likelihood estimates and curves against flexsurv's, which flexsurv_fits.R writes."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import frmstan as fs
from frmstan.stats.kaplan_meier import estimate_kaplan_meier

REFERENCE = json.loads(Path(__file__).with_name("flexsurv_fits.json").read_text())
GBSG = fs.load_dataset("gbsg").eval("time = rfstime / 365\nentry = (1 - pid % 2) * (rfstime // 3) / 365")
NEWDATA, TIMES = {"hormon": [0, 1], "nodes": [1, 10]}, np.array([0.5, 2, 7])
FORMULAS = {
    "right_censored": "time | cens(1 - status) ~ hormon + nodes",
    "delayed_entry": "time | cens(1 - status) + trunc(lb = entry) ~ hormon + nodes",
    "distributional": "time | cens(1 - status) ~ hormon + nodes; shape ~ hormon",
}
TIME_UNIT_POWERS = {"survival": 0, "hazard": -1, "cumhaz": 0, "rmst": 1}


def assert_curves_match(fit, newdata, expected, units_per_year=1):
    for kind, power in TIME_UNIT_POWERS.items():
        estimates = fit.survival(newdata, TIMES * units_per_year, kind)["Estimate"]
        assert_allclose(estimates / units_per_year**power, expected["curves"][kind], rtol=2e-5, err_msg=kind)


@pytest.mark.parametrize(("case", "family"), [(case, family) for case in FORMULAS for family in REFERENCE[case]])
def test_mle_and_curves_in_days_match_flexsurv(case, family):
    expected = REFERENCE[case][family]
    fit = fs.Model(FORMULAS[case], GBSG.assign(time=GBSG.rfstime, entry=GBSG.entry * 365), family).mle()
    assert fit.loglik + GBSG.status.sum() * np.log(365) == pytest.approx(expected["loglik"], abs=1e-6)
    assert_curves_match(fit, NEWDATA, expected, 365)


@pytest.mark.parametrize(("family", "mu_name"), [("loglogistic", "scale"), ("gompertz", "rate")])
def test_parameters_in_years_equal_those_of_flexsurv(family, mu_name):
    expected, fit = REFERENCE["right_censored"][family], fs.Model(FORMULAS["right_censored"], GBSG, family).mle()
    assert np.exp(fit.estimates["b_Intercept"]) == pytest.approx(expected["estimates"][mu_name], rel=1e-5)
    for label in ("shape", "b_hormon", "b_nodes"):
        assert fit.estimates[label] == pytest.approx(expected["estimates"][label.removeprefix("b_")], rel=1e-5)
        assert fit.se[label] == pytest.approx(expected["se"][label.removeprefix("b_")], rel=1e-3)


def test_gompertz_with_negative_shape_matches_flexsurv():
    expected = REFERENCE["negative_shape"]["gompertz"]
    fit = fs.Model("I(time / 365) | cens(censored) ~ age", fs.load_dataset("kidney"), "gompertz").mle()
    assert fit.estimates["shape"] == pytest.approx(expected["estimates"]["shape"], rel=1e-5)
    assert_curves_match(fit, {"age": [20, 60]}, expected)


@pytest.mark.parametrize("kind", REFERENCE["standardized"])
def test_standardized_curves_and_contrast_match_standsurv(kind):
    expected, fit = REFERENCE["standardized"][kind], fs.Model(FORMULAS["right_censored"], GBSG, "loglogistic").mle()
    table = fit.survival(times=5, kind=kind, at={"hormon": [0, 1]})
    assert_allclose(table["Estimate"], expected["estimates"], rtol=1e-4)
    assert_allclose(table["Est.Error"], expected["se"], rtol=2e-3)
    assert_allclose(table.contrast("revpairwise")["Est.Error"], expected["difference_se"], rtol=2e-3)


def test_kaplan_meier_with_delayed_entry_matches_survfit():
    columns = GBSG.time, GBSG.status == 1, GBSG.entry, np.ones(len(GBSG))
    event_times, survival = estimate_kaplan_meier(*map(np.asarray, columns))
    assert_allclose(survival[np.searchsorted(event_times, TIMES, "right") - 1], REFERENCE["kaplan_meier"])
