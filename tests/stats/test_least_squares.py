"""The batched least-squares fits against `np.linalg.lstsq`."""

import numpy as np
import pytest

from frmstan.stats.least_squares import fit_weighted_least_squares


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e9, 1), (0, 1e-8), (0, 1e8)])
def test_weighted_least_squares_in_any_units_matches_lstsq(offset, unit):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(40), rng.normal(size=(40, 2))])
    target, weights = rng.normal(size=40), rng.exponential(size=(3, 40))
    _, residuals = fit_weighted_least_squares(design * [1, unit, 1], target + offset, weights)
    for row, factors in zip(residuals, np.sqrt(weights), strict=True):
        expected = target - design @ np.linalg.lstsq(design * factors[:, None], target * factors)[0]
        np.testing.assert_allclose(row, expected, atol=1e-5 if offset else 1e-10)


def test_weighted_least_squares_with_empty_column_uses_pooled_coefficient():
    design, target = np.repeat(np.eye(2), 2, axis=0), np.array([1.0, 3, 10, 20])
    coefficients, _ = fit_weighted_least_squares(design, target, np.array([[1.0, 0, 0, 0]]))
    np.testing.assert_allclose(coefficients, [[1, 15]])
