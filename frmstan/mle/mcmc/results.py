"""Code shared by the samplers that start from a fit: bounds on `theta`, and the construction of their `Draws`."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.draws.columns import make_extra_variable
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.ir.expr import Array
from frmstan.ir.model import Variable
from frmstan.mle.solution import MLSolution, remap_variables

_BOUND_MARGIN = 0.1  # a draw is near a bound within this fraction of the distance from the bound to the estimate
_MAX_PROPORTION_NEAR_BOUNDS = 0.01


def require_standard_errors(solution: MLSolution, operation: str) -> None:
    """Raise an error that names `operation`, unless `solution` has converged and has every standard error."""
    if solution.is_se_missing.any() or not solution.convergence.converged:
        raise FrmstanError(
            f"{operation} needs a standard error for every parameter, which this fit lacks. Use fit.sample(), whose "
            f"priors keep the posterior proper. {' '.join(solution.convergence.problems)}"
        )


@dataclass(frozen=True)
class ThetaBounds:
    """The bounds `center` ± `half_widths` on `theta`: its estimates ± `se_multiplier` standard errors."""

    center: Array
    half_widths: Array
    se_multiplier: float

    @classmethod
    def from_solution(cls, solution: MLSolution, bounds: object) -> ThetaBounds:
        """Return the bounds at `bounds` standard errors from the estimates in `solution`."""
        if isinstance(bounds, bool) or not isinstance(bounds, Real) or not 0 < float(bounds) < np.inf:
            raise FrmstanError(f"bounds must be a positive number of standard errors, such as 5, not {bounds!r}.")
        require_standard_errors(solution, "bounds")
        return cls(solution.theta, float(bounds) * np.sqrt(solution.covariance.diagonal()), float(bounds))

    def diagnose_draws(self, labels: list[str], theta_draws: Array) -> dict[str, Any]:
        """Return provenance with the proportion of `theta_draws` near a bound for each of `labels`. Warn if large."""
        proportions = (np.abs(theta_draws - self.center) > (1 - _BOUND_MARGIN) * self.half_widths).mean(axis=0)
        proportion_by_label = dict(zip(labels, proportions.tolist(), strict=True))
        flagged_labels = [
            f"{label} ({proportion:.1%})"
            for label, proportion in proportion_by_label.items()
            if proportion > _MAX_PROPORTION_NEAR_BOUNDS
        ]
        if flagged_labels:
            emit_warning(
                f"Draws are near their bounds for {format_names(flagged_labels)}, so the bounds affect the result. "
                "Increase bounds or, preferably, use the default priors."
            )
        return {"bounds": self.se_multiplier, "near_bounds": proportion_by_label}


def compute_theta_draws(solution: MLSolution, values: Mapping[Variable, Array]) -> Array:
    """Return draws by coordinates of `solution.theta`, from `values`, the draws of the model's variables."""
    evaluate = Draws(solution.model, remap_variables(values, solution.model), 1).create_evaluator()
    with np.errstate(all="ignore"):
        return solution.theta_map.from_unstandardized(solution.objective.parameter_vector.unconstrain_draws(evaluate))


def build_draws(
    solution: MLSolution,
    model: BoundModel,
    values: Mapping[Variable, Array],
    chain_count: int,
    stats: Mapping[str, Array],
    program: str,
    provenance: Mapping[str, Any],
    theta_draws: Array | None = None,
) -> Draws:
    """Return `values` as draws of `model`, plus each coordinate of `solution.theta` that is not one of its variables.

    `theta_draws` is computed from `values` if it is None.
    """
    theta_draws = compute_theta_draws(solution, values) if theta_draws is None else theta_draws
    model_values, labels = remap_variables(values, model), solution.theta_map.labels
    extra_indices = [
        index
        for index, label in enumerate(labels)
        if label not in solution.labels and not _has_label(model_values, label)
    ]
    if extra_indices:
        extra_variable = make_extra_variable("theta", [labels[index] for index in extra_indices])
        model_values[extra_variable] = theta_draws[:, extra_indices]
    return Draws(model, model_values, chain_count, stats, program, dict(provenance))


def _has_label(values: Mapping[Variable, Array], label: str) -> bool:
    """Return whether `label` belongs to a variable in `values` other than a group effect."""
    return any(label in variable.labels for variable in values if variable.class_ != "r")


def describe_target_density(
    solution: MLSolution, include_priors: bool, is_marginal: bool, theta_bounds: ThetaBounds | None = None
) -> str:
    """Return a phrase for the density that is sampled, for the provenance and the header of the Stan program.

    It mentions the priors in `solution` with `include_priors`, the Laplace approximation with `is_marginal`, and any
    `theta_bounds`.
    """
    text = (
        "the likelihood times the fit's priors"
        if include_priors and solution.objective.log_priors
        else "the bare likelihood"
    )
    if is_marginal and solution.objective.laplace:
        text += ", with effects integrated out (Laplace)"
    return text + (f", within {theta_bounds.se_multiplier:g} standard errors of the estimates" if theta_bounds else "")
