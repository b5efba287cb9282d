"""Estimates, convergence reports and predictions of maximum likelihood fits, against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import frmstan as fs

RNG = np.random.default_rng(2)
DATA = pd.DataFrame({"x": RNG.normal(3, size=40), "z": RNG.normal(size=40), "g": np.arange(40) // 5})
DATA["y"] = 1 + 2 * DATA.x + RNG.normal(size=40)
DESIGN = np.column_stack([np.ones(40), DATA.x])
Z_975 = stats.norm.ppf(0.975)


def fit_with_warning(message, formula, data, family=None):
    with pytest.warns(fs.FrmstanWarning, match=message):
        return fs.Model(formula, data, family).mle()


def test_mle_of_linear_model_matches_least_squares():
    fit = fs.Model("y ~ x", DATA).mle()
    coefficients, (residual_ss,), *_ = np.linalg.lstsq(DESIGN, DATA.y)
    assert_allclose(fit.estimates, [*coefficients, np.sqrt(residual_ss / 40)], rtol=1e-7)
    assert_allclose(fit.vcov(), residual_ss / 40 * np.linalg.inv(DESIGN.T @ DESIGN), rtol=1e-4)
    assert fit.se["sigma"] == pytest.approx(fit.estimates["sigma"] / np.sqrt(80), rel=1e-4)
    assert fit.aic == pytest.approx(40 * np.log(2 * np.pi * np.e * residual_ss / 40) + 6)
    assert_allclose(fit.residuals(), DATA.y - DESIGN @ coefficients, atol=1e-7)
    wald, profile = (fit.confint("b_x", method=method).iloc[0] for method in ("wald", "profile"))
    assert wald["upper"] == pytest.approx(coefficients[1] + Z_975 * fit.se["b_x"])
    half_width = np.sqrt(40 * np.expm1(Z_975**2 / 40)) * fit.se["b_x"]
    assert profile["upper"] == pytest.approx(coefficients[1] + half_width, rel=1e-5)
    intervals = fit.confint(["sigma", "log_sigma"], level=0.8)
    assert_allclose(np.log(intervals.loc["sigma"]), intervals.loc["log_sigma"])


@pytest.mark.parametrize(("y_scale", "origin", "x_scale"), [(1e6, 0, 1), (1e-6, 0, 1e4), (1, 1e7, 1e-4)])
def test_mle_with_rescaled_data_is_equivariant(random_slopes_fit, y_scale, origin, x_scale):
    data = random_slopes_fit.model.data.eval(f"Reaction = Reaction * {y_scale} + {origin}")
    fit = random_slopes_fit.model.update(data=data.eval(f"Days = Days * {x_scale}")).mle()
    assert fit.convergence.problems == ()
    assert fit.loglik == pytest.approx(random_slopes_fit.loglik - 180 * np.log(y_scale), abs=1e-6)
    assert fit.se["b_Days"] == pytest.approx(random_slopes_fit.se["b_Days"] * y_scale / x_scale, rel=1e-3)


def test_mle_with_slope_on_calendar_years_is_not_singular(random_slopes_fit):
    fit = random_slopes_fit.model.update(data=random_slopes_fit.model.data.eval("Days = Days + 2000")).mle()
    assert fit.convergence.problems == () and fit.loglik == pytest.approx(random_slopes_fit.loglik, abs=1e-6)
    assert fit.se["sd_Subject__Days"] == pytest.approx(random_slopes_fit.se["sd_Subject__Days"], rel=1e-2)


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_mle_with_zero_residuals_is_not_converged():
    assert not fit_with_warning("did not converge", "y ~ x", DATA.assign(y=3.0)).convergence.converged


def test_mle_with_normal_prior_matches_ridge_regression():
    fit = fs.Model("y ~ x; sigma = 1", DATA).mle(prior=fs.set_prior("normal(0, 0.2)"))
    precision = DESIGN.T @ DESIGN + np.diag([0, 25])
    assert_allclose(fit.estimates, np.linalg.solve(precision, DESIGN.T @ DATA.y), rtol=1e-7)
    assert_allclose(fit.vcov(), np.linalg.inv(precision), rtol=1e-6)
    assert fit.loglik == pytest.approx(stats.norm.logpdf(DATA.y, DESIGN @ fit.estimates).sum())
    assert fit.marginal_loglik(fit.theta, gradient=True)[1][1] == pytest.approx(25 * fit.estimates["b_x"], rel=1e-5)
    assert "maximum a posteriori" in str(fit)


def test_mle_with_priors_maximizes_density_of_theta(random_slopes_fit):
    priors = fs.set_prior("exponential(2)", "sd", coef="Days", group="Subject") + fs.set_prior("lkj(3)", "cor")
    fit = random_slopes_fit.model.mle(prior=priors)

    def compute_negative_log_posterior(theta):
        log_prior = -2 * np.exp(theta[4]) + theta[4] - (2 + 1.5) * np.log1p(theta[5] ** 2)
        return -random_slopes_fit.marginal_loglik(theta) - log_prior

    assert_allclose(optimize.approx_fprime(fit.theta.to_numpy(), compute_negative_log_posterior, 1e-7), 0, atol=1e-4)


def test_mle_with_zero_sd_flags_singular_term_and_profiles_it():
    data = DATA.assign(y=DATA.y - DATA.groupby("g").y.transform("mean"))
    fit = fit_with_warning(r"Singular fit: .*\(1 \| g\)", "y ~ 1 + (1 | g)", data)
    assert fit.convergence.converged and fit.convergence.singular == ("(1 | g)",)
    assert fit.loglik == pytest.approx(fs.Model("y ~ 1", data).mle().loglik, abs=1e-6)
    assert fit.se.isna().to_dict() == {"b_Intercept": False, "sd_g__Intercept": True, "sigma": False}
    lower, upper, _ = fit.confint("sd_g__Intercept", method="profile").iloc[0]
    optimum = optimize.minimize(lambda coordinates: -fit.marginal_loglik([*coordinates, np.log(upper)]), fit.theta[:2])
    assert lower == 0 and 2 * (fit.loglik + optimum.fun) == pytest.approx(Z_975**2, rel=1e-3)
    assert "Singular fit" in str(fit.summary())
    assert fit.model.mle(prior=fs.set_prior("exponential(1)", "sd")).convergence.problems == ()


def test_mle_with_perfect_correlation_flags_singular_fit():
    z = np.tile(DATA.z[:5], 8)
    data = DATA.assign(z=z, y=np.tile(DATA.y[:5], 8) + (DATA.g - 3.5) * (1 + z))
    fit = fit_with_warning("Singular fit", "y ~ z + (z | g)", data)
    assert fit.estimates["cor_g__Intercept__z"] == pytest.approx(1, abs=1e-5)
    assert fit.convergence.positive_definite and fit.se["b_z"] > 0


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_mle_with_quasi_separation_flags_only_separated_coefficients(family):
    data = DATA.assign(f=np.where(DATA.g == 0, "b", "a"), y=(np.arange(40) % 2) * (DATA.g > 0))
    fit = fit_with_warning("Separation", "y ~ z + f", data, family)
    assert not fit.convergence.converged and fit.convergence.separation == ("b_fb",)
    reduced_fit = fs.Model("y ~ z", data[data.f == "a"], family).mle()
    assert_allclose(fit.se, [*reduced_fit.se, np.nan], rtol=1e-3)
    assert fit.model.mle(prior=fs.set_prior("normal(0, 2.5)")).convergence.problems == ()


def test_mle_with_complete_separation_has_no_standard_errors():
    fit = fit_with_warning("Separation", "y ~ x", DATA.assign(y=(DATA.x > 3).astype(int)), "bernoulli")
    assert fit.se.isna().all() and fit.fitted()["Est.Error"].isna().all()


def test_mle_with_unidentified_variances_names_them():
    data = DATA.assign(row=range(40))
    fit = fit_with_warning("not positive definite.*'log_sigma', 'theta_1'", "y ~ x + (1 | row)", data)
    assert not fit.convergence.positive_definite and fit.se[["sigma", "sd_row__Intercept"]].isna().all()


def test_mle_flags_shape_at_boundary():
    data = DATA.assign(y=3 + np.arange(40) % 3)
    fit = fit_with_warning("boundary of the range of 'log_shape'", "y ~ x", data, "negbinomial")
    poisson_fit = fs.Model("y ~ x", data, "poisson").mle()
    assert fit.convergence.boundary == ("log_shape",) and fit.loglik == pytest.approx(poisson_fit.loglik, abs=1e-5)
    assert_allclose(fit.se[:2], poisson_fit.se, rtol=1e-3)
    assert fit.confint("shape", method="profile").iloc[0]["upper"] == np.inf


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ x + I(2 * x) + z", "gaussian", "'b_x', 'b_I2MUx': the columns are constant or collinear"),
        ("y ~ (1 | gr(g, dist = 'student'))", "gaussian", "not normal"),
        ("y ~ me(x, abs(z))", "gaussian", "cannot integrate out"),
        ("y ~ x", "asym_laplace", "non-differentiable point"),
    ],
)
def test_mle_of_unsupported_model_raises(formula, family, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model(formula, DATA, family).mle()


def test_conditional_effects_have_posterior_layout_and_wald_band_on_link_scale():
    model = fs.Model("y ~ x", DATA.assign(y=(DATA.y + 3 * DATA.z > 7).astype(int)), "bernoulli")
    fit = model.mle()
    frame = fit.conditional_effects(prob=0.9)["x"]
    design = np.column_stack([np.ones(100), frame["x"]])
    eta, standard_error = design @ fit.estimates, np.sqrt(np.einsum("ij,jk,ik->i", design, fit.vcov(), design))
    for column, z in (("estimate__", 0), ("lower__", stats.norm.ppf(0.05)), ("upper__", stats.norm.ppf(0.95))):
        assert_allclose(frame[column], stats.logistic.cdf(eta + z * standard_error), rtol=1e-3)
    posterior_frame = model.from_draws(pd.DataFrame([fit.estimates] * 2)).conditional_effects()["x"]
    assert list(frame) == list(posterior_frame) and frame.attrs == posterior_frame.attrs | {"band": "wald"}
    assert_allclose(frame["estimate__"], posterior_frame["estimate__"])


def test_prediction_errors_include_new_group_and_residual_variance(random_slopes_fit):
    fit, newdata = random_slopes_fit, pd.DataFrame({"Days": [0], "Subject": ["new"]})
    expected_se = np.hypot(fit.estimates["sd_Subject__Intercept"], fit.se["b_Intercept"])
    assert fit.fitted(newdata, "~0").iloc[0]["Est.Error"] == pytest.approx(fit.se["b_Intercept"], rel=1e-4)
    new_group = fit.fitted(newdata, allow_new_levels=True, seed=1).iloc[0]
    assert new_group["Est.Error"] == pytest.approx(expected_se, rel=0.1)
    assert fit.conditional_effects(re_formula=None, seed=1)["Days"]["se__"][0] == pytest.approx(expected_se, rel=0.1)
    fitted, predicted = fit.fitted(), fit.predict(seed=1)
    assert_allclose(predicted["Est.Error"], np.hypot(fitted["Est.Error"], fit.estimates["sigma"]), rtol=0.06)
    with pytest.raises(fs.FrmstanError, match="allow_new_levels"):
        fit.fitted(newdata)
    with pytest.raises(fs.FrmstanError, match="no draws"):
        fit.fitted(ndraws=10)


def test_pickle_round_trip_keeps_standard_errors(random_slopes_fit):
    assert_allclose(pickle.loads(pickle.dumps(random_slopes_fit)).se, random_slopes_fit.se)
