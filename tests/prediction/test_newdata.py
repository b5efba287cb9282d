"""Every prediction method handles new data in the same way: transforms, levels, missing values and dtypes."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.prediction_cases import get_case_posterior, get_training_data, make_newdata, make_posterior

import frmstan as fs

DATA, NEWDATA = get_training_data(), make_newdata()
METHODS = {
    "posterior_linpred": lambda post, data, **options: post.posterior_linpred(data, **options),
    "posterior_epred": lambda post, data, **options: post.posterior_epred(data, **options),
    "posterior_predict": lambda post, data, **options: post.posterior_predict(data, **options),
    "log_lik": lambda post, data, **options: post.log_lik(data, **options),
    "fitted": lambda post, data, **options: post.fitted(data, **options).to_numpy().T,
    "predict": lambda post, data, **options: post.predict(data, **options).to_numpy().T,
    "residuals": lambda post, data, **options: post.residuals(data, **options).to_numpy().T,
    "epred_draws": lambda post, data, **options: pivot_to_array(post.epred_draws(data, **options), ".epred"),
    "linpred_draws": lambda post, data, **options: pivot_to_array(post.linpred_draws(data, **options), ".linpred"),
    "predicted_draws": lambda post, data, **options: pivot_to_array(
        post.predicted_draws(data, **options), ".prediction"
    ),
    "avg_predictions": lambda post, data, **options: post.avg_predictions(newdata=data, **options).draws,
}


def pivot_to_array(long_table, column):
    return long_table.pivot(index=".draw", columns=".row", values=column).to_numpy()


def make_constant_posterior(formula, data, **draws):
    """Return a posterior of 50 draws, in which each variable has the constant value in `draws`."""
    return fs.Model(formula, data).from_draws(pd.DataFrame(draws, range(50)))


@pytest.fixture(params=METHODS)
def method(request):
    """Each prediction method, adapted to return an array with one column per row, or one for their average."""
    return lambda post, newdata, **options: METHODS[request.param](post, newdata, **{"seed": 1, **options})


@pytest.fixture
def assert_means(method):
    """A function that asserts that `method` returns its result for a Gaussian model with `means` and sigma = 1."""
    reference_post = make_constant_posterior("y ~ 0 + m", {"y": [0, 1], "m": [0, 1]}, b_m=1.0, sigma=1.0)

    def assert_method_result(post, newdata, means, **options):
        expected = method(reference_post, {"y": 0.5, "m": means})
        assert_allclose(method(post, {"y": 0.5, **newdata}, **options), expected, atol=2e-5)

    return assert_method_result


def test_prediction_with_transforms_uses_training_state(assert_means):
    data = {"y": [1, 2, 3, 5], "x": [2, 4, 6, 8]}
    scaled = make_constant_posterior("y ~ scale( x )", data, b_Intercept=0.0, b_scalex=1.0, sigma=1.0)
    assert_means(scaled, {"x": [10]}, [1.936492])
    quadratic = make_constant_posterior(
        "y ~ poly(x, 2)", data, b_Intercept=0.0, b_polyx21=1.0, b_polyx22=2.0, sigma=1.0
    )
    assert_means(quadratic, {"x": [10]}, [6.118034])
    assert_means(quadratic, {"x": [10, 5]}, [6.118034, -1.25])


@pytest.mark.parametrize(
    "labels", [["high", "low"], pd.Categorical(["high", "low"]), pd.array(["high", "low"], "string")]
)
def test_prediction_matches_factor_levels_by_label(assert_means, labels):
    data = {"y": [1, 2, 3], "f": pd.Categorical(["low", "mid", "high"], ["low", "mid", "high"])}
    post = make_constant_posterior("y ~ f", data, b_Intercept=1.0, b_fmid=10.0, b_fhigh=100.0, sigma=1.0)
    assert_means(post, {"f": labels}, [101, 1])


def test_prediction_with_unknown_level_or_missing_value_raises(method):
    post = get_case_posterior("varying slopes")
    with pytest.raises(fs.FrmstanError, match="'f' has the level 'top'"):
        method(post, NEWDATA.assign(f="top"))
    for column in "xf":
        with pytest.raises(fs.FrmstanError, match=f"'{column}' is missing in row 2"):
            method(post, NEWDATA.assign(**{column: NEWDATA[column].mask([False, True, False, False])}))


def test_prediction_without_newdata_omits_dropped_rows(method):
    data = DATA.assign(x=DATA["x"].mask(DATA.index == 1), z=DATA["z"].mask(DATA.index == 2), unused=np.nan)
    with pytest.warns(fs.FrmstanWarning, match="Dropped 2"):
        post = make_posterior("y ~ x; sigma ~ z", training_data=data.set_axis(np.arange(len(data)) % 2))
    assert_allclose(method(post, None), method(post, DATA.drop([1, 2])))


def test_prediction_is_independent_of_index_dtypes_and_container(method):
    post, newdata = get_case_posterior("varying slopes"), make_newdata()
    expected = method(post, newdata)
    nullable = newdata.astype({"g": "Int64", "x": "Float64", "f": "string"})
    for equivalent_data in (
        newdata.set_axis([0, 1, 0, 1]),
        nullable,
        pl.from_pandas(newdata),
        newdata.astype({"g": float}).to_dict("list"),
    ):
        assert_array_equal(method(post, equivalent_data), expected)


def test_prediction_with_int8_columns_does_not_overflow(assert_means):
    post = make_constant_posterior(
        "y ~ 0 + x:z", {"y": [1, 2], "x": [1, 2], "z": [3, 5]}, **{"b_x:z": 1.0, "sigma": 1.0}
    )
    assert_means(post, {"x": np.array([10, 20], "int8"), "z": np.array([20, 20], "int8")}, [200, 400])


def test_prediction_evaluates_offset_on_newdata(assert_means):
    post = make_constant_posterior("y ~ 1 + offset(log(t))", {"y": [1, 2], "t": [1, 3]}, b_Intercept=0.0, sigma=1.0)
    assert_means(post, {"t": [10, 100]}, [2.302585, 4.605170])


def test_prediction_matches_numeric_group_ids_by_label(assert_means, method):
    effects = {f"r_g[{level},Intercept]": float(level) for level in (2, 10, 300)}
    data = {"y": np.arange(6), "g": [10, 2, 300] * 2}
    post = make_constant_posterior("y ~ (1 | g)", data, b_Intercept=0.0, sd_g__Intercept=1e-9, sigma=1.0, **effects)
    assert_means(post, {"g": [300, 2]}, [300, 2])
    assert_means(post, {"g": [7, 7, 8, 10]}, [0, 0, 0, 10], allow_new_levels=True)
    with pytest.raises(fs.FrmstanError, match=r"not fitted to: '7', '8'.*allow_new_levels"):
        method(post, {"y": 1, "g": [7, 7, 8, 10]})


def test_prediction_distinguishes_interaction_levels_with_same_joined_label(assert_means):
    model = fs.Model("y ~ (1 | a:b)", {"y": [1, 2], "a": ["p_q", "p"], "b": ["r", "q_r"]})
    (effects,) = (variable.labels for variable in model.ir.variables if variable.class_ == "r")
    draws = {"b_Intercept": 0.0, "sd_a:b__Intercept": 1.0, "sigma": 1.0, effects[0]: 1.0, effects[1]: 2.0}
    post = model.from_draws(pd.DataFrame(draws, range(50)))
    fitted = post.posterior_epred()[0]
    assert sorted(fitted) == [1, 2]
    assert_means(post, {"a": ["p", "p_q"], "b": ["q_r", "r"]}, fitted[::-1])


def test_prediction_at_zero_equals_reported_intercept(assert_means):
    post = make_constant_posterior("y ~ x", {"y": [1, 2, 4], "x": [10, 20, 30]}, b_Intercept=3.0, b_x=2.0, sigma=1.0)
    assert_means(post, {"x": [0]}, [3])
