"""The prediction methods against direct computation from the draws."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.prediction_cases import (
    CHAIN_COUNT,
    DRAWS_PER_CHAIN,
    get_case_posterior,
    get_training_data,
    make_newdata,
    make_posterior,
)

import frmstan as fs
from frmstan.prediction import chunked_evaluator
from frmstan.prediction.predict import compute_total_log_lik

DATA, NEWDATA = get_training_data(), make_newdata()


def test_predictions_of_sampled_fit_are_ordered_by_chain_and_row():
    data = {"y": np.repeat([0, 100], 10) + np.random.default_rng(1).normal(size=20), "g": np.repeat(["a", "b"], 10)}
    post = fs.Model("y ~ g", data).sample(chains=2, draws=300, seed=1, progress=False)
    for values in (post.posterior_epred({"g": list("bab")}), post.posterior_predict({"g": list("bab")}, seed=1)):
        assert_allclose(values.reshape(2, 300, 3).mean(axis=1), [[100, 0, 100]] * 2, atol=1.5)


def test_fitted_with_many_groups_and_rows_has_bounded_memory():
    rng = np.random.default_rng(1)
    model = fs.Model("y ~ (1 | id)", {"y": rng.normal(size=200_000), "id": np.arange(200_000) % 40_000})
    labels = [label for variable in model.ir.variables for label in variable.labels]
    post = model.from_draws(pd.DataFrame(rng.random((100, len(labels))), columns=labels))
    tracemalloc.start()
    fitted, peak_bytes = post.fitted(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 80e6  # the full draws-by-rows array would take 160 MB
    assert_allclose(fitted[:40_000], fitted[160_000:])


def test_results_are_independent_of_chunk_size(monkeypatch):
    post, newdata = get_case_posterior("distributional"), DATA.assign(g=np.arange(len(DATA)) % 5)
    calls = [
        lambda: post.log_lik(newdata, allow_new_levels=True, seed=1),
        lambda: post.fitted(newdata, allow_new_levels=True, sample_new_levels="uncertainty", seed=1),
        lambda: post.avg_predictions(by="h", newdata=DATA).draws,
        lambda: post.bayes_r2(summary=False),
        lambda: get_case_posterior("nominal").fitted(),
        lambda: compute_total_log_lik(post.draws),
    ]
    unchunked = [call() for call in calls]
    monkeypatch.setattr(chunked_evaluator, "CHUNK_SIZE", 100)
    monkeypatch.setattr(chunked_evaluator, "_MAX_BLOCK_SIZE", 1)
    for call, expected in zip(calls, unchunked, strict=True):
        assert_allclose(call(), expected, rtol=1e-11)
    assert_allclose(unchunked[-1], post.log_lik().sum(axis=1))


def test_newdata_requires_only_columns_in_use():
    post = make_posterior("y ~ x + (1 | g); sigma ~ z + (1 | h)")
    assert post.posterior_epred({"x": [1], "g": [2]}).shape == (CHAIN_COUNT * DRAWS_PER_CHAIN, 1)
    for re_formula in ("~0", "~ 1", "NA", np.nan, pd.NA):
        assert_allclose(post.posterior_epred({"x": [0]}, re_formula)[:, 0], post.as_draws()["b_Intercept"])
    with pytest.raises(fs.FrmstanError, match="no column 'z'"):
        post.posterior_predict({"x": [1]}, "~0")


def test_draw_ids_and_ndraws_select_draws():
    post = get_case_posterior("offset")
    assert_allclose(post.posterior_epred(draw_ids=[5, 0, 5]), post.posterior_epred()[[5, 0, 5]])
    assert_allclose(post.log_lik(ndraws=2), post.log_lik()[[0, DRAWS_PER_CHAIN]])


def test_summary_methods_match_statistics_of_draws():
    post, newdata = get_case_posterior("offset"), NEWDATA.set_axis(list("wxyz"))
    simulated = post.posterior_predict(newdata, seed=2)
    for summary, values in (
        (post.predict(newdata, seed=2), simulated),
        (post.residuals(newdata, seed=2), newdata["count"].to_numpy() - simulated),
    ):
        assert list(summary.index) == list("wxyz")
        assert_allclose(
            summary.T, [values.mean(axis=0), values.std(axis=0, ddof=1), *np.quantile(values, (0.025, 0.975), axis=0)]
        )
    assert_allclose(post.predictive_interval(newdata, seed=2).T, np.quantile(simulated, (0.05, 0.95), axis=0))
    assert_allclose(
        post.residuals(method="posterior_epred", summary=False), DATA["count"].to_numpy() - post.posterior_epred()
    )
    assert_allclose(post.posterior_linpred(transform=True), np.exp(post.posterior_linpred()))


def test_epred_draws_include_newdata_columns_and_draw_indices():
    post = get_case_posterior("varying slopes")
    record = post.epred_draws(NEWDATA.assign(note=list("pqrs")), draw_ids=[0, DRAWS_PER_CHAIN + 4]).iloc[5]
    assert list(record[["note", ".row", ".chain", ".iteration", ".draw"]]) == ["r", 2, 1, 4, DRAWS_PER_CHAIN + 4]
    assert record[".epred"] == pytest.approx(post.posterior_epred(NEWDATA)[DRAWS_PER_CHAIN + 4, 2])


@pytest.mark.parametrize("name", ["ordinal", "nominal"])
def test_predictions_of_categories_keep_labels(name):
    post = get_case_posterior(name)
    labels, probabilities = post.model.ir.responses[0].categories, post.posterior_epred(NEWDATA)
    proportions = post.predict(NEWDATA, seed=1)
    assert list(proportions) == [f"P(Y = {label})" for label in labels]
    assert_allclose(proportions, probabilities.mean(axis=0), atol=0.08)
    assert post.fitted(NEWDATA)["Estimate"][2, labels[1]] == pytest.approx(probabilities[:, 2, 1].mean())
    means = post.epred_draws(NEWDATA).groupby([".row", ".category"], observed=True)[".epred"].mean()
    assert_allclose(means.unstack(), probabilities.mean(axis=0))
    long_table = post.predicted_draws(NEWDATA, seed=1)
    assert_allclose(pd.crosstab(long_table[".row"], long_table[".prediction"], normalize="index"), proportions)
    with pytest.raises(fs.FrmstanError, match="no residuals"):
        post.residuals()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"re_formula": "~(1 | h)"}, "no group terms for 'h'"),
        ({"re_formula": "~(f | g)"}, "'fb' does not vary by g"),
        ({"re_formula": "~x"}, "only group terms"),
        ({"re_formula": False}, "cannot be False"),
        ({"dpar": "zi"}, "'mu', 'sigma'"),
        ({"resp": "x"}, "resp must be one of 'y'"),
        ({"ndraws": 10**6}, "from 1 to 502"),
        ({"ndraws": 2, "draw_ids": [1]}, "not both"),
        ({"draw_ids": [502]}, "from 0 to 501"),
        ({"draw_ids": [-1]}, "from 0 to 501"),
        ({"sample_new_levels": "normal"}, "'gaussian', 'uncertainty', 'old_levels'"),
        ({"allow_new_levels": "no"}, "True or False"),
        ({"seed": -1}, "seed must be"),
        ({"nsamples": 3}, "Use 'ndraws'"),
        ({"probs": (5, 95)}, "from 0 to 1"),
        ({"scale": "link"}, "'response', 'linear'"),
    ],
)
def test_fitted_with_invalid_arguments_raises(arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        get_case_posterior("varying slopes").fitted(**arguments)


def test_posterior_predict_with_negative_rate_raises():
    model = fs.Model("y ~ x", {"y": [1, 2], "x": [1, 2]}, "poisson(link = 'identity')")
    post = model.from_draws(pd.DataFrame({"b_Intercept": 0.0, "b_x": 1.0}, range(50)))
    with pytest.raises(fs.FrmstanError, match="out of its range"):
        post.posterior_predict({"x": [-1]})


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index(np.arange(36)[::-1]),
        pd.Index([f"case {number}" for number in range(36)], name="case"),
        pd.date_range("2020-01-01", periods=36),
        pd.MultiIndex.from_product([["a", "b"], range(18)], names=["site", "visit"]),
    ],
    ids=["integer", "string", "datetime", "multi-index"],
)
def test_pointwise_results_align_with_index_of_data(labels, tmp_path):
    data = DATA.assign(x=DATA["x"].mask(np.arange(36) == 4)).set_axis(labels)
    post = make_posterior("y ~ x", training_data=data)
    post.save(tmp_path / "fit")
    intercept, slope = post.fixef()["Estimate"]
    for fit in (post, fs.load(tmp_path / "fit"), pickle.loads(pickle.dumps(post))):
        joined = data.assign(fitted=fit.fitted()["Estimate"], elpd=fit.loo().pointwise["elpd_loo"])
        assert_allclose(joined["fitted"], intercept + slope * data["x"])
        assert joined["elpd"].isna().equals(data["x"].isna())
        assert fit.model.data["y"].equals(data["y"].drop(labels[4]))
