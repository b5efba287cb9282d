"""A kind of term that is defined outside the package: `hinge(x)`, a slope above the training median of x."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.ir.model import GenericTerm
from frmstan.ir.parameter_class import ParameterClass, SummarySection
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.registry import get_term_kinds, register_term_kind, unregister_term_kind
from frmstan.terms.term_kind import TermKind, find_term_calls

SIGMA, PRIOR_SD = 20.0, 0.5
AGE = np.linspace(20, 80, 41)
HINGE_COLUMN = np.maximum(AGE - 50, 0)
DATA = pd.DataFrame({"age": AGE, "y": 1.5 * HINGE_COLUMN + np.random.default_rng(1).normal(0, SIGMA, 41)})
NEW_DATA = pd.DataFrame({"age": [30.0, 70.0, 90.0]})


def get_hinge_arguments(terms):
    return [call.bind_arguments("x", required=1)["x"] for call in find_term_calls(terms, "hinge")]


def encode_hinge(node, frame):
    knot = frame.transform_state.get_or_fit(
        f"hinge knot:{node}", lambda: float(np.median(frame.training_frame.evaluate_numeric(node)))
    )
    return np.maximum(frame.evaluate_numeric(node) - knot, 0)


def build_hinges(predictor_builders, builder):
    for predictor_builder in predictor_builders:
        for node in get_hinge_arguments(predictor_builder.formula_terms):
            section = f"hinge({node})"
            values = builder.make_row_data(
                predictor_builder.format_name("excess", str(node)), partial(encode_hinge, node), section=section
            )
            default_prior = DefaultPrior(parse_prior(f"normal(0, {PRIOR_SD})"))
            slope = predictor_builder.add_scalar("hinge", default_prior, section, str(node))
            predictor_builder.terms.append(GenericTerm(slope * values))


HINGE = TermKind(
    order=25,
    function_names=("hinge",),
    parameter_classes=(ParameterClass("hinge", 15, SummarySection(55, "Hinge Slopes", True), "coefficient"),),
    get_data_expressions=get_hinge_arguments,
    build=build_hinges,
)


@pytest.fixture
def hinge():
    register_term_kind(HINGE)
    yield
    unregister_term_kind(HINGE)


def test_external_term_program_and_prior_table_have_its_class(hinge):
    model = fs.Model("y ~ hinge(age)", DATA)
    assert "real hinge_age;" in model.stancode()
    priors = model.prior_summary().set_index(["class", "coef"])["prior"]
    assert priors["hinge", ""] == priors["hinge", "age"] == "normal(0, 0.5)"
    assert [variable.labels[0] for variable in model.ir.variables] == ["b_Intercept", "hinge_age", "sigma", "Intercept"]
    overridden = fs.Model("y ~ hinge(age)", DATA, prior=fs.set_prior("cauchy(0, 3)", "hinge", coef="age"))
    assert "cauchy" in overridden.stancode()


def test_external_term_posterior_matches_closed_form_and_survives_save(hinge, tmp_path):
    posterior = fs.Model(fs.bf("y ~ 0 + hinge(age)", f"sigma = {SIGMA}"), DATA).sample(chains=2, cores=1, seed=1)
    slopes = posterior.as_draws()["hinge_age"].to_numpy()
    precision = HINGE_COLUMN @ HINGE_COLUMN / SIGMA**2 + PRIOR_SD**-2
    expected_mean, expected_sd = HINGE_COLUMN @ DATA["y"] / SIGMA**2 / precision, precision**-0.5
    assert slopes.mean() == pytest.approx(expected_mean, abs=0.15 * expected_sd)
    assert slopes.std() == pytest.approx(expected_sd, rel=0.1)

    expected_predictions = np.outer(slopes, [0, 20, 40])  # above the training median, not that of the new rows
    np.testing.assert_allclose(posterior.posterior_epred(NEW_DATA), expected_predictions)
    posterior.save(tmp_path / "hinge.fit")
    loaded = fs.load(tmp_path / "hinge.fit")
    assert dict(loaded.model.frame.transform_state.items())["hinge knot:age"] == 50
    np.testing.assert_allclose(loaded.posterior_epred(NEW_DATA), expected_predictions)


def test_external_term_summary_has_its_section_in_order(hinge):
    labels = ["b_Intercept", "hinge_age", "sigma"]
    draws = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (1000, 3)), columns=labels)
    text = str(fs.Model("y ~ hinge(age)", DATA).from_draws(draws).summary())
    assert text.index("Regression Coefficients") < text.index("Hinge Slopes") < text.index("Further Distributional")
    assert text[text.index("Hinge Slopes") :].splitlines()[2].split()[0] == "age"


def test_external_term_with_horseshoe_matches_builtin_coefficient(hinge):
    external = fs.Model("y ~ hinge(age)", DATA, prior=fs.set_prior("horseshoe()", "hinge"))
    builtin = fs.Model("y ~ age", DATA, prior=fs.set_prior("horseshoe()", "b"))
    external_labels, builtin_labels = (
        [variable.labels[0] for variable in model.ir.variables] for model in (external, builtin)
    )
    assert "sdhinge_age" in external_labels
    assert external_labels == [label.replace("b_age", "hinge_age") for label in builtin_labels]


@pytest.mark.parametrize(
    ("formula", "function"),
    [("y ~ (hinge(age) | age)", "hinge"), ("hinge(y) ~ age", "hinge"), ("y ~ (1 | s(age))", "s")],
)
def test_term_function_inside_data_expression_raises(hinge, formula, function):
    with pytest.raises(fs.FrmstanError, match=rf"{function}\(\) is not allowed here"):
        fs.Model(formula, DATA)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"function_names": ("gp",)}, r"gp\(\) is already defined"),
        ({"function_names": ("log",)}, r"log\(\) is already defined"),
        ({"parameter_classes": (ParameterClass("sds"),)}, "'sds' is already declared"),
        ({"parameter_classes": (ParameterClass("my_slope"),)}, "not alphanumeric"),
    ],
)
def test_register_term_kind_with_conflicting_name_raises(changes, message):
    with pytest.raises(fs.FrmstanError, match=message):
        register_term_kind(replace(HINGE, **changes))


def test_unregister_term_kind_restores_builtin_kinds():
    builtin_kinds = get_term_kinds()
    register_term_kind(HINGE)
    unregister_term_kind(HINGE)
    assert get_term_kinds() == builtin_kinds
    with pytest.raises(fs.FrmstanError, match=r"no function hinge\(\)"):
        fs.Model("y ~ hinge(age)", DATA)


def test_external_term_mle_matches_least_squares(hinge):
    fit = fs.Model("y ~ hinge(age)", DATA).mle()
    expected_line = np.polyfit(HINGE_COLUMN, DATA["y"], 1)
    residual_variance = np.var(DATA["y"] - np.polyval(expected_line, HINGE_COLUMN))
    assert fit.loglik == pytest.approx(-len(DATA) / 2 * (np.log(2 * np.pi * residual_variance) + 1))
    assert "Hinge Slopes" in str(fit.summary())


def test_two_likelihood_transforms_on_one_response_raise():
    kind = replace(HINGE, transform_likelihood=lambda *_: lambda response: (response, response.likelihood))
    register_term_kind(kind)
    try:
        with pytest.raises(fs.FrmstanError, match="2 terms replace the likelihood"):
            fs.Model("y ~ hinge(age) + ar()", DATA)
    finally:
        unregister_term_kind(kind)
