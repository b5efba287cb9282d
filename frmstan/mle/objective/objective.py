"""The objective function of `mle()`: the marginal log likelihood, plus the log density of any priors."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.families.initial_values import compute_working_response
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Const, Expr, Parameter, Size, get_concrete_shape, get_dim_size, is_call_to
from frmstan.ir.functions.arrays import max_element, min_element, take, take_constant
from frmstan.ir.functions.elementwise import where
from frmstan.ir.model import Density, ModelIR, Predictor, PredictorTerm, Variable
from frmstan.ir.traversal import expand_definitions, find_nodes, has_any_node, rewrite_bottom_up, walk_nodes
from frmstan.mle.laplace.design import RandomEffectsDesign
from frmstan.mle.laplace.laplace import MODE_TOLERANCE, ConditionalMode, LaplaceApproximation
from frmstan.mle.laplace.random_effects import build_random_effect_terms, find_latent_parameters, make_integration_error
from frmstan.mle.objective.parameter_vector import DensityInput, OuterParameterVector
from frmstan.mle.objective.row_density import RowLogDensity, find_elementwise_leaves


class Objective:
    """The marginal log likelihood of `model` as a function of the outer parameter vector `x`.

    With `include_priors`, the model's priors are added, as densities on the internal scale. A parameter without a prior
    is flat on the internal scale or, with `flat_on_natural_scale`, on its natural scale, as in sampling. `bounds` and
    `standardize` are passed to `OuterParameterVector`.
    """

    def __init__(
        self,
        model: ModelIR,
        include_priors: bool = False,
        flat_on_natural_scale: bool = False,
        bounds: Mapping[Parameter, Array] | None = None,
        standardize: bool = False,
    ) -> None:
        self.model, self.latent_parameters = model, find_latent_parameters(model)
        self._row_count = get_dim_size(model.responses[0].row_count)
        density_exprs = [density.expr for density in model.densities if include_priors or density.role == "likelihood"]
        parameters = [parameter for parameter in model.parameters if parameter not in self.latent_parameters]
        self.parameter_vector = parameter_vector = OuterParameterVector(
            model, parameters, not flat_on_natural_scale, density_exprs, bounds or {}, standardize
        )
        for parameter in parameter_vector.transforms:
            if any(isinstance(dim, Size) for dim in parameter.shape):
                raise make_integration_error(
                    parameter.section or parameter.name, "its number of parameters grows with the size of the data"
                )
        if not parameter_vector.size:
            raise FrmstanError(
                "mle() has no parameter to estimate: all of the model's parameters are constant or integrated out."
            )
        predictor_symbols = {predictor.symbol for predictor in model.predictors}
        self.inputs_by_symbol: dict[Expr, DensityInput] = {}  # keyed by the expanded symbol of each predictor
        self.inputs_by_predictor: dict[Predictor, DensityInput] = {}  # the same inputs
        self.latent_terms_by_symbol: dict[Expr, list[PredictorTerm]] = {}
        for predictor in model.predictors:
            if not has_any_node(predictor.symbol.definition, predictor_symbols):
                symbol = self.expand_expression(predictor.symbol)
                latent_terms = [term for term in predictor.terms if has_any_node(term.expr, self.latent_parameters)]
                addends = [self.expand_expression(term.expr) for term in predictor.terms if term not in latent_terms]
                density_input = DensityInput.from_addends(addends, parameter_vector)
                self.inputs_by_symbol[symbol] = self.inputs_by_predictor[predictor] = density_input
                if latent_terms:
                    self.latent_terms_by_symbol[symbol] = latent_terms

        likelihoods = [density for density in model.densities if density.role == "likelihood"]
        mixed_likelihoods = [density for density in likelihoods if has_any_node(density.expr, self.latent_parameters)]
        self.laplace = self._build_laplace(mixed_likelihoods) if self.latent_parameters else None
        barriers = [transform.barrier for transform in parameter_vector.transforms.values()]
        self._barriers = self._build_row_densities([barrier for barrier in barriers if barrier.depends_on_parameters])
        outer_exprs = [density.expr for density in likelihoods if density not in mixed_likelihoods]
        outer_densities = self._build_row_densities(outer_exprs) + self._barriers
        row_densities = [*outer_densities, self.laplace.row_density] if self.laplace else outer_densities
        if any(density.has_kinks(self.inputs_by_symbol.values()) for density in row_densities):
            raise FrmstanError(
                "mle() needs a smooth likelihood, but this one has a non-differentiable point for every row, so it has "
                "no Hessian from which to compute standard errors. Fit this model with sample()."
            )
        prior_exprs = [
            density.expr for density in model.densities if include_priors and density.role in ("prior", "jacobian")
        ]
        if any(has_any_node(expr, self.latent_parameters) for expr in prior_exprs):
            raise make_integration_error(self._format_term_labels(prior_exprs), "a prior depends on its effects")
        self.log_priors = [expr for expr in prior_exprs if expr.depends_on_parameters]
        self.log_jacobians = collect_log_jacobians(parameter_vector, None if flat_on_natural_scale else prior_exprs)
        self.likelihood_densities = outer_densities
        self.prior_densities = self._build_row_densities(self.log_priors + self.log_jacobians)
        self.random_effect_terms = (
            [term for factor in self.laplace.design.grouping_factors for term in factor.terms] if self.laplace else []
        )
        covariance_columns = [column for term in self.random_effect_terms for column in term.covariance_factor.columns]
        self.is_covariance_parameter = np.isin(np.arange(parameter_vector.size), covariance_columns)
        has_unit = ~parameter_vector.is_transformed & (self.gram_matrix.diagonal() > 0)
        parameter_vector.data_scales = np.where(has_unit, np.sqrt(self._row_count / self.squared_column_norms), np.nan)

    def copy_without_barriers(self) -> Objective:
        """Return a copy that does not enforce the order of ordered parameters."""
        unordered = copy.copy(self)
        unordered.likelihood_densities = [
            density for density in self.likelihood_densities if density not in self._barriers
        ]
        return unordered

    @cached_property
    def gram_matrix(self) -> Array:
        """X'X, summed over the linear inputs of the likelihood. It measures how much `x` changes the predictors.

        A predictor of a mean that is in the units of the response is divided by the sd of the response.
        """
        variances = {
            self.inputs_by_predictor[predictor]: compute_working_response(response, name).var() or 1.0
            for response in self.model.responses
            for name, predictor in response.predictors.items()
            if name.rstrip("0123456789") == "mu"
            and predictor in self.inputs_by_predictor
            and not response.categories
            and not response.distribution.is_discrete
            and response.links[name] in ("identity", "inverse", "1/mu^2", "sqrt", "softplus", "squareplus")
        }
        densities = [*self.likelihood_densities, *([self.laplace.row_density] if self.laplace else [])]
        likelihood_inputs = [density_input for density in densities for density_input in density.inputs]
        gram = np.zeros((self.parameter_vector.size,) * 2)
        for density_input in dict.fromkeys([*self.inputs_by_symbol.values(), *likelihood_inputs]):
            weight = (self._row_count if len(density_input.design_matrix) == 1 else 1) / variances.get(density_input, 1)
            gram[np.ix_(density_input.columns, density_input.columns)] += weight * density_input.gram_matrix
        return gram

    @property
    def squared_column_norms(self) -> Array:
        """The diagonal of `gram_matrix`, with zeros replaced by 1."""
        return np.where(self.gram_matrix.diagonal() > 0, self.gram_matrix.diagonal(), 1)

    def expand_expression(self, expr: Expr) -> Expr:
        """Return `expr` in terms of the unconstrained symbols and of functions with a NumPy implementation."""
        return expand_definitions(self.parameter_vector.substitute_transforms(expr))

    def _build_row_densities(self, exprs: Sequence[Expr]) -> list[RowLogDensity]:
        return [
            RowLogDensity(self.expand_expression(expr), self.parameter_vector, self.inputs_by_symbol) for expr in exprs
        ]

    def _format_term_labels(self, exprs: Sequence[Expr]) -> str:
        """Return the labels of the terms whose latent parameters occur in `exprs`, for an error message."""
        labels = (
            self.latent_parameters[parameter].term_label
            for parameter in find_nodes(Parameter, *exprs)
            if parameter in self.latent_parameters
        )
        return " and ".join(dict.fromkeys(labels))

    def _build_laplace(self, densities: Sequence[Density]) -> LaplaceApproximation:
        """Return the Laplace approximation for the likelihoods `densities`, which must share independent rows."""
        row_counts = {
            response.row_count
            for response in self.model.responses
            if has_any_node(response.likelihood.expr, self.latent_parameters)
        }
        if len(row_counts) > 1:
            raise make_integration_error(
                self._format_term_labels(list(self.latent_parameters)), "subset() gives the responses different rows"
            )
        exprs = [self.expand_expression(_make_guard_elementwise(density.expr)) for density in densities]
        other_leaves = [
            node
            for expr in exprs
            for node in find_elementwise_leaves(expr, self.inputs_by_symbol)
            if node not in self.inputs_by_symbol
        ]
        if (
            any(has_any_node(node, self.latent_parameters) for node in other_leaves)
            or len({get_concrete_shape(expr) for expr in exprs}) != 1
        ):
            raise make_integration_error(
                self._format_term_labels(list(self.latent_parameters)),
                "the rows are not conditionally independent given its effects",
            )
        latent_terms = self.latent_terms_by_symbol
        row_density = RowLogDensity(
            sum(exprs[1:], exprs[0]), self.parameter_vector, self.inputs_by_symbol, list(latent_terms)
        )
        terms = build_random_effect_terms(
            list(latent_terms.values()), self.latent_parameters, self.parameter_vector, row_density.row_count
        )
        return LaplaceApproximation(row_density, RandomEffectsDesign(terms, len(latent_terms)))

    def evaluate(
        self,
        x: Array,
        warm_start: ObjectivePoint | None = None,
        tolerance: float = MODE_TOLERANCE,
        include_effects: bool = True,
        include_priors: bool = True,
    ) -> ObjectivePoint:
        """Evaluate the objective at `x`. The value is minus infinity wherever it cannot be computed.

        The search for the conditional mode starts from the nearby point `warm_start`, and stops at `tolerance`. If
        `include_effects` is false, the random effects are fixed at 0. If `include_priors` is false, priors are omitted.
        """
        densities = self.likelihood_densities + (self.prior_densities if include_priors else [])
        if self.laplace and not include_effects:
            densities.insert(0, self.laplace.row_density)
        nearby_mode = warm_start.conditional_mode if warm_start else None
        with np.errstate(all="ignore"):
            try:
                input_values = [[density_input(x) for density_input in density.inputs] for density in densities]
                log_densities = [
                    density.evaluate_with_derivatives(values)[0]
                    for density, values in zip(densities, input_values, strict=True)
                ]
                mode = self.laplace.find_mode(x, nearby_mode, tolerance) if include_effects and self.laplace else None
            except np.linalg.LinAlgError:
                return ObjectivePoint(x, -math.inf, -math.inf, None, [])
        log_integral = mode.marginal_loglik if mode else 0.0
        value = log_integral + sum(log_densities)
        loglik = log_integral + sum(log_densities[: len(self.likelihood_densities)])
        if not math.isfinite(value):
            return ObjectivePoint(x, -math.inf, -math.inf, None, [])
        return ObjectivePoint(x, value, loglik, mode, list(zip(densities, input_values, strict=True)))

    def estimate_curvature(self, point: ObjectivePoint, min_curvature: float = 1) -> Array:
        """Return a regularized estimate of the negative Hessian at `point`, for choosing step sizes.

        `min_curvature` is added to the diagonal for each transformed coordinate. For other coordinates, a zero on the
        diagonal is replaced by the entry of X'X.
        """
        information = np.nan_to_num(point.estimate_information())
        default_curvatures = (information.diagonal() == 0) * self.squared_column_norms
        return information + np.diag(np.where(self.parameter_vector.is_transformed, min_curvature, default_curvatures))

    def is_outer_variable(self, variable: Variable) -> bool:
        """Return whether `variable` is independent of the effects that are integrated out."""
        return not has_any_node(variable.symbol, self.latent_parameters)

    def create_evaluator(self, points: Array, u: Array | None) -> Evaluator:
        """Return an evaluator of expressions of the model's parameters, with each row of `points` as one draw of `x`.

        `u` holds the corresponding rows of standard normal effects. If it is None, only outer parameters are defined.
        """
        inputs = self.parameter_vector.unpack_points(self.parameter_vector.unstandardize_points(points))
        definitions = dict(self.parameter_vector.definitions)
        if u is not None and self.laplace:
            inputs |= self.laplace.design.to_std_normal_draws(u)
            definitions |= {parameter: latent.definition for parameter, latent in self.latent_parameters.items()}
            effects = {latent.std_normal_symbol: parameter for parameter, latent in self.latent_parameters.items()}
            for term in self.random_effect_terms:
                if term.whitening_matrix is not None:
                    symbol = term.std_normal_symbols[0]
                    factors = term.whitening_matrix @ term.covariance_factor.evaluate_points(points)
                    inputs[effects[symbol]] = inputs[symbol] @ factors.swapaxes(1, 2)
        return Evaluator(inputs, definitions)

    def evaluate_variables(
        self, points: Array, u: Array | None = None, variables: Sequence[Variable] | None = None
    ) -> dict[Variable, Array]:
        """Return the values of `variables` at each row of `points` and of the standard normal effects `u`.

        The default is all of the model's variables if `u` is provided, and otherwise only the outer variables.
        """
        if variables is None:
            variables = [
                variable for variable in self.model.variables if u is not None or self.is_outer_variable(variable)
            ]
        evaluate = self.create_evaluator(points, u)
        return {
            variable: np.broadcast_to(evaluate(variable.symbol), (len(points), *get_concrete_shape(variable.symbol)))
            for variable in variables
        }


def _make_guard_elementwise(density: Expr) -> Expr:
    """Rewrite `density` to test each row, if it is a support guard that tests the minimum or maximum of a predictor."""
    if density.shape or not is_call_to(density, where):
        return density
    return rewrite_bottom_up(density, lambda node: node.args[0] if is_call_to(node, min_element, max_element) else node)


def collect_log_jacobians(parameter_vector: OuterParameterVector, priors: Sequence[Expr] | None) -> list[Expr]:
    """Return the log-Jacobians of the elements of `parameter_vector` that occur in `priors`, or of all if None."""
    nodes = walk_nodes(priors or [])
    log_jacobians = []
    for parameter, transform in parameter_vector.transforms.items():
        parents = [node for node in nodes if parameter in node.args]
        if priors is not None and not parents:
            continue
        if transform.log_jacobian is None:
            raise FrmstanError(
                f"mle() does not support a prior for {parameter.name} in {parameter.section}. Use sample()."
            )
        if not transform.log_jacobian.depends_on_parameters:
            continue
        indices = [node.args[1] for node in parents if is_call_to(node, take) and isinstance(node.args[1], Const)]
        if priors is not None and len(indices) == len(parents) and transform.log_jacobian.shape:
            unique_indices = np.unique(np.hstack([index.value for index in indices])).tolist()
            log_jacobians.append(take_constant(transform.log_jacobian, unique_indices))
        else:
            log_jacobians.append(transform.log_jacobian)
    return log_jacobians


@dataclass(frozen=True, eq=False)
class ObjectivePoint:
    """The value of the objective at `x`, with the intermediate results that its derivatives need."""

    x: Array
    value: float
    loglik: float  # without priors
    conditional_mode: ConditionalMode | None
    density_inputs: list[tuple[RowLogDensity, list[Array]]]  # each density that is not integrated, and its input values

    @property
    def std_normal_effects(self) -> Array:
        """The conditional mode of the standard normal effects `u`, which is empty if there are none."""
        return self.conditional_mode.likelihood_state.std_normal_effects if self.conditional_mode else np.empty(0)

    @cached_property
    def gradient(self) -> Array:
        """The gradient of `value` with respect to `x`, or NaN if it cannot be computed."""
        gradient = np.zeros(len(self.x)) if math.isfinite(self.value) else np.full(len(self.x), np.nan)
        with np.errstate(all="ignore"):
            try:
                if self.conditional_mode:
                    self.conditional_mode.add_gradient(gradient)
                for density, values in self.density_inputs:
                    adjoints, _ = density.compute_adjoints(
                        values, np.zeros((density.predictor_count, density.predictor_count, 1))
                    )
                    for density_input, adjoint in zip(density.inputs, adjoints, strict=True):
                        density_input.accumulate_gradient(self.x, adjoint, gradient)
            except np.linalg.LinAlgError:  # a covariance matrix is numerically singular
                gradient[:] = np.nan
        return gradient

    def estimate_information(self) -> Array:
        """Return a cheap estimate of the negative Hessian. It is exact with affine inputs and no random effects."""
        with np.errstate(all="ignore"):
            matrices = [density.estimate_information(self.x, values) for density, values in self.density_inputs]
            if self.conditional_mode:
                matrices.append(self.conditional_mode.estimate_information())
            return np.sum(matrices, axis=0)
