"""Thin-plate regression splines (Wood 2003): the leading eigenvectors of the full spline, and its polynomials."""

import math
from itertools import product

import numpy as np

from frmstan.data.columns import FloatArray
from frmstan.terms.smooth.cubic import BasisSpec, BasisState, SplineBasis
from frmstan.terms.smooth.r_random import draw_r_sample

MAX_KNOTS = 2000
_MAX_DENSE_EIGENPROBLEM_SIZE = 300
_CHUNK_ENTRY_COUNT = 2**16  # a chunk of this size fits in the CPU cache


def get_default_penalty_order(dimension: int) -> int:
    """Return the lowest penalty order that gives visually smooth splines of `dimension` covariates."""
    return (dimension + 1) // 2 + 1


def get_default_basis_size(dimension: int, order: int) -> int:
    """Return mgcv's default `k` for `dimension` covariates and the penalty `order`."""
    return _count_monomials(dimension, order) + (8, 27, 100)[min(dimension, 3) - 1]


def _count_monomials(dimension: int, order: int) -> int:
    """Return the number of monomials in `dimension` variables whose degree is less than `order`."""
    return math.comb(order + dimension - 1, dimension)


def _evaluate_monomials(points: FloatArray, order: int) -> FloatArray:
    """Evaluate the monomials of degree less than `order` at `points`. The first variable's exponent varies fastest."""
    monomials = (powers[::-1] for powers in product(range(order), repeat=points.shape[1]) if sum(powers) < order)
    return np.column_stack([np.prod(points ** np.array(powers), axis=1) for powers in monomials])


def _evaluate_radial_basis(points: FloatArray, knots: FloatArray, order: int) -> FloatArray:
    """Evaluate the Green's function of the penalty `order` between `points` and `knots`, without its constant."""
    from scipy.spatial.distance import cdist

    dimension = points.shape[1]
    squared_distances = cdist(points, knots, "sqeuclidean")
    values = (
        np.sqrt(squared_distances) if dimension % 2 else np.log(np.maximum(squared_distances, np.finfo(float).tiny))
    )
    for _ in range((2 * order - dimension) // 2):
        values *= squared_distances
    return values


def _compute_radial_constant(dimension: int, order: int) -> float:
    """Return the constant factor that `_evaluate_radial_basis` omits for `dimension` and `order`."""
    denominator = 4**order * math.pi ** (dimension / 2) * math.factorial(order - 1)
    if dimension % 2:
        return math.gamma(dimension / 2 - order) / denominator
    return (-1.0) ** (order + 1 + dimension // 2) / (denominator * math.factorial(order - dimension // 2))


def _compute_leading_eigenpairs(matrix: FloatArray, count: int) -> tuple[FloatArray, FloatArray]:
    """Return the `count` eigenvalues of `matrix` of largest magnitude, by decreasing value, and their eigenvectors."""
    if len(matrix) <= max(_MAX_DENSE_EIGENPROBLEM_SIZE, 5 * count):
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    else:
        from scipy.sparse.linalg import eigsh

        eigenvalues, eigenvectors = eigsh(matrix, count, v0=np.random.default_rng(0).standard_normal(len(matrix)))
    indices = np.argsort(-np.abs(eigenvalues))[:count]
    indices = indices[np.argsort(-eigenvalues[indices])]
    return eigenvalues[indices], eigenvectors[:, indices]


def _subsample_knots(points: FloatArray) -> FloatArray:
    """Return the `MAX_KNOTS` or fewer of `points` that mgcv draws as knots. mgcv sorts multivariate points as text."""
    if len(points) <= MAX_KNOTS:
        return points
    if points.shape[1] > 1:
        points = points[np.argsort(["*".join(f"{value:.15g}" for value in row) for row in points.tolist()])]
    return points[draw_r_sample(len(points), MAX_KNOTS, seed=1)]


def _fit_basis(spec: BasisSpec) -> BasisState:
    """Fit the thin-plate basis to `spec`. Its last columns are the monomials, which are not penalized."""
    order, dimension = spec.penalty_order, len(spec.mean)
    knots = _subsample_knots(spec.points - spec.mean) if spec.knots is None else spec.knots - spec.mean
    knots = knots.reshape(len(knots), dimension)
    constant = _compute_radial_constant(dimension, order)
    eigenvalues, eigenvectors = _compute_leading_eigenpairs(
        constant * _evaluate_radial_basis(knots, knots, order), spec.basis_size
    )
    # The radial weights must be orthogonal to the monomials. mgcv's scaling of the penalty depends on the basis of that
    # subspace, and mgcv's basis comes from Householder reflections onto the last coordinates.
    constraints = eigenvectors.T @ _evaluate_monomials(knots, order)
    monomial_count = constraints.shape[1]
    subspace = np.linalg.qr(constraints[::-1], mode="complete")[0][::-1, : monomial_count - 1 : -1]
    return {
        "mean": spec.mean,
        "order": order,
        "knots": knots,
        "weights": constant * eigenvectors @ subspace,
        "penalty": np.pad(subspace.T @ (eigenvalues[:, None] * subspace), (0, monomial_count)),
        "null": np.eye(spec.basis_size)[:, -monomial_count:],
    }


def _evaluate_basis(state: BasisState, points: FloatArray) -> FloatArray:
    """Evaluate the thin-plate basis `state` at `points`, in chunks of rows."""
    points, knots, order = points - state["mean"], state["knots"], state["order"]
    chunk_size = max(1, _CHUNK_ENTRY_COUNT // len(knots))
    radial_chunks = [
        _evaluate_radial_basis(points[start : start + chunk_size], knots, order) @ state["weights"]
        for start in range(0, len(points), chunk_size)
    ]
    return np.column_stack([np.concatenate(radial_chunks), _evaluate_monomials(points, order)])


THIN_PLATE_BASIS = SplineBasis(
    _fit_basis, _evaluate_basis, lambda dimension, order: _count_monomials(dimension, order) + 1, is_isotropic=True
)
