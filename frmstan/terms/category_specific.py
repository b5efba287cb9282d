"""Category-specific effects: in an ordinal model, `cs(x)` has a coefficient for each threshold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from frmstan.data.model_frame import ModelFrame
from frmstan.formula.syntax import Call, Node, find_variable_names
from frmstan.formula.term_algebra import ExpandedTerms, expand_terms
from frmstan.ir.expr import Array, Expr, const
from frmstan.ir.parameter_class import COEFFICIENT_SECTION, ParameterClass
from frmstan.ir.prediction_hooks import EffectPlotSpec
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.population import get_population_covariates, make_design_cache
from frmstan.terms.term_kind import PredictorBuilder, TermKind, find_term_calls
from frmstan.terms.validation import reject_numeric_powers

_FUNCTION_NAMES = ("cs", "cse")
_SECTION = "category-specific effects"


@dataclass(frozen=True, eq=False)
class _PlotOnlyTerm:
    """A zero addend that lists `cs()` in effect plots. The effects themselves are added to the thresholds."""

    plot_spec: EffectPlotSpec
    expr: Expr = const(0)  # noqa: RUF009 - immutable


def _expand_argument(call: Call) -> ExpandedTerms:
    """Return the terms in the argument of the `cs()` `call`, which must all be population-level terms."""
    argument = call.bind_arguments("expr", required=1)["expr"]
    terms = expand_terms(argument)
    if terms.group_terms or terms.offsets or not terms.population_terms:
        raise argument.build_error(f"{call.function}() takes only population-level terms, as in cs(x) or cs(x + z).")
    return replace(terms, has_intercept=True)


def _get_data_expressions(terms: ExpandedTerms) -> Iterable[Node]:
    """Yield the covariates of the `cs()` calls in `terms`."""
    calls = find_term_calls(terms, *_FUNCTION_NAMES)
    return (node for call in calls for node in get_population_covariates(_expand_argument(call)))


def _reject_non_ordinal_use(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Raise an error if one of `predictor_builders` has a `cs()` term but no ordinal thresholds."""
    for predictor_builder in predictor_builders:
        if not predictor_builder.dpar.has_thresholds and (calls := find_category_specific_calls(predictor_builder)):
            raise calls[0].build_error(
                "Category-specific effects belong in the main formula of an ordinal family, such as sratio."
            )


def find_category_specific_calls(predictor_builder: PredictorBuilder) -> list[Call]:
    """Return the `cs()` calls in the formula of `predictor_builder`."""
    return find_term_calls(predictor_builder.formula_terms, *_FUNCTION_NAMES)


def add_category_specific_effects(
    predictor_builder: PredictorBuilder, threshold_count: int, builder: ModelBuilder
) -> tuple[tuple[Expr, Expr], ...]:
    """Add `threshold_count` coefficients for each design column of the `cs()` terms of `predictor_builder`.

    Return the pairs of a column and its coefficient vector. As in brms, the columns are not centered.
    """
    formula_terms = predictor_builder.formula_terms
    terms_by_call = {
        call: _expand_argument(call).population_terms for call in find_category_specific_calls(predictor_builder)
    }
    for call, call_terms in terms_by_call.items():
        reject_numeric_powers(_expand_argument(call), builder.frame)
        if any(term in formula_terms.population_terms for term in call_terms):
            raise call.build_error(
                "This predictor has both a category-specific and a common effect, which are not separately "
                "identifiable. Remove one of them."
            )
        effect_columns = tuple(
            tuple(dict.fromkeys(name for node in term for name in find_variable_names(node))) for term in call_terms
        )
        predictor_builder.terms.append(_PlotOnlyTerm(EffectPlotSpec((call,), effect_columns)))
    if not terms_by_call:
        return ()
    terms = dict.fromkeys(term for call_terms in terms_by_call.values() for term in call_terms)
    get_design = make_design_cache(replace(formula_terms, population_terms=tuple(sorted(terms, key=len))))

    def encode_column(column_index: int, frame: ModelFrame) -> Array:
        return get_design(frame).matrix[:, column_index]

    effects = []
    for column_index, label in enumerate(get_design(builder.frame).labels):
        name = predictor_builder.format_name("bcs", label)
        prior_key = predictor_builder.make_prior_key("b", label)
        specs = [
            ParameterSpec(f"{name}[{k + 1}]", prior_key, DefaultPrior(), predictor_builder.format_name("bcs"))
            for k in range(threshold_count)
        ]
        coefficients = builder.add_reported_vector("bcs", name, specs, "one per threshold", _SECTION)
        column = builder.make_row_data(
            label, partial(encode_column, column_index), comment=f"covariate {label}", section=_SECTION
        )
        effects.append((column, coefficients))
    return tuple(effects)


TERM_KINDS = (
    TermKind(
        order=11,
        function_names=_FUNCTION_NAMES,
        parameter_classes=(ParameterClass("bcs", 40, COEFFICIENT_SECTION),),
        get_data_expressions=_get_data_expressions,
        build=_reject_non_ordinal_use,
        nesting_error_reason="category-specific effects cannot vary by group, or be part of an expression",
    ),
)
