"""Short segments of chains: their location, their approximate posterior mass, and their clustering into modes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.expr import Array

_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)  # of one standard normal coordinate
_MAD_TO_SD = 1.4826
# A distance is the difference of two locations over the sum of their scales. A single distance of 2 separates them.
_NOISE_SQUARED_DISTANCE, _MAX_EXCESS, _EXCESS_PER_COORDINATE = 0.75, 3.25, 0.02
_MAX_AUTOCORRELATION = 0.95
_SLOW_AUTOCORRELATION = 0.8
_NEGLIGIBLE_LOG_MASS = 12.0


@dataclass(frozen=True, eq=False)
class ChainSegment:
    """Consecutive draws in sampler coordinates, with the log density and its gradient at each."""

    points: Array
    log_densities: Array
    gradients: Array

    @cached_property
    def location(self) -> Array:
        return np.median(self.points, axis=0)

    @cached_property
    def _sds(self) -> Array:
        return self.points.std(axis=0, ddof=1)

    @cached_property
    def _conditional_sds(self) -> Array:
        """The sd of each coordinate given the others, estimated from the gradients."""
        with np.errstate(all="ignore"):
            return np.mean(self.gradients**2, axis=0) ** -0.5

    @cached_property
    def _autocorrelations(self) -> Array:
        """The lag-1 autocorrelation of each coordinate."""
        with np.errstate(all="ignore"):
            ratios = np.mean(np.diff(self.points, axis=0) ** 2, axis=0) / (2 * self._sds**2)
        return np.clip(1 - np.nan_to_num(ratios), 0, _MAX_AUTOCORRELATION)

    @cached_property
    def scale(self) -> Array:
        """A robust sd for each coordinate, inflated for autocorrelation, which makes a short segment too narrow."""
        robust_sds = _MAD_TO_SD * np.median(np.abs(self.points - self.location), axis=0)
        sds = np.fmax(robust_sds, np.minimum(self._conditional_sds, 3 * self._sds))
        return sds / np.sqrt(1 - self._autocorrelations**2)

    @cached_property
    def median_log_density(self) -> float:
        return float(np.median(self.log_densities))

    @cached_property
    def typical_log_density_sd(self) -> float:
        """The sd of the log density for a normal posterior of this dimension, with a margin for low dimensions."""
        return math.sqrt(self.points.shape[1] / 2 + 1)

    @cached_property
    def is_drifting(self) -> bool:
        """Whether the log density varies more than it does within a typical set."""
        first, second = np.array_split(self.log_densities, 2)
        change = max(abs(first.mean() - second.mean()) / 2.5, self.log_densities.std() / 3)
        return not change < self.typical_log_density_sd

    @cached_property
    def is_mixing_slowly(self) -> bool:
        return bool(self._autocorrelations.max() > _SLOW_AUTOCORRELATION)

    @cached_property
    def log_mass_bounds(self) -> tuple[float, float]:
        """Bounds on the log mass: the log density plus the entropy, from the conditional and the marginal sds."""
        with np.errstate(divide="ignore"):
            sds = np.fmin(self._conditional_sds, self.scale), np.fmax(self._sds, self.scale)
            lower, upper = (self.median_log_density + float(np.sum(np.log(sd) + _NORMAL_ENTROPY)) for sd in sds)
        return lower, upper

    @property
    def local_log_mass(self) -> float:
        """A lower bound on the log mass from the gradients alone, for a chain that does not move."""
        with np.errstate(divide="ignore"):
            return self.median_log_density + float(np.sum(np.log(np.fmin(self._conditional_sds, 1))))

    @property
    def log_mass(self) -> float:
        return sum(self.log_mass_bounds) / 2


def is_separated(first: ChainSegment, second: ChainSegment, is_provisional: bool = False) -> bool:
    """Return whether the segments `first` and `second` are in different typical sets.

    With `is_provisional`, slowly mixing chains must be twice as far apart. A full run from both then detects any real
    difference, at less cost than estimating the mass of every part of a ridge.
    """
    factor = 2 if is_provisional and (first.is_mixing_slowly or second.is_mixing_slowly) else 1
    if abs(first.median_log_density - second.median_log_density) > 4 * factor * first.typical_log_density_sd:
        return True
    return has_distinct_location(first.location, factor * first.scale, second.location, factor * second.scale)


def has_distinct_location(location: Array, scale: Array, other_location: Array, other_scale: Array) -> bool:
    """Return whether `location` and `other_location` differ by more than noise, given `scale` and `other_scale`."""
    with np.errstate(all="ignore"):
        squared_distances = np.nan_to_num(((location - other_location) / (scale + other_scale)) ** 2, posinf=1e9)
    excess = np.maximum(squared_distances - _NOISE_SQUARED_DISTANCE, 0).sum()
    return bool(excess > _MAX_EXCESS + _EXCESS_PER_COORDINATE * len(location))


def cluster_segments(segments: Sequence[ChainSegment], is_provisional: bool) -> list[list[ChainSegment]]:
    """Group `segments` by mode, in order of decreasing mass. The first segment of a group is its representative."""
    groups: list[list[ChainSegment]] = []
    for segment in sorted(segments, key=lambda segment: (segment.is_drifting, -segment.log_mass)):
        group = next((group for group in groups if not is_separated(group[0], segment, is_provisional)), None)
        if group is None:
            groups.append([segment])
        else:
            group.append(segment)
    return sorted(groups, key=lambda group: -group[0].log_mass)


def has_negligible_mass(group: Sequence[ChainSegment], groups: Sequence[Sequence[ChainSegment]]) -> bool:
    """Return whether the mass of `group` is far below that of one of `groups`, whatever their correlations."""
    lower_bounds = [other[0].log_mass_bounds[0] for other in groups]
    margin = _NEGLIGIBLE_LOG_MASS + 2 * group[0].typical_log_density_sd
    return max(segment.log_mass_bounds[1] for segment in group) < max(lower_bounds) - margin
