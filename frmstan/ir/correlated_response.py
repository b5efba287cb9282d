"""Responses with correlated residuals, and the predictor terms of autocorrelation structures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from frmstan.ir.expr import Array, Expr
from frmstan.ir.model import Distribution, Response
from frmstan.ir.prediction_hooks import NewDataContext

# Maps subtrees of a distribution to functions that compute their values on new data, conditional on its observed
# responses. A result of None leaves the subtree unchanged.
type ForecastFunctions = Mapping[Expr, Callable[[NewDataContext], Array | None]]


@dataclass(frozen=True, eq=False)
class CorrelatedResponse(Response):
    """A response with a residual correlation structure.

    `likelihood` is the density of each row conditional on other rows. The joint likelihood is a separate `Density`.
    """

    independent_response: Response  # the same predictors, without the residual structure


@dataclass(frozen=True, eq=False)
class CorrelatedDistribution:
    """The `Distribution` of a `CorrelatedResponse`."""

    conditional_distribution: Distribution
    expected_value: Expr
    simulated_value: Expr  # a function of `StdNormalDraw`, so that rows are drawn jointly even if evaluated in chunks
    forecast_functions: ForecastFunctions = field(default_factory=dict)
    uses_earlier_responses: bool = False  # whether a row's prediction uses earlier responses, even in training data
    # A term for each row, whose sum over a series is its joint log density. None if `log_density` has that property.
    joint_log_density_terms: Expr | None = field(default=None, kw_only=True)
    is_discrete = False

    def log_density(self, y: Expr) -> Expr:
        return self.conditional_distribution.log_density(y)

    def mean(self) -> Expr:
        return self.expected_value

    def draw(self, evaluate: Callable[[Expr], Array], rng: np.random.Generator) -> Array:
        return evaluate(self.simulated_value)


@dataclass(frozen=True, eq=False)
class AutocorrelationTerm:
    """A predictor term that `incl_autocor=False` excludes."""

    expr: Expr


@dataclass(frozen=True, eq=False)
class LatentResidualTerm(AutocorrelationTerm):
    """The latent residuals that a correlation structure adds to the predictor if the family has no residual term."""

    predict_latents: Callable[[NewDataContext], Mapping[Expr, Array]]
