"""Bounds and constants in the model's priors, against closed forms and equivalent models."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
SLEEPSTUDY = fs.load_dataset("sleepstudy")
RNG = np.random.default_rng(5)
X = RNG.normal(size=(60, 5)) + RNG.normal(size=(60, 1))
DATA = pd.DataFrame(X, columns=list("abcde")).assign(y=X @ [1, -1, 0.3, -0.5, 2] + RNG.normal(size=60))
SAMPLE_OPTIONS = {"seed": 1, "progress": False, "cores": 1}


def fit_sleepstudy(formula, *priors):
    return fs.Model(formula, SLEEPSTUDY, prior=list(priors)).mle()


def test_mle_prior_densities_of_model_are_ignored():
    model = fs.Model("y ~ a", DATA, prior=fs.set_prior("normal(0, 0.1)"), sample_prior="only")
    assert_allclose(model.mle().estimates, fs.Model("y ~ a", DATA).mle().estimates)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e6])
def test_mle_bounded_coefficients_equal_bounded_least_squares(scale):
    prior = fs.set_prior("", lb=0, ub=1.5 * scale)
    with pytest.warns(fs.FrmstanWarning, match="on the bound"):
        fit = fs.Model("y ~ a + b + c + d + e", DATA.assign(y=scale * DATA.y), prior=prior).mle()
    expected = optimize.lsq_linear(X - X.mean(axis=0), DATA.y - DATA.y.mean(), (0, 1.5), "bvls")
    slopes = fit.estimates.iloc[1:6]
    assert_allclose(slopes / scale, expected.x, atol=1e-7)
    assert fit.convergence.converged and fit.df == 7
    assert fit.convergence.boundary == tuple(slopes.index[expected.active_mask != 0])
    assert list(fit.fixef()["Est.Error"].iloc[1:].isna()) == list(expected.active_mask != 0)


def test_mle_inactive_bounds_change_nothing(random_slopes_fit):
    priors = fs.set_prior("", lb=-1e6, ub=1e6), fs.set_prior("", "sd", ub=90), fs.set_prior("", "sigma", lb=2, ub=80)
    fit = fit_sleepstudy("Reaction ~ Days + (Days | Subject)", *priors)
    assert fit.convergence.problems == () and list(fit.theta.index) == list(random_slopes_fit.theta.index)
    assert_allclose(fit.estimates, random_slopes_fit.estimates, rtol=1e-4)
    assert_allclose(fit.se, random_slopes_fit.se, rtol=1e-3)


def test_mle_active_bound_gives_conditional_errors_and_one_sided_profile():
    fit = fit_sleepstudy("Reaction ~ Days", fs.set_prior("", ub=5))
    offset_fit = fit_sleepstudy("Reaction ~ offset(5 * Days)")
    assert fit.estimates["b_Days"] == 5 and fit.loglik == pytest.approx(offset_fit.loglik)
    assert_allclose(fit.se, [offset_fit.se["b_Intercept"], np.nan, offset_fit.se["sigma"]], rtol=1e-4)
    assert_allclose(fit.fitted(), offset_fit.fitted(), rtol=1e-4)
    assert_allclose(fit.predict(seed=1)["Estimate"], fit.fitted()["Estimate"], atol=4)
    lower, upper, _ = fit.confint("b_Days", method="profile").iloc[0]
    loglik_difference = fit.loglik - fit_sleepstudy(f"Reaction ~ offset({lower} * Days)").loglik
    assert upper == 5 and 2 * loglik_difference == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-3)
    assert fit.marginal_loglik(fit.theta + np.array([0, 0.1, 0])) == -np.inf
    assert pickle.loads(pickle.dumps(fit)).estimates["b_Days"] == 5


def test_intervals_near_bound_end_at_bound():
    fit = fit_sleepstudy("Reaction ~ Days", fs.set_prior("", ub=11))
    assert fit.fixef().loc["Days", "Q97.5"] == fit.summary().table.loc["b_Days", "u-95% CI"] == 11
    assert fit.confint("b_Days", method="profile")["upper"].item() == pytest.approx(11)


@pytest.mark.parametrize(
    ("formula", "family", "class_", "bound", "value"),
    [
        ("Reaction ~ Days", "gaussian", "sigma", "lb", 60),
        ("Reaction ~ Days", "gaussian", "Intercept", "ub", 290),
        ("Reaction ~ Days", "student", "nu", "ub", 2),
        ("Reaction ~ Days + (1 | Subject)", "gaussian", "sd", "ub", 10),
        ("Reaction ~ Days + (Days | Subject)", "gaussian", "sd", "lb", 40),
        ("Reaction ~ s(Days, k = 5)", "gaussian", "sds", "lb", 30),
        ("Reaction ~ Days + ar(gr = Subject)", "gaussian", "ar", "ub", 0.3),
        ("Reaction ~ ar1(0 + factor(Days) | Subject)", "gaussian", "rho", "ub", 0.5),
        ("Reaction ~ mo(Days)", "Gamma(link = 'log')", "b", "ub", 0.01),
    ],
)
def test_mle_active_bound_of_any_class_equals_constant(formula, family, class_, bound, value):
    priors = fs.set_prior("", class_, **{bound: value}), fs.set_prior(f"constant({value})", class_)
    bounded, fixed = (fs.Model(formula, SLEEPSTUDY, family, prior=prior).mle() for prior in priors)
    assert bounded.convergence.converged and bounded.loglik == pytest.approx(fixed.loglik, abs=1e-5)
    assert bounded.df == fs.Model(formula, SLEEPSTUDY, family).mle().df > fixed.df
    assert_allclose(bounded.estimates, fixed.estimates, rtol=1e-3, atol=1e-4)


def test_mle_bound_wider_than_default_is_used():
    y = stats.t.ppf(np.linspace(0.002, 0.998, 200), 0.6)
    fit = fs.Model("y ~ 1", {"y": y}, "student", prior=fs.set_prior("", "nu", lb=0.1)).mle()
    assert fit.estimates["nu"] == pytest.approx(stats.t.fit(y)[0], rel=1e-3)


def test_mle_with_bound_under_separation_converges_to_bound():
    data = {"y": np.repeat([1, 0, 0], [12, 8, 20]), "f": np.repeat(["a", "b"], 20)}
    fit = fs.Model("y ~ f", data, "bernoulli", prior=fs.set_prior("", lb=-60)).mle()
    assert fit.convergence.converged and fit.estimates["b_fb"] == -60


def test_mle_constant_is_reported_but_not_counted_in_df():
    priors = fs.set_prior("constant(0)") + fs.set_prior("normal(0, 0.01)", coef="a")
    fit, expected = fs.Model("y ~ a + b", DATA, prior=priors).mle(), fs.Model("y ~ a", DATA).mle()
    assert (fit.df, fit.aic) == (expected.df, pytest.approx(expected.aic))
    assert list(fit.summary().table.loc["b_b"]) == list(fit.fixef().loc["b"]) == [0, 0, 0, 0]
    assert_allclose(fit.fitted(), expected.fitted(), rtol=1e-4)
    assert "maximum likelihood" in str(fit)


def test_map_fit_keeps_bounds_and_constants_of_model():
    priors = fs.set_prior("", lb=-0.2) + fs.set_prior("constant(1)", "sigma") + fs.set_prior("constant(2)", coef="e")
    model = fs.Model("y ~ a + b + e", DATA, prior=priors)
    fit = model.mle(prior=fs.set_prior("normal(0, 0.5)", ub=9))
    design = np.vstack([X[:, :2] - X[:, :2].mean(axis=0), 2 * np.eye(2)])
    target = DATA.y - 2 * DATA.e
    expected = optimize.lsq_linear(design, np.r_[target - target.mean(), 0, 0], (-0.2, 9), "bvls").x
    assert_allclose(fit.estimates[["b_a", "b_b", "b_e", "sigma"]], [*expected, 2, 1], rtol=1e-6)
    with pytest.warns(fs.FrmstanWarning, match=r"no effect, because the model fixes it with constant\(1\)"):
        assert model.mle(prior=fs.set_prior("exponential(1)", "sigma")).estimates["sigma"] == 1
    assert model.mle(prior=fs.set_prior("constant(3)", "sigma")).estimates["sigma"] == 3


@pytest.mark.parametrize("prior", [None, "flat", "likelihood", fs.set_prior("normal(0, 99)")], ids=str)
def test_sample_from_fit_stays_in_parameter_space(prior):
    priors = fs.set_prior("", ub=5) + fs.set_prior("constant(50)", "sigma")
    fit = fs.Model("Reaction ~ Days", SLEEPSTUDY, prior=priors).mle(prior=fs.set_prior("normal(0, 999)"))
    draws = fit.sample(2, 500, prior=prior, **SAMPLE_OPTIONS).as_draws()
    center, sd = np.polyfit(SLEEPSTUDY.Days, SLEEPSTUDY.Reaction, 1)[0], 50 / SLEEPSTUDY.Days.std(ddof=0) / np.sqrt(180)
    assert draws["b_Days"].max() < 5 and (draws["sigma"] == 50).all()
    expected_mean = stats.truncnorm.mean(-np.inf, (5 - center) / sd, center, sd)
    assert draws["b_Days"].mean() == pytest.approx(expected_mean, abs=0.06)


def test_metropolis_and_likelihood_sampling_respect_bounds():
    fit = fit_sleepstudy("Reaction ~ Days", fs.set_prior("", ub=11))
    for post in (fit.metropolis(2, 200, seed=1), fit.sample(1, 200, prior="likelihood", bounds=4, **SAMPLE_OPTIONS)):
        assert 10.8 < post.as_draws()["b_Days"].max() <= 11
