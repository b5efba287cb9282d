"""glmmTMB's families against its own fits, which glmmtmb_fits.R writes."""

import json
from pathlib import Path

import pytest
from families.examples import make_constant_posterior

import frmstan as fs

REFERENCE = json.loads((Path(__file__).parent / "glmmtmb_fits.json").read_text())


@pytest.mark.parametrize("expected", REFERENCE["fits"], ids=lambda fit: fit["family"])
def test_log_likelihood_and_mle_match_glmmtmb(expected):
    model = fs.Model(f"{expected['response']} ~ x", REFERENCE["data"], expected["family"])
    log_likelihood = make_constant_posterior(model, expected["estimates"]).log_lik().sum()
    assert log_likelihood == pytest.approx(expected["loglik"], abs=1e-6)
    actual = model.mle()
    assert actual.loglik == pytest.approx(expected["loglik"], abs=1e-4)
    estimates = actual.estimates[list(expected["estimates"])].to_dict()
    assert estimates == pytest.approx(expected["estimates"], rel=5e-3, abs=2e-3)
