"""Convergence diagnostics of a posterior, with a message and a remedy for each problem."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.draws.convergence import find_fixed_columns, find_unscored_columns
from frmstan.draws.pooled_convergence import ConvergenceMetrics
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.ir.expr import Array
from frmstan.markup import format_html_block, format_html_paragraph
from frmstan.posterior.formatting import wrap_paragraph
from frmstan.posterior.modes import describe_modes, format_modes, tabulate_modes
from frmstan.stats.screening import MAX_RHAT, MIN_ESS

_SEVERE_RHAT = 1.05
_MIN_BFMI = 0.3
_NUTS_STATS = ("accept_stat__", "stepsize__", "treedepth__", "n_leapfrog__", "divergent__", "energy__")
_TRANSITION_PROBLEMS = ("divergences", "treedepth")  # chains can have these and still have converged
_NO_PROBLEMS_MESSAGE = "The sampler diagnostics found no problems. To check the model's fit, use pp_check() and loo()."


@dataclass(frozen=True, repr=False, eq=False)
class DiagnosticReport:
    """The result of `Posterior.diagnose()`.

    `problems` maps each kind of problem to a message with a remedy. `table` has each variable's R-hat and ESS. `modes`
    has a row for each mode of a multimodal posterior, and is None otherwise.
    """

    problems: dict[str, str]
    overview: str
    table: pd.DataFrame
    modes: pd.DataFrame | None = None

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    @property
    def converged(self) -> bool:
        """Whether there is no problem other than divergences or the limit on tree depth."""
        return has_converged(self.problems)

    def __repr__(self) -> str:
        modes = [] if self.modes is None else [format_modes(self.modes).to_string()]
        return "\n\n".join([*map(wrap_paragraph, self._collect_paragraphs()), *modes])

    def _repr_html_(self) -> str:
        modes = [] if self.modes is None else [format_modes(self.modes).to_html()]
        return format_html_block(*map(format_html_paragraph, self._collect_paragraphs()), *modes)

    def _collect_paragraphs(self) -> list[str]:
        return [*(self.problems.values() or [_NO_PROBLEMS_MESSAGE]), self.overview]


def has_converged(problems: dict[str, str]) -> bool:
    """Return whether `problems` has nothing other than divergences or the limit on tree depth."""
    return all(kind in _TRANSITION_PROBLEMS for kind in problems)


def screen_for_problems(draws: Draws) -> dict[str, str]:
    """Return the problems in `draws` by kind, with R-hat and ESS computed only for variables that screening flags."""
    if draws.provenance.get("approximate"):
        return {}
    result = draws.convergence
    labels = draws.variable_columns.get_labels(result.indices)
    return _find_problems(draws, pd.Series(result.rhats, labels), pd.Series(result.ess_values, labels))


def warn_of_problems(draws: Draws) -> None:
    """Warn of each problem that `screen_for_problems` finds in `draws`."""
    for message in screen_for_problems(draws).values():
        emit_warning(message)


def build_diagnostic_report(draws: Draws) -> DiagnosticReport:
    """Compute R-hat and ESS for every variable in `draws`, and report them with the sampler's problems."""
    columns, metrics = draws.variable_columns, ConvergenceMetrics(draws.provenance)
    indices = columns.get_variable_indices(draws.values)
    statistics = columns.compute_statistics(indices, metrics.rhat, metrics.ess_bulk, metrics.ess_tail)
    table = pd.DataFrame(statistics, columns.get_labels(indices), ["Rhat", "Bulk_ESS", "Tail_ESS"])
    is_excluded = find_unscored_columns(draws.values)
    if (is_undefined := table["Rhat"].isna()).any():
        is_excluded |= is_undefined.to_numpy() & find_fixed_columns(draws.model.ir, list(draws.values))
    estimated_rows = table[~is_excluded]
    ess_values = estimated_rows[["Bulk_ESS", "Tail_ESS"]].min(axis=1, skipna=False)
    overview = (
        f"Over {len(table):,} variables the largest R-hat is {table['Rhat'].max():.3f}, and the smallest effective "
        f"sample size is {ess_values.min():.0f} of {draws.ndraws:,} draws."
    )
    if "divergent__" not in draws.stats:
        overview += " These draws have no NUTS statistics, so divergences, tree depth and energy were not checked."
    if draws.nchains == 1 and not draws.provenance.get("exploratory_chains"):
        overview += " One chain cannot reveal a second mode, so run several chains."
    overview = " ".join([overview, *describe_reruns(draws), *describe_modes(draws.provenance)])
    problems = _find_problems(draws, estimated_rows["Rhat"], ess_values)
    return DiagnosticReport(problems, overview, table, tabulate_modes(draws))


def describe_reruns(draws: Draws) -> list[str]:
    """Return a sentence for each reason why `draws` are not those of the first run."""
    provenance, sentences = draws.provenance, []
    if count := provenance.get("divergences_before_retry"):
        sentences.append(
            f"A first run had {count:,} divergent transition{'s' if count > 1 else ''} and was discarded. These draws "
            f"are from a rerun with adapt_delta={provenance['final_adapt_delta']:g}."
        )
    if provenance.get("final_thin", 0) > provenance.get("thin", 1):
        sentences.append(
            f"A shorter run had not converged, so the chains were run again with thin={provenance['final_thin']}."
        )
    return sentences


def nuts_params(draws: Draws) -> pd.DataFrame:
    """Return the NUTS statistics of `draws` as a long table, with the columns of brms's `nuts_params()`."""
    stats = {name: draws.stats[name].ravel() for name in _NUTS_STATS if name in draws.stats}
    if not stats:
        raise FrmstanError(
            "These draws have no NUTS statistics: they were imported or made by another algorithm. Use rhat() to check "
            "convergence."
        )
    wide_table = pd.DataFrame(stats, draws.index.set_names(["Chain", "Iteration"]), dtype=float).reset_index()
    return wide_table.melt(["Chain", "Iteration"], var_name="Parameter", value_name="Value")


def _find_problems(draws: Draws, rhats: "pd.Series[float]", ess_values: "pd.Series[float]") -> dict[str, str]:
    """Return a message for each kind of problem in `draws`. `rhats` and `ess_values` are indexed by label."""
    messages = {
        "rhat": _check_rhat(rhats),
        "stuck": _check_stuck_chains(draws),
        "divergences": _check_divergences(draws),
        "treedepth": _check_tree_depth(draws),
        "energy": _check_bfmi(draws),
        "ess": _check_ess(ess_values[rhats.notna()], draws),
    }
    return {kind: message for kind, message in messages.items() if message} | draws.provenance.get("problems", {})


def _check_rhat(rhats: "pd.Series[float]") -> str:
    """Return a message if any of `rhats` is undefined or above `MAX_RHAT`, and otherwise an empty string."""
    high_rhats, undefined_rhats = rhats[rhats > MAX_RHAT].sort_values(ascending=False), rhats[rhats.isna()]
    findings = []
    if not undefined_rhats.empty:
        findings.append(
            f"R-hat is undefined for {format_names(undefined_rhats.index, 3)}, whose draws are constant, not finite or "
            "too few"
        )
    if not high_rhats.empty:
        findings.append(
            f"R-hat is above {MAX_RHAT} for {format_names(high_rhats.index, 3)}, and reaches {high_rhats.iloc[0]:.3f}"
        )
    if not findings:
        return ""
    is_severe = not undefined_rhats.empty or high_rhats.iloc[0] > _SEVERE_RHAT
    severity = ", so do not rely on these results" if is_severe else " well enough to publish"
    return (
        f"The chains have not converged{severity}: {'; '.join(findings)}. Sample more draws. If that does not help, "
        "the posterior may be improper or the data may not identify the model: use tighter priors or fewer terms, "
        "and inspect the traces with plot()."
    )


def _check_stuck_chains(draws: Draws) -> str:
    """Return a message if `lp__` is constant in a chain of `draws`. R-hat is undefined if all are, from one start."""
    trace = draws.stats.get("lp__")
    if trace is None or trace.shape[1] < 10 or not (stuck_chains := np.flatnonzero(np.ptp(trace, axis=1) == 0)).size:
        return ""
    return f"Chain {', '.join(map(str, stuck_chains))} never moved. Set another init, and increase warmup."


def _check_divergences(draws: Draws) -> str:
    """Return a message if `draws` has divergent transitions, and otherwise an empty string."""
    if not (count := int(np.sum(draws.stats.get("divergent__", 0)))):
        return ""
    adapt_delta = draws.provenance.get("final_adapt_delta") or draws.provenance.get("adapt_delta") or 0.8
    suggested_delta = next((delta for delta in (0.95, 0.99, 0.999) if delta > adapt_delta), None)
    remedy = "Use tighter priors."
    if suggested_delta:
        remedy = (
            f"Raise adapt_delta from {adapt_delta:g}, as in {_get_rerun_method(draws)}(adapt_delta={suggested_delta}). "
            "If that does not help, use tighter priors."
        )
    return (
        f"{count:,} of {draws.ndraws:,} transitions after warm-up were divergent, so part of the posterior may have "
        f"been missed. {remedy} mcmc_plot('pairs') shows where the divergences occurred."
    )


def _check_tree_depth(draws: Draws) -> str:
    """Return a message if transitions in `draws` reached `max_treedepth`, and otherwise an empty string."""
    max_depth = draws.provenance.get("max_treedepth")
    if max_depth is None or not (count := int(np.sum(draws.stats.get("treedepth__", 0) >= max_depth))):
        return ""
    return (
        f"{count:,} of {draws.ndraws:,} transitions reached the maximum tree depth of {max_depth}. This affects "
        "efficiency, not validity. Standardize the predictors, remove collinear ones, "
        f"or use {_get_rerun_method(draws)}(max_treedepth={max_depth + 2})."
    )


def _check_bfmi(draws: Draws) -> str:
    """Return a message if the E-BFMI of a chain in `draws` is below `_MIN_BFMI`, and otherwise an empty string."""
    energy: Array | None = draws.stats.get("energy__")
    if energy is None or energy.shape[1] < 3:
        return ""
    with np.errstate(invalid="ignore"):
        bfmis = np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1)
    if not (low_bfmis := bfmis[bfmis < _MIN_BFMI]).size:
        return ""
    return (
        f"In {len(low_bfmis)} of {draws.nchains} chains the E-BFMI is below {_MIN_BFMI}, and falls to "
        f"{low_bfmis.min():.2f}, so the tails of the posterior may be unexplored. Try tighter priors on the sds, or "
        "a model with reparameterize=True."
    )


def _check_ess(ess_values: "pd.Series[float]", draws: Draws) -> str:
    """Return a message if any of `ess_values` is undefined or below `MIN_ESS`, with a larger size for `draws`."""
    low_ess = ess_values[~(ess_values >= MIN_ESS)].sort_values(na_position="first")
    if low_ess.empty:
        return ""
    if np.isnan(low_ess.iloc[0]):
        return (
            f"The effective sample size is undefined for {format_names(low_ess.index[low_ess.isna()], 3)}: the chains "
            "are too short or almost constant. Sample more draws."
        )
    sufficient_draws = 500 * int(np.ceil(1.2 * MIN_ESS / low_ess.iloc[0] * draws.ndraws / draws.nchains / 500))
    sufficient_draws *= draws.provenance.get("final_thin", 1) // draws.provenance.get("thin", 1) or 1
    return (
        f"The effective sample size is below {MIN_ESS} for {format_names(low_ess.index, 3)}, and falls to "
        f"{low_ess.iloc[0]:.0f}, so estimates and intervals are imprecise. About draws={sufficient_draws} should be "
        "enough."
    )


def _get_rerun_method(draws: Draws) -> str:
    """Return the name of the public function that samples the density of `draws` again."""
    if "imputations" in draws.provenance:
        return "sample_many"
    return "fit.sample" if "target" in draws.provenance else "update"
