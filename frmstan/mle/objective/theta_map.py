"""The user-facing parameter vector `theta`, which has glmmTMB's order and scales, and brms's names where they exist."""

import math

import numpy as np

from frmstan.ir.expr import Array, Expr, Let, Parameter, get_concrete_shape, is_call_to
from frmstan.ir.functions.arrays import stack
from frmstan.ir.model import ModelIR
from frmstan.ir.traversal import has_any_node
from frmstan.mle.objective.objective import Objective
from frmstan.mle.objective.parameter_vector import DensityInput, is_affine


class ThetaMap:
    """The affine map `theta = matrix @ c + shift` from the unstandardized coordinates `c` of `objective`.

    It reorders the coordinates, and converts centered intercepts to the reported ones.
    """

    def __init__(self, objective: Objective) -> None:
        self._parameter_vector = parameter_vector = objective.parameter_vector
        model = objective.model
        labels, self._labels_by_symbol = [""] * parameter_vector.size, get_labels_by_symbol(model)
        matrix, shift = np.eye(parameter_vector.size), np.zeros(parameter_vector.size)
        for parameter, transform in parameter_vector.transforms.items():
            indices = parameter_vector.indices[transform.unconstrained_symbol]
            for index, label in zip(indices, self._get_element_labels(parameter, len(indices)), strict=True):
                labels[index] = f"{transform.link_name}_{label}" if transform.link_name else label
            if parameter not in model.inverse_transforms or transform.link_name:
                continue
            # If the model reports an affine function of the parameter, such as an uncentered intercept, use that.
            for variable in model.variables:
                reported = variable.symbol
                if isinstance(reported, Let) and reported.shape == transform.unconstrained_symbol.shape:
                    value = parameter_vector.substitute_transforms(reported)
                    if (
                        has_any_node(model.inverse_transforms[parameter], {reported})
                        and has_any_node(value, {transform.unconstrained_symbol})
                        and is_affine(value)
                    ):
                        affine = DensityInput.from_addends([value], parameter_vector)
                        matrix[np.ix_(indices, affine.columns)], shift[indices] = affine.design_matrix, affine.offset
                        for index, label in zip(indices, variable.labels, strict=True):
                            labels[index] = label
        self.order = np.argsort(_compute_sort_keys(objective), kind="stable")
        for number, index in enumerate(self.order[objective.is_covariance_parameter[self.order]], 1):
            labels[index] = f"theta_{number}"
        self.labels = [labels[index] for index in self.order]
        self.matrix, self.shift = matrix[self.order], shift[self.order]
        self.inverse_matrix = np.linalg.inv(matrix)[:, self.order]

    def _get_element_labels(self, parameter: Parameter, count: int) -> tuple[str, ...]:
        """Return a label, without the link prefix, for each of the `count` coordinates of `parameter`."""
        if parameter in self._labels_by_symbol:
            labels = self._labels_by_symbol[parameter]
            # The coordinates of a simplex are the log ratios of the later elements to the first.
            return labels[-count:] if parameter.constraint.stan_type == "simplex" else labels[:count]
        return tuple(f"{parameter.name}[{k + 1}]" for k in range(count)) if parameter.shape else (parameter.name,)

    def from_unstandardized(self, points: Array) -> Array:
        """Convert `points` from unstandardized coordinates to `theta`."""
        return points @ self.matrix.T + self.shift

    def to_unstandardized(self, thetas: Array) -> Array:
        """Convert `thetas` to unstandardized coordinates."""
        return (thetas - self.shift) @ self.inverse_matrix.T

    def compute_theta(self, x: Array) -> Array:
        """Return `theta` at the optimizer's coordinates `x`."""
        return self.from_unstandardized(self._parameter_vector.unstandardize_points(x[None])[0])

    def compute_jacobian(self, x: Array) -> Array:
        """Return the Jacobian of `theta` with respect to `x`, with a row per element of `theta`."""
        parameter_vector, jacobian = self._parameter_vector, np.eye(len(x))
        for covariance in parameter_vector.standardized_covariances:
            columns = covariance.columns
            derivatives = parameter_vector.compute_jacobian(parameter_vector.unstandardize_points, x, columns)
            jacobian[np.ix_(columns, columns)] = derivatives[:, columns].T
        return self.matrix @ jacobian


def get_labels_by_symbol(model: ModelIR) -> dict[Expr, tuple[str, ...]]:
    """Return the element labels of each variable's symbol in `model`, and of each scalar that a variable stacks."""
    labels_by_symbol: dict[Expr, tuple[str, ...]] = {}
    for variable in model.variables:
        symbol = variable.symbol
        if len(variable.labels) == math.prod(get_concrete_shape(symbol)):
            labels_by_symbol[symbol] = variable.labels
        if isinstance(symbol, Let) and is_call_to(symbol.definition, stack):
            elements = zip(symbol.definition.args, variable.labels, strict=True)
            labels_by_symbol |= {element: (label,) for element, label in elements}
    return labels_by_symbol


def _compute_sort_keys(objective: Objective) -> Array:
    """Return a key for each coordinate of `objective` that sorts it into glmmTMB's order.

    That order is the mean, zero inflation, dispersion, covariance parameters, and the family's other parameters.
    """
    parameter_vector = objective.parameter_vector
    sort_keys = np.zeros(parameter_vector.size)
    for response in objective.model.responses:
        inflation_dpars = [name for name in response.dpars if name in ("zi", "hu")]
        mean_dpar, *other_dpars = [name for name in response.dpars if name not in inflation_dpars]
        for rank, name in reversed(list(enumerate([mean_dpar, *inflation_dpars, *other_dpars]))):
            is_after_covariances = name in other_dpars[1:] and name not in response.predictors
            symbols = parameter_vector.find_symbols(parameter_vector.substitute_transforms(response.dpars[name]))
            sort_keys[parameter_vector.get_indices(symbols)] = rank + 2000 if is_after_covariances else rank
    return np.where(objective.is_covariance_parameter, 1000, sort_keys)
