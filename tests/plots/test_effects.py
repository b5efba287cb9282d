"""The contents of conditional effects plots, read from their Matplotlib artists."""

import pytest
from numpy.testing import assert_allclose
from support.prediction_cases import get_case_posterior, get_training_data, make_posterior

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


def test_effects_plot_has_one_panel_per_effect_and_literal_labels():
    data = get_training_data()
    data = data.assign(f=data["f"].map({"a": "$\\oops{", "b": "$1 to $2", "c": "_c"}))
    effects = make_posterior("y ~ x * f", training_data=data).conditional_effects(resolution=5)
    figure = effects.plot(points=True, rug=True)
    figure.canvas.draw()
    assert [axes.get_xlabel() for axes in figure.axes] == ["x", "f", "x"]
    assert_allclose(figure.axes[0].lines[0].get_xydata(), effects["x"][["x", "estimate__"]])
    assert len(figure.axes[2].get_legend().get_texts()) == 3


def test_effects_plot_with_conditions_uses_them_as_titles():
    effects = get_case_posterior("offset").conditional_effects("x:z", {"n": [1, 2.5]}, surface=True, resolution=4)
    assert [axes.get_title() for axes in effects.plot().axes[:2]] == ["n = 1", "n = 2.5"]


def test_effects_plot_with_points_on_different_scale_raises():
    with pytest.raises(fs.FrmstanError, match="not on the scale"):
        get_case_posterior("ordinal").conditional_effects().plot(points=True)
