"""Build keys and compilation, with a stub CmdStan."""

import signal

import pytest
from support.cmdstan_stub import start_stub_sampling
from support.processes import is_process_running, wait_until

from frmstan.engines import select_engine
from frmstan.engines.cache import EngineCache
from frmstan.engines.cmdstan.compiler import compute_build_key
from frmstan.engines.cmdstan.toolchain import load_toolchain


def test_build_key_depends_on_program_flags_and_tools(stub_directory, isolated_home, monkeypatch):
    def compute_key(program="a"):
        return compute_build_key(program, load_toolchain(stub_directory, "CMDSTAN"))

    keys = [compute_key(), compute_key("b")]
    monkeypatch.setenv("LD_LIBRARY_PATH", "unrelated")
    assert compute_key() == keys[0]
    monkeypatch.setenv("CXXFLAGS", "-ffast-math")
    keys.append(compute_key())
    (stub_directory / "make").mkdir()
    for path in (stub_directory / "make/local", stub_directory / "bin/stanc", isolated_home / "make"):
        with path.open("a") as file:
            file.write("# changed")
        keys.append(compute_key())
    assert len(set(keys)) == 6


@pytest.mark.slow
def test_compile_failure_with_o1_retries_with_o0(stub_directory, isolated_home):
    (stub_directory / "bad-optimizer").touch()
    select_engine("cmdstan")
    assert [build.metadata["stanc_level"] for build in EngineCache(isolated_home / "cache").list_builds()] == ["O0"]


@pytest.mark.slow
def test_compile_interrupted_kills_compiler_and_removes_build(stub_directory, isolated_home):
    (stub_directory / "slow-compiler").touch()
    with start_stub_sampling() as process:
        wait_until((stub_directory / "compiler.pid").exists)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
    assert not is_process_running((stub_directory / "compiler.pid").read_text().strip())
    assert list(isolated_home.glob("cache/programs/*")) == []
