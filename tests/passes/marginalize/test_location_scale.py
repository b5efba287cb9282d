"""Marginalizing the effects on the mean preserves the density when sigma has group effects too."""

import numpy as np
import pytest
from support.densities import (
    assert_generated_noise_is_normal,
    assert_log_jacobian_matches,
    assert_same_density,
    assert_transform_round_trip,
)

import frmstan as fs

MARGINALIZED, STATISTICS = "integrated out", "sufficient statistics"
JOINT_TERM = "(1 + x + sigma_Intercept | g)"
JOINT_FORMULA = "y ~ x * w + z + (x | p | g); sigma ~ w + (1 | p | g)"

# Each case has a formula, the fixed choices, and the expected choices.
CASES = {
    "correlated": (JOINT_FORMULA, {}, {JOINT_TERM: MARGINALIZED, STATISTICS: True}),
    "uncorrelated": ("shifted ~ x + (x | g); sigma ~ (1 | g)", {}, {"(1 + x | g)": MARGINALIZED, STATISTICS: True}),
    "level-wise predictor": ("y ~ x + (1 | g); sigma ~ w", {}, {STATISTICS: True}),
    "other terms": ("y ~ s(z, k = 4) + (1 | h) + (x | p | g); sigma ~ (1 | p | g)", {}, {JOINT_TERM: MARGINALIZED}),
    "row-wise sigma": (
        "y ~ x + (1 | p | g); sigma ~ z + (z | p | g)",
        {"(1 + sigma_Intercept + sigma_z | g)": MARGINALIZED},
        {STATISTICS: False},
    ),
    "row-wise sigma by default": (JOINT_FORMULA + " + z", {}, {JOINT_TERM: "partly centred"}),
}


@pytest.mark.parametrize("case_name", CASES)
def test_location_scale_density_matches_unoptimized_program(case_name, simulate_data):
    formula, fixed_choices, expected_choices = CASES[case_name]
    model = fs.Model(formula, simulate_data(1, row_count=150, group_count=26), rewrite=fixed_choices or True)
    assert expected_choices.items() <= model.choices.items()
    assert_same_density(model, tolerance=1e-5 if "shifted" in formula else 1e-8)


def test_location_scale_transform_is_consistent(simulate_data):
    model = fs.Model(JOINT_FORMULA, simulate_data(2), rewrite={JOINT_TERM: MARGINALIZED})
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)
    assert_generated_noise_is_normal(model)


def test_location_scale_without_residual_degrees_of_freedom_matches_unoptimized_program(simulate_data):
    data = simulate_data(3, row_count=20).assign(g=np.arange(20) // 2)
    model = fs.Model("y ~ x + (x | p | g); sigma ~ (1 | p | g)", data, rewrite={JOINT_TERM: MARGINALIZED})
    assert_same_density(model)
