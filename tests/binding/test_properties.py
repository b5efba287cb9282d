"""Properties of every non-linear, multivariate, mixture and missing-value model."""

import re
import subprocess

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.composite_cases import (
    CASES,
    DATA,
    MISSING_VALUE_CASES,
    ROW_COUNT,
    build_composite_model,
    make_composite_posterior,
)
from support.densities import assert_same_density, compute_stan_log_density, get_plan
from support.group_cases import compute_log_density_at_draws
from support.term_data import compute_log_density, make_random_parameters, tabulate_parameters

import frmstan as fs
from frmstan.sampling.density_check import compute_log_target
from frmstan.sampling.unconstrained import unconstrain_parameters

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
parametrize_cases = pytest.mark.parametrize("name", CASES)
ALL_ROLES = ("prior", "latent", "jacobian", "likelihood")
ORDER = np.random.default_rng(1).permutation(ROW_COUNT)


def get_response_names(post):
    return [response.name for response in post.model.ir.responses]


@parametrize_cases
def test_unoptimized_and_optimized_densities_match_labeled_draws(name):
    unoptimized = build_composite_model(name, rewrite=False, reparameterize=False)
    plan, parameters = get_plan(unoptimized), make_random_parameters(unoptimized)
    expected = compute_log_target(plan, parameters)[0]
    actual = compute_stan_log_density(unoptimized, unconstrain_parameters(plan, parameters))
    assert np.ptp(actual - expected) < 1e-8 * np.abs(expected).max()
    assert_allclose(
        compute_log_density_at_draws(unoptimized, tabulate_parameters(unoptimized, parameters), *ALL_ROLES),
        compute_log_density(unoptimized, parameters, *ALL_ROLES),
    )
    assert_same_density(make_composite_posterior(name).model, tolerance=1e-6)


@parametrize_cases
def test_log_density_with_shuffled_rows_and_renamed_levels_is_unchanged(name):
    def relabel(label):
        row_numbers = ORDER.argsort() + 1
        renumbered = re.sub(r"^(Y\w+)\[(\d+)", lambda match: f"{match[1]}[{row_numbers[int(match[2]) - 1]}", label)
        return re.sub(r"\[(g\d)", r"[\1a", renumbered)

    model, draws = make_composite_posterior(name).model, make_composite_posterior(name).as_draws()
    shuffled_model = build_composite_model(name, DATA.iloc[ORDER].assign(g=lambda rows: rows["g"] + "a"))
    assert shuffled_model.get_prior().equals(model.get_prior())
    assert_allclose(
        compute_log_density_at_draws(shuffled_model, draws.rename(columns=relabel), *ALL_ROLES),
        compute_log_density_at_draws(model, draws, *ALL_ROLES),
    )


@parametrize_cases
def test_predictions_with_training_rows_as_newdata_are_unchanged(name):
    """Only rows without a latent value are compared."""
    post = make_composite_posterior(name)
    for resp in get_response_names(post):
        response_rows = DATA[DATA["early"] == (resp == "y")] if name == "subset" else DATA
        rows = response_rows.reset_index(drop=True).sample(frac=1, random_state=1)
        rows = rows.dropna() if name in MISSING_VALUE_CASES else rows
        if (name, resp) != ("measurement error in predictor", "y"):
            assert_allclose(post.posterior_epred(rows, resp=resp), post.posterior_epred(resp=resp)[:, rows.index])
        if name != "measurement error in predictor":
            assert_allclose(post.log_lik(rows, resp=resp), post.log_lik(resp=resp)[:, rows.index])


@pytest.mark.parametrize("name", list(CASES)[::2])
def test_loaded_fit_has_same_summary_and_predictions(name, tmp_path):
    post = make_composite_posterior(name)
    post.save(tmp_path / "fit")
    loaded, newdata = fs.load(tmp_path / "fit"), DATA[:12].assign(w=0.1)
    if name not in ("autocorrelation", "nl ar", "nl ar covariance", "smooths"):
        newdata = newdata.assign(g="new")
    assert loaded.model.stancode() == post.model.stancode()
    pd.testing.assert_frame_equal(loaded.posterior_summary(), post.posterior_summary())
    for resp in get_response_names(post):
        options = {"resp": resp, "seed": 1, "allow_new_levels": True}
        expected = post.posterior_predict(newdata, **options)
        np.testing.assert_array_equal(loaded.posterior_predict(newdata, **options), expected)


@pytest.mark.parametrize("name", ["nl groups", "rescor", "categories", "subset", "mixture weights", "missing chained"])
def test_posterior_summaries_match_draws(name):
    post = make_composite_posterior(name)
    draws, tree = post.as_draws(), post.to_arviz(log_likelihood=True, predictive=True)
    table = post.summary().table
    assert_allclose(table["Estimate"], draws[table.index].mean())
    assert len(post.fixef()) == sum(label.startswith(("b_", "bsp_")) for label in draws)
    sds = post.varcorr()["g"]["sd"]
    assert_allclose(sds["Estimate"], draws[[f"sd_g__{coefficient}" for coefficient in sds.index]].mean())
    for coefficient in sds.index:
        prefix, _, coef = coefficient.rpartition("_")
        effect = draws[f"r_g__{prefix}[g2,{coef}]"].mean()
        assert post.ranef()["g"][coefficient]["Estimate"]["g2"] == pytest.approx(effect)
        population_effect = post.fixef()["Estimate"].get(coefficient)
        if population_effect is not None:
            assert post.coef()["g"][coefficient]["Estimate"]["g2"] == pytest.approx(effect + population_effect)
    slope = next(label for label in draws if label.startswith("b_") and label.endswith(("_w", "_z")))
    assert post.hypothesis(f"{slope[2:]} > 0").hypothesis["Post.Prob"][0] == pytest.approx((draws[slope] > 0).mean())
    for resp in get_response_names(post):
        assert_allclose(tree["log_likelihood"][resp][0], post.log_lik(resp=resp))
        assert np.isfinite(post.loo(resp=resp).elpd)
    for effects in post.conditional_effects(resolution=2).values():
        assert np.isfinite(effects["estimate__"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", [True, False])
def test_stancode_passes_oldest_stanc(rewrite, oldest_stanc, tmp_path):
    for name in CASES:
        (tmp_path / "model.stan").write_text(build_composite_model(name, rewrite=rewrite).stancode(), encoding="utf-8")
        result = subprocess.run([oldest_stanc, "--O1", "model.stan"], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, (name, result.stderr)
