"""Mixture families, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support.composite_cases import (
    DATA,
    get_first_draw,
    make_composite_posterior,
)

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
W = DATA["w"].to_numpy()


def test_mixture_predictions_and_component_probabilities_match_scipy():
    post = make_composite_posterior("mixture weights")
    draw, row = get_first_draw(post), DATA.iloc[4]
    theta1 = draw["b_theta1_Intercept"] + draw["b_theta1_w"] * row.w + draw[f"r_g__theta1[{row.g},Intercept]"]
    weights = special.softmax([theta1, 0, draw["b_theta3_Intercept"] + draw["b_theta3_z"] * row.z])
    components = stats.norm([draw[f"b_mu{k}_Intercept"] for k in "123"], [draw[f"sigma{k}"] for k in "123"])
    joint_densities = weights * components.pdf(row.y)
    assert_allclose(post.pp_mixture(summary=False)[0, 4], joint_densities / joint_densities.sum())
    assert post.posterior_epred(dpar="theta3")[0, 4] == pytest.approx(weights[2])
    predictions = post.posterior_predict(DATA.iloc[[4] * 4000], draw_ids=0, seed=1)[0]
    assert stats.kstest(predictions, lambda y: components.cdf(y[:, None]) @ weights).pvalue > 0.001


def test_truncated_mixture_mean_truncates_each_component():
    post = make_composite_posterior("mixture truncated")
    draw, means = get_first_draw(post), []
    for k in "12":
        mu, sigma = draw[f"b_mu{k}_Intercept"] + draw[f"b_mu{k}_w"] * W, draw[f"sigma{k}"]
        means.append(draw[f"theta{k}"] * stats.truncnorm.mean((-2 - mu) / sigma, np.inf, mu, sigma))
    assert_allclose(post.posterior_epred()[0], sum(means))
