"""The log-logistic and Gompertz families, which have the parameters of flexsurv's `llogis` and `gompertz`."""

import math

import numpy as np

from frmstan.families.distributions import continuous
from frmstan.families.distributions.base import UnivariateDistribution
from frmstan.families.distributions.primitive import PrimitiveDistribution
from frmstan.families.dpars import SHAPE, Dpar, make_mu_dpar
from frmstan.families.family import Family
from frmstan.families.links import POSITIVE_LINKS
from frmstan.families.support import POSITIVE_NUMBERS
from frmstan.ir.constraints.bounds import POSITIVE, REAL
from frmstan.ir.expr import Array, Expr, Function
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import exp, log, where
from frmstan.ir.functions.piecewise import OTHERWISE, PiecewiseBranch, define_piecewise

_EXPREL_SERIES_LIMIT = 0.01  # the truncation error there is below 1e-17
_ASYMPTOTIC_SERIES_START = 500  # the relative truncation error there is below 1e-13
_MIN_LOG_ARGUMENT = -40  # below this, the exponential integral is linear in the log of its argument


def _build_log_odds(y: Expr, mu: Expr, shape: Expr) -> Expr:
    """Return the log odds of an event by time `y`, under the log-logistic distribution with median `mu` and `shape`."""
    return shape * (log(y) - log(mu))


def _build_loglogistic_lpdf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    log_odds = _build_log_odds(y, mu, shape)
    return log(shape) - log(y) + log_odds - 2 * f.log1p_exp(log_odds)


def _build_loglogistic_mean(mu: Expr, shape: Expr) -> Expr:
    return where(f.greater(shape, 1), mu * (math.pi / shape) / f.sin(math.pi / shape), math.inf)


def _build_truncated_loglogistic_mean(log_prob: Expr, lower: Expr, upper: Expr, mu: Expr, shape: Expr) -> Expr:
    """Return the mean between `lower` and `upper`, an interval with log probability `log_prob`.

    Without an upper bound the tail is too heavy for quadrature, so the incomplete beta function is used.
    """
    survival = f.inv_logit(-_build_log_odds(lower, mu, shape))
    log_tail_proportion = continuous.beta(1 - f.inv(shape), 1 + f.inv(shape)).log_cdf(survival)
    tail_mean = _build_loglogistic_mean(mu, shape) * where(f.greater(shape, 1), exp(log_tail_proportion - log_prob), 1)
    bounded_mean = UnivariateDistribution.truncated_mean(_loglogistic_distribution(mu, shape), lower, upper)
    return where(f.equal(upper, math.inf), tail_mean, bounded_mean)


_loglogistic_distribution: PrimitiveDistribution = PrimitiveDistribution(
    "loglogistic",
    "+mu, +shape",
    _build_loglogistic_lpdf,
    argument_labels="median, shape",
    is_built_in=False,  # Stan's loglogistic_lpdf overflows in the tails
    sampler=lambda rng, mu, shape: mu * np.exp(rng.logistic(size=mu.shape) / shape),
    mean=_build_loglogistic_mean,
    log_cdf_formula=lambda y, mu, shape: -f.log1p_exp(-_build_log_odds(y, mu, shape)),
    log_ccdf_formula=lambda y, mu, shape: -f.log1p_exp(_build_log_odds(y, mu, shape)),
    truncated_mean=_build_truncated_loglogistic_mean,
    split_point_index=0,
    support=lambda *_: POSITIVE,
)


def _build_log_exprel_branches(x: Expr) -> list[PiecewiseBranch]:
    """Build the branches of `log(expm1(x) / x)`."""
    return [
        (f.greater(x, _EXPREL_SERIES_LIMIT), x + log(-f.expm1(-x) / x)),
        (f.less(x, -_EXPREL_SERIES_LIMIT), log(f.expm1(x) / x)),
        (OTHERWISE, x / 2 + f.square(x) / 24 - f.square(f.square(x)) / 2880),
    ]


_log_exprel = define_piecewise("log_exprel", "x", _build_log_exprel_branches, stan_template="log_exprel({0})", cost=25)


def _build_gompertz_log_hazard(y: Expr, mu: Expr, shape: Expr) -> Expr:
    return log(mu) + shape * y


def _build_gompertz_lccdf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    return -exp(log(mu) + log(y) + _log_exprel(shape * y))


def _draw_gompertz(rng: np.random.Generator, mu: Array, shape: Array) -> Array:
    """Draw times with `rng` by inverting the cumulative hazard. A negative `shape` can give an infinite time."""
    exponential_times = rng.standard_exponential(mu.shape) / mu
    return np.where(shape == 0, exponential_times, np.log1p(np.maximum(shape * exponential_times, -1)) / shape)


def _compute_gompertz_tail_integral(log_hazard: Array, shape: Array) -> Array:
    """Return `-exp(x) * Ei(-x) / shape`, where `x` is `exp(log_hazard) / shape`.

    Times the survival function, this is an antiderivative of minus that function. If `shape` is not negative, it is
    also the mean residual life at the time with `log_hazard`.
    """
    log_magnitude = log_hazard - np.log(np.abs(shape))
    x = np.copysign(np.exp(log_magnitude), shape)
    series = np.polynomial.polynomial.polyval(1 / x, [1, -1, 2, -6, 24, -120]) * np.exp(-log_hazard)
    scaled_integral = np.where(
        log_magnitude < _MIN_LOG_ARGUMENT, np.euler_gamma + log_magnitude, np.exp(x) * f.wrap_scipy_special("expi")(-x)
    )
    return np.where(np.abs(x) > _ASYMPTOTIC_SERIES_START, series, -scaled_integral / shape)


_gompertz_tail_integral = Function("gompertz_tail_integral", 2, _compute_gompertz_tail_integral)


def _build_truncated_gompertz_mean(log_prob: Expr, lower: Expr, upper: Expr, mu: Expr, shape: Expr) -> Expr:
    """Return the mean between `lower` and `upper`, an interval with log probability `log_prob`."""
    lower_term, upper_term = (
        exp(_build_gompertz_lccdf(bound, mu, shape) - log_prob)
        * (bound + _gompertz_tail_integral(_build_gompertz_log_hazard(bound, mu, shape), shape))
        for bound in (lower, upper)
    )
    return where(f.equal(upper, math.inf), where(f.less(shape, 0), math.inf, lower_term), lower_term - upper_term)


_gompertz_distribution = PrimitiveDistribution(
    "gompertz",
    "+mu, shape",
    lambda *arguments: _build_gompertz_log_hazard(*arguments) + _build_gompertz_lccdf(*arguments),
    argument_labels="rate, shape",
    parameterization="hazard = rate * exp(shape * t)",
    is_built_in=False,
    sampler=_draw_gompertz,
    mean=lambda mu, shape: where(f.less(shape, 0), math.inf, _gompertz_tail_integral(log(mu), shape)),
    log_ccdf_formula=_build_gompertz_lccdf,
    log_hazard_formula=_build_gompertz_log_hazard,
    truncated_mean=_build_truncated_gompertz_mean,
    support=lambda *_: POSITIVE,
)

loglogistic = Family(
    "loglogistic",
    (make_mu_dpar("median", POSITIVE, *POSITIVE_LINKS, "inverse"), SHAPE),
    POSITIVE_NUMBERS,
    lambda mu, shape: _loglogistic_distribution(mu, shape),
    mean_description="mu * (pi / shape) / sin(pi / shape), or infinite if shape <= 1",
)
_SLOPE_PRIOR = "student_t(3, 0, rate_scale)"
gompertz = Family(
    "gompertz",
    (
        Dpar("mu", "hazard at time 0", POSITIVE, ("log",), "", "student_t(3, rate_location, scale)", is_rate=True),
        Dpar("shape", "slope of the log hazard in time", REAL, ("identity",), _SLOPE_PRIOR, _SLOPE_PRIOR, is_rate=True),
    ),
    POSITIVE_NUMBERS,
    lambda mu, shape: _gompertz_distribution(mu, shape),
    mean_description="exp(mu / shape) * E1(mu / shape) / shape, or infinite if shape < 0",
)
