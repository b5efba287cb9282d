"""Adds the user's Stan code to a model, and records what that code leaves unknown about the model."""

import graphlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from frmstan.binding.response_builder import LIKELIHOOD_SECTION, ResponseBuilder
from frmstan.binding.stan_names import ModelNames, format_predictor_name
from frmstan.errors import FrmstanError
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS
from frmstan.families.distributions.primitive import BoundDistribution
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Data, Expr, Function, Parameter, get_concrete_shape, get_dim_size, get_literal_value
from frmstan.ir.model import Density, GenericTerm, PriorCode, PriorStatement, Response, UserCodeEffects, Variable
from frmstan.ir.parameter_class import LARGE_USER_CLASS, MAX_SUMMARY_SIZE, USER_CLASS
from frmstan.ir.traversal import find_nodes, has_any_node
from frmstan.priors.key import PriorKey
from frmstan.priors.quadrature import TabulatedDensity
from frmstan.priors.stan_densities import PriorTerms, add_univariate_terms, bind_distribution, build_prior_terms
from frmstan.terms.builder import PRIOR_SECTION, DeferredPrior, ModelBuilder
from frmstan.terms.term_kind import PredictorBuilder
from frmstan.user_code.blocks import DensityCall, Increment
from frmstan.user_code.scope import GENERATED_QUANTITIES, LIKELIHOOD_START, MODEL_END
from frmstan.user_code.values import USER_SECTION, StanType, StanValue, format_element_labels, take_training_rows

DISTRIBUTION_ARITIES = {name: len(primitive.parameter_names) for name, primitive in CONTINUOUS_DISTRIBUTIONS.items()}


class UserCodeBinder:
    """Adds the code in the `user_scope` of `builder`, once `response_builders` have their terms.

    `table_row_count` includes the rows that are dropped for missing values.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        response_builders: Sequence[ResponseBuilder],
        is_prior_only: bool,
        table_row_count: int,
    ) -> None:
        self._builder, self._scope, self._response_builders = builder, builder.user_scope, response_builders
        self._is_prior_only = is_prior_only
        self._row_counts = {get_dim_size(response.builder.row_count) for response in response_builders}
        self._effects: dict[str, str] = {}  # the fields of `UserCodeEffects`
        self._dependent_prior = ""  # the origin of a prior that has no independent draws
        self._prior_parents: dict[Parameter, set[Parameter]] = {}
        self._reject_misaligned_data(table_row_count)
        self._expose_model_names(())

    def add_predictor_terms(self) -> None:
        """Add a term to each linear predictor that the start of the likelihood block assigns to."""
        statements = self._scope.parse_stage(LIKELIHOOD_START)
        assignments = {name.text: statement for statement in statements for name in statement.assigned_names}
        predictors = {
            format_predictor_name(predictor): predictor
            for response in self._response_builders
            for predictor in response.predictor_builders
            if format_predictor_name(predictor) in assignments and _is_linear(predictor, response)
        }
        if not predictors:
            return
        for response in self._response_builders:
            response.get_residual_sd()  # adds sigma now, so that the code can read it
        self._expose_model_names(())
        response_names = {response.builder.format_name("Y") for response in self._response_builders}
        for statement in statements:
            if any(name.text in response_names for name in statement.free_names):
                self._record_effects(statement.location, "likelihood_change")
        initial_values = {}
        for name, predictor in predictors.items():
            shape = (get_dim_size(predictor.model_builder.row_count),)
            initial_values[name] = StanValue.from_array(f"initial_{name}", np.zeros(shape), StanType("vector", shape))
        for name, value in self._scope.modify_predictors(initial_values).items():
            origin, row_count = assignments[name].location, predictors[name].model_builder.row_count
            self._record_effects(origin, "addition", "predictor_change")
            message = (
                f"The model cannot predict other rows, because {origin} adds to {name} only for the training rows. "
                "Write that term in the formula, with nl=True if it is not linear."
            )
            predictors[name].terms.append(GenericTerm(take_training_rows(value, row_count, message)))

    def add_remaining_code(self, responses: tuple[Response, ...], needs_prior_draws: bool) -> UserCodeEffects:
        """Add the parameters, densities and outputs of the user's code to the model of `responses`.

        With `needs_prior_draws`, raise an error unless every prior can be sampled independently of the others.
        """
        builder, scope = self._builder, self._scope
        self._expose_model_names(responses)
        scope.validate_data()
        scope.run_through(MODEL_END)
        for deferred in builder.deferred_priors:
            self._add_deferred_prior(deferred, needs_prior_draws)
        for increment in scope.increments:
            self._add_increment(increment)
        self._add_parameters()
        scope.first_parameter = builder.first_parameter
        scope.run_through(GENERATED_QUANTITIES)
        for name, symbol, stan_type in scope.iterate_outputs():
            self._record_effects(f"the stanvar '{name}'", "addition")
            class_ = USER_CLASS if stan_type.size <= MAX_SUMMARY_SIZE else LARGE_USER_CLASS
            builder.add_variable(Variable(class_, symbol, format_element_labels(name, stan_type.shape)))
        try:
            graphlib.TopologicalSorter(self._prior_parents).prepare()
        except graphlib.CycleError as error:
            self._record_effects(f"the prior of '{error.args[1][0]}', which depends on itself,", "unnormalized_prior")
        if needs_prior_draws and self._dependent_prior:
            raise FrmstanError(
                f'sample_prior="yes" draws each parameter separately, but {self._dependent_prior} is not a normalized '
                'prior of one parameter with constant arguments. To sample the joint prior, use sample_prior="only".'
            )
        return UserCodeEffects(**self._effects)

    def _expose_model_names(self, responses: tuple[Response, ...]) -> None:
        """Let user code read the variables that the model has so far, which include the predictors of `responses`."""
        builder, scope = self._builder, self._scope
        get_names = cache(lambda: ModelNames(builder.build_ir(responses), self._response_builders, self._is_prior_only))
        scope.get_model_value = lambda name: get_names().get_value(name)

    def _record_effects(self, origin: str, *field_names: str) -> None:
        """Set the `field_names` of `UserCodeEffects` to `origin`, unless earlier code has set them."""
        self._effects = dict.fromkeys(field_names, origin) | self._effects

    def _add_deferred_prior(self, deferred: DeferredPrior, needs_prior_draws: bool) -> None:
        """Add the densities of `deferred` and its prior statements. `needs_prior_draws` verifies the latter."""
        builder, prior, specs = self._builder, deferred.prior, deferred.specs
        code, origin = prior.distribution.code, f"the prior for {prior.source_key}"
        assert code is not None
        terms = build_prior_terms(
            replace(code, origin=origin), deferred.variates, prior.bounds, self._scope.environment
        )
        if not terms.is_exchangeable:
            self._reject_reordered_intercept(specs[0].label, origin)
        for log_density in terms.log_densities:
            builder.add_prior_density(log_density, prior, PriorCode(prior.distribution.text, tuple(deferred.variates)))
        for log_mass in (log_mass for log_mass in terms.log_masses if get_literal_value(log_mass) != 0):
            builder.add_density(Density("prior", -log_mass, "truncation at the bounds", PRIOR_SECTION))
        if terms.table and not terms.is_normalized:
            # `lprior` omits this role, so only a marginal likelihood runs the quadrature.
            builder.add_density(Density("jacobian", -len(specs) * _define_log_mass(terms.table, origin)()))
        variates = find_nodes(Parameter, *deferred.variates)
        parents = {*find_nodes(Parameter, *terms.log_densities)} - {*variates}
        self._prior_parents |= dict.fromkeys(variates, parents)
        # The normalizing constants of ordered and doubly bounded parameters are derived from the forms of their priors.
        is_plain = code.tokens[0].text in CONTINUOUS_DISTRIBUTIONS and terms.samplers
        analyzed = find_nodes(Parameter, *terms.log_masses) + ([] if is_plain else variates)
        if not (terms.is_normalized or terms.table) or not all(map(_has_at_most_one_bound, analyzed)):
            self._record_effects(origin, "unnormalized_prior")
        if not terms.samplers or (needs_prior_draws and terms.table and not terms.table.is_normalized):
            self._dependent_prior = self._dependent_prior or origin
        is_name_used = any(item.name == specs[0].shared_prior_name for item in builder.build_ir(()).priors)
        if len(set(terms.samplers)) == 1 and not (prior.source_key.coef or is_name_used):
            labels = tuple(spec.label for spec in specs)
            builder.add_prior_statement(PriorStatement(specs[0].shared_prior_name, labels, terms.samplers[0]))
        else:
            for spec, sampler in zip(specs, terms.samplers, strict=False):
                builder.add_prior_statement(PriorStatement(spec.label, (spec.label,), sampler))

    def _reject_reordered_intercept(self, label: str, origin: str) -> None:
        """Raise an error if `label`, the first element of the prior `origin`, is not the first coefficient in brms."""
        for predictor in (item for response in self._response_builders for item in response.predictor_builders):
            if label == predictor.format_name("b", "Intercept") and not predictor.formula_terms.is_intercept_first:
                raise FrmstanError(
                    f"The order of the coefficients in {origin} is ambiguous. Write 0 + Intercept first in the formula."
                )

    def _add_increment(self, increment: Increment) -> None:
        """Add the density of `increment`, as part of the likelihood if it is in that block or reads a response."""
        term, statement, builder = increment.term, increment.statement, self._builder
        origin, log_density = statement.location, term
        if isinstance(term, DensityCall):
            distribution = bind_distribution(term.name, term.arguments, statement.snippet, statement.tokens[0].offset)
            log_density = distribution.log_density(term.variate)
        assert isinstance(log_density, Expr)
        self._record_effects(origin, "addition")
        observed = {response.observations.observed for response in self._response_builders}
        is_likelihood = increment.block == "likelihood" or has_any_node(log_density, observed)
        if is_likelihood or self._reads_row_data(log_density):
            self._record_effects(origin, "likelihood_change")
        comment = statement.text.rstrip("; \n") if isinstance(term, DensityCall) else ""
        if is_likelihood:
            if not self._is_prior_only:
                builder.add_density(Density("likelihood", log_density, comment, LIKELIHOOD_SECTION))
            return
        builder.add_density(Density("prior", log_density, comment, USER_SECTION, is_user_prior=True))
        if not (isinstance(term, DensityCall) and self._add_hyperprior(term.variate, distribution)):
            self._record_effects(origin, "unnormalized_prior")
            self._dependent_prior = self._dependent_prior or origin
            for parameter in find_nodes(Parameter, log_density):
                self._prior_parents.setdefault(parameter, set())

    def _add_hyperprior(self, variate: Expr, distribution: BoundDistribution) -> bool:
        """Normalize `distribution` if it is the first prior of the user's parameter `variate`. Return whether it is."""
        if not (
            isinstance(variate, Parameter)
            and isinstance(variate.constraint, Bounds)
            and variate in (item.symbol for item in self._scope.parameters)
            and variate not in self._prior_parents
            and all(len(argument.shape) <= len(variate.shape) for argument in distribution.arguments)
        ):
            return False
        add_univariate_terms(terms := PriorTerms(), distribution, variate, variate.constraint)
        if (log_mass := terms.log_masses[0]).depends_on_parameters:
            return False
        if get_literal_value(log_mass) != 0:
            self._builder.add_density(Density("prior", -log_mass, "truncation at the bounds", USER_SECTION))
        self._prior_parents[variate] = {*find_nodes(Parameter, *distribution.arguments)}
        for label, sampler in zip(
            format_element_labels(variate.name, get_concrete_shape(variate)), terms.samplers, strict=False
        ):
            self._builder.add_prior_statement(PriorStatement(label, (label,), sampler))
        if not terms.samplers:
            self._dependent_prior = self._dependent_prior or f"the prior of '{variate.name}'"
        return True

    def _add_parameters(self) -> None:
        """Add the user's parameters, and record those that have no prior."""
        builder = self._builder
        for symbol, parameter, inverse_transform, log_jacobian in self._scope.parameters:
            builder.add_parameter(parameter)
            if inverse_transform is not None:
                builder.add_inverse_transform(parameter, inverse_transform)
                builder.add_density(Density("jacobian", log_jacobian, f"transform of {symbol.name}", USER_SECTION))
            if parameter in self._prior_parents:
                continue
            if _has_at_most_one_bound(parameter):
                builder.add_improper_prior(PriorKey(USER_CLASS, symbol.name))
            elif inverse_transform is not None or not isinstance(parameter.constraint, Bounds):
                self._record_effects(f"the flat prior of '{symbol.name}'", "unnormalized_prior")

    def _reads_row_data(self, expr: Expr) -> bool:
        """Return whether `expr` reads user data that has a value for each row, and so may hold the responses."""
        values = self._scope.environment.values.values()
        row_data = {
            value.expr
            for value in values
            if isinstance(value.expr, Data) and {*value.stan_type.shape[:1]} & self._row_counts
        }
        return has_any_node(expr, row_data)

    def _reject_misaligned_data(self, table_row_count: int) -> None:
        """Raise an error if user data has `table_row_count` rows, of which the model has dropped some."""
        row_count = get_dim_size(self._builder.row_count)
        for name, value in self._scope.data_values.items():
            if value.stan_type.shape[:1] == (table_row_count,) and table_row_count != row_count:
                raise FrmstanError(
                    f"The stanvar '{name}' has {table_row_count} rows, but the model uses only {row_count} rows of the "
                    "data. Drop the rows with missing values from both."
                )


def _is_linear(predictor: PredictorBuilder, response: ResponseBuilder) -> bool:
    """Return whether `predictor` of `response` has a linear formula. All means may share the formula of `mu`."""
    name = predictor.dpar.name
    formula_name = name if name in response.formula.predictors else "mu"
    return formula_name not in response.response_formulas.nonlinear_formulas


def _has_at_most_one_bound(parameter: Parameter) -> bool:
    return isinstance(parameter.constraint, Bounds) and len(parameter.constraint.finite_endpoints) < 2


def _define_log_mass(table: TabulatedDensity, origin: str) -> Function:
    """Define a function without arguments that returns the log probability of `table`, the prior `origin`."""

    def compute_log_mass() -> Array:
        if not table.is_normalized:
            raise FrmstanError(
                f"A marginal likelihood needs normalized priors, but {origin} does not integrate to 1. Include all "
                "constants in its _lpdf function."
            )
        return np.array([table.compute_log_mass()])

    return Function("log_prior_mass", 0, compute_log_mass, shape=lambda: ())
