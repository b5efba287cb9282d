"""Custom families that the user's Stan functions define, compared with their built-in twins."""

import pickle

import numpy as np
import pandas as pd
import pytest
from families.stan_density import assert_stan_density_matches
from scipy import special, stats
from support.synthetic_draws import make_synthetic_draws

import frmstan as fs
from frmstan.engines.stanli.engine import InProcessModel

BETA_BINOMIAL_TEXT = """custom_family(
  "overdispersed", dpars = c("mu", "phi"), links = c("logit", "log"), lb = c(0, 0), ub = c(1, NA),
  type = "int", vars = "vint1[n]"
)"""
BETA_BINOMIAL_DENSITY = """real overdispersed_lpmf(int k, real p, real precision, int size) {
  real a = p * precision;
  return beta_binomial_lpmf(k | size, a, precision - a);
}"""
BETA_BINOMIAL_RNG = """int overdispersed_rng(real p, real precision, int size) {
  return binomial_rng(size, beta_rng(p * precision, (1 - p) * precision));
}"""
LOGNORMAL_CODE = """
real logn_lpdf(real y, real mu, real sigma) { return lognormal_lpdf(y | mu, sigma); }
real logn_lcdf(real y, real mu, real sigma) { return lognormal_lcdf(y | mu, sigma); }
real logn_lccdf(real y, real mu, real sigma) { return lognormal_lccdf(y | mu, sigma); }
"""
POISSON_CODE = """
real counts_lpmf(int y, real mu) { return y * log(mu) - mu - lgamma(y + 1); }
real counts_lcdf(int y, real mu) { return y < 0 ? negative_infinity() : poisson_lcdf(y | mu); }
"""
LOGNORMAL = fs.custom_family("logn", ["mu", "sigma"], ["identity", "log"], lb=[None, 0])
POISSON = fs.custom_family("counts", links="log", type="int")
_rng = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "x": _rng.normal(size=24),
        "time": _rng.lognormal(1, 0.5, 24),
        "k": _rng.poisson(3, 24) + 1,
        "size": _rng.integers(12, 20, 24),
        "w": _rng.uniform(0.5, 2, 24),
        "censored": np.resize([0, 1, 0, -1, 2, 0], 24),
        "limit": np.resize([np.inf, 30], 24),
    }
)


def make_model(formula, family, code, data=DATA, stanvars=None, **options):
    return fs.Model(formula, data, family, stanvars=fs.stanvar(scode=code, block="functions") + stanvars, **options)


def make_posterior(model, twin=None, length=6):
    """Return the posterior of `model` at synthetic draws of the variables of `twin`, by default its own."""
    draws = make_synthetic_draws(twin or model, 1, length)
    scale_columns = draws.filter(regex=r"^sigma\d").columns
    draws[scale_columns] = np.exp(draws[scale_columns])
    if "theta1" in draws:
        draws["theta1"], draws["theta2"] = 0.3, 0.7
    return model.from_draws(draws, "own")


def compute_program_gradient(model, point):
    program = InProcessModel(model.stancode(), model.standata(), 1)
    return program.log_density_gradient(np.resize(point, program.unconstrained_size))[1]


def make_cbpp_models():
    cbpp = fs.load_dataset("cbpp")
    code = BETA_BINOMIAL_DENSITY + BETA_BINOMIAL_RNG
    model = make_model("incidence | vint(size) ~ period + (1 | herd)", BETA_BINOMIAL_TEXT, code, cbpp)
    return model, fs.Model("incidence | trials(size) ~ period + (1 | herd)", cbpp, "beta_binomial")


@pytest.mark.parametrize("backend", ["stanli", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
def test_stan_family_sampled_on_each_engine_matches_built_in_twin(backend):
    model, twin = make_cbpp_models()
    options = {"chains": 2, "warmup": 300, "draws": 400, "seed": 1, "progress": False, "cores": 1}
    posterior, expected = model.sample(backend=backend, **options), twin.sample(backend="stanli", **options)
    np.testing.assert_allclose(posterior.fixef().iloc[:, :2], expected.fixef().iloc[:, :2], atol=0.1)
    np.testing.assert_allclose(posterior.log_lik(), twin.from_draws(posterior.as_draws(), "own").log_lik(), atol=1e-8)


def test_stan_family_post_processing_matches_built_in_twin(tmp_path):
    model, twin = make_cbpp_models()
    posterior, expected = make_posterior(model, length=30), make_posterior(twin, length=30)
    posterior.save(tmp_path / "fit")
    newdata = pd.DataFrame({"period": ["1", "4"], "herd": ["2", "3"], "size": [1, 70], "incidence": [1, 9]})
    for fit in (posterior, fs.load(tmp_path / "fit"), pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_allclose(fit.log_lik(newdata), expected.log_lik(newdata))
        np.testing.assert_allclose(fit.posterior_epred(newdata), expected.posterior_epred(newdata))
        np.testing.assert_array_equal(fit.posterior_predict(seed=1), posterior.posterior_predict(seed=1))
    assert list(model.prior_summary()["prior"]) == list(twin.prior_summary()["prior"])


def test_stan_family_mle_with_group_effects_matches_built_in_twin():
    fit, expected = (model.mle() for model in make_cbpp_models())
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-5)
    np.testing.assert_allclose(fit.fixef(), expected.fixef(), atol=2e-3)


@pytest.mark.parametrize(
    ("formula", "family", "twin_family", "code"),
    [
        ("time | weights(w) + cens(censored, time + 1) ~ x; sigma ~ x", LOGNORMAL, "lognormal", LOGNORMAL_CODE),
        ("time | trunc(lb = 0.5, ub = limit) ~ x", LOGNORMAL, "lognormal", LOGNORMAL_CODE),
        ("k | cens(censored, k + 2) ~ x", POISSON, "poisson", POISSON_CODE),
        ("k | trunc(lb = 1, ub = limit) ~ x", POISSON, "poisson", POISSON_CODE),
        ("k ~ x", fs.families.mixture(POISSON, "poisson"), "mixture(poisson, poisson, order = 'none')", POISSON_CODE),
    ],
    ids=["weighted-censored", "truncated", "censored-counts", "truncated-counts", "mixture"],
)
def test_stan_family_with_addition_terms_matches_built_in_twin(formula, family, twin_family, code):
    options = {"prior": "flat", "rewrite": False, "reparameterize": False}
    model, twin = make_model(formula, family, code, **options), fs.Model(formula, DATA, twin_family, **options)
    np.testing.assert_allclose(
        compute_program_gradient(model, [0.4, 0.2]), compute_program_gradient(twin, [0.4, 0.2]), rtol=1e-6
    )
    posterior, expected = make_posterior(model), make_posterior(twin)
    np.testing.assert_allclose(posterior.log_lik(), expected.log_lik(), rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(posterior.posterior_epred(), expected.posterior_epred(), rtol=1e-5)
    rows = DATA.iloc[np.ones(1500, dtype=int)]
    draws, expected_draws = (fit.posterior_predict(rows, draw_ids=[1], seed=1)[0] for fit in (posterior, expected))
    assert stats.ks_2samp(draws, expected_draws).pvalue > 0.001


@pytest.mark.parametrize(
    ("response", "family_type", "density", "compute_mean"),
    [
        ("x", "real", "double_exponential_lpdf(y | mu + 1, 0.01)", lambda mu: mu + 1),
        ("1e4 + x", "real", "gumbel_lpdf(y | 1e4 + mu, 2)", lambda mu: 1e4 + mu + 2 * np.euler_gamma),
        ("time", "real", "gamma_lpdf(y | 0.4, exp(mu))", lambda mu: 0.4 * np.exp(-mu)),
        ("w / 3", "real", "beta_lpdf(y | exp(mu), 2)", lambda mu: special.expit(mu - np.log(2))),
        ("k - 4", "int", "y < -6 ? negative_infinity() : poisson_lpmf(y + 6 | exp(mu))", lambda mu: np.exp(mu) - 6),
        ("k", "int", "log_mix(0.5, poisson_lpmf(y | exp(mu)), poisson_lpmf(y | 150))", lambda mu: np.exp(mu) / 2 + 75),
    ],
)
def test_stan_family_mean_without_mean_function_matches_closed_form(response, family_type, density, compute_mean):
    code = f"real f_{'lpmf' if family_type == 'int' else 'lpdf'}({family_type} y, real mu) {{ return {density}; }}"
    model = make_model("y ~ x", fs.custom_family("f", type=family_type), code, DATA.assign(y=DATA.eval(response))[:5])
    posterior = make_posterior(model, length=4)
    np.testing.assert_allclose(posterior.posterior_epred(), compute_mean(posterior.posterior_linpred()), rtol=1e-6)


@pytest.mark.parametrize(
    "code",
    [
        "real f_lpdf(real y, real mu) { return -square(y - mu); }",
        "real f_lpdf(real y, real mu) { return cauchy_lpdf(y | mu, 1); }",
        "real f_lpmf(int y, real mu) { return poisson_lpmf(y | exp(mu)) - 1; }",
    ],
    ids=["unnormalized", "no-mean", "unnormalized-counts"],
)
def test_stan_family_mean_of_invalid_density_raises_unless_provided(code):
    family_type = "int" if "lpmf" in code else "real"
    with pytest.raises(fs.FrmstanError, match="f_mean"):
        make_posterior(make_model("k ~ x", fs.custom_family("f", type=family_type), code)).posterior_epred()
    for mean, mean_code in (("2 * mu", ""), ("", "real f_mean(real mu) { return 2 * mu; }")):
        family = fs.custom_family("f", type=family_type, mean=mean)
        posterior = make_posterior(make_model("k ~ x", family, code + mean_code))
        np.testing.assert_allclose(posterior.posterior_epred(), 2 * posterior.posterior_linpred())


def test_stan_family_without_loop_matches_built_in_twin():
    family = fs.custom_family("f", ["phi", "mu"], ["log", "logit"], "int", 0, vars=["trials", "vreal1"], loop=False)
    code = """real f_lpmf(array[] int y, real phi, vector mu, array[] int size, array[] real shift) {
      return beta_binomial_lpmf(y | size, mu * phi, (1 - mu) * phi) + sum(shift);
    }"""
    model = make_model("k | trials(size) + vreal(w) ~ x", family, code)
    twin = fs.Model("k | trials(size) ~ x", DATA, "beta_binomial")
    np.testing.assert_allclose(make_posterior(model).log_lik(), make_posterior(twin).log_lik() + DATA.w.to_numpy())
    assert model.mle().loglik == pytest.approx(twin.mle().loglik + DATA.w.sum(), abs=1e-4)
    assert pickle.loads(pickle.dumps(family)).text == family.text


def test_stan_family_with_dependent_rows_samples_joint_density_and_has_no_log_lik():
    code = "real walk_lpdf(vector y, vector mu) { return std_normal_lpdf(cumulative_sum(y - mu)); }"
    family = fs.custom_family("walk", loop=False)
    model = make_model("time ~ 0 + x", family, code, rewrite=False, reparameterize=False)
    expected_score = np.cumsum(DATA.x) @ np.cumsum(DATA.time - 0.5 * DATA.x)
    assert compute_program_gradient(model, 0.5) == pytest.approx([expected_score])
    with pytest.raises(fs.FrmstanError, match="need independent rows"):
        make_posterior(model).log_lik()
    with pytest.raises(fs.FrmstanError, match="need independent rows"):
        make_model("time | weights(w) ~ x", family, code)


def test_stan_family_with_stanvars_in_vars_passes_their_values():
    matrix = np.array([[1.0, 2.0], [3.0, 4.0]])
    stanvars = fs.stanvar(2, "power") + fs.stanvar(matrix, "M") + fs.stanvar(DATA.w.to_numpy(), "sds")
    code = "real f_lpdf(real y, real mu, int p, matrix M, real s) { return normal_lpdf(y | mu + M[1, 2], s^p); }"
    family = fs.custom_family("f", vars=["power", "M", "sds[n]"])
    model = make_model("time ~ x", family, code, stanvars=stanvars)
    posterior = make_posterior(model)
    np.testing.assert_allclose(
        posterior.log_lik(), stats.norm.logpdf(DATA.time, posterior.posterior_linpred() + 2, DATA.w**2)
    )
    assert_stan_density_matches(model)
    with pytest.raises(fs.FrmstanError, match="only for the training rows"):
        posterior.log_lik(DATA)


def test_stan_family_with_parameters_in_vars_uses_their_draws():
    stanvars = fs.stanvar(scode="real<lower=0> s; vector[2] v;", block="parameters")
    stanvars += fs.stanvar(scode="s ~ exponential(1); v ~ normal(0, 0.1);", block="model")
    code = "real f_lpdf(real y, real mu, real s, vector v) { return normal_lpdf(y | mu + v[2], s); }"
    model = make_model("time ~ x", fs.custom_family("f", vars=["s", "v"]), code, stanvars=stanvars)
    posterior = model.sample(chains=1, draws=20, seed=1, progress=False, backend="stanli")
    draws = posterior.as_draws()
    means = posterior.posterior_linpred() + draws[["v[2]"]].to_numpy()
    np.testing.assert_allclose(posterior.log_lik(), stats.norm.logpdf(DATA.time, means, draws[["s"]].to_numpy()))


@pytest.mark.parametrize(
    ("formula", "code", "message"),
    [
        (
            "k | vint(size) ~ x",
            "real g(real x) { return x; }",
            r"overdispersed_lpmf\(int y, real mu, real phi, int vint1\)",
        ),
        ("k | vint(size) ~ x", "real overdispersed_lpmf(int y, real mu) { return mu; }", r"int vint1\)\nbut found"),
        ("k | vint(size) + cens(x > 0) ~ x", BETA_BINOMIAL_DENSITY, r"real overdispersed_lcdf\(int y"),
        ("k ~ x", BETA_BINOMIAL_DENSITY, r"needs vint1\(\)"),
    ],
)
def test_stan_family_with_missing_or_mismatched_function_shows_expected_signature(formula, code, message):
    with pytest.raises(fs.FrmstanError, match=message):
        make_model(formula, BETA_BINOMIAL_TEXT, code)


@pytest.mark.parametrize("density", ["normal", "lognormal"])
def test_posterior_epred_with_point_mass_at_zero_matches_closed_form(density):
    links = ["identity", "log", "logit"]
    family = fs.custom_family("hurdle", ["mu", "sigma", "hu"], links, lb=[None, 0, 0], ub=[None, None, 1])
    code = f"""real hurdle_lpdf(real y, real mu, real sigma, real hu) {{
      return y == 0 ? log(hu) : log1m(hu) + {density}_lpdf(y | mu, sigma);
    }}"""
    data = DATA.assign(time=DATA["time"] * (DATA["censored"] == 0))
    post = make_posterior(make_model("time ~ x", family, code, data), length=2)
    mu, sigma, hu = (post.posterior_epred(dpar=name) for name in ("mu", "sigma", "hu"))
    expected = (1 - hu) * (mu if density == "normal" else np.exp(mu + sigma**2 / 2))
    np.testing.assert_allclose(post.posterior_epred(), expected, rtol=1e-6)
