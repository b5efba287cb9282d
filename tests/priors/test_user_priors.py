"""User priors: their syntax, precedence, bounds and validation."""

import numpy as np
import pytest
from scipy import stats
from support.term_data import build_term_model, make_random_draws, make_term_data

import frmstan as fs
from frmstan.priors.user_priors import as_priors

HALF_T = "student_t(3, 0, 2.5)"


def get_resolved_priors(model, class_, column="prior"):
    rows = model.prior_summary()
    rows = rows[rows["class"] == class_]
    return {" ".join(filter(None, (row.dpar, row.group, row.coef))): row[column] for _, row in rows.iterrows()}


def compute_log_prior(model, draws):
    return model.from_draws(draws).log_prior()


def test_most_specific_prior_applies_only_within_its_predictor():
    prior = [
        fs.set_prior("normal(0, 1)", "sd"),
        fs.set_prior("normal(0, 2)", "sd", group="g", dpar="mu"),
        fs.set_prior("normal(0, 3)", "sd", "x", "g"),
    ]
    actual = get_resolved_priors(build_term_model("(x | g) + (1 | f); sigma ~ (1 | g)", prior=prior), "sd")
    assert [actual[prior_key] for prior_key in ("f Intercept", "g Intercept", "g x", "sigma g Intercept")] == [
        "normal(0, 1)",
        "normal(0, 2)",
        "normal(0, 3)",
        HALF_T,
    ]


def test_intercept_prior_applies_at_predictor_means_unless_uncentered():
    data, flat_sigma = {"y": [1.0, 2, 4], "x": [10, 20, 30]}, fs.set_prior("", "sigma")
    centered = fs.Model("y ~ x", data, prior=[flat_sigma, fs.set_prior("normal(0, 1)", "Intercept")])
    draws = make_random_draws(centered).drop(columns="Intercept")
    np.testing.assert_allclose(
        compute_log_prior(centered, draws), stats.norm.logpdf(draws.b_Intercept + 20 * draws.b_x)
    )
    uncentered = fs.Model("y ~ 0 + Intercept + x", data, prior=[flat_sigma, fs.set_prior("normal(0, 1)")])
    np.testing.assert_allclose(
        compute_log_prior(uncentered, draws), stats.norm.logpdf(draws[["b_Intercept", "b_x"]]).sum(axis=1)
    )


@pytest.mark.parametrize("rhs", ["0 + x + z", "0 + x + z + w + sx + k"])
@pytest.mark.parametrize(("lb", "ub"), [(0, None), (None, 1.5), (-1, 2), (30, None), (30, 31), (None, -40)])
def test_bounds_truncate_and_renormalize_each_coefficient_prior(rhs, lb, ub):
    prior = [fs.set_prior("normal(0, 2)", lb=lb, ub=ub), fs.set_prior("normal(0, 1)", coef="z")]
    model = build_term_model(f"{rhs}; sigma = 1", prior=prior)
    draws = make_random_draws(model).drop(columns="sigma")
    scales = np.where(draws.columns == "b_z", 1, 2)
    bounds = np.array([-np.inf if lb is None else lb, np.inf if ub is None else ub])
    expected = stats.truncnorm(*(bounds[:, None] / scales), scale=scales).logpdf(draws).sum(axis=1)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(compute_log_prior(model, draws), expected)


def test_omitted_bound_keeps_its_default():
    prior = [fs.set_prior("", "sd", lb=0.1), fs.set_prior("", "sd", group="g", ub=3)]
    model = build_term_model("(1 | g) + (1 | f)", prior=prior)
    lower, upper, text = (get_resolved_priors(model, "sd", column) for column in ("lb", "ub", "prior"))
    assert (lower["f Intercept"], upper["f Intercept"], text["f Intercept"]) == ("0.1", "", "(flat)")
    assert (lower["g Intercept"], upper["g Intercept"]) == ("0", "3")
    unbounded = model.update(prior=[prior[0], fs.set_prior("normal(0, 2)", "sd", group="g")])
    assert get_resolved_priors(unbounded, "sd", "lb")["g Intercept"] == "0.1"


@pytest.mark.parametrize("rhs", ["x + z", "x + z + w + sx + k"])
def test_constant_prior_is_reported_but_not_sampled(rhs):
    model = build_term_model(rhs, prior="prior(constant(log(2)), coef = z) + prior(normal(0, 1))")
    draws = model.sample(chains=2, seed=1, progress=False).as_draws()
    assert (draws.b_z == np.log(2)).all() and draws.b_x.std() > 0
    sampled_coefficients = draws.drop(columns=["b_z", "b_Intercept"]).filter(like="b_")
    other_log_priors = stats.t(3, *map(model.standata().get, ("prior_location", "prior_scale"))).logpdf(draws.Intercept)
    other_log_priors += stats.t(3, 0, 2.5).logpdf(draws.sigma) + np.log(2)
    np.testing.assert_allclose(draws.lprior, stats.norm.logpdf(sampled_coefficients).sum(axis=1) + other_log_priors)


@pytest.mark.parametrize(
    "text",
    [
        "prior(normal(0, 1), coef = x:z) + prior(lkj(2), class = L) + prior(cauchy(0, 1), sd, lb = -Inf, ub = 1/2)",
        "c(brms::prior_(~normal(0, 1), coef = ~x:z), set_prior('lkj(2)', 'cor'),\n"
        '  prior_string("cauchy(0,1)", class = "sd", lb = "-Inf", ub = 0.5, dpar = NULL))',
    ],
)
def test_as_priors_with_brms_syntax_matches_set_prior_and_round_trips(text):
    expected = fs.set_prior("normal(0,1)", coef="x:z") + fs.set_prior("lkj(2)", "cor")
    expected += fs.set_prior("cauchy(0, 1)", "sd", lb=-np.inf, ub=0.5)
    assert as_priors(text) == expected == as_priors(expected.text)


def test_as_priors_with_vector_argument_creates_one_prior_per_element():
    expected = sum(fs.set_prior("normal(0, 1)", coef=coef) for coef in "xz")
    assert as_priors('set_prior("normal(0, 1)", coef = c("x", "z"))') == expected


def test_flat_prior_removes_densities_and_keeps_bounds():
    with pytest.warns(fs.FrmstanWarning, match="R-hat will not reveal"):
        model = build_term_model("mo(o) + gp(x, k = 3) + (x | g)", prior="flat")
    assert set(model.prior_summary().prior) == {"(flat)"}
    assert get_resolved_priors(model, "sigma", "lb") == {"": "0"}
    np.testing.assert_array_equal(compute_log_prior(model, make_random_draws(model)), 0)
    assert get_resolved_priors(build_term_model("x", prior="flat + prior(normal(0, 1))"), "b")["x"] == "normal(0, 1)"


def test_lscale_default_is_overridden_only_by_its_coef():
    with pytest.raises(fs.FrmstanError, match=r"no effect.* with coef for 'gpx'"):
        build_term_model("gp(x, k = 3)", prior="prior(normal(0, 1), lscale)")
    model = build_term_model("gp(x, k = 3)")
    assert get_resolved_priors(model, "lscale")["gpx"].startswith("inv_gamma")
    for text in ("prior(normal(0, 1), lscale, gpx)", "prior(normal(0, 1), lscale) + set_prior('', 'lscale', 'gpx')"):
        assert get_resolved_priors(model.update(prior=text), "lscale")["gpx"] == "normal(0, 1)"


@pytest.mark.parametrize(
    ("text", "concentrations"), [("2", [2, 2, 2]), ("c(3, 1, 0.5)", [3, 1, 0.5]), ("rep(4, 3)", [4] * 3)]
)
def test_dirichlet_prior_on_simplex_matches_scipy(text, concentrations):
    model = build_term_model("0 + mo(o); sigma = 1", prior=f"prior(dirichlet({text}), simo, moo1)")
    draws = make_random_draws(model)
    np.testing.assert_allclose(
        compute_log_prior(model, draws), stats.dirichlet(concentrations).logpdf(draws.filter(like="simo").T)
    )


def test_sample_prior_only_respects_truncation():
    model = build_term_model("x", prior="prior(normal(1, 2), lb = 0) + prior(gamma(4, 2), sigma)", sample_prior="only")
    draws = model.sample(seed=1, progress=False).as_draws()
    for name, distribution in (("b_x", stats.truncnorm(-0.5, np.inf, 1, 2)), ("sigma", stats.gamma(4, scale=0.5))):
        np.testing.assert_allclose(distribution.cdf(draws[name].quantile([0.1, 0.5, 0.9])), [0.1, 0.5, 0.9], atol=0.04)


def test_sample_prior_only_with_flat_prior_raises():
    with pytest.raises(fs.FrmstanError, match=r"not proper.*'b'.*'z'"):
        build_term_model("x + z", prior="prior(normal(0, 1), coef = x)", sample_prior="only")


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("prior(exponential(1))", "Set lb = 0"),
        ("prior(uniform(0, 5), sigma)", "Set ub = 5"),
        ("prior(normal(0, 1)) + prior(normal(0, 2), coef = x)", "has no effect"),
    ],
)
def test_prior_with_mismatched_bounds_or_no_effect_warns(prior, message):
    with pytest.warns(fs.FrmstanWarning, match=message):
        build_term_model("x", prior=prior)


ERROR_PATTERNS = {
    "prior(normal(0, 1), coef = xx)": 'coef = "xx". Did you mean class = "b", coef = "x"',
    "prior(normal(0, 1), coef = Intercept)": 'Did you mean class = "Intercept"',
    "prior(normal(0, 1), dpar = sigma)": "no parameter",
    "prior(normal(0, 1)) + prior(normal(0, 2))": "two priors",
    "prior(normal(0, 1), coef = x, lb = 0)": "Bounds apply to an entire class",
    "prior(normal(0, 1), lb = 2, ub = 1)": "lb must be less than ub",
    "prior(normal(0, 1), sigma, lb = -1)": "must lie above 0",
    "prior(constant(-1), sigma)": "cannot be constant",
    "prior(constant(2), lb = 3)": "outside its bounds",
    "prior(gamma(1, 1), ub = 0)": "no mass",
    "prior(normal(0, 1), cor)": "such as lkj",
    "prior(lkj(2), sd)": "prior for correlations",
    "prior(normal(0, 1), simo, moo1)": "such as dirichlet",
    "prior(dirichlet(1, 2), simo, moo1)": "has 3 elements",
    "prior(dirichlet(2), simo)": "no parameter",
    "prior(dirichlet(2))": "prior for a simplex",
    "prior(norml(0, 1))": "Did you mean 'normal'",
    "prior(normal(0))": r"Write normal\(mu, sigma\)",
    "prior(normal(0, -1))": "must be a positive number",
    "prior(normal(0, tau))": "'tau' is neither a stanvar nor a variable",
    "prior(uniform(1, 0))": "lower bound must be less",
    "prior(lasso())": "withdrawn",
    "normal(0, 1)": "does not specify which parameters",
    "prior(horseshoe(), coef = x)": "applies to an entire class",
    "prior(horseshoe(), Intercept)": "applies to an entire class",
    "prior(horseshoe(), lb = 0)": "no bounds",
    "prior(horseshoe()) + prior(normal(0, 1), coef = x)": "share one prior",
    "prior(horseshoe()) + prior(horseshoe(), sd)": "main = TRUE in exactly one",
    "prior(horseshoe(main = TRUE)) + prior(R2D2(), sd)": "cannot have both",
    "prior(horseshoe(df = 0))": "positive",
    "prior(R2D2(mean_R2 = 1))": "between 0 and 1",
    "prior(R2D2(cons_D2 = c(1, 2, 3)))": "covers 2 parameters",
}


@pytest.mark.parametrize("prior", ERROR_PATTERNS)
def test_invalid_prior_raises(prior):
    with pytest.raises(fs.FrmstanError, match=ERROR_PATTERNS[prior]):
        build_term_model("x + mo(o) + (x | g)", make_term_data(12), prior=prior)
