"""The mode search, which finds the modes that have non-negligible posterior mass."""

from collections.abc import Sequence

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.sampling.adaptation.initial_values import has_bounded_density
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.adaptation.warmup import WarmupState
from frmstan.sampling.modes.degeneracy import DegeneracyFilter
from frmstan.sampling.modes.exploration import run_exploratory_chains
from frmstan.sampling.modes.initial_points import InitialPointGenerator
from frmstan.sampling.modes.label_switching import count_mixture_components
from frmstan.sampling.modes.mass import PosteriorMode, WeightedModes, estimate_mode_weights, make_mode
from frmstan.sampling.modes.optima import CONSENSUS_PROPORTION, OptimumScreen
from frmstan.sampling.modes.risks import find_multimodality_risks
from frmstan.sampling.modes.segments import ChainSegment, cluster_segments, has_negligible_mass

_MAX_BATCHES = 4
_MAX_MODES = 12
_MAX_CHEAP_SCREENING_SIZE = 100  # coordinates
_MAX_LOG_MASS_GAP = 4.0  # a mode within this log mass of the best one counts as significant
_REVISION_WINDOWS, _REVISION_WINDOW_LENGTH = 5, 30  # of each chain of a finished run
_INCOMPLETE_SEARCH_WARNING = (
    "The posterior has more modes than the mode search can track, so the draws may miss some of its mass. Use "
    "priors that identify the parameters, or a simpler model."
)


def describe_search_failure(cause: str) -> dict[str, str]:
    """Return the entry of `provenance["problems"]` for a search that gave no result because of `cause`."""
    return {
        "search": "The mode search failed, so the draws may miss a mode even if R-hat is acceptable. "
        f"Compare fits from several values of init. {cause}"
    }


class ModeSearch:
    """Runs the mode search on construction, and stores the result in `weighted_modes`.

    `suggested_points` are added to the initial points of the first batch of chains.
    """

    @np.errstate(all="ignore")  # chains from extreme initial points reach values whose squares overflow
    def __init__(self, runner: PilotRunner, suggested_points: Array | None = None) -> None:
        self._runner, self._plan = runner, runner.program.plan
        self._generator = InitialPointGenerator(runner)
        self._segments: list[ChainSegment] = []
        self.degeneracy_filter = DegeneracyFilter(runner, self._generator)
        self._is_incomplete = False
        self.chain_count = self.discarded_count = 0
        self._groups = self._explore_until_saturated(suggested_points)
        if self._groups:
            self.weighted_modes = self._estimate_weights(self._groups)
        else:  # the engine's own run may raise a more specific error
            center = self._generator.center[None]
            self.weighted_modes = WeightedModes([PosteriorMode(WarmupState.from_positions(runner, center), center)])

    @property
    def problems(self) -> dict[str, str]:
        """The search's warning messages, keyed by the kind of problem."""
        messages = {
            "improper": self.degeneracy_filter.warning_message,
            "modes": _INCOMPLETE_SEARCH_WARNING if self._is_incomplete else "",
        }
        if not self._groups:
            messages |= describe_search_failure("No exploratory chain returned usable draws.")
        return {kind: message for kind, message in messages.items() if message}

    @np.errstate(all="ignore")
    def revise_modes(self, points: Array, log_densities: Array) -> bool:
        """Search poorly mixing chains for further modes, and return whether `weighted_modes` has changed.

        `points` has the chains of all modes, with shape (chains, draws, coordinates), and `log_densities` their `lp__`.
        """
        window_stops = np.linspace(0, points.shape[1], _REVISION_WINDOWS + 1).astype(int)[1:]
        windows = [slice(max(stop - _REVISION_WINDOW_LENGTH, 0), stop) for stop in window_stops]
        segments = [
            ChainSegment(chain[window], chain_log_densities[window], self._runner.compute_gradients(chain[window]))
            for chain, chain_log_densities in zip(points, log_densities, strict=True)
            for window in windows
            if np.isfinite(chain[window]).all()
        ]
        mode_count, discarded_count = len(self.weighted_modes.modes), self.discarded_count
        if len(cluster_segments(segments, is_provisional=False)) <= mode_count:
            return False
        if mode_count > 1:  # a chain may have left a mode that the exploratory chains found
            segments += [group[0] for group in self._groups]
        try:
            weighted_modes = self._estimate_weights(self._select_groups(segments, is_provisional=False))
        except FrmstanError:  # keep the existing run, whose R-hat reports the problem
            weighted_modes = self.weighted_modes
        has_discarded = mode_count == 1 and self.discarded_count > discarded_count
        if weighted_modes is self.weighted_modes or not (len(weighted_modes.modes) > mode_count or has_discarded):
            self.discarded_count = discarded_count
            return False
        self.weighted_modes = weighted_modes
        return True

    def _explore_until_saturated(self, suggested_points: Array | None) -> list[list[ChainSegment]]:
        """Run batches of chains until one finds no new mode of significant mass, and return the grouped segments."""
        is_mixture = count_mixture_components(self._plan.model) > 1
        groups: list[list[ChainSegment]] = []
        extra_points = suggested_points
        for batch in range(_MAX_BATCHES):
            new_segments = self._explore_batch(extra_points, is_first=batch == 0)
            self._segments += new_segments
            self.discarded_count = 0
            groups = self._select_groups(self._segments, is_provisional=True)
            significant = [group for group in groups if group[0].log_mass > groups[0][0].log_mass - _MAX_LOG_MASS_GAP]
            new_locations = [
                group[0].location for group in significant if all(segment in new_segments for segment in group)
            ]
            if (
                not new_locations
                or self.degeneracy_filter.has_spike
                or (batch == 0 and len(groups) == 1 and not is_mixture)
            ):
                break
            extra_points = self._generator.swap_components(new_locations[:_MAX_MODES]) if is_mixture else None
        else:
            self._is_incomplete = True
        return groups

    def _explore_batch(self, extra_points: Array | None, is_first: bool) -> list[ChainSegment]:
        """Run chains from `extra_points`, new initial points and the best local optima, and return their segments."""
        runner, points = self._runner, self._generator.generate()
        initial_points = points if extra_points is None else np.vstack([extra_points, points])
        is_high_risk = bool(find_multimodality_risks(self._plan.model))
        if not (is_high_risk and has_bounded_density(self._plan)):
            return self._run_chains(initial_points, is_high_risk or not is_first)
        screen = OptimumScreen(runner, points, self._generator.generate_candidates)
        segments: list[ChainSegment] = []
        if is_first and points.shape[1] > _MAX_CHEAP_SCREENING_SIZE and not screen.has_converged():
            # No two results of the optimizer are equal, so chains must show whether the points lead to one mode.
            initial_points = np.vstack([initial_points, screen.select_optima()[:1]])
            segments = self._run_chains(initial_points, is_high_risk)
            if _has_single_mode(segments, len(initial_points)):
                return segments
            initial_points = points[:0]
        screen.screen_candidates()
        return segments + self._run_chains(np.vstack([initial_points, screen.select_optima()]), is_high_risk)

    def _run_chains(self, points: Array, is_high_risk: bool) -> list[ChainSegment]:
        self.chain_count += len(points)
        return run_exploratory_chains(self._runner, points, is_high_risk)

    def _select_groups(self, segments: Sequence[ChainSegment], is_provisional: bool) -> list[list[ChainSegment]]:
        """Cluster `segments`, and return the groups that are neither degenerate nor of negligible mass."""
        groups = cluster_segments(segments, is_provisional)
        groups = self.degeneracy_filter.filter_groups(groups) if groups else groups
        selected = [group for group in groups if not has_negligible_mass(group, groups)]
        self.discarded_count += sum(not group[0].is_drifting for group in groups if group not in selected)
        return selected

    def _estimate_weights(self, groups: list[list[ChainSegment]]) -> WeightedModes:
        """Estimate the weights of the first `_MAX_MODES` of `groups`, and record if a significant one is omitted."""
        if len(groups) == 1:
            return WeightedModes([make_mode(self._runner, groups[0])])
        if any(group[0].log_mass > groups[0][0].log_mass - _MAX_LOG_MASS_GAP for group in groups[_MAX_MODES:]):
            self._is_incomplete = True
        weighted_modes = estimate_mode_weights(self._runner, groups[:_MAX_MODES], self.degeneracy_filter)
        self.discarded_count += weighted_modes.discarded_count
        if len(weighted_modes.modes) == 1:  # the groups form one slowly mixing mode, which R-hat checks
            self._is_incomplete = False
        return weighted_modes


def _has_single_mode(segments: Sequence[ChainSegment], chain_count: int) -> bool:
    """Return whether most of `chain_count` chains have merged in `segments`, and the others have negligible mass."""
    groups = cluster_segments(segments, is_provisional=True)
    selected = [group for group in groups if not has_negligible_mass(group, groups)]
    return len(selected) == 1 and len(selected[0]) >= CONSENSUS_PROPORTION * chain_count
