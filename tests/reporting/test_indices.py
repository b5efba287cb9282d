"""Probabilities of direction and ROPE match bayestestR on the same draws, and closed forms under maximum likelihood."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs
from frmstan.draws.edits import LIKELIHOOD, ProgramEdit

CASES, REFERENCES = (
    json.loads(Path(__file__).with_name(f"r_{name}.json").read_text(encoding="utf-8"))["rope"]
    for name in ("cases", "references")
)


@pytest.mark.parametrize("name", CASES)
def test_indices_match_bayestestr(name):
    (dataset, formula, family), expected = CASES[name], REFERENCES[name]
    fit = make_synthetic_posterior(fs.Model(formula, fs.load_dataset(dataset), family))
    table = fit.parameter_table()
    assert list("b_" + table.index) == expected["names"]
    np.testing.assert_allclose(table["ROPE_high"], expected["limit"])
    np.testing.assert_allclose(table["pd"], expected["pd"])
    np.testing.assert_allclose(table["ROPE_Percentage"], expected["default"])
    np.testing.assert_allclose(fit.rope(range=(-0.3, 0.6), ci=1)["ROPE_Percentage"], expected["full"])
    np.testing.assert_allclose(fit.rope(range=(-0.3, 0.6), ci=0.89)["ROPE_Percentage"], expected["central"])


def test_indices_maximum_likelihood_use_normal_approximation():
    fit = fs.Model("count ~ zAge", fs.load_dataset("epilepsy"), "poisson").mle()
    estimate, se = fit.estimates["b_zAge"], fit.se["b_zAge"]
    assert fit.p_direction("zAge", null=estimate + se)["pd"].item() == pytest.approx(norm.cdf(1), rel=1e-5)
    proportion = fit.rope("zAge", (estimate - 5 * se, estimate + se), 0.9)["ROPE_Percentage"].item()
    assert proportion == pytest.approx((norm.cdf(1) - 0.05) / 0.9, rel=1e-5)
    ratios = fit.ratios().rope(np.exp([estimate - 5 * se, estimate + se]), 0.9).p_direction()
    assert ratios["ROPE_Percentage"].item() == pytest.approx(proportion)
    assert ratios["pd"].item() == pytest.approx(1 - ratios["p"].item() / 2)


def test_rope_default_follows_scale_of_each_predictor():
    data = fs.load_dataset("sleepstudy")
    formula = "bf(Reaction ~ 1, sigma ~ 1) + bf(Days ~ a, a ~ 1, nl = TRUE, family = poisson)"
    fit = make_synthetic_posterior(fs.Model(formula, data))
    limits = {"Reaction_Intercept": 0.1 * data["Reaction"].std(), "sigma_Reaction_Intercept": 0.1}
    assert fit.rope()["ROPE_high"].to_dict() == pytest.approx(limits | {"Days_a_Intercept": np.nan}, nan_ok=True)
    assert fit.rope(range={"Days_a_Intercept": (-1, 2)}).loc["Days_a_Intercept", "ROPE_high"] == 2


def test_indices_of_contrasts_follow_sorted_rows():
    fit = make_synthetic_posterior(fs.Model("incidence ~ period", fs.load_dataset("cbpp"), "poisson"))
    table = fit.emmeans("period", scale="response").contrast("pairwise").sort_values("Estimate")
    draws, result = table.draws, table.p_direction().rope((0.8, 1.25), ci=1)
    np.testing.assert_allclose(result["pd"], np.maximum((draws > 1).mean(axis=0), (draws < 1).mean(axis=0)))
    np.testing.assert_allclose(result["ROPE_Percentage"], ((draws > 0.8) & (draws < 1.25)).mean(axis=0))


@pytest.mark.parametrize("arguments", [{"range": 0.1}, {"range": (1, -1)}, {"range": {"z": (0, 1)}}, {"ci": 95}])
def test_rope_invalid_arguments_raise(arguments):
    fit = make_synthetic_posterior(fs.Model("Reaction ~ Days", fs.load_dataset("sleepstudy")))
    with pytest.raises(fs.FrmstanError, match=r"must be|has no"):
        fit.rope(**arguments)


def test_tables_after_likelihood_edit_allow_only_results_of_draws():
    fit = make_synthetic_posterior(fs.Model("count ~ zAge + (1 | visit)", fs.load_dataset("epilepsy"), "poisson"))
    expected = fit.parameter_table(range=(-1, 1))
    fit.provenance = ProgramEdit((LIKELIHOOD,)).to_provenance()
    assert fit.parameter_table(range=(-1, 1)).equals(expected)
    assert len(fit.ranef_draws()) == 4 * fit.ndraws
    for method in (fit.ratios, fit.rope, fit.icc, fit.coef_draws):
        with pytest.raises(fs.FrmstanError, match="is not available"):
            method()
