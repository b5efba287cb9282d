"""`ModelBuilder`, through which terms add data, parameters and priors to a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from frmstan.data.model_frame import ModelFrame
from frmstan.errors import FrmstanError
from frmstan.formula.syntax import Node
from frmstan.ir.constraints.bounds import ScaledReals
from frmstan.ir.constraints.simplex import Simplex, dirichlet
from frmstan.ir.expr import Array, Constraint, Data, Dim, Expr, Parameter, Size, Symbol, const, get_literal_value, let
from frmstan.ir.functions.arrays import stack, take_constant
from frmstan.ir.model import Density, ModelIR, PriorCode, PriorStatement, Response, UserFunctions, Variable
from frmstan.ir.parameter_class import ParameterClass
from frmstan.priors.default_scales import ResponseScales
from frmstan.priors.distribution import parse_prior
from frmstan.priors.key import PriorKey
from frmstan.priors.resolver import DefaultPrior, PriorResolver, ResolvedPrior
from frmstan.priors.user_priors import Priors
from frmstan.terms.accumulator import ModelAccumulator
from frmstan.terms.imputed_response import ImputedResponse
from frmstan.terms.shrinkage_group import ShrinkageGroup, get_class_name, select_shrinkable_classes
from frmstan.user_code.scope import UserScope

PRIOR_SECTION = "priors"


@dataclass(frozen=True)
class ParameterSpec:
    """The names, prior key and default prior of one scalar parameter."""

    label: str  # the parameter's name in brms
    prior_key: PriorKey
    default_prior: DefaultPrior
    shared_prior_name: str  # the name of the prior draws if the entire class has one prior: "b", "sd_Subject"
    stan_name: str = ""  # defaults to `label`
    multiplier: Expr | None = None  # the unit in which the parameter is sampled if it has no bounds


@dataclass
class DeferredPrior:
    """A `prior` that is Stan code, for the scalars and vectors `variates`, whose elements have `specs`."""

    prior: ResolvedPrior
    variates: list[Expr] = field(default_factory=list)
    specs: list[ParameterSpec] = field(default_factory=list)


@dataclass
class _PriorRecords:
    """The priors resolved so far. `shrunk_parameters` and `shrinkage_groups` are keyed by predictor prefix."""

    by_shared_prior_name: dict[str, list[tuple[ParameterSpec, ResolvedPrior]]] = field(default_factory=dict)
    improper_keys: list[PriorKey] = field(default_factory=list)
    deferred: dict[tuple[str, PriorKey], DeferredPrior] = field(default_factory=dict)  # by shared name and source key
    shrunk_parameters: dict[str, list[tuple[str, ResolvedPrior]]] = field(default_factory=dict)
    shrinkage_groups: dict[str, ShrinkageGroup] = field(default_factory=dict)


class ModelBuilder(ModelAccumulator):
    """A builder of a model's data, parameters and priors. Each response has a copy, with its own rows and scales.

    `row_sort_keys` has a key for each row of the table if the model sorts its rows by series and time.
    """

    def __init__(
        self,
        frame: ModelFrame,
        row_count: Size,
        priors: Priors,
        user_scope: UserScope,
        parameter_classes: Iterable[ParameterClass],
        row_sort_keys: Array | None = None,
    ) -> None:
        super().__init__()
        self.frame, self.row_count, self.user_scope = frame, row_count, user_scope
        self.response_scales, self.mean_link = ResponseScales("", None), "identity"
        self.resp = ""  # the response's name in a multivariate model
        self._shrinkable_classes = select_shrinkable_classes(parameter_classes)
        self.prior_resolver = PriorResolver(priors, self._shrinkable_classes, user_scope.data_values)
        self._row_sort_keys = row_sort_keys
        self._imputed_responses: dict[Node, ImputedResponse] = {}
        self._priors = _PriorRecords()
        self._is_dry_run = False

    def copy_for_response(
        self, resp: str, frame: ModelFrame, row_count: Size, response_scales: ResponseScales, mean_link: str
    ) -> ModelBuilder:
        """Return the builder of the response `resp`, which has the rows of `frame` and adds to the same model."""
        builder = copy(self)
        builder.resp, builder.frame, builder.row_count = resp, frame, row_count
        builder.response_scales, builder.mean_link = response_scales, mean_link
        return builder

    def copy_for_dry_run(self) -> ModelBuilder:
        """Return a builder that leaves this model unchanged, and records the parameters with a shrinkage prior."""
        builder = copy(self)
        builder._reset_collections()
        builder._priors, builder._is_dry_run = _PriorRecords(), True
        return builder

    @property
    def improper_priors(self) -> tuple[PriorKey, ...]:
        """The keys of the parameters whose prior is improper."""
        return tuple(self._priors.improper_keys)

    @property
    def deferred_priors(self) -> tuple[DeferredPrior, ...]:
        """The priors whose densities the caller must add, because they may name variables that are added later."""
        return tuple(self._priors.deferred.values())

    def add_improper_prior(self, prior_key: PriorKey) -> None:
        """Record that the prior of `prior_key` is improper."""
        self._priors.improper_keys.append(prior_key)

    def add_prior_density(self, log_density: Expr, prior: ResolvedPrior, code: PriorCode | None = None) -> None:
        """Add `log_density` as the density of `prior`, and record whether the user specified it, and any `code`."""
        comment = "set by the user" if prior.is_user_specified else "default"
        self.add_density(
            Density(
                "prior", log_density, comment, PRIOR_SECTION, is_user_prior=prior.is_user_specified, prior_code=code
            )
        )

    def add_imputed_response(self, response: Node, imputed_response: ImputedResponse) -> None:
        """Make `imputed_response` available to the terms `mi(response)`."""
        self._imputed_responses[response] = imputed_response

    def get_imputed_response(self, response: Node) -> ImputedResponse | None:
        """Return the model of the missing values of `response`, or None if it has no `mi()`."""
        return self._imputed_responses.get(response)

    def get_shrunk_parameters(self) -> Mapping[str, Sequence[tuple[str, ResolvedPrior]]]:
        """Return the label and prior of each shrunk parameter that a dry run found, by predictor prefix."""
        return self._priors.shrunk_parameters

    def add_shrinkage_group(
        self,
        prefix: str,
        shrunk_parameters: Sequence[tuple[str, ResolvedPrior]],
        get_residual_sd: Callable[[], Expr | None],
    ) -> None:
        """Add the joint prior of the `shrunk_parameters` of the predictor with `prefix`."""
        group = ShrinkageGroup(self, self._shrinkable_classes, shrunk_parameters, self.frame.row_count, get_residual_sd)
        self._priors.shrinkage_groups[prefix] = group

    def finalize_shrinkage_groups(self) -> None:
        """Add the inverse transforms of the shrinkage priors. All shrunk parameters must already be added."""
        for group in self._priors.shrinkage_groups.values():
            group.add_inverse_transform()

    def add_reported_scalar(
        self, class_: str, spec: ParameterSpec, comment: str = "", section: str = "", group: str = ""
    ) -> Symbol:
        """Add the parameter `spec` with its prior, and report it as a variable of `class_`."""
        symbol = self.add_scalar_parameter(spec, comment, section)
        self.add_variable(Variable(class_, symbol, (spec.label,), group))
        return symbol

    def add_reported_vector(
        self, class_: str, name: str, specs: Sequence[ParameterSpec], comment: str = "", section: str = ""
    ) -> Symbol:
        """Add `specs` with their priors as the vector `name`, and report it as a variable of `class_`."""
        symbol = self.add_vector_parameter(name, specs, comment, section)
        self.add_variable(Variable(class_, symbol, tuple(spec.label for spec in specs)))
        return symbol

    def get_row_numbers(self) -> Array:
        """Return brms's 1-based number for each row. brms sorts the rows by series and time if the model has those."""
        keys = (
            np.arange(self.frame.row_count)
            if self._row_sort_keys is None
            else self._row_sort_keys[self.frame.row_indices]
        )
        return np.argsort(np.argsort(keys)) + 1

    def make_prior_key(self, class_: str, coef: str = "", group: str = "") -> PriorKey:
        """Return the prior key for `class_`, `coef` and `group` in this response, outside its predictors."""
        return PriorKey(class_, coef, group, self.resp)

    def format_name(self, *words: str) -> str:
        """Join `words` with underscores, inserting the response's name after the first in a multivariate model."""
        return "_".join(filter(None, (words[0], self.resp, *words[1:])))

    def make_row_data(
        self, name: str, encode: Callable[[ModelFrame], Array], *column_dims: Dim, **data_fields: Any
    ) -> Data:
        """Return the data `name`, of shape (rows, *`column_dims`). `encode` computes it for training and new data."""
        return Data(name, encode(self.frame), shape=(self.row_count, *column_dims), encode=encode, **data_fields)

    def add_scalar_parameter(self, spec: ParameterSpec, comment: str = "", section: str = "") -> Symbol:
        """Add the parameter `spec` with its prior and return it, or return its value under a `constant()` prior."""
        prior = self.prior_resolver.register_parameter(spec.prior_key, spec.default_prior)
        name = spec.stan_name or spec.label
        if prior.distribution.constant_value is not None:
            return let(name, prior.distribution.constant_value, "fixed by its prior", section)
        if prior.distribution.is_constant and (code := prior.distribution.code):
            value = self.user_scope.environment.translate_expression(code, code.tokens[2:-1])
            return let(name, value, "fixed by its prior", section)
        if prior.distribution.shrinkage and (group := self._priors.shrinkage_groups.get(spec.prior_key.prefix)):
            return group.add_shrunk_parameters(name, [spec.label], False, comment, section)
        bounds = prior.bounds
        if spec.multiplier is not None and not bounds.finite_endpoints:
            bounds = ScaledReals(multiplier=spec.multiplier)
        parameter = Parameter(name, bounds, comment=comment, section=section)
        self.add_parameter(parameter)
        self._add_prior(parameter, [spec], prior)
        return parameter

    def add_vector_parameter(
        self,
        name: str,
        specs: Sequence[ParameterSpec],
        comment: str = "",
        section: str = "",
        constraint: Constraint | None = None,
    ) -> Symbol:
        """Add the parameters `specs` with their priors, and return them as the vector `name`.

        The vector is stacked from scalars if an element is constant, or if the elements differ in their bounds or
        shrinkage group. Otherwise it is one parameter, with `constraint` in place of the bounds if that is provided.
        """
        priors = [self.prior_resolver.register_parameter(spec.prior_key, spec.default_prior) for spec in specs]
        has_constant = any(prior.distribution.is_constant for prior in priors)
        if constraint and (has_constant or any(prior.bounds.finite_endpoints for prior in priors)):
            raise FrmstanError("Ordered thresholds cannot have bounds or be fixed. Use a narrow prior.")
        groups = [
            self._priors.shrinkage_groups.get(spec.prior_key.prefix) if prior.distribution.shrinkage else None
            for spec, prior in zip(specs, priors, strict=True)
        ]
        if has_constant or len(set(groups)) > 1 or any(prior.bounds != priors[0].bounds for prior in priors):
            scalars = [self.add_scalar_parameter(spec, "", section) for spec in specs]
            stacked = let(name, stack(*scalars), comment, section)
            element_by_scalar: dict[Expr, Expr] = {
                scalar: take_constant(stacked, index) for index, scalar in enumerate(scalars)
            }
            for scalar, element in element_by_scalar.items():
                if isinstance(scalar, Parameter):
                    self.add_inverse_transform(scalar, element)
            for group in filter(None, groups):
                group.substitute_reported_scales(element_by_scalar)
            return stacked
        if groups[0]:
            return groups[0].add_shrunk_parameters(name, [spec.label for spec in specs], True, comment, section)
        constraint = constraint or priors[0].bounds
        parameter = Parameter(name, constraint, shape=(len(specs),), comment=comment, section=section)
        self.add_parameter(parameter)
        indices_by_source_key: dict[PriorKey, list[int]] = {}
        for index, prior in enumerate(priors):
            indices_by_source_key.setdefault(prior.source_key, []).append(index)
        for indices in indices_by_source_key.values():
            elements = take_constant(parameter, indices if len(indices) > 1 else indices[0])
            self._add_prior(elements, [specs[index] for index in indices], priors[indices[0]])
        return parameter

    def add_simplex_parameter(
        self, name: str, prior_key: PriorKey, labels: Sequence[str], comment: str = "", section: str = ""
    ) -> Symbol:
        """Add the simplex `name`, whose elements have `labels`, with its Dirichlet prior.

        A `prior_key` with a `coef` does not inherit a class-level prior. A simplex of one element is the constant 1.
        """
        default_prior = DefaultPrior(parse_prior("dirichlet(1)"), is_classless=bool(prior_key.coef))
        prior = self.prior_resolver.register_parameter(prior_key, default_prior)
        size = len(labels)
        concentrations = prior.distribution.concentrations
        if concentrations and len(concentrations) not in (1, size):
            raise FrmstanError(
                f"{prior.distribution.text} has {len(concentrations)} values, but the simplex {prior_key} has "
                f"{size} elements. Give 1 value, or {size}."
            )
        if size == 1:
            return let(name, const([1]), comment, section)
        parameter = Parameter(name, Simplex(), shape=(size,), comment=comment, section=section)
        self.add_parameter(parameter)
        if concentrations:
            alphas = concentrations * (size // len(concentrations))
            self.add_prior_density(dirichlet(parameter, const(alphas)), prior)
            for label, alpha in zip(labels, alphas, strict=True):
                self.add_prior_statement(
                    PriorStatement(label, (label,), partial(_draw_dirichlet_marginal, alpha, sum(alphas) - alpha))
                )
        return parameter

    def build_ir(self, responses: tuple[Response, ...]) -> ModelIR:
        """Return the model of `responses`, with the prior statements of the scalars and vectors first."""
        ir = super().build_ir(responses)
        stanvars = self.user_scope.stanvars
        user_functions = UserFunctions(stanvars.functions_source, stanvars.function_names)
        return replace(ir, priors=(*self._build_prior_statements(), *ir.priors), user_functions=user_functions)

    def _build_prior_statements(self) -> list[PriorStatement]:
        """Return a statement per class, as brms does, or one per parameter if the priors within a class differ."""
        statements = []
        for shared_name, records in self._priors.by_shared_prior_name.items():
            is_shared = len({(prior.distribution, prior.bounds, prior.source_key.coef) for _, prior in records}) == 1
            is_shared &= not records[0][1].source_key.coef
            for statement_records in [records] if is_shared else [[record] for record in records]:
                first_spec, prior = statement_records[0]
                if prior.distribution.univariate:
                    labels = tuple(spec.label for spec, _ in statement_records)
                    draw: Callable[[np.random.Generator, int], Array] = partial(prior.distribution.draw, prior.bounds)
                    statements.append(PriorStatement(shared_name if is_shared else first_spec.label, labels, draw))
        return statements

    def _add_prior(self, value: Expr, specs: Sequence[ParameterSpec], prior: ResolvedPrior) -> None:
        """Record `prior` for `specs`, and add its log density at `value`, normalized for truncation at the bounds."""
        for spec in specs:
            self._priors.by_shared_prior_name.setdefault(spec.shared_prior_name, []).append((spec, prior))
            if prior.distribution.shrinkage:
                if not (self._is_dry_run and get_class_name(spec.label) in self._shrinkable_classes):
                    raise FrmstanError(
                        f"{prior.distribution.text} cannot be the prior for {spec.label}. Use another prior."
                    )
                self._priors.shrunk_parameters.setdefault(spec.prior_key.prefix, []).append((spec.label, prior))
        if prior.distribution.code:
            deferred = self._priors.deferred.setdefault(
                (specs[0].shared_prior_name, prior.source_key), DeferredPrior(prior)
            )
            deferred.variates.append(value)
            deferred.specs += specs
            return
        distribution = prior.distribution.univariate
        if distribution is None:
            self._collections.flat_priors[value] = prior.is_user_specified
            if len(prior.bounds.finite_endpoints) < 2:
                self._priors.improper_keys += [spec.prior_key for spec in specs]
            return
        self.add_prior_density(distribution.log_density(value), prior)
        if get_literal_value(log_mass := prior.distribution.build_log_mass(prior.bounds)) != 0:
            self.add_density(Density("prior", -len(specs) * log_mass, "truncation at the bounds", PRIOR_SECTION))


def _draw_dirichlet_marginal(alpha: float, other_alpha_sum: float, rng: np.random.Generator, count: int) -> Array:
    """Draw `count` values of the Dirichlet element with concentration `alpha`, which is beta distributed."""
    return rng.beta(alpha, other_alpha_sum, count)
