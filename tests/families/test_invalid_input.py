"""Errors for invalid responses, addition terms and family options."""

import pytest
from families.examples import make_response_table

import frmstan as fs


@pytest.mark.parametrize(
    ("formula", "family", "y", "message"),
    [
        ("y ~ 1", "binomial", [0, 0, 0], r"needs trials\(\)"),
        ("y ~ 1", "bernoulli", ["a", "a", "a"], "needs 2 labels"),
        ("y ~ 1", "Gamma", [1, 0, 2], "'y' is 0 in .*2.*'hurdle_gamma'"),
        ("y ~ 1", "Beta", [0.5, 0, 1], "zero_one_inflated_beta"),
        ("y ~ 1", "poisson", [1.5, 2, 3], "integers.*'lognormal'"),
        ("y ~ 1", "gaussian", ["a", "b", "c"], "categorical family"),
        ("y ~ 1", "categorical", [1, 2.5, 3], r"'y' is 2.5 in .*2.*factor\(y\).*'gaussian'"),
        ("y ~ 1", "categorical", range(101), "from 2 to 100 categories"),
        ("y ~ 1", "cumulative", ["low", "mid", "high"], "needs an order"),
        ("y ~ 1", "cumulative", [0, 1, 2], r"ordered\(y\)"),
        ("y ~ 1", "cumulative", [1, 1, 1], "from 2 to"),
        ("y ~ 0 + x", "cumulative", [1, 2, 3], "thresholds are its intercepts"),
        ("y ~ x + cs(x)", "sratio", [1, 2, 3], "common effect"),
        ("y ~ cs(x)", "poisson", [1, 2, 3], "ordinal family"),
        ("y | thres(1) ~ 1", "acat", [1, 2, 3], "highest category is 2"),
        ("y | thres(y) ~ 1", "acat", [1, 2, 3], "same in all rows"),
        ("y ~ 1", "categorical(refcat = 'd')", ["a", "b", "c"], "refcat is 'd'"),
        ("y ~ 1", "cumulative(threshold = 'equal')", [1, 2, 3], "no threshold 'equal'"),
        ("y ~ 1", "dirichlet", [0.1, 0.2, 0.3], "cbind"),
        ("cbind(y, z = y) ~ 1", "dirichlet", [0.5, 0.2, 0.3], "must sum to 1 in .*2"),
        ("cbind(y, n) | trials(n) ~ 1", "multinomial", [1, 2, 3], "must sum to 12"),
        ("cbind(y, n) ~ 1", "binomial", [1, 2, 3], r"successes \| trials"),
        ("y | trials(2) ~ 1", "binomial", [1, 2, 3], "more successes than trials"),
        ("y | se(n) ~ 1", "poisson", [1, 2, 3], r"does not support se\(\)"),
        ("y | se(n) ~ 1; sigma ~ x", "gaussian", [1, 2, 3], "sigma = TRUE"),
        ("y | se(y - 1) ~ 1", "gaussian", [1, 2, 3], "Standard errors must be numbers above 0"),
        ("y | weights(x) ~ 1", "gaussian", [1, 2, 3], "Weights must be numbers from 0"),
        ("y | rate(y - 1) ~ 1", "poisson", [1, 2, 3], "Exposures must be numbers above 0"),
        ("y | cens(y) ~ 1", "gaussian", [1, 2, 1], "2 means interval censoring"),
        ("y | cens(y) ~ 1", "gaussian", [1, 0, 3], "Censoring codes"),
        ("y | cens('dead') ~ 1", "gaussian", [1, 0, 3], "'left', 'none', 'right', 'interval'"),
        ("y | cens(2, y) ~ 1", "gaussian", [1, 0, 3], "must end above"),
        ("y | trunc(lb = 2) ~ 1", "gaussian", [1, 2, 3], "from 2 to inf, but 'y' is 1"),
        ("y | trunc(lb = 3, ub = 1) ~ 1", "gaussian", [1, 2, 3], "lb must be below ub"),
        ("y | trunc() ~ 1", "gaussian", [1, 2, 3], "needs the argument lb or ub"),
        ("y ~ 1", "wiener", [1, 2, 3], r"needs dec\(\)"),
        ("y | dec(y) ~ 1", "wiener", [1, 2, 3], "Decisions must be"),
        ("y ~ 1", "hurdle_categorical", [1, 2, 3], "no family"),
        ("y ~ 1", "t", [1, 2, 3], "Did you mean .student."),
    ],
)
def test_model_with_invalid_response_or_family_raises(formula, family, y, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model(formula, make_response_table(y), family)
