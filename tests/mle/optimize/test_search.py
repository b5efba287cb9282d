"""Likelihoods with several maxima, where one optimization from one initial point converges to a local one."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import frmstan as fs

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.fixture
def draw_problem(monkeypatch):
    """Return a function that draws one of the robustness benchmark's problems, which have independent references."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    generators = importlib.import_module("mle_problems").PROBLEM_GENERATORS
    return lambda kind, seed: generators[kind](np.random.default_rng(seed))


def fit_problem(problem):
    return fs.Model(problem.formula, problem.data, problem.family, prior=problem.prior).mle()


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("confounded intercepts", 129),
        ("confounded intercepts", 785),
        ("meta-analysis", 658),
        ("(year || g)", 4),
        ("unbalanced slopes", 645),
        ("unbalanced slopes", 757),
        ("two groupings", 6),
        ("leverage outliers", 650),
        ("leverage outliers", 746),
        pytest.param("normal mixture", 27, marks=pytest.mark.slow),
        pytest.param("normal mixture", 699, marks=pytest.mark.slow),
        pytest.param("normal mixture", 3837, marks=pytest.mark.slow),
        ("skewed family", 92),
        ("skewed family", 716),
        ("non-linear curve", 733),
        ("non-linear curve", 765),
    ],
)
def test_mle_several_maxima_reaches_reference(draw_problem, kind, seed):
    problem = draw_problem(kind, seed)
    fit = fit_problem(problem)
    reference = problem.maximize()
    assert fit.convergence.converged and fit.loglik > reference - 0.01
    # A reference from many initial points is only a lower bound, so the likelihood at the estimates is the check.
    assert fit.loglik == pytest.approx(problem.evaluate(fit.estimates) if problem.evaluate else reference, abs=0.01)


def test_mle_glmm_with_several_maxima_reaches_best_of_glmmtmb(draw_problem):
    # The highest maximum that glmmTMB reaches from five initial points.
    assert fit_problem(draw_problem("GLMM", 696)).loglik == pytest.approx(-132.510155, abs=1e-3)


def test_mle_with_local_maximum_at_zero_sd_reaches_global_maximum():
    rng, g = np.random.default_rng(1), np.repeat(np.arange(5), [60, 60, 1, 1, 1])
    y = np.array([0, 0, 5, -4, 3])[g] + rng.normal(size=123)
    sizes, means = np.bincount(g), np.bincount(g, y) / np.bincount(g)
    ratios = np.geomspace(1e-4, 100, 2000)[:, None]
    weights = sizes / (1 + sizes * ratios)
    between_ss = (weights * np.square(means - (weights @ means / weights.sum(axis=1))[:, None])).sum(axis=1)
    variances = (np.square(y - means[g]).sum() + between_ss) / 123
    profile = -(123 * np.log(2 * np.pi * np.e * variances) + np.log1p(sizes * ratios).sum(axis=1)) / 2
    assert profile[: profile.argmax()].min() < profile[0] < profile.max() - 1
    assert fs.Model("y ~ 1 + (1 | g)", {"y": y, "g": g}).mle().loglik == pytest.approx(profile.max(), abs=1e-4)


def test_mle_mixture_with_tied_rows_has_no_degenerate_component():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(0, 1, 60), rng.normal(3, 1, 40), 1.5 + 1e-9 * np.arange(4)]
    fit = fs.Model("y ~ 1", {"y": y}, "mixture(gaussian, gaussian)").mle()
    assert fit.convergence.converged and fit.estimates[["sigma1", "sigma2"]].min() > 0.5


def test_mle_pole_of_laplace_approximation_is_not_converged():
    rng = np.random.default_rng(0)
    y = np.repeat(rng.normal(0, 3, 30), 2) + np.tile([-1, 1], 30) * rng.uniform(0.2, 1.2, 60)
    fit = fs.Model("y ~ 1 + (1 | g); nu = 1.5", {"y": y, "g": np.arange(60) // 2}, "student").mle()
    assert not fit.convergence.converged and "Laplace approximation" in fit.convergence.problems[0]
