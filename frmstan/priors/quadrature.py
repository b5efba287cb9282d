"""Adaptive quadrature of a univariate prior density that is known only as code: its mass, and draws from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array

_MAGNITUDES = np.logspace(-12, 12, 481)
_MAX_REFINEMENTS, _MAX_POINT_COUNT = 40, 20_000
_INTERVAL_TOLERANCE, _NORMALIZATION_TOLERANCE = 1e-8, 1e-3


@dataclass(frozen=True, eq=False)
class TabulatedDensity:
    """The density whose log `compute_log_density` returns at an array of points, truncated at `bounds`.

    `hints` are points near which it may have a narrow peak.
    """

    compute_log_density: Callable[[Array], Array]
    bounds: Bounds
    hints: Sequence[float]

    @property
    def is_normalized(self) -> bool:
        """Whether the density integrates to 1 without its bounds, which also shows that no peak was missed."""
        return bool(abs(self._table[1][-1] - 1) < _NORMALIZATION_TOLERANCE)

    def compute_log_mass(self) -> float:
        """Return the log probability within `bounds`."""
        return float(np.log(np.diff(np.interp(self.bounds.endpoints, *self._table))[0]))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` draws within `bounds` from `rng`, by inverting the CDF."""
        points, cdf = self._table
        lower, upper = map(float, np.interp(self.bounds.endpoints, points, cdf))
        return np.interp(rng.uniform(lower, upper, count), cdf, points)

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        """A grid and the CDF on it. An interval is bisected until the trapezoid and midpoint rules agree."""
        points = np.unique([0, *_MAGNITUDES, *-_MAGNITUDES, *self.hints, *self.bounds.endpoints])
        points = points[np.isfinite(points)]
        densities, is_open = self._compute_density(points), np.ones(len(points) - 1, dtype=bool)
        for _ in range(_MAX_REFINEMENTS):
            indices = np.flatnonzero(is_open)
            if not len(indices) or len(points) > _MAX_POINT_COUNT:
                break
            midpoints = (points[indices] + points[indices + 1]) / 2
            values, scale = self._compute_density(midpoints), np.trapezoid(densities, points)
            errors = np.abs(values - (densities[indices] + densities[indices + 1]) / 2) * np.diff(points)[indices]
            is_open[indices] = errors > _INTERVAL_TOLERANCE * min(scale, 1e3)
            is_open = np.insert(is_open, indices, is_open[indices])
            points, densities = np.insert(points, indices + 1, midpoints), np.insert(densities, indices + 1, values)
        return points, np.append(0, np.cumsum(np.diff(points) * (densities[1:] + densities[:-1]) / 2))

    def _compute_density(self, points: Array) -> Array:
        """Return the density at `points`, with 0 where it is undefined or has a pole."""
        with np.errstate(over="ignore"):
            return np.nan_to_num(np.exp(self.compute_log_density(points)), posinf=0)
