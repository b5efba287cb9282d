"""The check that two marginal likelihoods refer to the same observed data, as a Bayes factor requires."""

from dataclasses import dataclass

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.submodel import Submodel
from frmstan.comparison.elpd_result import ScoredRows
from frmstan.formula.syntax import find_variable_names
from frmstan.ir.expr import Array

_DATA_ADDITIONS = ("cens", "weights", "dec")  # addition terms that describe the observations, not the model


@dataclass(frozen=True, eq=False)
class ObservedDataSignature:
    """The observed data that a marginal likelihood refers to. Each list has one entry per response."""

    scored_rows: list[ScoredRows]
    point_mass_masks: list[Array]  # true where the likelihood is a probability mass, not a density
    addition_columns: list[dict[str, list[object]]]  # from an addition term's text to the values of its columns
    is_prior_only: bool

    @classmethod
    def from_model(cls, model: BoundModel) -> ObservedDataSignature:
        """Return the signature of `model`, with its responses sorted by name."""
        submodels = sorted(model.submodels.values(), key=lambda submodel: submodel.response.name)
        scored_rows = [
            ScoredRows(submodel.response.observed.value, submodel.frame.row_indices, len(submodel.frame.table))
            for submodel in submodels
        ]
        point_mass_masks = list(map(_compute_point_mass_mask, submodels))
        addition_columns = list(map(_read_addition_columns, submodels))
        return cls(scored_rows, point_mass_masks, addition_columns, model.specification.sample_prior == "only")

    def describe_difference(self, other: ObservedDataSignature) -> str:
        """Return a clause that says why this signature and `other` are not comparable, or an empty string."""
        if self.is_prior_only or other.is_prior_only:
            return 'one ignores the data (sample_prior="only")'
        if len(self.scored_rows) != len(other.scored_rows):
            return "they have different numbers of responses"
        row_differences = map(ScoredRows.describe_difference, self.scored_rows, other.scored_rows, strict=True)
        if difference := next(filter(None, row_differences), ""):
            return difference
        if self.addition_columns != other.addition_columns:
            return "their responses differ in censoring, weights or decisions"
        if not all(map(np.array_equal, self.point_mass_masks, other.point_mass_masks, strict=True)):
            return "one has a probability mass where the other has a density"
        return ""


def _compute_point_mass_mask(submodel: Submodel) -> Array:
    """Return the mask of the observed values to which `submodel` assigns a probability mass."""
    response = submodel.response
    return np.isin(response.observed.value, [*submodel.family.point_masses]) | response.distribution.is_discrete


def _read_addition_columns(submodel: Submodel) -> dict[str, list[object]]:
    """Map the text of each `_DATA_ADDITIONS` term of `submodel` to the values of its columns, as strings."""
    data = submodel.frame.data
    return {
        str(call).removeprefix("resp_"): [
            data[name].astype(str).tolist() for name in find_variable_names(call) if name in data
        ]
        for call in submodel.formula.additions
        if call.function.removeprefix("resp_") in _DATA_ADDITIONS
    }
