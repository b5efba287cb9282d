"""Additional initial points for likelihoods that are not log-concave: heavy tails, skewness and inflation."""

from collections.abc import Iterator, Mapping

import numpy as np

from frmstan.families.initial_values import compute_working_response
from frmstan.ir.expr import Array
from frmstan.ir.model import Response
from frmstan.mle.initial_values.default import is_auxiliary_dpar
from frmstan.mle.initial_values.intercept_directions import (
    InterceptDirection,
    find_intercept_directions,
    subsample_rows,
)
from frmstan.mle.objective.objective import Objective
from frmstan.mle.optimize.local_maximum import LocalMaximum
from frmstan.stats.least_squares import fit_random_subsets, fit_weighted_least_squares

_MAX_ROWS = 500
_SUBSET_COUNT = 200
_REFINED_COUNT = 20
_REWEIGHTING_ITERATIONS = 12
_MAX_ROBUST_FITS = 3
_SCREENING_NU = 1.5  # degrees of freedom of the Student-t fit that ranks the subsets
_MAX_LINK_SE = 0.5  # above this standard error on the link scale, other values of an auxiliary parameter are tried


def generate_family_initial_points(objective: Objective, maximum: LocalMaximum) -> Iterator[Array]:
    """Yield family-specific points from which `objective` may reach a higher value than at `maximum`."""
    for response in objective.model.responses:
        if response.is_mixture:
            continue
        intercepts = find_intercept_directions(objective, response)
        if "mu" in intercepts and (response.family == "student" or response.links["mu"] == "cauchit"):
            yield from _generate_robust_points(objective, maximum, response, intercepts)
        yield from _generate_auxiliary_points(objective, maximum, response, intercepts)


def _generate_auxiliary_points(
    objective: Objective, maximum: LocalMaximum, response: Response, intercepts: Mapping[str, InterceptDirection]
) -> Iterator[Array]:
    """Yield copies of `maximum` that vary each imprecise or often multimodal auxiliary parameter of `response`."""
    auxiliaries = {name: intercept for name, intercept in intercepts.items() if is_auxiliary_dpar(name, response)}
    directions = maximum.uncertainty.directions
    restart_point = np.where(
        maximum.is_unidentified | (maximum.separation_direction != 0), maximum.initial_point, maximum.point.x
    )
    for name, intercept in auxiliaries.items():
        design = intercept.design_matrix[subsample_rows(len(intercept.design_matrix), _MAX_ROWS)]
        derivatives = design @ directions[intercept.columns]
        is_precise = (maximum.uncertainty.compute_standard_errors(derivatives.T) < _MAX_LINK_SE).all()
        if name == "alpha":  # the likelihood always has an inflection at 0, which the optimizer does not cross
            yield from (intercept.set_natural_value(restart_point, value) for value in (-3, -0.5, 0.5, 3))
        elif name == "ndt" or not (is_precise and maximum.is_stationary):
            x = restart_point.copy()
            x[intercept.columns] = maximum.initial_point[intercept.columns]
            yield from (intercept.shift_link_value(x, increment) for increment in (-1.5, 1.5))
    if {"sigma", "beta"} <= auxiliaries.keys():  # an exgaussian can be nearly normal or nearly exponential
        x = maximum.point.x
        evaluate = objective.create_evaluator(x[None], maximum.point.std_normal_effects[None])
        sd = np.hypot(*(evaluate(response.dpars[name]).mean() for name in ("sigma", "beta")))
        for sigma_ratio, beta_ratio in ((0.9, 0.4), (0.1, 1)):
            x_with_sigma = auxiliaries["sigma"].set_natural_value(x, sigma_ratio * sd)
            yield auxiliaries["beta"].set_natural_value(x_with_sigma, beta_ratio * sd)


def _generate_robust_points(
    objective: Objective, maximum: LocalMaximum, response: Response, intercepts: Mapping[str, InterceptDirection]
) -> Iterator[Array]:
    """Yield `maximum` with the mean of `response` from high-breakdown regressions, which resist leverage points."""
    point, mean = maximum.point, intercepts["mu"]
    predictor = objective.inputs_by_predictor[response.predictors["mu"]]
    target = compute_working_response(response)
    rows = subsample_rows(len(target), _MAX_ROWS)
    design = np.broadcast_to(mean.design_matrix, (len(target), len(mean.columns)))[rows]
    predictions = [predictor(point.x)]
    if (mode := point.conditional_mode) and predictor in mode.laplace.row_density.inputs:
        predictions.append(mode.likelihood_state.input_values[mode.laplace.row_density.inputs.index(predictor)])
    if response.links["mu"] == "cauchit":
        target = 4 * target
    for prediction in predictions:
        for correction, scale in _fit_robust_regressions(design, (target - prediction)[rows]):
            x = np.where(maximum.is_unidentified, maximum.initial_point, point.x)
            x[mean.columns] += correction
            for name, value in (("sigma", scale), ("nu", 2)):
                x = intercepts[name].set_natural_value(x, value) if name in intercepts else x
            yield x


def _fit_robust_regressions(design: Array, target: Array) -> list[tuple[Array, float]]:
    """Return the coefficients and scales of the best distinct Student-t regressions of `target` on `design`.

    Each starts from the exact fit to a random minimal subset of the rows.
    """
    subset_count = max(_SUBSET_COUNT // max(design.shape[1] // 10, 1) ** 2, _REFINED_COUNT)
    squared_residuals = np.square(fit_random_subsets(design, target, subset_count, np.random.default_rng(0)))
    variances = np.median(squared_residuals, axis=1, keepdims=True) + 1e-12 * target.var()
    # The best subsets tend to share one maximum, so arbitrary ones are refined too.
    selected = np.r_[np.argsort(variances[:, 0])[:_REFINED_COUNT], :_REFINED_COUNT]
    squared_residuals, variances = squared_residuals[selected], variances[selected] / 4
    for _ in range(_REWEIGHTING_ITERATIONS):
        weights = (_SCREENING_NU + 1) / (_SCREENING_NU + squared_residuals / variances)
        coefficients, residuals = fit_weighted_least_squares(design, target, weights)
        squared_residuals = np.square(residuals)
        variances = (weights * squared_residuals).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    deviances = np.log(variances) + (_SCREENING_NU + 1) * np.log1p(squared_residuals / variances / _SCREENING_NU)
    logliks = -deviances.sum(axis=1) / 2
    fits: list[tuple[Array, float]] = []
    for index in np.argsort(-np.nan_to_num(logliks, nan=-np.inf)):
        is_distinct = all(np.abs(design @ (coefficients[index] - other)).max() > scale for other, scale in fits)
        if is_distinct and len(fits) < _MAX_ROBUST_FITS and np.isfinite(logliks[index]):
            fits.append((coefficients[index], float(np.sqrt(variances[index, 0]))))
    return fits
