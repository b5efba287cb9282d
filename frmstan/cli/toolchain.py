"""The commands that manage the engines: `cmdstan`, `cache` and `doctor`."""

import platform
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial

import click

from frmstan.cli.output import write_text
from frmstan.errors import FrmstanError, print_notice
from frmstan.settings import load_settings
from frmstan.version import __version__


@click.group(epilog="Example: frmstan cmdstan install 2.39.0")
def cmdstan() -> None:
    """Install and find CmdStan."""


@cmdstan.command(epilog='Example: frmstan cmdstan install ">=2.37,<2.40"')
@click.argument("version", required=False)
def install(version: str | None) -> None:
    """Install CmdStan and a C++ compiler from conda-forge, run the self-check, and print the directory.

    VERSION is a version or a range. It defaults to the pin, and without a pin to the newest release. If frmstan has
    already installed a matching version, that installation is reused.
    """
    from frmstan.engines.cache import EngineCache
    from frmstan.engines.cmdstan.install import install_cmdstan
    from frmstan.engines.selection import load_cmdstan_engine

    settings = load_settings(cmdstan=version)
    toolchain = install_cmdstan(settings)
    load_cmdstan_engine(toolchain, EngineCache(settings.cache_dir), show_progress=True)
    print_notice(f"CmdStan {toolchain.version} is installed and has passed its self-check.")
    click.echo(toolchain.home)


@cmdstan.command("list", epilog="Example: frmstan cmdstan list")
def list_toolchains() -> None:
    """Print the version, origin and directory of every CmdStan installation, in order of preference."""
    from frmstan.engines.cmdstan.toolchain import find_toolchains

    toolchains = find_toolchains(load_settings())
    for toolchain in toolchains:
        click.echo(f"{toolchain.version}\t{toolchain.origin}\t{toolchain.home}")
    if not toolchains:
        print_notice("No CmdStan was found. `frmstan cmdstan install` installs it.")


@cmdstan.command(epilog='Example: "$(frmstan cmdstan path 2.39.0)/bin/stanc" --version')
@click.argument("version", required=False)
def path(version: str | None) -> None:
    """Print the directory of the preferred CmdStan installation that satisfies VERSION, or else the pin."""
    from frmstan.engines.cmdstan.toolchain import require_toolchains

    click.echo(require_toolchains(load_settings(cmdstan=version))[0].home)


@click.group(epilog="Example: frmstan cache list")
def cache() -> None:
    """List or remove compiled programs."""


@cache.command("list", epilog="Example: frmstan cache list")
def list_builds() -> None:
    """Print the key, date, CmdStan version, size and first line of each compiled program."""
    from frmstan.engines.cache import EngineCache

    engine_cache = EngineCache(load_settings().cache_dir)
    builds = engine_cache.list_builds()
    for build in builds:
        build_time = datetime.fromtimestamp(build.manifest_path.stat().st_mtime).strftime("%Y-%m-%d %H:%M")
        title = build.source_path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("// ")
        size = f"{build.size_in_bytes / 1e6:.1f} MB"
        write_text(f"{build.directory.name}\t{build_time}\t{build.metadata['cmdstan']}\t{size}\t{title}")
    print_notice(f"Compiled programs in '{engine_cache.directory}': {len(builds)}.")


@cache.command(epilog="Example: frmstan cache clear")
def clear() -> None:
    """Remove every compiled program and self-check result. CmdStan installations are not removed."""
    from frmstan.engines.cache import EngineCache

    engine_cache = EngineCache(load_settings().cache_dir)
    build_count = len(engine_cache.list_builds())
    engine_cache.clear()
    print_notice(f"Compiled programs removed from '{engine_cache.directory}': {build_count}.")


@click.command(epilog="Example: frmstan doctor")
def doctor() -> None:
    """Show the settings, run each engine's self-check, and report which engine sampling would use.

    The command fails if no engine is usable with the current settings.
    """
    from frmstan.engines.cache import EngineCache
    from frmstan.engines.cmdstan.toolchain import MIN_CMDSTAN_VERSION, find_toolchains
    from frmstan.engines.selection import load_cmdstan_engine, load_stanli_engine, select_engine

    settings = load_settings()
    engine_cache, pin = EngineCache(settings.cache_dir), settings.cmdstan_pin
    click.echo(f"frmstan {__version__}, Python {platform.python_version()}, {sys.platform} {platform.machine()}")
    click.echo(f"backend: {settings.backend}")
    click.echo(f"CmdStan pin: {f'{pin.text}, from {pin.source}' if pin else 'none'}")
    click.echo(f"cache directory: {settings.cache_dir}")
    click.echo(f"install directory: {settings.install_dir}")
    click.echo(f"stanli: {_run_self_check(partial(load_stanli_engine, engine_cache, force_self_check=True))}")
    for toolchain in find_toolchains(settings):
        if not toolchain.is_supported:
            outcome = f"too old; frmstan needs {MIN_CMDSTAN_VERSION} or later"
        elif pin and not pin.is_satisfied_by(toolchain.version):
            outcome = "does not satisfy the pin"
        else:
            outcome = _run_self_check(
                partial(load_cmdstan_engine, toolchain, engine_cache, show_progress=True, force_self_check=True)
            )
        click.echo(f"{toolchain}: {outcome}")
    click.echo("sampling uses: {engine} {engine_version} (stanc {stanc_version})".format(**select_engine().description))


def _run_self_check(load_engine: Callable[[], object]) -> str:
    """Call `load_engine`, which runs an engine's self-check, and describe the result."""
    try:
        load_engine()
    except FrmstanError as error:
        return f"FAILED. {error}"
    return "passed its self-check"
