"""Samples each mode on the engine, and reruns it after divergences or until it has converged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from frmstan.codegen.program import Program
from frmstan.draws.convergence import check_convergence
from frmstan.engines import Engine, RawDraws, SamplerOptions
from frmstan.errors import print_notice
from frmstan.ir.expr import Array, Parameter
from frmstan.ir.model import Variable
from frmstan.sampling.adaptation.configure import FALLBACK_WARMUP_ITERATIONS, SamplerInitializer
from frmstan.sampling.adaptation.pilot_runs import estimate_leapfrog_cost
from frmstan.sampling.adaptation.warmup import WarmupState
from frmstan.sampling.arguments import SampleRequest
from frmstan.sampling.density_check import check_density
from frmstan.sampling.modes.mass import normalize_mode_masses, split_into_chains
from frmstan.sampling.recovery import recover_variables
from frmstan.sampling.unconstrained import to_engine_inits, unconstrain_parameters
from frmstan.stats.screening import MAX_RHAT, MIN_ESS, ScreeningResult

RETRY_ADAPT_DELTA = 0.98
_MAX_THIN_FACTOR, _MAX_THIN_STEP = 128, 10
# The budget of all reruns is the larger of a multiple of an unthinned run and an operation count (about 30 s).
_MAX_RELATIVE_COST, _MAX_ABSOLUTE_COST = 6, 1e10
_TARGET_ESS = 900  # near MIN_ESS, R-hat is often above MAX_RHAT by chance
_READAPTATION_RHAT = 1.1
_DISJOINT_RHAT = 1.5  # above this, chains do not overlap, so their ESS cannot predict the required run length


@dataclass(frozen=True, eq=False)
class SamplingAttempt:
    """One run of the engine for one mode. `convergence` and `divergence_count` cover only the mode's region."""

    program: Program
    options: SamplerOptions
    raw_draws: RawDraws
    warmup_state: WarmupState | None
    mode_weight: float  # the mode's proportion of the posterior mass
    numerical_warning: str = ""

    @cached_property
    def parameter_values(self) -> dict[Parameter, Array]:
        """The draws of the plan's parameters, ordered by chain."""
        return self.program.extract_parameter_values(self.raw_draws.values, self.options.chains * self.options.draws)

    @cached_property
    def points(self) -> Array:
        """The draws in sampler coordinates, with shape (chains, draws, coordinates)."""
        return split_into_chains(unconstrain_parameters(self.program.plan, self.parameter_values), self.options.chains)

    @cached_property
    def region_draw_indices(self) -> Array:
        """The indices of the draws within the mode's region, among all draws ordered by chain."""
        if not (self.warmup_state and self.warmup_state.is_in_region):
            return np.arange(self.options.chains * self.options.draws)
        return np.flatnonzero(self.warmup_state.is_in_region(self.points))

    @property
    def region_points(self) -> Array:
        return self.points.reshape(-1, self.points.shape[2])[self.region_draw_indices]

    @cached_property
    def values(self) -> dict[Variable, Array]:
        """The draws of the model's variables, including those outside the mode's region."""
        return recover_variables(
            self.program.plan, self.parameter_values, np.random.default_rng([self.options.seed or 0, 2])
        )

    @cached_property
    def convergence(self) -> ScreeningResult:
        """The R-hat and ESS of the draws within the mode's region."""
        values, chain_count = self.values, self.options.chains
        if len(self.region_draw_indices) < chain_count:
            return ScreeningResult(np.zeros(1, dtype=int), np.full(1, np.nan), np.zeros(1))
        if len(self.region_draw_indices) < chain_count * self.options.draws:
            indices = split_into_chains(self.region_draw_indices, chain_count).ravel()
            values = {variable: value[indices] for variable, value in values.items()}
        return check_convergence(self.program.plan.model, values, chain_count)

    @property
    def divergence_count(self) -> int:
        return int(self.raw_draws.stats["divergent__"].ravel()[self.region_draw_indices].sum())

    @property
    def warmup_iterations(self) -> int:
        return self.options.warmup + (self.warmup_state.iteration_count if self.warmup_state else 0)

    @cached_property
    def cost_per_thin(self) -> float:
        """The estimated cost of a run of this length with `thin=1`, in additions."""
        leapfrog_cost = estimate_leapfrog_cost(self.program, self.points.shape[2])
        return max(float(self.raw_draws.stats["n_leapfrog__"].sum()), 1) * leapfrog_cost


class ModeSampler:
    """Runs `engine` for each mode that `initializer` has found, or for the whole posterior if that is None."""

    def __init__(
        self,
        program: Program,
        engine: Engine,
        data: Mapping[str, Any],
        request: SampleRequest,
        initializer: SamplerInitializer | None,
    ) -> None:
        self._program, self._engine, self._request, self._initializer = program, engine, request, initializer
        self._data = initializer.runner.in_process_model if initializer else data
        self._run_count = 0
        self.first_raw_draws: RawDraws  # only the first run includes the compilation time
        self.divergences_before_retry = 0

    def run_first_attempts(self) -> list[SamplingAttempt]:
        """Sample each mode once, and return the attempts."""
        initializer, options = self._initializer, self._request.options
        if initializer is None:
            return [self._run_attempt(options, None, 1.0)]
        modes = initializer.weighted_modes.modes
        if len(modes) > 1 and options.progress:
            print_notice(
                f"The posterior has {len(modes)} modes. Sampling each, to combine them in proportion to their mass."
            )
        return [
            self._run_attempt(initializer.make_options(mode.warmup_state), mode.warmup_state, float(weight))
            for mode, weight in zip(modes, normalize_mode_masses(modes)[0], strict=True)
        ]

    def rerun_until_converged(self, attempt: SamplingAttempt) -> SamplingAttempt:
        """Rerun `attempt` after divergences, and until it converges or the budget is spent. Return the last run."""
        request, extension_cost = self._request, 0.0
        can_retry = self._program.plan.is_optimized and request.adapt_delta is None
        while True:
            options, should_retry = attempt.options, can_retry and attempt.divergence_count > 0
            if not should_retry and (
                not request.is_extendable or attempt.convergence.is_acceptable(attempt.mode_weight)
            ):
                return attempt
            unextended_cost = attempt.cost_per_thin * request.options.thin
            budget = (
                max(_MAX_RELATIVE_COST * unextended_cost, _MAX_ABSOLUTE_COST * attempt.mode_weight) - extension_cost
            )
            if should_retry:
                can_retry, options = False, replace(options, adapt_delta=RETRY_ADAPT_DELTA)
                self.divergences_before_retry += attempt.divergence_count
                cause = f"Divergent transitions: {attempt.divergence_count}. Sampling once more"
            else:
                max_thin = min(int(budget / attempt.cost_per_thin), _MAX_THIN_FACTOR * request.options.thin)
                thin = _choose_thin(attempt, max_thin)
                # Chains that disagree may converge if Stan adapts a separate metric for each.
                should_readapt = not options.warmup and attempt.convergence.max_rhat > _READAPTATION_RHAT
                if should_readapt and max_thin >= options.thin:
                    options = replace(options, warmup=FALLBACK_WARMUP_ITERATIONS)
                    thin = thin or min(2 * options.thin, max_thin)
                if not thin:
                    return attempt
                options, cause = replace(options, thin=thin), "The chains have not converged yet. Sampling again"
            can_continue = not (options.warmup or attempt.divergence_count) and attempt.mode_weight == 1
            # Chains that narrowly miss the convergence criteria continue with the same settings.
            if not can_continue or attempt.convergence.is_poor() or options.thin % attempt.options.thin:
                options = self._retune_options(attempt, options, budget)
                # The new metric may avoid the maximum tree depth, which the earlier draws would still report.
                can_continue &= bool(attempt.raw_draws.stats["treedepth__"].max() < options.max_treedepth)
            thin_factor, remainder = divmod(options.thin, attempt.options.thin)
            is_continued = can_continue and thin_factor > 1 and not remainder
            if options.progress:
                print_notice(f"{cause}, with adapt_delta={options.adapt_delta:g} and thin={options.thin}.")
            options = self._continue_chains(attempt, options)
            attempt = self._run_attempt(
                options, attempt.warmup_state, attempt.mode_weight, attempt if is_continued else None
            )
            if not should_retry or options.thin > request.options.thin:
                extension_cost += attempt.cost_per_thin * options.thin

    def _retune_options(self, attempt: SamplingAttempt, options: SamplerOptions, budget: float) -> SamplerOptions:
        """Tune `options` on the draws of `attempt` unless Stan's warm-up runs, and limit `thin` to fit `budget`."""
        warmup_state, cost_per_thin = attempt.warmup_state, attempt.cost_per_thin
        if self._initializer and warmup_state and not options.warmup:
            if attempt.convergence.is_poor(attempt.mode_weight) or attempt.divergence_count:
                warmup_state.refit_metric(attempt.region_points)
            options = self._initializer.tune_options(warmup_state, options, is_rerun=True)
            cost_per_thin *= warmup_state.mean_leapfrog_count / attempt.raw_draws.stats["n_leapfrog__"].mean()
        thin = max(min(options.thin, int(budget / cost_per_thin)), self._request.options.thin)
        return replace(options, thin=thin)

    def _continue_chains(self, attempt: SamplingAttempt, options: SamplerOptions) -> SamplerOptions:
        """Return `options` with the last draws of `attempt` as `init`, if all are finite and within the region."""
        last_indices = options.draws * np.arange(1, options.chains + 1) - 1
        if np.isfinite(attempt.points[:, -1]).all() and np.isin(last_indices, attempt.region_draw_indices).all():
            return replace(options, init=to_engine_inits(self._program, attempt.points[:, -1]))
        return options

    def _run_attempt(
        self,
        options: SamplerOptions,
        warmup_state: WarmupState | None,
        mode_weight: float,
        previous: SamplingAttempt | None = None,
    ) -> SamplingAttempt:
        """Run the engine with `options`, and check the log density.

        If `previous` is set, its draws are thinned to `options.thin` and reused, and only the remainder is sampled.
        """
        if self._run_count:  # reusing the seed would correlate the draws of different modes
            seed = np.random.default_rng([self._request.options.seed or 0, 3, self._run_count]).integers(2**31)
            options = replace(options, seed=int(seed))
        if options.warmup and options.inv_metric is not None and options.inv_metric.ndim == 2:
            options = replace(options, inv_metric=np.diag(options.inv_metric).copy(), step_size=None)
        step = options.thin // previous.options.thin if previous else 0
        retained_count = options.draws // step if step else 0
        raw_draws = self._engine.sample(
            self._program.code, self._data, replace(options, draws=options.draws - retained_count)
        )
        if previous:
            raw_draws = _prepend_draws(raw_draws, previous.raw_draws, slice(0, step * retained_count, step))
        if not self._run_count:
            self.first_raw_draws = raw_draws
        self._run_count += 1
        parameter_values = self._program.extract_parameter_values(raw_draws.values, raw_draws.stats["lp__"].size)
        engine_name = self._engine.description["engine"]
        numerical_warning = check_density(
            self._program, self._data, parameter_values, raw_draws.stats["lp__"].ravel(), engine_name
        )
        return SamplingAttempt(self._program, options, raw_draws, warmup_state, mode_weight, numerical_warning)


def _prepend_draws(raw_draws: RawDraws, previous: RawDraws, selection: slice) -> RawDraws:
    """Return `raw_draws` with the `selection` of each chain of `previous` prepended."""
    values, stats = (
        {
            name: np.concatenate([previous_arrays[name][:, selection], draws], axis=1)
            for name, draws in new_arrays.items()
        }
        for previous_arrays, new_arrays in ((previous.values, raw_draws.values), (previous.stats, raw_draws.stats))
    )
    return replace(raw_draws, values=values, stats=stats)


def _choose_thin(attempt: SamplingAttempt, max_thin: int) -> int | None:
    """Return the `thin` at which `attempt` is expected to converge, or None if `max_thin` is far too small."""
    convergence, thin = attempt.convergence, attempt.options.thin
    ess = max(convergence.min_ess, 1e-3) / attempt.mode_weight
    if convergence.max_rhat > _DISJOINT_RHAT or max_thin <= thin or 2 * max_thin < thin * MIN_ESS / ess:
        return None
    rhat_factor = 1.5 * attempt.mode_weight * (convergence.max_rhat - 1) / (MAX_RHAT - 1)
    return min(math.ceil(thin * np.clip(max(_TARGET_ESS / ess, rhat_factor), 2, _MAX_THIN_STEP)), max_thin)
