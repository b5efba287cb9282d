"""Evaluation of expensive functions by validated interpolation."""

import numpy as np
import pytest

from frmstan.stats.interpolation import evaluate_by_interpolation


@pytest.mark.parametrize(
    ("function", "is_smooth"),
    [
        (lambda a, b: np.exp(a + b**2 / 2), True),
        (lambda a, b: a * b - 1, True),
        (lambda a, b: np.abs(a) + b, False),
        (lambda a, b: a + (a > 3.3), False),
    ],
)
def test_evaluate_by_interpolation_matches_function_and_saves_calls_if_smooth(function, is_smooth):
    rng, counts = np.random.default_rng(1), []
    a, b = rng.normal(size=8000), rng.lognormal(-1, 0.2, 8000)

    def compute_values(indices):
        counts.append(len(indices))
        return function(a[indices], b[indices])

    np.testing.assert_allclose(evaluate_by_interpolation(compute_values, [a, b]), function(a, b), rtol=1e-5, atol=1e-6)
    assert (sum(counts) < 1000) == is_smooth
