"""Initial points for a non-linear mean, from least squares at many scales of its parameters.

Random combinations of the data's locations and scales are screened, with the parameters that enter linearly solved
for (variable projection). The best are refined together by Levenberg-Marquardt.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from frmstan.families.initial_values import compute_working_response
from frmstan.families.stan_distribution import StanDistribution
from frmstan.ir.compiled_function import CompiledFunction
from frmstan.ir.derivatives import NotElementwiseError, build_derivative
from frmstan.ir.expr import Array, Data, Expr
from frmstan.ir.model import Response
from frmstan.ir.traversal import find_nodes, has_any_node, has_solver_call, walk_nodes
from frmstan.mle.initial_values.intercept_directions import InterceptDirection, subsample_rows
from frmstan.mle.objective.objective import Objective
from frmstan.stats.least_squares import solve_normal_equations

_MAX_ROWS = 150
_CANDIDATE_COUNT = 500  # for each parameter that enters non-linearly
_REFINED_COUNT = 24
_REFINEMENT_ITERATIONS = 25
_MAX_INITIAL_POINTS = 3
_MAX_SOLVER_CANDIDATE = 4  # in magnitude: a larger log rate makes a differential equation stiff, and its solver slow


def find_nonlinear_initial_points(
    objective: Objective, x: Array, response: Response, intercepts: Mapping[str, InterceptDirection]
) -> list[Array]:
    """Return copies of `x` with the non-linear parameters of `response` at distinct least-squares solutions."""
    if "mu" in response.predictors or "mu" not in response.dpars or response.categories[2:]:
        return []
    is_lognormal = "lognormal" in response.family
    has_trials = "binomial" in response.family and not isinstance(response.distribution, StanDistribution)
    mean = objective.expand_expression(response.distribution.mean() if has_trials else response.dpars["mu"])
    symbols = {
        name: objective.expand_expression(response.predictors[name].symbol)
        for name in intercepts
        if name in response.predictors
    }
    symbols = {name: symbol for name, symbol in symbols.items() if has_any_node(mean, {symbol})}
    if not symbols:
        return []
    target = compute_working_response(response) if is_lognormal else response.observed.value.astype(float)
    nlpar_intercepts = [intercepts[name] for name in symbols]
    try:
        problem = _LeastSquaresProblem(objective, x, response, mean, list(symbols.values()), nlpar_intercepts, target)
    except NotElementwiseError:
        return []
    solutions, rss = problem.solve_linear_parameters(problem.draw_candidates())
    solutions, rss = problem.refine_candidates(solutions[np.argsort(rss)[:_REFINED_COUNT]])
    order = np.argsort(rss)
    is_distinct = np.isfinite(rss[order]) & (np.diff(np.log(rss[order]), prepend=-np.inf) > 1e-4)
    initial_points = []
    for solution in solutions[order[is_distinct][:_MAX_INITIAL_POINTS]]:
        initial_points.append(x)
        for intercept, value in zip(nlpar_intercepts, solution, strict=True):
            initial_points[-1] = intercept.set_link_value(initial_points[-1], value)
    return initial_points


class _LeastSquaresProblem:
    """The least-squares fit of `mean` to `target` over constant values of `symbols`, the non-linear parameters.

    An array of `candidates` has a row for each candidate and a column for each symbol. Other parameters stay at `x`.
    """

    def __init__(
        self,
        objective: Objective,
        x: Array,
        response: Response,
        mean: Expr,
        symbols: Sequence[Expr],
        intercepts: Sequence[InterceptDirection],
        target: Array,
    ) -> None:
        parameter_vector, rows = objective.parameter_vector, subsample_rows(len(target), _MAX_ROWS)
        derivatives = [build_derivative(mean, symbol) for symbol in symbols]
        constants = parameter_vector.unpack_points(x[None]) | {response.row_count: np.array([len(rows)])}
        constants |= {
            data: data.value[None, rows] for data in find_nodes(Data, mean) if data.shape[:1] == (response.row_count,)
        }
        nodes = walk_nodes([mean], lambda node: node not in symbols)
        self._covariates = [
            constants[node][0] for node in nodes if node in constants and node.shape == (response.row_count,)
        ]
        self._compiled_function = CompiledFunction([mean, *derivatives], symbols, constants)
        self._symbols, self._target = symbols, target[rows]
        self._linear_indices: list[int] = []
        for index, derivative in enumerate(derivatives):
            if not has_any_node(derivative, {symbols[k] for k in (*self._linear_indices, index)}):
                self._linear_indices.append(index)
        columns = [intercept.columns[np.abs(intercept.direction).argmax()] for intercept in intercepts]
        self._lower_bounds = parameter_vector.lower_bounds[columns]
        self._upper_bounds = parameter_vector.upper_bounds[columns]
        self._max_magnitude = _MAX_SOLVER_CANDIDATE if has_solver_call(mean) else np.inf

    def _evaluate_residuals(self, candidates: Array) -> tuple[Array, Array]:
        """Return the residuals (`candidates` by rows) and the mean's Jacobian (`candidates` by symbols by rows)."""
        inputs = [
            column[:, None] if symbol.shape else column
            for symbol, column in zip(self._symbols, candidates.T, strict=True)
        ]
        shape = len(candidates), len(self._target)
        mean, *derivatives = (
            np.broadcast_to(value.reshape(len(value), -1), shape) for value in self._compiled_function(inputs)
        )
        return self._target - mean, np.stack(derivatives, axis=1)

    def draw_candidates(self) -> Array:
        """Return random candidates: values near 1, values from the data, and the data's scales and their inverses."""
        rng, count = np.random.default_rng(0), _CANDIDATE_COUNT * max(len(self._symbols) - len(self._linear_indices), 1)
        scales, locations = [1.0, 1.0, self._target.std()], [self._target]
        for covariate in (covariate for covariate in self._covariates if np.ptp(covariate)):
            sd, magnitude = covariate.std(), np.abs(covariate).mean()
            scales += [sd, sd, 1 / sd, 1 / sd, magnitude, 1 / magnitude]
            locations += [np.tile(covariate, 2)]
        shape = count, len(self._symbols)
        scale_draws = rng.choice(scales, shape) * np.exp(rng.normal(0, 1.2, shape)) * rng.choice([1, 1, -1], shape)
        candidates = np.where(rng.random(shape) < 0.3, rng.choice(np.concatenate(locations), shape), scale_draws)
        candidates[:, self._linear_indices] = 0
        lower, upper = self._lower_bounds, self._upper_bounds
        widths = upper - lower
        feasible_draws = np.where(np.isfinite(widths), lower + rng.random(shape) * widths, np.nan)
        feasible_draws = np.where(
            np.isinf(widths),
            np.where(np.isfinite(lower), lower + np.abs(scale_draws), upper - np.abs(scale_draws)),
            feasible_draws,
        )
        return np.where((candidates < lower) | (candidates > upper), feasible_draws, candidates)

    def solve_linear_parameters(self, candidates: Array) -> tuple[Array, Array]:
        """Return `candidates` with least-squares values for the linear parameters, and the residual sums of squares."""
        candidates = np.clip(candidates, -self._max_magnitude, self._max_magnitude)
        candidates = np.clip(candidates, self._lower_bounds, self._upper_bounds)
        residuals, jacobian = self._evaluate_residuals(candidates)
        if self._linear_indices:
            linear_jacobian, previous_values = jacobian[:, self._linear_indices], candidates[:, self._linear_indices]
            candidates[:, self._linear_indices] = 0
            residuals = self._evaluate_residuals(candidates)[0] if previous_values.any() else residuals
            candidates[:, self._linear_indices] = _solve_step(linear_jacobian, residuals, np.zeros(len(candidates)))
            candidates = np.clip(candidates, self._lower_bounds, self._upper_bounds)
            residuals = residuals - (candidates[:, self._linear_indices, None] * linear_jacobian).sum(axis=1)
        return candidates, np.nan_to_num(np.square(residuals).sum(axis=1), nan=np.inf, posinf=np.inf)

    def refine_candidates(self, candidates: Array) -> tuple[Array, Array]:
        """Return `candidates` after Levenberg-Marquardt iterations, and the residual sums of squares."""
        (candidates, rss), damping = self.solve_linear_parameters(candidates), np.full(len(candidates), 1e-2)
        for _ in range(_REFINEMENT_ITERATIONS):
            residuals, jacobian = self._evaluate_residuals(candidates)
            trials, trial_rss = self.solve_linear_parameters(candidates + _solve_step(jacobian, residuals, damping))
            is_better = trial_rss < rss
            candidates[is_better], rss[is_better] = trials[is_better], trial_rss[is_better]
            damping *= np.where(is_better, 0.1, 10)
        return candidates, rss


def _solve_step(jacobian: Array, residuals: Array, damping: Array) -> Array:
    """Return each candidate's Gauss-Newton step for `jacobian` and `residuals`, with Marquardt's `damping`."""
    gram = jacobian @ jacobian.swapaxes(1, 2)
    gram *= 1 + damping[:, None, None] * np.eye(gram.shape[1])
    return solve_normal_equations(gram, (jacobian @ residuals[:, :, None])[:, :, 0])
