"""Estimates the posterior mass of each mode, by bridge sampling within its region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.adaptation.warmup import MIN_WARMUP_CHAINS, WarmupState
from frmstan.sampling.modes.degeneracy import DegeneracyFilter
from frmstan.sampling.modes.label_switching import compute_median_and_scale
from frmstan.sampling.modes.partition import ModePartition
from frmstan.sampling.modes.segments import ChainSegment, has_distinct_location, is_separated
from frmstan.sampling.recovery import recover_variables
from frmstan.sampling.unconstrained import constrain_points
from frmstan.stats.bridge_sampling import estimate_log_normalizer
from frmstan.stats.convergence import rhat

MIN_MODE_WEIGHT = 2e-4  # less than one of the default 4,000 draws
_TRIAL_BATCHES, _TRIAL_BATCH_LENGTH = 4, 50
_MIN_MEAN_RESIDENCE_TIME = 8  # iterations; NUTS mixes across the boundary of a region that it leaves sooner
_SUMMARY_DRAWS = 60
_MIN_BRIDGE_DRAWS = 40
_MAX_TRIAL_RHAT, _MAX_LOG_MASS_ERROR = 2.5, 1.0  # the final run of each mode has stricter checks


@dataclass(frozen=True, eq=False)
class PosteriorMode:
    """A mode's sampler state and draws, and the estimate of its unnormalized log mass."""

    warmup_state: WarmupState
    points: Array  # the draws within the mode's region, ordered by chain
    chain_count: int = 1  # the number of exploratory chains that reached the mode
    log_mass: float = 0.0
    log_mass_error: float = 0.0


@dataclass(frozen=True)
class WeightedModes:
    """The `modes` of a posterior, and a `partition` with one region for each.

    If `partition` is None, there is one mode, whose chains are unrestricted.
    """

    modes: Sequence[PosteriorMode]
    partition: ModePartition | None = None
    discarded_count: int = 0


def make_mode(runner: PilotRunner, segments: Sequence[ChainSegment]) -> PosteriorMode:
    """Return a mode from the first of `segments` and all other stationary ones."""
    points = [segment.points for segment in segments if segment is segments[0] or not segment.is_drifting]
    return PosteriorMode(WarmupState.from_segments(runner, segments), np.vstack(points), len(segments))


def estimate_mode_weights(
    runner: PilotRunner, groups: Sequence[Sequence[ChainSegment]], degeneracy_filter: DegeneracyFilter
) -> WeightedModes:
    """Sample each of `groups` within its own region and estimate its mass, dropping duplicate and negligible modes.

    If an estimate is unreliable, return a single mode whose chains are distributed over all groups.
    """
    modes, discarded_count = [make_mode(runner, group) for group in groups], 0
    while len(modes) > 1:
        partition = ModePartition([mode.points for mode in modes])
        trials = [_run_trial(mode, partition, region) for region, mode in enumerate(modes)]
        if transient_modes := [mode for mode, trial in zip(modes, trials, strict=True) if trial is None]:
            # A region between two others can make all three too narrow, so drop only the half with fewest chains.
            dropped = sorted(transient_modes, key=lambda mode: -mode.chain_count)[len(transient_modes) // 2 :]
            modes = [trial or mode for mode, trial in zip(modes, trials, strict=True) if mode not in dropped]
            continue
        modes = _select_distinct(runner, [trial for trial in trials if trial], degeneracy_filter)
        if len(modes) < len(trials):
            continue
        estimated_modes = [estimate_mode_mass(runner, mode, partition, region) for region, mode in enumerate(modes)]
        modes = _discard_negligible(estimated_modes)
        discarded_count += len(estimated_modes) - len(modes)
        if len(modes) == len(estimated_modes):
            is_reliable = all(map(_is_reliable, modes))
            return WeightedModes(modes, partition, discarded_count) if is_reliable else _pool_groups(runner, groups)
    modes[0].warmup_state.is_in_region = None
    return WeightedModes(modes, None, discarded_count)


def estimate_mode_mass(
    runner: PilotRunner, mode: PosteriorMode, partition: ModePartition, region: int
) -> PosteriorMode:
    """Return `mode` with the log integral of the density over `region`, by bridge sampling from `mode.points`."""

    def compute_log_density(points: Array) -> Array:
        is_inside, log_densities = partition.is_in_region(region, points), np.full(len(points), -np.inf)
        log_densities[is_inside] = runner.compute_log_densities(points[is_inside])
        return log_densities

    if len(mode.points) < _MIN_BRIDGE_DRAWS:
        return replace(mode, log_mass=math.nan, log_mass_error=math.inf)
    with np.errstate(all="ignore"):
        log_mass, error = estimate_log_normalizer(
            compute_log_density, split_into_chains(mode.points, MIN_WARMUP_CHAINS), runner.rng
        )
    return replace(mode, log_mass=log_mass, log_mass_error=error)


def normalize_mode_masses(modes: Sequence[PosteriorMode]) -> tuple[Array, Array]:
    """Return the weight of each of `modes`, and a matrix of errors by the delta method.

    Entry (i, j) is the error in weight i that results from the error in log mass j.
    """
    log_masses, errors = np.array([(mode.log_mass, mode.log_mass_error) for mode in modes]).T
    weights = np.exp(log_masses - np.logaddexp.reduce(log_masses))
    return weights, (np.diag(weights) - np.outer(weights, weights)) * errors


def split_into_chains(draws: Array, chain_count: int) -> Array:
    """Split `draws` along the first axis into `chain_count` chains of equal length, dropping the remainder."""
    length = len(draws) // chain_count
    return draws[: chain_count * length].reshape(chain_count, length, *draws.shape[1:])


def _run_trial(mode: PosteriorMode, partition: ModePartition, region: int) -> PosteriorMode | None:
    """Return `mode` with new draws from `region`, or None if its chains fail or quickly leave the region."""
    warmup_state = mode.warmup_state
    warmup_state.is_in_region = partial(partition.is_in_region, region)
    try:
        if warmup_state.has_converged is None:
            warmup_state.run_adaptation()
            warmup_state.tune_step_size(warmup_state.runner.options.adapt_delta)
        batches = [
            warmup_state.advance_chains(warmup=0, draws=_TRIAL_BATCH_LENGTH).points for _ in range(_TRIAL_BATCHES)
        ]
    except FrmstanError:  # Stan finds no step size on a plateau or in a spike
        return None
    points: Array = np.stack(batches, axis=1)  # (chains, batches, iterations, coordinates)
    is_inside: Array = np.asarray(np.isfinite(points).all(axis=3))
    exit_count = np.sum(np.diff(is_inside.astype(int), axis=2, prepend=1) < 0)
    if is_inside.sum() < max(_MIN_MEAN_RESIDENCE_TIME * exit_count, _MIN_BRIDGE_DRAWS):
        return None
    return replace(mode, points=points[is_inside])


def _summarize_trial(runner: PilotRunner, mode: PosteriorMode) -> ChainSegment:
    """Return evenly spaced draws of `mode` as a segment."""
    points = mode.points[np.linspace(0, len(mode.points) - 1, _SUMMARY_DRAWS).astype(int)]
    return ChainSegment(points, runner.compute_log_densities(points), runner.compute_gradients(points))


def _select_distinct(
    runner: PilotRunner, trials: Sequence[PosteriorMode], degeneracy_filter: DegeneracyFilter
) -> list[PosteriorMode]:
    """Drop each of `trials` that is on a plateau, overlaps an earlier one, or differs only in internal parameters."""
    plan, distinct_modes = runner.program.plan, []
    segments = [_summarize_trial(runner, mode) for mode in trials]
    summaries: list[tuple[ChainSegment, Array, Array]] = []
    for mode, segment, is_plateau in zip(trials, segments, degeneracy_filter.find_plateaus(segments), strict=True):
        if is_plateau:
            continue
        # The sign of a reduced-rank term's loadings gives mirror images of a mode, with equal reported variables.
        values = recover_variables(plan, constrain_points(plan, segment.points), runner.rng)
        location, scale = compute_median_and_scale(values)
        if all(
            is_separated(other, segment) and has_distinct_location(location, scale / 4, other_location, other_scale / 4)
            for other, other_location, other_scale in summaries
        ):
            summaries.append((segment, location, scale))
            distinct_modes.append(mode)
    return distinct_modes


def _discard_negligible(modes: Sequence[PosteriorMode]) -> list[PosteriorMode]:
    """Return the `modes` whose weight may exceed `MIN_MODE_WEIGHT`, or whose mass could not be estimated."""
    margins = [3 * mode.log_mass_error for mode in modes]
    max_lower_bound = np.fmax.reduce([mode.log_mass - margin for mode, margin in zip(modes, margins, strict=True)])
    threshold = max_lower_bound + math.log(MIN_MODE_WEIGHT)
    return [mode for mode, margin in zip(modes, margins, strict=True) if not mode.log_mass + margin < threshold]


def _is_reliable(mode: PosteriorMode) -> bool:
    """Return whether the error of the log mass of `mode` and the R-hat of its draws are within their limits."""
    rhats = rhat(np.moveaxis(split_into_chains(mode.points, MIN_WARMUP_CHAINS), 2, 0))
    return mode.log_mass_error < _MAX_LOG_MASS_ERROR and bool(np.all(rhats < _MAX_TRIAL_RHAT))


def _pool_groups(runner: PilotRunner, groups: Sequence[Sequence[ChainSegment]]) -> WeightedModes:
    """Return one mode whose chains start in all `groups`, so that R-hat detects it if they do not mix."""
    return WeightedModes([make_mode(runner, [segment for group in groups for segment in group])])
