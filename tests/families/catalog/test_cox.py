"""The Cox proportional hazards family."""

import numpy as np
import pytest
from families.examples import ETA, make_constant_posterior, make_response_table
from families.stan_density import assert_stan_density_matches
from scipy import integrate

import frmstan as fs

SURVIVAL_DATA = make_response_table(
    [0.4, 1, 1.7, 2.1, 3, 4.5, 6, 8], c=[0, 1, 0, -1, 0, 2, 0, 1], y2=5, g=list("abababab")
)
BASELINE_WEIGHTS = {f"sbhaz[{k}]": weight for k, weight in enumerate([0.1, 0.3, 0.2, 0.15, 0.25], 1)}


def test_cox_density_integrates_to_its_cdf():
    posterior = make_constant_posterior(
        fs.Model("y | cens(c, y2) ~ 1", SURVIVAL_DATA, "cox"), {"b_Intercept": ETA, **BASELINE_WEIGHTS}
    )
    boundary_knot = 8 + 7.6 / 50
    grid = np.linspace(0.4 - 7.6 / 50, boundary_knot, 2001)
    density, survival = (np.exp(posterior.log_lik(make_response_table(grid, c=kind))[0]) for kind in (0, 1))
    np.testing.assert_allclose(1 - integrate.cumulative_trapezoid(density, grid), survival[1:], atol=1e-5)
    assert survival[-1] == pytest.approx(np.exp(-np.exp(ETA)))
    with pytest.raises(fs.FrmstanError, match=r"defined only up to 8\.152"):
        posterior.log_lik(make_response_table([9], c=0))


@pytest.mark.parametrize(
    ("additions", "lower", "upper"),
    [
        ("bhaz(gr = g)", 0, np.inf),
        ("bhaz(gr = g, degree = 0, df = 5)", 0, np.inf),
        ("bhaz(gr = g, intercept = FALSE) + trunc(lb = lb, ub = ub)", 2, np.inf),
        ("bhaz(gr = g) + trunc(lb = lb, ub = ub)", 2, 7),
    ],
)
def test_cox_mean_and_draws_are_restricted_to_last_knot(additions, lower, upper):
    weights = np.array(list(BASELINE_WEIGHTS.values()))
    values = {f"sbhaz[{g},{k + 1}]": w[k] for g, w in (("a", weights), ("b", weights[::-1])) for k in range(5)}
    model = fs.Model(f"y | cens(c, y2) + {additions} ~ 1", SURVIVAL_DATA.assign(lb=0, ub=np.inf), "cox")
    posterior = make_constant_posterior(model, {"b_Intercept": ETA, **values}, draws=4000)
    newdata, last_knot = {"g": ["a", "b"], "lb": [lower] * 2, "ub": [upper] * 2}, 8 + 7.6 / 50
    means, draws = posterior.posterior_epred(newdata, ndraws=1)[0], posterior.posterior_predict(newdata, seed=1)
    grid = np.linspace(lower, min(upper, last_knot), 4001)
    for row, stratum in enumerate("ab"):
        censored_rows = make_response_table(grid, c=1, g=stratum, lb=lower, ub=upper)
        survival = np.exp(posterior.log_lik(censored_rows, ndraws=1)[0])
        assert means[row] == pytest.approx(lower + np.trapezoid(survival, grid), rel=1e-6)
        empirical_survival = (draws[:, row, None] >= grid[::100]).mean(axis=0)
        np.testing.assert_allclose(empirical_survival, survival[::100], atol=0.03)
    assert lower < draws.min() <= draws.max() <= grid[-1]


def test_cox_simulate_raises_error_about_censoring():
    with pytest.raises(fs.FrmstanError, match="beyond the last knot"):
        fs.Model("y ~ 1", SURVIVAL_DATA, "cox").simulate()


@pytest.mark.parametrize("rewrite", [False, True])
@pytest.mark.parametrize("formula", ["y | cens(c, y2) ~ x", "y | bhaz(gr = g, df = 4) + trunc(lb = 0.3) ~ x"])
def test_cox_density_matches_stan(formula, rewrite):
    assert_stan_density_matches(fs.Model(formula, SURVIVAL_DATA, "cox", rewrite=rewrite))
