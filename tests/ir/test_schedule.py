"""The evaluation schedule, and the interpreters that are built on it."""

import numpy as np

from frmstan.ir.compiled_function import CompiledFunction
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Data, Parameter, let
from frmstan.ir.functions.elementwise import exp
from frmstan.ir.schedule import EvaluationSchedule, make_operation

SLOPE = Parameter("slope", REAL)
X = Data("x", np.array([1, 2, 3]), shape=(3,), kind="int")
PREDICTOR = let("predictor", SLOPE * X + 1)
OUTPUTS = [PREDICTOR, exp(PREDICTOR) * PREDICTOR, X]
SLOPES = np.array([0.5, -1.0, 2.0])  # as many draws as rows, so that a misaligned axis still broadcasts


def test_schedule_after_run_retains_only_outputs():
    schedule = EvaluationSchedule(OUTPUTS, lambda node: bool(node.args), make_operation)
    values = {node: Evaluator({SLOPE: SLOPES})(node) for node in schedule.inputs}
    schedule.run(values)
    assert set(values) == set(OUTPUTS)


def test_interpreters_with_shared_nodes_match_numpy():
    predictor = np.outer(SLOPES, X.value) + 1
    expected = [predictor, np.exp(predictor) * predictor, X.value[None]]
    function = CompiledFunction(OUTPUTS, [SLOPE])
    function([-SLOPES])  # must not affect the next call
    for results in (Evaluator({SLOPE: SLOPES}).evaluate_all(*OUTPUTS), function([SLOPES])):
        for result, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, reference, strict=True)
