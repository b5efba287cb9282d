"""An exception from a signal handler stops the run and reaches the caller unchanged."""

import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from support.processes import is_process_running, wait_until

from frmstan.cli import main
from frmstan.datasets import get_dataset_path
from frmstan.engines import SamplerOptions, progress, select_engine
from frmstan.engines.cache import EngineCache
from frmstan.engines.self_check import SELF_CHECK_DATA, SELF_CHECK_PROGRAM
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.engines.stanli.signals import defer_signal_exceptions
from frmstan.sampling.executor import execute_tasks

pytestmark = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")

LONG_WARMUP = SamplerOptions(chains=2, draws=1, warmup=10**9, seed=1, progress=False, cores=1)
LONG_SAMPLING = replace(LONG_WARMUP, warmup=0, thin=10**9)


@pytest.fixture
def install_handler():
    """Yield a function that installs a SIGTERM handler for the duration of the test."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, previous_handler)


def make_raising_handler(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def send_sigterm_during_sampling(monkeypatch, is_ready=lambda: True):
    """Send SIGTERM once a run of over 10**6 iterations has started and `is_ready()` is true."""
    show_sampling_progress = progress.show_sampling_progress

    def send_signal():
        wait_until(is_ready)
        os.kill(os.getpid(), signal.SIGTERM)

    @contextmanager
    def start_timer(options, *arguments):
        with show_sampling_progress(options, *arguments) as report:
            if options.iterations_per_chain > 10**6:
                threading.Timer(0.1, send_signal).start()
            yield report

    monkeypatch.setattr(progress, "show_sampling_progress", start_timer)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (LONG_WARMUP, SystemExit(143)),
        (replace(LONG_WARMUP, cores=2, progress=True), RuntimeError("deadline")),
        (replace(LONG_SAMPLING, cores=2), ValueError("deadline")),
        (replace(LONG_SAMPLING, progress=True), TimeoutError("deadline")),
    ],
)
def test_stanli_handler_raises_propagates_exception(install_handler, monkeypatch, capfd, options, error):
    engine = select_engine("stanli")
    install_handler(handler := make_raising_handler(error))
    send_sigterm_during_sampling(monkeypatch)
    with pytest.raises(type(error)) as raised:
        engine.sample(SELF_CHECK_PROGRAM, SELF_CHECK_DATA, options)
    assert raised.value is error
    assert signal.getsignal(signal.SIGTERM) is handler
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("error", [SystemExit(143), TimeoutError("deadline")])
@pytest.mark.slow
def test_cmdstan_handler_raises_kills_chains(stub_directory, install_handler, monkeypatch, error):
    engine = select_engine("cmdstan", progress=False)
    (stub_directory / "slow-sampler").touch()
    install_handler(make_raising_handler(error))
    send_sigterm_during_sampling(monkeypatch, lambda: len(list(stub_directory.glob("chain-*"))) == 2)
    with pytest.raises(type(error)) as raised:
        engine.sample(SELF_CHECK_PROGRAM, SELF_CHECK_DATA, replace(LONG_WARMUP, cores=2))
    assert raised.value is error
    assert not any(is_process_running(path.name.removeprefix("chain-")) for path in stub_directory.glob("chain-*"))


def test_cache_build_handler_raises_timeout_error_propagates_it(tmp_path):
    with pytest.raises(TimeoutError, match="deadline"):
        EngineCache(tmp_path).get_or_create_build("0" * 32, make_raising_handler(TimeoutError("deadline")))


def test_sample_command_sigterm_exits_with_143(monkeypatch, tmp_path):
    send_sigterm_during_sampling(monkeypatch)
    arguments = ["sample", "Reaction ~ Days", str(get_dataset_path("sleepstudy")), "--thin", "100000", "--cores", "1"]
    assert CliRunner().invoke(main, [*arguments, "-o", str(tmp_path / "a.fit")]).exit_code == 143
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("method", "arguments"), [("log_density_gradient", ()), ("find_mode", (10,))])
def test_in_process_model_handler_raises_runtime_error_propagates_it(method, arguments):
    model = InProcessModel(SELF_CHECK_PROGRAM, SELF_CHECK_DATA, 1)
    model.stanli_model.log_prob_grad = model.stanli_model.optimize = make_raising_handler(RuntimeError("deadline"))
    with pytest.raises(RuntimeError, match="deadline"):
        getattr(model, method)(np.zeros(2), *arguments)


def test_defer_signal_exceptions_handler_returns_keeps_its_effects(install_handler):
    install_handler(lambda signal_number, _: signal.signal(signal_number, signal.SIG_IGN))
    with defer_signal_exceptions() as exceptions:
        signal.raise_signal(signal.SIGTERM)
    assert exceptions == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN


def test_execute_tasks_in_process_handler_raises_stops_remaining_tasks(install_handler):
    install_handler(make_raising_handler(TimeoutError("deadline")))
    completed = []

    def run_interrupted_task():
        signal.raise_signal(signal.SIGTERM)
        completed.append("interrupted task")

    results = execute_tasks([lambda: 1 / 0, run_interrupted_task, lambda: completed.append("later task")], None)
    assert "ZeroDivisionError" in next(results)[1].error_message
    with pytest.raises(TimeoutError, match="deadline"):
        next(results)
    assert completed == []
