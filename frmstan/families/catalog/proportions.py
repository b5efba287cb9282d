"""Families for proportions, on the open or the closed unit interval."""

from dataclasses import dataclass, replace

import numpy as np

from frmstan.families.combinators.zero_inflation import make_zero_inflated_family
from frmstan.families.distributions import continuous
from frmstan.families.distributions.base import EvaluateCallback, UnivariateDistribution, logit
from frmstan.families.dpars import COI, PHI, ZOI, make_mu_dpar
from frmstan.families.family import Family
from frmstan.families.links import PROBABILITY_LINKS
from frmstan.families.support import CLOSED_PROPORTIONS, PROPORTIONS
from frmstan.ir.constraints.bounds import UNIT_INTERVAL
from frmstan.ir.expr import Array, Expr
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.arrays import take_constant
from frmstan.ir.functions.elementwise import equal, exp, log, log1m, where
from frmstan.ir.notation import Notation, describe_distribution, describe_mixture

_MEAN = make_mu_dpar("mean", UNIT_INTERVAL, *PROBABILITY_LINKS)
_BETA_MEAN = replace(_MEAN, description="mean of the beta component")


@dataclass(frozen=True)
class _ZeroOneInflated(UnivariateDistribution):
    """A mixture of point masses at 0 and 1 and the distribution `base` on the open unit interval."""

    base: UnivariateDistribution
    log_prob_zero: Expr
    log_prob_one: Expr
    log_prob_interior: Expr
    is_discrete = False
    support = UNIT_INTERVAL

    def log_density(self, y: Expr) -> Expr:
        return where(
            equal(y, 0),
            self.log_prob_zero,
            where(equal(y, 1), self.log_prob_one, self.log_prob_interior + self.base.log_density(y)),
        )

    def mean(self) -> Expr:
        return exp(self.log_prob_one) + exp(self.log_prob_interior) * self.base.mean()

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        draws = self.base.draw(evaluate, rng)
        u = rng.random(draws.shape)
        return np.where(
            u < evaluate(exp(self.log_prob_zero)), 0, np.where(1 - u <= evaluate(exp(self.log_prob_one)), 1, draws)
        )

    def to_notation(self, y: Expr) -> Notation:
        return describe_mixture(
            (exp(self.log_prob_zero), Notation("point_mass(0)")),
            (exp(self.log_prob_one), Notation("point_mass(1)")),
            (exp(self.log_prob_interior), describe_distribution(self.base, y)),
        )


def _make_zero_one_inflated_beta(mu: Expr, phi: Expr, zoi: Expr, coi: Expr) -> _ZeroOneInflated:
    """Inflate the beta of `mu` and `phi` so that `P(y is 0 or 1) = zoi` and `P(y = 1 | y is 0 or 1) = coi`."""
    return _ZeroOneInflated(continuous.beta_proportion(mu, phi), log(zoi) + log1m(coi), log(zoi) + log(coi), log1m(zoi))


def _make_ordered_beta(mu: Expr, phi: Expr, cutpoints: Expr) -> _ZeroOneInflated:
    """Return the ordered beta distribution: a cumulative logit with `cutpoints` selects 0, a beta value or 1."""
    eta, lower_cutpoint, upper_cutpoint = logit(mu), take_constant(cutpoints, 0), take_constant(cutpoints, 1)
    log_prob_interior = (
        f.log_inv_logit(eta - lower_cutpoint)
        + f.log_inv_logit(upper_cutpoint - eta)
        + f.log1m_exp(lower_cutpoint - upper_cutpoint)
    )
    base = continuous.beta_proportion(mu, phi)
    return _ZeroOneInflated(
        base, f.log_inv_logit(lower_cutpoint - eta), f.log_inv_logit(eta - upper_cutpoint), log_prob_interior
    )


@dataclass(frozen=True)
class _ExtendedBeta(UnivariateDistribution):
    """The distribution `base`, rescaled from (0, 1) to `(-exceedance, 1 + exceedance)` and censored at 0 and 1."""

    base: UnivariateDistribution
    exceedance: Expr
    is_discrete = False
    support = UNIT_INTERVAL

    def log_density(self, y: Expr) -> Expr:
        base, width = self.base, 1 + 2 * self.exceedance
        log_prob_zero, log_prob_one = (
            base.log_cdf(self.exceedance / width),
            base.log_ccdf((1 + self.exceedance) / width),
        )
        interior_log_density = base.log_density((y + self.exceedance) / width) - log(width)
        return where(equal(y, 0), log_prob_zero, where(equal(y, 1), log_prob_one, interior_log_density))

    def mean(self) -> Expr:
        base, width = self.base, 1 + 2 * self.exceedance
        bounds = self.exceedance / width, (1 + self.exceedance) / width
        interior_term = exp(base.log_interval_prob(*bounds)) * (width * base.truncated_mean(*bounds) - self.exceedance)
        return exp(base.log_ccdf(bounds[1])) + interior_term

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        exceedance = evaluate(self.exceedance)
        return np.clip(self.base.draw(evaluate, rng) * (1 + 2 * exceedance) - exceedance, 0, 1)

    def to_notation(self, y: Expr) -> Notation:
        template = 'min(max((1 + 2 * {}) * u - {}, 0), 1), "with" u ~ {}'
        return Notation(template, self.exceedance, self.exceedance, describe_distribution(self.base, y))


Beta = Family(
    "Beta", (_MEAN, PHI), PROPORTIONS, lambda mu, phi: continuous.beta_proportion(mu, phi), aliases=("beta_family",)
)
zero_inflated_beta = make_zero_inflated_family(Beta)
zero_one_inflated_beta = Family(
    "zero_one_inflated_beta",
    (_BETA_MEAN, PHI, ZOI, COI),
    CLOSED_PROPORTIONS,
    _make_zero_one_inflated_beta,
    mean_description="zoi * coi + (1 - zoi) * mu",
    optional_additions=(),
)
xbeta = Family(
    "xbeta",
    (_BETA_MEAN, PHI, replace(PHI, name="kappa", description="exceedance of the beta distribution beyond 0 and 1")),
    CLOSED_PROPORTIONS,
    lambda mu, phi, kappa: _ExtendedBeta(continuous.beta_proportion(mu, phi), kappa),
    mean_description="the mean of the extended beta, censored at 0 and 1",
    optional_additions=(),
)
ordbeta = Family(
    "ordbeta",
    (replace(_BETA_MEAN, links=("logit",)), PHI),
    CLOSED_PROPORTIONS,
    _make_ordered_beta,
    mean_description="P(1) + (1 - P(0) - P(1)) * mu",
    optional_additions=(),
    extra_parameters=("cutpoints",),
)
