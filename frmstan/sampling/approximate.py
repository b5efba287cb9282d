"""Runs Pathfinder, the Laplace approximation or ADVI on the same program that NUTS would sample."""

from dataclasses import replace

import numpy as np

from frmstan.codegen.program import Program
from frmstan.engines import Engine
from frmstan.engines.cmdstan.approximations import APPROXIMATION_ALGORITHMS, ApproximationAlgorithm
from frmstan.engines.cmdstan.engine import CmdStanEngine
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.expr import Array
from frmstan.sampling.adaptation import initial_values
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.arguments import SampleRequest
from frmstan.sampling.density_check import check_density
from frmstan.sampling.modes.search import ModeSearch
from frmstan.sampling.nuts import SamplerResult, build_provenance
from frmstan.sampling.recovery import recover_variables
from frmstan.sampling.unconstrained import to_engine_inits

_MAX_OPTIMIZER_ITERATIONS = 300
_MODE_OFFSET_RADIUS = 1e-3  # CmdStan's line search fails if it starts exactly at the mode


def run_approximation(program: Program, engine: Engine, request: SampleRequest) -> tuple[SamplerResult, Array]:
    """Run `request.algorithm` for `program` on `engine`, and return the draws and their log importance ratios.

    A ratio is the model's density divided by the approximation's density.
    """
    assert isinstance(engine, CmdStanEngine)
    algorithm, plan, data = APPROXIMATION_ALGORITHMS[request.algorithm], program.plan, program.build_data(recover=False)
    if algorithm.is_centered_at_mode and any(
        plan.has_original_density(block.density) and block.scale.depends_on_parameters for block in plan.model.blocks
    ):
        raise FrmstanError(
            "Centered random effects have no mode: their density is unbounded as the effects and their sd go to 0. "
            "Use reparameterize='auto', or another algorithm."
        )
    runner = PilotRunner(program, InProcessModel(program.code, data, request.options.seed), request.options)
    options = replace(request.options, init=to_engine_inits(program, _find_initial_points(runner, request, algorithm)))
    raw_draws = engine.run_approximation(program.code, data, options, algorithm)
    lp, log_approximation = (
        raw_draws.stats[name][0] for name in (algorithm.log_density_column, algorithm.log_approximation_column)
    )
    parameter_values, is_finite = program.extract_parameter_values(raw_draws.values, len(lp)), np.isfinite(lp)
    if not is_finite.all() and not (algorithm.needs_resampling and is_finite.any()):
        raise FrmstanError(
            f"{(~is_finite).sum():,} of the draws from {algorithm.display_name} have a non-finite log density "
            "under the model. Omit algorithm to sample with NUTS."
        )
    indices = np.flatnonzero(is_finite)
    if algorithm.needs_resampling:  # multithreaded paths write their draws in a nondeterministic order
        indices = indices[np.argsort(lp[indices])]
    parameter_values, lp = {parameter: value[indices] for parameter, value in parameter_values.items()}, lp[indices]
    if numerical_warning := check_density(
        program, runner.in_process_model, parameter_values, lp, engine.description["engine"]
    ):
        emit_warning(numerical_warning)
    provenance = build_provenance(program, engine, raw_draws, has_initializer=True) | {
        "algorithm": algorithm.display_name,
        "approximate": True,
        "seed": options.seed,
        "threads": options.threads,
    }
    values = recover_variables(plan, parameter_values, np.random.default_rng([options.seed or 0, 2]))
    return SamplerResult(values, {"lp__": lp[None]}, program.code, provenance), lp - log_approximation[indices]


def _find_initial_points(runner: PilotRunner, request: SampleRequest, algorithm: ApproximationAlgorithm) -> Array:
    """Return the initial points for `algorithm`: from `request.init` if it is set, or else from the mode search.

    Pathfinder estimates the curvature along its optimization path, so it starts at draws from around the mode. The
    other algorithms start next to the mode itself, if the density is bounded.
    """
    plan, in_process_model, options, rng = runner.program.plan, runner.in_process_model, request.options, runner.rng
    if options.chain_inits:
        return initial_values.jitter_points(
            in_process_model, initial_values.convert_user_inits(plan, options.chain_inits), request.init_jitter, rng
        )
    if request.init is not None:
        return initial_values.draw_feasible_points(
            in_process_model, np.zeros((options.chains, in_process_model.unconstrained_size)), options.init_radius, rng
        )
    modes = ModeSearch(runner).weighted_modes.modes
    if len(modes) > 1:
        raise FrmstanError(
            f"The posterior has {len(modes)} modes, and {algorithm.display_name} cannot estimate their weights. "
            "Omit algorithm to sample with NUTS, or select one mode with init."
        )
    positions = modes[0].warmup_state.positions[: options.chains]
    if algorithm.is_multi_path or not initial_values.has_bounded_density(plan):
        return positions
    optimum = in_process_model.find_mode(positions[0], _MAX_OPTIMIZER_ITERATIONS)
    return initial_values.draw_feasible_points(
        in_process_model, np.tile(optimum, (options.chains, 1)), _MODE_OFFSET_RADIUS, rng
    )
