"""Screens many candidate points with the optimizer, because a narrow mode has a small basin of attraction."""

from collections.abc import Callable

import numpy as np

from frmstan.ir.expr import Array
from frmstan.sampling.adaptation import initial_values
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.modes.risks import is_nonlinear

CONSENSUS_PROPORTION = 0.75  # if this share of the points reaches one mode, more points are unlikely to find another
_MAX_OPTIMIZER_ITERATIONS, _MAX_CONDITIONAL_ITERATIONS = 200, 10
_MIN_BATCHES, _MAX_BATCHES = 2, 16
_MIN_REPEATS = 3  # screening ends once the best optimum has been reached this often
_MAX_OPTIMA = 6
_MAX_OPTIMUM_DEFICIT = 30  # in log density, below the best optimum
_SAME_OPTIMUM_TOLERANCE = 0.05
_MANY_OPTIMA, _MIN_OPTIMUM_GAP = 3, 2  # the count, and the difference in log density that separates them


class OptimumScreen:
    """The local optima from `points`, and from further batches of candidates that `generate_candidates` returns."""

    def __init__(self, runner: PilotRunner, points: Array, generate_candidates: Callable[[], Array]) -> None:
        self._runner, self._generate_candidates = runner, generate_candidates
        self._optima, self._log_densities = points[:0], np.empty(0)
        self._add_optima(points)

    def has_converged(self) -> bool:
        """Return whether the optimizer's results are precise enough to tell that two of them are the same optimum."""
        if self._has_consensus():
            return True
        continued = optimize_point(self._runner, self._optima[self._log_densities.argmax()])
        gain = self._runner.compute_log_densities(continued[None])[0] - self._log_densities.max()
        return not gain > _SAME_OPTIMUM_TOLERANCE

    def screen_candidates(self) -> None:
        """Optimize batches of candidates until the best optimum has been reached repeatedly."""
        for batch in range(_MAX_BATCHES):
            if self._has_consensus() or (batch >= _MIN_BATCHES and self._is_best_confirmed()):
                break
            self._add_optima(self._generate_candidates())

    def select_optima(self) -> Array:
        """Return up to `_MAX_OPTIMA` distinct optima whose log density is near the highest, best first."""
        optima, log_densities = self._optima, self._log_densities
        distinct_indices: list[int] = []
        for index in np.argsort(-log_densities):
            is_repeat = any(
                log_densities[other] - log_densities[index] < _SAME_OPTIMUM_TOLERANCE
                and np.allclose(optima[other], optima[index], rtol=0.05, atol=0.3)
                for other in distinct_indices
            )
            if not is_repeat and log_densities[index] > log_densities.max() - _MAX_OPTIMUM_DEFICIT:
                distinct_indices.append(int(index))
        return optima[distinct_indices[:_MAX_OPTIMA]]

    def _add_optima(self, points: Array) -> None:
        optima = np.array([optimize_point(self._runner, point) for point in points])
        self._optima = np.vstack([self._optima, optima])
        self._log_densities = np.append(self._log_densities, self._runner.compute_log_densities(optima))

    def _count_repeats(self) -> int:
        """Return the number of results that equal the best one in log density."""
        return int(np.sum(self._log_densities > self._log_densities.max() - _SAME_OPTIMUM_TOLERANCE))

    def _is_best_confirmed(self) -> bool:
        """Return whether the best optimum has been reached repeatedly, and is unlikely to hide a narrower one.

        A non-linear formula with many optima, such as a periodic one, often has its best in the smallest basin.
        """
        ordered = np.sort(self._log_densities)
        repeated = ordered[1:][np.diff(ordered) < _SAME_OPTIMUM_TOLERANCE]
        has_many_optima = 1 + np.sum(np.diff(repeated) > _MIN_OPTIMUM_GAP) >= _MANY_OPTIMA
        may_have_narrow_mode = has_many_optima and any(map(is_nonlinear, self._runner.program.plan.model.responses))
        return self._count_repeats() >= _MIN_REPEATS and not may_have_narrow_mode

    def _has_consensus(self) -> bool:
        return self._count_repeats() >= CONSENSUS_PROPORTION * len(self._optima)


def optimize_point(runner: PilotRunner, point: Array) -> Array:
    """Return the local optimum from `point`, or `point` if that optimum is infeasible or a scale collapses."""
    optimum = runner.in_process_model.find_mode(point, _MAX_OPTIMIZER_ITERATIONS)
    log_shrinkage = initial_values.compute_log_shrinkage(runner.program.plan, optimum, point)
    is_collapsed = log_shrinkage > initial_values.COLLAPSED_LOG_SHRINKAGE
    return optimum if initial_values.is_feasible(runner.in_process_model, optimum) and not is_collapsed else point


def optimize_coordinates(runner: PilotRunner, point: Array, is_free: Array) -> Array:
    """Return `point` after a few L-BFGS iterations on the coordinates where `is_free` is true."""
    from scipy.optimize import minimize

    def replace_coordinates(values: Array) -> Array:
        result = point.copy()
        result[is_free] = values
        return result

    def compute_objective(values: Array) -> tuple[float, Array]:
        log_density, gradient = runner.in_process_model.log_density_gradient(replace_coordinates(values))
        return -log_density, -gradient[is_free]

    if not is_free.any():
        return point
    options = {"maxiter": _MAX_CONDITIONAL_ITERATIONS}
    solution = minimize(compute_objective, point[is_free], jac=True, method="L-BFGS-B", options=options)
    optimum = replace_coordinates(solution.x)
    return optimum if initial_values.is_feasible(runner.in_process_model, optimum) else point
