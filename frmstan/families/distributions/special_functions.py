"""Numerically stable terms of log densities, whose direct formulas cancel or underflow at extreme arguments."""

from collections.abc import Callable
from typing import cast

import numpy as np

from frmstan.families.distributions.log_tails import fast_log_Phi
from frmstan.ir.expr import Array, Expr, Function, is_call_to, let
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.piecewise import OTHERWISE, PiecewiseBranch, build_polynomial, define_piecewise
from frmstan.ir.traversal import replace_args

_NORMAL_SERIES_START = 20  # in standard deviations; the truncation error there is below 1e-13
_STIRLING_START = 100  # the truncation error there is below 1e-13


def multiply_log(factor: Expr, value: Expr, *, use_log1m: bool = False) -> Expr:
    """Return `factor * log(value)`, or `factor * log1m(value)`, with value and gradient 0 where `factor` is 0."""
    logarithm = f.log1m(value) if use_log1m else f.log(value)
    if is_call_to(value, f.inv_logit) or (is_call_to(value, f.exp) and not use_log1m):
        return factor * logarithm  # the simplified logarithm is finite for every finite linear predictor
    logarithm = fast_log_Phi(*logarithm.args) if is_call_to(logarithm, f.log_Phi) else logarithm
    return f.where(f.equal(factor, 0), 0, factor * logarithm)


def complement_probability(p: Expr) -> Expr:
    """Return `1 - p`, from the predictor if `p` is an inverse link, so that it stays accurate as `p` approaches 1."""
    if is_call_to(p, f.inv_logit, f.Phi):
        return replace_args(p, [-p.args[0]])
    return f.exp(-f.exp(*p.args)) if is_call_to(p, f.inv_cloglog) else 1 - p


def _build_mills_branches(x: Expr) -> list[PiecewiseBranch]:
    """Build the branches of the log Mills ratio, `log(Phi(-x) / phi(x))`."""
    series = build_polynomial(let("v", f.inv_square(x)), [1, -1, 3, -15, 105, -945, 10395, -135135])
    return [
        (f.greater(x, _NORMAL_SERIES_START), f.log(series / x)),
        (OTHERWISE, fast_log_Phi(-x) + 0.5 * f.square(x) + f.LOG_SQRT_TWO_PI),
    ]


log_mills_ratio = define_piecewise(
    "log_mills_ratio",
    "x",
    _build_mills_branches,
    "log(Phi(-x) / phi(x)), by its asymptotic series in the upper tail.",
    cost=8,
)


def _build_log_Phi_branches(x: Expr) -> list[PiecewiseBranch]:
    """Build the branches of `log(Phi(x))`, which use the Mills ratio in the far lower tail."""
    return [
        (f.less(x, -_NORMAL_SERIES_START), log_mills_ratio(-x) - 0.5 * f.square(x) - f.LOG_SQRT_TWO_PI),
        (OTHERWISE, fast_log_Phi(x)),
    ]


exact_log_Phi = define_piecewise(
    "exact_log_Phi",
    "x",
    _build_log_Phi_branches,
    "log(Phi(x)) with an accurate gradient: that of std_normal_lcdf has only four digits.",
    cost=8,
)


def log_normal_interval_prob(lower: Expr, upper: Expr) -> Expr:
    """Return the standard normal log probability between `lower` and `upper`, reflected into the lower tail."""
    return f.log_diff_exp(exact_log_Phi(f.fmin(upper, -lower)), exact_log_Phi(f.fmin(lower, -upper)))


def _build_tilted_branches(z: Expr, r: Expr) -> list[PiecewiseBranch]:
    """Build the branches of `r^2 / 2 - r * z + log(Phi(z - r))`."""
    return [
        (f.greater(r - z, _NORMAL_SERIES_START), log_mills_ratio(r - z) - 0.5 * f.square(z) - f.LOG_SQRT_TWO_PI),
        (OTHERWISE, r * (r / 2 - z) + fast_log_Phi(z - r)),
    ]


log_tilted_Phi = define_piecewise(
    "log_tilted_Phi",
    "z, r",
    _build_tilted_branches,
    "r^2 / 2 - r * z + log(Phi(z - r)), whose terms cancel where r is large.",
    cost=8,
)


def _build_rising_branches(a: Expr, n: Expr) -> list[PiecewiseBranch]:
    """Build the branches of `lgamma(a + n) - lgamma(a) - n * log(a)`."""
    total = let("total", a + n)
    remainder = (f.inv(total) - f.inv(a)) / 12 - (f.power(total, -3) - f.power(a, -3)) / 360
    return [
        (f.greater(a, 1e100), 0),  # the gradient of n / a would underflow
        (f.greater(a, _STIRLING_START), (total - 0.5) * f.log1p(n / a) - n + remainder),
        (f.equal(n, 0), 0),
        (OTHERWISE, f.lgamma(a + n) - f.lgamma(a) - n * f.log(a)),
    ]


log_rising_ratio = define_piecewise(
    "log_rising_ratio",
    "a, n",
    _build_rising_branches,
    "log(Gamma(a + n) / (Gamma(a) * a^n)), by Stirling's series where a is large.",
    cost=20,
)


def _build_rising_partials(a: Expr, n: Expr) -> tuple[Expr, Expr]:
    """Return the partial derivatives of `lgamma(a + n) - lgamma(a)` with respect to `a` and `n`."""
    assert log_rising_ratio.partials
    return log_rising_ratio.partials(a, n)[0] + n / a, f.digamma(a + n)


_fast_log_rising = Function(
    "log_rising",
    2,
    lambda a, n: cast(Callable[..., Array], log_rising_ratio.numpy)(a, n) + n * np.log(a),
    definition=lambda a, n: f.lgamma(a + n) - f.lgamma(a),
    partials=_build_rising_partials,
    stan_template="(lgamma({0} + {1}) - lgamma({0}))",
    cost=40,
)


def log_rising_factorial(a: Expr, n: Expr, use_stable_form: bool) -> Expr:
    """Return `lgamma(a + n) - lgamma(a)`.

    Stan computes that vectorized difference directly unless `use_stable_form` is set, as it must be if `a` can exceed
    1e8.
    """
    return log_rising_ratio(a, n) + n * f.log(a) if use_stable_form else _fast_log_rising(a, n)


def _build_gamma_constant_branches(a: Expr) -> list[PiecewiseBranch]:
    """Build the branches of `a * log(a) - a - lgamma(a)`."""
    stirling = 0.5 * f.log(a) - f.LOG_SQRT_TWO_PI - f.inv(a) / 12 + f.power(a, -3) / 360
    return [(f.greater(a, _STIRLING_START), stirling), (OTHERWISE, a * f.log(a) - a - f.lgamma(a))]


log_gamma_constant = define_piecewise(
    "log_gamma_constant",
    "a",
    _build_gamma_constant_branches,
    "a * log(a) - a - lgamma(a), by Stirling's series where a is large.",
    cost=20,
)
