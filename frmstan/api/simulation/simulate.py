"""Simulated data sets, which have the model's predictor columns and a newly simulated response."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
import pandas as pd

from frmstan.api.model import Model
from frmstan.api.simulation.true_values import complete_true_values, draw_from_prior
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.binding.submodel import Submodel
from frmstan.data.columns import Factor
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.formula.syntax import Name, walk_tree
from frmstan.ir.correlated_response import CorrelatedDistribution
from frmstan.ir.expr import Array
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.quantities import build_predictive_quantity
from frmstan.validation import make_rng, validate_integer

# For each addition term that prevents simulation, what the model leaves unspecified.
_UNSUPPORTED_ADDITIONS = {
    "cens": "the censoring mechanism",
    "dec": "the decisions separately from the response times",
    "mi": "the missing-data or measurement mechanism",
    "subset": "which rows have which response",
}


class Simulations(Sequence[pd.DataFrame]):
    """A list of simulated data sets, as returned by `Model.simulate`. `truth` has their parameter values."""

    def __init__(self, model: Model, n: object, values: object, newdata: object, seed: object) -> None:
        self._model, self._response_names, rng = model, _get_response_names(model), make_rng(seed)
        count = None if n is None else validate_integer("n", n, 1)
        true_values = (
            draw_from_prior(model, count or 1, rng)
            if values is None
            else complete_true_values(model, values, count, rng)
        )
        self.true_draws = Draws(model.bound_model, true_values, 1)
        table = model.data if newdata is None else model.frame.build_prediction_frame(newdata).data
        self._column_order = [
            name for name in model.frame.table.column_names if name in table or name in self._response_names
        ]
        self._predictors = table.drop(columns=self._response_names, errors="ignore")
        # An autoregressive model would condition on the observed responses, so pass the predictors as new data.
        distributions = (response.distribution for response in model.ir.responses)
        is_new_data = newdata is not None or any(
            isinstance(distribution, CorrelatedDistribution) and distribution.uses_earlier_responses
            for distribution in distributions
        )
        # The unnamed column preserves the row count of a model without predictors.
        predictors = self._predictors.assign(**{"": 0}) if is_new_data else None
        context = PredictionContext(self.true_draws, predictors, allow_new_levels=True, seed=int(rng.integers(2**31)))
        context.uses_fitted_rows = False
        self._responses = context.evaluator.compute_array(build_predictive_quantity(context))

    @cached_property
    def truth(self) -> pd.DataFrame:
        """The parameter values that generated each data set, with one row per data set."""
        columns = self.true_draws.variable_columns
        values = columns.take(columns.find_indices(None))
        return pd.DataFrame(values, columns=columns.labels).rename_axis("data set")

    def __len__(self) -> int:
        return len(self._responses)

    @overload
    def __getitem__(self, index: int) -> pd.DataFrame: ...

    @overload
    def __getitem__(self, index: slice) -> list[pd.DataFrame]: ...

    def __getitem__(self, index: int | slice) -> pd.DataFrame | list[pd.DataFrame]:
        if isinstance(index, slice):
            return [self[item_index] for item_index in range(len(self))[index]]
        responses = self._responses[index]
        response_columns = dict(zip(self._response_names, responses.reshape(len(responses), -1).T, strict=True))
        submodels = self._model.bound_model.submodels.values()
        if len(submodels) == len(response_columns):
            response_columns = {
                name: _convert_to_column_type(response_columns[name], name, submodel)
                for name, submodel in zip(response_columns, submodels, strict=True)
            }
        return pd.DataFrame(
            {
                name: response_columns[name] if name in response_columns else self._predictors[name].array
                for name in self._column_order
            },
            self._predictors.index,  # a data2 matrix over the rows is matched by these labels
        )

    def __repr__(self) -> str:
        return f"Simulations({len(self):,} data sets of {len(self._predictors):,} rows)"


def _convert_to_column_type(values: Array, name: str, submodel: Submodel) -> Any:
    """Convert simulated `values` to the type of the response column `name`: categorical, boolean or numeric."""
    categories, column = submodel.response.categories, submodel.frame.table.get_column(name)
    if not categories:
        return values.astype(int) if submodel.family.support.is_integer else values
    codes = values.astype(int) - int(submodel.family.support.lower)
    if not isinstance(column, Factor):
        return pd.to_numeric(np.array(categories))[codes]
    is_ordered = column.is_ordered or submodel.family.support.is_ordinal
    return codes == 1 if column.is_logical else pd.Categorical.from_codes(codes, pd.Index(categories), is_ordered)


def _get_response_names(model: Model) -> list[str]:
    """Return the names of the response columns of `model`, or raise `FrmstanError` if they cannot be simulated."""
    submodels = model.bound_model.submodels.values()
    response_specs = [ResponseSpec.from_formula(submodel.formula, submodel.family) for submodel in submodels]
    for addition in (
        addition for spec in response_specs for addition in spec.additions if addition in _UNSUPPORTED_ADDITIONS
    ):
        raise FrmstanError(
            f"Data with {addition}() cannot be simulated, because the model does not specify "
            f"{_UNSUPPORTED_ADDITIONS[addition]}. Build the data from posterior_predict() of model.from_draws()."
        )
    if any("baseline" in submodel.family.extra_parameters for submodel in submodels):
        raise FrmstanError(
            "Data cannot be simulated from the cox family, because times beyond the last knot of its baseline hazard "
            "are censored. Build the data from posterior_predict() of model.from_draws(), and censor its maximum time."
        )
    response_nodes = [node for spec in response_specs for node in spec.response_columns]
    for node in (node for node in response_nodes if not isinstance(node, Name)):
        raise node.build_error(
            "A simulated response must be a column of the data. Add this expression as a column, and use that."
        )
    for submodel, spec in zip(submodels, response_specs, strict=True):
        input_nodes = (
            node
            for expression in (*submodel.formula.predictors.values(), *submodel.formula.additions)
            for node in walk_tree(expression)
        )
        for node in (node for node in input_nodes if node in response_nodes and node not in spec.response_columns):
            raise node.build_error(
                "One response appears in another response's formula, so they cannot be simulated together. "
                "Simulate each in turn, with posterior_predict(newdata, resp=) of model.from_draws()."
            )
    return [node.text for node in response_nodes if isinstance(node, Name)]
