"""Means and random draws from a log density of unknown support, location and shape.

No result is returned unless the density sums or integrates to 1 over the range that was searched.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.stats.interpolation import evaluate_by_interpolation, find_extreme_indices

_MASS_TOLERANCE, _COMPLETE_MASS_TOLERANCE, _NEGLIGIBLE_MASS = 1e-6, 1e-11, 1e-13
_MAX_TERMS = 200_000
_MAX_BLOCK_LENGTH, _BLOCK_SIZE = 64, 4096  # the terms that are evaluated at once for one series, and for all series
_SAMPLE_SIZE = 32  # the evenly spaced elements on which a simple formula for the mean is tested
_FORMULA_TOLERANCE = 1e-7
_QUADRATURE_CHUNK_SIZE = 1024
_POINT_MASS_CANDIDATES = (0.0, 1.0)  # of hurdle, zero-inflated and zero-one-inflated families


@dataclass(frozen=True)
class OpaqueDensity:
    """The function `log_density(y, *arguments)` of the family `name`, which was fitted to the responses `observed`.

    The methods take flat arrays of equal length. A range is from `lower`, exclusive, to `upper`, and the density has
    the probability `exp(log_mass)` in it.
    """

    name: str
    log_density: Callable[..., Array]
    is_discrete: bool
    observed: Array

    def compute_mean(self, lower: Array, upper: Array, log_mass: Array, arguments: Sequence[Array], mu: Array) -> Array:
        """Return the mean in each range.

        If `mu`, or its product with one of the `arguments` or its complement, equals the computed mean on a sample of
        the elements that includes the extremes of every input, that formula gives the other elements. Otherwise a
        validated polynomial may give them.
        """
        inputs = [lower, upper, log_mass, mu, *arguments]
        sample = np.union1d(np.linspace(0, mu.size - 1, _SAMPLE_SIZE).astype(int), find_extreme_indices(inputs))
        compute = self._sum_mean if self.is_discrete else self._integrate_mean
        compute(*(values[:1] for values in inputs))  # an invalid density fails sooner on one element
        sample_means = compute(*(values[sample] for values in inputs))
        tolerance = _FORMULA_TOLERANCE * (np.abs(sample_means) + 1e-3 * np.std(self.observed))
        for formula in (mu, *(mu * factor for argument in arguments for factor in (argument, 1 - argument))):
            if (np.abs(formula[sample] - sample_means) <= tolerance).all():
                return formula
        return evaluate_by_interpolation(
            lambda indices: compute(*(values[indices] for values in inputs)), [lower, upper, *arguments]
        )

    def draw_integers(
        self, lower: Array, upper: Array, log_mass: Array, arguments: Sequence[Array], rng: np.random.Generator
    ) -> Array:
        """Draw an integer in each range with `rng`, by accumulating probabilities up to a uniform variate."""
        sample = np.linspace(0, lower.size - 1, min(lower.size, _SAMPLE_SIZE)).astype(int)
        for indices in (sample[:1], sample):
            self._sum_mean(*(values[indices] for values in (lower, upper, log_mass, lower, *arguments)))
        targets, draws = rng.random(lower.size) * (1 - _MASS_TOLERANCE), np.full(lower.size, np.nan)
        for indices, k, _, masses in self._scan_masses(lower, upper, log_mass, arguments, targets):
            is_reached = masses >= targets[indices]
            draws[indices] = np.where(is_reached[-1], k[is_reached.argmax(axis=0), np.arange(len(indices))], np.nan)
        if np.isnan(draws).any():
            raise self._make_mass_error("sum to less than 1")
        return draws

    def _scan_masses(
        self, lower: Array, upper: Array, log_mass: Array, arguments: Sequence[Array], targets: Array
    ) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yield the active elements, with a block of integers and their single and cumulative probabilities.

        The scan starts at the integer in range that is nearest to 0. It is upward, or alternates between the directions
        if the range or a response is negative. An element is active until its mass reaches `targets` or stops growing.
        """
        start = np.clip(0, lower + 1, upper)
        is_two_sided = self.observed.min() < 0 or (np.isfinite(lower) & (lower < -1)).any() or (upper < 0).any()
        max_gap = (1 + is_two_sided) * (500 + 2 * np.abs(self.observed).max())
        indices, masses, gaps, term_count = np.arange(lower.size), np.zeros(lower.size), np.zeros(lower.size), 0
        while len(indices) and term_count < _MAX_TERMS:
            steps = term_count + np.arange(np.clip(_BLOCK_SIZE // len(indices), 2, _MAX_BLOCK_LENGTH))
            offsets = (steps + 1) // 2 * np.where(steps % 2, 1, -1) if is_two_sided else steps
            k = start[indices] + offsets[:, None]
            is_inside = (k > lower[indices]) & (k <= upper[indices])
            terms = np.exp(self._compute_log_densities(k, is_inside, indices, log_mass, arguments))
            cumulative = masses[indices] + np.cumsum(terms, axis=0)
            # Beyond its support, a user's formula may have any value.
            terms = np.where(np.vstack([masses[indices], cumulative[:-1]]) < targets[indices], terms, 0)
            cumulative = masses[indices] + np.cumsum(terms, axis=0)
            yield indices, k, terms, cumulative
            gaps[indices] = np.where(terms.max(axis=0) > _NEGLIGIBLE_MASS, 0, gaps[indices] + len(steps))
            masses[indices], term_count = cumulative[-1], term_count + len(steps)
            allowed_gaps = np.where(cumulative[-1] > 1 - _MASS_TOLERANCE, 1, max_gap)
            indices = indices[(cumulative[-1] < targets[indices]) & (gaps[indices] < allowed_gaps)]

    def _sum_mean(self, lower: Array, upper: Array, log_mass: Array, _: Array, *arguments: Array) -> Array:
        """Return the mean of a discrete response in each range."""
        masses, moments = np.zeros((2, lower.size))
        targets = np.full(lower.size, 1 - _COMPLETE_MASS_TOLERANCE)
        for indices, k, terms, cumulative in self._scan_masses(lower, upper, log_mass, arguments, targets):
            masses[indices], moments[indices] = cumulative[-1], moments[indices] + (k * terms).sum(axis=0)
        if (is_invalid := ~(np.abs(masses - 1) < _MASS_TOLERANCE)).any():
            raise self._make_mass_error(f"sum to {masses[is_invalid][0]:.6g} instead of 1")
        return moments / masses

    def _integrate_mean(self, lower: Array, upper: Array, log_mass: Array, mu: Array, *arguments: Array) -> Array:
        """Return the mean of a continuous response in each range, trying the usual supports that hold the responses."""
        means = np.full(lower.size, np.nan)
        for low, high in ((0, 1), (0, math.inf), (-math.inf, math.inf)):
            if low <= self.observed.min() and self.observed.max() <= high:
                pending = np.flatnonzero(np.isnan(means))
                for first in range(0, len(pending), _QUADRATURE_CHUNK_SIZE):
                    indices = pending[first : first + _QUADRATURE_CHUNK_SIZE]
                    bounds = np.maximum(lower[indices], low), np.minimum(upper[indices], high)
                    inputs = [argument[indices] for argument in arguments]
                    means[indices] = self._integrate_range(*bounds, log_mass[indices], mu[indices], inputs)
        if np.isnan(means).any():
            raise self._make_mass_error("do not integrate to 1 with a finite mean")
        return means

    def _integrate_range(
        self, lower: Array, upper: Array, log_mass: Array, mu: Array, arguments: Sequence[Array]
    ) -> Array:
        """Return the mean in each range, or NaN if quadrature fails or finds a mass other than 1.

        The range is mapped to the real line and split at the mode, where a density may have a kink. If the response
        takes the value 0 or 1 and the integral is below 1, the density there counts as the probability of a point mass.
        """
        from scipy.integrate import tanhsinh
        from scipy.optimize.elementwise import bracket_minimum, find_minimum

        points = np.intersect1d(_POINT_MASS_CANDIDATES, self.observed)

        def evaluate(t: Array, indices: Array) -> tuple[Array, Array]:
            t, indices = np.broadcast_arrays(t, indices.astype(int))
            y, jacobian = _map_to_range(t, lower[indices], upper[indices])
            is_inside = (y > lower[indices]) & (y < upper[indices]) & ~np.isin(y, points)
            log_densities = self._compute_log_densities(y, is_inside, indices, log_mass, arguments) + np.log(jacobian)
            return y, np.nan_to_num(log_densities, nan=-1e300, neginf=-1e300, posinf=-1e300)

        def compute_objective(t: Array, indices: Array) -> Array:
            return -evaluate(t, indices)[1]

        def compute_integrand(
            u: Array, indices: Array, power: Array, center: Array, width: Array, origin: Array
        ) -> Array:
            y, log_densities = evaluate(center + width * u, indices)
            densities = np.exp(log_densities) * np.abs(width)
            return np.where(densities > 0, densities * (y - origin) ** power, 0)

        indices = np.arange(lower.size)
        with np.errstate(all="ignore"):
            quantiles = np.quantile(self.observed, np.linspace(0, 1, 7))[:, None]
            starts = _map_to_real_line(np.vstack([mu, np.broadcast_to(quantiles, (7, mu.size))]), lower, upper)
            starts = np.nan_to_num(starts, nan=0, posinf=0, neginf=0)
            center = starts[evaluate(starts, indices)[1].argmax(axis=0), indices]
            bracket = bracket_minimum(compute_objective, center, args=(indices,), maxiter=60)
            mode = find_minimum(compute_objective, bracket.bracket, args=(indices,))
            center = np.where(np.isfinite(mode.x), mode.x, center)
            origin, log_density = evaluate(center, indices)
            widths = np.exp(-log_density) * np.array([-1, 1])[:, None]
            powers = np.array([0, 1])[:, None, None]
            result = tanhsinh(
                compute_integrand,
                0,
                np.inf,
                args=(indices, powers, center, widths, origin),
                minlevel=4,
                maxlevel=9,
                rtol=1e-9,
                atol=1e-300,
            )
            mass, moment = result.integral.sum(axis=1)
            is_accurate = (result.error.sum(axis=1) < _MASS_TOLERANCE * np.abs(result.integral).sum(axis=1)).all(axis=0)
            # A mean that depends on values this far out is infinite, and was cut off by overflow.
            tails = compute_integrand(np.asarray(1e30), indices, powers[1], center, widths, origin) * 1e30
            is_finite = np.abs(tails).sum(axis=0) < _MASS_TOLERANCE * np.abs(result.integral[1]).sum(axis=0)
            y = np.broadcast_to(points[:, None], (len(points), lower.size))
            is_point_mass = (lower <= y) & (y <= upper) & (mass <= 1 - _MASS_TOLERANCE)
            point_masses = np.exp(self._compute_log_densities(y, is_point_mass, indices, log_mass, arguments))
            total_mass = mass + point_masses.sum(axis=0)
            means = (origin * mass + moment + (y * point_masses).sum(axis=0)) / total_mass
            return np.where(is_accurate & is_finite & (np.abs(total_mass - 1) < _MASS_TOLERANCE), means, np.nan)

    def _compute_log_densities(
        self, y: Array, is_inside: Array, indices: Array, log_mass: Array, arguments: Sequence[Array]
    ) -> Array:
        """Return the log density at `y` for the elements `indices`, relative to `log_mass`, where `is_inside`."""
        log_densities, selected = np.full(y.shape, -np.inf), np.broadcast_to(indices, y.shape)[is_inside]
        values = self.log_density(y[is_inside], *(argument[selected] for argument in arguments))
        log_densities[is_inside] = np.where(np.isnan(values), -np.inf, values - log_mass[selected])
        return log_densities

    def _make_mass_error(self, problem: str) -> FrmstanError:
        """Return the error for probabilities that have the `problem`."""
        return FrmstanError(
            f"The mean and distribution of the {self.name} family cannot be derived from its density, because the "
            f"probabilities {problem} for some draws and rows. Include all normalizing constants, or pass the range "
            f"of the response as custom_family(support=). Or define the Stan functions {self.name}_mean, for expected "
            f"values, and {self.name}_rng, for random draws."
        )


def _map_to_range(t: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Map the real numbers `t` to the range from `lower` to `upper`. Return the values and the Jacobians."""
    has_lower, has_upper, growth = np.isfinite(lower), np.isfinite(upper), np.exp(t)
    conditions = [has_lower & has_upper, has_lower, has_upper]
    width = upper - lower
    values = np.select(conditions, [lower + width / (1 + 1 / growth), lower + growth, upper - growth], t)
    return values, np.select(conditions, [width / (2 + growth + 1 / growth), growth, growth], 1)


def _map_to_real_line(y: Array, lower: Array, upper: Array) -> Array:
    """Invert `_map_to_range` at `y`."""
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    above, below = np.log(y - lower), np.log(upper - y)
    return np.select([has_lower & has_upper, has_lower, has_upper], [above - below, above, below], y)
