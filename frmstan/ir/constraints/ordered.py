"""The constraint of a vector with increasing elements."""

from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Array


@dataclass(frozen=True)
class Ordered:
    """Stan's `ordered` transform. The unconstrained values are the first element and the log differences."""

    stan_type = "ordered"

    def get_unconstrained_size(self, shape: tuple[int, ...]) -> int:
        return shape[0]

    def constrain(self, unconstrained: Array, shape: tuple[int, ...]) -> Array:
        with np.errstate(over="ignore"):
            return np.cumsum(np.column_stack([unconstrained[:, :1], np.exp(unconstrained[:, 1:])]), axis=1)

    def unconstrain(self, value: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.column_stack([value[:, :1], np.log(np.diff(value, axis=1))])

    def compute_log_jacobian(self, value: Array) -> Array:
        return self.unconstrain(value)[:, 1:].sum(axis=1)
