"""Stan's continuous distributions, which are used as priors and to define families."""

import math

import numpy as np

from frmstan.families.distributions.log_tails import log_beta_cdf, log_gamma_ccdf, log_gamma_cdf, log_skew_normal_cdf
from frmstan.families.distributions.primitive import PrimitiveDistribution, is_predicted
from frmstan.families.distributions.special_functions import (
    complement_probability,
    exact_log_Phi,
    log_gamma_constant,
    log_normal_interval_prob,
    log_rising_ratio,
    log_tilted_Phi,
)
from frmstan.ir.constraints.bounds import POSITIVE, UNIT_INTERVAL, Bounds
from frmstan.ir.derivatives import define_finite_difference
from frmstan.ir.expr import Array, Expr, Function, const, is_call_to, multiply
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI, exp, lgamma, log, square


def _get_positive_support(*_: Expr) -> Bounds:
    return POSITIVE


def _build_normal_lpdf(y: Expr, mu: Expr, sigma: Expr) -> Expr:
    return -0.5 * square(y - mu) * f.inv_square(sigma) - log(sigma) - LOG_SQRT_TWO_PI


def _build_student_t_lpdf(y: Expr, nu: Expr, mu: Expr, sigma: Expr) -> Expr:
    kernel = f.log1p(square(y - mu) * (f.inv_square(sigma) / nu))
    return -(nu + 1) / 2 * kernel - log(sigma) + log_rising_ratio(nu / 2, 0.5) - LOG_SQRT_TWO_PI


def _build_gamma_lpdf(y: Expr, shape: Expr, rate: Expr) -> Expr:
    """Return the gamma log density of `y`, in a form that is stable at large `shape` if `rate` is `shape / mean`."""
    if is_call_to(rate, multiply) and rate.args[0] is shape:  # parameterized by the mean
        return log_gamma_constant(shape) - shape * f.expm1_minus_x(log(y) - log(f.inv(rate.args[1]))) - log(y)
    return shape * log(rate) - lgamma(shape) + (shape - 1) * log(y) - rate * y


def _build_inv_gamma_lpdf(y: Expr, shape: Expr, scale: Expr) -> Expr:
    return shape * log(scale) - lgamma(shape) - (shape + 1) * log(y) - scale / y


def _build_beta_lpdf(y: Expr, a: Expr, b: Expr) -> Expr:
    return (a - 1) * log(y) + (b - 1) * f.log1m(y) - f.lbeta(a, b)


def _build_beta_proportion_lpdf(y: Expr, mu: Expr, precision: Expr) -> Expr:
    a, b = mu * precision, complement_probability(mu) * precision
    return (a - 1) * log(y) + (b - 1) * f.log1m(y) + lgamma(precision) - lgamma(a) - lgamma(b)


def _build_logistic_lpdf(y: Expr, mu: Expr, sigma: Expr) -> Expr:
    z = (y - mu) / sigma
    return -z - 2 * f.log1p_exp(-z) - log(sigma)


def _build_weibull_lpdf(y: Expr, shape: Expr, scale: Expr) -> Expr:
    z = shape * (log(y) - log(scale))
    return log(shape) - log(y) + z - exp(z)


def _build_frechet_lpdf(y: Expr, shape: Expr, scale: Expr) -> Expr:
    z = shape * (log(scale) - log(y))
    return log(shape) - log(y) + z - exp(z)


def _build_exp_mod_normal_lpdf(y: Expr, mu: Expr, sigma: Expr, rate: Expr) -> Expr:
    return log(rate) + _build_exp_mod_normal_tail_term(y, mu, sigma, rate)


def _build_normal_interval_log_prob(lower: Expr, upper: Expr, mu: Expr, sigma: Expr) -> Expr:
    return log_normal_interval_prob((lower - mu) / sigma, (upper - mu) / sigma)


def _build_truncated_normal_mean(log_prob: Expr, lower: Expr, upper: Expr, mu: Expr, sigma: Expr) -> Expr:
    """Return the mean between `lower` and `upper`, an interval with log probability `log_prob`."""
    lower_term, upper_term = (exp(_build_normal_lpdf(bound, mu, sigma) - log_prob) for bound in (lower, upper))
    return mu + square(sigma) * (lower_term - upper_term)


def _build_truncated_student_t_mean(log_prob: Expr, lower: Expr, upper: Expr, nu: Expr, mu: Expr, sigma: Expr) -> Expr:
    """Return the mean between `lower` and `upper`, an interval with log probability `log_prob`."""
    constant = 0.5 * log(nu) - f.lbeta(nu / 2, 0.5) - log_prob
    lower_term, upper_term = (
        exp(constant - (nu - 1) / 2 * f.log1p(square((bound - mu) / sigma) / nu)) for bound in (lower, upper)
    )
    return mu + sigma * (lower_term - upper_term) / (nu - 1)


# For the next four distributions, y times the density is proportional to a density with a closed-form CDF, so the
# truncated mean is the mean times a ratio of interval probabilities. `log_prob` is the log of the denominator.
def _build_truncated_lognormal_mean(log_prob: Expr, lower: Expr, upper: Expr, mu: Expr, sigma: Expr) -> Expr:
    return exp(mu + square(sigma) / 2 + lognormal(mu + square(sigma), sigma).log_interval_prob(lower, upper) - log_prob)


def _build_truncated_gamma_mean(log_prob: Expr, lower: Expr, upper: Expr, shape: Expr, rate: Expr) -> Expr:
    return shape / rate * exp(gamma(shape + 1, rate).log_interval_prob(lower, upper) - log_prob)


def _build_truncated_weibull_mean(log_prob: Expr, lower: Expr, upper: Expr, shape: Expr, scale: Expr) -> Expr:
    gamma_bounds = (f.power(bound / scale, shape) for bound in (lower, upper))
    return scale * exp(lgamma(1 + 1 / shape) + gamma(1 + 1 / shape, 1).log_interval_prob(*gamma_bounds) - log_prob)


def _build_truncated_beta_mean(log_prob: Expr, lower: Expr, upper: Expr, a: Expr, b: Expr) -> Expr:
    return a / (a + b) * exp(beta(a + 1, b).log_interval_prob(lower, upper) - log_prob)


def _build_exp_mod_normal_tail_term(y: Expr, mu: Expr, sigma: Expr, rate: Expr) -> Expr:
    """Return the log probability that the normal component is at most `y` while the sum exceeds `y`."""
    return log_tilted_Phi((y - mu) / sigma, rate * sigma)


def _draw_skew_normal(rng: np.random.Generator, xi: Array, omega: Array, alpha: Array) -> Array:
    z_folded, z_symmetric = rng.standard_normal((2, *xi.shape))
    return xi + omega * (alpha * np.abs(z_folded) + z_symmetric) / np.hypot(1, alpha)


def _build_t_lcdf_partials(z: Expr, nu: Expr) -> tuple[Expr, Expr]:
    """Return the partial derivatives of the standard Student-t log CDF with respect to `z` and `nu`."""
    z_partial = exp(_build_student_t_lpdf(z, nu, const(0), const(1)) - _standard_t_lcdf(z, nu))
    return z_partial, define_finite_difference(_standard_t_lcdf, 1)(z, nu)


def _build_skew_normal_lcdf_partials(z: Expr, alpha: Expr) -> tuple[Expr, Expr]:
    """Return the partial derivatives of the standard skew-normal log CDF with respect to `z` and `alpha`."""
    log_cdf, one_plus_alpha_squared = _standard_skew_normal_lcdf(z, alpha), 1 + square(alpha)
    z_partial = 2 * exp(f.log_Phi(alpha * z) - 0.5 * square(z) - LOG_SQRT_TWO_PI - log_cdf)
    return z_partial, -exp(-0.5 * square(z) * one_plus_alpha_squared - log_cdf) / (math.pi * one_plus_alpha_squared)


_standard_t_lcdf: Function = Function(
    "log_student_t_cdf",
    2,
    lambda z, nu: np.where(
        z > 0, np.log1p(-f.wrap_scipy_special("stdtr")(nu, -z)), np.log(f.wrap_scipy_special("stdtr")(nu, z))
    ),
    partials=_build_t_lcdf_partials,
    stan_template="student_t_lcdf({0} | {1}, 0, 1)",
    is_summed=True,
    cost=20,
)
_standard_skew_normal_lcdf: Function = Function(
    "log_skew_Phi",
    2,
    log_skew_normal_cdf,
    partials=_build_skew_normal_lcdf_partials,
    dependencies=(exact_log_Phi,),
    is_vectorized=False,
    cost=20,
)

normal: PrimitiveDistribution = PrimitiveDistribution(
    "normal",
    "mu, +sigma",
    _build_normal_lpdf,
    lambda stats, mu, sigma: stats.norm(mu, sigma),
    argument_labels="mean, sd",
    sampler=lambda rng, mu, sigma: mu + sigma * rng.standard_normal(mu.shape),
    mean=lambda mu, sigma: mu,
    log_cdf_formula=lambda y, mu, sigma: f.log_Phi((y - mu) / sigma),
    log_ccdf_formula=lambda y, mu, sigma: f.log_Phi((mu - y) / sigma),
    log_interval_prob=_build_normal_interval_log_prob,
    truncated_mean=_build_truncated_normal_mean,
    center_index=0,
)
std_normal = PrimitiveDistribution(
    "std_normal", "", lambda y: _build_normal_lpdf(y, const(0), const(1)), lambda stats: stats.norm()
)
student_t = PrimitiveDistribution(
    "student_t",
    "+nu, mu, +sigma",
    _build_student_t_lpdf,
    lambda stats, nu, mu, sigma: stats.t(nu, mu, sigma),
    argument_labels="df, location, scale",
    mean=lambda nu, mu, sigma: mu,
    sampler=lambda rng, nu, mu, sigma: mu + sigma * rng.standard_t(nu),
    log_cdf_formula=lambda y, nu, mu, sigma: _standard_t_lcdf((y - mu) / sigma, nu),
    log_ccdf_formula=lambda y, nu, mu, sigma: _standard_t_lcdf((mu - y) / sigma, nu),
    truncated_mean=_build_truncated_student_t_mean,
    is_built_in_accurate=lambda nu, mu, sigma: not is_predicted(nu),  # cancellation for nu above 1e8
    center_index=1,
)
cauchy = PrimitiveDistribution(
    "cauchy",
    "mu, +sigma",
    lambda y, mu, sigma: -f.log1p(square((y - mu) / sigma)) - log(math.pi * sigma),
    lambda stats, mu, sigma: stats.cauchy(mu, sigma),
    argument_labels="location, scale",
    sampler=lambda rng, mu, sigma: mu + sigma * rng.standard_cauchy(mu.shape),
    center_index=0,
)
double_exponential = PrimitiveDistribution(
    "double_exponential",
    "mu, +sigma",
    lambda y, mu, sigma: -f.absolute(y - mu) / sigma - log(2 * sigma),
    lambda stats, mu, sigma: stats.laplace(mu, sigma),
    argument_labels="location, scale",
    center_index=0,
)
logistic = PrimitiveDistribution(
    "logistic",
    "mu, +sigma",
    _build_logistic_lpdf,
    lambda stats, mu, sigma: stats.logistic(mu, sigma),
    argument_labels="location, scale",
    sampler=lambda rng, mu, sigma: rng.logistic(mu, sigma),
    center_index=0,
)
gumbel = PrimitiveDistribution(
    "gumbel",
    "mu, +beta",
    lambda y, mu, beta: (mu - y) / beta - exp((mu - y) / beta) - log(beta),
    lambda stats, mu, beta: stats.gumbel_r(mu, beta),
    argument_labels="location, scale",
)
skew_normal = PrimitiveDistribution(
    "skew_normal",
    "xi, +omega, alpha",
    lambda y, xi, omega, alpha: _build_normal_lpdf(y, xi, omega) + f.log_Phi(alpha * (y - xi) / omega) + math.log(2),
    lambda stats, xi, omega, alpha: stats.skewnorm(alpha, xi, omega),
    argument_labels="location, scale, shape",
    sampler=_draw_skew_normal,
    mean=lambda xi, omega, alpha: xi + omega * alpha * f.sqrt(2 / math.pi / (1 + square(alpha))),
    log_ccdf_formula=lambda y, xi, omega, alpha: _standard_skew_normal_lcdf((xi - y) / omega, -alpha),
    log_cdf_formula=lambda y, xi, omega, alpha: _standard_skew_normal_lcdf((y - xi) / omega, alpha),
    split_point_index=0,
)
exp_mod_normal = PrimitiveDistribution(
    "exp_mod_normal",
    "mu, +sigma, +lambda",
    _build_exp_mod_normal_lpdf,
    lambda stats, mu, sigma, rate: stats.exponnorm(1 / (sigma * rate), mu, sigma),
    argument_labels="normal mean, normal sd, exponential rate",
    sampler=lambda rng, mu, sigma, rate: rng.normal(mu, sigma) + rng.standard_exponential(mu.shape) / rate,
    mean=lambda mu, sigma, rate: mu + 1 / rate,
    log_cdf_formula=lambda y, *args: f.log_diff_exp(
        exact_log_Phi((y - args[0]) / args[1]), _build_exp_mod_normal_tail_term(y, *args)
    ),
    log_ccdf_formula=lambda y, *args: f.log_sum_exp(
        exact_log_Phi((args[0] - y) / args[1]), _build_exp_mod_normal_tail_term(y, *args)
    ),
    split_point_index=0,
)
lognormal: PrimitiveDistribution = PrimitiveDistribution(
    "lognormal",
    "mu, +sigma",
    lambda y, mu, sigma: _build_normal_lpdf(log(y), mu, sigma) - log(y),
    lambda stats, mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    argument_labels="mean of log, sd of log",
    mean=lambda mu, sigma: exp(mu + square(sigma) / 2),
    sampler=lambda rng, mu, sigma: np.exp(mu + sigma * rng.standard_normal(mu.shape)),
    log_cdf_formula=lambda y, mu, sigma: normal(mu, sigma).log_cdf(log(y)),
    log_ccdf_formula=lambda y, mu, sigma: normal(mu, sigma).log_ccdf(log(y)),
    log_interval_prob=lambda lower, upper, mu, sigma: _build_normal_interval_log_prob(
        log(lower), log(upper), mu, sigma
    ),
    truncated_mean=_build_truncated_lognormal_mean,
    support=_get_positive_support,
)
exponential = PrimitiveDistribution(
    "exponential",
    "+beta",
    lambda y, rate: log(rate) - rate * y,
    lambda stats, rate: stats.expon(scale=1 / rate),
    argument_labels="rate",
    sampler=lambda rng, rate: rng.standard_exponential(rate.shape) / rate,
    mean=f.inv,
    log_ccdf_formula=lambda y, rate: -rate * y,
    truncated_mean=lambda log_prob, lower, upper, rate: _build_truncated_gamma_mean(
        log_prob, lower, upper, const(1), rate
    ),
    support=_get_positive_support,
)
gamma: PrimitiveDistribution = PrimitiveDistribution(
    "gamma",
    "+alpha, +beta",
    _build_gamma_lpdf,
    lambda stats, shape, rate: stats.gamma(shape, scale=1 / rate),
    argument_labels="shape, rate",
    mean=lambda shape, rate: shape / rate,
    sampler=lambda rng, shape, rate: rng.standard_gamma(shape) / rate,
    log_cdf_formula=lambda y, shape, rate: log_gamma_cdf(y * rate, shape),
    log_ccdf_formula=lambda y, shape, rate: log_gamma_ccdf(y * rate, shape),
    is_built_in_accurate=lambda shape, rate: not is_predicted(shape),  # cancellation for a shape above 1e8
    truncated_mean=_build_truncated_gamma_mean,
    support=_get_positive_support,
)
inv_gamma = PrimitiveDistribution(
    "inv_gamma",
    "+alpha, +beta",
    _build_inv_gamma_lpdf,
    lambda stats, shape, scale: stats.invgamma(shape, scale=scale),
    argument_labels="shape, scale",
    sampler=lambda rng, shape, scale: scale / rng.standard_gamma(shape),
    support=_get_positive_support,
)
chi_square = PrimitiveDistribution(
    "chi_square",
    "+nu",
    lambda y, nu: _build_gamma_lpdf(y, nu / 2, const(0.5)),
    lambda stats, nu: stats.chi2(nu),
    argument_labels="df",
    support=_get_positive_support,
)
inv_chi_square = PrimitiveDistribution(
    "inv_chi_square",
    "+nu",
    lambda y, nu: _build_inv_gamma_lpdf(y, nu / 2, const(0.5)),
    lambda stats, nu: stats.invgamma(nu / 2, scale=0.5),
    argument_labels="df",
    support=_get_positive_support,
)
scaled_inv_chi_square = PrimitiveDistribution(
    "scaled_inv_chi_square",
    "+nu, +s",
    lambda y, nu, s: _build_inv_gamma_lpdf(y, nu / 2, nu * square(s) / 2),
    lambda stats, nu, s: stats.invgamma(nu / 2, scale=nu * s**2 / 2),
    argument_labels="df, scale",
    support=_get_positive_support,
)
weibull = PrimitiveDistribution(
    "weibull",
    "+alpha, +sigma",
    _build_weibull_lpdf,
    lambda stats, shape, scale: stats.weibull_min(shape, scale=scale),
    argument_labels="shape, scale",
    sampler=lambda rng, shape, scale: scale * rng.weibull(shape),
    mean=lambda shape, scale: scale * f.tgamma(1 + 1 / shape),
    log_ccdf_formula=lambda y, shape, scale: -exp(shape * (log(y) - log(scale))),
    log_hazard_formula=lambda y, shape, scale: log(shape) - log(scale) + (shape - 1) * (log(y) - log(scale)),
    truncated_mean=_build_truncated_weibull_mean,
    support=_get_positive_support,
)
frechet = PrimitiveDistribution(
    "frechet",
    "+alpha, +sigma",
    _build_frechet_lpdf,
    lambda stats, shape, scale: stats.invweibull(shape, scale=scale),
    argument_labels="shape, scale",
    sampler=lambda rng, shape, scale: scale / rng.weibull(shape),
    mean=lambda shape, scale: scale * f.tgamma(1 - 1 / shape),
    log_cdf_formula=lambda y, shape, scale: -exp(shape * (log(scale) - log(y))),
    truncated_mean=lambda log_prob, lower, upper, shape, scale: _build_truncated_weibull_mean(
        log_prob, upper, lower, -shape, scale
    ),
    support=_get_positive_support,
)
rayleigh = PrimitiveDistribution(
    "rayleigh",
    "+sigma",
    lambda y, sigma: log(y) - 2 * log(sigma) - 0.5 * square(y / sigma),
    lambda stats, sigma: stats.rayleigh(scale=sigma),
    argument_labels="scale",
    support=_get_positive_support,
)
pareto = PrimitiveDistribution(
    "pareto",
    "+y_min, +alpha",
    lambda y, y_min, shape: log(shape) + shape * log(y_min) - (shape + 1) * log(y),
    lambda stats, y_min, shape: stats.pareto(shape, scale=y_min),
    argument_labels="minimum, shape",
    support=lambda y_min, shape: Bounds(y_min),
)
beta: PrimitiveDistribution = PrimitiveDistribution(
    "beta",
    "+alpha, +beta",
    _build_beta_lpdf,
    lambda stats, a, b: stats.beta(a, b),
    argument_labels="shape1, shape2",
    sampler=lambda rng, a, b: rng.beta(a, b),
    mean=lambda a, b: a / (a + b),
    log_cdf_formula=log_beta_cdf,
    log_ccdf_formula=lambda y, a, b: log_beta_cdf(1 - y, b, a),
    truncated_mean=_build_truncated_beta_mean,
    support=lambda a, b: UNIT_INTERVAL,
)
beta_proportion = PrimitiveDistribution(
    "beta_proportion",
    "+mu, +kappa",
    _build_beta_proportion_lpdf,
    lambda stats, mu, precision: stats.beta(mu * precision, (1 - mu) * precision),
    argument_labels="mean, precision",
    parameterization="shapes mean * precision and (1 - mean) * precision",
    mean=lambda mu, precision: mu,
    sampler=lambda rng, mu, precision: rng.beta(mu * precision, (1 - mu) * precision),
    log_cdf_formula=lambda y, mu, precision: beta(mu * precision, complement_probability(mu) * precision).log_cdf(y),
    log_ccdf_formula=lambda y, mu, precision: beta(mu * precision, complement_probability(mu) * precision).log_ccdf(y),
    truncated_mean=lambda log_prob, lower, upper, mu, phi: _build_truncated_beta_mean(
        log_prob, lower, upper, mu * phi, (1 - mu) * phi
    ),
    support=lambda mu, precision: UNIT_INTERVAL,
    # A large precision amplifies the rounding error of 1 - mu.
    is_built_in_accurate=lambda mu, precision: not is_predicted(precision),
)
uniform = PrimitiveDistribution(
    "uniform",
    "alpha, beta",
    lambda y, lower, upper: f.where(
        f.logical_and(f.greater_equal(y, lower), f.less_equal(y, upper)), -log(upper - lower), -math.inf
    ),
    lambda stats, lower, upper: stats.uniform(lower, upper - lower),
    argument_labels="min, max",
    sampler=lambda rng, lower, upper: rng.uniform(lower, upper),
    support=Bounds,
)

CONTINUOUS_DISTRIBUTIONS = {
    primitive.name: primitive for primitive in list(globals().values()) if isinstance(primitive, PrimitiveDistribution)
}
