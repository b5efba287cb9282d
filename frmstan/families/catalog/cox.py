"""The Cox proportional hazards family, whose baseline hazard is a spline.

The baseline hazard is unknown beyond the last knot, so means and random draws are those of the time restricted to it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from frmstan.families.combinators.truncation import TruncatedDistribution
from frmstan.families.distributions.base import EvaluateCallback, TruncatedSampler
from frmstan.families.distributions.m_splines import MSplineBasis
from frmstan.families.distributions.primitive import BoundDistribution, PrimitiveDistribution
from frmstan.families.dpars import make_mu_dpar
from frmstan.families.family import CDF_ADDITIONS, Family
from frmstan.families.links import POSITIVE_LINKS
from frmstan.families.support import NON_NEGATIVE_NUMBERS
from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.expr import Array, Expr, Function
from frmstan.ir.functions.elementwise import equal, log, where
from frmstan.ir.model import Distribution
from frmstan.ir.notation import Notation
from frmstan.stats.integration import integrate_cumulatively


@dataclass(frozen=True)
class BaselineHazard:
    """The baseline hazard and its integral, as functions of time. They are the sum of `basis` with `row_weights`."""

    hazard: Callable[[Expr], Expr]
    cumulative_hazard: Callable[[Expr], Expr]
    basis: MSplineBasis
    row_weights: tuple[Expr, ...]  # of each spline, in the stratum of each row

    def to_elementwise(self) -> Self:
        """Return a copy whose functions take times of any shape, but cannot be printed as Stan."""

        def make_function(integrate: bool) -> Callable[[Expr], Expr]:
            spline = Function("spline", -1, lambda times, *weights: self.basis.evaluate_sum(times, weights, integrate))
            return lambda y: spline(y, *self.row_weights)

        return replace(self, hazard=make_function(False), cumulative_hazard=make_function(True))


@dataclass(frozen=True)
class CoxDistribution(BoundDistribution):
    """The distribution of times whose hazard is a multiple of `baseline`."""

    baseline: BaselineHazard = field(kw_only=True)

    @classmethod
    def from_baseline(cls, mu: Expr, baseline: BaselineHazard) -> Self:
        """Create the distribution whose hazard is `mu` times `baseline`."""
        primitive = PrimitiveDistribution(
            "cox",
            "+mu",
            lambda y, mu: log(baseline.hazard(y)) + log(mu) - baseline.cumulative_hazard(y) * mu,
            is_built_in=False,
            log_ccdf_formula=lambda y, mu: -baseline.cumulative_hazard(y) * mu,
            log_hazard_formula=lambda y, mu: log(baseline.hazard(y)) + log(mu),
            support=lambda mu: POSITIVE,
        )
        return cls(primitive, (mu,), baseline=baseline)

    def to_notation(self, y: Expr) -> Notation:
        return Notation('event_time("hazard" = {} * {})', self.arguments[0], self.baseline.hazard(y))

    def to_elementwise(self) -> Self:
        """Return a copy whose functions take times of any shape, but cannot be printed as Stan."""
        return self.from_baseline(self.arguments[0], self.baseline.to_elementwise())

    def mean(self) -> Expr:
        return self.truncated_mean(*self.support_interval)

    def truncated_mean(self, lower: Expr, upper: Expr) -> Expr:
        restricted_mean = Function("restricted_mean", -1, self._compute_restricted_mean)
        return restricted_mean(lower, upper, *self.arguments, *self.baseline.row_weights)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        return self._draw_between(*self.support_interval, evaluate, rng)

    @property
    def truncated_sampler(self) -> TruncatedSampler:
        return self._draw_between

    def _draw_between(self, lower: Expr, upper: Expr, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw times between `lower` and `upper` with `rng`, by inverting the cumulative hazard."""
        baseline = self.baseline.to_elementwise()
        start = evaluate(baseline.cumulative_hazard(lower))
        end = evaluate(where(equal(upper, math.inf), math.inf, baseline.cumulative_hazard(upper)))
        mu = evaluate(self.arguments[0])
        targets = start - np.log1p(rng.random(mu.shape) * np.expm1(mu * (start - end))) / mu
        return baseline.basis.invert_integral(targets, [evaluate(weight) for weight in baseline.row_weights])

    def _compute_restricted_mean(self, lower: Array, upper: Array, mu: Array, *weights: Array) -> Array:
        """Return the mean of the time restricted to the last knot, given that it is between `lower` and `upper`."""
        basis, shape = self.baseline.basis, np.broadcast_shapes(*(x.shape for x in (lower, upper, mu, *weights)))
        start, end = (basis.evaluate_sum(bound, weights, integrate=True) for bound in (lower, upper))
        probability = np.where(upper == np.inf, 1, -np.expm1(mu * (start - end)))
        breakpoints = np.clip(basis.breakpoints.reshape(-1, *[1] * len(shape)), lower, upper)
        integrals = integrate_cumulatively(
            lambda times: np.exp(mu * (start - basis.evaluate_sum(times, weights, integrate=True))),
            breakpoints,
            np.zeros(shape),
        )
        return breakpoints[0] + (integrals[-1] - (breakpoints[-1] - breakpoints[0]) * (1 - probability)) / probability


def get_max_time(distribution: Distribution) -> float:
    """Return the time to which the mean and the random draws of `distribution` are restricted, or else infinity."""
    base = distribution.base if isinstance(distribution, TruncatedDistribution) else distribution
    return float(base.baseline.basis.knots[-1]) if isinstance(base, CoxDistribution) else math.inf


cox = Family(
    "cox",
    (make_mu_dpar("multiplier of the baseline hazard", POSITIVE, *POSITIVE_LINKS),),
    NON_NEGATIVE_NUMBERS,
    CoxDistribution.from_baseline,
    mean_description="the mean time, restricted to the last knot of the baseline hazard",
    optional_additions=(*CDF_ADDITIONS, "bhaz"),
    extra_parameters=("baseline",),
)
