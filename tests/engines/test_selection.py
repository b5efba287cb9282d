"""Engine selection: version pins, the fallback to stanli and the self-check, with a stub CmdStan."""

import pytest
from support.cmdstan_stub import make_cmdstan_stub, read_compile_log
from support.processes import spawn_python

from frmstan.engines import select_engine
from frmstan.errors import FrmstanError


@pytest.mark.parametrize("backend", [None, "auto", "cmdstan"])
def test_select_engine_unsatisfied_pin_raises_before_compiling(stub_directory, monkeypatch, backend):
    monkeypatch.setenv("FRMSTAN_CMDSTAN", "2.38.0")
    with pytest.raises(FrmstanError, match=r'2\.38\.0.*FRMSTAN_CMDSTAN.*2\.39\.0.*frmstan cmdstan install "2\.38\.0"'):
        select_engine(backend)
    assert read_compile_log(stub_directory) == []
    assert select_engine("stanli").description["engine"] == "stanli"


@pytest.mark.parametrize("pin", ["2.36.0", "2.36", "<2.37"])
def test_select_engine_pin_below_minimum_version_raises(stub_directory, pin):
    with pytest.raises(FrmstanError, match=r"needs 2\.37\.0 or later. Change the pin"):
        select_engine(cmdstan=pin)


def test_select_engine_unsupported_cmdstan_falls_back_with_notice(isolated_home, capsys):
    make_cmdstan_stub(isolated_home / ".cmdstan/cmdstan-2.36.0", "2.36.0")
    assert select_engine().description["engine"] == "stanli"
    assert "Skipping CmdStan 2.36.0" in capsys.readouterr().err
    with pytest.raises(FrmstanError, match=r"found only CmdStan 2\.36\.0.*frmstan cmdstan install"):
        select_engine("cmdstan")


@pytest.mark.slow
def test_select_engine_missing_compiler_falls_back_unless_pinned(stub_directory, capsys):
    (stub_directory / "no-compiler").touch()
    for _ in range(2):
        assert select_engine().description["engine"] == "stanli"
        assert "could not compile" in capsys.readouterr().err
    assert len(read_compile_log(stub_directory)) == 1
    with pytest.raises(FrmstanError, match=r"g\+\+: No such file"):
        select_engine(cmdstan="2.39")


@pytest.mark.parametrize(
    ("fault", "quantity"),
    [("standard-normal", "density"), ("dropped-prior", "density"), ("wrong-gradient", "gradient")],
)
@pytest.mark.slow
def test_select_engine_failed_self_check_raises_and_caches_nothing(stub_directory, isolated_home, fault, quantity):
    (stub_directory / fault).touch()
    with pytest.raises(FrmstanError, match=rf"failed its self-check.*{quantity}.*discard.*frmstan cmdstan install"):
        select_engine()
    assert not [*isolated_home.glob("cache/programs/*"), *isolated_home.glob("cache/checks/*")]


def test_import_engines_package_loads_no_heavy_library():
    code = "import sys, frmstan.engines; print({'cmdstanpy', 'stanli', 'rattler', 'rich'} & set(sys.modules))"
    assert spawn_python(code).communicate() == ("set()\n", "")
