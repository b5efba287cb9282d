"""Default sampling finds the posterior's mass. Expected values come from quadrature or closed forms."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("error::frmstan.FrmstanWarning")
SETTINGS = {"seed": 1, "cores": 1, "progress": False}


def compute_cdf_distance(draws, grid, log_density):
    cdf = np.cumsum(special.softmax(log_density))
    return np.abs(np.searchsorted(np.sort(draws), grid) / len(draws) - cdf).max()


def compute_default_scale(y):
    return max(2.5, round(stats.median_abs_deviation(y, scale="normal"), 1))


def make_leverage_data(unit=1):
    rng = np.random.default_rng(5)
    x = np.r_[rng.normal(size=60), np.full(12, 6.0)]
    return {"x": x, "y": unit * (np.r_[x[:60], np.full(12, -4.0)] + 0.2 * rng.normal(size=72))}


def make_normal_prior_model(row_count, column_count, effect, noise, prior_sd):
    """Return a regression model, a grid of sigma, and the marginal log posterior of log(sigma) on that grid."""
    rng = np.random.default_rng(2)
    design = rng.normal(size=(row_count, column_count))
    y = design @ (effect * rng.choice([-1, 1], column_count)) + noise * rng.normal(size=row_count)
    eigenvalues, eigenvectors = np.linalg.eigh(prior_sd**2 * design @ design.T)
    sigma = np.exp(np.linspace(-8, 6, 4000))
    sds = np.sqrt(sigma[:, None] ** 2 + np.maximum(eigenvalues, 0))
    log_density = stats.norm.logpdf(eigenvectors.T @ y, 0, sds).sum(axis=1)
    log_density += stats.t.logpdf(sigma, 3, 0, compute_default_scale(y)) + np.log(sigma)
    data = pd.DataFrame(design).add_prefix("x").assign(y=y)
    return fs.Model("y ~ 0 + .", data, prior=f"prior(normal(0, {prior_sd}), class = b)"), sigma, log_density


@pytest.fixture(scope="module")
def bimodal_problem():
    """The fit of a Student-t location to two clusters, a grid of locations, and the log posterior on that grid."""
    y = np.r_[np.linspace(-20.5, -19.5, 10), np.linspace(19, 21, 10)]
    grid = np.linspace(-25, 25, 20_001)
    log_density = stats.t.logpdf(y, 2, grid[:, None]).sum(axis=1) + stats.norm.logpdf(grid, 0, 30)
    model = fs.Model("y ~ 1; sigma = 1; nu = 2", {"y": y}, "student", "prior(normal(0, 30), class = Intercept)")
    return model.sample(**SETTINGS), grid, log_density


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_sample_with_leverage_outliers_finds_slope_of_majority(unit):
    posterior = fs.Model("y ~ x", make_leverage_data(unit), "student").sample(**SETTINGS)
    assert posterior.fixef().loc["x", "Estimate"] / unit == pytest.approx(1, abs=0.1)
    assert posterior.provenance["discarded_modes"] == 1
    assert posterior.summary().modes is None


def test_sample_with_leverage_outliers_and_group_effects_finds_slope_of_majority():
    rng = np.random.default_rng(0)
    group, x = np.arange(120) % 12, rng.normal(size=120)
    outliers = rng.choice(120, 20, replace=False)
    y = x.copy()
    x[outliers], y[outliers] = 6, -4
    data = {"x": x, "y": y + 3 * rng.normal(size=12)[group] + 0.2 * rng.normal(size=120), "g": group}
    posterior = fs.Model("y ~ x + (1 | g)", data, "student").sample(**SETTINGS)
    assert posterior.fixef().loc["x", "Estimate"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("settings", [{"warmup": 200}, {"init": "random"}, {"init": 0}, {"chains": 1, "draws": 2000}])
def test_sample_with_other_settings_still_searches(settings):
    posterior = fs.Model("y ~ x", make_leverage_data(), "student").sample(**SETTINGS, **settings)
    assert posterior.fixef().loc["x", "Estimate"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "dimensions", [(36, 28, 3.0, 0.1, 1), (15, 25, 0.3, 2.5, 0.3)], ids=["prior conflict", "more columns than rows"]
)
def test_sample_where_joint_mode_has_no_mass_matches_closed_form(dimensions):
    model, sigma, log_density = make_normal_prior_model(*dimensions)
    assert compute_cdf_distance(model.sample(**SETTINGS).as_draws()["sigma"], sigma, log_density) < 0.05


def test_sample_from_ml_fit_leaves_maximum_without_mass():
    model, sigma, log_density = make_normal_prior_model(36, 28, 3.0, 0.1, 1)
    draws = model.mle().sample(**SETTINGS).as_draws()
    assert compute_cdf_distance(draws["sigma"], sigma, log_density) < 0.05


def test_sample_with_two_modes_weights_them_by_mass(bimodal_problem):
    posterior, grid, log_density = bimodal_problem
    expected_weight = special.softmax(log_density)[grid < 0].sum()
    assert 0.6 < expected_weight < 0.95
    draws = posterior.as_draws()["b_Intercept"]
    assert (posterior.nchains, len(draws)) == (4, 4000)
    np.testing.assert_allclose((draws < 0).groupby("chain").mean(), expected_weight, atol=0.01)
    assert compute_cdf_distance(draws, grid, log_density) < 0.03


def test_summary_and_diagnose_with_two_modes_show_them(bimodal_problem, tmp_path):
    original, *_ = bimodal_problem
    original.save(tmp_path / "bimodal.fit")
    for posterior in (original, fs.load(tmp_path / "bimodal.fit")):
        summary, diagnostics = posterior.summary(), posterior.diagnose()
        assert diagnostics.ok
        for report in (summary, diagnostics):
            np.testing.assert_allclose(report.modes["b_Intercept"], [-20, 20], atol=0.5)
            assert report.modes["Weight"].sum() == pytest.approx(1)
            assert "has 2 modes" in str(report) and "Weight.Error" in report._repr_html_()


def test_pool_of_multimodal_fits_keeps_each_fits_weights(bimodal_problem):
    posterior, *_ = bimodal_problem
    model = posterior.model
    pooled = fs.sample_many(model, [model.data, model.data], imputed=True, **SETTINGS).pool()
    expected_weight = posterior.summary().modes.loc[1, "Weight"]
    assert (pooled.as_draws()["b_Intercept"] < 0).mean() == pytest.approx(expected_weight, abs=0.01)


def test_sample_with_nonlinear_formula_finds_frequency():
    rng = np.random.default_rng(0)
    time = np.sort(rng.uniform(0, 25, 40))
    y = np.sin(2.7 * time) + 0.5 * rng.normal(size=40)
    grid = np.linspace(0.2, 4, 40_000)
    log_density = stats.norm.logpdf(y, np.sin(grid[:, None] * time), 0.5).sum(axis=1)
    formula, prior = "bf(y ~ sin(w * time), w ~ 1, sigma = 0.5, nl = TRUE)", fs.set_prior("", nlpar="w", lb=0.2, ub=4)
    draws = fs.Model(formula, {"time": time, "y": y}, prior=prior).sample(**SETTINGS).as_draws()
    assert compute_cdf_distance(draws["b_w_Intercept"], grid, log_density) < 0.05


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_sample_with_too_few_components_isolates_narrowest_cluster(seed):
    rng = np.random.default_rng(seed)
    y = np.r_[rng.normal(-10, 2, 30), rng.normal(0, 2, 30), rng.normal(10, 0.3, 30)]
    posterior = fs.Model("y ~ 1", {"y": y}, "mixture(gaussian, gaussian)").sample(**SETTINGS)
    means = posterior.as_draws().mean()
    assert means["b_mu2_Intercept"] == pytest.approx(y[60:].mean(), abs=0.05)
    assert means["sigma1"] == pytest.approx(y[:60].std(), rel=0.1)


@pytest.mark.slow
def test_sample_with_overlapping_components_relabels_both_halves_of_mode():
    rng = np.random.default_rng(0)
    wide_cluster = rng.normal(0, 3, 100)
    y = np.r_[wide_cluster - wide_cluster.mean(), rng.normal(0, 0.3, 80)]
    prior = "prior(normal(0, 20), class = Intercept, dpar = mu1) + prior(normal(0, 20), class = Intercept, dpar = mu2)"
    posterior = fs.Model("y ~ 1", {"y": y}, "mixture(gaussian, gaussian)", prior).sample(**SETTINGS)
    draws = posterior.as_draws()
    wide_index = 1 if draws["sigma1"].mean() > 1 else 2
    assert draws[f"sigma{wide_index}"].min() > 2 and draws[f"sigma{3 - wide_index}"].max() < 1
    # One labeling alone would cover only the half of this distribution on one side of the narrow component's mean.
    expected = stats.norm(0, wide_cluster.std() / np.sqrt(len(wide_cluster)))
    assert stats.kstest(draws[f"b_mu{wide_index}_Intercept"], expected.cdf).statistic < 0.08
    assert "relabeled" in str(posterior.summary())
    with pytest.raises(fs.FrmstanError, match="relabeled"):
        fs.log_marginal_likelihood(posterior)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [7, 8, 9])
def test_sample_with_narrow_component_off_center_covers_both_orders(seed):
    y = np.loadtxt(Path(__file__).with_name("three_clusters.txt"))
    wide, narrow = np.r_[y[:21], y[61:]], y[21:61]
    model = fs.Model("y ~ 1", {"y": y}, "mixture(gaussian, gaussian)")
    draws = model.sample(**SETTINGS | {"seed": seed}).as_draws()
    is_wide_below = (draws["b_mu1_Intercept"] < draws["b_mu2_Intercept"]) == (draws["sigma1"] > draws["sigma2"])
    expected = stats.t.cdf(narrow.mean(), len(wide) - 2, wide.mean(), stats.sem(wide))  # about 0.17
    assert is_wide_below.mean() == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_sample_with_unordered_exchangeable_components_gives_permuted_modes_equal_weight():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(-5, 1, 30), rng.normal(5, 1, 60)]
    posterior = fs.Model("y ~ 1", {"y": y}, "mixture(gaussian, gaussian, order = 'none')").sample(**SETTINGS)
    np.testing.assert_allclose(posterior.summary().modes["Weight"], 0.5, atol=0.02)


@pytest.mark.slow
def test_sample_with_flat_prior_on_mixing_weights_ignores_low_density_plateau():
    rng = np.random.default_rng(1)
    x = rng.normal(size=200)
    data = {"x": x, "y": rng.normal(5 * (rng.random(200) < special.expit(x)), 1)}
    posterior = fs.Model("y ~ 1; theta2 ~ x", data, "mixture(gaussian, gaussian)").sample(**SETTINGS)
    assert posterior.as_draws()["b_theta2_x"].mean() == pytest.approx(1, abs=0.4)


def test_explain_names_risks_and_sources_of_initial_points():
    data = make_leverage_data()
    assert "no risk factors" in fs.Model("y ~ x", data).explain()
    text = " ".join(fs.Model("y ~ x", data, "student").explain().split())
    assert "6 from robust fits" in text and "because the likelihood has heavy tails" in text
    assert "Mode search: off" in fs.Model("y ~ x", data, rewrite=False).explain()
