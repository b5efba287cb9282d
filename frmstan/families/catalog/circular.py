"""The von Mises family, for angles in radians."""

import math
from dataclasses import replace

import numpy as np

from frmstan.families.distributions.primitive import PrimitiveDistribution
from frmstan.families.dpars import KAPPA, make_mu_dpar
from frmstan.families.family import Family
from frmstan.families.support import Support
from frmstan.ir.constraints.bounds import REAL, Bounds
from frmstan.ir.expr import Array, Expr, Function, get_literal_value, is_call_to, multiply
from frmstan.ir.functions.elementwise import atan, cos, log, sin, square, wrap_scipy_special

_QUADRATURE_INTERVALS = 96  # one less than the number of quadrature nodes

_mean_resultant_length: Function = Function(
    "mean_resultant",
    1,
    lambda kappa: wrap_scipy_special("i1e")(kappa) / wrap_scipy_special("i0e")(kappa),
    partials=lambda kappa: (1 - _mean_resultant_length(kappa) / kappa - square(_mean_resultant_length(kappa)),),
)
_log_bessel_i0 = Function(
    "log_bessel_i0",
    1,
    lambda kappa: np.log(wrap_scipy_special("i0e")(kappa)) + kappa,
    partials=lambda kappa: (_mean_resultant_length(kappa),),
    stan_template="log_modified_bessel_first_kind(0, {0})",
    cost=200,
)


def _build_von_mises_lpdf(y: Expr, mu: Expr, kappa: Expr) -> Expr:
    return kappa * _build_cos_difference(y, mu) - _log_bessel_i0(kappa) - log(2 * math.pi)


def _match_tan_half_predictor(mu: Expr) -> Expr | None:
    """Return the linear predictor `tan(mu / 2)` if `mu` has the `tan_half` link, otherwise None."""
    is_tan_half = is_call_to(mu, multiply) and get_literal_value(mu.args[0]) == 2 and is_call_to(mu.args[1], atan)
    return mu.args[1].args[0] if is_tan_half else None


def _build_cos_difference(y: Expr, mu: Expr) -> Expr:
    """Return `cos(y - mu)`. With the `tan_half` link, trigonometric functions are applied only to the data `y`."""
    if (t := _match_tan_half_predictor(mu)) is None:
        return cos(y - mu)
    return 2 * ((cos(y) + t * sin(y)) / (1 + square(t))) - cos(y)


def _integrate_kernel(lower: Array, upper: Array, mu: Array, kappa: Array) -> Array:
    """Return the log of the integral of `exp(kappa * cos(y - mu))` over `y` from `lower` to `upper`.

    Tanh-sinh quadrature is applied on each side of the point of the interval that is nearest to the mode.
    """
    peak = np.clip(mu - 2 * math.pi * np.round(mu / (2 * math.pi)), lower, upper)
    log_integral = np.asarray(-np.inf)
    for t in np.arange(-_QUADRATURE_INTERVALS // 2, _QUADRATURE_INTERVALS // 2 + 1) / 16:
        fraction = 1 / (1 + math.exp(-math.pi * math.sinh(t)))
        for span in (lower - peak, upper - peak):
            weight = np.abs(span) * fraction * (1 - fraction) * math.pi * math.cosh(t) / 16
            log_integral = np.logaddexp(log_integral, np.log(weight) + kappa * np.cos(peak + span * fraction - mu))
    return log_integral


_log_kernel_integral = Function(
    "von_mises_log_integral",
    4,
    _integrate_kernel,
    is_vectorized=False,
    cost=2000,
    stan_source="""
// The log of the integral of exp(kappa cos(y - mu)), by the tanh-sinh rule on each side of the mode.
real von_mises_log_integral(real lb, real ub, real mu, real kappa) {
  real mode = fmin(fmax(mu - 2 * pi() * round(mu / (2 * pi())), lb), ub);
  vector[97] t = linspaced_vector(97, -3, 3);
  vector[97] fraction = inv_logit(pi() * sinh(t));
  vector[97] weight = fraction .* (1 - fraction) .* cosh(t) * pi() / 16;
  vector[97] below = kappa * cos(mode - mu + (lb - mode) * fraction);
  vector[97] above = kappa * cos(mode - mu + (ub - mode) * fraction);
  real shift = fmax(max(below), max(above));
  return shift + log(dot_product(weight, (mode - lb) * exp(below - shift) + (ub - mode) * exp(above - shift)));
}""",
)


def _build_interval_log_prob(lower: Expr | float, upper: Expr | float, mu: Expr, kappa: Expr) -> Expr:
    """Return the von Mises log probability of the interval from `lower` to `upper`."""
    return _log_kernel_integral(lower, upper, mu, kappa) - _log_bessel_i0(kappa) - log(2 * math.pi)


_von_mises_distribution = PrimitiveDistribution(
    "von_mises",
    "mu, +kappa",
    _build_von_mises_lpdf,
    argument_labels="mean, concentration",
    is_built_in=False,  # Stan's built-in density has no gradient for kappa above 700
    sampler=lambda rng, mu, kappa: rng.vonmises(mu, kappa),
    mean=lambda mu, kappa: mu,
    log_cdf_formula=lambda y, *args: _build_interval_log_prob(-math.pi, y, *args),
    log_ccdf_formula=lambda y, *args: _build_interval_log_prob(y, math.pi, *args),
    log_interval_prob=_build_interval_log_prob,
    support=lambda *_: Bounds(-math.pi, math.pi),
)
_DIRECTION = make_mu_dpar("mean direction", REAL, "tan_half", "identity")

von_mises = Family(
    "von_mises",
    (replace(_DIRECTION, prior=_DIRECTION.intercept_prior, intercept_prior="student_t(1, 0, 1)"), KAPPA),
    Support(-math.pi, math.pi, includes_lower=True, includes_upper=True),
    lambda mu, kappa: _von_mises_distribution(mu, kappa),
    mean_description="mu, as a direction",
)
