"""Skew centering and the marginal scale preserve the posterior, and apply where levels have only extreme responses."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support.densities import (
    assert_log_jacobian_matches,
    assert_same_density,
    assert_transform_round_trip,
    compute_stan_log_density,
    get_plan,
)

import frmstan as fs
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.passes.working_model.level_likelihood import LevelLikelihoods
from frmstan.sampling.density_check import compute_log_target
from frmstan.sampling.unconstrained import constrain_points, get_parameter_slices

TERM, SKEW_CENTERED, MARGINAL_SCALE = "(1 | g)", "skew-centred", "marginal scale"
# Each case has a formula, a family, further choices, and the expected value of the choice MARGINAL_SCALE.
CASES = {
    "intercept only": ("y ~ (1 | g)", "bernoulli", {}, True),
    "nested": ("y ~ x + z + (1 | parent) + (1 | g)", "bernoulli", {"(1 | parent)": "partly centred"}, True),
    "centered parent": ("y ~ x + (1 | parent) + (1 | g)", "bernoulli", {"(1 | parent)": "centred"}, True),
    "crossed slopes": ("y ~ x + z + (x | h) + (1 | g)", "bernoulli", {"(1 + x | h)": "jointly centred"}, True),
    "weights and probit": ("y | weights(w) ~ x + (1 | g)", "bernoulli(probit)", {}, True),
    "binomial": ("y | trials(n) ~ x + (1 | g)", "binomial(cloglog)", {MARGINAL_SCALE: False}, False),
    "smooth and offset": ("y ~ s(x, k = 4) + offset(z) + (1 | g)", "bernoulli", {}, False),
    "censored counts": ("count | cens(is_censored) ~ x + (1 | g)", "poisson", {}, None),
    "ordinal": ("rating ~ x + (1 | h) + (1 | g)", "cumulative", {}, None),
    "shape formula": ("count ~ x + (1 | g); shape ~ z", "negbinomial", {}, None),
}


def simulate_data(sd=2.0, level_count=24, max_rows=3):
    rng = np.random.default_rng(0)
    g = rng.permutation(np.repeat(np.arange(level_count), rng.integers(1, max_rows + 1, level_count)))
    x, z = rng.normal(size=(2, len(g)))
    predictor = 0.5 * x + sd * rng.normal(size=level_count)[g]
    data = pd.DataFrame({"g": g, "parent": g % 5, "h": rng.integers(4, size=len(g)), "x": x, "z": z})
    data["y"], data["count"] = rng.binomial(1, special.expit(predictor)), rng.poisson(np.exp(predictor / 2 - 0.5))
    data["n"], data["w"] = rng.integers(1, 3, len(g)), rng.choice([0, 0.5, 2], len(g))
    data["rating"] = np.digitize(predictor + rng.logistic(size=len(g)), [-1, 0, 1]) + 1
    return data.assign(is_censored=1 * ((z > 0.5) & (data["count"] > 0)))


@pytest.mark.parametrize("case_name", CASES)
def test_skew_centering_preserves_density_and_is_invertible(case_name):
    formula, family, choices, expected_scale = CASES[case_name]
    model = fs.Model(formula, simulate_data(), family, rewrite={TERM: SKEW_CENTERED, **choices})
    assert model.choices.get(MARGINAL_SCALE) is expected_scale
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


def test_skew_centering_of_two_responses_preserves_density():
    formula = fs.bf("y ~ x + (1 | p | h) + (1 | g)") + fs.bf("is_censored ~ z + (1 | p | h) + (1 | g)")
    keys = [key for key in fs.Model(formula, simulate_data(), "bernoulli").choices if key.startswith(TERM)]
    model = fs.Model(formula, simulate_data(), "bernoulli", rewrite=dict.fromkeys(keys, SKEW_CENTERED))
    assert len(keys) == 2 and model.choices[f"{MARGINAL_SCALE} of y"]
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


def test_skew_centering_at_extreme_values_matches_model_density():
    model = fs.Model("y ~ (1 | g)", simulate_data(), "bernoulli", rewrite={TERM: SKEW_CENTERED, "softplus sds": False})
    plan = get_plan(model)
    slices = {parameter.name: indices for parameter, indices in get_parameter_slices(plan).items()}
    points = np.random.default_rng(0).normal(size=(15, 26))
    points[:, slices["Intercept_marginal"]] = np.repeat([0, -40, 40, -800, 800], 3)[:, None]
    points[:, slices["sd_g"]] = np.tile([0, -25, 7], 5)[:, None]
    actual, expected = (
        compute_stan_log_density(model, points),
        compute_log_target(plan, constrain_points(plan, points))[0],
    )
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual - actual[0], expected - expected[0], rtol=1e-7, atol=1e-7)


def test_level_likelihood_of_single_probit_response_is_standard_normal_cdf():
    data = simulate_data(max_rows=1)
    model = fs.Model("y ~ x + (1 | g)", data, "bernoulli(probit)").ir
    levels = LevelLikelihoods(fit_working_model(model), 0, model.responses[0])
    np.testing.assert_array_equal(levels.direction, 2 * data.sort_values("g").y - 1)
    np.testing.assert_allclose(levels.location, 0, atol=0.01)
    np.testing.assert_allclose(levels.width, 1, atol=0.01)


def test_skew_centering_is_default_only_if_many_levels_are_monotone():
    assert fs.Model("y ~ (1 | g)", simulate_data(2, 200), "bernoulli").choices[TERM] == SKEW_CENTERED
    assert fs.Model("y ~ (1 | g)", simulate_data(1, 200, max_rows=40), "bernoulli").choices[TERM] == "partly centred"


def test_skew_centering_is_not_default_if_crossed_terms_have_many_rows_per_level():
    data = simulate_data(8, 40, max_rows=60)
    assert fs.Model("y ~ (1 | g)", data, "bernoulli").choices[TERM] == SKEW_CENTERED
    assert fs.Model("y ~ (1 | h) + (1 | g)", data, "bernoulli").choices[TERM] != SKEW_CENTERED


def test_skew_centering_of_varying_slopes_is_rejected():
    with pytest.raises(fs.FrmstanError, match="allows only"):
        fs.Model("y ~ (x | g)", simulate_data(), "bernoulli", rewrite={"(1 + x | g)": SKEW_CENTERED})


def test_marginal_scale_with_tight_prior_is_skipped():
    model = fs.Model("y ~ x + (1 | g)", simulate_data(2, 200), "bernoulli", "prior(normal(1, 0.01), class = b)")
    assert model.choices[TERM] == SKEW_CENTERED and not model.choices[MARGINAL_SCALE]


def test_skew_centering_with_large_sd_matches_quadrature_and_mixes():
    data = simulate_data(6, 150)
    prior = "prior(constant(0), class = Intercept) + prior(gamma(2, 0.2), class = sd)"
    post = fs.Model("y ~ (1 | g)", data, "bernoulli", prior).sample(chains=2, seed=1, progress=False)
    sds, u = np.linspace(0.5, 40, 200), np.linspace(-7, 7, 1001)
    log_posterior = np.log(sds) - 0.2 * sds
    for (size, total), level_count in data.groupby("g").y.agg(["size", "sum"]).value_counts().items():
        likelihood = special.expit(np.outer(sds, u)) ** total * special.expit(-np.outer(sds, u)) ** (size - total)
        log_posterior += level_count * np.log(likelihood @ np.exp(-0.5 * u**2))
    weights = special.softmax(log_posterior)
    mean, draws = weights @ np.log(sds), np.log(post.as_draws()["sd_g__Intercept"].to_numpy())
    sd = np.sqrt(weights @ (np.log(sds) - mean) ** 2)
    assert draws.mean() == pytest.approx(mean, abs=0.15 * sd) and draws.std() == pytest.approx(sd, rel=0.1)
    assert np.corrcoef(draws[1:], draws[:-1])[0, 1] < 0.4
