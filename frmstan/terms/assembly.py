"""The functions that call the hooks of every kind of term on a model's predictors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from frmstan.errors import capture_warnings
from frmstan.formula.syntax import Node
from frmstan.ir.expr import Expr
from frmstan.terms.registry import get_term_kinds
from frmstan.terms.term_kind import LikelihoodTransform, PredictorBuilder
from frmstan.terms.validation import reject_numeric_powers


def build_terms(
    predictor_builders: Sequence[PredictorBuilder], residual_sd_getters: Mapping[str, Callable[[], Expr | None]]
) -> None:
    """Add all terms to `predictor_builders`.

    `residual_sd_getters` has a function for each response that returns its scalar sigma, which scales shrinkage priors.
    """
    builder = predictor_builders[0].model_builder
    for predictor_builder in predictor_builders:
        reject_numeric_powers(predictor_builder.formula_terms, predictor_builder.model_builder.frame)
    if builder.prior_resolver.has_shrinkage_prior:
        _add_shrinkage_groups(predictor_builders, residual_sd_getters)
    _call_build_hooks(predictor_builders)
    builder.finalize_shrinkage_groups()


def build_likelihood_transform(
    predictor_builders: Sequence[PredictorBuilder], family_name: str, response: Node
) -> LikelihoodTransform | None:
    """Call the `transform_likelihood` hooks on the `predictor_builders` of `response`; return the transform, if any."""
    hooks = (kind.transform_likelihood for kind in get_term_kinds() if kind.transform_likelihood)
    transforms = [transform for hook in hooks if (transform := hook(predictor_builders, family_name, response))]
    if len(transforms) > 1:
        raise response.build_error(f"{len(transforms)} terms replace the likelihood of this response. Keep only one.")
    return transforms[0] if transforms else None


def _add_shrinkage_groups(
    predictor_builders: Sequence[PredictorBuilder], residual_sd_getters: Mapping[str, Callable[[], Expr | None]]
) -> None:
    """Add a shrinkage group for each of `predictor_builders` that has parameters with a shrinkage prior.

    A dry run finds those parameters, because a joint prior needs all of them before it can scale the first.
    """
    dry_run_builder = predictor_builders[0].model_builder.copy_for_dry_run()
    dry_run_copies = {
        builder: dry_run_builder.copy_for_response(
            builder.resp, builder.frame, builder.row_count, builder.response_scales, builder.mean_link
        )
        for builder in dict.fromkeys(predictor.model_builder for predictor in predictor_builders)
    }
    dry_run_predictors = [
        replace(predictor, model_builder=dry_run_copies[predictor.model_builder], terms=[], special_columns={})
        for predictor in predictor_builders
    ]
    with capture_warnings():  # the actual build emits the same warnings
        _call_build_hooks(dry_run_predictors)
    builder_by_prefix = {predictor.prefix: predictor.model_builder for predictor in predictor_builders}
    for prefix, shrunk_parameters in dry_run_builder.get_shrunk_parameters().items():
        builder = builder_by_prefix[prefix]
        builder.add_shrinkage_group(prefix, shrunk_parameters, residual_sd_getters[builder.resp])


def _call_build_hooks(predictor_builders: Sequence[PredictorBuilder]) -> None:
    """Call each kind's `build` hook on `predictor_builders`: once per response, or once if it spans responses."""
    for kind in get_term_kinds():
        if kind.build is None:
            continue
        if kind.spans_responses:
            kind.build(predictor_builders, predictor_builders[0].model_builder)
            continue
        for builder in dict.fromkeys(predictor.model_builder for predictor in predictor_builders):
            kind.build([predictor for predictor in predictor_builders if predictor.model_builder is builder], builder)
