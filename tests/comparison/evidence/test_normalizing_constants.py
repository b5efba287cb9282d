"""The priors of every kind of family and term integrate to one: with no likelihood, the log marginal is zero."""

import pytest
from support import composite_cases, group_cases, term_data

import frmstan as fs
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
DATA = term_data.make_term_data(12).assign(
    positive=lambda data: data.x + 0.5, proportion=lambda data: data.sx * 2, decision=lambda data: data.z > 0
)
SLOPE_PRIOR = "prior(normal(0, 1), class = b)"
FAMILY_CASES = [
    ("y ~ x", "student", SLOPE_PRIOR),
    ("y ~ 1", "gen_extreme_value", None),
    ("positive ~ 1", "shifted_lognormal", None),
    ("positive ~ 1", "shifted_lognormal", "prior(normal(0.2, 1), class = ndt)"),
    ("positive | dec(decision) ~ 1", "wiener", None),
    ("positive ~ 1", "cox", None),
    ("positive ~ 1", "tweedie", None),
    ("proportion ~ 1", "ordbeta", None),
    ("proportion ~ 1", "zero_one_inflated_beta", None),
    ("count ~ 1", "zero_inflated_negbinomial", None),
    ("f ~ 1", "categorical", None),
    ("o ~ x", "cumulative", f"{SLOPE_PRIOR} + prior(normal(0, 2), class = Intercept)"),
    (
        "o ~ 1",
        "cumulative",
        "prior(normal(1, 1), class = Intercept, coef = 1) + prior(cauchy(2, 1), class = Intercept, coef = 3)",
    ),
    ("o ~ 1", "cumulative(threshold = 'equidistant')", "prior(normal(1, 1), class = delta)"),
    ("o ~ 1", "cumulative(threshold = 'sum_to_zero')", None),
    ("o | thres(3, gr = two) ~ 1", "cumulative", None),
    ("o ~ cs(x)", "acat", SLOPE_PRIOR),
]
TERM_CASES = [
    ("x + z", "prior(normal(1, 1), class = b, lb = 0.5, ub = 4) + prior(normal(1, 1), class = sigma)"),
    ("x + z + w", "prior(normal(1, 1), class = b, coef = z) + prior('', class = b, lb = -1, ub = 4)"),
    ("x + z", "prior(horseshoe(3))"),
    ("x + z + w", "prior(R2D2())"),
    ("s(x, k = 4) + t2(z, w, k = 3)", SLOPE_PRIOR),
    ("gp(k) + gp(x, k = 3)", None),
    ("mo(o)", SLOPE_PRIOR + " + prior(dirichlet(2, 1, 3), class = simo, coef = moo1)"),
    (
        "me(x, sx) + me(w, sx)",
        SLOPE_PRIOR + " + prior(normal(0, 2), class = meanme) + prior(normal(1, 1), class = sdme)",
    ),
    ("(x + z | two)", "prior(lkj(2), class = cor)"),
]
STRUCTURES = [
    *(f"{name}(0 + factor(t) | east)" for name in ("cs", "ar1")),
    "(1 | gr(g, by = arm, cov = A))",
    "(x | gr(east, dist = 'student'))",
    "(1 | mm(g, h))",
    *(f"car(W, gr = g, type = '{name}')" for name in ("escar", "esicar", "icar", "bym2")),
    *("arma(t, g, cov = TRUE)", "cosy(t, g)", "unstr(t, g)", "sar(S)"),
]
# These structures are always sampled in the centered parameterization, which has a funnel under a wide prior on the sd.
CENTERED_STRUCTURES = ["homtoep(0 + factor(t) | east)", "mat(0 + numFactor(t) | east)"]


def assert_prior_is_normalized(model, draws=600, **options):
    post = model.sample(chains=2, draws=draws, seed=1, progress=False, **options)
    result = fs.log_marginal_likelihood(post, seed=1)
    assert result.mcse < 0.08
    assert abs(result.estimate) < 4 * result.mcse + 0.005


@pytest.mark.parametrize(("formula", "family", "prior"), FAMILY_CASES)
def test_prior_of_family_integrates_to_one(formula, family, prior):
    assert_prior_is_normalized(fs.Model(formula, DATA, family, prior, sample_prior="only"))


@pytest.mark.parametrize(("terms", "prior"), TERM_CASES)
def test_prior_of_term_integrates_to_one(terms, prior):
    assert_prior_is_normalized(fs.Model(f"y ~ {terms}", DATA, prior=prior, sample_prior="only"))


@pytest.mark.parametrize("term", STRUCTURES)
def test_prior_of_structure_integrates_to_one(term):
    assert_prior_is_normalized(group_cases.build_group_model(f"y ~ {term}", sample_prior="only"))


@pytest.mark.slow
@pytest.mark.parametrize("term", CENTERED_STRUCTURES)
def test_prior_of_centered_structure_integrates_to_one(term):
    prior = "prior(lognormal(0, 0.2), class = sd)"
    model = group_cases.build_group_model(f"y ~ {term}", prior=prior, sample_prior="only")
    assert_prior_is_normalized(model, 6000)


def test_prior_of_latent_residuals_integrates_to_one():
    assert_prior_is_normalized(group_cases.build_group_model("count ~ ar(t, g, p = 2)", "poisson", sample_prior="only"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "nl nested",
        "rescor student",
        "subset",
        "mixture",
        "mixture fixed",
        "mixture counts",
        "missing bounded",
        "missing rescor",
    ],
)
def test_prior_of_composite_model_integrates_to_one(name):
    model = composite_cases.build_composite_model(name, composite_cases.DATA[composite_cases.DATA.index % 4 < 2])
    model = composite_cases.add_proper_priors(model)
    # An explicit adapt_delta disables the slow rerun after divergent transitions.
    assert_prior_is_normalized(model.update(sample_prior="only"), 3000, adapt_delta=0.8)


def test_prior_of_ordered_components_with_distinct_priors_integrates_to_one():
    prior = "prior(normal(0, 2), class = Intercept, dpar = mu1) + prior(normal(1, 1), class = Intercept, dpar = mu2)"
    assert_prior_is_normalized(fs.Model("y ~ 1", DATA, "mixture(gaussian, nmix = 3)", prior, sample_prior="only"))


def test_continuous_distributions_are_all_built_in_with_scipy_equivalent():
    assert all(primitive.is_built_in and primitive.scipy_factory for primitive in CONTINUOUS_DISTRIBUTIONS.values())
