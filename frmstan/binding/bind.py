"""The entry point of binding: builds a model's IR from its responses, terms, families and priors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.dpars import add_free_dpar
from frmstan.binding.rescor import CorrelatedResiduals, ResponseMarginal, resolve_rescor
from frmstan.binding.response_builder import LIKELIHOOD_SECTION, ResponseBuilder
from frmstan.binding.response_formulas import ResponseFormulas
from frmstan.binding.spec import ModelSpecification
from frmstan.binding.submodel import Submodel
from frmstan.binding.user_code import DISTRIBUTION_ARITIES, UserCodeBinder
from frmstan.binding.variable_order import arrange_variables
from frmstan.data.data2 import get_data2_matrices
from frmstan.data.response_subsets import ResponseColumns, build_training_frames
from frmstan.data.table import ROW_NAMES_COLUMN, Table
from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.families.distributions.primitive import BoundDistribution
from frmstan.families.dpars import NU
from frmstan.families.registry import to_family
from frmstan.formula.model_formula import MultivariateFormula
from frmstan.ir.expr import Expr, Size
from frmstan.ir.model import Density, ModelIR
from frmstan.priors.key import PriorKey
from frmstan.terms.assembly import build_terms
from frmstan.terms.autocor.term import compute_row_sort_keys
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.group.covariance_builder import add_correlation_cholesky
from frmstan.terms.registry import get_parameter_classes, get_term_kinds
from frmstan.terms.validation import reject_nested_terms
from frmstan.user_code.scope import UserScope


def bind_model(specification: ModelSpecification, table: Table, transform_state: TransformState) -> BoundModel:
    """Bind `specification` to `table`. Entries of `transform_state` are reused, and newly fitted ones are added."""
    formula, family, priors = specification.formula, specification.family, specification.priors
    contrasts, is_prior_only = specification.contrasts, specification.sample_prior == "only"
    is_multivariate = len(formula.formulas) > 1
    columns = tuple(name for name in table.column_names if name != ROW_NAMES_COLUMN)  # '.' expands to these
    table = table.add_row_names_column() if get_data2_matrices(transform_state) else table
    responses = [
        ResponseFormulas(
            univariate,
            to_family(univariate.family or family),
            columns,
            univariate.response_name if is_multivariate else "",
        )
        for univariate in formula.formulas
    ]
    has_rescor = isinstance(formula, MultivariateFormula) and resolve_rescor(responses, formula.rescor)
    response_columns = [_collect_response_columns(response, table, transform_state) for response in responses]
    full_frame, *frames = build_training_frames(table, response_columns, transform_state, contrasts)
    row_count = Size("N", full_frame.row_count, "rows")
    main_terms = [(response.terms["mu"], frame) for response, frame in zip(responses, frames, strict=True)]
    is_first_revision = transform_state.is_first_revision
    row_sort_keys = None if is_first_revision else compute_row_sort_keys(main_terms, len(full_frame.table))
    user_scope = UserScope(specification.stanvars, priors.unchecked, DISTRIBUTION_ARITIES)
    builder = ModelBuilder(full_frame, row_count, priors, user_scope, get_parameter_classes(), row_sort_keys)
    has_shared_nu = has_rescor and responses[0].family.name == "student"
    shared_dpars = {"nu": add_free_dpar(NU, None, {}, builder)} if has_shared_nu else {}
    response_builders = []
    for response, frame in zip(responses, frames, strict=True):
        response_row_count = row_count if frame is full_frame else Size(f"N_{response.resp}", frame.row_count, "rows")
        is_cyclic = "mi" in response.response_spec.additions and _has_cyclic_dependency(response, responses)
        response_builders.append(ResponseBuilder(response, frame, response_row_count, builder, shared_dpars, is_cyclic))
    build_terms(
        [predictor for response_builder in response_builders for predictor in response_builder.predictor_builders],
        {response_builder.builder.resp: response_builder.get_residual_sd for response_builder in response_builders},
    )
    user_code_binder = UserCodeBinder(builder, response_builders, is_prior_only, len(table))
    user_code_binder.add_predictor_terms()

    submodels, likelihoods, missing_response_densities = {}, [], []
    for response_builder in response_builders:
        submodels[response_builder.name], densities, latent_log_densities = response_builder.build_submodel(has_rescor)
        likelihoods += densities
        missing_response_densities += latent_log_densities
    rescor = None
    if has_rescor:
        rescor = _bind_rescor(submodels, shared_dpars.get("nu"), response_builders[0].additions.weights, builder)
        likelihoods += [
            Density("likelihood", log_density, section=LIKELIHOOD_SECTION)
            for log_density in rescor.build_log_density_terms([*submodels])
        ]
        joint_statement = rescor.to_statement()
        for response_builder in response_builders:
            log_lik = submodels[response_builder.name].response.likelihood.expr
            additions = response_builder.additions.describe_additions()
            builder.annotate(log_lik, joint_statement, *additions, replaces=likelihoods)
        missing_response_densities = [rescor.build_missing_response_density()] if rescor.imputed_responses else []
    if is_prior_only:
        likelihoods = [
            Density("latent", log_density, section="missing values") for log_density in missing_response_densities
        ]
    for density in likelihoods:
        builder.add_density(density)
    builder.prior_resolver.validate_user_priors(allows_ignored=is_first_revision)
    ir_responses = tuple(submodel.response for submodel in submodels.values())
    user_effects = user_code_binder.add_remaining_code(ir_responses, specification.sample_prior == "yes")
    ir = replace(builder.build_ir(ir_responses), user_effects=user_effects)
    _validate_model(ir, builder, is_prior_only)
    ir = replace(ir, variables=arrange_variables(ir.variables))
    has_proper_priors = not builder.improper_priors
    return BoundModel(
        specification,
        ir,
        full_frame,
        builder.prior_resolver,
        submodels,
        rescor,
        tuple(missing_response_densities),
        has_proper_priors,
    )


def _collect_response_columns(
    response: ResponseFormulas, table: Table, transform_state: TransformState
) -> ResponseColumns:
    """Return the expressions that `response` evaluates on `table`: required, nullable and grouping expressions."""
    group_terms = [term for terms in response.terms.values() for term in terms.group_terms if not term.options.by]
    groupings = [
        nodes
        for term in group_terms
        for nodes in (zip(term.grouping) if term.options.is_multi_membership else [term.grouping])
    ]
    hooks = [kind.find_optional_columns for kind in get_term_kinds() if kind.find_optional_columns]
    optional_columns = (
        node for hook in hooks for terms in response.terms.values() for node in hook(terms, table, transform_state)
    )
    required, optional = (
        response.required_expressions,
        [*response.response_spec.nullable_expressions, *optional_columns],
    )
    for node in (*required, *optional, *(node for nodes in groupings for node in nodes)):
        reject_nested_terms(node)
    subset = response.response_spec.get_addition_argument("subset")
    return ResponseColumns(response.resp, subset, required, optional, groupings)


def _has_cyclic_dependency(response: ResponseFormulas, responses: Sequence[ResponseFormulas]) -> bool:
    """Check whether `response` depends on itself through the `mi()` terms of other `responses`.

    Raise an error if it has an `mi()` term of itself.
    """
    node, dependencies = response.response_spec.response, set(response.imputed_predictors)
    if node in dependencies:
        raise node.build_error("A response cannot be its own predictor. Remove its mi() term.")
    for _ in responses:
        dependencies |= {
            predictor
            for other in responses
            if other.response_spec.response in dependencies
            for predictor in other.imputed_predictors
        }
    return node in dependencies


def _bind_rescor(
    submodels: Mapping[str, Submodel], nu: Expr | None, weights: Expr, builder: ModelBuilder
) -> CorrelatedResiduals:
    """Add the residual correlations of `submodels` to `builder`. `nu` is None for gaussian responses."""
    imputed_responses = {
        name: submodel.imputed_response
        for name, submodel in submodels.items()
        if submodel.imputed_response and submodel.imputed_response.take_latent_rows
    }
    marginals = {
        name: ResponseMarginal(
            imputed_responses[name].complete_values if name in imputed_responses else submodel.response.observed,
            *cast(BoundDistribution, submodel.response.distribution).arguments[-2:],
        )
        for name, submodel in submodels.items()
    }
    cholesky_factor = add_correlation_cholesky(
        builder, PriorKey("rescor"), [*submodels], "residuals", "residual correlations"
    )
    return CorrelatedResiduals(marginals, cholesky_factor, nu, weights, imputed_responses)


def _validate_model(ir: ModelIR, builder: ModelBuilder, is_prior_only: bool) -> None:
    """Raise an error if `ir` has duplicate labels or no parameters, or `is_prior_only` with an improper prior.

    Warn if a group-level sd has a flat prior.
    """
    label_counts = Counter(label for variable in ir.variables for label in variable.labels)
    if duplicates := [label for label, count in label_counts.items() if count > 1]:
        raise FrmstanError(
            f"Two parameters would both be called {format_names(duplicates)}. Rename one of the columns."
        )
    if not ir.parameters:
        raise FrmstanError("The model has nothing to estimate. Add an intercept or a predictor, or free a parameter.")
    improper_keys = builder.improper_priors
    if is_prior_only and improper_keys:
        classes = dict.fromkeys(f"{key.class_} of {key.prefix}" if key.prefix else key.class_ for key in improper_keys)
        coefs = [key.coef for key in improper_keys if key.coef]
        coef_text = f" (coefficients {format_names(coefs)})" if coefs else ""
        raise FrmstanError(
            f"The priors cannot be sampled, because some are not proper: those of class {format_names(classes)}"
            f"{coef_text} are flat. Give them a prior with set_prior()."
        )
    if builder.prior_resolver.has_flat_defaults and any(key.class_ == "sd" for key in improper_keys):
        emit_warning(
            'With prior="flat" only the likelihood limits the group-level sds from above. With few groups the '
            "posterior can be improper, and R-hat will not reveal that. Prefer the default priors."
        )
