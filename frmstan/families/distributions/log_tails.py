"""Log tail probabilities that stay finite where the probability itself underflows in double precision."""

from collections.abc import Callable, Sequence

import numpy as np

from frmstan.ir.derivatives import define_finite_difference
from frmstan.ir.expr import Array, Expr, Function
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import wrap_scipy_special

_UNDERFLOW_THRESHOLD = 1e-280
_CONTINUED_FRACTION_DEPTH = 30
_lgamma = wrap_scipy_special("gammaln")


def _make_log_tail(probability: Callable[..., Array], log_far_tail: Callable[..., Array]) -> Callable[..., Array]:
    """Return a function for the log of `probability`, which uses `log_far_tail` where the probability underflows."""

    def compute_log_tail(*arguments: Array) -> Array:
        arrays = np.broadcast_arrays(*(np.asarray(argument, dtype=float) for argument in arguments))
        p = np.asarray(probability(*arrays))
        result, is_underflow = (
            np.array(np.log(p)),
            (p < _UNDERFLOW_THRESHOLD) & (arrays[0] > 0) & np.isfinite(arrays[0]),
        )
        if is_underflow.any():
            result[is_underflow] = log_far_tail(*(array[is_underflow] for array in arrays))
        return result

    return compute_log_tail


def _get_shape_step(args: Sequence[Array], index: int) -> Array:
    """Return a finite-difference step for the shape `args[index]` that moves the distribution by far less than 1 sd."""
    relative_sd = np.sqrt(sum(1 / shape for shape in args[1:]))
    return args[index] * np.minimum(2e-3, 0.01 * relative_sd)


def _define_tail(
    name: str,
    arity: int,
    numpy: Callable[..., Array],
    log_density: Callable[..., Expr],
    sign: int,
    stan_template: str = "",
) -> Function:
    """Define the log tail probability `name` of `(x, *shapes)`: the lower tail if `sign` is 1, the upper if it is -1.

    `numpy` evaluates it. The derivative in `x` comes from `log_density`, and those in the shapes from finite
    differences.
    """

    def build_partials(*args: Expr) -> list[Expr]:
        shape_partials = (define_finite_difference(tail, k, _get_shape_step)(*args) for k in range(1, arity))
        return [sign * f.exp(log_density(*args) - tail(*args)), *shape_partials]

    tail: Function = Function(
        name, arity, numpy, partials=build_partials, stan_template=stan_template, is_vectorized=False, cost=70
    )
    return tail


def _compute_beta_lower_tail(x: Array, a: Array, b: Array) -> Array:
    """Return the log CDF of beta(`a`, `b`) at `x` in the far lower tail, by a continued fraction."""
    fraction = np.ones(x.shape)
    for k in range(_CONTINUED_FRACTION_DEPTH, 0, -1):
        odd_coefficient = -(a + k) * (a + b + k) * x / ((a + 2 * k) * (a + 2 * k + 1))
        fraction = 1 + k * (b - k) * x / ((a + 2 * k - 1) * (a + 2 * k)) / (1 + odd_coefficient / fraction)
    fraction = 1 - (a + b) * x / (a + 1) / fraction
    return a * np.log(x) + b * np.log1p(-x) - wrap_scipy_special("betaln")(a, b) - np.log(a * fraction)


def _compute_gamma_lower_tail(x: Array, a: Array) -> Array:
    """Return the log CDF of gamma(`a`, 1) at `x` in the far lower tail, by the confluent hypergeometric function."""
    return a * np.log(x) - x - _lgamma(a + 1) + np.log(wrap_scipy_special("hyp1f1", 1)(a + 1, x))


def _compute_gamma_upper_tail(x: Array, a: Array) -> Array:
    """Return the log complementary CDF of gamma(`a`, 1) at `x` in the far upper tail."""
    fraction = np.zeros(x.shape)
    for k in range(_CONTINUED_FRACTION_DEPTH, 0, -1):  # Legendre's continued fraction
        fraction = k * (k - a) / (x + 2 * k + 1 - a - fraction)
    return a * np.log(x) - x - _lgamma(a) - np.log(x + 1 - a - fraction)


def _build_standard_gamma_lpdf(x: Expr, a: Expr) -> Expr:
    return (a - 1) * f.log(x) - x - f.lgamma(a)


log_beta_cdf = _define_tail(
    "log_inc_beta",
    3,
    _make_log_tail(lambda x, a, b: wrap_scipy_special("betainc")(a, b, x), _compute_beta_lower_tail),
    lambda x, a, b: (a - 1) * f.log(x) + (b - 1) * f.log1m(x) - f.lbeta(a, b),
    1,
)
log_gamma_cdf = _define_tail(
    "log_gamma_tail",
    2,
    _make_log_tail(lambda x, a: wrap_scipy_special("gammainc")(a, x), _compute_gamma_lower_tail),
    _build_standard_gamma_lpdf,
    1,
    "log_gamma_tail({0}, {1}, 0)",
)
log_gamma_ccdf = _define_tail(
    "log_gamma_tail",
    2,
    _make_log_tail(lambda x, a: wrap_scipy_special("gammaincc")(a, x), _compute_gamma_upper_tail),
    _build_standard_gamma_lpdf,
    -1,
    "log_gamma_tail({0}, {1}, 1)",
)

# The absolute value with derivative 1 at zero, so that an even function of it has the correct second derivative there.
_one_sided_abs = Function("abs", 1, np.abs, partials=lambda x: (2 * f.step(x) - 1,))


def _reflect_to_lower_tail(lower: Expr, upper: Expr) -> tuple[Expr, Expr]:
    """Reflect the interval from `lower` to `upper` if its center is positive: the normal CDF is precise below zero."""
    center_distance, half_width = _one_sided_abs(lower + upper) / 2, (upper - lower) / 2
    return -half_width - center_distance, half_width - center_distance


def _compute_log_Phi_difference(lower: Array, upper: Array) -> Array:
    """Return `log(Phi(upper) - Phi(lower))`."""
    log_cdf_lower, log_cdf_upper = wrap_scipy_special("log_ndtr")(lower), wrap_scipy_special("log_ndtr")(upper)
    return log_cdf_upper + np.log(-np.expm1(log_cdf_lower - log_cdf_upper))


def _build_normal_density_ratio(x: Expr, log_prob: Expr) -> Expr:
    """Return the standard normal density at `x`, divided by `exp(log_prob)`."""
    return f.exp(-0.5 * f.square(x) - f.LOG_SQRT_TWO_PI - log_prob)


# Stan has no normal log CDF that returns a vector. These two functions need no loop, but in Stan they underflow beyond
# 37 standard deviations.
_fast_log_Phi_difference: Function = Function(
    "log_Phi_diff",
    2,
    _compute_log_Phi_difference,
    partials=lambda a, b: (
        -_build_normal_density_ratio(a, _fast_log_Phi_difference(a, b)),
        _build_normal_density_ratio(b, _fast_log_Phi_difference(a, b)),
    ),
    stan_template="log(Phi({1}) - Phi({0}))",
    cost=38,
)
fast_log_Phi: Function = Function(
    "log_Phi",
    1,
    wrap_scipy_special("log_ndtr"),
    partials=f.log_Phi.partials,
    stan_template="log(Phi({0}))",
    cost=22,
)


def fast_log_normal_interval_prob(lower: Expr, upper: Expr) -> Expr:
    """Return the standard normal log probability between `lower` and `upper`, in a form that Stan vectorizes."""
    return _fast_log_Phi_difference(*_reflect_to_lower_tail(lower, upper))


def log_skew_normal_cdf(z: Array, alpha: Array) -> Array:
    """Return the log CDF at `z` of the standard skew-normal distribution with shape `alpha`.

    The formula with Owen's T function cancels in the lower tail, where the density decays fast enough for
    Gauss-Laguerre quadrature.
    """
    z, alpha = np.broadcast_arrays(z, alpha)
    p = wrap_scipy_special("ndtr")(z) - 2 * wrap_scipy_special("owens_t")(z, alpha)
    result, is_far_tail = np.array(np.log(p)), (p < 1e-6) & np.isfinite(z)
    if is_far_tail.any():
        log_Phi, x, a = wrap_scipy_special("log_ndtr"), z[is_far_tail][:, None], alpha[is_far_tail][:, None]
        slope = a * np.exp(-((a * x) ** 2) / 2 - f.LOG_SQRT_TWO_PI - log_Phi(a * x)) - x
        nodes, weights = np.polynomial.laguerre.laggauss(24)
        points = x - nodes / slope
        log_terms = np.log(2 * weights / slope) + nodes - points**2 / 2 - f.LOG_SQRT_TWO_PI + log_Phi(a * points)
        result[is_far_tail] = np.logaddexp.reduce(log_terms, axis=1)
    return result
