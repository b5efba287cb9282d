"""`sample(file=...)` reuses a saved fit only if its model, data and sampler arguments match."""

import numpy as np
import pandas as pd
import pytest
from support.saved_fits import DATA, assert_fits_equal

import frmstan as fs

SAMPLER_ARGUMENTS = {"chains": 1, "draws": 400, "seed": 1, "progress": False}

pytestmark = pytest.mark.filterwarnings("ignore:.*(not converged|were divergent|effective sample size)")


@pytest.fixture
def cached_fit(tmp_path):
    """Return a fit and the path at which `sample` saved it."""
    return fs.Model("y ~ x + f", DATA).sample(**SAMPLER_ARGUMENTS, file=tmp_path / "fit"), tmp_path / "fit"


def test_sample_file_equivalent_model_reuses_fit(cached_fit, monkeypatch):
    original_fit, path = cached_fit
    monkeypatch.setattr("frmstan.sampling.sample.select_engine", None)
    equivalent_model = fs.Model("y~x+f", DATA.assign(unused=1).iloc[:, ::-1].to_dict("list"), "gaussian")
    assert_fits_equal(equivalent_model.sample(**SAMPLER_ARGUMENTS, cores=1, file=path), original_fit)
    reindexed_data = DATA.set_axis(DATA.index[::-1])
    assert (
        equivalent_model.update(data=reindexed_data)
        .sample(**SAMPLER_ARGUMENTS, file=path)
        .fitted()
        .index.equals(reindexed_data.index)
    )


@pytest.mark.parametrize(
    ("model_changes", "sampler_changes", "expected_difference"),
    [
        ({"formula": "y ~ x"}, {}, "formula ('y ~ x + f', not 'y ~ x')"),
        ({"family": "student"}, {}, "family"),
        ({"data": DATA.replace({"a": "c", "b": "d"})}, {}, "the data's 'f'"),
        ({"data": DATA.assign(y=DATA["y"] + 1e-9)}, {}, "the data's 'y'"),
        ({"prior": fs.set_prior("normal(0, 1)")}, {}, "the priors"),
        ({"contrasts": {"f": "sum"}}, {}, "contrasts"),
        ({}, {"seed": 2}, "seed (1, not 2)"),
        ({}, {"adapt_delta": 0.9}, "adapt_delta (None, not 0.9)"),
    ],
)
def test_sample_file_changed_input_reports_difference_and_refits(
    cached_fit, capsys, model_changes, sampler_changes, expected_difference
):
    original_fit, path = cached_fit
    new_fit = original_fit.model.update(**model_changes).sample(**SAMPLER_ARGUMENTS | sampler_changes, file=path)
    assert f"differs in {expected_difference}" in capsys.readouterr().err
    assert not new_fit.as_draws().equals(original_fit.as_draws())
    assert_fits_equal(fs.load(path), new_fit)


def test_sample_file_other_engine_or_corrupt_file_refits(cached_fit, capsys):
    original_fit, path = cached_fit
    original_fit.provenance |= {"engine": "cmdstan", "engine_version": "2.37.0"}
    original_fit.save(path)
    assert (
        original_fit.model.sample(**SAMPLER_ARGUMENTS, cmdstan="2.37", backend="auto", file=path).provenance["engine"]
        == "cmdstan"
    )
    assert original_fit.model.sample(**SAMPLER_ARGUMENTS, file=path).provenance["engine"] == "stanli"
    assert "the engine (cmdstan 2.37.0, not stanli)" in capsys.readouterr().err
    path.write_bytes(path.read_bytes()[:-100])
    original_fit.model.sample(**SAMPLER_ARGUMENTS, file=path)
    assert "corrupt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("formula", "name", "values"),
    [
        ("y ~ s(x, bs = 'cr', k = 3)", "knots", [{"x": [1, middle_knot, 7]} for middle_knot in (3, 4)]),
        ("y ~ (1 | gr(f, cov = A))", "data2", [{"A": pd.DataFrame(np.eye(2) + r, ["a", "b"])} for r in (0.1, 0.2)]),
    ],
)
def test_sample_file_changed_knots_or_data2_refits(tmp_path, capsys, formula, name, values):
    for value, should_refit in zip([values[0], *values], (False, False, True), strict=True):
        fs.Model(formula, DATA, **{name: value}).sample(**SAMPLER_ARGUMENTS | {"draws": 20}, file=tmp_path / "fit")
        assert (f"differs in {name}." in capsys.readouterr().err) == should_refit


def test_sample_file_save_failure_warns_and_keeps_previous_fit(post, tmp_path, monkeypatch):
    post.save(path := tmp_path / "fit")
    original_bytes = path.read_bytes()

    def raise_disk_full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.warns(fs.FrmstanWarning, match="not saved.*No space"):
        assert fs.Model("y ~ x", DATA).sample(**SAMPLER_ARGUMENTS, file=path).ndraws == 400
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original_bytes, [path])
