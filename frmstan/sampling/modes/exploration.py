"""Exploratory chains: short independent runs, each with its own metric, from initial points to their typical sets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from frmstan.engines import SamplerOptions
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.sampling.adaptation.metric import ALWAYS_DENSE_SIZE, Metric, estimate_metric
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.modes.segments import ChainSegment, cluster_segments, has_negligible_mass

# The iterations and the maximum tree depth of each window.
_WINDOWS = ((10, 4), (15, 4), (20, 5), (30, 6), (45, 6), (70, 7), (100, 7))
_CONFIRMATION_WINDOWS = 4  # the minimum for a chain that has not merged, because it may just be mixing slowly
_LOW_RISK_WINDOWS, _HIGH_RISK_WINDOWS = 3, 5  # the maximum for a chain whose mass is still negligible
_MIN_TRANSIENT_LOG_MASS_GAP = 12  # a chain this far below the best group may still be in a tail of its mode
_DISCARDED_PROPORTION = 0.25  # at the start of each window, before the step size has adapted


def run_exploratory_chains(runner: PilotRunner, points: Array, is_high_risk: bool) -> list[ChainSegment]:
    """Run a chain from each of `points` until it merges with another or is stationary, and return its last segment.

    With `is_high_risk`, chains of negligible mass run for more windows before they are stopped.
    """
    positions = points.copy()
    metrics = [runner.estimate_local_metric(point[None], (1e-4, 1e-2), max_dense_size=0) for point in points]
    segments: dict[int, ChainSegment] = {}
    active_chains = list(range(len(points)))
    for window, (iteration_count, max_treedepth) in enumerate(_WINDOWS, 1):
        options = replace(
            runner.options, warmup=iteration_count - 1, draws=1, max_treedepth=max_treedepth, step_size=0.5
        )
        results = _run_window(runner, positions[active_chains], [metrics[chain] for chain in active_chains], options)
        for chain, segment in zip(active_chains, results, strict=True):
            segments.pop(chain, None)
            if segment:
                segments[chain], positions[chain] = segment, segment.points[-1]
                draws, gradients = segment.points[None], segment.gradients[None]
                metrics[chain] = estimate_metric(
                    draws, gradients, metrics[chain], runner.leapfrog_cost, ALWAYS_DENSE_SIZE
                )
        active_chains = _select_unresolved(segments, window, is_high_risk) if window > 1 else list(segments)
        if not active_chains:
            break
    return list(segments.values())


def _run_window(
    runner: PilotRunner, positions: Array, metrics: Sequence[Metric], options: SamplerOptions
) -> list[ChainSegment | None]:
    """Run a chain from each of `positions`, and return its finite draws, or None if it fails."""
    try:
        run = runner.run_chains(positions, metrics, options)
    except FrmstanError:  # one chain at extreme values fails the whole call
        if len(positions) == 1:
            return [None]
        return [_run_window(runner, positions[[chain]], [metric], options)[0] for chain, metric in enumerate(metrics)]
    start = round(_DISCARDED_PROPORTION * options.iterations_per_chain)
    draws, log_densities = run.points[:, start:], run.stats["lp__"][:, start:]
    gradients = runner.compute_gradients(draws)
    is_finite = np.isfinite(draws).all(axis=2) & np.isfinite(gradients).all(axis=2) & np.isfinite(log_densities)
    return [
        ChainSegment(*(values[chain, mask] for values in (draws, log_densities, gradients))) if mask.sum() > 3 else None
        for chain, mask in enumerate(is_finite)
    ]


def _select_unresolved(segments: dict[int, ChainSegment], window: int, is_high_risk: bool) -> list[int]:
    """Return the keys of the `segments` whose chains must continue after the window number `window`."""
    groups = cluster_segments(list(segments.values()), is_provisional=True)
    unresolved: list[ChainSegment] = []
    for group in groups:
        representative = group[0]
        if has_negligible_mass(group, groups):
            window_limit = _HIGH_RISK_WINDOWS if is_high_risk else _LOW_RISK_WINDOWS
            if window < window_limit:
                unresolved += [segment for segment in group if segment.is_drifting or segment is representative]
            continue
        unresolved += [segment for segment in group if segment.is_drifting]
        has_other_mode = any(other is not group and not has_negligible_mass(other, groups) for other in groups)
        # More windows for one chain cost far less than estimating the mass of a spurious mode.
        is_transient = len(group) == 1 and representative.log_mass < groups[0][0].log_mass - _MIN_TRANSIENT_LOG_MASS_GAP
        if has_other_mode and (window < _CONFIRMATION_WINDOWS or representative.is_mixing_slowly or is_transient):
            unresolved.append(representative)
    return [chain for chain, segment in segments.items() if segment in unresolved]
