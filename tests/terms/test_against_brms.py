"""Bases and default priors, against the values from brms and mgcv that brms_terms.R stored."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.term_data import build_term_model, find_terms, format_prior_rows, make_random_draws, make_term_data

import frmstan as fs
from frmstan.ir.penalized_terms import PenalizedBasisTerm, UnpenalizedBasisTerm

BRMS_REFERENCE = json.loads(Path(__file__).with_name("brms_terms.json").read_text(encoding="utf-8"))


def parametrize_cases(section):
    return pytest.mark.parametrize("case", BRMS_REFERENCE[section], ids=lambda case: case["rhs"])


def assert_gram_matrix(basis, expected):
    """Assert that the lower triangle of the inner products of the six rows of `basis` is `expected`."""
    actual = (basis @ basis.T)[np.tril_indices(6)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@parametrize_cases("smooths")
def test_smooth_prior_covariance_inside_and_outside_data_range_matches_mgcv(case):
    data = make_term_data(case["rows"])
    model = build_term_model(case["rhs"], data, knots=case["knots"])
    extrapolated_rows = data[3:6].assign(x=[-0.5, 4.6, 2], z=[6, 0, -4], month=[0.5, 13, 26])
    frame = model.frame.build_prediction_frame(pd.concat([data[:3], extrapolated_rows]))
    for term, expected in zip(find_terms(model, PenalizedBasisTerm), case["penalized"], strict=True):
        assert_gram_matrix(term.basis.encode(frame), expected)
    unpenalized = np.column_stack(
        [np.zeros(6), *(term.covariate.encode(frame) for term in find_terms(model, UnpenalizedBasisTerm))]
    )
    # Rounding errors determine mgcv's rotation of the two linear columns, so only their span can be compared.
    if case["rhs"].startswith("s(x, z"):
        expected = np.zeros((6, 6))
        expected[np.tril_indices(6)] = case["unpenalized"]
        expected += np.tril(expected, -1).T
        projection = unpenalized @ np.linalg.pinv(unpenalized)
        np.testing.assert_allclose(projection @ expected, expected, atol=1e-6 * expected.max())
    else:
        assert_gram_matrix(unpenalized, case["unpenalized"])


@parametrize_cases("basis_conversions")
def test_from_draws_with_brms_bases_reproduces_brms_predictors(case):
    model, brms_bases = build_term_model(case["rhs"], make_term_data(case["rows"])), case["standata"]
    draws = make_random_draws(model)
    draws.attrs = {}
    post = model.from_draws(draws, bases=brms_bases)
    basis_names = sorted(brms_bases, key=lambda name: name[0] == "X")  # the penalized blocks first
    penalized_labels = [label for variable in model.ir.variables if variable.class_ == "s" for label in variable.labels]
    unpenalized_labels = [label for label in draws if label.startswith("bs_")]
    for dpar, suffix in (("mu", ""), ("sigma", "_sigma")):
        basis = np.hstack([brms_bases[name] for name in basis_names if re.fullmatch(rf"[XZ]s{suffix}[_\d]*", name)])
        labels = [label for label in penalized_labels + unpenalized_labels if ("sigma" in label) == (dpar == "sigma")]
        expected = draws[labels].to_numpy() @ basis.T + draws[[f"b{suffix}_Intercept"]].to_numpy()
        np.testing.assert_allclose(post.posterior_linpred(dpar=dpar), expected, atol=1e-6)

    np.testing.assert_allclose(model.from_draws(post.as_draws()[::2]).log_lik(), post.log_lik()[::2])
    np.testing.assert_array_equal(model.from_draws(draws, "own").as_draws()[labels], draws[labels])
    reversed_rows = {name: rows[::-1] for name, rows in brms_bases.items()}
    for bases, message in ((None, "standata"), ("brms", "must be"), ({}, "need 5"), (reversed_rows, "same order")):
        with pytest.raises(fs.FrmstanError, match=message):
            model.from_draws(draws, bases)


@parametrize_cases("approximations")
def test_hilbert_space_basis_matches_brms(case):
    model = build_term_model(case["rhs"], make_term_data(40))
    (term,) = find_terms(model, PenalizedBasisTerm)
    np.testing.assert_allclose(term.basis.value[:4], case["basis"], atol=1e-7)
    (squared_frequencies,) = (value for name, value in model.standata().items() if name.startswith("omega2"))
    np.testing.assert_allclose(squared_frequencies, np.sum(np.square(case["frequencies"]), axis=1), rtol=1e-7)


@parametrize_cases("priors")
def test_default_priors_match_brms(case):
    def round_numbers(rows):
        return sorted(re.sub(r"\d+\.\d{5,}", lambda match: f"{float(match[0]):.4g}", row) for row in rows)

    assert round_numbers(format_prior_rows(build_term_model(case["rhs"]))) == round_numbers(case["rows"])
