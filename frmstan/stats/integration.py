"""Error-controlled quadrature of many non-negative, monotonic functions at once."""

import math
from collections.abc import Callable

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.stats.chunking import CHUNK_SIZE, iterate_slices

_TOLERANCE = 1e-6  # on the relative difference from a coarser rule; for a smooth function the error is far smaller
# The 4-point Gauss-Lobatto rule and its 7-point Kronrod extension on [0, 1] (Gander and Gautschi 2000).
_KRONROD_NODES = (1 + np.array([-1, -math.sqrt(2 / 3), -math.sqrt(0.2), 0, math.sqrt(0.2), math.sqrt(2 / 3), 1])) / 2
_LOBATTO_KRONROD_WEIGHTS = np.array([[1, 0, 5, 0, 5, 0, 1], [77, 432, 625, 672, 625, 432, 77]]) / [[12], [2940]]
_TANH_SINH_LIMIT = 3  # the outermost nodes are 2e-14 from the endpoints of [0, 1]
_MIN_LEVEL, _MAX_LEVEL = 2, 12  # the tanh-sinh step is 2**-level


def integrate_cumulatively(function: Callable[[Array], Array], breakpoints: Array, initial: Array) -> Array:
    """Return `initial` plus the integral of `function` from `breakpoints[0]` to each later one, along axis 0.

    `initial` has one element per integrand, and `breakpoints` has one more axis. `function` is elementwise, and takes
    points with two more axes. A short Kronrod rule is tried first, and then the tanh-sinh rule, which also converges
    if the derivative is singular at a breakpoint.
    """
    widths = np.diff(breakpoints, axis=0)
    nodes_per_block = max(1, CHUNK_SIZE // (len(widths) * initial.size))

    def apply_rule(nodes: Array, weights: Array) -> Array:
        # Rounding must not move a point past the end of its interval, where `function` may be undefined.
        sums = sum(
            np.tensordot(
                weights[:, block],
                function(np.minimum(breakpoints[:-1] + np.multiply.outer(nodes[block], widths), breakpoints[1:])),
                1,
            )
            for block in iterate_slices(len(nodes), nodes_per_block)
        )
        return np.cumsum(sums * widths, axis=1)

    def has_converged(coarse: Array, fine: Array) -> bool:
        return not (np.abs(fine - coarse) > _TOLERANCE * (initial + fine)).any()

    coarse, fine = apply_rule(_KRONROD_NODES, _LOBATTO_KRONROD_WEIGHTS)
    if has_converged(coarse, fine):
        return initial + fine
    for level in range(_MAX_LEVEL + 1):
        step = 2.0**-level
        grid = np.arange(-_TANH_SINH_LIMIT, _TANH_SINH_LIMIT + step, step)[slice(1, None, 2) if level else slice(None)]
        nodes = 1 / (1 + np.exp(-math.pi * np.sinh(grid)))
        coarse, (fine,) = fine, apply_rule(nodes, step * math.pi * (np.cosh(grid) * nodes * (1 - nodes))[None])
        if level:
            fine += coarse / 2
        if level >= _MIN_LEVEL and has_converged(coarse, fine):
            return initial + fine
    raise FrmstanError(
        "Numerical integration did not converge: in some draws the survival function is nearly a step function. "
        "Pass more times, or use narrower priors."
    )
