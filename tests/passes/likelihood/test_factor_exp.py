"""Merged logistic terms and factored exponentials preserve the density and its gradient in both branches."""

import subprocess

import numpy as np
import pytest
from scipy.special import log_expit
from support.densities import assert_same_density

import frmstan as fs
from frmstan.engines.stanli.engine import load_stanli_model

MERGE, FACTOR, POOL_ROWS = "merge logistic terms", "factor exp", "pool rows"
CROSSED = "(1 | g) + (1 | h)"
POOLED, UNPOOLED = {POOL_ROWS: True}, {POOL_ROWS: False}
BOTH_PASSES = {MERGE: True, FACTOR: True}

# Each case has a formula, a family and choices.
CASES = {
    "pooled bernoulli": (f"binary ~ {CROSSED}", "bernoulli", POOLED | BOTH_PASSES),
    "bernoulli with offset": (f"binary ~ x + z + offset(w) + {CROSSED}", "bernoulli", UNPOOLED | BOTH_PASSES),
    "weighted binomial": (
        f"successes | trials(n) + weights(proportion) ~ {CROSSED}",
        "binomial",
        UNPOOLED | BOTH_PASSES,
    ),
    "cumulative": (f"rating ~ {CROSSED}", "cumulative", UNPOOLED | BOTH_PASSES),
    "cumulative with empty case": (f"binary_rating ~ x + {CROSSED}", "hurdle_cumulative", UNPOOLED | BOTH_PASSES),
    "grouped thresholds": ("rating | thres(gr = factor(k)) ~ x + (1 | g)", "cumulative", POOLED | BOTH_PASSES),
    "discrimination": ("rating ~ (1 | g); disc ~ 0 + (1 | h)", "cumulative", POOLED | BOTH_PASSES),
    "stopping ratio": ("rating ~ cs(x) + (1 | g)", "sratio", UNPOOLED | BOTH_PASSES),
    "adjacent category": (f"rating ~ {CROSSED}", "acat", POOLED | {FACTOR: True}),
    "categorical": ("f ~ k + (1 | g)", "categorical", POOLED | {FACTOR: True}),
    "poisson": (f"count ~ {CROSSED}", "poisson", POOLED | {FACTOR: True}),
    "negbinomial": (f"count ~ {CROSSED}", "negbinomial", POOLED | {FACTOR: True}),
    "zero-inflated": (f"count ~ (1 | g); zi ~ {CROSSED}", "zero_inflated_poisson", POOLED | BOTH_PASSES),
    "non-linear": (
        "bf(binary ~ exp(a) * e, a ~ (1 | h), e ~ (1 | g), nl = TRUE)",
        "bernoulli",
        UNPOOLED | BOTH_PASSES,
    ),
}


def build_model(case_name, data, reparameterize="auto", **choices):
    formula, family, case_choices = CASES[case_name]
    prior = "prior(normal(0, 1), nlpar = a) + prior(normal(0, 1), nlpar = e)" if "nl =" in formula else None
    data = data.assign(binary_rating=np.minimum(data.rating, 3))
    return fs.Model(formula, data, family, prior, reparameterize=reparameterize, rewrite=case_choices | choices)


def load_program(model):
    return load_stanli_model(model.stancode(), model.standata())


@pytest.mark.parametrize("case_name", CASES)
def test_factored_density_matches_unoptimized_program(case_name, simulate_data):
    model = build_model(case_name, simulate_data(1))
    assert "while (is_pending)" in model.stancode()
    assert_same_density(model, tolerance=1e-9)


@pytest.mark.parametrize("case_name", ["pooled bernoulli", "cumulative", "categorical", "negbinomial"])
def test_guard_at_extreme_values_matches_stable_density_and_gradient(case_name, simulate_data):
    models = [
        build_model(case_name, simulate_data(1), reparameterize=False, **{FACTOR: value}) for value in (True, False)
    ]
    factored, stable = map(load_program, models)
    is_effect = np.array([name.startswith("r_g") for name in factored.constrained_names[: factored.n_unconstrained]])
    assert is_effect.any()
    rng = np.random.default_rng(0)
    for size in (1, 800, 0, 40, 70, 140, 290, 590, 1e6, 1):  # the order makes the program switch between its branches
        point = np.where(is_effect, size * rng.choice([-1, 0.01, 1], len(is_effect)), rng.normal(size=len(is_effect)))
        (density, gradient), (expected_density, expected_gradient) = (
            program.log_prob_grad(point) for program in (factored, stable)
        )
        assert np.isfinite(expected_density)
        assert density == pytest.approx(expected_density, rel=1e-12)
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("is_factored", [False, True])
def test_merged_bernoulli_at_extreme_logits_matches_scipy(is_factored, simulate_data):
    data = simulate_data(1)
    program = load_program(
        fs.Model("binary ~ 0 + k", data, "bernoulli", rewrite=POOLED | {MERGE: True, FACTOR: is_factored})
    )
    for slope in (-800.0, -40.0, 0.5, 40.0, 800.0):
        expected = log_expit((2 * data.binary - 1) * slope * data.k).sum()
        assert program.log_prob_grad(np.array([slope]))[0] == pytest.approx(expected, rel=1e-12)


def test_factor_exp_default_depends_on_row_count(simulate_data):
    small, large = (
        fs.Model(f"rating ~ {CROSSED}", simulate_data(1, row_count, row_count // 5), "cumulative")
        for row_count in (60, 2000)
    )
    assert not small.choices[MERGE] and large.choices[MERGE] and large.choices[FACTOR]
    assert large.update(data=simulate_data(2, 1000, 200), rewrite=large.choices).stancode() == large.stancode()


def test_factor_exp_with_several_responses_preserves_density(simulate_data):
    choices = {f"{key} of {name}": True for key in BOTH_PASSES for name in ("binary", "k")}
    assert_same_density(fs.Model("mvbind(binary, k) ~ (1 | p | g)", simulate_data(1), "bernoulli", rewrite=choices))


@pytest.mark.slow
@pytest.mark.cmdstan
def test_oldest_stanc_accepts_guarded_programs(simulate_data, oldest_stanc, tmp_path):
    for case_name in CASES:
        (tmp_path / "model.stan").write_text(build_model(case_name, simulate_data(1)).stancode(), encoding="utf-8")
        process = subprocess.run([oldest_stanc, "--O1", "model.stan"], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, (case_name, process.stderr)
