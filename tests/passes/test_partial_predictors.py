"""Summing the terms of a linear predictor on the distinct values of their inputs."""

import numpy as np
import pytest
from support.densities import assert_same_density, compute_stan_log_density, draw_points_near_estimate

import frmstan as fs

KEY = "partial predictors"
CASES = {
    "nested effects": ("count ~ x + w + (1 | g) + (1 | nested) + (1 | h)", "poisson"),
    "slopes on factors": ("binary ~ f * k + (f + k | g) + (k | h)", "bernoulli"),
    "discrete smooth": ("count ~ f + s(n, by = f, k = 4) + (1 | h)", "negbinomial"),
    "indexed dummies and effects": ("count ~ x + many_levels + k + (0 + f | h)", "poisson"),
    "monotonic effect and offset": ("count ~ mo(n) * k + offset(log(n)) + offset(k) + (1 | h)", "poisson"),
    "multi-membership": ("count ~ x + k + (1 | mm(g, h))", "poisson"),
    "shared by cases": ("rating ~ w + k + (1 | g) + (1 | h)", "cumulative"),
    "weights and censoring": ("positive | weights(n) + cens(censoring) ~ x + w + (k | g)", "weibull"),
    "distributional": ("bf(y ~ x + w + (k | g), sigma ~ f + (1 | h))", "student"),
    "latent covariate": ("bf(count ~ mi(xmissing) + w + (k | g), family = poisson) + bf(xmissing | mi() ~ f)", None),
}


def get_partial_sizes(model):
    return sorted(size for name, size in model.standata().items() if name.startswith("N_") and "_part" in name)


@pytest.mark.parametrize("case", CASES)
def test_partial_predictors_preserve_density(case, simulate_data):
    formula, family = CASES[case]
    model = fs.Model(formula, simulate_data(1, row_count=300), family, rewrite={KEY: True})
    assert get_partial_sizes(model)
    assert_same_density(model)


@pytest.mark.parametrize("distance", [40, 800])
def test_partial_predictors_at_extreme_values_preserve_density(distance, simulate_data):
    choices = {"pool rows": False, "merge logistic terms": True, "factor exp": True}
    formula, data = "binary ~ f * k + (k | g) + (k | h)", simulate_data(1, row_count=300)
    split, unsplit = (fs.Model(formula, data, "bernoulli", rewrite=choices | {KEY: value}) for value in (True, False))
    points = draw_points_near_estimate(split, np.random.default_rng(0))
    points[:, :6] *= distance
    np.testing.assert_allclose(
        compute_stan_log_density(split, points), compute_stan_log_density(unsplit, points), rtol=1e-10
    )


def build_experiment(**options):
    subject, item = np.divmod(np.arange(60 * 40), 40)
    data = {"subject": subject, "item": item, "a": (subject + item) % 2, "b": (subject + item) // 2 % 2}
    data["y"] = np.random.default_rng(0).integers(2, size=len(subject))
    return fs.Model("y ~ a * b + (a + b | subject) + (a + b | item)", data, "bernoulli", **options)


def test_crossed_experiment_is_summed_by_condition_by_default():
    model = build_experiment()
    assert model.choices[KEY] is True
    assert get_partial_sizes(model) == [40 * 4, 60 * 4]


def test_fixed_glm_fusion_keeps_design_matrix():
    assert "bernoulli_logit_glm" in build_experiment(rewrite={"fuse": True}).stancode()


def test_fixed_choice_without_repeated_inputs_is_accepted(simulate_data):
    model = fs.Model("count ~ x + z", simulate_data(1), "poisson", rewrite={KEY: True})
    assert not get_partial_sizes(model)


def test_small_model_is_not_rewritten(simulate_data):
    assert KEY not in fs.Model("count ~ w + (k | g)", simulate_data(1), "poisson").choices
