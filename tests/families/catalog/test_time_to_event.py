"""The log-logistic and Gompertz families: default priors, heavy or defective tails, and extreme arguments."""

import numpy as np
import pandas as pd
import pytest
from families.examples import build_posterior, make_response_table
from families.stan_density import assert_stan_density_matches
from scipy import integrate, stats

import frmstan as fs

TIMES = make_response_table([0.5, 1, 2], c=[0, 1, 0], lb=[0, 0.5, 1], ub=[4, 3, 50])


def compute_gompertz_survival(time, rate, shape):
    return np.exp(-rate * (np.expm1(shape * time) / shape if shape else time))


@pytest.mark.parametrize(
    ("family", "shape"),
    [*(("gompertz", shape) for shape in (-0.7, -1e-9, 0, 1e-4)), ("loglogistic", 0.6), ("loglogistic", 1)],
)
def test_truncated_mean_with_heavy_tail_matches_quadrature(family, shape):
    def compute_survival(time):
        return compute_gompertz_survival(time, 1, shape) if family == "gompertz" else stats.fisk.sf(time, shape)

    posterior = build_posterior("y | trunc(lb, ub) ~ 1", TIMES, family, b_Intercept=0, shape=shape)
    for mean, lower, upper in zip(posterior.posterior_epred()[0], TIMES.lb, TIMES.ub, strict=True):
        start, end = compute_survival(lower), compute_survival(upper)
        integral = integrate.quad(compute_survival, lower, upper)[0]
        assert mean == pytest.approx((lower * start - upper * end + integral) / (start - end), rel=1e-6)


@pytest.mark.parametrize(
    ("family", "shape", "expected"),
    [
        ("gompertz", -0.1, np.inf),
        ("gompertz", 0, 1),
        ("loglogistic", 0.9, np.inf),
        ("loglogistic", 1.01, stats.fisk.mean(1.01)),
    ],
)
@pytest.mark.parametrize("lhs", ["y", "y | trunc(lb = 1e-12)"])
def test_mean_without_upper_bound_is_infinite_unless_it_exists(lhs, family, shape, expected):
    posterior = build_posterior(f"{lhs} ~ 1", TIMES, family, b_Intercept=0, shape=shape)
    assert posterior.posterior_epred()[0, 0] == pytest.approx(expected)


def test_gompertz_with_negative_shape_draws_infinite_times():
    posterior = build_posterior("y ~ 1", TIMES, "gompertz", draws=2000, b_Intercept=0, shape=-1)
    assert np.isinf(posterior.posterior_predict(seed=1)).mean() == pytest.approx(np.exp(-1), abs=0.02)


@pytest.mark.parametrize(
    ("family", "intercept", "shape", "expected"),
    [("gompertz", -1000, 1, -np.exp(1)), ("gompertz", 0, -2, -0.5), ("loglogistic", 0, 200, -200 * np.log(1001))],
)
def test_log_survival_at_extreme_arguments_matches_closed_form(family, intercept, shape, expected):
    data = {"y": [1001.0, 3.0], "c": [1, 0]}
    posterior = build_posterior("y | cens(c) ~ 1", data, family, b_Intercept=intercept, shape=shape)
    assert posterior.log_lik()[0, 0] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("formula", ["y | cens(c) ~ x; shape ~ x", "y | cens(c) ~ x; shape = 0"])
def test_gompertz_with_predicted_or_zero_shape_matches_stan(formula):
    assert_stan_density_matches(fs.Model(formula, TIMES, "gompertz"))


@pytest.mark.parametrize("family", ["gompertz", "mixture(gompertz, gompertz)"])
def test_gompertz_default_priors_follow_time_unit(family):
    def list_priors(scale):
        data = pd.DataFrame({"y": scale * np.array([1.0, 2, 3]), "log_exposure": 1.0})
        table = fs.Model("y ~ offset(log_exposure)", data, family).prior_summary()
        return set(table["prior"])

    assert {"student_t(3, -1.7, 2.5)", "student_t(3, 0, 3.1)"} <= list_priors(1)
    assert {"student_t(3, -8.6, 2.5)", "student_t(3, 0, 0.0031)"} <= list_priors(1000)


def test_pp_check_of_mean_with_infinite_times_warns_of_omitted_data_sets():
    posterior = build_posterior("y ~ 1", TIMES, "gompertz", draws=200, b_Intercept=0, shape=-0.3)
    with pytest.warns(fs.FrmstanWarning, match=r"omits \d+ of 200 simulated data sets"):
        posterior.pp_check("stat", seed=1)
