"""A response whose residuals are correlated within independent series, in the form that the optimizer needs."""

from collections.abc import Callable
from dataclasses import dataclass

from frmstan.ir.correlated_response import CorrelatedResponse, LatentResidualTerm
from frmstan.ir.expr import Array, Expr, Parameter
from frmstan.ir.model import Density, Predictor, Response
from frmstan.terms.autocor.time_index import TimeIndex


@dataclass(frozen=True, eq=False)
class SeriesStructure:
    """The residual covariance of the series of `time_index`, as a linear map to uncorrelated values.

    `decorrelate(index, values)` applies the map to `values`, in the time order of any `TimeIndex` of the same term. It
    also returns a log sd for each row, or 0. Their sum over a series is minus the log determinant of its map.
    """

    time_index: TimeIndex
    time_codes: Array  # in time order; series with the same sequence of codes have the same map
    decorrelate: Callable[[TimeIndex, Expr], tuple[Expr, Expr]]
    is_sigma_innovation_sd: bool = False  # whether sigma scales the result of the map, instead of its input
    correlation_cholesky: Parameter | None = None  # of `unstr`, whose `time_codes` index its rows

    def decorrelate_with_sigma(self, time_index: TimeIndex, values: Expr, sigma: Expr) -> tuple[Expr, Expr]:
        """Return the results of `decorrelate` for `values`, which are also divided by `sigma` if it is a vector."""
        if not sigma.shape:
            return self.decorrelate(time_index, values)
        if not self.is_sigma_innovation_sd:
            return self.decorrelate(time_index, values / sigma)
        innovations, log_sds = self.decorrelate(time_index, values)
        return innovations / sigma, log_sds

    def attach_to(self, response: Response, joint_likelihood: Density) -> tuple[SeriesResponse, Density]:
        """Return the correlated `response` with this structure and `joint_likelihood`, and that density."""
        return SeriesResponse(**vars(response), structure=self, joint_likelihood=joint_likelihood), joint_likelihood


@dataclass(frozen=True, eq=False)
class SeriesResponse(CorrelatedResponse):
    """A normal or Student-t response with `ar`, `ma`, `arma`, `cosy` or `unstr` residuals."""

    structure: SeriesStructure
    joint_likelihood: Density

    @property
    def linear_mean(self) -> Predictor | None:
        """The linear predictor that equals the mean, or None if the formula or the link is not linear."""
        predictor = self.predictors.get("mu")
        return predictor if predictor and predictor.symbol is self.independent_response.dpars["mu"] else None


@dataclass(frozen=True, eq=False)
class LatentSeriesTerm(LatentResidualTerm):
    """Latent residuals that are correlated within the series of `time_index`."""

    time_index: TimeIndex
