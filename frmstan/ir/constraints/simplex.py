"""The simplex constraint (positive elements that sum to 1) and the Dirichlet log density."""

from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Array, Function
from frmstan.ir.functions.elementwise import wrap_scipy_special


@dataclass(frozen=True)
class Simplex:
    """Stan's `simplex` transform: the softmax of a sum-to-zero vector, given in an orthonormal (Helmert) basis."""

    stan_type = "simplex"

    def get_unconstrained_size(self, shape: tuple[int, ...]) -> int:
        return shape[0] - 1

    def constrain(self, unconstrained: Array, shape: tuple[int, ...]) -> Array:
        return wrap_scipy_special("softmax")(unconstrained @ _build_helmert_basis(shape[0]), 1)

    def unconstrain(self, value: Array) -> Array:
        return np.log(value) @ _build_helmert_basis(value.shape[1]).T

    def compute_log_jacobian(self, value: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(value).sum(axis=1) + 0.5 * np.log(value.shape[1])


def _build_helmert_basis(size: int) -> Array:
    """Return an orthonormal basis, as rows, of the sum-to-zero vectors of length `size`."""
    from scipy.linalg import helmert

    return helmert(size)


def _compute_dirichlet_log_density(simplex: Array, concentrations: Array) -> Array:
    """Return the Dirichlet log density of each row of `simplex`, given `concentrations`."""
    lgamma = wrap_scipy_special("gammaln")
    terms = wrap_scipy_special("xlogy")(concentrations - 1.0, simplex) - lgamma(concentrations)
    return terms.sum(axis=1) + lgamma(concentrations.sum(axis=1))


dirichlet = Function("dirichlet_lpdf", 2, _compute_dirichlet_log_density, shape=lambda *_: ())
