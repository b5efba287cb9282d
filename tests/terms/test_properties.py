"""Properties of smooths, Gaussian processes, special terms and shrinkage priors."""

import subprocess

import numpy as np
import pytest
from support.densities import assert_log_jacobian_matches, assert_same_density
from support.term_data import (
    build_term_model,
    make_random_draws,
    make_random_parameters,
    make_term_data,
    tabulate_parameters,
)

import frmstan as fs
from frmstan.ir.evaluator import Evaluator

SHRINKAGE_PRIORS = "prior({0}(main = TRUE)) + prior({0}(), class = sd) + prior({0}(), class = sds)"
CASES = {
    "thin plate": ("s(x, k = 6) + w", {}),
    "several smooths and groups": ("s(x, z, k = 8) + s(month, bs = 'cc', k = 5) + (1 | g)", {}),
    "by": ("f + s(x, by = f, k = 4) + s(z, by = w, bs = 'cr', k = 4)", {}),
    "tensor": ("count ~ t2(x, z, k = 4) + (1 | g)", {"family": "poisson"}),
    "in sigma": ("0 + s(x, k = 4, m = 1); sigma ~ s(z, k = 4) + mo(o) + gp(w, k = 3)", {}),
    "ordinal": ("o ~ s(x, k = 4) + mo(k)", {"family": "cumulative"}),
    "monotonic": ("mo(o) * x + mo(k, id = 1) + mo(k, id = 1):f + (mo(o) | g)", {}),
    "approximate": ("gp(x, k = 5, by = f) + gp(z, w, k = 3, iso = FALSE, cov = 'matern52')", {}),
    "exact": ("w + gp(month) + gp(k, cov = 'matern32') + (1 | g)", {}),
    "exact by": ("gp(k, g, by = two, iso = FALSE, cov = 'exponential') + s(x, k = 4); sigma ~ w", {}),
    "exact counts": ("count ~ gp(month, by = w, cov = 'matern52') + s(x, k = 4)", {"family": "negbinomial"}),
    "horseshoe": ("x * z + f + s(w, k = 4) + mo(o) + (x | g)", {"prior": SHRINKAGE_PRIORS.format("horseshoe")}),
    "wide horseshoe": ("0 + factor(month):two + x; sigma ~ 1", {"prior": "prior(horseshoe())"}),
    "R2D2": ("x + s(w, k = 4) + (1 | p | g); sigma ~ (1 | p | g)", {"prior": SHRINKAGE_PRIORS.format("R2D2")}),
    "measurement error": ("me(x, sx) * z + me(w, sx) + me(k, 0.2, gr = k) + (me(x, sx) | g)", {}),
}
LATENT_COVARIATE_CASES = ["measurement error"]


def build_case_model(name, data=None):
    rhs, options = CASES[name]
    return build_term_model(rhs, data, **options)


@pytest.mark.parametrize("name", [name for name in CASES if name not in LATENT_COVARIATE_CASES])
def test_log_lik_with_shuffled_or_subset_rows_is_unchanged(name):
    data, order = make_term_data(), np.random.default_rng(0).permutation(48)
    model = build_case_model(name, data)
    draws = make_random_draws(model)
    post = model.from_draws(draws)
    expected = post.log_lik()
    shuffled_model = build_case_model(name, data.iloc[order])
    # The labels of `fgp` depend on the row order, so an exact GP's draws are recomputed from the same parameters.
    parameters = dict(zip(shuffled_model.ir.parameters, make_random_parameters(model).values(), strict=True))
    shuffled_draws = tabulate_parameters(shuffled_model, parameters) if name.startswith("exact") else draws
    np.testing.assert_allclose(shuffled_model.from_draws(shuffled_draws).log_lik(), expected[:, order], rtol=1e-9)
    assert shuffled_model.get_prior().equals(model.get_prior())
    for rows in (order, order[:1]):
        np.testing.assert_allclose(post.log_lik(data.iloc[rows]), expected[:, rows], rtol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_inverse_transforms_recover_parameters_from_variables(name):
    model = build_case_model(name)
    parameters, inverses = make_random_parameters(model), model.ir.inverse_transforms
    evaluate_forward = Evaluator(parameters)
    symbols = (variable.symbol for variable in model.ir.variables if variable.symbol not in inverses)
    evaluate_inverse = Evaluator({symbol: evaluate_forward(symbol) for symbol in symbols}, inverses)
    for parameter, value in parameters.items():
        np.testing.assert_allclose(evaluate_inverse(parameter), value, atol=1e-6, err_msg=parameter.name)


@pytest.mark.parametrize("name", CASES)
def test_optimized_density_matches_unoptimized(name):
    model = build_case_model(name)
    assert_same_density(model, tolerance=1e-6)
    assert_log_jacobian_matches(model)


@pytest.mark.parametrize("name", CASES)
def test_loaded_fit_predicts_from_stored_transform_state(name, tmp_path, monkeypatch):
    model = build_case_model(name)
    newdata = make_term_data(5, first_row=7).assign(x=lambda rows: rows.x + 0.1)
    post = model.from_draws(make_random_draws(model))
    post.save(tmp_path / "fit")
    monkeypatch.delattr(np.linalg, "eigh")  # load() must use the stored bases
    loaded = fs.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.posterior_epred(newdata, seed=1), post.posterior_epred(newdata, seed=1))


@pytest.mark.parametrize(
    ("name", "expected_names"),
    [
        ("by", {"f", "x", "x:f", "z", "w", "z:w"}),
        ("exact", {"w", "month", "k"}),
        ("measurement error", {"z", "x", "w", "k", "x:z"}),
        ("monotonic", {"x", "o", "k", "x:o", "k:f"}),
    ],
)
def test_conditional_effects_include_columns_inside_terms(name, expected_names):
    model = build_case_model(name)
    effects = model.from_draws(make_random_draws(model)).conditional_effects(resolution=4)
    assert set(effects) == expected_names
    assert all(np.isfinite(effect["estimate__"]).all() for effect in effects.values())


@pytest.mark.parametrize("name", ["several smooths and groups", "monotonic", "measurement error"])
@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_sample_passes_density_check_and_supports_loo(name):
    post = build_case_model(name).sample(seed=1, chains=1, draws=60, adapt_delta=0.8, max_treedepth=5, progress=False)
    assert np.isfinite(post.loo().pointwise.to_numpy()[:, 0]).all()
    assert "Regression Coefficients" in str(post.summary())


def test_stancode_with_other_rows_is_unchanged():
    for rhs in ("s(x, k = 5) + mo(o)", "gp(x, k = 6)", "gp(x) + me(z, sx)"):
        model = build_term_model(rhs)
        other_model = build_term_model(rhs, make_term_data(60, first_row=100), rewrite=model.choices)
        assert other_model.stancode() == model.stancode()


@pytest.mark.cmdstan
@pytest.mark.parametrize("name", ["in sigma", "monotonic", "exact", "exact counts", "R2D2", "measurement error"])
def test_stancode_passes_oldest_stanc(name, oldest_stanc, tmp_path):
    (tmp_path / "model.stan").write_text(build_case_model(name).stancode(), encoding="utf-8")
    result = subprocess.run([oldest_stanc, "--O1", "model.stan"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
