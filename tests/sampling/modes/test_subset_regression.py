"""Robust regression on subsets of the rows."""

import numpy as np

from frmstan.sampling.modes.subset_regression import _select_smallest, fit_least_trimmed_squares


def test_fit_least_trimmed_squares_with_many_columns_ignores_leverage_outliers():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(300), rng.normal(size=(300, 25))])
    y = design.sum(axis=1) + 0.1 * rng.normal(size=300)
    design[:75, 1], y[:75] = 8, -20
    coefficients, scales = fit_least_trimmed_squares(design, y, 3, rng)
    np.testing.assert_allclose(coefficients[0], 1, atol=0.1)
    assert scales[0] < 0.3


def test_select_smallest_with_ties_matches_stable_ranks():
    values, counts = np.random.default_rng(0).integers(4, size=(12, 10)), np.arange(1, 13)
    expected = values.argsort(axis=1, kind="stable").argsort(axis=1) < counts[:, None]
    np.testing.assert_array_equal(_select_smallest(values, counts), expected)
