"""A missing standard error leaves the others intact, in every table."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
RNG = np.random.default_rng(1)
DATA = pd.DataFrame({"f": np.tile(["a", "b", "c"], 80), "g": np.arange(240) // 24, "x": RNG.normal(size=240)})
DATA["y"] = RNG.poisson(np.exp(1 + 0.3 * DATA.x + RNG.normal(0, 0.7, 10)[DATA.g])) * (DATA.f != "c")
DATA["z"] = DATA.x + RNG.normal(size=240)


def test_tables_under_separation_equal_those_without_separated_level():
    reduced_data = DATA[DATA.f != "c"]
    fit, expected = (fs.Model("y ~ x + f + (1 | g)", data, "poisson").mle() for data in (DATA, reduced_data))
    assert fit.convergence.separation == ("b_fc",)
    for get_table in (
        lambda fit: fit.fixef(),
        lambda fit: fit.summary().table,
        lambda fit: fit.confint(),
        lambda fit: fit.confint(["b_x", "b_fb"], method="profile"),
        lambda fit: fit.vcov(full=True),
        lambda fit: fit.ranef()["g"],
        lambda fit: fit.coef()["g"],
        lambda fit: fit.fitted(reduced_data),
    ):
        table = get_table(expected)
        assert_allclose(get_table(fit).loc[table.index, table.columns], table, rtol=3e-3, atol=1e-4)
    assert np.isnan([fit.fixef().loc["fc", "Est.Error"], *fit.coef()["g"]["fc"]["Est.Error"]]).all()
    assert list(fit.fitted()["Est.Error"].isna()) == list(DATA.f == "c")
    assert list(fit.conditional_effects("f")["f"]["se__"].isna()) == [False, False, True]
    assert_allclose(fit.predict(seed=1)["Estimate"], fit.fitted()["Estimate"], rtol=0.1, atol=1e-3)


def test_fitted_with_separated_reference_level_keeps_errors_of_other_levels():
    data = {"y": np.repeat([0, 1, 0, 1, 0], [20, 12, 8, 6, 14]), "f": np.repeat(["a", "b", "c"], 20)}
    fit = fs.Model("y ~ f", data, "bernoulli").mle()
    errors = fit.fitted({"f": ["a", "b", "c"]}, scale="linear")["Est.Error"]
    assert fit.se.isna().all()
    assert_allclose(errors, np.sqrt([np.nan, 1 / 12 + 1 / 8, 1 / 6 + 1 / 14]), rtol=1e-3)


def test_tables_with_unidentified_variances_keep_errors_of_coefficients():
    fit, expected = fs.Model("z ~ x + (1 | row)", DATA.assign(row=range(240))).mle(), fs.Model("z ~ x", DATA).mle()
    assert not fit.convergence.positive_definite
    assert_allclose(fit.fixef(), expected.fixef(), rtol=1e-3)
    assert_allclose(fit.fitted(re_formula="~0"), expected.fitted(), rtol=1e-2, atol=1e-4)


def test_tables_with_unidentified_product_keep_error_of_other_coefficient():
    fit = fs.Model("z ~ a * b * x + c; a + b + c ~ 1; nl = TRUE", DATA).mle()
    expected = fs.Model("z ~ x", DATA).mle()
    assert not fit.convergence.positive_definite
    assert_allclose(fit.se, [np.nan, np.nan, expected.se["b_Intercept"], expected.se["sigma"]], rtol=1e-3)
    assert_allclose(fit.fitted()["Est.Error"], expected.fitted()["Est.Error"], rtol=1e-2)


@pytest.mark.parametrize(
    ("formula", "y", "family"),
    [
        ("y ~ x", 0.1 + 0.3 * DATA.x, "gaussian"),
        ("y ~ x", np.where(DATA.f == "c", DATA.z, DATA.x), "student"),
        ("y ~ f; sigma ~ f", np.where(DATA.f == "c", 2.5, DATA.z), "gaussian"),
        ("y ~ 1", np.where(DATA.f == "c", 40, DATA.z), "mixture(gaussian, gaussian)"),
    ],
)
def test_mle_with_unbounded_likelihood_is_not_converged(formula, y, family):
    with pytest.warns(fs.FrmstanWarning, match="did not converge"):
        assert not fs.Model(formula, DATA.assign(y=y), family).mle().convergence.converged
