"""`Model.update`, in which `.` has the same meaning as in R."""

import pytest
from support.prediction_cases import get_training_data

import frmstan as fs


@pytest.mark.parametrize(
    ("original", "change", "expected"),
    [
        ("y ~ x + (1 | g)", ". ~ . + z", "y ~ x + (1 | g) + z"),
        ("y ~ x + (1 | g)", "~ . - (1 | g) + (x | g)", "y ~ x + (x | g)"),
        ("y ~ x", "~ . - x", "y ~ 1"),
        ("y ~ x", "~ . - 1", "y ~ x - 1"),
        ("y ~ x * z", "~ . - x:z", "y ~ x * z - x:z"),
        ("y ~ x * z + x", "~ . - x", "y ~ x * z + x - x"),
        ("y ~ x + z", "~ . * f", "y ~ (x + z) * f"),
        ("size | weights(n) ~ x; sigma ~ z", "log(.) ~ .", "log(size) | weights(n) ~ x; sigma ~ z"),
        ("size | weights(n) ~ x", ". | weights(z) ~ f", "size | weights(z) ~ f"),
        ("size | weights(n) ~ x", "y ~ .", "y ~ x"),
        ("y ~ x; sigma ~ z", ". ~ .; sigma ~ . + x", "y ~ x; sigma ~ z + x"),
        ("y ~ x; sigma ~ z", ". ~ .; sigma = 1", "y ~ x; sigma = 1"),
        ("y ~ x; sigma = 1", ". ~ .; sigma ~ z", "y ~ x; sigma ~ z"),
        ("y ~ x; sigma ~ z", "y ~ f", "y ~ f"),
    ],
)
def test_update_replaces_dot_with_original_part(original, change, expected):
    updated = fs.Model(original, get_training_data()).update(formula=change, data=get_training_data())
    assert updated.formula.text == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"formula": ". ~ . + z"}, "pass data= too"),
        ({"formula": ". ~ . - (1 | g)"}, "no such term"),
        ({"formula": "y ~ f", "prior": "prior(normal(0, 1), coef = x)", "data": get_training_data()}, "no parameter"),
        ({"priors": "flat"}, "Did you mean 'prior'"),
        ({"chains": 2}, r"sample\(chains"),
    ],
)
def test_update_with_invalid_argument_raises(changes, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model("y ~ x + (x | g)", get_training_data()).update(**changes)


def test_update_removing_term_drops_its_prior():
    model = fs.Model("y ~ x + z", get_training_data(), prior=[fs.set_prior("normal(0, 1)", coef=name) for name in "xz"])
    with pytest.warns(fs.FrmstanWarning, match='Dropped .* coef = "x"'):
        updated = model.update(formula="~ . - x")
    assert list(updated.prior_summary().query("source == 'user'")["coef"]) == ["z"]
