"""The joint log density of data and parameters, including all constants, in a plan's unconstrained coordinates."""

import math

import numpy as np

from frmstan.comparison.evidence.prior_constants import compute_log_prior_normalizer
from frmstan.comparison.plan_density import PlanLogDensity
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, StdNormalDraw, get_concrete_shape
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI
from frmstan.ir.traversal import find_nodes
from frmstan.passes.plan import Plan
from frmstan.sampling.density_check import compute_log_target
from frmstan.sampling.unconstrained import constrain_points


class JointLogDensity:
    """The joint log density of `plan`, as a function of unconstrained points.

    It evaluates the optimized densities, which are fast but omit constants. The constant is recovered by comparing
    them with the model's unoptimized densities at a few of the unconstrained `draws`.
    """

    def __init__(self, plan: Plan, draws: Array) -> None:
        self._unnormalized = PlanLogDensity(plan, draws)
        points = self._unnormalized.check_points
        offsets = compute_log_target(plan, constrain_points(plan, points))[0] - self._unnormalized(points)
        self._constant = float(np.median(offsets)) + _compute_omitted_constant(plan)

    def __call__(self, points: Array) -> Array:
        return self._unnormalized(points) + self._constant


def _compute_omitted_constant(plan: Plan) -> float:
    """Return the constant that `compute_log_target` omits for `plan`.

    It consists of the densities without parameters, the Gaussian integral over the marginalized parameters, and the
    normalizing constants of the priors.
    """
    constant_densities = sum(
        evaluate_constant(density.expr).sum()
        for density in plan.model.densities
        if not density.expr.depends_on_parameters
    )
    marginalized_count = sum(
        math.prod(get_concrete_shape(node)) for node in find_nodes(StdNormalDraw, *plan.recovery_map.values())
    )
    return float(constant_densities + marginalized_count * LOG_SQRT_TWO_PI - compute_log_prior_normalizer(plan.model))
