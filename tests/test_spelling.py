"""Errors suggest a name only where it is very likely right, and state the equivalents of R's names."""

import re
import traceback

import pytest

import frmstan as fs
from frmstan.api.equivalent_names import FUNCTION_EQUIVALENTS, METHOD_EQUIVALENTS
from frmstan.api.ml_fit import MLFit
from frmstan.spelling import find_similar_names

DATA = {"y": [0.3, 1.2, -0.4, 2.0], "dose": [1.0, 2.0, 3.0, 5.0], "site": list("aabb")}
COLUMNS = ["age", "height", "x", "x1", "x2", "treatment", "body_mass", "Subject", "sex", "time_since_onset", "week10"]


def parse_cases(text):
    """Return a (name, suggestion) pair for each "name=suggestion" in `text`. A bare name has no suggestion."""
    return [case.partition("=")[::2] for case in text.split()]


def get_suggestion(call, error_type=fs.FrmstanError):
    """Return the name that the error of `call` suggests, including in Python's own hint, or an empty string."""
    with pytest.raises(error_type) as raised:
        call()
    match = re.search(r"(?:Did you mean:?|Use) '(.*?)'", "".join(traceback.format_exception_only(raised.value)))
    return match[1] if match else ""


@pytest.mark.parametrize(
    ("name", "expected"),
    parse_cases("""
        Age=age aeg=age hieght=height treat=treatment tretment=treatment body.mass=body_mass mass_body=body_mass
        subjects=Subject subj=Subject wage weight x3 ax y se sec time week1 object bmi
    """),
)
def test_find_similar_names_matches_only_likely_column(name, expected):
    assert find_similar_names(name, COLUMNS) == expected.split()


@pytest.mark.parametrize(
    ("name", "expected"),
    parse_cases("""
        loglogis=loglogistic log_logistic=loglogistic llogis=loglogistic log_normal=lognormal gausian=gaussian
        negbin=negbinomial negative_binomial=negbinomial neg_binomial=negbinomial bernouli=bernoulli binom=binomial
        studentt=student ordinal=cumulative zip=zero_inflated_poisson zero_inflated_poison=zero_inflated_poisson
        vonmises=von_mises weibul=weibull logistic probit quasipoisson quasibinomial cauchy gengamma lognormal_poisson
        multinormal pareto
    """),
)
def test_unknown_family_suggests_only_likely_family(name, expected):
    assert get_suggestion(lambda: fs.Model("y ~ 1", DATA, name)) == expected
    assert get_suggestion(lambda: getattr(fs.families, name), AttributeError) == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    parse_cases("""
        pp_check.axes=ax pp_check.nsamples=ndraws pp_check.kind=type pp_check.log=log_scale pp_check.y pp_check.size
        conditional_effects.ax fitted.prob=probs fitted.re_form=re_formula fitted.type fitted.se summary.probs=prob
        summary.digits fixef.variable=pars hypothesis.test mcmc_plot.variables=variable
    """),
)
def test_unknown_argument_suggests_only_likely_argument(post, call, expected):
    method, argument = call.split(".")
    assert get_suggestion(lambda: getattr(post, method)(**{argument: 1})) == expected


@pytest.mark.parametrize("argument", ["iter", "tune", "iter_warmup"])
def test_sample_with_other_samplers_argument_does_not_advise_fixed_warmup(argument):
    with pytest.raises(fs.FrmstanError, match="automatic warm-up") as raised:
        fs.Model("y ~ 1", DATA).sample(**{argument: 2000})
    assert "warmup=" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "expected"),
    parse_cases(
        "ppcheck=pp_check sumary=summary conditional_effect=conditional_effects k_fold=kfold lsd mean plots=plot"
    ),
)
def test_unknown_method_suggests_only_likely_method(post, name, expected):
    assert get_suggestion(lambda: getattr(post, name), AttributeError) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_": "intercept"}, 'Did you mean class = "Intercept"?'),
        ({"class_": "dose"}, 'Did you mean class = "b", coef = "dose"?'),
        ({"class_": "sd", "group": "Site"}, 'Did you mean class = "sd", group = "site"?'),
        ({"class_": "sds"}, "Choose class from"),
        ({"class_": "shape"}, "Choose class from"),
        ({"coef": "age"}, "Choose coef from 'dose'."),
        ({"class_": "sd", "group": "patient"}, "Choose group from 'site'."),
    ],
)
def test_unmatched_prior_suggests_only_likely_key(arguments, message):
    with pytest.raises(fs.FrmstanError, match=re.escape(message)):
        fs.Model("y ~ dose + (1 | site)", DATA, prior=fs.set_prior("normal(0, 1)", **arguments))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("brm", ".sample()"),
        ("prior", "fs.set_prior("),
        ("lmer", ".mle()"),
        ("fixef", "fit.fixef()"),
        ("model", "'Model'"),
    ],
)
def test_r_function_raises_attribute_error_with_equivalent(name, message):
    with pytest.raises(AttributeError, match=re.escape(message)):
        getattr(fs, name)


def test_equivalents_name_only_existing_attributes():
    classes = {"Model": fs.Model, "Posterior": fs.Posterior, "MLFit": MLFit}
    for class_name, equivalents in METHOD_EQUIVALENTS.items():
        assert not [name for name in equivalents if hasattr(classes[class_name], name)]
        for call in equivalents.values():
            owner = fs if call.startswith("fs.") else classes[class_name]
            assert re.match(r"\w+", call.removeprefix("fs."))[0] in {*dir(owner), "model"}
    text = " ".join(FUNCTION_EQUIVALENTS.values())
    assert not set(FUNCTION_EQUIVALENTS) & set(fs.__all__) and set(re.findall(r"fs\.(\w+)", text)) <= set(fs.__all__)
    assert set(re.findall(r"fit\.(\w+)", text)) <= set(dir(fs.Posterior))
    assert set(re.findall(r"fs\.families\.(\w+)", text)) <= set(dir(fs.families))
