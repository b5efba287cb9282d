"""Default priors. The expected values are those of brms 2.23.0."""

import numpy as np
import pytest
from support.term_data import build_term_model, format_prior_rows, make_term_data

import frmstan as fs
from frmstan.priors.default_scales import round_to_one_decimal

RESPONSE = [3.0, 10, 0, 47, 21, 150, 8]


def get_default_priors(formula, family=None, y=RESPONSE):
    rows = fs.Model(formula, {"y": y, "g": np.arange(len(y)) % 2, "t": np.arange(len(y)) / 4}, family).get_prior()
    default_rows = rows[rows.source == "default"]
    return dict(zip((default_rows["class"] + " " + default_rows.dpar).str.strip(), default_rows.prior, strict=True))


@pytest.mark.parametrize(
    ("x", "expected"),
    [(0.15, 0.1), (0.25, 0.2), (0.35, 0.3), (0.45, 0.4), (1.05, 1.0), (2.45, 2.5), (-0.35, -0.3), (1e16, 1e16)],
)
def test_round_to_one_decimal_matches_r(x, expected):
    assert round_to_one_decimal(x) == expected


@pytest.mark.parametrize(
    ("formula", "family", "expected"),
    [
        ("y ~ (1 | g)", None, {"Intercept": (10, 14.8), "sd": (0, 14.8), "sigma": (0, 14.8)}),
        ("y ~ (1 | g)", "gaussian(link = 'log')", {"Intercept": (2.3, 2.5), "sd": (0, 2.5), "sigma": (0, 14.8)}),
        ("y ~ 1; sigma ~ (1 | g)", None, {"Intercept": (10, 14.8), "Intercept sigma": (0, 2.5), "sd sigma": (0, 14.8)}),
        ("y ~ offset(t)", "poisson", {"Intercept": (1.55, 2.5)}),
        ("y ~ 1", "poisson(link = 'sqrt')", {"Intercept": (3.2, 2.5)}),
        ("I(y + 1) ~ 1", "lognormal", {"Intercept": (2.4, 2.5), "sigma": (0, 2.5)}),
        ("I(y - 9) ~ 1", "gaussian(link = 'log')", {"Intercept": (0, 2.5), "sigma": (0, 14.8)}),
        ("g ~ offset(t)", "bernoulli", {"Intercept": (0, 2.5)}),
    ],
)
def test_default_priors_use_response_on_link_scale(formula, family, expected):
    assert get_default_priors(formula, family) == {
        name: f"student_t(3, {location}, {scale})" for name, (location, scale) in expected.items()
    }


def test_default_prior_of_predicted_dpar_applies_to_its_intercept():
    assert get_default_priors("y ~ 1", "student")["nu"] == "gamma(2, 0.1)"
    assert get_default_priors("y ~ 1; nu ~ 1", "student")["Intercept nu"] == "normal(2.7, 0.8)"
    assert get_default_priors("y ~ 1; nu ~ 1", "student(link_nu = 'identity')")["Intercept nu"] == "gamma(2, 0.1)"
    assert get_default_priors("y ~ 1", "negbinomial")["shape"] == "inv_gamma(0.4, 0.3)"


def test_prior_table_has_one_row_per_prior_key():
    assert format_prior_rows(build_term_model("x + (x | g)", make_term_data().assign(y=np.arange(48) / 10))) == [
        "Intercept||||student_t(3, 2.3, 2.5)",
        "b|x|||",
        "b||||",
        "cor||g||",
        "cor||||lkj(1)",
        "sd|Intercept|g||",
        "sd|x|g||",
        "sd||g||",
        "sd||||student_t(3, 0, 2.5)",
        "sigma||||student_t(3, 0, 2.5)",
    ]


def test_get_prior_shows_route_and_omits_user_priors():
    model = build_term_model("x + (1 | g)", prior=fs.set_prior("normal(0, 1)"))
    sample_table, fit_table = model.get_prior(), model.get_prior("fit")
    assert list(sample_table) == ["prior", "class", "coef", "group", "resp", "dpar", "nlpar", "lb", "ub", "source"]
    assert repr(sample_table).startswith('route = "sample"') and repr(fit_table).startswith('route = "fit"')
    assert set(fit_table.prior) == {"(flat)"} and fit_table["class"].equals(sample_table["class"])
    assert "normal(0, 1)" not in set(sample_table.prior)
    inherited = sample_table.query("`class` == 'sd' and coef == 'Intercept'").iloc[0]
    assert (inherited.prior, inherited.lb, inherited.source) == ("student_t(3, 0, 2.5)", "0", "(vectorized)")
    with pytest.raises(fs.FrmstanError, match="route must be"):
        model.get_prior("mle")


def test_rescaled_response_changes_default_priors_but_not_program():
    original, rescaled = (
        build_term_model("x", make_term_data().assign(y=lambda rows, k=k: k * rows.y), rewrite=False) for k in (1, 100)
    )
    assert original.stancode() == rescaled.stancode()
    assert original.standata()["prior_scale"] == 2.5 < rescaled.standata()["prior_scale"]


def test_explain_and_progress_output_list_default_and_flat_priors(capsys):
    model = build_term_model("x + z + gp(w, k = 3)", prior=fs.set_prior("normal(0, 1)", coef="x"))
    text = model.explain()
    assert 'the defaults of brms 2.23 (prior="flat" opts out)' in text
    assert "b ('z'): flat" in text and "sigma: student_t(3, 0, 2.5), above 0" in text
    assert "with the predictors at their means" in text and "lscale of gpw: inv_gamma(" in text
    assert 'class = "b", coef = "x": normal(0, 1), set by the user' in text
    for progress in (True, False):
        build_term_model("x").sample(chains=2, seed=1, progress=progress)
        assert ("b ('x'): flat" in capsys.readouterr().err) == progress
