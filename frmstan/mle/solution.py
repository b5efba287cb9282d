"""The result of maximum likelihood estimation: estimates and covariance, on the internal and natural scales."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.rebind import respecify_model
from frmstan.errors import FrmstanError
from frmstan.formula.model_formula import MultivariateFormula
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, get_concrete_shape
from frmstan.ir.model import Variable
from frmstan.ir.parameter_class import COEFFICIENT_SECTION
from frmstan.mle.convergence import diagnose_convergence
from frmstan.mle.objective.objective import Objective, ObjectivePoint
from frmstan.mle.objective.parameter_space import (
    find_parameter_bounds,
    has_prior_density,
    is_constant_prior,
    relax_bounds,
    restrict_priors,
)
from frmstan.mle.objective.theta_map import ThetaMap
from frmstan.mle.optimize.search import maximize_objective
from frmstan.priors.user_priors import Priors


def remap_variables(values: Mapping[Variable, Array], model: BoundModel) -> dict[Variable, Array]:
    """Return `values` keyed by the variables of `model` that have the same labels. Other entries are dropped."""
    by_labels = {variable.labels: value for variable, value in values.items()}
    return {variable: by_labels[variable.labels] for variable in model.ir.variables if variable.labels in by_labels}


def _remove_xi_constraint(model: BoundModel) -> BoundModel:
    """Return `model` with the extreme value family's `xi` unconstrained, if it has effects to integrate out.

    For sampling, `xi` is scaled by the extremes of the predictors over all rows, which makes the rows dependent.
    """
    specification, ir = model.specification, model.ir
    has_effects = any(density.role == "latent" for density in ir.densities)
    has_scaled_xi = any(variable.class_ == "tmp" for variable in ir.variables)
    has_xi_prior = any(prior.prior_key.class_ == "xi" for prior in specification.priors.items)
    if not (has_effects and has_scaled_xi) or has_xi_prior:
        return model

    def unconstrain_family(family: Any) -> Any:
        dpars = (replace(dpar, response_constraint="") if dpar.name == "xi" else dpar for dpar in family.dpars)
        return replace(family, dpars=tuple(dpars))

    formula = specification.formula
    if isinstance(formula, MultivariateFormula):
        subformulas = (
            replace(subformula, family=subformula.family and unconstrain_family(subformula.family))
            for subformula in formula.formulas
        )
        formula = replace(formula, formulas=tuple(subformulas))
    return respecify_model(model, family=unconstrain_family(specification.family), formula=formula)


def _reject_user_code(model: BoundModel) -> None:
    """Raise an error if the user's Stan code adds a parameter, a density or an output to `model`."""
    if origin := model.ir.user_effects.addition:
        raise FrmstanError(
            f"mle() cannot fit a model with {origin}, because it cannot tell whether that code is a prior, a latent "
            "variable or part of the likelihood. Use sample(). With mle(), stanvars may add data and functions."
        )


class MLSolution:
    """The maximum of the likelihood of `model` times the densities in `priors`.

    The bounds and constants of the model's own priors apply, and their densities do not. The attribute `model` is the
    binding that the objective is written in. It lacks the user's bounds, because the optimizer enforces them.
    """

    def __init__(self, model: BoundModel, priors: Priors) -> None:
        _reject_user_code(model)
        specification, self._original_model = model.specification, model
        self.priors = replace(priors, has_flat_defaults=True)
        self.restricted_priors = restrict_priors(self.priors, model)
        # Default priors change neither parameters nor bounds, so binding the model again would only cost time.
        needs_rebinding = priors.items or specification.priors.items or specification.sample_prior == "only"
        bounded_model = _remove_xi_constraint(self.model_with_fit_priors if needs_rebinding else model)
        _reject_user_code(bounded_model)
        self.model, self._bounds = bounded_model, {}
        relaxed_priors = relax_bounds(self.restricted_priors, bounded_model.prior_resolver)
        if relaxed_priors != self.restricted_priors:
            self.model = respecify_model(bounded_model, priors=relaxed_priors)
            self._bounds = find_parameter_bounds(self.model.ir, bounded_model.ir)
        self.objective = Objective(self.model.ir, has_prior_density(priors), bounds=self._bounds, standardize=True)
        self.theta_map = ThetaMap(self.objective)
        self.maximum = maximize_objective(self.objective, self.theta_map)
        self.point, self.uncertainty = self.maximum.point, self.maximum.uncertainty
        self.convergence = diagnose_convergence(self.objective, self.theta_map, self.maximum)
        self.theta = self.theta_map.compute_theta(self.point.x)
        jacobian = self.theta_map.compute_jacobian(self.point.x)
        self.covariance_factor = jacobian @ self.uncertainty.covariance_factor  # of the covariance of `theta`
        self.is_se_missing = np.isnan(
            self.uncertainty.compute_standard_errors((jacobian @ self.uncertainty.directions).T)
        )
        self.covariance = np.where(
            self.is_se_missing | self.is_se_missing[:, None], np.nan, self.covariance_factor @ self.covariance_factor.T
        )
        self.variables = [variable for variable in self.model.ir.variables if self._is_reported(variable)]
        self.labels = [label for variable in self.variables for label in variable.labels]

    def _is_reported(self, variable: Variable) -> bool:
        """Return whether `variable` is not integrated out, and is either estimated or fixed by a prior."""
        if variable.class_ in ("Intercept", "tmp") or not self.objective.is_outer_variable(variable):
            return False
        fixed_classes = {prior.prior_key.class_ for prior in self.restricted_priors.items if is_constant_prior(prior)}
        if fixed_classes & {"b", "Intercept"} and variable.summary_section == COEFFICIENT_SECTION:
            return True
        return variable.symbol.depends_on_parameters or variable.class_ in fixed_classes

    @property
    def aic(self) -> float:
        return 2 * (len(self.theta) - self.point.loglik)

    @property
    def bic(self) -> float:
        return len(self.theta) * math.log(self.model.frame.row_count) - 2 * self.point.loglik

    def require_maximum(self, operation: str) -> None:
        """Raise an error that names `operation`, unless the optimizer converged or stopped at a separation."""
        if not self.convergence.converged and not self.convergence.separation:
            raise FrmstanError(f"{operation} needs a fit that has converged. {' '.join(self.convergence.problems)}")

    @cached_property
    def model_with_fit_priors(self) -> BoundModel:
        """The model with the priors, bounds and constants that this fit used."""
        return respecify_model(self._original_model, priors=self.restricted_priors, sample_prior="no")

    @cached_property
    def constraint_priors(self) -> Priors:
        """The fit's bounds and constants, without any density."""
        return restrict_priors(Priors(has_flat_defaults=True), self.model_with_fit_priors)

    @cached_property
    def likelihood_only_model(self) -> BoundModel:
        """The model with the fit's bounds and constants, and no prior densities."""
        return (
            respecify_model(self.model_with_fit_priors, priors=self.constraint_priors)
            if has_prior_density(self.priors)
            else self.model_with_fit_priors
        )

    @cached_property
    def unstandardized_objective(self) -> Objective:
        """The objective in unstandardized coordinates, in which the likelihood alone implies flat priors."""
        if not self.objective.parameter_vector.standardized_covariances:
            return self.objective
        return Objective(self.model.ir, has_prior_density(self.priors), bounds=self._bounds)

    def unstandardize_point(self, point: ObjectivePoint) -> ObjectivePoint:
        """Return the point of `unstandardized_objective` that corresponds to `point` of `objective`."""
        parameter_vector = self.objective.parameter_vector
        return (
            self.unstandardized_objective.evaluate(parameter_vector.unstandardize_points(point.x[None])[0])
            if parameter_vector.standardized_covariances
            else point
        )

    @cached_property
    def unstandardized_point(self) -> ObjectivePoint:
        """The maximum as a point of `unstandardized_objective`."""
        return self.unstandardize_point(self.point)

    @cached_property
    def interior_point(self) -> ObjectivePoint:
        """The maximum, moved into the interior of the parameter space if the objective is finite there.

        Unidentified coordinates are reset to their initial values, the separation direction is subtracted, and
        coordinates on a bound are moved inside it.
        """
        maximum = self.maximum
        if not (maximum.is_unidentified | maximum.is_at_bound).any() and not maximum.separation_direction.any():
            return self.point
        x = self.point.x - maximum.separation_direction + self.uncertainty.bound_directions.sum(axis=1)
        x = np.where(maximum.is_unidentified, maximum.initial_point, x)
        point = self.objective.evaluate(self.objective.parameter_vector.project_into_bounds(x))
        return point if np.isfinite(point.value) else self.point

    def get_bounds(self, label: str) -> tuple[float, float]:
        """Return the bounds on the element of `theta` named `label`. The bounds of any other label are infinite."""
        theta_map, parameter_vector = self.theta_map, self.objective.parameter_vector
        columns = np.flatnonzero(theta_map.matrix[np.array(theta_map.labels) == label])
        if len(columns) != 1:
            return -np.inf, np.inf
        return parameter_vector.lower_bounds[columns[0]], parameter_vector.upper_bounds[columns[0]]

    def compute_natural_values(self, points: Array) -> Array:
        """Return the reported variables at the unstandardized `points`, with a row per point and a column per label."""
        parameter_vector = self.objective.parameter_vector
        evaluate = Evaluator(parameter_vector.unpack_points(points), parameter_vector.definitions)
        values = (
            np.broadcast_to(evaluate(variable.symbol), (len(points), *get_concrete_shape(variable.symbol)))
            for variable in self.variables
        )
        return np.column_stack([np.empty((len(points), 0)), *map(flatten_draws, values)])

    def compute_natural_jacobian(self, x: Array) -> Array:
        """Return the Jacobian of the reported variables with respect to `x`, with a row per label."""
        parameter_vector = self.objective.parameter_vector
        jacobian = parameter_vector.compute_jacobian(
            lambda points: self.compute_natural_values(parameter_vector.unstandardize_points(points)),
            x,
            np.arange(len(x)),
        ).T
        exact_rows = dict(zip(self.theta_map.labels, self.theta_map.compute_jacobian(x), strict=True))
        for row, label in enumerate(self.labels):
            jacobian[row] = exact_rows.get(label, jacobian[row])
        return jacobian

    @cached_property
    def estimates(self) -> Array:
        """The estimate for each of `labels`, on the natural scale."""
        return self.compute_natural_values(self.objective.parameter_vector.unstandardize_points(self.point.x[None]))[0]

    @cached_property
    def dependency_mask(self) -> Array:
        """A Boolean matrix that marks, for each of `labels`, the elements of `theta` that it depends on."""
        parameter_vector, theta_map = self.objective.parameter_vector, self.theta_map
        # Test at distinct values near 0: far from 0 a change is lost to rounding, as with a correlation of exactly 1.
        small_values = 0.1 + 0.01 * theta_map.order / parameter_vector.size
        test_theta = np.where(parameter_vector.is_transformed[theta_map.order], small_values, self.theta)
        steps = np.diag(1e-3 * np.maximum(np.abs(test_theta), 1))
        values = self.compute_natural_values(theta_map.to_unstandardized(np.vstack([test_theta, test_theta + steps])))
        mask = (values[1:] != values[0]).T
        for row, label in enumerate(self.labels):
            if label in theta_map.labels:
                mask[row] = np.arange(parameter_vector.size) == theta_map.labels.index(label)
        return mask

    @cached_property
    def standard_errors(self) -> Array:
        """The delta-method standard error for each of `labels`, or NaN where there is none."""
        derivatives = self.compute_natural_jacobian(self.point.x) @ self.uncertainty.directions
        standard_errors = self.uncertainty.compute_standard_errors(derivatives.T)
        if not self.is_se_missing.any():
            return standard_errors
        is_constant = ~self.dependency_mask.any(axis=1)
        has_identified_input = self.dependency_mask[:, ~self.is_se_missing].any(axis=1)
        return np.where(is_constant | (has_identified_input & (standard_errors > 0)), standard_errors, np.nan)
