"""Builders of predicted quantities, which are functions of a `Chunk`, and queries about the response."""

import math
from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from frmstan.binding.response.additions import compute_censored_mask
from frmstan.errors import FrmstanError, print_notice
from frmstan.families.catalog.cox import get_max_time
from frmstan.ir.expr import Array, Expr, add
from frmstan.ir.functions.arrays import broadcast_like, column_stack
from frmstan.prediction.chunked_evaluator import Chunk, Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.validation import validate_choice

METHOD_ALIASES = {
    "posterior_epred": "posterior_epred",
    "posterior_predict": "posterior_predict",
    "posterior_linpred": "posterior_linpred",
    "fitted": "posterior_epred",
    "predict": "posterior_predict",
}


def to_quantity(expr: Expr) -> Quantity:
    """Return the quantity that evaluates `expr` as floats."""
    return lambda chunk: chunk.evaluate(expr).astype(float, copy=False)


def build_mean_expr(context: PredictionContext, dpar: str | None = None) -> Expr:
    """Return the expected response of `context`, or else its `nlpar`, or `dpar` on its natural scale."""
    if context.nlpar is not None:
        return build_linpred_expr(context, dpar)
    response = context.response
    if dpar is not None:
        return response.dpars[validate_choice("dpar", dpar, response.dpars)]
    reject_changed_likelihood(context)
    _notify_if_restricted(response.name, get_max_time(response.distribution))
    return response.distribution.mean()


@cache
def _notify_if_restricted(response_name: str, max_time: float) -> None:
    """Print a notice, once, if predictions of `response_name` are restricted to a finite `max_time`."""
    if math.isfinite(max_time):
        print_notice(
            f"Expected and simulated values are those of min({response_name}, {max_time:.6g}), because the baseline "
            "hazard is unknown after that time. Use survival() for curves, or dpar='mu' for relative hazards."
        )


def build_linpred_expr(context: PredictionContext, dpar: str | None = None, transform: bool = False) -> Expr:
    """Return the linear predictor of mu, of `dpar` or of the `nlpar` of `context`.

    `transform` applies the inverse link. A parameter without a formula has no link. A family with one mu per
    category gives one column for each.
    """
    response, link_scale_predictors = context.response, context.submodel.link_scale_predictors
    if context.nlpar is not None:
        if dpar is not None or not context.submodel.nlpars:
            raise FrmstanError("nlpar requires a non-linear formula, and cannot be combined with dpar.")
        return link_scale_predictors[validate_choice("nlpar", context.nlpar, context.submodel.nlpars)]
    build_latent_predictor: Callable[[], Expr] | None = getattr(response.distribution, "linear_predictor", None)

    def get_dpar_expr(name: str) -> Expr:
        # The latent mean of an ordinal family has no link, and only the thresholds undo its predictor's centering.
        is_latent_mean = name == "mu" and build_latent_predictor is not None
        uses_natural_scale = transform or name not in link_scale_predictors or is_latent_mean
        return response.dpars[name] if uses_natural_scale else link_scale_predictors[name]

    if dpar is not None:
        return get_dpar_expr(validate_choice("dpar", dpar, response.dpars))
    if build_latent_predictor is not None and not transform:
        return build_latent_predictor()
    if "mu" in response.dpars:
        return get_dpar_expr("mu")
    return column_stack(
        *(broadcast_like(get_dpar_expr(name), response.observed) for name in response.dpars if name.startswith("mu"))
    )


def build_mean_quantity(context: PredictionContext, dpar: str | None = None) -> Quantity:
    """Return the quantity of `build_mean_expr` for every response of `context`."""
    return stack_responses(context, lambda response_context: to_quantity(build_mean_expr(response_context, dpar)))


def build_linpred_quantity(context: PredictionContext, dpar: str | None = None, transform: bool = False) -> Quantity:
    """Return the quantity of `build_linpred_expr` for every response of `context`."""
    return stack_responses(
        context, lambda response_context: to_quantity(build_linpred_expr(response_context, dpar, transform))
    )


def stack_responses(context: PredictionContext, build_quantity: Callable[[PredictionContext], Quantity]) -> Quantity:
    """Apply `build_quantity` to each response of `context`, and stack several responses along a last axis."""
    first, *others = (build_quantity(response_context) for response_context in context.split_by_response())

    def evaluate_stacked(chunk: Chunk) -> Array:
        values = [quantity(chunk) for quantity in (first, *others)]
        if any(value.ndim > 2 for value in values):
            raise FrmstanError(
                "A response with one value per category cannot be stacked with other responses. "
                "Select one response with resp=."
            )
        return np.stack(values, axis=2)

    return evaluate_stacked if others else first


def build_log_lik_expr(context: PredictionContext) -> Expr:
    """Return the pointwise log likelihood of `context`, joint over its responses."""
    _reject_nlpar(context)
    reject_changed_likelihood(context)
    if context.model.rescor is not None and len(context.response_names) > 1:
        return context.model.rescor.log_density(context.response_names)
    return reduce(add, (response_context.response.likelihood.expr for response_context in context.split_by_response()))


def build_log_lik_quantity(context: PredictionContext, combine: bool = True) -> Quantity:
    """Return the pointwise log likelihood of `context`: joint over the responses if `combine`, else one for each."""
    if combine:
        return to_quantity(build_log_lik_expr(context))
    return stack_responses(context, lambda response_context: to_quantity(build_log_lik_expr(response_context)))


def build_predictive_quantity(context: PredictionContext, negative_rt: bool = False) -> Quantity:
    """Return the posterior predictive draws of `context`. `negative_rt` negates lower-boundary wiener responses."""
    _reject_nlpar(context)
    reject_changed_likelihood(context)

    def build_sampler(response_context: PredictionContext) -> Quantity:
        response = response_context.response
        simulate = getattr(response.distribution, "draw_signed" if negative_rt else "draw", None)
        if simulate is None:
            raise FrmstanError(f"negative_rt is for the wiener family, not for {response.family}. Omit negative_rt.")
        _notify_if_restricted(response.name, get_max_time(response.distribution))
        return lambda chunk: simulate(chunk.evaluate, context.rng)

    draw_independently = stack_responses(context, build_sampler)
    rescor = context.model.rescor if len(context.response_names) > 1 else None

    def draw_responses(chunk: Chunk) -> Array:
        try:
            with np.errstate(all="ignore"):
                if rescor is None:
                    return draw_independently(chunk)
                return rescor.draw(context.response_names, chunk.evaluate, context.rng)
        except ValueError as error:
            raise FrmstanError(
                "Responses cannot be simulated, because in some draws a parameter of the family is out of its range "
                "or too large. Check for rows far from the data, very wide priors, or a link that does not keep the "
                "parameter in range."
            ) from error

    return draw_responses


def reject_changed_likelihood(context: PredictionContext) -> None:
    """Raise an error if user code may have changed the distribution of the responses of `context`."""
    if origin := context.model.ir.user_effects.likelihood_change:
        raise FrmstanError(
            f"This result needs the distribution of each response, but {origin} adds to the likelihood, so that "
            "distribution may not be the family's. Use posterior_linpred(), compute the result in the genquant block, "
            "or define the likelihood with custom_family()."
        )


def _reject_nlpar(context: PredictionContext) -> None:
    """Raise an error if `context` selects a non-linear parameter."""
    if context.nlpar is not None:
        raise FrmstanError(
            "This method applies to the response, so it does not accept nlpar. Use posterior_epred() or fitted()."
        )


def build_membership_quantity(context: PredictionContext, log: bool) -> Quantity:
    """Return the probability of each mixture component given the row's response, on the log scale if `log`."""
    _reject_nlpar(context)
    reject_changed_likelihood(context)
    if not (components := context.submodel.component_log_probabilities):
        raise FrmstanError(f"pp_mixture() requires a mixture family, but the family is {context.response.family}.")

    def compute_probabilities(chunk: Chunk) -> Array:
        values = np.stack([chunk.evaluate(component) for component in components], axis=2)
        values -= np.logaddexp.reduce(values, axis=2, keepdims=True)
        return values if log else np.exp(values)

    return compute_probabilities


def build_method_quantity(context: PredictionContext, method: object, dpar: str | None = None) -> Quantity:
    """Return the quantity that `method`, a key of `METHOD_ALIASES`, predicts for the response or `dpar`."""
    method_name = METHOD_ALIASES[validate_choice("method", method, METHOD_ALIASES)]
    if method_name != "posterior_predict":
        return (build_mean_quantity if method_name == "posterior_epred" else build_linpred_quantity)(context, dpar)
    if dpar is not None:
        raise FrmstanError('Only the response can be simulated. Omit dpar, or use method="posterior_epred".')
    return build_predictive_quantity(context)


def get_observed_response(context: PredictionContext) -> Array:
    """Return the response of `context`, with one column each if there are several. Missing `mi()` values are NaN."""
    values = [
        context.get_data_values(response_context.response.observed) for response_context in context.split_by_response()
    ]
    return values[0] if len(values) == 1 else np.column_stack(values)


def get_observed_mask(context: PredictionContext) -> Array:
    """Return the mask of the rows of `context` in which at least one response is observed."""
    return np.logical_not(np.isnan(get_observed_response(context).reshape(context.row_count, -1)).all(axis=1))


def has_categories(context: PredictionContext) -> bool:
    """Return whether the expected response of `context` has one value per category."""
    return is_categorical(context) or context.submodel.family.support.kind == "composition"


def is_categorical(context: PredictionContext) -> bool:
    """Return whether any response of `context` is ordinal or nominal."""
    return any(submodel.family.support.kind in ("ordinal", "nominal") for submodel in context.submodels)


def get_first_category_code(context: PredictionContext) -> int:
    """Return the integer code of the first category of the response of `context`."""
    return int(context.submodel.family.support.lower)


def build_numeric_mean_quantity(context: PredictionContext) -> Quantity:
    """Return the expected response of `context`. For an ordinal response, this is the expected category code."""
    mean = to_quantity(build_mean_expr(context))
    if not is_ordinal(context):
        return mean
    codes = get_first_category_code(context) + np.arange(len(context.response.categories), dtype=float)
    return lambda chunk: mean(chunk) @ codes


def is_ordinal(context: PredictionContext) -> bool:
    return context.submodel.family.support.is_ordinal


def reject_nominal_response(context: PredictionContext, feature_name: str) -> None:
    """Raise an error that names `feature_name` if the response of `context` has unordered categories."""
    if is_categorical(context) and not is_ordinal(context):
        raise FrmstanError(
            f"{feature_name} requires a numeric or ordinal response, but the categories of the "
            f"{context.response.family} family have no order."
        )


def get_censored_mask(context: PredictionContext) -> Array:
    """Return the mask of the rows of `context` whose response is censored."""
    return compute_censored_mask(context.submodel.formula, context.frame)
