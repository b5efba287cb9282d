"""The package metadata and the GitHub Actions workflow in the manual."""

import re
import shlex
import tomllib
from pathlib import Path

from click.testing import CliRunner
from support.cmdstan_stub import make_cmdstan_stub

import frmstan as fs
from frmstan.cli import main
from frmstan.engines import selection
from frmstan.engines.cmdstan import install
from frmstan.engines.cmdstan.toolchain import get_conda_cmdstan_home
from frmstan.engines.stanli.engine import StanliEngine

ROOT = Path(__file__).parents[2]
SPDX_BY_TERMS = {
    "GPL-2": "GPL-2.0-only",
    "GPL-2 or later": "GPL-2.0-or-later",
    "GPL-2 or GPL-3": "(GPL-2.0-only OR GPL-3.0-only)",
    "CC0": "CC0-1.0",
}


def test_license_expression_lists_terms_of_every_dataset():
    sources = (ROOT / "frmstan/datasets/SOURCES.md").read_text(encoding="utf-8")
    terms = re.findall(r"^\| `.*\| ([^,|]+?)(?:,[^|]*)? \|$", sources, re.MULTILINE)
    assert len(terms) == len(list(ROOT.glob("frmstan/datasets/*.csv")))
    expression = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["license"]
    assert set(expression.split(" AND ")) == {"MIT", *(SPDX_BY_TERMS[name] for name in terms)}


def test_workflow_commands_sample_with_installed_pinned_cmdstan(tmp_path, monkeypatch):
    sampled_versions = []

    def make_engine(toolchain, *_, **__):
        """Return stanli instead of the stub CmdStan, recording the version of `toolchain` at each `sample()`."""

        class RecordingEngine(StanliEngine):
            def sample(self, *arguments):
                sampled_versions.append(toolchain.version)
                return super().sample(*arguments)

        return RecordingEngine()

    monkeypatch.setattr(selection, "load_cmdstan_engine", make_engine)
    monkeypatch.setattr(install, "_resolve_packages", lambda pin: (pin.text, []))
    monkeypatch.setattr(
        install, "_install_packages", lambda _, prefix: make_cmdstan_stub(get_conda_cmdstan_home(prefix), "2.38.99")
    )
    monkeypatch.setattr(install, "_precompile_headers", lambda _: None)
    monkeypatch.setenv("FRMSTAN_INSTALL_DIR", str(tmp_path / "installs"))
    monkeypatch.delenv("FRMSTAN_BACKEND")
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text('[tool.frmstan]\ncmdstan = "2.38.99"')
    Path("models").mkdir()
    Path("models/sleep.toml").write_text('formula = "Reaction ~ Days"\ndataset = "sleepstudy"')
    Path("models/sleep.stan").write_text(fs.Model("Reaction ~ Days", fs.load_dataset("sleepstudy")).stancode())

    manual = (ROOT / "docs/toolchain.md").read_text(encoding="utf-8")
    for command in re.findall(r"- run: frmstan (.*)", manual):
        result = CliRunner().invoke(main, shlex.split(command, comments=True), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert set(sampled_versions) == {"2.38.99"}
