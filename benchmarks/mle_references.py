"""Reference log likelihoods and maxima, independent of frmstan, for robustness_mle.py."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy import linalg, optimize, special, stats


def maximize_from_starts(loglik, starts, bounds=None):
    """Return the highest value of `loglik` that L-BFGS-B reaches from any of `starts`."""

    def compute_loss(parameters):
        value = loglik(parameters)
        return -value if np.isfinite(value) else 1e10

    with np.errstate(all="ignore"):
        return max(-optimize.minimize(compute_loss, start, method="L-BFGS-B", bounds=bounds).fun for start in starts)


def maximize_on_grid(loglik, grid):
    """Return the maximum of a function of one variable, refined around the best point of `grid`."""
    values = np.array([loglik(point) for point in grid])
    neighbors = grid[np.clip(values.argmax() + np.array([-1, 1]), 0, len(grid) - 1)]
    return max(values.max(), -optimize.minimize_scalar(lambda point: -loglik(point), bounds=neighbors).fun)


def build_profile_loglik(y, fixed, random, has_sigma=True):
    """Return the Gaussian log likelihood, profiled over the coefficients and sigma, given a relative factor."""
    columns = np.column_stack([np.linalg.qr(fixed)[0], y])
    gram, cross, column_gram = random.T @ random, random.T @ columns, columns.T @ columns

    def compute_loglik(factor):
        cholesky = np.linalg.cholesky(factor.T @ gram @ factor + np.eye(factor.shape[1]))
        solved = linalg.solve_triangular(cholesky, factor.T @ cross, lower=True, check_finite=False)
        sum_of_squares = 1 / np.linalg.inv(column_gram - solved.T @ solved)[-1, -1]
        deviance = len(y) * np.log(2 * np.pi * np.e * sum_of_squares / len(y)) if has_sigma else sum_of_squares
        return -deviance / 2 - np.log(cholesky.diagonal()).sum()

    return compute_loglik


def expand_term(group, covariates):
    """Return the design of one group term, with the columns of each level adjacent."""
    indicators = np.equal.outer(group, np.unique(group))
    return (indicators[:, :, None] * covariates[:, None, :]).reshape(len(group), -1)


def maximize_mixed_model(y, fixed, terms, rng, start_count=10):
    """Return the maximum of a Gaussian mixed model. `terms` are (group index, covariates) pairs."""
    terms = [(group, np.linalg.qr(covariates)[0] * np.sqrt(len(y))) for group, covariates in terms]
    profile = build_profile_loglik(y, fixed, np.column_stack([expand_term(*term) for term in terms]))
    shapes = [(len(np.unique(group)), covariates.shape[1]) for group, covariates in terms]
    offsets = np.cumsum([0] + [column_count * (column_count + 1) // 2 for _, column_count in shapes])
    blocks = []  # 1 + the index of the parameter in each entry of the factor
    for (level_count, column_count), offset in zip(shapes, offsets, strict=False):
        block = np.zeros((column_count, column_count), int)
        block[np.tril_indices(column_count)] = offset + 1 + np.arange(column_count * (column_count + 1) // 2)
        blocks.append(np.kron(np.eye(level_count, dtype=int), block))
    pattern, size = linalg.block_diag(*blocks), offsets[-1]

    def compute_loglik(parameters):
        return profile(np.append(0, np.sinh(parameters))[pattern])

    if size == 1:
        return maximize_on_grid(lambda parameter: compute_loglik([parameter]), np.geomspace(1e-4, 8, 120))
    candidates = rng.normal(size=(start_count, size)) * rng.choice([0.1, 1, 3], (start_count, size))
    if len(terms) == size == 2:
        grid = np.array(np.meshgrid(*[np.r_[0.03, 0.2, np.arange(0.5, 9.5, 0.7)]] * 2)).reshape(2, -1).T
        candidates = [*grid[np.argsort([-compute_loglik(point) for point in grid])[:4]], *candidates[:4]]
    return maximize_from_starts(compute_loglik, np.clip(candidates, -9, 9), [(-10, 10)] * size)


def evaluate_mixed_model(y, fixed, terms, estimates):
    """Return the log likelihood at `estimates`, whose sds and correlations are in the order of `terms`."""
    sds, correlations = list(estimates.filter(regex="^sd_")), list(estimates.filter(regex="^cor_"))
    covariance = estimates["sigma"] ** 2 * np.eye(len(y))
    for group, covariates in terms:
        column_count = covariates.shape[1]
        matrix, scaled = np.eye(column_count), covariates * [sds.pop(0) for _ in range(column_count)]
        for row, column in zip(*np.tril_indices(column_count, -1), strict=True):
            matrix[row, column] = matrix[column, row] = correlations.pop(0)
        covariance += scaled @ matrix @ scaled.T * np.equal.outer(group, group)
    residuals = y - fixed @ estimates.filter(regex="^b_")
    return -(np.linalg.slogdet(2 * np.pi * covariance)[1] + residuals @ np.linalg.solve(covariance, residuals)) / 2


def has_degenerate_component(counts, sds):
    """Return whether a component of a normal mixture is both small and much narrower than another."""
    return bool(((counts < 12) & (sds < 0.15 * sds.max())).any() or counts.min() < 3)


def maximize_normal_mixture(y, design, component_count, rng, start_count=60):
    """Return the highest maximum without a degenerate component that EM reaches from random partitions."""
    rows = rng.integers(len(y), size=(start_count, component_count, design.shape[1] + 1))
    coefficients = (np.linalg.pinv(design[rows]) @ y[rows][..., None])[..., 0]
    sds = y.std() * np.exp(rng.normal(-1, 0.7, (start_count, component_count, 1)))
    counts = np.full(sds.shape, len(y) / component_count)
    with np.errstate(all="ignore"):
        for _ in range(400):
            joint = np.log(counts / len(y) / sds) - np.square((y - coefficients @ design.T) / sds) / 2
            row_logliks = np.logaddexp.reduce(joint, axis=1, keepdims=True)
            weights = np.exp(joint - row_logliks) + 1e-12
            counts, weighted = weights.sum(axis=2, keepdims=True), design.T * weights[:, :, None]
            coefficients = np.linalg.solve(weighted @ design, weighted @ y[:, None])[..., 0]
            sum_of_squares = (weights * np.square(y - coefficients @ design.T)).sum(axis=2, keepdims=True)
            sds = np.maximum(np.sqrt(sum_of_squares / counts), 1e-6)
    values = row_logliks.sum(axis=(1, 2)) - len(y) * np.log(2 * np.pi) / 2
    return max(
        value for value, *component in zip(values, counts, sds, strict=True) if not has_degenerate_component(*component)
    )


def compute_student_loglik(residuals, sigma, nu):
    constant = -special.betaln(nu / 2, 0.5) - np.log(sigma * np.sqrt(nu))
    return (constant - (nu + 1) / 2 * np.log1p(np.square(residuals / sigma) / nu)).sum()


def compute_skewed_loglik(family, residuals, sigma, shape):
    """Return the log likelihood in brms's parameters. `shape` is beta, alpha or xi."""
    if family == "exgaussian":
        z = (residuals + shape) / sigma
        return (special.log_ndtr(z - sigma / shape) + sigma / shape * (sigma / shape / 2 - z) - np.log(shape)).sum()
    if family == "skew_normal":
        mean = shape / np.hypot(1, shape) * np.sqrt(2 / np.pi)
        omega = sigma / np.sqrt(1 - mean**2)
        z = residuals / omega + mean
        return (special.log_ndtr(shape * z) - z**2 / 2 + np.log(np.sqrt(2 / np.pi) / omega)).sum()
    return stats.genextreme.logpdf(residuals, -shape, scale=sigma).sum()


def maximize_with_glmmtmb(jobs):
    """Return glmmTMB's best log likelihood from several starts, and its value at `theta`, for each of `jobs`."""
    if not jobs:
        return []
    with tempfile.TemporaryDirectory() as name:
        jobs_path, results_path = Path(name, "jobs.json"), Path(name, "results.json")
        jobs_path.write_text(json.dumps(jobs))
        script = Path(__file__).parent / "peers" / "maximize_glmmtmb.R"
        subprocess.run(["Rscript", script, jobs_path, results_path], check=True)
        return json.loads(results_path.read_text())
