"""The intercept and the population-level (fixed) effects."""

from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.data import state_keys
from frmstan.data.design_matrix import DesignMatrix, build_design_matrix
from frmstan.data.model_frame import ModelFrame
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import ExpandedTerms
from frmstan.ir.expr import Array, Data, Expr, Parameter, Symbol, const, let
from frmstan.ir.functions.arrays import dot
from frmstan.ir.model import PopulationTerm, Variable
from frmstan.ir.notation import Notation, shorten_list
from frmstan.ir.parameter_class import COEFFICIENT_SECTION, ParameterClass
from frmstan.ir.traversal import DESIGN_COMMENT_PREFIX
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.offset import get_offset_expressions
from frmstan.terms.term_kind import PredictorBuilder, TermKind

_MAX_SCALAR_COEFFICIENTS = 3  # with more columns, a matrix product is both more readable and faster


def get_population_covariates(terms: ExpandedTerms) -> Iterable[Node]:
    """Yield the variables of each population-level term in `terms`."""
    return (node for term in terms.population_terms for node in term)


def make_design_cache(terms: ExpandedTerms) -> Callable[[ModelFrame], DesignMatrix]:
    """Return a function that builds the design matrix of `terms` for a model frame, once per frame."""
    cache: WeakKeyDictionary[ModelFrame, DesignMatrix] = WeakKeyDictionary()

    def get_design(frame: ModelFrame) -> DesignMatrix:
        if frame not in cache:
            cache[frame] = build_design_matrix(
                frame, terms.population_terms, terms.has_intercept or terms.forces_contrasts
            )
        return cache[frame]

    return get_design


def _add_population_terms(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Add the intercept and slopes to each of `predictor_builders`, except those with ordinal thresholds."""
    for predictor_builder in predictor_builders:
        if not predictor_builder.dpar.has_thresholds:
            _PopulationTermBuilder(predictor_builder, builder, predictor_builder.is_centered).build()


def add_slopes_without_intercept(
    predictor_builder: PredictorBuilder, builder: ModelBuilder, is_centered: bool
) -> list[Expr]:
    """Add the slopes to `predictor_builder`, whose intercepts are ordinal thresholds.

    If `is_centered`, return the addends of the shift that centering the columns causes in the thresholds.
    """
    shifts = _PopulationTermBuilder(predictor_builder, builder, is_centered).add_slopes()
    return shifts if is_centered else []


def has_centered_intercept(predictor_builder: PredictorBuilder) -> bool:
    """Check whether `predictor_builder` has an intercept that is defined at the means of the design columns."""
    terms = predictor_builder.formula_terms
    return predictor_builder.is_centered and terms.has_intercept and not terms.has_reserved_intercept


def make_intercept_spec(predictor_builder: PredictorBuilder) -> ParameterSpec:
    """Return the spec of the centered intercept of `predictor_builder`, with brms's default prior."""
    builder, name = predictor_builder.model_builder, predictor_builder.format_name("Intercept")
    mean_offset = builder.frame.transform_state.get_or_fit(
        state_keys.format_mean_offset_key(predictor_builder.prefix),
        lambda: sum(
            float(builder.frame.evaluate_numeric(node).mean())
            for node in get_offset_expressions(predictor_builder.formula_terms)
        ),
    )
    dpar = predictor_builder.dpar
    prior_text = dpar.prior if dpar.link == "identity" and dpar.prior else dpar.intercept_prior
    scales = builder.response_scales
    constants = (
        scales.get_rate_constants(mean_offset) if dpar.is_rate else scales.get_prior_constants(dpar.link, mean_offset)
    )
    default_prior = DefaultPrior(parse_prior(prior_text, constants))
    return ParameterSpec(name, predictor_builder.make_prior_key("Intercept"), default_prior, name)


class _PopulationTermBuilder:
    """The builder of one predictor's intercept and slopes."""

    def __init__(self, predictor_builder: PredictorBuilder, builder: ModelBuilder, is_centered: bool) -> None:
        self.predictor_builder, self.model_builder = predictor_builder, builder
        self.is_centered = is_centered and has_centered_intercept(predictor_builder)
        prefix = predictor_builder.prefix
        self.section = f"population-level effects on {prefix}" if prefix else "population-level effects"
        self.get_design = make_design_cache(predictor_builder.formula_terms)
        design = self.get_design(builder.frame)
        self.labels = design.labels
        self.column_means = np.zeros(len(self.labels))
        if self.is_centered:
            key = state_keys.format_column_means_key(prefix)
            self.column_means = builder.frame.transform_state.get_or_fit(key, lambda: design.matrix.mean(axis=0))

    def build(self) -> None:
        """Add the intercept, if the formula has one, and the slopes."""
        predictor_builder = self.predictor_builder
        if self.is_centered:
            intercept = self._add_centered_intercept()
        elif predictor_builder.formula_terms.has_intercept:
            intercept = predictor_builder.add_coefficient("b", "Intercept", self.section, "with all predictors at 0")
        if predictor_builder.formula_terms.has_intercept:
            predictor_builder.terms.append(PopulationTerm(const(1), intercept))
        shifts = self.add_slopes()
        if self.is_centered:
            self._report_uncentered_intercept(intercept, shifts)

    def add_slopes(self) -> list[Expr]:
        """Add a slope for each design column, and return the addends of the intercept shift due to centering."""
        if len(self.labels) > _MAX_SCALAR_COEFFICIENTS:
            return [self._add_slope_vector()]
        return [self._add_scalar_slope(column_index) for column_index in range(len(self.labels))]

    def _make_slope_spec(self, label: str) -> ParameterSpec:
        """Return the spec of the slope of the design column `label`."""
        prior_key = self.predictor_builder.make_prior_key("b", label)
        return ParameterSpec(
            self.predictor_builder.format_name("b", label),
            prior_key,
            DefaultPrior(),
            self.predictor_builder.format_name("b"),
        )

    def _add_centered_intercept(self) -> Symbol:
        """Report and return the centered intercept. Add it as a parameter unless the predictor already has one."""
        predictor_builder, comment = self.predictor_builder, "at the mean of the predictors" if self.labels else ""
        intercept = predictor_builder.intercept or self.model_builder.add_scalar_parameter(
            make_intercept_spec(predictor_builder), comment, self.section
        )
        self.model_builder.add_variable(Variable("Intercept", intercept, (predictor_builder.format_name("Intercept"),)))
        return intercept

    def _make_column_encoder(self, columns: int | slice) -> Callable[[ModelFrame], Array]:
        """Return a function that computes the design `columns` of a model frame, minus `column_means`."""
        return lambda frame: self.get_design(frame).matrix[:, columns] - self.column_means[columns]

    def _add_scalar_slope(self, column_index: int) -> Expr:
        """Add the slope of the column at `column_index` as a scalar, and return its product with the column mean."""
        label, predictor_builder = self.labels[column_index], self.predictor_builder
        name = predictor_builder.format_name(label, "centered" if self.is_centered else "")
        comment = f"covariate {label}{', minus its mean' if self.is_centered else ''}"
        column = self.model_builder.make_row_data(
            name, self._make_column_encoder(column_index), comment=comment, section=self.section
        )
        self.model_builder.annotate(
            column, display=Notation("({}[i] - mean({}))" if self.is_centered else "{}[i]", label, label)
        )
        coefficient = predictor_builder.add_coefficient("b", label, self.section)
        predictor_builder.terms.append(PopulationTerm(column, coefficient))
        return coefficient * Data(
            predictor_builder.format_name("mean", label),
            self.column_means[column_index, ...],
            comment=f"mean of {label}",
            section=self.section,
        )

    def _add_slope_vector(self) -> Expr:
        """Add all slopes as one vector, and return its dot product with the column means."""
        predictor_builder, builder, column_count = self.predictor_builder, self.model_builder, len(self.labels)
        specs, comment = [self._make_slope_spec(label) for label in self.labels], ", ".join(self.labels)
        name = predictor_builder.format_name("X", "centered" if self.is_centered else "")
        encode = self._make_column_encoder(slice(None))
        matrix = builder.make_row_data(
            name, encode, column_count, comment=DESIGN_COMMENT_PREFIX + comment, section=self.section
        )
        note = f"design columns{', each minus its mean' if self.is_centered else ''}: {shorten_list(self.labels)}"
        builder.annotate(matrix, Notation("{:all}", matrix, note=note))
        coefficients = builder.add_reported_vector(
            "b", predictor_builder.format_name("b"), specs, comment, self.section
        )
        predictor_builder.terms.append(PopulationTerm(matrix, coefficients))
        means = Data(
            predictor_builder.format_name("means_X"),
            self.column_means,
            shape=(column_count,),
            comment="means of the design matrix's columns",
            section=self.section,
        )
        return dot(means, coefficients)

    def _report_uncentered_intercept(self, intercept: Symbol, shifts: Sequence[Expr]) -> None:
        """Report `b_Intercept`, which is the centered `intercept` minus `shifts`, and record the inverse transform."""
        label = self.predictor_builder.format_name("b", "Intercept")
        uncentered: Expr = intercept
        for shift in shifts:
            uncentered -= shift
        reported = let(label, uncentered, "intercept with all predictors at 0" if shifts else "", self.section)
        self.model_builder.add_variable(Variable("b", reported, (label,)))
        self.predictor_builder.recovered_intercept = recovered = sum(shifts, start=reported)
        if isinstance(intercept, Parameter):
            self.model_builder.add_inverse_transform(intercept, recovered)


TERM_KINDS = (
    TermKind(
        order=10,
        parameter_classes=(
            ParameterClass("b", 10, COEFFICIENT_SECTION, "coefficient"),
            ParameterClass("Intercept", 400),
        ),
        get_data_expressions=get_population_covariates,
        build=_add_population_terms,
    ),
)
