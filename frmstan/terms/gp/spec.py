"""`GPSpec`, the parsed arguments of `gp()`, and functions on the distances between its points."""

from dataclasses import replace
from itertools import product

import numpy as np

from frmstan import limits
from frmstan.data.columns import Factor, FloatArray, IntArray
from frmstan.data.design_matrix import build_design_matrix
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import format_suggestion
from frmstan.formula.literals import (
    drop_null_arguments,
    read_elements,
    read_flag,
    read_integer,
    read_positive_number,
    read_string,
)
from frmstan.formula.syntax import Call
from frmstan.formula.term_algebra import get_variable_name
from frmstan.terms.gp.kernels import KERNELS, compute_distances
from frmstan.terms.smooth.spec import evaluate_covariates, find_unique_rows, parse_covariates

_DEFAULT_BOUNDARY_FACTOR = 1.25
_CHUNK_ENTRY_COUNT = 2**22


class GPSpec:
    """One `gp()` term. `basis_size` is the number of basis functions on each axis, or None if the process is exact."""

    def __init__(self, call: Call) -> None:
        self.call, self.covariates = call, parse_covariates(call)
        options = drop_null_arguments(
            replace(call, args=(), keyword_indices=()).bind_arguments(
                "by", "k", "cov", "iso", "gr", "cmc", "scale", "c"
            )
        )
        self.by, dimension = options.get("by"), len(self.covariates)
        self.data_expressions = self.covariates if self.by is None else (*self.covariates, self.by)
        kernel_name = read_string(options["cov"]) if "cov" in options else "exp_quad"
        if kernel_name not in KERNELS:
            raise options["cov"].build_error(
                f"Unknown kernel '{kernel_name}'. {format_suggestion(kernel_name, KERNELS)}"
            )
        self.kernel = KERNELS[kernel_name]
        self.is_grouped, self.is_scaled, self._uses_cell_means, is_isotropic = (
            read_flag(options.get(flag), True) for flag in ("gr", "scale", "cmc", "iso")
        )
        # For each length scale, the indices of the covariates that share it.
        self.length_scale_axes = [list(range(dimension))] if is_isotropic else [[axis] for axis in range(dimension)]
        max_basis_size = int(limits.MAX_DESIGN_COLUMNS ** (1 / dimension))
        self.basis_size = read_integer(options["k"], 1, max_basis_size) if "k" in options else None
        self.boundary_factors = (
            list(map(read_positive_number, read_elements(options["c"])))
            if "c" in options
            else [_DEFAULT_BOUNDARY_FACTOR]
        )
        if len(self.boundary_factors) not in (1, dimension):
            raise options["c"].build_error("c takes one value, or one for each variable.")

    def compute_by_design(self, frame: ModelFrame) -> tuple[list[str], FloatArray]:
        """Return the name suffix of each of the term's processes, and a column of row weights in `frame` for each."""
        if self.by is None:
            return [""], np.ones((frame.row_count, 1))
        if not self.has_factor_by(frame):
            return [get_variable_name(self.by)], frame.evaluate_numeric(self.by)[:, None]
        design = build_design_matrix(frame, [(self.by,)], has_intercept=not self._uses_cell_means)
        if self._uses_cell_means:
            return list(design.labels), design.matrix
        labels = [f"{get_variable_name(self.by)}Intercept", *design.labels]
        return labels, np.column_stack([np.ones(frame.row_count), design.matrix])

    def has_factor_by(self, frame: ModelFrame) -> bool:
        """Check whether `by` is a factor in `frame`. Each process then covers only its rows of non-zero weight."""
        return self.by is not None and isinstance(frame.evaluate_column(self.by), Factor)

    def get_rows_and_points(self, frame: ModelFrame, by_level: int) -> tuple[FloatArray, IntArray, FloatArray]:
        """Return the weights of all rows of `frame` in the process `by_level`, its row indices, and their points."""
        weights = self.compute_by_design(frame)[1][:, by_level]
        rows = np.flatnonzero(weights) if self.has_factor_by(frame) else np.arange(frame.row_count)
        return weights, rows, evaluate_covariates(frame, self.covariates)[rows]

    def compute_frequencies(self, boundary: FloatArray) -> FloatArray:
        """Return each basis function's angular frequency on each axis. The first axis varies fastest.

        `boundary` has the half-width of the approximation's domain on each axis.
        """
        assert self.basis_size is not None
        harmonics = np.array(list(product(range(1, self.basis_size + 1), repeat=len(boundary))))[:, ::-1]
        return harmonics * np.pi / (2 * boundary)


def compute_max_distance(points: FloatArray) -> float:
    """Return the maximum distance between two of `points`.

    A pair is skipped if the sum of its distances from the center, an upper bound, does not exceed the maximum so far.
    """
    radii = np.linalg.norm(points - (points.min(axis=0) + points.max(axis=0)) / 2, axis=1)
    order = np.argsort(-radii)
    points, radii, max_distance = points[order], radii[order], 0.0
    chunk_size = max(1, _CHUNK_ENTRY_COUNT // len(points))
    for start in range(0, len(points), chunk_size):
        candidates = points[start:][radii[start:] + radii[start] > max_distance]
        if not len(candidates):
            break
        max_distance = max(max_distance, float(compute_distances(points[start : start + chunk_size], candidates).max()))
    return max_distance


def compute_min_distance(points: FloatArray) -> float:
    """Return the minimum distance between two distinct `points`."""
    from scipy.spatial import KDTree

    unique_points, _ = find_unique_rows(points)
    return float(KDTree(unique_points).query(unique_points, k=2)[0][:, 1].min())


def sort_maximin(points: FloatArray) -> FloatArray:
    """Order `points` so that each is the farthest from those before it, which stabilizes the Cholesky factorization."""
    min_distances, order = np.full(len(points), np.inf), []
    for _ in points:
        order.append(int(min_distances.argmax()))
        min_distances = np.minimum(min_distances, np.linalg.norm(points - points[order[-1]], axis=1))
        min_distances[order[-1]] = -1
    return points[order]
