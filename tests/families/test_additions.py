"""The addition terms `se()` and `rate()`, against SciPy."""

import numpy as np
from families.examples import build_posterior, make_response_table
from families.stan_density import assert_stan_density_matches
from scipy import stats


def test_se_replaces_sigma_or_adds_to_it():
    data = make_response_table([0.5, -1], s=[0.3, 2])
    without_sigma = build_posterior("y | se(s) ~ 1", data, "student", b_Intercept=0, nu=4)
    np.testing.assert_allclose(without_sigma.log_lik()[0], stats.t(4, 0, data.s).logpdf(data.y))
    with_sigma = build_posterior("y | se(s, sigma = TRUE) ~ 1", data, b_Intercept=0, sigma=1)
    np.testing.assert_allclose(with_sigma.log_lik()[0], stats.norm(0, np.hypot(1, data.s)).logpdf(data.y))
    assert_stan_density_matches(without_sigma.model)
    assert_stan_density_matches(with_sigma.model)


def test_rate_with_negbinomial_scales_mean_and_shape():
    data = make_response_table([0, 7], t=[0.5, 4])
    posterior = build_posterior("y | rate(t) ~ 1", data, "negbinomial", b_Intercept=np.log(2), shape=3)
    np.testing.assert_allclose(posterior.log_lik()[0], stats.nbinom(3 * data.t, 3 / 5).logpmf(data.y))
    np.testing.assert_allclose(posterior.posterior_epred()[0], 2 * data.t)
    assert_stan_density_matches(posterior.model)
