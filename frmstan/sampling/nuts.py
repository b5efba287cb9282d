"""Samples a program with NUTS, and returns draws of the model's variables from all modes of non-negligible mass."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from frmstan.codegen.program import Program
from frmstan.engines import Engine, RawDraws
from frmstan.engines.stanli.engine import StanliEngine
from frmstan.ir.expr import Array
from frmstan.ir.model import Variable
from frmstan.sampling.adaptation.configure import SamplerInitializer
from frmstan.sampling.arguments import SampleRequest
from frmstan.sampling.attempts import ModeSampler, SamplingAttempt
from frmstan.sampling.distributed_engine import DistributedEngine
from frmstan.sampling.modes.search import ModeSearch
from frmstan.sampling.modes.stratification import combine_modes
from frmstan.stats.screening import ScreeningResult
from frmstan.version import __version__


@dataclass(frozen=True, eq=False)
class SamplerResult:
    """The draws of the model's variables, with the sampler statistics, the Stan program and the provenance."""

    values: dict[Variable, Array]  # (chains * draws, *shape), ordered by chain
    stats: dict[str, Array]  # (chains, draws)
    stan_code: str
    provenance: dict[str, Any]
    convergence: ScreeningResult | None = None  # the diagnostics of `values`, if sampling has computed them


def run_nuts(
    program: Program, engine: Engine, request: SampleRequest, executor: Executor | None = None
) -> SamplerResult:
    """Sample `program` on `engine` with the settings in `request`. With `executor`, each chain is a task."""
    engine = DistributedEngine(engine, executor) if executor else engine
    data = program.build_data(recover=False)
    initializer, problems = SamplerInitializer.try_create(program, data, request)
    sampler = ModeSampler(program, engine, data, request, initializer)
    search = initializer.mode_search if initializer else None
    attempts = _sample_modes(sampler, search, request)
    problems |= search.problems if search else {}
    if initializer and len(attempts) > 1:
        combined = combine_modes(initializer.runner, initializer.weighted_modes, attempts)
        values, stats, mode_provenance = combined.values, combined.stats, combined.provenance
        problems = combined.problems | problems
    else:
        values, stats, mode_provenance = attempts[0].values, attempts[0].raw_draws.stats, {}
    if numerical_warning := max(attempt.numerical_warning for attempt in attempts):
        problems["numerical"] = numerical_warning
    provenance = {
        **build_provenance(program, engine, sampler.first_raw_draws, bool(initializer)),
        **request.to_provenance(),
        "exploratory_chains": search.chain_count if search else 0,
        "discarded_modes": search.discarded_count if search else 0,
        **mode_provenance,
        "warmup_iterations": max(attempt.warmup_iterations for attempt in attempts),
        "final_adapt_delta": max(attempt.options.adapt_delta for attempt in attempts),
        "final_thin": max(attempt.options.thin for attempt in attempts),
        "divergences_before_retry": sampler.divergences_before_retry,
        "metric": attempts[0].options.metric_type,
        "problems": problems,
    }
    # `rerun_until_converged` has computed diagnostics for an extendable request, but only within each mode's region.
    first_attempt, draw_count = attempts[0], request.options.chains * request.options.draws
    is_screened = request.is_extendable and len(attempts) == 1 and len(first_attempt.region_draw_indices) == draw_count
    return SamplerResult(values, stats, program.code, provenance, first_attempt.convergence if is_screened else None)


def _sample_modes(sampler: ModeSampler, search: ModeSearch | None, request: SampleRequest) -> list[SamplingAttempt]:
    """Return the final attempt for each mode, after checking poorly mixing chains for modes that `search` missed."""
    attempts = sampler.run_first_attempts()
    if (
        search
        and request.is_extendable
        and any(attempt.convergence.is_poor(attempt.mode_weight) for attempt in attempts)
    ):
        if search.degeneracy_filter.has_spike:  # a longer run would not converge either
            return attempts
        points = np.concatenate([attempt.points for attempt in attempts])
        log_densities = np.concatenate([attempt.raw_draws.stats["lp__"] for attempt in attempts])
        if search.revise_modes(points, log_densities):
            attempts = sampler.run_first_attempts()
    return [sampler.rerun_until_converged(attempt) for attempt in attempts]


def build_provenance(program: Program, engine: Engine, raw_draws: RawDraws, has_initializer: bool) -> dict[str, Any]:
    """Return the software versions, the hashes of `program` and its data, and the compilation times in `raw_draws`.

    `has_initializer` is whether the embedded engine was used to initialize the sampler.
    """
    return {
        "frmstan_version": __version__,
        **engine.description,
        "set_up_engine": f"stanli {StanliEngine().description['engine_version']}" if has_initializer else "",
        "program_sha256": hashlib.sha256(program.code.encode()).hexdigest(),
        "data_sha256": _hash_data(program.build_data()),
        "compile_seconds": raw_draws.compile_seconds,
        "compile_cpu_seconds": raw_draws.compile_cpu_seconds,
    }


def _hash_data(data: Mapping[str, Any]) -> str:
    """Return the SHA-256 hash of the names, shapes and values in `data`."""
    digest = hashlib.sha256()
    for name, value in data.items():
        digest.update(f"{name}{np.shape(value)}".encode())
        digest.update(np.ascontiguousarray(value, dtype="<f8").data)
    return digest.hexdigest()
