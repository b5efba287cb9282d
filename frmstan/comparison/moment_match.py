"""Moment matching for the rows in which PSIS-LOO is unreliable."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.comparison.elpd_result import ElpdResult
from frmstan.comparison.loo_waic import replace_loo_estimates
from frmstan.comparison.plan_density import (
    PlanLogDensity,
    compute_draws_per_batch,
    evaluate_in_batches,
    unconstrain_draws,
)
from frmstan.draws.container import Draws
from frmstan.draws.edits import JOINT_DENSITY
from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import unflatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, StdNormalDraw, get_concrete_shape
from frmstan.ir.traversal import expand_definitions, find_nodes
from frmstan.passes.pipeline import optimize_model
from frmstan.prediction import quantities
from frmstan.prediction.chunked_evaluator import ChunkedEvaluator
from frmstan.prediction.context import PredictionContext
from frmstan.sampling.unconstrained import constrain_points
from frmstan.stats.moment_matching import MomentMatcher
from frmstan.stats.slices import make_slices

_TARGET_PARETO_K = 0.5  # stopping at the threshold would favor estimates of k that are too low by chance


def validate_moment_matching_fit(draws: Draws) -> None:
    """Raise an error unless `draws` follow the posterior density of their model."""
    draws.edit.validate_result(JOINT_DENSITY)
    provenance = draws.provenance
    if provenance.get("approximate") or "target" in provenance:
        raise FrmstanError(
            "Moment matching needs draws from the model's exact posterior, but these are approximate or from a "
            "maximum-likelihood fit. Use the result of model.sample()."
        )
    if provenance.get("is_relabeled"):
        raise FrmstanError(
            "The draws of this mixture were relabeled, so they do not follow the model's density, which moment "
            "matching needs. Use loo(reloo=True), or give each component a different prior."
        )


def apply_moment_matching(
    result: ElpdResult, context: PredictionContext, k_threshold: float, rng: np.random.Generator
) -> ElpdResult:
    """Return `result`, the PSIS-LOO of `context`, with new estimates where Pareto k exceeds `k_threshold`.

    A row keeps its estimate unless moment matching lowers its Pareto k. `rng` draws the marginalized parameters.
    """
    if not len(indices := np.flatnonzero(result.pareto_k > k_threshold)):
        return result
    posterior = _UnconstrainedPosterior(context)
    matcher = MomentMatcher(posterior.draw_points(rng), posterior.compute_log_density)
    observed_rows = np.flatnonzero(quantities.get_observed_mask(context))
    pareto_k, r_eff, estimates = result.pareto_k, result.pointwise["r_eff"].to_numpy(), {}
    for index in indices.tolist():
        log_lik = partial(posterior.compute_log_lik, int(observed_rows[index]))
        estimate = matcher.estimate_loo(log_lik, r_eff[index], min(k_threshold, _TARGET_PARETO_K))
        if estimate.pareto_k < pareto_k[index] and math.isfinite(estimate.elpd):
            estimates[index] = estimate
    return replace_loo_estimates(result, estimates)


@dataclass(frozen=True)
class _EvaluatorSource:
    """A `ValueSource` without replacements, whose values are those of `evaluate_full`."""

    evaluate_full: Callable[[Expr], Array]

    def prepare_expr(self, expr: Expr) -> None:
        pass

    def has_replacement(self, node: Expr) -> bool:
        return False


class _UnconstrainedPosterior:
    """The posterior of `context` in the optimizer's default coordinates, in which it is closest to normal.

    A point consists of those coordinates, followed by the standard normal variates from which the optimizer recovers
    the parameters that it marginalizes.
    """

    def __init__(self, context: PredictionContext) -> None:
        self._context, self._plan = context, optimize_model(context.model.ir, "auto", True)
        self._sampled_points = unconstrain_draws(context.draws, self._plan)
        if not np.isfinite(self._sampled_points).all() or not np.ptp(self._sampled_points, axis=0).all():
            raise FrmstanError(
                "A parameter is constant across draws, or has a draw exactly on its bound, so moment matching is not "
                "possible. Check fit.diagnose(), or use loo(reloo=True)."
            )
        self._log_density = PlanLogDensity(self._plan, self._sampled_points)
        self._log_lik = expand_definitions(self._plan.substitute_parameters(quantities.build_log_lik_expr(context)))
        self._noise_shapes = {node: get_concrete_shape(node) for node in find_nodes(StdNormalDraw, self._log_lik)}
        sizes = [self._sampled_points.shape[1], *map(math.prod, self._noise_shapes.values())]
        self._sampled_slice, *self._noise_slices = make_slices(sizes)
        self._noise_size = sum(sizes[1:])
        self._batch_size = compute_draws_per_batch(context.evaluator.find_unchunked_nodes(self._log_lik))

    def draw_points(self, rng: np.random.Generator) -> Array:
        """Return the posterior draws as points, with standard normal variates from `rng`."""
        return np.hstack([self._sampled_points, rng.standard_normal((len(self._sampled_points), self._noise_size))])

    def compute_log_density(self, points: Array) -> Array:
        """Return the unnormalized log posterior density at `points`."""
        noise = points[:, self._sampled_slice.stop :]
        return self._log_density(points[:, self._sampled_slice]) - 0.5 * np.vecdot(noise, noise)

    def compute_log_lik(self, row: int, points: Array) -> Array:
        """Return the log likelihood of the row at index `row`, at `points`."""
        return evaluate_in_batches(partial(self._evaluate_row, row), points, self._batch_size)

    def _evaluate_row(self, row: int, points: Array) -> Array:
        """Return the result of `compute_log_lik` for one batch of `points`."""
        noise = {
            node: unflatten_draws(points[:, indices], shape)
            for (node, shape), indices in zip(self._noise_shapes.items(), self._noise_slices, strict=True)
        }
        source = _EvaluatorSource(Evaluator({**constrain_points(self._plan, points), **noise}))
        row_dimension, row_count = self._context.submodels[0].response.row_count, self._context.row_count
        evaluator = ChunkedEvaluator(source, row_dimension, row_count, len(points)).select_rows(np.array([row]))
        return evaluator.compute_array(quantities.to_quantity(self._log_lik))[:, 0]
