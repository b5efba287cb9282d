"""The selection of the columns that plots and tables of parameters show."""

import numpy as np

from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.draws.edits import ADDED_CLASS
from frmstan.ir.expr import Array
from frmstan.ir.model import Variable
from frmstan.ir.parameter_class import MAX_SUMMARY_SIZE
from frmstan.posterior import sections


def select_added_variables(draws: Draws) -> list[Variable]:
    """Return the small, finite variables in `draws` that an edit of the program added."""
    return [
        variable
        for variable, value in draws.values.items()
        if variable.class_ == ADDED_CLASS and len(variable.labels) <= MAX_SUMMARY_SIZE and np.isfinite(value).all()
    ]


def select_columns(draws: Draws, variable: NameSelection = None, regex: bool = False) -> Array:
    """Return the indices in `draws.columns` of `variable`, or by default of the summary's estimated variables.

    With `regex`, `variable` holds regular expressions.
    """
    if variable is not None:
        return draws.columns.find_indices(variable, regex)
    estimated_variables = [
        candidate
        for candidate in draws.model.ir.variables
        if candidate in draws.values and candidate.symbol.depends_on_parameters
    ]
    summary_variables = set(sections.select_summary_variables(draws.model))
    selected_variables = [candidate for candidate in estimated_variables if candidate in summary_variables]
    return draws.columns.get_variable_indices(
        [*(selected_variables or estimated_variables), *select_added_variables(draws)]
    )
