"""ArviZ's own functions work on the exported tree."""

import arviz
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def tree(post):
    return post.to_arviz(log_likelihood=True, predictive=True, seed=1)


def test_tree_of_sampled_fit_has_labeled_groups(post, tree):
    effect = tree["posterior"]["r_Subject"].sel(Subject="330", Subject__coef="Days", chain=1)
    np.testing.assert_array_equal(effect, post.as_draws().loc[1, "r_Subject[330,Days]"])
    np.testing.assert_array_equal(tree["log_likelihood"]["Reaction"][1], post.log_lik()[600:])
    np.testing.assert_array_equal(tree["observed_data"]["Reaction"], post.model.data["Reaction"])
    assert tree["posterior_predictive"]["Reaction"].shape == (2, 600, 180)
    assert tree["sample_stats"]["diverging"].dtype == bool
    assert tree["prior"]["b_Days"].std() == pytest.approx(10, rel=0.1)
    assert "log_likelihood" not in post.to_arviz()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_arviz_statistics_on_tree_match_posterior_methods(post, tree):
    table = arviz.summary(tree, var_names=["b_Days"], round_to="none")
    assert table.loc["b_Days", "ess_bulk"] == pytest.approx(post.ess("b_Days").iloc[0, 0])
    assert arviz.loo(tree).elpd == pytest.approx(-861, abs=6)
    expected = float(arviz.psense(tree, var_names=["sigma"], group="likelihood")["sigma"])
    assert post.prior_sensitivity().loc["sigma", "likelihood"] == pytest.approx(expected, rel=0.03)


def test_dimensions_with_reserved_names_are_renamed():
    data = {"y": [1.0, 2, 4, 3], "n": 2, "chain": list("aabb"), "sigma": list("cdcd")}
    post = make_synthetic_posterior(fs.Model("I(y / n) ~ (1 | chain) + (1 | sigma); nu ~ (1 | chain)", data, "student"))
    posterior = post.to_arviz(log_likelihood=True)["posterior"]
    assert posterior["r_chain__nu"].dims == ("chain", "draw", "chain_", "chain__nu__coef")
    assert list(posterior["r_sigma"]["sigma_"].values) == ["c", "d"]


def make_data(row_count=30):
    rng = np.random.default_rng(1)
    columns = {name: rng.normal(size=row_count) for name in ("x", "y", "z")}
    columns |= {"time": rng.exponential(size=row_count), "g": np.resize(["a", "b", "c"], row_count)}
    return pd.DataFrame(columns | {"censored": np.arange(row_count) % 2}, [f"id{i}" for i in range(row_count)])


def test_prior_groups_with_group_effects_are_jointly_consistent(post, tree):
    prior, data = tree["prior"], post.model.data
    np.testing.assert_allclose(prior["b_Intercept"] + 4.5 * prior["b_Days"], prior["Intercept"])
    effects = prior["r_Subject"].sel(Subject=data["Subject"].astype(str).to_numpy()).to_numpy()[0]
    assert np.std(effects[:, ::10, 1] / prior["sd_Subject__Days"].to_numpy().T) == pytest.approx(1, abs=0.03)
    intercepts = prior["b_Intercept"].to_numpy().T + effects[:, :, 0]
    means = intercepts + (prior["b_Days"].to_numpy().T + effects[:, :, 1]) * data["Days"].to_numpy()
    residuals = tree["prior_predictive"]["Reaction"].to_numpy()[0] - means
    assert np.std(residuals / prior["sigma"].to_numpy().T) == pytest.approx(1, abs=0.01)


def test_prior_predictive_with_flat_prior_is_omitted_or_rejected():
    post = make_synthetic_posterior(fs.Model("y ~ x", make_data(), sample_prior="yes"))
    assert "prior_predictive" not in post.to_arviz(predictive=True)
    with pytest.raises(fs.FrmstanError, match="not proper"):
        post.to_arviz(prior_predictive=True)


def test_prior_predictive_of_autoregression_ignores_observed_series():
    data = make_data().assign(y=1e6 + np.arange(30))
    prior = "prior(normal(0, 1), class = Intercept) + prior(normal(0, 1), class = ar)"
    model = fs.Model("y ~ ar()", data, prior=prior, sample_prior="only")
    post = model.from_draws({"Intercept": np.zeros(500), "ar[1]": np.full(500, 0.6), "sigma": np.ones(500)})
    tree = post.to_arviz(predictive=True, seed=1)
    assert tree["prior_predictive"]["y"][0, :, 10:].std() == pytest.approx(1 / np.sqrt(1 - 0.6**2), rel=0.05)
    np.testing.assert_array_equal(tree["prior"]["sigma"], tree["posterior"]["sigma"])


def test_plot_lm_of_second_response_shows_its_data():
    data = make_data()
    post = make_synthetic_posterior(fs.Model("mvbind(y, z) ~ g + x", data))
    tree = post.to_arviz(predictive=True, seed=1)
    assert list(tree["constant_data"]["row"].to_numpy()) == list(data.index)
    np.testing.assert_array_equal(tree["posterior_predictive"]["z"][0], post.posterior_predict(seed=1)[:101, :, 1])
    axes = arviz.plot_lm(tree, y="z", backend="matplotlib").viz["figure"].item().axes[0]
    np.testing.assert_allclose(axes.collections[-1].get_offsets(), data[["x", "z"]])


def test_event_indicator_under_right_censoring_gives_kaplan_meier_curve():
    data = make_data()
    tree = make_synthetic_posterior(fs.Model("time | cens(censored) ~ x", data, "weibull")).to_arviz(predictive=True)
    axes = arviz.plot_ppc_censored(tree, num_samples=3, backend="matplotlib").viz["figure"].item().axes[0]
    events = 1 - data.sort_values("time")["censored"].to_numpy()
    np.testing.assert_allclose(axes.lines[-1].get_ydata(), np.cumprod(1 - events / np.arange(30, 0, -1)))


def test_event_indicator_under_left_censoring_is_omitted():
    model = fs.Model("time | cens(censored) ~ x", make_data().eval("censored = -censored"), "weibull")
    assert list(make_synthetic_posterior(model).to_arviz()["constant_data"]) == ["x", "censored"]


def test_categorical_response_with_duplicate_row_labels_uses_positions():
    model = fs.Model("g ~ x", make_data().set_axis([7] * 30), "categorical")
    tree = make_synthetic_posterior(model).to_arviz(log_likelihood=True, predictive=True)
    assert tree["observed_data"]["g"].attrs["categories"] == ["a", "b", "c"]
    np.testing.assert_array_equal(tree["posterior_predictive"]["g_row"], range(30))


def test_constant_data_under_subset_has_rows_of_each_response():
    data = make_data()
    model = fs.Model("bf(y ~ x) + bf(z | subset(censored) ~ x) + set_rescor(FALSE)", data)
    tree = make_synthetic_posterior(model).to_arviz(log_likelihood=True, predictive=True)
    np.testing.assert_array_equal(tree["constant_data"]["x__z"], data["x"][1::2])
    assert tree["constant_data"]["x__z"].dims == tree["observed_data"]["z"].dims
