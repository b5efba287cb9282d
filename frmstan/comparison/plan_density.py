"""The unnormalized log posterior density in a plan's unconstrained coordinates, and draws in those coordinates."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import RepeatedEvaluator
from frmstan.ir.expr import Array, Expr, get_concrete_shape
from frmstan.ir.traversal import walk_nodes
from frmstan.passes.plan import Plan
from frmstan.sampling.density_check import CHECK_POINT_COUNT, MAX_LOG_DENSITY_ERROR, compute_density_errors
from frmstan.sampling.unconstrained import constrain_points, to_sampler_coordinates
from frmstan.stats.chunking import iterate_slices

_MAX_BATCH_ELEMENTS = 2**18


class PlanLogDensity:
    """The log density of `plan` as a function of unconstrained points, up to a constant.

    It evaluates the optimized densities, and verifies them against the model's at `check_points`, a few of the
    unconstrained `draws`.
    """

    def __init__(self, plan: Plan, draws: Array) -> None:
        terms = [density.expr for density in plan.target_densities if density.expr.depends_on_parameters]
        self._plan, self._evaluate_terms = plan, RepeatedEvaluator(terms)
        self._batch_size = compute_draws_per_batch(walk_nodes(terms))
        self.check_points = draws[:: math.ceil(len(draws) / CHECK_POINT_COUNT)]
        errors = compute_density_errors(plan, self.check_points, self._evaluate(self.check_points))
        if (max_error := np.nanmax(np.abs(errors), initial=0)) > MAX_LOG_DENSITY_ERROR:
            raise FrmstanError(
                f"The optimized log density differs from the model's by {max_error:.2g} at these draws, so the result "
                "would be wrong. Rescale the response and the predictors, or use tighter priors."
            )

    def __call__(self, points: Array) -> Array:
        return evaluate_in_batches(self._evaluate, points, self._batch_size)

    def _evaluate(self, points: Array) -> Array:
        """Return the sum of the optimized densities and the constraints' log-Jacobians at `points`."""
        parameter_values = constrain_points(self._plan, points)
        log_jacobian = sum(
            parameter.constraint.compute_log_jacobian(value) for parameter, value in parameter_values.items()
        )
        term_values = self._evaluate_terms(dict(parameter_values.items()))
        return np.asarray(log_jacobian + sum(flatten_draws(values).sum(axis=1) for values in term_values))


def evaluate_in_batches(log_density: Callable[[Array], Array], points: Array, batch_size: int) -> Array:
    """Apply `log_density` to `batch_size` of `points` at a time. As in Stan, it is -inf where it is undefined."""

    def evaluate_batch(batch: Array) -> Array:
        try:
            with np.errstate(all="ignore"):
                return log_density(batch)
        except np.linalg.LinAlgError:
            if len(batch) == 1:
                return np.array([-np.inf])
            # One failed factorization aborts the batch, so bisect to isolate it.
            return np.concatenate([evaluate_batch(half) for half in np.array_split(batch, 2)])

    values = np.concatenate([evaluate_batch(points[batch]) for batch in iterate_slices(len(points), batch_size)])
    return np.where(np.isfinite(values), values, -np.inf)


def compute_draws_per_batch(nodes: Iterable[Expr]) -> int:
    """Return the number of draws for which the value of the largest of `nodes` fits in one batch, at least 1."""
    sizes = [math.prod(get_concrete_shape(node)) for node in nodes if node.depends_on_parameters]
    return max(1, _MAX_BATCH_ELEMENTS // max([1, *sizes]))


def unconstrain_draws(draws: Draws, plan: Plan) -> Array:
    """Return `draws` in the unconstrained coordinates of `plan`, as draws by coordinates."""
    parameters = plan.model.parameters
    batch_size = compute_draws_per_batch(walk_nodes([*parameters, *plan.inverse_map.values()]))
    batches = (
        draws.create_evaluator(batch).evaluate_all(*parameters) for batch in iterate_slices(draws.ndraws, batch_size)
    )
    return np.concatenate(
        [to_sampler_coordinates(plan, dict(zip(parameters, batch, strict=True))) for batch in batches]
    )
