"""Invalid smooths, Gaussian processes and special terms raise a FrmstanError that names the cause."""

import pytest
from support.term_data import build_term_model, make_random_draws, make_term_data

import frmstan as fs

MESSAGE_BY_TERM = {
    "s(x):z": "cannot be part of an interaction",
    "log(s(x))": "cannot be part of an interaction or of another expression",
    "gp(x):mo(o)": "cannot be part of an interaction",
    "(s(x) | g)": r"s\(\)",
    "te(x, z)": r"Use t2\(\)",
    "s()": "takes 1 to 6 variables",
    "s(x, x)": "given twice",
    "s(f)": "Numbers are needed",
    "s(k)": "only 4 distinct values of 'k'. Set k = 4",
    "s(x, I(0 * z))": "the same in every row",
    "s(x, k = 2)": "integer from 3",
    "s(x, k = n)": "Replace 'n' with its value",
    "s(x, k = c(3, 4))": "k takes one value",
    "s(x, kk = 4)": "no argument 'kk'",
    "s(x, bs = cr)": "must be a quoted string",
    "s(x, bs = 'fs')": "basis 'fs' is not supported",
    "s(g, bs = 're')": r"Write \(1 \| g\)",
    "s(x, z, bs = 'cr')": "for one variable",
    "s(x, z, m = 1)": "integer from 2",
    "s(x, fx = TRUE)": "'fx' of s.. is not supported",
    "s(x, id = 1)": "'id' of s.. is not supported",
    "t2(x, z, full = TRUE)": "'full' of t2.. is not supported",
    "t2(x, z, d = c(1, 2))": "d must add up",
    "t2(x, z, w, k = 40)": "limits are",
    "s(x, by = z > 0)": r"Write factor\(z > 0\)",
    "s(x) + s(x, bs = 'cr')": "would both be called",
    "mo(f)": "no unambiguous one",
    "mo(factor(k))": "unordered labels",
    "mo(x)": "needs integers",
    "mo(0 * k)": "has 0 in the rows used",
    "mo(10000 * k)": "takes 1 to 1,000 steps",
    "mo(o, id = 1) + mo(k, id = 1)": "already has 3 steps",
    "(mo(o) | g)": "Add it as a population-level term too",
    "I(mo(o) * x)": "cannot contain another column",
    "mo(mo(o))": r"mo\(\)",
    "me(x)": "needs the argument 'sdx'",
    "me(x, w)": "must be positive",
    "me(x, sx) + me(x, 2):z": "different sdx or gr",
    "me(x, 1, gr = g)": "one value for each group",
    "gp(x, cov = 'matern')": "Did you mean 'matern",
    "gp(x, c = 0.4, k = 3)": "boundary inside the data",
    "gp(x, c = 0, k = 3)": "positive",
    "gp(x, c = c(1, 2), k = 3)": "one for each variable",
    "gp(x, z, k = 500)": "integer from 1 to 141",
    "gp(x, iso = 2)": "TRUE or FALSE",
    "gp(k, by = factor(k))": "at least two distinct values",
}


@pytest.mark.parametrize("rhs", MESSAGE_BY_TERM)
def test_model_with_invalid_term_raises(rhs):
    with pytest.raises(fs.FrmstanError, match=MESSAGE_BY_TERM[rhs]):
        build_term_model(rhs)


@pytest.mark.parametrize(
    ("knots", "message"),
    [
        ([1, 2], "must be a dict"),
        ({"x": ["a"]}, "must be a dict"),
        ({"x": [1, 2]}, "needs 4 distinct values"),
        ({"xx": [1, 2]}, "in no smooth of the model. Did you mean 'x'"),
    ],
)
def test_smooth_with_invalid_knots_raises(knots, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_term_model("s(x, bs = 'cr', k = 4)", knots=knots)


def test_exact_gp_with_too_many_points_raises():
    with pytest.raises(fs.FrmstanError, match="Set k to use an approximation"):
        build_term_model("gp(x)", make_term_data(6000))


@pytest.mark.parametrize(
    ("rhs", "newdata", "message"),
    [
        ("mo(k)", {"k": [8]}, "defined only from 2 to 7"),
        ("mo(k)", {"k": [2.5]}, "needs integers"),
        ("mo(o)", {"o": ["best"]}, "not fitted to"),
        ("s(x, by = f, k = 4)", {"x": [1.0], "f": ["e"]}, "not fitted to"),
        ("me(x, sx)", {"x": [1.0]}, "no column 'sx'"),
    ],
)
def test_posterior_epred_with_invalid_newdata_raises(rhs, newdata, message):
    model = build_term_model(rhs)
    with pytest.raises(fs.FrmstanError, match=message):
        model.from_draws(make_random_draws(model)).posterior_epred(newdata)
