"""Converts between a plan's parameters and sampler coordinates: the unconstrained vector that Stan samples."""

from collections.abc import Mapping

import numpy as np

from frmstan.codegen.program import Program
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Parameter, get_concrete_shape
from frmstan.ir.traversal import find_nodes
from frmstan.passes.plan import Plan
from frmstan.stats.slices import make_slices


def get_parameter_slices(plan: Plan) -> dict[Parameter, slice]:
    """Return the slice of the unconstrained vector for each parameter of `plan`."""
    sizes = (
        parameter.constraint.get_unconstrained_size(get_concrete_shape(parameter)) for parameter in plan.parameters
    )
    return dict(zip(plan.parameters, make_slices(sizes), strict=True))


def constrain_points(plan: Plan, points: Array) -> dict[Parameter, Array]:
    """Return the constrained value of each parameter of `plan` at each row of `points`."""
    return {
        parameter: parameter.constraint.constrain(points[:, indices], get_concrete_shape(parameter))
        for parameter, indices in get_parameter_slices(plan).items()
    }


def to_engine_inits(program: Program, points: Array) -> list[dict[str, Array]]:
    """Convert each row of `points` to one chain's initial values: constrained, and keyed by the names in `program`."""
    names, values = program.lowered.parameter_names, constrain_points(program.plan, points)
    return [{names[parameter]: value[chain] for parameter, value in values.items()} for chain in range(len(points))]


def unconstrain_parameters(plan: Plan, values: Mapping[Parameter, Array]) -> Array:
    """Return one unconstrained point per draw of `values`. A parameter that is absent or on a bound is non-finite."""
    draw_count = max((len(value) for value in values.values()), default=1)
    points = np.full((draw_count, max(indices.stop for indices in get_parameter_slices(plan).values())), np.nan)
    with np.errstate(all="ignore"):
        for parameter, indices in get_parameter_slices(plan).items():
            if parameter in values:
                points[:, indices] = parameter.constraint.unconstrain(values[parameter])
    return points


def to_sampler_coordinates(plan: Plan, values: Mapping[Parameter, Array]) -> Array:
    """Convert `values` of the model's parameters to the sampler coordinates of `plan`.

    A coordinate that depends on a parameter that is not in `values` is non-finite.
    """
    inputs = dict(values)
    for parameter, expr in plan.inverse_map.items():
        if all(dependency in inputs for dependency in find_nodes(Parameter, expr)):
            inputs[parameter] = Evaluator(inputs)(expr)
    return unconstrain_parameters(plan, inputs)
