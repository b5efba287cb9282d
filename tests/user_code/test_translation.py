"""User code has its meaning in brms, in the program and in NumPy, and results that it invalidates raise an error."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.densities import compute_stan_log_density, get_plan
from support.term_data import make_random_parameters, make_term_data, tabulate_parameters

import frmstan as fs
from frmstan.cli.model_file import ModelConfig
from frmstan.engines.stanli.engine import InProcessModel, load_stanli_model
from frmstan.ir.expr import get_concrete_shape
from frmstan.sampling.density_check import compute_density_errors

DATA = make_term_data()
FORMULA = "y ~ x + z + (x | g)"


def build_model(formula=FORMULA, prior=None, data=None, sample_prior="no", **blocks):
    """Build a model with a stanvar for each of `blocks`, where `likelihood_end` is at the end of its block."""
    stanvars = [fs.stanvar(value, name) for name, value in (data or {}).items()]
    for key, code in blocks.items():
        block, _, position = key.partition("_")
        stanvars.append(fs.stanvar(scode=code, block=block, position=position or "start"))
    return fs.Model(formula, DATA, prior=prior, stanvars=stanvars, sample_prior=sample_prior, rewrite=False)


def make_posterior(model):
    return model.from_draws(tabulate_parameters(model, make_random_parameters(model)), "own")


def assert_program_matches_ir(model):
    plan = get_plan(model)
    size = sum(item.constraint.get_unconstrained_size(get_concrete_shape(item)) for item in plan.parameters)
    points = np.random.default_rng(0).normal(0, 0.4, (4, size))
    assert not compute_density_errors(plan, points, compute_stan_log_density(model, points)).any()


def test_brms_names_have_their_meaning_in_brms():
    code = """
        vector[Kc] slopes = b;
        array[5] int sizes = {N, K, Kc, N_1, M_1};
        real uncentered = Intercept - dot_product(means_X, b);
        real first_mean = X[1] * append_row(b_Intercept, b) + r_1_1[J_1[1]] + r_1[J_1[1], 2] * X[1, 2];
        real residual = Y[1] - linpred[1];
        matrix[2, 2] factor = diag_pre_multiply(sd_1, L_1);
        real correlation = Cor_1[1, 2];
    """
    post = make_posterior(build_model(genquant=code))
    draws, mean = post.as_draws(), post.posterior_epred()[:, 0]
    np.testing.assert_allclose(draws[["slopes[1]", "slopes[2]"]], draws[["b_x", "b_z"]])
    assert draws.filter(like="sizes").iloc[0].tolist() == [48, 3, 2, DATA["g"].nunique(), 2]
    np.testing.assert_allclose(draws["uncentered"], draws["b_Intercept"])
    np.testing.assert_allclose(draws["first_mean"], mean)
    np.testing.assert_allclose(draws["residual"], DATA["y"][0] - mean)
    np.testing.assert_allclose(draws["correlation"], draws["cor_g__Intercept__x"])
    np.testing.assert_allclose(draws["factor[2,1]"], draws["sd_g__x"] * draws["cor_g__Intercept__x"])
    assert not draws["factor[1,2]"].any()


def test_brms_names_of_covariates_and_additions_reproduce_log_lik():
    data = DATA.assign(w=np.linspace(0.5, 2, len(DATA)), s=np.linspace(2, 1, len(DATA)))
    code = """
        vector[N] mu = Intercept + Xc * b + r_1_1[J_1] .* Z_1_1 + r_1_2[J_1] .* Z_1_2;
        real last_log_lik = weights[N] * normal_lpdf(Y[N] | mu[N], se[N]);
        vector[NC_1] correlations = cor_1;
    """
    stanvars = fs.stanvar(scode=code, block="genquant")
    post = make_posterior(fs.Model("y | se(s) + weights(w) ~ x + z + (x | g)", data, stanvars=stanvars, rewrite=False))
    draws = post.as_draws()
    np.testing.assert_allclose(draws["last_log_lik"], post.log_lik()[:, -1])
    np.testing.assert_allclose(draws["correlations[1]"], draws["cor_g__Intercept__x"])


def test_brms_names_of_correlated_levels_reproduce_linpred():
    levels = sorted(DATA["g"].unique())
    data2 = {"A": pd.DataFrame(0.5 * np.eye(len(levels)) + 0.5, levels, levels)}
    code = """
        real first_mean = Intercept + r_1_1[J_1[1]] + r_1_2[J_1[1]] * Z_1_2[1];
        real covariance = quad_form_diag(Cor_1, sd_1)[1, 2];
    """
    stanvars = fs.stanvar(scode=code, block="genquant")
    post = make_posterior(fs.Model("y ~ (x | gr(g, cov = A))", DATA, data2=data2, stanvars=stanvars, rewrite=False))
    draws = post.as_draws()
    np.testing.assert_allclose(draws["first_mean"], post.posterior_linpred()[:, 0])
    np.testing.assert_allclose(draws["covariance"], draws.filter(regex="^(sd|cor)_g").prod(axis=1))


def test_brms_names_of_residual_correlations_match_draws():
    code = "vector[3] u = [rescor[1], Rescor[1, 2], Lrescor[2, 1]]';"
    draws = make_posterior(build_model("bf(mvbind(y, z) ~ x) + set_rescor(TRUE)", genquant=code)).as_draws()
    np.testing.assert_allclose(draws[["u[1]", "u[2]", "u[3]"]], draws[["rescor__y__z"] * 3])


def test_stanvar_with_size_k_accepts_one_value_for_each_slope():
    stanvars = fs.stanvar([1, 2], "M", "vector[K] M;") + fs.stanvar(np.eye(2), "V", "matrix[K, K] V;", pll_args="V")
    post = make_posterior(fs.Model("y ~ x + z", DATA, prior="prior(multi_normal(M, V))", stanvars=stanvars))
    flat = fs.Model("y ~ x + z", DATA).from_draws(post.as_draws().drop(columns="lprior"))
    expected = stats.multivariate_normal([1, 2]).logpdf(post.as_draws()[["b_x", "b_z"]])
    np.testing.assert_allclose(post.as_draws()["lprior"] - flat.as_draws()["lprior"], expected)


def test_real_division_with_integer_stanvar_is_not_rounded():
    code = "vector[4] u = [1.0 * k / 2, k / 2^1, sqrt(k * k) / 2, k / (1 + 1.0)]';"
    np.testing.assert_allclose(make_posterior(build_model(data={"k": 5}, genquant=code)).as_draws("u"), 2.5)


def test_log_prior_with_vector_and_parameter_arguments_matches_scipy():
    covariance = np.array([[2.0, 0.5], [0.5, 1]])
    prior = (
        fs.set_prior("multi_normal_cholesky(M, L)")
        + fs.set_prior("normal(centers, sigma)", "sd")
        + fs.set_prior("student_t(3, M[2], fmax(tau, 2))", "Intercept")
        + fs.set_prior("exponential(1 / k)", "sigma")
        + fs.set_prior("", "cor")
    )
    model = build_model(
        prior=prior,
        data={"M": [1.0, -1.0], "V": covariance, "centers": [0.5, 1.5], "k": 4},
        tdata="matrix[Kc, Kc] L = cholesky_decompose(V);",
        parameters="real<lower=0> tau;",
        model="tau ~ gamma(2, 1) T[0.001, ];",
    )
    assert_program_matches_ir(model)
    draws = make_posterior(model).as_draws()
    sds, sigma = draws[["sd_g__Intercept", "sd_g__x"]].to_numpy(), draws[["sigma"]].to_numpy()
    expected = (
        stats.multivariate_normal.logpdf(draws[["b_x", "b_z"]], [1, -1], covariance)
        + (stats.norm.logpdf(sds, [0.5, 1.5], sigma) - stats.norm.logsf(0, [0.5, 1.5], sigma)).sum(axis=1)
        + stats.t.logpdf(draws["Intercept"], 3, -1, np.maximum(draws["tau"], 2))
        + stats.expon.logpdf(draws["sigma"], scale=4)
        + stats.gamma.logpdf(draws["tau"], 2)
        - stats.gamma.logsf(0.001, 2)
    )
    np.testing.assert_allclose(draws["lprior"], expected)


def test_overloaded_user_density_matches_scipy_and_prints_nothing(capfd):
    functions = """
        real shifted_lpdf(real y, vector m) { return normal_lpdf(y | m[1], m[2]); }
        real shifted_lpdf(vector y, vector m) { return shifted_lpdf(y[1] | m) + shifted_lpdf(y[2] | m); }
    """
    genquant = "array[N] int counts = poisson_log_rng(linpred);"  # which the embedded engine interprets
    model = build_model(
        "y ~ x + z", "flat + prior(shifted(m))", data={"m": [1.0, 2]}, functions=functions, genquant=genquant
    )
    draws = make_posterior(model).as_draws()
    np.testing.assert_allclose(draws["lprior"], stats.norm.logpdf(draws[["b_x", "b_z"]], 1, 2).sum(axis=1))
    assert "b_x, b_z ~ flat" not in str(model.equation())
    assert capfd.readouterr().out == ""


def test_arrays_of_any_rank_keep_their_indices():
    cube = np.arange(24.0).reshape(2, 3, 4)
    stanvars = (
        fs.stanvar(cube, "A", "array[2] matrix[3, 4] A;")
        + fs.stanvar(np.arange(6).reshape(2, 3), scode="array[2, 3] int<lower=0> I2;")
        + fs.stanvar(scode="array[2] row_vector[3] u;", block="parameters")
        + fs.stanvar(scode="for (i in 1:2) u[i] ~ normal(A[i, 2, 3], 1 + I2[i, 2]);", block="model")
        + fs.stanvar(scode="array[2] matrix[3, 4] B = A;\nB[2, 1, 3] = u[1, 2];", block="genquant")
    )
    model = fs.Model("y ~ 1", DATA, prior="flat", stanvars=stanvars, rewrite=False)
    assert_program_matches_ir(model)
    draws = make_posterior(model).as_draws()
    assert (draws["B[1,3,2]"] == cube[0, 2, 1]).all()
    np.testing.assert_array_equal(draws["B[2,1,3]"], draws["u[1,2]"])
    expected = sum(stats.norm.logpdf(draws[f"u[{i + 1},{j}]"], cube[i, 1, 2], 2 + 3 * i) for i in (0, 1) for j in "123")
    np.testing.assert_allclose(draws["lprior"], expected)


def test_constrained_parameters_have_stan_log_density():
    declarations = """
        real a; real<lower=a> above; vector<lower=a, upper=above>[2] between; real<offset=a, multiplier=3> scaled;
        positive_ordered[2] steps; sum_to_zero_vector[3] balanced; simplex[3] weights;
    """
    statements = """
        a ~ normal(0, 1); above ~ normal(0, 2); between ~ normal(0, 3); scaled ~ normal(1, 1); steps ~ normal(0, 1);
        balanced ~ normal(1, 1); target += log(weights) .* [1, 2, 3]';
    """
    model = build_model("y ~ 0; sigma = 1", parameters=declarations, model=statements)
    points = np.random.default_rng(0).normal(0, 0.5, (4, 11))
    reference = load_stanli_model(f"parameters {{{declarations}}} model {{{statements}}}", {})
    expected = np.array([reference.log_prob_grad(point)[0] for point in points])
    assert np.ptp(compute_stan_log_density(model, points) - expected) < 1e-9


def test_bound_of_transformed_parameter_truncates_posterior():
    model = build_model("y ~ x", tparameters="real<lower=0> slope;", tparameters_end="slope = b[1];")
    stan_model = InProcessModel(model.stancode(), model.standata(), 1)
    log_densities = [stan_model.log_density_gradient(np.array([0.0, slope, 0.0]))[0] for slope in (0.1, -0.1)]
    assert np.isfinite(log_densities).tolist() == [True, False]


def test_code_that_adds_to_mu_changes_predictions_and_rejects_new_data():
    model = build_model(data={"q": DATA["w"]}, parameters="real c;", likelihood="for (n in 1:N) mu[n] += c * q[n];")
    assert_program_matches_ir(model)
    post = make_posterior(model)
    draws = post.as_draws()
    plain = build_model().from_draws(draws.drop(columns=["c", "lprior"]))
    mean = plain.posterior_epred() + np.outer(draws["c"], DATA["w"])
    np.testing.assert_allclose(post.log_lik(), stats.norm.logpdf(DATA["y"], mean, draws[["sigma"]]))
    with pytest.raises(fs.FrmstanError, match="cannot predict other rows"):
        post.posterior_epred(DATA)


@pytest.mark.parametrize(
    "blocks",
    [
        {"likelihood_end": "target += -normal_lccdf(0 | linpred, sigma);"},
        {"model": "Y ~ normal(Intercept, 10);"},
        {"likelihood": "mu[2:N] += 0.5 * Y[1:(N - 1)];"},
        {"model": "copy ~ normal(Intercept, 10);", "data": {"copy": DATA["y"]}},
    ],
)
def test_code_that_adds_to_likelihood_disables_passes_and_dependent_results(blocks):
    model = build_model(**blocks).update(rewrite=True)
    assert model.choices == {"rewrites": False, "(1 + x | g)": "non-centred"}
    assert "they assume the family's likelihood" in " ".join(model.explain().split())
    assert_program_matches_ir(model)
    post = make_posterior(model)
    for method in (post.log_lik, post.loo, post.posterior_predict, post.posterior_epred):
        with pytest.raises(fs.FrmstanError, match="adds to the likelihood"):
            method()
    assert post.posterior_linpred().shape == (3, 48)


def test_prior_only_model_omits_likelihood_block():
    model = build_model("y ~ 1", sample_prior="only", likelihood="Y ~ normal(0, sigma);")
    assert [density for density in model.ir.densities if density.role == "likelihood"] == []


def test_mle_with_data_in_priors_matches_literal_values():
    prior = fs.set_prior("normal(m, 1)", coef="x") + fs.set_prior("constant(m)", coef="z")
    model = pickle.loads(pickle.dumps(fs.Model("y ~ x + z", DATA, prior=prior, stanvars=fs.stanvar(2, "m"))))
    expected = fs.Model("y ~ x + z", DATA, prior="prior(constant(2), coef = z)").mle().fixef()
    pd.testing.assert_frame_equal(model.mle().fixef(), expected)
    assert model.standata()["m"] == 2


def test_model_file_with_stanvars_builds_program_with_their_code(tmp_path):
    (path := tmp_path / "model.toml").write_text(
        """
        formula = "Reaction ~ Days"
        dataset = "sleepstudy"
        prior = ["prior(normal(m, tau))", "set_prior('tau ~ exponential(1)', check = FALSE)"]
        stanvars = [{x = 5.0, name = "m"}, {scode = "real<lower=0> tau;", block = "parameters"}]
        """
    )
    code = ModelConfig.from_file(path).build_model().stancode()
    assert "normal(m, tau)" in code
    assert "exponential(1)" in code


INVALID_CODE = [
    ({"functions": '#include "other.stan"'}, "#include are not allowed"),
    ({"model": '// a\x0c#include "other.stan"'}, "#include are not allowed"),
    ({"model": "} generated quantities {"}, "no matching opening bracket"),
    ({"model": "if (N) {\n  target += (1;\n}"}, r"(?s)line 2 .*never closed"),
    ({"model": "/* target += 1;"}, "no closing"),
    ({"model": 'profile("a") { target += 1; }'}, "write a file"),
    ({"functions": "real external(real x);"}, "declared without specifying a definition"),
    ({"functions": "real f(real x) {\n  return y;\n}"}, r"(?s)line 2 of the stanvar for the functions.*return y;"),
    ({"model": "real a = 1;\nb ~ normal(a);"}, r"(?s)line 2 of the stanvar for the model block:\n  b ~ normal\(a\);"),
    ({"model": "b ~ normal(0, 1)"}, "must end with a semicolon"),
    ({"genquant": "real third = b[3];"}, "(?i)index"),
    ({"genquant": "vector[N] m = mu;"}, "Read the linear predictor as linpred"),
    ({"likelihood_end": "mu += 1;"}, "cannot assign to 'mu'"),
    ({"tparameters": "sigma = 1;"}, "cannot assign to 'sigma'"),
    ({"model": "to_vector(z_1) ~ normal(0, 2);"}, "r_g__Intercept"),
    ({"formula": "y ~ (1 | g) + (0 + x | g)", "genquant": "real s = sd_1[1];"}, "sd_g__Intercept"),
    ({"formula": "y ~ 0 + x + Intercept", "genquant": "real s = b[1];"}, r"0 \+ Intercept first"),
    ({"formula": "y ~ 0 + x + Intercept", "prior": "prior(normal(M, 1))", "data": {"M": [1.0, 2]}}, "is ambiguous"),
    ({"genquant": "target += 1;"}, "belong in the model"),
    ({"model": "target += target();"}, "accesses the target"),
    ({"tdata": "real u = normal_rng(0, 1);"}, "only in the genquant block"),
    ({"tdata": "real u = sigma;"}, "cannot depend on a parameter"),
    ({"tdata": 'real u = 1;\nif (N < 100) reject("too few rows");'}, "Stan stopped.*too few rows"),
    ({"tdata": "real u = 1 / k;", "data": {"k": 2}}, "divides integers"),
    ({"genquant": "real u = 3 * k / 2;", "data": {"k": 5}}, r"3 \* k / 2 divides integers"),
    ({"genquant": "real u = sigma * ((k[1] + 2) / N);", "data": {"k": [5, 6]}}, "divides integers"),
    ({"prior": "prior(normal(0, sigma * (k / 2)))", "data": {"k": 5}}, "divides integers"),
    ({"parameters": "cov_matrix[2] S;"}, "cholesky_factor_corr"),
    ({"parameters": "real sigma;"}, "both be called 'sigma'"),
    ({"parameters": "real u;", "formula": "y ~ 1", "sample_prior": "only"}, "not proper"),
    ({"prior": "prior(normal(M, 1))", "data": {"M": [1.0, 2, 3]}}, "applies to 2 parameters"),
    ({"prior": "prior(normal(0, s))", "data": {"s": [1.0, -2]}}, "must be a positive number"),
    ({"prior": "prior(multi_normal(M, V))", "data": {"M": [0.0] * 3, "V": np.eye(3)}}, "Stan stopped"),
    ({"prior": "prior(multi_normal(M, V))", "data": {"M": [0, 0], "V": np.eye(2)}}, "'M' has integers"),
    ({"prior": "prior(normal(0, sigma))", "sample_prior": "yes"}, 'use sample_prior="only"'),
    ({"prior": "set_prior('target += 1')"}, "requires check=False"),
]


@pytest.mark.parametrize(("arguments", "pattern"), INVALID_CODE)
def test_model_with_invalid_code_raises(arguments, pattern):
    with pytest.raises(fs.FrmstanError, match=pattern):
        build_model(**arguments)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ((1.0,), "requires x and name"),
        (([1.0, np.nan], "a"), "missing values"),
        (("text", "a"), "must be a number"),
        ((1.0, "a; real b"), "not a Stan name"),
        ((1.0, "a", "real a; real b;"), "declare only the variable a"),
        ((1.5, "a", "int a;"), "must contain integers"),
        ((-1.0, "a", "real<lower=0> a;"), "violates its declared constraint"),
        (([1.0, 2.0], "a", "vector[N] a;"), r"vector\[48\], but x has the shape \(2,\)"),
        ((None, None, "real a;", "generated"), "Did you mean|Choose from"),
    ],
)
def test_stanvar_with_invalid_arguments_raises(arguments, pattern):
    with pytest.raises(fs.FrmstanError, match=pattern):
        fs.Model(FORMULA, DATA, stanvars=fs.stanvar(*arguments))


@pytest.mark.filterwarnings("ignore:Dropped")
def test_stanvar_with_dropped_rows_raises():
    stanvars = fs.stanvar(DATA["w"], "q") + fs.stanvar(scode="for (n in 1:N) mu[n] += q[n];", block="likelihood")
    with pytest.raises(fs.FrmstanError, match="has 48 rows, but the model uses only 47"):
        fs.Model("y ~ x", DATA.assign(x=DATA["x"].where(DATA.index != 3)), stanvars=stanvars)


def test_mle_with_user_parameter_raises():
    with pytest.raises(fs.FrmstanError, match=r"mle\(\) cannot fit a model with the stanvar 'tau'"):
        build_model(prior="prior(normal(0, tau))", parameters="real<lower=0> tau;").mle()


def test_log_marginal_likelihood_with_free_density_raises():
    model = build_model("y ~ 1", model="target += -abs(Intercept);")
    with pytest.raises(fs.FrmstanError, match="needs normalized densities"):
        fs.log_marginal_likelihood(make_posterior(model))
