"""Combines the draws of several modes in proportion to their posterior mass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from frmstan.draws.convergence import MODE_STAT
from frmstan.ir.expr import Array
from frmstan.ir.model import Variable
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.attempts import SamplingAttempt
from frmstan.sampling.modes.label_switching import align_labels
from frmstan.sampling.modes.mass import PosteriorMode, WeightedModes, estimate_mode_mass, normalize_mode_masses
from frmstan.stats.screening import MIN_ESS

_MIN_CHECKED_WEIGHT = 0.01  # a mode of lower weight has too few draws for its errors to affect an estimate


@dataclass(frozen=True, eq=False)
class CombinedDraws:
    """The draws and sampler statistics of all modes, with the provenance entries and problems of combining them."""

    values: dict[Variable, Array]
    stats: dict[str, Array]
    provenance: dict[str, Any]
    problems: dict[str, str]


def combine_modes(
    runner: PilotRunner, weighted_modes: WeightedModes, attempts: Sequence[SamplingAttempt]
) -> CombinedDraws:
    """Combine `attempts`, one for each of `weighted_modes`, into as many draws as a single attempt has.

    Every chain contains draws from each mode in proportion to its weight, in random order.
    """
    weights, errors = normalize_mode_masses(_refine_masses(runner, weighted_modes, attempts))
    problems = _find_problems(attempts, weights, np.linalg.norm(errors, axis=1))
    order = np.argsort(-weights)
    attempts, weights, errors = [attempts[region] for region in order], weights[order], errors[order]
    shape = attempts[0].options.chains, attempts[0].options.draws
    # Systematic resampling, assigned to the chains round-robin.
    quantiles = (np.arange(math.prod(shape)) + 0.5) / math.prod(shape)
    regions = np.searchsorted(np.cumsum(weights[:-1]), quantiles).reshape(shape[::-1]).T
    regions = runner.rng.permuted(regions, axis=1).ravel()

    # If a run has no draw in its region, use all its draws. `_find_problems` reports that case.
    available_indices = [
        attempt.region_draw_indices if len(attempt.region_draw_indices) else np.arange(len(regions))
        for attempt in attempts
    ]
    aligned = align_labels(runner.program.plan.model, [attempt.values for attempt in attempts], available_indices)
    values = {variable: np.empty_like(value) for variable, value in attempts[0].values.items()}
    stats = {name: np.empty(len(regions), stat.dtype) for name, stat in attempts[0].raw_draws.stats.items()}
    for region, (attempt, (_, mode_values), indices) in enumerate(
        zip(attempts, aligned, available_indices, strict=True)
    ):
        is_selected = regions == region
        indices = indices[np.linspace(0, len(indices), is_selected.sum(), endpoint=False).astype(int)]
        for variable, value in values.items():
            value[is_selected] = mode_values[variable][indices]
        for name, stat in stats.items():
            stat[is_selected] = attempt.raw_draws.stats[name].ravel()[indices]

    targets = np.array([target for target, _ in aligned])
    region_masks = sorted(
        (targets == target for target in set(targets[regions])), key=lambda mask: -weights[mask].sum()
    )
    provenance: dict[str, Any] = {"is_relabeled": True} if (targets[regions] != regions).any() else {}
    if len(region_masks) > 1:
        stats[MODE_STAT] = np.argmax(region_masks, axis=0)[regions]
        provenance["modes"] = [
            {"weight": float(weights[mask].sum()), "mcse": float(np.linalg.norm(errors[mask].sum(axis=0)))}
            for mask in region_masks
        ]
    return CombinedDraws(values, {name: stat.reshape(shape) for name, stat in stats.items()}, provenance, problems)


def _refine_masses(
    runner: PilotRunner, weighted_modes: WeightedModes, attempts: Sequence[SamplingAttempt]
) -> list[PosteriorMode]:
    """Re-estimate each mode's mass from its draws in `attempts`, if there are more of those than trial draws."""
    assert weighted_modes.partition is not None
    modes = []
    for region, (mode, attempt) in enumerate(zip(weighted_modes.modes, attempts, strict=True)):
        points = attempt.region_points
        if len(points) > len(mode.points):
            refined = estimate_mode_mass(runner, replace(mode, points=points), weighted_modes.partition, region)
            mode = refined if np.isfinite(refined.log_mass_error) else mode
        modes.append(mode)
    return modes


def _find_problems(attempts: Sequence[SamplingAttempt], weights: Array, errors: Array) -> dict[str, str]:
    """Return a warning for an unconverged mode or an imprecise weight, which R-hat of the combined draws would miss."""
    for attempt, weight, error in zip(attempts, weights, errors, strict=True):
        convergence = attempt.convergence
        if weight > _MIN_CHECKED_WEIGHT and not convergence.is_acceptable(min(weight, attempt.mode_weight)):
            return {
                "modes": f"The chains have not converged within a mode that has {weight:.0%} of the posterior mass: "
                f"the largest R-hat is {convergence.max_rhat:.3f} and the smallest effective sample size is "
                f"{convergence.min_ess:.0f}. Increase draws, or use priors that identify the parameters."
            }
        if not error**2 <= max(weight * (1 - weight), _MIN_CHECKED_WEIGHT) / MIN_ESS:
            return {
                "modes": f"The mode weights are imprecise: one mode has {weight:.0%} of the posterior mass, with a "
                f"Monte Carlo error of {error:.1%}. Increase draws, or use priors that exclude all modes but one."
            }
    return {}
