"""Within-chain threading keeps the serial program's log density, and is reproducible."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.codegen import reduce_sum
from frmstan.engines.cmdstan.compiler import compute_build_key
from frmstan.engines.stanli.engine import load_stanli_model

NO_POOLING = {"pool rows": False}
CASES = {
    "aggregated rows": ("count ~ x + (x | g)", "negbinomial", True),
    "fused GLM": ("won ~ x + z + (1 | g)", "bernoulli", NO_POOLING),
    "built-in density": ("y ~ x + (1 | g); sigma ~ z", "student", NO_POOLING),
    "split cases": ("count ~ x + (1 | g); zi ~ z", "zero_inflated_poisson", True),
    "loop with branches": ("count ~ x; zi ~ z", "zero_inflated_poisson", False),
    "trials and weights": ("won | trials(rating) + weights(start) ~ x", "binomial", False),
    "censored": ("start | cens(won) ~ x + z", "weibull", True),
    "truncated": ("start | trunc(ub = 100) ~ x", "lognormal", False),
    "thresholds": ("rating ~ x + (1 | g)", "cumulative", True),
    "guarded density": ("rating ~ (1 | g)", "cumulative", {"merge logistic terms": True, "factor exp": True}),
    "categories": ("rating ~ x", "categorical", True),
    "smooth and monotonic terms": ("count ~ s(x, k = 5) + mo(rating)", "poisson", True),
    "observation-level effect": ("count ~ x + (1 | row)", "negbinomial", True),
    "columns named as partial sum arguments": ("count ~ start + end + slice + lp", "negbinomial", False),
}


def make_data(row_count):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(row_count, 6)), columns=["x", "z", "y", "end", "slice", "lp"])
    return data.assign(
        g=rng.integers(6, size=row_count),
        row=np.arange(row_count),
        start=rng.gamma(3, 0.4, row_count),
        count=rng.poisson(np.exp(data.x / 2)),
        won=rng.integers(2, size=row_count),
        rating=rng.integers(1, 5, row_count),
    )


@pytest.fixture
def forced_threading(monkeypatch):
    """Make the cost model select threading for any number of rows."""
    monkeypatch.setattr(reduce_sum, "_THREADING_OVERHEAD", -1e9)
    monkeypatch.setattr(reduce_sum, "_MIN_SPEEDUP", 1)


def build_model(name):
    formula, family, rewrite = CASES[name]
    return fs.Model(formula, make_data(101), family, rewrite=rewrite)


@pytest.mark.parametrize("name", CASES)
def test_threaded_program_matches_serial_density_and_gradient(name, forced_threading):
    model = build_model(name)
    assert "reduce_sum_static" in model.stancode(threads=3) == model.stancode(threads=2)
    serial_model = load_stanli_model(model.stancode(), model.standata())
    threaded_model = load_stanli_model(model.stancode(threads=3), model.standata(threads=3), threads=3)
    differences = []
    for point in np.random.default_rng(1).normal(0, 0.3, (3, serial_model.n_unconstrained)):
        expected_density, expected_gradient = serial_model.log_prob_grad(point)
        actual_density, actual_gradient = threaded_model.log_prob_grad(point)
        assert actual_gradient == pytest.approx(expected_gradient, rel=1e-9, abs=1e-9)
        differences.append(actual_density - expected_density)
    assert np.ptp(differences) < 1e-9


@pytest.mark.slow
def test_threaded_programs_parse_with_oldest_stanc(forced_threading, oldest_stanc, tmp_path):
    for name in CASES:
        (tmp_path / "model.stan").write_text(build_model(name).stancode(threads=2))
        result = subprocess.run([oldest_stanc, "--O1", "model.stan"], cwd=tmp_path, capture_output=True, text=True)
        assert not result.returncode, result.stderr


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.slow
def test_sample_with_threads_is_reproducible_and_records_threaded_program():
    model = fs.Model("count ~ x", make_data(3000), "negbinomial")
    first, repeated = (model.sample(1, 20, seed=1, threads=2, progress=False) for _ in range(2))
    assert first.as_draws().equals(repeated.as_draws())
    assert first.stancode() == model.stancode(threads=2) != model.stancode()
    assert first.provenance["threads"] == 2


def test_sample_with_threads_without_row_sum_runs_serial_program(capsys):
    model = fs.Model("y ~ x", make_data(3000))
    post = model.sample(1, 200, seed=1, threads=2, progress=False)
    assert "one thread" in capsys.readouterr().err
    assert post.stancode() == model.stancode() and post.provenance["threads"] == 1


def test_build_key_with_threading_differs(installed_cmdstans):
    toolchain = installed_cmdstans[0]
    assert compute_build_key("", toolchain, is_threaded=True) != compute_build_key("", toolchain)


@pytest.mark.parametrize("thread_count", [0, 1.5, True, "2"])
def test_sample_invalid_thread_count_raises(thread_count):
    with pytest.raises(fs.FrmstanError, match="threads must be an integer"):
        fs.Model("y ~ x", make_data(20)).sample(threads=thread_count)
