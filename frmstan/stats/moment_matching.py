"""Leave-one-out densities by importance weighted moment matching (Paananen, Piironen, Bürkner and Vehtari 2021).

The posterior draws are moved towards the leave-one-out posterior by affine maps, until importance sampling is reliable.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frmstan.ir.expr import Array
from frmstan.stats.chunking import iterate_slices
from frmstan.stats.psis import LooEstimate, compute_log_weights

_MAX_ITERATIONS = 30
_MIN_DRAWS_PER_DIMENSION = 10  # for a covariance matrix to be estimated
_MAX_BATCH_ELEMENTS = 2**21
_MIN_SPREAD_REDUCTION = 0.05

# Maps unconstrained points, as draws by coordinates, to one value for each.
type PointFunction = Callable[[Array], Array]


@dataclass(frozen=True)
class _AffineMap:
    """The map from row vectors x to x `linear` + `offset`. `linear` is a triangular matrix, or its diagonal."""

    linear: Array
    offset: Array

    def __call__(self, points: Array) -> Array:
        return (points * self.linear if self.linear.ndim == 1 else points @ self.linear) + self.offset

    @property
    def matrix(self) -> Array:
        return np.diag(self.linear) if self.linear.ndim == 1 else self.linear

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.linear if self.linear.ndim == 1 else self.linear.diagonal()).sum())

    def compose(self, inner: _AffineMap) -> _AffineMap:
        """Return the map that applies `inner` and then this map."""
        is_diagonal = self.linear.ndim == inner.linear.ndim == 1
        return _AffineMap(inner.linear * self.linear if is_diagonal else inner.matrix @ self.matrix, self(inner.offset))

    def invert(self) -> _AffineMap:
        """Return the inverse map."""
        linear = 1 / self.linear if self.linear.ndim == 1 else np.linalg.inv(self.linear)
        return _AffineMap(linear, -_AffineMap(linear, np.zeros_like(self.offset))(self.offset))


class _Proposal(NamedTuple):
    """The draws after `transform`, with their densities and their importance weights for one left-out observation."""

    transform: _AffineMap
    log_posterior: Array
    log_lik: Array
    log_ratios: Array
    weights: Array
    pareto_k: float

    def improves_on(self, other: _Proposal) -> bool:
        """Return whether this proposal is closer to the target than `other`.

        Far from the target, Pareto k is too noisy to show progress, but the spread of the log ratios does.
        """
        has_less_spread = self.log_ratios.std() < (1 - _MIN_SPREAD_REDUCTION) * other.log_ratios.std()
        return bool(self.pareto_k < other.pareto_k or has_less_spread)


class MomentMatcher:
    """Moment matching for unconstrained posterior draws, `points`, with the unnormalized density `log_posterior`.

    `points` is centered in place, and transformed in batches, so that it is the only array of its size.
    """

    def __init__(self, points: Array, log_posterior: PointFunction) -> None:
        self._mean, self._log_posterior = points.mean(axis=0), log_posterior
        self._centered = np.subtract(points, self._mean, out=points)
        self._identity = _AffineMap(np.ones_like(self._mean), np.zeros_like(self._mean))
        self._variances = np.einsum("sd,sd->d", points, points) / len(points)
        self._base_log_posterior = self._evaluate(log_posterior, self._identity)

    def estimate_loo(self, log_lik: PointFunction, r_eff: float, target_k: float) -> LooEstimate:
        """Estimate the leave-one-out density of the observation with `log_lik` and the relative efficiency `r_eff`.

        The iteration stops when Pareto k is at most `target_k`, or when no transformation improves the proposal.
        """
        with np.errstate(all="ignore"):
            base = best = current = self._build_proposal(self._identity, self._base_log_posterior, log_lik, r_eff)
            for _ in range(_MAX_ITERATIONS):
                transforms = map(current.transform.compose, self._iterate_updates(current))
                candidates = (
                    self._build_proposal(transform, self._evaluate(self._log_posterior, transform), log_lik, r_eff)
                    for transform in transforms
                )
                if (improved := next((item for item in candidates if item.improves_on(current)), None)) is None:
                    break
                current = improved
                best = min(best, current, key=lambda proposal: proposal.pareto_k)
                if best.pareto_k <= target_k:
                    break
            return self._estimate_from_split_proposal(base, best, r_eff)

    def _evaluate(self, function: PointFunction, transform: _AffineMap, start: int = 0) -> Array:
        """Return `function` at the draws from index `start` on, after `transform`. NaN becomes -inf."""
        points = self._centered[start:]
        batches = iterate_slices(len(points), max(1, _MAX_BATCH_ELEMENTS // points.shape[1]))
        values = np.concatenate([function(transform(points[batch]) + self._mean) for batch in batches])
        return np.where(np.isfinite(values), values, -np.inf)

    def _build_proposal(
        self, transform: _AffineMap, log_posterior: Array, log_lik: PointFunction, r_eff: float
    ) -> _Proposal:
        """Weight the draws after `transform`, at which the posterior has the log density `log_posterior`."""
        log_lik_values = self._evaluate(log_lik, transform)
        log_ratios = log_posterior - log_lik_values - self._base_log_posterior
        return _Proposal(transform, log_posterior, log_lik_values, log_ratios, *_smooth_ratios(log_ratios, r_eff))

    def _iterate_updates(self, proposal: _Proposal) -> Iterator[_AffineMap]:
        """Yield maps that match the draws' mean, variances and covariance to those under the weights of `proposal`."""
        points, weights, ones = self._centered, proposal.weights, self._identity.linear
        # The weighted mean has Monte Carlo error in every coordinate, which in many dimensions outweighs the shift.
        # Its projection on the regression of the draws on the log ratios has error in only one direction.
        deviations = proposal.log_ratios - proposal.log_ratios.mean()
        if np.isfinite(step := weights @ deviations / (deviations @ deviations)):
            yield _AffineMap(ones, step * (deviations @ points))
        if not np.isfinite(mean := weights @ points).all():
            return
        yield _AffineMap(ones, mean)
        variances = np.einsum("s,sd,sd->d", weights, points, points) - mean**2
        if (variances > 0).all():
            yield _AffineMap(np.sqrt(variances / self._variances), mean)
        if len(points) >= _MIN_DRAWS_PER_DIMENSION * points.shape[1]:
            try:
                factor, weighted_factor = (
                    np.linalg.cholesky(np.atleast_2d(np.cov(points.T, aweights=draw_weights)), upper=True)
                    for draw_weights in (None, weights)
                )
            except np.linalg.LinAlgError:
                return
            yield _AffineMap(np.linalg.solve(factor, weighted_factor), mean)

    def _estimate_from_split_proposal(self, base: _Proposal, matched: _Proposal, r_eff: float) -> LooEstimate:
        """Return the estimate from the first half of the draws of `matched` and the second half of those of `base`.

        The numerator of the self-normalized estimate is an integral over the full posterior, and its denominator one
        over the leave-one-out posterior. Only the mixture of the two proposals covers both.
        """
        half, transform = len(self._centered) // 2, matched.transform
        log_posterior = np.concatenate([matched.log_posterior[:half], base.log_posterior[half:]])
        log_lik = np.concatenate([matched.log_lik[:half], base.log_lik[half:]])
        at_preimages = [base.log_posterior[:half], self._evaluate(self._log_posterior, transform.invert(), half)]
        log_mixture = np.logaddexp(log_posterior, np.concatenate(at_preimages) - transform.log_determinant)
        weights, _ = _smooth_ratios(log_posterior - log_lik - log_mixture, r_eff)
        log_products = np.log(weights) + log_lik
        elpd = float(np.logaddexp.reduce(log_products))
        relative_variance = np.square(np.exp(log_products - elpd) - weights).sum()
        mcse = math.sqrt(math.log1p(relative_variance / r_eff))
        return LooEstimate(elpd, mcse, matched.pareto_k, r_eff / float(weights @ weights), r_eff)


def _smooth_ratios(log_ratios: Array, r_eff: float) -> tuple[Array, float]:
    """Return the normalized PSIS weights and the Pareto k of `log_ratios`. An undefined ratio has the weight 0."""
    log_weights, pareto_k = compute_log_weights(np.where(np.isfinite(log_ratios), log_ratios, -np.inf)[None], r_eff)
    return np.exp(log_weights[0]), float(pareto_k[0])
