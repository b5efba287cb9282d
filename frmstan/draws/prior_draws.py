"""Access to the prior draws that sample_prior="yes" adds to a posterior."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from frmstan.draws.auxiliary import PRIOR_CLASS
from frmstan.draws.columns import NameSelection, to_name_list
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.expr import Array
from frmstan.validation import make_rng


def tabulate_by_statement(draws: Draws) -> pd.DataFrame:
    """Return the prior draws in `draws`, with a column for each proper prior statement."""
    columns = draws.columns
    indices = columns.get_variable_indices(variable for variable in columns.values if variable.class_ == PRIOR_CLASS)
    names = [label.removeprefix("prior_") for label in columns.get_labels(indices)]
    return pd.DataFrame(columns.take(indices), draws.index, names, copy=False)


def get_variable_prior_draws(draws: Draws, labels: Sequence[str], rng: np.random.Generator) -> dict[str, Array]:
    """Return the prior draws in `draws` for each of `labels` that has a proper prior.

    Each is permuted separately with `rng`, so that variables that share a prior statement are independent.
    """
    if draws.model.specification.sample_prior != "yes":
        return {}
    statement_draws = tabulate_by_statement(draws)
    statement_by_label = {
        label: statement.name
        for statement in draws.model.ir.priors
        for label in statement.labels
        if statement.name in statement_draws
    }
    statement_by_label = {name: name for name in statement_draws.columns} | statement_by_label
    return {
        label: rng.permutation(statement_draws[statement_by_label[label]].to_numpy())
        for label in labels
        if label in statement_by_label
    }


def warn_of_centered_intercepts(draws: Draws, labels: Sequence[str]) -> None:
    """Warn of each intercept in `labels` that has no prior draws because its prior is on the centered intercept."""
    if draws.model.specification.sample_prior != "yes":
        return
    ir = draws.model.ir
    centered_labels = (
        label for variable in ir.variables if variable.class_ == "Intercept" for label in variable.labels
    )
    reported_names = {f"b{label.partition('[')[0].removeprefix('Intercept')}_Intercept" for label in centered_labels}
    for label in (label for label in labels if label.partition("[")[0] in reported_names):
        emit_warning(
            f"'{label}' has no prior draws: the prior is on the intercept at the predictors' means. "
            "Write '0 + Intercept' in the formula to give it a prior of its own."
        )


def tabulate_prior_draws(draws: Draws, variable: NameSelection, seed: int | None) -> pd.DataFrame:
    """Return a column for each proper prior, or for each name in `variable` that has one, permuted with `seed`."""
    if variable is None:
        return tabulate_by_statement(draws)
    statement_names = {statement.name for statement in draws.model.ir.priors}
    labels = [
        label
        for name in to_name_list(variable, "variable")
        for label in ([name] if name in statement_names else _find_labels(draws, name))
    ]
    warn_of_centered_intercepts(draws, labels)
    return pd.DataFrame(get_variable_prior_draws(draws, labels, make_rng(0 if seed is None else seed)), draws.index)


def _find_labels(draws: Draws, name: str) -> list[str]:
    """Return the labels of the columns of `draws` that `name` selects, if there are any."""
    try:
        return draws.columns.get_labels(draws.columns.find_indices(name))
    except FrmstanError:
        return []  # as in brms, a name that has no prior draws is omitted
