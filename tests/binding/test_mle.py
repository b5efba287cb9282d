"""Maximum likelihood for non-linear, multivariate and mixture models, against SciPy's optimizers and closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import differentiate, optimize, special, stats
from support.composite_cases import NO_RESCOR

import frmstan as fs

_rng, ROW_COUNT = np.random.default_rng(2), 120
X, G = _rng.uniform(0, 4, ROW_COUNT), np.arange(ROW_COUNT) % 10
NOISE, OTHER_NOISE = _rng.standard_normal((2, ROW_COUNT))
GROUP_EFFECTS = _rng.standard_normal((2, 10))[:, G]
DATA = pd.DataFrame(
    {
        "x": X,
        "g": G,
        "half": np.arange(ROW_COUNT) < ROW_COUNT // 2,
        "y": X + GROUP_EFFECTS[0] + NOISE,
        "z": 300 + 20 * (GROUP_EFFECTS[0] + GROUP_EFFECTS[1] + 0.6 * NOISE + OTHER_NOISE),
        "decay": 50 * np.exp(-0.7 * X) + NOISE,
        "rate": 200 * X / (0.5 + X) + 5 * NOISE,
        "bimodal": 40 + X + NOISE + 6 * (_rng.random(ROW_COUNT) < special.expit(X - 2)),
        "count": _rng.poisson(np.where(OTHER_NOISE > 0.5, 15, 2)),
    }
)


def assert_at_maximum(fit, compute_log_lik, start):
    """Assert that `fit` has converged to the maximum of `compute_log_lik` that SciPy finds from `start`."""
    result = optimize.minimize(lambda parameters: -compute_log_lik(*parameters).sum(), start)
    assert fit.convergence.converged
    assert fit.loglik == pytest.approx(-result.fun, abs=1e-4)


@pytest.mark.parametrize(
    ("formula", "compute_mean", "start"),
    [
        ("decay ~ a * exp(-b * x)", lambda x, a, b: a * np.exp(-b * x), (50, 1)),
        ("rate ~ a * x / (b + x)", lambda x, a, b: a * x / (b + x), (200, 1)),
        ("rate ~ a * (1 - exp(-b * x))", lambda x, a, b: a * (1 - np.exp(-b * x)), (200, 1)),
    ],
)
def test_mle_nonlinear_matches_curve_fit(formula, compute_mean, start):
    fit = fs.Model(f"{formula}; a + b ~ 1; nl = TRUE", DATA).mle()
    y = DATA[formula.split()[0]].to_numpy()

    def compute_rss(parameters):
        return np.square(y - compute_mean(X, *parameters[..., None])).sum(axis=-1)

    expected = optimize.curve_fit(compute_mean, X, y, start)[0]
    # The observed information: curve_fit's own covariance omits the second derivatives of the mean.
    hessian = differentiate.hessian(compute_rss, expected, initial_step=0.01).ddf
    covariance = np.linalg.inv(hessian * ROW_COUNT / (2 * compute_rss(expected)))
    assert_allclose(fit.estimates[["b_a_Intercept", "b_b_Intercept"]], expected, rtol=1e-5)
    assert_allclose(fit.se[["b_a_Intercept", "b_b_Intercept"]], np.sqrt(covariance.diagonal()), rtol=5e-3)


def test_mle_nonlinear_with_group_effect_reaches_maximum():
    def compute_log_lik(a, b, log_sd, log_sigma):
        decay = np.exp(-b * X)
        covariance = np.outer(decay, decay) * np.equal.outer(G, G) * np.exp(2 * log_sd)
        covariance += np.eye(ROW_COUNT) * np.exp(2 * log_sigma)
        return stats.multivariate_normal(a * decay, covariance).logpdf(data["decay"])

    data = DATA.assign(decay=DATA["decay"] + 5 * GROUP_EFFECTS[0] * np.exp(-0.7 * X))
    fit = fs.Model("decay ~ a * exp(-b * x); a ~ (1 | g); b ~ 1; nl = TRUE", data).mle()
    assert_at_maximum(fit, compute_log_lik, (50, 0.7, 1.5, 0))


def test_mle_rescor_matches_least_squares_covariance():
    fit = fs.Model("mvbind(y, z) ~ x", DATA).mle()
    responses, design = DATA[["y", "z"]].to_numpy(), np.column_stack([np.ones(ROW_COUNT), X])
    residuals = responses - design @ np.linalg.lstsq(design, responses)[0]
    assert fit.estimates["rescor__y__z"] == pytest.approx(np.corrcoef(residuals.T)[0, 1], abs=1e-5)
    expected = stats.multivariate_normal(cov=residuals.T @ residuals / ROW_COUNT).logpdf(residuals).sum()
    assert fit.loglik == pytest.approx(expected)


def test_mle_group_effects_across_different_subsets_raise():
    model = fs.Model("bf(y | subset(half) ~ (1 | p | g)) + bf(z | subset(!half) ~ (1 | p | g))" + NO_RESCOR, DATA)
    with pytest.raises(fs.FrmstanError, match="different rows"):
        model.mle()


def test_mle_group_effects_across_responses_match_marginal_likelihood():
    fit = fs.Model("bf(y ~ x + (1 | p | g)) + bf(z ~ (1 | p | g))" + NO_RESCOR, DATA).mle()
    estimates = fit.estimates
    sds = estimates[["sd_g__y_Intercept", "sd_g__z_Intercept"]].to_numpy()
    rho = estimates["cor_g__y_Intercept__z_Intercept"]
    covariance = np.kron(np.outer(sds, sds) * [[1, rho], [rho, 1]], np.equal.outer(G, G))
    covariance += np.diag(np.repeat(estimates[["sigma_y", "sigma_z"]].to_numpy() ** 2, ROW_COUNT))
    residuals = np.append(
        DATA["y"] - estimates["b_y_Intercept"] - estimates["b_y_x"] * X, DATA["z"] - estimates["b_z_Intercept"]
    )
    assert fit.convergence.converged
    assert fit.loglik == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(residuals))


@pytest.mark.parametrize("order", ["mu", "none"])
def test_mle_gaussian_mixture_reaches_maximum(order):
    def compute_log_lik(a1, b1, s1, a2, b2, s2, c, d):
        weight = special.expit(c + d * X)
        first, second = (stats.norm.pdf(DATA["bimodal"], a + b * X, s) for a, b, s in ((a1, b1, s1), (a2, b2, s2)))
        return np.log((1 - weight) * first + weight * second)

    fit = fs.Model("bimodal ~ x; theta2 ~ x", DATA, f"mixture(gaussian, gaussian, order = '{order}')").mle()
    assert_at_maximum(fit, compute_log_lik, (40, 1, 1, 46, 1, 1, -2, 1))


def test_mle_poisson_mixture_reaches_maximum():
    def compute_log_lik(a, b, c):
        return np.log(stats.poisson.pmf(DATA[["count"]], np.exp([a, b])) @ special.softmax([0, c]))

    assert_at_maximum(fs.Model("count ~ 1", DATA, "mixture(poisson, poisson)").mle(), compute_log_lik, (0.7, 2.7, -1))
