"""`sample_many`: failure isolation, resumption from saved fits, and pooling of imputations."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import frmstan as fs

SAMPLER_ARGUMENTS = {"chains": 2, "draws": 200, "seed": 1, "progress": False}


def make_data(seed, shift=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=40)
    return pd.DataFrame({"x": x + shift, "y": 1 + 2 * x + rng.normal(size=40)})


MODEL = fs.Model("y ~ x", make_data(0))


@pytest.fixture
def sampled_models(monkeypatch):
    """Return a list to which each model is appended when it is sampled."""
    models, sample_draws = [], fs.Model._sample_draws

    def record_and_sample(model, *arguments):
        models.append(model)
        return sample_draws(model, *arguments)

    monkeypatch.setattr(fs.Model, "_sample_draws", record_and_sample)
    return models


def test_sample_many_one_failure_keeps_other_fits():
    datasets = {"a": make_data(1), "broken": make_data(2).drop(columns="x"), "b": make_data(3) * 100}
    with pytest.warns(fs.FrmstanWarning, match="1 of 3 fits failed. The first, 'broken'"):
        batch = fs.sample_many(MODEL, datasets, **SAMPLER_ARGUMENTS)
    assert list(batch) == ["a", "b"] and "no column 'x'" in batch.failures["broken"]
    for key in batch:
        expected_slope = np.polyfit(*datasets[key].values.T, 1)[0]
        assert batch.summary().loc[(key, "b_x"), "Estimate"] == pytest.approx(expected_slope, abs=0.05)
        assert batch[key].prior_summary().equals(MODEL.update(data=datasets[key]).prior_summary())
    with pytest.raises(KeyError, match="failed"):
        batch["broken"]


def test_sample_many_on_threads_attributes_warnings_to_their_fit():
    incomplete_data = make_data(1).assign(x=lambda data: data.x.where(data.index > 0))
    with ThreadPoolExecutor(2) as executor, pytest.warns(fs.FrmstanWarning, match="1 of 3 fits gave a warning"):
        batch = fs.sample_many(
            MODEL,
            [make_data(1), incomplete_data, make_data(1)],
            executor=executor,
            **SAMPLER_ARGUMENTS | {"draws": 2000},
        )
    assert list(batch.warnings) == [1] and "Dropped 1 of 40" in batch.warnings[1][0]
    assert not batch[0].as_draws().equals(batch[2].as_draws())


def test_sample_many_after_interrupt_resumes_from_saved_fits(tmp_path, monkeypatch, sampled_models):
    datasets, save = [make_data(seed) for seed in range(3)], fs.Posterior.save

    def save_and_interrupt(post, path):
        save(post, path)
        if len(sampled_models) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(fs.Posterior, "save", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fs.sample_many(MODEL, datasets, folder=tmp_path / "fits", **SAMPLER_ARGUMENTS)
    resumed_batch = fs.sample_many(MODEL, datasets, folder=tmp_path / "fits", **SAMPLER_ARGUMENTS)
    assert len(sampled_models) == 3
    assert resumed_batch.summary().equals(fs.sample_many(MODEL, datasets, **SAMPLER_ARGUMENTS).summary())


@pytest.mark.parametrize(
    ("second_data_seed", "changed_arguments", "refit_count"),
    [(1, {}, 0), (2, {}, 1), (1, {"seed": 2}, 2), (1, {"imputed": True}, 1)],
)
def test_sample_many_changed_input_refits_only_mismatches(
    tmp_path, sampled_models, second_data_seed, changed_arguments, refit_count
):
    fs.sample_many(MODEL, [make_data(0), make_data(1)], folder=tmp_path, **SAMPLER_ARGUMENTS)
    fs.sample_many(
        MODEL, [make_data(0), make_data(second_data_seed)], folder=tmp_path, **SAMPLER_ARGUMENTS | changed_arguments
    )
    assert len(sampled_models) == 2 + refit_count


@pytest.mark.parametrize("saved_count", [1, 2])
def test_sample_many_with_saved_fits_reports_their_warnings(tmp_path, saved_count):
    datasets, arguments = [make_data(0), make_data(1)], SAMPLER_ARGUMENTS | {"draws": 30, "folder": tmp_path}
    with pytest.warns(fs.FrmstanWarning, match="fits gave a warning"):
        first_batch = fs.sample_many(MODEL, datasets[:saved_count], **arguments)
    with pytest.warns(fs.FrmstanWarning, match="2 of 2 fits gave a warning. The first, 0"):
        resumed_batch = fs.sample_many(MODEL, datasets, **arguments)
    assert list(resumed_batch.warnings) == [0, 1] and resumed_batch.warnings[0] == first_batch.warnings[0]


def test_sample_many_key_with_path_separator_saves_inside_directory(tmp_path):
    fs.sample_many(MODEL, {"../outside": make_data(0)}, folder=tmp_path / "fits", **SAMPLER_ARGUMENTS)
    assert [path.parent.name for path in tmp_path.rglob("*.fit")] == ["fits"]


def test_pool_imputations_follows_rubins_rules(tmp_path):
    batch = fs.sample_many(
        MODEL, [make_data(1), make_data(1, shift=1), make_data(1, shift=2)], imputed=True, **SAMPLER_ARGUMENTS
    )
    batch.pool().save(tmp_path / "pooled.fit")
    pooled, intercepts = fs.load(tmp_path / "pooled.fit"), [post.as_matrix("b_Intercept") for post in batch.values()]
    assert pooled.nchains == 6
    within_variance, between_variance = np.var(intercepts, axis=1).mean(), np.mean(intercepts, axis=1).var()
    assert pooled.as_matrix("b_Intercept").var() == pytest.approx(within_variance + between_variance)
    assert pooled.rhat().max() < 1.05  # computed within each imputation, whose intercepts differ
    newdata = pd.DataFrame({"x": [0.0, 3.0]})
    expected = np.concatenate([post.posterior_epred(newdata) for post in batch.values()])
    assert pooled.posterior_epred(newdata) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:p_waic", "ignore:Pareto k")
def test_pooled_criteria_after_loading_use_each_imputation(tmp_path):
    batch = fs.sample_many(MODEL, [make_data(1), make_data(2, shift=2)], imputed=True, **SAMPLER_ARGUMENTS)
    batch.pool().save(tmp_path / "pooled.fit")
    pooled, fits = fs.load(tmp_path / "pooled.fit"), list(batch.values())
    log_lik = np.concatenate([fit.log_lik() for fit in fits])
    np.testing.assert_allclose(pooled.log_lik(), log_lik)
    np.testing.assert_allclose(pooled.log_lik(draw_ids=[799, 3, 400]), log_lik[[799, 3, 400]])
    np.testing.assert_allclose(pooled.bayes_r2(summary=False), np.vstack([fit.bayes_r2(summary=False) for fit in fits]))
    assert pooled.loo().elpd == pytest.approx(np.mean([fit.loo().elpd for fit in fits]))
    assert pooled.waic().elpd == pytest.approx(np.mean([fit.waic().elpd for fit in fits]))
    np.testing.assert_allclose(pooled.loo().pareto_k, np.maximum(*(fit.loo().pareto_k for fit in fits)))
    assert pooled.loo_r2(summary=False, seed=1).shape == (800, 1)
    with pytest.raises(fs.FrmstanError, match="pooled over imputed"):
        pooled.loo_predict()


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_pool_without_imputed_flag_or_with_failed_fit_raises():
    with pytest.raises(fs.FrmstanError, match="imputed=True"):
        fs.sample_many(MODEL, [make_data(1)], **SAMPLER_ARGUMENTS).pool()
    with pytest.raises(fs.FrmstanError, match="understate"):
        fs.sample_many(MODEL, [make_data(1), make_data(1).drop(columns="x")], imputed=True, **SAMPLER_ARGUMENTS).pool()


@pytest.mark.parametrize(
    ("datasets", "arguments", "message"),
    [
        (make_data(0), {}, "list or a dict of tables"),
        ([], {}, "no data sets"),
        ([3], {}, "not a table"),
        ([make_data(0)], {"iter": 10}, "no argument 'iter'"),
        ([make_data(0)], {"chains": 0}, "chains must be"),
        ([make_data(0)], {"file": "a.fit"}, "folder="),
        ([make_data(0)], {"executor": 4}, "executor must be"),
        ([make_data(0).drop(columns="x")], {}, "Every fit failed"),
    ],
)
def test_sample_many_invalid_input_raises(datasets, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.sample_many(MODEL, datasets, **arguments)
