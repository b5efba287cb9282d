"""Draws as arrays and tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from frmstan.draws.basis_conversion import OWN_BASES_ATTRS
from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.draws.convergence import ChainStatistic
from frmstan.draws.edits import EDIT_KEY, PRIOR_DENSITY, PRIOR_TABLE
from frmstan.draws.pooled_convergence import ConvergenceMetrics
from frmstan.ir.expr import Array
from frmstan.priors.table import PriorTable, build_resolved_prior_table
from frmstan.stats.summaries import build_summary_table

_SUMMARY_CHUNK_SIZE = 2**23  # array elements


def get_matrix(draws: Draws, variable: NameSelection = None, regex: bool = False) -> Array:
    """Return a (draws, columns) array for the names in `variable`, which are patterns if `regex` is true."""
    return draws.columns.take(draws.columns.find_indices(variable, regex))


def get_log_prior(draws: Draws) -> Array:
    """Return the `lprior` column of `draws`."""
    draws.edit.validate_result(PRIOR_DENSITY)
    return get_matrix(draws, "lprior")[:, 0]


def tabulate_draws(draws: Draws, variable: NameSelection = None, regex: bool = False) -> pd.DataFrame:
    """Return the matrix of `get_matrix` as a table indexed by chain and draw."""
    indices = draws.columns.find_indices(variable, regex)
    table = pd.DataFrame(draws.columns.take(indices), draws.index, draws.columns.get_labels(indices), copy=False)
    table.attrs |= OWN_BASES_ATTRS | (draws.edit.to_provenance() if EDIT_KEY in draws.provenance else {})
    return table


def summarize_columns(
    draws: Draws, variable: NameSelection, regex: bool, probs: Sequence[float], robust: bool, hdi: float | None
) -> pd.DataFrame:
    """Return a row of `build_summary_table` for each column that `variable` selects."""
    columns = draws.columns
    indices = columns.find_indices(variable, regex)
    return pd.concat(
        build_summary_table(columns.take(chunk), columns.get_labels(chunk), probs, robust, hdi)
        for chunk in np.array_split(indices, 1 + len(indices) * draws.ndraws // _SUMMARY_CHUNK_SIZE)
    )


def compute_rhat(draws: Draws, variable: NameSelection = None, regex: bool = False) -> "pd.Series[float]":
    """Return R-hat for each column that `variable` selects."""
    return _tabulate_statistics(draws, variable, regex, Rhat=ConvergenceMetrics(draws.provenance).rhat)["Rhat"]


def compute_ess(draws: Draws, variable: NameSelection = None, regex: bool = False) -> pd.DataFrame:
    """Return the bulk and tail effective sample sizes of each column that `variable` selects."""
    metrics = ConvergenceMetrics(draws.provenance)
    return _tabulate_statistics(draws, variable, regex, Bulk_ESS=metrics.ess_bulk, Tail_ESS=metrics.ess_tail)


def tabulate_priors(draws: Draws) -> PriorTable:
    """Return the priors under which `draws` were sampled: the saved table, or else that of their model."""
    draws.edit.validate_result(PRIOR_TABLE)
    table = build_resolved_prior_table(draws.model.prior_resolver)
    if draws.saved_priors is None:
        return table
    saved_table = PriorTable(dict(draws.saved_priors))
    saved_table.title = table.title
    return saved_table


def _tabulate_statistics(
    draws: Draws, variable: NameSelection, regex: bool, **statistics: ChainStatistic
) -> pd.DataFrame:
    """Return a table with a row for each column that `variable` selects, and a column for each of `statistics`."""
    indices = draws.columns.find_indices(variable, regex)
    results = draws.columns.compute_statistics(indices, *statistics.values())
    return pd.DataFrame(results, draws.columns.get_labels(indices), list(statistics))
