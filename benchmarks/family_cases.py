"""A model with simulated data for each of brms's families and response additions, for sweep.py."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sweep_case import SweepCase

_POPULATION_TERMS, _MULTILEVEL_TERMS = " ~ x + z", " ~ x + z + (1 | g)"
# The suffix 0 marks a response with added zeros, and 01 one with added zeros and ones.
_FAMILIES_BY_RESPONSE = {
    "real": "gaussian student skew_normal exgaussian asym_laplace gen_extreme_value",
    "real0": "zero_inflated_asym_laplace",
    "time": "lognormal shifted_lognormal Gamma exponential weibull frechet inverse.gaussian",
    "time0": "hurdle_gamma hurdle_lognormal",
    "time | cens(censored)": "cox",
    "time | dec(binary)": "wiener",
    "angle": "von_mises",
    "count": "poisson negbinomial negbinomial2 geometric discrete_weibull com_poisson",
    "count0": "zero_inflated_poisson zero_inflated_negbinomial hurdle_poisson hurdle_negbinomial",
    "binary": "bernoulli",
    "successes | trials(n)": "binomial beta_binomial",
    "successes0 | trials(n)": "zero_inflated_binomial zero_inflated_beta_binomial",
    "proportion": "Beta",
    "proportion0": "zero_inflated_beta",
    "proportion01": "zero_one_inflated_beta xbeta",
    "rating": "cumulative sratio cratio acat",
    "rating0": "hurdle_cumulative",
    "choice": "categorical",
    "cbind(n1, n2, n3) | trials(n)": "multinomial dirichlet_multinomial",
    "cbind(p1, p2, p3)": "dirichlet dirichlet2 logistic_normal",
}

# The formula and the family of each case.
_MODELS = {
    family: (response + _POPULATION_TERMS, family)
    for response, families in _FAMILIES_BY_RESPONSE.items()
    for family in families.split()
}
_MODELS |= {
    "inverse.gaussian": ("time" + _POPULATION_TERMS, "inverse.gaussian(link = 'log')"),
    "cumulative_probit": ("rating" + _POPULATION_TERMS, "cumulative(link = 'probit')"),
    "sratio_cs": ("rating ~ z + cs(x)", "sratio"),
    "weights": ("real | weights(w)" + _POPULATION_TERMS, "gaussian"),
    "se": ("real | se(w, sigma = TRUE)" + _POPULATION_TERMS, "gaussian"),
    "rate": ("count | rate(w)" + _POPULATION_TERMS, "negbinomial"),
    "truncated_gaussian": ("time | trunc(lb = 0.3)" + _POPULATION_TERMS, "gaussian"),
    "truncated_poisson": ("count1 | trunc(lb = 1)" + _POPULATION_TERMS, "poisson"),
    "censored_gaussian": ("real | cens(censored)" + _POPULATION_TERMS, "gaussian"),
    "censored_weibull": ("time | cens(censored)" + _POPULATION_TERMS, "weibull"),
    "cumulative_groups": ("rating" + _MULTILEVEL_TERMS, "cumulative"),
    "categorical_groups": ("choice" + _MULTILEVEL_TERMS, "categorical"),
    "censored_groups": ("time | cens(censored)" + _MULTILEVEL_TERMS, "lognormal"),
    "zero_inflated_groups": ("count0" + _MULTILEVEL_TERMS, "zero_inflated_negbinomial"),
    "wiener_groups": ("time | dec(binary)" + _MULTILEVEL_TERMS, "wiener"),
}


def simulate_data(row_count):
    """Return `row_count` rows with a response of every kind. The predictors are continuous, so no rows aggregate."""
    rng = np.random.default_rng(row_count)
    (x, z), g = rng.standard_normal((2, row_count)), np.arange(row_count) % max(row_count // 25, 10)
    eta = 0.5 * x - 0.25 * z + 0.4 * rng.standard_normal(g.max() + 1)[g]
    proportion = rng.beta(8 * expit(eta), 8 * expit(-eta))
    simplex = softmax(np.outer(eta, [0, 1, -0.5]) + 0.5 * rng.standard_normal((row_count, 3)), axis=1)
    columns = {
        "real": 1 + eta + 0.6 * rng.standard_normal(row_count) + rng.exponential(0.7, row_count),
        "time": 0.3 + np.exp(0.4 * (eta + rng.standard_normal(row_count))),
        "count": rng.poisson(np.exp(1.2 + eta) * rng.gamma(6, 1 / 6, row_count)),
        "successes": rng.binomial(12, proportion),
        "proportion": proportion,
        "rating": 1 + np.searchsorted([-1.5, -0.5, 0.5, 1.5], 2 * eta + rng.logistic(size=row_count)),
    }
    is_nonzero = rng.random(row_count) < 0.75
    columns |= {f"{name}0": values * is_nonzero for name, values in columns.items()}
    columns |= {f"p{k + 1}": simplex[:, k] for k in range(3)}
    columns |= {f"n{k + 1}": counts for k, counts in enumerate(rng.multinomial(12, simplex).T)}
    data = pd.DataFrame(columns).assign(
        x=x,
        z=z,
        g=g,
        n=12,
        w=rng.uniform(0.3, 1.2, row_count),
        censored=1 - is_nonzero,
        count1=np.maximum(columns["count"], 1),
        proportion01=np.clip(1.4 * proportion - 0.2, 0, 1),
        binary=rng.binomial(1, expit(2 * eta)),
        angle=rng.vonmises(2 * np.arctan(eta / 2), 4),
        choice=np.array(list("abc"))[rng.multinomial(1, simplex).argmax(axis=1)],
    )
    return data, {}


CASES = {name: SweepCase(simulate_data, (200, 5000), *model) for name, model in _MODELS.items()}
