"""Selection of a posterior's draws for the functions in `plots.mcmc`."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.draws.pooled_convergence import ConvergenceMetrics
from frmstan.errors import FrmstanError, print_notice
from frmstan.ir.expr import Array
from frmstan.plots.mcmc import MAX_PANELS, PLOT_TYPES, ChainData, plot_histograms_and_traces
from frmstan.posterior.selection import select_columns
from frmstan.stats.summaries import compute_interval_probs
from frmstan.validation import validate_choice


def plot_overview(draws: Draws, variable: NameSelection, regex: bool, ax: object) -> Figure:
    """Plot a histogram and a trace for each `variable` of `draws`, in `ax`."""
    return plot_histograms_and_traces(_select_chains(draws, variable, regex, MAX_PANELS), ax)


def plot_draws(
    draws: Draws, type_: str, variable: NameSelection, regex: bool, prob: float, prob_outer: float, ax: object
) -> Figure:
    """Plot `type_` for each `variable` of `draws` in `ax`. `prob` and `prob_outer` are the intervals' levels."""
    draw_plot, max_variables = PLOT_TYPES[validate_choice("type", type_, PLOT_TYPES)]
    inner_probs, outer_probs = compute_interval_probs(prob), compute_interval_probs(prob_outer, "prob_outer")
    if prob > prob_outer:
        raise FrmstanError(
            f"prob_outer ({prob_outer:g}) must be at least as large as prob ({prob:g}), the inner interval's level."
        )
    chain_data = _select_chains(draws, variable, regex, max_variables)
    return draw_plot(replace(chain_data, inner_probs=inner_probs, outer_probs=outer_probs), ax)


def _select_chains(draws: Draws, variable: NameSelection, regex: bool, max_variables: int) -> ChainData:
    """Return the chains of `variable` in `draws`, or by default of the first `max_variables` in the summary."""
    indices = select_columns(draws, variable, regex)
    if len(indices) > max_variables and variable is not None:
        raise FrmstanError(
            f"This plot shows at most {max_variables} variables, but variable= selects {len(indices):,}. Select fewer."
        )
    if len(indices) > max_variables:
        print_notice(f"Showing the first {max_variables} of {len(indices):,} variables. Choose others with variable=.")
    indices = indices[:max_variables]
    chains = draws.columns.take(indices).T.reshape(len(indices), draws.nchains, -1)
    is_divergent = draws.stats.get("divergent__", np.zeros(chains.shape[1:])) > 0

    def compute_rhat() -> Array:
        return ConvergenceMetrics(draws.provenance).rhat(chains)

    def compute_ess() -> Array:
        metrics = ConvergenceMetrics(draws.provenance)
        return np.minimum(metrics.ess_bulk(chains), metrics.ess_tail(chains))

    return ChainData(draws.columns.get_labels(indices), chains, is_divergent, compute_rhat, compute_ess)
