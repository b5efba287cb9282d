"""The embedded engine: stanli, a Stan interpreter that needs no C++ toolchain."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet

from frmstan.engines import progress, self_check
from frmstan.engines.cache import compute_cache_key, get_file_signature
from frmstan.engines.errors import format_output_tail, make_sampling_error, make_stanc_error
from frmstan.engines.options import SamplerOptions
from frmstan.engines.protocol import SAMPLER_STAT_NAMES, RawDraws
from frmstan.engines.stan_json import to_stan_json
from frmstan.engines.stanli import private_api
from frmstan.engines.stanli.private_api import stanli
from frmstan.engines.stanli.signals import defer_signal_exceptions
from frmstan.engines.stanli.thread_autodiff import ensure_autodiff_stack
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.expr import Array

# Equal to the requirement in pyproject.toml. private_api.py uses names that change between stanli's releases.
STANLI_SPECIFIER = ">=0.24,<0.25"
_REINSTALL_COMMAND = f'pip install --force-reinstall --no-deps "stanli{STANLI_SPECIFIER}"'


def validate_stanli_version() -> None:
    """Raise a FrmstanError if the installed stanli does not satisfy `STANLI_SPECIFIER`."""
    if stanli.__version__ not in SpecifierSet(STANLI_SPECIFIER, prereleases=True):
        raise FrmstanError(
            f"stanli {stanli.__version__} is installed, but frmstan requires stanli{STANLI_SPECIFIER}. "
            f"Run `{_REINSTALL_COMMAND}`."
        )


class StanliEngine:
    """An `Engine` that interprets programs in this process."""

    def __init__(self) -> None:
        validate_stanli_version()

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "stanli", "engine_version": stanli.__version__, "stanc_version": private_api.STANC_VERSION}

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the installed stanli build."""
        return compute_cache_key(
            "stanli", stanli.__version__, stanli.build_id(), get_file_signature(private_api.get_runtime_path())
        )

    def sample(self, program: str, data: Mapping[str, Any], options: SamplerOptions) -> RawDraws:
        """Translate `program` unless it is cached, and run NUTS on `data` with `options`."""
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        translate_program(program)
        compile_seconds, compile_cpu_seconds = time.perf_counter() - wall_start, time.thread_time() - cpu_start
        fit = _run_sampler(_get_or_load_model(program, data, options), options)
        # CmdStan writes NaN only for the outputs that it could not compute, but stanli does so for the entire draw.
        if fit.names and (failed_draw_count := np.isnan(fit.draws()).all(axis=2).sum()):
            raise FrmstanError(
                f"The program's generated quantities failed in {failed_draw_count} draws, and the embedded engine "
                "discards such draws. Use backend='cmdstan', or priors that rule out extreme parameter values."
            )
        return _to_raw_draws(fit, compile_seconds, compile_cpu_seconds)

    @ensure_autodiff_stack
    def run_self_check(self) -> None:
        """Sample the self-check program, and raise `FrmstanError` if its log density or gradient is wrong."""
        draws = self.sample(self_check.SELF_CHECK_PROGRAM, self_check.SELF_CHECK_DATA, self_check.SELF_CHECK_OPTIONS)
        model = load_stanli_model(self_check.SELF_CHECK_PROGRAM, self_check.SELF_CHECK_DATA)
        gradients = np.array([model.log_prob_grad(point)[1] for point in self_check.unconstrain_draws(draws.values)])
        remedy = f"Reinstall it with `{_REINSTALL_COMMAND}`, or use backend='cmdstan'."
        self_check.verify_density_and_gradient(
            f"stanli {stanli.__version__}", draws.values, draws.stats["lp__"], gradients, remedy
        )


@ensure_autodiff_stack
def load_stanli_model(program: str, data: Mapping[str, Any], seed: int | None = 1, threads: int = 1) -> Any:
    """Return a `stanli.Model` for `program` and `data`, with `seed` and with `threads` threads per chain.

    The model evaluates log densities and gradients in this process. It is not thread-safe.
    """
    validate_stanli_version()
    try:
        model, messages = private_api.create_model(
            mir=translate_program(program), data=to_stan_json(data), seed=seed, threads_per_chain=threads
        )
    except RuntimeError as error:
        _reraise_external_error(error)
        raise make_sampling_error(str(error)) from error
    for message in messages:
        if private_api.is_dropped_output_warning(message):
            raise FrmstanError(
                f"The embedded engine cannot compute this program's output:\n{format_output_tail(message)}\n"
                "Use backend='cmdstan'."
            )
        emit_warning(
            "The embedded engine uses a slow fallback for part of this program; backend='cmdstan' may be faster."
        )
    return model


def _get_or_load_model(program: str, data: Mapping[str, Any], options: SamplerOptions) -> Any:
    """Return the `stanli.Model` of `data` if that is an `InProcessModel` for `program`, and otherwise load one."""
    if isinstance(data, InProcessModel) and data.program == program:
        return data.stanli_model
    return load_stanli_model(program, data, options.seed, options.threads)


class InProcessModel(dict[str, Any]):
    """The dict of a program's data, with a loaded stanli model that evaluates the log density in this process.

    When it is passed to `StanliEngine.sample` as the data, the engine reuses the loaded model.
    """

    def __init__(self, program: str, data: Mapping[str, Any], seed: int | None) -> None:
        super().__init__(data)
        self.program, self.stanli_model = program, load_stanli_model(program, data, seed)
        self.unconstrained_size: int = self.stanli_model.n_unconstrained

    @ensure_autodiff_stack
    def log_density_gradient(self, point: Array) -> tuple[float, Array]:
        """Return the log density and its gradient at the unconstrained `point`, or -inf and NaN if Stan rejects it."""
        try:
            return self.stanli_model.log_prob_grad(point)
        except RuntimeError as error:
            _reraise_external_error(error)
            return -np.inf, np.full(self.unconstrained_size, np.nan)

    @ensure_autodiff_stack
    def unconstrain_values(self, values: Mapping[str, Array]) -> Array:
        """Return the unconstrained point for the parameter `values`, or NaN if one is invalid or missing."""
        try:
            return np.asarray(self.stanli_model.unconstrain(to_stan_json(values)))
        except ValueError:
            return np.full(self.unconstrained_size, np.nan)

    @ensure_autodiff_stack
    def find_mode(self, point: Array, max_iterations: int) -> Array:
        """Run L-BFGS from the unconstrained `point` for at most `max_iterations`. Return `point` if it fails."""
        try:
            return self.stanli_model.optimize(init=point, iter=max_iterations).unconstrained
        except RuntimeError as error:
            _reraise_external_error(error)
            return point

    def run_warmup(self, initial_points: Array, options: SamplerOptions) -> tuple[RawDraws, Array]:
        """Run NUTS with `options` from the unconstrained `initial_points`.

        Return all iterations, including warm-up, and the final step size of each chain.
        """
        fit = _run_sampler(self.stanli_model, options, initial_points)
        return _to_raw_draws(fit, 0, 0), np.asarray(fit.step_size)


def _to_raw_draws(fit: Any, compile_seconds: float, compile_cpu_seconds: float) -> RawDraws:
    """Convert stanli's `fit` to `RawDraws` with the given compile times."""
    return RawDraws(
        values={name: fit.draws(name) for name in fit.variables},
        stats={name: fit.sampler_stats[:, :, stanli.SAMPLER_COLUMNS.index(name)] for name in SAMPLER_STAT_NAMES},
        compile_seconds=compile_seconds,
        compile_cpu_seconds=compile_cpu_seconds,
    )


@functools.lru_cache(maxsize=32)
def translate_program(program: str) -> str:
    """Return stanc's intermediate representation of `program`, or raise `FrmstanError` if stanc rejects it."""
    try:
        return private_api.compile_to_mir(program)
    except RuntimeError as error:
        _reraise_external_error(error)
        raise make_stanc_error(str(error)) from error


def _reraise_external_error(error: Exception) -> None:
    """Raise `error` again if code outside stanli raised it, such as a signal handler that ran during the call."""
    if not private_api.is_raised_by_stanli(error):
        raise error


@ensure_autodiff_stack
def _run_sampler(model: Any, options: SamplerOptions, warmup_initial_points: Array | None = None) -> Any:
    """Run NUTS on the stanli `model` with `options`, and return stanli's fit.

    With `warmup_initial_points`, the chains start at those unconstrained points and the warm-up draws are saved.
    """
    is_warmup_run = warmup_initial_points is not None
    try:
        initial_points = warmup_initial_points if is_warmup_run else _unconstrain_initial_values(model, options)
        with (
            progress.show_sampling_progress(options, "Warming up" if is_warmup_run else "Sampling") as report_iteration,
            defer_signal_exceptions() as signal_exceptions,
        ):
            return private_api.sample_model(
                model,
                options.first_chain,
                report_iteration,
                signal_exceptions,
                chains=options.chains,
                parallel_chains=options.parallel_chains,
                threads_per_chain=options.threads,
                seed=options.seed,
                warmup=options.warmup,
                samples=options.draws * options.thin,
                thin=options.thin,
                delta=options.adapt_delta,
                max_depth=options.max_treedepth,
                inits=initial_points,
                save_warmup=is_warmup_run,
                init_radius=options.init_radius,
                metric=f"{options.metric_type}_e",
                inv_metric=list(options.chain_inv_metrics) or options.inv_metric,
                step_size=options.step_size,
                adapt_engaged=options.warmup > 0,
                refresh=progress.compute_refresh_interval(options) if options.progress else 0,
            )
    except (RuntimeError, ValueError) as error:
        _reraise_external_error(error)
        raise make_sampling_error(str(error)) from error
    except MemoryError as error:
        raise FrmstanError("The draws do not fit in memory. Reduce draws or chains.") from error


def _unconstrain_initial_values(model: Any, options: SamplerOptions) -> Array | None:
    """Return the initial values in `options` as unconstrained points of `model`, or None if they are random."""
    if not options.chain_inits:
        return None
    return np.array([model.unconstrain(to_stan_json(values)) for values in options.chain_inits])
