"""Detects chains that are not in a mode, but in a spike, on a plateau or at a numerical artifact.

The density is unbounded in a spike, and stays positive up to infinity on a plateau. All three can have more mass than
any real mode, or infinite mass, so they are excluded before the mode weights are estimated.
"""

from collections.abc import Sequence

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array
from frmstan.sampling.adaptation import initial_values
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.density_check import compute_density_errors
from frmstan.sampling.modes.initial_points import InitialPointGenerator
from frmstan.sampling.modes.segments import ChainSegment, has_negligible_mass
from frmstan.sampling.recovery import compute_log_joint, recover_parameters

type SegmentGroups = list[list[ChainSegment]]

_MIN_DISTANCE_IN_SDS = 30
_PLATEAU_FACTOR, _PLATEAU_TOLERANCE = 1e6, 10  # even a Cauchy prior loses 27 in log density over this factor
# A plateau that is this far below the mode has negligible mass under any prior of a plausible width.
_NEGLIGIBLE_PLATEAU_DEPTH = 20
_SPIKE_WARNING = (
    "The density is unbounded as a scale parameter goes to 0, which can happen with tied responses. The posterior "
    "may be improper, and the draws do not cover that region. Give the scale a positive lower bound, such as the "
    "responses' resolution, or model rounded responses with interval censoring."
)
_PLATEAU_WARNING = (
    "The posterior is improper: the density stays nearly constant as a coefficient with a flat prior goes to "
    "infinity. The draws cover only the mode. Give the coefficients proper priors, such as "
    "prior(normal(0, 2), class = b), with dpar or nlpar for those of another formula."
)


class DegeneracyFilter:
    """Excludes degenerate groups of chain segments. `warning_message` is set if one shows an improper posterior."""

    def __init__(self, runner: PilotRunner, generator: InitialPointGenerator) -> None:
        self._runner, self._plan, self._generator = runner, runner.program.plan, generator
        self.warning_message = ""
        self.has_spike = False

    def filter_groups(self, groups: SegmentGroups) -> SegmentGroups:
        """Return `groups` without spikes, plateaus and numerical artifacts. At least one group remains."""
        if len(groups) > 1:
            groups = self._exclude_spikes(self._exclude_inaccurate(groups))
        is_plateau = self.find_plateaus([group[0] for group in groups])
        return [group for group, is_excluded in zip(groups, is_plateau, strict=True) if not is_excluded]

    def find_plateaus(self, segments: Sequence[ChainSegment]) -> list[bool]:
        """Return whether each of `segments` is on a plateau below the segment of highest density."""
        best = max(segments, key=lambda segment: (not segment.is_drifting, segment.median_log_density))
        # A plateau has appreciable mass only if its volume exceeds that of the best segment, so test only those.
        is_plateau = [
            segment.median_log_density < best.median_log_density
            and segment.log_mass_bounds[1] - segment.median_log_density
            > best.log_mass_bounds[1] - best.median_log_density + 3
            and self._is_on_plateau(segment.points[-1], best.points)
            for segment in segments
        ]
        depths = [
            best.median_log_density - segment.median_log_density
            for segment, is_flagged in zip(segments, is_plateau, strict=True)
            if is_flagged
        ]
        if min(depths, default=np.inf) < _NEGLIGIBLE_PLATEAU_DEPTH:
            self.warning_message = self.warning_message or _PLATEAU_WARNING
        return is_plateau

    def _is_on_plateau(self, point: Array, mode_points: Array) -> bool:
        """Return whether the parameters of `point` that are far from `mode_points` can grow at constant density."""
        values, ratios = recover_parameters(self._plan, np.vstack([point, mode_points[-20:]])), {}
        for parameter, draws in values.items():
            mode_draws = draws[1:] if len(draws) > 1 else draws
            limit = (
                np.abs(mode_draws.mean(axis=0)) + _MIN_DISTANCE_IN_SDS * mode_draws.std(axis=0) + np.finfo(float).tiny
            )
            is_unbounded = isinstance(parameter.constraint, Bounds) and len(parameter.constraint.finite_endpoints) < 2
            ratios[parameter] = is_unbounded * np.abs(draws[0]) / limit
        max_ratio = max(np.max(ratio, initial=0) for ratio in ratios.values())
        if not max_ratio > 1:
            return False
        # Evaluate the point unchanged, with its most distant parameters scaled up, and with all distant ones scaled up.
        thresholds = (np.inf, max(max_ratio / 100, 1), 1)
        scaled = {
            parameter: np.stack([values[parameter][0] * _PLATEAU_FACTOR ** (ratio > limit) for limit in thresholds])
            for parameter, ratio in ratios.items()
        }
        try:
            log_joints = compute_log_joint(self._plan.model, Evaluator(scaled))
        except np.linalg.LinAlgError, FrmstanError:
            return False
        return bool(np.any(log_joints[1:] > log_joints[0] - _PLATEAU_TOLERANCE))

    def _exclude_spikes(self, groups: SegmentGroups) -> SegmentGroups:
        """Exclude the `groups` in which a scale parameter is collapsing to 0, unless there are no others."""
        reference = self._generator.scale_reference_point
        group_shrinkages = [
            (group, initial_values.compute_log_shrinkage(self._plan, group[0].location, reference)) for group in groups
        ]
        collapsed = [
            group for group, shrinkage in group_shrinkages if shrinkage > initial_values.COLLAPSED_LOG_SHRINKAGE
        ]
        highest = max(collapsed, key=lambda group: group[0].median_log_density, default=None)
        # Several chains that mix well at one tiny scale have found a proper mode.
        if highest is None or (len(highest) > 1 and not highest[0].is_drifting and not highest[0].is_mixing_slowly):
            return groups
        regular = [group for group in groups if group not in collapsed]
        if any(all(group[0].local_log_mass > other[0].log_mass for other in regular) for group in collapsed):
            self.warning_message, self.has_spike = _SPIKE_WARNING, True
            limit = initial_values.COLLAPSED_LOG_SHRINKAGE / 3  # a chain beyond this limit is approaching the spike
            regular = [group for group, shrinkage in group_shrinkages if shrinkage < limit and not group[0].is_drifting]
        return regular or groups[:1]

    def _exclude_inaccurate(self, groups: SegmentGroups) -> SegmentGroups:
        """Exclude the `groups` in which overflow or cancellation makes the engine's log density far too high."""
        accurate: SegmentGroups = []
        for group in groups:
            if (accurate and has_negligible_mass(group, accurate)) or not self._is_overestimated(group[0].points[-1]):
                accurate.append(group)
        return accurate or groups

    def _is_overestimated(self, point: Array) -> bool:
        """Return whether the engine's log density at `point` exceeds the model's by more than 1."""
        points = np.array([self._generator.center, point])
        try:
            return bool(compute_density_errors(self._plan, points, self._runner.compute_log_densities(points))[1] > 1)
        except np.linalg.LinAlgError, FrmstanError:  # the reference log density cannot be computed at this point
            return False
