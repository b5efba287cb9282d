"""The marginal likelihood against dense closed forms, and its gradient against finite differences."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import frmstan as fs
from frmstan.mle.laplace import schur

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


def simulate_data(row_count=160, group_count=16):
    rng = np.random.default_rng(3)
    g, h = rng.integers(group_count, size=row_count), rng.integers(6, size=row_count)
    x, z = rng.normal(size=(2, row_count))
    eta = 0.5 * x + np.sin(2 * z) + rng.normal(size=group_count)[g] + 0.6 * rng.normal(size=group_count)[g] * x
    eta += 0.7 * rng.normal(size=6)[h]
    y = eta + 0.7 * rng.normal(size=row_count)
    count = rng.poisson(np.exp(0.5 + eta / 2) * rng.gamma(3, 1 / 3, row_count)) * rng.binomial(1, 0.8, row_count)
    columns = {"g": g, "h": h, "g2": rng.permutation(g), "x": x, "z": z, "y": y, "count": count}
    return pd.DataFrame(columns).assign(
        grade=np.digitize(y, [-1, 0, 1]) + 1, censored=np.where(y < -1, -1, 0), w=1 + h % 2
    )


DATA = simulate_data()
LEVEL_COVARIANCE = pd.DataFrame(
    0.6 ** np.abs(np.subtract.outer(range(16), range(16))), *[list(map(str, range(16)))] * 2
)


def make_same_group_matrix(column):
    """Return the matrix that is true for each pair of rows with equal values of `column`."""
    return np.equal.outer(*[np.asarray(column)] * 2)


def assert_gradient_matches_differences(fit):
    """Compare the gradient with central differences at a random point near the estimate of `fit`."""
    steps = np.diag(np.clip(np.nan_to_num(np.sqrt(np.diag(fit.vcov(full=True))), nan=0.1), 0, 0.3))
    theta = fit.theta.to_numpy() + np.random.default_rng(0).normal(size=fit.df) @ steps / 3
    differences = [(fit.marginal_loglik(theta + h) - fit.marginal_loglik(theta - h)) / 2e-4 for h in 1e-4 * steps]
    assert_allclose(steps @ fit.marginal_loglik(theta, gradient=True)[1], differences, atol=2e-5)


def test_marginal_loglik_with_crossed_correlated_effects_matches_closed_form():
    fit = fs.Model("y ~ x + (x | g) + (1 | h)", DATA).mle()
    theta = np.array([0.2, 0.4, -0.1, 0.3, -0.5, 0.8, -0.2])
    intercept, slope, log_sigma, *log_sds_g, t, log_sd_h = theta
    design, rho = np.column_stack([np.ones(len(DATA)), DATA.x]) * np.exp(log_sds_g), t / np.hypot(1, t)
    covariance = design @ [[1, rho], [rho, 1]] @ design.T * make_same_group_matrix(DATA.g)
    covariance += np.exp(2 * log_sd_h) * make_same_group_matrix(DATA.h) + np.exp(2 * log_sigma) * np.eye(len(DATA))
    distribution = multivariate_normal(intercept + slope * DATA.x, covariance)
    assert fit.marginal_loglik(theta) == pytest.approx(distribution.logpdf(DATA.y), rel=1e-12)


def test_marginal_loglik_with_level_covariance_or_multiple_membership_matches_closed_form():
    membership_weights = (np.eye(16)[DATA.g] + np.eye(16)[DATA.g2]) / 2
    unit_covariances = {
        "gr(g, cov = A)": LEVEL_COVARIANCE.to_numpy()[np.ix_(DATA.g, DATA.g)],
        "mm(g, g2)": membership_weights @ membership_weights.T,
    }
    for grouping, unit_covariance in unit_covariances.items():
        data2 = {"A": LEVEL_COVARIANCE} if "A" in grouping else None
        fit = fs.Model(f"y ~ 1 + (1 | {grouping})", DATA, data2=data2).mle()
        covariance = np.exp(-0.4) * unit_covariance + np.exp(0.2) * np.eye(len(DATA))
        distribution = multivariate_normal(np.full(len(DATA), 0.3), covariance)
        assert fit.marginal_loglik([0.3, 0.1, -0.2]) == pytest.approx(distribution.logpdf(DATA.y), rel=1e-11)


def test_mle_with_smooth_term_matches_generalized_least_squares():
    model = fs.Model("y ~ s(z, k = 6) + (1 | g)", DATA)
    fit = model.mle()
    (basis,) = [term.basis.value for term in model.ir.predictors[0].terms if hasattr(term, "basis")]
    (sds,) = fit.estimates.filter(like="sds")
    smooth_covariance = sds**2 * basis @ basis.T
    covariance = smooth_covariance + fit.estimates["sd_g__Intercept"] ** 2 * make_same_group_matrix(DATA.g)
    covariance += fit.estimates["sigma"] ** 2 * np.eye(len(DATA))
    design = np.column_stack([np.ones(len(DATA)), DATA.z])
    weighted_design = np.linalg.solve(covariance, design)
    linear_fit = design @ np.linalg.solve(design.T @ weighted_design, weighted_design.T @ DATA.y)
    assert fit.loglik == pytest.approx(multivariate_normal(linear_fit, covariance).logpdf(DATA.y), abs=1e-8)
    expected = linear_fit + smooth_covariance @ np.linalg.solve(covariance, DATA.y - linear_fit)
    assert_allclose(fit.fitted(re_formula="~0")["Estimate"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + (x | g) + (z | h)", "gaussian"),
        ("y ~ x + (1 | p | g); sigma ~ z + (1 | p | g)", "gaussian"),
        ("y | cens(censored) + weights(w) ~ x + (1 | g)", "gaussian"),
        ("y ~ x + s(z, k = 5) + (1 | g); sigma ~ s(x, k = 4)", "student"),
        ("count ~ x + (x | g) + (1 | h); zi ~ (1 | h)", "zero_inflated_negbinomial"),
        ("count ~ mo(grade) + (1 | g)", "poisson"),
        ("grade ~ x + (1 | g) + (1 | h)", "cumulative(link = 'probit')"),
        ("grade ~ x + (1 | p | g)", "categorical"),
    ],
)
def test_marginal_loglik_gradient_matches_finite_differences(formula, family):
    fit = fs.Model(formula, DATA, family).mle()
    assert fit.convergence.converged
    assert_gradient_matches_differences(fit)


@pytest.mark.parametrize("use_sparse_cholesky", [False, True])
def test_mle_with_sparse_schur_complement_matches_dense(monkeypatch, use_sparse_cholesky):
    rng = np.random.default_rng(1)
    inner_level = np.arange(1200) // 4
    data = pd.DataFrame({"a": inner_level, "b": inner_level // 3, "c": inner_level // 12, "x": rng.normal(size=1200)})
    effects = rng.normal(0, 0.5, (4, 300))
    eta = 1 + sum(effects[k, data.iloc[:, k]] for k in range(3)) + effects[3, inner_level] * data.x
    data["y"] = rng.poisson(np.exp(eta))
    model = fs.Model("y ~ x + (x | a) + (1 | b) + (1 | c)", data, "poisson")
    dense_fit = model.mle()
    monkeypatch.setattr(schur, "_DENSE_ENTRY_THRESHOLD", 0)
    monkeypatch.setattr(schur, "_MAX_CHUNK_ENTRIES", 20_000)
    monkeypatch.setattr(schur, "_SPARSE_COST_RATIO", 0 if use_sparse_cholesky else np.inf)
    sparse_fit = model.mle()
    factorization = sparse_fit._solution.point.conditional_mode.curvature.factorization._schur_factorization
    assert isinstance(factorization, schur.SparseCholesky) == use_sparse_cholesky
    assert sparse_fit.loglik == pytest.approx(dense_fit.loglik, abs=1e-8)
    assert_allclose(sparse_fit.se, dense_fit.se, rtol=1e-4)
    assert_allclose(sparse_fit.fitted(data[:9]), dense_fit.fitted(data[:9]), rtol=1e-3)
    assert_gradient_matches_differences(sparse_fit)


def test_marginal_loglik_matches_theta_by_name_and_accepts_extreme_values(random_slopes_fit):
    fit = random_slopes_fit
    assert fit.marginal_loglik(fit.theta[::-1]) == fit.marginal_loglik(fit.theta.to_numpy())
    assert fit.marginal_loglik(fit.theta.to_dict()) == pytest.approx(fit.loglik)
    assert fit.marginal_loglik([0, 0, -800, 0, 0, 0]) == fit.marginal_loglik([np.nan] * 6) == -np.inf
    for invalid_theta in ([1, 2], {"b_Days": 1}, "theta", None):
        with pytest.raises(fs.FrmstanError, match=r"fit\.theta"):
            fit.marginal_loglik(invalid_theta)
