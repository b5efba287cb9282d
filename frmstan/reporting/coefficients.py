"""The population-level coefficients of a fit, each with the linear predictor that it belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from frmstan.binding.submodel import Submodel
from frmstan.draws.columns import DrawColumns, NameSelection
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.estimates.estimates import Estimates, Inference
from frmstan.formula.syntax import Call
from frmstan.ir.correlated_response import AutocorrelationTerm
from frmstan.ir.expr import Array
from frmstan.ir.traversal import walk_nodes
from frmstan.posterior.coefficients import list_coefficient_variables, select_names
from frmstan.posterior.sections import COEFFICIENTS_TITLE, format_row_names
from frmstan.terms.term_kind import PredictorBuilder


@dataclass(frozen=True, eq=False)
class Coefficient:
    """The row `name` of `fixef()`, which is the column `column_index` of the draws, and has brms's `label`."""

    name: str
    label: str
    class_: str
    column_index: int
    submodel: Submodel
    predictor: PredictorBuilder


@dataclass(frozen=True, eq=False)
class _CoefficientValues:
    """The `DeferredValues` that are the columns `column_indices` of `columns`."""

    columns: DrawColumns
    column_indices: Array

    def compute_columns(self, indices: Array) -> Array:
        """Return the coefficients `indices`."""
        return self.columns.take(self.column_indices[indices])


def select_coefficients(draws: Draws, pars: NameSelection) -> list[Coefficient]:
    """Return the population-level coefficients `pars` of `draws`, or all of them."""
    submodels = draws.model.submodels.values()
    predictors = [(submodel, predictor) for submodel in submodels for predictor in submodel.predictor_builders]
    owner_by_node = {
        node: (submodel, predictor)
        for submodel, predictor in predictors
        for node in walk_nodes(term.expr for term in predictor.terms if not isinstance(term, AutocorrelationTerm))
    }
    predictors.sort(key=lambda owner: -len(owner[1].prefix))
    coefficients = []
    for variable in list_coefficient_variables(draws):
        # A label is ambiguous if a covariate is named like sigma_x, so it identifies only what no term refers to.
        owner = owner_by_node.get(variable.symbol) or next(
            (submodel, predictor)
            for submodel, predictor in predictors
            if variable.labels[0].startswith(f"{predictor.format_name(variable.class_)}_")
        )
        names = format_row_names(variable, COEFFICIENTS_TITLE)
        indices = draws.variable_columns.get_variable_indices([variable]).tolist()
        coefficients += [
            Coefficient(name, label, variable.class_, index, *owner)
            for name, label, index in zip(names, variable.labels, indices, strict=True)
        ]
    if not coefficients:
        raise FrmstanError("The model has no population-level coefficients. Use summary() for its parameters.")
    if pars is None:
        return coefficients
    names = select_names(pars, [coefficient.name for coefficient in coefficients], "pars", "coefficient")
    return [coefficient for name in names for coefficient in coefficients if coefficient.name == name]


def build_coefficient_estimates(draws: Draws, inference: Inference, coefficients: Sequence[Coefficient]) -> Estimates:
    """Return the values of `coefficients` in `draws` as estimates for `inference`, labeled by "term"."""
    labels = pd.DataFrame({"term": [coefficient.name for coefficient in coefficients]})
    values = _CoefficientValues(draws.variable_columns, np.array([item.column_index for item in coefficients]))
    return Estimates(labels, values, inference, "Coefficient", ("term",), null_value=0)


def get_response_call(submodel: Submodel) -> Call | None:
    """Return the response of `submodel` if it is a function of one argument, such as `log(y)`."""
    node = submodel.formula.response
    return node if isinstance(node, Call) and len(node.children) == 1 else None


def has_addition(submodel: Submodel, *names: str) -> bool:
    """Return whether the response of `submodel` has one of the addition terms `names`, such as "cens"."""
    return any(call.function.removeprefix("resp_") in names for call in submodel.formula.additions)
