"""The Tweedie family: a compound Poisson-gamma distribution, the sum of a Poisson number of gamma variates."""

from dataclasses import replace

import numpy as np

from frmstan.families.distributions.discrete import draw_poisson
from frmstan.families.distributions.numerics import sum_series_near_mode
from frmstan.families.distributions.primitive import PrimitiveDistribution
from frmstan.families.dpars import PHI, POSITIVE_MEAN, Dpar
from frmstan.families.family import Family
from frmstan.families.support import NON_NEGATIVE_NUMBERS
from frmstan.ir.constraints.bounds import POSITIVE, Bounds
from frmstan.ir.derivatives import define_finite_difference
from frmstan.ir.expr import Array, Expr, Function
from frmstan.ir.functions.elementwise import equal, exp, log, where, wrap_scipy_special


def _compute_series_moments(log_z: Array, shape: Array) -> tuple[Array, Array, Array]:
    """Return the log sum, and the mean and variance of `k`, for the series `exp(k * log_z) / (k! Gamma(k * shape))`."""
    lgamma, mode = wrap_scipy_special("gammaln"), np.exp((log_z - shape * np.log(shape)) / (1 + shape))
    return sum_series_near_mode(
        lambda k, log_z, shape: k * log_z - lgamma(k + 1) - lgamma(k * shape),
        (log_z, shape),
        1,
        mode,
        mode / (1 + shape),
    )


_series_variance = Function("tweedie_series_variance", 2, lambda *args: _compute_series_moments(*args)[2])
_series_mean: Function = Function(
    "tweedie_series_mean",
    2,
    lambda *args: _compute_series_moments(*args)[1],
    partials=lambda *args: (_series_variance(*args), define_finite_difference(_series_mean, 1)(*args)),
)
_log_series: Function = Function(
    "tweedie_log_series",
    2,
    lambda *args: _compute_series_moments(*args)[0],
    partials=lambda *args: (_series_mean(*args), define_finite_difference(_log_series, 1)(*args)),
    is_vectorized=False,
    cost=500,
    stan_source="""
// The log of the sum of z^k / (k! Gamma(k shape)) over the number of gamma summands, k = 1, 2, ...
// If the terms form a wide peak, two terms per sd give the sum to rounding error.
real tweedie_log_series(real log_z, real shape) {
  real mode = exp((log_z - shape * log(shape)) / (1 + shape));
  real width = sqrt(mode / (1 + shape));
  if (!(mode < 1e12)) {
    reject("The Tweedie series did not converge.");
  }
  real k = fmax(floor(mode - 9 * width - 1), 1);
  real stride = k > 1 ? fmax(floor(width / 2), 1) : 1;
  real term = k * log_z - lgamma(k + 1) - lgamma(k * shape);
  real total = term;
  while (term > total - 32) {
    k += stride;
    term = k * log_z - lgamma(k + 1) - lgamma(k * shape);
    total = log_sum_exp(total, term);
  }
  return total + log(stride);
}""",
)


def _build_tweedie_lpdf(y: Expr, mu: Expr, phi: Expr, power: Expr) -> Expr:
    """Return the log density of `y`, or its log probability if it is 0, for mean `mu` and variance `phi * mu^power`."""
    shape, rate_divisor, scale_factor = (2 - power) / (power - 1), phi * (2 - power), phi * (power - 1)
    log_prob_zero = -exp((2 - power) * log(mu)) / rate_divisor
    log_series = _log_series(shape * (log(y) - log(scale_factor)) - log(rate_divisor), shape)
    return where(
        equal(y, 0), log_prob_zero, log_prob_zero - y * exp((1 - power) * log(mu)) / scale_factor - log(y) + log_series
    )


def _draw_tweedie(rng: np.random.Generator, mu: Array, phi: Array, power: Array) -> Array:
    """Draw Poisson counts, and then the sum of that many gamma variates."""
    event_counts = draw_poisson(rng, mu ** (2 - power) / (phi * (2 - power)))
    return rng.standard_gamma(event_counts * (2 - power) / (power - 1)) * phi * (power - 1) * mu ** (power - 1)


_tweedie_distribution = PrimitiveDistribution(
    "tweedie",
    "+mu, +phi, +power",
    _build_tweedie_lpdf,
    argument_labels="mean, dispersion, power",
    parameterization="variance = dispersion * mean^power",
    is_built_in=False,
    sampler=_draw_tweedie,
    mean=lambda mu, phi, power: mu,
    support=lambda *_: POSITIVE,
)
_POWER = Dpar("power", "variance power, in phi * mu^power", Bounds(1, 2), ("logitm1", "identity"), "", "logistic(0, 1)")

tweedie = Family(
    "tweedie",
    (POSITIVE_MEAN, replace(PHI, description="dispersion"), _POWER),
    NON_NEGATIVE_NUMBERS,
    lambda mu, phi, power: _tweedie_distribution(mu, phi, power),
    optional_additions=(),
)
