"""The table of estimates: draws that follow its rows, hypotheses, long draws, plots and display."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.prediction_cases import make_posterior

import frmstan as fs


@pytest.fixture(scope="module")
def post():
    return make_posterior("y ~ x * f")


@pytest.fixture(scope="module")
def table(post):
    return post.avg_predictions(by="f", at={"x": [0, 1, 2]})


@pytest.mark.parametrize(
    "modify",
    [
        lambda table: table.sort_values("Estimate"),
        lambda table: table.sort_values("Estimate", ignore_index=True),
        lambda table: table[table["f"] != "a"].reset_index(drop=True),
        lambda table: table.query("x > 0").set_index(["f", "x"]).sort_index(),
        lambda table: table.iloc[[4, 4, 0]].assign(f="renamed"),
        lambda table: table.tail(4).round(6),
        lambda table: table[::-1][["Estimate"]],
        lambda table: pickle.loads(pickle.dumps(table[::2])),
    ],
)
def test_draws_after_sorting_or_filtering_follow_rows(table, modify):
    result = modify(table)
    assert_allclose(result.draws.mean(axis=0), result["Estimate"], atol=1e-6)


@pytest.mark.parametrize("modify", [lambda table: table[["f"]], lambda table: pd.concat([table, table])])
def test_draws_of_unidentified_rows_raise(table, modify):
    with pytest.raises(fs.FrmstanError, match="draws"):
        modify(table).gather_draws()


@pytest.mark.parametrize(
    "modify", [np.exp, lambda table: table.assign(Estimate=100 * table["Estimate"]), pd.DataFrame.diff]
)
def test_draws_after_arithmetic_raise(table, modify):
    with pytest.raises(fs.FrmstanError, match="'Estimate' was changed"):
        modify(table.set_index(["f", "x"])).gather_draws()


@pytest.mark.parametrize("method", ["poly", {"first - second": [1, -1, 0]}])
def test_contrast_by_position_with_order_that_differs_between_groups_raises(table, method):
    assert "The weights follow the order 'x0', 'x1'" in repr(table.contrast(method))
    with pytest.raises(fs.FrmstanError, match="order of the levels"):
        table.iloc[[3, *range(3), *range(4, 9)]].contrast(method)


def test_contrast_with_series_of_weights_uses_its_labels(post):
    means = post.emmeans("f")
    contrasts = means.contrast({"labeled": pd.Series({"c": 1, "a": -1, "b": 0}), "unlabeled": pd.Series([-1, 0, 1])})
    assert_allclose(contrasts.draws.T, [means.draws[:, 2] - means.draws[:, 0]] * 2)


def test_estimates_with_arrays_of_names_and_values_match_lists(post):
    def compute_tables(convert):
        comparisons = post.avg_comparisons({"x": convert([0, 2])}, by=convert(["f"]))
        return comparisons, post.emmeans(convert(["f"])).contrast(by=convert([])), post.avg_slopes(convert(["x"]))

    for table, expected in zip(compute_tables(np.array), compute_tables(list), strict=True):
        assert table.to_csv() == expected.to_csv()


def test_gather_draws_with_draw_ids_labels_each_draw(post):
    table = post.avg_predictions(by="f", draw_ids=[0, 252])[::-1]
    long = table.gather_draws()
    assert long.iloc[:2, :4].to_numpy().tolist() == [["c", 0, 0, 0], ["c", 1, 1, 252]]
    assert_array_equal(long[".value"], table.draws.T.ravel())


def test_hypothesis_with_labels_or_row_numbers_uses_those_rows(table):
    rows = table[table["x"] == 1]
    result = rows.hypothesis(["c > a", "b3 > b1", "x1:fc > `1:a`"])
    difference = rows.draws[:, 2] - rows.draws[:, 0]
    assert_allclose(result.samples.T, [difference] * 3)
    assert_allclose(result.hypothesis["Post.Prob"], np.mean(difference > 0))
    with pytest.raises(fs.FrmstanError, match="no row 'd'"):
        rows.hypothesis("d > 0")


def test_pairwise_with_at_and_by_compares_within_subgroups(post, table):
    pairs = post.avg_predictions(by="f", at={"x": [0, 1]}, pairwise=True)
    assert pairs[["x", "f"]].to_numpy().tolist() == [["1 - 0", level] for level in "abc"]
    assert_allclose(pairs.draws, table.draws[:, 3:6] - table.draws[:, :3])
    assert_allclose(table.head(6).contrast("revpairwise").draws, pairs.draws)


def test_plot_of_numeric_variable_draws_line_and_ribbon_per_group(table):
    figure, ax = plt.subplots()
    assert table.plot(ax=ax) is figure
    assert_allclose(ax.lines[1].get_xydata(), table.loc[table["f"] == "b", ["x", "Estimate"]])
    assert len(ax.collections) == 3 and [text.get_text() for text in ax.get_legend().texts] == list("abc")
    plt.close(figure)


def test_plot_of_factor_draws_intervals_in_panels(table):
    figure = table.plot("f", panel="x")
    assert [ax.get_title() for ax in figure.axes] == ["x = 0", "x = 1", "x = 2"]
    limits = np.array(figure.axes[2].collections[0].get_segments())[:, :, 1]
    assert_allclose(limits, table.loc[table["x"] == 2, ["Q2.5", "Q97.5"]])
    plt.close(figure)


def test_plot_of_row_slopes_against_column_draws_one_point_per_row(post):
    figure = post.slopes("x").plot("x", color="f")
    assert len(figure.axes) == 1 and sum(len(line.get_xdata()) for line in figure.axes[0].lines[:3]) == post.nobs
    plt.close(figure)


def test_html_of_marginal_means_has_table_and_notes(post):
    html = post.emmeans("f")._repr_html_()
    assert "<th>Estimate</th>" in html and "<p>Evaluated at x = " in html


def test_plot_of_one_contrast_names_it_in_title(table):
    figure = table.contrast({"b vs a": {"b": 1, "a": -1}}, by="x").plot("x")
    assert [ax.get_title() for ax in figure.axes] == ["contrast = b vs a"]
    plt.close(figure)


def test_plot_of_many_levels_labels_each_one(post):
    labels = [f"unit {index:02}" for index in range(post.nobs)]
    figure = post.avg_predictions(newdata=post.model.data.assign(unit=labels), by="unit").plot()
    assert [text.get_text() for text in figure.axes[0].get_yticklabels()] == labels
    plt.close(figure)
