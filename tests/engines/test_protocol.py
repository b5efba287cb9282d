"""The contract that both engines implement. All tests share one program, so that CmdStan compiles it once."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support.processes import spawn_python, wait_until

from frmstan.engines import SamplerOptions, progress, select_engine
from frmstan.engines.cache import EngineCache
from frmstan.engines.protocol import SAMPLER_STAT_NAMES
from frmstan.errors import FrmstanError

PROGRAM = """
data {
  matrix[2, 3] center;
  matrix[0, 2] no_rows;
  matrix[2, 0] no_columns;
  array[0] int no_integers;
  real upper_bound;
  real<lower=-1> m_sd;
}
parameters {
  matrix[2, 3] m;
  array[2] vector[1] v;
  vector[0] empty;
  real<lower=0, upper=upper_bound> s;
}
model {
  target += normal_lpdf(to_vector(m) | to_vector(center), m_sd);
  target += -0.5 * (v[1, 1] ^ 2 + v[2, 1] ^ 2) - s;
}
generated quantities {
  matrix[2, 3] center_copy = center;
  real noise = normal_rng(0, 1);
}
"""
CENTER = np.array([[1, 2, 3], [40, 50, 60]]) + np.random.default_rng(1).random((2, 3))
DATA = {
    "center": CENTER,
    "no_rows": np.zeros((0, 2)),
    "no_columns": np.zeros((2, 0)),
    "no_integers": np.zeros(0, dtype=int),
    "upper_bound": np.inf,
    "m_sd": 0.5,
}
INITIAL_VALUES = {"m": CENTER, "v": [[1], [2]], "empty": [], "s": 1}
SHORT_RUN = SamplerOptions(chains=2, draws=20, warmup=50, seed=1, progress=False)
# The step size is so small that the draws equal the initial values.
TINY_STEP_RUN = replace(SHORT_RUN, draws=1, warmup=0, step_size=1e-10, max_treedepth=1)

SAMPLING_SCRIPT = f"""
import sys, numpy as np
from frmstan.engines import SamplerOptions, select_engine
center = np.full((2, 3), float(sys.argv[1]))
data = dict(center=center, no_rows=[], no_columns=[], no_integers=[], upper_bound=9, m_sd=0.1)
options = SamplerOptions(chains=2, draws=50, warmup=int(sys.argv[2]), seed=1)
draws = select_engine().sample({PROGRAM!r}, data, options)
print(round(draws.values["m"].mean()), draws.compile_cpu_seconds > 1)
"""


@pytest.fixture(scope="module")
def concurrent_runs(installed_cmdstans, tmp_path_factory):
    """Sample in four concurrent processes, after a fifth was killed during compilation.

    The working, cache and temporary directory has spaces, punctuation and a non-ASCII character in its name. Return
    that directory, the environment variables that select it, and the output of each process.
    """
    directory = tmp_path_factory.mktemp("cmdstan") / "my models (é), 2"
    directory.mkdir()
    environment_variables = {
        "FRMSTAN_BACKEND": "cmdstan",
        "FRMSTAN_CMDSTAN": installed_cmdstans[-1].version,
        "FRMSTAN_CACHE_DIR": str(directory),
    }
    popen_options = {"cwd": directory, "env": {**os.environ, **environment_variables, "TMPDIR": str(directory)}}
    existing_headers = set(Path("/tmp").glob("frmstan-*/model.hpp"))  # make cannot work in this TMPDIR
    with spawn_python(SAMPLING_SCRIPT, 0, 100, **popen_options) as killed_process:
        wait_until(lambda: any(directory.glob("programs/*.partial-*/model.stan")))
        # Kill the process once the C++ compiler has started.
        wait_until(lambda: set(Path("/tmp").glob("frmstan-*/model.hpp")) - existing_headers)
        killed_process.kill()
    processes = [spawn_python(SAMPLING_SCRIPT, center, 100, **popen_options) for center in (10, 20, 30, 40)]
    return directory, environment_variables, [process.communicate() for process in processes]


@pytest.fixture(scope="module", params=["stanli", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
def environment_variables(request):
    return request.getfixturevalue("concurrent_runs")[1] if request.param == "cmdstan" else {}


@pytest.fixture
def engine(environment_variables, monkeypatch):
    for name, value in environment_variables.items():
        monkeypatch.setenv(name, value)
    return select_engine()


@pytest.mark.slow
def test_sample_concurrent_processes_compile_once_and_return_own_draws(concurrent_runs):
    directory, _, outputs = concurrent_runs
    results = [stdout.split() for stdout, _ in outputs]
    assert [result[:1] for result in results] == [["10"], ["20"], ["30"], ["40"]], outputs
    assert sum(result[1] == "True" for result in results) == 1
    # One build is the self-check.
    assert len(EngineCache(directory).list_builds()) == len(list(directory.glob("programs/*"))) == 2


@pytest.mark.slow
def test_self_check_oldest_cmdstan_passes(installed_cmdstans):
    version = installed_cmdstans[0].version
    description = select_engine("cmdstan", version).description
    assert description == {"engine": "cmdstan", "engine_version": version, "stanc_version": version}


def test_sample_returns_expected_shapes_and_log_density_at_full_precision(engine):
    draws = engine.sample(PROGRAM, DATA, replace(SHORT_RUN, chains=3, draws=300, warmup=200))
    shapes = {"m": (2, 3), "v": (2, 1), "s": (), "center_copy": (2, 3), "noise": ()}
    expected_shapes = {name: (3, 300, *shape) for name, shape in shapes.items()}
    assert {name: value.shape for name, value in draws.values.items()} == expected_shapes
    assert {name: value.shape for name, value in draws.stats.items()} == dict.fromkeys(SAMPLER_STAT_NAMES, (3, 300))
    m, v, s = (draws.values[name] for name in "mvs")
    assert (draws.values["center_copy"] == CENTER).all()
    np.testing.assert_allclose(m.mean(axis=(0, 1)), CENTER, atol=0.1)
    log_density = stats.norm.logpdf(m, CENTER, 0.5).sum(axis=(2, 3)) - (v**2).sum(axis=(2, 3)) / 2 - s + np.log(s)
    np.testing.assert_allclose(draws.stats["lp__"], log_density, rtol=1e-12)


def test_sample_same_seed_reproduces_draws_for_any_cores_and_progress(engine):
    variants = [replace(SHORT_RUN, chains=3, cores=cores, progress=cores == 2) for cores in (1, 2, 3, 8)]
    with ThreadPoolExecutor(4) as executor:
        expected, *other_values = executor.map(lambda options: engine.sample(PROGRAM, DATA, options).values, variants)
    for actual in other_values:
        np.testing.assert_equal(actual, expected)
    assert len(set(expected["s"][:, 0])) == 3
    assert (engine.sample(PROGRAM, DATA, replace(variants[0], seed=2**32 - 1)).values["s"] != expected["s"]).all()


def test_sample_with_thinning_returns_requested_draw_count(engine):
    assert engine.sample(PROGRAM, DATA, replace(SHORT_RUN, draws=7, thin=3)).values["s"].shape == (2, 7)


def test_sample_init_list_sets_initial_values_per_chain(engine):
    values = engine.sample(
        PROGRAM, DATA, replace(TINY_STEP_RUN, init=[INITIAL_VALUES, INITIAL_VALUES | {"s": 7, "v": [[3], [4]]}])
    ).values
    np.testing.assert_allclose(values["m"][:, 0], [CENTER, CENTER], atol=1e-6)
    np.testing.assert_allclose([*values["s"][:, 0], *values["v"][1, 0, :, 0]], [1, 7, 3, 4], atol=1e-6)


@pytest.mark.parametrize("radius", [0, 0.01])
def test_sample_init_radius_bounds_initial_values(engine, radius):
    max_magnitude = np.abs(engine.sample(PROGRAM, DATA, replace(TINY_STEP_RUN, init=radius)).values["m"]).max()
    assert radius / 10 <= max_magnitude <= radius + 1e-6


@pytest.mark.parametrize("make_metric", [np.array, np.diag])
def test_sample_without_warmup_uses_provided_metric_and_step_size(engine, make_metric):
    options = replace(TINY_STEP_RUN, draws=20, init=0, step_size=0.01, inv_metric=make_metric([1e-12] * 6 + [1.0] * 3))
    draws = engine.sample(PROGRAM, DATA, options)
    assert np.abs(draws.values["m"]).max() < 1e-4 < 1e-2 < np.abs(draws.values["v"]).max()
    assert (draws.stats["stepsize__"] == 0.01).all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"m_sd": -1}, {}, r"(?s)no initial values.*Scale parameter is -1.*init=0"),
        ({"m_sd": -1}, {"init": INITIAL_VALUES}, "no initial values"),
        ({"m_sd": -2}, {}, "m_sd"),
        ({}, {"init": INITIAL_VALUES | {"s": -1}}, "-1"),
        ({}, {"inv_metric": np.ones(2)}, "inv_metric"),
    ],
)
def test_sample_invalid_input_raises_short_error_with_cause(engine, data, options, message):
    with pytest.raises(FrmstanError, match=message) as raised:
        engine.sample(PROGRAM, DATA | data, replace(SHORT_RUN, **options))
    assert len(str(raised.value).splitlines()) < 10


def test_sample_invalid_program_raises_syntax_error(engine):
    with pytest.raises(FrmstanError, match=r"(?s)does not accept.*Syntax error"):
        engine.sample("parameters { real x }", {}, SHORT_RUN)


def test_sample_without_progress_has_no_output_or_side_effects(engine, capfd):
    def get_process_state():
        return os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGINT), sys.stdout, sys.stderr  # noqa: PTH109

    initial_state = get_process_state()
    engine.sample(PROGRAM, DATA, SHORT_RUN)
    assert get_process_state() == initial_state
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_sample_progress_goes_to_stderr_with_bar_only_on_terminal(engine, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    engine.sample(PROGRAM, DATA, replace(SHORT_RUN, progress=True))
    stdout, stderr = capsys.readouterr()
    assert stdout == "" and "Sampling 2 chains" in stderr and "100%" in stderr
    assert ("\x1b" in stderr) == is_terminal


def test_sample_sigint_raises_keyboard_interrupt(engine):
    setup_code = "from frmstan.engines import progress; progress.LOG_INTERVAL_SECONDS = 0"
    with spawn_python(setup_code + SAMPLING_SCRIPT, 0, 10**9) as process:
        try:
            assert "Sampling" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1].rstrip().endswith("KeyboardInterrupt")
        finally:
            process.kill()
