"""Python syntax in formulas and `formulaic.Formula` objects, against formulaic's model matrices."""

import re

import formulaic
import numpy as np
import pandas as pd
import pytest
from support.data_frames import build_design, build_design_from_frame, build_training_frame

import frmstan as fs
from frmstan.formula.term_algebra import expand_terms

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.uniform(1, 5, 48),
        "x": RNG.uniform(0.1, 0.9, 48),
        "z": RNG.normal(size=48),
        "a b": RNG.uniform(1, 2, 48),
        "g": list("abcd") * 12,
        "h": list("uvw") * 16,
        "k": RNG.choice([2, 5, 10], 48),
        "flag": RNG.random(48) < 0.5,
        "rank": pd.Categorical(RNG.choice(["low", "mid", "high"], 48), ["low", "mid", "high"], ordered=True),
    }
)
CODINGS = [
    *("Treatment", "Treatment('b')", "Treatment(reference='d')", "Sum", "Sum()", "Helmert", "Poly", "Diff"),
    *("contr.sum", "contr.helmert", "contr.poly", "contr.diff", "contr.SAS", "contr.treatment(base='c')"),
    *("Helmert(reverse=False, scale=True)", "Diff(backward=False)", "Poly(scores=[1, 2, 4, 8])", "contrasts=Sum"),
    *("levels=['c', 'a', 'd', 'b']", "Sum, levels=['c', 'a', 'd', 'b']"),
]
UNARY_FUNCTIONS = "log log2 log10 log1p exp exp2 expm1 sqrt square abs sign floor ceil rint sin tanh arcsin arctanh"
PYTHON_TERMS = [
    *(f"C(g, {coding})" for coding in CODINGS),
    *(f"np.{function}(x)" for function in UNARY_FUNCTIONS.split()),
    *("C(k)", "C(k, Treatment(5))", "C(flag, Treatment(True))", "C(rank, Treatment)", "0 + C(g, Sum)", "x * C(g, Sum)"),
    *("center(x)", "standardize(x)", "standardize(x, ddof=1)", "standardize(x, center=False)", "scale(x, scale=False)"),
    *("standardize(x, rescale=False)", "Q('a b')", "np.log(Q('a b'))", "I(x**2)", "I(-x**2)", "np.sin(2 * np.pi * x)"),
    *("np.power(x, 3)", "np.maximum(x, z)", "np.clip(z, -1, 0.5)", "np.where(z > 0, x, 2)", "poly(x, 2, raw=True)"),
    *("scale(x, ddof=0)", "scale(x, center=False, ddof=2)"),
]


@pytest.mark.parametrize("rhs", PYTHON_TERMS)
def test_python_term_on_training_and_new_data_matches_formulaic(rhs):
    # The uncalled name `Treatment` is patsy syntax; formulaic requires a call.
    matrix = formulaic.model_matrix(rhs.replace("Treatment)", "Treatment())"), DATA)
    expected = matrix.drop(columns="Intercept", errors="ignore").to_numpy(float)
    frame = build_training_frame(rhs, DATA)
    np.testing.assert_allclose(build_design_from_frame(frame, rhs).matrix, expected, atol=1e-12)
    np.testing.assert_allclose(
        build_design_from_frame(frame.build_prediction_frame(DATA[5:7]), rhs).matrix, expected[5:7], atol=1e-12
    )


@pytest.mark.parametrize(
    ("rhs", "expected"),
    [
        ("C(h)", ("Chv", "Chw")),
        ("C(h, Sum)", ("ChSumu", "ChSumv")),
        ("C(h, Sum())", ("ChSumu", "ChSumv")),
        ("C(h, Sum(omit='u'))", ("ChSumomitEQuv", "ChSumomitEQuw")),
        ("C(h, Treatment('v'))", ("ChTreatmentvu", "ChTreatmentvw")),
        ("center(Q('a b'))", ("centerQab",)),
        ("C(h, Diff)", ("ChDiffv", "ChDiffw")),
        ("numpy.log(x) + center(x) + Q('a b') + I(x**2)", ("logx", "centerx", "ab", "IxE2")),
    ],
)
def test_python_term_has_documented_coefficient_names(rhs, expected):
    assert build_design(rhs, DATA).labels == expected


@pytest.mark.parametrize("name", ["True", "False", "np.log", "np.pi", "Sum", "C", "Q", "center"])
def test_column_named_like_python_syntax_is_read_as_column(name):
    data = {name: [3.0, 5.0, 9.0], "h": list("uvw")}
    assert build_design(f"{name} + C(h, Sum)", data).matrix[:, 0].tolist() == [3, 5, 9]


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ("C(rank)", "is ordered"),
        ("C(g, Treatment('e'))", "no level 'e'"),
        ("C(g, Treatment(1))", "in quotes"),
        ("C(g, contr.treatment(4))", "differs between R and formulaic"),
        ("C(g, sum, 2)", "third argument"),
        ("C(g, levels=['a', 'b'])", "not among the levels"),
        ("C(h, levels=['t', 'u', 'v', 'w'])", "No row in use"),
        ("C(g, Poly(scores=[1, 2]))", "a different number for each level"),
        ("C(g, [1, 2, 3, 4])", "contrast matrix"),
        ("np.log(x, 2)", "1 unnamed argument"),
        ("np.std(x)", "elementary functions"),
        ("Q(x)", "in quotes"),
        ("standardize(x, ddof=48)", "ddof"),
    ],
)
def test_ambiguous_or_invalid_python_term_raises(rhs, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_design(rhs, DATA)


@pytest.mark.parametrize(
    ("rhs", "expected_names"),
    [
        (". - Q('a b')", ["x"]),
        (".^2 - x:Q('a b')", ["x", "ab"]),
        ("Q('a b') + `a b`", ["ab"]),
        ("center(Q('a b')) + x - center(`a b`)", ["x"]),
    ],
)
def test_name_in_q_and_in_backticks_is_one_variable(rhs, expected_names):
    priors = fs.Model(f"y ~ {rhs}", DATA[["y", "x", "a b"]]).get_prior()
    assert set(priors["coef"]) - {""} == set(expected_names)


def test_center_with_missing_responses_matches_formulaic():
    data = DATA.assign(y=DATA.y.where(DATA.x < 0.6))
    with pytest.warns(fs.FrmstanWarning, match="Dropped"):
        fit = fs.Model(formulaic.Formula("y ~ center(x)"), data).mle()
    response, design = formulaic.model_matrix("y ~ center(x)", data)
    np.testing.assert_allclose(fit.fixef().Estimate, np.linalg.lstsq(design, response["y"])[0], atol=1e-4)


def test_contrasts_argument_with_explicit_coding_raises():
    assert build_design("C(h)", DATA, contrasts={"h": "sum"}).labels == ("Ch1", "Ch2")
    with pytest.raises(fs.FrmstanError, match="already sets"):
        build_design("C(h, Sum)", DATA, contrasts={"h": "helmert"})


@pytest.mark.parametrize(
    ("python_formula", "r_formula"),
    [
        ("np.log(Q('a b')) | weights(np.exp(x), scale=True) ~ z", "log(`a b`) | weights(exp(x), scale=TRUE) ~ z"),
        ("y ~ (C(h, Sum) | C(g)) + (1 | gr(Q('k'), cor=False))", "y ~ (C(h, sum) | g) + (1 | gr(k, cor=FALSE))"),
        ("y ~ x; sigma ~ center(z); center = False", "y ~ x; sigma ~ scale(z, scale=FALSE); center = FALSE"),
        ("y ~ b * np.exp(-b * center(x)**2); b ~ 1; nl = True", "y ~ b * exp(-b * scale(x, T, F)^2); b ~ 1; nl = T"),
        ("y ~ s(np.log(x), by=C(h), k=4) + offset(np.log(k))", "y ~ s(log(x), by=factor(h), k=4) + offset(log(k))"),
        ("y ~ gp(center(x), k=4, c=1.5, scale=False)", "y ~ gp(scale(x, T, F), k=4, c=1.5, scale=FALSE)"),
        ("y ~ mo(Q('rank')) * np.log(x)", "y ~ mo(rank) * log(x)"),
    ],
)
def test_python_syntax_in_any_position_gives_standata_of_r_syntax(python_formula, r_formula):
    actual, expected = (fs.Model(formula, DATA, rewrite=False).standata() for formula in (python_formula, r_formula))
    for actual_value, expected_value in zip(actual.values(), expected.values(), strict=True):
        np.testing.assert_allclose(actual_value, expected_value)


def test_fit_with_python_syntax_supports_priors_hypotheses_effects_and_saving(tmp_path):
    formula = formulaic.Formula("np.log(y) ~ C(k, Sum) + standardize(Q('a b')) + rank + flag")
    prior = fs.set_prior("normal(0, 1)", class_="b", coef="CkSum2")
    posterior = fs.Model(formula, DATA, prior=prior).sample(seed=1, cores=1, chains=2)
    assert "CkSum2" in str(posterior.hypothesis("CkSum2 > standardizeQab"))
    assert posterior.conditional_effects()["k"]["k"].astype(float).tolist() == [2, 5, 10]
    posterior.save(tmp_path / "fit.zip")
    loaded = fs.load(tmp_path / "fit.zip")
    np.testing.assert_allclose(loaded.posterior_epred(DATA[:2]), posterior.posterior_epred()[:, :2])


@pytest.mark.parametrize(
    "rhs",
    [
        *("1", "x", "x - 1", "0 + g", "g * h", "g:h", "0 + g:h", "x:g", "x + x:g", "g / h", "(g + h + x)**2", "x:g:h"),
        *("rank", "C(rank)", "C(rank, Poly)", "0 + flag", "flag:x", "flag * g", "`a b`"),
        *("np.log(`a b`)", "{x + 1}", "I(2 * k % 3)", "I(k // 3 * x)", "I((x > 0.5) & ~flag)", "bs(x, df=5)"),
        *("poly(x, 3):g", "C(h, Sum, levels=('w', 'u', 'v'))", "C(g, Sum):C(h, Diff)", "I(g == 'a')"),
    ],
)
def test_formulaic_formula_gives_formulaic_columns(rhs):
    formula = formulaic.Formula(f"y ~ {rhs}")
    expected = formula.get_model_matrix(DATA).rhs
    model = fs.Model(formula, DATA)
    text = model.formula.text.partition(" ~ ")[2]
    assert expand_terms(model.formula.predictors["mu"]).has_intercept == ("Intercept" in expected)
    actual = build_design_from_frame(model.frame, text).matrix
    expected = expected.drop(columns="Intercept", errors="ignore").to_numpy(float)
    assert actual.shape == expected.shape
    for column in expected.T:
        assert np.isclose(actual, column[:, None]).all(axis=0).any()


def test_formulaic_formula_is_accepted_by_bf_lf_mvbf_and_update():
    main, sigma = formulaic.Formula("y ~ x"), formulaic.Formula("sigma ~ 0 + flag")
    for formula in (fs.bf(main, sigma), fs.bf(main) + fs.lf(sigma)):
        assert fs.Model(formula, DATA).formula.text == "y ~ x; sigma ~ 0 + as.numeric(flag)"
    model = fs.Model(fs.mvbf(main, formulaic.Formula("z ~ rank"), rescor=False), DATA)
    assert model.formula.formulas[1].text == "z ~ C(rank, Treatment)"
    assert fs.Model("y ~ x + z", DATA).update(formula=main).formula.text == "y ~ x"
    with pytest.raises(fs.FrmstanError, match="non-linear"):
        fs.Model(fs.bf(formulaic.Formula("y ~ b * x"), "b ~ 1", nl=True), DATA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x + z", "one response"),
        ("y + z ~ x", "mvbf"),
        ("y ~ x | g", "separates parts"),
        ("y ~ g:h:C(k)", "cannot express"),
        ("y ~ x:z + g:x", "cannot express"),
        ("y ~ 2.5:x", "constant factor"),
        ("y ~ I(k ^ 2)", "exclusive or"),
        ("y ~ I(k & 1)", "bitwise"),
        ("y ~ I(flag + flag)", "not arithmetic"),
        ("y ~ cs(x, df=3)", "'cs(x, df=3)'"),
        ("y ~ I(x - x.mean())", "'x.mean()'"),
        ("y ~ I(0 < x < 1)", "not supported"),
    ],
)
def test_formulaic_formula_without_equivalent_raises(text, message):
    with pytest.raises(fs.FrmstanError, match=re.escape(message)):
        fs.Model(formulaic.Formula(text), DATA)
