"""Truncation and censoring, against SciPy and closed forms."""

import numpy as np
import pytest
from families.examples import build_posterior, make_response_table
from families.stan_density import assert_stan_density_matches
from scipy import special, stats


def test_truncation_of_counts_includes_both_bounds():
    posterior = build_posterior(
        "y | trunc(lb = 1, ub = 4) ~ 1", make_response_table([1, 2, 3, 4]), "poisson", 500, b_Intercept=np.log(2)
    )
    np.testing.assert_allclose(np.exp(posterior.log_lik()[0]), [1 / 3, 1 / 3, 2 / 9, 1 / 9])
    assert posterior.posterior_epred()[0, 0] == pytest.approx(19 / 9)
    assert set(posterior.posterior_predict(seed=1).ravel()) == {1, 2, 3, 4}
    assert_stan_density_matches(posterior.model)


@pytest.mark.parametrize(("sign", "bounds"), [(1, "lb = 40"), (-1, "ub = -40"), (1, "40, 50"), (-1, "-50, -40")])
def test_truncation_in_distant_tail_is_accurate(sign, bounds):
    posterior = build_posterior(
        f"y | trunc({bounds}) ~ 1", make_response_table([sign * 40.5]), draws=2000, b_Intercept=0, sigma=1
    )
    assert posterior.log_lik()[0, 0] == pytest.approx(-16.435497, abs=1e-6)
    assert sign * posterior.posterior_epred()[0, 0] == pytest.approx(40.024969, abs=1e-6)
    draws = sign * posterior.posterior_predict(seed=1)
    assert draws.min() >= 40
    assert draws.mean() == pytest.approx(40.024969, abs=0.003)
    assert_stan_density_matches(posterior.model.update(rewrite=False))


@pytest.mark.parametrize(
    ("family", "values", "distribution", "lower_bound"),
    [
        ("poisson", {}, stats.poisson(2), 400),
        ("negbinomial", {"shape": 5}, stats.nbinom(5, 5 / 7), 900),
    ],
)
def test_truncation_of_counts_with_underflowing_probability_is_accurate(family, values, distribution, lower_bound):
    posterior = build_posterior(
        f"y | trunc(lb = {lower_bound}) ~ 1",
        make_response_table([lower_bound]),
        family,
        50,
        b_Intercept=np.log(2),
        **values,
    )
    counts = lower_bound + np.arange(200)
    expected = special.log_softmax(distribution.logpmf(counts))
    assert posterior.log_lik()[0, 0] == pytest.approx(expected[0], abs=1e-9)
    assert posterior.posterior_epred()[0, 0] == pytest.approx(np.exp(expected) @ counts)
    assert (
        lower_bound
        <= posterior.posterior_predict(seed=1).min()
        <= posterior.posterior_predict(seed=1).max()
        < lower_bound + 20
    )


@pytest.mark.parametrize(
    ("family", "values", "y", "kind", "expected"),
    [
        ("Gamma", {"shape": 2}, 500, 1, -1000 + np.log(1001)),
        ("Gamma", {"shape": 2}, 1e-200, -1, np.log(2) - 400 * np.log(10)),
        ("weibull", {"shape": 1}, 5000, 1, -5000),
        ("lognormal", {"sigma": 0.01}, np.e, 1, stats.norm.logsf(100)),
        ("exgaussian", {"sigma": 1, "beta": 1}, 2000, 1, -2000.5),
        ("skew_normal", {"sigma": 1, "alpha": 0}, -50, -1, stats.norm.logcdf(-50)),
        ("Beta", {"phi": 4}, 1e-200, -1, np.log(3) - 400 * np.log(10)),
    ],
)
def test_censoring_in_distant_tail_is_accurate(family, values, y, kind, expected):
    posterior = build_posterior("y | cens(c) ~ 1", make_response_table([y], c=kind), family, b_Intercept=0, **values)
    assert posterior.log_lik()[0, 0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("kinds", [["left", "right"], ["l", "r"], [-1, 1]])
def test_censoring_without_interval_rows_accepts_missing_upper_bounds(kinds):
    data = make_response_table([1, 2], c=kinds, y2=np.nan)
    posterior = build_posterior("y | cens(c, y2) ~ 1", data, "exponential", b_Intercept=np.log(2))
    assert posterior.log_lik().sum() == pytest.approx(-1.932752, abs=1e-6)
    assert_stan_density_matches(posterior.model)


def test_truncation_of_hurdle_with_rare_zero_draws_zeros_at_exact_rate():
    values = {"b_Intercept": 5, "sigma": 1, "hu": 0.001}
    posterior = build_posterior(
        "y | trunc(lb = 0, ub = 7) ~ 1", make_response_table([0, 1]), "hurdle_lognormal", 2000, **values
    )
    zero_probability = 0.001 / (0.001 + 0.999 * stats.lognorm(1, scale=np.exp(5)).cdf(7))
    assert np.exp(posterior.log_lik()[0, 0]) == pytest.approx(zero_probability)
    assert (posterior.posterior_predict(seed=1) == 0).mean() == pytest.approx(zero_probability, abs=0.03)


def test_censoring_with_infinite_interval_equals_right_censoring():
    posterior = build_posterior(
        "y | cens(c, y2) ~ 1", make_response_table([2], c=2, y2=np.inf), "exponential", b_Intercept=0
    )
    assert posterior.log_lik()[0, 0] == pytest.approx(-2)


def test_censoring_with_truncation_and_weights_matches_weighted_truncated_normal():
    data = make_response_table([1, 1, 1], c=[-1, 0, 1], w=[1, 2, 3])
    formula = "y | cens(c) + trunc(lb = 0, ub = 2) + weights(w, scale = TRUE) ~ 1"
    distribution = stats.truncnorm(0, 2)
    expected = np.array([distribution.logcdf(1), distribution.logpdf(1), distribution.logsf(1)]) * [0.5, 1, 1.5]
    posterior = build_posterior(formula, data, b_Intercept=0, sigma=1)
    np.testing.assert_allclose(posterior.log_lik()[0], expected)
    np.testing.assert_allclose(posterior.log_lik(data[2:])[0], expected[2:])
