"""The IR's NumPy evaluation, derivatives and constraints, against Stan and finite differences."""

import numpy as np
import pytest

from frmstan.codegen.program import Program
from frmstan.engines.stanli.engine import load_stanli_model
from frmstan.families.distributions.discrete import poisson
from frmstan.ir.constraints.bounds import REAL, Bounds, CholeskyFactorCorr
from frmstan.ir.derivatives import build_derivative
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Data, Function, Parameter, Size, const, let
from frmstan.ir.functions import elementwise as f
from frmstan.ir.model import Density, ModelIR
from frmstan.passes.plan import Plan

FUNCTIONS = sorted(
    {function for name, function in vars(f).items() if isinstance(function, Function) and not name.startswith("_")},
    key=lambda function: function.name,
)


def build_stan_model(parameter, expr):
    model = ModelIR((), (parameter,), (), (Density("likelihood", expr),), (), {}, ())
    program = Program.from_plan(Plan.from_model(model, {}, is_optimized=False), [])
    return load_stanli_model(program.code, program.build_data())


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
def test_function_value_and_derivative_match_stan_and_finite_differences(function):
    size = Size("N", 3)
    x, other = Parameter("x", REAL, shape=(size,)), Data("other", np.array([0.1, 0.15, 0.05]), shape=(size,))
    point = np.array([0.3, 0.45, 0.8]) + {"acosh": 1, "log1m_exp": -1}.get(function.name, 0)
    arguments = (f.greater(other, 0.07), x, 2 * x) if function is f.where else (x, other)[: function.arity]
    if function in (f.logical_and, f.logical_or):
        arguments = (f.greater(x, 0.4), f.greater(other, 0.12))
    expr = function(*arguments) * f.exp(x)

    def evaluate_at(expr, point):
        return Evaluator({x: point[None]})(expr)[0]

    value, gradient = build_stan_model(x, expr).log_prob_grad(point)
    np.testing.assert_allclose(value, evaluate_at(expr, point).sum(), rtol=1e-9)
    np.testing.assert_allclose(evaluate_at(build_derivative(expr, x), point), gradient, rtol=1e-4)
    differences = (evaluate_at(expr, point + 1e-6) - evaluate_at(expr, point - 1e-6)) / 2e-6
    np.testing.assert_allclose(evaluate_at(build_derivative(expr, x), point), differences, rtol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: f.sign(x) / 2,
        lambda x: f.where(f.greater(x, 0), 1, 3) / 2,
        lambda x: 1 / (f.where(f.greater(x, 0), 1, 3) + 1),
        lambda x: f.absolute(f.greater(x, 0) - 4) / 2,
        lambda x: f.greater(x, 0) / 2,
        lambda x: x / (const(86_400) * 365_000),
    ],
)
@pytest.mark.parametrize("shape", [(), (1,)])
def test_integer_arithmetic_in_stan_neither_truncates_nor_overflows(formula, shape):
    x, point = Parameter("x", REAL, shape=shape), np.full((1, *shape), 0.7)
    value, _ = build_stan_model(x, formula(x) * x).log_prob_grad(point.ravel())
    np.testing.assert_allclose(value, Evaluator({x: point})(formula(x) * x).sum())


def test_density_that_depends_on_parameter_through_comparison_is_not_dropped():
    size = Size("N", 2)
    x, y = Parameter("x", REAL, shape=(size,)), Data("y", np.array([3, 1]), shape=(size,), kind="int")
    stan_model = build_stan_model(x, poisson(f.exp(let("above", f.greater(x, 0)))).log_density(y))
    high, low = (stan_model.log_prob_grad(np.array([first, -1.0]))[0] for first in (1, -1))
    np.testing.assert_allclose(high - low, 3 - np.e + 1)


@pytest.mark.parametrize(
    ("constraint", "shape"),
    [(Bounds(1), (3,)), (Bounds(upper=2), (2, 2)), (Bounds(-1, 3), ()), (CholeskyFactorCorr(), (4, 4))],
)
def test_constraint_transform_and_jacobian_match_stan(constraint, shape):
    parameter = Parameter("x", constraint, shape=shape)
    unconstrained = np.random.default_rng(0).normal(size=(1, constraint.get_unconstrained_size(shape)))
    value, stan_model = constraint.constrain(unconstrained, shape), build_stan_model(parameter, parameter)
    np.testing.assert_allclose(
        stan_model.log_prob_grad(unconstrained[0])[0], value.sum() + constraint.compute_log_jacobian(value)[0]
    )
    np.testing.assert_allclose(stan_model.unconstrain({"x": value[0]}), unconstrained[0])
    np.testing.assert_allclose(constraint.unconstrain(value), unconstrained)
