"""Expected values, posterior predictive draws, residuals and pointwise log likelihoods."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.expr import Array, Expr
from frmstan.prediction import quantities
from frmstan.prediction.arguments import PredictionOptions
from frmstan.prediction.censoring import impute_censored_responses
from frmstan.prediction.chunked_evaluator import Chunk, Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.imputations import build_imputation_contexts
from frmstan.prediction.quantities import build_linpred_quantity, build_mean_quantity, build_predictive_quantity
from frmstan.prediction.tables import build_long_table, summarize_rows, tabulate_category_proportions
from frmstan.stats.summaries import compute_interval_probs
from frmstan.validation import validate_boolean, validate_choice


def compute_means(context: PredictionContext, dpar: str | None) -> Array:
    """Return the expected response of `context`, or `dpar` on its natural scale, as draws by rows."""
    return context.evaluator.compute_array(build_mean_quantity(context, dpar))


def compute_linear_predictors(context: PredictionContext, dpar: str | None, transform: bool) -> Array:
    """Return the linear predictor of mu or `dpar` as draws by rows. `transform` applies the inverse link."""
    quantity = build_linpred_quantity(context, dpar, validate_boolean("transform", transform))
    return context.evaluator.compute_array(quantity)


def simulate_responses(context: PredictionContext, negative_rt: bool = False) -> Array:
    """Return simulated responses as draws by rows. `negative_rt` negates wiener responses at the lower boundary."""
    quantity = build_predictive_quantity(context, validate_boolean("negative_rt", negative_rt))
    return context.evaluator.compute_array(quantity)


def compute_log_lik(
    draws: Draws,
    newdata: object = None,
    re_formula: object = None,
    *,
    combine: bool = True,
    **options: Unpack[PredictionOptions],
) -> Array:
    """Return the pointwise log likelihood under `draws`, as draws by rows. `combine` sums it over the responses."""
    first, *others = (
        context.evaluator.compute_array(
            quantities.build_log_lik_quantity(context, validate_boolean("combine", combine))
        )
        for context in build_imputation_contexts(draws, newdata, re_formula, **options)
    )
    return np.concatenate([first, *others]) if others else first


def compute_total_log_lik(draws: Draws) -> Array:
    """Return the log likelihood of all observed data in each of `draws`."""
    model, totals = draws.model, np.zeros(draws.ndraws)
    contexts_by_size = {
        submodel.response.row_count: PredictionContext(draws, resp=name) for name, submodel in model.submodels.items()
    }
    likelihoods = [density.expr for density in model.ir.densities if density.role == "likelihood"]
    for expr in (*likelihoods, *(-density for density in model.missing_response_densities if likelihoods)):
        context = next((context for size, context in contexts_by_size.items() if expr.shape == (size,)), None)
        if context is None:
            totals += flatten_draws(draws.create_evaluator()(expr)).sum(axis=1)
            continue
        for chunk in context.evaluator:
            totals[chunk.draw_slice] += chunk.evaluate(expr).sum(axis=1)
    return totals


def report_fitted(
    context: PredictionContext, scale: str, dpar: str | None, summary: bool, robust: bool, probs: Sequence[float]
) -> Any:
    """Return the expected response or `dpar` on `scale`: a table if `summary` is true, and otherwise the draws."""
    is_response_scale = validate_choice("scale", scale, ("response", "linear")) == "response"
    build_expr = quantities.build_mean_expr if is_response_scale else quantities.build_linpred_expr
    exprs = {
        response_context.submodel.response.name: build_expr(response_context, dpar)
        for response_context in context.split_by_response()
    }
    quantity = quantities.stack_responses(
        context, lambda response_context: quantities.to_quantity(exprs[response_context.submodel.response.name])
    )
    return _report_quantity(context, quantity, summary, robust, probs, list(exprs.values()))


def report_predictions(context: PredictionContext, summary: bool, robust: bool, probs: Sequence[float]) -> Any:
    """Return simulated responses. With `summary`, a categorical response gives the proportion of each category."""
    if validate_boolean("summary", summary) and quantities.is_categorical(context):
        return tabulate_category_proportions(
            context, build_predictive_quantity(context), quantities.get_first_category_code(context)
        )
    return _report_quantity(context, build_predictive_quantity(context), summary, robust, probs)


def compute_predictive_interval(context: PredictionContext, prob: float) -> pd.DataFrame:
    """Return the central posterior predictive interval with probability `prob` for each row of `context`."""
    quantities.reject_nominal_response(context, "A predictive interval")
    return summarize_rows(context, build_predictive_quantity(context), compute_interval_probs(prob), False).iloc[:, 2:]


def report_residuals(
    context: PredictionContext, method: str, summary: bool, robust: bool, probs: Sequence[float]
) -> Any:
    """Return the response minus the prediction of `method`: a table if `summary` is true, and otherwise the draws."""
    if quantities.is_categorical(context):
        raise FrmstanError(
            "A categorical or ordinal response has no residuals. Compare it with fitted(), or use pp_check()."
        )
    predicted = quantities.build_method_quantity(
        context, validate_choice("method", method, ("posterior_predict", "posterior_epred"))
    )
    observed = impute_censored_responses(context, uses_means=method == "posterior_epred")

    def compute_residuals(chunk: Chunk) -> Array:
        observed_values, predicted_values = observed(chunk), predicted(chunk)
        if (is_infinite := np.isinf(predicted_values)).any() and (is_infinite & np.isinf(observed_values)).any():
            raise FrmstanError(
                "The residuals of censored rows are undefined, because the model predicts an infinite value for them, "
                "as with a gompertz shape below 0 or a loglogistic shape of at most 1. Use pp_check('km_overlay')."
            )
        return observed_values - predicted_values

    return _report_quantity(context, compute_residuals, summary, robust, probs)


def report_memberships(
    context: PredictionContext, log: bool, summary: bool, robust: bool, probs: Sequence[float]
) -> Any:
    """Return each row's posterior probability of each mixture component, on the log scale if `log` is true."""
    quantity = quantities.build_membership_quantity(context, validate_boolean("log", log))
    result = _report_quantity(context, quantity, summary, robust, probs)
    return result.rename_axis(index={"category": "component"}) if summary else result


def tabulate_simulated_responses(context: PredictionContext) -> pd.DataFrame:
    """Return the simulated responses of `context` as a long table, with category codes replaced by their labels."""
    table = build_long_table(context, simulate_responses(context), ".prediction")
    if len(context.response_names) == 1 and quantities.is_categorical(context):
        codes = table[".prediction"].to_numpy(int) - quantities.get_first_category_code(context)
        labels = pd.Index(context.response.categories)
        table[".prediction"] = pd.Categorical.from_codes(codes, labels, quantities.is_ordinal(context))
    return table


def _report_quantity(
    context: PredictionContext,
    quantity: Quantity,
    summary: bool,
    robust: bool,
    probs: Sequence[float],
    exprs: Sequence[Expr] = (),
) -> Any:
    """Return the table of `summarize_rows` for `quantity` and `exprs` if `summary` is true, and otherwise its draws."""
    if validate_boolean("summary", summary):
        return summarize_rows(context, quantity, probs, robust, exprs)
    return context.evaluator.compute_array(quantity)
