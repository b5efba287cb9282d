"""The outer parameters, which are those not integrated out, as one unconstrained vector `x`, and functions of it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.compiled_function import CompiledFunction
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import (
    Array,
    Expr,
    Let,
    Parameter,
    add,
    divide,
    get_concrete_shape,
    is_call_to,
    multiply,
    negate,
    subtract,
)
from frmstan.ir.functions.arrays import dot, is_column, matmul, stack, sum_elements, take
from frmstan.ir.model import ModelIR
from frmstan.ir.traversal import expand_definitions, find_nodes, substitute, walk_nodes
from frmstan.mle.objective.standardization import find_standardized_covariances
from frmstan.mle.objective.transforms import build_transform, build_zero_mean_transform

_DIFFERENCE_STEP = 1e-5  # for central differences: the truncation and rounding errors are both near 1e-10


class OuterParameterVector:
    """The layout of `x`, which concatenates the unconstrained coordinates of `parameters` of `model`.

    `use_glmmtmb_scale` selects glmmTMB's transforms for structured covariances. A vector that `densities` use only
    after centering is constrained to a mean of 0. `bounds` holds a row of lower and a row of upper bounds for each
    bounded parameter. With `standardize`, `x` holds a `StandardizedCovariance` in place of each covariance that has
    one. The *unstandardized* coordinates are those without that replacement.
    """

    def __init__(
        self,
        model: ModelIR,
        parameters: Sequence[Parameter],
        use_glmmtmb_scale: bool,
        densities: Sequence[Expr],
        bounds: Mapping[Parameter, Array],
        standardize: bool,
    ) -> None:
        bijectors = {
            parameter: bijector
            for block in model.all_blocks
            for parameter, bijector in block.mle_bijectors.items()
            # Bounds on a vector need one coordinate per element.
            if use_glmmtmb_scale and not (parameter.shape and parameter in bounds)
        }
        self.transforms = {
            parameter: build_zero_mean_transform(parameter)
            if _is_shift_invariant(parameter, densities)
            else build_transform(parameter, bijectors.get(parameter))
            for parameter in parameters
        }
        self.definitions = {
            parameter: transform.constrained_value
            for parameter, transform in self.transforms.items()
            if transform.constrained_value is not parameter
        }
        self.indices: dict[Parameter, Array] = {}  # in `x`, of each unconstrained symbol
        self.size = 0
        for transform in self.transforms.values():
            count = math.prod(get_concrete_shape(transform.unconstrained_symbol))
            self.indices[transform.unconstrained_symbol] = np.arange(self.size, self.size + count)
            self.size += count
        link_names = {transform.unconstrained_symbol: transform.link_name for transform in self.transforms.values()}
        # In a transformed coordinate, the effect of a step of 1 does not depend on the units of the data.
        self.is_transformed = self.build_mask(symbol for symbol, link_name in link_names.items() if link_name)
        self.is_correlation_scale = self.build_mask(
            symbol for symbol, link_name in link_names.items() if link_name == "free"
        )
        self.is_log_scale = self.build_mask(symbol for symbol, link_name in link_names.items() if link_name == "log")
        self.lower_bounds, self.upper_bounds = self._convert_bounds(bounds)
        self.has_bounds = bool(bounds)
        self.standardized_covariances = (
            list(find_standardized_covariances(model, self.transforms, self.indices, bounds)) if standardize else []
        )
        # The scale of each coordinate in the units of the data, for finite differences. `Objective` sets it.
        self.data_scales = np.full(self.size, np.nan)

    def _convert_bounds(self, bounds: Mapping[Parameter, Array]) -> Array:
        """Convert the natural-scale `bounds` to a row of lower and a row of upper bounds on `x`."""
        x_bounds = np.repeat([[-np.inf], [np.inf]], self.size, axis=1)
        for parameter, values in bounds.items():
            transform = self.transforms[parameter]
            if get_concrete_shape(transform.unconstrained_symbol) != get_concrete_shape(parameter):
                raise FrmstanError(
                    f"mle() cannot apply bounds to {parameter.name}, which is identified only up to an additive "
                    "constant. Remove lb and ub, or use threshold = 'flexible'."
                )
            indices = self.indices[transform.unconstrained_symbol]
            with np.errstate(all="ignore"):
                x_bounds[:, indices] = np.sort(transform.unconstrain(values), axis=0)
        return x_bounds

    def is_feasible(self, x: Array) -> bool:
        """Return whether `x` satisfies the bounds, up to rounding."""
        tolerance = 1e-12 * np.abs(x)
        return not self.has_bounds or bool(
            ((x + tolerance >= self.lower_bounds) & (x - tolerance <= self.upper_bounds)).all()
        )

    def project_into_bounds(self, x: Array) -> Array:
        """Return `x` with each coordinate that violates a bound moved slightly inside that bound."""
        if not self.has_bounds:
            return x
        clipped = np.clip(x, self.lower_bounds, self.upper_bounds)
        max_margin = 0.1 * (self.upper_bounds - self.lower_bounds)
        return clipped + np.clip(0.01 * (clipped - x), -max_margin, max_margin)

    def unstandardize_points(self, points: Array) -> Array:
        """Convert each row of `points` from `x` to unstandardized coordinates."""
        for covariance in self.standardized_covariances:
            points = covariance.transform_points(points, covariance.whitening_matrix)
        return points

    def standardize_points(self, points: Array) -> Array:
        """Convert each row of `points` from unstandardized coordinates to `x`."""
        for covariance in self.standardized_covariances:
            points = covariance.transform_points(points, np.linalg.inv(covariance.whitening_matrix))
        return points

    def get_standardized_symbols(self, *exprs: Expr) -> list[Parameter]:
        """Return all the unconstrained symbols of each standardized covariance that `exprs` depend on."""
        used_symbols = set(self.find_symbols(*exprs)) if self.standardized_covariances else set()
        return [
            symbol
            for covariance in self.standardized_covariances
            if used_symbols & {*covariance.symbols}
            for symbol in covariance.symbols
        ]

    def compute_jacobian(self, function: Callable[[Array], Array], x: Array, columns: Array) -> Array:
        """Differentiate `function` at `x` by central differences, with respect to the coordinates `columns`.

        `function` maps a matrix with a row per point to a value per point. The first axis of the result is `columns`.
        """
        count, magnitudes, data_scales = len(columns), np.abs(x[columns]), self.data_scales[columns]
        scales = np.where(np.isnan(data_scales), np.maximum(magnitudes, 1), np.maximum(data_scales, 1e-6 * magnitudes))
        steps = np.zeros((count, len(x)))
        steps[np.arange(count), columns] = step_sizes = (x[columns] + _DIFFERENCE_STEP * scales) - x[columns]
        values = function(np.concatenate([x + steps, x - steps]))
        forward, backward = values[:count], values[count:]
        return (np.where(forward == backward, 0, forward - backward).T / (2 * step_sizes)).T

    def substitute_transforms(self, expr: Expr) -> Expr:
        """Return `expr` with each outer parameter replaced by its expression in the unconstrained symbols."""
        return substitute(expr, self.definitions)

    def find_symbols(self, *exprs: Expr) -> list[Parameter]:
        """Return the unconstrained symbols that occur in `exprs`."""
        return [symbol for symbol in find_nodes(Parameter, *exprs) if symbol in self.indices]

    def get_indices(self, symbols: Iterable[Parameter]) -> Array:
        """Return the indices in `x` of the unconstrained `symbols`."""
        return np.concatenate([np.empty(0, int), *(self.indices[symbol] for symbol in symbols)])

    def build_mask(self, symbols: Iterable[Parameter]) -> Array:
        """Return a mask of the coordinates of `x` that belong to the unconstrained `symbols`."""
        return np.isin(np.arange(self.size), self.get_indices(symbols))

    def unpack_points(self, points: Array, symbols: Iterable[Parameter] | None = None) -> dict[Expr, Array]:
        """Split the unstandardized `points` into draws of the unconstrained `symbols`, which default to all of them."""
        return {
            symbol: points[:, self.indices[symbol] if symbol.shape else self.indices[symbol][0]]
            for symbol in (self.indices if symbols is None else symbols)
        }

    def unconstrain_draws(self, get_draws: Callable[[Expr], Array]) -> Array:
        """Return a row of unstandardized coordinates per draw. `get_draws` returns the draws of a model parameter."""
        return np.column_stack(
            [transform.unconstrain(get_draws(parameter)) for parameter, transform in self.transforms.items()]
        )


def _is_shift_invariant(parameter: Parameter, densities: Sequence[Expr]) -> bool:
    """Return whether `parameter` is a vector that `densities` use only after subtracting its mean."""
    if len(parameter.shape) != 1 or get_concrete_shape(parameter)[0] < 2:
        return False
    centered = parameter - sum_elements(parameter) / get_concrete_shape(parameter)[0]
    nodes = walk_nodes(densities, lambda node: node is not centered)
    return centered in nodes and parameter not in nodes


class FiniteDifferenceFunction:
    """A function of `x` that is differentiated numerically, such as a Cholesky factor.

    `exprs` depend on the unconstrained symbols of `parameter_vector`, and on `extra_inputs`. With `is_whitened`, a
    standardized covariance is not converted back, so it describes the effects of the orthonormalized predictors.
    """

    def __init__(
        self,
        exprs: Sequence[Expr],
        parameter_vector: OuterParameterVector,
        extra_inputs: Sequence[Expr] = (),
        is_whitened: bool = False,
    ) -> None:
        standardized_symbols = [] if is_whitened else parameter_vector.get_standardized_symbols(*exprs)
        self._parameter_vector, self._symbols = parameter_vector, parameter_vector.find_symbols(*exprs)
        self._needs_conversion = bool(standardized_symbols)
        self._compiled_function = CompiledFunction(
            [expand_definitions(expr) for expr in exprs], [*self._symbols, *extra_inputs]
        )
        self.columns = parameter_vector.get_indices(dict.fromkeys([*self._symbols, *standardized_symbols]))

    def _unpack_points(self, points: Array) -> dict[Expr, Array]:
        """Split the rows of `points` into draws of the symbols that the function depends on."""
        return self._parameter_vector.unpack_points(
            self._parameter_vector.unstandardize_points(points) if self._needs_conversion else points, self._symbols
        )

    def evaluate_points(self, points: Array) -> Array:
        """Return the value of the function at each row of `points`."""
        return self._compiled_function(list(self._unpack_points(points).values()))[0]

    def __call__(self, x: Array) -> Array:
        return self.evaluate_points(x[None])[0]

    def compute_derivatives(self, x: Array) -> Array:
        """Return the derivatives at `x` with respect to the coordinates `columns`, which form the first axis."""
        if not len(self.columns):
            return np.empty((0, *self(x).shape))
        return self._parameter_vector.compute_jacobian(self.evaluate_points, x, self.columns)


def is_affine_node(node: Expr) -> bool:
    """Return whether `node` is affine in those of its arguments that depend on parameters."""
    is_variable = [arg.depends_on_parameters for arg in node.args]
    if is_call_to(node, multiply, matmul, dot):
        return sum(is_variable) == 1
    if is_call_to(node, divide):
        return not is_variable[1]
    return isinstance(node, Let) or is_call_to(node, add, subtract, negate, take, stack) or is_column(node)


def is_affine(expr: Expr) -> bool:
    """Return whether `expr` is affine in the parameters."""
    return all(is_affine_node(node) for node in walk_nodes([expr]) if node.depends_on_parameters and node.args)


@dataclass(frozen=True, eq=False)
class DensityInput:
    """An argument of a log density: `offset + design_matrix @ x[columns]`, plus `nonlinear_function(x)` if present."""

    offset: Array
    design_matrix: Array
    columns: Array
    nonlinear_function: FiniteDifferenceFunction | None

    @classmethod
    def from_addends(cls, addends: Sequence[Expr], parameter_vector: OuterParameterVector) -> DensityInput:
        """Build the sum of `addends`, which are expressions of the unconstrained symbols of `parameter_vector`."""
        affine_addends = [
            addend for addend in addends if is_affine(addend) and not parameter_vector.get_standardized_symbols(addend)
        ]
        other_addends = [addend for addend in addends if addend not in affine_addends]
        columns = parameter_vector.get_indices(parameter_vector.find_symbols(*affine_addends))
        size = max((math.prod(get_concrete_shape(addend)) for addend in addends), default=1)
        offset, design_matrix = np.zeros(size), np.zeros((size, len(columns)), order="F")
        design_columns = {int(index): design_column for design_column, index in enumerate(columns)}
        for addend in affine_addends:
            symbols = parameter_vector.find_symbols(addend)
            indices = parameter_vector.get_indices(symbols)
            # The values at the origin and at the unit vectors determine an affine function.
            points = np.concatenate([np.zeros((1, parameter_vector.size)), np.eye(parameter_vector.size)[indices]])
            values = flatten_draws(Evaluator(parameter_vector.unpack_points(points, symbols))(addend))
            offset += values[0]
            design_matrix[:, [design_columns[index] for index in indices]] += (values[1:] - values[0]).T
        nonlinear_function = None
        if other_addends:
            nonlinear_function = FiniteDifferenceFunction([sum(other_addends[1:], other_addends[0])], parameter_vector)
        return cls(offset, design_matrix, columns, nonlinear_function)

    @cached_property
    def gram_matrix(self) -> Array:
        return self.design_matrix.T @ self.design_matrix

    def __call__(self, x: Array) -> Array:
        value = self.offset + self.design_matrix @ x[self.columns]
        return value if self.nonlinear_function is None else value + self.nonlinear_function(x).ravel(order="F")

    def accumulate_gradient(self, x: Array, adjoint: Array, gradient: Array) -> None:
        """Apply the chain rule at `x`, and add the result to `gradient`.

        `adjoint` holds the derivative of each element of a log density with respect to this input.
        """
        for columns, jacobian in self.compute_jacobians(x):
            gradient[columns] += adjoint @ jacobian if len(jacobian) == len(adjoint) else adjoint.sum() * jacobian[0]

    def compute_jacobians(self, x: Array) -> list[tuple[Array, Array]]:
        """Return the indices in `x` and the Jacobian with respect to them, for the affine and any non-linear part."""
        if self.nonlinear_function is None:
            return [(self.columns, self.design_matrix)]
        return [
            (self.columns, self.design_matrix),
            (self.nonlinear_function.columns, flatten_draws(self.nonlinear_function.compute_derivatives(x)).T),
        ]
