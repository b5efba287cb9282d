"""The passes for residuals that are correlated within series, and the working model that they use."""

import numpy as np
import pandas as pd
import pytest
from support.densities import (
    assert_generated_noise_is_normal,
    assert_log_jacobian_matches,
    assert_same_density,
    assert_transform_round_trip,
    get_plan,
)

import frmstan as fs
from frmstan.passes.working_model.fit import fit_working_model

MARGINALIZED, STATISTICS, WHITEN_CORTIME = "integrated out", "sufficient statistics", "whiten cortime"


def simulate_panel(series_count=24, time_count=4, ar=0.7, seed=0):
    """Return shuffled rows of stationary AR(1) series, a quarter of which drop out before the last time."""
    rng = np.random.default_rng(seed)
    errors = rng.normal(size=(series_count, time_count))
    errors[:, 0] /= np.sqrt(1 - ar**2)
    for time in range(1, time_count):
        errors[:, time] += ar * errors[:, time - 1]
    g, t = np.indices(errors.shape).reshape(2, -1)
    data = pd.DataFrame({"g": g, "t": t, "visit": [f"v{time}" for time in t], "site": g // 3, "arm": g % 2})
    data["x"], data["base"] = rng.normal(size=len(g)), rng.normal(size=series_count)[g]
    data["y"] = 500 + 20 * (errors.ravel() + data["arm"] + 0.5 * t + data["base"])
    return data[(g < 0.75 * series_count) | (t < time_count - 1)].sample(frac=1, random_state=seed)


DROPOUT = simulate_panel()
SKIPPED = DROPOUT[(DROPOUT["g"] % 8 != 1) | (DROPOUT["t"] != 1 + DROPOUT["g"] // 16)]


@pytest.mark.parametrize(
    ("formula", "data", "is_reduced"),
    [
        ("y ~ arm + s(t, k = 4) + (t | g) + ar(t, g)", DROPOUT, True),
        ("y ~ t + offset(x) + (1 | g) + arma(t, g, p = 2); sigma ~ t", DROPOUT, True),
        ("y ~ base + (t || g) + ma(t, g, q = 2)", SKIPPED, True),
        ("y ~ 1 + (1 | g) + arma(t, g, cov = TRUE); sigma ~ arm", SKIPPED, True),
        ("y ~ t + (0 + t | g) + cosy(t, g)", DROPOUT, True),
        ("y ~ t + (1 | g) + unstr(visit, g)", SKIPPED, True),
        ("y ~ x + (x | g) + (1 | visit) + ar(t, g, cov = TRUE)", SKIPPED, False),
        ("y ~ x + (1 | site) + ar(t, g); sigma ~ x", DROPOUT, False),
    ],
)
def test_series_marginalization_preserves_density(formula, data, is_reduced):
    model = fs.Model(formula, data, rewrite={STATISTICS: is_reduced})
    assert MARGINALIZED in model.choices.values()
    assert_same_density(model)
    assert_log_jacobian_matches(model)


def test_series_marginalization_generates_conditional_draws():
    model = fs.Model("y ~ t + (t | g) + ar(t, g)", simulate_panel(series_count=4))
    assert model.choices["(1 + t | g)"] == MARGINALIZED
    assert_generated_noise_is_normal(model)


def test_series_marginalization_with_large_effects_stays_accurate():
    data = DROPOUT.assign(y=1e9 + 1e5 * DROPOUT["base"] + DROPOUT["y"], year=2000 + DROPOUT["t"])
    assert_same_density(fs.Model("y ~ year + (year | g) + ar(t, g)", data, rewrite={STATISTICS: True}), tolerance=1e-5)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ (1 | visit) + ar(t, g)", "gaussian"),
        ("y ~ (1 | p | g) + ar(t, g); sigma ~ (1 | p | g)", "gaussian"),
        ("y ~ (1 | g) + ar(t, g)", "student"),
    ],
)
def test_series_effects_without_conjugacy_are_sampled(formula, family):
    model = fs.Model(formula, DROPOUT, family)
    assert MARGINALIZED not in model.choices.values()
    assert_same_density(model)


@pytest.mark.parametrize(
    ("sigma_formula", "family", "data"),
    [
        ("; sigma ~ 0 + visit", "gaussian", SKIPPED),
        ("; sigma ~ visit * arm", "student", DROPOUT),
        ("; sigma ~ t + arm", "gaussian", DROPOUT),
        ("; sigma ~ visit + (1 | site)", "gaussian", DROPOUT),
        ("", "gaussian", SKIPPED),
        ("; sigma = 30", "gaussian", DROPOUT),
    ],
)
def test_correlation_whitening_preserves_density(sigma_formula, family, data):
    model = fs.Model(f"y ~ base + arm * visit + unstr(visit, g){sigma_formula}", data, family)
    assert model.choices[WHITEN_CORTIME]
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


@pytest.mark.parametrize(("term", "expected"), [("t", "partly centred"), ("s(t, k = 4)", "non-centred")])
def test_sampled_series_effects_are_centered_only_with_linear_mean(term, expected):
    model = fs.Model(f"y ~ {term} + (1 | g) + ar(t, g)", DROPOUT.assign(y=DROPOUT["y"] + 9 * DROPOUT["g"]), "student")
    assert model.choices["(1 | g)"] == expected


def test_correlation_whitening_with_few_series_is_declined():
    assert not fs.Model("y ~ unstr(visit, g)", simulate_panel(series_count=8)).choices[WHITEN_CORTIME]


def test_series_reduction_size_is_independent_of_series_count():
    models = [fs.Model("y ~ base + arm * visit + ar(t, g)", simulate_panel(count)) for count in (40, 400)]
    # Each pattern keeps a series for each of its times, and one each for the intercept, `arm` and `base`.
    assert [model.standata()["N_reduced"] for model in models] == [4 * (4 + 3) + 3 * (3 + 3)] * 2
    assert models[0].stancode() == models[1].stancode()


@pytest.mark.parametrize("term", ["ar(t, g, cov = TRUE)", "unstr(visit, g)"])
def test_working_model_precision_matches_generalized_least_squares(term):
    data = simulate_panel(series_count=300, ar=0.8)
    fit = fit_working_model(get_plan(fs.Model(f"y ~ base + arm + t + {term}", data)).model)
    design = data[["base", "arm", "t"]].to_numpy() - data[["base", "arm", "t"]].to_numpy().mean(axis=0)
    design, t, g = np.column_stack([np.ones(len(data)), design]), data["t"].to_numpy(), data["g"].to_numpy()
    covariance = (g[:, None] == g) * 0.8 ** np.abs(t[:, None] - t) * 20**2 / (1 - 0.8**2)
    expected = design.T @ np.linalg.solve(covariance, design)
    np.testing.assert_allclose(np.diag(fit.precision), np.diag(expected), rtol=0.2)


def test_fixed_index_dummies_choice_keeps_original_rows():
    rng = np.random.default_rng(1)
    subject, visit = np.divmod(np.arange(100 * 14), 14)
    data = {"y": rng.normal(size=len(visit)), "subject": subject, "visit": visit}
    formula = "y ~ factor(visit) + unstr(visit, subject)"
    assert fs.Model(formula, data).choices["sufficient statistics"]
    choices = fs.Model(formula, data, rewrite={"index dummies": True}).choices
    assert choices["index dummies"] and not choices["sufficient statistics"]
