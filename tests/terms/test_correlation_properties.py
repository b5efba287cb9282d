"""Properties of every kind of group-level term and residual structure."""

import subprocess

import numpy as np
import pandas as pd
import pytest
from support.densities import assert_same_density, compute_stan_log_density, get_plan
from support.group_cases import (
    DATA,
    DATA2,
    MODELS,
    ROW_MATRIX_NAMES,
    build_group_model,
    compute_log_density_at_draws,
    make_random_draws,
    make_random_parameters,
    tabulate_parameters,
)

import frmstan as fs
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.sampling.density_check import compute_log_target
from frmstan.sampling.unconstrained import unconstrain_parameters

ALL_ROLES = ("prior", "latent", "jacobian", "likelihood")
parametrize_models = pytest.mark.parametrize(("formula", "family"), MODELS)


@parametrize_models
def test_stan_log_density_matches_numpy(formula, family):
    model = build_group_model(formula, family, rewrite=False, reparameterize=False)
    plan, parameters = get_plan(model), make_random_parameters(model)
    expected = compute_log_target(plan, parameters)[0]
    differences = compute_stan_log_density(model, unconstrain_parameters(plan, parameters)) - expected
    assert np.ptp(differences) < 1e-7 * np.abs(differences).max(initial=1) + 1e-8 * np.abs(expected).max()


@pytest.mark.parametrize(("formula", "family"), [MODELS[index] for index in (0, 4, 5, 9, 13, 16, 19, -1)])
def test_optimized_density_matches_unoptimized(formula, family):
    assert_same_density(build_group_model(formula, family))


@parametrize_models
def test_log_density_from_labeled_draws_matches_parameters(formula, family):
    model = build_group_model(formula, family)
    parameters = make_random_parameters(model)
    expected = sum(flatten_draws(Evaluator(parameters)(density.expr)).sum(axis=1) for density in model.ir.densities)
    actual = compute_log_density_at_draws(model, tabulate_parameters(model, parameters), *ALL_ROLES)
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


@parametrize_models
def test_log_density_with_shuffled_rows_and_renamed_levels_is_unchanged(formula, family):
    def rename_level(level):
        return level.replace("g", "site ") if level[1:].isdigit() else level

    model, order = build_group_model(formula, family), np.random.default_rng(1).permutation(len(DATA))
    data = DATA.iloc[order].assign(
        g=lambda rows: rows["g"].map(rename_level), h=lambda rows: rows["h"].map(rename_level)
    )
    data2 = DATA2 | {name: DATA2[name][np.ix_(order, order)] for name in ROW_MATRIX_NAMES}
    data2 |= {name: DATA2[name].rename(index=rename_level, columns=rename_level).iloc[::-1] for name in ("A", "W")}
    shuffled_model, draws = build_group_model(formula, family, data, data2), make_random_draws(model)
    relabeled_draws = draws.rename(columns=lambda label: label.replace("[g", "[site."))
    np.testing.assert_allclose(
        compute_log_density_at_draws(shuffled_model, relabeled_draws, *ALL_ROLES),
        compute_log_density_at_draws(model, draws, *ALL_ROLES),
        rtol=1e-9,
    )
    np.testing.assert_allclose(
        shuffled_model.from_draws(relabeled_draws).log_lik(), model.from_draws(draws).log_lik()[:, order]
    )


@pytest.mark.parametrize(
    ("formula", "family"),
    [(formula, family) for formula, family in MODELS if "(t, g" not in formula or "y ~" in formula],
)
def test_predictions_with_training_rows_as_newdata_are_unchanged(formula, family):
    model = build_group_model(formula, family)
    post, order = model.from_draws(make_random_draws(model)), np.random.default_rng(2).permutation(len(DATA))
    if "fcor" in formula or "sar" in formula:
        with pytest.raises(fs.FrmstanError, match="no value for new data"):
            post.log_lik(DATA)
        return
    np.testing.assert_allclose(post.posterior_epred(DATA.iloc[order]), post.posterior_epred()[:, order])
    np.testing.assert_allclose(post.log_lik(DATA.iloc[order]), post.log_lik()[:, order])


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.parametrize(("formula", "family"), MODELS[1::3])
def test_loaded_fit_has_same_summary_and_predictions(formula, family, tmp_path):
    model = build_group_model(formula, family)
    post = model.from_draws(make_random_draws(model, 8))
    post.save(tmp_path / "fit.frmstan")
    loaded = fs.load(tmp_path / "fit.frmstan")
    assert str(loaded.summary()) == str(post.summary())
    assert loaded.model.update().stancode() == model.stancode()
    np.testing.assert_array_equal(loaded.posterior_predict(seed=1), post.posterior_predict(seed=1))
    for re_formula in ("~0", None):
        effects = [fit.conditional_effects("x", re_formula=re_formula, seed=1)["x"] for fit in (loaded, post)]
        pd.testing.assert_frame_equal(*effects)
        assert np.isfinite(effects[0]["estimate__"]).all()


@parametrize_models
def test_stancode_passes_oldest_stanc(formula, family, oldest_stanc, tmp_path):
    (tmp_path / "model.stan").write_text(build_group_model(formula, family).stancode())
    result = subprocess.run([oldest_stanc, tmp_path / "model.stan"], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
