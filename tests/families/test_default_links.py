"""The default link for each syntax that names a family, as in brms 2.23."""

import pytest

import frmstan as fs
from frmstan.families.registry import get_families, to_family

DATA = {"y": [1.0, 2.0, 4.0], "z": [3.0, 1.0, 2.0]}


def get_link(formula, family=None):
    links = fs.Model(formula, DATA, family).ir.responses[0].links
    return links.get("mu") or links["mu1"]


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("bf(y ~ 1) + Gamma", None),
        ("bf(y ~ 1) + Gamma()", None),
        ("bf(y ~ 1) + stats::Gamma", None),
        ("bf(y ~ 1, family = Gamma)", None),
        ("bf(y ~ 1) + bf(z ~ 1) + Gamma", None),
        ("bf(y ~ 1) + mixture(Gamma, weibull)", None),
        ("y ~ 1", "mixture(Gamma, weibull)"),
        ("y ~ 1", "mixture(stats::Gamma, nmix = 2)"),
    ],
)
def test_gamma_as_r_function_has_inverse_link(formula, family):
    with pytest.warns(fs.FrmstanWarning, match="has the inverse link"):
        assert get_link(formula, family) == "inverse"


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ 1", "Gamma"),
        ("y ~ 1", fs.families.Gamma),
        ("y ~ 1", "mixture('Gamma', weibull)"),
        ("y ~ 1", fs.families.mixture("Gamma", "weibull")),
        ("bf(y ~ 1, family = 'Gamma')", None),
        ("bf(y ~ 1) + brmsfamily('Gamma')", None),
        ("bf(y ~ 1) + hurdle_gamma", None),
        ((fs.bf("y ~ 1", family="Gamma") + fs.bf("z ~ 1")).text, None),
    ],
)
def test_gamma_as_string_has_log_link(formula, family):
    assert get_link(formula, family) == "log"


def test_family_other_than_gamma_has_same_link_quoted_or_unquoted():
    for name in get_families().keys() - {"Gamma"}:
        unquoted, quoted = (fs.bf(f"bf(y ~ 1, family = {text})").family for text in (name, repr(name)))
        assert to_family(unquoted).text == to_family(quoted).text
