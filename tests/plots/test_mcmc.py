"""Plots of parameters show the draws, with variable names as literal text."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs


@pytest.mark.parametrize(
    "kind", ["intervals", "areas", "hist", "dens", "dens_overlay", "trace", "rank", "acf", "pairs", "rhat", "neff"]
)
def test_mcmc_plot_with_dollar_signs_shows_literal_names(kind):
    post = make_synthetic_posterior(fs.Model("y ~ (1 | g)", {"y": [1.0, 2, 4], "g": [r"$\a$", "b", "b"]}))
    figure = post.mcmc_plot(kind, "r_g")
    figure.savefig(io.BytesIO(), dpi=30)  # raises if the name is parsed as mathtext
    assert "r_g[b,Intercept]" in {text.get_text() for text in figure.findobj(plt.Text)}


def test_plots_of_sampled_fit_show_its_draws(post):
    draws = post.as_draws()
    histogram, trace = post.plot("sigma").axes
    assert histogram.patches[0].get_data().values.sum() == 1200
    np.testing.assert_array_equal(trace.lines[1].get_ydata(), draws.loc[1, "sigma"])
    outer_interval = post.mcmc_plot(variable="b_Days", prob_outer=0.8).axes[0].collections[0].get_segments()[0]
    np.testing.assert_allclose(outer_interval[:, 0], draws["b_Days"].quantile([0.1, 0.9]))
    result = post.hypothesis(["Days = 8", "Intercept > 0"])
    assert [len(axes.collections) for axes in result.plot().axes] == [2, 1]
    assert [len(axes.collections) for axes in result.plot(ignore_prior=True).axes] == [1, 1]
