"""Maximum likelihood fits against the results of glmmTMB and lme4, which glmmtmb_fits.R stores."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import frmstan as fs

CASES = json.loads((Path(__file__).parent / "glmmtmb_fits.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["formula"])
def test_mle_loglik_theta_and_vcov_match_glmmtmb(case):
    fit = fs.Model(case["formula"], fs.load_dataset(case["dataset"]), case["family"]).mle()
    assert fit.convergence.problems == ()
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-5)
    assert fit.bic == pytest.approx(case["bic"], abs=1e-4)
    standard_errors = np.sqrt(np.diag(case["vcov"]))
    assert_allclose((fit.theta - case["theta"]) / standard_errors, 0, atol=2e-3)
    assert_allclose(
        (fit.vcov(full=True) - np.array(case["vcov"])) / np.outer(standard_errors, standard_errors), 0, atol=2e-3
    )
    assert fit.marginal_loglik(case["theta"]) == pytest.approx(case["loglik"], rel=1e-8)
    assert fit.marginal_loglik(fit.theta) == pytest.approx(fit.loglik, rel=1e-10)


def test_mle_with_non_log_concave_likelihood_matches_glmmtmb(glmmtmb_reference):
    fit = fs.Model("Reaction ~ Days + (Days || Subject)", fs.load_dataset("sleepstudy"), "student").mle()
    assert fit.loglik == pytest.approx(glmmtmb_reference["student"]["loglik"], abs=1e-5)
    assert fit.estimates["nu"] == pytest.approx(glmmtmb_reference["student"]["nu"], rel=1e-3)
    assert fit.theta["logm1_nu"] == pytest.approx(np.log(fit.estimates["nu"] - 1))


def test_theta_and_vcov_list_coefficients_before_covariance_parameters(zero_inflated_fit):
    coefficients = ["b_Intercept", "b_minedno", "b_zi_Intercept", "b_zi_minedno"]
    fit = zero_inflated_fit
    assert list(fit.theta.index) == list(fit.vcov(full=True)) == [*coefficients, "theta_1"]
    assert list(fit.vcov()) == coefficients
    assert set(fit.estimates.index) == {*coefficients, "sd_site__Intercept"}
    assert fit.estimates["sd_site__Intercept"] == pytest.approx(np.exp(fit.theta["theta_1"]))


def test_ranef_estimates_and_errors_match_glmmtmb(random_slopes_fit, glmmtmb_reference):
    table = random_slopes_fit.ranef()["Subject"]
    for column, key in (("Estimate", "estimate"), ("Est.Error", "error")):
        actual = [*table["Intercept"][column], *table["Days"][column]]
        assert_allclose(actual, glmmtmb_reference["ranef"][key], atol=5e-3)
    subject_slopes = random_slopes_fit.coef()["Subject"]["Days"]["Estimate"]
    assert_allclose(subject_slopes, table["Days"]["Estimate"] + random_slopes_fit.estimates["b_Days"])


def test_fixef_and_varcorr_match_glmmtmb_in_posterior_layout(random_slopes_fit):
    table = random_slopes_fit.fixef()
    *_, log_sd, log_slope_sd, t = CASES[0]["theta"]
    assert list(table.index) == ["Intercept", "Days"] and list(table) == ["Estimate", "Est.Error", "Q2.5", "Q97.5"]
    assert_allclose(table["Estimate"], CASES[0]["theta"][:2], rtol=1e-5)
    assert_allclose(table["Est.Error"], np.sqrt(np.diag(CASES[0]["vcov"]))[:2], rtol=1e-3)
    intervals = random_slopes_fit.confint(["b_Intercept", "b_Days"]).iloc[:, :2]
    assert_allclose(table[["Q2.5", "Q97.5"]], intervals, rtol=1e-6)
    tables = random_slopes_fit.varcorr()
    covariance = tables["Subject"]["cov"].loc["Intercept", ("Days", "Estimate")]
    assert covariance == pytest.approx(np.exp(log_sd + log_slope_sd) * t / np.hypot(1, t), rel=5e-3)
    assert tables["residual__"]["sd"]["Estimate"].item() == pytest.approx(np.exp(CASES[0]["theta"][2]), rel=1e-4)


def test_fitted_estimates_and_errors_match_glmmtmb(zero_inflated_fit, glmmtmb_reference):
    table = zero_inflated_fit.fitted().iloc[[0, 99, 643]]
    assert_allclose(table["Estimate"], glmmtmb_reference["fitted"]["fit"], rtol=1e-4)
    assert_allclose(table["Est.Error"], glmmtmb_reference["fitted"]["se.fit"], rtol=2e-3)


def test_profile_intervals_match_lme4(random_slopes_fit, glmmtmb_reference):
    names = ["sd_Subject__Intercept", "cor_Subject__Intercept__Days", "sd_Subject__Days", "sigma"]
    table = random_slopes_fit.confint([*names, "b_Intercept", "b_Days"], method="profile")
    assert_allclose(table[["lower", "upper"]], glmmtmb_reference["profile"], rtol=1e-3)
