"""The base class of univariate distributions, with numerical defaults for means and random draws."""

import math
from collections.abc import Callable

import numpy as np

from frmstan.families.distributions.numerics import (
    UnivariateFunction,
    compute_discrete_quantile,
    compute_series_moments,
    integrate_mean,
    solve_by_bisection,
)
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Data, Expr, Function, as_expr, const, get_literal_value, is_call_to
from frmstan.ir.functions import elementwise as f

type EvaluateCallback = Callable[[Expr], Array]
type TruncatedSampler = Callable[[Expr, Expr, EvaluateCallback, np.random.Generator], Array]
NEGATIVE_INFINITY, POSITIVE_INFINITY = const(-math.inf), const(math.inf)


class TruncationBound(Data):
    """A data column of truncation bounds. Unlike all other data, it may contain infinite values."""


class UnivariateDistribution:
    """A distribution of a scalar response.

    An interval `(lower, upper)` means `lower < y <= upper`. Either bound may be infinite.
    """

    @property
    def is_discrete(self) -> bool:
        raise NotImplementedError

    @property
    def support(self) -> Bounds:
        raise NotImplementedError

    def log_density(self, y: Expr) -> Expr:
        """Return the normalized log density or log probability mass at `y`."""
        raise NotImplementedError

    def log_density_for_truncation(self, y: Expr) -> Expr:
        """Return the log density at `y` in a form that stays accurate if the truncation interval is improbable."""
        return self.log_density(y)

    def log_interval_prob(self, lower: Expr, upper: Expr) -> Expr:
        """Return the log probability that `lower < y <= upper`."""
        raise NotImplementedError

    def log_cdf(self, y: Expr) -> Expr:
        return self.log_interval_prob(NEGATIVE_INFINITY, y)

    def log_ccdf(self, y: Expr) -> Expr:
        return self.log_interval_prob(y, POSITIVE_INFINITY)

    def log_hazard(self, y: Expr) -> Expr:
        """Return the log of the density at `y` divided by the probability of exceeding `y`."""
        return self.log_density(y) - self.log_ccdf(y)

    def to_exclusive_lower_bound(self, y: Expr) -> Expr:
        """Convert the inclusive lower bound `y` to the equivalent exclusive one."""
        return f.ceil(y) - 1 if self.is_discrete else y

    @property
    def support_interval(self) -> tuple[Expr, Expr]:
        """The support, as an exclusive lower bound and an inclusive upper bound."""
        return self.to_exclusive_lower_bound(as_expr(self.support.lower)), as_expr(self.support.upper)

    @property
    def split_point(self) -> Expr:
        """A point of high density at which to split integrals: the non-differentiable point, if there is one."""
        return self.mean()

    def mean(self) -> Expr:
        return self.truncated_mean(*self.support_interval)

    def truncated_mean(self, lower: Expr, upper: Expr) -> Expr:
        """Return the mean conditional on `lower < y <= upper`, by summation or quadrature."""
        lower, upper = max_bound(lower, self.support_interval[0]), min_bound(upper, self.support_interval[1])
        if self.is_discrete:
            log_pmf = UnivariateFunction.from_formula(self.log_density)
            mean_by_sum = Function(
                "mean_by_sum",
                -1,
                lambda low, high, *arguments: compute_series_moments(log_pmf, arguments, (low + 1, high))[1],
            )
            return mean_by_sum(lower, upper, *log_pmf.arguments)
        log_pdf = UnivariateFunction.from_formula(lambda y: self.log_density(y) - self.log_interval_prob(lower, upper))

        def integrate(low: Array, high: Array, split_point: Array, *arguments: Array) -> Array:
            return integrate_mean(lambda y: log_pdf(y, *arguments), low, high, split_point)

        return Function("mean_by_quadrature", -1, integrate)(lower, upper, self.split_point, *log_pdf.arguments)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw random responses with `rng`. `evaluate` returns an expression's values for each draw and row."""
        return self.draw_by_inversion(evaluate, rng)

    @property
    def truncated_sampler(self) -> TruncatedSampler | None:
        """A version of `draw` that first takes the bounds of an interval, or None if generic methods apply."""
        return None

    def draw_by_inversion(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw random responses by inverting the CDF numerically. `evaluate` and `rng` are as in `draw`."""
        lower, upper = map(evaluate, self.support_interval)
        log_probability = UnivariateFunction.from_formula(self.log_density if self.is_discrete else self.log_cdf)
        arguments, p = [evaluate(argument) for argument in log_probability.arguments], rng.random(lower.shape)
        if self.is_discrete:
            return compute_discrete_quantile(log_probability, arguments, lower + 1, p)
        return solve_by_bisection(lambda y: log_probability(y, *arguments), np.log(p), lower, upper)


def max_bound(a: Expr, b: Expr) -> Expr:
    """Return the maximum of the bounds `a` and `b`, simplified if either is the literal -inf."""
    return b if get_literal_value(a) == -math.inf else a if get_literal_value(b) == -math.inf else f.fmax(a, b)


def min_bound(a: Expr, b: Expr) -> Expr:
    """Return the minimum of the bounds `a` and `b`, simplified if either is the literal inf."""
    return b if get_literal_value(a) == math.inf else a if get_literal_value(b) == math.inf else f.fmin(a, b)


def multiply_on_log_scale(factor: Expr, value: Expr) -> Expr:
    """Return `value * factor`. If `value` is `exp(...)`, so is the result, which preserves a log link."""
    return f.exp(f.log(value) + f.log(factor)) if is_call_to(value, f.exp) else value * factor


def logit(p: Expr) -> Expr:
    """Return the log odds of `p`, simplified to `x` if `p` is `inv_logit(x)`."""
    return p.args[0] if is_call_to(p, f.inv_logit) else f.log(p) - f.log1m(p)


# Wraps a difference that a density requires to be positive. In Stan this is the identity, and an invalid draw is
# rejected. In NumPy, a new row with a non-positive difference gets a log density whose exponential underflows to zero.
clamp_positive = Function(
    "excess", 1, lambda x: np.maximum(x, 1e-300), partials=lambda x: (1,), stan_template="{0}", cost=0
)
