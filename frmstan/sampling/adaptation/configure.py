"""Converts the user's settings to the engine's options: initial values, metric, step size and warm-up length."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from frmstan.codegen.program import Program
from frmstan.engines import SamplerOptions
from frmstan.engines.errors import SamplingError
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.sampling.adaptation import initial_values
from frmstan.sampling.adaptation.metric import Metric
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.adaptation.warmup import WarmupState
from frmstan.sampling.arguments import SampleRequest
from frmstan.sampling.modes.mass import PosteriorMode, WeightedModes
from frmstan.sampling.modes.risks import find_multimodality_risks, has_likelihood
from frmstan.sampling.modes.search import ModeSearch, describe_search_failure
from frmstan.sampling.unconstrained import to_engine_inits
from frmstan.user_code.solver_limits import limit_solver_steps

FALLBACK_WARMUP_ITERATIONS = 500  # of Stan's own adaptation, for chains that do not converge with a shared metric


class SamplerInitializer:
    """Finds the modes and adapts the sampler to each. `mode_search` is None if the user's `init` disables it."""

    def __init__(self, runner: PilotRunner, request: SampleRequest, provided_points: Array | None) -> None:
        self.runner, self._request = runner, request
        self.mode_search: ModeSearch | None = None
        is_optimized = runner.program.plan.is_optimized
        if provided_points is None:
            self.mode_search = ModeSearch(runner)
            return
        positions = initial_values.jitter_points(
            runner.in_process_model, provided_points, request.init_jitter, runner.rng
        )
        if is_optimized and request.has_initial_estimate:
            self.mode_search = ModeSearch(runner, positions)
        elif is_optimized:
            self._provided_mode = PosteriorMode(WarmupState.from_positions(runner, positions), positions)
        else:
            unit_metric = Metric(np.ones(runner.in_process_model.unconstrained_size))
            self._provided_mode = PosteriorMode(WarmupState(runner, positions, unit_metric), positions)

    @classmethod
    def try_create(
        cls, program: Program, data: Mapping[str, Any], request: SampleRequest
    ) -> tuple[SamplerInitializer | None, dict[str, str]]:
        """Return an initializer for `request`, or None if the engine must initialize the chains, and any problems."""
        inits = request.options.chain_inits
        if request.init_jitter and not inits:
            raise FrmstanError("init_jitter adds noise to the initial values in init. Pass those values, or omit it.")
        provided_points = initial_values.convert_user_inits(program.plan, inits) if inits else None
        if not program.plan.is_optimized and provided_points is None:
            return None, {}
        try:
            pilot_code = limit_solver_steps(program.code, program.plan.model.user_functions.source)
            in_process_model = InProcessModel(pilot_code, data, request.options.seed)
        except FrmstanError as error:  # CmdStan may still run the program
            if inits:
                raise
            return None, describe_search_failure(f"The embedded engine could not load the program: {error}")
        try:
            return cls(PilotRunner(program, in_process_model, request.options), request, provided_points), {}
        except SamplingError as error:  # a run from other initial values may still succeed
            if inits:
                raise
            return None, describe_search_failure(f"A pilot run failed: {error}")

    @property
    def weighted_modes(self) -> WeightedModes:
        """The modes that the search found, or a single mode at the user's initial values."""
        return self.mode_search.weighted_modes if self.mode_search else WeightedModes([self._provided_mode])

    def make_options(self, warmup_state: WarmupState) -> SamplerOptions:
        """Return the options for the first run from `warmup_state`, and adapt it unless Stan's warm-up will run."""
        options = self._request.options
        plan = self.runner.program.plan
        if not self._request.warmup and plan.is_optimized:
            is_low_risk = self.mode_search and has_likelihood(plan.model) and not find_multimodality_risks(plan.model)
            with suppress(FrmstanError):  # the engine's own warm-up then either succeeds or reports the error
                if warmup_state.has_converged is None:
                    warmup_state.run_adaptation(min_windows=1 if is_low_risk else 2)
                if warmup_state.has_converged:
                    return self.tune_options(warmup_state, options)
            options = replace(options, warmup=FALLBACK_WARMUP_ITERATIONS)
        return self._set_positions(warmup_state, replace(options, inv_metric=warmup_state.metric.sds**2))

    def tune_options(
        self, warmup_state: WarmupState, options: SamplerOptions, is_rerun: bool = False
    ) -> SamplerOptions:
        """Return `options` with `warmup=0`, and with the metric, tuned step size and positions of `warmup_state`.

        With `is_rerun`, the step size is tuned on longer pilot runs.
        """
        warmup_state.tune_step_size(options.adapt_delta, is_precise=is_rerun)
        options = replace(
            options, warmup=0, inv_metric=warmup_state.metric.inv_metric, step_size=warmup_state.step_size
        )
        return self._set_positions(warmup_state, options)

    def _set_positions(self, warmup_state: WarmupState, options: SamplerOptions) -> SamplerOptions:
        """Return `options` with the chain positions of `warmup_state` as `init`."""
        return replace(options, init=to_engine_inits(self.runner.program, warmup_state.positions[: options.chains]))
