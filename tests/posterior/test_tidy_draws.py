"""Long-format draws equal the labeled columns of `as_draws`, for each form of tidybayes's specifications."""

import numpy as np
import pandas as pd
import pytest
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

LEVELS = ["a, b", "[0,10)", "x y", "007", "c]"]
DRAW_COLUMNS = [".chain", ".iteration", ".draw"]


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"y": rng.normal(size=60), "x": rng.normal(size=60), "id": np.arange(60) % 3 + 9})
    data["g"] = pd.Categorical(LEVELS * 12, LEVELS)
    return make_synthetic_posterior(fs.Model(fs.bf("y ~ x + (x | g) + (1 | id)", "sigma ~ (1 | g)"), data), 2, 6)


def get_column(fit, label):
    return fit.as_matrix(label)[:, 0]


def test_spread_draws_levels_with_punctuation_survive(fit):
    table = fit.spread_draws("r_g[g, term]", "b_Intercept")
    assert list(table) == ["g", "term", *DRAW_COLUMNS, "r_g", "b_Intercept"]
    assert list(table["g"].unique()) == LEVELS
    assert table.groupby(["g", "term"]).ngroups == 10
    for (level, term), rows in table.groupby(["g", "term"]):
        np.testing.assert_array_equal(rows["r_g"], get_column(fit, f"r_g[{level.replace(' ', '.')},{term}]"))
        np.testing.assert_array_equal(rows["b_Intercept"], get_column(fit, "b_Intercept"))
        assert rows[DRAW_COLUMNS].to_numpy().tolist() == [[draw // 6, draw % 6, draw] for draw in range(12)]


def test_spread_draws_common_index_joins_and_other_index_crosses(fit):
    table = fit.spread_draws("r_g[g, term] | term", "r_g__sigma[g, ]", "r_id[id, ]")
    assert list(table) == ["g", "id", *DRAW_COLUMNS, "Intercept", "x", "r_g__sigma", "r_id"]
    assert len(table) == 5 * 3 * 12
    rows = table[(table["g"] == "c]") & (table["id"] == 10)]
    labels = {"x": "r_g[c],x]", "r_g__sigma": "r_g__sigma[c],Intercept]", "r_id": "r_id[10,Intercept]"}
    for name, label in labels.items():
        np.testing.assert_array_equal(rows[name], get_column(fit, label))


def test_spread_draws_several_variables_fill_absent_elements_with_nan(fit):
    table = fit.spread_draws("c(r_g, r_g__sigma)[g, term]")
    assert table["r_g__sigma"].isna().equals(table["term"] == "x")
    assert table.equals(fit.spread_draws("r_g.*[g, term]", regex=True)[table.columns])


def test_spread_draws_regex_matches_whole_names(fit):
    assert list(fit.spread_draws("b_(x|Intercept)", regex=True))[3:] == ["b_Intercept", "b_x"]
    assert list(fit.spread_draws("`b_[xz]`", "lprior", regex=True))[3:] == ["b_x", "lprior"]
    assert list(fit.spread_draws("r_id[.., ]"))[3:] == ["r_id.9", "r_id.10", "r_id.11"]


def test_gather_draws_stacks_variables_with_missing_indices(fit):
    table = fit.gather_draws("b_x", "r_id[id, ]", draw_ids=[7, 2])
    assert list(table) == ["id", *DRAW_COLUMNS, ".variable", ".value"]
    assert table["id"].fillna(0).tolist() == [0, 0, 9, 9, 10, 10, 11, 11]
    assert table[".variable"].tolist() == ["b_x"] * 2 + ["r_id"] * 6
    np.testing.assert_array_equal(table[".value"], fit.as_matrix(["b_x", "r_id"])[[7, 2]].T.ravel())


def test_gather_draws_threshold_indices_are_integers():
    fit = make_synthetic_posterior(fs.Model("rating ~ treat", fs.load_dataset("inhaler"), "cumulative"), 1, 4)
    assert fit.gather_draws("b_Intercept[k]")["k"].tolist() == [1] * 4 + [2] * 4 + [3] * 4
    np.testing.assert_array_equal(fit.gather_draws("b_Intercept[2]")[".value"], get_column(fit, "b_Intercept[2]"))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ((), "at least one"),
        ((3,), "must be a string"),
        (("r_g",), r"r_g\[i1, i2\]"),
        (("b_x[i]",), "wrong number of indices"),
        (("b_.*",), "regex=True"),
        (("r_g[g, ]",), "omitted index"),
        (("r_g[g, g]",), "its own name"),
        (("r_g[g, term] | z",), "name of one index"),
        (("r_g[i, term]", "r_id[i, term]"), "no common values"),
        (("r_g[b_x, term]", "b_x"), "several columns"),
    ],
)
def test_spread_draws_invalid_specs_raise(fit, specs, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fit.spread_draws(*specs)


@pytest.mark.parametrize("method", ["ranef", "coef"])
def test_level_draws_equal_unlabeled_arrays(fit, method):
    table = getattr(fit, f"{method}_draws")()
    for group, array in getattr(fit, method)(summary=False).items():
        summary = getattr(fit, method)()[group]
        for index, term in enumerate(summary.columns.unique(0)):
            rows = table[(table["group"] == group) & (table["term"] == term)]
            assert list(rows["level"].unique()) == list(summary.index)
            np.testing.assert_array_equal(rows[".value"], array[:, :, index].T.ravel())
