"""Engine selection. An engine is returned only after it has passed its self-check."""

from frmstan.engines import self_check
from frmstan.engines.cache import EngineCache, compute_cache_key
from frmstan.engines.cmdstan.toolchain import MIN_CMDSTAN_VERSION, Toolchain, find_toolchains, require_toolchains
from frmstan.engines.errors import BuildError
from frmstan.engines.protocol import Engine
from frmstan.errors import print_notice
from frmstan.settings import load_settings


def select_engine(backend: str | None = None, cmdstan: str | None = None, *, progress: bool = True) -> Engine:
    """Return the engine for `backend` and the version pin `cmdstan`.

    An argument that is None is read from the environment or pyproject.toml. The first use of a toolchain runs its
    self-check, and `progress=False` hides the progress display for that.
    """
    settings = load_settings(backend, cmdstan)
    cache = EngineCache(settings.cache_dir)
    if settings.backend == "stanli":
        return load_stanli_engine(cache)

    is_cmdstan_required = settings.backend == "cmdstan" or settings.cmdstan_pin is not None
    toolchains = require_toolchains(settings) if is_cmdstan_required else find_toolchains(settings)
    for toolchain in toolchains:
        if not toolchain.is_supported:
            print_notice(f"Skipping {toolchain}: frmstan needs {MIN_CMDSTAN_VERSION} or later.")
        elif not is_cmdstan_required and "problem" in (cache.read_check_result(_compute_check_key(toolchain)) or {}):
            print_notice(
                f"Skipping {toolchain}: it could not compile. Run `frmstan doctor` to retry and see the error."
            )
        else:
            try:
                return load_cmdstan_engine(toolchain, cache, show_progress=progress)
            except BuildError as error:
                if is_cmdstan_required and toolchain is toolchains[-1]:
                    raise
                print_notice(f"Skipping a CmdStan installation. {error}")
    return load_stanli_engine(cache)


def load_stanli_engine(cache: EngineCache, *, force_self_check: bool = False) -> Engine:
    """Return the stanli engine. Run its self-check if `cache` has no result for it or `force_self_check` is true."""
    from frmstan.engines.stanli.engine import StanliEngine

    engine = StanliEngine()
    key = compute_cache_key(engine.fingerprint, self_check.SELF_CHECK_PROGRAM)
    if force_self_check or cache.read_check_result(key) is None:
        cache.write_check_result(key, None)
        engine.run_self_check()
        cache.write_check_result(key, engine.description)
    return engine


def load_cmdstan_engine(
    toolchain: Toolchain, cache: EngineCache, *, show_progress: bool, force_self_check: bool = False
) -> Engine:
    """Return the engine for `toolchain`.

    Run its self-check if `cache` records no pass or `force_self_check` is true, with a spinner if `show_progress`.
    """
    from frmstan.engines.cmdstan.compiler import query_stanc_version
    from frmstan.engines.cmdstan.engine import CmdStanEngine

    key = _compute_check_key(toolchain)
    check_result = cache.read_check_result(key)
    if check_result and "problem" not in check_result and not force_self_check:
        return CmdStanEngine(toolchain, cache, check_result["stanc_version"])
    cache.write_check_result(key, None)
    try:
        engine = CmdStanEngine(toolchain, cache, query_stanc_version(toolchain))
        engine.run_self_check(show_progress)
    except BuildError as error:
        # Cache the failure, because reproducing it can take as long as a full compilation.
        cache.write_check_result(key, {"problem": str(error)})
        raise
    cache.write_check_result(key, engine.description)
    return engine


def _compute_check_key(toolchain: Toolchain) -> str:
    """Return the cache key of the self-check result for `toolchain`."""
    return compute_cache_key(toolchain.fingerprint, self_check.SELF_CHECK_PROGRAM)
