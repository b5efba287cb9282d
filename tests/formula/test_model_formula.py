"""Model formulas built with `bf`."""

import pickle

import pytest

from frmstan.errors import FrmstanError
from frmstan.formula.model_formula import bf
from frmstan.formula.parser import parse_expression


def test_bf_separates_response_additions_predictors_and_constants():
    formula = bf("log(y) | trials(n) + cens(c) ~ a * exp(b)", "a + b ~ 1 + (1|g)", "nu = 4", "shift = -0.25", nl=True)
    assert formula.response == parse_expression("log(y)")
    assert formula.additions == (parse_expression("trials(n)"), parse_expression("cens(c)"))
    assert formula.predictors == {
        "mu": parse_expression("a * exp(b)"),
        "a": parse_expression("1 + (1 | g)"),
        "b": parse_expression("1 + (1 | g)"),
    }
    assert formula.constants == {"nu": 4, "shift": -0.25}
    assert bf(formula.text) == pickle.loads(pickle.dumps(formula)) == formula


def test_bf_with_equivalent_syntax_gives_equal_formulas():
    formulas = [bf("y~x;sigma~z;"), bf("y ~ x", "sigma ~ z"), bf(bf("y ~\n x"), "sigma ~ z")]
    assert len(set(formulas)) == 1
    assert formulas[0].text == "y ~ x; sigma ~ z"


def test_formula_text_preserves_digits_quotes_and_flags():
    formula = bf("`a;b` ~ I(x * 0.12345678901234567) + I(f == ';\n')", center=False)
    assert "\n" not in formula.text
    assert bf(formula.text) == formula
    assert not bf(formula).is_centered


def test_addition_returns_new_formula_and_keeps_original():
    original = bf("y ~ x")
    assert bf(original + "poisson", "zi ~ 1").family == "poisson"
    assert original.family is None
    assert (original + bf("z ~ x")).formulas == (original, bf("z ~ x"))


@pytest.mark.parametrize("arguments", [{"formula": None}, {"formula": ["y ~ x"]}, {"formula": "y ~ x", "nl": "no"}])
def test_bf_with_invalid_argument_type_raises(arguments):
    with pytest.raises(FrmstanError):
        bf(**arguments)


@pytest.mark.parametrize(
    ("brms_text", "statement_text"),
    [
        ("bf(y ~ a * x, a ~ 1, nl = T, center = F)", "y ~ a * x; a ~ 1; nl = TRUE; center = FALSE"),
        ("bf(y ~ a * x, a ~ 1) + set_nl()", "y ~ a * x; a ~ 1; nl = TRUE"),
        ("bf(y ~ x, nl = TRUE) + set_nl(FALSE)", "y ~ x"),
        ("bf(y ~ x, quantile = 1 / 4)", "y ~ x; quantile = 0.25"),
    ],
)
def test_bf_with_brms_call_syntax_equals_statement_syntax(brms_text, statement_text):
    assert bf(brms_text) == bf(statement_text)
