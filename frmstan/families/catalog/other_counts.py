"""Count families that Stan does not have: discrete Weibull, generalized Poisson and Bell."""

from dataclasses import replace

import numpy as np

from frmstan.families.combinators.truncation import make_zero_truncated_family
from frmstan.families.distributions.discrete import draw_poisson
from frmstan.families.distributions.numerics import sum_series_near_mode
from frmstan.families.distributions.primitive import PrimitiveDistribution
from frmstan.families.dpars import COUNT_MEAN, PHI, SHAPE, make_mu_dpar
from frmstan.families.family import Family
from frmstan.families.links import PROBABILITY_LINKS
from frmstan.families.support import COUNTS
from frmstan.ir.constraints.bounds import POSITIVE, UNIT_INTERVAL
from frmstan.ir.expr import Array, Expr, Function, const, get_literal_value
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import exp, lgamma, log, wrap_scipy_special

_EXACT_TERM_COUNT = 200  # terms of the discrete Weibull mean that are summed; an integral approximates the rest


def _build_discrete_weibull_lpmf(y: Expr, log_q: Expr, shape: Expr) -> Expr:
    """Return the log probability of the count `y`, where `P(Y >= y) = exp(log_q * y^shape)`."""
    y_power, next_power = f.power(y, shape), f.power(y + 1, shape)
    return f.where(f.equal(y, 0), f.log1m_exp(log_q), y_power * log_q + f.log1m_exp((next_power - y_power) * log_q))


def _compute_discrete_weibull_mean(log_q: Array, shape: Array) -> Array:
    """Return the mean for `log_q` and `shape`: a sum of tail probabilities, with an Euler-Maclaurin remainder."""
    total = np.zeros(np.broadcast_shapes(log_q.shape, shape.shape))
    for k in range(1, _EXACT_TERM_COUNT):
        total += (term := np.exp(log_q * float(k) ** shape))
        if (term <= 1e-17 * total).all():
            return total
    x = -log_q * float(_EXACT_TERM_COUNT) ** shape
    log_integral = (
        wrap_scipy_special("gammaln")(1 + 1 / shape)
        - np.log(-log_q) / shape
        + np.log(wrap_scipy_special("gammaincc")(1 / shape, x))
    )
    return total + np.exp(log_integral) + np.nan_to_num(np.exp(-x) * (0.5 + shape * x / (12 * _EXACT_TERM_COUNT)))


_discrete_weibull_distribution = PrimitiveDistribution(
    "discrete_weibull",
    "log_q, +shape",
    _build_discrete_weibull_lpmf,
    parameterization="P(y >= k) = q^(k^shape)",
    is_built_in=False,
    sampler=lambda rng, log_q, shape: np.floor((rng.standard_exponential(log_q.shape) / -log_q) ** (1 / shape)),
    mean=Function("discrete_weibull_mean", 2, _compute_discrete_weibull_mean),
    log_ccdf_formula=lambda y, log_q, shape: f.power(y + 1, shape) * log_q,
    support=lambda *_: POSITIVE,
    is_discrete=True,
)


def _build_generalized_poisson_lpmf(y: Expr, mu: Expr, phi: Expr) -> Expr:
    """Return the log probability of the count `y`, given mean `mu` and variance `phi * mu`."""
    inverse_sqrt_phi = f.inv_sqrt(phi)
    rate = mu * inverse_sqrt_phi + (1 - inverse_sqrt_phi) * y
    return (
        -rate
        if get_literal_value(y) == 0
        else log(mu) + log(inverse_sqrt_phi) + (y - 1) * log(rate) - rate - lgamma(y + 1)
    )


def _compute_log_bell_numbers(n: Array) -> Array:
    """Return the log Bell numbers of the counts `n`, evaluating Dobinski's formula once for each distinct count."""
    unique_counts, inverse_indices = np.unique(n, return_inverse=True)
    w = wrap_scipy_special("lambertw")(unique_counts).real
    log_sum, _, _ = sum_series_near_mode(
        lambda k, power: power * np.log(k) - wrap_scipy_special("gammaln")(k + 1),
        [unique_counts],
        1,
        np.exp(w),
        np.exp(w) / (1 + w),
    )
    return np.where(unique_counts > 0, log_sum - 1, 0)[inverse_indices].reshape(n.shape)


_log_bell_number = Function(
    "log_bell_number",
    1,
    _compute_log_bell_numbers,
    simplify=lambda n: const(0) if get_literal_value(n) == 0 else None,
    shape=lambda n: n.shape,
    row_arg_indices=(0,),
)
_lambert_w0: Function = Function(
    "lambert_w0",
    1,
    lambda x: wrap_scipy_special("lambertw")(x).real,
    partials=lambda x: (exp(-_lambert_w0(x)) / (1 + _lambert_w0(x)),),
    cost=10,
)


def _build_bell_lpmf(y: Expr, mu: Expr) -> Expr:
    w = _lambert_w0(mu)
    return y * (log(mu) - w) - f.expm1(w) + _log_bell_number(y) - lgamma(y + 1)


def _draw_bell(rng: np.random.Generator, mean: Array) -> Array:
    """Draw counts with the given `mean`, using that the Bell distribution is a special case of Neyman's type A."""
    w = wrap_scipy_special("lambertw")(mean).real
    return draw_poisson(rng, w * draw_poisson(rng, np.exp(w)))


_genpois_distribution = PrimitiveDistribution(
    "genpois",
    "+mu, +phi",
    _build_generalized_poisson_lpmf,
    argument_labels="mean, variance over mean",
    is_built_in=False,
    mean=lambda mu, phi: mu,
    support=lambda *_: POSITIVE,
    is_discrete=True,
)
_bell_distribution = replace(
    _genpois_distribution,
    name="bell",
    signature="+mu",
    argument_labels="mean",
    log_density_formula=_build_bell_lpmf,
    mean=lambda mu: mu,
    sampler=_draw_bell,
)

discrete_weibull = Family(
    "discrete_weibull",
    (make_mu_dpar("probability of a count above zero", UNIT_INTERVAL, *PROBABILITY_LINKS[:-1]), SHAPE),
    COUNTS,
    lambda mu, shape: _discrete_weibull_distribution(log(mu), shape),
    mean_description="the sum of mu^(k^shape) over k = 1, 2, ...",
)
genpois = Family(
    "genpois",
    (COUNT_MEAN, replace(PHI, description="variance, as a multiple of the mean")),
    COUNTS,
    lambda mu, phi: _genpois_distribution(mu, phi),
    optional_additions=(),
)
truncated_genpois = make_zero_truncated_family(genpois)
bell = Family("bell", (COUNT_MEAN,), COUNTS, lambda mu: _bell_distribution(mu), optional_additions=())
