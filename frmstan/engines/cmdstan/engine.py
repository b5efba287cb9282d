"""The CmdStan engine, which compiles a program once and runs the executable in one process per chain.

cmdstanpy is used only for compilation. Its sampler interface leaves chains running after an interrupt, has no progress
callback, and modifies `os.environ`. Importing it also takes longer than sampling a small model.
"""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from frmstan.engines import progress, self_check
from frmstan.engines.cache import CachedBuild, EngineCache
from frmstan.engines.cmdstan.approximations import ApproximationAlgorithm
from frmstan.engines.cmdstan.compiler import compile_program, compute_build_key
from frmstan.engines.cmdstan.stan_csv import read_stan_csv, split_variables
from frmstan.engines.cmdstan.subprocesses import ProcessError, run_parallel_commands
from frmstan.engines.cmdstan.toolchain import Toolchain
from frmstan.engines.errors import make_sampling_error
from frmstan.engines.options import SamplerOptions
from frmstan.engines.protocol import SAMPLER_STAT_NAMES, RawDraws
from frmstan.engines.stan_json import to_stan_json
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array

_ITERATION_LINE = re.compile(r"Iteration:\s*(\d+)")
# Lines omitted from error messages: the echoed settings, the boilerplate around each rejection, and ADVI's log.
_BOILERPLATE_LINE = re.compile(
    r"\s*[\w ]+ = .*|\s*\w*\s*|(Informational Message|(but i|I)f this warning|Gradient evaluation took|Adjust your"
    r"|1000 transitions|Rejecting initial|\s*Error evaluating the log prob|\s*Stan can't start|\s*Try specifying).*"
    r"|-+|\s*(EXPERIMENTAL ALGORITHM|This procedure has not|or buggy|Begin stochastic|iter +ELBO|\d+ +-?\d[\d.]* ).*"
)


@dataclass(frozen=True)
class CmdStanEngine:
    """An `Engine` that compiles programs with `toolchain` and stores the executables in `cache`."""

    toolchain: Toolchain
    cache: EngineCache
    stanc_version: str

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "cmdstan", "engine_version": self.toolchain.version, "stanc_version": self.stanc_version}

    def sample(self, program: str, data: Mapping[str, Any], options: SamplerOptions) -> RawDraws:
        """Compile `program` unless it is cached, and run NUTS on `data` with `options`."""
        build, *compile_times = self._compile_with_timing(program, options)
        with self._run_chains(build, data, options) as directory:
            values = _read_chains(directory, "draws", options)
        stats = {name: values.pop(name) for name in SAMPLER_STAT_NAMES}
        return RawDraws(values, stats, *compile_times)

    def run_approximation(
        self, program: str, data: Mapping[str, Any], options: SamplerOptions, algorithm: ApproximationAlgorithm
    ) -> RawDraws:
        """Run `algorithm` on `program` and `data` with `options`, and return its draws as one chain.

        The result's `stats` are the log densities of the model and of the approximation.
        """
        build, *compile_times = self._compile_with_timing(program, options)
        with _create_run_directory(data, options) as directory:
            with (
                _translate_process_errors(algorithm),
                progress.show_spinner(f"Running {algorithm.display_name}", options.progress),
            ):
                for arguments in algorithm.build_argument_lists(options):
                    command = [str(build.executable_path), *arguments]
                    run_parallel_commands([command], directory, self.toolchain.environment, 1, lambda *_: False)
            # Pathfinder's row count is unknown: a failed path writes no draws, and the other paths remain valid.
            row_count = (
                None if algorithm.is_multi_path else algorithm.leading_row_count + options.chains * options.draws
            )
            names, table = read_stan_csv(directory / "draws.csv", row_count, has_timing_footer=algorithm.is_multi_path)
        values = split_variables(names, table[None, algorithm.leading_row_count :])
        stats = {name: values.pop(name) for name in (algorithm.log_density_column, algorithm.log_approximation_column)}
        return RawDraws(values, stats, *compile_times)

    def run_self_check(self, show_progress: bool) -> None:
        """Compile and sample the self-check program, with a spinner if `show_progress`. Raise if the check fails."""
        options = self_check.SELF_CHECK_OPTIONS
        message = f"Checking CmdStan {self.toolchain.version} (first use only)"
        build = self._compile_cached(self_check.SELF_CHECK_PROGRAM, message, show_progress)
        try:
            # The diagnostic file has the gradients that the sampler used, which are of the negative log density.
            diagnostic_argument = "diagnostic_file=gradients-1.csv"
            with self._run_chains(build, self_check.SELF_CHECK_DATA, options, diagnostic_argument) as directory:
                values, diagnostics = (_read_chains(directory, prefix, options) for prefix in ("draws", "gradients"))
            gradients = -np.column_stack([diagnostics["g_mu"][0], diagnostics["g_sigma"][0]])
            remedy = "Remove this CmdStan and run `frmstan cmdstan install`, or use backend='stanli'."
            self_check.verify_density_and_gradient(str(self.toolchain), values, values["lp__"], gradients, remedy)
        except FrmstanError:
            self.cache.remove_build(build.directory.name)  # a repaired toolchain must recompile the program
            raise

    def _compile_with_timing(self, program: str, options: SamplerOptions) -> tuple[CachedBuild, float, float]:
        """Return the build of `program` for `options`, with the wall-clock and CPU seconds spent compiling it."""
        wall_start, cpu_start = time.perf_counter(), _get_child_cpu_seconds()
        message = f"Compiling the model with CmdStan {self.toolchain.version}"
        build = self._compile_cached(program, message, options.progress, is_threaded=options.threads > 1)
        return build, time.perf_counter() - wall_start, _get_child_cpu_seconds() - cpu_start

    def _compile_cached(
        self, program: str, message: str, show_progress: bool, is_threaded: bool = False
    ) -> CachedBuild:
        """Return the cached build of `program`. On a cache miss, compile it, showing `message` if `show_progress`."""

        def populate_build(build: CachedBuild) -> None:
            with progress.show_spinner(message, show_progress):
                compile_program(program, self.toolchain, build, is_threaded)

        return self.cache.get_or_create_build(compute_build_key(program, self.toolchain, is_threaded), populate_build)

    @contextmanager
    def _run_chains(
        self, build: CachedBuild, data: Mapping[str, Any], options: SamplerOptions, *output_arguments: str
    ) -> Iterator[Path]:
        """Run `build` on `data` for each chain in `options`, and yield the temporary directory with the output.

        `output_arguments` are appended to the `output` section of each command line.
        """
        with _create_run_directory(data, options) as directory:
            commands = [
                [str(build.executable_path), *_build_chain_arguments(chain_number, options), *output_arguments]
                for chain_number in range(1, options.chains + 1)
            ]
            with _translate_process_errors(), progress.show_sampling_progress(options) as report_iteration:

                def handle_line(chain_index: int, line: str) -> bool:
                    if match := _ITERATION_LINE.match(line):
                        report_iteration(chain_index + options.first_chain, int(match[1]))
                    return bool(match)

                environment = self.toolchain.environment
                run_parallel_commands(commands, directory, environment, options.parallel_chains, handle_line)
            yield directory


@contextmanager
def _create_run_directory(data: Mapping[str, Any], options: SamplerOptions) -> Iterator[Path]:
    """Yield a temporary directory that contains the input files for `data` and `options`."""
    with tempfile.TemporaryDirectory(prefix="frmstan-") as directory_name:
        with _translate_process_errors():
            _write_inputs(Path(directory_name), data, options)
        yield Path(directory_name)


@contextmanager
def _translate_process_errors(algorithm: ApproximationAlgorithm | None = None) -> Iterator[None]:
    """Convert process and file system errors to `SamplingError`. `algorithm` is None for NUTS."""
    try:
        yield
    except (ProcessError, OSError) as error:
        if isinstance(error, OSError) and error.errno is None:  # not a system call: a signal handler's TimeoutError
            raise
        lines = [line for line in str(error).splitlines() if not _BOILERPLATE_LINE.fullmatch(line)]
        raise make_sampling_error("\n".join(lines), algorithm.display_name if algorithm else "") from None


def _get_child_cpu_seconds() -> float:
    """Return the total CPU time of this process's terminated children."""
    times = os.times()
    return times.children_user + times.children_system


def _write_inputs(directory: Path, data: Mapping[str, Any], options: SamplerOptions) -> None:
    """Write `data`, and the initial values and inverse metric in `options`, to JSON files in `directory`."""
    (directory / "data.json").write_text(to_stan_json(data), encoding="utf-8")
    for chain_number, values in enumerate(options.chain_inits, 1):
        (directory / f"init-{chain_number}.json").write_text(to_stan_json(values), encoding="utf-8")
    if options.inv_metric is not None:
        (directory / "metric.json").write_text(to_stan_json({"inv_metric": options.inv_metric}), encoding="utf-8")


def _build_chain_arguments(chain_number: int, options: SamplerOptions) -> list[str]:
    """Return CmdStan's arguments for the one-based `chain_number` of a run with `options`.

    File names are relative, because CmdStan splits a path at commas.
    """
    metric_file = "metric_file=metric.json" if options.inv_metric is not None else ""
    return f"""
        id={chain_number + options.first_chain - 1} num_threads={options.threads}
        random seed={options.seed} data file=data.json
        init={f"init-{chain_number}.json" if options.chain_inits else options.init_radius}
        method=sample num_samples={options.draws * options.thin} num_warmup={options.warmup} thin={options.thin}
            adapt engaged={int(options.warmup > 0)} delta={options.adapt_delta}
            algorithm=hmc engine=nuts max_depth={options.max_treedepth}
                metric={options.metric_type}_e {metric_file} stepsize={options.step_size or 1}
        output file=draws-{chain_number}.csv sig_figs=17 refresh={progress.compute_refresh_interval(options)}
    """.split()


def _read_chains(directory: Path, file_prefix: str, options: SamplerOptions) -> dict[str, Array]:
    """Read each chain's CSV file with `file_prefix` in `directory`, and return the draws by variable."""
    names, first_table = read_stan_csv(directory / f"{file_prefix}-1.csv", options.draws)
    table = np.empty((options.chains, *first_table.shape))
    table[0] = first_table
    for index in range(1, options.chains):
        _, table[index] = read_stan_csv(directory / f"{file_prefix}-{index + 1}.csv", options.draws)
    return split_variables(names, table)
