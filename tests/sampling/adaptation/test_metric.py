"""Estimation of the metric from points and their gradients."""

import numpy as np

from frmstan.sampling.adaptation.metric import Metric, estimate_metric


def test_estimate_metric_of_normal_posterior_is_exact_for_any_points():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(5, 5)) * [1, 10, 0.1, 1, 1]
    covariance, points = factor.T @ factor, rng.uniform(size=(2, 8, 5)) @ factor
    metric = estimate_metric(points, -points @ np.linalg.inv(covariance), Metric(np.ones(5)), 1000)
    np.testing.assert_allclose(metric.inv_metric, covariance, rtol=0.02)
