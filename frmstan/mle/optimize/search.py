"""The search for the global maximum: one optimization, then restarts wherever another local maximum is plausible."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from frmstan.errors import FrmstanError, format_names
from frmstan.ir.expr import Array
from frmstan.mle.initial_values.covariances import add_initial_covariances, generate_covariance_initial_points
from frmstan.mle.initial_values.default import find_initial_points
from frmstan.mle.initial_values.families import generate_family_initial_points
from frmstan.mle.initial_values.mixtures import MixtureInitializer
from frmstan.mle.objective.objective import Objective, ObjectivePoint
from frmstan.mle.objective.theta_map import ThetaMap
from frmstan.mle.optimize.bfgs import MAX_ITERATIONS
from frmstan.mle.optimize.local_maximum import (
    LOGLIK_TOLERANCE,
    LocalMaximum,
    find_local_maximum,
    is_near_pole,
    refine_maximum,
)

_SCREENING_TOLERANCE = 1e-4
_SCREENING_ITERATIONS = 80
_MIN_GAIN = 1e-5  # for one maximum to replace another
_MAX_RESTART_ITERATIONS = 4
_POLE_PENALTY = 3  # the amount by which a pole of the Laplace approximation is assumed to overstate the log likelihood
_MAX_SCREENED_POINTS = 4  # that continue to the full model from fits without random effects or mixture ordering

# An initial `x`, the point that optimization reached from it, and the iteration count.
type _Candidate = tuple[Array, ObjectivePoint, int]


def maximize_objective(objective: Objective, theta_map: ThetaMap) -> LocalMaximum:
    """Return the highest regular maximum of `objective` that is found. `theta_map` labels parameters in errors."""
    if not objective.log_priors:
        _reject_collinear_columns(objective, theta_map)
    with np.errstate(all="ignore"):
        search = _MultistartSearch(objective)
        maximum = search.select_maximum(None, search.find_first_maxima())
        for _ in range(_MAX_RESTART_ITERATIONS):
            previous, maximum = maximum, search.select_maximum(maximum, search.generate_other_maxima(maximum))
            is_failure = maximum.is_degenerate or maximum.is_laplace_failure
            if abs(maximum.point.value - previous.point.value) < 1e-3 or is_failure:
                break
    return maximum


class _MultistartSearch:
    """The steps of the search for the global maximum of `objective`: generating candidates and selecting among them."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._mixtures = [
            MixtureInitializer(objective, response) for response in objective.model.responses if response.is_mixture
        ]

    def find_first_maxima(self) -> list[_Candidate]:
        """Return a candidate for each of the best initial points."""
        objective = self._objective
        points = find_initial_points(objective)
        unordered, default_x = objective.copy_without_barriers(), points[0].x
        for mixture in self._mixtures:
            maxima = self._screen_points(unordered, [*mixture.generate_initial_points(points[0].x), *points], mixture)
            points = [
                point for point in map(mixture.restore_component_order, maxima) if np.isfinite(point.value)
            ] or points
        if objective.laplace:
            if len(points) > 1:
                points = self._screen_points(objective, points)
            else:
                points = [find_local_maximum(objective, points[0], 0.1, include_effects=False)[0]]
            points = [objective.evaluate(add_initial_covariances(objective, point)) for point in points]
        points = [point for point in points if np.isfinite(point.value + point.gradient.sum())]
        if not points:
            missing = "the conditional mode of the random effects" if objective.laplace else "a finite gradient"
            raise FrmstanError(
                f"mle() could not find {missing} at the initial values. Use a link that keeps each parameter in its "
                "range, such as the family's default, or fit this model with sample()."
            )
        tolerance, max_iterations = (
            (LOGLIK_TOLERANCE, MAX_ITERATIONS) if len(points) == 1 else (_SCREENING_TOLERANCE, _SCREENING_ITERATIONS)
        )
        optimize = partial(find_local_maximum, objective, tolerance=tolerance, max_iterations=max_iterations)
        # Screening may have reached a plateau. Plateaus are detected by the distance from the initial `x`, so clip it.
        is_screened = len(points) > 1 or bool(self._mixtures)
        is_clipped = objective.parameter_vector.is_transformed & ~objective.is_covariance_parameter & is_screened
        radii = np.where(is_clipped, 3, np.inf)
        return [(np.clip(point.x, default_x - radii, default_x + radii), *optimize(point)) for point in points]

    def _screen_points(
        self, objective: Objective, points: Sequence[ObjectivePoint], mixture: MixtureInitializer | None = None
    ) -> list[ObjectivePoint]:
        """Maximize `objective` without random effects from each of `points`, and return the best distinct maxima.

        Maxima at which `mixture` has a degenerate component are ranked last.
        """
        optimize = partial(find_local_maximum, objective, include_effects=False, max_iterations=_SCREENING_ITERATIONS)
        points = [objective.evaluate(point.x, include_effects=False) for point in points]
        maxima = [optimize(point, _SCREENING_TOLERANCE)[0] for point in points if np.isfinite(point.value)]
        distinct: list[ObjectivePoint] = []
        for point in maxima:
            if all(abs(point.value - other.value) > 0.01 for other in distinct):
                distinct.append(point)
        distinct.sort(key=lambda point: (bool(mixture and mixture.has_degenerate_component(point)), -point.value))
        return distinct[:_MAX_SCREENED_POINTS]

    def generate_other_maxima(self, maximum: LocalMaximum) -> Iterator[_Candidate]:
        """Yield a candidate for each restart point that may lead to a higher value than `maximum`."""
        objective = self._objective
        optimize = partial(find_local_maximum, objective, max_iterations=_SCREENING_ITERATIONS)
        restarts = [(x, False) for x in _generate_restart_points(maximum)]
        restarts += [(x, False) for x in generate_family_initial_points(objective, maximum)]
        restarts += [(x, True) for x in generate_covariance_initial_points(objective, maximum)]
        for x, is_covariance_restart in restarts:
            point = objective.evaluate(objective.parameter_vector.project_into_bounds(x), maximum.point)
            if not np.isfinite(point.value + point.gradient.sum()):
                continue
            if is_covariance_restart:
                # Adapt the other parameters first, or the covariance would return to its value at `maximum`.
                point, _ = optimize(point, 0.1, is_fixed=objective.is_covariance_parameter)
            point, iteration_count = optimize(point, _SCREENING_TOLERANCE, known_maximum=maximum)
            yield maximum.initial_point, point, maximum.iteration_count + iteration_count

    def select_maximum(self, best: LocalMaximum | None, candidates: Iterable[_Candidate]) -> LocalMaximum:
        """Return the highest of `best` and the refined `candidates`. A degenerate maximum ranks below any other."""
        candidate_list, degenerate_count = list(candidates), 0
        is_transformed = self._objective.parameter_vector.is_transformed
        # Among equal maxima, such as those with labels switched, prefer the earlier initial point.
        tie_breakers = 1e-3 * np.linspace(1, 0, len(candidate_list))
        for index in np.argsort([-point.value for _, point, _ in candidate_list] - tie_breakers):
            initial_x, point, iteration_count = candidate_list[index]
            if best:
                pole_penalty = _POLE_PENALTY if is_near_pole(point) else 0
                if (True, point.value - _MIN_GAIN - pole_penalty) < self._rank_maximum(best):
                    continue
            if degenerate_count > 1 and np.abs(point.gradient[is_transformed]).max(initial=0) > 0.5:
                continue  # probably another degenerate maximum, which is slow to refine
            is_precise = best is None and len(candidate_list) == 1
            maximum = refine_maximum(self._objective, initial_x, point, iteration_count, is_precise)
            if any(mixture.has_degenerate_component(maximum.point) for mixture in self._mixtures):
                maximum = replace(maximum, is_degenerate=True)
            degenerate_count += maximum.is_degenerate
            if not best or self._rank_maximum(maximum) > self._rank_maximum(best):
                best = maximum
        assert best is not None
        return best

    def _rank_maximum(self, maximum: LocalMaximum) -> tuple[bool, float]:
        """Return the sort key of `maximum`: whether it is regular, and then its penalized value.

        A maximum is irregular if it is degenerate, or if a mixture has a redundant component there.
        """
        is_ridge = maximum.is_stationary and maximum.is_indefinite.any()
        is_redundant = any(is_ridge or mixture.has_empty_component(maximum.point) for mixture in self._mixtures)
        pole_penalty = _POLE_PENALTY if maximum.is_laplace_failure else 0
        return not (maximum.is_degenerate or is_redundant), maximum.point.value - pole_penalty


def _generate_restart_points(maximum: LocalMaximum) -> Iterator[Array]:
    """Yield points away from `maximum` if it is on a plateau or at a saddle point, where the gradient vanishes."""
    x = maximum.point.x
    if maximum.is_unidentified.any():
        yield np.where(maximum.is_unidentified, maximum.initial_point, x)
    for direction in maximum.ascent_directions.T:
        yield from (x + direction, x - direction)


def _reject_collinear_columns(objective: Objective, theta_map: ThetaMap) -> None:
    """Raise `FrmstanError`, with labels from `theta_map`, if a design matrix of `objective` is rank deficient."""
    for predictor in objective.inputs_by_symbol.values():
        # Skip zero columns that another predictor uses: predictors can use different elements of one vector.
        is_checked = (predictor.gram_matrix.diagonal() > 0) | (objective.gram_matrix.diagonal()[predictor.columns] == 0)
        gram = predictor.gram_matrix[np.ix_(is_checked, is_checked)]
        norms = np.sqrt(gram.diagonal())
        norms[norms == 0] = 1
        eigenvalues, eigenvectors = np.linalg.eigh(gram / norms / norms[:, None])
        null_vectors = eigenvectors[:, eigenvalues < 1e-13 * len(eigenvalues)]
        collinear = predictor.columns[is_checked][np.square(null_vectors).sum(axis=1) > 1e-6]
        if len(collinear):
            names = [
                label for label, index in zip(theta_map.labels, theta_map.order, strict=True) if index in collinear
            ]
            raise FrmstanError(
                f"The data cannot determine {format_names(names)}: the columns are constant or collinear. "
                "Remove a term, or give these coefficients a prior with mle(prior=...)."
            )
