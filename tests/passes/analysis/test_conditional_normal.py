"""Each representation of the precision factor gives the conditional distribution that dense linear algebra gives."""

import numpy as np
import pytest

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Data, const
from frmstan.passes.analysis.conditional_normal import (
    ConditionalNormal,
    DenseFactor,
    DiagonalFactor,
    SharedFactor,
    UnrolledFactor,
)
from frmstan.passes.analysis.unrolled_linalg import leave_unnamed

SIZE = 3


def make_data(values):
    return Data("values", values, shape=values.shape)


def make_factor(form, matrix):
    if form == "diagonal":
        return DiagonalFactor(make_data(np.diag(matrix)))
    if form == "dense":
        return DenseFactor(make_data(matrix))
    if form == "shared":
        return SharedFactor(make_data(matrix), const(2))
    return UnrolledFactor([[make_data(np.full(2, entry)) for entry in row] for row in matrix], leave_unnamed)


def pack_vector(form, values):
    """Convert `values`, levels by coefficients, to the layout of `form`."""
    if form == "unrolled":
        return [make_data(column) for column in values.T]
    return [make_data(values if form == "shared" else values[0])]


def unpack_vector(vector):
    return np.stack([evaluate_constant(expr) for expr in vector], axis=-1).reshape(-1, SIZE)


@pytest.mark.parametrize(("form", "level_count"), [("diagonal", 1), ("dense", 1), ("shared", 2), ("unrolled", 2)])
def test_conditional_normal_with_each_factor_matches_numpy(form, level_count):
    rng = np.random.default_rng(1)
    design = np.diag(rng.normal(size=SIZE)) if form == "diagonal" else rng.normal(size=(5, SIZE))
    precision = np.eye(SIZE) + design.T @ design
    factor = np.linalg.cholesky(precision)
    scaled_score, z = rng.normal(size=(2, level_count, SIZE))
    conditional = ConditionalNormal(make_factor(form, factor), pack_vector(form, scaled_score))

    u = conditional.transform(pack_vector(form, z))

    expected_mean = np.linalg.solve(precision, scaled_score.T).T
    np.testing.assert_allclose(unpack_vector(u), expected_mean + z @ np.linalg.inv(factor))
    np.testing.assert_allclose(unpack_vector(conditional.invert(u)), z)
    expected_log_jacobian = -0.5 * level_count * np.linalg.slogdet(precision).logabsdet
    np.testing.assert_allclose(evaluate_constant(conditional.log_jacobian), expected_log_jacobian)
