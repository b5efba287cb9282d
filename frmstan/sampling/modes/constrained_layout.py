"""The layout of the model's original parameters in one constrained vector, for setting initial values by symbol."""

import math
from collections.abc import Mapping

import numpy as np

from frmstan.ir.constraints.bounds import Bounds, flatten_draws, unflatten_draws
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.constraints.simplex import Simplex
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Let, Parameter, get_concrete_shape
from frmstan.ir.model import ModelIR
from frmstan.ir.traversal import find_nodes
from frmstan.stats.slices import make_slices

_MARKER_OFFSET = 1000.5  # makes it unlikely that a constant, or a sum or product of markers, equals a marker


class ConstrainedLayout:
    """Maps the parameters of `model` to slices of one vector.

    Random effects and other latent vectors are excluded, because their initial values are set in sampler coordinates.
    """

    def __init__(self, model: ModelIR) -> None:
        latent = {density.expr.args[0] for density in model.densities if density.role == "latent" and density.expr.args}
        latent |= {block.effects for block in model.blocks}
        self.parameters = [parameter for parameter in model.parameters if parameter not in latent]
        sizes = [math.prod(get_concrete_shape(parameter)) for parameter in self.parameters]
        self.slices = dict(zip(self.parameters, make_slices(sizes), strict=True))
        self.size = sum(sizes)

    def pack(self, values: Mapping[Parameter, Array]) -> Array:
        """Return the first draw of `values` as one vector."""
        return np.concatenate([np.empty(0), *(flatten_draws(values[parameter])[0] for parameter in self.parameters)])

    def unpack(self, vectors: Array) -> dict[Parameter, Array]:
        """Return the parameters in each row of `vectors`, with ordered vectors sorted and simplexes normalized."""
        values = {
            parameter: unflatten_draws(vectors[:, parameter_slice], get_concrete_shape(parameter))
            for parameter, parameter_slice in self.slices.items()
        }
        for parameter, value in values.items():
            if isinstance(parameter.constraint, Ordered):
                values[parameter] = np.sort(value, axis=1)
            elif isinstance(parameter.constraint, Simplex):
                values[parameter] = value / value.sum(axis=1, keepdims=True)
        return values

    def find_indices(self, symbol: Expr) -> Array:
        """Return the vector's index for each element of `symbol`, or -1 where the element is not a parameter."""
        if isinstance(symbol, Parameter) and symbol in self.slices:
            return np.arange(self.size)[self.slices[symbol]]
        indices = np.full(math.prod(get_concrete_shape(symbol)), -1)
        if (
            isinstance(symbol, Let)
            and symbol.depends_on_parameters
            and set(find_nodes(Parameter, symbol)) <= self.slices.keys()
        ):
            # Set each element to a marker that encodes its index, and find the markers in the value of `symbol`.
            markers = _MARKER_OFFSET + np.arange(self.size)[None]
            values = {
                parameter: unflatten_draws(markers[:, parameter_slice], get_concrete_shape(parameter))
                for parameter, parameter_slice in self.slices.items()
            }
            decoded_indices = flatten_draws(Evaluator(values)(symbol))[0] - _MARKER_OFFSET
            is_marker = np.isin(decoded_indices, np.arange(self.size))
            indices[is_marker] = decoded_indices[is_marker]
        return indices

    def assign_within_bounds(self, vector: Array, indices: Array, values: Array | float) -> None:
        """Set `vector[indices]` to `values`, except where an index is -1 or a value is outside its bounds."""
        candidate = vector.copy()
        candidate[indices[indices >= 0]] = np.broadcast_to(values, indices.shape)[indices >= 0]
        for parameter, parameter_slice in self.slices.items():
            lower, upper = (
                parameter.constraint.endpoints if isinstance(parameter.constraint, Bounds) else (-np.inf, np.inf)
            )
            vector[parameter_slice] = np.where(
                (lower < candidate[parameter_slice]) & (candidate[parameter_slice] < upper),
                candidate[parameter_slice],
                vector[parameter_slice],
            )
