"""The model of the predictors that are measured with error. A marginal likelihood is conditional on those columns."""

from dataclasses import replace

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.rebind import drop_likelihood
from frmstan.ir.expr import Data, Parameter
from frmstan.ir.model import Density
from frmstan.ir.traversal import find_nodes


def extract_measurement_model(model: BoundModel) -> BoundModel | None:
    """Return `model` reduced to the densities of its `me()` columns and their parameters, or None if it has none."""
    if not any(map(_is_measurement_density, model.ir.densities)):
        return None
    prior_model = drop_likelihood(model)
    ir = prior_model.ir
    required_parameters = set(
        find_nodes(Parameter, *(density.expr for density in ir.densities if _is_measurement_density(density)))
    )
    densities, is_included = [], False
    for density in ir.densities:
        if density.expr.depends_on_parameters:  # a constant is included if the density before it is
            is_included = required_parameters.issuperset(find_nodes(Parameter, density.expr))
        if is_included:
            densities.append(density)
    measurement_ir = replace(
        ir,
        parameters=tuple(parameter for parameter in ir.parameters if parameter in required_parameters),
        densities=tuple(densities),
        variables=tuple(
            variable
            for variable in ir.variables
            if required_parameters.issuperset(find_nodes(Parameter, variable.symbol))
        ),
        blocks=(),
        priors=(),
    )
    return replace(prior_model, ir=measurement_ir)


def _is_measurement_density(density: Density) -> bool:
    """Return whether `density` is a latent density whose variate is a data column."""
    expr = density.expr
    return density.role == "latent" and expr.depends_on_parameters and isinstance(expr.args[0], Data)
