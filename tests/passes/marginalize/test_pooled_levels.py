"""Pooled levels and cross-products preserve the density, and apply by default only where they pay."""

import numpy as np
import pandas as pd
import pytest
from support.densities import assert_generated_noise_is_normal, assert_log_jacobian_matches, assert_same_density

import frmstan as fs

POOL_LEVELS, CROSS_PRODUCTS, MARGINALIZED = "pool levels", "cross products", "integrated out"


def simulate_study(subject_count=16, item_count=8, sigma=0.5, missing_count=5):
    """Return a Latin square of subjects in schools by items, with one singleton and `missing_count` missing rows."""
    rng = np.random.default_rng(1)
    subject, item = np.divmod(np.arange(subject_count * item_count), item_count)
    data = pd.DataFrame({"subject": subject, "item": item, "school": subject % 3, "wave": item % 2})
    data["a"], data["year"] = (subject + item) % 2 - 0.5, 2000.0 + item
    data["x"], data["age"] = rng.normal(size=len(data)), rng.normal(size=subject_count)[subject]
    effects = rng.normal(size=subject_count)[subject] + rng.normal(size=item_count)[item]
    data["y"] = effects + 0.3 * data.a + sigma * rng.normal(size=len(data))
    data["shifted"], data["positive"] = data.y + 1e7, np.exp(data.y)
    return data.drop(index=[*range(1, item_count), *range(20, 20 + 7 * missing_count, 7)])


CASES = {
    "one factor": ("y ~ a + age + (a | subject)", {}),
    "one factor in years": ("y ~ year + (year | subject)", {}),
    "no population terms": ("y ~ 0 + (1 | subject)", {}),
    "offset and smooth": ("y ~ offset(x) + s(year, k = 4) + (a || subject)", {}),
    "nested": ("y ~ a * age + (a | school) + (a | subject)", {"(1 + a | school)": "partly centred"}),
    "both marginalized": ("shifted ~ a * age + (a | school) + (a | subject)", {"(1 + a | school)": MARGINALIZED}),
    "both marginalized with a third factor": (
        "y ~ (1 | wave) + (year || school) + (1 | subject)",
        {"(1 | school)": MARGINALIZED},
    ),
    "both marginalized with other slopes": ("y ~ x + (wave + age | school) + (1 | subject)", {}),
    "nested as sparse": ("y ~ a + (1 | school) + (a | subject)", {CROSS_PRODUCTS: "sparse"}),
    "dense": ("y ~ a + (a | item) + (a | subject)", {CROSS_PRODUCTS: "dense"}),
    "sparse intercepts": ("y ~ x + (1 | item) + (1 | subject)", {CROSS_PRODUCTS: "sparse"}),
    "sparse repeated pairs": ("y ~ 0 + (1 | wave) + (1 | subject)", {CROSS_PRODUCTS: "sparse"}),
    "sparse slopes": ("y ~ a + (a || item) + (a | subject)", {CROSS_PRODUCTS: "sparse"}),
    "three factors": ("y ~ a + (1 | school) + (1 | item) + (1 | subject)", {CROSS_PRODUCTS: "sparse"}),
    "large mean": ("shifted ~ a + (1 | item) + (a | subject)", {CROSS_PRODUCTS: "dense"}),
    "constant sigma": ("y ~ a + (1 | item) + (1 | subject); sigma = 0.7", {}),
}


def build_model(case_name):
    formula, choices = CASES[case_name]
    return fs.Model(formula, simulate_study(), rewrite={POOL_LEVELS: True} | choices)


@pytest.mark.parametrize("case_name", CASES)
def test_pooled_density_matches_unoptimized_program(case_name):
    assert_same_density(build_model(case_name), tolerance=1e-5 if "shifted" in CASES[case_name][0] else 1e-8)


@pytest.mark.parametrize("case_name", ["both marginalized with other slopes", "sparse slopes"])
def test_pooled_log_jacobian_matches_finite_differences(case_name):
    assert_log_jacobian_matches(build_model(case_name))


@pytest.mark.parametrize("case_name", ["both marginalized with other slopes", "sparse intercepts"])
def test_pooled_generated_quantities_imply_standard_normal_noise(case_name):
    assert_generated_noise_is_normal(build_model(case_name))


def test_nested_factors_by_default_are_both_marginalized():
    model = fs.Model("y ~ a + (1 | school / subject)", simulate_study())
    assert model.choices["(1 | school)"] == model.choices["(1 | school:subject)"] == MARGINALIZED
    assert model.update(data=simulate_study(30), rewrite=model.choices).stancode() == model.stancode()


def test_pooling_balanced_design_has_size_independent_of_level_count():
    model = fs.Model("positive ~ a + (a | item) + (a | subject)", simulate_study(400, missing_count=0)[1:], "lognormal")
    assert model.choices[POOL_LEVELS] is True
    assert model.standata()["N_pooled_subject"] == 4  # two lists, and the deviations of two coefficients
    refit = model.update(data=simulate_study(), rewrite=model.choices)
    assert refit.stancode() == model.stancode()


@pytest.mark.parametrize(("subject_count", "sigma"), [(16, 0.5), (400, 1e-5)], ids=["small", "tiny sigma"])
def test_pooling_by_default_is_skipped(subject_count, sigma):
    model = fs.Model("y ~ a + (1 | item) + (1 | subject)", simulate_study(subject_count, sigma=sigma))
    assert model.choices[POOL_LEVELS] is False


def test_pooling_without_sufficient_statistics_raises():
    with pytest.raises(fs.FrmstanError, match="'sufficient statistics' is disabled"):
        fs.Model(
            "y ~ (1 | subject)", simulate_study(), rewrite={POOL_LEVELS: True, "sufficient statistics": False}
        ).stancode()
