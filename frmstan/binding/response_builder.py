"""Builds the IR of one response: first its predictor builders, then its distribution and likelihood."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from string import digits
from typing import Any

from frmstan.binding.dpars import (
    add_derived_dpar,
    add_fixed_dpar,
    add_free_dpar,
    expand_dpars,
    get_reference_category_index,
)
from frmstan.binding.family_parameters.baseline_hazard import bind_baseline_hazard
from frmstan.binding.family_parameters.mixture import (
    add_ordered_intercepts_inverse,
    bind_mixture_weights,
    bind_ordered_intercepts,
)
from frmstan.binding.family_parameters.thresholds import bind_cutpoints, bind_thresholds
from frmstan.binding.nonlinear import NonlinearTranslator
from frmstan.binding.response.additions import AdditionTerms
from frmstan.binding.response.missing_values import (
    bind_imputed_response,
    build_measurement_densities,
    build_observed_log_lik,
)
from frmstan.binding.response.observations import bind_observations
from frmstan.binding.response_formulas import ResponseFormulas
from frmstan.binding.submodel import Submodel
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import FrmstanError, format_suggestion
from frmstan.families.dpars import Dpar
from frmstan.families.links import LINKS
from frmstan.families.stan_family import FamilyContext
from frmstan.families.stan_family_functions import resolve_joint_density
from frmstan.formula.syntax import Node, find_variable_names
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Expr, Parameter, Size, const, let, sum_exprs
from frmstan.ir.functions.elementwise import sqrt, square
from frmstan.ir.model import Density, Predictor, Response
from frmstan.ir.notation import Notation, describe_distribution
from frmstan.priors.default_scales import ResponseScales
from frmstan.terms.assembly import build_likelihood_transform
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.group.covariance_builder import add_correlation_cholesky
from frmstan.terms.term_kind import PredictorBuilder

LIKELIHOOD_SECTION = "likelihood"


class ResponseBuilder:
    """A builder that adds one response to the model of `model_builder`.

    The terms are added to its `predictor_builders` before `build_submodel` is called. `shared_dpars` are the parameters
    that all responses have in common. `has_cyclic_dependency` is true if the response depends on itself through `mi()`
    terms.
    """

    def __init__(
        self,
        formulas: ResponseFormulas,
        frame: ModelFrame,
        row_count: Size,
        model_builder: ModelBuilder,
        shared_dpars: Mapping[str, Expr],
        has_cyclic_dependency: bool,
    ) -> None:
        self.response_formulas, self.response_spec = formulas, formulas.response_spec
        self.formula, self.family = formulas.formula, formulas.family
        family = self.family
        self.observations = observations = bind_observations(self.response_spec, family, frame, row_count)
        self.additions = AdditionTerms(self.response_spec, frame, row_count)
        scales = ResponseScales(
            observations.name, observations.prior_scale_values, family.prior_link, frame.transform_state, formulas.resp
        )
        link = "identity" if family.components else family.link
        self.builder = model_builder.copy_for_response(formulas.resp, frame, row_count, scales, link)
        self._expanded_dpars = expand_dpars(family, observations.categories)
        self._dpars = {dpar.name: dpar for dpars in self._expanded_dpars.values() for dpar in dpars}
        component_numbers = range(1, len(family.components) + 1)
        self._mean_names = [f"mu{k}" for k in component_numbers] or [dpar.name for dpar in self._expanded_dpars["mu"]]
        self._mixture_weight_names = [f"theta{k}" for k in component_numbers]
        self._sigma_names = [name for name in self._dpars if name.rstrip(digits) == "sigma"]
        self._specified_names = (*self.formula.predictors, *self.formula.constants, *self.formula.equated_dpars)
        self._validate_parameter_names()
        # Maps each parameter to the name of its formula. A category or component without one uses the main formula.
        self._formula_names = {name: "mu" for name in self._mean_names if name not in self._specified_names}
        self._formula_names |= {
            name: name for name in self.formula.predictors if name in (*self._dpars, *formulas.nlpars)
        }
        nlpars = [Dpar(name, "", REAL, ("identity",), intercept_prior="") for name in formulas.nlpars]
        self.predictor_builders = [
            self._make_predictor_builder(dpar)
            for dpar in (*self._dpars.values(), *nlpars)
            if dpar.name in self._formula_names
        ]
        self._dpar_values: dict[str, Expr] = {
            name: add_derived_dpar(self._dpars[name], value, "", self.builder) for name, value in shared_dpars.items()
        }
        self._extra_arguments: dict[str, Any] = {}
        self._ordered_intercepts: Parameter | None = None
        self._integer_covariates: list[Node] = []
        if "mi" in self.response_spec.additions:
            imputed = bind_imputed_response(
                self.response_spec, family, observations.observed, has_cyclic_dependency, self.builder
            )
            self.builder.add_imputed_response(self.response_spec.response, imputed)
        self._add_family_parameters()

    @property
    def name(self) -> str:
        return self.response_formulas.resp or self.observations.name

    def _make_predictor_builder(self, dpar: Dpar) -> PredictorBuilder:
        """Create the builder of the predictor of `dpar`, which may be a non-linear parameter."""
        formulas, formula_name = self.response_formulas, self._formula_names[dpar.name]
        is_nlpar = dpar.name in formulas.nlpars
        terms = formulas.terms[formula_name]
        if formula_name in formulas.nonlinear_formulas:
            terms = replace(terms, has_intercept=dpar.has_thresholds)
        is_centered = self.formula.center_overrides.get(
            formula_name, not is_nlpar and (self.formula.is_centered or formula_name != "mu")
        )
        covariates = formulas.nonlinear_covariates.get(formula_name, ())
        return PredictorBuilder(dpar, terms, is_centered, self.builder, is_nlpar, covariates)

    def _validate_parameter_names(self) -> None:
        """Raise an error if the formula predicts, fixes or equates a parameter for which that is not possible."""
        auxiliary_names, family_name = [name for name in self._dpars if name != "mu"], self.family.name
        for name in (name for name in self._specified_names if name != "mu"):
            if name in auxiliary_names and name in self.response_formulas.nlpars:
                raise FrmstanError(
                    f"'{name}' is a parameter of the {family_name} family, so a non-linear formula cannot use it. "
                    "Give the non-linear parameter another name."
                )
            if name not in (*auxiliary_names, *self.response_formulas.nlpars):
                remedy = (
                    format_suggestion(name, auxiliary_names)
                    if auxiliary_names
                    else "It has only a mean, which the first formula specifies."
                )
                if name in find_variable_names(self.formula.predictors["mu"]):
                    remedy = "If the first formula is non-linear, set nl=True."
                raise FrmstanError(f"The {family_name} family has no parameter '{name}'. {remedy}")
        if {*self._sigma_names} & {*self._specified_names} and not self.additions.is_sigma_estimated:
            raise FrmstanError(
                "With se() the model has no parameter sigma. To estimate sigma as well, write se(..., sigma = TRUE)."
            )
        for name, target in self.formula.equated_dpars.items():
            is_same_class = name.rstrip(digits) == target.rstrip(digits) and target in auxiliary_names
            if not is_same_class or target in (*self._specified_names, *self._mean_names, *self._mixture_weight_names):
                raise FrmstanError(
                    f"{name} cannot be set equal to '{target}'. Only estimated parameters of the same class that have "
                    'no formula can be equated, as in sigma2 = "sigma1". Means and mixture weights cannot.'
                )

    def _add_family_parameters(self) -> None:
        """Add the family's non-scalar parameters, such as thresholds, a baseline hazard or a correlation matrix."""
        observations, arguments, builder = self.observations, self._extra_arguments, self.builder
        if self.family.get_option("order") == "mu":
            self._ordered_intercepts = bind_ordered_intercepts(
                self._mean_predictor_builders, len(self._mean_names), builder
            )
        for name in self.family.extra_parameters:
            match name:
                case "thresholds" | "ordered thresholds":
                    assert observations.threshold_counts is not None
                    threshold_type, is_ordered = str(self.family.get_option("threshold")), name == "ordered thresholds"
                    arguments["thresholds"] = bind_thresholds(
                        self.predictor_builders[0], observations.threshold_counts, threshold_type, is_ordered, builder
                    )
                    arguments["link"] = self.family.link
                case "cutpoints":
                    arguments[name] = bind_cutpoints(builder)
                case "baseline":
                    arguments[name] = bind_baseline_hazard(self.response_spec, observations.observed, builder)
                case "correlation":
                    labels = [dpar.name.removeprefix("mu") for dpar in self._expanded_dpars["mu"]]
                    if len(labels) < 2:
                        raise self.response_spec.response.build_error(
                            f"The {self.family.name} family needs at least three categories. "
                            "With two categories, use the Beta or dirichlet family."
                        )
                    arguments[name] = add_correlation_cholesky(
                        builder, builder.make_prior_key("lncor"), labels, "ratios", "log ratios"
                    )

    @property
    def _mean_predictor_builders(self) -> list[PredictorBuilder]:
        return [predictor for predictor in self.predictor_builders if predictor.dpar.name in self._mean_names]

    def get_residual_sd(self) -> Expr | None:
        """Return `sigma`, or None if the family has no `sigma` or it has a formula."""
        if "sigma" not in self._dpars or "sigma" in self.formula.predictors:
            return None
        return self._resolve_scalar_dpar(self._dpars["sigma"])

    def build_submodel(self, has_rescor: bool) -> tuple[Submodel, list[Density], list[Expr]]:
        """Return the submodel, its likelihood densities, and the log densities of its latent response values.

        With `has_rescor`, the densities omit this response's likelihood, which the joint likelihood replaces.
        """
        node = self.response_spec.response
        transform = build_likelihood_transform(self.predictor_builders, self.family.name, node)
        submodel, densities = self._build_independent_submodel()
        response, imputed = submodel.response, submodel.imputed_response
        likelihood, latent_log_densities = response.likelihood, []
        if transform and has_rescor:
            raise node.build_error(
                "A residual correlation structure cannot be combined with residuals that are correlated across "
                "responses. Add set_rescor(FALSE)."
            )
        if transform and imputed and imputed.take_latent_rows:
            raise node.build_error(
                "A residual correlation structure cannot be combined with mi(). "
                "Remove one, or model time with a term such as gp()."
            )
        independent_log_lik = likelihood.expr
        if transform:
            response, likelihood = transform(response)
        if imputed and imputed.take_latent_rows:
            log_likelihood = self.additions.build_weighted_log_lik(response.distribution, imputed.complete_values)
            likelihood = replace(likelihood, expr=log_likelihood)
            densities += build_measurement_densities(imputed)
            latent_log_densities.append(imputed.take_latent_rows(log_likelihood))
        if (joint_log_density := resolve_joint_density(likelihood.expr)) is not likelihood.expr:
            likelihood = replace(likelihood, expr=joint_log_density)
        if response.likelihood.expr is independent_log_lik:
            self._annotate_likelihood(submodel, [*densities, likelihood])
        if not has_rescor:
            densities.append(likelihood)
        return replace(submodel, response=response), densities, latent_log_densities

    def _annotate_likelihood(self, submodel: Submodel, densities: list[Density]) -> None:
        """Set the notation of the likelihood of `submodel`, whose rows are independent. It replaces `densities`."""
        response, imputed = submodel.response, submodel.imputed_response
        y = imputed.complete_values if imputed else response.observed
        statement = Notation("{} ~ {}", y, describe_distribution(response.distribution, y))
        self.builder.annotate(
            response.likelihood.expr, statement, *self.additions.describe_additions(), replaces=densities
        )

    def _build_independent_submodel(self) -> tuple[Submodel, list[Density]]:
        """Return the submodel with independent rows, and the densities that keep parameters in their domains."""
        builder, observations, guards = self.builder, self.observations, []
        if self._ordered_intercepts is not None:
            add_ordered_intercepts_inverse(self._ordered_intercepts, self._mean_predictor_builders, builder)
        predictors, link_scale_values = self._build_predictors()
        if self._mixture_weight_names:
            self._dpar_values |= bind_mixture_weights(
                self._mixture_weight_names, link_scale_values, self.formula.constants, builder
            )
        for name, dpar in self._dpars.items():
            if name not in link_scale_values or name in self._mixture_weight_names:
                self._resolve_scalar_dpar(dpar)
                continue
            link = LINKS["identity" if dpar.has_joint_link else dpar.link]
            self._dpar_values[name] = link.inverse(link_scale_values[name])
            if not dpar.domain.is_superset(link.inverse_range):
                comment = f"the {link.name} link does not keep {name} in range"
                guard = dpar.domain.build_support_guard(self._dpar_values[name])
                guards.append(Density("likelihood", guard, comment, LIKELIHOOD_SECTION))
        distribution = self.family.distribution_factory(**self._collect_distribution_arguments())
        component_log_probabilities = ()
        if self.family.components:
            distribution = replace(
                distribution, components=tuple(map(self.additions.apply_truncation, distribution.components))
            )
            component_log_probabilities = distribution.build_weighted_log_probs(
                lambda component: self.additions.build_unweighted_log_lik(component, observations.observed)
            )
        else:
            distribution = self.additions.apply_truncation(distribution)
        dpars = {name: self._dpar_values[name] for name in self._dpars}
        if thresholds := self._extra_arguments.get("thresholds"):
            dpars["mu"] += thresholds.centering_shift  # the reported thresholds are for uncentered predictors
        build_log_lik = partial(self.additions.build_weighted_log_lik, distribution)
        imputed = builder.get_imputed_response(self.response_spec.response)
        pointwise_log_lik = (
            build_observed_log_lik(imputed, build_log_lik)
            if imputed and imputed.take_latent_rows
            else build_log_lik(observations.observed)
        )
        response = Response(
            self.name,
            builder.row_count,
            observations.observed,
            observations.categories,
            self.family.name,
            {name: dpar.link if name in link_scale_values else "identity" for name, dpar in self._dpars.items()},
            dpars,
            predictors,
            distribution,
            Density("likelihood", pointwise_log_lik, section=LIKELIHOOD_SECTION),
        )
        submodel = Submodel(
            self.formula,
            self.family,
            builder.frame,
            tuple(self.predictor_builders),
            response,
            link_scale_values,
            self.response_formulas.nlpars,
            component_log_probabilities,
            imputed,
            tuple(self._integer_covariates),
        )
        return submodel, guards

    def _build_predictors(self) -> tuple[dict[str, Predictor], dict[str, Expr]]:
        """Return the linear predictors, and the link-scale value of every formula.

        A non-linear formula has no linear predictor, except for the sum of its autocorrelation terms.
        """
        nonlinear_formulas, nlpars = self.response_formulas.nonlinear_formulas, self.response_formulas.nlpars
        predictors = {}
        values: dict[str, Expr] = {
            name: const(constant) for name, constant in self.formula.constants.items() if name in nlpars
        }
        for predictor_builder in self.predictor_builders:
            name = predictor_builder.dpar.name
            if self._formula_names[name] not in nonlinear_formulas:
                predictors[name] = _build_predictor(predictor_builder, _format_symbol_name(predictor_builder))
                values[name] = predictors[name].symbol
        nlpar_values = {name: values[name] for name in nlpars if name in values}
        translate = NonlinearTranslator(nlpar_values, self.builder)
        for formula_name, node in nonlinear_formulas.items():
            for predictor_builder in self.predictor_builders:
                name = predictor_builder.dpar.name
                if self._formula_names[name] != formula_name:
                    continue
                value = translate(node, formula_name not in self.formula.unlooped_parameters)
                if predictor_builder.terms:
                    autocor = _build_predictor(predictor_builder, predictor_builder.format_name("autocor"))
                    predictors[f"autocor of {name}"] = autocor
                    value += autocor.symbol
                values[name] = let(_format_symbol_name(predictor_builder), value, str(node))
                if predictor_builder.is_nlpar:
                    nlpar_values[formula_name] = values[formula_name]
        self._integer_covariates = translate.integer_covariates
        return predictors, values

    def _resolve_scalar_dpar(self, dpar: Dpar) -> Expr:
        """Return the value of `dpar`. On first use, add it to the model as a fixed, equated or free parameter."""
        name, values, builder = dpar.name, self._dpar_values, self.builder
        if name in values:
            return values[name]
        if name in self.formula.constants:
            values[name] = add_fixed_dpar(dpar, self.formula.constants[name], builder)
        elif target := self.formula.equated_dpars.get(name):
            target_value = self._resolve_scalar_dpar(self._dpars[target])
            values[name] = add_derived_dpar(dpar, target_value, "set equal by the formula", builder)
        elif (default := self._get_default_constant(dpar)) is not None:
            values[name] = add_fixed_dpar(dpar, default, builder, is_user_value=False)
        else:
            values[name] = add_free_dpar(dpar, self.observations.observed, values, builder)
        return values[name]

    def _get_default_constant(self, dpar: Dpar) -> float | None:
        """Return the value at which `dpar` is fixed by default, or None if it is estimated or the formula sets it."""
        if dpar.name in self._specified_names:
            return None
        return 0 if dpar.name in self._sigma_names and not self.additions.is_sigma_estimated else dpar.fixed_value

    def _collect_distribution_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of the family's `distribution_factory`."""
        arguments = {**self.additions.distribution_arguments, **self._extra_arguments}
        for dpar in self.family.dpars:
            values = [self._dpar_values[expanded.name] for expanded in self._expanded_dpars[dpar.name]]
            arguments[dpar.name] = values if dpar.per_category else values[0]
            if (default := self._get_default_constant(dpar)) is not None:
                arguments[dpar.name] = const(default)
        if se := self.additions.standard_errors:
            arguments |= {
                name: sqrt(square(arguments[name]) + square(se)) if self.additions.is_sigma_estimated else se
                for name in self._sigma_names
            }
        if self.family.support.kind not in ("number", "binary"):
            arguments["rows"] = self.observations.observed
        if self.family.has_stan_functions:
            arguments["family_context_"] = FamilyContext(self.builder.user_scope, self.observations.observed)
        if "refcat" in self.family.option_choices:
            arguments["reference"] = get_reference_category_index(self.family, self.observations.categories)
        return arguments


def _format_symbol_name(predictor_builder: PredictorBuilder) -> str:
    """Return the Stan name of the link-scale value of `predictor_builder`, such as `mu` or `log_sigma`."""
    dpar = predictor_builder.dpar
    return predictor_builder.model_builder.format_name(
        dpar.name if dpar.link == "identity" or dpar.has_joint_link else f"{dpar.link}_{dpar.name}"
    )


def _build_predictor(predictor_builder: PredictorBuilder, name: str) -> Predictor:
    """Return the sum of the terms of `predictor_builder` as a predictor with the Stan name `name`."""
    terms = tuple(predictor_builder.terms)
    symbol = let(name, sum_exprs(term.expr for term in terms))
    return Predictor(predictor_builder.dpar.name, predictor_builder.prefix, symbol, terms)
