"""Partitions the parameter space into one region per mode.

For any partition, the posterior is exactly the mixture of its restrictions to the regions, weighted by their masses. A
good partition has its boundaries where the density is low, so that the chains of a mode cover its entire region.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from frmstan.ir.expr import Array

_MIN_DRAWS_PER_COORDINATE = 20  # for a dense covariance


class ModePartition:
    """A partition whose boundaries are Fisher's linear discriminants between the `samples` of each pair of modes."""

    def __init__(self, samples: Sequence[Array]) -> None:
        self._region_count = len(samples)
        self._boundaries = {pair: _fit_boundary(*(samples[index] for index in pair)) for pair in self._list_pairs()}

    def assign_regions(self, points: Array) -> Array:
        """Return the region of each of `points`, whose last axis has the coordinates, or -1 if it is not finite."""
        margins = np.full((self._region_count, *points.shape[:-1]), np.inf)
        with np.errstate(invalid="ignore"):
            for (first, second), (origin, direction) in self._boundaries.items():
                margin = (points - origin) @ direction
                margins[first], margins[second] = np.fmin(margins[first], margin), np.fmin(margins[second], -margin)
        return np.where(np.isfinite(points).all(axis=-1), margins.argmax(axis=0), -1)

    def is_in_region(self, region: int, points: Array) -> Array:
        return self.assign_regions(points) == region

    def _list_pairs(self) -> list[tuple[int, int]]:
        return list(combinations(range(self._region_count), 2))


def _fit_boundary(first: Array, second: Array) -> tuple[Array, Array]:
    """Return a point on the boundary, and its normal towards `first` in units of the two samples' sds."""
    scales = np.sqrt(first.var(axis=0) + second.var(axis=0)) + np.finfo(float).tiny
    difference = first.mean(axis=0) - second.mean(axis=0)
    direction = difference / scales
    if min(len(first), len(second)) > _MIN_DRAWS_PER_COORDINATE * len(scales):
        covariance = np.cov((first / scales).T) + np.cov((second / scales).T)
        direction = np.linalg.solve(covariance + 1e-6 * np.eye(len(scales)), direction)
    direction = direction / scales
    first_sd, second_sd = ((sample @ direction).std() + np.finfo(float).tiny for sample in (first, second))
    total_sd = first_sd + second_sd
    return second.mean(axis=0) + difference * second_sd / total_sd, direction / total_sd
