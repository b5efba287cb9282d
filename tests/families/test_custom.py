"""Families that users define with `custom_family`."""

import pickle

import numpy as np
import pytest
from families.examples import make_constant_posterior, make_response_table
from families.stan_density import assert_stan_density_matches
from scipy import special, stats

import frmstan as fs

BETA_BINOMIAL = fs.custom_family(
    "beta_binomial2",
    dpars=["mu", "phi"],
    links=["logit", "log"],
    type="int",
    vars="vint1",
    log_density="lchoose(vint1, y) + lbeta(y + mu * phi, vint1 - y + (1 - mu) * phi) - lbeta(mu * phi, (1 - mu) * phi)",
)
LOG_LOGISTIC_ARGUMENTS = {
    "name": "log_logistic",
    "dpars": ["mu", "shape"],
    "links": "log",
    "support": (0, np.inf),
    "log_density": "logistic_lpdf(log(y), log(mu), 1 / shape) - log(y)",
}


def test_custom_count_family_with_only_log_density_supports_mean_and_draws():
    data = make_response_table([0, 3, 7, 12])
    posterior = make_constant_posterior(
        fs.Model("y | vint(n) ~ 1", data, BETA_BINOMIAL), {"b_Intercept": 0, "phi": 6}, 2000
    )
    distribution = stats.betabinom(12, 3, 3)
    np.testing.assert_allclose(posterior.log_lik()[0], distribution.logpmf(data.y))
    np.testing.assert_allclose(posterior.posterior_epred()[0], 6)
    frequencies = np.bincount(posterior.posterior_predict(seed=1).ravel().astype(int)) / 8000
    np.testing.assert_allclose(frequencies, distribution.pmf(range(13)), atol=0.015)
    assert_stan_density_matches(posterior.model)


def test_custom_family_with_log_cdf_supports_censoring_and_draws():
    family = fs.custom_family(
        **LOG_LOGISTIC_ARGUMENTS, log_cdf="log_inv_logit(shape * log(y / mu))", mean="mu * pi / shape / sin(pi / shape)"
    )
    posterior = make_constant_posterior(
        fs.Model("y | cens(c) ~ 1", make_response_table([1, 3], c=[0, 1]), family),
        {"b_Intercept": 0.5, "shape": 4},
        3000,
    )
    distribution = stats.fisk(4, scale=np.exp(0.5))
    np.testing.assert_allclose(posterior.log_lik()[0], [distribution.logpdf(1), distribution.logsf(3)])
    assert posterior.posterior_epred()[0, 0] == pytest.approx(distribution.mean())
    assert stats.kstest(posterior.posterior_predict(seed=1).ravel(), distribution.cdf).pvalue > 1e-4
    assert_stan_density_matches(posterior.model)


def test_custom_family_without_mean_or_log_cdf_names_missing_argument():
    posterior = make_constant_posterior(
        fs.Model("y ~ 1", make_response_table([1, 3]), fs.custom_family(**LOG_LOGISTIC_ARGUMENTS)),
        {"b_Intercept": 0.5, "shape": 4},
    )
    with pytest.raises(fs.FrmstanError, match="Pass mean="):
        posterior.posterior_epred()
    with pytest.raises(fs.FrmstanError, match="Pass log_cdf="):
        posterior.posterior_predict()


def test_custom_family_from_stan_distribution_infers_cdf_mean_and_support():
    family = fs.custom_family("mean_and_sd", ["mu", "sd"], "log", distribution="gamma((mu / sd)^2, mu / sd^2)")
    posterior = make_constant_posterior(
        fs.Model("y | trunc(ub = 5) ~ 1", make_response_table([1, 3]), family), {"b_Intercept": np.log(2), "sd": 1}
    )
    distribution = stats.gamma(4, scale=0.5)
    np.testing.assert_allclose(posterior.log_lik()[0], distribution.logpdf([1, 3]) - distribution.logcdf(5))
    assert posterior.posterior_epred()[0, 0] == pytest.approx(distribution.expect(ub=5, conditional=True))
    with pytest.raises(fs.FrmstanError, match="takes numbers above 0"):
        fs.Model("y ~ 1", make_response_table([0, 3]), family)


def test_custom_family_fit_is_unchanged_by_save_and_load(tmp_path):
    rng = np.random.default_rng(1)
    data = make_response_table(np.zeros(60))
    probability = special.expit(data.x)
    data["y"] = rng.binomial(12, rng.beta(8 * probability, 8 * (1 - probability)))
    model = fs.Model("y | vint(n) ~ x", data, BETA_BINOMIAL)
    assert pickle.loads(pickle.dumps(model)).stancode() == model.stancode()
    assert model.mle().loglik == pytest.approx(fs.Model("y | trials(n) ~ x", data, "beta_binomial").mle().loglik)
    posterior = model.sample(chains=2, draws=200, seed=1, progress=False)
    posterior.save(tmp_path / "fit")
    np.testing.assert_array_equal(fs.load(tmp_path / "fit").log_lik(), posterior.log_lik())
    assert posterior.as_draws()["b_x"].mean() == pytest.approx(1, abs=0.5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"log_density": "__import__('os')"}, "Unknown function|Unexpected|cannot"),
        ({"log_density": "-y / scale"}, "'scale' is not defined"),
        ({"log_density": lambda y: y}, "must be strings"),
        ({"distribution": "normal(mu, 1)"}, "either distribution= or log_density="),
        ({"dpars": ["shape", "mu"]}, "start with 'mu'"),
        ({"links": ["log"] * 3}, "one for each"),
        ({"links": "logg"}, "Did you mean 'log'"),
        ({"lb": 1, "ub": 0}, "lb below ub"),
        ({"vars": "size"}, "vint1"),
        ({"name": "a b"}, "letters, digits"),
        ({"support": (1, 0)}, "minimum and maximum"),
    ],
)
def test_custom_family_with_invalid_argument_raises(overrides, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.custom_family(**{**LOG_LOGISTIC_ARGUMENTS, **overrides})


def test_custom_family_with_mixture_prefix_is_not_a_mixture():
    family = fs.custom_family("mixture_like", ["mu"], "identity", distribution="normal(mu, 1)")
    fit = fs.Model("y ~ 1", {"y": [0.5, 1.5, 4.0]}, family).mle()
    assert fit.estimates["b_Intercept"] == pytest.approx(2, abs=1e-5)


@pytest.mark.parametrize("upper", [-1, 0, 1])
def test_custom_family_with_constant_upper_bound_rejects_response_above_it(upper):
    family = fs.custom_family("bounded", ub=upper, distribution=f"uniform(mu, {upper})")
    assert family.support.upper == upper
    with pytest.raises(fs.FrmstanError, match=f"takes numbers below {upper}"):
        fs.Model("y ~ 1", {"y": [-2.0, 2.0]}, family)
