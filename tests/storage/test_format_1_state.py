"""The fits in format_1_state/ were saved by frmstan 0.1.0, with write_format_1_state.py. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pytest

import frmstan as fs
from frmstan.storage import archive

FIT_PATHS = sorted(Path(__file__).with_name("format_1_state").glob("*.fit"))
# Every kind of key that 0.1.0 stores: the text before the first colon, without a response's or a parameter's name.
STATE_KEY_KINDS = {
    *("data2", "knots", "column", "values", "levels", "breaks", "summary", "scale", "poly", "groups", "group labels"),
    *("means_X", "mean_offset", "prior scale", "mean weight", "categories", "thresholds", "baseline knots"),
    *("smooth", "process", "steps"),
}

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.mark.parametrize("path", FIT_PATHS, ids=lambda path: path.stem)
def test_load_format_1_fit_keeps_results_and_record(path, tmp_path):
    post, expected = fs.load(path), json.loads(path.with_suffix(".json").read_text())
    assert post.as_draws().iloc[0].to_dict() == pytest.approx(expected["draw"])
    assert post.prior_summary().to_dict("list") == expected["priors"]
    for result in expected["results"]:
        newdata = expected["newdata"] if result["rows"] == "new" else None
        values = getattr(post, result["method"])(newdata, resp=result["resp"], seed=1)[0].ravel()
        description = f"{result['method']} on the {result['rows']} rows"
        np.testing.assert_allclose(values, result["values"], rtol=1e-8, atol=1e-9, err_msg=description)

    # A state key that is not found is recomputed without an error, so a renamed key shows only as an extra one.
    post.save(tmp_path / "saved_again.fit")
    original = archive.read_record(path)["model"]
    saved_again = archive.read_record(tmp_path / "saved_again.fit")["model"]
    assert saved_again["learnt"].pop("revision") == 1
    assert saved_again["learnt"].keys() == original["learnt"].keys()
    for section in ("learnt", "data", "index"):
        np.testing.assert_equal(saved_again[section], original[section])
    assert saved_again["specification"].keys() == original["specification"].keys()
    for argument in ("contrasts", "sample_prior", "reparameterize", "rewrite"):
        np.testing.assert_equal(saved_again["specification"][argument], original["specification"][argument])
    # The priors of the rebuilt model, which a refit uses. A changed default has become a user prior.
    assert list_priors(saved_again) == list_priors(original)


def list_priors(model_record):
    return [{**row, "source": None} for row in model_record["priors"]]


def test_format_1_fixtures_cover_every_state_key_kind():
    keys = {key for path in FIT_PATHS for key in archive.read_record(path)["model"]["learnt"]}
    assert {key.partition(":")[0] for key in keys} >= STATE_KEY_KINDS
    assert any(key.startswith("knots:") for key in keys)  # of bs() and ns(), as opposed to the argument `knots`
    assert any(key.startswith("y/") for key in keys)  # of a response with subset()
