"""The working model's mean of a block set's effects, as an affine function of the parameters that precede them.

Those are the population-level coefficients, the thresholds or `ndt`, and the effects of block sets with fewer levels.
Centering on this mean removes the posterior correlation between an intercept and the group effects. Each block set
depends only on earlier ones, so the Jacobian of the combined map is triangular.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.ir.expr import Array, Data, Expr, Shape, Size, let
from frmstan.ir.functions.arrays import dot, matmul, scale_rows, take
from frmstan.ir.functions.correlations import to_matrix
from frmstan.ir.model import Predictor
from frmstan.passes.analysis.linear_structure import concatenate_coefficients
from frmstan.passes.plan import Plan
from frmstan.passes.working_model.result import WorkingModel

# Later block sets share these symbols, so that the program declares each of them once.
_WEIGHT_CACHE: WeakKeyDictionary[WorkingModel, dict[tuple[int, int], Data]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _ConditioningParameter:
    """A parameter that the effects are conditioned on.

    `sensitivity` is minus the derivative of their conditional mean with respect to `value`.
    """

    name: str
    value: Expr  # a scalar, a vector of coefficients, or one number for each level
    estimate: Array  # shape (levels or 1, elements of the parameter)
    sensitivity: Array  # shape (levels, varying coefficients, elements of the parameter)


class ConditionalMean:
    """The mean of the effects of `fit.block_sets[set_index]`, and their score (posterior precision times mean)."""

    def __init__(self, plan: Plan, fit: WorkingModel, set_index: int) -> None:
        self._block_set = fit.block_sets[set_index]
        self._prior_precision = np.diag(1 / fit.variances[set_index])
        self._parameters = list(_find_conditioning_parameters(plan, fit, set_index))
        self._intercept = fit.effects[set_index] + sum(
            np.einsum("jmc,jc->jm", parameter.sensitivity, parameter.estimate) for parameter in self._parameters
        )

    def build_mean_vectors(self) -> list[Expr]:
        """Return the mean as one vector over the levels for each coefficient."""
        return self.build_weighted_means(np.eye(len(self._block_set.coefficients)), "expected")

    def build_score_vectors(self, information: Array) -> list[Expr]:
        """Return the score as one vector over the levels for each coefficient. `information` has a matrix per level."""
        return self.build_weighted_means(information + self._prior_precision, "score")

    def build_score_matrix(self, information: Array) -> Expr:
        """Return the score as a matrix of levels by coefficients. `information` is one matrix for all levels."""
        block_set, weights = self._block_set, information + self._prior_precision
        name, section, shape = f"score_{block_set.name}", block_set.label, block_set.blocks[0].effects.shape
        score: Expr = Data(
            f"{name}_base", self._intercept @ weights, shape=shape, comment=describe_base("score"), section=section
        )
        effect_dim = Size(
            f"N_effects_{block_set.name}", self._intercept.size, "levels times coefficients", section=section
        )
        for parameter in self._parameters:
            value, slopes, slope_name = parameter.value, weights @ parameter.sensitivity, f"{name}_per_{parameter.name}"
            comment = describe_slope("score", parameter.name)
            if value.shape in ((), (block_set.level_dim,)):
                slope = Data(slope_name, slopes[:, :, 0], shape=shape, comment=comment, section=section)
                score -= scale_rows(value, slope) if value.shape else value * slope
            else:
                stacked = slopes.reshape(self._intercept.size, -1, order="F")
                slope = Data(slope_name, stacked, shape=(effect_dim, *value.shape), comment=comment, section=section)
                score -= to_matrix(matmul(slope, value), *shape)
        return let(name, score, "", section)

    def build_weighted_means(self, weights: Array, prefix: str) -> list[Expr]:
        """Return `weights` times each level's mean, as one vector for each coefficient, named with `prefix`."""
        block_set, level_dim, section = self._block_set, self._block_set.level_dim, self._block_set.label
        intercepts = (weights @ self._intercept[:, :, None])[:, :, 0]
        weighted_sensitivities = [weights @ parameter.sensitivity for parameter in self._parameters]
        name, subject = block_set.make_name(prefix), "score" if prefix == "score" else "conditional mean"

        def declare_data(suffix: str, values: Array, shape: Shape, comment: str, index: int) -> Data:
            return Data(
                f"{name}_{suffix}",
                values,
                shape=(level_dim, *shape),
                comment=comment,
                section=section,
                array_index=block_set.make_array_index(index),
            )

        vectors: list[Expr] = []
        for index in range(len(block_set.coefficients)):
            vector: Expr = declare_data("base", intercepts[:, index], (), describe_base(subject), index)
            for parameter, slopes in zip(self._parameters, weighted_sensitivities, strict=True):
                value, suffix, comment = (
                    parameter.value,
                    f"per_{parameter.name}",
                    describe_slope(subject, parameter.name),
                )
                if value.shape in ((), (level_dim,)):
                    vector -= declare_data(suffix, slopes[:, index, 0], (), comment, index) * value
                else:
                    vector -= matmul(declare_data(suffix, slopes[:, index], value.shape, comment, index), value)
            vectors.append(let(block_set.make_name(prefix, index), vector, "", section))
        return vectors


def describe_base(subject: str) -> str:
    """Return the comment on the intercept of the affine function `subject`."""
    return f"approximate {subject}, with the other parameters at 0"


def describe_slope(subject: str, parameter_name: str) -> str:
    """Return the comment on the negated slopes of the affine function `subject` in `parameter_name`."""
    return f"decrease of the {subject} per unit of {parameter_name}"


def _find_conditioning_parameters(plan: Plan, fit: WorkingModel, set_index: int) -> Iterator[_ConditioningParameter]:
    """Yield the coefficients, thresholds and earlier effects that share a predictor with block set `set_index`."""
    block_set, remaining_sets = fit.block_sets[set_index], range(set_index, len(fit.block_sets))
    predictors = [predictor for predictor in fit.population_terms if block_set.get_terms(predictor)]
    sensitivity = fit.equations.solve(remaining_sets, fit.cross_information[set_index:])[0]
    for predictor in (predictor for predictor in predictors if fit.population_terms[predictor]):
        indices = fit.get_coefficient_range(predictor)
        coefficients = [plan.substitute_parameters(term.coefficient) for term in fit.population_terms[predictor]]
        suffix = f"_{predictor.prefix}" if predictor.prefix else ""
        value = coefficients[0] if len(coefficients) == 1 else concatenate_coefficients(coefficients)
        yield _ConditioningParameter(f"b{suffix}", value, fit.coefficients[None, indices], sensitivity[:, :, indices])
    for parameter in fit.find_auxiliary_parameters(predictors):
        row_information, estimate = fit.auxiliary_information[parameter], fit.auxiliary_estimates[parameter]
        cross_information = [fit.equations.sum_row_information(index, row_information) for index in remaining_sets]
        designs = [  # the mean of thresholds acts as a negated intercept
            np.full((len(design), 1), -1 / estimate.size) if fit.thresholds.get(predictor) is parameter else None
            for predictor, design in zip(fit.population_terms, fit.design_matrices, strict=True)
        ]
        if any(design is not None for design in designs):
            for index, information in zip(remaining_sets, cross_information, strict=True):
                information += fit.equations.compute_cross_information(index, designs)
        sensitivity = fit.equations.solve(remaining_sets, cross_information)[0]
        yield _ConditioningParameter(parameter.name, parameter, estimate.reshape(1, -1), sensitivity)
    yield from _find_conditioning_effects(fit, set_index, predictors)


def _find_conditioning_effects(
    fit: WorkingModel, set_index: int, predictors: list[Predictor]
) -> Iterator[_ConditioningParameter]:
    """Yield the effects in `predictors` of the block sets before `set_index`.

    If the factors are nested, the parameter is the effect of the parent level. If they are crossed, it is the weighted
    mean effect. Coefficients with the same covariates have the same sensitivity, so their means are summed into one
    parameter, which keeps the program's size linear in the number of crossed terms.
    """
    block_set, remaining_sets = fit.block_sets[set_index], range(set_index, len(fit.block_sets))
    sensitivities: dict[tuple[tuple[Expr, ...], ...], Array] = {}
    parameters: dict[object, _ConditioningParameter] = {}
    for other_index, other in enumerate(fit.block_sets[:set_index]):
        if not any(other.get_terms(predictor) for predictor in predictors):
            continue
        covariates = tuple(zip(*(other.get_covariates(predictor) for predictor in fit.population_terms), strict=True))
        if covariates not in sensitivities:
            shifts = [fit.equations.compute_shift_information(index, other_index) for index in remaining_sets]
            sensitivities[covariates] = fit.equations.solve(remaining_sets, shifts)[0]
        parents = block_set.find_parent_levels(other)
        parent_index = None
        if parents is not None and other.index is not block_set.index:
            name, shape = f"{other.index.name}_of_{block_set.index.name}", (block_set.level_dim,)
            comment = f"level of {other.index.name} that contains each level of {block_set.index.name}"
            parent_index = Data(
                name,
                parents,
                shape=shape,
                kind="index",
                upper=other.level_dim,
                comment=comment,
                section=block_set.label,
            )
        for column, (block, index_in_block) in enumerate(other.coefficients):
            name, sensitivity = other.make_name("r", column), sensitivities[covariates][:, :, [column]]
            effect, estimate = block.select_effect(index_in_block), fit.effects[other_index][:, [column]]
            if parents is not None:
                value = effect if parent_index is None else take(effect, parent_index)
                parameters[other_index, column] = _ConditioningParameter(name, value, estimate[parents], sensitivity)
                continue
            weights = _declare_level_weights(fit, other_index, column)
            value, estimate = dot(weights, effect), weights.value[None] @ estimate
            if previous := parameters.get(covariates[column]):
                name = other.make_name("cumulative_mean", column)
                value = let(name, previous.value + value, "cumulative sum of the conditional means", other.label)
                estimate = previous.estimate + estimate
            parameters[covariates[column]] = _ConditioningParameter(name, value, estimate, sensitivity)
    yield from parameters.values()


def _declare_level_weights(fit: WorkingModel, set_index: int, column: int) -> Data:
    """Return each level's share of the information about coefficient `column` of block set `set_index`.

    A level with few rows has an uncertain effect, which says little about the effects of a crossed factor.
    """
    cache, block_set = _WEIGHT_CACHE.setdefault(fit, {}), fit.block_sets[set_index]
    if (set_index, column) not in cache:
        weights = fit.equations.information[set_index][:, column, column] + np.finfo(float).tiny
        name, comment = block_set.make_name("level_weights", column), "each level's share of the information"
        cache[set_index, column] = Data(
            name, weights / weights.sum(), shape=(block_set.level_dim,), comment=comment, section=block_set.label
        )
    return cache[set_index, column]
