"""Families for the number of successes in one trial or in a known number of trials."""

from frmstan.families.combinators.zero_inflation import make_zero_inflated_family
from frmstan.families.distributions import discrete
from frmstan.families.distributions.special_functions import complement_probability
from frmstan.families.dpars import PHI, make_mu_dpar
from frmstan.families.family import Family
from frmstan.families.links import PROBABILITY_LINKS
from frmstan.families.support import BINARY, COUNTS
from frmstan.ir.constraints.bounds import UNIT_INTERVAL

_SUCCESS_PROBABILITY = make_mu_dpar("probability of a success", UNIT_INTERVAL, *PROBABILITY_LINKS)

bernoulli = Family(
    "bernoulli", (_SUCCESS_PROBABILITY,), BINARY, lambda mu: discrete.bernoulli(mu), optional_additions=()
)
binomial = Family(
    "binomial",
    (_SUCCESS_PROBABILITY,),
    COUNTS,
    lambda mu, trials: discrete.binomial(trials, mu),
    required_additions=("trials",),
    mean_description="trials * mu",
)
beta_binomial = Family(
    "beta_binomial",
    (_SUCCESS_PROBABILITY, PHI),
    COUNTS,
    lambda mu, phi, trials: discrete.beta_binomial(trials, mu * phi, complement_probability(mu) * phi).with_mean(
        trials * mu
    ),
    required_additions=("trials",),
    mean_description="trials * mu",
    aliases=("betabinomial",),
)
zero_inflated_binomial = make_zero_inflated_family(binomial)
zero_inflated_beta_binomial = make_zero_inflated_family(beta_binomial)
