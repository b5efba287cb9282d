"""Partial centering with a diagonal plus low-rank information matrix, for many collinear coefficients.

In the notation of `conditional_normal`, let `S` be diagonal and `H = D + V V'`, with `D` diagonal. Then

    I + S H S = E (I + A A') E,    E = sqrt(I + S D S),    A = E^-1 S V.

With the small Cholesky factorization `I + A' A = K K'`, a square root of `(I + A A')^-1` is

    W = I - A K'^-1 (K + I)^-1 A',    W^-1 = I + A (K + I)'^-1 A',    det W = 1 / det K.

So `C = E W'^-1` is a square root of the conditional precision, and its cost is linear in the number of coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.expr import Array, Expr
from frmstan.ir.functions.arrays import matmul, transpose
from frmstan.ir.functions.linalg import add_diag, solve_lower, solve_upper
from frmstan.passes.analysis.conditional_normal import DenseFactor, DiagonalFactor
from frmstan.passes.analysis.unrolled_linalg import ExprVector, NameBinder

_RANK_LIMITS = (4, 12, 32)  # each gives one candidate rank
_NOISE_EIGENVALUE_RATIO = 4  # the largest eigenvalue of independent columns is at most this multiple of the mean
_RANK_TOLERANCE = 1e-12  # relative to the largest eigenvalue
# A direction that is uninformative at the estimated prior sd matters in the prior's tails, so a higher rank is
# preferred unless its estimated cost exceeds the lowest by this factor.
_MAX_RELATIVE_COST = 1.5
_LARGE_SCALE_RATIO = 3  # the step size must suit the larger local scales, which are about this multiple of the ridge sd


@dataclass(frozen=True)
class LowRankFactor:
    """`C`, stored as the vector `diagonal` `E`, the data `loadings` `V` and `capacitance_cholesky` `K`.

    `A` is `loadings` with its rows multiplied by `row_scales`. `bind_prefixed_name` names an intermediate value.
    """

    diagonal: Expr
    loadings: Expr
    row_scales: Expr
    capacitance_cholesky: Expr
    bind_prefixed_name: Callable[[str, Expr], Expr]

    def solve(self, vector: ExprVector) -> list[Expr]:
        scaled = self.bind_prefixed_name("scaled_score", vector[0] / self.diagonal)
        correction = solve_upper(self._shifted_cholesky, solve_lower(self.capacitance_cholesky, self._project(scaled)))
        return [scaled - self._expand(self.bind_prefixed_name("score_correction", correction))]

    def solve_transposed(self, vector: ExprVector, bind_name: NameBinder) -> list[Expr]:
        value = self.bind_prefixed_name("whitened", vector[0])
        correction = solve_upper(self.capacitance_cholesky, solve_lower(self._shifted_cholesky, self._project(value)))
        return [bind_name((value - self._expand(self.bind_prefixed_name("correction", correction))) / self.diagonal)]

    def multiply_transposed(self, vector: ExprVector) -> list[Expr]:
        scaled = self.diagonal * vector[0]
        return [scaled + self._expand(solve_upper(self._shifted_cholesky, self._project(scaled)))]

    @property
    def log_determinant(self) -> Expr:
        return DiagonalFactor(self.diagonal).log_determinant + DenseFactor(self.capacitance_cholesky).log_determinant

    @cached_property
    def _shifted_cholesky(self) -> Expr:
        """`K + I`."""
        return self.bind_prefixed_name("chol_plus_identity", add_diag(self.capacitance_cholesky, 1))

    def _project(self, vector: Expr) -> Expr:
        """Return `A' vector`."""
        return matmul(transpose(self.loadings), self.row_scales * vector)

    def _expand(self, vector: Expr) -> Expr:
        """Return `A vector`."""
        return self.row_scales * matmul(self.loadings, vector)


@dataclass(frozen=True)
class LowRankInformation:
    """The approximation `diag(diagonal) + loadings @ loadings.T` to an information matrix."""

    diagonal: Array
    loadings: Array

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]

    @property
    def matrix(self) -> Array:
        return np.diag(self.diagonal) + self.loadings @ self.loadings.T


def select_low_rank_information(
    information: Array, ridge_precision: Array, gradient_cost: float
) -> tuple[LowRankInformation, float]:
    """Return an approximation to `information`, and its estimated speedup over centering each coefficient separately.

    `ridge_precision` is a typical prior precision, and `gradient_cost` excludes the cost of the low-rank term.
    """
    prior_precision = ridge_precision / _LARGE_SCALE_RATIO**2
    size, precision = len(information), information + prior_precision
    marginal_precision = np.diag(1 / np.diag(np.linalg.inv(precision)))
    separate_cost = gradient_cost * _estimate_leapfrog_count(precision, marginal_precision)
    candidates = _compute_candidates(information)
    costs = np.array([gradient_cost + _estimate_factor_cost(size, candidate.rank) for candidate in candidates])
    costs *= [_estimate_leapfrog_count(precision, candidate.matrix + prior_precision) for candidate in candidates]
    index = np.flatnonzero(costs <= _MAX_RELATIVE_COST * costs.min())[-1]
    return candidates[index], float(separate_cost / costs[index])


def _compute_candidates(information: Array) -> list[LowRankInformation]:
    """Return principal-component approximations to `information`, in order of increasing rank."""
    norms = np.sqrt(np.diag(information).clip(0))
    divisors = np.where(norms > 0, norms, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(information / np.outer(divisors, divisors))
    eigenvalues, eigenvectors = eigenvalues[::-1].clip(0), eigenvectors[:, ::-1]
    # Element k is the mean of the eigenvalues after eigenvalue k.
    noise_levels = np.cumsum(eigenvalues[::-1])[-2::-1] / np.arange(len(eigenvalues) - 1, 0, -1)
    thresholds = _NOISE_EIGENVALUE_RATIO * noise_levels + _RANK_TOLERANCE * eigenvalues[0]
    valid_ranks = np.flatnonzero(eigenvalues[:-1] > thresholds) + 1
    candidates = []
    for rank in sorted({valid_ranks[valid_ranks <= limit].max(initial=1) for limit in _RANK_LIMITS}):
        excess = (eigenvalues[:rank] - noise_levels[rank - 1]).clip(0)
        loadings = norms[:, None] * eigenvectors[:, :rank] * np.sqrt(excess)
        candidates.append(LowRankInformation((norms**2 - np.sum(loadings**2, axis=1)).clip(0), loadings))
    return candidates


def _estimate_leapfrog_count(precision: Array, assumed_precision: Array) -> float:
    """Return the relative number of leapfrog steps per draw for `precision`, standardized by `assumed_precision`.

    The step size is the inverse 4-norm of the frequencies, and a trajectory must span the lowest. Each coefficient
    also has a local scale parameter, with frequency 1.
    """
    inverse_factor = np.linalg.inv(np.linalg.cholesky(assumed_precision))
    eigenvalues = np.linalg.eigvalsh(inverse_factor @ precision @ inverse_factor.T)
    return float((np.sum(eigenvalues**2) + len(eigenvalues)) ** 0.25 / np.sqrt(eigenvalues[0].clip(1e-12, 1)))


def _estimate_factor_cost(size: int, rank: int) -> float:
    """Return the measured cost of a `LowRankFactor` of `rank` for `size` coefficients, in additions."""
    return 2000 + 600 * rank + 30 * rank**2 + size * (rank**2 / 8 + rank + 20)
