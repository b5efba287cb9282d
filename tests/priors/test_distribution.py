"""Each prior's density in NumPy and in Stan, and its random draws, against SciPy."""

import numpy as np
import pytest
from scipy import stats
from support.term_data import build_term_model, compute_log_density

import frmstan as fs
from frmstan.engines.stanli.engine import load_stanli_model
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS

SCIPY_DISTRIBUTIONS = {
    "normal(1, 2)": stats.norm(1, 2),
    "std_normal()": stats.norm(),
    "student_t(4, 1, 2)": stats.t(4, 1, 2),
    "cauchy(1, 2)": stats.cauchy(1, 2),
    "double_exponential(0.5, 2)": stats.laplace(0.5, 2),
    "logistic(1, 2)": stats.logistic(1, 2),
    "gumbel(1, 2)": stats.gumbel_r(1, 2),
    "skew_normal(1, 2, -3)": stats.skewnorm(-3, 1, 2),
    "exp_mod_normal(1, 2, 4)": stats.exponnorm(1 / 8, 1, 2),
    "lognormal(1, 2)": stats.lognorm(2, scale=np.e),
    "exponential(4)": stats.expon(scale=0.25),
    "gamma(3, 4)": stats.gamma(3, scale=0.25),
    "inv_gamma(3, 4)": stats.invgamma(3, scale=4),
    "chi_square(3)": stats.chi2(3),
    "inv_chi_square(3)": stats.invgamma(1.5, scale=0.5),
    "scaled_inv_chi_square(3, 2)": stats.invgamma(1.5, scale=6),
    "weibull(3, 2)": stats.weibull_min(3, scale=2),
    "frechet(3, 0.5)": stats.invweibull(3, scale=0.5),
    "rayleigh(2)": stats.rayleigh(scale=2),
    "pareto(0.1, 3)": stats.pareto(3, scale=0.1),
    "beta(2, 3)": stats.beta(2, 3),
    "beta_proportion(0.2, 10)": stats.beta(2, 8),
    "uniform(-1, 3)": stats.uniform(-1, 4),
}


def test_scipy_references_cover_every_continuous_distribution():
    assert {text.partition("(")[0] for text in SCIPY_DISTRIBUTIONS} == set(CONTINUOUS_DISTRIBUTIONS)


@pytest.mark.parametrize(
    "text",
    [pytest.param(text, marks=pytest.mark.slow) if "exp_mod_normal" in text else text for text in SCIPY_DISTRIBUTIONS],
)
def test_truncated_prior_matches_scipy(text):
    reference, (lower, upper) = SCIPY_DISTRIBUTIONS[text], (0.2, 0.9)
    prior = fs.set_prior(text, lb=lower, ub=upper)
    model = build_term_model("0 + x; sigma = 1", prior=prior, sample_prior="only", rewrite=False)
    (parameter,), unconstrained = model.ir.parameters, np.array([-2.0, 0.1, 1.5])
    x, mass = parameter.constraint.constrain(unconstrained[:, None], ()), reference.cdf(upper) - reference.cdf(lower)
    expected = reference.logpdf(x) - np.log(mass)
    np.testing.assert_allclose(compute_log_density(model, {parameter: x}, "prior"), expected)

    stan_model = load_stanli_model(model.stancode(), model.standata())
    stan_log_densities = [stan_model.log_prob_grad(np.array([point]))[0] for point in unconstrained]
    differences = stan_log_densities - np.log((x - lower) * (upper - x)) - expected
    assert np.ptp(differences) < 1e-9

    draws = model.ir.priors[0].draw(np.random.default_rng(1), 2000)
    assert stats.kstest((reference.cdf(draws) - reference.cdf(lower)) / mass, "uniform").pvalue > 0.001
