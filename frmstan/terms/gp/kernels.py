"""The correlation functions of Gaussian processes, and their spectral densities."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.expr import Array, Expr, Function
from frmstan.ir.functions.elementwise import exp, power, sqrt

# Keeps a correlation matrix positive definite in floating point. It equals noise with 1e-5 times the process's sd.
JITTER = 1e-10

_STAN_SOURCE_TEMPLATE = """
// The correlations of a Gaussian process between the rows of x.
matrix gp_{name}_cor(data matrix x, real lscale) {{
  array[rows(x)] vector[cols(x)] points;
  for (i in 1:rows(x)) {{
    points[i] = x[i]';
  }}
  return gp_{name}_cov(points, 1.0, lscale);
}}
"""


def compute_distances(points: Array, other_points: Array) -> Array:
    """Return the Euclidean distance between each row of `points` and each row of `other_points`."""
    from scipy.spatial.distance import cdist

    return cdist(points, other_points)


@dataclass(frozen=True)
class Kernel:
    """A stationary correlation function, as selected by the argument `cov` of `gp()`."""

    name: str
    correlation: Callable[[Array], Array]  # takes distances divided by the length scale
    smoothness: float  # the Matérn parameter nu, which is infinite for the squared exponential
    notation: str  # the `Notation` template of `correlation`, as a function of r

    @cached_property
    def correlation_matrix_function(self) -> Function:
        """The function that computes the correlation matrix from data with a row per point, and a length scale."""
        return Function(
            f"gp_{self.name}_cor",
            2,
            lambda points, scale: self.correlation(compute_distances(points[0], points[0]) / scale[:, None, None]),
            shape=lambda points, scale: (points.shape[0], points.shape[0]),
            stan_source=_STAN_SOURCE_TEMPLATE.format(name=self.name),
        )

    def build_spectral_sd(self, sd: Expr, dimension: int, volume: Expr, squared_norms: Expr) -> Expr:
        """Return the square root of the spectral density of a process of `dimension` covariates with marginal `sd`.

        `volume` is the product of the length scales. `squared_norms` sums (length scale * frequency)^2 over the axes.
        """
        if math.isinf(nu := self.smoothness):
            return sd * sqrt(power(2 * math.pi, dimension / 2) * volume) * exp(-0.25 * squared_norms)
        constant = (4 * math.pi) ** (dimension / 2) * math.gamma(nu + dimension / 2) * (2 * nu) ** nu / math.gamma(nu)
        return sd * sqrt(constant * volume) * power(2 * nu + squared_norms, -nu / 2 - dimension / 4)


def _evaluate_matern32(r: Array) -> Array:
    return (1 + math.sqrt(3) * r) * np.exp(-math.sqrt(3) * r)


def _evaluate_matern52(r: Array) -> Array:
    return (1 + math.sqrt(5) * r + 5 / 3 * r**2) * np.exp(-math.sqrt(5) * r)


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("exp_quad", lambda r: np.exp(-0.5 * r**2), math.inf, "exp(-r^2 / 2)"),
        Kernel("matern52", _evaluate_matern52, 2.5, "(1 + sqrt(5) * r + 5 * r^2 / 3) * exp(-sqrt(5) * r)"),
        Kernel("matern32", _evaluate_matern32, 1.5, "(1 + sqrt(3) * r) * exp(-sqrt(3) * r)"),
        Kernel("exponential", lambda r: np.exp(-r), 0.5, "exp(-r)"),
    )
}
