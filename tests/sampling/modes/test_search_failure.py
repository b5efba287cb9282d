"""A fit reports a failed mode search."""

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.engines.errors import make_sampling_error
from frmstan.sampling.adaptation import configure
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.modes import search

SETTINGS = {"seed": 1, "cores": 1, "progress": False, "backend": "stanli"}


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    return fs.Model("y ~ x", pd.DataFrame({"x": rng.normal(size=50), "y": rng.normal(size=50)}))


def make_failing_function(error):
    def raise_error(*arguments):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("owner", "name", "cause"),
    [
        (configure, "InProcessModel", "could not load the program"),
        (search, "make_mode", "A pilot run failed"),
        (PilotRunner, "run_chains", "No exploratory chain"),
    ],
)
def test_sample_after_failed_search_reports_problem(model, monkeypatch, owner, name, cause):
    monkeypatch.setattr(owner, name, make_failing_function(make_sampling_error("injected failure")))
    with pytest.warns(fs.FrmstanWarning, match="mode search failed"):
        posterior = model.sample(**SETTINGS)
    assert cause in posterior.provenance["problems"]["search"]
    assert not posterior.diagnose().converged
    with pytest.warns(fs.FrmstanWarning, match="mode search failed"):
        assert "mode search failed" in str(posterior.summary())


def test_sample_with_other_error_in_search_raises(model, monkeypatch):
    monkeypatch.setattr(search, "run_exploratory_chains", make_failing_function(fs.FrmstanError("injected failure")))
    with pytest.raises(fs.FrmstanError, match="injected failure"):
        model.sample(**SETTINGS)


def test_sample_after_successful_search_reports_no_problem(model):
    assert model.sample(**SETTINGS).provenance["problems"] == {}
