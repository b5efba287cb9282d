"""format_1.fit was saved by frmstan 0.1.0, and format_1.json holds that version's results. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pytest

import frmstan as fs

FIT_PATH = Path(__file__).with_name("format_1.fit")
EXPECTED = json.loads(FIT_PATH.with_suffix(".json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:The effective sample size")


def test_load_format_1_fit_restores_draws_priors_and_provenance():
    post = fs.load(FIT_PATH)
    assert post.as_draws().iloc[-1].to_dict() == EXPECTED["last_draw"]
    assert list(post.prior_summary()["prior"]) == EXPECTED["priors"]
    assert post.provenance["engine"] == "stanli"
    assert "parameters {" in post.stancode()
    assert len(post.nuts_params()) == 6 * post.ndraws
    np.testing.assert_allclose(
        post.summary().table["Estimate"][list(EXPECTED["means"])], list(EXPECTED["means"].values())
    )


def test_load_format_1_fit_reproduces_predictions():
    post = fs.load(FIT_PATH)
    np.testing.assert_allclose(post.posterior_epred(EXPECTED["newdata"]).mean(axis=0), EXPECTED["epred"], rtol=1e-9)
    np.testing.assert_allclose(post.log_lik().sum(axis=1), EXPECTED["log_lik"], rtol=1e-9)


def test_load_format_1_fit_rebuilds_model_with_same_log_prior():
    post = fs.load(FIT_PATH)
    np.testing.assert_allclose(post.model.from_draws(post.as_draws()).log_prior(), post.log_prior(), rtol=1e-9)
