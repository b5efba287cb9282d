"""The thresholds of an ordinal model, which replace its intercept, and the cutpoints of an ordered beta model."""

from collections.abc import Sequence
from dataclasses import dataclass

from frmstan.binding.family_parameters.threshold_counts import ThresholdCounts
from frmstan.errors import FrmstanError
from frmstan.families.distributions.thresholds import Thresholds
from frmstan.ir.constraints.bounds import POSITIVE, REAL
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.expr import Expr, Parameter, Symbol, const, let, sum_exprs
from frmstan.ir.functions.arrays import concatenate, sum_elements, take_constant
from frmstan.ir.model import Variable
from frmstan.ir.notation import Notation
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.category_specific import add_category_specific_effects, find_category_specific_calls
from frmstan.terms.population import add_slopes_without_intercept
from frmstan.terms.term_kind import PredictorBuilder

_SECTION = "thresholds"
DEFAULT_THRESHOLD_PRIOR = "student_t(3, 0, 2.5)"


def bind_thresholds(
    predictor_builder: PredictorBuilder,
    threshold_counts: ThresholdCounts,
    threshold_type: str,
    is_ordered: bool,
    builder: ModelBuilder,
) -> Thresholds:
    """Add the thresholds, and the population-level and category-specific effects of `predictor_builder`.

    `threshold_type` is "flexible", "equidistant" or "sum_to_zero". With `is_ordered` the thresholds must increase.
    """
    if not predictor_builder.formula_terms.has_intercept or predictor_builder.formula_terms.has_reserved_intercept:
        raise FrmstanError(
            "An ordinal model's thresholds are its intercepts, so its formula must have an intercept. Remove '0 +'."
        )
    is_grouped = threshold_counts.strata.node is not None
    for call in find_category_specific_calls(predictor_builder) if is_grouped else ():
        raise call.build_error("Category-specific effects cannot be combined with thres(gr = ). Remove one of the two.")
    is_centered = predictor_builder.is_centered and not is_grouped and threshold_type != "sum_to_zero"
    shifts = add_slopes_without_intercept(predictor_builder, builder, is_centered)
    labels_and_counts = zip(threshold_counts.strata.sanitized_labels, threshold_counts.counts, strict=True)
    groups = (
        _ThresholdGroup(predictor_builder, builder, label, str(number) if is_grouped else "", count, is_ordered, shifts)
        for number, (label, count) in enumerate(labels_and_counts, 1)
    )
    vectors = [group.build_thresholds(threshold_type) for group in groups]
    max_count, shift = max(threshold_counts.counts), sum_exprs(shifts)
    if not is_grouped:
        category_effects = add_category_specific_effects(predictor_builder, max_count, builder)
        return Thresholds(vectors[0], max_count, const(max_count), const(0), shift, category_effects)
    offsets = builder.make_row_data(
        "threshold_offset",
        threshold_counts.get_row_offsets,
        kind="int",
        lower=0,
        comment="thresholds of the preceding groups",
        section=_SECTION,
    )
    note = f"the number of thresholds of the levels of {threshold_counts.strata.node} before that of the row"
    builder.annotate(offsets, Notation("{}", offsets, note=note))
    return Thresholds(
        let(predictor_builder.format_name("thresholds"), concatenate(vectors), "concatenated by group", _SECTION),
        max_count,
        builder.make_row_data(
            "n_thresholds",
            threshold_counts.get_row_counts,
            kind="int",
            lower=1,
            comment="thresholds of each row's group",
            section=_SECTION,
        ),
        offsets,
        shift,
    )


@dataclass(frozen=True)
class _ThresholdGroup:
    """The thresholds of one stratum. `group_label` and `name_suffix` are empty without `thres(gr = )`."""

    predictor_builder: PredictorBuilder
    builder: ModelBuilder
    group_label: str
    name_suffix: str
    threshold_count: int
    is_ordered: bool
    centering_shifts: Sequence[Expr]

    def build_thresholds(self, threshold_type: str) -> Expr:
        """Add thresholds of `threshold_type`, and return them as the likelihood uses them.

        If the predictors are centered, these are the thresholds at the predictors' means.
        """
        builder, name = self.builder, self._format_name("Intercept")
        labels = tuple(f"{name}[{k}]" for k in range(1, self.threshold_count + 1))
        is_sum_to_zero = threshold_type == "sum_to_zero"
        first, centered = (
            self._add_equidistant_thresholds()
            if threshold_type == "equidistant"
            else (None, self._add_flexible_thresholds(labels))
        )
        constrained = centered - sum_elements(centered) / self.threshold_count if is_sum_to_zero else centered
        uncentered = sum(self.centering_shifts, start=constrained)
        reported = let(self._format_name("b", "Intercept"), uncentered, "with all predictors at 0", _SECTION)
        reported_name = self.predictor_builder.format_name("b", "Intercept")
        index_prefix = f"{self.group_label}," if self.name_suffix else ""
        reported_labels = tuple(f"{reported_name}[{index_prefix}{k + 1}]" for k in range(self.threshold_count))
        builder.add_variable(Variable("b", reported, reported_labels))
        builder.add_variable(Variable("Intercept", centered, labels))
        if is_sum_to_zero:
            return reported
        recovered = reported - sum_exprs(self.centering_shifts)
        if isinstance(first, Parameter):
            builder.add_inverse_transform(first, take_constant(recovered, 0))
        if isinstance(centered, Parameter):
            builder.add_inverse_transform(centered, recovered)
        return centered

    def _format_name(self, *words: str) -> str:
        return self.predictor_builder.format_name(*words, self.name_suffix)

    def _make_threshold_spec(self, label: str, coef: str = "") -> ParameterSpec:
        """Return the spec of the threshold `label`, whose prior has the class `Intercept` and `coef`."""
        prior_key = self.predictor_builder.make_prior_key("Intercept", coef, self.group_label)
        default_prior = DefaultPrior(parse_prior(DEFAULT_THRESHOLD_PRIOR))
        return ParameterSpec(label, prior_key, default_prior, self._format_name("Intercept"))

    def _add_flexible_thresholds(self, labels: Sequence[str]) -> Symbol:
        """Add a vector with a free threshold for each of `labels`."""
        specs = [self._make_threshold_spec(label, str(k)) for k, label in enumerate(labels, 1)]
        comment = self.group_label or ("at the mean of the predictors" if self.centering_shifts else "")
        constraint = Ordered() if self.is_ordered else None
        return self.builder.add_vector_parameter(self._format_name("Intercept"), specs, comment, _SECTION, constraint)

    def _add_equidistant_thresholds(self) -> tuple[Symbol, Symbol]:
        """Add the first threshold and the spacing `delta`. Return the first threshold and the vector of all."""
        builder, name = self.builder, self._format_name("delta")
        if self.threshold_count < 2:
            raise FrmstanError("Equidistant thresholds need three or more categories. Use threshold = 'flexible'.")
        first_spec = self._make_threshold_spec(self._format_name("first_Intercept"))
        first = builder.add_scalar_parameter(first_spec, self.group_label, _SECTION)
        default_prior = DefaultPrior(domain=POSITIVE if self.is_ordered else REAL)
        delta_spec = ParameterSpec(
            name, self.predictor_builder.make_prior_key("delta", group=self.group_label), default_prior, name
        )
        delta = builder.add_scalar_parameter(delta_spec, "distance between adjacent thresholds", _SECTION)
        builder.add_variable(Variable("delta", delta, (name,)))
        thresholds = first + delta * const(range(self.threshold_count))
        return first, let(self._format_name("Intercept"), thresholds, "", _SECTION)


def bind_cutpoints(builder: ModelBuilder) -> Symbol:
    """Add the two cutpoints of an ordered beta model to `builder`. Unlike thresholds, they keep the intercept."""
    name = builder.format_name("cutpoints")
    labels, default_prior = (f"{name}[1]", f"{name}[2]"), DefaultPrior(parse_prior(DEFAULT_THRESHOLD_PRIOR))
    specs = [
        ParameterSpec(label, builder.make_prior_key("cutpoints", str(k)), default_prior, name)
        for k, label in enumerate(labels, 1)
    ]
    cutpoints = builder.add_vector_parameter(
        name, specs, "between 0 and (0, 1), and between (0, 1) and 1", _SECTION, Ordered()
    )
    builder.add_variable(Variable("cutpoints", cutpoints, labels))
    return cutpoints
