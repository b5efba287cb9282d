"""The estimates of a fit as initial values for NUTS."""

from frmstan.binding.bound_model import BoundModel
from frmstan.errors import emit_warning, format_names
from frmstan.ir.constraints.bounds import Bounds, flatten_draws
from frmstan.ir.expr import Parameter
from frmstan.mle.objective.theta_map import get_labels_by_symbol
from frmstan.mle.solution import MLSolution

_RELATIVE_MARGIN = 1e-3  # between a bound and a clipped value


def compute_initial_values(solution: MLSolution) -> dict[str, float]:
    """Return the estimated variables of `solution` by label, with the group effects at their conditional modes."""
    point = solution.interior_point
    values = solution.objective.evaluate_variables(point.x[None], point.std_normal_effects[None])
    return {
        label: element
        for variable, value in values.items()
        if variable.symbol.depends_on_parameters
        for label, element in zip(variable.labels, flatten_draws(value)[0].tolist(), strict=True)
    }


def clip_initial_values(values: dict[str, float], model: BoundModel) -> dict[str, float]:
    """Return the `values` that `model` estimates, moved inside the bounds of its priors. Warn if any is moved."""
    estimated_labels = {
        label for variable in model.ir.variables if variable.symbol.depends_on_parameters for label in variable.labels
    }
    clipped, moved_labels = {label: value for label, value in values.items() if label in estimated_labels}, []
    for symbol, labels in get_labels_by_symbol(model.ir).items():
        if (
            isinstance(symbol, Parameter)
            and isinstance(symbol.constraint, Bounds)
            and symbol.constraint.finite_endpoints
        ):
            lower, upper = symbol.constraint.endpoints
            for label in (label for label in labels if label in clipped and not lower < clipped[label] < upper):
                bound, sign = (lower, 1) if clipped[label] <= lower else (upper, -1)
                clipped[label] = bound + sign * min(_RELATIVE_MARGIN * max(1, abs(bound)), (upper - lower) / 2)
                moved_labels.append(label)
    if moved_labels:
        emit_warning(
            f"The estimates of {format_names(moved_labels)} are outside the priors' bounds, so the chains start just "
            "inside the bounds."
        )
    return clipped
