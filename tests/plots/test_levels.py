"""The contents of forest plots and caterpillar plots."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

STUDIES = pd.DataFrame(
    {
        "y": [0.9, -0.8, 0.1, 1.6, 0.3],
        "se": [0.1, 0.3, 0.2, 0.25, 0.4],
        "x": [0.0, 1, 3, 2, 1],
        "arm": list("uvvuu"),
        "study": ["b c", "$a_1$", "_d", "b c", "e"],
    }
)


def build_posterior(formula="y | se(se) ~ x + (1 | study)", data=STUDIES, **arguments):
    return make_synthetic_posterior(fs.Model(formula, data, **arguments))


def get_intervals(ax, index=0):
    """Return the y coordinate, estimate and limits of each row of the series `index` in `ax`."""
    limits = np.array(ax.collections[index].get_segments())[:, :, 0]
    return np.column_stack([ax.lines[index].get_xydata()[:, ::-1], limits])


def get_labels(ax):
    return [label.get_text().replace("\\", "") for label in ax.get_yticklabels()]


@pytest.mark.parametrize("term", ["study", "gr(study, by = arm)"])
def test_forest_plot_with_exp_shows_sorted_estimated_observed_and_pooled_effects(term):
    post = build_posterior(f"y | se(se) ~ 1 + (1 | {term})")
    (ax,) = post.forest_plot("study", transform=np.exp, prob=0.9).axes
    table = post.coef(probs=(0.05, 0.95))["study"]["Intercept"].sort_values("Estimate", ascending=False)
    assert get_labels(ax) == [*table.index, "Pooled"] and ax.get_xscale() == "log"
    assert_allclose(get_intervals(ax)[:, 1:], np.exp(table[["Estimate", "Q5", "Q95"]]))
    observed, pooled_draws = get_intervals(ax, 1), post.as_matrix("b_Intercept")
    assert list(table.index[observed[:, 0].astype(int)]) == list(STUDIES.study)
    assert len(set(observed[:, 0])) == len(STUDIES)
    assert_allclose(np.log(observed[:, 1:]), STUDIES[["y"]].to_numpy() + np.outer(STUDIES.se, [0, -1, 1]) * 1.64485363)
    pooled = np.insert(np.quantile(pooled_draws, (0.05, 0.95)), 1, pooled_draws.mean())
    assert_allclose(np.log(ax.patches[0].get_xy()[:3, 0]), pooled)


def test_forest_plot_of_ml_fit_matches_shrinkage_formula():
    data = STUDIES.drop(3)
    fit, ax = fs.Model("y | se(se) ~ 1 + (1 | study)", data).mle(), Figure().add_subplot()
    fit.forest_plot("study", "Intercept", ax, sort=False)
    (mean, sd), rows = fit.estimates[["b_Intercept", "sd_study__Intercept"]], data.set_index("study")
    expected = mean + (rows.y - mean) * sd**2 / (sd**2 + rows.se**2)
    assert_allclose(get_intervals(ax)[:, 1], expected[get_labels(ax)[:-1]], atol=1e-5)


def test_forest_plot_of_multivariate_model_shows_observed_effects_of_its_response():
    post = build_posterior(fs.bf("y | se(se) ~ (1 | study)") + fs.bf("x ~ (1 | study)") + fs.set_rescor(False))
    assert_allclose(get_intervals(post.forest_plot("study", "y_Intercept").axes[0], 1)[:, 1], STUDIES.y)
    assert len(post.forest_plot("study", "x_Intercept").axes[0].collections) == 1


def test_caterpillar_plot_shows_sorted_deviations_of_each_coefficient():
    post = build_posterior("y ~ x + (x | study)")
    for ax, name in zip(post.caterpillar_plot("study", transform=np.negative).axes, ["Intercept", "x"], strict=True):
        table = post.ranef()["study"][name].sort_values("Estimate")
        assert get_labels(ax) == list(table.index)
        assert_allclose(get_intervals(ax)[:, 1:], -table[["Estimate", "Q97.5", "Q2.5"]])


def test_forest_plot_with_many_levels_shows_all_without_labels():
    figure = build_posterior("y ~ (1 | g)", {"y": np.arange(150.0), "g": np.arange(150)}).forest_plot("g")
    assert len(get_intervals(figure.axes[0])) == 150 and get_labels(figure.axes[0]) == ["Pooled"]
    assert figure.get_figheight() < 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group": "Study"}, "Did you mean 'study'"),
        ({"coef": "x"}, "does not vary by 'study'"),
        ({"transform": np.square}, "monotonic"),
        ({"transform": np.log}, "not finite"),
        ({"transform": "exp"}, "must be a function"),
        ({"log_scale": True}, "needs positive values"),
    ],
)
def test_forest_plot_with_invalid_arguments_raises(arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_posterior().forest_plot(**{"group": "study"} | arguments)
