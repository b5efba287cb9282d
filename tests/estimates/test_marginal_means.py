"""Marginal means and row-level effects against closed forms, for terms that R's references lack, and their errors."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.estimate_cases import get_unbalanced_data
from support.prediction_cases import make_posterior

import frmstan as fs

DATA = get_unbalanced_data().assign(error=0.3, **{"my factor": lambda data: data["h"]})


def get_draws(post, name):
    return post.as_draws()[name].to_numpy()


@pytest.mark.parametrize("term", ["gp(x)", "me(x, error)", "s(x, k = 4)", "mo(k)"])
def test_contrast_with_special_term_equals_coefficient(term):
    post = make_posterior(f"y ~ `my factor` + {term}", training_data=DATA.head(20))
    contrast = post.emmeans("my factor", ndraws=10).contrast("revpairwise")
    coefficient = post.fixef(summary=False).filter(like="factor").to_numpy()
    assert_allclose(contrast.draws, coefficient[np.arange(10) * post.ndraws // 10], atol=1e-9)


def test_emmeans_of_factor_nested_by_formula_lists_its_groups():
    post = make_posterior("y ~ f / h", training_data=DATA)
    assert list(post.emmeans("h").columns[:2]) == ["h", "f"]
    assert_allclose(post.emmeans("h", nesting={}).draws, post.emmeans("h").draws.reshape(-1, 3, 2).mean(axis=1))


def test_emtrends_on_response_scale_apply_chain_rule():
    post = make_posterior("count ~ h + x", "poisson", DATA)
    expected = post.emmeans("h", scale="response").draws * get_draws(post, "b_x")[:, None]
    assert_allclose(post.emtrends("h", "x", scale="response").draws, expected, rtol=1e-7)


def test_contrast_of_log10_response_is_ratio():
    post = make_posterior("log10(size) ~ h", training_data=DATA)
    ratio = post.emmeans("h", scale="response").contrast("revpairwise")
    assert list(ratio["contrast"]) == ["q / p"]
    assert_allclose(ratio.draws[:, 0], 10 ** get_draws(post, "b_hq"))


def test_slopes_of_ordinal_model_average_to_avg_slopes():
    post = make_posterior("rating ~ x * h + z", "cumulative", DATA)
    arguments = {"slope": "eyex", "at": {"h": ["p", "q"]}, "ndraws": 25}
    rows = post.slopes(**arguments)
    expected = post.avg_slopes(**arguments).draws
    assert_allclose(rows.draws.reshape(25, 4, len(DATA), 4).mean(axis=2).reshape(25, -1), expected, atol=1e-9)
    subset = pickle.loads(pickle.dumps(rows.sort_values("Estimate").iloc[::50]))
    assert_allclose(subset.draws.mean(axis=0), subset["Estimate"])


def test_comparisons_with_incomplete_rows_give_original_positions():
    with pytest.warns(fs.FrmstanWarning, match="missing"):
        post = make_posterior("y ~ x", training_data=DATA.assign(x=DATA["x"].mask(DATA.index == 1)))
    assert list(post.comparisons()["rowid"][:3]) == [0, 2, 3]


@pytest.mark.parametrize(
    ("formula", "call", "message"),
    [
        ("y ~ f + (1 | g)", lambda post: post.emmeans("g"), "set re_formula=None"),
        ("y ~ f; sigma ~ h", lambda post: post.emmeans("h"), "set dpar"),
        ("y ~ f", lambda post: post.emmeans("pairwise ~ f"), "call contrast"),
        ("y ~ f", lambda post: post.emmeans("f", type="response"), 'scale="response"'),
        ("y ~ f", lambda post: post.emmeans("f", at={"f": "d"}), "whose levels are"),
        ("y ~ f + h", lambda post: post.emmeans("f", weights=[1, 2, 3]), "2 non-negative numbers"),
        ("y ~ f", lambda post: post.emtrends("1", "f"), "continuous predictor"),
        ("y ~ gp(k)", lambda post: post.emtrends("1", "k"), "has no slope"),
        ("y ~ gp(k)", lambda post: post.avg_predictions(at={"k": [3, 4]}, ndraws=2).contrast(), "wrong variance"),
        ("y ~ f", lambda post: post.emmeans("f").contrast({"a": [1, -1]}), "3 finite weights"),
        ("y ~ f", lambda post: post.emmeans("f").contrast("trt.vs.ctrl", ref=1), "no level 1"),
        ("y ~ f", lambda post: post.emmeans("f").contrast("pairwise", adjust="tukey"), "posterior does not have"),
        ("y ~ f", lambda post: post.emmeans("1 | f").contrast("pairwise"), "at least two rows"),
    ],
)
def test_marginal_means_with_invalid_arguments_raise(formula, call, message):
    with pytest.raises(fs.FrmstanError, match=message):
        call(make_posterior(formula, training_data=DATA))


def test_emmeans_of_family_without_mean_give_back_transformed_mu():
    family = fs.custom_family("decay", ["mu"], "log", support=(0, np.inf), log_density="-log(mu) - y / mu")
    post = make_posterior("size ~ h", family, DATA)
    assert_allclose(post.emmeans("h", scale="response").draws[:, 0], np.exp(get_draws(post, "b_Intercept")))
