"""The working model: a fast normal approximation to the posterior, fitted by penalized weighted least squares.

The passes derive their choices and centering weights from it. The fit is deterministic, and its errors affect only
speed, because the rewritten model has the same posterior for any weights.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.correlated_response import CorrelatedResponse
from frmstan.ir.derivatives import NotElementwiseError
from frmstan.ir.evaluator import Evaluator, evaluate_constant
from frmstan.ir.expr import Array, Expr, Let, Parameter, get_dim_size, sum_exprs
from frmstan.ir.functions.arrays import take_constant
from frmstan.ir.model import ModelIR, Predictor, Response
from frmstan.ir.traversal import find_nodes, has_solver_call
from frmstan.passes.analysis.linear_structure import (
    GroupBlockSet,
    build_block_sets,
    find_unbounded_terms,
    is_linear_block,
    stack_columns,
)
from frmstan.passes.working_model.correlated_residuals import fit_series_model
from frmstan.passes.working_model.initial_values import ResponseSummary, is_unitless
from frmstan.passes.working_model.likelihood import WorkingLikelihood
from frmstan.passes.working_model.normal_equations import NormalEquations, invert_matrices
from frmstan.passes.working_model.result import WorkingModel, get_sds, split_by_parameter
from frmstan.terms.autocor.series_response import SeriesResponse

_MAX_ITERATIONS = 25
_CONVERGENCE_TOLERANCE = 0.1  # on the change in a log sd or in an unconstrained auxiliary parameter
_RELATIVE_RIDGE = 1e-9  # keeps the precision matrix invertible if columns are collinear
# Limits for predictors on a log or logit scale, where the likelihood may be flat (as a shape tends to infinity).
_MAX_UNITLESS_STEP = 4
_MIN_UNITLESS_INFORMATION = 0.01  # summed over the rows
_NOISE_MULTIPLE = 4  # a variance estimate below this multiple of its standard error may be noise
_MIN_ROWS_PER_COEFFICIENT = 3
_DIFFERENCE_STEP = 1e-6
NO_WORKING_MODEL_REASON = "no normal approximation to the likelihood of each observation is available"
_FIT_CACHE: WeakKeyDictionary[ModelIR, WorkingModel | None] = WeakKeyDictionary()


def fit_working_model(model: ModelIR) -> WorkingModel | None:
    """Return the cached working model of `model`.

    Return None if the model has no likelihood or solves differential equations, if its residuals are spatial, or if
    no finite log likelihood is found.
    """
    if model not in _FIT_CACHE:
        has_likelihood = any(density.role == "likelihood" for density in model.densities)
        is_slow = has_solver_call(*(response.likelihood.expr for response in model.responses))
        try:
            with np.errstate(all="ignore"):
                _FIT_CACHE[model] = _fit_model(model) if has_likelihood and not is_slow else None
        except (
            np.linalg.LinAlgError,
            NotElementwiseError,
            FrmstanError,
        ):  # a series expansion can raise at extreme values
            _FIT_CACHE[model] = None
    return _FIT_CACHE[model]


def _fit_model(model: ModelIR) -> WorkingModel | None:
    """Fit the working model of `model`, unless its residuals have a correlation structure other than time series."""
    correlated = [response for response in model.responses if isinstance(response, CorrelatedResponse)]
    if not correlated:
        return _WorkingModelFitter(model).fit()
    if all(isinstance(response, SeriesResponse) for response in correlated):
        return fit_series_model(model, _fit_model)
    return None


def _is_fitted(predictor: Predictor, response: Response) -> bool:
    """Return whether the working model fits `predictor` of `response` by least squares.

    That includes a predictor with only an intercept, unless it scales ordinal thresholds.
    """
    if predictor.symbol.shape:
        return predictor.symbol.shape == (response.row_count,)
    return predictor.dpar in response.links and predictor.dpar != "disc" and bool(find_unbounded_terms(predictor))


def _find_fixed_variances(block_set: GroupBlockSet) -> Array:
    """Return the variance of each coefficient of `block_set` whose sd is a positive constant, and NaN for the rest."""
    variances = np.full(len(block_set.coefficients), np.nan)
    for column, (block, index) in enumerate(block_set.coefficients):
        sds = get_sds(block.scale)
        sds = sds.definition if isinstance(sds, Let) else sds
        sd = take_constant(sds, index) if len(sds.shape) == 1 else sds
        if not sd.shape and not sd.depends_on_parameters:
            variances[column] = float(evaluate_constant(sd)) ** 2 or np.nan
    return variances


def _override_variances(variances: Array, fixed_variances: Array) -> Array:
    """Return `variances` with the elements of `fixed_variances` that are not NaN."""
    return np.where(np.isnan(fixed_variances), variances, fixed_variances)


class _WorkingModelFitter:
    """The mutable state of the iteration that fits a `WorkingModel` to `model`.

    `covariates[k][p]` is the design of block set `k` in predictor `p`, or None if the set does not appear there.
    """

    def __init__(self, model: ModelIR) -> None:
        self.responses = {
            predictor: response
            for response in model.responses
            for predictor in response.predictors.values()
            if _is_fitted(predictor, response)
        }
        self.block_sets = build_block_sets(model, (block for block in model.blocks if is_linear_block(model, block)))
        self.population_terms = {predictor: find_unbounded_terms(predictor) for predictor in self.responses}
        row_counts = {predictor: get_dim_size(response.row_count) for predictor, response in self.responses.items()}
        self.design_matrices = [
            stack_columns([term.covariate for term in terms], row_counts[predictor])
            for predictor, terms in self.population_terms.items()
        ]
        self.covariates = [
            [
                stack_columns(block_set.get_covariates(predictor), row_count)
                if block_set.get_terms(predictor)
                else None
                for predictor, row_count in row_counts.items()
            ]
            for block_set in self.block_sets
        ]
        self.is_unitless = [is_unitless(predictor, response) for predictor, response in self.responses.items()]
        self.uninformed_variances = [self._compute_uninformed_variance(covariates) for covariates in self.covariates]
        self.fixed_variances = [_find_fixed_variances(block_set) for block_set in self.block_sets]
        other_terms = {predictor: self._sum_other_terms(predictor) for predictor in self.population_terms}
        self.likelihood = WorkingLikelihood(model, other_terms, self.responses)
        self.column_offsets = np.cumsum([0, *(design.shape[1] for design in self.design_matrices)])
        self.parameters = [term.coefficient for terms in self.population_terms.values() for term in terms]
        priors = (density.expr for density in model.densities if density.role == "prior")
        self.priors = [
            prior
            for prior in priors
            if prior.depends_on_parameters and set(find_nodes(Parameter, prior)) <= {*self.parameters}
        ]

        self.coefficients = np.zeros(self.column_offsets[-1])
        self.effects = [np.zeros((block_set.level_count, len(block_set.coefficients))) for block_set in self.block_sets]
        self.variances: list[Array] = []
        self.predictor_sds: list[Any] = [0.0] * len(self.population_terms)
        # For each block set: the indices of the sets nested in it, each with the parent of each of its levels.
        self.parent_levels = [
            {
                nested_index: parents
                for nested_index in range(set_index + 1, len(self.block_sets))
                if (parents := self.block_sets[nested_index].find_parent_levels(block_set)) is not None
            }
            for set_index, block_set in enumerate(self.block_sets)
        ]

    def _compute_uninformed_variance(self, covariates: list[Array | None]) -> Array:
        """Return the upper limit on each variance of a block set with `covariates`, unless the data support more.

        At the limit, the effect has a root mean square of 1 in the unitless predictors. Without any, it is infinite.
        """
        pairs = zip(covariates, self.is_unitless, strict=True)
        mean_square = sum(np.mean(z**2, axis=0) for z, unitless in pairs if unitless and z is not None)
        return 1 / np.asarray(mean_square, dtype=float)

    def _sum_other_terms(self, predictor: Predictor) -> Expr:
        """Return the sum of the terms of `predictor` that are not fitted by least squares."""
        linear_terms = [
            *self.population_terms[predictor],
            *(term for block_set in self.block_sets for term in block_set.get_terms(predictor)),
        ]
        return sum_exprs(term.expr for term in predictor.terms if term not in linear_terms)

    def fit(self) -> WorkingModel | None:
        """Alternate Newton steps with updates of the variances and auxiliary parameters. Return None on failure."""
        if not self.population_terms or not self.likelihood.is_informative or not self._initialize_estimates():
            return None
        thresholds = {
            predictor: parameter
            for index, predictor in enumerate(self.population_terms)
            for parameter in self.likelihood.find_threshold_parameters(index, self._compute_current_predictors())
        }
        for _ in range(_MAX_ITERATIONS):
            gain = self._take_newton_step()
            self._move_mean_effects(thresholds)
            max_change = max(self._update_variances(), self._impose_fixed_variances(thresholds))
            max_change = max(max_change, self.likelihood.update_auxiliary_estimates(self._compute_current_predictors()))
            effect_count = sum(effects.size for effects in self.effects)
            if gain < 0.5 + 0.02 * effect_count and max_change < _CONVERGENCE_TOLERANCE:
                break
        self._take_newton_step()
        information = self._compute_marginal_information()
        results = (self.coefficients, self.precision, *self.effects, *information)
        if not all(np.isfinite(result).all() for result in results):
            return None
        predictor_values = self._compute_current_predictors()
        responses = self._find_auxiliary_responses(thresholds) if self.block_sets else {}
        return WorkingModel(
            self.population_terms,
            self.design_matrices,
            self.coefficients,
            self.precision,
            self.prior_precision,
            self.block_sets,
            self.effects,
            self.variances,
            information,
            self.cross_information,
            self.equations,
            self.likelihood.compute_estimates(predictor_values),
            thresholds,
            {predictor: self.likelihood.compute_shift_precision(value) for predictor, value in thresholds.items()},
            {
                key: self._compute_auxiliary_information(key, value, predictor_values)
                for key, value in responses.items()
            },
            responses,
        )

    def _find_auxiliary_responses(self, thresholds: dict[Predictor, Parameter]) -> dict[Parameter, Response]:
        """Return the response of each parameter that sets the scale of a predictor: `thresholds` and `ndt`.

        Other auxiliary parameters, such as a shape, can range too widely for a linear approximation.
        """
        responses = {parameter: self.responses[predictor] for predictor, parameter in thresholds.items()}
        for response in self.responses.values():
            if isinstance(ndt := response.dpars.get("ndt"), Parameter) and ndt in self.likelihood.auxiliary_estimates:
                responses[ndt] = response
        return responses

    def _compute_auxiliary_information(
        self, parameter: Parameter, response: Response, predictors: list[Array]
    ) -> list[Array]:
        """Return the information between `predictors` and `parameter`: the `ndt` or the thresholds of `response`."""
        if not parameter.shape:
            step = _DIFFERENCE_STEP * ResponseSummary.from_response(response).minimum
            return self.likelihood.compute_auxiliary_information(parameter, step, predictors)
        blocks = self.likelihood.compute_auxiliary_information(parameter, _DIFFERENCE_STEP, predictors)
        return [block - block.mean(axis=1, keepdims=True) for block in blocks]

    def _move_mean_effects(self, thresholds: dict[Predictor, Parameter]) -> None:
        """Move the mean of each varying intercept into its predictor's `thresholds`, at a constant likelihood.

        Alternating updates of the effects and the thresholds would otherwise drift along this direction.
        """
        for predictor, parameter in thresholds.items():
            predictor_index = [*self.population_terms].index(predictor)
            for covariates, effects in zip(self.covariates, self.effects, strict=True):
                if (z := covariates[predictor_index]) is not None:
                    for column in np.flatnonzero((z == 1).all(axis=0)):
                        self.likelihood.transform_estimate(parameter, shift=-effects[:, column].mean())
                        effects[:, column] -= effects[:, column].mean()

    def _impose_fixed_variances(self, thresholds: dict[Predictor, Parameter]) -> float:
        """Reset the variances whose sds are constants. Return the largest log factor by which a predictor was scaled.

        In an item response model, such an sd identifies the scale of a predictor, which a discrimination multiplies.
        The predictor and its `thresholds` are then scaled to that sd, at a constant likelihood.
        """
        max_change = 0.0
        for index, predictor in enumerate(self.population_terms):
            masks = [
                np.zeros(len(variances), dtype=bool) if (z := covariates[index]) is None else z.any(axis=0)
                for covariates, variances in zip(self.covariates, self.variances, strict=True)
            ]
            triples = zip(self.fixed_variances, self.variances, masks, strict=True)
            ratios = [ratio for fixed, free, mask in triples for ratio in (fixed / free)[mask] if ratio > 0]
            if not ratios:
                continue
            parameter, values = thresholds.get(predictor), self._compute_current_predictors()
            scale_index = self.likelihood.find_log_scale_predictor(index, parameter, values)
            if scale_index is None or not (is_intercept := (self.design_matrices[scale_index] == 1).all(axis=0)).any():
                continue
            factor = math.sqrt(ratios[-1])  # of the factor with the most levels
            self.coefficients[self.column_offsets[scale_index] + is_intercept.argmax()] -= math.log(factor)
            self.coefficients[slice(*self.column_offsets[index : index + 2])] *= factor
            self.predictor_sds[index] *= factor
            for effects, variances, mask in zip(self.effects, self.variances, masks, strict=True):
                effects[:, mask] *= factor
                variances[mask] *= factor**2
            if parameter is not None:
                self.likelihood.transform_estimate(parameter, scale=factor)
            max_change = max(max_change, abs(math.log(factor)))
        self.variances = list(map(_override_variances, self.variances, self.fixed_variances, strict=True))
        return max_change

    def _initialize_estimates(self) -> bool:
        """Set scale parameters in the units of the response, then search a grid of values for each intercept.

        Return whether the resulting log likelihood is finite.
        """
        summaries = {response: ResponseSummary.from_response(response) for response in {*self.responses.values()}}
        for response, summary in summaries.items():
            for name, dpar in response.dpars.items():
                if isinstance(dpar, Parameter) and dpar in self.likelihood.auxiliary_estimates:
                    self.likelihood.set_value(dpar, summary.guess_dpar(name))
        intercept_grids = []
        for index, (predictor, response) in enumerate(self.responses.items()):
            # Find the coefficients that give a constant 1. With cell-means coding, several columns contribute.
            design, columns = self.design_matrices[index], slice(*self.column_offsets[index : index + 2])
            sample = design[:: len(design) // 1000 + 1]
            direction, summary = np.linalg.lstsq(sample, np.ones(len(sample)))[0], summaries[response]
            link = response.links.get(predictor.dpar)
            self.coefficients[columns] = direction * summary.guess_intercept(predictor.dpar, link)
            intercepts = summary.list_intercepts(link, self.is_unitless[index])
            intercept_grids.append((columns, np.outer(intercepts, direction)))
        best_value = self.likelihood.compute_log_likelihood(self._compute_current_predictors())
        for _ in range(2):
            for columns, candidates in intercept_grids:
                for candidate in candidates:
                    coefficients = self.coefficients.copy()
                    coefficients[columns] = candidate
                    value = self.likelihood.compute_log_likelihood(self._compute_predictors(coefficients, self.effects))
                    if value > best_value:
                        best_value, self.coefficients = value, coefficients
            self.likelihood.update_auxiliary_estimates(self._compute_current_predictors(), use_wide_grid=True)
            best_value = self.likelihood.compute_log_likelihood(self._compute_current_predictors())
            if len(self.design_matrices) == 1 and math.isfinite(best_value):
                break
        return math.isfinite(best_value)

    def _compute_predictors(self, coefficients: Array, effects: list[Array]) -> list[Array]:
        """Return the linear part of each predictor at `coefficients` and `effects`, as an array of points by rows.

        Once `predictor_sds` is estimated, there are two points, one sd below and one above the value. Averaging the
        likelihood over them accounts for the uncertainty of the effects, which would otherwise overfit.
        """
        values = []
        for index, (design, sd) in enumerate(zip(self.design_matrices, self.predictor_sds, strict=True)):
            value = design @ coefficients[self.column_offsets[index] : self.column_offsets[index + 1]]
            for block_set, covariates, effect in zip(self.block_sets, self.covariates, effects, strict=True):
                if (covariate := covariates[index]) is not None:
                    value += np.einsum("nm,nm->n", covariate, effect[block_set.index.value])
            values.append(np.stack([value - sd, value + sd]) if np.ndim(self.predictor_sds[0]) else value[None])
        return values

    def _compute_current_predictors(self) -> list[Array]:
        return self._compute_predictors(self.coefficients, self.effects)

    def _take_newton_step(self) -> float:
        """Update the coefficients and effects jointly, with backtracking. Return the increase in log density."""
        scores, weights = self.likelihood.compute_scores_and_weights(self._compute_current_predictors())
        weights = [
            weight + (_MIN_UNITLESS_INFORMATION / len(weight) if unitless else 0)
            for weight, unitless in zip(weights, self.is_unitless, strict=True)
        ]
        cross_weights = self.likelihood.compute_cross_weights(self._compute_current_predictors(), weights)
        self.equations = equations = NormalEquations(self.block_sets, self.covariates, weights, cross_weights)
        if not self.variances:  # the initial variance is the inverse of the mean information per row
            totals = (np.einsum("jmm->m", information) for information in equations.information)
            row_counts = (len(block_set.index.value) for block_set in self.block_sets)
            self.variances = [np.where(total > 0, n / total, 1.0) for n, total in zip(row_counts, totals, strict=True)]
            self.variances = list(map(np.minimum, self.variances, self.uninformed_variances, strict=True))
            self.variances = list(map(_override_variances, self.variances, self.fixed_variances, strict=True))
        equations.set_prior_variances(self.variances)

        precision = equations.compute_design_information(self.design_matrices)
        prior_gradient, prior_curvature = self._differentiate_priors(np.diag(precision))
        ridge = _RELATIVE_RIDGE * np.where(np.diag(precision) > 0, np.diag(precision), 1)
        self.prior_precision = prior_curvature + ridge
        precision += np.diag(self.prior_precision)
        gradients = [score @ design for score, design in zip(scores, self.design_matrices, strict=True)]
        gradient = np.concatenate(gradients) + prior_gradient

        # Eliminate the effects by a Schur complement. The last column of each right-hand side is their gradient.
        set_indices = range(len(self.block_sets))
        self.cross_information = [equations.compute_cross_information(k, self.design_matrices) for k in set_indices]
        rhs = [np.dstack([self.cross_information[k], self._compute_effect_gradient(k, scores)]) for k in set_indices]
        solutions = equations.solve(set_indices, rhs)
        for cross_information, solution in zip(self.cross_information, solutions, strict=True):
            correction = np.tensordot(cross_information, solution, axes=((0, 1), (0, 1)))
            precision, gradient = precision - correction[:, :-1], gradient - correction[:, -1]
        self.precision = (precision + precision.T) / 2
        step = np.linalg.solve(self.precision, gradient)
        effect_steps = [solution[:, :, -1] - solution[:, :, :-1] @ step for solution in solutions]

        def evaluate_step(step_size: float) -> tuple[float, Array, list[Array]]:
            coefficients = self.coefficients + step_size * step
            effects = [effect + step_size * change for effect, change in zip(self.effects, effect_steps, strict=True)]
            value = self.likelihood.compute_log_likelihood(self._compute_predictors(coefficients, effects))
            value += step_size * prior_gradient @ step - 0.5 * step_size**2 * prior_curvature @ step**2
            penalty = sum(
                np.sum(effect**2 / variance) for effect, variance in zip(effects, self.variances, strict=True)
            )
            return value - 0.5 * penalty, coefficients, effects

        initial_value = evaluate_step(0)[0]
        for step_size in self._compute_max_step_size(step) * 0.4 ** np.arange(12):
            value, coefficients, effects = evaluate_step(step_size)
            if value > initial_value - 1e-3:
                self.coefficients, self.effects = coefficients, effects
                return value - initial_value
        return 0.0

    def _compute_max_step_size(self, step: Array) -> float:
        """Return the fraction of `step` that changes no unitless predictor by more than `_MAX_UNITLESS_STEP` (RMS)."""
        blocks = zip(self.design_matrices, np.split(step, self.column_offsets[1:-1]), self.is_unitless, strict=True)
        changes = [np.sqrt(np.mean((design @ block) ** 2)) for design, block, unitless in blocks if unitless]
        return _MAX_UNITLESS_STEP / max([_MAX_UNITLESS_STEP, *changes])

    def _compute_effect_gradient(self, set_index: int, scores: list[Array]) -> Array:
        """Return the gradient of the log posterior in the effects of block set `set_index`, from the rows' `scores`."""
        block_set, pairs = self.block_sets[set_index], zip(self.covariates[set_index], scores, strict=True)
        likelihood_gradient = sum(block_set.sum_by_level(score[:, None] * z) for z, score in pairs if z is not None)
        return likelihood_gradient - self.effects[set_index] / self.variances[set_index]

    def _differentiate_priors(self, information: Array) -> tuple[Array, Array]:
        """Return the gradient and the negated second derivatives (at least 0) of the coefficients' log prior.

        They are central differences whose steps are the standard errors implied by the diagonal `information`.
        """
        size, steps = len(information), np.where(information > 0, information, 1) ** -0.5
        points = self.coefficients + np.vstack([np.zeros(size), np.diag(steps), -np.diag(steps)])
        values = split_by_parameter([term for terms in self.population_terms.values() for term in terms], points)
        log_priors = sum(
            (flatten_draws(log_prior).sum(axis=1) for log_prior in Evaluator(values).evaluate_all(*self.priors)),
            np.zeros(len(points)),
        )
        forward, backward = (log_priors[1:] - log_priors[0]).reshape(2, size)
        is_finite = np.isfinite(forward + backward)
        gradient = np.where(is_finite, (forward - backward) / (2 * steps), 0)
        return gradient, np.where(is_finite, -(forward + backward), 0).clip(0) / steps**2

    def _compute_marginal_information(self) -> list[Array]:
        """Return the per-level information of each block set, with the effects of nested factors integrated out."""
        results = []
        for set_index, nested in enumerate(self.parent_levels):
            information = self.equations.information[set_index].copy()
            cross_blocks = [self.equations.compute_shift_information(index, set_index) for index in nested]
            solutions = self.equations.solve(list(nested), cross_blocks)
            for parents, cross_block, solution in zip(nested.values(), cross_blocks, solutions, strict=True):
                np.subtract.at(information, parents, cross_block.swapaxes(1, 2) @ solution)
            results.append((information + information.swapaxes(1, 2)) / 2)
        return results

    def _compute_coefficient_variances(self) -> list[Array]:
        """Return each predictor's variance by row from its coefficients, or zeros if they are too few to overfit.

        Without it, as many coefficients as rows would fit exactly, and the residual scale would collapse to 0.
        """
        variances = [np.zeros(len(design)) for design in self.design_matrices]
        for variance, design, start, end in zip(
            variances, self.design_matrices, self.column_offsets, self.column_offsets[1:], strict=False
        ):
            if len(design) < _MIN_ROWS_PER_COEFFICIENT * design.shape[1]:
                variance += np.abs(np.vecdot(design, np.linalg.solve(self.precision[start:end, start:end], design.T).T))
        return variances

    def _update_variances(self) -> float:
        """Update the variances of the effects and `predictor_sds`. Return the largest change in a log sd.

        The moment estimate of a variance is the variation between levels in excess of their sampling variance.
        """
        max_change, predictor_variances = 0.0, self._compute_coefficient_variances()
        for k, information in enumerate(self._compute_marginal_information()):
            previous, block_set = self.variances[k], self.block_sets[k]
            covariance = invert_matrices(information + np.diag(1 / previous))
            # The marginal precision of each level's unpooled estimate.
            precisions = (1 - np.diagonal(covariance, axis1=1, axis2=2) / previous) / previous
            # The standard error of a variance is its lower bound, because smaller values cannot be resolved.
            mean_information = np.einsum("jmm->m", information) / block_set.level_count
            standard_error = np.where(
                mean_information > 0, 1 / (mean_information * math.sqrt(block_set.level_count)), previous
            )
            excess = np.sum((self.effects[k] / previous) ** 2 - precisions, axis=0)
            estimate = previous + excess / np.sum(precisions**2, axis=0)
            self.variances[k] = np.fmax(np.clip(estimate, previous / 5, 100 * previous), standard_error)
            is_noise = self.variances[k] < _NOISE_MULTIPLE * standard_error
            self.variances[k][is_noise] = np.minimum(self.variances[k], self.uninformed_variances[k])[is_noise]
            changes = np.abs(np.log(self.variances[k] / previous))[np.isnan(self.fixed_variances[k])]
            max_change = max(max_change, 0.5 * float(np.max(changes, initial=0)))
            level_covariance, level_index = self.equations.covariance[k], block_set.index.value
            for variance, z in zip(predictor_variances, self.covariates[k], strict=True):
                if z is not None:
                    for column in range(z.shape[1]):
                        variance += z[:, column] * np.einsum("nm,nm->n", z, level_covariance[level_index, column])
        if self.block_sets or any(variance.any() for variance in predictor_variances):
            self.predictor_sds = [np.sqrt(variance) for variance in predictor_variances]
            if not math.isfinite(self.likelihood.compute_log_likelihood(self._compute_current_predictors())):
                self.predictor_sds = [0.0] * len(predictor_variances)  # the link allows values outside the dpar's range
        return max_change
