"""Every public plot draws in the user's `ax`, and changes nothing else."""

import importlib
import inspect
import re
from functools import cache, partial
from pathlib import Path

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs
from frmstan.api.simulation.calibration_result import Calibration
from frmstan.comparison.pp_check import _CHECK_TYPES
from frmstan.plots.mcmc import PLOT_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
RNG = np.random.default_rng(1)
DATA = pd.DataFrame({"y": RNG.poisson(3, 24), "x": RNG.normal(size=24), "g": list("ab") * 12, "r": [1, 2, 3] * 8})
RANKS = pd.DataFrame(RNG.integers(0, 100, (20, 2)), columns=["a", "b"])


@cache
def get_posterior(formula="y ~ x + g + (1 | g)", family="poisson"):
    return make_synthetic_posterior(fs.Model(formula, DATA, family))


# A call of each plot method that lacks only `ax`, and its number of panels.
PLOTS = {
    "Posterior.plot": (lambda post: partial(post.plot, "b_x"), 2),
    "Posterior.mcmc_plot": (lambda post: partial(post.mcmc_plot, "trace", ["b_x", "b_gb"]), 2),
    "PredictionMethods.pp_check": (lambda post: partial(post.pp_check, group="g"), 2),
    "LevelPlotMethods.forest_plot": (lambda post: partial(post.forest_plot, "g"), 1),
    "LevelPlotMethods.caterpillar_plot": (lambda post: partial(post.caterpillar_plot, "g"), 1),
    "ConditionalEffects.plot": (lambda post: post.conditional_effects("x", {"g": ["a", "b"]}).plot, 2),
    "HypothesisResult.plot": (lambda post: post.hypothesis("x > 0").plot, 1),
    "ElpdResult.plot": (lambda post: post.loo().plot, 1),
    "EstimateTable.plot": (lambda post: partial(post.emmeans("x | g", at={"x": [0, 2]}).plot, panel="g"), 2),
    "Calibration.plot": (lambda post: Calibration(RANKS, RANKS, {}, {}).plot, 2),
}


def find_plot_methods():
    """Return the qualified name of each public method in the package that is named as a plot or returns a figure."""
    package, names = Path(fs.__file__).parent, set()
    for path in package.rglob("*.py"):
        if not re.search(r"Figure|def \w*plot", path.read_text(encoding="utf-8")):
            continue
        module = importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
        for cls in (cls for cls in vars(module).values() if inspect.isclass(cls) and cls.__module__ == module.__name__):
            for name, method in vars(cls).items():
                if inspect.isfunction(method) and not name.startswith("_") and not cls.__name__.startswith("_"):
                    returns_figure = re.search(r"\) -> \"?Figure", inspect.getsource(method))
                    names |= {method.__qualname__} if returns_figure or "plot" in name.split("_") else set()
    return names


def test_plot_cases_cover_every_public_plot_method():
    assert find_plot_methods() == set(PLOTS)


@pytest.mark.parametrize("name", PLOTS)
def test_plot_with_axes_changes_only_those_axes(name):
    (make_plot, panel_count), figure, settings = PLOTS[name], Figure(), dict(mpl.rcParams)
    subfigure = figure.subfigures(1, 1)
    *axes, other_ax = subfigure.subplots(1, panel_count + 1)
    children = [owner.get_children() for owner in (figure, subfigure, other_ax)]
    assert make_plot(get_posterior())(ax=axes) is figure
    assert all(ax.has_data() and not ax.get_shared_y_axes().joined(ax, axes[0]) for ax in axes[1:])
    assert axes[0].has_data() and not plt.get_fignums() and dict(mpl.rcParams) == settings
    assert [owner.get_children() for owner in (figure, subfigure, other_ax)] == children


@pytest.mark.parametrize("name", PLOTS)
def test_plot_with_subfigure_adds_its_panels_there(name):
    (make_plot, panel_count), figure = PLOTS[name], Figure()
    left, right = figure.subfigures(1, 2)
    assert make_plot(get_posterior())(ax=right) is figure
    assert (len(left.axes), len(right.axes), figure.legends) == (0, panel_count, [])


@pytest.mark.parametrize("kind", _CHECK_TYPES)
def test_pp_check_of_every_type_draws_in_axes(kind):
    has_panel_per_draw = _CHECK_TYPES[kind].has_panel_per_draw
    axes = Figure().subplots(1 + has_panel_per_draw, squeeze=False)
    get_posterior().pp_check(kind, ax=axes, **({"ndraws": 1} if has_panel_per_draw else {}))
    assert all(ax.has_data() for ax in axes.flat) and not plt.get_fignums()


@pytest.mark.parametrize("kind", PLOT_TYPES)
def test_mcmc_plot_of_every_type_draws_in_axes(kind):
    axes = Figure().subplots(*[2, 2] if kind == "pairs" else [], squeeze=False)
    get_posterior().mcmc_plot(kind, ["b_x", "b_gb"] if kind == "pairs" else "b_x", ax=axes.flat)
    assert axes[-1, -1].has_data() and len(axes[0, 0].figure.axes) == axes.size and not plt.get_fignums()


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda ax: ax, "has 2 panels, but ax has 1 axes"),
        (lambda ax: [ax, ax], "with repeats"),
        (lambda ax: [ax, "left"], "type str"),
        (lambda ax: ax.figure, "already has axes"),
    ],
)
def test_plot_with_invalid_ax_raises_before_drawing(select, message):
    ax = Figure().add_subplot()
    with pytest.raises(fs.FrmstanError, match=message):
        get_posterior().plot("b_x", ax=select(ax))
    assert not ax.has_data()


def test_densities_on_shared_axes_are_not_clipped():
    axes = Figure().subplots(1, 2, sharey=True)
    get_posterior().pp_check(group="g", newdata=DATA.assign(y=np.where(DATA.g == "a", DATA.y, DATA.y > 3) + 0), ax=axes)
    assert axes[0].get_ylim()[1] >= max(line.get_ydata().max() for ax in axes for line in ax.lines)


def test_ordinal_categories_get_sequential_colors_in_every_plot():
    post, axes = get_posterior("r ~ x + g", "cumulative"), Figure().subplots(4)
    expected = [to_hex(mpl.colormaps["viridis"](value)) for value in (0.0, 0.45, 0.9)]
    post.conditional_effects("x").plot(ax=axes[0])
    post.emmeans("g", scale="epred").plot(ax=axes[1])
    post.avg_predictions(by="g").iloc[::-1].plot(ax=axes[2])
    post.pp_check("bars", ax=axes[3])
    colors = [[to_hex(line.get_color()) for line in ax.lines] for ax in axes[:3]]
    assert colors == [expected, expected, expected[::-1]]
    assert [to_hex(bar.get_facecolor()) for bar in axes[3].containers[0]] == expected
