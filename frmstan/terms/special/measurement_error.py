"""`me(x, sdx)`: a predictor with latent true values, which are measured with a normal error of known sd."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.data.grouping import build_grouping_factor
from frmstan.data.model_frame import ModelFrame
from frmstan.families.distributions.continuous import normal
from frmstan.formula.labels import sanitize_coef_label, sanitize_level_label
from frmstan.formula.literals import drop_null_arguments
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import get_variable_name
from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.expr import Array, Data, Expr, Size, Symbol, let
from frmstan.ir.functions.arrays import matrix_entry, stack, take, tcrossprod
from frmstan.ir.functions.elementwise import sqrt, square
from frmstan.ir.model import Density, Variable
from frmstan.ir.notation import Notation, describe_multivariate, describe_scaled_matrix, join_notations
from frmstan.ir.prediction_hooks import NewDataContext
from frmstan.priors.key import PriorKey
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.basis_common import add_std_normal_vector
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.group.covariance_builder import add_correlation_cholesky


@dataclass(frozen=True)
class MeasurementErrorSpec:
    """The arguments of an `me()` call."""

    x: Node
    sdx: Node
    gr: Node | None = None  # if set, there is one true value per group instead of one per row

    @classmethod
    def from_call(cls, call: Call) -> MeasurementErrorSpec:
        arguments = call.bind_arguments("x", "sdx", "gr", required=2)
        return cls(arguments["x"], arguments["sdx"], drop_null_arguments(arguments).get("gr"))

    @property
    def data_expressions(self) -> list[Node]:
        return [self.x, self.sdx, *filter(None, [self.gr])]

    @property
    def label(self) -> str:
        return sanitize_coef_label(f"me{get_variable_name(self.x)}")

    def evaluate_measurement_sd(self, frame: ModelFrame) -> Array:
        """Return `sdx` in each row of `frame`. It must be positive in the training data, and may be 0 in new data."""
        values = frame.evaluate_numeric(self.sdx)
        if (is_invalid := values <= 0 if frame is frame.training_frame else values < 0).any():
            row = int(is_invalid.argmax())
            raise self.sdx.build_error(
                "The sd of a measurement error must be positive, "
                f"but this is {values[row]:g} in {frame.describe_row(row)}."
            )
        return values


class LatentCovariate:
    """The true values of the variable that `spec` measures. `row_values` has the value for each training row."""

    def __init__(self, spec: MeasurementErrorSpec, row_values: Expr) -> None:
        self.spec, self.row_values = spec, row_values
        self._draw_cache: WeakKeyDictionary[ModelFrame, Array] = WeakKeyDictionary()

    def draw_at_new_rows(self, new_data: NewDataContext) -> Array:
        """Draw true values for the rows of `new_data`. As in brms, they are normal around the new measurements.

        The draws are cached by frame, so that all terms of this variable use the same values.
        """
        frame, spec = new_data.frame, self.spec
        if frame not in self._draw_cache:
            unit_indices = (
                np.arange(frame.row_count)
                if spec.gr is None
                else build_grouping_factor(frame, (spec.gr,)).level_indices
            )
            noise = new_data.rng.standard_normal((new_data.ndraws, unit_indices.max() + 1))[:, unit_indices]
            self._draw_cache[frame] = frame.evaluate_numeric(spec.x) + spec.evaluate_measurement_sd(frame) * noise
        return self._draw_cache[frame]


def add_latent_covariates(calls: Iterable[Call], builder: ModelBuilder) -> dict[MeasurementErrorSpec, LatentCovariate]:
    """Add one latent covariate for each distinct variable in the `me()` `calls`, which all predictors then share.

    Variables with the same `gr` are correlated.
    """
    specs_by_label: dict[str, MeasurementErrorSpec] = {}
    for call in calls:
        spec = MeasurementErrorSpec.from_call(call)
        if specs_by_label.setdefault(spec.label, spec) != spec:
            raise call.build_error(
                f"'{get_variable_name(spec.x)}' is already in me() with a different sdx or gr. "
                "Use the same arguments in both terms."
            )
    covariates: dict[MeasurementErrorSpec, LatentCovariate] = {}
    for group in dict.fromkeys(spec.gr for spec in specs_by_label.values()):
        specs = [spec for spec in specs_by_label.values() if spec.gr == group]
        covariates |= _MeasurementGroup(group, builder).build(specs)
    return covariates


class _MeasurementGroup:
    """A builder of the latent covariates whose `gr` is `group`.

    Each covariate has one true value per unit, which is a level of `group`, or a row if `group` is None.
    """

    def __init__(self, group: Node | None, builder: ModelBuilder) -> None:
        self.model_builder, self.group_name = builder, "" if group is None else get_variable_name(group)
        self.section = f"me() by {self.group_name}" if self.group_name else "me()"
        self.unit_count, self.unit_index = builder.row_count, None
        self.unit_labels = [str(number) for number in builder.get_row_numbers()]
        if group is not None:
            groups = build_grouping_factor(builder.frame, (group,))
            # A refit on a subset of the rows may lack some levels.
            used_levels, index = np.unique(groups.level_indices, return_inverse=True)
            self.unit_labels = [sanitize_level_label(groups.levels[level]) for level in used_levels]
            self.unit_count = Size(
                f"N_me_{self.group_name}", len(used_levels), f"levels of {self.group_name}", section=self.section
            )
            self.unit_index = Data(
                f"me_{self.group_name}",
                index,
                shape=(builder.row_count,),
                kind="index",
                upper=self.unit_count,
                comment=f"level of {self.group_name}",
            )

    def build(self, specs: Sequence[MeasurementErrorSpec]) -> dict[MeasurementErrorSpec, LatentCovariate]:
        """Add jointly normal covariates for `specs`, each conditional on the true values of the earlier ones."""
        means = [self._add_scalar("meanme", spec, DefaultPrior()) for spec in specs]
        sds = [self._add_scalar("sdme", spec, DefaultPrior(domain=POSITIVE)) for spec in specs]
        cholesky_factor = self._add_correlations(specs) if len(specs) > 1 else None
        std_residuals: list[Expr] = []
        covariates, measurements = {}, {}
        for k, spec in enumerate(specs):
            mean: Expr = means[k]
            for j, std_residual in enumerate(std_residuals):
                assert cholesky_factor is not None
                mean += sds[k] * matrix_entry(cholesky_factor, k, j) * std_residual
            mean = let(f"conditional_mean_{spec.label}", mean, "given the preceding variables") if k else mean
            sd = (
                let(f"conditional_sd_{spec.label}", sds[k] * matrix_entry(cholesky_factor, k, k))
                if cholesky_factor and k
                else sds[k]
            )
            true_values, measurement = self._add_true_values(spec, mean, sd)
            measurements[true_values] = measurement
            std_residuals.append((true_values - mean) / sd)
            row_values = (
                true_values
                if self.unit_index is None
                else let(f"{true_values.name}_by_row", take(true_values, self.unit_index))
            )
            covariates[spec] = LatentCovariate(spec, row_values)
            if row_values is not true_values:
                self.model_builder.annotate(row_values, display=Notation("{}[{}[i]]", true_values, self.group_name))
        variate = join_notations(measurements)
        if cholesky_factor is None:
            distribution = normal(means[0], sds[0]).to_notation(true_values)
        else:
            covariance = describe_scaled_matrix(stack(*sds), tcrossprod(cholesky_factor))
            variate, distribution = Notation("({})", variate), describe_multivariate(stack(*means), covariance)
        note = "true values" + (f", one for each level of {self.group_name}" if self.group_name else "")
        statement = Notation("{} ~ {}", variate, distribution, note=note)
        for symbol, (measurement_statement, densities) in measurements.items():
            self.model_builder.annotate(symbol, statement, measurement_statement, replaces=densities)
        return covariates

    def _add_true_values(
        self, spec: MeasurementErrorSpec, mean: Expr, sd: Expr
    ) -> tuple[Symbol, tuple[Notation, list[Density]]]:
        """Add and return the true values of `spec`, which are normal with `mean` and `sd`.

        The result also has the statement for the measurements, and the densities that were added.

        The joint density is factored into the marginal density of the measurements and the non-centered density of the
        true values given them. In this parameterization neither a small `sdx` nor a small `sd` causes a funnel.
        """
        builder, label, section = self.model_builder, spec.label, self.section
        observed = self._make_unit_data(spec.x, builder.frame.evaluate_numeric(spec.x), comment="measured values")
        error_sd = self._make_unit_data(
            spec.sdx, spec.evaluate_measurement_sd(builder.frame), lower=0, comment="measurement error sd"
        )
        z, z_density = add_std_normal_vector(builder, f"z{label}", self.unit_count, section)
        total_sd = let(
            f"total_sd_{label}", sqrt(square(sd) + square(error_sd)), "marginal sd of the measurements", section
        )
        sqrt_reliability = let(f"sqrt_reliability_{label}", sd / total_sd, "", section)
        conditional_mean = mean + square(sqrt_reliability) * (observed - mean)
        conditional_sd = sqrt_reliability * error_sd
        true_values = let(f"Xme_{label}", conditional_mean + conditional_sd * z, "latent true values", section)
        marginal_density = Density("latent", normal(mean, total_sd).log_density(observed), section=section)
        builder.add_density(marginal_density)
        labels = tuple(f"{true_values.name}[{unit}]" for unit in self.unit_labels)
        builder.add_variable(Variable("Xme", true_values, labels))
        builder.add_inverse_transform(z, (true_values - conditional_mean) / conditional_sd)
        statement = Notation("{} ~ {}", observed, normal(true_values, error_sd).to_notation(observed), note="measured")
        return true_values, (statement, [z_density, marginal_density])

    def _make_unit_data(self, node: Node, values: Array, comment: str, lower: float | None = None) -> Data:
        """Create data with one element per unit from the row `values` of `node`, which must be constant in a unit."""
        if self.unit_index is not None:
            row_values, values = values, np.empty(len(self.unit_labels))
            values[self.unit_index.value] = row_values
            if (is_inconsistent := values[self.unit_index.value] != row_values).any():
                level = self.unit_labels[self.unit_index.value[is_inconsistent.argmax()]]
                raise node.build_error(
                    f"With gr = {self.group_name} me() needs one value for each group, but '{level}' has several."
                )
        return Data(
            get_variable_name(node),
            values,
            shape=(self.unit_count,),
            lower=lower,
            comment=comment,
            section=self.section,
        )

    def _add_scalar(self, class_: str, spec: MeasurementErrorSpec, default_prior: DefaultPrior) -> Symbol:
        """Add and report the parameter of `class_` for the variable of `spec`."""
        label = f"{class_}_{spec.label}"
        parameter_spec = ParameterSpec(label, PriorKey(class_, spec.label), default_prior, label)
        return self.model_builder.add_reported_scalar(class_, parameter_spec, "", self.section)

    def _add_correlations(self, specs: Sequence[MeasurementErrorSpec]) -> Expr:
        """Add the correlation matrix of the variables of `specs`, and return its Cholesky factor."""
        labels, name = [spec.label for spec in specs], "_".join(filter(None, ("me", self.group_name)))
        return add_correlation_cholesky(
            self.model_builder, PriorKey("corme", group=self.group_name), labels, name, self.section
        )
