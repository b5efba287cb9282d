"""The passes preserve the posterior with smooths, latent values, and non-linear, multivariate and mixture models."""

import numpy as np
import pytest
from support.densities import (
    assert_generated_noise_is_normal,
    assert_log_jacobian_matches,
    assert_same_density,
    assert_transform_round_trip,
)

import frmstan as fs

MARGINALIZED, PARTLY_CENTERED, PENALIZED = "integrated out", "partly centred", "penalised coefficients"
NONLINEAR_PRIOR = "prior(normal(1, 1), nlpar = a) + prior(normal(0, 1), nlpar = b)"


def join_formulas(*formulas):
    """Return the multivariate formula of `formulas`, without residual correlations."""
    return " + ".join(f"bf({formula})" for formula in formulas) + " + set_rescor(FALSE)"


# Each case has a formula and choices. The choices are fixed so that the pass under test runs.
CASES = {
    "repeated term": ("bf(binary ~ a * x + b * z + a * x, a + b ~ 1, nl = TRUE, family = bernoulli)", {"fuse": True}),
    "repeated intercept": ("bf(y ~ b + a * x + b * z + b, a + b ~ 1, nl = TRUE)", {}),
    "non-linear": (
        "bf(y ~ a * exp(b * x), a ~ f + (1 | g), b ~ (1 | h), nl = TRUE)",
        {"whiten a": True, "(1 | g) on a": PARTLY_CENTERED, "(1 | h) on b": PARTLY_CENTERED},
    ),
    "mixture": (
        "bf(count ~ f + (1 | h), family = mixture(poisson, poisson))",
        {"(1 | h) on mu2": PARTLY_CENTERED, "pool rows": True},
    ),
    "marginalized block per response": (
        join_formulas("y | subset(k) ~ x + (x | g)", "z ~ x + f + (1 | nested) + (1 | g)"),
        {
            "(1 + x | g) on y": MARGINALIZED,
            "(1 | nested) on z": MARGINALIZED,
            "(1 | g) on z": PARTLY_CENTERED,
            "whiten z": True,
        },
    ),
    "block across responses": (
        join_formulas("count ~ x + (1 | p | g), family = poisson", "y ~ s(x, k = 4) + (1 | p | g)"),
        {"(0 + count_Intercept + y_Intercept | g)": PARTLY_CENTERED, f"{PENALIZED} of y": PARTLY_CENTERED},
    ),
    "correlated residuals": (
        "bf(mvbind(y, z) ~ x + f + (1 | g)) + set_rescor(TRUE)",
        {"whiten y": True, "(1 | g) on y": PARTLY_CENTERED, "(1 | g) on z": PARTLY_CENTERED},
    ),
    "missing response": (
        "ymissing | mi() ~ x + (1 | g); sigma ~ z",
        {"integrate out Ymi": True, "(1 | g)": PARTLY_CENTERED},
    ),
    "measurement error in response": (
        "y | mi(proportion) ~ x + s(z, k = 4)",
        {"integrate out Yl": True, PENALIZED: PARTLY_CENTERED},
    ),
    "measurement error in predictor": (
        "y ~ me(x, proportion) * z + (me(x, proportion) | h)",
        {"integrate out zmex": True},
    ),
    "missing response and predictor": (
        join_formulas("ymissing | mi() ~ mi(xmissing) * z", "xmissing | mi() ~ f"),
        {"integrate out Ymi_ymissing": True, "integrate out Ymi_xmissing": True},
    ),
    "two missing predictors": (
        join_formulas("z ~ mi(xmissing) + mi(ymissing)", "xmissing | mi() ~ f", "ymissing | mi() ~ (1 | h)"),
        {"integrate out Ymi_ymissing": True, "integrate out Ymi_xmissing": True},
    ),
    "missing values with cyclic dependence": (
        join_formulas("ymissing | mi() ~ mi(xmissing)", "xmissing | mi() ~ mi(ymissing)"),
        {"integrate out Ymi_ymissing": True, "integrate out Ymi_xmissing": False},
    ),
    "missing values with correlated residuals": (
        "bf(ymissing | mi() ~ x) + bf(z ~ x) + set_rescor(TRUE)",
        {"integrate out Ymi_ymissing": True},
    ),
    "marginalized wide block": (
        "y ~ s(w, k = 4) + (x + z + f | h)",
        {"(1 + x + z + fb + fc | h)": MARGINALIZED, PENALIZED: PARTLY_CENTERED},
    ),
    "marginalized Gaussian processes": (
        "y | se(proportion, sigma = TRUE) ~ gp(w, by = f, cov = 'exponential') + (1 | h)",
        {'integrate out gp(w, by = f, cov = "exponential") for fb': True, "(1 | h)": PARTLY_CENTERED},
    ),
}

# The components of the random models.
RESPONSES_BY_FAMILY = {
    "gaussian": [
        "y",
        "y | weights(n)",
        "y | cens(censoring)",
        "y | se(proportion)",
        "ymissing | mi()",
        "y | mi(proportion)",
    ],
    "lognormal": ["positive"],
    "poisson": ["count", "count | trunc(ub = 900)"],
    "bernoulli": ["binary"],
}
POPULATION_TERMS = ["x", "x + z + collinear", "f + offset(z / 4)", "0 + Intercept + x"]
SPECIAL_TERMS = [
    *("s(z, k = 4)", "s(proportion, by = f, k = 3)", "gp(w, cov = 'exponential')", "gp(z, k = 3)"),
    *("me(z, 0.3)", "mo(rating)", "mi(xmissing)"),
]
GROUP_TERMS = [
    *("(1 | g)", "(x + z + f | h)", "(0 + f | h)", "(1 | mm(g, h))"),
    *("(1 | gr(g, dist = 'student'))", "(1 | gr(nested, by = is_odd))"),
]
PRIOR_TEMPLATES = [
    *("prior(normal(0, 2), class = b{})", "prior(normal(0, 1), class = b, lb = 0{})"),
    *("prior(constant(0.3), class = b{})", "prior(horseshoe(), class = b{})"),
]


def build_model(case_name, data):
    formula, choices = CASES[case_name]
    return fs.Model(formula, data, prior=NONLINEAR_PRIOR if "nl = TRUE" in formula else None, rewrite=choices)


def assert_same_posterior(model):
    assert_same_density(model)
    assert_log_jacobian_matches(model)
    assert_transform_round_trip(model)


@pytest.mark.parametrize("case_name", CASES)
def test_passes_on_edge_case_preserve_posterior(case_name, simulate_data):
    assert_same_posterior(build_model(case_name, simulate_data(1, row_count=48)))


@pytest.mark.parametrize(
    "case_name",
    [
        "marginalized block per response",
        "measurement error in response",
        "missing response and predictor",
        "marginalized wide block",
        "marginalized Gaussian processes",
    ],
)
def test_generated_marginalized_parameters_follow_conditional_distribution(case_name, simulate_data):
    assert_generated_noise_is_normal(build_model(case_name, simulate_data(1, row_count=36, group_count=4)))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ I(me(x, proportion)^2)",
        "y ~ me(x, proportion); sigma ~ me(x, proportion)",
        join_formulas("y ~ me(x, proportion)", "z ~ me(x, proportion)"),
        "bf(y ~ ifelse(a > 0, 1, 2) + a, a ~ me(x, proportion), nl = TRUE)",
    ],
)
def test_marginalization_skips_latent_values_not_linear_in_one_mean(formula, simulate_data):
    assert fs.Model(formula, simulate_data(1, row_count=30)).choices["integrate out zmex"] is False


@pytest.mark.parametrize("term", ["(1 | g)", "gp(w)"])
def test_marginalization_with_constant_hyperparameters_leaves_parameters_to_sample(term, simulate_data):
    prior_table = fs.Model(f"y ~ 0 + {term}", simulate_data(1)).get_prior().query("coef != '' or `class` == 'sigma'")
    prior_keys = prior_table[["class", "coef", "group"]].to_numpy()
    prior = [fs.set_prior("constant(1)", *prior_key) for prior_key in prior_keys]
    assert_same_density(fs.Model(f"y ~ 0 + {term}", simulate_data(1), prior=prior))


@pytest.mark.parametrize("seed", range(24))
def test_passes_on_random_model_preserve_posterior(seed, simulate_data):
    rng = np.random.default_rng(seed)
    family = rng.choice([*RESPONSES_BY_FAMILY, "gaussian", "gaussian", "gaussian"])
    response = rng.choice(RESPONSES_BY_FAMILY[family])
    special_terms = rng.choice(SPECIAL_TERMS, rng.integers(3), replace=False)
    terms = [rng.choice(POPULATION_TERMS), *special_terms, GROUP_TERMS[seed % len(GROUP_TERMS)]]
    formula = f"{response} ~ {' + '.join(terms)}, family = {family}"
    resp_argument = f", resp = {response.split()[0]}"
    if "mi(xmissing)" in special_terms:
        formula = join_formulas(formula, "xmissing | mi() ~ k + (1 | h), family = gaussian")
    elif rng.random() < 0.3:
        formula = join_formulas(formula, "z | subset(k) ~ x + (1 | g), family = gaussian")
    else:
        formula, resp_argument = f"bf({formula})", ""
    data = simulate_data(seed, row_count=40, group_count=5).assign(is_odd=lambda rows: rows.nested % 2 == 1)
    assert_same_posterior(fs.Model(formula, data, prior=rng.choice(PRIOR_TEMPLATES).format(resp_argument)))
