"""The effects of a second grouping factor, in a likelihood from which a first, larger factor is integrated out.

With `Q` the orthonormal basis of the first factor's design, the second factor's design `Z` and effects `r` enter the
levels' residuals as `Q' Z r`. The forms of this cross-product are:

- nested: each level lies in one level of the second factor, so `r` is indexed.
- dense: `Q' Z` is a matrix, which is small if many levels are pooled, as in a Latin square.
- sparse: `r` is indexed by row and summed by level.

For crossed factors, the sum of squares within levels is `|w - Z r|^2 - |Q' Z r|^2`, where `w = (I - Q Q') (y - X b)`.
The mean of `r` is moved into `X b`, so that only the differences between levels take part in this subtraction.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from frmstan.ir.expr import Array, Data, Dim, Expr, Size, as_expr, let, sum_exprs
from frmstan.ir.functions.arrays import matmul, sum_elements, take, take_constant
from frmstan.ir.functions.segments import pad_segments, sum_indexed_segments, sum_segments
from frmstan.ir.model import GroupBlock, GroupEffectTerm, Predictor
from frmstan.passes.analysis.gaussian_likelihood import SUFFICIENT_STATISTICS_SECTION, ColumnBlock
from frmstan.passes.analysis.level_pooling import PooledLevels, label_projections
from frmstan.passes.analysis.linear_structure import GroupBlockSet, concatenate_coefficients, stack_columns
from frmstan.passes.analysis.row_dependence import RowSubset

NESTED, DENSE, SPARSE = "nested", "dense", "sparse"
_SECTION = SUFFICIENT_STATISTICS_SECTION
_MAX_LISTED_COEFFICIENTS = 8  # in a vector literal; append_row disables stanc's struct-of-arrays layout of its inputs


@dataclass(frozen=True, eq=False)
class SecondFactor:
    """The `block_set` with the most effects in `predictor`, apart from the marginalized `first` factor."""

    first: GroupBlockSet
    block_set: GroupBlockSet
    predictor: Predictor

    @classmethod
    def find(cls, first: GroupBlockSet, predictor: Predictor) -> SecondFactor | None:
        """Return the second factor of `predictor`, or None if `first` has its only group-level effects."""
        blocks_by_index: dict[Data, dict[GroupBlock, None]] = {}
        for term in predictor.terms:
            if isinstance(term, GroupEffectTerm) and term.block not in first.blocks:
                blocks_by_index.setdefault(term.block.level_index, {})[term.block] = None
        candidates = [cls(first, GroupBlockSet(tuple(blocks)), predictor) for blocks in blocks_by_index.values()]
        return max(candidates, key=lambda factor: factor.block_set.level_count * len(factor.terms), default=None)

    @cached_property
    def terms(self) -> list[GroupEffectTerm]:
        return self.block_set.get_terms(self.predictor)

    @cached_property
    def effects(self) -> list[Expr]:
        """The vector of effects of each of `terms`."""
        return [term.block.select_effect(term.coefficient_index) for term in self.terms]

    @cached_property
    def covariates(self) -> Array:
        """The matrix of rows by `terms`."""
        return stack_columns([term.covariate for term in self.terms], len(self.first.index.value))

    @cached_property
    def parent_levels(self) -> Array | None:
        """The level of this factor that contains each level of the first, or None if the factors are crossed."""
        return self.first.find_parent_levels(self.block_set)

    @cached_property
    def deviations(self) -> list[Expr]:
        """`effects` minus their means."""
        bind_name = self.block_set.make_name_binder("deviation", "effects minus their mean")
        return [bind_name(self.effects[i] - mean, i) for i, mean in enumerate(self._means)]

    @cached_property
    def _means(self) -> list[Expr]:
        bind_name, level_count = (
            self.block_set.make_name_binder("mean_r"),
            as_expr(self.block_set.level_dim),
        )
        return [bind_name(sum_elements(effect) / level_count, i) for i, effect in enumerate(self.effects)]

    def add_mean_columns(self, column_blocks: list[ColumnBlock]) -> list[ColumnBlock]:
        """Return `column_blocks` with a column for the mean effect of each of `terms`."""
        population = [block for block in column_blocks if block.name == "X"][:1]
        segments = [block.coefficient for block in population]
        if segments and segments[0].shape and population[0].column_count <= _MAX_LISTED_COEFFICIENTS:
            segments = [take_constant(segments[0], index) for index in range(population[0].column_count)]
        coefficient = concatenate_coefficients([*segments, *self._means])
        covariates = [covariate for block in population for covariate in block.covariates]
        merged = ColumnBlock("X", coefficient, [*covariates, *(term.covariate for term in self.terms)])
        return [merged, *(block for block in column_blocks if block not in population)]


class CrossProducts:
    """The nonzero blocks of `Q' Z` for `factor`, where `q_columns` has the columns of `Q` in all levels."""

    def __init__(self, factor: SecondFactor, q_columns: list[Array]) -> None:
        self._factor, self._q_columns = factor, q_columns
        second_count = factor.block_set.level_count
        pair_codes = factor.first.index.value.astype(np.int64) * second_count + factor.block_set.index.value
        pairs, pair_index = np.unique(pair_codes, return_inverse=True)
        self._first_levels, self._second_levels = np.divmod(pairs, second_count)

        def sum_by_pair(matrix: Array) -> Array:
            return np.column_stack([np.bincount(pair_index, column) for column in matrix.T])

        self._blocks = np.stack([sum_by_pair(q[:, None] * factor.covariates) for q in q_columns], axis=1)
        self._norms = np.sqrt(sum_by_pair(factor.covariates**2))

    def label_cells(self, design_index: Array) -> Array:
        """Return the cell of each level. A cell's levels have the same `design_index` and the same `Q' Z`."""
        pair_labels = label_projections(self._blocks, self._norms, self._second_levels)
        offsets = np.searchsorted(self._first_levels, np.arange(1, len(design_index)))
        keys = np.array([labels.tobytes() for labels in np.split(pair_labels, offsets)], dtype=object)
        return np.asarray(pd.factorize(design_index * len(keys) + pd.factorize(keys)[0])[0])

    def estimate_costs(self, pooled: PooledLevels) -> dict[str, float]:
        """Return the gradient cost of each valid form on `pooled`, in elements of a dense matrix product."""
        factor, first_size, second_size = self._factor, *self._blocks.shape[1:]
        row_count = np.count_nonzero(self._index_representatives(pooled)[factor.first.index.value] >= 0)
        cost_per_row = 12 if self._is_unweighted else 16 * (first_size + second_size)
        costs: dict[str, float] = {
            DENSE: pooled.count * first_size * second_size * (factor.block_set.level_count + 4),
            SPARSE: row_count * cost_per_row + pooled.count * first_size * 30,
        }
        if factor.parent_levels is not None:
            costs[NESTED] = pooled.count * second_size * (first_size + 1) * 8
        return costs

    def build_products(self, form: str, pooled: PooledLevels, pooled_dim: Size) -> list[Expr]:
        """Return `Q' Z r` in `form`, as one vector over `pooled_dim` for each column of `Q`."""
        if form == NESTED:
            loadings, parent_index = self.declare_nested_loadings(pooled, pooled_dim)
            effects = [take(effect, parent_index) for effect in self._factor.effects]
            return [sum_exprs(loading * effects[m] for m, loading in enumerate(row)) for row in loadings]
        if form == DENSE:
            return self._build_dense_products(pooled, pooled_dim)
        return self._build_sparse_products(pooled, pooled_dim)

    def declare_nested_loadings(self, pooled: PooledLevels, pooled_dim: Size) -> tuple[list[list[Expr]], Data]:
        """Declare each entry of `Q' Z` as a vector over `pooled_dim`, and the parent level of each pooled level."""
        factor = self._factor
        assert factor.parent_levels is not None
        by_level = np.zeros((factor.first.level_count, *self._blocks.shape[1:]))
        by_level[self._first_levels] = self._blocks
        parents = np.zeros(pooled.count, dtype=int)
        parents[: len(pooled.representatives)] = factor.parent_levels[pooled.representatives]
        name, upper = f"{factor.block_set.index.name}_pooled", factor.block_set.level_dim
        comment = f"level of {factor.block_set.index.name} that contains each pooled level"
        parent_index = Data(
            name, parents, shape=(pooled_dim,), kind="index", upper=upper, comment=comment, section=_SECTION
        )
        return self._declare_blocks(pooled.expand_cells(by_level[pooled.representatives]), (pooled_dim,)), parent_index

    def _build_dense_products(self, pooled: PooledLevels, pooled_dim: Size) -> list[Expr]:
        factor, cells = self._factor, self._index_representatives(pooled)[self._first_levels]
        by_cell = np.zeros((len(pooled.representatives), factor.block_set.level_count, *self._blocks.shape[1:]))
        by_cell[cells[cells >= 0], self._second_levels[cells >= 0]] = self._blocks[cells >= 0]
        matrices = self._declare_blocks(pooled.expand_cells(by_cell), (pooled_dim, factor.block_set.level_dim))
        return [sum_exprs(map(matmul, row, factor.deviations, strict=True)) for row in matrices]

    def _build_sparse_products(self, pooled: PooledLevels, pooled_dim: Size) -> list[Expr]:
        factor, first, second = self._factor, self._factor.first, self._factor.block_set
        cells = self._index_representatives(pooled)[first.index.value]
        row_indices, last_chunks = pad_segments(cells, pooled.count)
        is_padding = row_indices < 0
        rows = RowSubset(first.index.shape[0], row_indices, "padded", "rows sorted by pooled level, padded to chunks")
        comment = "last chunk of each pooled level's rows"
        last_chunk = Data(
            "last_chunk", last_chunks, shape=(pooled_dim,), kind="index", comment=comment, section=_SECTION
        )
        weights = [q * pooled.cell_weights[cells] for q in self._q_columns]
        if self._is_unweighted:
            levels = np.where(is_padding, second.level_count, second.index.value[row_indices])
            index = replace(
                rows.make_index(second.index.name, levels, second.level_dim, "level of each row; padding is last"),
                upper=None,
            )
            values = np.zeros(pooled.count)
            values[cells[cells >= 0]] = (weights[0] * factor.covariates[:, 0])[cells >= 0]
            weight = Data("q_pooled", values, shape=(pooled_dim,), comment="weight of each row", section=_SECTION)
            return [weight * sum_indexed_segments(factor.deviations[0], index, last_chunk)]
        index_expr = rows.restrict_expr(second.index)
        addends = (
            take(deviation, index_expr) * rows.restrict_expr(term.covariate)
            for deviation, term in zip(factor.deviations, factor.terms, strict=True)
        )
        fitted = let(f"fitted_{second.name}", sum_exprs(addends))
        return [
            sum_segments(
                rows.make_data(
                    first.make_name("q", i),
                    weight[row_indices] * ~is_padding,
                    "weight of each row in the pooled levels",
                )
                * fitted,
                last_chunk,
            )
            for i, weight in enumerate(weights)
        ]

    @property
    def _is_unweighted(self) -> bool:
        """Whether both factors have only an intercept, so that the rows of a level have equal weights."""
        factor = self._factor
        covariates = [*factor.first.get_covariates(factor.predictor), *(term.covariate for term in factor.terms)]
        return len(covariates) == 2 and not any(covariate.shape for covariate in covariates)

    def _index_representatives(self, pooled: PooledLevels) -> Array:
        """Return the cell of each original level that represents a cell of `pooled`, and -1 for the other levels."""
        cells = np.full(self._factor.first.level_count, -1)
        cells[pooled.representatives] = np.arange(len(pooled.representatives))
        return cells

    def _declare_blocks(self, values: Array, shape: tuple[Dim, ...]) -> list[list[Expr]]:
        """Declare one array of `shape` for each entry of the last two axes of `values`, which index `Q' Z`."""
        first, second = self._factor.first, self._factor.block_set

        def declare_block(i: int, m: int) -> Expr:
            comment = f"loadings of the pooled levels of {first.name} on the effects of {second.name}"
            name, index = second.make_name("cross_Z"), (*first.make_array_index(i), *second.make_array_index(m))
            return Data(name, values[..., i, m], shape=shape, comment=comment, section=_SECTION, array_index=index)

        return [[declare_block(i, m) for m in range(values.shape[-1])] for i in range(values.shape[-2])]
