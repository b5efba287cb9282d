"""Pilot runs: short NUTS chains on the embedded engine, in sampler coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from frmstan.codegen.program import Program
from frmstan.engines import SamplerOptions
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.ir.expr import Array
from frmstan.passes.cost import estimate_gradient_cost
from frmstan.sampling.adaptation.metric import MAX_DENSE_SIZE, Metric, estimate_metric
from frmstan.sampling.unconstrained import unconstrain_parameters

_LEAPFROG_OVERHEAD = 300  # the overhead of NUTS per step, in additions


@dataclass(frozen=True)
class PilotRun:
    """The draws, sampler statistics, step sizes and final positions of the chains of one pilot run."""

    points: Array  # (chains, iterations, coordinates), including warm-up; non-finite for a draw on a bound
    stats: Mapping[str, Array]
    step_sizes: Array
    final_positions: Array


class PilotRunner:
    """Runs short chains of `program` on `in_process_model`, and evaluates its log density and gradient."""

    def __init__(self, program: Program, in_process_model: InProcessModel, options: SamplerOptions) -> None:
        self.program, self.in_process_model, self.options = program, in_process_model, options
        self.rng = np.random.default_rng([options.seed or 0, 1])
        self.leapfrog_cost = estimate_leapfrog_cost(program, in_process_model.unconstrained_size)

    def run_chains(self, positions: Array, metrics: Sequence[Metric], options: SamplerOptions) -> PilotRun:
        """Run a chain from each of `positions`. `metrics` has one metric for each chain, or one for all."""
        inv_metrics = [metric.inv_metric for metric in metrics]
        if any(inv_metric.ndim == 2 for inv_metric in inv_metrics):
            inv_metrics = [inv_metric if inv_metric.ndim == 2 else np.diag(inv_metric) for inv_metric in inv_metrics]
        options = replace(
            options,
            chains=len(positions),
            seed=int(self.rng.integers(2**31)),
            init=None,
            thin=1,
            max_treedepth=min(options.max_treedepth, self.options.max_treedepth),
            chain_inv_metrics=inv_metrics * (len(positions) // len(inv_metrics)),
        )
        raw_draws, step_sizes = self.in_process_model.run_warmup(positions, options)
        chain_count, iteration_count = raw_draws.stats["lp__"].shape
        values = self.program.extract_parameter_values(raw_draws.values, chain_count * iteration_count)
        points = unconstrain_parameters(self.program.plan, values).reshape(chain_count, iteration_count, -1)
        is_finite = np.isfinite(points[:, -1]).all(axis=1, keepdims=True)
        return PilotRun(points, raw_draws.stats, step_sizes, np.where(is_finite, points[:, -1], positions))

    def estimate_local_metric(
        self, centers: Array, distances: Sequence[float], max_dense_size: int = MAX_DENSE_SIZE
    ) -> Metric:
        """Return a metric from the curvature at `centers`, refined by gradients at each of `distances` in turn."""
        metric, count = Metric(np.ones(self.in_process_model.unconstrained_size)), 8 if max_dense_size else 4
        for distance in distances:
            points = np.stack([center + distance * metric.draw_normal(self.rng, count) for center in centers])
            metric = estimate_metric(points, self.compute_gradients(points), metric, self.leapfrog_cost, max_dense_size)
        return metric

    def compute_gradients(self, points: Array) -> Array:
        """Return the gradient of the log density at each of `points`, whose last axis has the coordinates."""
        rows = points.reshape(-1, points.shape[-1])
        return np.array([self.in_process_model.log_density_gradient(row)[1] for row in rows]).reshape(points.shape)

    def compute_log_densities(self, points: Array) -> Array:
        """Return the log density at each row of `points`, with minus infinity instead of NaN."""
        return np.nan_to_num(
            [self.in_process_model.log_density_gradient(point)[0] for point in points], nan=-np.inf, neginf=-np.inf
        )


def estimate_leapfrog_cost(program: Program, size: int) -> float:
    """Return the cost of one leapfrog step in `size` coordinates, in additions."""
    gradient_cost = estimate_gradient_cost(program.plan.evaluated_exprs)
    return gradient_cost + _LEAPFROG_OVERHEAD + 10 * size
