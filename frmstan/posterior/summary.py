"""The summary of a posterior, in the layout of brms's `summary()`."""

import html
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.draws.edits import EDIT_KEY, MODEL_FORMULAS, PRIOR_TABLE, STAN_FILE_KEY
from frmstan.draws.pooled_convergence import ConvergenceMetrics
from frmstan.draws.tables import tabulate_priors
from frmstan.markup import format_html_block, format_html_paragraph
from frmstan.posterior.coefficients import get_level_counts
from frmstan.posterior.diagnostics import describe_reruns, screen_for_problems
from frmstan.posterior.formatting import format_estimates, wrap_paragraph
from frmstan.posterior.modes import describe_modes, format_modes, tabulate_modes
from frmstan.posterior.sections import (
    COEFFICIENTS_TITLE,
    DISTRIBUTIONAL_TITLE,
    format_row_names,
    group_by_section,
    select_summary_variables,
)
from frmstan.posterior.selection import select_added_variables
from frmstan.stats import convergence
from frmstan.stats.summaries import compute_interval_probs, summarize_draws

_DIAGNOSTIC_DECIMALS = {"Rhat": 2, "Bulk_ESS": 0, "Tail_ESS": 0}
_DIAGNOSTIC_LEGEND = (
    "Bulk_ESS and Tail_ESS are effective sample sizes. "
    "Rhat compares the halves of all chains, and is 1 once they have converged."
)


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The result of `summary()`.

    `table` has all rows, indexed by variable label. `sections` has the printed tables, by title and grouping factor.
    """

    header: Mapping[str, str]
    table: pd.DataFrame
    sections: Mapping[tuple[str, str], pd.DataFrame]
    level_counts: Mapping[str, int]
    priors: pd.DataFrame | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()
    modes: pd.DataFrame | None = None

    @property
    def fixed(self) -> pd.DataFrame:
        """The regression coefficients."""
        return self.sections.get((COEFFICIENTS_TITLE, ""), self.table.iloc[:0])

    @property
    def random(self) -> dict[str, pd.DataFrame]:
        """The sds and correlations of each grouping factor."""
        return {group: table for (_, group), table in self.sections.items() if group}

    @property
    def spec_pars(self) -> pd.DataFrame:
        """The distributional parameters that have no formula."""
        return self.sections.get((DISTRIBUTIONAL_TITLE, ""), self.table.iloc[:0])

    def __repr__(self) -> str:
        width = max(map(len, self.header))
        indent = "\n" + " " * (width + 2)
        blocks = ["\n".join(f"{key:>{width}}: " + text.replace("\n", indent) for key, text in self.header.items())]
        blocks += [f"{title}\n{table.to_string(index=has_index)}" for title, table, has_index in self._format_tables()]
        return "\n\n".join(blocks + [wrap_paragraph(note) for note in self._collect_notes()])

    def _repr_html_(self) -> str:
        style = 'style="text-align: left; white-space: pre-line"'
        rows = (f"<tr><th>{key}</th><td {style}>{html.escape(text)}</td></tr>" for key, text in self.header.items())
        tables = (
            f"<p><b>{html.escape(title)}</b></p>{table.to_html(index=has_index)}"
            for title, table, has_index in self._format_tables()
        )
        return format_html_block(
            "<table>", *rows, "</table>", *tables, *map(format_html_paragraph, self._collect_notes())
        )

    def _format_tables(self) -> list[tuple[str, pd.DataFrame, bool]]:
        """Return each table to print as its title, its formatted entries, and whether to show its index."""
        tables = [] if self.priors is None else [("Priors:", self.priors, False)]
        previous_title = ""
        for (title, group), table in self.sections.items():
            lines = [] if title == previous_title else [f"{title}:"]
            if group:
                level_note = f" (Number of levels: {self.level_counts[group]})" if group in self.level_counts else ""
                lines.append(f"~{group}{level_note}")
            tables.append(("\n".join(lines), format_estimates(table, _DIAGNOSTIC_DECIMALS), True))
            previous_title = title
        if self.modes is not None:
            tables.append(("Posterior Modes (weights and means):", format_modes(self.modes), True))
        return tables

    def _collect_notes(self) -> list[str]:
        """Return the paragraphs that follow the tables."""
        legend = [_DIAGNOSTIC_LEGEND] if "Rhat" in self.table else []
        return [*legend, *self.notes, *(f"Warning: {warning}" for warning in self.warnings)]


def build_summary(draws: Draws, priors: bool, prob: float, robust: bool, mc_se: bool) -> Summary:
    """Return the summary of `draws`, with credible intervals of level `prob`.

    `robust` selects the median and MAD, `mc_se` adds Monte Carlo standard errors, and `priors` adds the prior table.
    """
    interval_probs, columns = compute_interval_probs(prob), draws.variable_columns
    variables = [variable for variable in select_summary_variables(draws.model) if variable in columns.values]
    variables += select_added_variables(draws)
    indices = columns.get_variable_indices(variables)
    statistics, diagnostics = [summarize_draws(columns.take(indices), interval_probs, robust)], {}
    if mc_se or not draws.provenance.get("approximate"):
        metrics = ConvergenceMetrics(draws.provenance)
        diagnostics = {"Rhat": metrics.rhat, "Bulk_ESS": metrics.ess_bulk, "Tail_ESS": metrics.ess_tail}
        diagnostics |= {"MCSE": convergence.mcse_median if robust else convergence.mcse_mean} if mc_se else {}
        statistics.append(columns.compute_statistics(indices, *diagnostics.values()))
    column_names = ["Estimate", "Est.Error", f"l-{100 * prob:.10g}% CI", f"u-{100 * prob:.10g}% CI", *diagnostics]
    table = pd.DataFrame(np.hstack(statistics), columns.get_labels(indices), column_names)
    if mc_se:
        table.insert(1, "MCSE", table.pop("MCSE"))
    sections = {
        (title, group): table.loc[[label for variable in section_variables for label in variable.labels]].set_axis(
            [name for variable in section_variables for name in format_row_names(variable, title)]
        )
        for (title, group), section_variables in group_by_section(variables, draws.model.ir).items()
    }
    return Summary(
        _build_header(draws),
        table,
        sections,
        get_level_counts(draws.model.ir),
        _compact_prior_table(tabulate_priors(draws)) if priors and draws.edit.allows_result(PRIOR_TABLE) else None,
        tuple(screen_for_problems(draws).values()),
        (*_describe_edit(draws), *describe_reruns(draws), *describe_modes(draws.provenance)),
        tabulate_modes(draws),
    )


def _describe_edit(draws: Draws) -> list[str]:
    """Return a paragraph on the edit of the program of `draws`, if there is one."""
    if EDIT_KEY not in draws.provenance:
        return []
    prior_note = "" if draws.edit.allows_result(PRIOR_TABLE) else " The model's prior table does not apply."
    return [f"{draws.edit.describe()}{prior_note}"]


def _compact_prior_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return the prior `table` without inherited ("vectorized") rows and without empty columns."""
    explicit_rows = pd.DataFrame(table[table["source"] != "(vectorized)"])
    return explicit_rows.loc[:, (explicit_rows != "").any()]


def _build_header(draws: Draws) -> dict[str, str]:
    """Return the non-empty fields of the summary's header, which describe the model and the run that made `draws`."""
    model, provenance = draws.model, draws.provenance
    responses = model.ir.responses
    settings = {
        "draws": draws.ndraws // draws.nchains,
        "warmup": provenance.get("warmup_iterations", provenance.get("warmup")),
        "thin": provenance.get("final_thin", provenance.get("thin")),
    }
    settings_text = "; ".join(f"{name} = {value}" for name, value in settings.items() if value is not None)
    chains_text = "1 chain, with" if draws.nchains == 1 else f"{draws.nchains} chains, each with"
    mcmc_text = f"{chains_text} {settings_text}\ntotal post-warmup draws = {draws.ndraws}"
    pooling_text = f", pooled over {provenance['imputations']} imputed data sets" if "imputations" in provenance else ""
    header = {
        "Family": ", ".join(response.family for response in responses),
        "Links": "\n".join(
            "; ".join(f"{dpar} = {link}" for dpar, link in response.links.items()) for response in responses
        ),
        "Formula": model.specification.formula.text,
        "Data": f"{model.frame.row_count} observations{pooling_text}",
        "Target": provenance.get("target", "the prior only" if model.specification.sample_prior == "only" else ""),
        "Draws": _describe_approximate_draws(draws) or mcmc_text,
        "Sampler": _describe_sampler(draws),
    }
    if EDIT_KEY in provenance:
        header["Program"] = "edited" + (f" ({provenance[STAN_FILE_KEY]})" if STAN_FILE_KEY in provenance else "")
    if not draws.edit.allows_result(MODEL_FORMULAS):
        header |= {"Family": "", "Links": "", "Target": "", "Formula": f"{header['Formula']}\n(before the edit)"}
    return {key: text for key, text in header.items() if text}


def _describe_approximate_draws(draws: Draws) -> str:
    """Return the header's "Draws" field if `draws` come from an approximate algorithm, else an empty string."""
    provenance = draws.provenance
    if not provenance.get("approximate"):
        return ""
    text = f"{draws.ndraws}, which are approximate ({provenance['algorithm']}); confirm with NUTS"
    if "pareto_k" in provenance:
        text += f"\nPareto k = {provenance['pareto_k']:.2f}; above 0.7 the draws are unreliable"
    return text


def _describe_sampler(draws: Draws) -> str:
    """Return the header's "Sampler" field: the algorithm, engine and seed that produced `draws`."""
    provenance = draws.provenance
    if "engine" not in provenance and "algorithm" not in provenance:
        return "none; the draws were imported"
    text = provenance.get("algorithm", "NUTS")
    text += f" on {provenance['engine']} {provenance['engine_version']}" if "engine" in provenance else ""
    text += f"; {provenance['threads']} threads for each chain" if (provenance.get("threads") or 1) > 1 else ""
    text += f"; acceptance rate = {provenance['acceptance_rate']:.2f}" if "acceptance_rate" in provenance else ""
    return text + (f"; seed = {provenance['seed']}" if provenance.get("seed") is not None else "")
