"""`car(M, gr, type)`: conditional autoregressive effects of areas, with densities computed from the edge list."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from frmstan.data.grouping import build_grouping_factor
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import emit_warning, format_names
from frmstan.families.distributions.continuous import std_normal
from frmstan.formula.group_options import read_choice, split_grouping_columns
from frmstan.formula.literals import drop_null_arguments
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import ExpandedTerms
from frmstan.ir.constraints.bounds import POSITIVE, REAL, UNIT_INTERVAL
from frmstan.ir.correlated_response import AutocorrelationTerm
from frmstan.ir.expr import Array, Data, Dim, Expr, Function, Parameter, Size, Symbol, const, let
from frmstan.ir.functions.arrays import dot, dot_self, sum_elements, take
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI, log1m, sqrt, square
from frmstan.ir.model import Density, Variable
from frmstan.ir.notation import Notation, describe_call
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.autocor.adjacency import AdjacencyGraph
from frmstan.terms.autocor.row_labels import find_label_columns
from frmstan.terms.autocor.time_index import declare_autocorrelation_classes
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.term_kind import PredictorBuilder, TermKind, find_term_calls

_SOFT_CONSTRAINT_SD = 0.001  # brms's prior sd for the mean of intrinsic effects

# The effects before scaling by `sdcar`, and the inverse map from their values to the sampled parameters.
type _UnscaledEffects = tuple[Expr, Callable[[Expr], dict[Parameter, Expr]]]

_append_zero = Function(
    "with_zero",
    2,
    lambda vector, _: np.pad(vector, ((0, 0), (0, 1))),
    shape=lambda _, size: (size,),
    stan_template="append_row({0}, 0)",
)
_head = Function("head", 2, lambda vector, size: vector[:, : size[0]], shape=lambda _, size: (size,))


def _parse_arguments(call: Call) -> dict[str, Node]:
    """Return the arguments of `call` by name, without the optional ones that are null."""
    arguments = call.bind_arguments("M", "gr", "type", required=1)
    return drop_null_arguments(arguments) | {"M": arguments["M"]}


def _get_data_expressions(terms: ExpandedTerms) -> Iterable[Node]:
    """Return the grouping columns of the `car()` calls in `terms`."""
    return (
        node
        for call in find_term_calls(terms, "car")
        for node in split_grouping_columns(_parse_arguments(call).get("gr"))
    )


def _build_car_terms(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Add the `car()` term of each of `predictor_builders` that has one."""
    for predictor_builder in predictor_builders:
        calls = find_term_calls(predictor_builder.formula_terms, "car")
        if len(calls) > 1:
            raise calls[1].build_error("A predictor can have only one car() term. Remove this one.")
        for call in calls:
            _CarBuilder(call, predictor_builder, builder).build()


class _CarBuilder:
    """A builder of one `car()` term. Every type samples effects with a scale of 1, and multiplies them by `sdcar`."""

    def __init__(self, call: Call, predictor_builder: PredictorBuilder, builder: ModelBuilder) -> None:
        self.call, self.predictor_builder, self.model_builder = call, predictor_builder, builder
        self.section = f"{call} on {predictor_builder.prefix}" if predictor_builder.prefix else str(call)
        arguments, format_name = _parse_arguments(call), predictor_builder.format_name
        self.car_type = read_choice(arguments.get("type"), *_BUILD_METHODS_BY_TYPE)
        self.grouping_columns = split_grouping_columns(arguments.get("gr"))
        levels = build_grouping_factor(builder.frame, self.grouping_columns).levels if self.grouping_columns else None
        self.graph = AdjacencyGraph.from_data2(builder.frame, arguments["M"], levels)
        self.matrix_name = str(arguments["M"])
        self.densities: list[Density] = []
        self.area_count = len(self.graph.degrees)
        self.area_dim = Size(format_name("N_areas"), self.area_count, "areas", section=self.section)
        edge_dim = Size(format_name("N_pairs"), len(self.graph.edges), "pairs of neighbors", self.section)
        self.edge_endpoints = [
            Data(
                format_name(name),
                indices,
                shape=(edge_dim,),
                kind="index",
                upper=self.area_dim,
                comment="an area of each pair",
                section=self.section,
            )
            for name, indices in zip(("neighbor_1", "neighbor_2"), self.graph.edges.T, strict=True)
        ]
        weights = self.graph.edge_weights
        self.edge_weights: Expr = const(1)
        if (weights != 1).any():
            self.edge_weights = Data(
                format_name("pair_weights"),
                weights,
                shape=(edge_dim,),
                comment="weight of each pair",
                section=self.section,
            )

    def build(self) -> None:
        """Add the parameters and densities to the model, and each row's area effect to the predictor."""
        builder = self.model_builder
        constants = builder.response_scales.get_prior_constants(builder.mean_link)
        sd = self._add_scalar("sdcar", DefaultPrior(parse_prior("student_t(3, 0, scale)", constants), POSITIVE))
        unscaled, invert = _BUILD_METHODS_BY_TYPE[self.car_type](self)
        effects = self._add_area_variable("rcar", sd * unscaled, "effect of each area")
        for parameter, value in invert(effects / sd).items():
            builder.add_inverse_transform(parameter, value)
        area_index = builder.make_row_data(
            self.predictor_builder.format_name("area"),
            self._encode_areas,
            kind="index",
            upper=self.area_dim,
            comment="area of each row",
            section=self.section,
        )
        self.predictor_builder.terms.append(AutocorrelationTerm(take(effects, area_index)))

    def build_escar(self) -> _UnscaledEffects:
        """Build a proper CAR with the precision D - car W, whose determinant follows from the eigenvalues of D^-1 W."""
        self._reject_isolated_areas()
        rho = self._add_scalar("car", DefaultPrior(domain=UNIT_INTERVAL))
        z = self._add_unconstrained_vector("zcar", self.area_dim)
        degrees = self._make_data("neighbor_count", self.graph.degrees, "number of neighbors per area")
        eigenvalues = self._make_data(
            "eigenvalues", self.graph.compute_eigenvalues(), "eigenvalues of the row-normalized W"
        )
        edge_products = dot(self.edge_weights * take(z, self.edge_endpoints[0]), take(z, self.edge_endpoints[1]))
        quadratic_form = dot(degrees, square(z)) - 2 * rho * edge_products
        self._add_density(0.5 * (sum_elements(log1m(rho * eigenvalues)) - quadratic_form))
        self._add_normalizing_constant(0.5 * np.log(self.graph.degrees).sum() - self.area_count * LOG_SQRT_TWO_PI)
        self._annotate_effects(z, "multi_normal", Notation("D - {} * W", rho))
        return z, lambda unscaled: {z: unscaled}

    def build_esicar(self) -> _UnscaledEffects:
        """Build an intrinsic CAR whose effects sum to zero, by a Householder reflection of n - 1 free parameters."""
        self._reject_isolated_areas()
        free_dim = Size(
            self.predictor_builder.format_name("N_free"), self.area_count - 1, "areas minus 1", section=self.section
        )
        sqrt_n = math.sqrt(self.area_count)
        free = self._add_unconstrained_vector("zcar", free_dim)
        weights = np.append(np.full(self.area_count - 1, 1 / (self.area_count + sqrt_n)), 1 / sqrt_n)
        reflection = self._make_data("reflection", weights, "Householder vector for the sum-to-zero constraint")
        z = let(
            self.predictor_builder.format_name("zero_sum"),
            _append_zero(free, self.area_dim) - sum_elements(free) * reflection,
            "",
            self.section,
        )
        self._add_pairwise_difference_density(z)
        self._annotate_effects(z, "intrinsic_normal", Notation("D - W"), "the elements sum to 0")

        def invert(unscaled: Expr) -> dict[Parameter, Expr]:
            return {free: _head(unscaled, free_dim) + sum_elements(_head(unscaled, free_dim)) / (sqrt_n + 1)}

        return z, invert

    def build_icar(self) -> _UnscaledEffects:
        """Build an intrinsic CAR with brms's soft sum-to-zero constraint, which is a narrow prior on the mean.

        The mean is sampled in units of that prior's sd, so that the constraint does not reduce the step size.
        """
        raw = self._add_unconstrained_vector("zcar_raw", self.area_dim)
        mean_scale = _SOFT_CONSTRAINT_SD * sqrt(self.area_dim)
        self._add_pairwise_difference_density(raw)
        self._add_density(std_normal().log_density(sum_elements(raw) / sqrt(self.area_dim)))
        z = raw - (1 - mean_scale) * (sum_elements(raw) / self.area_dim)
        note = f"the mean of the elements is normal with mean 0 and sd {_SOFT_CONSTRAINT_SD}"
        self._annotate_effects(z, "intrinsic_normal", Notation("D - W"), note)
        return z, lambda unscaled: {raw: unscaled + (1 / mean_scale - 1) * (sum_elements(unscaled) / self.area_dim)}

    def build_bym2(self) -> _UnscaledEffects:
        """Build the sum of a scaled intrinsic CAR, with the proportion `rhocar` of the variance, and iid effects."""
        if self.graph.component_count > 1:
            raise self.call.build_error(
                f"{self._describe_components()}, so bym2 cannot be scaled. Connect them in the adjacency matrix."
            )
        rho = self._add_scalar("rhocar", DefaultPrior(parse_prior("beta(1, 1)"), UNIT_INTERVAL))
        z, invert_spatial = self.build_icar()
        spatial = self._add_area_variable("zcar", z, "spatial component")
        nonspatial = self._add_unconstrained_vector("nszcar", self.area_dim)
        self._add_density(std_normal().log_density(nonspatial))
        scaling_factor = self._make_data(
            "car_scale", self.graph.compute_bym2_scaling_factor(), "geometric mean of zcar's variances"
        )
        scaled_spatial = sqrt(rho / scaling_factor) * spatial

        def invert(unscaled: Expr) -> dict[Parameter, Expr]:
            return {**invert_spatial(spatial), nonspatial: (unscaled - scaled_spatial) / sqrt(1 - rho)}

        return scaled_spatial + sqrt(1 - rho) * nonspatial, invert

    def _add_pairwise_difference_density(self, z: Expr) -> None:
        """Add the intrinsic CAR density of `z`. On a disconnected graph it is improper, and a warning is emitted."""
        differences = take(z, self.edge_endpoints[0]) - take(z, self.edge_endpoints[1])
        self._add_density(-0.5 * dot_self(sqrt(self.edge_weights) * differences))
        if self.graph.component_count == 1:
            self._add_normalizing_constant(
                0.5 * self.graph.compute_log_determinant() - (self.area_count - 1) * LOG_SQRT_TWO_PI
            )
            return
        self.model_builder.add_improper_prior(self.predictor_builder.make_prior_key("rcar"))
        emit_warning(
            f"{self._describe_components()}, so in {self.call} the differences between those sets have a flat prior."
        )

    def _describe_components(self) -> str:
        return f"The areas form {self.graph.component_count} disconnected sets"

    def _reject_isolated_areas(self) -> None:
        """Raise an error if an area has no neighbors."""
        isolated = [label for label, degree in zip(self.graph.labels, self.graph.degrees, strict=True) if not degree]
        if isolated:
            raise self.call.build_error(
                f"With type = '{self.car_type}' every area needs a neighbor in the data, but {format_names(isolated)} "
                "have none. Connect them in the adjacency matrix, or remove their rows."
            )

    def _encode_areas(self, frame: ModelFrame) -> Array:
        """Return the index of the area of each row of `frame`."""
        if not self.grouping_columns:
            if frame is not frame.training_frame:
                raise self.call.build_error("Without gr, car() cannot assign new rows to areas. Refit with gr.")
            return np.arange(frame.row_count)
        groups = build_grouping_factor(frame, self.grouping_columns)
        if groups.new_levels:
            raise self.call.build_error(
                f"car() has no estimates for the new areas {format_names(groups.new_levels)}. Remove their rows."
            )
        return groups.level_indices

    def _add_scalar(self, class_: str, default_prior: DefaultPrior) -> Symbol:
        return self.predictor_builder.add_scalar(class_, default_prior, self.section)

    def _add_unconstrained_vector(self, name: str, size: Dim) -> Parameter:
        """Add the vector parameter `name` of length `size`, without a density."""
        parameter = Parameter(self.predictor_builder.format_name(name), REAL, shape=(size,), section=self.section)
        self.model_builder.add_parameter(parameter)
        return parameter

    def _add_area_variable(self, class_: str, value: Expr, comment: str) -> Symbol:
        """Report `value`, which has an element per area, as a variable of `class_`."""
        symbol = let(self.predictor_builder.format_name(class_), value, comment, self.section)
        self.model_builder.add_variable(
            Variable(class_, symbol, tuple(f"{symbol.name}[{i + 1}]" for i in range(self.area_count)))
        )
        return symbol

    def _make_data(self, name: str, value: Array | float, comment: str) -> Data:
        """Create the data `name` from `value`, which is a scalar or has an element per area."""
        values = np.asarray(value, dtype=float)
        return Data(
            self.predictor_builder.format_name(name),
            values,
            shape=(self.area_dim,) * values.ndim,
            comment=comment,
            section=self.section,
        )

    def _add_density(self, log_density: Expr) -> None:
        self.densities.append(Density("latent", log_density, section=self.section))
        self.model_builder.add_density(self.densities[-1])

    def _annotate_effects(self, z: Expr, name: str, precision: Notation, constraint_note: str = "") -> None:
        """Note that the densities so far give `z` the distribution `name` with `precision` and `constraint_note`."""
        symbol = Symbol(self.predictor_builder.format_name("u"), shape=z.shape)
        note = f"over the areas; W is their adjacency matrix ({self.matrix_name}), and D is diagonal with its row sums"
        distribution = describe_call(name, [("mean", 0), ("precision", precision)], constraint_note)
        statement = Notation("{:all} ~ {}", symbol, distribution, note=note)
        self.model_builder.annotate(z, statement, display=symbol, replaces=self.densities)

    def _add_normalizing_constant(self, log_constant: float) -> None:
        self._add_density(self._make_data("log_normalizer", log_constant, "constant term of the log density"))


_BUILD_METHODS_BY_TYPE = {
    "escar": _CarBuilder.build_escar,
    "esicar": _CarBuilder.build_esicar,
    "icar": _CarBuilder.build_icar,
    "bym2": _CarBuilder.build_bym2,
}

CAR_TERM_KIND = TermKind(
    order=60,
    function_names=("car",),
    parameter_classes=declare_autocorrelation_classes("car", "sdcar", "rhocar"),
    get_data_expressions=_get_data_expressions,
    find_optional_columns=partial(find_label_columns, ("car",)),
    build=_build_car_terms,
    is_autocorrelation=True,
)
