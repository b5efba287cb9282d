"""The kernel density estimate that the plots share."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from frmstan.plots.figure import estimate_density


def test_estimate_density_matches_direct_kernel_sum():
    values = np.random.default_rng(1).normal(size=200)
    grid, densities = estimate_density(values)
    bandwidth = 0.9 * min(values.std(ddof=1), stats.iqr(values) / 1.34) * 200**-0.2
    assert_allclose(densities, stats.norm.pdf(grid[:, None], values, bandwidth).mean(axis=1), atol=2e-3)
