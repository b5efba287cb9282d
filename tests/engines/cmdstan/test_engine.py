"""Caching and failure handling of the CmdStan engine, with a stub CmdStan."""

import signal

import pytest
from support.cmdstan_stub import read_compile_log, start_stub_sampling
from support.processes import is_process_running, wait_until

from frmstan.engines import SamplerOptions, select_engine
from frmstan.engines.cache import EngineCache
from frmstan.engines.cmdstan.approximations import APPROXIMATION_ALGORITHMS
from frmstan.engines.cmdstan.engine import CmdStanEngine, _translate_process_errors
from frmstan.engines.cmdstan.subprocesses import ProcessError
from frmstan.engines.cmdstan.toolchain import load_toolchain
from frmstan.engines.self_check import SELF_CHECK_DATA, SELF_CHECK_PROGRAM
from frmstan.errors import FrmstanError

OPTIONS = SamplerOptions(chains=2, cores=2, draws=5, seed=1, progress=False)

ADVI_ERROR = "stan::variational::normal_meanfield::calc_grad: The number of dropped evaluations has reached its maximum"
ADVI_OUTPUT = f"""num_threads = 1 (Default)

------------------------------------------------------------
EXPERIMENTAL ALGORITHM:
  This procedure has not been thoroughly tested and may be unstable
  or buggy. The interface is subject to change.
------------------------------------------------------------

Gradient evaluation took 5e-06 seconds
Begin stochastic gradient ascent.
  iter             ELBO   delta_ELBO_mean   delta_ELBO_med   notes
   100         -812.417             1.000            1.000
{ADVI_ERROR}"""


@pytest.mark.slow
def test_sample_repeated_compiles_self_check_and_program_once(stub_directory):
    for y in ([1.0], [1.0, 2.0]):
        engine = select_engine()
        engine.sample("a program", {"y": y}, OPTIONS)
    assert engine.description == {"engine": "cmdstan", "engine_version": "2.39.0", "stanc_version": "2.39.0"}
    assert len(read_compile_log(stub_directory)) == 2


@pytest.mark.slow
def test_sample_interrupt_or_crash_kills_all_chains(stub_directory):
    engine = select_engine()

    def get_chain_pids():
        return [path.name.removeprefix("chain-") for path in stub_directory.glob("chain-*")]

    (stub_directory / "slow-sampler").touch()
    with start_stub_sampling() as process:
        wait_until(lambda: len(get_chain_pids()) == 2)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
    assert len(get_chain_pids()) == 2  # the third chain is queued and never starts
    (stub_directory / "crash").touch()
    with pytest.raises(FrmstanError, match="stopped by a signal"):
        engine.sample(SELF_CHECK_PROGRAM, SELF_CHECK_DATA, OPTIONS)
    assert not any(map(is_process_running, get_chain_pids()))


def test_sample_unwritable_cache_raises(stub_directory, isolated_home):
    unwritable_cache = EngineCache(isolated_home / "pyproject.toml")
    engine = CmdStanEngine(load_toolchain(stub_directory, "CMDSTAN"), unwritable_cache, "2.39.0")
    with pytest.raises(FrmstanError, match="FRMSTAN_CACHE_DIR"):
        engine.sample("a program", {}, OPTIONS)


def test_translate_process_errors_advi_failure_reports_only_cause_and_remedy():
    with pytest.raises(FrmstanError) as raised, _translate_process_errors(APPROXIMATION_ALGORITHMS["meanfield"]):
        raise ProcessError(ADVI_OUTPUT)
    heading, cause, remedy = str(raised.value).splitlines()
    assert "mean-field ADVI" in heading and cause.strip() == ADVI_ERROR and "NUTS" in remedy
