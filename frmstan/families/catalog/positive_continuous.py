"""Families for positive continuous responses, such as survival times, reaction times and amounts."""

from dataclasses import dataclass, replace

import numpy as np

from frmstan.families.combinators.zero_inflation import make_hurdle_family
from frmstan.families.distributions import continuous
from frmstan.families.distributions.base import EvaluateCallback, UnivariateDistribution, clamp_positive
from frmstan.families.distributions.primitive import PrimitiveDistribution
from frmstan.families.distributions.special_functions import exact_log_Phi, log_mills_ratio
from frmstan.families.dpars import NDT, NU, POSITIVE_MEAN, SHAPE, SIGMA, make_mu_dpar
from frmstan.families.family import Family
from frmstan.families.support import POSITIVE_NUMBERS
from frmstan.ir.constraints.bounds import POSITIVE, REAL, Bounds
from frmstan.ir.expr import Array, Expr, get_literal_value
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI, exp, inv, lgamma, log
from frmstan.ir.notation import Notation, describe_distribution

_MEAN_LOG = make_mu_dpar("mean of the log response", REAL, "identity", "inverse")


@dataclass(frozen=True)
class _Shifted(UnivariateDistribution):
    """The positive continuous distribution `base`, shifted to the right by `shift`."""

    base: UnivariateDistribution
    shift: Expr
    is_discrete = False
    support = POSITIVE

    def log_density(self, y: Expr) -> Expr:
        return self.base.log_density(clamp_positive(y - self.shift))

    def log_interval_prob(self, lower: Expr, upper: Expr) -> Expr:
        return self.base.log_interval_prob(*self._subtract_shift(lower, upper))

    def mean(self) -> Expr:
        return self.base.mean() + self.shift

    def truncated_mean(self, lower: Expr, upper: Expr) -> Expr:
        return self.base.truncated_mean(*self._subtract_shift(lower, upper)) + self.shift

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        return self.base.draw(evaluate, rng) + evaluate(self.shift)

    def to_notation(self, y: Expr) -> Notation:
        return Notation("shifted({}, shift = {})", describe_distribution(self.base, y - self.shift), self.shift)

    def _subtract_shift(self, lower: Expr, upper: Expr) -> tuple[Expr, Expr]:
        """Return the interval from `lower` to `upper` on the scale of `base`. Infinite literals stay unchanged."""
        return (
            lower if get_literal_value(lower) == -np.inf else lower - self.shift,
            upper if get_literal_value(upper) == np.inf else clamp_positive(upper - self.shift),
        )


def _build_inverse_gaussian_lpdf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    return 0.5 * log(shape) - 1.5 * log(y) - LOG_SQRT_TWO_PI - shape / 2 * y * f.square(inv(mu) - inv(y))


def _build_inverse_gaussian_cdf_terms(y: Expr, mu: Expr, shape: Expr) -> tuple[Expr, Expr]:
    """Return `z` and `log(r)`, where `Phi(z) + r` is the CDF at `y` for mean `mu` and `shape`."""
    scale, ratio = f.sqrt(shape / y), y * inv(mu)
    z = scale * (ratio - 1)
    return z, log_mills_ratio(scale * (ratio + 1)) - 0.5 * f.square(z) - LOG_SQRT_TWO_PI


def _build_inverse_gaussian_lcdf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    z, log_remainder = _build_inverse_gaussian_cdf_terms(y, mu, shape)
    return f.log_sum_exp(exact_log_Phi(z), log_remainder)


def _build_inverse_gaussian_lccdf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    z, log_remainder = _build_inverse_gaussian_cdf_terms(y, mu, shape)
    return f.log_diff_exp(exact_log_Phi(-z), log_remainder)


_inverse_gaussian_distribution = PrimitiveDistribution(
    "inverse_gaussian",
    "+mu, +shape",
    _build_inverse_gaussian_lpdf,
    argument_labels="mean, shape",
    parameterization="variance = mean^3 / shape",
    is_built_in=False,
    sampler=lambda rng, mu, shape: rng.wald(mu, shape),
    mean=lambda mu, shape: mu,
    log_cdf_formula=_build_inverse_gaussian_lcdf,
    log_ccdf_formula=_build_inverse_gaussian_lccdf,
    support=lambda *_: POSITIVE,
)

lognormal = Family(
    "lognormal",
    (_MEAN_LOG, SIGMA),
    POSITIVE_NUMBERS,
    lambda mu, sigma: continuous.lognormal(mu, sigma),
    mean_description="exp(mu + sigma^2 / 2)",
    prior_link="log",
)
shifted_lognormal = Family(
    "shifted_lognormal",
    (_MEAN_LOG, SIGMA, NDT),
    POSITIVE_NUMBERS,
    lambda mu, sigma, ndt: _Shifted(continuous.lognormal(mu, sigma), ndt),
    mean_description="ndt + exp(mu + sigma^2 / 2)",
    prior_link="log",
)
Gamma = Family(
    "Gamma",
    (POSITIVE_MEAN, SHAPE),
    POSITIVE_NUMBERS,
    lambda mu, shape: continuous.gamma(shape, shape * inv(mu)).with_mean(mu),
    r_default_link="inverse",
)
exponential = Family(
    "exponential", (POSITIVE_MEAN,), POSITIVE_NUMBERS, lambda mu: continuous.exponential(inv(mu)).with_mean(mu)
)
weibull = Family(
    "weibull",
    (POSITIVE_MEAN, SHAPE),
    POSITIVE_NUMBERS,
    lambda mu, shape: continuous.weibull(shape, exp(log(mu) - lgamma(1 + inv(shape)))).with_mean(mu),
)
frechet = Family(
    "frechet",
    (POSITIVE_MEAN, replace(NU, description="shape", domain=Bounds(1))),
    POSITIVE_NUMBERS,
    lambda mu, nu: continuous.frechet(nu, exp(log(mu) - lgamma(1 - inv(nu)))).with_mean(mu),
)
inverse_gaussian = Family(
    "inverse.gaussian",
    (replace(POSITIVE_MEAN, links=("1/mu^2", *POSITIVE_MEAN.links)), SHAPE),
    POSITIVE_NUMBERS,
    lambda mu, shape: _inverse_gaussian_distribution(mu, shape),
    aliases=("inverse_gaussian",),
)
hurdle_gamma = make_hurdle_family(Gamma)
hurdle_lognormal = make_hurdle_family(lognormal)
