"""A model's likelihood as a function of its linear predictors, and a grid search for its auxiliary parameters."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from frmstan.families.distributions.base import clamp_positive
from frmstan.ir.constraints.bounds import Bounds, flatten_draws
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import (
    Array,
    Data,
    Expr,
    Function,
    Parameter,
    StdNormalDraw,
    get_concrete_shape,
    get_dim_size,
    is_call_to,
)
from frmstan.ir.model import ModelIR, Predictor, Response, is_unbounded
from frmstan.ir.row_derivatives import RowDerivatives
from frmstan.ir.traversal import expand_definitions, find_nodes, has_any_node, rewrite_bottom_up, substitute, walk_nodes
from frmstan.passes.analysis.linear_structure import match_imputed_column
from frmstan.passes.analysis.row_dependence import RowSubset

_MAX_SEARCH_ROWS = 600  # per response
_MAX_SEARCH_SIZE = 16  # a parameter with more elements keeps its initial value
_MAX_COUPLED_PREDICTORS = 8  # per response, since the number of cross derivatives is quadratic in it
# Steps of the grid search, on the unconstrained scale.
_WIDE_GRID_STEPS = np.union1d(np.arange(-21.0, 22.0, 1.5), [-0.8, -0.3, 0.3, 0.8])
_GRID_STEPS = np.array([-3, -1, -0.3, 0, 0.3, 1, 3])
_DERIVED_DPAR_BOUNDS = Bounds(-0.5, 0.5)  # where the extreme value likelihood is regular
_INVERSION_GRID = np.linspace(-6, 6, 49)

_positive_or_nan = Function("positive_or_nan", 1, lambda x: np.where(x > 0, x, np.nan), partials=lambda x: (1,))


class WorkingLikelihood:
    """The log likelihood of `model`, with its responses treated as independent.

    `other_terms` has the part of each predictor that is not fitted by least squares, and `responses` has its response.
    The methods take `predictors`, with the linear part of each predictor as an array of evaluation points by rows, and
    average over the points. All other parameters of the likelihood are auxiliary parameters.
    """

    def __init__(
        self, model: ModelIR, other_terms: dict[Predictor, Expr], responses: dict[Predictor, Response]
    ) -> None:
        # Each input is a placeholder for the linear part of one predictor.
        self._inputs = [
            StdNormalDraw(predictor.symbol.name, shape=(responses[predictor].row_count,)) for predictor in other_terms
        ]
        predictor_exprs = {
            predictor.symbol: x + other_terms[predictor] for predictor, x in zip(other_terms, self._inputs, strict=True)
        }
        # A dpar that depends on all rows, as xi does through its bounds, is replaced by a surrogate parameter.
        surrogates = {
            dpar: Parameter("dpar", _DERIVED_DPAR_BOUNDS)
            for response in model.responses
            for dpar in response.dpars.values()
            if _depends_on_all_rows(dpar, response)
        }
        self._derived_dpars = {surrogate: substitute(dpar, predictor_exprs) for dpar, surrogate in surrogates.items()}
        replacements: dict[Expr, Expr] = dict([*predictor_exprs.items(), *surrogates.items()])
        terms = {
            response: _prepare_term(substitute(response.likelihood.expr, replacements)) for response in model.responses
        }
        input_responses = [responses[predictor] for predictor in other_terms]
        self._terms, self._input_terms = list(terms.values()), [terms[response] for response in input_responses]
        term_input_pairs = list(zip(self._input_terms, self._inputs, strict=True))
        self.is_informative = all(has_any_node(term, {x}) for term, x in term_input_pairs)
        derivatives = [RowDerivatives(term, [x]) for term, x in term_input_pairs]
        self._scores = [derivative.get_score(0) for derivative in derivatives]
        self._curvatures = [derivative.get_curvature(0, 0) for derivative in derivatives]
        # For each response with several predictors: their indices, and the second derivative for each pair.
        self._cross_curvatures: list[tuple[list[int], list[Expr]]] = []
        for response, term in terms.items():
            indices = [index for index, other in enumerate(input_responses) if other is response]
            if model.blocks and not response.is_mixture and 1 < len(indices) <= _MAX_COUPLED_PREDICTORS:
                derivative = RowDerivatives(term, self._inputs)
                curvatures = [derivative.get_curvature(p, q) for p, q in combinations(indices, 2)]
                self._cross_curvatures.append((indices, curvatures))

        subsets = {response: _select_search_rows(response) for response in terms}
        self._search_inputs = [
            (subsets[response].restrict_expr(x), subsets[response].row_indices)
            for response, x in zip(input_responses, self._inputs, strict=True)
        ]
        # Each response's log likelihood on its search rows, with the fraction of all rows that those are.
        self._search_terms = {
            subset.restrict_expr(terms[response]): len(subset.row_indices) / get_dim_size(response.row_count)
            for response, subset in subsets.items()
        }
        self._priors = [density.expr for density in model.densities if density.role in ("prior", "latent")]
        self._unconstrained = {
            parameter: np.zeros((1, parameter.constraint.get_unconstrained_size(get_concrete_shape(parameter))))
            for parameter in find_nodes(Parameter, *self._terms)
        }
        self.auxiliary_estimates = {
            parameter: _constrain_values(parameter, values) for parameter, values in self._unconstrained.items()
        }

    def set_value(self, parameter: Parameter, value: float) -> None:
        """Set the estimate of the scalar `parameter` to `value`, unless that violates its bounds."""
        unconstrained = parameter.constraint.unconstrain(np.array([value]))
        if np.isfinite(unconstrained).all():
            self._unconstrained[parameter], self.auxiliary_estimates[parameter] = unconstrained, np.array([value])

    def transform_estimate(self, parameter: Parameter, scale: float = 1, shift: float = 0) -> None:
        """Replace the estimate `x` of `parameter` by `scale * x + shift`, which must satisfy its constraint."""
        self.auxiliary_estimates[parameter] = scale * self.auxiliary_estimates[parameter] + shift
        self._unconstrained[parameter] = parameter.constraint.unconstrain(self.auxiliary_estimates[parameter])

    def compute_estimates(self, predictors: Sequence[Array]) -> dict[Parameter, Array]:
        """Return the auxiliary estimates, with each derived dpar inverted at `predictors` to its model parameter."""
        auxiliary = self.auxiliary_estimates
        estimates = {parameter: value for parameter, value in auxiliary.items() if parameter not in self._derived_dpars}
        centers = {x: value.mean(axis=0, keepdims=True) for x, value in zip(self._inputs, predictors, strict=True)}
        for surrogate, dpar in self._derived_dpars.items():
            for parameter in [parameter for parameter in find_nodes(Parameter, dpar) if parameter not in auxiliary]:
                grid = parameter.constraint.constrain(_INVERSION_GRID[:, None], ())
                values = Evaluator({**auxiliary, **centers, parameter: grid})(dpar)
                estimates[parameter] = grid[[np.argmin(np.abs(values - auxiliary[surrogate]))]]
        return estimates

    def compute_log_likelihood(self, predictors: Sequence[Array]) -> float:
        """Return the log likelihood at `predictors`, or minus infinity where it is undefined."""
        term_values = self._make_evaluator(predictors).evaluate_all(*self._terms)
        total = float(sum(values.mean(axis=0).sum() for values in term_values))
        return -math.inf if math.isnan(total) else total

    def compute_scores_and_weights(self, predictors: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Return the score and the observed information of each row for each of `predictors`.

        The information is 0 in rows where the log density is convex.
        """
        values = self._make_evaluator(predictors).evaluate_all(*self._scores, *self._curvatures)
        row_values = [
            np.nan_to_num(np.broadcast_to(value.mean(axis=0), predictor.shape[1]), posinf=0, neginf=0)
            for value, predictor in zip(values, [*predictors] * 2, strict=True)
        ]
        scores, curvatures = row_values[: len(predictors)], row_values[len(predictors) :]
        # A piecewise linear log density, such as the Laplace, has zero curvature, so the squared score is used instead.
        return scores, [
            np.maximum(-curvature, 0) if curvature.any() else score**2
            for score, curvature in zip(scores, curvatures, strict=True)
        ]

    def compute_cross_weights(
        self, predictors: Sequence[Array], weights: Sequence[Array]
    ) -> dict[tuple[int, int], Array]:
        """Return the observed information of each row between pairs of `predictors` that belong to one response.

        A row's values are shrunk until its matrix, which has `weights` on the diagonal, is positive semidefinite.
        """
        cross_weights = {}
        for indices, curvatures in self._cross_curvatures:
            rows, columns = np.triu_indices(len(indices), 1)
            roots = np.sqrt([weights[index] for index in indices])
            scales = roots[rows] * roots[columns]
            values = self._make_evaluator(predictors).evaluate_all(*curvatures)
            ratios = [-value.mean(axis=0) / scale for value, scale in zip(values, scales, strict=True)]
            correlations = np.nan_to_num(ratios, posinf=0, neginf=0).clip(-1, 1)
            if len(indices) > 2:
                matrices = np.zeros((roots.shape[1], len(indices), len(indices)))
                matrices[:, columns, rows] = correlations.T
                correlations /= np.maximum(1, -np.linalg.eigvalsh(matrices)[:, 0])
            for (p, q), weight in zip(combinations(indices, 2), correlations * scales, strict=True):
                cross_weights[p, q] = cross_weights[q, p] = weight
        return cross_weights

    def update_auxiliary_estimates(self, predictors: Sequence[Array], use_wide_grid: bool = False) -> float:
        """Run one sweep of coordinate ascent on the auxiliary parameters at `predictors`, and return the largest step.

        `use_wide_grid` searches a much larger range, for the initial values.
        """
        point_count, max_step = len(predictors[0]), 0.0
        steps = _WIDE_GRID_STEPS if use_wide_grid else _GRID_STEPS
        inputs: dict[Expr, Array] = {
            x: np.tile(value[:, row_indices], (len(steps), 1))
            for (x, row_indices), value in zip(self._search_inputs, predictors, strict=True)
        }
        for parameter, coordinate in self._iterate_coordinates():
            unconstrained = np.repeat(self._unconstrained[parameter], len(steps), axis=0)
            unconstrained[:, coordinate] += steps
            candidates = np.repeat(_constrain_values(parameter, unconstrained), point_count, axis=0)
            evaluate = Evaluator({**inputs, **self.auxiliary_estimates, parameter: candidates})
            terms = [term for term in self._search_terms if has_any_node(term, {parameter})]
            log_densities = sum(flatten_draws(evaluate(term)).sum(axis=1) / self._search_terms[term] for term in terms)
            log_densities = log_densities + parameter.constraint.compute_log_jacobian(candidates)
            for prior in self._priors:
                if has_any_node(prior, {parameter}) and {*find_nodes(Parameter, prior)} <= {*self.auxiliary_estimates}:
                    log_densities = log_densities + flatten_draws(evaluate(prior)).sum(axis=1)
            step = find_best_step(steps, log_densities.reshape(len(steps), point_count).mean(axis=1))
            self._unconstrained[parameter][0, coordinate] += step
            self.auxiliary_estimates[parameter] = _constrain_values(parameter, self._unconstrained[parameter])
            max_step = max(max_step, abs(step))
        return max_step

    def find_threshold_parameters(self, predictor_index: int, predictors: Sequence[Array]) -> Iterator[Parameter]:
        """Yield each vector parameter that acts as thresholds for `predictors[predictor_index]`.

        Adding 1 to both the vector and that predictor leaves the likelihood unchanged.
        """
        shifted = [value + (1 if index == predictor_index else 0) for index, value in enumerate(predictors)]
        term = self._input_terms[predictor_index]
        for parameter, value in self.auxiliary_estimates.items():
            is_shiftable = is_unbounded(parameter) or isinstance(parameter.constraint, Ordered)
            if is_shiftable and len(parameter.shape) == 1 and value.size <= _MAX_SEARCH_SIZE:
                inputs: dict[Expr, Array] = dict(
                    [*self.auxiliary_estimates.items(), *zip(self._inputs, shifted, strict=True)]
                )
                inputs[parameter] = value + 1
                if np.allclose(Evaluator(inputs)(term), self._make_evaluator(predictors)(term)):
                    yield parameter

    def compute_auxiliary_information(
        self, parameter: Parameter, step: float, predictors: Sequence[Array]
    ) -> list[Array]:
        """Return the information between each of `predictors` and `parameter`, as an array of rows by its elements.

        It is a backward difference of the scores, with the given `step`.
        """
        estimate, scores = self.auxiliary_estimates[parameter], []
        inputs: dict[Expr, Array] = dict(
            [*self.auxiliary_estimates.items(), *zip(self._inputs, predictors, strict=True)]
        )
        for offset in step * np.eye(estimate.size + 1)[:, 1:]:
            evaluate = Evaluator(inputs | {parameter: estimate - offset.reshape(estimate.shape)})
            pairs = zip(evaluate.evaluate_all(*self._scores), predictors, strict=True)
            scores.append([np.broadcast_to(value.mean(axis=0), predictor.shape[1]) for value, predictor in pairs])
        return [
            np.nan_to_num((np.column_stack(shifted) - unshifted[:, None]) / step, posinf=0, neginf=0)
            for unshifted, *shifted in zip(*scores, strict=True)
        ]

    def compute_shift_precision(self, parameter: Parameter) -> float:
        """Return the precision that the prior gives to a common shift of the elements of `parameter`, at least 0.01."""
        evaluate = Evaluator({parameter: self.auxiliary_estimates[parameter] + np.array([[-1], [0], [1]])})
        priors = (prior for prior in self._priors if find_nodes(Parameter, prior) == [parameter])
        log_priors = sum((flatten_draws(evaluate(prior)).sum(axis=1) for prior in priors), np.zeros(3))
        return max(float(np.nan_to_num(-np.diff(log_priors, 2)[0], posinf=0)), 0.01)

    def find_log_scale_predictor(
        self, predictor_index: int, thresholds: Parameter | None, predictors: Sequence[Array]
    ) -> int | None:
        """Return the index of a predictor whose exponential multiplies `predictors[predictor_index]`, or None.

        Subtracting `log(2)` from it leaves the likelihood unchanged if that predictor and its `thresholds` are doubled.
        """
        term, values = self._input_terms[predictor_index], [value + 0.5 for value in predictors]
        for index, other_term in enumerate(self._input_terms):
            if other_term is term and index != predictor_index:
                inputs: dict[Expr, Array] = dict(
                    [*self.auxiliary_estimates.items(), *zip(self._inputs, values, strict=True)]
                )
                for doubled in filter(None, (self._inputs[predictor_index], thresholds)):
                    inputs[doubled] = 2 * inputs[doubled]
                inputs[self._inputs[index]] = values[index] - math.log(2)
                if np.allclose(Evaluator(inputs)(term), self._make_evaluator(values)(term)):
                    return index
        return None

    def _iterate_coordinates(self) -> Iterator[tuple[Parameter, int]]:
        """Yield each searched parameter with the index of each of its unconstrained coordinates."""
        for parameter, values in self._unconstrained.items():
            if values.shape[1] <= _MAX_SEARCH_SIZE:
                yield from ((parameter, index) for index in range(values.shape[1]))

    def _make_evaluator(self, predictors: Sequence[Array]) -> Evaluator:
        """Return an evaluator at `predictors` and the current auxiliary estimates."""
        return Evaluator({**self.auxiliary_estimates, **dict(zip(self._inputs, predictors, strict=True))})


def _constrain_values(parameter: Parameter, unconstrained: Array) -> Array:
    return parameter.constraint.constrain(unconstrained, get_concrete_shape(parameter))


def _select_search_rows(response: Response) -> RowSubset:
    """Return up to `_MAX_SEARCH_ROWS` evenly spaced rows of `response`."""
    row_indices = np.linspace(0, get_dim_size(response.row_count) - 1, _MAX_SEARCH_ROWS).astype(int)
    return RowSubset(response.row_count, np.unique(row_indices), "search_rows")


def _depends_on_all_rows(dpar: Expr, response: Response) -> bool:
    """Return whether `dpar` is a scalar function of both the parameters and the observed values of `response`."""
    return not dpar.shape and dpar.depends_on_parameters and has_any_node(dpar, {response.observed})


def _prepare_term(likelihood: Expr) -> Expr:
    """Expand `likelihood`, impute its missing values, and make it NaN wherever Stan would reject the point."""
    term = _impute_means(expand_definitions(likelihood))
    return rewrite_bottom_up(
        term, lambda node: _positive_or_nan(node.args[0]) if is_call_to(node, clamp_positive) else node
    )


def _impute_means(expr: Expr) -> Expr:
    """Replace the missing values of each column in `expr` by the mean of its observed values."""
    matches = filter(None, map(match_imputed_column, walk_nodes([expr])))
    means = {
        missing: Data(missing.name, np.full(get_concrete_shape(missing), observed.value.mean()), shape=missing.shape)
        for observed, missing in matches
    }
    return substitute(expr, means)


def find_best_step(steps: Array, log_densities: Array) -> float:
    """Return the element of `steps` that maximizes `log_densities`, refined by a parabola through its neighbors."""
    if not np.isfinite(log_densities).any():
        return 0.0
    best = int(np.argmax(np.where(np.isfinite(log_densities), log_densities, -np.inf)))
    x, y = steps[max(best - 1, 0) : best + 2], log_densities[max(best - 1, 0) : best + 2]
    if len(x) < 3 or not y.min() > y.max() - 1e9:  # a parabola is unreliable next to the boundary of the support
        return float(steps[best])
    left_slope, right_slope = np.diff(y) / np.diff(x)
    if left_slope > right_slope:
        return float((x[0] + x[1]) / 2 + left_slope / (left_slope - right_slope) * (x[2] - x[0]) / 2)
    return float(steps[best])
