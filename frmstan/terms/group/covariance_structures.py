"""The covariance structures of glmmTMB, such as `ar1(0 + times | g)`, and the functions that build their factors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.data.data2 import compute_covariance_cholesky, get_data2_matrix
from frmstan.data.natural_order import sort_in_natural_order
from frmstan.data.ordered_values import find_time_step
from frmstan.data.r_eval.num_factor import parse_coordinates
from frmstan.errors import format_names, format_suggestion
from frmstan.formula.literals import read_integer
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import GroupTerm
from frmstan.ir.constraints.bounds import POSITIVE, REAL, Bounds
from frmstan.ir.expr import Array, Expr, Parameter, Symbol, get_literal_value, let
from frmstan.ir.functions import correlations
from frmstan.ir.functions.arrays import broadcast_like, cholesky, scale_rows, take_constant
from frmstan.ir.functions.elementwise import exp, log, power, sign, sqrt, square
from frmstan.ir.model import Bijector
from frmstan.ir.notation import Notation
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.group.coefficients import compute_coefficient_times, find_cell_means_factor
from frmstan.terms.group.covariance_builder import CovarianceBuilder, build_unstructured_cholesky
from frmstan.terms.regular_grid import count_grid_steps

# Adds the parameters of a covariance or correlation matrix, and returns a factor L such that the matrix is L L'.
type CovarianceFactorBuilder = Callable[[CovarianceBuilder], Expr]
_CONSECUTIVE_LEVELS_REMEDY = "To count each level as one step, number the times 1, 2, 3 and so on."
_OFF_DIAGONAL_NOTE = "for k != l; the diagonal is 1"
_LAG_NOTE = "d is the number of time steps between k and l"
_DISTANCE_NOTE = "d is the distance between the coordinates of k and l"
_JITTER = 1e-8  # added to the diagonal of a smooth kernel's matrix, which rounding would otherwise make singular


@dataclass(frozen=True)
class CovarianceStructure:
    """A parameterization of the covariance of one level's effects."""

    build_factor: CovarianceFactorBuilder  # the factor is lower triangular, and square unless `is_reduced_rank`
    argument_names: tuple[str, ...] = ()
    min_coefficients: int = 2
    is_independent: bool = False  # if true, each coefficient forms a separate block
    is_reduced_rank: bool = False
    centered_only_reason: str = ""  # why the block must stay centered, if it must


def parse_covariance_structure(term: GroupTerm) -> tuple[CovarianceStructure, dict[str, Node]]:
    """Return the covariance structure of `term`, unstructured by default, and the arguments of its call by name."""
    call = term.structure_call
    if call is None:
        return COVARIANCE_STRUCTURES["us"], {}
    if call.function not in COVARIANCE_STRUCTURES:
        suggestion = format_suggestion(call.function, COVARIANCE_STRUCTURES)
        raise call.build_error(f"There is no covariance structure {call.function}(). {suggestion}")
    if not term.is_correlated or (term.id is not None and call.function != "us"):
        raise call.build_error(
            f"{call.function}() sets this term's correlations. Write the term with one bar ('|'), and without an ID "
            "or the argument cor."
        )
    structure = COVARIANCE_STRUCTURES[call.function]
    required_count = 2 if "M" in structure.argument_names else 1
    return structure, call.bind_arguments("terms", *structure.argument_names, required=required_count)


def _scale_by_separate_sds(build_correlation_factor: CovarianceFactorBuilder) -> CovarianceFactorBuilder:
    """Return a factor builder that scales the result of `build_correlation_factor` by an sd for each coefficient."""

    def build_factor(builder: CovarianceBuilder) -> Expr:
        return scale_rows(builder.add_sds(), build_correlation_factor(builder))

    return build_factor


def _scale_by_common_sd(build_correlation_factor: CovarianceFactorBuilder) -> CovarianceFactorBuilder:
    """Return a factor builder that scales the result of `build_correlation_factor` by one sd for all coefficients."""

    def build_factor(builder: CovarianceBuilder) -> Expr:
        sd = builder.add_reported_scalar("sd", builder.make_default_sd_prior(), "shared by all coefficients")
        return sd * build_correlation_factor(builder)

    return build_factor


def _build_identity(builder: CovarianceBuilder) -> Expr:
    """Return the identity matrix over the coefficients of `builder`, or the scalar 1 for a single coefficient."""
    size = builder.coefficient_count
    identity = builder.make_data("identity", np.eye(size) if size > 1 else 1, "identity matrix")
    return builder.annotate_correlations(identity, "0", note=_OFF_DIAGONAL_NOTE) if size > 1 else identity


def _make_correlation_prior(lower: float = -1) -> DefaultPrior:
    """Return the uniform default prior of a correlation that is bounded below by `lower`."""
    return DefaultPrior(parse_prior("uniform(-1, 1)"), Bounds(lower, 1))


def _constrain_correlation(theta: Expr) -> Expr:
    """Map the real number `theta` to (-1, 1)."""
    return theta / sqrt(1 + square(theta))


def _unconstrain_correlation(rho: Expr) -> Expr:
    """Map the correlation `rho` to the real line. This is the inverse of `_constrain_correlation`."""
    return rho / sqrt(1 - square(rho))


def _build_exchangeable_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor for compound symmetry: all coefficients of `builder` have the correlation `rho`."""
    rho = builder.add_reported_scalar(
        "rho", _make_correlation_prior(-1 / (builder.coefficient_count - 1)), "correlation of any two coefficients"
    )
    factor = cholesky(rho + (1 - rho) * _build_identity(builder))
    return builder.annotate_correlations(factor, "{}", rho, note=_OFF_DIAGONAL_NOTE)


def _build_ar1_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor for AR(1): coefficients of `builder` that are k steps apart have correlation rho^k."""
    steps = _count_time_steps(builder)
    rho = builder.add_reported_scalar("rho", _make_correlation_prior(), "correlation of adjacent coefficients")
    builder.set_bijector(rho, Bijector(_constrain_correlation, _unconstrain_correlation))
    if (steps == 1).all():
        adjacent = broadcast_like(
            rho, builder.make_data("steps", np.ones(builder.coefficient_count - 1), "between adjacent times")
        )
    else:
        # Not every engine can differentiate pow() at rho = 0 for the exponents 0 and 1, and the optimizer starts there.
        is_consecutive = builder.make_data(
            "is_consecutive", (steps == 1).astype(float), "1 for times that are one step apart"
        )
        powers = power(rho, builder.make_data("steps", np.maximum(steps, 2.0), "between adjacent times"))
        adjacent = is_consecutive * rho + (1 - is_consecutive) * powers
    return builder.annotate_correlations(correlations.markov_cholesky(adjacent), "{}^d", rho, note=_LAG_NOTE)


def _build_toeplitz_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor of a correlation matrix for `builder` that has one correlation for each lag.

    The parameters are partial autocorrelations: unlike correlations, any values in (-1, 1) give a valid matrix.
    """
    time_indices = np.cumsum([0, *_count_time_steps(builder)])
    lag_matrix = np.abs(np.subtract.outer(time_indices, time_indices))
    if len(np.unique(lag_matrix)) <= time_indices[-1]:
        raise builder.term.node.build_error(
            "The times are not consecutive, so some lags never occur and their correlations cannot be estimated. "
            f"Use ar1() or ou(). {_CONSECUTIVE_LEVELS_REMEDY}"
        )
    lags = [str(lag) for lag in range(1, time_indices[-1] + 1)]
    pacf = builder.add_vector_parameter("pacf", _make_correlation_prior(), lags, "partial autocorrelation at each lag")
    rho = let(
        f"rho_{builder.name_suffix}", correlations.autocorrelations(pacf), "correlation at each lag", builder.section
    )
    builder.report_vector("pacf", pacf, lags)
    builder.report_vector("rho", rho, lags)
    if isinstance(pacf, Parameter):
        builder.model_builder.add_inverse_transform(pacf, correlations.partial_autocorrelations(rho))
        builder.bijectors[pacf] = Bijector(
            lambda theta: correlations.partial_autocorrelations(_constrain_correlation(theta)),
            lambda value: _unconstrain_correlation(correlations.autocorrelations(value)),
        )
    comment = "1 + the lag of each matrix entry"
    name = f"lag_{builder.name_suffix}"
    factor = cholesky(correlations.build_patterned_matrix(1, rho, lag_matrix, name, comment, builder.section))
    return builder.annotate_correlations(factor, "{:d}", rho, note=f"{_LAG_NOTE}; the diagonal is 1")


def _count_time_steps(builder: CovarianceBuilder) -> Array:
    """Return the number of time steps between consecutive coefficients of `builder`."""
    term = builder.term
    if term.effects.has_intercept:
        raise term.node.build_error(
            "This covariance structure needs a coefficient for each time. Write 0 + factor(time) before the bar."
        )
    times = compute_coefficient_times(term, builder.model_builder.frame)
    if times is None:
        return np.ones(builder.coefficient_count - 1, dtype=int)
    differences = np.diff(np.sort(times))
    frame, node = builder.model_builder.frame, term.effects.population_terms[0][0]
    remedy = f"For continuous time, use ou(). {_CONSECUTIVE_LEVELS_REMEDY}"
    return count_grid_steps(
        frame, node, times, differences, find_time_step(differences), subject="This covariance structure", remedy=remedy
    )


def _compute_coordinates(builder: CovarianceBuilder) -> Array:
    """Return a row of coordinates for each coefficient of `builder`, parsed from the levels of its `numFactor()`."""
    factor = find_cell_means_factor(builder.term, builder.model_builder.frame)
    coordinates = parse_coordinates(factor.levels) if factor else None
    if coordinates is None or len(np.unique(coordinates, axis=0)) < len(coordinates):
        raise builder.term.node.build_error(
            "This covariance structure needs distinct coordinates. Write 0 + numFactor(x, y) before the bar."
        )
    times = compute_coefficient_times(builder.term, builder.model_builder.frame)
    return coordinates if times is None else coordinates[np.argsort(times)]


def _compute_distances(builder: CovarianceBuilder) -> Array:
    """Return the matrix of Euclidean distances between the coordinates of the coefficients of `builder`."""
    coordinates = _compute_coordinates(builder)
    return np.sqrt(np.square(coordinates[:, None] - coordinates).sum(axis=2))


def _make_length_prior(builder: CovarianceBuilder, exponent: int = 1) -> DefaultPrior:
    """Return a lognormal default prior for a length raised to `exponent`, from the distances of `builder`.

    The median length is the geometric mean of the median nearest-neighbor distance and the maximum distance, so the
    prior does not depend on the unit of the coordinates.
    """
    distances = _compute_distances(builder)
    log_median = exponent * math.log(np.median(np.sort(distances)[:, 1]) * distances.max()) / 2
    location = builder.make_data(
        "prior_location", round(log_median, 2) + 0.0, "from the distances between the coordinates"
    )
    return DefaultPrior(parse_prior("lognormal(location, 1.5)", {"location": location}), POSITIVE)


def _add_range_parameter(builder: CovarianceBuilder) -> Symbol:
    """Add and return the `range` of a spatial correlation function of `builder`."""
    return builder.add_reported_scalar(
        "range", _make_length_prior(builder), "correlation range, in the units of the coordinates"
    )


def _build_ornstein_uhlenbeck_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor of the correlations exp(-decay * time difference) for `builder`."""
    times = _compute_coordinates(builder)
    differences = np.diff(times[:, 0])
    if times.shape[1] > 1 or (differences < 0).any():
        raise builder.term.node.build_error(
            "ou() needs one coordinate, in increasing order. Write 0 + numFactor(time)."
        )
    decay = builder.add_reported_scalar(
        "decay", _make_length_prior(builder, -1), "decay rate of the correlation, per unit of time"
    )
    factor = correlations.markov_cholesky(
        exp(-decay * builder.make_data("time_differences", differences, "between adjacent times"))
    )
    return builder.annotate_correlations(factor, "exp(-{} * d)", decay, note=_DISTANCE_NOTE)


def _build_exponential_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor of the correlations exp(-distance / range) for `builder`."""
    distances = builder.make_data("distance", _compute_distances(builder), "between the coordinates")
    scale = _add_range_parameter(builder)
    return builder.annotate_correlations(cholesky(exp(-distances / scale)), "exp(-d / {})", scale, note=_DISTANCE_NOTE)


def _build_gaussian_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor of the correlations exp(-(distance / range)^2) for `builder`."""
    distances = builder.make_data("distance", _compute_distances(builder), "between the coordinates")
    scale = _add_range_parameter(builder)
    factor = cholesky(exp(-square(distances) / square(scale)) + _JITTER * _build_identity(builder))
    return builder.annotate_correlations(factor, "exp(-(d / {})^2)", scale, note=_DISTANCE_NOTE)


def _build_matern_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor of Matérn correlations for `builder`, evaluating each distinct distance once."""
    scale, smoothness_prior = _add_range_parameter(builder), DefaultPrior(parse_prior("lognormal(0, 0.7)"), POSITIVE)
    smoothness = builder.add_reported_scalar("smoothness", smoothness_prior, "0.5 gives exp(); gau() is the limit")
    unique_distances, distance_indices = np.unique(_compute_distances(builder), return_inverse=True)
    distances = builder.make_data("distance", unique_distances[1:], "the distinct distances, in increasing order")
    kernel = correlations.matern_correlation(
        distances / scale, take_constant(distances, 0) / scale, smoothness, builder.section
    )
    pattern = distance_indices.reshape(builder.coefficient_count, builder.coefficient_count)
    name, comment = f"entry_index_{builder.name_suffix}", "1 + the distance index of each matrix entry"
    factor = cholesky(correlations.build_patterned_matrix(1 + _JITTER, kernel, pattern, name, comment, builder.section))
    template = 'matern(d / {}, "smoothness" = {})'
    return builder.annotate_correlations(factor, template, scale, smoothness, note=_DISTANCE_NOTE)


def _build_fixed_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor of the `data2` matrix that the argument `M` of `builder` names.

    Labeled rows are matched to the coefficients' names, or to the levels of `0 + f`. Unlabeled rows are taken in order.
    """
    node, frame = builder.arguments["M"], builder.model_builder.frame
    matrix, factor = get_data2_matrix(frame, node), find_cell_means_factor(builder.term, frame)
    labels = [coefficient.label for coefficient in builder.coefficients]
    if matrix.labels is not None:
        matches_levels = factor is not None and not set(labels) <= set(matrix.labels)
        values = matrix.get_submatrix(
            matrix.find_row_indices(factor.levels if factor and matches_levels else labels, node, "the effects")
        )
    elif factor is not None and all(map(str.isdecimal, factor.levels)) and not _is_increasing(factor.levels):
        values = matrix.get_submatrix(matrix.find_row_indices(factor.levels, node, "the effects"))
    elif len(values := matrix.dense) != builder.coefficient_count:
        raise node.build_error(f"'{node}' has {len(values)} rows. It needs one for each of {format_names(labels)}.")
    elif factor is not None and _has_other_natural_order(factor.levels) and not frame.transform_state.is_first_revision:
        raise node.build_error(
            f"'{node}' has no labels, and the levels {format_names(factor.levels)} are not in their natural order. "
            f"Pass pd.DataFrame({node}, index=levels, columns=levels), with the levels in the order of its rows."
        )
    cholesky_factor = compute_covariance_cholesky(values, node)
    if builder.coefficient_count == 1:
        return builder.make_data("L", cholesky_factor[0, 0], f"Cholesky factor of {node}")
    data = builder.make_data("L", cholesky_factor, f"Cholesky factor of {node}")
    return builder.annotate_correlations(data, "{}[k, l]", str(node))


def _has_other_natural_order(levels: tuple[str, ...]) -> bool:
    """Check whether `levels` are in code-point order although their natural order differs."""
    return list(levels) == sorted(levels) and sort_in_natural_order(levels) not in (None, levels)


def _is_increasing(integer_labels: Sequence[str]) -> bool:
    """Check whether `integer_labels` are in numeric order."""
    return list(integer_labels) == sorted(integer_labels, key=int)


def _build_proportional_cholesky(builder: CovarianceBuilder) -> Expr:
    """Return the Cholesky factor of sd^2 times the `data2` matrix that the argument `M` of `builder` names."""
    sd = builder.add_reported_scalar(
        "sd", builder.make_default_sd_prior(), f"the covariance is its square times {builder.arguments['M']}"
    )
    builder.set_bijector(sd, Bijector(lambda theta: exp(theta / 2), lambda value: 2 * log(value)))
    return sd * _build_fixed_cholesky(builder)


def _build_loading_matrix(builder: CovarianceBuilder) -> Expr:
    """Return the lower-triangular loadings of the coefficients of `builder` on `d` latent factors.

    A factor's sign is not identified. A bound would trap chains, so the sign is fixed only in the reported loadings.
    """
    coefficient_count = builder.coefficient_count
    rank = read_integer(builder.arguments["d"], 1, coefficient_count) if "d" in builder.arguments else 2
    entries = [(k, k) for k in range(rank)] + [(row, k) for k in range(rank) for row in range(k + 1, coefficient_count)]
    element_labels = [f"{builder.coefficients[row].label},{k + 1}" for row, k in entries]
    default_prior = DefaultPrior(builder.make_default_sd_prior().distribution, REAL)
    loadings = builder.add_vector_parameter(
        "loading", default_prior, element_labels, "diagonal entries, then the lower triangle in column-major order"
    )
    _validate_loading_prior(builder)
    comment = "with each factor's first loading positive"
    factor_signs = sign(take_constant(loadings, [k for _, k in entries]))
    signed_loadings = let(f"signed_{loadings.name}", loadings * factor_signs, comment, builder.section)
    builder.report_vector("loading", signed_loadings, element_labels)
    assert isinstance(loadings, Parameter)
    builder.model_builder.add_inverse_transform(loadings, signed_loadings)
    pattern = np.zeros((coefficient_count, rank), dtype=int)
    pattern[tuple(np.transpose(entries))] = np.arange(1, len(entries) + 1)
    matrix = correlations.build_patterned_matrix(
        0,
        loadings,
        pattern,
        f"entry_index_{builder.name_suffix}",
        "1 + the loading index of each matrix entry",
        builder.section,
    )
    note = f"of rank {rank}, with zeros above the diagonal"
    symbol = Symbol(f"Lambda_{builder.name_suffix}")
    builder.model_builder.annotate(matrix, Notation("{} = matrix({})", symbol, loadings, note=note), display=symbol)
    return matrix


def _validate_loading_prior(builder: CovarianceBuilder) -> None:
    """Raise an error unless the prior of the loadings of `builder` is unbounded, and flat or symmetric around zero."""
    prior_key = builder.coefficient_specs[0].predictor_builder.make_prior_key(
        "loading", builder.combined_coefficient.label, builder.term.group_name
    )
    prior = builder.model_builder.prior_resolver.resolved_priors[prior_key]
    distribution = prior.distribution.univariate
    is_symmetric = (
        distribution
        and distribution.primitive.center_index is not None
        and get_literal_value(distribution.arguments[distribution.primitive.center_index]) == 0
    )
    if prior.bounds != REAL or (prior.distribution.text and not is_symmetric):
        raise builder.term.node.build_error(
            "The signs of the loadings are not identified, so their prior must be unbounded and symmetric around 0. "
            "Use a prior such as normal(0, 1)."
        )


_TOEPLITZ_CENTERED_REASON = (
    "its lag correlations are not positive definite for all values, and have no closed-form Cholesky factor"
)
_DISTANCE_CENTERED_REASON = "its Cholesky factor is dense, and must be recomputed for each value of the range or decay"
_make_toeplitz_structure = partial(CovarianceStructure, centered_only_reason=_TOEPLITZ_CENTERED_REASON)
_make_distance_structure = partial(CovarianceStructure, centered_only_reason=_DISTANCE_CENTERED_REASON)

COVARIANCE_STRUCTURES = {
    "us": CovarianceStructure(build_unstructured_cholesky, min_coefficients=1),
    "diag": CovarianceStructure(build_unstructured_cholesky, min_coefficients=1, is_independent=True),
    "homdiag": CovarianceStructure(_scale_by_common_sd(_build_identity), min_coefficients=1),
    "cs": CovarianceStructure(_scale_by_separate_sds(_build_exchangeable_cholesky)),
    "homcs": CovarianceStructure(_scale_by_common_sd(_build_exchangeable_cholesky)),
    "ar1": CovarianceStructure(_scale_by_common_sd(_build_ar1_cholesky)),
    "hetar1": CovarianceStructure(_scale_by_separate_sds(_build_ar1_cholesky)),
    "toep": _make_toeplitz_structure(_scale_by_separate_sds(_build_toeplitz_cholesky)),
    "homtoep": _make_toeplitz_structure(_scale_by_common_sd(_build_toeplitz_cholesky)),
    "ou": _make_distance_structure(_scale_by_common_sd(_build_ornstein_uhlenbeck_cholesky)),
    "exp": _make_distance_structure(_scale_by_common_sd(_build_exponential_cholesky)),
    "gau": _make_distance_structure(_scale_by_common_sd(_build_gaussian_cholesky)),
    "mat": _make_distance_structure(_scale_by_common_sd(_build_matern_cholesky)),
    "rr": CovarianceStructure(_build_loading_matrix, ("d",), is_reduced_rank=True),
    "propto": CovarianceStructure(_build_proportional_cholesky, ("M",), min_coefficients=1),
    "equalto": CovarianceStructure(_build_fixed_cholesky, ("M",), min_coefficients=1),
}
