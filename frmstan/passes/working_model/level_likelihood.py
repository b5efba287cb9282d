"""A location, a width and a direction that summarize the likelihood of each level of a varying intercept.

The likelihood is a function of `x`, the level's weighted mean of the linear predictor. If all of a level's responses
are failures or all are successes, it is monotone, and is approximated by `Phi(direction * (x - location) / width)`.
Otherwise `direction` is 0, and it is approximated by the working model's normal density with that mean and sd.
In an ordinal model, `x` is relative to a weighted mean of the thresholds.
"""

from functools import cached_property
from statistics import NormalDist

import numpy as np

from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Parameter
from frmstan.ir.model import Response
from frmstan.passes.working_model.result import WorkingModel

_MAX_SHIFT = 32.0  # on the link scale; a monotone likelihood is 0 or 1 at this distance from the estimate
_LOG_LIKELIHOOD_TOLERANCE = 1e-4
_BISECTION_STEPS = 12
_MIN_INFORMATION = 1e-8
_MIN_WIDTH = 0.1
_THRESHOLD_STEP = 1e-4


class LevelLikelihoods:
    """The summary of each level of block set `set_index` of `fit`, a varying intercept of the discrete `response`."""

    def __init__(self, fit: WorkingModel, set_index: int, response: Response) -> None:
        self._fit, self._set_index, self._block_set = fit, set_index, fit.block_sets[set_index]
        self._log_likelihood, self._symbol = response.likelihood.expr, response.predictors["mu"].symbol
        self._estimates = fit.collect_estimates()
        self._predictor = Evaluator(self._estimates)(self._symbol)
        self.thresholds = fit.thresholds.get(response.predictors["mu"])

    @cached_property
    def direction(self) -> Array:
        """1 for a rising likelihood, -1 for a falling one, and otherwise 0."""
        limits = self._evaluate_levels(np.array([[-_MAX_SHIFT], [_MAX_SHIFT]]))
        is_one_at_lower, is_one_at_upper = np.abs(limits) < _LOG_LIKELIHOOD_TOLERANCE
        return 1.0 * is_one_at_upper - is_one_at_lower

    @cached_property
    def location(self) -> Array:
        estimate = self._block_set.sum_by_level(self.row_weights * self._predictor[0])
        if self.thresholds is not None:
            estimate -= self.compute_threshold_weights(self.thresholds) @ self._estimates[self.thresholds][0]
        effects, variance = self._fit.effects[self._set_index][:, 0], self._fit.variances[self._set_index]
        mode_shift = effects / (variance * self._information)
        return estimate + np.where(self.direction, self._quantile_shifts.mean(axis=0), mode_shift)

    @cached_property
    def width(self) -> Array:
        step_width = (np.ptp(self._quantile_shifts, axis=0) / 2).clip(_MIN_WIDTH)
        return np.where(self.direction, step_width, self._information**-0.5)

    @cached_property
    def row_weights(self) -> Array:
        """The weight of each row in `x`, which is proportional to its curvature and sums to 1 in each level."""
        curvatures = -np.diff(self._evaluate_rows(np.array([[-1.0], [0], [1]])), 2, axis=0)[0]
        curvatures = np.where(np.isfinite(curvatures), curvatures, 0).clip(_MIN_INFORMATION)
        return curvatures / self._block_set.sum_by_level(curvatures)[self._block_set.index.value]

    def compute_threshold_weights(self, thresholds: Parameter) -> Array:
        """Return each level's weights of the `thresholds`: the normalized derivatives of its score in them."""
        estimate = self._estimates[thresholds]
        steps = _THRESHOLD_STEP * np.eye(estimate.size + 1, estimate.size, -1)
        lower, upper = (
            self._evaluate_levels(np.full((len(steps), 1), shift), {thresholds: estimate + steps}) for shift in (-1, 1)
        )
        scores = upper - lower
        derivatives = np.nan_to_num((scores[1:] - scores[0]).T / _THRESHOLD_STEP, posinf=0).clip(_MIN_INFORMATION)
        return derivatives / derivatives.sum(axis=1, keepdims=True)

    @property
    def _information(self) -> Array:
        return self._fit.information[self._set_index][:, 0, 0].clip(_MIN_INFORMATION)

    @cached_property
    def _quantile_shifts(self) -> Array:
        """The two shifts of the predictor at which a monotone likelihood is Phi(-1) and Phi(1), found by bisection."""
        targets = np.log([[NormalDist().cdf(-1)], [NormalDist().cdf(1)]])
        shifts = np.zeros((2, self._block_set.level_count))
        for step in _MAX_SHIFT * 0.5 ** np.arange(1, _BISECTION_STEPS + 1):
            is_above = self._evaluate_levels(shifts[:, self._block_set.index.value]) > targets
            shifts += self.direction * np.where(is_above, -step, step)
        return shifts

    def _evaluate_rows(self, shifts: Array, overrides: dict[Parameter, Array] | None = None) -> Array:
        """Return each row's log likelihood, with `shifts` added to the predictor and `overrides` of the estimates."""
        evaluate = Evaluator({**self._estimates, **(overrides or {}), self._symbol: self._predictor + shifts})
        return evaluate(self._log_likelihood)

    def _evaluate_levels(self, shifts: Array, overrides: dict[Parameter, Array] | None = None) -> Array:
        """Return the sum of `_evaluate_rows` in each level, for the same `shifts` and `overrides`."""
        return self._block_set.sum_by_level(self._evaluate_rows(shifts, overrides).T).T
