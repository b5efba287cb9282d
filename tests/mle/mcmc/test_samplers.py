"""MCMC from a maximum likelihood fit: `sample`, `metropolis` and `check_laplace`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
SAMPLE_OPTIONS = {"seed": 1, "progress": False}
DATA = pd.DataFrame({"y": [1.2, -0.4, 2.9, 0.3, 1.8, 0.9, -1.1, 2.2]})
SUM_OF_SQUARES = 7 * DATA.y.var()


@pytest.fixture(scope="module")
def intercept_fit():
    return fs.Model("y ~ 1", DATA).mle()


def assert_posterior_mean(post, name, expected):
    """Assert that the mean of the variable `name` is within four Monte Carlo standard errors of `expected`."""
    draws = post.as_draws(name)[name]
    assert abs(draws.mean() - expected) < 4 * draws.std() / np.sqrt(post.ess(name)["Bulk_ESS"].item())


def compute_mean_log_sigma(df):
    """Return the mean of log(sigma) if SUM_OF_SQUARES / sigma^2 is chi-squared with `df` degrees of freedom."""
    return (np.log(SUM_OF_SQUARES / 2) - special.digamma(df / 2)) / 2


def test_sample_prior_likelihood_is_flat_in_log_sigma_and_prior_flat_in_sigma(intercept_fit):
    with pytest.warns(fs.FrmstanWarning, match="implicit improper priors"):
        likelihood_post = intercept_fit.sample(draws=2500, prior="likelihood", **SAMPLE_OPTIONS)
    assert_posterior_mean(likelihood_post, "log_sigma", compute_mean_log_sigma(7))
    assert_posterior_mean(
        intercept_fit.sample(draws=2500, prior="flat", **SAMPLE_OPTIONS), "log_sigma", compute_mean_log_sigma(6)
    )
    assert set(likelihood_post.prior_summary()["prior"]) == {"(flat)"} and not likelihood_post.log_prior().any()


@pytest.mark.slow
def test_metropolis_matches_closed_form_without_priors(intercept_fit):
    post = intercept_fit.metropolis(draws=2000, seed=1)
    assert_posterior_mean(post, "log_sigma", compute_mean_log_sigma(7))
    assert_posterior_mean(post, "b_Intercept", DATA.y.mean())
    assert 0.3 < post.provenance["acceptance_rate"] < 0.55


def test_metropolis_with_warmup_and_thin_returns_requested_draws(zero_inflated_fit):
    post = zero_inflated_fit.metropolis(chains=2, draws=37, warmup=3, thin=1, seed=4)
    thetas = post.as_draws(list(zero_inflated_fit.theta.index))
    assert thetas.shape == (74, 5)
    thinned = zero_inflated_fit.metropolis(chains=2, draws=12, warmup=4, thin=3, seed=4).as_draws(list(thetas))
    assert_allclose(thinned.loc[1], thetas.loc[1][3::3])
    expected_lp = [zero_inflated_fit.marginal_loglik(theta) for theta in thetas.values[:5]]
    assert_allclose(post.as_draws()["lp__"][:5], expected_lp, rtol=1e-6)
    assert zero_inflated_fit.metropolis(1, 20, 0, 1, tune=1e4).provenance["acceptance_rate"] == 0
    with pytest.raises(fs.FrmstanError, match="integrated out"):
        post.ranef()


def test_sample_from_fit_uses_program_of_model_and_adds_theta(random_slopes_fit, tmp_path):
    post = random_slopes_fit.sample(draws=300, **SAMPLE_OPTIONS)
    draws = post.as_draws()
    assert post.stancode() == random_slopes_fit.model.stancode()
    assert_allclose(np.exp(draws[["theta_1", "theta_2"]]), draws[["sd_Subject__Intercept", "sd_Subject__Days"]])
    assert_allclose(draws["theta_3"] / np.hypot(1, draws["theta_3"]), draws["cor_Subject__Intercept__Days"])
    post.save(tmp_path / "fit")
    assert_allclose(fs.load(tmp_path / "fit").as_draws("theta_3"), draws[["theta_3"]])


def test_sample_prior_precedence_is_call_then_fit_then_model():
    model_priors = fs.set_prior("normal(0, 9)", "Intercept") + fs.set_prior("exponential(9)", "sigma")
    fit = fs.Model("y ~ 1", DATA, prior=model_priors).mle(prior=fs.set_prior("exponential(2)", "sigma"))

    def get_resolved_priors(**arguments):
        return list(fit.sample(1, 20, **SAMPLE_OPTIONS, **arguments).prior_summary()["prior"])

    assert get_resolved_priors() == ["normal(0, 9)", "exponential(2)"]
    assert get_resolved_priors(prior=fs.set_prior("exponential(3)", "sigma")) == ["normal(0, 9)", "exponential(3)"]
    assert get_resolved_priors(prior="flat") == ["(flat)"] * 2
    assert "prior_sigma" in fit.sample(1, 20, sample_prior="yes", **SAMPLE_OPTIONS).variables
    with pytest.warns(fs.FrmstanWarning, match="outside the priors' bounds"):
        post = fit.sample(1, 20, prior=fs.set_prior("", "sigma", lb=4, ub=9), **SAMPLE_OPTIONS)
    assert post.as_draws()["sigma"].min() > 4


def test_sample_with_bounds_limits_theta_and_reports_draws_near_bounds(random_slopes_fit):
    with pytest.warns(fs.FrmstanWarning, match="near their bounds for 'b_Intercept"):
        post = random_slopes_fit.sample(1, 300, 200, prior="likelihood", bounds=1, **SAMPLE_OPTIONS)
    theta, standard_errors = random_slopes_fit.theta, np.sqrt(np.diag(random_slopes_fit.vcov(full=True)))
    distances = (post.as_draws(list(theta.index)) - theta).abs() / standard_errors
    assert distances.max().between(0.95, 1).all()
    assert post.provenance["near_bounds"] == pytest.approx((distances > 0.9).mean().to_dict())
    assert "z_Subject" not in post.stancode()


def test_check_laplace_passes_regular_model_and_warns_for_small_samples(intercept_fit):
    counts = pd.DataFrame({"x": np.linspace(0, 1, 50), "y": 20 + np.arange(50) // 3})
    table = fs.Model("y ~ x", counts, "poisson").mle().check_laplace(**SAMPLE_OPTIONS)
    assert list(table) == ["parameter", "ml", "post_mean", "wald_se", "post_sd", "z_shift", "sd_ratio", "ess_bulk"]
    assert table["z_shift"].abs().max() < 0.15 and table["sd_ratio"].between(0.88, 1.12).all()
    with pytest.warns(fs.FrmstanWarning, match="doubtful for .*'log_sigma'"):
        fs.Model("y ~ 1", DATA[:3]).mle().check_laplace(**SAMPLE_OPTIONS)
    with pytest.warns(fs.FrmstanWarning, match="comparison is unreliable"):
        intercept_fit.check_laplace(draws=20, **SAMPLE_OPTIONS)


def test_check_laplace_of_map_fit_includes_prior(intercept_fit):
    fit = intercept_fit.model.mle(prior=fs.set_prior("inv_gamma(6, 0.001)", "sigma"))
    row = fit.check_laplace(draws=2000, **SAMPLE_OPTIONS).iloc[1]
    assert abs(row["post_mean"] - compute_mean_log_sigma(13)) < 4 * row["post_sd"] / np.sqrt(row["ess_bulk"])


@pytest.mark.slow
def test_sample_with_laplace_matches_full_posterior_without_group_effects(intercept_fit):
    pytest.importorskip("nutpie")
    model = fs.Model("Reaction ~ 1 + (1 | Subject)", fs.load_dataset("sleepstudy")[:50])
    post = model.mle().sample(1, 500, 100, laplace=True, **SAMPLE_OPTIONS)
    full_draws = model.sample(draws=4000, **SAMPLE_OPTIONS).as_draws()
    assert_posterior_mean(post, "theta_1", np.log(full_draws["sd_Subject__Intercept"]).mean())
    assert post.fitted(re_formula="~0").shape == (50, 4)
    with pytest.raises(fs.FrmstanError, match="laplace=True"):
        post.fitted()
    bounded_post = intercept_fit.sample(1, 1500, 100, prior="likelihood", bounds=12, laplace=True, **SAMPLE_OPTIONS)
    assert_posterior_mean(bounded_post, "log_sigma", compute_mean_log_sigma(7))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("sample", {"data": DATA}, "data of a fit cannot be changed"),
        ("sample", {"iter": 2000}, "draws=1000"),
        ("sample", {"bounds": 5}, 'requires prior="likelihood"'),
        ("sample", {"prior": "likelihood", "bounds": -1}, "positive number"),
        ("sample", {"prior": "likelihood", "sample_prior": "yes"}, "no priors"),
        ("sample", {"prior": "likelihood", "file": "fit"}, "save"),
        ("sample", {"laplace": True, "init": "random"}, "omit init"),
        ("sample", {"prior": "likelihood", "init": {"sigma": 1}}, "starts from the fit"),
        ("sample", {"laplace": True, "threads": 2}, "threads= is not supported"),
        ("metropolis", {"nsamp": 10}, "Use draws"),
        ("metropolis", {"thin": 0}, "thin must be"),
        ("metropolis", {"tune": [1, 2, 3]}, "tune must be"),
        ("check_laplace", {"sample_prior": "yes"}, "omit sample_prior"),
    ],
)
def test_samplers_with_invalid_arguments_raise(intercept_fit, method, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        getattr(intercept_fit, method)(**arguments)


def test_singular_fit_rejects_metropolis_but_initializes_nuts():
    fit = fs.Model("y ~ 1 + (1 | g)", pd.DataFrame({"y": [*DATA.y] * 3, "g": np.arange(24) // 8})).mle()
    with pytest.raises(fs.FrmstanError, match="Singular fit"):
        fit.metropolis()
    with pytest.warns(fs.FrmstanWarning, match="moved into the interior"):
        assert fit.sample(draws=200, **SAMPLE_OPTIONS).as_draws()["sd_g__Intercept"].median() > 0.1
