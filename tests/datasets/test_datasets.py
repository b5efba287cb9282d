"""The example data sets."""

import re

import pytest

import frmstan as fs
from frmstan.datasets import get_dataset_path

DATASET_DIRECTORY = get_dataset_path("sleepstudy").parent


def test_every_dataset_is_credited_and_complete():
    sources = (DATASET_DIRECTORY / "SOURCES.md").read_text(encoding="utf-8")
    credited = re.findall(r"^\| `(\w+)` \| (\d+) \|", sources, re.M)
    assert {name for name, _ in credited} == {path.stem for path in DATASET_DIRECTORY.glob("*.csv")}
    for name, row_count in credited:
        table = fs.load_dataset(name)
        assert len(table) == int(row_count)
        assert table.isna().sum().sum() == (120 if name == "BtheB" else 0)  # the visits after dropout
        assert name in fs.load_dataset.__doc__


def test_load_dataset_keeps_r_factor_levels():
    assert list(fs.load_dataset("Salamanders").mined.cat.categories) == ["yes", "no"]
    assert list(fs.load_dataset("kidney").disease.cat.categories) == ["other", "GN", "AN", "PKD"]
    assert list(fs.load_dataset("cbpp").herd.cat.categories) == [str(herd) for herd in range(1, 16)]
    assert fs.load_dataset("sleepstudy").Reaction.mean() == pytest.approx(298.5079, abs=1e-4)


def test_load_dataset_ignores_case_and_suggests_similar_name():
    assert fs.load_dataset("salamanders").equals(fs.load_dataset("SALAMANDERS"))
    with pytest.raises(fs.FrmstanError, match="Did you mean 'sleepstudy'"):
        fs.load_dataset("sleep_study")
