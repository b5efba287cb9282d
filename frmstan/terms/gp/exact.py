"""Exact Gaussian processes: a latent value at each distinct point, and the conditional distribution at new points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from frmstan.data.columns import FloatArray, IntArray
from frmstan.data.model_frame import ModelFrame
from frmstan.ir.expr import Array, Data, Expr, Let, Parameter, Size, Symbol, const, let
from frmstan.ir.functions.arrays import cholesky, matmul, take
from frmstan.ir.functions.linalg import add_diag, solve_lower
from frmstan.ir.model import Density, Variable
from frmstan.ir.prediction_hooks import EffectPlotSpec, NewDataContext
from frmstan.terms.basis_common import add_std_normal_vector
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.gp.kernels import JITTER, compute_distances
from frmstan.terms.gp.spec import GPSpec
from frmstan.terms.smooth.spec import find_unique_rows
from frmstan.terms.term_kind import PredictorBuilder

MAX_EXACT_GP_POINTS = 5000


@dataclass(frozen=True, eq=False)
class GPLocations:
    """The training points of the exact process that `spec` defines for the level `by_level` of its `by` variable."""

    spec: GPSpec
    by_level: int
    points: FloatArray  # the distinct training points, in the units of the data
    distance_unit: float  # the unit of the length scales
    fgp_to_point: IntArray  # the index in `points` of each element of the reported vector `fgp`

    @property
    def point_to_fgp(self) -> IntArray:
        """The index of the first element of `fgp` that belongs to each point."""
        return np.unique(self.fgp_to_point, return_index=True)[1]

    def locate_rows(self, frame: ModelFrame) -> tuple[FloatArray, IntArray, FloatArray]:
        """Return the weight and the point index of each row of `frame`, and the points that are new.

        The indices of the new points follow those of the training points.
        """
        weights, rows, points = self.spec.get_rows_and_points(frame, self.by_level)
        unique_points, codes = find_unique_rows(np.vstack([self.points, points]))
        training_codes, index_by_code = codes[: len(self.points)], np.empty(len(unique_points), dtype=np.intp)
        new_codes = np.setdiff1d(codes, training_codes)
        index_by_code[np.concatenate([training_codes, new_codes])] = np.arange(len(unique_points))
        point_indices = np.zeros(frame.row_count, dtype=np.intp)
        point_indices[rows] = index_by_code[codes[len(self.points) :]]
        return weights, point_indices, unique_points[new_codes]


@dataclass(frozen=True, eq=False)
class ExactGPTerm:
    """The predictor term of an exact process: each row's element of `values` at `point_index`, times `weights`.

    `values` is `sd * cholesky_factor * standardized`.
    """

    locations: GPLocations
    sd: Expr
    length_scales: Sequence[Expr]
    correlations: Expr
    cholesky_factor: Let  # of `correlations`
    standardized: Parameter
    density: Density
    values: Let
    point_index: Data
    weights: Expr
    plot_spec: EffectPlotSpec
    reported_values: Let  # `values` in brms's order
    reported_index: Data  # each row's index in `reported_values`

    @property
    def expr(self) -> Expr:
        return self.weights * take(self.reported_values, self.reported_index)

    def predict_latents(self, new_data: NewDataContext) -> Mapping[Expr, Array]:
        """Return the term's value on the rows of `new_data`, with conditional draws at new points."""
        weights, point_indices, new_points = self.locations.locate_rows(new_data.frame)
        values = np.broadcast_to(
            new_data.evaluate_on_training(self.reported_values)[:, self.locations.point_to_fgp],
            (new_data.ndraws, len(self.locations.points)),
        )
        if len(new_points) > MAX_EXACT_GP_POINTS:
            raise self.locations.spec.call.build_error(
                f"An exact Gaussian process predicts up to {MAX_EXACT_GP_POINTS:,} new points at once, but the new "
                f"data has {len(new_points):,}. Use fewer rows, or a lower resolution."
            )
        if len(new_points):
            values = np.hstack([values, self._draw_conditional_values(values, new_points, new_data)])
        return {self.expr: weights * values[:, point_indices]}

    def _draw_conditional_values(self, values: Array, new_points: FloatArray, new_data: NewDataContext) -> Array:
        """Draw the process at `new_points`, conditional on each posterior draw of its `values` at the training points.

        With the training points first, their Cholesky factor is the leading block of the factor for all points.
        """
        from scipy import linalg

        locations, training_count = self.locations, len(self.locations.points)
        points = np.vstack([locations.points, new_points]) / locations.distance_unit
        distances = [compute_distances(points[:, axes], points[:, axes]) for axes in locations.spec.length_scale_axes]
        sds, *length_scales = (
            np.broadcast_to(new_data.evaluate_on_training(parameter), new_data.ndraws)
            for parameter in (self.sd, *self.length_scales)
        )
        new_values = new_data.rng.standard_normal((new_data.ndraws, len(new_points)))
        for draw, sd in enumerate(sds):
            scaled_distances = (
                distance / length_scale[draw] for distance, length_scale in zip(distances, length_scales, strict=True)
            )
            correlations = reduce(np.multiply, map(locations.spec.kernel.correlation, scaled_distances))
            correlations.flat[:: len(points) + 1] += JITTER
            factor = linalg.cholesky(correlations, lower=True, overwrite_a=True, check_finite=False)
            whitened = linalg.solve_triangular(
                factor[:training_count, :training_count], values[draw], lower=True, check_finite=False
            )
            new_values[draw] = factor[training_count:] @ np.concatenate([whitened, sd * new_values[draw]])
        return new_values


def add_exact_gp_term(
    predictor_builder: PredictorBuilder,
    builder: ModelBuilder,
    locations: GPLocations,
    sd: Symbol,
    length_scales: Sequence[Expr],
    label: str,
    plot_spec: EffectPlotSpec,
) -> ExactGPTerm:
    """Add a non-centered exact process at `locations`, with `sd` and `length_scales`, to `predictor_builder`.

    The names of its symbols end with `label`. Its values are reported as `fgp`.
    """
    spec, section, format_name = locations.spec, sd.section, predictor_builder.format_name
    point_count = Size(format_name("N", label), len(locations.points), "distinct points", section)
    correlations: Expr = const(1)
    for axes, length_scale in zip(spec.length_scale_axes, length_scales, strict=True):
        coordinates = locations.points[:, axes] / locations.distance_unit
        points = Data(
            format_name("points", label),
            coordinates,
            shape=(point_count, len(axes)),
            comment="coordinates of the points",
            section=section,
        )
        correlations *= spec.kernel.correlation_matrix_function(points, length_scale)
    correlations = let(
        format_name("correlations", label), add_diag(correlations, JITTER), "between the points", section
    )
    cholesky_factor = let(
        format_name("L", label), cholesky(correlations), "Cholesky factor of the correlations", section
    )
    z, density = add_std_normal_vector(builder, format_name("zgp", label), point_count, section)
    values = let(
        format_name("f_points", label), sd * matmul(cholesky_factor, z), "value of the process at each point", section
    )
    fgp_count = (
        point_count
        if len(locations.fgp_to_point) == point_count.value
        else Size(format_name("N_fgp", label), len(locations.fgp_to_point), "reported values")
    )
    make_index = partial(Data, kind="index", section=section)
    fgp_to_point = make_index(
        format_name("order", label),
        locations.fgp_to_point,
        shape=(fgp_count,),
        upper=point_count,
        comment="point of each reported value",
    )
    fgp = let(format_name("fgp", label), take(values, fgp_to_point), "in data order", section)
    builder.add_variable(Variable("fgp", fgp, tuple(f"{fgp.name}[{k + 1}]" for k in range(fgp_count.value))))
    point_to_fgp = make_index(format_name("rank", label), locations.point_to_fgp, shape=(point_count,), upper=fgp_count)
    builder.add_inverse_transform(z, solve_lower(cholesky_factor, take(fgp, point_to_fgp)) / sd)

    point_index = builder.make_row_data(
        format_name("point", label),
        lambda frame: locations.locate_rows(frame)[1],
        kind="index",
        upper=point_count,
        comment="point of each row",
        section=section,
    )
    fgp_index = make_index(
        format_name("element", label),
        point_to_fgp.value[point_index.value],
        shape=point_index.shape,
        upper=fgp_count,
        comment="reported value of each row",
    )
    weights: Expr = const(1)
    if spec.by is not None:
        weights = builder.make_row_data(
            format_name("by", label),
            lambda frame: locations.locate_rows(frame)[0],
            comment="multiplies the process in each row",
            section=section,
        )
    term = ExactGPTerm(
        locations,
        sd,
        length_scales,
        correlations,
        cholesky_factor,
        z,
        density,
        values,
        point_index,
        weights,
        plot_spec,
        fgp,
        fgp_index,
    )
    predictor_builder.terms.append(term)
    return term
