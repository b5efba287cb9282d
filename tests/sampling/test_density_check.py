"""Sampling raises an error if the engine sampled a density other than the model's."""

import re
from dataclasses import replace

import numpy as np
import pytest

import frmstan as fs
from frmstan.engines.cmdstan import engine as cmdstan
from frmstan.engines.stanli.engine import StanliEngine
from frmstan.passes.analysis import level_marginal
from frmstan.passes.analysis.standardization import standardize_block_set

MODELS = {
    "marginalized": ("Reaction ~ Days + (Days | Subject)", "sleepstudy", "gaussian"),
    "pooled": ("count ~ mined + (1 | site); zi ~ mined", "Salamanders", "zero_inflated_poisson"),
}


def replace_model_block(program, data):
    parameters_block = re.search(r"^parameters \{(.*?)^\}", program, re.S | re.M)[1]
    declarations = re.findall(r"^ *(real|vector|cholesky)\S* (\w+);", parameters_block, re.M)
    statements = (
        f"{name} ~ {'lkj_corr_cholesky(1)' if kind == 'cholesky' else 'std_normal()'};" for kind, name in declarations
    )
    return re.sub(r"^model \{.*?^\}", f"model {{{' '.join(statements)}}}", program, flags=re.S | re.M), data


def drop_sd_prior(program, data):
    return re.sub(r"^ *sd_\w+ ~ .*$", "", program, flags=re.M), data


def change_intercept_prior(program, data):
    return program.replace("Intercept ~ student_t(3,", "Intercept ~ student_t(4,"), data


def shift_prior_location(program, data):
    return program, {**data, "prior_location": data["prior_location"] + 0.1}


def build_model(model_name):
    formula, dataset_name, family = MODELS[model_name]
    return fs.Model(formula, fs.load_dataset(dataset_name), family)


@pytest.mark.parametrize("corrupt", [replace_model_block, drop_sd_prior, change_intercept_prior, shift_prior_location])
@pytest.mark.parametrize("model_name", MODELS)
def test_check_density_with_corrupted_program_or_data_raises(model_name, corrupt, monkeypatch):
    model, original_sample = build_model(model_name), StanliEngine.sample
    model.sample(chains=1, draws=400, seed=1, progress=False)  # the engine's self-check passes first
    monkeypatch.setattr(
        StanliEngine,
        "sample",
        lambda self, code, data, options: original_sample(self, *corrupt(code, dict(data)), options),
    )
    with pytest.raises(fs.FrmstanError, match="did not sample this model's density"):
        model.sample(chains=1, draws=20, warmup=150, seed=1, progress=False)


def test_check_density_with_wrong_log_jacobian_in_pass_raises(monkeypatch):
    monkeypatch.setattr(
        level_marginal,
        "standardize_block_set",
        lambda block_set: replace(standardize_block_set(block_set), log_jacobian=0),
    )
    with pytest.raises(fs.FrmstanError, match="did not sample this model's density"):
        build_model("marginalized").sample(draws=20, seed=1, progress=False)


@pytest.mark.slow
@pytest.mark.cmdstan
def test_check_density_on_cmdstan_accepts_correct_executable_and_rejects_stale_one(installed_cmdstans, monkeypatch):
    model, version = build_model("marginalized"), installed_cmdstans[-1].version
    settings = {"backend": "cmdstan", "cmdstan": version, "seed": 1, "progress": False}
    posterior = model.sample(**settings)
    assert posterior.provenance["engine_version"] == version
    draws = posterior.as_draws()[["b_Intercept", "b_Days", "sd_Subject__Days", "sigma"]]
    np.testing.assert_allclose(draws.mean(), [251.4, 10.47, 6.57, 25.9], rtol=0.025)

    stale_key = cmdstan.compute_build_key(model.stancode(), installed_cmdstans[-1])
    monkeypatch.setattr(cmdstan, "compute_build_key", lambda *_, **__: stale_key)
    with pytest.raises(fs.FrmstanError, match="did not sample this model's density"):
        model.update(prior="prior(lkj(4), class = cor)").sample(**settings)


def perturb_log_density(monkeypatch, perturb):
    """Make the engine report `perturb(lp__)` without changing the draws."""
    original_sample = StanliEngine.sample

    def sample_with_error(self, code, data, options):
        raw_draws = original_sample(self, code, data, options)
        return replace(raw_draws, stats=raw_draws.stats | {"lp__": perturb(raw_draws.stats["lp__"].copy())})

    monkeypatch.setattr(StanliEngine, "sample", sample_with_error)


@pytest.mark.filterwarnings("error::frmstan.FrmstanWarning")
def test_check_density_with_negligible_rounding_errors_returns_draws(monkeypatch):
    model = build_model("marginalized")
    expected = model.sample(seed=1, progress=False).as_draws("sigma")
    perturb_log_density(monkeypatch, lambda lp: lp + 1e-5 * np.random.default_rng(0).normal(size=lp.shape))
    assert model.sample(seed=1, progress=False).as_draws("sigma").equals(expected)


def test_check_density_with_errors_at_few_draws_warns_of_numerical_inaccuracy(monkeypatch):
    model = build_model("marginalized")
    model.sample(draws=20, seed=1, progress=False)  # the engine's self-check passes first
    perturb_log_density(monkeypatch, lambda lp: lp + 3.0 * (np.arange(lp.shape[1]) < 150))
    with pytest.warns(fs.FrmstanWarning, match="numerically inaccurate.*cause is not the toolchain"):
        posterior = model.sample(seed=1, progress=False)
    assert list(posterior.diagnose().problems) == ["numerical"]
