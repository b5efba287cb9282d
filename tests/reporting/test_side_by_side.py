"""`compare_parameters` aligns the rows of several fits, and formats their own estimates."""

import pytest
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")  # the synthetic chains are short


@pytest.fixture(scope="module")
def fits():
    data = fs.load_dataset("epilepsy").eval("scaled = zBase * 1000")
    posterior = make_synthetic_posterior(fs.Model("count ~ zAge + (1 | patient)", data, "negbinomial"))
    return {"bayes": posterior, "ml": fs.Model("count ~ scaled + zAge", data, "poisson").mle()}


def test_compare_parameters_aligns_rows_of_both_kinds_of_fit(fits):
    table = fs.compare_parameters(fits, prob=0.9)
    parameters = ["Intercept", "zAge", "scaled", "patient: sd(Intercept)", "shape"]
    assert list(table.index) == [*parameters, "Observations", "patient: levels", "Log likelihood", "AIC", "BIC"]
    draws = fits["bayes"].as_draws("shape")["shape"]
    assert table.loc["shape", "bayes"] == "{:.2f} [{:.2f}, {:.2f}]".format(draws.mean(), *draws.quantile([0.05, 0.95]))
    lower, upper, estimate = fits["ml"].confint("b_scaled", 0.9).iloc[0]
    assert table.loc["scaled"].tolist() == ["", f"{estimate:.6f} [{lower:.6f}, {upper:.6f}]"]
    assert table.loc["Observations"].tolist() == ["236", "236"]


def test_compare_parameters_ratios_replace_coefficients(fits):
    table = fs.compare_parameters(**fits, ratios=True, digits=3)
    assert list(table.index[:3]) == ["zAge (rate ratio)", "scaled (rate ratio)", "patient: sd(Intercept)"]
    assert table.iloc[0, 0] == "{:.3f} [{:.3f}, {:.3f}]".format(*fits["bayes"].ratios().iloc[0, [2, 4, 5]])


def test_compare_parameters_other_type_raises(fits):
    with pytest.raises(fs.FrmstanError, match="is a Model"):
        fs.compare_parameters(fits["ml"], fits["ml"].model)
