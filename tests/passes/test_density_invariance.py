"""Every pass preserves the posterior density, on edge cases and on random models."""

import subprocess

import numpy as np
import pytest
from support.densities import assert_log_jacobian_matches, assert_same_density, find_undescribed_data

import frmstan as fs

NORMAL_PRIOR = "prior(normal(0, 2), class = b)"
G_TERM, SLOPE_TERM, H_TERM, NESTED_TERM = "(1 | g)", "(1 + x | g)", "(1 | h)", "(1 | nested)"
MARGINALIZED, PARTLY_CENTERED, CENTERED_TOTALS = "integrated out", "partly centred", "centred totals"
STATISTICS, POOL_ROWS, SPLIT_CASES = "sufficient statistics", "pool rows", "split cases"

# Each case has a formula, a family, a prior and choices. The choices are fixed so that the pass under test runs.
CASES = {
    "sufficient statistics": ("y ~ x + z + f", "gaussian", None, {STATISTICS: True, "whiten": True}),
    "sufficient statistics of log response": ("positive ~ x + offset(z)", "lognormal", None, {STATISTICS: True}),
    "collinear columns": ("y ~ x + z + collinear", "gaussian", NORMAL_PRIOR, {STATISTICS: True, "whiten": True}),
    "bounded coefficients": (
        "y ~ x + z + (1 | g)",
        "gaussian",
        "prior(normal(0, 1), class = b, lb = 0)",
        {G_TERM: MARGINALIZED},
    ),
    "constant coefficient": (
        "y ~ x + z + (1 | g)",
        "gaussian",
        "prior(constant(0.3), class = b, coef = x)",
        {G_TERM: MARGINALIZED},
    ),
    "constant sd": ("y ~ x + (1 | g)", "gaussian", "prior(constant(2), class = sd)", {G_TERM: MARGINALIZED}),
    "constant sigma": ("y ~ x + (1 | g); sigma = 0.7", "gaussian", None, {G_TERM: MARGINALIZED}),
    "no population terms": ("y ~ 0 + (1 | g)", "gaussian", None, {G_TERM: MARGINALIZED}),
    "marginalized slopes": ("y ~ x + w + (x | g)", "gaussian", None, {SLOPE_TERM: MARGINALIZED, STATISTICS: True}),
    "marginalized slopes by row": (
        "y ~ x + w + (x | g)",
        "gaussian",
        None,
        {SLOPE_TERM: MARGINALIZED, STATISTICS: False},
    ),
    "slope of group-level predictor": ("y ~ x + (w | g)", "gaussian", None, {"(1 + w | g)": MARGINALIZED}),
    "four marginalized effects": ("y ~ x + (x + f | g)", "gaussian", None, {"(1 + x + fb + fc | g)": MARGINALIZED}),
    "marginalized uncorrelated effects": (
        "y ~ x + (x || g)",
        "gaussian",
        None,
        {G_TERM: MARGINALIZED, "(0 + x | g)": MARGINALIZED},
    ),
    "marginalized crossed effects": (
        "y ~ x + (1 | g) + (x | h)",
        "gaussian",
        None,
        {G_TERM: MARGINALIZED, "(1 + x | h)": PARTLY_CENTERED, STATISTICS: True},
    ),
    "marginalized nested effects": (
        "y ~ x + (1 | g) + (1 | nested)",
        "gaussian",
        None,
        {NESTED_TERM: MARGINALIZED, G_TERM: PARTLY_CENTERED, STATISTICS: False},
    ),
    "marginalized with sigma formula": (
        "y ~ x + (x | g); sigma ~ z + (1 | g)",
        "gaussian",
        None,
        {SLOPE_TERM: MARGINALIZED},
    ),
    "marginalized with large mean": (
        "shifted ~ x + z + (x | g)",
        "gaussian",
        None,
        {SLOPE_TERM: MARGINALIZED, "whiten": True},
    ),
    "pooled with large mean": ("shifted ~ f; sigma ~ k", "gaussian", None, {POOL_ROWS: True}),
    "partly centered intercepts": (
        "count ~ x + w + (1 | g)",
        "poisson",
        NORMAL_PRIOR,
        {G_TERM: PARTLY_CENTERED, "whiten": True},
    ),
    "partly centered slopes": (
        "count ~ x + (x | g) + (1 | h)",
        "negbinomial",
        None,
        {SLOPE_TERM: PARTLY_CENTERED, H_TERM: PARTLY_CENTERED},
    ),
    "partly centered nested effects": (
        "binary ~ x + (x | g) + (1 | nested)",
        "bernoulli",
        None,
        {SLOPE_TERM: PARTLY_CENTERED, NESTED_TERM: PARTLY_CENTERED},
    ),
    "partly centered across dpars": (
        "y ~ x + (1 | p | g); sigma ~ (1 | p | g)",
        "student",
        None,
        {"(1 + sigma_Intercept | g)": PARTLY_CENTERED},
    ),
    "partly centered with thresholds": ("rating ~ x + (1 | g)", "cumulative", None, {G_TERM: PARTLY_CENTERED}),
    "split with weights and censoring": (
        "y | weights(n) + cens(censoring) ~ x",
        "gaussian",
        None,
        {POOL_ROWS: False, SPLIT_CASES: True},
    ),
    "split with truncation": ("positive | trunc(lb = 0) ~ x", "gaussian", None, {POOL_ROWS: False, SPLIT_CASES: True}),
    "marginalized with standard errors": ("y | se(proportion) ~ x + (1 | g)", "gaussian", None, {G_TERM: MARGINALIZED}),
    "centered totals": ("count ~ x + (x + z + f | g)", "poisson", None, {"(1 + x + z + fb + fc | g)": CENTERED_TOTALS}),
    "pooled zero-inflated": ("count ~ f + (1 | g); zi ~ k", "zero_inflated_poisson", None, {POOL_ROWS: True}),
    "pooled with empty case": ("positive_count ~ f", "zero_inflated_poisson", None, {POOL_ROWS: True}),
    "split zero-inflated": (
        "count ~ x + (1 | g); zi ~ z",
        "zero_inflated_poisson",
        None,
        {POOL_ROWS: False, SPLIT_CASES: True},
    ),
    "split with empty case": (
        "positive_count ~ x",
        "zero_inflated_poisson",
        None,
        {POOL_ROWS: False, SPLIT_CASES: True},
    ),
    "pooled negbinomial": ("count ~ f + offset(log(n)); shape ~ k", "negbinomial", None, {POOL_ROWS: True}),
    "pooled binomial": ("successes | trials(n) ~ f + (1 | h)", "binomial(probit)", None, {POOL_ROWS: True}),
    "pooled gamma": ("positive ~ f", "Gamma", None, {POOL_ROWS: True}),
    "pooled beta": ("proportion ~ f; phi ~ k", "Beta", None, {POOL_ROWS: True}),
    "pooled student": ("y ~ f", "student", None, {POOL_ROWS: True}),
    "pooled gaussian": ("y ~ f + (1 | g); sigma ~ k", "gaussian(log)", None, {POOL_ROWS: True}),
    "pooled intercept only": ("count ~ 1", "poisson", None, {POOL_ROWS: True}),
    "fused GLM": ("binary ~ x + z + (1 | g) + offset(w)", "bernoulli", None, {POOL_ROWS: False, "fuse": True}),
    "indexed dummies": (
        "count ~ x + many_levels + z",
        "poisson",
        NORMAL_PRIOR,
        {POOL_ROWS: False, "index dummies": True},
    ),
}
JACOBIAN_CASES = [name for name, (formula, *_) in CASES.items() if "| " in formula and "large mean" not in name]
RESPONSE_BY_FAMILY = {
    "gaussian": "y",
    "student": "y",
    "lognormal": "positive",
    "Gamma": "positive",
    "Beta": "proportion",
    "bernoulli": "binary",
    "binomial": "successes | trials(n)",
    "poisson": "count",
    "negbinomial": "count",
    "zero_inflated_poisson": "count",
}


def build_model(case_name, data):
    formula, family, prior, choices = CASES[case_name]
    return fs.Model(formula, data, family, prior, rewrite=choices)


@pytest.mark.parametrize("case_name", CASES)
def test_optimized_density_matches_unoptimized_program(case_name, simulate_data):
    model = build_model(case_name, simulate_data(1))
    assert_same_density(model, tolerance=1e-5 if "large mean" in case_name else 1e-8)
    assert find_undescribed_data(model) == []


@pytest.mark.parametrize("case_name", JACOBIAN_CASES)
def test_log_jacobian_matches_finite_differences(case_name, simulate_data):
    assert_log_jacobian_matches(build_model(case_name, simulate_data(2)))


@pytest.mark.parametrize("seed", range(40))
def test_optimized_density_of_random_model_matches_unoptimized_program(seed, simulate_data):
    rng = np.random.default_rng(seed)
    family = rng.choice([*RESPONSE_BY_FAMILY, "gaussian", "gaussian"])
    population_terms = rng.choice(
        ["x", "z", "f", "k", "w", "f:k", "collinear", "offset(z / 4)"], rng.integers(4), replace=False
    )
    g_term = rng.choice(["1", "(1 | g)", "(x | g)", "(x || g)", "(0 + f | g)", "(k | g)"])
    other_group_terms = rng.choice(["(1 | h)", "(1 | nested)", "(1 | g:h)"], rng.integers(3), replace=False)
    formula = f"{RESPONSE_BY_FAMILY[family]} ~ {' + '.join([g_term, *population_terms, *other_group_terms])}"
    if dpars := [dpar.name for dpar in getattr(fs.families, family).dpars[1:]]:
        formula += rng.choice(["", f"; {dpars[-1]} ~ k", f"; {dpars[0]} ~ x + (1 | h)"])
    has_slopes = any(not term.startswith("offset") for term in population_terms)
    data = simulate_data(seed, row_count=rng.choice([15, 60, 300]), group_count=rng.choice([3, 12]))
    reparameterize = ["auto", "auto", "auto", True, False][rng.integers(5)]
    prior = NORMAL_PRIOR if has_slopes else None
    assert_same_density(fs.Model(formula, data, str(family), prior, reparameterize=reparameterize))


@pytest.mark.slow
@pytest.mark.cmdstan
def test_oldest_stanc_accepts_optimized_programs(simulate_data, oldest_stanc, tmp_path):
    for case_name in CASES:
        (tmp_path / "model.stan").write_text(build_model(case_name, simulate_data(1)).stancode(), encoding="utf-8")
        process = subprocess.run([oldest_stanc, "--O1", "model.stan"], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, (case_name, process.stderr)
