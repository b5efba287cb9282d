"""Models with user code have the posterior that quadrature or a closed form gives."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp
from support.densities import assert_same_density
from support.term_data import make_term_data

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")

EFFECTS, STANDARD_ERRORS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18]) / 3
STUDIES = pd.DataFrame({"y": EFFECTS, "s": STANDARD_ERRORS, "study": list("abcdefgh")})
TAU = fs.stanvar(scode="real<lower=0> tau;", block="parameters")
MIXTURE_FUNCTION = fs.stanvar(
    scode="""
    real mixnorm_lpdf(real y, vector w, vector m, vector s) {
      int Nc = rows(w);
      vector[Nc] terms;
      for (k in 1:Nc) terms[k] = log(w[k]) + normal_lpdf(y | m[k], s[k]);
      return log_sum_exp(terms);
    }""",
    block="functions",
)
WEIGHTS, MEANS, SDS = np.array([0.8, 0.2]), np.array([250.0, 250.0]), np.array([2.0, 60.0])
MIXTURE = MIXTURE_FUNCTION + fs.stanvar(WEIGHTS, "w") + fs.stanvar(MEANS, "m") + fs.stanvar(SDS, "s")


def compute_tau_posterior():
    """Return a grid of tau, its posterior weights, and the log marginal likelihood of the hierarchical model."""
    grid, step = np.linspace(0.005, 80, 8000, retstep=True)
    log_likelihood = stats.norm.logpdf(EFFECTS, 0, np.hypot(grid[:, None], STANDARD_ERRORS)).sum(axis=1)
    log_joint = stats.halfnorm.logpdf(grid, scale=10) + log_likelihood
    return grid, np.exp(log_joint - logsumexp(log_joint)), logsumexp(log_joint) + np.log(step)


@pytest.fixture(scope="module")
def hierarchical_fit():
    """A fit with a hyperprior, and generated quantities that need a Stan function and random numbers."""
    code = "int is_large = tau > 10;\nvector[2] extremes = [min(b), max(b)]';\nreal b_new = normal_rng(0, tau);"
    model = fs.Model(
        "y | se(s) ~ 0 + study",
        STUDIES,
        prior=fs.set_prior("normal(0, tau)") + fs.set_prior("target += normal_lpdf(tau | 0, scale)", check=False),
        stanvars=TAU + fs.stanvar(10, "scale") + fs.stanvar(scode=code, block="genquant"),
    )
    return model.sample(2, 1500, seed=1, cores=1, progress=False)


@pytest.mark.parametrize("backend", ["stanli", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
def test_sample_with_hyperprior_matches_quadrature(backend, hierarchical_fit):
    fit = hierarchical_fit if backend == "stanli" else hierarchical_fit.update(backend=backend)
    draws, (grid, weights, _) = fit.as_draws(), compute_tau_posterior()
    assert draws["tau"].mean() == pytest.approx(weights @ grid, abs=0.25)
    assert draws["is_large"].mean() == pytest.approx(weights[grid > 10].sum(), abs=0.04)
    shrinkage = grid**2 / (grid**2 + STANDARD_ERRORS[0] ** 2)
    assert draws["b_studya"].mean() == pytest.approx(EFFECTS[0] * weights @ shrinkage, abs=0.4)
    assert stats.kstest(draws["b_new"] / draws["tau"], "norm").pvalue > 1e-3
    np.testing.assert_allclose(draws["extremes[2]"], draws.filter(like="b_study").max(axis=1))


def test_log_marginal_likelihood_with_hyperprior_matches_quadrature(hierarchical_fit):
    estimate = fs.log_marginal_likelihood(hierarchical_fit, seed=1).estimate
    assert estimate == pytest.approx(compute_tau_posterior()[2], abs=0.05)


def test_added_variables_appear_in_summary_hypothesis_and_arviz(hierarchical_fit):
    summary = str(hierarchical_fit.summary())
    assert all(name in summary for name in ("\ntau ", "\nextremes[1] ", "\nis_large "))
    assert "undefined" not in summary
    assert "(tau)-(10) > 0" in str(hierarchical_fit.hypothesis("tau > 10", class_=""))
    assert hierarchical_fit.to_arviz()["posterior"]["extremes"].shape == (2, 1500, 2)
    assert hierarchical_fit.prior_summary()["prior"].iloc[-1] == "target += normal_lpdf(tau | 0, scale)"


def test_saved_fit_with_user_code_has_format_2_and_same_results(hierarchical_fit, tmp_path):
    hierarchical_fit.save(path := tmp_path / "a.fit")
    assert b'{"format": 2' in path.read_bytes()
    loaded = fs.load(path)
    pd.testing.assert_frame_equal(loaded.as_draws(), hierarchical_fit.as_draws())
    np.testing.assert_array_equal(loaded.log_lik(), hierarchical_fit.log_lik())
    assert loaded.model.stancode() == hierarchical_fit.model.stancode()


def test_cached_fit_with_other_user_code_is_sampled_again(tmp_path, capsys):
    def sample(mean, statement):
        prior = fs.set_prior("normal(m, 1)", "Intercept") + fs.set_prior(statement, check=False)
        model = fs.Model("y | se(s) ~ 1", STUDIES, prior=prior, stanvars=fs.stanvar(mean, "m"))
        model.sample(1, 20, 20, seed=1, cores=1, progress=False, file=tmp_path / "a.fit")
        return capsys.readouterr().err

    sample(0.0, "Intercept ~ normal(0, 1)")
    assert sample(0.0, "Intercept ~ normal(0, 1)") == ""
    assert "stanvars" in sample(1.0, "Intercept ~ normal(0, 1)")
    assert "the priors" in sample(1.0, "Intercept ~ normal(0, 2)")


@pytest.mark.parametrize("observed", [251.0, 261.0])
def test_sample_with_mixture_prior_matches_closed_form(observed):
    data, prior = pd.DataFrame({"y": [observed], "se": [3.0]}), fs.set_prior("mixnorm(w, m, s)", "Intercept")
    model = fs.Model("y | se(se) ~ 1", data, prior=prior, stanvars=MIXTURE, sample_prior="yes")
    fit = model.sample(2, 2000, seed=1, cores=1, progress=False)
    evidence = WEIGHTS * stats.norm.pdf(observed, MEANS, np.hypot(SDS, 3))
    variances = 1 / (1 / SDS**2 + 1 / 9)
    means, draws = variances * (MEANS / SDS**2 + observed / 9), fit.as_draws()
    for point in (249, 252, 255, 260):
        expected = evidence @ stats.norm.cdf(point, means, np.sqrt(variances)) / evidence.sum()
        assert (draws["b_Intercept"] < point).mean() == pytest.approx(expected, abs=0.05)
    prior_cdf = stats.norm.cdf(draws["prior_Intercept"].to_numpy()[:, None], MEANS, SDS) @ WEIGHTS
    assert stats.kstest(prior_cdf, "uniform").pvalue > 1e-3
    log_prior = np.log(stats.norm.pdf(draws["Intercept"].to_numpy()[:, None], MEANS, SDS) @ WEIGHTS)
    np.testing.assert_allclose(draws["lprior"], log_prior)
    assert fs.log_marginal_likelihood(fit, seed=1).estimate == pytest.approx(np.log(evidence.sum()), abs=0.05)


def test_log_marginal_likelihood_with_truncated_user_density_includes_its_mass():
    data, prior = pd.DataFrame({"y": [251.0], "se": [3.0]}), fs.set_prior("mixnorm(w, m, s)", "Intercept", lb=250)
    fit = fs.Model("y | se(se) ~ 1", data, prior=prior, stanvars=MIXTURE).sample(2, seed=1, cores=1, progress=False)
    grid = np.linspace(250, 300, 5001)
    joint = 2 * stats.norm.pdf(grid[:, None], MEANS, SDS) @ WEIGHTS * stats.norm.pdf(251, grid, 3)
    expected = np.log(np.trapezoid(joint, grid))
    assert fs.log_marginal_likelihood(fit, seed=1).estimate == pytest.approx(expected, abs=0.05)


def test_sample_with_addition_to_mu_matches_least_squares():
    x, z, noise = np.random.default_rng(0).standard_normal((3, 800))  # enough rows for the initial fit to subsample
    y = 1 + x + 2 * z + noise
    stanvars = fs.stanvar(z, "z") + fs.stanvar(scode="real slope;", block="parameters")
    stanvars += fs.stanvar(scode="mu += slope * z;", block="likelihood")
    fit = fs.Model("y ~ x", {"y": y, "x": x}, stanvars=stanvars).sample(1, 200, seed=1, cores=1, progress=False)
    expected = np.linalg.lstsq(np.column_stack([np.ones(800), x, z]), y)[0]
    np.testing.assert_allclose(fit.as_draws()[["b_Intercept", "b_x", "slope"]].mean(), expected, atol=0.015)


HYPERPRIOR = TAU + fs.stanvar(scode="tau ~ normal(0, 1);", block="model")
OPTIMIZED_CASES = {
    "prior of the coefficients": ("prior(normal(0, tau))", HYPERPRIOR, "integrated out"),
    "prior of the sd": ("prior(normal(tau, sigma), sd)", HYPERPRIOR, "integrated out"),
    "constant": ("prior(constant(2 * tau), coef = z)", HYPERPRIOR, "integrated out"),
    "reads the effects": (None, fs.stanvar(scode="sum(r_1_1) ~ normal(0, 1);", block="model"), "non-centred"),
}


@pytest.mark.parametrize("case", OPTIMIZED_CASES)
def test_passes_with_user_priors_preserve_density(case):
    prior, stanvars, form = OPTIMIZED_CASES[case]
    model = fs.Model("y ~ x + z + (1 | g)", make_term_data(), prior=prior, stanvars=stanvars)
    assert model.choices["(1 | g)"] == form
    assert_same_density(model)
