"""The parameters of the covariance matrix of one level's effects, with their names and default priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from frmstan.families.distributions.multivariate import lkj_corr_cholesky
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import GroupTerm, get_variable_name
from frmstan.ir.constraints.bounds import POSITIVE, CholeskyFactorCorr
from frmstan.ir.expr import Array, Data, Expr, Parameter, Symbol, let
from frmstan.ir.functions.arrays import below_diagonal, cholesky, correlation_matrix, scale_rows, tcrossprod
from frmstan.ir.model import Bijector, GroupCoefficient, PriorStatement, Variable
from frmstan.ir.notation import Notation, NotationArgument
from frmstan.priors.distribution import parse_prior
from frmstan.priors.key import PriorKey
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.group.coefficients import GroupCoefficientSpec


@dataclass(frozen=True, eq=False)
class CovarianceBuilder:
    """The builder through which a covariance structure adds the parameters and data of one covariance matrix."""

    model_builder: ModelBuilder
    coefficient_specs: Sequence[GroupCoefficientSpec]
    name_suffix: str  # ends the Stan names of the symbols
    section: str
    arguments: Mapping[str, Node]  # the arguments of the structure's call, such as `d` of `rr()`
    stratum_suffix: str = ""  # ":armctl" under `gr(g, by = arm)`
    bijectors: dict[Parameter, Bijector] = field(default_factory=dict)

    @property
    def term(self) -> GroupTerm:
        return self.coefficient_specs[0].term

    @property
    def coefficient_count(self) -> int:
        return len(self.coefficient_specs)

    @property
    def coefficients(self) -> tuple[GroupCoefficient, ...]:
        return tuple(spec.coefficient for spec in self.coefficient_specs)

    @property
    def combined_coefficient(self) -> GroupCoefficient:
        """The label that represents all coefficients in parameter names: "times" for `0 + times`."""
        effects = self.term.effects
        slopes = [":".join(map(get_variable_name, variables)) for variables in effects.population_terms]
        words = ["Intercept", *slopes] if effects.has_intercept else slopes
        return GroupCoefficient(sanitize_coef_label("_".join(words)), self.coefficients[0].prefix)

    def make_default_sd_prior(self, coefficient_spec: GroupCoefficientSpec | None = None) -> DefaultPrior:
        """Return the default sd prior for the response of `coefficient_spec`, or by default for that of the block.

        As in brms, it has mu's scale even for effects on another distributional parameter.
        """
        builder = coefficient_spec.predictor_builder.model_builder if coefficient_spec else self.model_builder
        constants = builder.response_scales.get_prior_constants(builder.mean_link)
        return DefaultPrior(parse_prior("student_t(3, 0, scale)", constants), POSITIVE)

    def add_sds(self) -> Symbol:
        """Add and report a standard deviation for each coefficient: a vector, or a scalar for a single coefficient."""
        is_vector, group, name = self.coefficient_count > 1, self.term.group_name, f"sd_{self.name_suffix}"
        sd_specs = [
            ParameterSpec(
                f"sd_{group}__{spec.coefficient.full_label}{self.stratum_suffix}",
                spec.predictor_builder.make_prior_key("sd", spec.coefficient.label, group),
                self.make_default_sd_prior(spec),
                f"sd_{group}",
                f"{name}_{spec.coefficient.full_label}" if is_vector else name,
            )
            for spec in self.coefficient_specs
        ]
        if is_vector:
            comment = ", ".join(coefficient.full_label for coefficient in self.coefficients)
            sds = self.model_builder.add_vector_parameter(name, sd_specs, comment, self.section)
            return self._report_symbol("sd", sds, sd_specs)
        return self.model_builder.add_reported_scalar("sd", sd_specs[0], "", self.section, group)

    def add_reported_scalar(self, class_: str, default_prior: DefaultPrior, comment: str) -> Symbol:
        """Add and report a scalar of `class_` that applies to the entire term, such as `rho_g__times`."""
        spec = self._make_parameter_spec(class_, default_prior)
        return self.model_builder.add_reported_scalar(class_, spec, comment, self.section, self.term.group_name)

    def add_vector_parameter(
        self, class_: str, default_prior: DefaultPrior, element_labels: Sequence[str], comment: str
    ) -> Symbol:
        """Add a vector of `class_` whose elements share a prior. The caller reports it or a derived quantity."""
        specs = [self._make_parameter_spec(class_, default_prior, f"[{label}]") for label in element_labels]
        return self.model_builder.add_vector_parameter(f"{class_}_{self.name_suffix}", specs, comment, self.section)

    def report_vector(self, class_: str, symbol: Symbol, element_labels: Sequence[str]) -> None:
        """Report `symbol` as a variable of `class_`, with `element_labels` as its subscripts."""
        specs = [self._make_parameter_spec(class_, DefaultPrior(), f"[{label}]") for label in element_labels]
        self._report_symbol(class_, symbol, specs)

    def make_data(self, name: str, value: Array | float, comment: str = "") -> Data:
        """Return `value` as Stan data, named with `name` and `name_suffix`."""
        values = np.asarray(value, dtype=float)
        return Data(f"{name}_{self.name_suffix}", values, shape=values.shape, comment=comment, section=self.section)

    def annotate_correlations(self, factor: Expr, template: str, *arguments: NotationArgument, note: str = "") -> Expr:
        """Return the Cholesky `factor`, after noting that entry (k, l) of its matrix is `template` with `arguments`."""
        matrix = Symbol(f"Omega_{self.name_suffix}")
        statement = Notation("{}[k, l] = " + template, matrix, *arguments, note=note)
        self.model_builder.annotate(tcrossprod(factor), statement, display=matrix)
        return factor

    def set_bijector(self, symbol: Symbol, bijector: Bijector) -> Symbol:
        """Make maximum likelihood unconstrain `symbol` with `bijector` if it is a parameter, and return `symbol`."""
        if isinstance(symbol, Parameter):
            self.bijectors[symbol] = bijector
        return symbol

    def _make_parameter_spec(self, class_: str, default_prior: DefaultPrior, subscript: str = "") -> ParameterSpec:
        """Return the spec of a parameter of `class_` for the entire term. Its names end with `subscript`."""
        group, coefficient = self.term.group_name, self.combined_coefficient
        label = f"{class_}_{group}__{coefficient.full_label}{self.stratum_suffix}{subscript}"
        prior_key = self.coefficient_specs[0].predictor_builder.make_prior_key(class_, coefficient.label, group)
        stan_name = f"{class_}_{self.name_suffix}{subscript}"
        return ParameterSpec(label, prior_key, default_prior, f"{class_}_{group}", stan_name)

    def _report_symbol(self, class_: str, symbol: Symbol, specs: Sequence[ParameterSpec]) -> Symbol:
        """Report `symbol` as a variable of `class_` with the labels of `specs`, and return it."""
        self.model_builder.add_variable(
            Variable(class_, symbol, tuple(spec.label for spec in specs), self.term.group_name)
        )
        return symbol


def build_unstructured_cholesky(builder: CovarianceBuilder) -> Expr:
    """Add an sd per coefficient and a correlation per pair to `builder`; return the covariance's Cholesky factor."""
    sds = builder.add_sds()
    if builder.coefficient_count == 1:
        return sds
    group = builder.term.group_name
    labels = [coefficient.full_label + builder.stratum_suffix for coefficient in builder.coefficients]
    prior_key = PriorKey("cor", group=group)
    return scale_rows(
        sds, add_correlation_cholesky(builder.model_builder, prior_key, labels, builder.name_suffix, builder.section)
    )


def add_correlation_cholesky(
    builder: ModelBuilder, prior_key: PriorKey, labels: Sequence[str], name: str, section: str
) -> Parameter:
    """Add and return `L_<name>`, the Cholesky factor of a correlation matrix with the LKJ prior of `prior_key`.

    The correlation of each pair of `labels` is reported.
    """
    size, label_prefix = len(labels), "_".join(filter(None, (prior_key.class_, prior_key.group, prior_key.resp)))
    comment = "Cholesky factor of the correlations"
    factor = Parameter(f"L_{name}", CholeskyFactorCorr(), shape=(size, size), comment=comment, section=section)
    builder.add_parameter(factor)
    builder.annotate(tcrossprod(factor), display=Symbol(f"Omega_{name}"))
    label_pairs = [(labels[column], labels[row]) for row in range(size) for column in range(row)]
    comment = "; ".join(f"{first} with {second}" for first, second in label_pairs)
    correlations = let(f"cor_{name}", below_diagonal(tcrossprod(factor)), comment, section)
    correlation_labels = tuple(f"{label_prefix}__{first}__{second}" for first, second in label_pairs)
    variable = Variable(prior_key.class_, correlations, correlation_labels, prior_key.group)
    builder.add_variable(variable)
    builder.add_inverse_transform(factor, cholesky(correlation_matrix(correlations, size)))

    prior = builder.prior_resolver.register_parameter(prior_key, DefaultPrior(parse_prior("lkj(1)")))
    if (lkj_shape := prior.distribution.lkj_shape) is not None:
        builder.add_prior_density(lkj_corr_cholesky(factor, lkj_shape), prior)
        beta_shape = lkj_shape + size / 2 - 1  # each correlation's marginal is a symmetric beta on (-1, 1)

        def draw_correlations(rng: np.random.Generator, count: int) -> Array:
            return 2 * rng.beta(beta_shape, beta_shape, count) - 1

        builder.add_prior_statement(PriorStatement(label_prefix, variable.labels, draw_correlations))
    return factor
