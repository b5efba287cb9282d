"""Construction of `Draws` from a table of draws that another program produced."""

import re

import pandas as pd

from frmstan.binding.bound_model import BoundModel
from frmstan.draws.auxiliary import PRIOR_CLASS, get_prior_labels
from frmstan.draws.basis_conversion import convert_smooth_bases
from frmstan.draws.columns import make_extra_variable
from frmstan.draws.container import Draws
from frmstan.draws.edits import ADDED_CLASS, EDIT_KEY, ProgramEdit
from frmstan.draws.import_draws import read_columns, read_variables, sort_by_chain
from frmstan.errors import FrmstanError, format_names
from frmstan.ir.constraints.bounds import unflatten_draws
from frmstan.ir.expr import Array, get_concrete_shape
from frmstan.ir.model import ModelIR, Variable


def convert_table(model: BoundModel, frame: object, bases: object) -> Draws:
    """Return the draws of `model` in `frame`, whose smooth coefficients are in the basis that `bases` names."""
    table, chain_count = sort_by_chain(frame)
    provenance = {EDIT_KEY: table.attrs[EDIT_KEY]} if EDIT_KEY in table.attrs else {}
    if provenance:
        values = _read_edited_variables(model.ir, table, ProgramEdit.from_provenance(provenance))
    else:
        values = read_variables(model.ir, convert_smooth_bases(model.ir, table, bases))
    labels = get_prior_labels(model.ir)
    prior_values: dict[Variable, Array] = {}
    if model.specification.sample_prior == "yes" and labels and all(label in table for label in labels):
        prior_values[make_extra_variable(PRIOR_CLASS, labels)] = read_columns(table, labels)
    return Draws(model, values, chain_count, provenance=provenance, auxiliary_values=prior_values)


def _read_edited_variables(ir: ModelIR, table: pd.DataFrame, edit: ProgramEdit) -> dict[Variable, Array]:
    """Return the variables in `table` as they are, because `edit` may change the bounds and definitions in `ir`."""
    column_names = set(table.columns)
    missing_labels = [label for variable in ir.variables for label in variable.labels if label not in column_names]
    values = {
        variable: unflatten_draws(read_columns(table, variable.labels), get_concrete_shape(variable.symbol))
        for variable in ir.variables
        if column_names.issuperset(variable.labels)
    }
    if not values or (missing_labels and not edit.omitted_names):
        raise FrmstanError(f"The draws of an edited program lack {format_names(missing_labels)}. Pass every column.")
    for name in edit.added_names:
        if labels := [label for label in table.columns if str(label).partition("[")[0] == name]:
            labels.sort(key=lambda label: [int(index) for index in re.findall(r"\d+", label)][::-1])  # column-major
            values[make_extra_variable(ADDED_CLASS, labels)] = table[labels].to_numpy(float)
    return values
