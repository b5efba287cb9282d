"""Stan expressions as IR functions, evaluated by the embedded engine."""

import numpy as np
import pytest
from scipy import stats

from frmstan.engines.expression import Argument, StanExpression
from frmstan.errors import FrmstanError
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Symbol
from frmstan.ir.row_derivatives import RowDerivatives
from frmstan.stan_functions.calls import define_array_function, define_sampler, define_scalar_function

INTEGER, REAL = Argument(is_integer=True), Argument()
CHECKED_ROOT = """real checked_root(real x) {
  print("x; is ", x);  // a comment; with print(
  if (x < 0) reject("negative x: ", x);
  return sqrt(x);
}"""


def test_scalar_function_with_unbalanced_integers_matches_scipy():
    rng = np.random.default_rng(1)
    successes = rng.integers(0, 40, 400) * (rng.random(400) < 0.5)
    trials, probabilities = successes + rng.integers(0, 6, 400), rng.random((7, 400))
    function = define_scalar_function("f", StanExpression("binomial_lpmf({0} | {1}, {2})", (INTEGER, INTEGER, REAL)))
    expected = stats.binom.logpmf(successes, trials, probabilities)
    np.testing.assert_allclose(function.numpy(successes[None], trials[None], probabilities), expected, atol=1e-10)


@pytest.mark.parametrize(("is_log_probability", "rejected_value"), [(False, np.nan), (True, -np.inf)])
def test_scalar_function_with_reject_and_print_marks_only_rejected_elements(is_log_probability, rejected_value, capfd):
    expression = StanExpression("checked_root({0})", (REAL,), CHECKED_ROOT)
    x = np.random.default_rng(2).normal(2, 1, 300)
    values = define_scalar_function("checked_root", expression, is_log_probability).numpy(x)
    np.testing.assert_allclose(values, np.where(x < 0, rejected_value, np.sqrt(np.abs(x))))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("location", "scale"), [(0, 1), (1e4, 0.01), (1e-9, 1e5)])
def test_scalar_function_derivatives_at_any_scale_match_closed_form(location, scale):
    function = define_scalar_function("f", StanExpression("cauchy_lpdf({0} | {1}, {2})", (REAL,) * 3), True)
    symbols, z = [Symbol(name) for name in ("y", "mu", "sigma")], np.array([-2, 0.01, 1.5])
    derivatives = RowDerivatives(function(*symbols), symbols[1:])
    evaluate = Evaluator(dict(zip(symbols, np.broadcast_arrays(location + scale * z, location, scale), strict=True)))
    np.testing.assert_allclose(evaluate(derivatives.get_score(0)), 2 * z / (1 + z**2) / scale, rtol=1e-6)
    expected_curvature = -2 * (1 - z**2) / (1 + z**2) ** 2 / scale**2
    np.testing.assert_allclose(evaluate(derivatives.get_curvature(0, 0)), expected_curvature, rtol=1e-4)


def test_array_function_with_matrix_and_integer_arguments_matches_numpy():
    rng = np.random.default_rng(3)
    matrices, vectors, offsets = rng.normal(size=(30, 2, 3)), rng.normal(size=(30, 3)), rng.normal(size=(1, 4, 5))
    expression = StanExpression("({0} * {1})[{2}] + {3}[1, 2]", (REAL, REAL, INTEGER, Argument(is_data=True)))
    function = define_array_function("f", expression, lambda *args: args[2].shape, lambda *values: values[2].shape[1:])
    expected = np.matvec(matrices, vectors)[:, [1, 0, 1]] + offsets[0, 0, 1]
    np.testing.assert_allclose(function.numpy(matrices, vectors, np.array([[2, 1, 2]]), offsets), expected)


def test_sampler_with_same_seed_repeats_draws_from_distribution():
    draw = define_sampler(StanExpression("binomial_rng({0}, {1})", (INTEGER, REAL)))
    arguments = np.array([1, 10, 100]), np.full((4000, 3), 0.3)
    first, repeated, other = (draw(np.random.default_rng(seed), *arguments) for seed in (1, 1, 2))
    assert (first == repeated).all() and (first != other).any()
    np.testing.assert_allclose([first.mean(axis=0), first.var(axis=0)], np.outer([0.3, 0.21], arguments[0]), rtol=0.08)


def test_sampler_with_invalid_argument_raises_with_stan_message():
    draw = define_sampler(StanExpression("normal_rng(0, {0})", (REAL,)))
    with pytest.raises(FrmstanError, match=r"normal_rng\(\) failed for 1 of 2 values: .*Scale parameter is -1"):
        draw(np.random.default_rng(1), np.array([1.0, -1.0]))
