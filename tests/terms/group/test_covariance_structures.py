"""The covariance structures, against SciPy and the glmmTMB fits that glmmtmb_structures.R stored."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support.densities import assert_log_jacobian_matches, assert_same_density
from support.group_cases import (
    DATA,
    GLMMTMB_REFERENCE,
    GROUP_TERMS,
    PANEL_DATA,
    build_group_model,
    make_decaying_covariance,
    make_random_draws,
)

import frmstan as fs
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import const
from frmstan.ir.functions.correlations import matern_correlation


@pytest.mark.parametrize("case", GLMMTMB_REFERENCE["cases"], ids=lambda case: case["formula"])
def test_structure_mle_matches_glmmtmb(case):
    fit = fs.Model(case["formula"], PANEL_DATA, case["family"], data2={"A": np.array(GLMMTMB_REFERENCE["A"])}).mle()
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-4)
    np.testing.assert_allclose(fit.estimates[["b_Intercept", "b_x"]], case["beta"], atol=1e-3)
    theta = fit.theta.filter(like="theta_").to_numpy()
    normalize_signs = np.abs if "rr(" in case["formula"] else np.asarray  # the signs of loadings are not identified
    np.testing.assert_allclose(normalize_signs(theta), normalize_signs(case["theta"]), atol=5e-3)


@pytest.mark.parametrize("smoothness", [0.05, 0.5, 1, 2.5, 30])
@pytest.mark.parametrize("min_distance", [1e-4, 0.3, 80])
def test_matern_correlation_matches_bessel_formula(smoothness, min_distance):
    x = min_distance * np.array([1, 3, 40, 2000])
    log_bessel = np.log(special.kve(smoothness, x)) - x
    expected = np.exp(smoothness * np.log(x) + log_bessel - special.gammaln(smoothness) - (smoothness - 1) * np.log(2))
    actual = evaluate_constant(matern_correlation(const(x.tolist()), const(min_distance), const(smoothness), ""))
    np.testing.assert_allclose(actual, expected, atol=2e-9, rtol=0)


@pytest.mark.parametrize("term", GROUP_TERMS[:14])
def test_structure_default_priors_are_proper(term):
    model = build_group_model(f"y ~ 1 + {term}", sample_prior="only")
    assert "(flat)" not in set(model.get_prior()["prior"])


def test_structure_user_priors_apply_to_sd_and_rho():
    prior = fs.set_prior("beta(2, 2)", "rho", lb=0) + fs.set_prior("constant(2)", "sd", "factort", "g")
    model = build_group_model("y ~ ar1(0 + factor(t) | g)", prior=prior)
    draws = make_random_draws(model)
    assert (draws["sd_g__factort"] == 2).all() and (draws["rho_g__factort"] > 0).all()
    post = model.from_draws(draws)
    uniform_model = model.update(prior=fs.set_prior("constant(2)", "sd") + fs.set_prior("uniform(0, 1)", "rho", lb=0))
    rho = draws["rho_g__factort"]
    log_prior_ratio = post.log_prior() - uniform_model.from_draws(draws).log_prior()
    np.testing.assert_allclose(log_prior_ratio, np.log(6 * rho * (1 - rho)))


def test_range_default_prior_scales_with_coordinates():
    def get_range_prior(data):
        priors = build_group_model("y ~ exp(0 + numFactor(t) | g)", data=data).get_prior()
        return priors.query("`class` == 'range'")["prior"].iloc[0]

    assert get_range_prior(DATA) == "lognormal(0.69, 1.5)"
    assert get_range_prior(DATA.assign(t=DATA["t"] * 1000)) == "lognormal(7.6, 1.5)"


def test_explain_reports_blocks_that_stay_centered():
    model = build_group_model("y ~ toep(0 + factor(t) | g) + ar1(0 + factor(t) | h)", reparameterize=True)
    assert "toep(0 + factor(t) | g): centred; its lag correlations" in model.explain()
    assert model.choices["ar1(0 + factor(t) | h)"] == "non-centred"


def test_equalto_shuffled_matrix_is_matched_by_label():
    labels, order = [f"f{level}" for level in "abcde"], [3, 0, 4, 1, 2]
    by_coefficient = pd.DataFrame(make_decaying_covariance(5), index=labels, columns=labels).iloc[order, order]
    by_level = by_coefficient.rename(index=lambda label: label[1:], columns=lambda label: label[1:])
    for matrix in (by_coefficient, by_level):
        (block,) = fs.Model("y ~ equalto(0 + f | g, A)", PANEL_DATA, data2={"A": matrix}).ir.blocks
        np.testing.assert_allclose(evaluate_constant(block.scale), np.linalg.cholesky(make_decaying_covariance(5)))


def test_num_factor_coordinates_with_same_digits_get_distinct_labels():
    data = DATA.assign(a=np.where(DATA["east"], 1, 11), b=np.where(DATA["east"], 11, 1))
    (block,) = build_group_model("y ~ exp(0 + numFactor(a, b) | g)", data=data).ir.blocks
    assert [coefficient.label for coefficient in block.coefficients] == ["numFactorab11_1", "numFactorab1_11"]


@pytest.mark.parametrize(
    ("formula", "family", "expected_choice"),
    [
        ("y ~ x + (1 | h) + toep(0 + factor(t) | g)", "gaussian", "integrated out"),
        ("y ~ x + cs(x + x2 + w1 + w2 | g)", "gaussian", "integrated out"),
        ("y ~ x + ar1(0 + factor(t) | g); sigma ~ x", "gaussian", "partly centred"),
        ("count ~ x + (1 | g) + (1 | h) + exp(0 + numFactor(t) | g)", "poisson", "partly centred"),
    ],
)
def test_wide_block_optimized_density_matches_unoptimized(formula, family, expected_choice):
    model = build_group_model(formula, family)
    assert model.choices[model.ir.blocks[-1].term_label] == expected_choice
    assert model.choices.get("look up effects", False) == ("cs(" not in formula)
    assert_same_density(model)


def test_wide_block_partial_centering_has_correct_log_jacobian():
    model = build_group_model("count ~ x + gau(0 + numFactor(t) | g)", "poisson")
    assert model.choices["gau(0 + numFactor(t) | g)"] == "partly centred"
    assert_log_jacobian_matches(model)


@pytest.mark.slow
@pytest.mark.parametrize(("formula", "family"), [("y ~ x + toep", "gaussian"), ("count ~ x + hetar1", "poisson")])
def test_structure_posterior_mixes_and_agrees_with_mle(formula, family):
    model = fs.Model(f"{formula}(0 + f | g)", PANEL_DATA, family)
    post, fit = model.sample(chains=2, draws=400, seed=1, progress=False), model.mle()
    names = [name for name in fit.estimates.index if name.startswith(("b_", "sd_", "rho_"))]
    assert (post.neff_ratio()[names] > 0.15).all()
    assert (np.abs(post.as_draws()[names].mean() - fit.estimates[names]) < 1.5 * fit.se[names]).all()


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ar2(0 + factor(t) | g)", "Choose from .*'ar1'"),
        ("ar1(factor(t) | g)", "a coefficient for each time"),
        ("ar1(0 + t | g)", "two or more coefficients"),
        ("ar1(0 + factor(sqrt(t)) | g)", "regular grid"),
        ("cs(x || g)", "one bar"),
        ("ar1(0 + factor(t) | g, d = 2)", "no argument 'd'"),
        ("exp(0 + h | g)", "numFactor"),
        ("ou(0 + numFactor(east, t) | g)", "one coordinate"),
        ("rr(x | g, d = 3)", "from 1 to 2"),
        ("propto(x | g)", "needs the argument 'M'"),
        ("equalto(x | g, K)", "has 5 rows"),
    ],
)
def test_structure_with_invalid_arguments_raises(term, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_group_model(f"y ~ {term}")


def test_rr_asymmetric_loading_prior_raises():
    with pytest.raises(fs.FrmstanError, match="signs of the loadings are not identified"):
        build_group_model("y ~ rr(x | g)", prior=fs.set_prior("normal(1, 1)", "loading"))
