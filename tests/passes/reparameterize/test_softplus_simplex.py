"""The softplus transform of a baseline hazard's weights preserves the posterior."""

import numpy as np
import pytest
from support.densities import assert_log_jacobian_matches, assert_same_density, assert_transform_round_trip

import frmstan as fs

CHOICE_KEY = "softplus baseline"
CASES = {
    "censored": ("positive | cens(k) ~ x + (1 | g)", None),
    "smooth and slopes": ("positive ~ z + s(x, k = 5) + (z | g)", None),
    "shrinkage prior": ("positive ~ x + z + f", "prior(horseshoe(), class = b)"),
    "no intercept": ("positive ~ 0 + f + x", None),
    "strata": ("positive | bhaz(gr = f, df = 4) + weights(n) ~ x", None),
    "two weights": ("positive | bhaz(degree = 1, df = 2) ~ x", "prior(dirichlet(0.5), class = sbhaz)"),
}


@pytest.mark.parametrize("case_name", CASES)
def test_softplus_baseline_preserves_density_jacobian_and_inverse(case_name, simulate_data):
    formula, prior = CASES[case_name]
    model = fs.Model(formula, simulate_data(1), "cox", prior)
    assert model.choices[CHOICE_KEY]
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


def test_softplus_baseline_with_other_rows_gives_same_program(simulate_data):
    data = simulate_data(1)
    model = fs.Model("positive ~ x", data, "cox")
    other = model.update(data=data.assign(positive=np.exp(-data.y) * 1000), rewrite=model.choices)
    assert other.stancode() == model.stancode()


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_softplus_baseline_with_initial_values_samples_simplex(simulate_data):
    init = {f"sbhaz[{index}]": 0.2 for index in range(1, 6)}
    posterior = fs.Model("positive ~ x", simulate_data(1), "cox").sample(1, 50, seed=1, init=init, progress=False)
    weights = posterior.as_draws()[list(init)]
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert (weights > 0).all(axis=None) and (weights.std() > 0).all()


def test_softplus_baseline_without_likelihood_is_skipped(simulate_data):
    model = fs.Model("positive ~ 1", simulate_data(1), "cox", sample_prior="only")
    assert not model.choices[CHOICE_KEY]


def test_softplus_baseline_with_only_early_events_uses_first_weight_as_reference():
    rng = np.random.default_rng(1)
    has_event = rng.random(2000) < 0.15
    days = np.where(has_event, rng.exponential(100, 2000), rng.uniform(1000, 6000, 2000))
    data = {"days": days, "censored": ~has_event, "x": rng.normal(size=2000)}
    assert fs.Model("days | cens(censored) ~ x", data, "cox").standata()["reference_sbhaz"] == 1
