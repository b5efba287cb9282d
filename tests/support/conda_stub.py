"""A stub of the conda-forge channel, so that installing CmdStan needs no download."""

from types import SimpleNamespace

import rattler
from support.cmdstan_stub import make_cmdstan_stub

from frmstan.engines.cmdstan import install


def patch_conda_channel(monkeypatch):
    """Serve a stub CmdStan 2.38.1, and return the channel's state.

    `requested_specs` records the requests. If `install_error` is set, it is raised after the files are written.
    """
    channel = SimpleNamespace(requested_specs=[], install_error=None)

    async def solve_specs(_, specs, **__):
        channel.requested_specs += specs
        return [SimpleNamespace(name=rattler.PackageName("cmdstan"), version="2.38.1")]

    async def install_packages(_, target_prefix, **__):
        make_cmdstan_stub(target_prefix / "bin/cmdstan", "2.38.1")
        if channel.install_error:
            raise channel.install_error

    monkeypatch.setattr(rattler, "solve", solve_specs)
    monkeypatch.setattr(rattler, "install", install_packages)
    monkeypatch.setattr(install, "_precompile_headers", lambda _: None)
    return channel
