"""One set of parameters for each family, with its log density from SciPy or from the family's definition."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import exp, gamma, log, pi, sqrt

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import frmstan as fs

ETA = 0.6  # the intercept, on the default link's scale
MEAN, PROBABILITY = exp(ETA), special.expit(ETA)
TRIAL_COUNT = 12


@dataclass(frozen=True)
class Example:
    """A family's reference log density at the intercept `ETA` and the auxiliary parameters `dpars`."""

    log_density: Callable
    grid_range: tuple[float, float] | None = None  # has all but a negligible probability; None for counts
    dpars: dict = field(default_factory=dict)
    point_masses: tuple[float, ...] = ()  # of a continuous family
    min_count: int = 0


def make_zero_inflated_example(base, dpar_name="zi", probability=0.3):
    def log_density(y):
        base_term = log(1 - probability) + base.log_density(np.where(y == 0, 0.5, y) if base.grid_range else y)
        return np.where(
            y == 0, log(probability) if base.grid_range else np.logaddexp(log(probability), base_term), base_term
        )

    return Example(
        log_density, base.grid_range, {**base.dpars, dpar_name: probability}, (0,) if base.grid_range else ()
    )


def make_zero_truncated_example(base):
    def log_density(y):
        return np.where(y > 0, base.log_density(y) - np.log1p(-np.exp(base.log_density(np.zeros(1)))), -np.inf)

    return Example(log_density, dpars=base.dpars, min_count=1)


def make_discrete_example(distribution, **dpars):
    return Example(distribution.logpmf, dpars=dpars)


def make_continuous_example(distribution, grid_range, **dpars):
    return Example(distribution.logpdf, grid_range, dpars)


def make_negative_binomial(size):
    return stats.nbinom(size, size / (size + MEAN))


def make_com_poisson_log_pmf(rate, nu):
    k = np.arange(500)
    log_normalizer = special.logsumexp(k * log(rate) - nu * special.gammaln(k + 1))
    return lambda y: y * log(rate) - nu * special.gammaln(y + 1) - log_normalizer


def make_com_poisson_log_pmf_from_mean(mean, nu):
    k = np.arange(500)
    rate = optimize.brentq(lambda rate: k @ np.exp(make_com_poisson_log_pmf(rate, nu)(k)) - mean, 0.01, 20, xtol=1e-14)
    return make_com_poisson_log_pmf(rate, nu)


def compute_genpois_log_pmf(y, phi=1.8):
    a, slope = MEAN / sqrt(phi), 1 - 1 / sqrt(phi)
    return log(a) + (y - 1) * np.log(a + slope * y) - a - slope * y - special.gammaln(y + 1)


def compute_bell_log_pmf(y):
    row, log_bell_numbers = [1], [0.0]
    for _ in range(int(y.max())):  # Bell's triangle
        row = list(np.cumsum(np.array([row[-1], *row], dtype=object)))
        log_bell_numbers.append(log(row[0]))
    w = special.lambertw(MEAN).real
    return y * log(w) + 1 - exp(w) + np.array(log_bell_numbers)[y.astype(int)] - special.gammaln(y + 1)


def compute_tweedie_log_density(y, phi=0.9, power=1.25):
    rate, n = MEAN ** (2 - power) / (phi * (2 - power)), np.arange(1, 80)[:, None]
    gamma_sums = stats.gamma(n * (2 - power) / (power - 1), scale=phi * (power - 1) * MEAN ** (power - 1))
    return np.where(y == 0, -rate, special.logsumexp(stats.poisson.logpmf(n, rate) + gamma_sums.logpdf(y), axis=0))


def make_zero_one_inflated_log_density(zero_probability, one_probability, phi=7):
    interior = stats.beta(PROBABILITY * phi, (1 - PROBABILITY) * phi)
    return lambda y: np.where(
        y == 0,
        log(zero_probability),
        np.where(y == 1, log(one_probability), log(1 - zero_probability - one_probability) + interior.logpdf(y)),
    )


def compute_extended_beta_log_density(y):
    latent = stats.beta(PROBABILITY * 3, (1 - PROBABILITY) * 3, -0.2, 1.4)
    return np.where(y == 0, latent.logcdf(0), np.where(y == 1, latent.logsf(1), latent.logpdf(y)))


def compute_wiener_log_density(y, is_upper, drift=ETA, separation=1.5, non_decision_time=0.2, bias=0.4):
    """Compute the first-passage log density at `y` by the method of images, with far more terms than necessary."""
    t, k = np.maximum(y - non_decision_time, 1e-9), np.arange(-30, 31)[:, None]
    start, drift = ((1 - bias) * separation, -drift) if is_upper else (bias * separation, drift)
    distances = start + 2 * k * separation
    series = (distances * np.exp(-(distances**2) / (2 * t))).sum(axis=0) / np.sqrt(2 * pi * t**3)
    return np.log(series) - drift * start - drift**2 * t / 2


_SKEW_NORMAL_MEAN = 3 / sqrt(10) * sqrt(2 / pi)
_SKEW_NORMAL_SCALE = 1.3 / sqrt(1 - _SKEW_NORMAL_MEAN**2)
_REAL_RANGE, _POSITIVE_RANGE = (-40, 40), (0, 80)

NUMERIC_EXAMPLES = {
    "gaussian": make_continuous_example(stats.norm(ETA, 1.3), _REAL_RANGE, sigma=1.3),
    "student": make_continuous_example(stats.t(7, ETA, 1.3), _REAL_RANGE, sigma=1.3, nu=7),
    "skew_normal": make_continuous_example(
        stats.skewnorm(3, ETA - _SKEW_NORMAL_SCALE * _SKEW_NORMAL_MEAN, _SKEW_NORMAL_SCALE),
        (-8, 12),
        sigma=1.3,
        alpha=3,
    ),
    "exgaussian": make_continuous_example(stats.exponnorm(2 / 1.3, ETA - 2, 1.3), _REAL_RANGE, sigma=1.3, beta=2),
    "asym_laplace": make_continuous_example(
        stats.laplace_asymmetric(sqrt(0.3 / 0.7), ETA, 0.5 / sqrt(0.21)), _REAL_RANGE, sigma=0.5, quantile=0.3
    ),
    "gen_extreme_value": make_continuous_example(
        stats.genextreme(-0.1, ETA, 1.3), (-4, 76), sigma=1.3, xi=0.1, tmp_xi=0
    ),
    "lognormal": make_continuous_example(stats.lognorm(0.5, scale=MEAN), _POSITIVE_RANGE, sigma=0.5),
    "shifted_lognormal": make_continuous_example(stats.lognorm(0.5, 0.2, MEAN), (0.2, 60.2), sigma=0.5, ndt=0.2),
    "Gamma": make_continuous_example(stats.gamma(3, scale=MEAN / 3), _POSITIVE_RANGE, shape=3),
    "exponential": make_continuous_example(stats.expon(scale=MEAN), _POSITIVE_RANGE),
    "weibull": make_continuous_example(stats.weibull_min(2.5, scale=MEAN / gamma(1.4)), (0, 10), shape=2.5),
    "frechet": make_continuous_example(stats.invweibull(5, scale=MEAN / gamma(0.8)), (0.4, 80.4), nu=5),
    "inverse.gaussian": make_continuous_example(stats.invgauss(ETA**-0.5 / 3, scale=3), _POSITIVE_RANGE, shape=3),
    "von_mises": make_continuous_example(stats.vonmises(2.5, 2 * np.arctan(ETA)), (-pi, pi), kappa=2.5),
    "Beta": make_continuous_example(stats.beta(PROBABILITY * 7, (1 - PROBABILITY) * 7), (0, 1), phi=7),
    "zero_one_inflated_beta": Example(
        make_zero_one_inflated_log_density(0.21, 0.09), (0, 1), {"phi": 7, "zoi": 0.3, "coi": 0.3}, (0, 1)
    ),
    "xbeta": Example(compute_extended_beta_log_density, (0, 1), {"phi": 3, "kappa": 0.2}, (0, 1)),
    "ordbeta": Example(
        make_zero_one_inflated_log_density(special.expit(-1 - ETA), special.expit(ETA - 2)),
        (0, 1),
        {"phi": 7, "cutpoints[1]": -1, "cutpoints[2]": 2},
        (0, 1),
    ),
    "tweedie": Example(compute_tweedie_log_density, (0, 30), {"phi": 0.9, "power": 1.25}, (0,)),
    "bernoulli": make_discrete_example(stats.bernoulli(PROBABILITY)),
    "binomial": make_discrete_example(stats.binom(TRIAL_COUNT, PROBABILITY)),
    "beta_binomial": make_discrete_example(stats.betabinom(TRIAL_COUNT, PROBABILITY * 2, (1 - PROBABILITY) * 2), phi=2),
    "poisson": make_discrete_example(stats.poisson(MEAN)),
    "negbinomial": make_discrete_example(make_negative_binomial(2.5), shape=2.5),
    "negbinomial2": make_discrete_example(make_negative_binomial(2.5), sigma=0.4),
    "geometric": make_discrete_example(stats.geom(1 / (1 + MEAN), loc=-1)),
    "nbinom1": make_discrete_example(make_negative_binomial(MEAN / 0.8), phi=0.8),
    "nbinom2": make_discrete_example(make_negative_binomial(2.5), shape=2.5),
    "nbinom12": make_discrete_example(make_negative_binomial(MEAN / (0.8 + MEAN / 3)), phi=0.8, psi=3),
    "discrete_weibull": Example(
        lambda y: np.log(PROBABILITY**y**1.2 - PROBABILITY ** (y + 1) ** 1.2), dpars={"shape": 1.2}
    ),
    "com_poisson": Example(make_com_poisson_log_pmf(MEAN, 0.7), dpars={"shape": 0.7}),
    "compois": Example(make_com_poisson_log_pmf_from_mean(MEAN, 0.5), dpars={"phi": 2}),
    "genpois": Example(compute_genpois_log_pmf, dpars={"phi": 1.8}),
    "bell": Example(compute_bell_log_pmf),
}
NUMERIC_EXAMPLES |= {
    f"truncated_{name}": make_zero_truncated_example(NUMERIC_EXAMPLES[name])
    for name in ("poisson", "nbinom1", "nbinom2", "genpois", "compois")
}
NUMERIC_EXAMPLES |= {
    f"zero_inflated_{name.lower()}": make_zero_inflated_example(NUMERIC_EXAMPLES[name])
    for name in ("poisson", "negbinomial", "binomial", "beta_binomial", "Beta", "asym_laplace", "bell", "nbinom1")
}
NUMERIC_EXAMPLES |= {
    f"hurdle_{name}": make_zero_inflated_example(make_zero_truncated_example(NUMERIC_EXAMPLES[name]), "hu")
    for name in ("poisson", "negbinomial")
}
NUMERIC_EXAMPLES |= {
    f"hurdle_{name.lower()}": make_zero_inflated_example(NUMERIC_EXAMPLES[name], "hu")
    for name in ("Gamma", "lognormal", "weibull")
}
NUMERIC_EXAMPLES["zero_inflated_truncated_nbinom2"] = make_zero_inflated_example(NUMERIC_EXAMPLES["truncated_nbinom2"])
NUMERIC_EXAMPLES["loglogistic"] = make_continuous_example(stats.fisk(5, scale=MEAN), (0, 80), shape=5)
NUMERIC_EXAMPLES["gompertz"] = make_continuous_example(stats.gompertz(MEAN / 2, scale=1 / 2), (0, 2), shape=2)

ORDINAL_FAMILIES = ("cumulative", "sratio", "cratio", "acat", "hurdle_cumulative")
COMPOSITIONAL_FAMILIES = ("multinomial", "dirichlet_multinomial", "dirichlet", "dirichlet2", "logistic_normal")
OTHER_FAMILIES = ("categorical", "wiener", "cox")


def requires_trials(name):
    return "trials" in getattr(fs.families, name).required_additions


def format_family(name):
    """Return the family `name` as text, with a log link where the default link does not keep the mean positive."""
    return "inverse.gaussian(link = 'log')" if name == "inverse.gaussian" else name


def build_support_grid(name, bin_count=8000):
    """Return a grid over the support of the family `name`, and its bin widths: 1 for a point mass or an integer."""
    example = NUMERIC_EXAMPLES[name]
    if example.grid_range is None:
        max_value = 1 if name == "bernoulli" else TRIAL_COUNT if requires_trials(name) else 70
        values = np.arange(example.min_count, max_value + 1.0)
        return values, np.ones(len(values))
    bin_edges = np.linspace(*example.grid_range, bin_count + 1)
    values = np.append((bin_edges[1:] + bin_edges[:-1]) / 2, example.point_masses)
    widths = np.append(np.diff(bin_edges), np.ones(len(example.point_masses)))
    return np.sort(values), widths[np.argsort(values)]


def compute_typical_values(name, count=12):
    """Return `count` quantiles of the example of the family `name`, from 4% to 96%."""
    values, widths = build_support_grid(name, 400)
    cumulative = np.cumsum(np.exp(NUMERIC_EXAMPLES[name].log_density(values)) * widths)
    return values[np.searchsorted(cumulative, np.linspace(0.04, 0.96, count))]


def format_lhs(name, *additions):
    """Return the left-hand side of a formula for the family `name`, with the addition terms `additions`."""
    if requires_trials(name):
        additions = ("trials(n)", *additions)
    return f"y | {' + '.join(additions)}" if additions else "y"


def make_response_table(y, **columns):
    return pd.DataFrame({"y": y, "n": TRIAL_COUNT, "x": np.cos(np.arange(len(y))), **columns})


def make_constant_posterior(model, values, draws=1):
    """Return a posterior of `model` that has the parameter `values` in each of its `draws`."""
    return model.from_draws(pd.DataFrame(values, index=range(draws), dtype=float))


def build_posterior(formula, data, family=None, draws=1, **values):
    """Build a model from `formula`, `data` and `family`, and return its constant posterior at `values`."""
    return make_constant_posterior(fs.Model(formula, data, family), values, draws)
