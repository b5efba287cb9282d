"""A log density as an elementwise function of a few inputs, with its symbolic derivatives."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import combinations_with_replacement

import numpy as np

from frmstan.ir.compiled_function import CompiledFunction
from frmstan.ir.constraints.bounds import REAL, flatten_draws
from frmstan.ir.derivatives import build_derivative
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, CallExpr, Expr, Let, Parameter, const, get_concrete_shape, get_literal_value
from frmstan.ir.row_derivatives import RowDerivatives
from frmstan.ir.traversal import expand_definitions, has_any_node, substitute, walk_nodes
from frmstan.mle.objective.parameter_vector import DensityInput, OuterParameterVector


@cache
def _get_placeholder(role: str, index: int) -> Parameter:
    """Return the shared symbol for `role` and `index`, so that models with the same likelihood share derivatives."""
    return Parameter(f"{role}{index}", REAL)


_get_derivative = lru_cache(maxsize=1024)(build_derivative)
_get_row_derivatives = lru_cache(maxsize=256)(RowDerivatives)


def _is_elementwise_node(node: Expr) -> bool:
    """Return whether `node` depends on parameters, and is a named expression or a call to an elementwise function."""
    return node.depends_on_parameters and (
        isinstance(node, Let) or (isinstance(node, CallExpr) and node.function.shape is None)
    )


def find_elementwise_leaves(expr: Expr, predictors: Mapping[Expr, DensityInput]) -> list[Expr]:
    """Return the non-literal operands of the elementwise operations at the root of `expr`. `predictors` are leaves."""

    def is_interior(node: Expr) -> bool:
        return node not in predictors and _is_elementwise_node(node)

    nodes = walk_nodes([expr], is_interior)
    return [node for node in nodes if not is_interior(node) and get_literal_value(node) is None]


class RowLogDensity:
    """The sum of the elements of `expr`, an expanded expression of the unconstrained symbols of `parameter_vector`.

    `predictors` holds the inputs that are already built. `latent_predictors` are the linear predictors that contain
    random effects. They are the first `predictor_count` of `inputs`.
    """

    def __init__(
        self,
        expr: Expr,
        parameter_vector: OuterParameterVector,
        predictors: Mapping[Expr, DensityInput],
        latent_predictors: Sequence[Expr] = (),
    ) -> None:
        self.row_count, self.predictor_count = math.prod(get_concrete_shape(expr)), len(latent_predictors)
        leaves = find_elementwise_leaves(expr, predictors)
        other_inputs = [node for node in leaves if node.depends_on_parameters and node not in latent_predictors]
        input_nodes = [*latent_predictors, *other_inputs]
        constant_nodes = [node for node in leaves if not node.depends_on_parameters]
        constant_symbols = {node: _get_placeholder("constant", index) for index, node in enumerate(constant_nodes)}
        self.inputs = [
            predictors.get(node) or DensityInput.from_addends([node], parameter_vector) for node in input_nodes
        ]
        self._symbols = [_get_placeholder("input", index) for index in range(len(input_nodes))]
        values = Evaluator().evaluate_all(*constant_symbols)
        self._constants: dict[Expr, Array] = {
            symbol: flatten_draws(value)[0] for symbol, value in zip(constant_symbols.values(), values, strict=True)
        }
        input_symbols = dict(zip(input_nodes, self._symbols, strict=True))
        self._expr = expand_definitions(substitute(expr, {**input_symbols, **constant_symbols}))
        derivatives = _get_row_derivatives(self._expr, tuple(self._symbols))
        self._get_score, self._get_curvature = derivatives.get_score, derivatives.get_curvature
        self._predictor_pairs = list(combinations_with_replacement(range(self.predictor_count), 2))
        curvatures = [self._get_curvature(*pair) for pair in self._predictor_pairs]
        predictor_symbols = self._symbols[: self.predictor_count]
        self.is_quadratic = not any(has_any_node(curvature, predictor_symbols) for curvature in curvatures)
        self._value_function = self._compile_outputs(
            [self._expr, *map(self._get_score, range(self.predictor_count)), *curvatures]
        )

    def has_kinks(self, inputs: Collection[DensityInput]) -> bool:
        """Return whether the log density is piecewise linear in any of `inputs`, as an absolute value is."""
        indices = (index for index, density_input in enumerate(self.inputs) if density_input in inputs)
        return any(
            get_literal_value(self._get_curvature(k, k)) == 0 and get_literal_value(self._get_score(k)) != 0
            for k in indices
        )

    def _compile_outputs(self, outputs: Sequence[Expr], extra_inputs: Sequence[Expr] = ()) -> CompiledFunction:
        return CompiledFunction(outputs, [*self._symbols, *extra_inputs], self._constants)

    def _stack_outputs(self, outputs: Sequence[Array]) -> Array:
        """Broadcast each of `outputs` to `row_count` elements, and stack them along a new first axis."""
        stacked = np.empty((len(outputs), self.row_count))
        for index, output in enumerate(outputs):
            stacked[index] = output
        return stacked

    def evaluate_with_derivatives(self, values: Sequence[Array]) -> tuple[float, Array, Array]:
        """Return the log density, the scores and the weights at the input `values`.

        The scores and weights are each row's gradient and negative Hessian with respect to the latent predictors.
        """
        log_densities, *derivatives = self._value_function(values)
        weights = np.empty((self.predictor_count, self.predictor_count, self.row_count))
        for (i, j), curvature in zip(self._predictor_pairs, derivatives[self.predictor_count :], strict=True):
            weights[i, j] = weights[j, i] = -curvature
        return float(log_densities.sum()), self._stack_outputs(derivatives[: self.predictor_count]), weights

    @cached_property
    def _adjoint_function(self) -> CompiledFunction:
        """The compiled outputs of `compute_adjoints`."""
        covariances = [_get_placeholder("covariance", index) for index in range(len(self._predictor_pairs))]
        half_trace: Expr = const(0)
        for (i, j), covariance in zip(self._predictor_pairs, covariances, strict=True):
            half_trace += (0.5 if i == j else 1) * covariance * self._get_curvature(i, j)
        input_indices = range(len(self._symbols))
        adjoints = [self._get_score(j) + _get_derivative(half_trace, self._symbols[j]) for j in input_indices]
        mixed_derivatives = [self._get_curvature(k, j) for k in range(self.predictor_count) for j in input_indices]
        return self._compile_outputs(adjoints + mixed_derivatives, covariances)

    def compute_adjoints(self, values: Sequence[Array], covariances: Array | None = None) -> tuple[Array, Array]:
        """Return each row's adjoints and mixed second derivatives at the input `values`.

        The adjoints are the derivatives of `log density - trace(covariances @ weights) / 2` with respect to each input,
        where `covariances` holds each row's covariance matrix of the latent predictors. The mixed derivatives are those
        of the log density, indexed by latent predictor, input and row.
        """
        extra_values = [] if covariances is None else [covariances[pair] for pair in self._predictor_pairs]
        input_count, outputs = len(values), self._stack_outputs(self._adjoint_function([*values, *extra_values]))
        return outputs[:input_count], outputs[input_count:].reshape(self.predictor_count, input_count, self.row_count)

    @cached_property
    def _nonzero_curvatures(self) -> tuple[list[tuple[int, int]], CompiledFunction]:
        """The pairs of inputs whose second derivative is not identically 0, and a function that computes those."""
        pairs = combinations_with_replacement(range(len(self._symbols)), 2)
        nonzero_pairs = [pair for pair in pairs if get_literal_value(self._get_curvature(*pair)) != 0]
        return nonzero_pairs, self._compile_outputs([self._get_curvature(*pair) for pair in nonzero_pairs])

    def estimate_information(self, x: Array, values: Sequence[Array]) -> Array:
        """Return the negative Hessian at `x` and the input `values`, omitting the inputs' own second derivatives."""
        pairs, compute_curvatures = self._nonzero_curvatures
        jacobians = [density_input.compute_jacobians(x) for density_input in self.inputs]
        half_information = np.zeros((len(x), len(x)))
        for (i, j), curvature in zip(pairs, self._stack_outputs(compute_curvatures(values)), strict=True):
            for rows, left in jacobians[i]:
                for columns, right in jacobians[j]:
                    weighted = curvature[:, None] * right
                    block = left.T @ (weighted if len(left) == self.row_count else weighted.sum(axis=0, keepdims=True))
                    half_information[rows[:, None], columns] -= block / 2 if i == j else block
        return half_information + half_information.T
