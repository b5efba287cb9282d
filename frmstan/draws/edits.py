"""The record of how an edited Stan program differs from its model's, and the results that remain valid.

Post-processing evaluates the model's formulas, not the program's. A result is therefore denied after any change that
`_TOLERATED_CHANGES` does not list for it, and a result that is not listed at all is denied after every change.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from frmstan.errors import FrmstanError, format_names

EDIT_KEY, STAN_FILE_KEY = "edit", "stan_file"  # in a fit's provenance
ADDED_CLASS = "added"  # of the variables that only the edited program declares

# The kinds of change. Saved fits store these strings.
PRIOR, LATENT, LIKELIHOOD, DEFINITIONS, OMISSIONS = "prior", "latent", "likelihood", "definitions", "omissions"
_CHANGE_DESCRIPTIONS = {
    PRIOR: "the priors",
    LATENT: "the distribution of the random effects or other latent variables",
    LIKELIHOOD: "the likelihood or a predictor",
    DEFINITIONS: "the definitions of the model's variables",
}

# Results that are not methods. The lower layers check them, so they also cover functions that take a fit.
MODEL_FORMULAS = "A result that evaluates the model's formulas"
PRIOR_TABLE = "The prior table"
PRIOR_DENSITY = "A result that depends on the priors"
JOINT_DENSITY = "A refit, moment matching, a prior simulation or a marginal likelihood"
DEFAULT_ROPE = "The default range of the ROPE"
NEW_LEVELS = "A prediction for new or marginalized levels"

_DRAW_RESULTS = """
    as_array as_draws as_matrix as_mcmc diagnose ess fixef gather_draws hypothesis mcmc_plot neff_ratio nuts_params plot
    posterior_summary rhat save spread_draws stancode summary to_arviz update vcov warn_of_trouble
    p_direction parameter_table rope
"""
_PREDICTION_RESULTS = """
    avg_comparisons avg_predictions avg_slopes bayes_r2 coef comparisons conditional_effects conditional_smooths emmeans
    emtrends epred_draws fitted forest_plot linpred_draws log_lik loo loo_predict loo_r2 posterior_epred
    posterior_linpred posterior_predict pp_check pp_mixture predict predicted_draws predictive_interval residuals slopes
    coef_draws ratios survival waic
"""
_TOLERATED_CHANGES: dict[str, set[str]] = {
    **{name: {*_CHANGE_DESCRIPTIONS, OMISSIONS} for name in _DRAW_RESULTS.split()},
    **{name: {PRIOR, LATENT} for name in (*_PREDICTION_RESULTS.split(), MODEL_FORMULAS, DEFAULT_ROPE)},
    **{name: {PRIOR} for name in ("icc", "varcorr", NEW_LEVELS)},
    **{name: {LIKELIHOOD} for name in ("log_prior", "prior_draws", PRIOR_DENSITY)},
    **{name: {LIKELIHOOD, OMISSIONS} for name in ("prior_summary", PRIOR_TABLE)},
    **{name: {PRIOR, LATENT, LIKELIHOOD, DEFINITIONS} for name in ("ranef", "ranef_draws", "caterpillar_plot")},
}


@dataclass(frozen=True)
class ProgramEdit:
    """The differences between an edited program and the generated one. The default is an unedited program."""

    changes: tuple[str, ...] = ()
    added_names: tuple[str, ...] = ()  # of the variables of `ADDED_CLASS`
    omitted_names: tuple[str, ...] = ()  # of the model's variables that the draws lack
    is_inferred: bool = False  # whether the program was unavailable, so that `changes` has all possible changes

    @classmethod
    def from_provenance(cls, provenance: Mapping[str, Any]) -> ProgramEdit:
        """Return the edit that `provenance` records under `EDIT_KEY`."""
        record = provenance.get(EDIT_KEY, {})
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in record.items()
        }
        return cls(**fields)

    def to_provenance(self) -> dict[str, Any]:
        """Return the entry of a fit's provenance that records this edit."""
        record = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {EDIT_KEY: record}

    def allows_result(self, result: str) -> bool:
        """Return whether `result`, a method name or a constant of this module, is valid after this edit."""
        return _TOLERATED_CHANGES.get(result, set()).issuperset(self.changes)

    def validate_result(self, result: str) -> None:
        """Raise `FrmstanError` unless `allows_result` is true for `result`."""
        if self.allows_result(result):
            return
        remedy = "Make the change with prior=, family= or stanvars=, or compute the result in generated quantities."
        raise FrmstanError(
            f"{result}{'()' * result.isidentifier()} is not available for this fit, because it would describe the "
            f"original model. {self.describe()} {remedy}"
        )

    def describe(self) -> str:
        """Return sentences that state what the edit changes."""
        changes = [_CHANGE_DESCRIPTIONS[change] for change in self.changes if change != OMISSIONS]
        if self.is_inferred:
            text = (
                "The Stan program was edited: its lp__ or output is not the model's. To identify the changes, pass "
                "the program to from_cmdstan() as stan_file."
            )
        elif changes:
            text = f"The Stan program was edited, which changed {', and '.join(changes)}."
        else:
            text = "The Stan program was edited, which did not change the posterior of the model's variables."
        if self.omitted_names:
            text += (
                f" The draws lack {format_names(self.omitted_names)}, which the program removed or recovers by the "
                "original model's formulas. The program of a model with rewrite=False samples every parameter."
            )
        return text
