"""Terms with an estimated covariate: `mo()`, `me()` and `mi()`, their interactions, and functions of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from frmstan.data.design_matrix import build_design_matrix
from frmstan.data.model_frame import ModelFrame
from frmstan.formula.literals import drop_null_arguments
from frmstan.formula.syntax import Binary, Call, Name, Node, Number, Paren, Unary
from frmstan.formula.term_algebra import ExpandedTerms, FormulaTerm
from frmstan.formula.to_ir import to_expr
from frmstan.ir.expr import Array, Expr, const, let
from frmstan.ir.functions.arrays import matmul
from frmstan.ir.parameter_class import COEFFICIENT_SECTION, ParameterClass, SummarySection
from frmstan.ir.prediction_hooks import EffectPlotSpec, NewDataContext
from frmstan.terms.basis_common import format_section_title, get_column_names, list_plot_effects
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.special.measurement_error import LatentCovariate, MeasurementErrorSpec, add_latent_covariates
from frmstan.terms.special.monotonic import MonotonicEffect, MonotonicEffectBuilder, get_monotonic_variable
from frmstan.terms.term_kind import PredictorBuilder, TermKind, find_calls, find_terms_with_calls

_FUNCTIONS = ("mo", "me", "mi")
_MAX_STEP_DESIGN_COLUMNS = 24  # with more steps, indexing by category is faster than a matrix product


@dataclass(frozen=True, eq=False)
class SpecialTerm:
    """A predictor term that is one coefficient times an estimated covariate."""

    expr: Expr
    plot_spec: EffectPlotSpec
    latent_covariates: tuple[LatentCovariate, ...]

    def predict_latents(self, new_data: NewDataContext) -> Mapping[Expr, Array]:
        """Draw the true values of the term's `me()` covariates for the rows of `new_data`."""
        return {covariate.row_values: covariate.draw_at_new_rows(new_data) for covariate in self.latent_covariates}


@dataclass(frozen=True, eq=False, repr=False)
class _CovariatePlaceholder(Number):
    """The constant 1 under the `name` of an estimated covariate, which it replaces in a design matrix.

    The resulting columns have the labels of the full term, and the values of its other variables.
    """

    name: str

    def deparse(self, exact: bool = False) -> str:
        return self.name


def _is_estimated(node: Node) -> bool:
    """Check whether `node` contains a call of `mo()`, `me()` or `mi()`."""
    return bool(find_calls(node, *_FUNCTIONS))


def _iterate_inputs(term: FormulaTerm, for_plots: bool = False) -> Iterable[Node]:
    """Yield the expressions that `term` reads from the data, or with `for_plots` those that effect plots vary."""
    for variable in term:
        if not _is_estimated(variable):
            yield variable
        yield from map(get_monotonic_variable, find_calls(variable, "mo"))
        for spec in map(MeasurementErrorSpec.from_call, find_calls(variable, "me")):
            yield from [spec.x] if for_plots else spec.data_expressions
        if for_plots:
            yield from map(_get_imputed_variable, find_calls(variable, "mi"))


def _get_imputed_variable(call: Call) -> Node:
    """Return the argument `x` of the `mi()` term `call`."""
    arguments = drop_null_arguments(call.bind_arguments("x", "idx", required=1))
    if "idx" in arguments:
        raise call.build_error("mi(idx = ) is not supported. Give both responses the same rows.")
    return arguments.get("x", call)


def _get_imputed_values(call: Call, builder: ModelBuilder) -> Expr:
    """Return the observed and imputed values of the response that the `mi()` term `call` refers to."""
    node = _get_imputed_variable(call)
    if (imputed := builder.get_imputed_response(node)) is None:
        raise call.build_error(
            f"mi({node}) needs a model for its missing values. Add one, such as bf({node} | mi() ~ 1)."
        )
    if (values := imputed.complete_values).shape != (builder.row_count,):
        raise call.build_error("mi() cannot connect responses whose rows differ. Remove subset().")
    return values


def _get_data_expressions(terms: ExpandedTerms) -> Iterable[Node]:
    """Return the expressions that the special terms in `terms` read from the data.

    Raise an error if a group-level special term has no population-level counterpart.
    """
    population_terms = find_terms_with_calls(terms, *_FUNCTIONS)
    for group_term in terms.group_terms:
        for term in group_term.effects.extract_special_terms(_FUNCTIONS).special_terms:
            if not any(set(term) == set(population_term) for population_term in population_terms):
                raise group_term.node.build_error(
                    f"{_format_term(term)} can vary by group only around its population-level effect. "
                    "Add it as a population-level term too."
                )
    return (node for term in population_terms for node in _iterate_inputs(term))


def _build_special_terms(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Add the special terms of `predictor_builders`. Those that have the same rows share their `me()` covariates."""
    for row_count in dict.fromkeys(predictor.model_builder.row_count for predictor in predictor_builders):
        predictors = [predictor for predictor in predictor_builders if predictor.model_builder.row_count is row_count]
        variables = (
            variable for predictor in predictors for term in predictor.formula_terms.special_terms for variable in term
        )
        latent_covariates = add_latent_covariates(
            (call for variable in variables for call in find_calls(variable, "me")), predictors[0].model_builder
        )
        for predictor in predictors:
            _SpecialTermBuilder(predictor, predictor.model_builder, latent_covariates).build()


def _format_term(term: FormulaTerm) -> str:
    return ":".join(map(str, term))


class _SpecialTermBuilder:
    """A builder of the special terms of one predictor."""

    def __init__(
        self,
        predictor_builder: PredictorBuilder,
        builder: ModelBuilder,
        latent_covariates: Mapping[MeasurementErrorSpec, LatentCovariate],
    ) -> None:
        self.predictor_builder, self.model_builder = predictor_builder, builder
        self.latent_covariates = latent_covariates
        self.monotonic_builder = MonotonicEffectBuilder(predictor_builder, builder)

    def build(self) -> None:
        """Add a coefficient for each design column of each special term, and record the columns for group terms."""
        terms = find_terms_with_calls(self.predictor_builder.formula_terms, *_FUNCTIONS)
        placeholder_terms = [
            tuple(_CovariatePlaceholder(1, str(node), span=node.span) if _is_estimated(node) else node for node in term)
            for term in terms
        ]
        column_count = 0
        for term_count, term in enumerate(terms, 1):
            # The coding of a factor depends only on the preceding terms.
            design_terms = placeholder_terms[:term_count]
            labels = build_design_matrix(self.model_builder.frame, design_terms, has_intercept=True).labels
            self.predictor_builder.special_columns[frozenset(term)] = [
                (label, self._add_column(term, label, partial(_encode_design_column, design_terms, index)))
                for index, label in enumerate(labels[column_count:], column_count)
            ]
            column_count = len(labels)

    def _add_column(self, term: FormulaTerm, label: str, encode_multiplier: Callable[[ModelFrame], Array]) -> Expr:
        """Add the coefficient `label` of `term`, and return the covariate that it multiplies.

        `encode_multiplier` returns the product of the term's variables that are not estimated.
        """
        predictor_builder, builder = self.predictor_builder, self.model_builder
        section = format_section_title(_format_term(term), predictor_builder)
        coefficient = predictor_builder.add_coefficient("bsp", label, section)

        simplex_numbers, estimated_variables = count(1), [variable for variable in term if _is_estimated(variable)]
        calls = [call for variable in estimated_variables for call in find_calls(variable, *_FUNCTIONS)]
        monotonic_effects = {
            call: self.monotonic_builder.add_effect(call, f"{label}{next(simplex_numbers)}", section)
            for call in calls
            if call.function == "mo"
        }
        latent_covariates = {
            call: self.latent_covariates[MeasurementErrorSpec.from_call(call)]
            for call in calls
            if call.function == "me"
        }
        call_values = {call: effect.build_effect(const(1)) for call, effect in monotonic_effects.items()}
        call_values |= {call: latent.row_values for call, latent in latent_covariates.items()}
        call_values |= {call: _get_imputed_values(call, builder) for call in calls if call.function == "mi"}
        covariate: Expr = const(1)
        for variable in estimated_variables:
            covariate *= _translate_variable(variable, call_values)
        multiplier: Expr = const(1)
        if len(estimated_variables) < len(term):
            name = predictor_builder.format_name("Csp", label)
            multiplier = builder.make_row_data(
                name, encode_multiplier, comment="product of the term's data covariates", section=section
            )

        first_effect = monotonic_effects.get(estimated_variables[0])  # type: ignore[call-overload]
        if len(estimated_variables) == 1 and first_effect:
            expr = self._build_monotonic_term(first_effect, coefficient, label, multiplier, encode_multiplier, section)
            builder.annotate(expr, display=coefficient * covariate * multiplier)
        else:
            expr = coefficient * covariate * multiplier
        integer_columns = get_column_names(effect.variable for effect in monotonic_effects.values())
        plot_spec = EffectPlotSpec(term, _list_effect_columns(term), integer_columns)
        predictor_builder.terms.append(SpecialTerm(expr, plot_spec, tuple(latent_covariates.values())))
        return covariate * multiplier

    def _build_monotonic_term(
        self,
        effect: MonotonicEffect,
        coefficient: Expr,
        label: str,
        multiplier: Expr,
        encode_multiplier: Callable[[ModelFrame], Array],
        section: str,
    ) -> Expr:
        """Return the product of `coefficient`, `effect` and `multiplier`.

        With few steps it is a data matrix times the step sizes, which is a form that the optimizer can reduce.
        """
        if effect.step_count > _MAX_STEP_DESIGN_COLUMNS:
            return effect.build_effect(coefficient) * multiplier

        def encode(frame: ModelFrame) -> Array:
            return effect.compute_step_design(frame) * encode_multiplier(frame)[:, None]

        comment = f"{effect.step_count} for each step up to the row's category"
        if multiplier.shape:
            comment += ", times the other covariates"
        name = self.predictor_builder.format_name("Xmo", label)
        design = self.model_builder.make_row_data(name, encode, effect.step_count, comment=comment, section=section)
        step_sizes = let(self.predictor_builder.format_name("steps", label), coefficient * effect.simplex, "", section)
        return matmul(design, step_sizes)


def _encode_design_column(terms: Sequence[FormulaTerm], index: int, frame: ModelFrame) -> Array:
    """Return the column `index` of the design matrix of `terms` on `frame`."""
    return build_design_matrix(frame, terms, has_intercept=True).matrix[:, index]


def _list_effect_columns(term: FormulaTerm) -> tuple[tuple[str, ...], ...]:
    """Return the column names, singly or in pairs, of the effect plots of `term`."""
    columns = get_column_names(_iterate_inputs(term, for_plots=True))
    return (columns,) if len(columns) <= 2 else list_plot_effects(columns)


def _translate_variable(node: Node, call_values: Mapping[Call, Expr]) -> Expr:
    """Translate `node` to IR. It is a key of `call_values`, or a function of keys such as `I(me(x, sdx)^2)`."""
    # The null character keeps these names distinct from column names.
    values_by_name = {f"\0{index}": value for index, value in enumerate(call_values.values())}
    names_by_call = dict(zip(call_values, values_by_name, strict=True))

    def substitute_names(node: Node) -> Node:
        match node:
            case Call() if node in names_by_call:
                return Name(names_by_call[node])
            case Call("I", (inner,)) | Paren(inner):
                return substitute_names(inner)
            case Call(_, args):
                return replace(node, args=tuple(map(substitute_names, args)))
            case Unary(op, operand):
                return Unary(op, substitute_names(operand), span=node.span)
            case Binary():
                first, operations = node.flatten_chain()
                result = substitute_names(first)
                for operation in operations:
                    result = Binary(operation.op, result, substitute_names(operation.right), span=operation.span)
                return result
        return node

    def resolve_name(name: Name) -> Expr:
        if name.text not in values_by_name:
            raise name.build_error(
                "A function of mo(), me() or mi() cannot contain another column. For a product, use ':' or '*'."
            )
        return values_by_name[name.text]

    return to_expr(substitute_names(node), resolve_name)


SPECIAL_TERM_KIND = TermKind(
    order=12,
    function_names=_FUNCTIONS,
    parameter_classes=(
        ParameterClass("bsp", 30, COEFFICIENT_SECTION, "coefficient"),
        ParameterClass("simo", 410, SummarySection(60, "Monotonic Simplex Parameters", omits_class_prefix=True)),
        ParameterClass("meanme", 460),
        ParameterClass("sdme", 470),
        ParameterClass("corme", 480),
        ParameterClass("Xme", 490),
    ),
    get_data_expressions=_get_data_expressions,
    build=_build_special_terms,
    spans_responses=True,
    can_vary_by_group=True,
)
