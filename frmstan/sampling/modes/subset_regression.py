"""Least-squares fits to subsets of the rows, which locate the modes of heavy-tailed and mixture likelihoods."""

from collections.abc import Sequence

import numpy as np

from frmstan.ir.expr import Array
from frmstan.stats.least_squares import fit_weighted_least_squares

_CONCENTRATION_STEPS = 3
_MAX_OPERATIONS = 1e8
_MAX_OVERLAP = 0.7  # between the rows that two distinct fits retain


def fit_least_trimmed_squares(
    design: Array, response: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the coefficients and residual scales of up to `count` distinct least-trimmed-squares fits, best first.

    As in Rousseeuw and Van Driessen's FAST-LTS, each starts from a few rows and is refitted to the rows nearest to it.
    """
    row_count, column_count = design.shape
    subset_count = int(np.clip(_MAX_OPERATIONS / (row_count * column_count**2), 8, 200))
    # With many columns a random subset is rarely free of outliers, so some subsets are the rows of least leverage.
    scaled = np.column_stack([design, response])
    scaled = np.abs(scaled - np.median(scaled, axis=0)) / np.maximum(scaled.std(axis=0), np.finfo(float).tiny)
    distances = rng.random((subset_count, row_count))
    distances[:3] = scaled[:, :-1].max(axis=1), np.sum(scaled**2, axis=1), scaled[:, -1]
    proportions = np.resize([0.5, 0.5, 0.5, 0.75, 0.3], subset_count)
    sizes = np.maximum(np.ceil(proportions * row_count).astype(int), column_count + 1)
    retained = _select_smallest(distances, np.where(np.arange(subset_count) < 3, sizes, column_count))
    for _ in range(_CONCENTRATION_STEPS + 1):
        coefficients, residuals = fit_weighted_least_squares(design, response, retained)
        retained = _select_smallest(np.abs(residuals), sizes)
    scales = np.maximum(np.max(np.abs(residuals) * retained, axis=1), 1e-6 * response.std() + np.finfo(float).tiny)
    cauchy_log_likelihoods = -np.log(scales[:, None] + residuals**2 / scales[:, None]).sum(axis=1)
    distinct_indices: list[int] = []
    candidates = np.argsort(-cauchy_log_likelihoods)
    while len(candidates) and len(distinct_indices) < count:
        best, others = candidates[0], candidates[1:]
        overlaps = (retained[others] & retained[best]).sum(axis=1) / np.minimum(sizes[others], sizes[best])
        distinct_indices.append(best)
        candidates = others[overlaps <= _MAX_OVERLAP]
    return coefficients[distinct_indices], scales[distinct_indices]


def assign_random_components(design: Array, response: Array, component_count: int, rng: np.random.Generator) -> Array:
    """Return a component index for each row, by one of four rules that is chosen at random."""
    row_count = len(response)
    residuals = fit_weighted_least_squares(design, response, np.ones((1, row_count)))[1][0]
    match rng.integers(4):
        case 0:  # bands of the residuals
            cuts = np.quantile(residuals, np.sort(rng.uniform(0.03, 0.97, component_count - 1)))
            return np.searchsorted(cuts, residuals)
        case 1:  # k-means++ seeds, which favor small and remote clusters
            distances = np.abs(residuals - rng.choice(residuals))[None]
            for _ in range(component_count - 1):
                seed = np.argmax(distances.min(axis=0) ** 2 / rng.exponential(size=row_count))
                distances = np.vstack([distances, np.abs(residuals - residuals[seed])])
            return distances.argmin(axis=0)
        case 2:  # regression lines through random rows
            sizes = np.full(component_count, design.shape[1])
            subsets = _select_smallest(rng.random((component_count, row_count)), sizes)
            return np.abs(fit_weighted_least_squares(design, response, subsets)[1]).argmin(axis=0)
        case _:  # narrow components inside a wide one
            components = np.zeros(row_count, dtype=int)
            for component in range(1, component_count):
                subset = _select_smallest(rng.random((1, row_count)), np.array([design.shape[1]]))
                distances = np.abs(fit_weighted_least_squares(design, response, subset)[1][0])
                components[distances <= np.quantile(distances, rng.uniform(0.1, 1 / component_count))] = component
            return components


def fit_components(
    designs: Sequence[Array], responses: Sequence[Array], components: Array
) -> tuple[list[Array], Array]:
    """Return each component's coefficients and residual sd, from the rows that `components` assigns to it."""
    coefficients, scales = [], []
    for index, (design, response) in enumerate(zip(designs, responses, strict=True)):
        weights = (components == index) + 1e-6  # an empty component gets the pooled fit
        fitted, residuals = fit_weighted_least_squares(design, response, weights[None])
        coefficients.append(fitted[0])
        scales.append(max(np.sqrt(np.average(residuals[0] ** 2, weights=weights)), 0.01 * response.std()))
    return coefficients, np.array(scales)


def _select_smallest(values: Array, counts: Array) -> Array:
    """Return a mask of the `counts[k]` smallest elements in row k of `values`. Of tied ones, the first are selected."""
    # Sorting values is several times as fast as sorting indices.
    thresholds = np.sort(values, axis=1)[np.arange(len(values)), np.minimum(counts, values.shape[1]) - 1, None]
    is_below, is_tied = values < thresholds, values == thresholds
    return is_below | (is_tied & (is_tied.cumsum(axis=1) <= (counts - is_below.sum(axis=1))[:, None]))
