"""Strings in saved fits and model files. They are literals here, so that no rename of an identifier can change them."""

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.cli.model_file import ModelConfig
from frmstan.storage import archive

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "model.fit"
    data = {"y": [0.3, 1.2, -0.4, 2.0], "g": [1, 2, 3, 3]}
    data2 = {"A": pd.DataFrame(np.eye(3), [1, 2, 3], [1, 2, 3]), "unlabeled": pd.DataFrame(np.eye(3))}
    model = fs.Model("y ~ (1 | gr(g, cov = A))", data, data2=data2)
    model.sample(chains=1, warmup=20, draws=4, seed=1, backend="stanli", progress=False, file=path)
    return archive.read_record(path)


def test_save_model_record_has_format_1_keys(record):
    model = record["model"]
    assert set(model) == {"specification", "data", "index", "learnt", "priors"}
    assert set(model["specification"]) == {
        *("formula", "family", "prior", "contrasts", "sample_prior", "reparameterize", "rewrite")
    }
    assert set(model["priors"][0]) == {"prior", "class", "coef", "group", "resp", "dpar", "nlpar", "lb", "ub", "source"}
    assert set(model["learnt"]["data2"]["A"]) == {"size", "entries", "cells", "labels"}
    assert set(model["learnt"]["data2"]["unlabeled"]) == {"size", "entries", "cells", "labels", "has_default_axes"}


def test_save_fit_record_has_format_1_keys(record):
    fit = record["fit"]
    assert set(fit) == {"chains", "draws", "stats", "program", "provenance", "prior_summary", "imputed_data"}
    assert set(fit["draws"][0]) == {"class", "group", "labels", "values"}
    assert set(fit["provenance"]) >= {
        *("frmstan_version", "engine", "engine_version", "arguments", "seed", "chains", "draws", "thin"),
        *("max_treedepth", "threads", "warmup", "adapt_delta", "init", "init_jitter"),
    }


def test_model_file_read_table_accepts_documented_keys(tmp_path):
    path = tmp_path / "model.toml"
    text_keys = ("names", "encoding", "sheet", "catalog", "na", "not_na", "factor", "ordered", "numeric")
    lines = [f'{key} = "{key}"' for key in text_keys]
    lines += ['sep = ";"', 'decimal = ","', "skip = 1", "skip_footer = 2", "keep_totals = true", 'date_format = "%Y"']
    path.write_text("\n".join(['formula = "y ~ x"', "[read]", *lines]))
    options = ModelConfig.from_file(path).read_options
    assert (options.separator, options.skip_footer, options.not_na) == (";", 2, ("not_na",))
