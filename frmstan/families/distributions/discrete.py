"""Stan's discrete distributions."""

from functools import partial

import numpy as np

from frmstan.families.distributions.log_tails import fast_log_Phi, log_beta_cdf, log_gamma_ccdf, log_gamma_cdf
from frmstan.families.distributions.numerics import UnivariateFunction
from frmstan.families.distributions.primitive import PrimitiveDistribution, is_predicted
from frmstan.families.distributions.special_functions import (
    complement_probability,
    log_rising_factorial,
    log_rising_ratio,
    multiply_log,
)
from frmstan.ir.constraints.bounds import POSITIVE, UNIT_INTERVAL, Bounds
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Function, Symbol, const, get_literal_value, is_call_to, multiply
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import exp, inv_logit, lchoose, lgamma, log

_MAX_POISSON_RATE = 1e18  # the limit of NumPy's Poisson generator
# Above this value of shape / (1 + mu), the tails equal Poisson tails and the incomplete beta function loses precision.
_POISSON_LIMIT = 1e8
_BETA_BINOMIAL_SYMBOLS = Symbol("trials"), Symbol("a"), Symbol("b")


def draw_poisson(rng: np.random.Generator, rate: Array) -> Array:
    """Draw Poisson counts with `rng`, returning `rate` itself where it is too large for NumPy.

    Prior predictions can have such rates, at which the relative Poisson noise is negligible.
    """
    is_in_range = rate < _MAX_POISSON_RATE
    return (
        rng.poisson(rate)
        if is_in_range.all()
        else np.where(is_in_range, rng.poisson(np.where(is_in_range, rate, 0)), rate)
    )


def _build_neg_binomial_2_lpmf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    log1p_ratio = f.log1p_exp(log(mu) - log(shape)) if is_call_to(mu, exp) else f.log1p(mu / shape)
    return build_negative_binomial_lpmf(y, mu, shape, log1p_ratio)


def build_negative_binomial_lpmf(y: Expr, mu: Expr, shape: Expr, log1p_ratio: Expr) -> Expr:
    """Build the log probability of `y`, given `log1p_ratio = log1p(mu / shape)`. It is stable at large `shape`."""
    if get_literal_value(y) == 0:
        return -shape * log1p_ratio
    return log_rising_ratio(shape, y) + multiply_log(y, mu) - (y + shape) * log1p_ratio - lgamma(y + 1)


def _build_neg_binomial_2_lcdf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    shape = f.fmin(shape, _POISSON_LIMIT * (1 + mu))
    return log_beta_cdf(shape / (mu + shape), shape, y + 1)


def _build_neg_binomial_2_lccdf(y: Expr, mu: Expr, shape: Expr) -> Expr:
    shape = f.fmin(shape, _POISSON_LIMIT * (1 + mu))
    return log_beta_cdf(mu / (mu + shape), y + 1, shape)


def _build_binomial_kernel(y: Expr, trials: Expr, p: Expr) -> Expr:
    """Return the log probability of `y` successes in `trials` at probability `p`, without the binomial coefficient."""
    if get_literal_value(trials) == 1 and is_call_to(p, f.Phi):
        return fast_log_Phi((2 * y - 1) * p.args[0])
    return multiply_log(y, p) + multiply_log(trials - y, p, use_log1m=True)


# For the next two distributions, y times the probability is proportional to a probability of y - 1 in the same family,
# so the truncated mean is the mean times a ratio of interval probabilities. `log_prob` is the log of the denominator.
def _build_truncated_poisson_mean(log_prob: Expr, lower: Expr, upper: Expr, rate: Expr) -> Expr:
    return rate * exp(poisson(rate).log_interval_prob(lower - 1, upper - 1) - log_prob)


def _build_truncated_neg_binomial_2_mean(log_prob: Expr, lower: Expr, upper: Expr, mu: Expr, shape: Expr) -> Expr:
    return mu * exp(neg_binomial_2(mu + mu / shape, shape + 1).log_interval_prob(lower - 1, upper - 1) - log_prob)


def _build_beta_binomial_lpmf(y: Expr, trials: Expr, a: Expr, b: Expr) -> Expr:
    precision = _get_precision(a, b)
    log_rising = partial(log_rising_factorial, use_stable_form=is_predicted(precision))
    return log_rising(a, y) + log_rising(b, trials - y) - log_rising(precision, trials) + lchoose(trials, y)


def _get_precision(a: Expr, b: Expr) -> Expr:
    """Return `a + b`, simplified to `phi`, which is usually a scalar, if they are `mu * phi` and `(1 - mu) * phi`."""
    return a.args[1] if is_call_to(a, multiply) and b is complement_probability(a.args[0]) * a.args[1] else a + b


def _sum_beta_binomial(first: Array, last: Array, trials: Array, a: Array, b: Array) -> Array:
    """Return the log probability of the counts from `first` to `last`, given `trials` and the shapes `a` and `b`.

    Every term is summed, because the probabilities may have a mode at each bound.
    """
    log_term, log_sum = (
        UnivariateFunction.from_formula(lambda k: _build_beta_binomial_lpmf(k, *_BETA_BINOMIAL_SYMBOLS)),
        np.asarray(-np.inf),
    )
    evaluate = Evaluator(dict(zip(_BETA_BINOMIAL_SYMBOLS, (trials, a, b), strict=True)))
    arguments = evaluate.evaluate_all(*log_term.arguments)
    for step in range(int(np.nan_to_num(last - first, posinf=0).max()) + 1):
        log_sum = np.logaddexp(log_sum, np.where(first + step <= last, log_term(first + step, *arguments), -np.inf))
    return log_sum


# Stan's built-in CDF uses a series whose gradient may not converge.
_beta_binomial_log_sum = Function(
    "beta_binomial_log_interval",
    5,
    _sum_beta_binomial,
    is_vectorized=False,
    cost=200,
    dependencies=(log_rising_ratio,),
    stan_source="""
// The log probability of the counts from first to last, by a recurrence on the terms.
real beta_binomial_log_interval(real first, real last, int trials, real a, real b) {
  real term = log_rising_ratio(a, first) + log_rising_ratio(b, trials - first) - log_rising_ratio(a + b, trials)
      - first * log1p(b / a) - (trials - first) * log1p(a / b) + lchoose(trials, first);
  real total = term;
  for (k in 0:(trials - 1)) {
    if (k >= first && k < last) {
      term += log((trials - k) * (k + a) / ((k + 1) * (trials - k - 1 + b)));
      total = log_sum_exp(total, term);
    }
  }
  return total;
}""",
)

poisson: PrimitiveDistribution = PrimitiveDistribution(
    "poisson",
    "+lambda",
    lambda y, rate: multiply_log(y, rate) - rate - lgamma(y + 1),
    argument_labels="mean",
    sampler=draw_poisson,
    mean=lambda rate: rate,
    log_cdf_formula=lambda y, rate: log_gamma_ccdf(rate, y + 1),
    log_ccdf_formula=lambda y, rate: log_gamma_cdf(rate, y + 1),
    truncated_mean=_build_truncated_poisson_mean,
    support=lambda rate: POSITIVE,
    is_discrete=True,
    link_scale_variants={(0, exp): "poisson_log"},
    is_built_in_accurate=lambda rate: is_call_to(rate, exp),  # the built-in gradient is NaN at a rate of 0
)
neg_binomial_2: PrimitiveDistribution = PrimitiveDistribution(
    "neg_binomial_2",
    "+mu, +phi",
    _build_neg_binomial_2_lpmf,
    argument_labels="mean, shape",
    parameterization="variance = mean + mean^2 / shape",
    sampler=lambda rng, mu, shape: draw_poisson(rng, rng.standard_gamma(shape) * (mu / shape)),
    mean=lambda mu, shape: mu,
    log_cdf_formula=_build_neg_binomial_2_lcdf,
    log_ccdf_formula=_build_neg_binomial_2_lccdf,
    truncated_mean=_build_truncated_neg_binomial_2_mean,
    support=lambda mu, shape: POSITIVE,
    is_discrete=True,
    link_scale_variants={(0, exp): "neg_binomial_2_log"},
    # Cancellation affects the built-in gradient for a shape above 1e12, which a predicted shape can attain, and the
    # built-in value for a shape below 1e-8.
    is_built_in_accurate=lambda mu, shape: is_call_to(mu, exp) and not is_predicted(shape),
    is_built_in_accurate_when_truncated=False,
)
bernoulli = PrimitiveDistribution(
    "bernoulli",
    "theta",
    lambda y, p: _build_binomial_kernel(y, const(1), p),
    argument_labels="probability",
    sampler=lambda rng, p: (rng.random(p.shape) < p).astype(int),
    mean=lambda p: p,
    support=lambda p: UNIT_INTERVAL,
    is_discrete=True,
    link_scale_variants={(0, inv_logit): "bernoulli_logit"},
    is_built_in_accurate=lambda p: is_call_to(p, inv_logit),  # with other links the probability rounds to 0 or 1
)
binomial = PrimitiveDistribution(
    "binomial",
    "N, theta",
    lambda y, trials, p: _build_binomial_kernel(y, trials, p) + lchoose(trials, y),
    argument_labels="trials, probability",
    sampler=lambda rng, trials, p: rng.binomial(trials.astype(int), p),
    mean=lambda trials, p: trials * p,
    log_cdf_formula=lambda y, trials, p: f.where(
        f.less(y, trials), log_beta_cdf(complement_probability(p), trials - y, y + 1), 0
    ),
    log_ccdf_formula=lambda y, trials, p: f.where(f.less(y, trials), log_beta_cdf(p, y + 1, trials - y), -np.inf),
    support=lambda trials, p: Bounds(0, trials),
    is_discrete=True,
    link_scale_variants={(1, inv_logit): "binomial_logit"},
    is_built_in_accurate=lambda trials, p: is_call_to(p, inv_logit),
)
beta_binomial = PrimitiveDistribution(
    "beta_binomial",
    "N, +alpha, +beta",
    _build_beta_binomial_lpmf,
    argument_labels="trials, shape1, shape2",
    sampler=lambda rng, trials, a, b: rng.binomial(trials.astype(int), rng.beta(a, b)),
    mean=lambda trials, a, b: trials * a / (a + b),
    log_cdf_formula=lambda y, *arguments: _beta_binomial_log_sum(0, y, *arguments),
    log_ccdf_formula=lambda y, trials, a, b: _beta_binomial_log_sum(y + 1, trials, trials, a, b),
    log_interval_prob=lambda lower, upper, *arguments: _beta_binomial_log_sum(lower + 1, upper, *arguments),
    support=lambda trials, a, b: Bounds(0, trials),
    is_discrete=True,
    is_built_in_accurate=lambda trials, a, b: not is_predicted(_get_precision(a, b)),  # cancellation above 1e8
)

DISCRETE_DISTRIBUTIONS = {
    primitive.name: primitive for primitive in list(globals().values()) if isinstance(primitive, PrimitiveDistribution)
}
