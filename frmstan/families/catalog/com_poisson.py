"""Conway-Maxwell-Poisson families, whose probabilities are proportional to `rate^y / y!^nu`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from frmstan.families.combinators.truncation import make_zero_truncated_family
from frmstan.families.distributions.numerics import compute_series_moments, sum_series_near_mode
from frmstan.families.distributions.primitive import PrimitiveDistribution
from frmstan.families.dpars import COUNT_MEAN, PHI, SHAPE
from frmstan.families.family import Family
from frmstan.families.support import COUNTS
from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.derivatives import define_finite_difference, get_relative_step
from frmstan.ir.expr import Array, Expr, Function
from frmstan.ir.functions.elementwise import exp, inv, lgamma, log, wrap_scipy_special

_MAX_NEWTON_STEPS = 50
_MAX_TERMS = 20_000  # the Stan functions have the same limit


def _compute_log_term(k: Array, log_rate: Array, nu: Array) -> Array:
    return k * log_rate - nu * wrap_scipy_special("gammaln")(k + 1)


def _compute_moments(log_rate: Array, nu: Array) -> tuple[Array, Array, Array]:
    """Return the log normalizing constant, mean and variance for `log_rate` and `nu`; NaN if the series is too long."""
    mode = np.exp(log_rate / nu)
    is_too_long = (mode * nu < 100) & (
        (mode > _MAX_TERMS) | (_compute_log_term(np.asarray(_MAX_TERMS), log_rate, nu) > -30)
    )
    log_sum, mean, variance = sum_series_near_mode(
        _compute_log_term, (np.where(is_too_long, np.nan, log_rate), nu), 0, mode, mode / nu
    )
    return np.where(np.isnan(mean), np.nan, log_sum), mean, variance


def _solve_log_rate(log_mean: Array, nu: Array) -> Array:
    """Return the log rate that gives `log_mean` at `nu`, by Newton's method from the side that cannot overshoot."""
    log_rate = log_mean * np.where(log_mean > 0, nu, 1)
    for _ in range(_MAX_NEWTON_STEPS):
        _, mean, variance = _compute_moments(log_rate, nu)
        step = np.clip((log_mean - np.log(mean)) * mean / variance, -1 - nu, 1 + nu)
        log_rate = log_rate + step
        if not (np.abs(step) > 1e-8).any():
            break
    return log_rate


def _get_difference_step(args: Sequence[Array], index: int) -> Array:
    """Return a difference step for `args[index]` that changes the mode, `exp(log_rate / nu)`, by at most 0.2%."""
    return get_relative_step(args, index) / np.maximum(args[0] / args[1], 1)


_variance = Function("com_poisson_variance", 2, lambda *args: _compute_moments(*args)[2])
_mean: Function = Function(
    "com_poisson_mean",
    2,
    lambda *args: _compute_moments(*args)[1],
    partials=lambda *args: (_variance(*args), define_finite_difference(_mean, 1, _get_difference_step)(*args)),
)
_log_normalizer: Function = Function(
    "com_poisson_log_normalizer",
    2,
    lambda *args: _compute_moments(*args)[0],
    partials=lambda *args: (_mean(*args), define_finite_difference(_log_normalizer, 1, _get_difference_step)(*args)),
    is_vectorized=False,
    cost=200,
    stan_source="""
// The log of the sum of rate^k / k!^nu. For large counts an asymptotic series is accurate to 1e-9.
real com_poisson_log_normalizer(real log_rate, real nu) {
  real x = nu * exp(log_rate / nu);
  real v = square(nu);
  if (x > 40 * fmax(1, v)) {
    real fourth = (((5 * v - 1887) * v - 241041) * v + 2482411) / 39813120;
    real third = ((5 * v - 298) * v + 11237) / 414720;
    real series = (v - 1) * (1.0 / 24 + ((v + 23) / 1152 + (third + fourth / x) / x) / x) / x;
    return x - (nu - 1) / 2 * (log_rate / nu + log(2 * pi())) - 0.5 * log(nu) + log1p(series);
  }
  real start = fmax(floor((x - 9 * sqrt(x)) / nu - 1), 0);
  real mode = log_rate > 0 ? floor(x / nu) : 0;
  real shift = mode * log_rate - nu * lgamma(mode + 1);
  real log_term = start * log_rate - nu * lgamma(start + 1) - shift;
  real term = exp(log_term);
  real total = term;
  real k = start;
  while (term >= 1e-14 * total) {
    k += 1;
    if (k > start + 20000 || k > 1e15) {
      reject("The Conway-Maxwell-Poisson series did not converge.");
    }
    log_term += log_rate - nu * log(k);
    term = exp(log_term);
    total += term;
  }
  return shift + log(total);
}""",
)
# An overload for rows that share `nu`. Its loops replace a branch, which stanli would interpret element by element.
_row_log_normalizers = replace(
    _log_normalizer,
    is_vectorized=True,
    dependencies=(_log_normalizer,),
    stan_source="""
// The same for all rows at once, with the number of terms that the largest rate needs, unless the sum is large.
vector com_poisson_log_normalizer(vector log_rate, real nu) {
  int N = rows(log_rate);
  vector[N] log_rates = log_rate;  // a copy, because stanli cannot index an inlined argument in a loop
  real max_rate = exp(fmin(max(log_rates), 100));
  real max_term = 1;
  real max_total = 1;
  real limit = exp(fmin(60 * fmax(1, square(nu)), 500));
  real term_count = 0;
  while (max_term >= 1e-14 * max_total && max_total < limit && term_count < 3000) {
    term_count += 1;
    max_term *= max_rate * term_count ^ -nu;
    max_total += max_term;
  }
  real is_short = max_term < 1e-14 * max_total && max(log_rates) < 100;
  vector[N] rate = exp(is_short * log_rates);
  vector[N] total = rep_vector(1, N);
  real k = is_short * term_count;
  while (k > 0) {
    total = 1 + total .* rate * k ^ -nu;
    k -= 1;
  }
  total = log(total);
  int n = 1;
  while (n <= N && is_short == 0) {
    total[n] = com_poisson_log_normalizer(log_rates[n], nu);
    n += 1;
  }
  return total;
}""",
)
_log_partial_sum = Function(
    "com_poisson_log_sum",
    4,
    lambda first, last, *args: compute_series_moments(_compute_log_term, args, (first, last))[0],
    is_vectorized=False,
    cost=200,
    stan_source="""
// The log of the sum of rate^k / k!^nu from first to last, or until the terms are negligible.
real com_poisson_log_sum(real first, real last, real log_rate, real nu) {
  real k = first;
  real term = k * log_rate - nu * lgamma(k + 1);
  real total = term;
  while (k < last && term > total - 36) {
    k += 1;
    if (k > first + 20000) {
      reject("The Conway-Maxwell-Poisson series did not converge.");
    }
    term += log_rate - nu * log(k);
    total = log_sum_exp(total, term);
  }
  return total;
}""",
)


def _build_log_rate_partials(log_mean: Expr, nu: Expr) -> tuple[Expr, Expr]:
    """Return the partial derivatives of the log rate in `log_mean` and `nu`, by implicit differentiation."""
    log_rate = _log_rate(log_mean, nu)
    variance = _variance(log_rate, nu)
    return exp(log_mean) / variance, -define_finite_difference(_mean, 1, _get_difference_step)(log_rate, nu) / variance


_log_rate: Function = Function(
    "com_poisson_log_rate",
    2,
    _solve_log_rate,
    partials=_build_log_rate_partials,
    is_vectorized=False,
    cost=1000,
    stan_source="""
// The log rate that gives this mean, by Newton's method from the side on which it does not overshoot.
real com_poisson_log_rate(real log_mean, real nu) {
  real log_rate = log_mean > 0 ? nu * log_mean : log_mean;
  real change = 1;
  int steps = 0;
  while (abs(change) > 1e-7) {
    real mode = log_rate > 0 ? exp(log_rate / nu) : 0;
    real start = fmax(floor(mode - 9 * sqrt(mode / nu) - 1), 0);
    real log_term = (start - floor(mode)) * log_rate - nu * (lgamma(start + 1) - lgamma(floor(mode) + 1));
    real term = exp(log_term);
    real total = term;
    real first = start * term;
    real second = start * first;
    real k = start;
    steps += 1;
    while (term >= 1e-14 * fmin(total, first)) {
      k += 1;
      if (k > start + 20000 || k > 1e15 || steps > 50) {
        reject("The Conway-Maxwell-Poisson series did not converge.");
      }
      log_term += log_rate - nu * log(k);
      term = exp(log_term);
      total += term;
      first += k * term;
      second += square(k) * term;
    }
    change = (log_mean - log(first / total)) / (second / first - first / total);
    log_rate += fmin(fmax(change, -1 - nu), 1 + nu);
  }
  return log_rate;
}""",
)


def _build_log_pmf(y: Expr, log_rate: Expr, nu: Expr) -> Expr:
    log_normalizer = _row_log_normalizers if log_rate.shape and not nu.shape else _log_normalizer
    return y * log_rate - nu * lgamma(y + 1) - log_normalizer(log_rate, nu)


def _build_interval_log_prob(lower: Expr | float, upper: Expr | float, log_rate: Expr, nu: Expr) -> Expr:
    """Return the log probability that `lower < y <= upper`."""
    return _log_partial_sum(lower + 1, upper, log_rate, nu) - _log_normalizer(log_rate, nu)


_com_poisson_distribution = PrimitiveDistribution(
    "com_poisson",
    "log_rate, +nu",
    _build_log_pmf,
    parameterization="P(y = k) is proportional to rate^k / (k!)^nu",
    is_built_in=False,
    mean=_mean,
    log_cdf_formula=lambda y, *args: _build_interval_log_prob(-1, y, *args),
    log_ccdf_formula=lambda y, *args: _build_interval_log_prob(y, np.inf, *args),
    log_interval_prob=_build_interval_log_prob,
    support=lambda *_: POSITIVE,
    is_discrete=True,
)

com_poisson = Family(
    "com_poisson",
    (replace(COUNT_MEAN, description="rate"), replace(SHAPE, description="shape; above 1 for underdispersion")),
    COUNTS,
    lambda mu, shape: _com_poisson_distribution(log(mu), shape),
    mean_description="computed from a series; approximately mu^(1 / shape)",
)
compois = Family(
    "compois",
    (COUNT_MEAN, replace(PHI, description="dispersion; above 1 for overdispersion")),
    COUNTS,
    lambda mu, phi: _com_poisson_distribution(_log_rate(log(mu), inv(phi)), inv(phi)).with_mean(mu),
)
truncated_compois = make_zero_truncated_family(compois)
