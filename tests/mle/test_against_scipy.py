"""Models that glmmTMB lacks, against likelihoods that are implemented with SciPy."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import frmstan as fs

RNG = np.random.default_rng(4)
DATA = pd.DataFrame({"x": RNG.normal(size=160), "g": np.arange(160) // 20})
SIGNAL = DATA.x + RNG.normal(size=8)[DATA.g]
DATA["y"] = SIGNAL + RNG.normal(size=160)
DATA["w"] = DATA.y / 2 + RNG.normal(size=8)[DATA.g] + RNG.normal(size=160)
DATA["rating"] = np.digitize(DATA.y, [-1, 0, 1]) + 1
DATA["capped"], DATA["censored"] = np.minimum(DATA.y, 1), (DATA.y > 1).astype(int)
DATA["bimodal"] = DATA.y + 9 * (RNG.uniform(size=160) < 0.4)


def compute_ordinal_loglik(estimates, group_effects):
    thresholds = np.array([-np.inf, *estimates.filter(like="b_Intercept"), np.inf])
    mu = estimates["b_x"] * DATA.x + group_effects
    return np.log(stats.norm.cdf(thresholds[DATA.rating] - mu) - stats.norm.cdf(thresholds[DATA.rating - 1] - mu))


def compute_tobit_loglik(estimates, group_effects):
    distribution = stats.norm(estimates["b_Intercept"] + estimates["b_x"] * DATA.x + group_effects, estimates["sigma"])
    return np.where(DATA.censored, distribution.logsf(1), distribution.logpdf(DATA.capped))


def compute_laplace_loglik(compute_row_loglik, estimates):
    """Return the Laplace approximation at `estimates`, for the pointwise log likelihood `compute_row_loglik`.

    Newton's method with finite differences finds the conditional mode of each group effect.
    """
    sd, effects, step = estimates["sd_g__Intercept"], np.zeros(8), 1e-3
    for _ in range(8):
        backward, center, forward = (
            np.bincount(DATA.g, compute_row_loglik(estimates, point[DATA.g])) + stats.norm.logpdf(point, 0, sd)
            for point in (effects - step, effects, effects + step)
        )
        curvature = (2 * center - backward - forward) / step**2
        effects = effects + (forward - backward) / (2 * step) / curvature
    return np.sum(center + np.log(2 * np.pi / curvature) / 2)


def assert_is_maximum(fit, compute_loglik):
    estimates = fit.estimates
    assert fit.convergence.problems == () and fit.loglik == pytest.approx(compute_loglik(estimates), abs=1e-5)
    for step in np.diag(0.01 * fit.se):
        assert compute_loglik(estimates + step) == pytest.approx(compute_loglik(estimates - step), abs=2e-5)


@pytest.mark.parametrize(
    ("response", "family", "compute_row_loglik"),
    [
        ("rating", "cumulative('probit')", compute_ordinal_loglik),
        ("capped | cens(censored)", None, compute_tobit_loglik),
    ],
)
def test_mle_of_ordinal_or_censored_mixed_model_maximizes_laplace_loglik(response, family, compute_row_loglik):
    fit = fs.Model(f"{response} ~ x + (1 | g)", DATA, family).mle()
    assert_is_maximum(fit, lambda estimates: compute_laplace_loglik(compute_row_loglik, estimates))


def test_mle_of_multivariate_mixed_model_maximizes_exact_loglik():
    def make_covariance(first_sd, second_sd, correlation):
        return np.outer([first_sd, second_sd], [first_sd, second_sd]) * [[1, correlation], [correlation, 1]]

    def compute_loglik(estimates):
        between = make_covariance(*estimates.filter(like="sd_g"), estimates.filter(like="cor_g").item())
        within = make_covariance(estimates["sigma_y"], estimates["sigma_w"], estimates["rescor__y__w"])
        residuals = np.column_stack(
            [DATA[name] - estimates[f"b_{name}_Intercept"] - estimates[f"b_{name}_x"] * DATA.x for name in "yw"]
        )
        covariance = np.kron(np.ones((20, 20)), between) + np.kron(np.eye(20), within)
        return stats.multivariate_normal(cov=covariance).logpdf(residuals.reshape(8, 40)).sum()

    formula = fs.mvbf("y ~ x + (1 | p | g)", "w ~ x + (1 | p | g)", rescor=True)
    assert_is_maximum(fs.Model(formula, DATA).mle(), compute_loglik)


def test_mle_of_mixture_maximizes_exact_loglik():
    def compute_loglik(estimates):
        first, second = (
            stats.norm.pdf(DATA.bimodal, estimates[f"b_mu{k}_Intercept"], estimates[f"sigma{k}"]) for k in "12"
        )
        return np.log(estimates["theta1"] * first + (1 - estimates["theta1"]) * second).sum()

    fit = fs.Model("bimodal ~ 1", DATA, "mixture(gaussian, gaussian)").mle()
    assert_is_maximum(fit, compute_loglik)
    assert fit.estimates["b_mu2_Intercept"] - fit.estimates["b_mu1_Intercept"] == pytest.approx(9, abs=1)


def test_mle_with_sum_to_zero_thresholds_has_one_fewer_parameter():
    fit = fs.Model("rating ~ x", DATA, "cumulative('probit', threshold = 'sum_to_zero')").mle()
    assert fit.df == 3 and fit.estimates.filter(like="b_Intercept").sum() == pytest.approx(0, abs=1e-12)

    def compute_loglik(coordinates):
        names = ["b_x", *(f"b_Intercept[{k}]" for k in "123")]
        return compute_ordinal_loglik(pd.Series([*coordinates, -coordinates[1:].sum()], names), 0).sum()

    optimum = optimize.minimize(lambda coordinates: -compute_loglik(coordinates), [0.5, -0.5, 0])
    assert fit.convergence.problems == () and fit.loglik == pytest.approx(-optimum.fun, abs=1e-6)
    assert_allclose(fit.estimates[["b_x", "b_Intercept[1]", "b_Intercept[2]"]], optimum.x, atol=1e-4)


def test_mle_of_smooth_with_local_maximum_at_linear_fit_reaches_global_maximum():
    x = np.linspace(0, 1, 200)
    y = 0.55 * np.sin(22 * x) + np.random.default_rng(3).normal(size=200)
    model = fs.Model("y ~ s(x); sigma = 1", {"x": x, "y": y})
    (basis,) = [term.basis.value for term in model.ir.predictors[0].terms if hasattr(term, "basis")]
    design = np.column_stack([np.ones(200), x])

    def compute_profile_loglik(log_sd):
        covariance = np.exp(2 * log_sd) * basis @ basis.T + np.eye(200)
        weighted_design = np.linalg.solve(covariance, design)
        mean = design @ np.linalg.solve(design.T @ weighted_design, weighted_design.T @ y)
        return stats.multivariate_normal.logpdf(y, mean, covariance)

    profile = np.array([compute_profile_loglik(log_sd) for log_sd in np.arange(-4, 4, 0.25)])
    # A local minimum separates the linear fit, at the smallest sd, from the global maximum.
    assert profile[: profile.argmax()].min() < profile[0] < profile.max() - 1
    assert model.mle().loglik == pytest.approx(profile.max(), abs=0.1)
