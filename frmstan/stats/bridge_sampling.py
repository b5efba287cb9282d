"""Bridge sampling estimates of a normalizing constant: Meng and Wong's (1996) optimal bridge to a normal proposal."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Array
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI
from frmstan.stats.convergence import mcse_mean

_MIN_DRAWS_PER_DIMENSION = 4  # with fewer, the estimated principal axes are noise


@dataclass(frozen=True)
class NormalProposal:
    """The distribution of `center + scale * (principal_axes @ (axis_sds * z))` for a standard normal `z`."""

    center: Array
    scale: Array
    principal_axes: Array | None  # None if the coordinates are independent
    axis_sds: Array

    @classmethod
    def from_points(cls, points: Array) -> NormalProposal:
        """Fit a proposal to the rows of `points`.

        The axes and their sds come from different halves, so that spurious correlations do not narrow the proposal.
        """
        center, scale = points.mean(axis=0), points.std(axis=0)
        first_half, second_half = np.array_split((points - center) / scale, 2)
        if len(points) < _MIN_DRAWS_PER_DIMENSION * len(center):
            return cls(center, scale, None, np.ones(len(center)))
        axes = np.linalg.eigh(first_half.T @ first_half)[1]
        return cls(center, scale, axes, np.sqrt(np.mean((second_half @ axes) ** 2, axis=0)))

    def unstandardize_points(self, z: Array) -> Array:
        """Map each row of `z` from the standard normal to the proposal."""
        rotated: Array = z if self.principal_axes is None else (z * self.axis_sds) @ self.principal_axes.T
        return self.center + self.scale * rotated

    def standardize_points(self, points: Array) -> Array:
        """Map each row of `points` from the proposal to the standard normal."""
        scaled = (points - self.center) / self.scale
        return scaled if self.principal_axes is None else scaled @ self.principal_axes / self.axis_sds

    def log_density(self, z: Array) -> Array:
        """Return the log density of the proposal at `unstandardize_points(z)`."""
        return -0.5 * np.sum(z**2, axis=1) - np.sum(np.log(self.scale * self.axis_sds) + LOG_SQRT_TWO_PI)


def estimate_log_normalizer(
    log_density: Callable[[Array], Array], chains: Array, rng: np.random.Generator
) -> tuple[float, float]:
    """Return an estimate of the log normalizing constant of `log_density`, and its standard error.

    `chains` holds draws from that density, with shape (chains, draws, unconstrained coordinates).
    """
    from scipy.optimize import brentq
    from scipy.special import expit

    # Reusing the draws that the proposal is fitted to would bias the estimate.
    fitting_draws, target_draws = (half.reshape(-1, chains.shape[2]) for half in np.array_split(chains, 2, axis=1))
    proposal = NormalProposal.from_points(fitting_draws)

    def compute_log_ratios(z: Array) -> Array:
        """Return the log ratios of the symmetrized target to the proposal at the standardized points `z`.

        Averaging over `z` and `-z` preserves the integral and removes skewness (Meng and Schilling, 2002).
        """
        log_sum = np.logaddexp(
            log_density(proposal.unstandardize_points(z)), log_density(proposal.unstandardize_points(-z))
        )
        return log_sum - math.log(2) - proposal.log_density(z)

    target_log_ratios = compute_log_ratios(proposal.standardize_points(target_draws))
    proposal_log_ratios = compute_log_ratios(rng.standard_normal(target_draws.shape))
    if not np.isfinite(target_log_ratios).all() or not np.isfinite(proposal_log_ratios).any():
        return math.nan, math.inf

    def compute_bridge_terms(log_normalizer: float) -> tuple[Array, Array]:
        """Return the terms of the target and proposal draws, whose sums are equal at the optimal `log_normalizer`."""
        return expit(log_normalizer - target_log_ratios), expit(proposal_log_ratios - log_normalizer)

    finite_log_ratios = np.concatenate([target_log_ratios, proposal_log_ratios[np.isfinite(proposal_log_ratios)]])
    estimate = brentq(
        lambda log_normalizer: np.subtract(*compute_bridge_terms(log_normalizer)).sum(),
        finite_log_ratios.min() - 50,
        finite_log_ratios.max() + 50,
        maxiter=2000,
    )
    # Frühwirth-Schnatter (2004): combine the relative errors of the two means. The target draws are autocorrelated.
    target_terms, proposal_terms = compute_bridge_terms(estimate)
    target_error = np.nan_to_num(mcse_mean(target_terms.reshape(1, len(chains), -1))[0])
    error = math.hypot(target_error, proposal_terms.std() / math.sqrt(len(target_draws)))
    return estimate, float(error / target_terms.mean()) if target_terms.any() else math.inf
