"""Truncation and censoring of univariate distributions."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from frmstan.families.distributions.base import (
    POSITIVE_INFINITY,
    EvaluateCallback,
    TruncatedSampler,
    UnivariateDistribution,
    max_bound,
    min_bound,
)
from frmstan.families.family import Family
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Expr, const, get_literal_value
from frmstan.ir.functions.elementwise import equal, floor, where
from frmstan.ir.notation import Notation, describe_distribution

CENSORING_CODES = {"left": -1, "none": 0, "right": 1, "interval": 2}
_MIN_ACCEPTANCE_RATE = 0.1  # below this rate, rejection sampling is replaced by inversion


@dataclass(frozen=True)
class TruncatedDistribution(UnivariateDistribution):
    """The distribution `base`, conditional on `lower < y <= upper`."""

    base: UnivariateDistribution
    lower: Expr
    upper: Expr

    @classmethod
    def from_inclusive_bounds(cls, base: UnivariateDistribution, lower: Expr, upper: Expr) -> TruncatedDistribution:
        """Truncate `base` to `lower <= y <= upper`."""
        return cls(base, base.to_exclusive_lower_bound(lower), floor(upper) if base.is_discrete else upper)

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    @property
    def support(self) -> Bounds:
        lower, upper = self.support_interval
        return Bounds(lower + 1 if self.is_discrete else lower, upper)

    @property
    def support_interval(self) -> tuple[Expr, Expr]:
        return self._clip_interval(*self.base.support_interval)

    def log_density(self, y: Expr) -> Expr:
        return self.base.log_density_for_truncation(y) - self.base.log_interval_prob(self.lower, self.upper)

    def log_interval_prob(self, lower: Expr, upper: Expr) -> Expr:
        unnormalized = self.base.log_interval_prob(*self._clip_interval(lower, upper))
        return unnormalized - self.base.log_interval_prob(self.lower, self.upper)

    def mean(self) -> Expr:
        return self.base.truncated_mean(self.lower, self.upper)

    def truncated_mean(self, lower: Expr, upper: Expr) -> Expr:
        return self.base.truncated_mean(*self._clip_interval(lower, upper))

    @property
    def truncated_sampler(self) -> TruncatedSampler | None:
        if (sampler := self.base.truncated_sampler) is None:
            return None
        return lambda lower, upper, evaluate, rng: sampler(*self._clip_interval(lower, upper), evaluate, rng)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw by rejection sampling while the acceptance rate is high enough, then by inverting the CDF."""
        if sampler := self.base.truncated_sampler:
            return sampler(self.lower, self.upper, evaluate, rng)
        evaluate = cache(evaluate)
        lower, upper = evaluate(self.lower), evaluate(self.upper)
        draws, is_pending = np.empty(lower.shape), np.ones(lower.shape, dtype=bool)

        def evaluate_pending(expr: Expr) -> Array:
            return evaluate(expr)[is_pending]

        while pending_count := is_pending.sum():
            draws[is_pending] = proposals = self.base.draw(evaluate_pending, rng)
            is_pending[is_pending.copy()] = (proposals <= lower[is_pending]) | (proposals > upper[is_pending])
            if is_pending.sum() > (1 - _MIN_ACCEPTANCE_RATE) * pending_count:
                draws[is_pending] = self.draw_by_inversion(evaluate_pending, rng)
                break
        return draws

    def to_notation(self, y: Expr) -> Notation:
        interval = Notation("{}", y)
        if get_literal_value(self.lower) != -np.inf:
            interval = Notation("{} < {}", self.lower, interval)
        if get_literal_value(self.upper) != np.inf:
            interval = Notation("{} <= {}", interval, self.upper)
        return Notation("truncated({}, {})", describe_distribution(self.base, y), interval)

    def _clip_interval(self, lower: Expr, upper: Expr) -> tuple[Expr, Expr]:
        """Return the intersection of the interval from `lower` to `upper` with the truncation interval."""
        return max_bound(lower, self.lower), min_bound(upper, self.upper)


def build_censored_log_lik(
    distribution: UnivariateDistribution, y: Expr, censoring_code: Expr, interval_upper: Expr | None
) -> Expr:
    """Build each row's log likelihood under `distribution`, given its `censoring_code` from `CENSORING_CODES`.

    A left-censored value is at most `y`, a right-censored value is above `y`, and an interval-censored value is above
    `y` and at most `interval_upper`.
    """
    cases = {"right": distribution.log_ccdf(y), "left": distribution.log_cdf(y)}
    if interval_upper is not None:
        cases["interval"] = distribution.log_interval_prob(
            y, floor(interval_upper) if distribution.is_discrete else interval_upper
        )
    *other_cases, (_, result) = {"none": distribution.log_density(y), **cases}.items()
    for name, log_likelihood in reversed(other_cases):
        result = where(equal(censoring_code, CENSORING_CODES[name]), log_likelihood, result)
    return result


def truncate_at_zero(base: UnivariateDistribution) -> TruncatedDistribution:
    """Return the distribution `base`, conditional on `y > 0`."""
    return TruncatedDistribution(base, const(0), POSITIVE_INFINITY)


def make_zero_truncated_family(base: Family) -> Family:
    """Create the zero-truncated version of the count family `base`."""
    return replace(
        base,
        name=f"truncated_{base.name}",
        support=replace(base.support, lower=1),
        distribution_factory=lambda **dpars: truncate_at_zero(base.distribution_factory(**dpars)),
        mean_description=f"{base.mean_description} / (1 - P(0))",
        aliases=(),
    )
