"""The mixed-model form of a smooth: unpenalized columns, and blocks of columns whose penalty is the identity matrix.

A form is a list of matrices by which to multiply the raw basis: that of the unpenalized columns, and then one for each
penalized block. They are scaled as in mgcv, because the scaling determines the meaning of the coefficients' priors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from frmstan.data.columns import FloatArray
from frmstan.ir.expr import Array

_EIGENVALUE_TIE_TOLERANCE = 1e-10  # a relative difference


@dataclass(frozen=True, eq=False)
class MarginalBasis:
    """A spline basis evaluated on the training rows, with its penalty matrix."""

    basis: FloatArray
    penalty: FloatArray
    null_space: FloatArray  # a column of coefficients for each unpenalized function; the first function is positive
    is_normalized: bool  # whether the columns are to be scaled to a mean square of 1

    def standardize_columns(self) -> tuple[FloatArray, FloatArray]:
        """Return the scale factor of each column, and the penalty on the coefficients of the scaled columns."""
        factors = 1 / _compute_rms(self.basis) if self.is_normalized else np.ones(len(self.penalty))
        return factors, self.penalty * np.outer(factors, factors)


def reparameterize_single_penalty(margin: MarginalBasis, weights: FloatArray, is_centered: bool) -> list[FloatArray]:
    """Return the mixed-model form of `s()` with the basis `margin`.

    `weights` are the row multipliers from `by`. If `is_centered`, the smooth is constrained to sum to zero over rows.
    """
    factors, penalty = margin.standardize_columns()
    basis, null_space = margin.basis * factors, margin.null_space
    penalty = penalty * np.linalg.norm(basis, np.inf) ** 2 / np.linalg.norm(penalty, 1)
    subspace = np.eye(len(penalty))  # spans the coefficients that satisfy the constraint
    if is_centered:
        subspace = _compute_orthogonal_complement(basis.mean(axis=0))
        means = margin.basis.mean(axis=0) @ null_space
        null_space = null_space[:, 1:] - null_space[:, :1] * means[1:] / means[0]
    rank = len(penalty) - margin.null_space.shape[1]
    penalized = factors[:, None] * subspace @ _compute_whitening_matrix(subspace.T @ penalty @ subspace, rank)
    penalized = _normalize_signs(penalized, margin.basis)
    if margin.is_normalized and rank == 1:  # the penalty is already diagonal, so mgcv does not rescale
        return [null_space / _compute_rms(margin.basis @ null_space), penalized]
    penalized_rms, null_rms = (
        _compute_rms(weights[:, None] * (margin.basis @ coefficients)) for coefficients in (penalized, null_space)
    )
    return [null_space * _compute_rms(penalized_rms) / np.where(null_rms > 0, null_rms, 1), penalized]


def reparameterize_tensor_product(margins: Sequence[MarginalBasis], is_centered: bool) -> list[FloatArray]:
    """Return the mixed-model form of `t2()` with the bases `margins` (Wood, Scheipl and Faraway 2013).

    There is a block for each combination of the margins' penalized and unpenalized subspaces. If `is_centered`, the
    unpenalized columns are constrained to sum to zero over rows.
    """
    subspace_pairs = [_split_margin(margin) for margin in margins]
    # The first margin varies fastest, and the combination that is unpenalized in all margins comes last.
    *blocks, unpenalized = (_compute_kronecker(combination[::-1]) for combination in product(*subspace_pairs[::-1]))
    row_sums = [
        np.abs(margin.basis @ np.hstack(pair)).sum(axis=1) for margin, pair in zip(margins, subspace_pairs, strict=True)
    ]
    max_row_sum = np.prod(row_sums, axis=0).max()
    if is_centered:
        values = compute_row_kronecker(
            [margin.basis @ null_space for margin, (_, null_space) in zip(margins, subspace_pairs, strict=True)]
        )
        unpenalized = unpenalized @ _compute_orthogonal_complement(values.mean(axis=0))
    return [unpenalized, *(block / max_row_sum for block in blocks)]


def compute_row_kronecker(matrices: Sequence[FloatArray]) -> FloatArray:
    """Return the row-wise Kronecker product of `matrices`."""
    return reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(a), -1), matrices)


def _compute_kronecker(matrices: Sequence[Array]) -> FloatArray:
    return reduce(np.kron, matrices)


def _split_margin(margin: MarginalBasis) -> tuple[FloatArray, FloatArray]:
    """Return the coefficients of the penalized and of the unpenalized functions of `margin`.

    Each set has a mean square of 1 on the training rows. The first unpenalized function is the constant.
    """
    factors, penalty = margin.standardize_columns()
    penalized = factors[:, None] * _compute_whitening_matrix(penalty, len(penalty) - margin.null_space.shape[1])
    penalized = _normalize_signs(penalized, margin.basis)
    unpenalized = margin.null_space / _compute_rms(margin.basis @ margin.null_space)
    values = margin.basis @ unpenalized
    deviations = values - values.mean(axis=0)
    unpenalized = _normalize_signs(unpenalized @ np.linalg.eigh(deviations.T @ deviations)[1], margin.basis)
    return penalized / _compute_rms(_compute_rms(margin.basis @ penalized)), unpenalized


def _compute_whitening_matrix(penalty: FloatArray, rank: int) -> FloatArray:
    """Return the `rank` leading eigenvectors of `penalty`, by decreasing eigenvalue, each scaled to a penalty of 1."""
    eigenvalues, eigenvectors = (array[..., -rank:] for array in np.linalg.eigh(penalty))
    # With equally spaced cyclic knots, each cosine has the eigenvalue of a sine. mgcv aligns the phase of such a pair
    # with the first knot.
    for index in np.flatnonzero(np.diff(eigenvalues) < _EIGENVALUE_TIE_TOLERANCE * eigenvalues[1:]):
        pair = eigenvectors[:, index : index + 2]
        pair[:] = pair @ np.linalg.qr(pair[:1].T, mode="complete")[0]
    return (eigenvectors / np.sqrt(eigenvalues))[:, ::-1]


def _compute_orthogonal_complement(vector: FloatArray) -> FloatArray:
    """Return an orthonormal basis of the subspace that is orthogonal to `vector`."""
    return np.linalg.qr(vector[:, None], mode="complete")[0][:, 1:]


def _normalize_signs(coefficients: FloatArray, basis: FloatArray) -> FloatArray:
    """Choose the arbitrary signs of the eigenvectors `coefficients` so that the last row of `basis` maps to >= 0."""
    return coefficients * np.where(basis[-1] @ coefficients < 0, -1, 1)


def _compute_rms(values: FloatArray) -> FloatArray:
    """Return the root mean square of `values` along the first axis."""
    return np.sqrt(np.mean(values**2, axis=0))
