"""Clusters the terms of a sum over rows, so that each cluster has few distinct rows and is cheap to compute on them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd

from frmstan.ir.expr import Array

LOOKUP_COST = 2.0  # per row: indexing a vector and adding the result
_MIN_ROWS_PER_LEVEL = 2
_MAX_EXHAUSTIVE_CLUSTERS = 24  # with more clusters only neighbors are merged, which keeps the search linear
_COST_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class TermCluster:
    """The terms at `term_indices`. Their inputs have `level_count` distinct rows, which `level_codes` assigns to rows.

    `row_cost` is the cost of adding the terms to one row, and `level_cost` the cost of summing them on all levels.
    """

    term_indices: tuple[int, ...]
    level_codes: Array
    level_count: int
    row_cost: float
    level_cost: float

    @classmethod
    def from_term(cls, term_index: int, level_codes: Array, row_cost: float) -> TermCluster:
        """Create the cluster of one term. Its `level_codes` must be consecutive integers from 0."""
        level_count = int(level_codes.max()) + 1
        return cls((term_index,), level_codes, level_count, row_cost, row_cost * level_count)

    def estimate_lookup_cost(self, row_count: int) -> float:
        """Estimate the cost of summing the terms on their levels and looking up the sum for `row_count` rows."""
        return self.level_cost + LOOKUP_COST * row_count

    def estimate_best_cost(self, row_count: int) -> float:
        """Estimate the cost of adding the terms to `row_count` rows, directly or by a lookup."""
        return min(self.row_cost * row_count, self.estimate_lookup_cost(row_count))


def cluster_terms(terms: Sequence[TermCluster], row_count: int) -> list[TermCluster]:
    """Merge `terms` greedily while the cost for `row_count` rows does not rise. Omit those with too many levels."""
    clusters = [term for term in terms if term.level_count * _MIN_ROWS_PER_LEVEL <= row_count]
    rank_merge = cache(partial(_rank_merge, row_count=row_count))
    while True:
        is_exhaustive = len(clusters) <= _MAX_EXHAUSTIVE_CLUSTERS
        pairs = itertools.combinations(clusters, 2) if is_exhaustive else itertools.pairwise(clusters)
        ranks = {pair: rank for pair in pairs if (rank := rank_merge(*pair))}
        if not ranks:
            return clusters
        first, second = max(ranks, key=ranks.__getitem__)
        clusters[clusters.index(first)] = _merge_clusters(first, second)
        clusters.remove(second)


def _rank_merge(first: TermCluster, second: TermCluster, row_count: int) -> tuple[bool, float] | None:
    """Return the priority of merging `first` and `second`, or None if they should stay apart.

    Nested clusters come first, as merging them adds no level. A merge that saves nothing is allowed, because a lookup
    becomes cheaper than a matrix product only after several columns are merged.
    """
    merged = _merge_clusters(first, second)
    separate_cost = first.estimate_best_cost(row_count) + second.estimate_best_cost(row_count)
    if (
        merged.level_count * _MIN_ROWS_PER_LEVEL > row_count
        or merged.estimate_best_cost(row_count) > separate_cost + _COST_TOLERANCE
    ):
        return None
    is_nested = merged.level_count == max(first.level_count, second.level_count)
    return is_nested, first.level_cost + second.level_cost - merged.level_cost


def _merge_clusters(first: TermCluster, second: TermCluster) -> TermCluster:
    """Return the cluster of the terms of `first` and `second`."""
    level_codes, levels = pd.factorize(first.level_codes.astype(np.int64) * second.level_count + second.level_codes)
    return TermCluster(
        tuple(sorted(first.term_indices + second.term_indices)),
        level_codes.astype(np.int32),
        len(levels),
        first.row_cost + second.row_cost,
        first.estimate_best_cost(len(levels)) + second.estimate_best_cost(len(levels)),
    )
