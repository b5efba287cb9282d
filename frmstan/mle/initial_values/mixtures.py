"""Initial points for a mixture, from several partitions of the rows, and the detection of degenerate components."""

from collections.abc import Iterator

import numpy as np

from frmstan.families.combinators.mixture import MixtureDistribution
from frmstan.families.initial_values import compute_working_response
from frmstan.ir.expr import Array, Parameter
from frmstan.ir.model import Response
from frmstan.ir.traversal import find_nodes
from frmstan.mle.initial_values.default import is_scale_dpar, tune_auxiliary_dpars
from frmstan.mle.initial_values.intercept_directions import find_intercept_directions, subsample_rows
from frmstan.mle.objective.objective import Objective, ObjectivePoint
from frmstan.stats.least_squares import fit_random_subsets, fit_weighted_least_squares

_MAX_ROWS = 600
_QUANTILE_POWERS = (1, 0.3, 3)  # exponents of the evenly spaced probabilities at which sorted rows are split
_RANDOM_PARTITION_COUNT = 20  # for each component
_EM_ITERATIONS = 30
_SCREENED_COUNT = 8  # for each component; EM converges slowly, so its ranking of overlapping solutions is approximate
# Thresholds on the excess of a component's mean log density over that of the widest component.
_NARROW_THRESHOLD = np.log(10)
_COLLAPSED_THRESHOLD = np.log(1e6)


class MixtureInitializer:
    """The initial points and degeneracy checks for one mixture response.

    An array of `weights` holds membership probabilities, components by rows, which sum to 1 over the components.
    """

    def __init__(self, objective: Objective, response: Response) -> None:
        assert isinstance(response.distribution, MixtureDistribution)
        self._objective, self._response, self._distribution = objective, response, response.distribution
        self._intercepts = find_intercept_directions(objective, response)
        self._component_count = len(response.distribution.components)
        self._row_count = len(response.observed.value)
        mean_names = {k: name for k in range(self._component_count) if (name := f"mu{k + 1}") in self._intercepts}
        self._means = {k: self._intercepts[name] for k, name in mean_names.items()}
        self._working_responses = {k: compute_working_response(response, name) for k, name in mean_names.items()}
        # The indices in `x` of the ordered intercepts and of the simplex of proportions, if the model has them.
        self._columns_by_constraint = {
            parameter.constraint.stan_type: objective.parameter_vector.indices[
                objective.parameter_vector.transforms[parameter].unconstrained_symbol
            ]
            for name, value in response.dpars.items()
            if name in ("mu1", "theta1")
            for parameter in find_nodes(Parameter, value)
            if parameter.constraint.stan_type == ("ordered" if name == "mu1" else "simplex")
            and parameter.shape == (self._component_count,)
        }

    def generate_initial_points(self, x: Array) -> Iterator[ObjectivePoint]:
        """Yield `x` with the components fitted to each of several partitions of the rows."""
        if not self._means:
            return
        rows = subsample_rows(self._row_count, _MAX_ROWS)
        first_component = next(iter(self._means))
        design, target = self._get_design(first_component, rows), self._working_responses[first_component][rows]
        residuals = fit_weighted_least_squares(design, target, np.ones((1, len(rows))))[1][0]
        sort_keys = [target, np.abs(residuals - np.median(residuals))]
        if design.shape[1] > 1:
            sort_keys.append(residuals)
        probabilities = np.arange(1, self._component_count) / self._component_count
        labels = [
            np.searchsorted(probabilities**power * len(rows), sort_key.argsort().argsort())
            for sort_key in sort_keys
            for power in _QUANTILE_POWERS
        ]
        quantile_partitions = self._convert_labels_to_weights(np.array(labels))
        candidates = np.concatenate([quantile_partitions, self._draw_partitions(design, target)])
        for weights in [*quantile_partitions[:4], *self._screen_partitions(design, target, candidates)]:
            yield self._fit_components(x, weights, rows)
            if "ordered" not in self._columns_by_constraint:  # the components may differ, so their order matters
                yield self._fit_components(x, weights[::-1], rows)

    def restore_component_order(self, point: ObjectivePoint) -> ObjectivePoint:
        """Return `point`, or if its ordered intercepts have crossed, a point with its components relabeled."""
        ordered_columns = self._columns_by_constraint.get("ordered")
        if ordered_columns is None or (np.diff(point.x[ordered_columns]) > 0).all():
            return self._objective.evaluate(point.x, include_effects=False)
        return self._fit_components(point.x, self._compute_weights(point)[0], np.arange(self._row_count))

    def has_degenerate_component(self, point: ObjectivePoint) -> bool:
        """Return whether a component at `point` has collapsed onto tied rows, or is very narrow and has few rows."""
        if self._distribution.is_discrete:
            return False
        weights, log_densities = self._compute_weights(point)
        counts = weights.sum(axis=1)
        mean_log_densities = np.where(weights > 0, weights * log_densities, 0).sum(axis=1) / counts
        baseline = mean_log_densities[counts > 1e-3].min()
        for k in map(int, np.flatnonzero((counts > 1e-3) & (mean_log_densities - baseline > _NARROW_THRESHOLD))):
            coefficient_count = len(self._means[k].columns) if k in self._means else 1
            # A few rows that the other components fit well can be close together by chance, so more are required.
            other_log_densities = np.maximum(np.delete(log_densities, k, axis=0).max(axis=0), baseline - 100)
            is_overlapping = (weights[k] * other_log_densities).sum() / counts[k] > baseline - 4
            min_count = coefficient_count + (8 if is_overlapping else 1.5)
            if counts[k] < min_count or mean_log_densities[k] - baseline > _COLLAPSED_THRESHOLD:
                return True
        return False

    def has_empty_component(self, point: ObjectivePoint) -> bool:
        """Return whether the expected row count of a component is nearly 0 at `point`."""
        return bool(self._compute_weights(point)[0].sum(axis=1).min() < 0.1)

    def _compute_weights(self, point: ObjectivePoint) -> tuple[Array, Array]:
        """Return the membership probabilities at `point`, and the components' log densities."""
        objective, distribution = self._objective, self._distribution
        std_normal_effects = (
            point.std_normal_effects
            if point.conditional_mode or not objective.laplace
            else np.zeros(objective.laplace.design.effect_count)
        )
        density_exprs = [component.log_density(self._response.observed) for component in distribution.components]
        evaluator = objective.create_evaluator(point.x[None], std_normal_effects[None])
        values = evaluator.evaluate_all(*density_exprs, *distribution.weights)
        row_values = np.array([np.broadcast_to(value[0], self._row_count) for value in values])
        log_densities = np.nan_to_num(row_values[: self._component_count], nan=-1e300, neginf=-1e300)
        log_joint = log_densities + np.log(row_values[self._component_count :])
        return np.exp(log_joint - np.logaddexp.reduce(log_joint, axis=0)), log_densities

    def _get_design(self, component: int, rows: Array) -> Array:
        """Return `rows` of the design matrix for the mean of `component`."""
        design = self._means[component].design_matrix
        return np.broadcast_to(design, (self._row_count, design.shape[1]))[rows]

    def _convert_labels_to_weights(self, labels: Array) -> Array:
        """Return one-hot weights for each row of component `labels`, smoothed so that none is zero."""
        one_hot = labels[:, None] == np.arange(self._component_count)[:, None]
        return one_hot * (1 - 1e-4 * self._component_count) + 1e-4

    def _draw_partitions(self, design: Array, target: Array) -> Array:
        """Return weights that assign each row to the nearest of several fits of `design` to random rows of `target`."""
        rng, fit_count = np.random.default_rng(0), _RANDOM_PARTITION_COUNT * self._component_count**2
        distances = np.abs(fit_random_subsets(design, target, fit_count, rng))
        distances *= np.exp(rng.normal(0, 0.8, (fit_count, 1)))  # allows for components with unequal sds
        return self._convert_labels_to_weights(distances.reshape(-1, self._component_count, len(target)).argmin(axis=1))

    def _screen_partitions(self, design: Array, target: Array, weights: Array) -> list[Array]:
        """Return the best distinct EM results for normal regressions of `target` on `design`, from each `weights`."""
        min_variance = target.var() * (1e-2 if self._distribution.is_discrete else 1e-12)
        for _ in range(_EM_ITERATIONS):
            _, residuals = fit_weighted_least_squares(design, target, weights.reshape(-1, len(target)))
            squared_residuals = np.square(residuals).reshape(weights.shape)
            counts = weights.sum(axis=2, keepdims=True)
            variances = np.maximum((weights * squared_residuals).sum(axis=2, keepdims=True) / counts, min_variance)
            densities = np.exp(np.maximum(-squared_residuals / (2 * variances), -600)) * (counts / np.sqrt(variances))
            weights = densities / densities.sum(axis=1, keepdims=True)
        logliks = np.log(densities.sum(axis=1)).sum(axis=1)
        is_regular = (counts > design.shape[1] + 1).all(axis=(1, 2)) & (variances > 0).all(axis=(1, 2))
        order = np.argsort(-np.where(is_regular & np.isfinite(logliks), logliks, -np.inf))[: is_regular.sum()]
        distinct_partitions: list[Array] = []
        for index in order:
            # Slow convergence leaves many near-duplicates of one solution, with labels in any order.
            candidate = weights[index][np.argsort(weights[index] @ target / counts[index, :, 0])]
            if all(np.abs(candidate - other).sum(axis=0).mean() > 0.1 for other in distinct_partitions):
                distinct_partitions.append(candidate)
        return distinct_partitions[: _SCREENED_COUNT * self._component_count]

    def _fit_components(self, x: Array, weights: Array, rows: Array) -> ObjectivePoint:
        """Return `x` with each component fitted to its `weights` on `rows`, relabeled to order the intercepts."""
        fitted = self._run_m_step(x, weights, rows)
        if (columns := self._columns_by_constraint.get("ordered")) is not None:
            fitted = self._run_m_step(x, weights[fitted[columns].argsort()], rows)
            tie_breakers = 1e-4 * self._working_responses[0].std() * np.arange(self._component_count)
            fitted[columns] = np.sort(fitted[columns]) + tie_breakers
        point = self._objective.evaluate(
            self._objective.parameter_vector.project_into_bounds(fitted), include_effects=False
        )
        non_scale_intercepts = {
            name: intercept for name, intercept in self._intercepts.items() if not is_scale_dpar(name, self._response)
        }
        return tune_auxiliary_dpars(self._objective, point, self._response, non_scale_intercepts)

    def _run_m_step(self, x: Array, weights: Array, rows: Array) -> Array:
        """Return `x` with the means, scales and proportions from least squares with `weights` on `rows`."""
        x, counts = x.copy(), weights.sum(axis=1) + 1e-3
        for k, mean in self._means.items():
            design, target = self._get_design(k, rows), self._working_responses[k][rows] - mean.offset
            coefficients, residuals = fit_weighted_least_squares(design, target, weights[k][None])
            x[mean.columns], sd = coefficients[0], np.sqrt(weights[k] @ np.square(residuals[0]) / counts[k])
            for name in (f"sigma{k + 1}", f"beta{k + 1}"):
                if name in self._intercepts and is_scale_dpar(name, self._response):
                    x = self._intercepts[name].set_natural_value(x, sd)
        if "simplex" in self._columns_by_constraint:
            x[self._columns_by_constraint["simplex"]] = np.log(counts[1:] / counts[0])
        reference = next((k for k in range(self._component_count) if f"theta{k + 1}" not in self._intercepts), 0)
        for k in range(self._component_count):
            if intercept := self._intercepts.get(f"theta{k + 1}"):
                x = intercept.set_link_value(x, np.log(counts[k] / counts[reference]))
        return x
