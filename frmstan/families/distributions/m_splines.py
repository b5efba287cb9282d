"""M-splines, each of which integrates to 1, and their integrals (I-splines)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array

_BISECTION_STEPS, _NEWTON_STEPS = 12, 3


@dataclass(frozen=True, eq=False)
class MSplineBasis:
    """The M-splines of `degree` on the knot vector `knots`, without the first `dropped_count`."""

    knots: Array
    degree: int
    dropped_count: int

    @cached_property
    def breakpoints(self) -> Array:
        """The distinct knots."""
        return np.unique(self.knots)

    @cached_property
    def _splines(self) -> Any:
        from scipy.interpolate import BSpline

        knots, order = self.knots, self.degree + 1
        return BSpline(knots, np.diag(order / (knots[order:] - knots[:-order]))[:, self.dropped_count :], self.degree)

    @cached_property
    def _integrals(self) -> Any:
        return self._splines.antiderivative()

    @cached_property
    def _taylor_coefficients(self) -> Array:
        """The coefficients of the integrals at the start of each knot interval: intervals by powers by splines."""
        powers = range(self.degree + 2)
        return np.stack([self._integrals(self.breakpoints[:-1], power) / math.factorial(power) for power in powers], 1)

    def evaluate_basis(self, times: Array, integrate: bool) -> Array:
        """Return the splines at `times`, or with `integrate` their integrals, along a new last axis."""
        first_knot, last_knot = self.knots[[0, -1]]
        if (is_out_of_range := np.isfinite(times) & (times > last_knot)).any():
            raise FrmstanError(
                f"The baseline hazard is defined only up to {last_knot:.6g}, just past the last time in the training "
                f"data, so {times[is_out_of_range][0]:.6g} is out of range. Use earlier times, or extrapolate with a "
                "parametric family such as weibull."
            )
        clipped = np.clip(times, first_knot, last_knot)
        return self._integrals(clipped) if integrate else self._splines(clipped) * (times >= first_knot)[..., None]

    def evaluate_sum(self, times: Array, weights: Sequence[Array], integrate: bool) -> Array:
        """Return the sum of `evaluate_basis(times, integrate)` with `weights`, which broadcast against `times`."""
        basis = np.moveaxis(self.evaluate_basis(times, integrate), -1, 0)
        return np.asarray(sum(values * weight for values, weight in zip(basis, weights, strict=True)))

    def invert_integral(self, targets: Array, weights: Sequence[Array]) -> Array:
        """Return the times at which the sum of the integrals with `weights` is `targets`, at most the last knot."""
        stacked_weights = np.stack(weights, axis=-1)
        interval_indices = (targets[..., None] > stacked_weights @ self._taylor_coefficients[1:, 0].T).sum(axis=-1)
        coefficients = np.einsum("...pk,...k->p...", self._taylor_coefficients[interval_indices], stacked_weights)
        coefficients[0] -= targets
        polynomial = np.polynomial.polynomial
        lower, width = np.zeros(targets.shape), np.diff(self.breakpoints)[interval_indices]
        for _ in range(_BISECTION_STEPS):
            width /= 2
            lower += width * (polynomial.polyval(lower + width, coefficients, tensor=False) < 0)
        offset, derivative = lower + width / 2, polynomial.polyder(coefficients)
        for _ in range(_NEWTON_STEPS):
            residual, slope = (polynomial.polyval(offset, terms, tensor=False) for terms in (coefficients, derivative))
            offset = np.clip(offset - residual / np.maximum(slope, np.finfo(float).tiny), lower, lower + width)
        last_knot = self.knots[-1]
        times = np.minimum(self.breakpoints[interval_indices] + offset, last_knot)
        return np.where(targets < stacked_weights.sum(axis=-1), times, last_knot)
