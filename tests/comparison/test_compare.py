"""Model comparison tables and stacking weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.prediction_cases import get_case_posterior, get_training_data, make_posterior
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


def test_compare_ranks_models_by_paired_pointwise_differences():
    full, reduced = get_case_posterior("varying slopes"), make_posterior("y ~ x")
    reduced_loo = reduced.loo()
    table = fs.compare(full=full, reduced=reduced_loo)
    differences = full.loo().pointwise["elpd_loo"] - reduced_loo.pointwise["elpd_loo"]
    assert list(table.index) == (["full", "reduced"] if differences.sum() > 0 else ["reduced", "full"])
    assert_allclose(table[["elpd_diff", "se_diff"]], [[0, 0], [-abs(differences.sum()), 6 * differences.std()]])
    assert max(map(len, str(table).splitlines())) < 60
    assert "elpd_waic" in fs.compare({"a": full, "b": reduced}, criterion="waic")


@pytest.mark.parametrize(
    ("make_other", "message"),
    [
        (lambda: make_posterior("size ~ x", training_data=get_training_data()[1:]), "36 rows and the other 35"),
        (lambda: make_posterior("log(size) ~ x"), "responses differ"),
        (lambda: make_posterior("size ~ x", training_data=get_training_data()[::-1]), "responses differ"),
        (lambda: make_posterior("size ~ x").waic(), "Different criteria"),
        (lambda: "fit", "is a str"),
    ],
)
def test_compare_with_incomparable_arguments_raises(make_other, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.compare(get_case_posterior("lognormal").loo(), make_other())


def test_compare_with_equal_responses_but_different_dropped_rows_raises():
    data = {"y": [1, 1, 0, 1], "x": [np.nan, 1, 2, 3], "z": [1, np.nan, 2, 3]}
    with pytest.raises(fs.FrmstanError, match="dropped different rows"):
        fs.compare(*(make_posterior(f"y ~ {name}", "bernoulli", data) for name in "xz"))


def test_stacking_weights_match_grid_search():
    results = {name: make_posterior(f"y ~ {name}").loo() for name in ("x", "z", "f")}
    densities = np.exp([result.pointwise["elpd_loo"] for result in results.values()])
    grid = np.array([(a, b, 200 - a - b) for a in range(201) for b in range(201 - a)]) / 200
    weights = fs.model_weights(results)
    assert list(weights.index) == ["x", "z", "f"]
    assert_allclose(weights, grid[np.log(grid @ densities).sum(axis=1).argmax()], atol=0.01)


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.parametrize(("addition", "message"), [("weights(w)", "different weights"), ("cens(c)", "censoring")])
def test_model_weights_with_different_weights_or_censoring_raise(addition, message):
    data = {"y": [0.1, 0.7, 1.2, 2.0], "w": [1, 2, 3, 1], "c": [0, 1, 0, 0], "x": [1, 3, 2, 5]}
    plain, first, second = (
        make_synthetic_posterior(fs.Model(formula, data), 1)
        for formula in ("y ~ 1", f"y | {addition} ~ 1", f"y | {addition} ~ x")
    )
    assert fs.model_weights(first, second).sum() == pytest.approx(1)
    with pytest.raises(fs.FrmstanError, match=message):
        fs.model_weights(plain, first)
