"""The kind of term for smooths: `s(x)`, `s(x, z)`, `s(x, by = f)` and `t2(x, z)`."""

from collections.abc import Iterable, Sequence
from functools import partial

from frmstan.data.model_frame import ModelFrame
from frmstan.errors import FrmstanError, format_suggestion
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import ExpandedTerms, get_variable_name
from frmstan.ir.expr import Array
from frmstan.ir.model import Variable
from frmstan.ir.parameter_class import COEFFICIENT_SECTION, ParameterClass, SummarySection
from frmstan.ir.penalized_terms import UnpenalizedBasisTerm
from frmstan.ir.prediction_hooks import EffectPlotSpec
from frmstan.terms.basis_common import (
    add_penalized_term,
    format_section_title,
    get_column_names,
    list_plot_effects,
    make_default_sd_prior,
)
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.smooth.knots import get_or_store_knots
from frmstan.terms.smooth.spec import SmoothSpec
from frmstan.terms.term_kind import PredictorBuilder, TermKind, find_term_calls

_FUNCTION_NAMES = ("s", "t2", "te", "ti")


def _get_data_expressions(terms: ExpandedTerms) -> Iterable[Node]:
    """Yield the covariates and `by` variables of the smooths in `terms`."""
    return (node for call in find_term_calls(terms, *_FUNCTION_NAMES) for node in SmoothSpec(call).data_expressions)


def _add_smooth_terms(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Add the smooths of `predictor_builders`. Raise an error if `knots` names a variable that none of them uses."""
    specs: dict[tuple[Call, ModelFrame], SmoothSpec] = {}
    for predictor_builder in predictor_builders:
        model_builder = predictor_builder.model_builder
        for call in find_term_calls(predictor_builder.formula_terms, *_FUNCTION_NAMES):
            spec = specs.setdefault((call, model_builder.frame), SmoothSpec(call))
            for by_level, by_label in enumerate(spec.get_by_labels(model_builder.frame)):
                _SmoothBuilder(predictor_builder, model_builder, spec, by_level, by_label).build()
    covariate_names = [get_variable_name(node) for spec in specs.values() for node in spec.covariates]
    for name in get_or_store_knots(builder.frame.transform_state):
        if name not in covariate_names:
            raise FrmstanError(
                f"knots names '{name}', which is in no smooth of the model. {format_suggestion(name, covariate_names)}"
            )


class _SmoothBuilder:
    """The builder of the smooth that `spec` defines for one level of its `by` variable, at index `by_level`."""

    def __init__(
        self, predictor_builder: PredictorBuilder, builder: ModelBuilder, spec: SmoothSpec, by_level: int, by_label: str
    ) -> None:
        self.predictor_builder, self.model_builder = predictor_builder, builder
        self.spec, self.by_level = spec, by_level
        call = spec.call
        base_label = sanitize_coef_label(call.function + "".join(map(get_variable_name, spec.covariates)))
        by_label = sanitize_coef_label(by_label)
        self.label = base_label + by_label
        self.column_label = f"{base_label}:{by_label}" if by_label else base_label
        self.section = format_section_title(call, predictor_builder, by_label)
        columns = get_column_names(spec.data_expressions)
        self.plot_spec = EffectPlotSpec(
            (call,), list_plot_effects(columns), smooth_label=str(call).replace(" ", ""), smooth_columns=columns
        )

    def build(self) -> None:
        """Add a term for each unpenalized column, and one for each penalized block."""
        unpenalized, *blocks = self.spec.get_mixed_model_form(self.model_builder.frame)
        for column_index in range(unpenalized.shape[1]):
            self._add_unpenalized_column(column_index)
        for block_index, block in enumerate(blocks, 1):
            self._add_penalized_block(block_index, block.shape[1])

    def _add_unpenalized_column(self, column_index: int) -> None:
        """Add the unpenalized column at `column_index`, with its coefficient of class `bs`."""
        predictor_builder, label = self.predictor_builder, f"{self.column_label}_{column_index + 1}"

        def encode_column(frame: ModelFrame) -> Array:
            return self.spec.compute_design_columns(frame, self.by_level, 0)[:, column_index]

        column = self.model_builder.make_row_data(
            predictor_builder.format_name("Xs", label),
            encode_column,
            comment="unpenalized basis function",
            section=self.section,
        )
        coefficient = predictor_builder.add_coefficient("bs", label, self.section)
        predictor_builder.terms.append(UnpenalizedBasisTerm(column, coefficient, self.plot_spec))

    def _add_penalized_block(self, block_index: int, column_count: int) -> None:
        """Add the block at `block_index`, with its `column_count` coefficients and their sd of class `sds`."""
        predictor_builder, builder, label = self.predictor_builder, self.model_builder, f"{self.label}_{block_index}"
        encode = partial(self.spec.compute_design_columns, by_level=self.by_level, block_index=block_index)
        basis = builder.make_row_data(
            predictor_builder.format_name("Zs", label),
            encode,
            column_count,
            comment="penalized basis functions",
            section=self.section,
        )
        prior_key = predictor_builder.make_prior_key("sds", self.spec.call.deparse())
        sd_spec = ParameterSpec(
            predictor_builder.format_name("sds", label),
            prior_key,
            make_default_sd_prior(builder),
            predictor_builder.format_name("sds", self.label),
        )
        sd = builder.add_reported_scalar("sds", sd_spec, "smoothing sd", self.section)
        name = predictor_builder.format_name("s", label)
        term = add_penalized_term(predictor_builder, builder, basis, sd, (name, f"z{name}"), self.plot_spec)
        builder.add_variable(Variable("s", term.coefficients, tuple(f"{name}[{k + 1}]" for k in range(column_count))))
        builder.add_inverse_transform(term.standardized_coefficients, term.coefficients / sd)


SMOOTH_TERM_KIND = TermKind(
    order=14,
    function_names=_FUNCTION_NAMES,
    parameter_classes=(
        ParameterClass("bs", 20, COEFFICIENT_SECTION, "coefficient"),
        ParameterClass("sds", 80, SummarySection(10, "Smoothing Spline Hyperparameters"), "sd"),
        ParameterClass("s", 430),
    ),
    get_data_expressions=_get_data_expressions,
    build=_add_smooth_terms,
    spans_responses=True,
)
