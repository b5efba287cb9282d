"""The weights with which a marginal mean averages the rows of a reference grid, and the nesting of its factors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError, format_names
from frmstan.estimates.means.reference_grid import ReferenceGrid
from frmstan.formula.syntax import find_variable_names
from frmstan.ir.expr import Array
from frmstan.validation import validate_choice

_WEIGHT_SCHEMES = ("equal", "proportional", "outer", "cells", "flat")

type Nesting = dict[str, list[str]]  # maps each nested factor to all the factors that it is nested in


def resolve_nesting(grid: ReferenceGrid, nesting: object) -> Nesting:
    """Return the user's `nesting` or, if that is None, the nesting that the data and formulas of `grid` imply."""
    if nesting is None:
        parents_by_name = _detect_nesting(grid)
    elif isinstance(nesting, Mapping):
        parents_by_name = {
            name: list(parents) if isinstance(parents, list | tuple) else [parents] for name, parents in nesting.items()
        }
        grid.validate_names("nesting", [*nesting, *(name for names in parents_by_name.values() for name in names)])
    else:
        raise FrmstanError("nesting must be a dict such as {'class': 'school'}, or {} for no nesting.")
    for parents in parents_by_name.values():
        for parent in parents:  # the list grows, so this also visits the appended factors
            parents += [name for name in parents_by_name.get(parent, ()) if name not in parents]
    return {name: parents for name, parents in parents_by_name.items() if parents and name not in parents}


def _detect_nesting(grid: ReferenceGrid) -> Nesting:
    """Find the factors of `grid` that determine another one in the data, or occur only in interactions with it."""
    names, is_observed = [name for name, levels in grid.levels.items() if len(levels) > 1], grid.counts > 0
    terms = [
        {name for node in term for name in find_variable_names(node)}
        for formula in grid.formulas
        for term in (*formula.population_terms, *formula.special_terms)
    ]

    def count_observed_cells(*cell_names: str) -> int:
        return int(np.count_nonzero(np.bincount(grid.combine_codes(cell_names)[is_observed])))

    def is_nested(name: str, parent: str) -> bool:
        if not is_observed.all() and count_observed_cells(name, parent) == count_observed_cells(name) > 1:
            return True
        own_terms = [term for term in terms if name in term]
        is_structural = bool(own_terms) and all(parent in term for term in own_terms)
        are_factors = name in grid.factor_names and parent in grid.factor_names
        return are_factors and is_structural and any(parent in term and name not in term for term in terms)

    nesting: Nesting = {}
    for name in names:
        others = (other for other in names if other != name and name not in nesting.get(other, ()))
        nesting[name] = [other for other in others if is_nested(name, other)]
    return nesting


def find_existing_rows(grid: ReferenceGrid, nesting: Nesting) -> Array:
    """Return the mask of the rows of `grid` in which each level of a factor in `nesting` is in its own group."""
    mask = np.ones(grid.row_count, dtype=bool)
    for name, parents in nesting.items():
        mask &= _sum_within(grid, grid.counts, [name, *parents]) > 0
    return mask


def compute_weights(grid: ReferenceGrid, kept_names: Sequence[str], weights: object, nesting: Nesting) -> Array:
    """Return the `weights` of the rows of `grid`, which sum to 1, or to 0 without data, in each cell of `kept_names`.

    A factor in `nesting` is averaged within its groups before those groups are averaged.
    """
    row_weights = find_existing_rows(grid, nesting).astype(float)
    remaining_names = [name for name in grid.levels if name not in kept_names and len(grid.levels[name]) > 1]
    if isinstance(weights, str):
        validate_choice("weights", weights, _WEIGHT_SCHEMES)
    elif any(name in nesting for name in remaining_names):
        raise FrmstanError("Numeric weights cannot average over a nested factor. Name a scheme, or pass nesting={}.")
    while True:
        nested_names = sorted(
            (name for name in remaining_names if name in nesting), key=lambda name: len(nesting[name])
        )
        group_names = list(dict.fromkeys([*nesting[nested_names[-1]], *nested_names[:-1]])) if nested_names else []
        averaged_names = [name for name in remaining_names if name not in group_names]
        remaining_names = [name for name in remaining_names if name in group_names]
        cell_names = [*kept_names, *remaining_names]
        if averaged_names:
            row_weights *= _compute_relative_weights(grid, weights, averaged_names, group_names, cell_names)
        totals = _sum_within(grid, row_weights, cell_names)
        row_weights /= np.where(totals > 0, totals, 1)
        if not remaining_names:
            return row_weights


def _compute_relative_weights(
    grid: ReferenceGrid, weights: Any, averaged_names: list[str], group_names: list[str], cell_names: list[str]
) -> Array | float:
    """Return the unnormalized `weights` of the rows of `grid`, to average over `averaged_names` within `cell_names`.

    Marginal frequencies are counted within the nesting groups `group_names`.
    """
    if not isinstance(weights, str):
        values, count = np.asarray(weights), math.prod(len(grid.levels[name]) for name in averaged_names)
        is_valid = values.shape == (count,) and values.dtype.kind in "iuf"
        if not (is_valid and np.isfinite(values).all() and values.min() >= 0 < values.max()):
            raise FrmstanError(
                f"weights must be one of {format_names(_WEIGHT_SCHEMES, 5)}, or {count} non-negative numbers: one for "
                f"each combination of {format_names(averaged_names)}, of which the first varies fastest."
            )
        return values[grid.combine_codes(averaged_names)]
    if weights == "equal":
        return 1
    if weights == "proportional":
        return _sum_within(grid, grid.counts, [*averaged_names, *group_names])
    if weights == "outer":
        return np.prod([_sum_within(grid, grid.counts, [name, *group_names]) for name in averaged_names], axis=0)
    cell_counts = _sum_within(grid, grid.counts, [*averaged_names, *cell_names])
    return cell_counts if weights == "cells" else cell_counts > 0


def _sum_within(grid: ReferenceGrid, values: Array, names: Sequence[str]) -> Array:
    """Return, for each row of `grid`, the sum of `values` over the rows with its levels of the variables `names`."""
    codes = grid.combine_codes(names)
    return np.bincount(codes, values)[codes]
