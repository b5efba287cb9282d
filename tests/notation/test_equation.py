"""`equation()` and the header of a Stan program."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.notation.equation import build_equation

SLEEP_FORMULA = "Reaction ~ Days + (Days | Subject)"
SLEEP_EQUATION = """\
Likelihood:
  Reaction[i] ~ normal(mean = mu[i], sd = sigma)
Predictors:
  mu[i] = Intercept + b_Days * (Days[i] - mean(Days)) + r_Subject[Subject[i], Intercept]
      + r_Subject[Subject[i], Days] * Days[i]
Terms:
  r_Subject[j] ~ multi_normal(mean = 0, covariance = Sigma_Subject)
      [for each level j of Subject; elements: Intercept, Days]
  Sigma_Subject = diag(sd_Subject) Omega_Subject diag(sd_Subject)
Priors:
  Intercept ~ student_t(df = 3, location = 288.7, scale = 59.3)
      [default; at the mean of the predictors]
  b_Days ~ flat   [default]
  sd_Subject ~ student_t(df = 3, location = 0, scale = 59.3), lower bound = 0
      [default; Intercept, Days]
  Omega_Subject ~ lkj(shape = 1)   [default; correlation matrix]
  sigma ~ student_t(df = 3, location = 0, scale = 59.3), lower bound = 0
      [default; residual scale]"""


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(1), 60
    columns = {name: rng.normal(size=row_count) for name in ("y", "x", "z")}
    columns |= {name: rng.uniform(0.5, 2, row_count) for name in ("time", "w")}
    columns |= {"count": rng.poisson(3, row_count), "rating": rng.integers(1, 5, row_count)}
    columns |= {"g": np.repeat(list("abcdefghij"), 6), "t": np.tile(np.arange(6), 10), "c": rng.integers(0, 2, 60)}
    return pd.DataFrame(columns).assign(incomplete=lambda frame: frame.x.where(frame.t > 0))


def get_flat_text(equation):
    return " ".join(str(equation).split())


def get_header(model):
    return re.match(r"(//.*\n)+", model.stancode())[0]


def test_equation_of_sleepstudy_matches_text():
    assert str(fs.Model(SLEEP_FORMULA, fs.load_dataset("sleepstudy")).equation()) == SLEEP_EQUATION


@pytest.mark.parametrize(
    ("formula", "family", "expected_parts"),
    [
        ("time ~ 1", "Gamma", ["gamma(shape = shape, rate = shape / mu)", "log(mu) = Intercept"]),
        ("time | cens(c) ~ 1", "weibull", ["scale = mu / Gamma(1 + 1 / shape)", "censored according to c"]),
        ("count | trunc(lb = 0, ub = 30) ~ 1", "poisson", ["truncated(poisson(mean = mu), -1 < count[i] <= 30)"]),
        ("count | rate(w) ~ 1", "negbinomial", ["mean = mu * w[i], shape = shape * w[i]"]),
        ("y | se(w, sigma = TRUE) + weights(time) ~ 1", "gaussian", ["sqrt(sigma^2 + w[i]^2)) The", "by time."]),
        ("count ~ 1", "zero_inflated_poisson", ["mixture(zi: point_mass(0), 1 - zi: poisson(mean = mu))"]),
        ("rating ~ z", "cumulative", ["P(rating[i] <= k) = inv_logit(Intercept[k] - mu[i])", "default; ordered"]),
        ("rating ~ z + cs(x)", "cratio", ["> k | rating[i] >= k) = inv_logit(mu[i] + x[i] * bcs_x[k] - Intercept[k])"]),
        ("time ~ x", "cox", ["hazard = mu[i] * h0(t)", "h0(t) = M(t)' sbhaz"]),
        ("y ~ s(x, k = 5)", "gaussian", ["Zs_sx_1[i]' s_sx_1", "s_sx_1[k] ~ normal(mean = 0, sd = sds_sx_1)"]),
        ("y ~ gp(x)", "gaussian", ["covariance = sdgp_gpx^2 * exp(-r^2 / 2)), with r = d / lscale_gpx"]),
        ("y ~ mo(rating)", "gaussian", ["= 3 * sum[k <= rating[i]](simo_morating1[k])"]),
        ("y ~ me(x, w)", "gaussian", ["x[i] ~ normal(mean = Xme_mex[i], sd = w[i])", "sd = sdme_mex"]),
        ("incomplete | mi() ~ 1", "gaussian", ["incomplete[i] ~ normal", "missing values of incomplete"]),
        ("y ~ ar(t, g, p = 2)", "student", ["location = sum[k](ar[k] * e[i - k]), scale = sigma"]),
        ("y ~ cosy(t, g)", "gaussian", ["covariance = sigma^2 * C", "C[t, u] = cosy"]),
        ("y ~ ar1(0 + factor(t) | g)", "gaussian", ["Z_g[i]' r_g[g[i]]", "sd_g^2 * Omega_g", "[k, l] = rho_g^d"]),
        ("y ~ (0 + factor(t) || g)", "gaussian", ["Z_g[i]' r_g[g[i]]", "r_g[j, k] ~ normal(mean = 0, sd = sd_g[k])"]),
        ("mvbind(y, z) ~ 1", "gaussian", ["(y[i], z[i]) ~ multi_normal(mean = (mu_y, mu_z)"]),
        (fs.bf("y ~ a * x^b", "a + b ~ 1", nl=True), "gaussian", ["mu[i] = a * x[i]^b", "a = b_a_Intercept"]),
        ("y ~ g", "gaussian", ["X_centered[i]' b", "gb, gc, gd, ..., gj (9 in all)"]),
    ],
)
def test_equation_of_feature_states_its_mathematics(data, formula, family, expected_parts):
    text = get_flat_text(fs.Model(formula, data, family).equation())
    assert [part for part in expected_parts if part not in text] == [], text
    assert "log density" not in text


def test_equation_with_user_priors_gives_source_bounds_and_constants(data):
    priors = [
        fs.set_prior("gamma(2, 3)", class_="sigma", ub=9),
        fs.set_prior("constant(2)", class_="b", coef="x"),
        fs.set_prior("", class_="Intercept"),
    ]
    text = get_flat_text(fs.Model("y ~ x", data, prior=priors).equation())
    assert "sigma ~ gamma(shape = 2, rate = 3), lower bound = 0, upper bound = 9 [set by the user" in text
    assert "b_x = 2" in text
    assert "Intercept ~ flat [set by the user" in text


def test_equation_without_annotations_prints_every_density(data):
    model = fs.Model("y ~ s(x, k = 5) + (1 | g)", data).bound_model
    text = get_flat_text(build_equation(replace(model, ir=replace(model.ir, annotations={}))))
    assert "Likelihood: y[i] ~ normal(mean = mu[i], sd = sigma)" in text
    assert "r_g ~ normal(mean = 0, sd = sd_g)" in text
    assert "s_sx_1 = sds_sx_1 * zs_sx_1" in text
    assert "zs_sx_1 ~ std_normal()" in text


def test_equation_with_column_named_as_parameter_keeps_them_apart(data):
    text = get_flat_text(fs.Model("y ~ 0 + sigma", data.rename(columns={"x": "sigma"})).equation())
    assert "sd = sigma_2" in text
    assert "b_sigma * sigma[i]" in text


def test_latex_with_special_characters_in_names_escapes_them(data):
    name = r"a$%&#{\input~^"
    equation = fs.Model("y ~ (1 | g)", data.assign(y=np.where(data.c, name, "b")), "bernoulli").equation()
    unescaped = re.sub(r"\\[$%&#{}]", "", equation.latex)
    assert not set("$%#~") & set(unescaped)
    assert r"\input" not in equation.latex
    assert unescaped.count("{") == unescaped.count("}")
    assert equation.latex.startswith(r"\begin{align*}")
    assert equation._repr_latex_().startswith(r"$$\begin{aligned}")


def test_header_with_other_rows_is_unchanged_and_names_constants():
    sleep = fs.load_dataset("sleepstudy")
    model = fs.Model(SLEEP_FORMULA, sleep)
    other_model = model.update(
        data=sleep.iloc[20:].assign(Reaction=lambda frame: -frame.Reaction), rewrite=model.choices
    )
    assert other_model.stancode() == model.stancode()
    header = get_header(model)
    assert "student_t(df = 3, location = prior_location, scale = prior_scale)" in header
    assert "rewrite=False prints the textbook form" in header
    assert "rewrite=False" not in get_header(model.update(rewrite=False))


def test_header_with_two_constants_of_one_name_uses_the_program_names(data):
    model = fs.Model(fs.bf("y ~ 1", "mu2 ~ offset(w)"), data, "mixture(gaussian, gaussian)", rewrite=False)
    locations = re.findall(r"location = (prior\w+)", get_header(model))
    values = re.findall(r"Intercept\S* ~ student_t\(df = 3, location = (\S+),", str(model.equation()))
    assert len(set(locations)) == 2
    assert [model.standata()[name] for name in locations] == pytest.approx(list(map(float, values)))


def test_equation_of_ml_fit_has_the_priors_of_the_fit(data):
    fit = fs.Model("y ~ x", data).mle(prior=fs.set_prior("normal(0, 2)", class_="b"))
    text = get_flat_text(pickle.loads(pickle.dumps(fit.equation())))
    assert "b_x ~ normal(mean = 0, sd = 2)" in text
    assert "student_t" not in text


def test_equation_of_posterior_equals_that_of_its_model(data):
    model = fs.Model("y ~ 1", data)
    draws = pd.DataFrame({"b_Intercept": [0.0, 1.0], "sigma": [1.0, 2.0]})
    assert fs.Posterior.from_draws(model, draws).equation().latex == model.equation().latex


def test_explain_with_uncorrelated_effects_describes_them_once():
    model = fs.Model("Reaction ~ Days + (Days || Subject)", fs.load_dataset("sleepstudy"))
    assert get_flat_text(model.explain()).count("integrated out analytically") == 1


def test_equation_with_stan_family_names_its_function(data):
    family = fs.custom_family("spread", dpars=["mu", "width"], links=["identity", "log"], lb=[None, 0])
    code = "real spread_lpdf(real y, real mu, real width) { return normal_lpdf(y | mu, width); }"
    text = get_flat_text(fs.Model("y ~ x", data, family, stanvars=fs.stanvar(scode=code, block="functions")).equation())
    assert "y[i] ~ spread(mu = mu[i], width = width) [defined by the Stan function spread_lpdf]" in text


def test_equation_with_user_code_states_its_priors_and_lists_its_statements(data):
    stanvars = [
        fs.stanvar(scode="real<lower=0> tau; real shift;", block="parameters"),
        fs.stanvar(scode="real wide_lpdf(real x, real s) { return normal_lpdf(x | 0, 9 * s); }", block="functions"),
        fs.stanvar(5.0, "tau_scale"),
    ]
    priors = [
        fs.set_prior("normal(0, tau)", class_="b"),
        fs.set_prior("wide(2)", class_="Intercept"),
        fs.set_prior("tau ~ normal(0, tau_scale)", check=False),
    ]
    text = get_flat_text(fs.Model("y ~ x", data, prior=priors, stanvars=stanvars).equation())
    assert "Intercept ~ wide(2) [set by the user" in text
    assert "b_x ~ normal(mean = 0, sd = tau) [set by the user]" in text
    assert "tau ~ normal(mean = 0, sd = 5), lower bound = 0 [set by the user]" in text
    assert "shift ~ flat" in text
    assert "prior: tau ~ normal(0, tau_scale)" in text


def test_equation_with_stanvars_in_prior_states_their_values(data):
    stanvars = fs.stanvar([0.5], "M") + fs.stanvar([[2.0]], "V")
    text = get_flat_text(fs.Model("y ~ x", data, prior="prior(multi_normal(M, V))", stanvars=stanvars).equation())
    assert "b_x ~ multi_normal(M, V)" in text
    assert "Constants: M = (0.5) V = ((2))" in text
