"""Estimates NUTS's inverse metric from points and the gradients of the log density at those points.

For a normal posterior, the gradient is a linear function of the point. The geometric mean of the points' covariance and
the inverse of the gradients' covariance is then the exact posterior covariance after a few points, whereas a sample
covariance needs hundreds. This estimate minimizes the Fisher divergence (Seyboldt, Carlson and Carpenter). Arrays have
shape (chains, points, coordinates).
"""

from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Array

ALWAYS_DENSE_SIZE, MAX_DENSE_SIZE = 24, 400  # coordinates
_RIDGE = 1e-5
_EIGENVALUE_NOISE_FACTOR = 1.5  # in high dimensions, eigenvalues within about this factor of 1 are treated as noise


@dataclass(frozen=True)
class Metric:
    """An estimate of the posterior covariance, used as the inverse metric. Diagonal without `scaled_covariance`."""

    scales: Array
    scaled_covariance: Array | None = None  # a covariance in units of `scales`

    @property
    def inv_metric(self) -> Array:
        """The inverse metric in Stan's format: a vector of variances, or a covariance matrix."""
        return (
            self.scales**2
            if self.scaled_covariance is None
            else self.scaled_covariance * np.outer(self.scales, self.scales)
        )

    @property
    def sds(self) -> Array:
        return self.scales if self.scaled_covariance is None else self.scales * np.sqrt(np.diag(self.scaled_covariance))

    def draw_normal(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` normal draws with mean 0 and this covariance."""
        z = rng.standard_normal((count, len(self.scales)))
        return self.scales * (z if self.scaled_covariance is None else z @ np.linalg.cholesky(self.scaled_covariance).T)


def estimate_metric(
    points: Array, gradients: Array, previous: Metric, gradient_cost: float, max_dense_size: int = MAX_DENSE_SIZE
) -> Metric:
    """Estimate the metric from `points` and `gradients`. A constant coordinate keeps its scale in `previous`.

    The metric is dense if it has at most `max_dense_size` coordinates, and either is small or improves the conditioning
    enough to justify its cost relative to `gradient_cost`.
    """
    is_finite = np.isfinite(points + gradients).all(axis=2, keepdims=True)
    x, g = (_center_by_chain(values, is_finite) for values in (points, gradients))
    with np.errstate(all="ignore"):
        scales = (np.sum(x**2, axis=0) / np.sum(g**2, axis=0)) ** 0.25
    is_estimated = np.isfinite(scales) & (scales > 0)
    scales, size = np.where(is_estimated, scales, previous.scales), len(scales)
    if not is_estimated.all() or not 1 < size <= max_dense_size:
        return Metric(scales)
    covariance = _compute_geometric_mean(x / scales, g * scales)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    if not eigenvalues[0] > 1e-12 * eigenvalues[-1]:
        return Metric(scales)
    if size > ALWAYS_DENSE_SIZE:
        noise_threshold = _EIGENVALUE_NOISE_FACTOR * (1 + np.sqrt(size / len(x)))
        eigenvalues = np.where(np.abs(np.log(eigenvalues)) > np.log(noise_threshold), eigenvalues, 1)
        # Stan factors a dense metric in every iteration, and multiplies by it in every step.
        relative_cost = 1 + (size**3 / 100 + size**2 / 2) / gradient_cost
        if np.sqrt(eigenvalues.max() / eigenvalues.min()) < 1.5 * relative_cost:
            return Metric(scales)
    covariance = (eigenvectors * eigenvalues) @ eigenvectors.T
    return Metric(scales, (covariance + covariance.T) / 2)  # Stan requires exact symmetry


def _center_by_chain(values: Array, is_finite: Array) -> Array:
    """Return the finite rows of `values` minus their chain's mean, because the chains may be in different modes."""
    masked = np.where(is_finite, values, 0)
    means = masked.sum(axis=1, keepdims=True) / np.maximum(is_finite.sum(axis=1, keepdims=True), 1)
    return (masked - means)[is_finite[:, :, 0]]


def _compute_geometric_mean(x: Array, g: Array) -> Array:
    """Return the covariance matrix C for which `C @ cov(g) @ C == cov(x)`, with ridge regularization."""
    x_scatter, g_scatter = x.T @ x, g.T @ g
    size = len(x_scatter)
    ridge = np.eye(size) * np.trace(x_scatter) / size * (_RIDGE if len(x) > 2 * size else 0.05)
    eigenvalues, eigenvectors = np.linalg.eigh(g_scatter + ridge)
    g_sqrt = eigenvectors * np.sqrt(eigenvalues)
    inner_eigenvalues, inner_eigenvectors = np.linalg.eigh(g_sqrt.T @ (x_scatter + ridge) @ g_sqrt)
    factor = (eigenvectors / np.sqrt(eigenvalues)) @ inner_eigenvectors * np.maximum(inner_eigenvalues, 0) ** 0.25
    return factor @ factor.T
