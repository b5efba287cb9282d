"""Log likelihoods and their derivatives at extreme parameters, against values from extreme_references.py."""

import json
from pathlib import Path

import numpy as np
import pytest
from families.examples import make_constant_posterior
from scipy import stats

import frmstan as fs
from frmstan.codegen.program import Program
from frmstan.engines.stanli.engine import load_stanli_model
from frmstan.families.distributions.log_tails import log_gamma_ccdf, log_gamma_cdf
from frmstan.families.registry import to_family
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.derivatives import build_derivative
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Data, Parameter, Size
from frmstan.ir.functions.elementwise import power
from frmstan.ir.model import Density, ModelIR
from frmstan.passes.plan import Plan
from frmstan.sampling.unconstrained import unconstrain_parameters

CASES = json.loads(Path(__file__).with_name("extreme_references.json").read_text())
TRIAL_COUNTS = {"binomial": 10_000, "beta_binomial": 12}
ROW_COUNT = 2
parametrize_cases = pytest.mark.parametrize(
    "case", CASES, ids=lambda case: f"{case['family']}-{case['kind']}-{case['y']}-{case['dpars']}"
)


def build_model(case, predictor="0 + x", **options):
    """Build a model of identical rows in which each dpar has one coefficient with a flat prior."""
    family = to_family(case["family"])
    additions = ["trials(n)"] if family.name in TRIAL_COUNTS else []
    if case["kind"] != "none":
        additions.append("cens(kind, y2)")
    formulas = [f"y | {' + '.join(additions)} ~ 0 + x" if additions else "y ~ 0 + x"]
    formulas += [f"{dpar.name} ~ {predictor}" for dpar in family.dpars[1:]]
    row = {
        "y": case["y"],
        "y2": case["y"] + 0.001,
        "kind": case["kind"],
        "n": TRIAL_COUNTS.get(family.name, 1),
        "x": 1.0,
    }
    data = {name: [value] * ROW_COUNT for name, value in row.items()}
    return fs.Model(fs.bf(*formulas), data, family, prior="flat", **options)


def map_to_coefficients(model, dpars):
    coefficients = [predictor.terms[0].coefficient for predictor in model.ir.predictors]
    return {coefficient: np.array([value], dtype=float) for coefficient, value in zip(coefficients, dpars, strict=True)}


@parametrize_cases
def test_numpy_log_likelihood_at_extreme_matches_reference(case):
    model = build_model(case)
    values, likelihood = map_to_coefficients(model, case["dpars"]), model.ir.responses[0].likelihood.expr
    gradient = [build_derivative(likelihood, coefficient) for coefficient in values]
    curvature = [build_derivative(*pair) for pair in zip(gradient, values, strict=True)]
    evaluate = Evaluator(values)
    assert evaluate(likelihood).flat[0] == pytest.approx(case["value"], rel=1e-9, abs=1e-6)
    gradient, curvature = ([evaluate(expr).flat[0] for expr in exprs] for exprs in (gradient, curvature))
    assert gradient == pytest.approx(case["gradient"], rel=1e-6, abs=1e-5)
    assert curvature == pytest.approx(case["curvature"], rel=1e-4, abs=1e-3)


@parametrize_cases
@pytest.mark.parametrize(("predictor", "rewrite"), [("0 + x", False), ("1", {"pool rows": True})], ids=str)
def test_stan_log_likelihood_at_extreme_matches_reference(case, predictor, rewrite):
    """Stan drops constants, so the value is checked as a difference from NumPy's at a nearby point."""
    if rewrite and (case["family"], case["kind"]) == ("gaussian", "none"):
        rewrite = True  # this case uses sufficient statistics, not row pooling
    model = build_model(case, predictor, rewrite=rewrite)
    stan_model, plan = load_stanli_model(model.stancode(), model.standata()), model._program.plan
    nearby_values = map_to_coefficients(model, np.array(case["dpars"]) * (1 - 1e-7))
    (value, gradient), (nearby_value, _) = (
        stan_model.log_prob_grad(unconstrain_parameters(plan, values)[0])
        for values in (map_to_coefficients(model, case["dpars"]), nearby_values)
    )
    expected = case["value"] - Evaluator(nearby_values)(model.ir.responses[0].likelihood.expr).flat[0]
    assert (value - nearby_value) / ROW_COUNT == pytest.approx(expected, rel=1e-7, abs=1e-6 + 1e-9 * abs(case["value"]))
    expected_gradient = unconstrain_parameters(plan, map_to_coefficients(model, case["gradient"]))[0]
    assert gradient / ROW_COUNT == pytest.approx(expected_gradient, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("tail", [log_gamma_cdf, log_gamma_ccdf], ids=["lower", "upper"])
def test_stan_gamma_tail_on_grid_matches_numpy(tail):
    """The grid crosses the boundaries between Stan's built-in function, the series and the continued fraction."""
    shapes, ratios = np.meshgrid([0.01, 0.7, 3.3, 9.5, 10.5, 60.5, 99.5, 180.5, 3000.5], np.geomspace(0.01, 100, 41))
    size = Size("N", shapes.size)
    x, a = (Parameter(name, REAL, shape=(size,)) for name in ("x", "a"))
    values = {x: (shapes * ratios).reshape(1, -1), a: shapes.reshape(1, -1)}
    ir = ModelIR((), (x, a), (), (Density("likelihood", tail(x, a)),), (), {}, ())
    program, evaluate = Program.from_plan(Plan.from_model(ir, {}, is_optimized=False), []), Evaluator(values)
    point = np.hstack(list(values.values()))[0]
    value, gradient = load_stanli_model(program.code, program.build_data()).log_prob_grad(point)
    assert value == pytest.approx(evaluate(tail(x, a)).sum(), rel=1e-12)
    expected = np.hstack([evaluate(build_derivative(tail(x, a), parameter)) for parameter in values])[0]
    np.testing.assert_allclose(gradient * point, expected * point, rtol=1e-3, atol=1e-4)


DOSES = np.array([0.0, 0, 1, 2, 4])


@pytest.mark.parametrize("rewrite", [False, {"pool rows": False}, {"pool rows": True}], ids=str)
@pytest.mark.parametrize(
    ("formula", "family", "y", "log_probability"),
    [
        ("y ~ 0 + dose", "poisson('identity')", [0, 0, 1, 0, 2], lambda y, mu: stats.poisson.logpmf(y, mu)),
        (
            "y ~ 0 + dose",
            "geometric('identity')",
            [0, 0, 1, 0, 2],
            lambda y, mu: stats.geom.logpmf(y + 1, 1 / (1 + mu)),
        ),
        ("y ~ 0 + dose", "bernoulli('identity')", [0, 0, 1, 0, 1], lambda y, mu: stats.bernoulli.logpmf(y, mu)),
        ("y | trials(3) ~ 0 + dose", "binomial('identity')", [0, 0, 1, 0, 2], lambda y, p: stats.binom.logpmf(y, 3, p)),
        (
            "y | trials(3) ~ 0 + dose",
            "binomial('log')",
            [3, 3, 1, 0, 2],
            lambda y, eta: stats.binom.logpmf(y, 3, np.exp(eta)),
        ),
    ],
)
def test_certain_outcome_has_zero_log_likelihood_and_finite_gradient(formula, family, y, log_probability, rewrite):
    slope, y = -0.2 if "log" in family else 0.2, np.array(y)
    model = fs.Model(formula, {"y": y, "dose": DOSES}, family, rewrite=rewrite)
    values, likelihood = map_to_coefficients(model, [slope]), model.ir.responses[0].likelihood.expr
    np.testing.assert_allclose(Evaluator(values)(likelihood)[0], log_probability(y, slope * DOSES), atol=1e-12)
    above, below = (log_probability(y, (slope + step) * DOSES).sum() for step in (1e-6, -1e-6))
    stan_gradient = load_stanli_model(model.stancode(), model.standata()).log_prob_grad(np.array([slope]))[1][0]
    numpy_gradient = Evaluator(values)(build_derivative(likelihood, *values)).sum()
    assert [stan_gradient, numpy_gradient] == pytest.approx([(above - below) / 2e-6] * 2, rel=1e-6)


def test_power_of_zero_base_has_zero_derivatives():
    midpoint, exponent = Parameter("midpoint", REAL), Parameter("exponent", REAL)
    hill = power(Data("dose", np.zeros(1), shape=(1,)) / midpoint, exponent)
    evaluate = Evaluator({midpoint: np.array([2.0]), exponent: np.array([0.7])})
    assert [evaluate(build_derivative(hill, parameter)).item() for parameter in (midpoint, exponent)] == [0, 0]


def test_normal_truncation_with_distant_bound_keeps_near_bound():
    model = fs.Model("y | trunc(lb = 0.3, ub = 1e18) ~ 1", {"y": [1.0, 2.0]})
    expected = stats.truncnorm.logpdf([1, 2], 0.3, np.inf)
    np.testing.assert_allclose(make_constant_posterior(model, {"b_Intercept": 0, "sigma": 1}).log_lik()[0], expected)


def test_extreme_value_outside_support_has_zero_density():
    model = fs.Model("y ~ 1; xi = -2", {"y": [0.1, 0.2]}, "gen_extreme_value")
    assert make_constant_posterior(model, {"b_Intercept": 0, "sigma": 1}).log_lik({"y": [3.0]}).item() == -np.inf
