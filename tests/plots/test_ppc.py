"""The contents of posterior predictive check plots, read from their Matplotlib artists."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.prediction_cases import get_case_posterior, get_training_data

import frmstan as fs
from frmstan.comparison.replicates import PredictiveReplicates
from frmstan.prediction.context import PredictionContext

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
DATA = get_training_data()


@pytest.mark.parametrize("kind", ["dens_overlay", "ecdf_overlay"])
def test_overlay_by_default_shows_ten_replicates_and_data(kind):
    assert len(get_case_posterior("lognormal").pp_check(kind, seed=1).axes[0].lines) == 11


def test_stat_grouped_and_stat_2d_show_observed_statistics():
    figure = get_case_posterior("varying slopes").pp_check("stat_grouped", group="f", stat=np.ptp, ndraws=20, seed=1)
    assert [axes.get_title() for axes in figure.axes] == ["f = a", "f = b", "f = c"]
    assert_allclose([axes.lines[0].get_xdata()[0] for axes in figure.axes], DATA.groupby("f")["y"].agg(np.ptp))
    point = get_case_posterior("varying slopes").pp_check("stat_2d", seed=1).axes[0].collections[1].get_offsets()[0]
    assert_allclose(point, [DATA["y"].mean(), DATA["y"].std()])


@pytest.mark.parametrize("kind", ["intervals", "ribbon"])
def test_intervals_and_ribbon_show_data_and_median_of_replicates(kind):
    post, order = get_case_posterior("varying slopes"), np.argsort(DATA["x"], kind="stable")
    median, observed = post.pp_check(kind, x="x", seed=1).axes[0].lines
    assert_allclose(observed.get_xydata(), DATA[["x", "y"]].iloc[order])
    assert_allclose(median.get_ydata(), np.median(post.posterior_predict(seed=1), axis=0)[order])


def test_scatter_plots_use_mean_of_replicates():
    post = get_case_posterior("varying slopes")
    mean = post.posterior_predict(seed=1).mean(axis=0)
    for kind, expected_y in (("scatter_avg", DATA["y"]), ("error_scatter_avg", DATA["y"] - mean)):
        assert_allclose(post.pp_check(kind, seed=1).axes[0].collections[0].get_offsets().T, [mean, expected_y])


def test_bars_and_rootogram_show_observed_counts():
    axes = get_case_posterior("nominal").pp_check("bars", seed=1).axes[0]
    counts = {
        label.get_text(): bar.get_height() for label, bar in zip(axes.get_xticklabels(), axes.patches, strict=True)
    }
    assert counts == DATA["choice"].value_counts().to_dict()
    hanging_bars = get_case_posterior("zero-inflated").pp_check("rootogram", seed=1).axes[0].patches
    assert_allclose([bar.get_height() ** 2 for bar in hanging_bars[:4]], np.bincount(DATA["count"])[:4])


def test_loo_pit_of_correct_count_model_is_uniform():
    rng = np.random.default_rng(1)
    y = rng.poisson(1.5, 500)
    draws = {"b_Intercept": np.log(rng.gamma(y.sum(), 1 / len(y), 400))}
    post = fs.Model("y ~ 1", {"y": y}, "poisson").from_draws(pd.DataFrame(draws))
    pit = PredictiveReplicates(PredictionContext(post.draws, seed=1), 1, None).compute_loo_pit()
    assert stats.kstest(pit, "uniform").pvalue > 0.01
    assert_allclose(post.pp_check("loo_pit_qq", seed=1).axes[0].lines[1].get_ydata(), np.sort(pit))
    assert_allclose(post.pp_check("loo_pit_overlay", seed=1).axes[0].lines[-1].get_ydata(), 1, atol=0.3)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("lognormal", {"type": "violin"}, "type must be one of"),
        ("lognormal", {"type": "bars"}, "discrete response"),
        ("lognormal", {"type": "stat_grouped"}, "group="),
        ("lognormal", {"x": "x"}, "does not accept 'x'"),
        ("lognormal", {"type": "loo_pit", "ndraws": 5}, "does not accept 'ndraws'"),
        ("lognormal", {"group": "ff"}, "Did you mean 'f'"),
        ("lognormal", {"type": "stat", "stat": np.sort}, "one number"),
        ("nominal", {"type": "stat"}, "have no order"),
    ],
)
def test_pp_check_with_invalid_arguments_raises(name, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        get_case_posterior(name).pp_check(**arguments)


def test_hist_and_dens_have_one_panel_per_replicate():
    post = get_case_posterior("zero-inflated")
    replicates = post.posterior_predict(ndraws=3, seed=1)
    for axes, values in zip(post.pp_check("hist", ndraws=3, seed=1).axes, [DATA["count"], *replicates], strict=True):
        counts, bin_edges, _ = axes.patches[0].get_data()
        assert_allclose(counts, np.histogram(values, bin_edges)[0])
        assert_allclose(bin_edges % 1, 0.5)
    assert len(post.pp_check("dens").axes) == 9


def test_boxplot_and_loo_plots_show_quartiles_pareto_k_and_intervals():
    post = get_case_posterior("lognormal")
    assert_allclose(post.loo().plot().axes[0].lines[0].get_ydata(), post.loo().pareto_k)
    box = post.pp_check("boxplot").axes[0].patches[0].get_path().vertices[:, 1]
    assert_allclose([box.min(), box.max()], DATA["size"].quantile([0.25, 0.75]))
    outer_intervals = np.array(post.pp_check("loo_intervals", seed=1).axes[0].collections[0].get_segments())[:, :, 1]
    assert_allclose(outer_intervals, post.loo_predict(probs=[0.05, 0.95], seed=1).iloc[:, 2:])


def test_transform_applies_to_data_and_replicates_before_statistic():
    post = get_case_posterior("lognormal")
    ax = post.pp_check("stat_2d", transform=np.log, ndraws=20, seed=1).axes[0]
    simulated, observed = np.log(post.posterior_predict(ndraws=20, seed=1)), np.log(DATA["size"])
    assert_allclose(ax.collections[0].get_offsets()[:, 0], simulated.mean(axis=1))
    assert_allclose(ax.collections[1].get_offsets()[0], [observed.mean(), observed.std()])
    assert ax.get_xlabel() == "mean of log(size)"


@pytest.mark.parametrize("kind", ["dens_overlay", "ecdf_overlay"])
def test_log_scale_shows_curves_of_logarithm_in_original_units(kind):
    post = get_case_posterior("lognormal")
    (ax,), (log_ax,) = (
        post.pp_check(kind, seed=1, **extra).axes for extra in ({"log_scale": True}, {"transform": np.log})
    )
    assert ax.get_xscale() == "log"
    for line, log_line in zip(ax.lines, log_ax.lines, strict=True):
        assert_allclose(line.get_data(), [np.exp(log_line.get_xdata()), log_line.get_ydata()])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_scale": True}, "observed values include 0"),
        ({"transform": np.log}, "not finite at the observed response 0"),
        ({"transform": lambda y: y - y.mean()}, "elementwise"),
        ({"transform": np.mean}, "one number for each element"),
        ({"type": "bars", "transform": np.sqrt}, "does not accept 'transform'"),
    ],
)
def test_pp_check_with_unusable_transform_raises(arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        get_case_posterior("zero-inflated").pp_check(**arguments)
