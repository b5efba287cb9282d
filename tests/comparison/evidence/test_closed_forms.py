"""Marginal likelihoods against conjugate formulas and quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import frmstan as fs
from frmstan.comparison.evidence.marginal_likelihood import run_bridge_sampling
from frmstan.stats.bridge_sampling import estimate_log_normalizer

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
RNG = np.random.default_rng(1)
DATA = pd.DataFrame(
    {"x": RNG.normal(2, 1, 40), "z": RNG.normal(0, 9, 40), "g": np.arange(40) % 8, "h": np.arange(40) % 5}
)
DATA["y"] = 0.5 * DATA.x + RNG.normal(size=8)[DATA.g] + RNG.normal(size=40)
DATA["count"], DATA["rating"] = RNG.poisson(3, 40), RNG.integers(1, 4, 40)
NORMAL_PRIORS = "prior(normal(0, 2), class = b) + prior(normal(0, 3), class = Intercept)"
CENTERED_DESIGN = (DATA[["x", "z"]] - DATA[["x", "z"]].mean()).to_numpy()
# The prior covariance of the linear predictor `x + z` under NORMAL_PRIORS.
POPULATION_COVARIANCE = 9 + 4 * CENTERED_DESIGN @ CENTERED_DESIGN.T


def sample_posterior(formula, family=None, prior=NORMAL_PRIORS, data=DATA, **options):
    return fs.Model(formula, data, family, prior, **options).sample(chains=2, seed=1, progress=False)


def assert_log_marginal_likelihood(post, expected, max_mcse=0.03):
    result = fs.log_marginal_likelihood(post, seed=1)
    assert result.mcse < max_mcse
    assert result.estimate == pytest.approx(expected, abs=4 * result.mcse + 1e-3)


def make_same_group_matrix(group):
    """Return the matrix that is true for each pair of rows with the same level of the column `group`."""
    return np.equal.outer(DATA[group].to_numpy(), DATA[group].to_numpy())


def compute_normal_log_density(covariance):
    """Return the log density of `y` under a zero-mean normal distribution with `covariance`."""
    return stats.multivariate_normal(cov=covariance).logpdf(DATA.y)


def compute_log_integral(log_density, lower, upper):
    """Return the log integral of exp(`log_density`) from `lower` to `upper`, by Simpson's rule."""
    grid = np.linspace(lower, upper, 401)
    values = np.array([log_density(point) for point in grid])
    return values.max() + np.log(integrate.simpson(np.exp(values - values.max()), x=grid))


def test_bayes_factor_of_regression_matches_closed_form():
    full = sample_posterior("y ~ x + z; sigma = 1.5")
    null = sample_posterior("y ~ 1; sigma = 1.5", prior="prior(normal(0, 3), class = Intercept)")
    expected_full = compute_normal_log_density(POPULATION_COVARIANCE + 2.25 * np.eye(40))
    expected_null = compute_normal_log_density(9 + 2.25 * np.eye(40))
    assert_log_marginal_likelihood(full, expected_full)
    result = fs.bayes_factor(full, null, seed=1)
    assert result.bf == pytest.approx(np.exp(expected_full - expected_null), rel=0.02)
    assert f"{result.log_bf:.3f}" in repr(result)
    assert fs.bayes_factor(result.second, result.first).log_bf == -result.log_bf


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rewrite": False},
        {"reparameterize": True},
        {"reparameterize": False},
        {"rewrite": {"(1 | g)": "partly centred", "whiten": False}},
        {"rewrite": {"(1 | g)": "centred totals", "(1 | h)": "partly centred"}},
        {"rewrite": {"sufficient statistics": False}},
    ],
    ids=str,
)
def test_marginal_likelihood_in_every_parameterization_matches_quadrature(options):
    prior = NORMAL_PRIORS + " + prior(constant(0.7), class = sd, group = h) + prior(gamma(9, 9), class = sd, group = g)"
    post = sample_posterior("y ~ x + z + (1 | g) + (1 | h); sigma = 1", prior=prior, **options)
    fixed_covariance = POPULATION_COVARIANCE + 0.49 * make_same_group_matrix("h") + np.eye(40)

    def compute_log_joint(sd):
        covariance = fixed_covariance + sd**2 * make_same_group_matrix("g")
        return compute_normal_log_density(covariance) + stats.gamma.logpdf(sd, 9, 0, 1 / 9)

    expected = compute_log_integral(compute_log_joint, 0.01, 4)
    assert_log_marginal_likelihood(post, expected)
    estimate, mcse = run_bridge_sampling(post.draws, post.model._program.plan, np.random.default_rng(0))
    assert estimate == pytest.approx(expected, abs=4 * mcse)


def test_marginal_likelihood_of_poisson_with_gamma_prior_matches_closed_form():
    post = sample_posterior("count ~ 1", "poisson(identity)", "prior(gamma(2, 0.5), class = Intercept, lb = 0)")
    y = DATA["count"]
    log_normalizer = special.gammaln(2 + y.sum()) - (2 + y.sum()) * np.log(40.5)
    assert_log_marginal_likelihood(post, 2 * np.log(0.5) + log_normalizer - special.gammaln(y + 1).sum())


@pytest.mark.parametrize(("distribution", "upper"), [("beta(1, 1)", 1), ("", 0.3)])
def test_marginal_likelihood_of_binomial_with_uniform_prior_matches_closed_form(distribution, upper):
    prior = fs.set_prior(distribution, class_="Intercept", lb=0, ub=upper)
    post, y = sample_posterior("count | trials(12) ~ 1", "binomial(identity)", prior), DATA["count"]
    a, b = 1 + y.sum(), 1 + (12 - y).sum()
    expected = np.log(special.comb(12, y)).sum() + special.betaln(a, b) + np.log(special.betainc(a, b, upper) / upper)
    assert_log_marginal_likelihood(post, expected)


def test_marginal_likelihood_of_ordered_thresholds_matches_dirichlet_closed_form():
    """Under the logit link, ordered logistic thresholds imply a uniform prior on the category probabilities."""
    post = sample_posterior("rating ~ 1", "cumulative", "prior(logistic(0, 1), class = Intercept)")
    counts = np.bincount(DATA.rating)
    assert_log_marginal_likelihood(post, np.log(2) + special.gammaln(counts[1:] + 1).sum() - special.gammaln(43))


def test_marginal_likelihood_with_me_term_conditions_on_measurements():
    prior = (
        "prior(normal(0, 3), class = Intercept) + prior(constant(0.6), class = b) "
        "+ prior(normal(0, 2), class = meanme) + prior(constant(1), class = sdme)"
    )
    latent_covariance, x = 4 + np.eye(40), DATA.x.to_numpy()
    gain = latent_covariance @ np.linalg.inv(latent_covariance + 0.25 * np.eye(40))
    covariance = 9 + 0.36 * (latent_covariance - gain @ latent_covariance) + np.eye(40)
    expected = stats.multivariate_normal(0.6 * gain @ x, covariance).logpdf(DATA.y)
    assert_log_marginal_likelihood(sample_posterior("y ~ me(x, 0.5); sigma = 1", prior=prior), expected, 0.1)


def test_marginal_likelihood_with_mi_integrates_out_missing_values_and_errors():
    is_observed = np.arange(40) % 5 > 0
    post = sample_posterior("y | mi(0.5) ~ x + z; sigma = 1", data=DATA.assign(y=DATA.y.where(is_observed)))
    covariance = (POPULATION_COVARIANCE + 1.25 * np.eye(40))[np.ix_(is_observed, is_observed)]
    assert_log_marginal_likelihood(post, stats.multivariate_normal(cov=covariance).logpdf(DATA.y[is_observed]), 0.05)


def test_marginal_likelihood_with_residual_correlation_matches_quadrature():
    def compute_log_joint(rho):
        covariance = np.kron(np.eye(2), np.full((40, 40), 9)) + np.kron([[1, rho], [rho, 1]], np.eye(40))
        return stats.multivariate_normal(cov=covariance).logpdf(np.append(DATA.y, DATA.x)) - np.log(2)

    prior = [fs.set_prior("normal(0, 3)", "Intercept", resp=name) for name in "yx"]
    post = sample_posterior("mvbind(y, x) ~ 1; sigma = 1", prior=prior)
    assert_log_marginal_likelihood(post, compute_log_integral(compute_log_joint, -0.99, 0.99))


def test_marginal_likelihood_of_ordered_mixture_matches_quadrature():
    """Ordering two exchangeable components does not change the marginal likelihood."""
    prior = [fs.set_prior("normal(0, 3)", "Intercept", dpar=name) for name in ("mu1", "mu2")]
    post = sample_posterior(
        "y ~ 1; sigma1 = 1; sigma2 = 1; theta1 = 1; theta2 = 1", "mixture(gaussian, gaussian)", prior
    )
    grid = np.linspace(-4, 6, 101)
    component_densities, prior_masses = stats.norm.pdf(DATA.y, grid[:, None]) / 2, stats.norm.pdf(grid, 0, 3) * 0.1
    likelihoods = np.prod(component_densities[:, None] + component_densities, axis=2)
    assert_log_marginal_likelihood(post, np.log(prior_masses @ likelihoods @ prior_masses))


def test_marginal_likelihood_of_loaded_fit_and_imported_draws_is_unchanged(tmp_path):
    post = sample_posterior("count ~ x + z + (x | g)", "poisson")
    post.save(tmp_path / "a.fit")
    expected = fs.log_marginal_likelihood(post, seed=2).estimate
    for restored in (fs.load(tmp_path / "a.fit"), post.model.update().from_draws(post.as_draws())):
        assert fs.log_marginal_likelihood(restored, seed=2).estimate == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dimension", [3, 200])
def test_mcse_with_autocorrelated_chains_matches_sd_of_repeated_estimates(dimension):
    """The target is a normalized log-gamma density, and the chains contain each draw twice."""
    rng = np.random.default_rng(0)

    def run_replicate():
        chains = np.log(rng.gamma(30, size=(2, 150, dimension))).repeat(2, axis=1)
        return estimate_log_normalizer(lambda x: np.sum(30 * x - np.exp(x) - special.gammaln(30), axis=1), chains, rng)

    estimates, errors = np.transpose([run_replicate() for _ in range(60)])
    assert 0.7 < np.sqrt(np.mean(estimates**2) / np.mean(errors**2)) < 1.4
