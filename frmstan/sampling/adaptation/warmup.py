"""Warms up the chains of one mode together on the embedded engine, until their shared metric converges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from frmstan.ir.expr import Array
from frmstan.sampling.adaptation.metric import Metric, estimate_metric
from frmstan.sampling.adaptation.pilot_runs import PilotRun, PilotRunner
from frmstan.sampling.modes.segments import ChainSegment

MIN_WARMUP_CHAINS = 4  # fewer would need longer windows, at the same cost
# With fewer than 150 iterations, the embedded engine adapts only the step size, and not the metric.
_WINDOW_LENGTHS = (30, 50, 100, 140, 140)
_DISCARDED_ITERATIONS = 5  # at the start of each window, before the step size has adapted
_STEP_SIZE_ITERATIONS = 15
_REFIT_DRAW_COUNT = 400
_METRIC_TOLERANCE = 0.25  # for the change in a log scale between two windows


@dataclass
class WarmupState:
    """The positions, metric and step size of one mode's chains.

    If `is_in_region` is set, draws outside the mode's region are ignored, and a chain that leaves it restarts inside.
    """

    runner: PilotRunner
    positions: Array  # one for each chain, unconstrained
    metric: Metric
    is_in_region: Callable[[Array], Array] | None = None
    step_size: float = 0.5
    iteration_count: int = 0
    mean_leapfrog_count: float = 1  # in the last run
    has_converged: bool | None = None  # None until `run_adaptation` has run

    @classmethod
    def from_segments(cls, runner: PilotRunner, segments: Sequence[ChainSegment]) -> WarmupState:
        """Start from dispersed draws of `segments`, so that R-hat can detect a difference between the segments."""
        segments = [segments[0], *(segment for segment in segments[1:] if not segment.is_drifting)]
        points, gradients = np.full((2, len(segments), *max(segment.points.shape for segment in segments)), np.nan)
        for index, segment in enumerate(segments):
            points[index, : len(segment.points)] = segment.points
            gradients[index, : len(segment.points)] = segment.gradients
        fallback = Metric(np.where(segments[0].scale > 0, segments[0].scale, 1))
        metric = estimate_metric(points, gradients, fallback, runner.leapfrog_cost)
        locations: Array = np.array([segment.location for segment in segments]) / metric.sds
        order = [0]  # farthest-point ordering of the segments
        while len(order) < len(segments):
            distances: Array = np.min([np.linalg.norm(locations - locations[index], axis=1) for index in order], axis=0)
            distances[order] = -1
            order.append(int(distances.argmax()))
        positions = []
        for chain in range(max(runner.options.chains, MIN_WARMUP_CHAINS)):
            repeat, rank = divmod(chain, len(order))
            draws = segments[order[rank]].points
            positions.append(draws[-1 - (3 * repeat) % len(draws)])
        return cls(runner, np.array(positions), metric)

    @classmethod
    def from_positions(cls, runner: PilotRunner, positions: Array) -> WarmupState:
        """Start from `positions`, with the covariance of the Laplace approximation there as the metric."""
        positions = np.resize(positions, (max(len(positions), MIN_WARMUP_CHAINS), positions.shape[1]))
        return cls(runner, positions, runner.estimate_local_metric(positions, distances=(1e-4, 1e-2, 0.3)))

    def run_adaptation(self, min_windows: int = 1) -> None:
        """Adapt the metric and the step size for at least `min_windows` windows, and set `has_converged`."""
        for window, length in enumerate(_WINDOW_LENGTHS, 1):
            run = self.advance_chains(warmup=length - 1, draws=1, max_treedepth=6 + window)
            self.step_size = float(np.median(run.step_sizes))
            points, log_densities = (values[:, _DISCARDED_ITERATIONS:] for values in (run.points, run.stats["lp__"]))
            gradients, previous = self.runner.compute_gradients(points), self.metric
            self.metric = estimate_metric(points, gradients, previous, self.runner.leapfrog_cost)
            change = np.abs(np.log(self.metric.sds / previous.sds))
            # Use the 98th percentile: among thousands of scales, some always change by chance.
            is_stable = np.sort(change)[int(0.98 * len(change))] < _METRIC_TOLERANCE
            quantities = np.dstack([log_densities, points[:, :, :50]])
            self.has_converged = _is_rhat_acceptable(quantities, np.isfinite(points).all(axis=2))
            if window >= min_windows and is_stable and self.has_converged:
                break

    def refit_metric(self, points: Array) -> None:
        """Estimate the metric from the `points` of a full run, which may cover regions that the warm-up missed."""
        if len(points) > _REFIT_DRAW_COUNT:
            points = self.runner.rng.choice(points, _REFIT_DRAW_COUNT, replace=False)[None]
            gradients = self.runner.compute_gradients(points)
            self.metric = estimate_metric(points, gradients, self.metric, self.runner.leapfrog_cost)

    def tune_step_size(self, adapt_delta: float, is_precise: bool = False) -> None:
        """Tune the step size to the mean acceptance rate that Stan's adaptation reaches for `adapt_delta`.

        Each update assumes a normal posterior. With `is_precise`, the pilot runs are four times as long.
        """
        target = 1 - 0.6 * (1 - adapt_delta)
        for _ in range(4):
            run = self.advance_chains(warmup=0, draws=_STEP_SIZE_ITERATIONS * (4 if is_precise else 1))
            acceptance = float(np.clip(run.stats["accept_stat__"].mean(), 0.05, 0.999))
            factor = math.sqrt(NormalDist().inv_cdf(target / 2) / NormalDist().inv_cdf(acceptance / 2))
            self.step_size *= min(factor, 2) ** 0.85
            if abs(math.log(factor)) < 0.2:
                break

    def advance_chains(self, warmup: int, draws: int, max_treedepth: int = 30) -> PilotRun:
        """Run the chains for `warmup` + `draws` iterations. Points outside the region are NaN in the result."""
        options = replace(
            self.runner.options, warmup=warmup, draws=draws, max_treedepth=max_treedepth, step_size=self.step_size
        )
        run = self.runner.run_chains(self.positions, [self.metric], options)
        self.iteration_count += warmup + draws
        self.mean_leapfrog_count = float(run.stats["n_leapfrog__"].mean())
        positions = run.final_positions
        if self.is_in_region:
            is_inside = self.is_in_region(run.points)
            restarts = np.vstack([self.positions, run.points[is_inside]])
            has_left = ~is_inside[:, -1]
            positions[has_left] = self.runner.rng.choice(restarts, has_left.sum())
            run.points[~is_inside] = np.nan
        self.positions = positions
        return run


def _is_rhat_acceptable(values: Array, is_valid: Array) -> bool:
    """Return whether an approximate split R-hat of `values` shows convergence, ignoring draws that are not `is_valid`.

    `values` has shape (chains, iterations, quantities).
    """
    if not is_valid.any():
        return False
    values = np.where(is_valid[:, :, None], values, values[is_valid].mean(axis=0))
    half = values.shape[1] // 2
    halves = np.concatenate([values[:, :half], values[:, -half:]])
    with np.errstate(all="ignore"):
        ratio = halves.mean(axis=1).var(axis=0, ddof=1) / halves.var(axis=1, ddof=1).mean(axis=0)
    return bool(np.all(ratio < 1))
