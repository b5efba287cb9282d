"""The Poisson and negative binomial families, and their zero-inflated, hurdle and zero-truncated versions."""

from dataclasses import replace

from frmstan.families.combinators.truncation import make_zero_truncated_family
from frmstan.families.combinators.zero_inflation import make_hurdle_family, make_zero_inflated_family
from frmstan.families.distributions import discrete
from frmstan.families.distributions.base import multiply_on_log_scale
from frmstan.families.distributions.primitive import BoundDistribution
from frmstan.families.dpars import COUNT_MEAN, PHI, SHAPE, Dpar
from frmstan.families.family import CDF_ADDITIONS, Family
from frmstan.families.links import POSITIVE_LINKS
from frmstan.families.support import COUNTS
from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.expr import Expr, const, is_call_to
from frmstan.ir.functions.elementwise import exp, inv, log, log1p

_ONE = const(1)
_ADDITIONS_WITH_RATE = (*CDF_ADDITIONS, "rate")
_SIZE = replace(SHAPE, description="inverse overdispersion", prior="inv_gamma(0.4, 0.3)")
_INVERSE_SIZE = Dpar("sigma", "overdispersion", POSITIVE, POSITIVE_LINKS, "gamma(0.4, 0.3)")
# The likelihood is flat as phi approaches 0, where gamma(0.01, 0.01) would put half of its mass below 1e-28.
_LINEAR_DISPERSION = replace(PHI, description="extra variance, as a multiple of the mean", prior="gamma(0.4, 0.01)")
_QUADRATIC_DISPERSION = Dpar(
    "psi", "inverse coefficient of the quadratic variance term", POSITIVE, POSITIVE_LINKS, "inv_gamma(0.4, 0.3)"
)


def _make_negative_binomial(mu: Expr, shape: Expr = _ONE, rate: Expr = _ONE) -> BoundDistribution:
    """Return the negative binomial for the exposure `rate`, which multiplies both `mu` and `shape`.

    This is the distribution of a sum of `rate` independent counts.
    """
    return discrete.neg_binomial_2(multiply_on_log_scale(rate, mu), shape * rate)


def _make_linear_negative_binomial(mu: Expr, phi: Expr) -> BoundDistribution:
    """Return the negative binomial with variance `mu * (1 + phi)`. It stays accurate as `phi` goes to 0."""
    primitive = replace(
        discrete.neg_binomial_2,
        log_density_formula=lambda y, mu, shape: discrete.build_negative_binomial_lpmf(y, mu, shape, log1p(phi)),
        is_built_in=False,
    )
    return primitive(mu, exp(log(mu) - log(phi)) if is_call_to(mu, exp) else mu / phi)


poisson = Family(
    "poisson",
    (COUNT_MEAN,),
    COUNTS,
    lambda mu, rate=_ONE: discrete.poisson(multiply_on_log_scale(rate, mu)),
    optional_additions=_ADDITIONS_WITH_RATE,
)
negbinomial = Family(
    "negbinomial", (COUNT_MEAN, _SIZE), COUNTS, _make_negative_binomial, optional_additions=_ADDITIONS_WITH_RATE
)
negbinomial2 = Family(
    "negbinomial2",
    (COUNT_MEAN, _INVERSE_SIZE),
    COUNTS,
    lambda mu, sigma, rate=_ONE: _make_negative_binomial(mu, inv(sigma), rate),
    optional_additions=_ADDITIONS_WITH_RATE,
)
geometric = Family("geometric", (COUNT_MEAN,), COUNTS, _make_negative_binomial, optional_additions=_ADDITIONS_WITH_RATE)
nbinom1 = Family("nbinom1", (COUNT_MEAN, _LINEAR_DISPERSION), COUNTS, _make_linear_negative_binomial)
nbinom2 = replace(negbinomial, name="nbinom2")
nbinom12 = Family(
    "nbinom12",
    (COUNT_MEAN, _LINEAR_DISPERSION, _QUADRATIC_DISPERSION),
    COUNTS,
    lambda mu, phi, psi: _make_negative_binomial(mu, mu / (phi + mu / psi)),
)

zero_inflated_poisson = make_zero_inflated_family(poisson)
zero_inflated_negbinomial = make_zero_inflated_family(negbinomial)
hurdle_poisson = make_hurdle_family(poisson)
hurdle_negbinomial = make_hurdle_family(negbinomial)
truncated_poisson = make_zero_truncated_family(poisson)
truncated_nbinom1 = make_zero_truncated_family(nbinom1)
truncated_nbinom2 = make_zero_truncated_family(nbinom2)
