"""The covariance of the estimates, and the directions in parameter space in which it is undefined."""

from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Array

# Both eigenvalue thresholds apply to a Hessian that is scaled to a unit diagonal.
_NULL_EIGENVALUE = 1e-11
_NEGATIVE_EIGENVALUE = -1e-2
# A quantity has no standard error if it changes by more than this many standard errors along a null direction.
_NULL_SENSITIVITY = 0.01
# The same for a bound direction. A parameter on a bound is treated as fixed, so this only affects the quantities that
# depend on no other parameter.
_BOUND_SENSITIVITY = 1e3


@dataclass(frozen=True, eq=False)
class EstimateUncertainty:
    """The uncertainty of the estimates, as matrices with a row per coordinate of `x` and a column per direction."""

    covariance_factor: Array  # a matrix square root of the covariance
    null_directions: Array  # along which the likelihood is constant, or increases to an asymptote
    bound_directions: Array  # from each active bound into the parameter space

    @property
    def directions(self) -> Array:
        """The columns of all three matrices, in the order that `compute_standard_errors` expects."""
        return np.column_stack([self.covariance_factor, self.null_directions, self.bound_directions])

    def compute_standard_errors(self, derivatives: Array) -> Array:
        """Return the standard error, or NaN, of the quantity in each column of `derivatives`.

        The first rows are the derivatives along `directions`. Any further rows are independent sources of error.
        """
        null_start = self.covariance_factor.shape[1]
        bound_start = null_start + self.null_directions.shape[1]
        extra_start = bound_start + self.bound_directions.shape[1]
        variances = np.square(derivatives[:null_start]).sum(axis=0) + np.square(derivatives[extra_start:]).sum(axis=0)
        standard_errors = np.sqrt(variances)
        is_missing = (np.abs(derivatives[null_start:bound_start]) > _NULL_SENSITIVITY * standard_errors).any(axis=0)
        is_missing |= (np.abs(derivatives[bound_start:extra_start]) > _BOUND_SENSITIVITY * standard_errors).any(axis=0)
        return np.where(is_missing, np.nan, standard_errors)


def decompose_hessian(negative_hessian: Array, is_free: Array) -> tuple[Array, Array, Array]:
    """Return the eigenvalues, eigenvectors and scales of `negative_hessian`, scaled to a unit diagonal.

    Only the block of the coordinates in the mask `is_free` is decomposed. The eigenvectors are 0 in the other rows.
    """
    block = negative_hessian[np.ix_(is_free, is_free)]
    scales = np.ones(len(negative_hessian))
    scales[is_free] = np.sqrt(np.where(block.diagonal() == 0, 1, np.abs(block.diagonal())))
    eigenvalues, block_eigenvectors = np.linalg.eigh(block / scales[is_free] / scales[is_free, None])
    eigenvectors = np.zeros((len(negative_hessian), len(eigenvalues)))
    eigenvectors[is_free] = block_eigenvectors
    return eigenvalues, eigenvectors, scales


def find_null_space(negative_hessian: Array, is_free: Array) -> tuple[Array, Array]:
    """Return the directions in which `negative_hessian` is not positive, and a mask of the coordinates involved.

    Only the coordinates in the mask `is_free` are considered.
    """
    eigenvalues, eigenvectors, scales = decompose_hessian(negative_hessian, is_free)
    null_vectors = eigenvectors[:, eigenvalues < _NULL_EIGENVALUE]
    return null_vectors / scales[:, None], np.square(null_vectors).sum(axis=1) > 0.5 / max(len(eigenvalues), 20)


def find_ascent_directions(negative_hessian: Array, is_free: Array) -> Array:
    """Return the directions in which `negative_hessian` is negative by more than its finite-difference error.

    Only the coordinates in the mask `is_free` are considered.
    """
    eigenvalues, eigenvectors, scales = decompose_hessian(negative_hessian, is_free)
    return eigenvectors[:, eigenvalues < _NEGATIVE_EIGENVALUE] / scales[:, None]


def compute_covariance_factor(negative_hessian: Array, is_free: Array, is_unidentified: Array) -> Array:
    """Return a matrix square root of the pseudo-inverse of `negative_hessian`.

    The covariance is conditional on the coordinates outside the mask `is_free`. The rows in `is_unidentified` are 0.
    """
    eigenvalues, eigenvectors, scales = decompose_hessian(negative_hessian, is_free)
    # A ridge among unidentified coordinates can have a slightly negative eigenvalue. Their rows are set to 0 anyway.
    is_positive = eigenvalues >= _NULL_EIGENVALUE
    return eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive]) * (~is_unidentified / scales)[:, None]
