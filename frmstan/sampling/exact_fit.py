"""Rejects a posterior that is improper because the mean fits some rows exactly, and their sigma is free to go to 0.

The usual cause is a baseline measurement that is both a predictor and a response. If `n` such rows determine `k < n`
coefficients, the marginal density grows as `sigma^(k - n)`, which neither a flat nor a Student-t prior on log sigma
offsets. The sampler would spend its whole budget at the maximum tree depth.
"""

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.families.distributions.continuous import normal, student_t
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, get_dim_size, is_call_to, sum_exprs
from frmstan.ir.model import ModelIR, Response
from frmstan.ir.traversal import has_any_node
from frmstan.passes.analysis.linear_structure import stack_columns
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.passes.working_model.result import WorkingModel
from frmstan.terms.autocor.series_response import SeriesResponse

_COLLAPSED_LOG_RATIO = -10  # of a row's estimated sigma to the sd of the response
_RELATIVE_TOLERANCE = 1e-12  # a residual below this fraction of the largest value is rounding error


def reject_exact_fits(model: ModelIR) -> None:
    """Raise `FrmstanError` if sigma collapses in the working model on rows that make `model` improper."""
    for response in filter(_has_log_linear_sigma, model.responses):
        if (fit := fit_working_model(model)) and (row_count := _count_exactly_fitted_rows(model, response, fit)):
            raise FrmstanError(
                f"The posterior is improper: the predictors fit '{response.name}' exactly in {row_count:,} rows, and "
                "the formula for sigma lets their sd go to 0. A common cause is a baseline measurement that is both a "
                "predictor and a response. Remove those rows or that predictor, or give them no sigma of their own."
            )


def _has_log_linear_sigma(response: Response) -> bool:
    """Return whether `response` is normal or Student-t without addition terms, with formulas for mu and log sigma."""
    if isinstance(response, SeriesResponse) and not response.structure.is_sigma_innovation_sd:
        response = response.independent_response
    mean = response.predictors.get("mu")
    return (
        type(response) is Response
        and is_call_to(response.likelihood.expr, normal.log_density, student_t.log_density)
        and response.likelihood.expr.args[0] is response.observed
        and not response.observed.depends_on_parameters
        and mean is not None
        and mean.symbol is response.dpars.get("mu")
        and "sigma" in response.predictors
        and response.links.get("sigma") == "log"
    )


def _count_exactly_fitted_rows(model: ModelIR, response: Response, fit: WorkingModel) -> int:
    """Return the number of rows of `response` whose sigma collapses in `fit` if they make `model` improper, else 0."""
    mean, sigma = response.predictors["mu"], response.predictors["sigma"]
    mean_terms, sigma_terms = (fit.population_terms.get(predictor, []) for predictor in (mean, sigma))
    offset = sum_exprs(term.expr for term in mean.terms if term not in mean_terms)
    sigma_coefficients = {term.coefficient for term in sigma_terms}
    user_priors = (density.expr for density in model.densities if density.is_user_prior)
    if (
        not sigma_terms
        or offset.depends_on_parameters
        or any(has_any_node(prior, sigma_coefficients) for prior in user_priors)
    ):
        return 0
    y, row_count = evaluate_constant(response.observed - offset), get_dim_size(response.row_count)
    sigma_design = stack_columns([term.covariate for term in sigma_terms], row_count)
    sigmas = np.exp(sigma_design @ fit.coefficients[fit.get_coefficient_range(sigma)])
    is_collapsed = sigmas < np.exp(_COLLAPSED_LOG_RATIO) * y.std()
    if not is_collapsed.any() or not _is_in_column_span(sigma_design, is_collapsed * 1.0):
        return 0
    mean_design = stack_columns([term.covariate for term in mean_terms], row_count)[is_collapsed]
    return int(is_collapsed.sum()) if _is_in_column_span(mean_design, y[is_collapsed]) else 0


def _is_in_column_span(design: Array, values: Array) -> bool:
    """Return whether `values` is a linear combination of the columns of `design`, whose rank is below its row count."""
    scaled = design / np.where(design.any(axis=0), np.linalg.norm(design, axis=0), 1)
    coefficients, _, rank, _ = np.linalg.lstsq(scaled, values)
    max_residual = np.abs(values - scaled @ coefficients).max()
    return bool(rank < len(values) and max_residual <= _RELATIVE_TOLERANCE * np.abs(values).max())
