"""The working model's joint normal distribution of the leading block sets, the coefficients and the thresholds."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.ir.expr import Array, Parameter
from frmstan.ir.model import Predictor
from frmstan.passes.working_model.result import WorkingModel
from frmstan.stats.slices import make_slices

_CACHE: WeakKeyDictionary[WorkingModel, dict[int, JointPrecision]] = WeakKeyDictionary()


@dataclass(frozen=True)
class JointPrecision:
    """A normal distribution from which the later block sets are integrated out.

    Its elements are the effects of each leading set, level by level, and then for each predictor its coefficients and
    the mean of its thresholds, if it has any.
    """

    precision: Array
    estimates: Array
    effect_slices: list[slice]
    predictor_slices: dict[Predictor, slice]
    auxiliary_columns: dict[Parameter, Array]  # the information of the elements with `fit.auxiliary_information`

    def compute_marginal_rows(self, set_index: int) -> Array:
        """Return the rows of block set `set_index` in the precision matrix of the sets up to and including it."""
        segment = self.effect_slices[set_index]
        kept, later = slice(segment.stop), slice(segment.stop, None)
        sensitivity = np.linalg.solve(self.precision[later, later], self.precision[later, kept])
        return self.precision[segment, kept] - self.precision[segment, later] @ sensitivity

    def compute_sensitivity(self, predictor: Predictor, auxiliary: Parameter | None = None) -> Array:
        """Return minus the derivative of the conditional mean of the elements of `predictor`, given the effects.

        The derivative is with respect to the effects, or to the `auxiliary` parameter if there is one.
        """
        start, segment = self.effect_slices[-1].stop, self.predictor_slices[predictor]
        columns = self.precision[:, :start] if auxiliary is None else self.auxiliary_columns[auxiliary]
        sensitivity = np.linalg.solve(self.precision[start:, start:], columns[start:])
        return sensitivity[segment.start - start : segment.stop - start]


def get_joint_precision(fit: WorkingModel, set_count: int) -> JointPrecision:
    """Return the cached distribution whose leading sets are the first `set_count` of `fit.block_sets`."""
    cache = _CACHE.setdefault(fit, {})
    if set_count not in cache:
        cache[set_count] = _compute_joint_precision(fit, set_count)
    return cache[set_count]


def _compute_joint_precision(fit: WorkingModel, set_count: int) -> JointPrecision:
    """Assemble the precision matrix of `fit`, and eliminate all but `set_count` block sets by a Schur complement."""
    designs, estimates, prior_precisions = [], [], []
    for predictor, design in zip(fit.population_terms, fit.design_matrices, strict=True):
        indices = fit.get_coefficient_range(predictor)
        estimate, prior_precision = fit.coefficients[indices], fit.prior_precision[indices]
        if (thresholds := fit.thresholds.get(predictor)) is not None:
            design = np.column_stack([design, np.full(len(design), -1.0)])
            estimate = np.append(estimate, fit.auxiliary_estimates[thresholds].mean())
            prior_precision = np.append(prior_precision, fit.threshold_prior_precisions[predictor])
        designs.append(design)
        estimates.append(estimate)
        prior_precisions.append(prior_precision)

    equations, leading, later = fit.equations, range(set_count), range(set_count, len(fit.block_sets))
    # For each block set, its information with every element of the result.
    rows = [
        np.dstack(
            [
                *(equations.compute_level_information(index, other_index) for other_index in leading),
                equations.compute_cross_information(index, designs),
            ]
        )
        for index in range(len(fit.block_sets))
    ]
    effect_rows = np.vstack([block.reshape(-1, block.shape[2]) for block in rows[:set_count]])
    coefficient_rows = np.hstack([effect_rows[:, len(effect_rows) :].T, equations.compute_design_information(designs)])
    effect_priors = [np.tile(1 / fit.variances[index], fit.block_sets[index].level_count) for index in leading]
    precision = np.vstack([effect_rows, coefficient_rows]) + np.diag(np.hstack([*effect_priors, *prior_precisions]))
    solutions = equations.solve(later, rows[set_count:])

    def eliminate_later_sets(columns: Array, later_blocks: list[Array]) -> Array:
        pairs = zip(solutions, later_blocks, strict=True)
        return columns - sum(np.tensordot(solution, block, axes=((0, 1), (0, 1))) for solution, block in pairs)

    precision, auxiliary_columns = eliminate_later_sets(precision, rows[set_count:]), {}
    for parameter, information in fit.auxiliary_information.items():
        blocks = [equations.sum_row_information(index, information) for index in range(len(fit.block_sets))]
        columns = [block.reshape(-1, block.shape[2]) for block in blocks[:set_count]]
        columns += [design.T @ values for design, values in zip(designs, information, strict=True)]
        auxiliary_columns[parameter] = eliminate_later_sets(np.vstack(columns), blocks[set_count:])

    estimates = [*(fit.effects[index].ravel() for index in leading), *estimates]
    slices = make_slices(map(len, estimates))
    predictor_slices = dict(zip(fit.population_terms, slices[set_count:], strict=True))
    return JointPrecision(
        (precision + precision.T) / 2, np.hstack(estimates), slices[:set_count], predictor_slices, auxiliary_columns
    )
