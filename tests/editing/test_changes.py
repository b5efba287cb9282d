"""The statements of an edited program show which parts of the model it changes."""

from dataclasses import replace

import pytest
from support.stan_edits import append_to_block, replace_once

import frmstan as fs
from frmstan.codegen.compile import compile_model
from frmstan.editing.changes import compare_sources
from frmstan.user_code.program_source import ProgramSource

PRIOR, LATENT, LIKELIHOOD = {"prior"}, {"prior", "latent"}, {"likelihood"}


def find_changes(program, code):
    return set(compare_sources(program, ProgramSource(code)).changes)


@pytest.fixture(scope="module")
def program(marginalized):
    return compile_model(marginalized.update(rewrite=False).bound_model)


@pytest.mark.parametrize(
    ("block", "statements", "expected"),
    [
        ("model", "b_x ~ normal(0, 1e6);", PRIOR),
        ("model", "b_x ~ normal(0, sd(y)); target += -square(Intercept - b_x * mean_x);", PRIOR),
        ("model", 'if (b_x > 100) reject("large");', PRIOR),
        ("model", "for (j in 1:N_g) target += -square(z_g[j]);", LATENT),
        ("model", "sum(r_g) ~ normal(0, 0.1);", LATENT),
        ("model", "y[1] ~ normal(Intercept, sigma);", LIKELIHOOD | PRIOR),
        ("model", "target += -0.5 * target();", LIKELIHOOD | PRIOR),
        ("model", "target += 3; print(b_x); { real unused = y[1] * b_x; }", set()),
        ("parameters", "real unused;", PRIOR),
        ("transformed parameters", "real ratio = sd_g / sigma;", set()),
        ("transformed parameters", "real<upper=1> ratio = sd_g / sigma;", PRIOR),
        ("transformed parameters", "if (b_x > 0) r_g[1] = 0;", LIKELIHOOD),
        ("generated quantities", "vector[N] e; for (n in 1:N) e[n] = normal_rng(y[n], sigma);", set()),
    ],
)
def test_compare_sources_with_added_statement_finds_its_role(program, block, statements, expected):
    assert find_changes(program, append_to_block(program.code, block, statements)) == expected


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected"),
    [
        (r"b_x ~ normal\(0, 10\)", "b_x ~ normal(0, 10) T[0, ]", PRIOR),
        (r"b_x ~ normal\(0, 10\)", "target += normal_lpdf(b_x | 0, 10)", set()),
        (r"b_x ~ normal\(0, 10\);", "", PRIOR),
        (r"real b_x;", "real<lower=0, upper=max(y)> b_x;", PRIOR),
        (r"~ std_normal\(\)", "~ student_t(3, 0, 1)", LATENT),
        (r"y ~ normal\(", "y ~ student_t(4, ", LIKELIHOOD),
        (r"y ~ normal\(", "mu += 1; y ~ normal(", LIKELIHOOD),
        (r"y ~ normal\(mu,", "vector[N] eta = mu; y ~ normal(eta,", set()),
        (r"y ~ normal\(mu, sigma\);", "", LIKELIHOOD),
    ],
)
def test_compare_sources_with_replaced_statement_finds_its_role(program, pattern, replacement, expected):
    assert find_changes(program, replace_once(program.code, pattern, replacement)) == expected


def test_compare_sources_with_parameter_moved_to_transformed_parameters_finds_prior(program):
    code = replace_once(program.code, "real b_x;", "real b_raw;")
    assert find_changes(program, append_to_block(code, "transformed parameters", "real b_x = 10 * b_raw;")) == PRIOR


def test_compare_sources_with_density_added_to_function_finds_prior(program):
    original = replace_once(program.code, r"y ~ normal\(mu, sigma\)", "observe_lp(y, mu, sigma)")
    original = f"functions {{ void observe_lp(vector y, vector m, real s) {{ y ~ normal(m, s); }} }}\n{original}"
    edited = original.replace("normal(m, s);", "normal(m, s); s ~ exponential(1);")
    assert find_changes(replace(program, code=original), edited) == LIKELIHOOD | PRIOR


def test_compare_sources_with_changed_function_body_finds_likelihood(grouped_data):
    program = compile_model(fs.Model("count ~ x", grouped_data, "com_poisson", rewrite=False).bound_model)
    assert find_changes(program, replace_once(program.code, "return ", "return 1 + ")) == LIKELIHOOD


@pytest.mark.parametrize("rewrite", [True, False])
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + (x | g)", "gaussian"),
        ("count ~ x + z + (1 | g)", "poisson"),
        ("y ~ s(x); sigma ~ z", "gaussian"),
        ("mvbind(y, z) ~ x + (1 | p | g)", "student"),
    ],
)
def test_compare_sources_with_changed_default_priors_finds_only_prior(grouped_data, formula, family, rewrite):
    program = compile_model(fs.Model(formula, grouped_data, family, rewrite=rewrite).bound_model)
    assert find_changes(program, program.code.replace("~ student_t(3,", "~ student_t(7,")) == PRIOR
