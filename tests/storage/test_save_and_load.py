"""Saving and loading preserve a fit, and reject invalid files and paths."""

import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.saved_fits import DATA, assert_fits_equal
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs
from frmstan.ir.constraints.bounds import Bounds
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import PriorResolver
from frmstan.storage import archive

pytestmark = pytest.mark.filterwarnings("ignore:.*(not converged|were divergent|effective sample size)")


def test_save_and_pickle_round_trip_preserves_fit(post, tmp_path):
    post.save(path := tmp_path / "my fit (é)")
    for loaded in (fs.load(str(path)), pickle.loads(pickle.dumps(post))):
        assert_fits_equal(loaded, post)
        assert loaded.stancode() == post.stancode()
        assert loaded.nuts_params().equals(post.nuts_params())
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:Dropped")
def test_save_round_trip_preserves_column_types_and_contrasts(tmp_path):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(
        {
            "y": rng.normal(size=12),
            "count": pd.array([None, *range(11)], "Int64"),
            "flag": pd.array([True, None, *[True, False] * 5], "boolean"),
            "$text": ["NA", "é", None, *["NA", "é", ""] * 3],
            "dose": pd.Categorical([20, 5, 10] * 4, [20, 10, 5, 1], ordered=True),
            "band": pd.cut(rng.uniform(size=12), 3),
            "id": [2**70 + index % 4 for index in range(12)],
        }
    )
    contrast_matrix = pd.DataFrame({"up": [1, -1, 0], "down": [0, 1, -1]}, [5, 10, 20])
    formula = "y ~ scale(count) + flag + `$text` + dose + band + (1 | id)"
    post = make_synthetic_posterior(
        fs.Model(formula, data, contrasts={"dose": contrast_matrix, "$text": "sum", "band": [1, 2, 4]})
    )
    post.save(tmp_path / "fit")
    loaded = fs.load(tmp_path / "fit")
    assert_fits_equal(loaded, post)
    np.testing.assert_array_equal(loaded.posterior_epred(data[:2:-1]), post.posterior_epred(data[:2:-1]))
    pd.testing.assert_frame_equal(loaded.model.data.astype(str), post.model.data.astype(str))


@pytest.mark.slow
def test_load_in_new_process_without_engine_reproduces_predictions(tmp_path):
    post = make_synthetic_posterior(fs.Model("y ~ poly(x, 2) + s(x, k = 4) + f", DATA))
    post.save(tmp_path / "fit")
    script = (
        "import sys; sys.modules.update(stanli=None, cmdstanpy=None)\n"
        "import numpy as np, frmstan as fs\n"
        "np.linalg.eigh = None\n"
        "post = fs.load('fit'); str(post)\n"
        "assert not {'xarray', 'arviz_stats', 'matplotlib', 'scipy.stats'} & set(sys.modules)\n"
        "np.save('predicted', post.posterior_epred({'x': [10, 2.5], 'f': 'b'}))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "predicted.npy"), post.posterior_epred({"x": [10, 2.5], "f": "b"}))


def test_load_after_default_priors_change_keeps_saved_priors(tmp_path, monkeypatch):
    post = make_synthetic_posterior(fs.Model("y ~ x + (x | f)", DATA, prior="prior(exponential(1), sd, x, f)"))
    post.save(tmp_path / "fit")
    register_parameter = PriorResolver.register_parameter
    changed_defaults = {"b": "normal(0, 1)", "sd": "", "cor": "lkj(3)", "sigma": "exponential(2)"}

    def register_with_changed_default(prior_resolver, prior_key, default):
        bounds = Bounds(0, 50) if prior_key.class_ == "sigma" else None
        distribution = parse_prior(changed_defaults.get(prior_key.class_, "cauchy(0, 1)"))
        return register_parameter(prior_resolver, prior_key, replace(default, distribution=distribution, bounds=bounds))

    monkeypatch.setattr(PriorResolver, "register_parameter", register_with_changed_default)
    assert "lkj(3)" in set(post.model.update().prior_summary()["prior"])
    loaded = fs.load(tmp_path / "fit")
    assert_fits_equal(loaded, post)
    np.testing.assert_allclose(loaded.model.from_draws(post.as_draws()).log_prior(), post.log_prior())


def test_load_after_parameter_layout_changes_keeps_log_lik(tmp_path, monkeypatch):
    post = make_synthetic_posterior(fs.Model("y ~ x + f", DATA))
    post.save(tmp_path / "fit")
    monkeypatch.setattr("frmstan.terms.population._MAX_SCALAR_COEFFICIENTS", 0)
    loaded = fs.load(tmp_path / "fit")
    assert len(loaded.model.ir.variables) < len(post.model.ir.variables)
    np.testing.assert_allclose(loaded.log_lik(), post.log_lik())


def test_load_with_changed_predictions_raises(tmp_path):
    make_synthetic_posterior(fs.Model("y ~ scale(x)", DATA)).save(path := tmp_path / "fit")
    record = archive.read_record(path)
    record["model"]["learnt"]["scale:scale(x)"] *= 2
    archive.write_record(path, record)
    with pytest.raises(fs.FrmstanError, match="would give different predictions"):
        fs.load(path)


def test_load_corrupt_foreign_or_missing_file_raises(post, tmp_path):
    post.save(path := tmp_path / "fit")
    original_bytes = path.read_bytes()
    corrupted_bytes = original_bytes[:200_000] + bytes([original_bytes[200_000] ^ 1]) + original_bytes[200_001:]
    for content in (original_bytes[:100], original_bytes[:-30], corrupted_bytes):
        path.write_bytes(content)
        with pytest.raises(fs.FrmstanError, match="truncated or corrupt"):
            fs.load(path)
    for content in (b"", b"y,x\n1,2\n", pickle.dumps(1)):
        path.write_bytes(content)
        with pytest.raises(fs.FrmstanError, match="is not a saved fit"):
            fs.load(path)
    with pytest.raises(fs.FrmstanError, match="Cannot read"):
        fs.load(tmp_path / "absent")


def test_save_invalid_path_or_newer_format_raises_and_keeps_files(post, tmp_path):
    (csv_path := tmp_path / "data.csv").write_text("y,x\n1,2\n")
    with zipfile.ZipFile(newer_path := tmp_path / "newer", "w") as file:
        file.writestr("frmstan.json", '{"format": 99, "written_by": "9.0"}')
    original_bytes = newer_path.read_bytes()
    for write_fit in (post.save, lambda path: post.model.sample(file=path)):
        for path, message in (
            (csv_path, "not overwritten"),
            (tmp_path, "not overwritten"),
            (tmp_path / "no/fit", "not a writable directory"),
        ):
            with pytest.raises(fs.FrmstanError, match=message):
                write_fit(path)
    for read_fit in (fs.load, lambda path: post.model.sample(file=path)):
        with pytest.raises(fs.FrmstanError, match=r"format 99, from frmstan 9\.0"):
            read_fit(newer_path)
    assert (csv_path.read_text(), newer_path.read_bytes()) == ("y,x\n1,2\n", original_bytes)
