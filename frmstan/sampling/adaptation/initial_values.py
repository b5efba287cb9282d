"""Initial points in sampler coordinates: the working model's estimates, the user's values, and random points."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frmstan.engines.stanli.engine import InProcessModel
from frmstan.errors import FrmstanError, format_suggestion
from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.constraints.bounds import Bounds, flatten_draws, unflatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Parameter, get_concrete_shape, is_call_to
from frmstan.ir.traversal import has_any_node, walk_nodes
from frmstan.passes.plan import Plan
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.sampling.unconstrained import get_parameter_slices, to_sampler_coordinates, unconstrain_parameters

_MAX_ATTEMPTS = 100  # as in Stan
_OVERDISPERSION = 2
COLLAPSED_LOG_SHRINKAGE = 12


def jitter_points(in_process_model: InProcessModel, points: Array, sd: float, rng: np.random.Generator) -> Array:
    """Add normal noise with standard deviation `sd` to all rows of `points` except the first."""
    jittered = np.vstack([points[:1], points[1:] + sd * rng.standard_normal(points[1:].shape)])
    return draw_feasible_points(in_process_model, jittered, 0, rng)


def draw_feasible_points(
    in_process_model: InProcessModel, centers: Array, radius: float, rng: np.random.Generator
) -> Array:
    """Draw a point within `radius` of each row of `centers`, retrying until the log density and gradient are finite.

    A non-finite coordinate of `centers` is replaced by a uniform draw from -2 to 2, as in Stan.
    """
    points = np.empty_like(centers)
    for chain, center in enumerate(centers):
        has_center = np.isfinite(center)
        for attempt in range(_MAX_ATTEMPTS):
            noise = rng.uniform(-1, 1, in_process_model.unconstrained_size) * np.where(
                has_center, radius * 0.8**attempt, 2
            )
            points[chain] = np.where(has_center, center, 0) + noise
            if is_feasible(in_process_model, points[chain]):
                break
    return points


def is_feasible(in_process_model: InProcessModel, point: Array) -> bool:
    """Return whether the log density and its gradient are finite at `point`."""
    return bool(np.isfinite(np.append(*in_process_model.log_density_gradient(point))).all())


def estimate_initial_point(plan: Plan) -> Array:
    """Return the working model's estimates in the sampler coordinates of `plan`, with NaN where it has none."""
    fit = fit_working_model(plan.model)
    return to_sampler_coordinates(plan, fit.collect_estimates()) if fit else unconstrain_parameters(plan, {})


def has_bounded_density(plan: Plan) -> bool:
    """Return whether all latent effects in `plan` are non-centered or marginalized.

    The joint density of centered effects and their scale is unbounded as both go to 0.
    """
    latent_densities = (
        density.expr for density in plan.target_densities if density.role == "latent" and density.expr.shape
    )
    has_centered_block = any(plan.has_original_density(block.density) for block in plan.model.blocks)
    return not has_centered_block and all(is_call_to(expr, std_normal.log_density) for expr in latent_densities)


def compute_log_shrinkage(plan: Plan, point: Array, reference: Array) -> float:
    """Return the largest log of the factor by which a scale parameter is smaller at `point` than at `reference`."""
    is_scale = np.zeros(len(point), dtype=bool)
    for parameter, indices in get_parameter_slices(plan).items():
        constraint = parameter.constraint
        is_scale[indices] = isinstance(constraint, Bounds) and list(constraint.finite_endpoints) == ["lower"]
    return float(np.max(reference - point, where=is_scale, initial=0))


def shrink_step(in_process_model: InProcessModel, center: Array, step: Array) -> Array:
    """Return `center + step`, halving `step` until the log density is at least that of an overdispersed draw."""
    threshold = in_process_model.log_density_gradient(center)[0] - _OVERDISPERSION**2 * (
        in_process_model.unconstrained_size + 10
    )
    points = (center + step * 0.5**halvings for halvings in range(50))
    return next((point for point in points if in_process_model.log_density_gradient(point)[0] > threshold), center)


def convert_user_inits(plan: Plan, inits: Sequence[Mapping[str, Array]]) -> Array:
    """Convert `inits`, which are keyed by brms's variable names, to the sampler coordinates of `plan`.

    An omitted parameter gets the working model's estimate, or else 0 on the unconstrained scale.
    """
    model, fit = plan.model, fit_working_model(plan.model)
    origin_values = {parameter: _constrain_origin(parameter) for parameter in model.parameters}
    defaults = Evaluator(origin_values | (fit.collect_estimates() if fit else {}))
    elements_by_label = {
        label: (variable, index) for variable in model.variables for index, label in enumerate(variable.labels)
    }
    points = []
    for init in inits:
        values: dict[Any, Array] = {}
        for label, value in init.items():
            if label not in elements_by_label or value.shape:
                advice = (
                    "Pass one number per name."
                    if label in elements_by_label
                    else format_suggestion(label, elements_by_label)
                )
                raise FrmstanError(
                    f"init must map variable names to numbers, but its entry '{label}' is invalid. {advice}"
                )
            variable, index = elements_by_label[label]
            if variable.symbol not in values:
                values[variable.symbol] = flatten_draws(defaults(variable.symbol)).astype(float)
            values[variable.symbol][0, index] = value
        values = {symbol: unflatten_draws(value, get_concrete_shape(symbol)) for symbol, value in values.items()}
        points.append(_build_initial_point(plan, values, defaults))
    return np.concatenate(points)


def _constrain_origin(parameter: Parameter) -> Array:
    """Return the value of `parameter` whose unconstrained coordinates are all 0."""
    constraint, shape = parameter.constraint, get_concrete_shape(parameter)
    return constraint.constrain(np.zeros((1, constraint.get_unconstrained_size(shape))), shape)


def _build_initial_point(plan: Plan, values: dict[Expr, Array], defaults: Evaluator) -> Array:
    """Return the point for one chain's `values`, using `defaults` for the parameters that they do not determine."""
    model = plan.model
    variable_symbols = {variable.symbol for variable in model.variables}

    def is_derived(parameter: Parameter, expr: Expr) -> bool:
        """Return whether `expr` computes `parameter` from a variable in `values` that depends on that parameter."""
        provided_nodes = (
            node for node in walk_nodes([expr], lambda node: node not in variable_symbols) if node in values
        )
        return parameter not in values and any(has_any_node(node, {parameter}) for node in provided_nodes)

    derived = {parameter: expr for parameter, expr in model.inverse_transforms.items() if is_derived(parameter, expr)}
    inputs = {symbol: defaults(symbol) for symbol in {*model.parameters, *variable_symbols} - set(derived)} | values
    evaluate = Evaluator(inputs, derived)
    try:
        point = to_sampler_coordinates(plan, {parameter: evaluate(parameter) for parameter in model.parameters})
    except np.linalg.LinAlgError:
        point = np.array([[np.nan]])
    if not np.isfinite(point).all():
        raise FrmstanError(
            "A value in init is on or outside its parameter's bounds. Use a value within the bounds, or omit it."
        )
    return point
