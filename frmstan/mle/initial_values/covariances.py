"""Initial covariances of the random effects, and alternative ones from which another maximum may be reached."""

from collections.abc import Iterator

import numpy as np

from frmstan.ir.expr import Array
from frmstan.mle.laplace.design import GroupingFactorDesign
from frmstan.mle.laplace.random_effects import RandomEffectTerm
from frmstan.mle.objective.objective import Objective, ObjectivePoint
from frmstan.mle.objective.parameter_vector import OuterParameterVector
from frmstan.mle.optimize.local_maximum import LocalMaximum
from frmstan.mle.optimize.variance_profile import find_other_variance_maxima

_MAX_LOG_SD_SE = 0.35  # above this standard error of a log sd, the optimizer is restarted from other covariances
_SMALL_SD_RATIO = 0.05  # relative to the initial sds
_LOG_SCALE_OFFSETS = np.arange(-3, 6.1, 1.5)  # from the initial value of a smooth's log scale
# A local maximum that is lower by more than this is skipped: optimizing the other parameters is unlikely to gain it.
_MAX_LOGLIK_DEFICIT = 15


def add_initial_covariances(objective: Objective, point: ObjectivePoint) -> Array:
    """Return `point.x` with generous random-effect sds, estimated from the residuals of `point`, a fit without them."""
    assert objective.laplace is not None
    design, x = objective.laplace.design, point.x.copy()
    row_density, input_values = point.density_inputs[0]
    _, scores, weights = row_density.evaluate_with_derivatives(input_values)
    for index, (factor, level_scores) in enumerate(
        zip(design.grouping_factors, design.multiply_z_transpose(scores), strict=True)
    ):
        information = design.cross_products[index, index].compute_gram_blocks(np.abs(weights)).diagonal(0, 1, 2)
        score_variances = np.maximum(np.square(level_scores).sum(axis=0), information.sum(axis=0))
        sds = 0.8 * np.sqrt(score_variances / np.square(information).sum(axis=0))
        for term, (rows, _) in zip(factor.terms, factor.term_slices, strict=True):
            if len(term.covariance_factor.columns):
                _initialize_ranges(term, x, objective.parameter_vector.is_log_scale)
                x = _set_sds(objective.parameter_vector, term, x, sds[rows])
    return objective.parameter_vector.project_into_bounds(x)


def generate_covariance_initial_points(objective: Objective, maximum: LocalMaximum) -> Iterator[Array]:
    """Yield copies of `maximum` with other covariances of the random effects in `objective`.

    There is one for each other local maximum of an approximate profile likelihood, and several for each uncertain term.
    """
    if not (mode := maximum.point.conditional_mode):
        return
    parameter_vector, x = objective.parameter_vector, maximum.point.x
    estimated_terms = [term for term in objective.random_effect_terms if len(term.covariance_factor.columns)]
    restart_point = np.where(maximum.is_unidentified | (maximum.separation_direction != 0), maximum.initial_point, x)
    for index, factor in enumerate(mode.laplace.design.grouping_factors):
        term_rows = [
            (term, rows)
            for term, (rows, _) in zip(factor.terms, factor.term_slices, strict=True)
            if term in estimated_terms
        ]
        if factor.level_count > 1:
            for column, sd in find_other_variance_maxima(mode, index, _MAX_LOGLIK_DEFICIT):
                sds = np.linalg.norm(factor.compute_covariance_factor(restart_point), axis=1)
                sds[column] = sd
                yield from (
                    _set_sds(parameter_vector, term, restart_point, sds[rows])
                    for term, rows in term_rows
                    if rows.start <= column < rows.stop
                )
        else:
            for term, _ in term_rows:
                yield from _scan_scales(objective, maximum, term)
        is_collinear = _is_collinear(factor)
        uncertain_terms = [
            (term, rows) for term, rows in term_rows if is_collinear or _is_uncertain(maximum, parameter_vector, term)
        ]
        if not uncertain_terms:
            continue
        unpooled_sds = _estimate_unpooled_sds(maximum.point, index) if factor.level_count > 1 else None
        all_large_point = restart_point
        for term, rows in uncertain_terms:
            columns = term.covariance_factor.columns
            reset_point = restart_point.copy()
            reset_point[columns] = maximum.initial_point[columns]
            sds = np.linalg.norm(_compute_covariance_factor(term, reset_point), axis=1)
            large_sds = 3 * sds if unpooled_sds is None else np.fmax(unpooled_sds[rows], sds)
            large_sd_point = _set_sds(parameter_vector, term, reset_point, large_sds)
            all_large_point = np.where(np.isin(np.arange(len(x)), columns), large_sd_point, all_large_point)
            yield large_sd_point
            if len(estimated_terms) > 1:  # another term may explain the same variation
                other_terms = [other for other in estimated_terms if other is not term]
                yield _shrink_covariances(parameter_vector, large_sd_point, maximum.initial_point, other_terms)
            if not maximum.is_unidentified[columns].all():
                yield _set_sds(parameter_vector, term, reset_point, _SMALL_SD_RATIO * sds)
            for varied_point in _vary_correlations(parameter_vector, term, reset_point):
                yield _set_sds(parameter_vector, term, varied_point, np.sqrt(sds * large_sds))
        if len(uncertain_terms) > 1:
            yield all_large_point


def _is_uncertain(maximum: LocalMaximum, parameter_vector: OuterParameterVector, term: RandomEffectTerm) -> bool:
    """Return whether `maximum` is not stationary, or the covariance of `term` is singular, on a bound or imprecise."""
    columns, x = term.covariance_factor.columns, maximum.point.x
    is_irregular = maximum.is_unidentified | maximum.is_at_bound | maximum.is_indefinite
    if is_irregular[columns].any() or not maximum.is_stationary:
        return True
    scales = np.where(
        parameter_vector.is_transformed[columns],
        np.hypot(1, parameter_vector.is_correlation_scale * x)[columns],
        np.abs(x[columns]).max(),
    )
    standard_errors = np.linalg.norm(maximum.uncertainty.covariance_factor[columns], axis=1) / scales
    return bool((standard_errors > _MAX_LOG_SD_SE * np.where(parameter_vector.is_log_scale[columns], 1, 1.5)).any())


def _is_collinear(factor: GroupingFactorDesign) -> bool:
    """Return whether the covariates of two effects of `factor` are nearly proportional, as in `(year || g)`."""
    if factor.level_count == 1 or factor.column_count == 1:
        return False
    is_same_predictor = np.equal.outer(factor.predictor_indices, factor.predictor_indices)
    gram = (factor.covariates.T @ factor.covariates) * is_same_predictor
    return bool((np.square(np.triu(gram, 1)) > 0.8 * np.outer(gram.diagonal(), gram.diagonal())).any())


def _estimate_unpooled_sds(point: ObjectivePoint, factor_index: int) -> Array:
    """Return the root mean squares of the effects of factor `factor_index`, refitted from `point` without shrinkage."""
    assert point.conditional_mode is not None
    mode, design = point.conditional_mode, point.conditional_mode.laplace.design
    weights = np.abs(mode.likelihood_state.weights) * np.eye(len(mode.likelihood_state.weights))[:, :, None]
    grams = design.cross_products[factor_index, factor_index].compute_gram_blocks(weights)
    std_normal_effects = design.split_by_factor(point.std_normal_effects)[factor_index]
    effects = std_normal_effects @ mode.curvature.covariance_factors[factor_index].T
    mean_gram = grams.mean(axis=0)
    ridge = 1e-4 * mean_gram + np.diag(1e-13 * mean_gram.diagonal() + np.finfo(float).tiny ** 0.5)
    level_scores = design.multiply_z_transpose(mode.likelihood_state.scores)[factor_index]
    right_sides = level_scores[:, :, None] + grams @ effects[:, :, None]
    return np.sqrt(np.square(np.linalg.solve(grams + ridge, right_sides)).mean(axis=0))[:, 0]


def _shrink_covariances(
    parameter_vector: OuterParameterVector, x: Array, initial_point: Array, terms: list[RandomEffectTerm]
) -> Array:
    """Return `x` with the sds of each of `terms` at a small fraction of those in `initial_point`."""
    x = x.copy()
    for term in terms:
        x[term.covariance_factor.columns] = initial_point[term.covariance_factor.columns]
        initial_sds = np.linalg.norm(_compute_covariance_factor(term, initial_point), axis=1)
        x = _set_sds(parameter_vector, term, x, _SMALL_SD_RATIO * initial_sds)
    return x


def _vary_correlations(parameter_vector: OuterParameterVector, term: RandomEffectTerm, x: Array) -> Iterator[Array]:
    """Yield copies of `x` in which `term` has strong correlations of either sign, or longer and shorter ranges."""
    columns = term.covariance_factor.columns
    if len(columns) < 2:
        return
    is_scale = parameter_vector.is_log_scale[columns].copy()
    if not any(np.isin(covariance.columns, columns).any() for covariance in parameter_vector.standardized_covariances):
        covariance_factor = _compute_covariance_factor(term, x)
        is_scale &= (
            np.abs((term.covariance_factor.compute_derivatives(x) * covariance_factor).sum(axis=(1, 2)))
            > 1e-6 * np.square(covariance_factor).sum(axis=1).min()
        )
    if not len(columns := columns[~is_scale]):
        return
    random_signs = np.random.default_rng(0).choice([-1, 1], (min(len(columns), 3), len(columns)))
    for signs in np.unique(np.vstack([random_signs, -random_signs]), axis=0):
        varied = x.copy()
        varied[columns] = np.where(parameter_vector.is_transformed[columns], x[columns] + 2 * signs, x[columns] * signs)
        yield varied


def _scan_scales(objective: Objective, maximum: LocalMaximum, term: RandomEffectTerm) -> Iterator[Array]:
    """Yield the local maxima of `objective`, other than `maximum`, on a grid along each scale parameter of `term`.

    A smooth term often has one maximum with strong smoothing and another with weak smoothing.
    """
    best_point, parameter_vector = maximum.point, objective.parameter_vector
    for column in (column for column in term.covariance_factor.columns if parameter_vector.is_log_scale[column]):
        is_scanned = np.arange(len(best_point.x)) == column
        lower, upper = parameter_vector.lower_bounds[column], parameter_vector.upper_bounds[column]
        grid = np.unique(np.clip(maximum.initial_point[column] + _LOG_SCALE_OFFSETS, lower, upper))
        points = [objective.evaluate(np.where(is_scanned, value, best_point.x), best_point, 1e-6) for value in grid]
        points = sorted([best_point, *points], key=lambda point: point.x[column])
        logliks = np.pad([point.value for point in points], 1, constant_values=-np.inf)
        min_loglik = best_point.value - _MAX_LOGLIK_DEFICIT
        for point, neighbor_loglik in zip(points, np.maximum(logliks[:-2], logliks[2:]), strict=True):
            if point is not best_point and point.value > max(neighbor_loglik + 1e-3, min_loglik):
                yield point.x


def _set_sds(parameter_vector: OuterParameterVector, term: RandomEffectTerm, x: Array, sds: Array) -> Array:
    """Return a copy of `x` with the sds of the effects of `term` near `sds`."""
    x = x.copy()
    standardized_covariances = [
        covariance
        for covariance in parameter_vector.standardized_covariances
        if covariance.sd_columns[0] in term.covariance_factor.columns
    ]
    if term.whitening_matrix is not None or not standardized_covariances:
        _match_sds(term, x, sds, parameter_vector.is_transformed)
        return x
    # `sds` refers to the original covariates, so only their total contribution determines the standardized sds.
    squared_norms = np.square(term.covariates).sum(axis=0)
    for covariance in standardized_covariances:
        x[covariance.sd_columns] = 0
    unit_variance = np.square(term.covariates @ _compute_covariance_factor(term, x)).sum()
    variance_ratio = np.nansum(squared_norms * sds**2) / unit_variance
    for covariance in standardized_covariances:
        x[covariance.sd_columns] = np.log(variance_ratio) / 2
    return x


def _compute_covariance_factor(term: RandomEffectTerm, x: Array) -> Array:
    """Return the covariance factor of `term` at `x`, or a matrix of NaN if the factorization fails."""
    try:
        return term.covariance_factor(x)
    except np.linalg.LinAlgError:
        return np.full((len(term.predictor_indices), term.rank), np.nan)


def _initialize_ranges(term: RandomEffectTerm, x: Array, is_log_scale: Array) -> None:
    """Set each range or decay rate of `term`, in place in `x`, where the correlations are most sensitive to it.

    These are the coordinates in `is_log_scale` that leave the variances unchanged. The grid covers any distance unit.
    """
    if term.rank == 1:
        return
    for column in (column for column in term.covariance_factor.columns if is_log_scale[column]):

        def compute_factor(value: float, column: int = column) -> Array:
            return _compute_covariance_factor(term, np.where(np.arange(len(x)) == column, value, x))

        variances, shifted_variances = (np.square(compute_factor(value)).sum(axis=1) for value in (0, 0.5))
        if not (np.abs(shifted_variances - variances) > 1e-6 * variances).any():
            grid = np.arange(-15, 15.1, 1.5)
            sensitivities = np.square(np.diff([compute_factor(value) for value in grid], axis=0)).sum(axis=(1, 2))
            x[column] = grid[np.nan_to_num(sensitivities).argmax()]


def _match_sds(term: RandomEffectTerm, x: Array, sds: Array, is_transformed: Array) -> None:
    """Update `x` in place by Gauss-Newton steps, until the log sds of the effects of `term` are near those of `sds`."""
    columns = term.covariance_factor.columns
    max_change = np.inf if is_transformed[columns].all() else 0.6
    for _ in range(30):
        covariance_factor = _compute_covariance_factor(term, x)
        variances = np.square(covariance_factor).sum(axis=1)
        residuals = np.log(sds) - np.log(variances) / 2
        if not (is_finite := np.isfinite(residuals)).any():
            return
        products = (term.covariance_factor.compute_derivatives(x) * covariance_factor).sum(axis=2)
        jacobian = products[:, is_finite] / variances[is_finite]
        step = np.linalg.lstsq(jacobian.T, np.clip(residuals[is_finite], -max_change, max_change), rcond=1e-6)[0]
        x[columns] += np.where(is_transformed[columns], np.clip(step, -3, 3), step)
        if np.abs(step @ jacobian).max() < 0.2:
            return
