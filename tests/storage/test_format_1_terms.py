"""Fits that frmstan 0.1.0 saved in format_1/, with an earlier encoding of their terms. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version
from support.group_cases import compute_log_density_at_draws

import frmstan as fs

DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_load_first_revision_keeps_its_model(name, tmp_path):
    fs.load(DIRECTORY / f"{name}.fit").save(tmp_path / "saved_again.fit")
    post, expected = fs.load(tmp_path / "saved_again.fit"), EXPECTED[name]
    assert post.as_draws().iloc[0].to_dict() == pytest.approx(expected["draw"])
    np.testing.assert_allclose(post.log_lik()[0], expected["log_lik"])
    log_density = compute_log_density_at_draws(post.model, post.as_draws(), "likelihood", "latent", "prior")
    assert log_density == pytest.approx(expected["log_density"])
    if "reversed_epred" in expected:
        np.testing.assert_allclose(post.posterior_epred(post.model.data.iloc[::-1])[0], expected["reversed_epred"])


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_sample_file_of_first_revision_with_other_encoding_is_not_reused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("frmstan.storage.fit_cache._MIN_REUSABLE_VERSION", Version("0.1"))  # bypass the version check
    path = shutil.copy(DIRECTORY / "sampled.fit", tmp_path)
    saved_fit = fs.load(path)
    arguments = saved_fit.provenance["arguments"]
    saved_fit.model.update().sample(**arguments, file=path)
    assert "how its terms encode the data" in capsys.readouterr().err
    assert not fs.load(path).model.frame.transform_state.is_first_revision


def test_load_first_revision_pooled_fit_predicts_but_cannot_be_scored():
    pooled = fs.load(DIRECTORY / "pooled.fit")
    draws = pooled.as_draws()
    np.testing.assert_allclose(pooled.posterior_epred({"x": [2.0]})[:, 0], draws["b_Intercept"] + 2 * draws["b_x"])
    with pytest.raises(fs.FrmstanError, match="only the first imputed data set"):
        pooled.loo()
