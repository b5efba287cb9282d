"""The working model of responses whose residuals are correlated within series, by feasible generalized least squares.

It alternates two steps: estimate the correlation parameters from the residuals, and fit a surrogate model with
independent rows, whose response and design columns are decorrelated with those estimates.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import (
    Array,
    Data,
    Expr,
    Parameter,
    StdNormalDraw,
    const,
    get_concrete_shape,
    get_dim_size,
    sum_exprs,
)
from frmstan.ir.functions.arrays import broadcast_like
from frmstan.ir.model import GenericTerm, GroupEffectTerm, ModelIR, PopulationTerm, Predictor, PredictorTerm, Response
from frmstan.ir.traversal import find_nodes, has_any_node, substitute
from frmstan.passes.analysis.linear_structure import GroupBlockSet, stack_columns
from frmstan.passes.working_model.likelihood import find_best_step
from frmstan.terms.autocor.series_response import SeriesResponse

if TYPE_CHECKING:
    from frmstan.passes.working_model.result import WorkingModel

_ITERATIONS_WITH_GROUP_EFFECTS = 3  # group effects absorb part of the correlation, so its estimate converges slowly
_SEARCH_STEPS = np.array([-1.5, -0.6, -0.2, 0, 0.2, 0.6, 1.5])  # on the unconstrained scale
_MAX_SWEEPS, _STEP_TOLERANCE = 5, 0.05
_IMPUTATION_ITERATIONS = 8


def fit_series_model(model: ModelIR, fit_independent: Callable[[ModelIR], WorkingModel | None]) -> WorkingModel | None:
    """Return the working model of `model`. `fit_independent` fits a model whose rows are independent."""
    surrogates: dict[Response, Response] = {
        response: replace(response.independent_response, predictors=response.predictors)
        if isinstance(response, SeriesResponse)
        else response
        for response in model.responses
    }
    fit, rng = fit_independent(replace(model, responses=tuple(surrogates.values()))), np.random.default_rng(0)
    if fit is None:
        return None
    series_fits = [
        _SeriesFit(response, predictor)
        for response in model.responses
        if isinstance(response, SeriesResponse) and (predictor := response.linear_mean)
    ]
    series_fits = [series_fit for series_fit in series_fits if series_fit.has_estimates(fit)]
    group_effects = {block.effects for block in model.blocks}
    for _ in range(0 if not series_fits else _ITERATIONS_WITH_GROUP_EFFECTS if fit.block_sets else 1):
        estimates, draw = fit.collect_estimates(), _draw_group_effects(fit, rng).collect_estimates()
        correlations: dict[Parameter, Array] = {}
        for series_fit in series_fits:
            correlations |= series_fit.estimate_correlations(draw)
            surrogates[series_fit.response] = series_fit.build_surrogate(estimates | correlations, group_effects)
        surrogate_model = replace(model, responses=tuple(surrogates.values()))
        if (surrogate_fit := fit_independent(surrogate_model)) is None:
            break
        auxiliary_estimates = fit.auxiliary_estimates | surrogate_fit.auxiliary_estimates | correlations
        fit = replace(
            _restore_predictors(surrogate_fit, surrogate_model, model), auxiliary_estimates=auxiliary_estimates
        )
    return fit


def has_unreliable_information(model: ModelIR, block_set: GroupBlockSet) -> bool:
    """Return whether `block_set` is in a correlated response of `model` whose mean least squares cannot fit.

    The correlation is then ignored or underestimated, which can overstate the effects' information several times.
    """
    for response in model.responses:
        if isinstance(response, SeriesResponse) and any(map(block_set.get_terms, response.predictors.values())):
            mean = response.linear_mean
            if mean is None or any(term.expr.depends_on_parameters and not _is_linear(term) for term in mean.terms):
                return True
    return False


def _is_linear(term: PredictorTerm) -> TypeGuard[PopulationTerm | GroupEffectTerm]:
    """Return whether `term` is a population-level or group-level coefficient times a data covariate."""
    return isinstance(term, PopulationTerm | GroupEffectTerm) and not term.covariate.depends_on_parameters


def _draw_group_effects(fit: WorkingModel, rng: np.random.Generator) -> WorkingModel:
    """Return `fit` with effects drawn from their conditional distribution, because their means overfit the rows."""
    effects = [
        means + np.matvec(np.linalg.cholesky(covariances), rng.standard_normal(means.shape))
        for means, covariances in zip(fit.effects, fit.equations.covariance, strict=True)
    ]
    return replace(fit, effects=effects)


def _restore_predictors(fit: WorkingModel, surrogate_model: ModelIR, model: ModelIR) -> WorkingModel:
    """Return the `fit` of `surrogate_model` with the corresponding predictors and terms of `model`."""
    population_terms = {}
    for surrogate, predictor in zip(surrogate_model.predictors, model.predictors, strict=True):
        if surrogate in fit.population_terms:
            population_terms[predictor] = [
                term
                for surrogate_term, term in zip(surrogate.terms, predictor.terms, strict=True)
                if surrogate_term in fit.population_terms[surrogate] and isinstance(term, PopulationTerm)
            ]
    return replace(fit, population_terms=population_terms)


def _sum_terms(predictor: Predictor) -> Expr:
    """Return the sum of the terms of `predictor`. Its symbol is out of date in a model with ridge terms."""
    return sum_exprs(term.expr for term in predictor.terms)


class _SeriesFit:
    """The estimation of the correlation parameters of `response`, whose mean is `predictor`."""

    def __init__(self, response: SeriesResponse, predictor: Predictor) -> None:
        self.response, self._predictor, structure = response, predictor, response.structure
        predictor_sums = {other.symbol: _sum_terms(other) for other in response.predictors.values()}
        self._sigma = substitute(response.independent_response.dpars["sigma"], predictor_sums)
        self._residuals = response.observed - _sum_terms(predictor)
        # Placeholders in row order, so that one evaluation processes many columns or many parameter values.
        self._input, self._sigma_input = (StdNormalDraw(name, shape=(response.row_count,)) for name in ("x", "sigma"))
        time_index = structure.time_index
        whitened, self._log_sds = structure.decorrelate_with_sigma(
            time_index, time_index.to_time_order(self._input), time_index.to_time_order(self._sigma_input)
        )
        self._whitened = time_index.to_row_order(whitened)
        self._unconstrained = {
            parameter: np.zeros((1, parameter.constraint.get_unconstrained_size(get_concrete_shape(parameter))))
            for parameter in find_nodes(Parameter, whitened)
        }

    def has_estimates(self, fit: WorkingModel) -> bool:
        """Return whether `fit` determines the residuals and sigma. It has no estimates of missing predictor values."""
        return {*find_nodes(Parameter, self._residuals, self._sigma)} <= fit.collect_estimates().keys()

    def _evaluate_inputs(self, estimates: dict[Parameter, Array]) -> dict[Expr, Array]:
        """Return the values of the two placeholders at `estimates`: the residuals and sigma."""
        sigma = broadcast_like(self._sigma, self._input)
        values = Evaluator(estimates).evaluate_all(self._residuals, sigma)
        return dict(zip((self._input, self._sigma_input), values, strict=True))

    def estimate_correlations(self, estimates: dict[Parameter, Array]) -> dict[Parameter, Array]:
        """Return the correlation parameters that fit the residuals at `estimates`."""
        inputs = self._evaluate_inputs(estimates)
        if (factor := self.response.structure.correlation_cholesky) is not None:
            standardized = (inputs[self._input] / inputs[self._sigma_input])[0]
            return {factor: self._estimate_cholesky_factor(standardized, get_concrete_shape(factor)[0])[None]}
        for _ in range(_MAX_SWEEPS):
            steps = [
                self._search_coordinate(inputs, parameter, index)
                for parameter, values in self._unconstrained.items()
                for index in range(values.shape[1])
            ]
            if max(map(abs, steps), default=0) < _STEP_TOLERANCE:
                break
        return _constrain_parameters(self._unconstrained)

    def _search_coordinate(self, inputs: dict[Expr, Array], parameter: Parameter, index: int) -> float:
        """Update coordinate `index` of `parameter` by a grid search on the profile likelihood, and return the step."""
        candidates = np.repeat(self._unconstrained[parameter], len(_SEARCH_STEPS), axis=0)
        candidates[:, index] += _SEARCH_STEPS
        values = _constrain_parameters(self._unconstrained | {parameter: candidates})
        whitened, log_sds = Evaluator({**inputs, **values}).evaluate_all(self._whitened, self._log_sds)
        log_scale = 0.5 * np.log(np.square(whitened).sum(axis=1))
        log_density = -whitened.shape[1] * log_scale - flatten_draws(log_sds).sum(axis=1)
        step = find_best_step(_SEARCH_STEPS, log_density + parameter.constraint.compute_log_jacobian(values[parameter]))
        self._unconstrained[parameter][0, index] += step
        return step

    def _estimate_cholesky_factor(self, residuals: Array, time_count: int) -> Array:
        """Return the Cholesky factor of the correlations of `residuals` between `time_count` times.

        The EM algorithm imputes the unobserved times. The ridge is negligible unless there are few series per time.
        """
        series, codes = self.response.structure.time_index.training_series, self.response.structure.time_codes
        table = np.full((len(series.lengths), time_count), np.nan)
        table[series.series_index, codes] = residuals[series.sort_order]
        pattern_tables = [table[indices] for indices in series.group_by_pattern(codes)]
        covariance = np.diag(np.nanmean(table**2, axis=0))
        ridge = covariance * (0.1 * min(time_count / len(table), 1) ** 3)
        for _ in range(_IMPUTATION_ITERATIONS if np.isnan(table).any() else 1):
            scatter = np.zeros_like(covariance)
            for values in pattern_tables:
                is_observed = ~np.isnan(values[0])
                slopes = np.linalg.solve(covariance[np.ix_(is_observed, is_observed)], covariance[is_observed])
                imputed = values[:, is_observed] @ slopes
                scatter += imputed.T @ imputed + len(values) * (covariance - covariance[:, is_observed] @ slopes)
            covariance = scatter / len(table) + ridge
        return np.linalg.cholesky(covariance) / np.sqrt(np.diag(covariance))[:, None]

    def build_surrogate(self, estimates: dict[Parameter, Array], group_effects: set[Parameter]) -> Response:
        """Return a response with independent rows, whose residuals at `estimates` are the decorrelated residuals.

        This is exact for the population-level terms, and for group effects that are constant within each series. Other
        group effects are treated as if they were, which underestimates their information. Terms that least squares
        cannot fit are omitted, so they keep their estimates, unless they use the `group_effects`.
        """
        inputs, row_dim = self._evaluate_inputs(estimates), self.response.row_count

        def decorrelate_columns(columns: Array) -> Array:
            evaluate = Evaluator({**estimates, **inputs, self._input: columns})
            return evaluate(self._whitened) * inputs[self._sigma_input]

        def decorrelate_term(term: PredictorTerm) -> PredictorTerm:
            if not _is_linear(term):
                return term if has_any_node(term.expr, group_effects) else GenericTerm(const(0))
            columns = decorrelate_columns(stack_columns([term.covariate], get_dim_size(row_dim)).T).T
            values = columns if len(term.covariate.shape) == 2 else columns[:, 0]
            return replace(term, covariate=Data("covariate", values, shape=(row_dim, *term.covariate.shape[1:])))

        predictor = replace(self._predictor, terms=tuple(map(decorrelate_term, self._predictor.terms)))
        fitted = Evaluator(estimates)(broadcast_like(_sum_terms(predictor), self._input))
        observed = Data("y", (fitted + decorrelate_columns(inputs[self._input]))[0], shape=(row_dim,))
        response = self.response.independent_response
        likelihood = replace(
            response.likelihood, expr=substitute(response.likelihood.expr, {response.observed: observed})
        )
        predictors = {**self.response.predictors, "mu": predictor}
        return replace(response, observed=observed, likelihood=likelihood, predictors=predictors)


def _constrain_parameters(unconstrained: dict[Parameter, Array]) -> dict[Parameter, Array]:
    """Return the value of each parameter in `unconstrained`, which has its rows of unconstrained coordinates."""
    return {
        parameter: parameter.constraint.constrain(values, get_concrete_shape(parameter))
        for parameter, values in unconstrained.items()
    }
