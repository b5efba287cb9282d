"""Residual structures. They replace a normal or Student-t likelihood, and add latent residuals to other families."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from frmstan.data.model_frame import ModelFrame
from frmstan.families.distributions.continuous import std_normal
from frmstan.formula.group_options import split_grouping_columns
from frmstan.formula.literals import drop_null_arguments
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import ExpandedTerms
from frmstan.ir.constraints.bounds import POSITIVE, REAL, UNIT_INTERVAL
from frmstan.ir.expr import Array, Expr, Parameter, Symbol, get_dim_size
from frmstan.ir.model import Density, Response, Variable
from frmstan.ir.prediction_hooks import NewDataContext
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.autocor.arma import SKIPPED_ROWS_REMEDY, ArmaStructure
from frmstan.terms.autocor.fcor_sar import build_fcor_structure, build_sar_structure
from frmstan.terms.autocor.forecast import ConditionalProcess, ForecastRows
from frmstan.terms.autocor.joint_likelihood import IndependentResponse, JointLikelihood, build_series_likelihood
from frmstan.terms.autocor.notation import describe_correlated_response, describe_latent_residuals
from frmstan.terms.autocor.residual_covariances import (
    ResidualCovariance,
    build_arma_covariance,
    build_cosy_covariance,
)
from frmstan.terms.autocor.row_labels import find_label_columns
from frmstan.terms.autocor.series_response import LatentSeriesTerm, SeriesStructure
from frmstan.terms.autocor.time_index import (
    SERIES_FUNCTIONS,
    ResidualTerm,
    TimeIndex,
    declare_autocorrelation_classes,
    sort_into_series,
)
from frmstan.terms.autocor.unstructured import UnstructuredCorrelation
from frmstan.terms.term_kind import LikelihoodTransform, PredictorBuilder, TermKind, find_term_calls

# Each function's argument names, and the number of leading arguments that are required.
_SIGNATURES = {
    "ar": (("time", "gr", "p", "cov"), 0),
    "ma": (("time", "gr", "q", "cov"), 0),
    "arma": (("time", "gr", "p", "q", "cov"), 0),
    "cosy": (("time", "gr"), 0),
    "unstr": (("time", "gr"), 2),
    "fcor": (("M", "gr"), 1),
    "sar": (("M", "type", "gr"), 1),
}
_MATRIX_STRUCTURE_BUILDERS = {"fcor": build_fcor_structure, "sar": build_sar_structure}
_FAMILIES_WITH_RESIDUALS = ("gaussian", "student")


def _add_residual_structure(
    predictor_builders: Sequence[PredictorBuilder], family_name: str, response_node: Node
) -> LikelihoodTransform | None:
    """Add the residual structure of one response's `predictor_builders`, after their other terms.

    Return the transform from the independent response to the correlated response and its joint likelihood, or None if
    the structure is absent or latent.
    """
    matches = [
        (predictor_builder, call)
        for predictor_builder in predictor_builders
        for call in find_term_calls(predictor_builder.formula_terms, *_SIGNATURES)
    ]
    if not matches:
        return None
    predictor_builder, call = matches[-1]
    if family_name.startswith("mixture("):
        raise call.build_error(
            f"{call.function}() cannot be combined with a mixture. Remove it, or use a group-level term."
        )
    if len(matches) > 1:
        raise call.build_error(
            "A response can have only one residual structure. Remove one, or combine ar() and ma() as arma()."
        )
    if predictor_builder.dpar.name != "mu":
        raise call.build_error(
            f"{call.function}() applies to the response's residuals, so it belongs in the main formula."
        )
    term = ResidualTerm(call, _parse_arguments(call), predictor_builder, predictor_builder.model_builder)
    build_likelihood = _build_structure(term, family_name, response_node)
    if build_likelihood is None:
        return None

    def transform_likelihood(response: Response) -> JointLikelihood:
        independent = IndependentResponse.from_response(term, response, response_node)
        correlated, joint_density = build_likelihood(independent)
        statements = describe_correlated_response(independent)
        term.model_builder.annotate(correlated.likelihood.expr, *statements, replaces=[joint_density])
        return correlated, joint_density

    return transform_likelihood


def compute_row_sort_keys(terms: Sequence[tuple[ExpandedTerms, ModelFrame]], row_count: int) -> Array | None:
    """Return a sort key for each of a table's `row_count` rows, by the first time series term in `terms`, or None."""
    for formula_terms, frame in terms:
        for call in find_term_calls(formula_terms, *SERIES_FUNCTIONS):
            keys = np.arange(row_count)
            keys[frame.row_indices] = sort_into_series(frame, call, _parse_arguments(call)).row_ranks - frame.row_count
            return keys
    return None


def _parse_arguments(call: Call) -> dict[str, Node]:
    """Return the non-null arguments of `call` by name. Raise an error if a required one is missing."""
    names, required_count = _SIGNATURES[call.function]
    arguments = drop_null_arguments(call.bind_arguments(*names))
    for name in (name for name in names[:required_count] if name not in arguments):
        raise call.build_error(f"{call.function}() needs the argument '{name}'.")
    return arguments


def _get_data_expressions(terms: ExpandedTerms) -> Iterable[Node]:
    """Yield the time and the grouping columns of each residual structure in `terms`."""
    for arguments in map(_parse_arguments, find_term_calls(terms, *_SIGNATURES)):
        yield from [arguments["time"]] if "time" in arguments else []
        yield from split_grouping_columns(arguments.get("gr"))


def _build_structure(
    term: ResidualTerm, family_name: str, response_node: Node
) -> Callable[[IndependentResponse], JointLikelihood] | None:
    """Add the parameters of `term`. Return the function that builds the joint likelihood, or None if it is latent."""
    function, is_latent = term.call.function, family_name not in _FAMILIES_WITH_RESIDUALS
    if function in _MATRIX_STRUCTURE_BUILDERS:
        if is_latent:
            raise term.call.build_error(
                f"{function}() needs the gaussian or student family. Use car() or gr(g, cov = A)."
            )
        return _MATRIX_STRUCTURE_BUILDERS[function](term)
    time_index = TimeIndex(term)
    time_codes, correlation_cholesky = time_index.training_series.skipped_steps, None
    build_training_covariance: Callable[[TimeIndex], ResidualCovariance]
    if function == "cosy":
        rho = term.add_scalar("cosy", DefaultPrior(domain=UNIT_INTERVAL))
        build_training_covariance = partial(build_cosy_covariance, rho=rho)
        general_covariance = build_training_covariance(time_index)
    elif function == "unstr":
        unstructured = UnstructuredCorrelation(time_index)
        term.parameters["cortime"] = unstructured.cholesky_factor
        time_codes = unstructured.encode_times(time_index.training_series)
        correlation_cholesky, build_training_covariance = unstructured.cholesky_factor, unstructured.build_covariance
        general_covariance = build_training_covariance(time_index)
    elif (arma := ArmaStructure.from_time_index(time_index, is_latent)).is_stationary:
        build_covariance = partial(build_arma_covariance, ar=arma.ar, ma=arma.ma)
        build_training_covariance = partial(build_covariance, allows_skipped_steps=bool(time_codes.any()))
        general_covariance = build_covariance(time_index, allows_skipped_steps=True)
    elif is_latent:
        forecast = partial(_forecast_autoregression, arma)
        _add_latent_residuals(time_index, None, forecast, response_node, arma.build_autoregression)
        return None
    else:
        structure = SeriesStructure(time_index, time_codes, arma.decorrelate, is_sigma_innovation_sd=True)
        return lambda independent: structure.attach_to(*arma.build_conditional_likelihood(independent))
    training_covariance = build_training_covariance(time_index)
    if not is_latent:

        def decorrelate(index: TimeIndex, values: Expr) -> tuple[Expr, Expr]:
            covariance = build_training_covariance(index)
            return covariance.decorrelate(values), covariance.log_sds

        structure = SeriesStructure(time_index, time_codes, decorrelate, correlation_cholesky=correlation_cholesky)
        return lambda independent: structure.attach_to(
            *build_series_likelihood(independent, time_index, training_covariance, general_covariance)
        )
    forecast = partial(_forecast_process, general_covariance)
    _add_latent_residuals(time_index, training_covariance, forecast, response_node, lambda errors: 0)
    return None


def _add_latent_residuals(
    time_index: TimeIndex,
    covariance: ResidualCovariance | None,
    forecast: Callable[[ForecastRows, Array], Array],
    response_node: Node,
    build_autoregression: Callable[[Expr], Expr | float],
) -> None:
    """Add latent errors with `covariance` (independent if None), in time order as in brms.

    The predictor gains the errors plus `build_autoregression` of them. For new rows, `forecast` takes the errors in
    units of their sd, with NaN where they are unknown, and returns that sum in the same units.
    """
    term, builder = time_index.term, time_index.term.model_builder
    prior = parse_prior("student_t(3, 0, scale)", builder.response_scales.get_prior_constants(builder.mean_link))
    sd = term.add_scalar("sderr", DefaultPrior(prior, POSITIVE))
    z = Parameter(
        term.predictor_builder.format_name("zerr"),
        REAL,
        shape=(time_index.row_count,),
        comment="non-centered",
        section=term.section,
    )
    errors = term.define_symbol(
        "err", sd * (covariance.correlate(z) if covariance else z), "latent residuals, in time order"
    )
    builder.add_parameter(z)
    density = Density("latent", std_normal().log_density(z), section=term.section)
    builder.add_density(density)
    builder.add_variable(
        Variable("err", errors, tuple(f"{errors.name}[{n + 1}]" for n in range(get_dim_size(time_index.row_count))))
    )
    builder.add_inverse_transform(z, covariance.decorrelate(errors / sd) if covariance else errors / sd)
    residuals = time_index.to_row_order(errors + build_autoregression(errors))
    symbol = Symbol(term.predictor_builder.format_name("residual"), shape=residuals.shape)
    builder.annotate(residuals, *describe_latent_residuals(term, symbol), display=symbol, replaces=[density])

    def predict_latents(new_data: NewDataContext) -> Mapping[Expr, Array]:
        rows = ForecastRows.from_latent(time_index, new_data, response_node)
        standardized = forecast(rows, rows.combine_values(np.nan, time_index.to_row_order(errors) / sd))
        return {residuals: new_data.evaluate_on_training(sd)[:, None] * standardized[:, rows.new_indices]}

    term.predictor_builder.terms.append(LatentSeriesTerm(residuals, predict_latents, time_index))


def _forecast_process(covariance: ResidualCovariance, rows: ForecastRows, standardized: Array) -> Array:
    """Draw the NaN columns of `standardized` given the others, under `covariance`."""
    is_observed = np.isin(np.arange(standardized.shape[1]), rows.fitted_indices)
    if is_observed.all():
        return standardized
    conditional = ConditionalProcess(rows, covariance, standardized, is_observed)
    return np.where(is_observed, standardized, conditional.mean + conditional.draw_deviations())


def _forecast_autoregression(arma: ArmaStructure, rows: ForecastRows, standardized: Array) -> Array:
    """Draw the NaN columns of the independent errors `standardized`, and add the autoregression of `arma` on them."""
    if rows.series.skipped_steps.any():
        raise arma.time_index.term.call.build_error(
            f"The series skip time points, which needs cov = TRUE. {SKIPPED_ROWS_REMEDY}"
        )
    errors = np.where(np.isnan(standardized), rows.draw_std_normal(), standardized)
    return errors + rows.apply_operator(arma.build_autoregression, errors)


RESIDUAL_TERM_KIND = TermKind(
    order=90,
    function_names=tuple(_SIGNATURES),
    parameter_classes=declare_autocorrelation_classes("ar", "ma", "sderr", "cosy", "cortime", "lagsar", "errorsar"),
    get_data_expressions=_get_data_expressions,
    find_optional_columns=partial(find_label_columns, tuple(_MATRIX_STRUCTURE_BUILDERS)),
    transform_likelihood=_add_residual_structure,
    is_autocorrelation=True,
)
