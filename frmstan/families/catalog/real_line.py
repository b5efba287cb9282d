"""Families for continuous responses on the real line."""

import math
from dataclasses import replace

import numpy as np

from frmstan.families.combinators.zero_inflation import make_zero_inflated_family
from frmstan.families.distributions import continuous
from frmstan.families.distributions.primitive import BoundDistribution, PrimitiveDistribution
from frmstan.families.dpars import ALPHA, BETA, MEAN, NU, QUANTILE, SIGMA, XI
from frmstan.families.family import CDF_ADDITIONS, Family
from frmstan.families.links import PROBABILITY_LINKS
from frmstan.families.support import REAL_NUMBERS
from frmstan.ir.expr import Array, Expr, Function, let
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import exp, log, log1m, wrap_scipy_special
from frmstan.ir.functions.piecewise import OTHERWISE, PiecewiseBranch, build_polynomial, define_piecewise
from frmstan.ir.notation import describe_call

_MEAN_WITH_PROBABILITY_LINKS = replace(MEAN, links=(*MEAN.links, *PROBABILITY_LINKS[:-2]))
_ADDITIONS_WITH_SE = (*CDF_ADDITIONS, "se")


def _make_skew_normal(mu: Expr, sigma: Expr, alpha: Expr) -> BoundDistribution:
    """Return the skew-normal distribution with mean `mu`, standard deviation `sigma` and skewness parameter `alpha`."""
    standardized_mean = math.sqrt(2 / math.pi) * alpha * f.inv_sqrt(1 + f.square(alpha))
    omega = sigma * f.inv_sqrt(1 - f.square(standardized_mean))
    distribution = continuous.skew_normal(mu - omega * standardized_mean, omega, alpha).with_mean(mu)
    return replace(distribution, notation=describe_call("skew_normal", [("mean", mu), ("sd", sigma), ("shape", alpha)]))


def _build_asym_laplace_lpdf(y: Expr, mu: Expr, sigma: Expr, p: Expr) -> Expr:
    return log(p) + log1m(p) - log(sigma) - (0.5 * f.absolute(y - mu) + (p - 0.5) * (y - mu)) / sigma


def _build_standard_asym_laplace_lcdf(z: Expr, p: Expr) -> Expr:
    """Return the log CDF at `z` of the standard asymmetric Laplace distribution whose `p` quantile is 0."""
    return f.where(f.less(z, 0), log(p) + (1 - p) * z, f.log1m_exp(log1m(p) - p * z))


def _draw_asym_laplace(rng: np.random.Generator, mu: Array, sigma: Array, p: Array) -> Array:
    """Draw asymmetric Laplace values as differences of two scaled exponential draws."""
    positive_draws, negative_draws = rng.standard_exponential((2, *mu.shape))
    return mu + sigma * (positive_draws / p - negative_draws / (1 - p))


_asym_laplace_distribution = PrimitiveDistribution(
    "asym_laplace",
    "mu, +sigma, quantile",
    _build_asym_laplace_lpdf,
    argument_labels="location, scale, quantile",
    is_built_in=False,
    sampler=_draw_asym_laplace,
    mean=lambda mu, sigma, p: mu + sigma * (1 - 2 * p) / (p * (1 - p)),
    log_cdf_formula=lambda y, mu, sigma, p: _build_standard_asym_laplace_lcdf((y - mu) / sigma, p),
    log_ccdf_formula=lambda y, mu, sigma, p: _build_standard_asym_laplace_lcdf((mu - y) / sigma, 1 - p),
    split_point_index=0,
)


def _build_gumbel_score_branches(z: Expr, xi: Expr) -> list[PiecewiseBranch]:
    """Build the branches of `log1p(xi * z) / xi`, which maps an extreme value variate `z` to a standard Gumbel one."""
    x = let("x", xi * z)
    return [
        (f.less(f.absolute(x), 0.003), z * build_polynomial(x, [60, -30, 20, -15, 12, -10]) / 60),
        (f.greater(x, -1), f.log1p(x) / xi),
        (OTHERWISE, -1000),  # exp(1000) overflows, so the log density is -inf and not NaN
    ]


_gumbel_score = define_piecewise(
    "gumbel_score",
    "z, xi",
    _build_gumbel_score_branches,
    "log1p(xi * z) / xi, by its series near xi = 0. Outside the support it gives a density of 0.",
    cost=5,
)


def _build_extreme_value_lpdf(y: Expr, mu: Expr, sigma: Expr, xi: Expr) -> Expr:
    gumbel_value = _gumbel_score((y - mu) / sigma, xi)
    return -log(sigma) - (1 + xi) * gumbel_value - exp(-gumbel_value)


def _build_extreme_value_lcdf(y: Expr, mu: Expr, sigma: Expr, xi: Expr) -> Expr:
    z = (y - mu) / sigma
    return f.where(f.greater(xi * z, -1), -exp(-_gumbel_score(z, xi)), f.where(f.greater(z, 0), 0, -math.inf))


def _build_extreme_value_lccdf(y: Expr, mu: Expr, sigma: Expr, xi: Expr) -> Expr:
    z = (y - mu) / sigma
    log_ccdf_in_support = log(f.inv_cloglog(-_gumbel_score(z, xi)))
    return f.where(f.greater(xi * z, -1), log_ccdf_in_support, f.where(f.greater(z, 0), -math.inf, 0))


def _compute_standard_extreme_value_mean(xi: Array) -> Array:
    """Return the mean of the standard generalized extreme value distribution, which is infinite for `xi >= 1`."""
    mean = np.where(np.abs(xi) < 1e-8, np.euler_gamma, np.expm1(wrap_scipy_special("gammaln")(1 - xi)) / xi)
    return np.where(xi < 1, mean, np.inf)


def _draw_extreme_value(rng: np.random.Generator, mu: Array, sigma: Array, xi: Array) -> Array:
    z = rng.gumbel(size=mu.shape)
    return mu + sigma * z * wrap_scipy_special("exprel")(xi * z)


_standard_extreme_value_mean = Function("extreme_value_mean", 1, _compute_standard_extreme_value_mean)
_extreme_value_distribution = PrimitiveDistribution(
    "gen_extreme_value",
    "mu, +sigma, xi",
    _build_extreme_value_lpdf,
    argument_labels="location, scale, shape",
    is_built_in=False,
    sampler=_draw_extreme_value,
    mean=lambda mu, sigma, xi: mu + sigma * _standard_extreme_value_mean(xi),
    log_cdf_formula=_build_extreme_value_lcdf,
    log_ccdf_formula=_build_extreme_value_lccdf,
    split_point_index=0,
)

# Stan's built-in density underflows when the exponential component is small, which would truncate the posterior.
_exgaussian_distribution = replace(continuous.exp_mod_normal, is_built_in=False)

gaussian = Family(
    "gaussian",
    (_MEAN_WITH_PROBABILITY_LINKS, SIGMA),
    REAL_NUMBERS,
    lambda mu, sigma: continuous.normal(mu, sigma),
    optional_additions=_ADDITIONS_WITH_SE,
    aliases=("normal",),
)
student = Family(
    "student",
    (_MEAN_WITH_PROBABILITY_LINKS, SIGMA, NU),
    REAL_NUMBERS,
    lambda mu, sigma, nu: continuous.student_t(nu, mu, sigma),
    optional_additions=_ADDITIONS_WITH_SE,
)
skew_normal = Family(
    "skew_normal",
    (_MEAN_WITH_PROBABILITY_LINKS, SIGMA, ALPHA),
    REAL_NUMBERS,
    _make_skew_normal,
    optional_additions=_ADDITIONS_WITH_SE,
    aliases=("skewnormal",),
)
exgaussian = Family(
    "exgaussian",
    (MEAN, SIGMA, BETA),
    REAL_NUMBERS,
    lambda mu, sigma, beta: _exgaussian_distribution(mu - beta, sigma, f.inv(beta)).with_mean(mu),
)
asym_laplace = Family(
    "asym_laplace",
    (replace(MEAN, description="quantile of the response"), SIGMA, QUANTILE),
    REAL_NUMBERS,
    lambda mu, sigma, quantile: _asym_laplace_distribution(mu, sigma, quantile),
    mean_description="(mu + sigma * (1 - 2 * quantile) / (quantile * (1 - quantile)))",
)
zero_inflated_asym_laplace = make_zero_inflated_family(asym_laplace)
gen_extreme_value = Family(
    "gen_extreme_value",
    (replace(MEAN, description="location"), SIGMA, replace(XI, response_constraint="keeping the responses in range")),
    REAL_NUMBERS,
    lambda mu, sigma, xi: _extreme_value_distribution(mu, sigma, xi),
    mean_description="mu + sigma * (gamma(1 - xi) - 1) / xi",
)
