"""The Wiener drift diffusion family."""

import numpy as np
import pytest
from families.examples import ETA, compute_wiener_log_density, make_constant_posterior, make_response_table
from families.stan_density import assert_stan_density_matches

import frmstan as fs
from frmstan.engines.stanli.engine import load_stanli_model

WIENER_PARAMETERS = {"b_Intercept": ETA, "bs": 1.5, "ndt": 0.2, "bias": 0.4}
DECISION_DATA = make_response_table([0.3, 0.6, 1.4, 3, 0.9], d=[1, 0, 1, 0, 0])


@pytest.mark.parametrize("drift", [ETA, 0, -3])
def test_wiener_density_mean_and_draws_match_reference(drift):
    posterior = make_constant_posterior(
        fs.Model("y | dec(d) ~ 1", DECISION_DATA, "wiener"), {**WIENER_PARAMETERS, "b_Intercept": drift}, 3000
    )
    times = 0.2 + (np.arange(7000) + 0.5) / 1000
    log_densities = [posterior.log_lik(make_response_table(times, d=is_upper), ndraws=1)[0] for is_upper in (0, 1)]
    for is_upper, actual in enumerate(log_densities):
        np.testing.assert_allclose(
            actual[2:5000], compute_wiener_log_density(times[2:5000], is_upper, drift), atol=1e-9
        )
    masses = np.exp(log_densities).sum(axis=0) / 1000
    assert masses.sum() == pytest.approx(1, abs=1e-5)
    assert posterior.posterior_epred(ndraws=1)[0, 0] == pytest.approx(masses @ times, abs=1e-4)
    draws = np.sort(posterior.posterior_predict(seed=1).ravel())
    assert np.abs(np.searchsorted(draws, times + 0.0005) / draws.size - np.cumsum(masses)).max() < 0.02


def test_wiener_density_matches_stan_builtin():
    program = "parameters { real v; } model { target += wiener_lpdf(0.9 | 1.5, 0.2, 0.4, v); }"
    posterior = make_constant_posterior(fs.Model("y | dec(d) ~ 1", DECISION_DATA, "wiener"), WIENER_PARAMETERS)
    assert posterior.log_lik(make_response_table([0.9], d=1))[0, 0] == pytest.approx(
        load_stanli_model(program, {}).log_prob_grad(np.array([ETA]))[0], abs=1e-5
    )


def test_wiener_decisions_as_labels_match_numeric_codes():
    labeled_data = DECISION_DATA.assign(d=np.where(DECISION_DATA.d, "upper", "lower"))
    actual, expected = (
        make_constant_posterior(fs.Model("y | dec(d) ~ 1", data, "wiener"), WIENER_PARAMETERS).log_lik()
        for data in (labeled_data, DECISION_DATA)
    )
    np.testing.assert_array_equal(actual, expected)


def test_response_below_non_decision_time_has_zero_density():
    for formula, family in (("y | dec(d) ~ 1", "wiener"), ("y ~ 1", "shifted_lognormal")):
        posterior = make_constant_posterior(fs.Model(formula, DECISION_DATA, family), {**WIENER_PARAMETERS, "sigma": 1})
        assert np.exp(posterior.log_lik(make_response_table([0.1], d=1))[0, 0]) == 0


@pytest.mark.parametrize("rewrite", [False, True])
def test_wiener_density_matches_stan(rewrite):
    assert_stan_density_matches(fs.Model("y | dec(d) ~ x; bs ~ x", DECISION_DATA, "wiener", rewrite=rewrite))
