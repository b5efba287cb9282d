"""The stanli engine: its self-check, data conversion and version requirement."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import stanli

from frmstan.engines import SamplerOptions, select_engine
from frmstan.engines.self_check import SELF_CHECK_DATA, SELF_CHECK_PROGRAM
from frmstan.engines.stanli import engine as stanli_engine
from frmstan.engines.stanli import private_api
from frmstan.errors import FrmstanError


@pytest.mark.parametrize(
    "faulty_program",
    [
        SELF_CHECK_PROGRAM.replace("target += 0.25", "// "),
        SELF_CHECK_PROGRAM.partition("model {")[0] + "model { mu ~ std_normal(); sigma ~ lognormal(0, 1); }",
    ],
    ids=["dropped prior", "standard normal"],
)
def test_self_check_wrong_log_density_raises_on_every_call(isolated_home, monkeypatch, faulty_program):
    monkeypatch.setattr(stanli_engine, "translate_program", lambda _: stanli.stan_to_mir(faulty_program))
    for _ in range(2):
        with pytest.raises(FrmstanError, match=r"failed its self-check.*log density.*Reinstall"):
            select_engine("stanli")


def test_self_check_wrong_gradient_raises(isolated_home, monkeypatch):
    monkeypatch.setattr(stanli.Model, "log_prob_grad", lambda _, point: (0, -point))
    with pytest.raises(FrmstanError, match="gradient"):
        select_engine("stanli")


def test_self_check_after_success_is_not_repeated(isolated_home, monkeypatch):
    select_engine()
    monkeypatch.delattr(stanli_engine.StanliEngine, "run_self_check")
    assert select_engine().description["engine"] == "stanli"


def test_select_engine_unwritable_cache_returns_stanli(isolated_home, monkeypatch):
    monkeypatch.setenv("FRMSTAN_CACHE_DIR", str(isolated_home / "pyproject.toml" / "cache"))
    assert select_engine().description["engine"] == "stanli"


def test_description_stanc_version_matches_runtime_library():
    version = select_engine().description["stanc_version"]
    assert f"stanc3 v{version}".encode() in private_api.get_runtime_path().read_bytes()


def test_sample_generated_quantities_failure_raises():
    program = "parameters { real x; } model { x ~ std_normal(); } generated quantities { real y = normal_rng(0, x); }"
    with pytest.raises(FrmstanError, match="generated quantities failed"):
        select_engine().sample(program, {}, SamplerOptions(draws=50, warmup=50, seed=1))


def test_sample_boolean_data_converts_to_integers():
    program = "data { array[2] int flag; } generated quantities { int total = sum(flag); }"
    draws = select_engine().sample(program, {"flag": np.array([True, True])}, SamplerOptions(draws=2, warmup=0))
    assert (draws.values["total"] == 2).all()


@pytest.mark.parametrize("version", ["0.23.9", "0.25.0", "1.0.0"])
def test_stanli_unsupported_version_raises_with_pinned_command(monkeypatch, version):
    monkeypatch.setattr(stanli, "__version__", version)
    expected = rf'stanli {version} is installed.*pip install .*"stanli{stanli_engine.STANLI_SPECIFIER}"'
    with pytest.raises(FrmstanError, match=expected):
        select_engine("stanli")
    with pytest.raises(FrmstanError, match=expected):
        stanli_engine.load_stanli_model(SELF_CHECK_PROGRAM, SELF_CHECK_DATA)


def test_stanli_specifier_equals_declared_dependency():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert f"stanli{stanli_engine.STANLI_SPECIFIER}" in project["dependencies"]
