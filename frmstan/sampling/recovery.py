"""Computes the model's original variables from draws of the optimized plan's parameters."""

import math
from collections.abc import Mapping

import numpy as np

from frmstan.errors import FrmstanError, format_names
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator, RepeatedEvaluator
from frmstan.ir.expr import Array, Expr, Parameter, StdNormalDraw, get_concrete_shape
from frmstan.ir.model import ModelIR, Variable
from frmstan.ir.traversal import find_nodes, walk_nodes
from frmstan.passes.plan import Plan
from frmstan.sampling.unconstrained import constrain_points

_CHUNK_ELEMENT_COUNT = 2**17  # keeps the intermediate arrays in the CPU cache


def recover_variables(
    plan: Plan, parameter_values: Mapping[Parameter, Array], rng: np.random.Generator
) -> dict[Variable, Array]:
    """Return draws of the model's variables from the `parameter_values` of `plan`.

    Marginalized parameters are drawn from their conditional distributions with `rng`.
    """
    draw_count = len(next(iter(parameter_values.values())))
    exprs = {variable: plan.substitute_parameters(variable.symbol) for variable in plan.model.variables}
    values = {variable: np.empty((draw_count, *get_concrete_shape(expr))) for variable, expr in exprs.items()}
    noise_symbols = find_nodes(StdNormalDraw, *exprs.values())
    max_node_size = max(
        (math.prod(get_concrete_shape(node)) for node in walk_nodes(exprs.values()) if node.depends_on_parameters),
        default=1,
    )
    chunk_size = max(1 if max_node_size > 2**16 else 16, _CHUNK_ELEMENT_COUNT // max(max_node_size, 1))
    evaluate = RepeatedEvaluator(list(exprs.values()))
    for start in range(0, draw_count, chunk_size):
        chunk, count = slice(start, start + chunk_size), min(chunk_size, draw_count - start)
        inputs: dict[Expr, Array] = {parameter: value[chunk] for parameter, value in parameter_values.items()}
        inputs |= {symbol: rng.standard_normal((count, *get_concrete_shape(symbol))) for symbol in noise_symbols}
        for variable, value in zip(exprs, evaluate(inputs), strict=True):
            values[variable][chunk] = value
    if nan_labels := [variable.labels[0] for variable, value in values.items() if np.isnan(value.sum())]:
        raise FrmstanError(
            f"Some draws of {format_names(nan_labels)} could not be computed, because the chains reached extreme "
            "values. The posterior may be improper. Give the parameters proper priors."
        )
    return values


def recover_parameters(plan: Plan, points: Array) -> dict[Parameter, Array]:
    """Return the model's parameters at `points`, with the marginalized ones at their conditional means."""
    return recover_at_zero_noise(plan, constrain_points(plan, points))[0]


def recover_at_zero_noise(
    plan: Plan, parameter_values: Mapping[Parameter, Array], *exprs: Expr
) -> tuple[dict[Parameter, Array], list[Array]]:
    """Return the model's parameters and the values of `exprs` at `parameter_values`, with each `StdNormalDraw` at 0."""
    zero_noise = {
        symbol: np.zeros((1, *get_concrete_shape(symbol)))
        for symbol in find_nodes(StdNormalDraw, *plan.recovery_map.values())
    }
    values = Evaluator({**parameter_values, **zero_noise}).evaluate_all(*plan.recovery_map.values(), *exprs)
    parameter_count = len(plan.recovery_map)
    return dict(zip(plan.recovery_map, values[:parameter_count], strict=True)), values[parameter_count:]


def compute_log_joint(model: ModelIR, evaluate: Evaluator) -> Array:
    """Return the log joint density of `model`, up to a constant, at each draw in `evaluate`."""
    terms = evaluate.evaluate_all(*(density.expr for density in model.densities if density.expr.depends_on_parameters))
    return sum((flatten_draws(term).sum(axis=1) for term in terms), np.zeros(1))
