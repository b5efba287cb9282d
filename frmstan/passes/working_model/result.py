"""The result of fitting the working model: its estimates and precisions, from which the passes choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.expr import Array, Expr, Let, Parameter, get_concrete_shape, is_call_to
from frmstan.ir.functions.arrays import scale_rows
from frmstan.ir.model import PopulationTerm, Predictor, Response
from frmstan.ir.traversal import find_nodes
from frmstan.passes.analysis.linear_structure import (
    GroupBlockSet,
    count_term_columns,
)
from frmstan.passes.working_model.normal_equations import NormalEquations, invert_matrices


@dataclass(frozen=True, eq=False)
class WorkingModel:
    """The fitted approximation. Each list of arrays has one item for each of `block_sets`."""

    population_terms: dict[Predictor, list[PopulationTerm]]
    design_matrices: list[Array]  # one for each predictor
    coefficients: Array  # of all `population_terms`, concatenated in order
    precision: Array  # of `coefficients`, with the group effects integrated out
    prior_precision: Array  # the diagonal that the priors contribute to `precision`
    block_sets: list[GroupBlockSet]
    effects: list[Array]  # shape (levels, varying coefficients)
    variances: list[Array]  # one for each varying coefficient
    information: list[Array]  # one matrix for each level, with the effects of nested factors integrated out
    cross_information: list[Array]  # between the effects and `coefficients`
    equations: NormalEquations
    auxiliary_estimates: dict[Parameter, Array]  # of the parameters outside the linear terms
    thresholds: dict[Predictor, Parameter]  # auxiliary parameters that act as a predictor's negated intercept
    threshold_prior_precisions: dict[Predictor, float]  # of a common shift of the `thresholds`
    # For thresholds (less their mean) and `ndt`: the information with each predictor, by row and element.
    auxiliary_information: dict[Parameter, list[Array]]
    auxiliary_responses: dict[Parameter, Response]  # for the same keys

    def get_coefficient_range(self, predictor: Predictor) -> range:
        """Return the indices in `coefficients` that belong to `predictor`."""
        start = 0
        for other, terms in self.population_terms.items():
            if other is predictor:
                break
            start += sum(map(count_term_columns, terms))
        return range(start, start + sum(map(count_term_columns, self.population_terms[predictor])))

    def find_auxiliary_parameters(self, predictors: Sequence[Predictor]) -> list[Parameter]:
        """Return the keys of `auxiliary_information` that belong to the response of one of `predictors`."""
        return [
            parameter
            for parameter, response in self.auxiliary_responses.items()
            if any(predictor in predictors for predictor in response.predictors.values())
        ]

    def collect_estimates(self) -> dict[Parameter, Array]:
        """Return the estimate of each parameter, with a leading axis of one draw.

        Of a block's covariance parameters, only sds that are themselves parameters are estimated. The others are set
        to 0 on the unconstrained scale.
        """
        terms = [term for terms in self.population_terms.values() for term in terms]
        estimates: dict[Any, Array] = self.auxiliary_estimates | split_by_parameter(terms, self.coefficients[None])
        for block_set, effects, variances in zip(self.block_sets, self.effects, self.variances, strict=True):
            for block in block_set.blocks:
                block_mask = [owner is block for owner, _ in block_set.coefficients]
                estimates[block.effects] = effects[:, block_mask].reshape(1, *get_concrete_shape(block.effects))
                for parameter in find_nodes(Parameter, block.scale):
                    shape, constraint = get_concrete_shape(parameter), parameter.constraint
                    if constraint == POSITIVE and parameter is get_sds(block.scale):
                        unconstrained = np.log(variances[None, block_mask]) / 2
                    else:
                        unconstrained = np.zeros((1, constraint.get_unconstrained_size(shape)))
                    estimates[parameter] = constraint.constrain(unconstrained, shape)
        return estimates

    def compute_reliability(self, set_index: int) -> float:
        """Return `1 - posterior variance / prior variance` for the effects of block set `set_index`.

        This is the weight of a level's observations in its estimated effect. It is averaged over the levels, and the
        maximum over the coefficients is returned.
        """
        variances = self.variances[set_index]
        covariance = invert_matrices(self.information[set_index] + np.diag(1 / variances))
        return float(np.max(1 - np.diagonal(covariance, axis1=1, axis2=2).mean(axis=0) / variances))


def get_sds(scale: Expr) -> Expr:
    """Return `sds` if a block's `scale` is `scale_rows(sds, correlation factor)`, or else the scale's definition."""
    value = scale.definition if isinstance(scale, Let) else scale
    return value.args[0] if is_call_to(value, scale_rows) else value


def split_by_parameter(terms: Sequence[PopulationTerm], points: Array) -> dict[Expr, Array]:
    """Split `points`, an array of draws by coefficients, into the values of the coefficient of each of `terms`."""
    segments = np.split(points, np.cumsum([count_term_columns(term) for term in terms]), axis=1)
    return {
        term.coefficient: segment.reshape(len(segment), *get_concrete_shape(term.coefficient))
        for term, segment in zip(terms, segments, strict=False)
    }
