"""The softplus transform of group-level sds preserves the posterior, and is used only for sds near 0."""

import numpy as np
import pytest
from support.densities import (
    assert_log_jacobian_matches,
    assert_same_density,
    assert_transform_round_trip,
    get_plan,
)

import frmstan as fs
from frmstan.sampling.recovery import recover_parameters
from frmstan.sampling.unconstrained import to_sampler_coordinates

KEY = "softplus sds"


def simulate_counts(sd):
    rng, g = np.random.default_rng(1), np.repeat(np.arange(40), 5)
    return {"g": g, "count": rng.poisson(np.exp(2 + sd * rng.normal(size=40)[g]))}


@pytest.mark.parametrize(
    ("formula", "family"), [("binary ~ x + (x | g) + (1 | nested)", "bernoulli"), ("y ~ x + (z || g)", "gaussian")]
)
def test_softplus_sds_preserves_density_and_inverts(formula, family, simulate_data):
    model = fs.Model(formula, simulate_data(1), family, rewrite={KEY: True})
    assert "= softplus_sd(raw_sd_g" in model.stancode()
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


@pytest.mark.parametrize(("sd", "expected"), [(0, True), (1, False)])
def test_softplus_sds_is_default_only_near_zero(sd, expected):
    assert fs.Model("count ~ (1 | g)", simulate_counts(sd), "poisson").choices.get(KEY, False) is expected


@pytest.mark.parametrize(("first_sd", "second_sd"), [(0, 1), (1, 0)])
def test_softplus_sds_follows_copied_choices_on_other_data(first_sd, second_sd):
    model = fs.Model("count ~ (1 | g)", simulate_counts(first_sd), "poisson")
    updated = model.update(data=simulate_counts(second_sd), rewrite=model.choices)
    assert updated.stancode() == model.stancode()


def test_softplus_sds_round_trip_is_accurate_at_extreme_sds():
    plan, expected = get_plan(fs.Model("count ~ (1 | g)", simulate_counts(0), "poisson")), [1e-200, 1e-9, 1, 1e100]
    sd = plan.model.blocks[0].scale
    points = np.nan_to_num(to_sampler_coordinates(plan, {sd: np.array(expected)}))
    np.testing.assert_allclose(recover_parameters(plan, points)[sd], expected, rtol=1e-10)
