"""An approximate profile likelihood of each random-effect variance, which detects additional local maxima.

The rows' log densities are replaced by their quadratic expansions, and the other effects are fixed at their modes. The
coefficients then have a closed form at each variance. For a Gaussian model with one effect the profile is exact.
"""

from collections.abc import Iterator

import numpy as np

from frmstan.ir.expr import Array
from frmstan.mle.laplace.laplace import ConditionalMode
from frmstan.mle.optimize.bfgs import compute_inverse_sqrt

_GRID_SIZE = 40
_MAX_COLUMN_COUNT = 12  # effects per level; larger structures, such as ar1(), share one variance


def find_other_variance_maxima(
    mode: ConditionalMode, factor_index: int, max_deficit: float
) -> Iterator[tuple[int, float]]:
    """Yield a column of the grouping factor `factor_index` and its sd, for each other local maximum of its profile.

    The profile is expanded around `mode`. A maximum more than `max_deficit` below the current value is skipped.
    """
    design, row_density, state = mode.laplace.design, mode.laplace.row_density, mode.likelihood_state
    factor, covariance_factor = design.grouping_factors[factor_index], mode.curvature.covariance_factors[factor_index]
    effects = design.split_by_factor(state.std_normal_effects)[factor_index] @ covariance_factor.T
    for column in range(factor.column_count if factor.column_count <= _MAX_COLUMN_COUNT else 0):
        predictor_index, covariate = factor.predictor_indices[column], factor.covariates[:, column]
        weights = np.abs(state.weights[predictor_index, predictor_index])
        scores = state.scores[predictor_index] + weights * covariate * effects[factor.level_indices, column]
        fixed_design = row_density.inputs[predictor_index].design_matrix
        fixed_design = np.broadcast_to(fixed_design, (row_density.row_count, fixed_design.shape[1]))
        fixed_design = fixed_design @ compute_inverse_sqrt(fixed_design.T @ (weights[:, None] * fixed_design))
        row_values = (weights * covariate, scores, *(fixed_design.T * weights))
        information, level_scores, *cross_products = (
            np.bincount(factor.level_indices, covariate * values, factor.level_count) for values in row_values
        )
        if not (np.isfinite(level_scores).all() and information.max() > 0):
            continue
        current_variance = float(np.square(covariance_factor[column]).sum())
        has_information = information > 1e-6 * information.max()
        max_variance = 100 * ((1 + level_scores**2 / information) / information)[has_information].max()
        variances = np.geomspace(1e-3 / information.max(), max(max_variance, 10 * current_variance), _GRID_SIZE)
        conditional_variances = 1 / (1 / np.append(variances, current_variance)[:, None] + information)
        explained_squares = _compute_explained_squares(
            conditional_variances,
            level_scores,
            np.reshape(cross_products, (-1, factor.level_count)),
            scores @ fixed_design,
        )
        log_determinants = np.log1p(variances[:, None] * information).sum(axis=1)
        gains = explained_squares[:-1] - explained_squares[-1]
        profiles = [(gains - log_determinants, variances)]
        if row_density.is_quadratic:  # the residual variance is estimated too, unless se() or a constant fixes it
            ratios = 1 - gains / row_density.row_count
            profiles.append((-row_density.row_count * np.log(ratios) - log_determinants, variances * ratios))
        current_index = int(np.searchsorted(variances, current_variance))
        is_only_effect = len(design.grouping_factors) == factor.column_count == 1
        sds = {
            index // 2: float(np.sqrt(profile_variances[index]))  # the two profiles often share a maximum
            for twice_logliks, profile_variances in profiles
            for index in _find_other_maxima(twice_logliks / 2, current_index, max_deficit, is_only_effect)
        }
        yield from ((column, sd) for sd in sds.values())


def _compute_explained_squares(
    conditional_variances: Array, level_scores: Array, cross_products: Array, coefficient_scores: Array
) -> Array:
    """Return the sum of squares that the effects and coefficients explain, for each row of `conditional_variances`.

    `level_scores` and `coefficient_scores` are the scores of the effects and of the orthonormalized coefficients.
    `cross_products` is X'WZ.
    """
    weighted = cross_products * conditional_variances[:, None]
    residual_scores = coefficient_scores - weighted @ level_scores
    schur = (1 + 1e-12) * np.eye(len(cross_products)) - weighted @ cross_products.T
    coefficients = np.linalg.solve(schur, residual_scores[:, :, None])[:, :, 0]
    return conditional_variances @ level_scores**2 + (residual_scores * coefficients).sum(axis=1)


def _find_other_maxima(logliks: Array, current_index: int, max_deficit: float, is_only_effect: bool) -> Iterator[int]:
    """Yield the indices of the local maxima of `logliks`, except the one at `current_index`.

    A maximum more than `max_deficit` below the current value is skipped. Unless `is_only_effect` is true, fixing the
    other effects at their modes shifts the current maximum toward smaller variances.
    """
    padded = np.pad(np.nan_to_num(logliks, nan=np.inf), 1, constant_values=(-np.inf, np.inf))
    current_loglik = logliks[min(current_index, len(logliks) - 1)]
    for index in map(int, np.flatnonzero(logliks > np.maximum(padded[:-2], padded[2:]))):
        between = logliks[min(index, current_index) : max(index, current_index) + 1]
        has_minimum_between = between.min() < min(logliks[index], current_loglik)
        # The current maximum can be too shallow for the grid to show a minimum next to it.
        is_distant = index > current_index + 2 or (is_only_effect and index < current_index - 2)
        is_competitive = has_minimum_between and logliks[index] > current_loglik - max_deficit
        if is_competitive or (is_distant and logliks[index] > current_loglik + 1e-3):
            yield index
