"""Model weights and model averaging."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from support.prediction_cases import get_case_posterior, get_training_data, make_newdata, make_posterior

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.fixture(scope="module")
def fits():
    return {name: make_posterior(f"y ~ {name}") for name in ("x", "z", "f")}


@pytest.mark.parametrize(
    ("arguments", "expected", "tolerance"),
    [
        ({}, [0, 0, 1], 2e-3),
        ({"method": "pseudobma", "BB": False}, [0.1112926, 0.3836770, 0.5050303], 1e-6),
        ({"method": "pseudobma", "BB_n": 50_000}, [0.1400, 0.3807, 0.4793], 0.006),
        ({"method": "pseudobma", "BB_n": 50_000, "alpha": 5}, [0.1178, 0.3830, 0.4991], 0.006),
    ],
)
def test_loo_model_weights_match_r(fits, arguments, expected, tolerance):
    """The expected values are those of R's loo 2.9.0 for the same pointwise elpd, with 200,000 replicates."""
    assert_allclose(fs.loo_model_weights(fits, seed=1, **arguments), expected, atol=tolerance)


def test_model_weights_by_criterion_are_proportional_to_exp_elpd(fits):
    for criterion in ("loo", "waic"):
        results = {name: getattr(fit, criterion)() for name, fit in fits.items()}
        expected = softmax([result.elpd for result in results.values()])
        assert_allclose(fs.model_weights(fits, weights=criterion), expected)
        assert_allclose(fs.model_weights(results, weights="pseudobma", BB=False), expected)
    assert fs.model_weights(fits, weights="pseudobma", seed=2).equals(
        fs.loo_model_weights(fits, method="pseudobma", seed=2)
    )


def test_model_weights_by_kfold_and_bma_match_closed_forms():
    y = np.array([0.3, 1.4, 0.9, -0.2])
    fits = [
        fs.Model("y ~ 1; sigma = 1", {"y": y}, prior=fs.set_prior(f"normal(0, {sd})", "Intercept")).sample(
            chains=2, seed=1, cores=1, progress=False
        )
        for sd in (0.5, 3)
    ]
    covariances = [sd**2 + np.eye(4) for sd in (0.5, 3)]
    precisions = np.linalg.inv(covariances)
    log_marginals = 0.5 * (np.linalg.slogdet(precisions)[1] - precisions @ y @ y)
    assert_allclose(fs.model_weights(*fits, weights="bma", seed=1), softmax(log_marginals), atol=0.01)
    diagonals = precisions.diagonal(axis1=1, axis2=2)
    elpd = 0.5 * (np.log(diagonals) - (precisions @ y) ** 2 / diagonals).sum(axis=1)
    assert_allclose(fs.model_weights(*fits, weights="kfold", seed=1), softmax(elpd), atol=0.02)


@pytest.mark.parametrize(
    ("name", "other", "options"),
    [
        ("varying slopes", ("y ~ z", "student"), {"newdata": make_newdata(), "re_formula": "~0"}),
        ("ordinal", ("rating ~ z", "sratio"), {}),
        ("zero-inflated", ("count ~ x", "negbinomial"), {}),
        ("two responses", ("bf(y ~ z) + bf(size ~ 1) + set_rescor(FALSE)",), {}),
    ],
)
def test_pp_average_concatenates_draws_of_each_fit(name, other, options):
    first, second = get_case_posterior(name), make_posterior(*other)
    arguments = {"weights": [1, 2], "method": "posterior_epred", "ndraws": 500, **options}
    expected = np.concatenate(
        [first.posterior_epred(ndraws=167, **options), second.posterior_epred(ndraws=333, **options)]
    )
    assert_allclose(fs.pp_average(first, second, summary=False, **arguments), expected)
    table = fs.pp_average(first, second, **arguments)
    assert_allclose(table, fs.posterior_summary(expected))
    assert table.index.equals(first.fitted(**options).index)
    assert table.attrs["ndraws"] == {"model1": 167, "model2": 333}


def test_pp_average_over_several_chunks_has_moments_of_mixture(fits):
    newdata = pd.concat([get_training_data()] * 20, ignore_index=True)
    weights = pd.Series({"f": 0.5, "x": 0.5, "z": 0.0})
    draws = fs.pp_average(fits, weights=weights, newdata=newdata, summary=False, seed=1)
    assert_array_equal(draws, fs.pp_average(fits, weights=weights, newdata=newdata, summary=False, seed=1))
    for name, part in zip("xf", np.split(draws, 2), strict=True):
        means, sigma = fits[name].posterior_epred(newdata, ndraws=251), fits[name].as_matrix("sigma")[::2]
        standardized = (part - means) / sigma
        assert_allclose([standardized.mean(), standardized.std()], [0, 1], atol=0.01)


def test_pp_average_by_default_uses_stacking_weights_and_category_proportions():
    fits = {"a": get_case_posterior("ordinal"), "b": make_posterior("rating ~ z", "sratio")}
    table = fs.pp_average(**fits, seed=1)
    assert table.attrs["weights"] == pytest.approx(fs.model_weights(fits).to_dict())
    assert list(table.columns) == list(fits["a"].predict().columns)
    assert_allclose(table.sum(axis=1), 1)


def test_posterior_average_selects_common_variables_or_fills_missing_ones(fits):
    first, second = fits["x"], fits["z"]
    assert list(fs.posterior_average(first, second)) == ["b_Intercept", "sigma", "Intercept", "lprior"]
    draws = fs.posterior_average(first, second, variable=["b_z", "sigma"], weights=[1, 1], missing={"b_z": 0})
    expected = pd.concat([first.as_draws().assign(b_z=0)[::2], second.as_draws()[::2]])[["b_z", "sigma"]]
    assert_array_equal(draws, expected)
    assert draws.attrs == {"weights": {"model1": 0.5, "model2": 0.5}, "ndraws": {"model1": 251, "model2": 251}}
    filled = fs.posterior_average(fits, variable="^b_[xz]", regex=True, weights=[1, 0, 1], missing=np.nan)
    assert filled.count().to_dict() == {"b_x": 251, "b_z": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fits: fs.model_weights(fits, weights="equal"), "weights must be one of"),
        (lambda fits: fs.model_weights(fits, method="pseudobma"), "Use weights"),
        (lambda fits: fs.model_weights(fits, weights="loo", criterion="waic"), "cannot be combined"),
        (lambda fits: fs.model_weights(fits["x"].loo(), fits["z"].loo(), weights="bma"), "needs posteriors"),
        (lambda fits: fs.loo_model_weights(fits, alpha=0), "positive number"),
        (lambda fits: fs.pp_average(fits["x"]), r"pp_average\(\) needs at least two"),
        (lambda fits: fs.pp_average(fits, weights=[1, -1, 1]), "3 non-negative numbers"),
        (lambda fits: fs.pp_average(fits, weights={"a": 1}), "Use the same names"),
        (lambda fits: fs.pp_average(fits, weights=[1, 0, 0], ndraws=600), "needs 600 draws from 'x'"),
        (lambda fits: fs.pp_average(fits, draw_ids=[1]), "no argument 'draw_ids'"),
        (lambda fits: fs.pp_average(fits, make_posterior("size ~ x"), weights=[1] * 4), "responses differ"),
        (lambda fits: fs.pp_average(fits, make_posterior("size ~ x"), newdata=make_newdata()), "differ in responses"),
        (lambda fits: fs.pp_average(fits, make_posterior("y ~ x", "student"), dpar="sigma"), "differ in families"),
        (lambda fits: fs.posterior_average(fits, variable="b_x"), "lack 'b_x'"),
        (lambda fits: fs.posterior_average(fits, variable="b_w", missing=0), "No variable is called"),
    ],
)
def test_weights_and_averages_with_invalid_arguments_raise(fits, call, message):
    with pytest.raises(fs.FrmstanError, match=message):
        call(fits)
