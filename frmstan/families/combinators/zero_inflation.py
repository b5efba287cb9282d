"""Zero-inflated and hurdle versions of univariate distributions."""

from dataclasses import dataclass, replace

import numpy as np

from frmstan.families.combinators.truncation import truncate_at_zero
from frmstan.families.distributions.base import EvaluateCallback, UnivariateDistribution
from frmstan.families.dpars import HU, ZI, Dpar
from frmstan.families.family import Family
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Expr, const
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import log, log1m, log_sum_exp, where
from frmstan.ir.notation import Notation, describe_distribution, describe_mixture

_ZERO_BOUND_OFFSET = 1e-300  # subtracted from a lower bound of 0, so that the interval includes the point mass


@dataclass(frozen=True)
class ZeroInflatedDistribution(UnivariateDistribution):
    """A mixture of a point mass at zero, with probability `zi`, and the distribution `base`."""

    base: UnivariateDistribution
    zi: Expr
    has_base_zeros: bool  # whether `base` also generates zeros

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    @property
    def support(self) -> Bounds:
        return Bounds(0, self.base.support.upper) if self.is_discrete else self.base.support

    def to_exclusive_lower_bound(self, y: Expr) -> Expr:
        return super().to_exclusive_lower_bound(y) if self.is_discrete else y - _ZERO_BOUND_OFFSET

    def log_density(self, y: Expr) -> Expr:
        log_prob_zero = log(self.zi)
        if self.has_base_zeros:
            log_prob_zero = log_sum_exp(log_prob_zero, log1m(self.zi) + self.base.log_density(const(0)))
        return where(f.equal(y, 0), log_prob_zero, log1m(self.zi) + self.base.log_density(y))

    def log_interval_prob(self, lower: Expr, upper: Expr) -> Expr:
        base_log_prob = self._build_base_log_prob(lower, upper)
        combined_log_prob = where(
            f.less_equal(upper, self.base.support_interval[0]), log(self.zi), log_sum_exp(log(self.zi), base_log_prob)
        )
        return where(
            f.less(lower, 0), where(f.greater_equal(upper, 0), combined_log_prob, base_log_prob), base_log_prob
        )

    def mean(self) -> Expr:
        return (1 - self.zi) * self.base.mean()

    def truncated_mean(self, lower: Expr, upper: Expr) -> Expr:
        base_weight = f.exp(self._build_base_log_prob(lower, upper) - self.log_interval_prob(lower, upper))
        return base_weight * self.base.truncated_mean(lower, upper)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        draws = self.base.draw(evaluate, rng)
        return np.where(rng.random(draws.shape) < evaluate(self.zi), 0, draws)

    def to_notation(self, y: Expr) -> Notation:
        return describe_mixture(
            (self.zi, Notation("point_mass(0)")), (1 - self.zi, describe_distribution(self.base, y))
        )

    def _build_base_log_prob(self, lower: Expr, upper: Expr) -> Expr:
        """Return the joint log probability that `y` comes from `base` and that `lower < y <= upper`."""
        return log1m(self.zi) + self.base.log_interval_prob(lower, upper)


def make_zero_inflated_family(base: Family) -> Family:
    """Create the zero-inflated version of `base`, whose zeros come from both `base` and a separate process."""
    return _add_zero_mass(base, "zero_inflated", ZI, is_hurdle=False)


def make_hurdle_family(base: Family) -> Family:
    """Create the hurdle version of `base`, whose zeros all come from a separate process."""
    return _add_zero_mass(base, "hurdle", HU, is_hurdle=True)


def _add_zero_mass(base: Family, prefix: str, probability_dpar: Dpar, is_hurdle: bool) -> Family:
    """Add a point mass at zero to `base`, with probability `probability_dpar`, and add `prefix` to its name.

    If `is_hurdle`, the base distribution is truncated so that it generates no zeros.
    """
    support = base.support
    has_zeros = support.lower == 0 and support.includes_lower
    normalizer_text = " / (1 - P(0))" if is_hurdle and has_zeros else ""

    def build_distribution(**dpars: Expr) -> UnivariateDistribution:
        zi = dpars.pop(probability_dpar.name)
        base_distribution = base.distribution_factory(**dpars)
        return ZeroInflatedDistribution(
            truncate_at_zero(base_distribution) if is_hurdle and has_zeros else base_distribution,
            zi,
            has_zeros and not is_hurdle,
        )

    return replace(
        base,
        name=f"{prefix}_{base.name.lower()}",
        dpars=(*base.dpars, probability_dpar),
        support=replace(support, lower=0, includes_lower=True) if support.lower >= 0 else support,
        distribution_factory=build_distribution,
        optional_additions=tuple(addition for addition in base.optional_additions if addition != "se"),
        mean_description=f"(1 - {probability_dpar.name}) * {base.mean_description}{normalizer_text}",
        r_default_link="",
        aliases=(),
    )
