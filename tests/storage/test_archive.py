"""Read-only files are never replaced, and corruption of a saved fit is always detected."""

import json
import zipfile

import numpy as np
import pytest

import frmstan as fs
from frmstan.file_utils import replace_atomically
from frmstan.storage import archive

MODEL_ARGUMENTS = ("y ~ 1", {"y": [1.0, 3, 2, 5, 4, 7]})
SAMPLER_ARGUMENTS = {"chains": 1, "draws": 50, "seed": 1, "progress": False}
# Larger than zipfile's read buffer, so that a partial read does not reach the member's CRC check.
RECORD = {"label": "é", "draws": np.arange(4000.0).reshape(2000, 2)}

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


def test_replace_atomically_symlink_to_read_only_file_raises(tmp_path):
    (target := tmp_path / "table.csv").write_bytes(b"published")
    target.chmod(0o444)
    (link := tmp_path / "link.csv").symlink_to(target)
    with pytest.raises(fs.FrmstanError, match="read-only"), replace_atomically(link) as temporary_path:
        temporary_path.write_bytes(b"new")
    assert target.read_bytes() == b"published"


def test_read_only_fit_is_reused_but_never_replaced(tmp_path, monkeypatch):
    model, path = fs.Model(*MODEL_ARGUMENTS), tmp_path / "published.fit"
    post = model.sample(**SAMPLER_ARGUMENTS, file=path)
    path.chmod(0o444)
    original_bytes = path.read_bytes()
    monkeypatch.delattr("frmstan.engines.stanli.engine.StanliEngine.sample")
    assert model.sample(**SAMPLER_ARGUMENTS, file=path).as_draws().equals(post.as_draws())
    with pytest.raises(fs.FrmstanError, match="read-only"):
        model.sample(**SAMPLER_ARGUMENTS | {"seed": 2}, file=path)
    with pytest.raises(fs.FrmstanError, match="read-only"):
        post.save(path)
    assert path.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [path]


def test_sample_many_outdated_read_only_fit_raises_before_sampling(tmp_path, monkeypatch):
    model, datasets = fs.Model(*MODEL_ARGUMENTS), [MODEL_ARGUMENTS[1]]
    fs.sample_many(model, datasets, folder=tmp_path, **SAMPLER_ARGUMENTS)
    (tmp_path / "0.fit").chmod(0o444)
    monkeypatch.delattr("frmstan.engines.stanli.engine.StanliEngine.sample")
    assert len(fs.sample_many(model, datasets, folder=tmp_path, **SAMPLER_ARGUMENTS)) == 1
    with pytest.raises(fs.FrmstanError, match="read-only"):
        fs.sample_many(model, datasets, folder=tmp_path, **SAMPLER_ARGUMENTS | {"seed": 2})


@pytest.mark.filterwarnings("error")
def test_read_record_any_flipped_metadata_bit_raises_or_returns_original(tmp_path):
    archive.write_record(path := tmp_path / "a.fit", RECORD)
    content = path.read_bytes()
    data_start = content.index(RECORD["draws"].tobytes())
    data_end = data_start + RECORD["draws"].nbytes
    for offset in [*range(data_start + 8), *range(data_end - 8, len(content))]:
        for bit in range(8):
            with path.open("r+b") as file:
                file.write(content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :])
            try:
                record = archive.read_record(path)
            except fs.FrmstanError as error:
                assert "truncated or corrupt" in str(error) or "is not a saved fit" in str(error)
            else:  # a field that readers ignore, such as a timestamp
                assert record["label"] == RECORD["label"]
                assert np.array_equal(record["draws"], RECORD["draws"])


def test_load_invalid_array_header_with_valid_crc_raises_corrupt_archive_error(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.fit", "w") as file:
        file.writestr("frmstan.json", json.dumps({"format": 1}))
        file.writestr("fit.json", json.dumps({"draws": {"$array": 0}}))
        file.writestr("arrays/0.npy", b"\x93NUMPY\x01\x00\x02\x00{\n")
    with pytest.raises(archive.CorruptArchiveError, match="truncated or corrupt"):
        fs.load(path)


def test_encode_value_round_trip_preserves_types():
    value = {"a": (1, [2.0, None, True], "x"), "$array": {3: -np.inf}, "n": np.float32(0.1), "e": np.zeros((0, 2), int)}
    arrays = []
    text = json.dumps(archive.encode_value(value, arrays), allow_nan=False)
    assert repr(archive.decode_value(json.loads(text), arrays.__getitem__)) == repr(value)
