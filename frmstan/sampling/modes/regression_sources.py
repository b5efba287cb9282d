"""Initial values from regressions of the response on the design matrix: least squares, robust, or per component."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from frmstan.families.initial_values import compute_working_response
from frmstan.families.links import LINKS
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.correlated_response import CorrelatedResponse
from frmstan.ir.evaluator import Evaluator, evaluate_constant
from frmstan.ir.expr import Array, Data, Parameter, const, get_concrete_shape, get_dim_size
from frmstan.ir.model import ModelIR, PopulationTerm, Predictor, Response
from frmstan.passes.analysis.linear_structure import stack_columns
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.sampling.modes import subset_regression
from frmstan.sampling.modes.constrained_layout import ConstrainedLayout
from frmstan.sampling.modes.risks import get_mean_predictors
from frmstan.stats.least_squares import fit_weighted_least_squares

_MAX_ROWS = 1000
_HEAVY_TAILED_NU = 2.0
_INLIER_SCALES = 3
_PROBABILITY_MARGIN = 0.02  # small, so that a fit to binary data can approximate a steep logistic regression


@dataclass(frozen=True)
class _Regression:
    """The linear predictor of one mean, approximated as a linear regression."""

    design_matrix: Array
    working_response: Array  # on the link scale, minus any offset
    latent_offset: Array  # the estimate of the predictor's other terms, such as random effects
    row_indices: Array  # a random sample of at most _MAX_ROWS rows
    coefficient_indices: Array  # of the coefficients in the parameter vector
    component_suffix: str  # the component's number in a mixture
    model_response: Response


class RegressionInitializer:
    """Sets initial values by regression. Public methods modify `vectors`, whose rows follow `layout`, in place."""

    def __init__(
        self, model: ModelIR, layout: ConstrainedLayout, estimate: Mapping[Parameter, Array], rng: np.random.Generator
    ) -> None:
        self._model, self._layout, self._evaluate, self._rng = model, layout, Evaluator(estimate), rng

    def set_least_squares_fits(self, vectors: Array) -> None:
        """Set each row of `vectors` to the least-squares fit, which ignores the priors."""
        for regression in self._regressions:
            rows = regression.row_indices
            values, weights = (regression.working_response - regression.latent_offset)[rows], np.ones((1, len(rows)))
            coefficients, residuals = fit_weighted_least_squares(regression.design_matrix[rows], values, weights)
            for vector in vectors:
                self._set_regression(vector, regression, coefficients[0], residuals.std())

    def set_robust_fits(self, vectors: Array) -> dict[Parameter, Array]:
        """Set each row of `vectors` to a least-trimmed-squares fit, and return the corresponding random effects."""
        model = self._model
        effects = {block.effects: np.repeat(self._evaluate(block.effects), len(vectors), 0) for block in model.blocks}
        for regression in self._regressions:
            # Random effects can mask the regression line, but outliers can bias them, so fit with and without them.
            rows, latent_offset = regression.row_indices, regression.latent_offset
            offsets: list[Array | int] = [latent_offset, 0] if latent_offset.any() else [latent_offset]
            fits = [
                subset_regression.fit_least_trimmed_squares(
                    regression.design_matrix[rows],
                    (regression.working_response - offset)[rows],
                    len(vectors),
                    self._rng,
                )
                for offset in offsets
            ]
            for row, vector in enumerate(vectors):
                rank, fit_index = divmod(row, len(fits))
                coefficients, scale = (values[rank % len(values)] for values in fits[fit_index])
                self._set_regression(vector, regression, coefficients, scale)
                residuals = regression.working_response - offsets[fit_index] - regression.design_matrix @ coefficients
                is_inlier = np.abs(residuals) < _INLIER_SCALES * scale
                if effects and (fit := fit_working_model(_select_rows(model, regression.model_response, is_inlier))):
                    estimates = fit.collect_estimates()
                    vector[:] = self._layout.pack(self._layout.unpack(vector[None]) | estimates)
                    for parameter in effects.keys() & estimates.keys():
                        effects[parameter][row] = estimates[parameter][0]
                self._set_dpar(vector, regression.model_response, f"nu{regression.component_suffix}", _HEAVY_TAILED_NU)
        return effects

    def set_random_split_fits(self, vectors: Array) -> None:
        """Set each row of `vectors` to the fits of the mixture components to a random partition of the data."""
        for response in (response for response in self._model.responses if response.is_mixture):
            regressions = [regression for regression in self._regressions if regression.model_response is response]
            if len(regressions) < 2:
                continue
            rows = regressions[0].row_indices
            designs = [regression.design_matrix[rows] for regression in regressions]
            # The components' links may differ, so each has its own working response.
            values = [regression.working_response[rows] for regression in regressions]
            is_ordered = any(isinstance(parameter.constraint, Ordered) for parameter in self._layout.parameters)
            for vector in vectors:
                components = subset_regression.assign_random_components(designs[0], values[0], len(designs), self._rng)
                intercepts = [fit[0] for fit in subset_regression.fit_components(designs, values, components)[0]]
                ranks = np.argsort(np.argsort(intercepts)) if is_ordered else self._rng.permutation(len(designs))
                components = ranks[components]
                fits = zip(regressions, *subset_regression.fit_components(designs, values, components), strict=True)
                for index, (regression, coefficients, scale) in enumerate(fits):
                    self._set_regression(vector, regression, coefficients, scale)
                    weight = (np.sum(components == index) + 1) / (len(components) + len(designs))
                    self._set_dpar(vector, response, f"theta{regression.component_suffix}", weight)

    def _set_regression(self, vector: Array, regression: _Regression, coefficients: Array, scale: float) -> None:
        """Set the `coefficients` of `regression` in `vector` and, for the identity link, its `sigma` to `scale`."""
        self._layout.assign_within_bounds(vector, regression.coefficient_indices, coefficients)
        if regression.model_response.links.get(f"mu{regression.component_suffix}") == "identity":
            self._set_dpar(vector, regression.model_response, f"sigma{regression.component_suffix}", scale)

    def _set_dpar(self, vector: Array, response: Response, name: str, value: float) -> None:
        """Set the distributional parameter `name` to `value` in `vector`.

        If it has a formula, set the intercept to `value` on the link scale, and the slopes to 0.
        """
        if name in response.predictors:
            forward = LINKS[response.links[name]].forward if name in response.links else None
            for term in get_population_terms(response.predictors[name]):
                is_intercept = term.covariate is const(1) and forward is not None
                target = float(evaluate_constant(forward(const(value)))) if forward and is_intercept else 0
                self._layout.assign_within_bounds(vector, self._layout.find_indices(term.coefficient), target)
        elif name in response.dpars and not response.dpars[name].shape:
            self._layout.assign_within_bounds(vector, self._layout.find_indices(response.dpars[name]), value)

    @cached_property
    def _regressions(self) -> list[_Regression]:
        """The regression for each mean predictor of each response that has one value per row."""
        regressions: list[_Regression] = []
        for response in self._model.responses:
            if get_concrete_shape(response.observed) == (get_dim_size(response.row_count),):
                rows = np.flatnonzero(np.isfinite(response.observed.value))
                rows = self._rng.choice(rows, _MAX_ROWS, replace=False) if len(rows) > _MAX_ROWS else rows
                predictors = get_mean_predictors(response)
                candidates = (self._make_regression(response, predictor, rows) for predictor in predictors)
                regressions += filter(None, candidates)
        return regressions

    def _make_regression(self, response: Response, predictor: Predictor, rows: Array) -> _Regression | None:
        """Return `predictor` as a regression on `rows`, or None if it has no coefficients or no finite response."""
        population_terms = [
            term
            for term in get_population_terms(predictor)
            if term.coefficient.depends_on_parameters and not term.covariate.depends_on_parameters
        ]
        if not population_terms or predictor.symbol.shape not in ((), (response.row_count,)):
            return None
        values = compute_working_response(response, predictor.dpar, _PROBABILITY_MARGIN)
        latent_offset = np.zeros(get_dim_size(response.row_count))
        for term in (term for term in predictor.terms if term not in population_terms):
            if term.expr.depends_on_parameters:
                latent_offset = latent_offset + self._evaluate(term.expr)[0]
            else:
                values = values - evaluate_constant(term.expr)
        if not np.isfinite(values[rows]).all():
            return None
        design = stack_columns([term.covariate for term in population_terms], len(values))
        indices = np.hstack([self._layout.find_indices(term.coefficient) for term in population_terms])
        suffix = predictor.dpar.removeprefix("mu")
        return _Regression(design, values, np.nan_to_num(latent_offset), rows, indices, suffix, response)


def get_population_terms(predictor: Predictor) -> list[PopulationTerm]:
    """Return the population-level terms of `predictor`, its intercept included."""
    return [term for term in predictor.terms if isinstance(term, PopulationTerm)]


def _select_rows(model: ModelIR, response: Response, is_selected: Array) -> ModelIR:
    """Return `model` with the likelihood of `response` restricted to the rows where `is_selected` is true."""
    weights = Data("is_selected", is_selected.astype(float), shape=(response.row_count,))
    independent = response.independent_response if isinstance(response, CorrelatedResponse) else response
    likelihood = replace(independent.likelihood, expr=weights * independent.likelihood.expr)
    selected = replace(independent, likelihood=likelihood)
    return replace(model, responses=tuple(selected if other is response else other for other in model.responses))
