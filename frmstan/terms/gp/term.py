"""The kind of term for Gaussian processes: `gp(x)` is exact, and `gp(x, k = 10)` is a Hilbert-space approximation."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from frmstan import limits
from frmstan.data import state_keys
from frmstan.data.model_frame import ModelFrame
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import ExpandedTerms, get_variable_name
from frmstan.ir.expr import Array, Data, Expr, Symbol, const, let
from frmstan.ir.functions.elementwise import power, square
from frmstan.ir.model import Density, Variable
from frmstan.ir.notation import Notation, join_notations
from frmstan.ir.parameter_class import ParameterClass, SummarySection
from frmstan.ir.penalized_terms import PenalizedBasisTerm
from frmstan.ir.prediction_hooks import EffectPlotSpec
from frmstan.terms.basis_common import (
    add_penalized_term,
    format_section_title,
    get_column_names,
    list_plot_effects,
    make_default_sd_prior,
)
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.gp.exact import MAX_EXACT_GP_POINTS, ExactGPTerm, GPLocations, add_exact_gp_term
from frmstan.terms.gp.length_scale_prior import make_length_scale_prior, tune_inverse_gamma
from frmstan.terms.gp.spec import GPSpec, compute_max_distance, compute_min_distance, sort_maximin
from frmstan.terms.smooth.spec import find_unique_rows
from frmstan.terms.term_kind import PredictorBuilder, TermKind, find_term_calls

_BOUNDARY_MARGIN = 1.5  # the safety factor of the `c` that an error message suggests
_SUMMARY_SECTION = SummarySection(20, "Gaussian Process Hyperparameters")


def _get_data_expressions(terms: ExpandedTerms) -> Iterable[Node]:
    """Yield the covariates and `by` variables of the `gp()` calls in `terms`."""
    return (node for call in find_term_calls(terms, "gp") for node in GPSpec(call).data_expressions)


def _add_gp_terms(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Add a process for each `gp()` call of `predictor_builders` and each level of its `by` variable."""
    for predictor_builder in predictor_builders:
        for spec in map(GPSpec, find_term_calls(predictor_builder.formula_terms, "gp")):
            for by_level, by_label in enumerate(spec.compute_by_design(builder.frame)[0]):
                _GPBuilder(predictor_builder, builder, spec, by_level, sanitize_coef_label(by_label)).build()


class _GPBuilder:
    """The builder of the process that `spec` defines for one level of its `by` variable, at index `by_level`."""

    def __init__(
        self, predictor_builder: PredictorBuilder, builder: ModelBuilder, spec: GPSpec, by_level: int, by_label: str
    ) -> None:
        self.predictor_builder, self.model_builder = predictor_builder, builder
        self.spec, self.by_level, self.by_label = spec, by_level, by_label
        self.covariate_labels = [sanitize_coef_label(get_variable_name(node)) for node in spec.covariates]
        self.label = "gp" + "".join(self.covariate_labels) + by_label
        self.section = format_section_title(spec.call, predictor_builder, by_label)
        self.plot_spec = EffectPlotSpec((spec.call,), list_plot_effects(get_column_names(spec.data_expressions)))
        self.transform_state = builder.frame.transform_state.get_or_fit(
            state_keys.format_gp_key(spec.call, by_level), self._fit_state
        )

    def build(self) -> None:
        """Add the marginal sd and the length scales, and then the exact or the approximate process."""
        predictor_builder, spec, state = self.predictor_builder, self.spec, self.transform_state
        sd = predictor_builder.add_scalar("sdgp", make_default_sd_prior(self.model_builder), self.section, self.label)
        suffixes = self.covariate_labels if len(spec.length_scale_axes) > 1 else [""]
        comment = "relative to the maximum distance between points" if spec.is_scaled else ""
        length_scales = []
        for suffix, shape_and_scale in zip(suffixes, state["priors"], strict=True):
            label = self.label + suffix
            prior = make_length_scale_prior(predictor_builder.format_name("lscale", label), shape_and_scale)
            length_scales.append(predictor_builder.add_scalar("lscale", prior, self.section, label, comment))
        if spec.basis_size is None:
            # The first revision reported the points in their internal order.
            fgp_to_point = state.get("reported", np.arange(len(state["points"])))
            locations = GPLocations(spec, self.by_level, state["points"], state["unit"], fgp_to_point)
            term: ExactGPTerm | PenalizedBasisTerm = add_exact_gp_term(
                predictor_builder, self.model_builder, locations, sd, length_scales, self.label, self.plot_spec
            )
        else:
            term = self._add_approximate_term(sd, length_scales)
        self._annotate_term(term.expr, term.density, sd, length_scales)

    def _annotate_term(self, expr: Expr, density: Density, sd: Expr, length_scales: Sequence[Expr]) -> None:
        """Set the notation of the term `expr`, a process with `sd` and `length_scales` whose prior is `density`."""
        spec, process = self.spec, Symbol(self.predictor_builder.format_name("f", self.label))
        display = Notation("{}({})", process, join_notations(Notation("{}[i]", str(node)) for node in spec.covariates))
        if spec.by is not None:
            display = Notation("{}[i] * {}", self.by_label, display)
        if len(length_scales) == 1:
            distance = Notation("d / {}", length_scales[0])
            notes = [f"d is the distance in {', '.join(map(str, spec.covariates))}"]
        else:
            ratios = (
                Notation("(d[{}] / {})^2", str(node), scale)
                for node, scale in zip(spec.covariates, length_scales, strict=True)
            )
            distance, notes = (
                Notation("sqrt({})", join_notations(ratios, " + ")),
                ["d is the distance in each variable"],
            )
        notes[0] += ", divided by the largest distance between two points" if spec.is_scaled else ""
        if spec.basis_size:
            factors = ", ".join(f"{factor:g}" for factor in spec.boundary_factors)
            notes.append(f"Hilbert-space approximation with k = {spec.basis_size} and c = {factors}")
        template = '{} ~ GP("mean" = 0, "covariance" = {}^2 * ' + spec.kernel.notation + '), "with" r = {}'
        statement = Notation(template, process, sd, distance, note="; ".join(notes))
        self.model_builder.annotate(expr, statement, display=display, replaces=[density])

    def _fit_state(self) -> dict[str, Any]:
        """Validate the training points, and return the state of the process. Saved fits store its keys.

        The state has the distance unit and the length-scale priors. An exact process adds its points, and an
        approximate one adds the center and half-widths of its domain.
        """
        spec, frame = self.spec, self.model_builder.frame
        points = spec.get_rows_and_points(frame, self.by_level)[2]
        unique_points, _ = find_unique_rows(points)
        for axes in spec.length_scale_axes:
            if not np.ptp(unique_points[:, axes], axis=0).any():
                raise spec.covariates[axes[0]].build_error(
                    f"{self.section} needs at least two distinct values of this variable."
                )
        if spec.basis_size is None and len(unique_points) > MAX_EXACT_GP_POINTS:
            raise spec.call.build_error(
                f"An exact Gaussian process takes up to {MAX_EXACT_GP_POINTS:,} distinct points, but this term has "
                f"{len(unique_points):,}. Set k to use an approximation, as in gp(x, k = 20)."
            )
        if spec.basis_size and spec.basis_size ** len(spec.covariates) * frame.row_count > limits.MAX_DESIGN_ENTRIES:
            raise spec.call.build_error(
                f"This basis would have more than {limits.MAX_DESIGN_ENTRIES:,} values. Lower k."
            )
        distance_unit = compute_max_distance(unique_points) if spec.is_scaled else 1.0
        scaled_points = unique_points / distance_unit
        distance_ranges = (
            (compute_min_distance(scaled_points[:, axes]), compute_max_distance(scaled_points[:, axes]))
            for axes in spec.length_scale_axes
        )
        state: dict[str, Any] = {
            "unit": distance_unit,
            "priors": [tune_inverse_gamma(*distance_range) for distance_range in distance_ranges],
        }
        if spec.basis_size is None:
            sorted_points = sort_maximin(unique_points)
            return state | {"points": sorted_points, "reported": self._find_reported_points(sorted_points)}
        center = (scaled_points if spec.is_grouped else np.sort(points, axis=0) / distance_unit).mean(axis=0)
        boundary = np.broadcast_to(spec.boundary_factors, len(center)) * max(1, np.ptp(scaled_points - center))
        if (np.abs(scaled_points - center) >= boundary).any():
            raise spec.call.build_error(
                "This value of c puts the approximation's boundary inside the data. Set c to more than 1."
            )
        return state | {"centre": center, "boundary": boundary}

    def _find_reported_points(self, points: Array) -> Array:
        """Return the indices of `points` in brms's order: as they first appear, or with gr = FALSE one for each row."""
        _, rows, row_points = self.spec.get_rows_and_points(self.model_builder.frame, self.by_level)
        _, codes = find_unique_rows(
            np.vstack([points, row_points[np.argsort(self.model_builder.get_row_numbers()[rows])]])
        )
        indices = np.argsort(codes[: len(points)])[codes[len(points) :]]
        return pd.unique(indices) if self.spec.is_grouped else indices

    def _add_approximate_term(self, sd: Expr, length_scales: Sequence[Expr]) -> PenalizedBasisTerm:
        """Add the Hilbert-space approximation of the process with `sd` and `length_scales` (Solin and Särkkä 2020).

        Its basis is sines on a box around the points. The spectral density gives the variances of their coefficients.
        """
        predictor_builder, spec, section = self.predictor_builder, self.spec, self.section
        frequencies = spec.compute_frequencies(self.transform_state["boundary"])
        column_count, dimension = frequencies.shape
        name = predictor_builder.format_name("basis", self.label)
        basis = self.model_builder.make_row_data(
            name, self._evaluate_sine_basis, column_count, comment="sine basis functions", section=section
        )
        squared_norms: Expr = const(0)
        volume: Expr = const(1)
        for axes, length_scale in zip(spec.length_scale_axes, length_scales, strict=True):
            suffix = self.covariate_labels[axes[0]] if len(length_scales) > 1 else ""
            name = predictor_builder.format_name("omega2", self.label + suffix)
            squared_frequencies = np.sum(frequencies[:, axes] ** 2, axis=1)
            squared_norms += square(length_scale) * Data(
                name, squared_frequencies, shape=(column_count,), comment="squared frequencies", section=section
            )
            volume *= power(length_scale, len(axes))
        spectral_sd = spec.kernel.build_spectral_sd(sd, dimension, volume, squared_norms)
        coefficient_sds = let(
            predictor_builder.format_name("spectrum", self.label),
            spectral_sd,
            "prior sd of each basis coefficient",
            section,
        )
        names = predictor_builder.format_name("rgp", self.label), predictor_builder.format_name("zgp", self.label)
        term = add_penalized_term(predictor_builder, self.model_builder, basis, coefficient_sds, names, self.plot_spec)
        labels = tuple(f"{names[1]}[{k + 1}]" for k in range(column_count))
        self.model_builder.add_variable(Variable("zgp", term.standardized_coefficients, labels))
        return term

    def _evaluate_sine_basis(self, frame: ModelFrame) -> Array:
        """Evaluate the approximation's basis on the rows of `frame`. Raise an error for a point outside its domain."""
        weights, rows, points = self.spec.get_rows_and_points(frame, self.by_level)
        points = points / self.transform_state["unit"] - self.transform_state["centre"]
        boundary = self.transform_state["boundary"]
        boundary_ratios = (np.abs(points) / boundary).max(axis=1)
        is_saved_training_data = frame is frame.training_frame and frame.transform_state.is_first_revision
        if (boundary_ratios > 1).any() and not is_saved_training_data:
            # The sines force the function to 0 at the boundary, and reflect it beyond the boundary.
            required_factor = _BOUNDARY_MARGIN * boundary_ratios.max() * max(self.spec.boundary_factors)
            raise self.spec.call.build_error(
                f"{frame.describe_row(rows[boundary_ratios.argmax()]).capitalize()} lies beyond the boundary within "
                f"which {self.section} is approximated. Refit with c = {required_factor:.3g} or more and k raised in "
                "proportion, or without k for an exact process."
            )
        frequencies = self.spec.compute_frequencies(boundary)
        values = weights[rows, None] / math.sqrt(np.prod(boundary))
        for axis, half_width in enumerate(boundary):
            unique_frequencies, inverse_indices = np.unique(frequencies[:, axis], return_inverse=True)
            values = values * np.sin(np.outer(points[:, axis] + half_width, unique_frequencies))[:, inverse_indices]
        basis = np.zeros((frame.row_count, len(frequencies)))
        basis[rows] = values
        return basis


GP_TERM_KIND = TermKind(
    order=16,
    function_names=("gp",),
    parameter_classes=(
        ParameterClass("sdgp", 90, _SUMMARY_SECTION, "sd"),
        ParameterClass("lscale", 100, _SUMMARY_SECTION),
        ParameterClass("zgp", 440),
        ParameterClass("fgp", 450),
    ),
    get_data_expressions=_get_data_expressions,
    build=_add_gp_terms,
)
