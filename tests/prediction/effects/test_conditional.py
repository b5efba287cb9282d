"""Conditional effects and smooths, in the cases that have no reference values from brms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.prediction_cases import get_case_posterior, get_training_data, make_posterior

import frmstan as fs

DATA = get_training_data()


def get_draws(post, name):
    return post.as_draws()[name].to_numpy()


def test_conditional_effects_share_new_group_across_rows_conditions_and_effects():
    post = make_posterior("y ~ x + z + (1 | g)")
    arguments = {"conditions": {"z": [1, 2]}, "spaghetti": True, "resolution": 3, "seed": 1}
    new_group = post.conditional_effects(re_formula=None, **arguments)
    population = post.conditional_effects(re_formula="~0", **arguments)
    group_effects = [
        (new_group[name].spaghetti["estimate__"] - population[name].spaghetti["estimate__"]).to_numpy().reshape(-1, 6)
        for name in "xz"
    ]
    assert np.ptp(np.hstack(group_effects), axis=1).max() < 1e-12
    assert np.std(group_effects[0][:, 0] / get_draws(post, "sd_g__Intercept")) == pytest.approx(1, abs=0.1)
    assert new_group["x"]["g"].isna().all()


def test_conditional_effects_predictive_band_has_nominal_coverage():
    post = make_posterior("y ~ x")
    band = post.conditional_effects(method="posterior_predict", resolution=20, seed=1)["x"]
    mean, sigma = post.posterior_epred(band), get_draws(post, "sigma")[:, None]
    mass = stats.norm.cdf(band["upper__"], mean, sigma) - stats.norm.cdf(band["lower__"], mean, sigma)
    assert mass.mean() == pytest.approx(0.95, abs=0.01)


def test_conditional_effects_of_numeric_column_in_factor_use_its_levels():
    effects = make_posterior("y ~ factor(dose) + x").conditional_effects()
    assert list(effects["dose"]["dose"]) == [0, 1, 2, 3]
    assert set(effects["x"]["dose"]) == {0}


def test_int_conditions_keep_names_and_distinguish_close_values():
    post = get_case_posterior("zero-inflated")
    named = post.conditional_effects("x:z", int_conditions={"z": {"high": 2, "low": 1}})["x:z"]
    assert list(named["effect2__"].cat.categories) == ["high", "low"]
    assert set(named["z"][named["effect2__"] == "high"]) == {2}
    close = post.conditional_effects("x:z", int_conditions={"z": lambda z: z.min() + np.array([0.001, 0.002])})["x:z"]
    assert close["effect2__"].nunique() == 2


def test_conditional_effects_with_conditions_include_offset():
    conditions = pd.DataFrame({"n": [10, 100]}, ["low", "high"])
    curve = get_case_posterior("offset").conditional_effects("x", conditions)["x"]
    low, high = (curve["estimate__"][curve["cond__"] == name].to_numpy() for name in ("low", "high"))
    assert_allclose(high, 10 * low)


def test_surface_with_too_far_omits_distant_grid_points():
    surface = get_case_posterior("offset").conditional_effects("x:z", surface=True, too_far=0.1, resolution=15)["x:z"]
    ranges = np.ptp(DATA[["x", "z"]].to_numpy(), axis=0)
    scaled_differences = (surface[["x", "z"]].to_numpy()[:, None] - DATA[["x", "z"]].to_numpy()) / ranges
    assert 0 < len(surface) < 15**2
    assert np.linalg.norm(scaled_differences, axis=2).min(axis=1).max() <= 0.1


def test_effect_tables_support_concat_and_parquet(tmp_path):
    curves = [get_case_posterior(name).conditional_effects("x")["x"] for name in ("varying slopes", "offset")]
    assert len(pd.concat(curves)) == 200
    curves[0].to_parquet(tmp_path / "curve.parquet")
    assert pd.read_parquet(tmp_path / "curve.parquet").attrs["band"] == "posterior"


def test_conditional_smooths_equal_smooth_term_of_linear_predictor():
    post = make_posterior("y ~ z + s(x, k = 5)")
    curve = post.conditional_smooths(resolution=4, spaghetti=True)["mu: s(x,k=5)"]
    expected = post.posterior_linpred(curve.assign(z=0)) - get_draws(post, "b_Intercept")[:, None]
    assert_allclose(curve.spaghetti["estimate__"], expected.ravel(), atol=1e-10)
    assert list(post.conditional_effects()) == ["z", "x"]


def test_conditional_effects_of_ordinal_model_default_to_categories():
    effects = get_case_posterior("ordinal").conditional_effects(robust=False)
    assert list(effects) == ["x:cats__", "f:cats__"]
    assert_allclose(effects["f:cats__"].groupby("f", observed=True)["estimate__"].sum(), 1)
    with pytest.warns(fs.FrmstanWarning, match="'x:f' cannot be shown"):
        assert list(get_case_posterior("ordinal").conditional_effects(["x", "x:f"])) == ["x:cats__"]


def test_conditional_effects_with_some_unknown_effects_warn():
    with pytest.warns(fs.FrmstanWarning, match="no predictor 'zz'"):
        assert list(get_case_posterior("offset").conditional_effects(["x", "zz"])) == ["x"]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("offset", {"effects": "zz"}, "Did you mean 'z'"),
        ("offset", {"effects": "x:z:n"}, "one column or two distinct"),
        ("offset", {"conditions": {"zz": [1]}}, "conditions names 'zz'"),
        ("offset", {"conditions": {"z": [1, 2], "cond__": "a"}}, "duplicate labels"),
        ("offset", {"int_conditions": {"z": ["a"]}}, "finite numbers"),
        ("offset", {"categorical": True}, "requires a response with categories"),
        ("offset", {"surface": True, "spaghetti": True, "resolution": 2}, "spaghetti"),
        ("offset", {"method": "posterior_predict", "dpar": "mu"}, "Only the response"),
        ("offset", {"band": "wald"}, "no argument 'band'"),
        ("offset", {"prob": 95}, "between 0 and 1"),
        ("nominal", {"categorical": False}, "no order"),
        ("ordinal", {"categorical": True, "dpar": "mu"}, "no dpar"),
    ],
)
def test_conditional_effects_with_invalid_arguments_raise(name, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        get_case_posterior(name).conditional_effects(**arguments)


@pytest.mark.parametrize("trials", ["n", "wins + losses"])
def test_conditional_effects_of_binomial_model_default_to_one_trial(trials, capsys):
    post = make_posterior(f"wins | trials({trials}) ~ x", "binomial", DATA.eval("losses = n - wins"))
    curve = post.conditional_effects(robust=False)["x"]
    assert "one trial" in capsys.readouterr().err
    assert_allclose(curve["estimate__"], post.posterior_epred(curve, dpar="mu").mean(axis=0))
    assert_allclose(curve.points["resp__"], DATA["wins"] / DATA["n"])


def test_conditional_effects_with_group_in_ar_term_use_new_level():
    post = make_posterior("y ~ x + (1 | h) + ar(gr = h)")
    curve = post.conditional_effects("x", robust=False)["x"]
    assert curve["h"].isna().all()
    expected = get_draws(post, "b_Intercept").mean() + curve["x"] * get_draws(post, "b_x").mean()
    assert_allclose(curve["estimate__"], expected)
