"""Writes extreme_references.json: log likelihoods and their derivatives at extreme parameters, to 17 digits.

Run it with mpmath installed. Each formula is the textbook definition, with enough digits to absorb cancellation.
"""

import json
import sys
from pathlib import Path

import mpmath as mp
from mpmath import exp, log, loggamma, ncdf, npdf, sqrt

mp.mp.dps = 80


def expit(x):
    return 1 / (1 + exp(-x))


def log_choose(n, k):
    return loggamma(n + 1) - loggamma(k + 1) - loggamma(n - k + 1)


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def sum_series(ratio):
    """Sum 1 + ratio(0) + ratio(0) * ratio(1) + ..., whose terms are positive."""
    total = term = mp.mpf(1)
    index = 0
    while term > mp.eps * total:
        term *= ratio(index)
        total, index = total + term, index + 1
    return total


def compute_beta_cdf(x, a, b):
    if x > (a + 1) / (a + b + 2):
        return 1 - compute_beta_cdf(1 - x, b, a)
    series = sum_series(lambda k: (a + b + k) * x / (a + 1 + k)) if x < 0.9 else mp.hyp2f1(a + b, 1, a + 1, x)
    return exp(a * log(x) + b * log(1 - x) - log_beta(a, b)) / a * series


def compute_gamma_cdf(x, a):
    return exp(a * log(x) - x - loggamma(a + 1)) * sum_series(lambda k: x / (a + 1 + k))


def compute_gamma_ccdf(x, a):
    return 1 - compute_gamma_cdf(x, a) if x < a + 10 * sqrt(a) else mp.gammainc(a, x, regularized=True)


def define_negative_binomial(get_size):
    def density(y, mu, *dpars):
        mean = exp(mu)
        size = get_size(mean, *map(exp, dpars))
        return exp(log_choose(y + size - 1, y)) * (mean / (mean + size)) ** y * (size / (mean + size)) ** size

    def cdf(y, mu, *dpars):
        size = get_size(exp(mu), *map(exp, dpars))
        if y < 20:
            return sum(density(k, mu, *dpars) for k in range(int(y) + 1))
        return compute_beta_cdf(size / (size + exp(mu)), size, y + 1)

    return {"none": density, "left": cdf}


def define_binomial(inverse_link, trials, complement=None):
    def get_probabilities(mu):
        return inverse_link(mu), complement(mu) if complement else inverse_link(-mu)

    def density(y, mu):
        success, failure = get_probabilities(mu)
        return exp(log_choose(trials, y)) * success**y * failure ** (trials - y)

    return {"none": density, "left": lambda y, mu: compute_beta_cdf(get_probabilities(mu)[1], trials - y, y + 1)}


def truncate_at_zero(density):
    return {"none": lambda y, *dpars: density(y, *dpars) / (1 - density(0, *dpars))}


def compute_exgaussian_density(y, mu, sigma, beta):
    z, r = (y - mu + exp(beta)) / exp(sigma), exp(sigma - beta)
    return exp(r * r / 2 - r * z - beta) * ncdf(z - r)


def define_exgaussian_tail(sign):
    return lambda y, mu, sigma, beta: (
        ncdf(sign * (y - mu + exp(beta)) / exp(sigma))
        - sign * exp(beta) * compute_exgaussian_density(y, mu, sigma, beta)
    )


def compute_extreme_value_exponent(y, mu, sigma, xi):
    return (1 + mp.expm1(xi) * (y - mu) / exp(sigma)) ** (-1 / mp.expm1(xi))


def compute_skew_normal_density(y, mu, sigma, alpha):
    mean = sqrt(2 / mp.pi) * alpha / sqrt(1 + alpha**2)
    omega = exp(sigma) / sqrt(1 - mean**2)
    z = (y - mu) / omega + mean
    return 2 * npdf(z) * ncdf(alpha * z) / omega


def compute_skew_normal_cdf(y, mu, sigma, alpha):
    mean = sqrt(2 / mp.pi) * alpha / sqrt(1 + alpha**2)
    z = (y - mu) * sqrt(1 - mean**2) / exp(sigma) + mean
    return ncdf(z) - mp.quad(lambda t: exp(-z * z * (1 + t * t) / 2) / (1 + t * t), [0, alpha]) / mp.pi


def compute_student_density(y, mu, sigma, nu):
    nu, z = 1 + exp(nu), (y - mu) / exp(sigma)
    return (1 + z * z / nu) ** (-(nu + 1) / 2) / sqrt(nu) * exp(-log_beta(nu / 2, 0.5) - sigma)


def compute_student_cdf(y, mu, sigma, nu):
    nu, z = 1 + exp(nu), (y - mu) / exp(sigma)
    tail = compute_beta_cdf(nu / (nu + z * z), nu / 2, mp.mpf(0.5)) / 2
    return tail if z < 0 else 1 - tail


def define_inverse_gaussian_tail(sign):
    def tail(y, mu, shape):
        sqrt_ratio, mean = sqrt(exp(shape) / y), exp(mu)
        return ncdf(sign * sqrt_ratio * (y / mean - 1)) + sign * exp(2 * exp(shape) / mean) * ncdf(
            -sqrt_ratio * (y / mean + 1)
        )

    return tail


def compute_weibull_exponent(y, mu, shape):
    return (y * mp.gamma(1 + exp(-shape)) / exp(mu)) ** exp(shape)


def compute_frechet_exponent(y, mu, nu):
    return (exp(mu) / mp.gamma(1 - 1 / (1 + exp(nu))) / y) ** (1 + exp(nu))


def compute_beta_density(y, mu, phi):
    a, b = expit(mu) * exp(phi), expit(-mu) * exp(phi)
    return exp((a - 1) * log(y) + (b - 1) * log(1 - y) - log_beta(a, b))


def compute_beta_binomial_density(y, mu, phi):
    a, b = expit(mu) * exp(phi), expit(-mu) * exp(phi)
    return exp(log_choose(12, y) + log_beta(y + a, 12 - y + b) - log_beta(a, b))


def compute_poisson_density(y, mu):
    return exp(y * mu - exp(mu) - loggamma(y + 1))


def compute_com_poisson_density(y, mu, shape):
    with mp.workdps(mp.mp.dps + 10):
        mode, nu = exp(mu / exp(shape)), exp(shape)
        counts = range(max(int(mode - 25 * sqrt(mode / nu)) - 20, 0), int(mode + 25 * sqrt(mode / nu)) + 60)
        return 1 / mp.fsum(exp((k - y) * mu - nu * (loggamma(k + 1) - loggamma(y + 1))) for k in counts)


NEGBINOMIAL = define_negative_binomial(lambda mean, shape: shape)
NBINOM1 = define_negative_binomial(lambda mean, phi: mean / phi)

# By family: the probability or density of each kind of censoring, and the cases as (kind, y, dpars on the link scale).
# An interval is (y, y + 0.001].
FAMILIES = {
    "gaussian": (
        {
            "none": lambda y, mu, sigma: npdf(y, mu, exp(sigma)),
            "right": lambda y, mu, sigma: ncdf((mu - y) / exp(sigma)),
            "interval": lambda y, mu, sigma: ncdf((mu - y) / exp(sigma)) - ncdf((mu - (float(y) + 0.001)) / exp(sigma)),
        },
        [("none", 1e6, 1e6 + 0.001, -7), ("right", 30, 0, 0), ("interval", 0.7, 0, 0), ("interval", 1000, 0, 0)],
    ),
    "student": (
        {"none": compute_student_density, "left": compute_student_cdf},
        [
            *(("none", 1.5, 0, 0, 30), ("none", 1e8, 0, 0, 0), ("left", 1000, 1000.5, 0, 1)),
            *(("left", -1e6, 0, 0, 1), ("left", -3, 0, 0, 12), ("left", -50, 0, 0, 7)),
        ],
    ),
    "skew_normal": (
        {"none": compute_skew_normal_density, "left": compute_skew_normal_cdf},
        [
            *(("none", -2.5, 0, 0, 12), ("none", -4, 0, 0, 20), ("left", 1000, 1000.5, 0, 3)),
            *(("left", -3, 0, 0, 6), ("left", -1.5, 0, 0, 30), ("left", -12, 0, 0, -3), ("left", -9, 0, 0, 0.1)),
        ],
    ),
    "exgaussian": (
        {"none": compute_exgaussian_density, "left": define_exgaussian_tail(1), "right": define_exgaussian_tail(-1)},
        [
            (kind, *point)
            for kind in ("none", "left", "right")
            for point in [(700, 650, 5, -9), (700, 650, -9, 5), (-40, 0, 0, 0), (300, 0, 0, 0), (1, 0, 0, -40)]
        ],
    ),
    "gen_extreme_value": (
        {
            "none": lambda y, mu, sigma, xi: (
                (t := compute_extreme_value_exponent(y, mu, sigma, xi)) ** exp(xi) * exp(-t - sigma)
            ),
            "right": lambda *point: -mp.expm1(-compute_extreme_value_exponent(*point)),
        },
        [("none", 5, 4, 0, 1e-14), ("none", 4, 4, 0, 0.1), ("none", 1e9, 0, 0, 0.5), ("right", 200, 0, 0, 1e-9)],
    ),
    "Gamma": (
        {
            "none": lambda y, mu, s: exp(exp(s) * (s - mu + log(y) - y / exp(mu)) - loggamma(exp(s))) / y,
            "left": lambda y, mu, shape: compute_gamma_cdf(y * exp(shape - mu), exp(shape)),
            "right": lambda y, mu, shape: compute_gamma_ccdf(y * exp(shape - mu), exp(shape)),
        },
        [
            *(("none", 1.000001, 0, 27), ("none", 1e-200, 0, -6), ("left", 1e-200, 0, 1), ("right", 900, 0, 1)),
            *(("left", 1.001, 0, 13), ("right", 1.001, 0, 13), ("right", 1.2, 0, 6), ("left", 0.5, 0, 6)),
            *(("right", 3, 0, -9), ("right", 20, 0, 1), ("left", 20, 0, 1)),
        ],
    ),
    "weibull": (
        {
            "none": lambda y, mu, shape: (t := compute_weibull_exponent(y, mu, shape)) * exp(shape - t) / y,
            "left": lambda *point: -mp.expm1(-compute_weibull_exponent(*point)),
        },
        [("none", 1000, 6.9078, 10), ("none", 1e-100, 0, -2), ("left", 0.6, 0, 7)],
    ),
    "frechet": (
        {
            "none": lambda y, mu, nu: (t := compute_frechet_exponent(y, mu, nu)) * exp(-t) * (1 + exp(nu)) / y,
            "right": lambda *point: -mp.expm1(-compute_frechet_exponent(*point)),
        },
        [("none", 1000, 6.9078, 10), ("none", 1, 0, -12), ("right", 1e50, 0, 1)],
    ),
    "inverse.gaussian(link = 'log')": (
        {
            "none": lambda y, mu, s: sqrt(exp(s) / y**3) * npdf((y / exp(mu) - 1) * sqrt(exp(s) / y)),
            "left": define_inverse_gaussian_tail(1),
            "right": define_inverse_gaussian_tail(-1),
        },
        [("none", 1.000001, 0, 27), ("left", 1.0001, 0, 18), ("right", 1.0001, 0, 18), ("right", 5000, 0, 0)],
    ),
    "Beta": (
        {
            "none": compute_beta_density,
            "left": lambda y, mu, phi: compute_beta_cdf(y, expit(mu) * exp(phi), expit(-mu) * exp(phi)),
        },
        [
            *(("none", 0.999, 40, 2), ("none", 0.001, -40, 2), ("none", 0.5001, 0, 16)),
            *(("left", 0.49, 0, 9), ("left", 0.51, 0, 9), ("left", 1e-100, 0, 3), ("left", 0.3, 0, -8)),
        ],
    ),
    "von_mises(link = 'identity')": (
        {"none": lambda y, mu, kappa: exp(exp(kappa) * mp.cos(y - mu)) / (2 * mp.pi * mp.besseli(0, exp(kappa)))},
        [("none", 0.001, 0, 13), ("none", 3, 0, -30)],
    ),
    "poisson": (
        {
            "none": compute_poisson_density,
            "left": lambda y, mu: compute_gamma_ccdf(exp(mu), y + 1),
            "right": lambda y, mu: compute_gamma_cdf(exp(mu), y + 1),
        },
        [("none", 24_000_000, 17), ("left", 22_000, 10), ("right", 22_000, 10), ("right", 500, 0), ("left", 3, 8)],
    ),
    "poisson(link = 'squareplus')": (
        {"none": lambda y, mu: compute_poisson_density(y, log((mu + sqrt(mu**2 + 4)) / 2))},
        [("none", 1, -1e9)],
    ),
    "truncated_poisson": (truncate_at_zero(compute_poisson_density), [("none", 1, -60), ("none", 2, -60)]),
    "negbinomial": (
        NEGBINOMIAL,
        [
            *(("none", 3, 1, 40), ("none", 0, 1, -40), ("none", 24_000_000, 17, 1), ("none", 22_000, 10, 25)),
            *(("left", 3, 1, 40), ("left", 22_000, 10, 8), ("left", 22_000, 10, 1), ("left", 3, 14, 5)),
        ],
    ),
    "nbinom1": (NBINOM1, [("none", 3, 1, -40), ("none", 3, 1, -90), ("none", 3, -20, 8), ("left", 3, 1, -60)]),
    "truncated_nbinom1": (truncate_at_zero(NBINOM1["none"]), [("none", 50, -30, 4), ("none", 1, 0, -40)]),
    "truncated_nbinom2": (truncate_at_zero(NEGBINOMIAL["none"]), [("none", 50, -26, -30)]),
    "com_poisson": (
        {"none": compute_com_poisson_density},
        [("none", 1000, 1024.9, 5), ("none", 22_000, 10, 0.001), ("none", 1000, 2786, 6)],
    ),
    "binomial": (
        define_binomial(expit, 10_000),
        [("none", 9999, 60), ("none", 1, -60), ("left", 4950, 0), ("left", 3000, 0), ("left", 9998, 40)],
    ),
    "bernoulli(link = 'probit')": (define_binomial(ncdf, 1), [("none", 0, 10), ("none", 1, -35), ("none", 1, 100)]),
    "bernoulli(link = 'cloglog')": (
        define_binomial(lambda x: -mp.expm1(-exp(x)), 1, lambda x: exp(-exp(x))),
        [("none", 0, 6), ("none", 1, -300)],
    ),
    "beta_binomial": (
        {
            "none": compute_beta_binomial_density,
            "left": lambda y, *dpars: sum(compute_beta_binomial_density(k, *dpars) for k in range(int(y) + 1)),
        },
        [("none", 5, 0.3, 40), ("none", 11, 40, 1), ("none", 5, 0, -40), ("left", 5, 0.3, 40)],
    ),
}


def compute_reference(probability, y, dpars):
    """Compute the log likelihood and its first two derivatives in each of `dpars`, by central differences."""
    step = mp.mpf(10) ** -12

    def evaluate(index, shift):
        return log(probability(mp.mpf(y), *(mp.mpf(value) + shift * (k == index) for k, value in enumerate(dpars))))

    center, neighbors = evaluate(0, 0), [(evaluate(k, -step), evaluate(k, step)) for k in range(len(dpars))]
    return {
        "value": float(center),
        "gradient": [float((above - below) / (2 * step)) for below, above in neighbors],
        "curvature": [float((above - 2 * center + below) / step**2) for below, above in neighbors],
    }


if __name__ == "__main__":
    records = []
    for family, (probabilities, cases) in FAMILIES.items():
        for kind, y, *dpars in cases:
            record = {"family": family, "kind": kind, "y": y, "dpars": dpars}
            records.append(json.dumps(record | compute_reference(probabilities[kind], y, dpars)))
    Path(sys.argv[0]).with_suffix(".json").write_text("[\n" + ",\n".join(records) + "\n]\n")
