"""Likelihood-ratio tests against the `anova` tables of lme4 and glmmTMB."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.prediction_cases import get_training_data

import frmstan as fs


def fit_sleepstudy(terms, response="Reaction", rows=slice(None), prior=None):
    data = fs.load_dataset("sleepstudy")
    return fs.Model(f"{response} ~ {terms}", data.assign(w=1 + data["Days"] % 2)[rows]).mle(prior)


def test_anova_of_linear_mixed_models_matches_lme4():
    fits = {"c": "Days + (Days | Subject)", "a": "(1 | Subject)", "b": "Days + (1 | Subject)"}
    table = fs.anova({name: fit_sleepstudy(terms) for name, terms in fits.items()})
    expected = [
        [3, 1916.541058, 1926.119929, -955.270529, 1910.541058, np.nan, np.nan, np.nan],
        [4, 1802.078643, 1814.850470, -897.039322, 1794.078643, 116.462415, 1, 3.764461e-27],
        [6, 1763.939344, 1783.097086, -875.969672, 1751.939344, 42.139299, 2, 7.072413e-10],
    ]
    assert list(table.index) == ["a", "b", "c"]
    assert_allclose(table, expected, rtol=1e-5)
    (note,) = table.attrs["notes"]
    assert note.startswith("'b' against 'c': if the null value")
    assert "conservative" in str(table)


def test_anova_of_count_models_matches_glmmtmb():
    data = fs.load_dataset("epilepsy")
    cases = [("zBase", "poisson"), ("zBase", "negbinomial"), ("zBase * Trt", "negbinomial")]
    table = fs.anova(*(fs.Model(f"count ~ {terms} + (1 | patient)", data, family).mle() for terms, family in cases))
    assert_allclose(table.iloc[1:, 5:], [[88.046737, 1, 6.392603e-21], [3.219109, 2, 0.1999767]], rtol=1e-3)
    (note,) = table.attrs["notes"]
    assert "could not be verified" in note


@pytest.mark.parametrize(("small", "large"), [("Days", "poly(Days, 2)"), ("offset(10 * Days)", "factor(Days)")])
def test_anova_with_nested_columns_of_other_names_has_no_note(small, large):
    table = fs.anova(pickle.loads(pickle.dumps(fit_sleepstudy(small))), fit_sleepstudy(large))
    assert table.attrs["notes"] == []
    assert 0 < table["Pr(>Chisq)"].iloc[1] < 1


@pytest.mark.parametrize(
    ("small", "large"), [("rating ~ x", "rating ~ cs(x)"), ("rating ~ flag", "rating | thres(3, flag) ~ 1")]
)
def test_anova_with_term_that_replaces_fixed_effect_has_p_value_and_note(small, large):
    table = fs.anova(*(fs.Model(formula, get_training_data(), "acat").mle() for formula in (small, large)))
    assert table["Df"].iloc[1] == 2
    assert 0 < table["Pr(>Chisq)"].iloc[1] < 1
    assert "could not be verified" in str(table).replace("\n", " ")


@pytest.mark.parametrize(
    ("small", "large", "message"),
    [
        ("Days", "w", "same number of parameters"),
        ("w", "poly(Days, 2)", "has a fixed effect or an offset"),
        ("1", "0 + Days + w", "not nested"),
        ("1; sigma ~ w", "poly(Days, 3)", "has a fixed effect or an offset"),
        ("offset(w)", "Days", "has a fixed effect or an offset"),
        ("Days + (1 | Subject)", "factor(Days)", "fits worse"),
        ("(1 | Days)", "factor(Days) + factor(Subject)", "only the smaller model has random effects"),
    ],
)
def test_anova_of_models_that_are_not_nested_warns_and_omits_p_value(small, large, message):
    fits = fit_sleepstudy(small), fit_sleepstudy(large)
    with pytest.warns(fs.FrmstanWarning, match=message):
        assert fs.anova(*fits)["Pr(>Chisq)"].isna().all()


@pytest.mark.parametrize(
    ("make_other", "message"),
    [
        (lambda: fit_sleepstudy("Days", rows=slice(1, None)), "180 rows and the other 179"),
        (lambda: fit_sleepstudy("Days", "log(Reaction)"), "responses differ"),
        (lambda: fit_sleepstudy("Days", "Reaction | weights(w)"), "censoring, weights"),
        (lambda: fit_sleepstudy("Days", prior=fs.set_prior("normal(0, 5)", "b")), "fitted with priors"),
        (lambda: "fit", r"anova\(\) takes results of model.mle"),
    ],
)
def test_anova_of_incomparable_fits_raises(make_other, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.anova(fit_sleepstudy("1"), make_other())
