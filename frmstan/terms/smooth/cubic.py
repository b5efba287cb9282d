"""The interface of spline bases, and the natural and cyclic cubic bases.

The coefficients of a cubic basis are the spline's values at the knots (Wood 2017, section 5.3).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from frmstan.data.columns import FloatArray

# The state of a fitted basis. Saved fits store its keys. Every basis has "penalty" and "null", which become the
# `penalty` and `null_space` of a `MarginalBasis`.
type BasisState = Mapping[str, Any]


@dataclass(frozen=True)
class BasisSpec:
    """The training data and the settings to which a spline basis is fitted."""

    points: FloatArray  # the distinct covariate rows, sorted, with a column for each covariate
    mean: FloatArray  # the mean of each covariate over all rows
    basis_size: int
    penalty_order: int  # the order of the penalized derivative
    knots: FloatArray | None = None  # the user's knots, if any


@dataclass(frozen=True)
class SplineBasis:
    """A type of spline basis, as selected by the argument `bs`."""

    fit: Callable[[BasisSpec], BasisState]
    evaluate: Callable[[BasisState, FloatArray], FloatArray]
    get_min_basis_size: Callable[[int, int], int]  # takes the number of covariates and the penalty order
    # If true, the basis accepts several covariates and any penalty order, and its columns are scaled to the data.
    is_isotropic: bool = False


def _compute_quantile_knots(spec: BasisSpec, endpoints: FloatArray | None = None) -> FloatArray:
    """Return knots at equally spaced quantiles of the distinct values in `spec` and `endpoints`."""
    values = spec.points[:, 0] if endpoints is None else np.union1d(spec.points[:, 0], endpoints)
    return np.quantile(values, np.linspace(0, 1, spec.basis_size))


def _build_continuity_matrices(knots: FloatArray, is_cyclic: bool) -> tuple[FloatArray, FloatArray]:
    """Return B and D, such that B times the second derivatives at `knots` equals D times the values at `knots`."""
    widths = np.diff(knots)
    size = len(knots) - 1 if is_cyclic else len(knots)
    b_matrix, d_matrix = np.zeros((size, size)), np.zeros((size, size))
    for left, width in enumerate(widths):
        block = np.ix_(*[[left, (left + 1) % size]] * 2)
        b_matrix[block] += width / 6 * np.array([[2, 1], [1, 2]])
        d_matrix[block] += np.array([[-1, 1], [1, -1]]) / width
    return (b_matrix, d_matrix) if is_cyclic else (b_matrix[1:-1, 1:-1], d_matrix[1:-1])


def _fit_natural_basis(spec: BasisSpec) -> BasisState:
    """Fit the natural cubic basis to `spec`. The key "bends" maps the values at the knots to the second derivatives."""
    knots = _compute_quantile_knots(spec) if spec.knots is None else spec.knots
    b_matrix, d_matrix = _build_continuity_matrices(knots, is_cyclic=False)
    second_derivatives = np.linalg.solve(b_matrix, d_matrix)  # at the interior knots; they are zero at the boundary
    # Any two lines span the null space, but the scale of t2() depends on the choice. LAPACK gives mgcv these two.
    ramp = knots - knots[0]
    null_space = np.column_stack([ramp, ramp * ramp.sum() / (ramp @ ramp) - 1])
    return {
        "knots": knots,
        "bends": np.pad(second_derivatives, ((1, 1), (0, 0))),
        "penalty": d_matrix.T @ second_derivatives,
        "null": null_space,
    }


def _fit_cyclic_basis(spec: BasisSpec) -> BasisState:
    """Fit the cyclic cubic basis to `spec`. If the user provides only two knots, they are the cycle's endpoints."""
    user_knots = spec.knots
    knots = _compute_quantile_knots(spec, user_knots) if user_knots is None or len(user_knots) == 2 else user_knots
    b_matrix, d_matrix = _build_continuity_matrices(knots, is_cyclic=True)
    second_derivatives = np.linalg.solve(b_matrix, d_matrix)
    return {
        "knots": knots,
        "bends": second_derivatives,
        "penalty": d_matrix.T @ second_derivatives,
        "null": np.ones((len(second_derivatives), 1)),
    }


def _evaluate_cubic_basis(state: BasisState, x: FloatArray) -> FloatArray:
    """Evaluate the basis `state` at `x`. It is cubic between the knots, and is extrapolated linearly."""
    knots, second_derivatives = state["knots"], state["bends"]
    clipped = np.clip(x, knots[0], knots[-1])
    left = np.minimum(np.searchsorted(knots, clipped, side="right") - 1, len(knots) - 2)
    width = knots[left + 1] - knots[left]
    fraction, overshoot = (clipped - knots[left]) / width, (x - clipped) / width
    basis, rows = np.zeros((len(x), len(second_derivatives))), np.arange(len(x))
    right = (left + 1) % len(second_derivatives)
    for knot_index, weight, excess in ((left, 1 - fraction, -overshoot), (right, fraction, overshoot)):
        curvature_weight = width**2 / 6 * (weight**3 - weight + (3 * weight**2 - 1) * excess)
        basis += curvature_weight[:, None] * second_derivatives[knot_index]
        basis[rows, knot_index] += weight + excess
    return basis


def _evaluate_cyclic_basis(state: BasisState, points: FloatArray) -> FloatArray:
    """Evaluate the basis `state` at `points`, reduced modulo the range of the knots."""
    first_knot, last_knot = state["knots"][[0, -1]]
    return _evaluate_cubic_basis(state, first_knot + (points[:, 0] - first_knot) % (last_knot - first_knot))


NATURAL_CUBIC_BASIS = SplineBasis(
    _fit_natural_basis, lambda state, points: _evaluate_cubic_basis(state, points[:, 0]), lambda *_: 3
)
CYCLIC_CUBIC_BASIS = SplineBasis(_fit_cyclic_basis, _evaluate_cyclic_basis, lambda *_: 4)
