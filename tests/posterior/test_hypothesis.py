"""Hypotheses, prior draws and prior sensitivity, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

DATA = {"y": [0.3, -0.1, 0.9, 0.5], "x": [1.0, 2, 3, 5], "x2": [0.0, 1, 0, 2], "f": ["a", "b=1", "a", "b<2"]}


def make_conjugate_posterior(prior_mean, prior_sd, draw_count=20_000):
    """Return a fit of a normal mean with known sigma, whose draws are exact quantiles, and its exact posterior."""
    prior = fs.set_prior(f"normal({prior_mean}, {prior_sd})")
    model = fs.Model("y ~ 0 + Intercept; sigma = 1", DATA, prior=prior, sample_prior="yes")
    precision = 4 + prior_sd**-2
    exact = stats.norm((1.6 + prior_mean / prior_sd**2) / precision, precision**-0.5)
    draws = np.random.default_rng(1).permutation(exact.ppf((np.arange(draw_count) + 0.5) / draw_count))
    return model.from_draws(pd.DataFrame({"b_Intercept": draws})), exact


def test_evidence_ratios_of_conjugate_model_match_closed_form():
    post, exact = make_conjugate_posterior(0, 2)
    result = post.hypothesis({"point": "Intercept = 0", "positive": "Intercept > 0"})
    expected = [exact.pdf(0) / stats.norm(0, 2).pdf(0), exact.sf(0) / exact.cdf(0)]
    assert list(result.hypothesis["Hypothesis"]) == ["point", "positive"]
    np.testing.assert_allclose(result.hypothesis["Evid.Ratio"], expected, rtol=0.04)
    odds = [(block > 0).sum() / (block <= 0).sum() for block in np.split(result.samples["H2"].to_numpy(), 4)]
    assert result.evid_ratio_mcse[1] == pytest.approx(np.std(odds, ddof=1) / 2)
    assert 0 < result.evid_ratio_mcse[0] < 0.1


def test_point_hypothesis_without_prior_draws_has_no_evidence_ratio():
    model = fs.Model("y ~ x + x2", DATA, prior=fs.set_prior("normal(0, 1)", coef="x"), sample_prior="yes")
    post = make_synthetic_posterior(model)
    result = post.hypothesis(["x = 0", "x2 = 0", "x = x2"])  # `prior_b_x` must not match `b_x2`, whose prior is flat
    assert list(result.hypothesis["Evid.Ratio"].isna()) == [False, True, True]
    assert list(result.prior_samples.isna().all()) == [False, True, True]
    with pytest.warns(fs.FrmstanWarning, match="0 \\+ Intercept"):
        assert post.hypothesis("Intercept = 0").hypothesis["Evid.Ratio"].isna().all()
    assert np.isnan(make_synthetic_posterior(model, 1, 31).hypothesis("x > 0").evid_ratio_mcse).all()


def test_prior_samples_of_variables_with_shared_prior_are_independent():
    model = fs.Model("y ~ x + x2", DATA, prior=fs.set_prior("normal(0, 1)"), sample_prior="yes")
    post = model.from_draws(pd.DataFrame(1.0, range(5000), ["b_Intercept", "b_x", "b_x2", "sigma"]))
    assert post.hypothesis("x = x2").prior_samples["H1"].std() == pytest.approx(np.sqrt(2), rel=0.05)
    assert list(post.prior_draws(["b_x", "b", "nothing"])) == ["b_x", "b"]


def test_prior_draws_follow_priors_and_depend_on_seed_of_fit(post):
    prior_draws = post.prior_draws()
    assert set(prior_draws) == {"Intercept", "b", "sd_Subject", "sigma", "cor_Subject"}
    cdfs = {"b": stats.norm(0, 10).cdf, "cor_Subject": stats.uniform(-1, 2).cdf}
    cdfs["sigma"] = lambda x: 2 * stats.t(3, 0, 59.3).cdf(x) - 1
    assert min(stats.kstest(prior_draws[name], cdf).pvalue for name, cdf in cdfs.items()) > 0.001
    for seed, is_same_seed in ((1, True), (2, False)):
        reseeded = fs.Posterior(post.model, post.draws.values, 2, provenance={"seed": seed})
        assert reseeded.prior_draws().equals(prior_draws) == is_same_seed


def test_hypothesis_with_special_characters_in_names_follows_r_precedence():
    post = make_synthetic_posterior(fs.Model("y ~ f + x:x2", DATA))
    b = post.fixef(summary=False)
    result = post.hypothesis(["`fb<2` > fbEQ1", "-x:x2^2 / 1e-1 < 2^-1", "log1p(abs(x:x2)) > pi()"])
    expected = [b["fb<2"] - b["fbEQ1"], -(b["x:x2"] ** 2) * 10 - 0.5, np.log1p(abs(b["x:x2"])) - np.pi]
    np.testing.assert_allclose(result.samples, np.transpose(expected))
    assert list(result.hypothesis.loc[1, ["Evid.Ratio", "Post.Prob", "Star"]]) == [np.inf, 1, "*"]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        *((text, {}, "exactly one of") for text in ("Days", "Days >= 0", "Days == 0", "> 0", "0 < Days < 1")),
        ("Day + z > 0", {}, "no variable 'b_Day', 'b_z'. Did you mean 'Days'"),
        ("sigma > 0", {}, "class_=None"),
        ("1 > 0", {}, "does not depend"),
        ("Days) + (Days > 0", {}, r"\)"),
        ("__import__('os') > 0", {}, "Unknown function|Unexpected"),
        ("log(Days - 10) > 0", {}, "is not a number in"),
        ("Days > 0", {"scope": "coef"}, "needs a grouping factor"),
        ("Day > 0", {"scope": "ranef", "group": "Subject"}, "Did you mean 'Days'"),
        ("Days > 0", {"alpha": 0.95}, "such as 0.05"),
        ([], {}, "string or a list"),
    ],
)
def test_hypothesis_with_invalid_input_raises(post, text, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        post.hypothesis(text, **arguments)


@pytest.mark.parametrize(
    ("mean", "sd", "expected"),
    [(0, 10, "-"), (3, 0.5, "potential prior-data conflict"), (0.4, 0.02, "potential strong prior / weak likelihood")],
)
def test_prior_sensitivity_reports_expected_diagnosis(mean, sd, expected):
    post, _ = make_conjugate_posterior(mean, sd, 2000)
    assert post.prior_sensitivity().loc["b_Intercept", "diagnosis"] == expected
