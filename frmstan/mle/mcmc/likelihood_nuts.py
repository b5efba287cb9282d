"""NUTS on a fit's likelihood: a Stan program whose parameters are the unconstrained coordinates, with no Jacobian."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from frmstan.codegen.explain import format_header
from frmstan.codegen.program import Program
from frmstan.draws.container import Draws
from frmstan.engines import select_engine
from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import Bounds, flatten_draws
from frmstan.ir.expr import Array, Data, Expr, Parameter, const, get_concrete_shape, let
from frmstan.ir.functions.arrays import stack, take_constant
from frmstan.ir.model import Density, GroupBlock, ModelIR, Variable
from frmstan.ir.traversal import find_nodes, substitute
from frmstan.mle.mcmc import results
from frmstan.mle.mcmc.results import ThetaBounds
from frmstan.mle.objective.parameter_vector import OuterParameterVector
from frmstan.mle.solution import MLSolution
from frmstan.notation.sections import build_sections
from frmstan.passes.pipeline import optimize_model
from frmstan.sampling.arguments import SampleArguments, SampleRequest
from frmstan.sampling.nuts import run_nuts

_SECTION = "internal coordinates"
_CENTERED_ONLY_REASON = "its covariance has no prior, so with a non-centered parameterization a log sd could diverge"


def run_likelihood_nuts(
    solution: MLSolution, include_priors: bool, theta_bounds: ThetaBounds | None, arguments: SampleArguments
) -> Draws:
    """Sample the likelihood of `solution`, group effects included, with `arguments` and within any `theta_bounds`.

    With `include_priors`, the density also has the priors of a MAP fit.
    """
    model, initial_values = _build_unconstrained_model(solution, include_priors, theta_bounds)
    if arguments.init is None:
        arguments = replace(arguments, init=initial_values)
    elif not isinstance(arguments.init, str | Real):
        raise FrmstanError(
            'With prior="likelihood" or check_laplace(), sampling starts from the fit and init cannot give values of '
            'parameters. Omit init, or set it to "random" or a radius.'
        )
    request = SampleRequest.from_arguments(arguments)
    target = results.describe_target_density(solution, include_priors, False, theta_bounds)
    header = [*format_header(solution.model.specification, model), f"This program samples {target}."]
    plan = optimize_model(model, reparameterize=True, rewrite=False)
    program = Program.from_plan(plan, header, equation=build_sections(solution.model, include_priors=include_priors))
    engine = select_engine(arguments.backend, arguments.cmdstan, progress=arguments.progress)
    result = run_nuts(program, engine, request)

    parameter_draws = [result.values[variable] for variable in model.variables[len(solution.model.ir.variables) :]]
    points = np.column_stack([flatten_draws(value) for value in parameter_draws])[:, : len(solution.theta)]
    theta_draws = points if theta_bounds else solution.theta_map.from_unstandardized(points)
    provenance = result.provenance | {"target": target}
    if theta_bounds:
        provenance |= theta_bounds.diagnose_draws(solution.theta_map.labels, theta_draws)
    reported_model = solution.model_with_fit_priors if include_priors else solution.likelihood_only_model
    chain_count = request.options.chains
    return results.build_draws(
        solution, reported_model, result.values, chain_count, result.stats, program.code, provenance, theta_draws
    )


def _build_unconstrained_model(
    solution: MLSolution, include_priors: bool, theta_bounds: ThetaBounds | None
) -> tuple[ModelIR, dict[str, float]]:
    """Return the model of `solution` in unconstrained coordinates, and its parameters' values at the estimates.

    The parameters are appended to the model's variables, with the random effects last. With `theta_bounds`, the others
    are the bounded elements of `theta`. `include_priors` adds the priors of a MAP fit.
    """
    objective, model = solution.unstandardized_objective, solution.model.ir
    parameter_vector = objective.parameter_vector
    if theta_bounds:
        parameters, bounded_values = _declare_bounded_theta(solution, theta_bounds)
    else:
        parameters, bounded_values = _declare_coordinates(parameter_vector)
    definitions: dict[Expr, Expr] = dict(bounded_values)
    for parameter, value in parameter_vector.definitions.items():
        definitions[parameter] = let(
            parameter.name, substitute(value, bounded_values), parameter.comment, parameter.section
        )

    log_priors = objective.log_priors if include_priors else []
    densities = [
        density for density in model.densities if density.role in ("likelihood", "latent") or density.expr in log_priors
    ]
    adjustments = [transform.barrier for transform in parameter_vector.transforms.values()]
    if include_priors:
        adjustments += objective.log_jacobians
    if theta_bounds:
        adjustments += [
            Bounds(*bounds).build_support_guard(element)
            for element, bounds in _find_bounded_elements(parameter_vector, bounded_values)
        ]
    densities += [Density("jacobian", expr, section=_SECTION) for expr in adjustments if expr.depends_on_parameters]
    parameters_with_priors = set(find_nodes(Parameter, *log_priors))

    def get_centered_only_reason(block: GroupBlock) -> str:
        has_priors = parameters_with_priors.issuperset(find_nodes(Parameter, block.scale))
        is_proper = has_priors and not _has_partial_prior(solution, block)
        return block.centered_only_reason or ("" if is_proper else _CENTERED_ONLY_REASON)

    overrides: dict[int, dict[str, Any]] = {
        id(block): {"centered_only_reason": get_centered_only_reason(block), "mle_bijectors": {}}
        for block in model.blocks
    }
    latents = [parameter for parameter in model.parameters if parameter in objective.latent_parameters]
    new_model = replace(model, parameters=(), densities=tuple(densities), inverse_transforms={}, priors=())
    new_model = _substitute_recursively(new_model, definitions, overrides, {})

    sampled_parameters = (*parameters, *latents)
    sampled_variables = [
        Variable(
            "sampled",
            parameter,
            tuple(f"sampled__{k}[{index}]" for index in range(math.prod(get_concrete_shape(parameter)))),
        )
        for k, parameter in enumerate(sampled_parameters)
    ]
    point = solution.unstandardize_point(solution.interior_point)
    evaluate = objective.create_evaluator(point.x[None], point.std_normal_effects[None])
    latent_values = [flatten_draws(evaluate(latent))[0] for latent in latents]
    initial_values = np.concatenate([theta_bounds.center if theta_bounds else point.x, *latent_values])
    labels = (label for variable in sampled_variables for label in variable.labels)
    new_model = replace(new_model, parameters=sampled_parameters, variables=(*new_model.variables, *sampled_variables))
    return new_model, dict(zip(labels, initial_values.tolist(), strict=True))


def _has_partial_prior(solution: MLSolution, block: GroupBlock) -> bool:
    """Return whether the priors in `solution` cover only some elements of a covariance parameter of `block`."""
    objective = solution.unstandardized_objective
    transforms = (objective.parameter_vector.transforms[parameter] for parameter in find_nodes(Parameter, block.scale))
    return any(
        transform.link_name and transform.log_jacobian not in objective.log_jacobians for transform in transforms
    )


def _declare_coordinates(parameter_vector: OuterParameterVector) -> tuple[list[Parameter], dict[Expr, Expr]]:
    """Return parameters for the symbols of `parameter_vector`, and definitions of the symbols that have bounds.

    A symbol with bounds is replaced by one bounded scalar for each element.
    """
    parameters: list[Parameter] = []
    definitions: dict[Expr, Expr] = {}
    lower, upper = parameter_vector.lower_bounds, parameter_vector.upper_bounds
    for symbol, indices in parameter_vector.indices.items():
        if np.isinf([lower[indices], upper[indices]]).all():
            parameters.append(symbol)
            continue
        scalars = [
            Parameter(f"{symbol.name}_bounded", Bounds(float(lower[index]), float(upper[index])), section=_SECTION)
            for index in indices
        ]
        parameters += scalars
        value = stack(*scalars) if symbol.shape else scalars[0]
        definitions[symbol] = let(symbol.name, value, symbol.comment, symbol.section)
    return parameters, definitions


def _find_bounded_elements(
    parameter_vector: OuterParameterVector, values: Mapping[Expr, Expr]
) -> Iterator[tuple[Expr, tuple[float, float]]]:
    """Yield each bounded element of `parameter_vector` as an expression of `values`, with its bounds."""
    for symbol, indices in parameter_vector.indices.items():
        for position, index in enumerate(indices):
            bounds = float(parameter_vector.lower_bounds[index]), float(parameter_vector.upper_bounds[index])
            if np.isfinite(bounds).any():
                yield take_constant(values[symbol], position) if symbol.shape else values[symbol], bounds


def _declare_bounded_theta(solution: MLSolution, theta_bounds: ThetaBounds) -> tuple[list[Parameter], dict[Expr, Expr]]:
    """Return a parameter within `theta_bounds` for each element of `solution.theta`, and definitions from those.

    The definitions are those of the objective's unconstrained symbols.
    """
    theta_map, parameters = solution.theta_map, []

    def make_data(name: str, value: Array, comment: str) -> Data:
        return Data(name, np.asarray(value), comment=comment, section=_SECTION)

    for label, center, half_width in zip(theta_map.labels, theta_bounds.center, theta_bounds.half_widths, strict=True):
        bounds = Bounds(
            make_data(f"lower_{label}", center - half_width, f"lower bound of {label}"),
            make_data(f"upper_{label}", center + half_width, f"upper bound of {label}"),
        )
        parameters.append(Parameter(f"{label}_constrained", bounds, section=_SECTION))
    origin = theta_map.to_unstandardized(np.zeros(len(parameters)))

    def build_coordinate(index: int) -> Expr:
        value: Expr = make_data("shift", origin[index], "origin of a coordinate") if origin[index] else const(0)
        for column in np.flatnonzero(weights := theta_map.inverse_matrix[index]):
            name = f"mean_{theta_map.labels[column]}"
            weight = 1 if weights[column] == 1 else make_data(name, weights[column], "undoes the centering")
            value += parameters[column] * weight
        return value

    definitions: dict[Expr, Expr] = {}
    for symbol, indices in solution.unstandardized_objective.parameter_vector.indices.items():
        value = stack(*map(build_coordinate, indices)) if symbol.shape else build_coordinate(indices[0])
        definitions[symbol] = let(symbol.name, value, symbol.comment, symbol.section)
    return parameters, definitions


def _substitute_recursively(
    node: Any, definitions: Mapping[Expr, Expr], overrides: Mapping[int, Any], cache: dict[int, Any]
) -> Any:
    """Return a copy of `node`, any part of a model, with `definitions` substituted in each expression.

    `overrides` has new field values by the `id` of a dataclass instance. `cache` keeps shared instances shared.
    """

    def substitute_child(child: Any) -> Any:
        return _substitute_recursively(child, definitions, overrides, cache)

    if isinstance(node, Expr):
        return substitute(node, definitions)
    if type(node) is tuple:
        return node if node and isinstance(node[0], str) else tuple(map(substitute_child, node))
    if isinstance(node, Mapping):
        return {key: substitute_child(value) for key, value in node.items()}
    if not dataclasses.is_dataclass(node) or isinstance(node, type):
        return node
    if id(node) not in cache:
        old_fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node) if field.init}
        new_fields = {name: substitute_child(value) for name, value in old_fields.items()} | overrides.get(id(node), {})
        cache[id(node)] = node if new_fields == old_fields else replace(node, **new_fields)
    return cache[id(node)]
