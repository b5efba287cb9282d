"""Default priors, log likelihoods and means, against brms's results for the same draws, which brms_numbers.R stored."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.composite_cases import CASES, make_composite_posterior

BRMS_REFERENCE = json.loads(Path(__file__).with_name("brms_numbers.json").read_text())
# The signs of a basis are arbitrary, and for "nl ar" brms's R functions disagree with its Stan program.
INCOMPARABLE_MEANS = ("nl smooths", "smooths", "nl ar")
# brms's log_lik() ignores measurement errors, so response/test_missing_values.py checks those cases.
INCOMPARABLE_DENSITIES = (*INCOMPARABLE_MEANS, *(name for name in CASES if name.startswith("measurement error")))


def compute_checksum(values):
    """Return the sum of each draw's `values`, weighted by their positions, as brms_numbers.R does."""
    matrix = values.reshape(len(values), -1, order="F")
    return np.nansum(matrix * np.arange(1, matrix.size + 1).reshape(matrix.shape, order="F"), axis=1)


def assert_checksums_match(method, name, expected):
    """Assert that the posterior method `method` of the case `name` has the `expected` checksums for each response."""
    post = make_composite_posterior(name, 2)
    actual = [compute_checksum(getattr(post, method)(resp=response.name)) for response in post.model.ir.responses]
    assert_allclose(actual, list(expected.values()) if isinstance(expected, dict) else expected, rtol=1e-8)


@pytest.mark.parametrize("name", CASES)
def test_default_priors_match_brms(name):
    table = make_composite_posterior(name, 2).model.get_prior()
    explicit_priors = table["prior"].replace("(flat)", "").mask(table["source"] == "(vectorized)", "")
    rows = table.assign(prior=explicit_priors)[["class", "coef", "group", "resp", "dpar", "nlpar", "prior"]]
    assert sorted(map("|".join, rows.to_numpy())) == sorted(BRMS_REFERENCE[name]["priors"])


@pytest.mark.parametrize("name", [name for name in CASES if name not in INCOMPARABLE_DENSITIES])
def test_log_lik_matches_brms(name):
    assert_checksums_match("log_lik", name, BRMS_REFERENCE[name]["log_lik"])
    if name.startswith("rescor"):
        joint_log_lik = make_composite_posterior(name, 2).log_lik()
        assert_allclose(compute_checksum(joint_log_lik), BRMS_REFERENCE[name]["joint"], rtol=1e-8)


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*INCOMPARABLE_MEANS, "mixture truncated")])
def test_posterior_epred_matches_brms(name):
    assert_checksums_match("posterior_epred", name, BRMS_REFERENCE[name]["epred"])
