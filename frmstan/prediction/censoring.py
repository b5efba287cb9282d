"""Imputation of censored responses from their distribution, truncated to the censoring interval."""

import numpy as np

from frmstan.binding.response.additions import read_censored_ranges
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.families.combinators.truncation import TruncatedDistribution
from frmstan.families.distributions.base import TruncationBound, UnivariateDistribution
from frmstan.ir.expr import Array
from frmstan.prediction import quantities
from frmstan.prediction.chunked_evaluator import Chunk, Quantity
from frmstan.prediction.context import PredictionContext


def impute_censored_responses(context: PredictionContext, uses_means: bool = False) -> Quantity:
    """Return the responses of `context`, with each censored value drawn from within its censoring interval.

    With `uses_means`, a censored value is the mean of that truncated distribution instead of a draw.
    """
    return quantities.stack_responses(context, lambda response_context: _impute_response(response_context, uses_means))


def _impute_response(context: PredictionContext, uses_means: bool) -> Quantity:
    """Apply `impute_censored_responses` to a `context` that has a single response."""
    response, is_censored = context.response, quantities.get_censored_mask(context)
    if not is_censored.any():
        return quantities.to_quantity(response.observed)
    response_spec = ResponseSpec.from_formula(context.submodel.formula, context.submodel.family)
    bounds = read_censored_ranges(response_spec, context.frame)
    assert isinstance(response.distribution, UnivariateDistribution)

    def build_bound(values: Array) -> TruncationBound:
        values = np.floor(values) if response.distribution.is_discrete else values
        return TruncationBound("limit", values, shape=(response.row_count,), encode=lambda _: values)

    truncated = TruncatedDistribution(response.distribution, *map(build_bound, bounds))
    mean = truncated.mean() if uses_means else None

    def impute_chunk(chunk: Chunk) -> Array:
        with np.errstate(all="ignore"):
            imputed = truncated.draw(chunk.evaluate, context.rng) if mean is None else chunk.evaluate(mean)
        return np.where(is_censored[chunk.row_slice], imputed, chunk.evaluate(response.observed))

    return impute_chunk
