"""Evaluation of curves over time, for single rows or for weighted averages of rows, in bounded memory."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from frmstan.families.distributions.numerics import UnivariateFunction
from frmstan.ir.expr import Array
from frmstan.prediction.chunked_evaluator import Chunk, ChunkedEvaluator
from frmstan.prediction.survival.event_time import EventTimeDistribution
from frmstan.stats.chunking import CHUNK_SIZE, iterate_slices
from frmstan.stats.integration import integrate_cumulatively

_MIN_LOG_SURVIVAL = -1e300  # finite, so that differences are defined


class CurveEvaluator:
    """The curve `kind` of `distribution` at `times`.

    An average of rows is the curve of their pooled population. Its survival and restricted mean are weighted means,
    its cumulative hazard is minus the log of that survival, and its hazard is the mean among the survivors.
    """

    def __init__(self, distribution: EventTimeDistribution, kind: str, times: Array) -> None:
        self._kind, breakpoints = kind, distribution.breakpoints
        self._grid = np.union1d(times, breakpoints[breakpoints < times.max()]) if kind == "rmst" else np.unique(times)
        self.grid_indices = np.searchsorted(self._grid, times)  # of `times` in the results
        self._log_survival = UnivariateFunction.from_formula(distribution.build_log_survival)
        self._functions = [self._log_survival]
        if kind == "hazard":
            build_log_hazard = partial(distribution.build_log_hazard, includes_zero=0 in times)
            self._functions.append(UnivariateFunction.from_formula(build_log_hazard))

    def compute_curves(self, evaluator: ChunkedEvaluator, curve_codes: Array, row_weights: Array) -> Array:
        """Return the curves of the rows of `evaluator`, as curves by grid times by draws.

        `curve_codes` numbers each row's curve from 0. `row_weights` are positive, and sum to 1 in each curve.
        """
        arguments = [argument for function in self._functions for argument in function.arguments]
        evaluator, row_indices, row_codes = evaluator.select_distinct_rows(arguments, [curve_codes])
        order = np.argsort(curve_codes[row_indices], kind="stable")
        curve_codes, row_weights = curve_codes[row_indices][order], np.bincount(row_codes, row_weights)[order]
        curve_count = curve_codes[-1] + 1
        totals = np.zeros((curve_count, len(self._grid), evaluator.ndraws)).transpose(1, 2, 0)
        has_one_row_per_curve = curve_count == len(curve_codes)
        is_pooled = self._kind in ("hazard", "cumhaz") and not has_one_row_per_curve
        log_survival = np.full_like(totals if is_pooled else totals[:0], -np.inf)
        with np.errstate(all="ignore"):
            for chunk in evaluator.select_rows(order):
                codes, weights = curve_codes[chunk.row_slice], row_weights[chunk.row_slice]
                offsets = np.flatnonzero(np.diff(codes, prepend=-1))
                for time_slice, values in self._iterate_row_values(chunk, is_pooled):
                    index = time_slice, chunk.draw_slice, slice(codes[0], codes[-1] + 1)
                    if has_one_row_per_curve:
                        totals[index] = values[0]
                    elif is_pooled:
                        _pool_hazards(log_survival[index], totals[index], values, weights, offsets)
                    else:
                        totals[index] += np.add.reduceat(values[0] * weights, offsets, axis=-1)
        # The weights sum to 1 only up to rounding.
        if self._kind == "survival":
            np.minimum(totals, 1, out=totals)
        elif self._kind == "cumhaz" and is_pooled:
            np.maximum(0 - log_survival, 0, out=totals)
        return totals.transpose(2, 0, 1)

    def _iterate_row_values(self, chunk: Chunk, is_pooled: bool) -> Iterator[tuple[slice, list[Array]]]:
        """Yield slices of the time grid, each with a list of arrays of times by draws by rows of `chunk`.

        The list has the rows' curves or, if `is_pooled`, their log survival and any log hazard.
        """
        functions = [_bind_arguments(function, chunk) for function in self._functions]
        grid, integral = self._grid[:, None, None], np.zeros(chunk.shape)
        for time_slice in iterate_slices(len(grid), max(1, 2 * CHUNK_SIZE // integral.size)):
            if is_pooled:
                yield time_slice, [function(grid[time_slice]) for function in functions]
            elif self._kind == "rmst":
                breakpoints = np.insert(grid, 0, 0, axis=0)[time_slice.start : time_slice.stop + 1]
                integrals = integrate_cumulatively(lambda times: np.exp(functions[0](times)), breakpoints, integral)
                integral = integrals[-1]
                yield time_slice, [integrals]
            else:
                log_values = functions[-1](grid[time_slice])
                yield time_slice, [0 - log_values if self._kind == "cumhaz" else np.exp(log_values)]


def _bind_arguments(function: UnivariateFunction, chunk: Chunk) -> Callable[[Array], Array]:
    """Return `function` at the arguments of `chunk`, as a function of times whose last two axes have length 1."""
    # A broadcast axis is collapsed, so that terms without a row or draw axis are computed once.
    arguments = [
        value[tuple(slice(None if stride else 1) for stride in value.strides)]
        for value in map(chunk.evaluate, function.arguments)
    ]
    return lambda times: np.broadcast_to(function(times, *arguments), (*times.shape[:-2], *chunk.shape))


def _pool_hazards(log_survival: Array, hazard: Array, row_values: list[Array], weights: Array, offsets: Array) -> None:
    """Add rows with `weights` to each curve's `log_survival` and `hazard`, in place.

    `row_values` are the rows' log survival and, optionally, log hazard. The rows of a curve start at its `offsets`.
    """
    log_terms = np.maximum(row_values[0], _MIN_LOG_SURVIVAL) + np.log(weights)
    max_terms = np.maximum(np.maximum.reduceat(log_terms, offsets, axis=-1), log_survival)
    terms = np.exp(log_terms - np.repeat(max_terms, np.diff(offsets, append=len(weights)), axis=-1))
    previous_terms = np.exp(log_survival - max_terms)
    sums = previous_terms + np.add.reduceat(terms, offsets, axis=-1)
    log_survival[...] = max_terms + np.log(sums)
    if len(row_values) > 1:
        weighted_hazards = np.where(terms == 0, 0, terms * np.exp(row_values[1]))
        hazard[...] = (previous_terms * hazard + np.add.reduceat(weighted_hazards, offsets, axis=-1)) / sums
