"""Log densities of matrices: correlated group effects, and Cholesky factors of correlation matrices."""

import math

import numpy as np

from frmstan.ir.expr import Array, Function
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI


def _compute_normal_rows_lpdf(rows: Array, cholesky_factor: Array) -> Array:
    """Return, for each draw, the zero-mean normal log density of `rows`, given their covariance's `cholesky_factor`."""
    standardized = rows @ np.linalg.inv(cholesky_factor).swapaxes(1, 2)
    log_normalizer = np.log(np.diagonal(cholesky_factor, axis1=1, axis2=2)) + LOG_SQRT_TWO_PI
    return -0.5 * np.sum(standardized**2, axis=(1, 2)) - rows.shape[1] * log_normalizer.sum(axis=1)


def _compute_lkj_cholesky_lpdf(cholesky_factor: Array, eta: Array) -> Array:
    """Return, for each draw, the LKJ log density of `cholesky_factor` with shape `eta`.

    Row k of the factor lies on a hemisphere in k + 1 dimensions, independently of the other rows.
    """
    size, shape = cholesky_factor.shape[1], float(eta[0])
    log_density = np.zeros(len(cholesky_factor))
    for k in range(1, size):
        a = shape + (size - 1 - k) / 2
        log_volume = k / 2 * math.log(math.pi) + math.lgamma(a) - math.lgamma(a + k / 2)
        log_density += (2 * a - 2) * np.log(cholesky_factor[:, k, k]) - log_volume
    return log_density


# Each row of a matrix is normal with mean zero, given the Cholesky factor of its covariance.
multi_normal_rows = Function("multi_normal_rows_lpdf", 2, _compute_normal_rows_lpdf, shape=lambda *_: ())
lkj_corr_cholesky = Function("lkj_corr_cholesky_lpdf", 2, _compute_lkj_cholesky_lpdf, shape=lambda *_: ())
