"""Categorical and compositional families, against SciPy and Stan."""

import numpy as np
import pandas as pd
import pytest
from families.examples import COMPOSITIONAL_FAMILIES, make_constant_posterior, make_response_table
from families.stan_density import assert_stan_density_matches
from scipy import special, stats

import frmstan as fs

COUNTS = np.array([[1, 2, 9], [4, 4, 4], [6, 5, 1], [2, 7, 3]])
LINEAR_PREDICTORS = np.array([0.4, 0, -0.3])
PROBABILITIES = special.softmax(LINEAR_PREDICTORS)
COVARIANCE = np.array([[0.49, 0.42], [0.42, 1.44]])
PARAMETER_VALUES = {"b_mua_Intercept": 0.4, "b_mub_Intercept": 0, "b_muc_Intercept": -0.3, "phi": 5}
PARAMETER_VALUES |= {"sigmaa": 0.7, "sigmac": 1.2, "lncor__a__c": 0.5}


def compute_logistic_normal_log_density(y):
    return stats.multivariate_normal(LINEAR_PREDICTORS[::2], COVARIANCE).logpdf(np.log(y[::2] / y[1])) - np.log(y).sum()


LOG_DENSITIES = {
    "multinomial": stats.multinomial(12, PROBABILITIES).logpmf,
    "dirichlet_multinomial": stats.dirichlet_multinomial(5 * PROBABILITIES, 12).logpmf,
    "dirichlet": stats.dirichlet(5 * PROBABILITIES).logpdf,
    "dirichlet2": stats.dirichlet(np.exp(LINEAR_PREDICTORS)).logpdf,
    "logistic_normal": compute_logistic_normal_log_density,
}


def build_compositional_model(name, rhs, **options):
    has_counts = "multinomial" in name
    data = pd.DataFrame(COUNTS if has_counts else COUNTS / 12, columns=list("abc")).assign(n=12, x=[0.1, -1, 2, 0.5])
    family = name if name == "dirichlet2" else f"{name}(refcat = 'b')"
    lhs = "cbind(a, b, c) | trials(n)" if has_counts else "cbind(a, b, c)"
    return fs.Model(f"{lhs} ~ {rhs}", data, family, **options)


@pytest.mark.parametrize("name", COMPOSITIONAL_FAMILIES)
def test_compositional_density_mean_and_draws_match_reference(name):
    posterior = make_constant_posterior(build_compositional_model(name, "1"), PARAMETER_VALUES, 5000)
    observed = posterior.model.data[list("abc")].to_numpy()
    np.testing.assert_allclose(posterior.log_lik(ndraws=1)[0], [LOG_DENSITIES[name](row) for row in observed])
    draws, total = posterior.posterior_predict(seed=1).reshape(-1, 3), observed[0].sum()
    np.testing.assert_allclose(draws.sum(axis=1), total)
    np.testing.assert_allclose(
        draws.mean(axis=0) / total, posterior.posterior_epred(ndraws=1)[0, 0] / total, atol=0.008
    )
    if name == "logistic_normal":
        np.testing.assert_allclose(np.cov(np.log(draws[:, ::2] / draws[:, 1:2]).T), COVARIANCE, rtol=0.06)
    else:
        np.testing.assert_allclose(draws.var(axis=0), np.diag(compute_covariance(name)), rtol=0.06)


def compute_covariance(name):
    scales = {"multinomial": 12, "dirichlet_multinomial": 12 * 17 / 6, "dirichlet": 1 / 6}
    return (np.diag(PROBABILITIES) - np.outer(PROBABILITIES, PROBABILITIES)) * scales.get(
        name, 1 / (1 + np.exp(LINEAR_PREDICTORS).sum())
    )


@pytest.mark.parametrize("name", COMPOSITIONAL_FAMILIES)
@pytest.mark.parametrize("rewrite", [False, True])
def test_compositional_density_matches_stan(name, rewrite):
    assert_stan_density_matches(build_compositional_model(name, "x", rewrite=rewrite))


def test_categorical_with_refcat_orders_probabilities_by_label():
    data = make_response_table(list("cabbac"))
    posterior = make_constant_posterior(
        fs.Model("y ~ 1; muc ~ x", data, "categorical(refcat = 'b')"), {**PARAMETER_VALUES, "b_muc_x": 900}, 3000
    )
    predictors = LINEAR_PREDICTORS + np.outer(data.x, [0, 0, 900])
    expected = special.log_softmax(predictors, axis=1)
    np.testing.assert_allclose(posterior.log_lik(ndraws=1)[0], expected[range(6), [2, 0, 1, 1, 0, 2]], atol=1e-10)
    np.testing.assert_allclose(posterior.posterior_epred(ndraws=1)[0], np.exp(expected), atol=1e-12)
    frequencies = (posterior.posterior_predict(seed=1)[:, :, None] == [1, 2, 3]).mean(axis=0)
    np.testing.assert_allclose(frequencies, np.exp(expected), atol=0.04)
    for rewrite in (False, True):
        assert_stan_density_matches(posterior.model.update(rewrite=rewrite))


@pytest.mark.parametrize(
    ("labels", "expected_dpars"),
    [(["a", "not.work", "x_y"], ["munotwork", "muxy"]), (["?", "x1", "x_1"], ["mux1", "mux_1"])],
)
def test_categorical_dpar_names_match_brms_unless_they_collide(labels, expected_dpars):
    model = fs.Model("y ~ x", make_response_table(labels * 2), "categorical")
    assert list(model.ir.responses[0].dpars) == expected_dpars
    assert model.ir.responses[0].categories == tuple(labels)
    assert_stan_density_matches(model)
