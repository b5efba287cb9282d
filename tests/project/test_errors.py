"""Callers distinguish errors by type, so that rewording a message changes no behavior."""

import pytest

import frmstan as fs
from frmstan.errors import MissingColumnError, find_closest_name

DATA = {"y": [0.3, 1.2, -0.4, 2.0], "x": [1.0, 2.0, 3.0, 5.0]}


@pytest.mark.parametrize(
    ("name", "valid_names", "expected"),
    [("dayz", ["Days", "Subject"], "Days"), ("weight", ["Days", "Subject"], None), ("x", [], None)],
)
def test_find_closest_name_returns_similar_name_or_none(name, valid_names, expected):
    assert find_closest_name(name, valid_names) == expected


@pytest.mark.parametrize("term", ["z", "log(z)", "(1 | z)", "s(z)", "Intercept"])
def test_update_formula_with_unused_column_raises_missing_column_error(term):
    model = fs.Model("y ~ x", DATA)
    with pytest.raises(MissingColumnError, match="pass data="):
        model.update(formula=f". ~ . + {term}")
    with pytest.raises(MissingColumnError, match=r"^The data has no column"):
        model.update(formula=f". ~ . + {term}", data=DATA)
