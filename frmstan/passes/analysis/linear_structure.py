"""Queries on the linear structure of a model's predictors: group-effect blocks, design columns and coefficients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import (
    Array,
    CallExpr,
    Const,
    Data,
    Dim,
    Expr,
    FunctionScope,
    Let,
    Parameter,
    Symbol,
    add,
    const,
    divide,
    get_concrete_shape,
    get_dim_size,
    is_call_to,
    let,
    multiply,
    negate,
    subtract,
    sum_exprs,
)
from frmstan.ir.functions.arrays import concatenate, matrix_entry, take, take_constant
from frmstan.ir.model import GroupBlock, GroupEffectTerm, ModelIR, PopulationTerm, Predictor, is_unbounded
from frmstan.ir.traversal import has_any_node, walk_nodes
from frmstan.passes.analysis.unrolled_linalg import NameBinder
from frmstan.stats.slices import make_slices

MAX_UNROLLED_COEFFICIENTS = 4  # up to this size, the matrix algebra of a level is generated entry by entry


@dataclass(frozen=True, eq=False)
class GroupBlockSet:
    """Blocks that share a grouping factor, and whose effects are transformed jointly for each level."""

    blocks: tuple[GroupBlock, ...]

    @cached_property
    def coefficients(self) -> list[tuple[GroupBlock, int]]:
        """The varying coefficients of all blocks, each as its block and its index in that block."""
        return [(block, index) for block in self.blocks for index in range(len(block.coefficients))]

    @property
    def index(self) -> Data:
        """The level of each row."""
        return self.blocks[0].level_index

    @property
    def level_dim(self) -> Dim:
        return self.blocks[0].effects.shape[0]

    @property
    def level_count(self) -> int:
        return get_dim_size(self.level_dim)

    @property
    def label(self) -> str:
        """The blocks in formula syntax."""
        return " + ".join(block.term_label for block in self.blocks)

    @property
    def name(self) -> str:
        """The suffix of the Stan identifiers that belong to this set."""
        return self.blocks[0].effects.name.removeprefix("r_")

    def make_name(self, prefix: str, *indices: int) -> str:
        """Return a Stan identifier such as `score2_g`. `indices` are omitted if the set has only one coefficient."""
        numbers = "".join(str(index + 1) for index in indices) if len(self.coefficients) > 1 else ""
        return f"{prefix}{numbers}_{self.name}"

    def make_array_index(self, *indices: int) -> tuple[int, ...]:
        """Return the `array_index` of data for the coefficients at `indices`: none if there is only one coefficient."""
        return indices if len(self.coefficients) > 1 else ()

    def make_name_binder(self, prefix: str, comment: str = "", scope: FunctionScope | None = None) -> NameBinder:
        """Return a function that names vector or matrix entries with `prefix`, and makes them results of `scope`.

        Only the first entry gets `comment`.
        """

        def bind_name(value: Expr, *indices: int) -> Expr:
            if isinstance(value, Symbol) or not value.depends_on_parameters:
                return value
            return let(self.make_name(prefix, *indices), value, "" if any(indices) else comment, self.label, scope)

        return bind_name

    def build_cholesky_factor(self) -> list[list[Expr]]:
        """Return the entries of the block-diagonal Cholesky factor of the covariance of one level's effects."""

        def build_entry(row_block: GroupBlock, row: int, column_block: GroupBlock, column: int) -> Expr:
            if row_block is not column_block or column > row:
                return const(0)
            return matrix_entry(row_block.scale, row, column) if row_block.scale.shape else row_block.scale

        return [[build_entry(*first, *second) for second in self.coefficients] for first in self.coefficients]

    def get_terms(self, predictor: Predictor) -> list[GroupEffectTerm]:
        """Return the terms of `predictor` that belong to these blocks."""
        return [term for term in predictor.terms if isinstance(term, GroupEffectTerm) and term.block in self.blocks]

    def get_covariates(self, predictor: Predictor) -> list[Expr]:
        """Return the covariate that multiplies each coefficient in `predictor`, or 0 if it is absent there."""
        terms = self.get_terms(predictor)
        return [
            sum_exprs(term.covariate for term in terms if (term.block, term.coefficient_index) == coefficient)
            for coefficient in self.coefficients
        ]

    def sum_by_level(self, values: Array) -> Array:
        """Sum `values` over the rows of each level. The first axis indexes rows, and further axes are preserved."""
        matrix = values.reshape(len(values), -1)
        totals = np.empty((self.level_count, matrix.shape[1]))
        for column_index, column in enumerate(matrix.T):
            totals[:, column_index] = np.bincount(self.index.value, column, self.level_count)
        return totals.reshape(self.level_count, *values.shape[1:])

    def find_parent_levels(self, other: GroupBlockSet) -> Array | None:
        """Return the level of `other` that contains each level, or None if this factor is not nested in `other`."""
        if self.index.shape != other.index.shape:
            return None
        parents = np.zeros(self.level_count, dtype=int)
        parents[self.index.value] = other.index.value
        return parents if np.array_equal(parents[self.index.value], other.index.value) else None


def build_block_sets(model: ModelIR, blocks: Iterable[GroupBlock]) -> list[GroupBlockSet]:
    """Combine the `blocks` that share a grouping factor and appear in the same predictors of `model`.

    The result is sorted by level count, so that a factor precedes the factors nested in it.
    """
    blocks_by_key: dict[object, list[GroupBlock]] = {}
    for block in blocks:
        predictor_mask = tuple(bool(GroupBlockSet((block,)).get_terms(predictor)) for predictor in model.predictors)
        blocks_by_key.setdefault((predictor_mask, block.level_index), []).append(block)
    block_sets = []
    for related_blocks in reversed(blocks_by_key.values()):
        combined = GroupBlockSet(tuple(related_blocks))
        if len(combined.coefficients) <= MAX_UNROLLED_COEFFICIENTS:
            block_sets.append(combined)
        else:
            block_sets += [GroupBlockSet((block,)) for block in related_blocks]
    return sorted(block_sets, key=lambda block_set: (block_set.level_count, len(block_set.coefficients)))


def is_linear_block(model: ModelIR, block: GroupBlock) -> bool:
    """Return whether `model` uses the effects of `block` only as coefficients of data columns in its predictors."""
    other_terms: list[Expr] = []
    for term in (term for predictor in model.predictors for term in predictor.terms):
        if not isinstance(term, GroupEffectTerm) or term.block is not block or term.covariate.depends_on_parameters:
            other_terms.append(term.expr)
    predictor_symbols = {predictor.symbol for predictor in model.predictors}
    densities = [density.expr for density in model.densities if density is not block.density]
    other_nodes = {*walk_nodes(other_terms), *walk_nodes(densities, lambda node: node not in predictor_symbols)}
    return block.effects not in other_nodes


def flatten_sum(expr: Expr) -> list[Expr]:
    """Return the addends of the nested sum `expr`. An addend may occur more than once."""
    return [addend for arg in expr.args for addend in flatten_sum(arg)] if is_call_to(expr, add) else [expr]


def find_linear_coefficient(expr: Expr, column: Expr, parameter: Parameter) -> Expr | None:
    """Return the coefficient of `column`, a function of `parameter`, in `expr`.

    Return None if `expr` is not linear in `column`, or if it uses `parameter` outside `column`.
    """
    if expr is column:
        return const(1)
    dependence_mask = [has_any_node(arg, {parameter}) for arg in expr.args]
    if not any(dependence_mask):
        return None if expr is parameter else const(0)
    is_scaling = (is_call_to(expr, multiply) and not all(dependence_mask)) or (
        is_call_to(expr, divide) and not dependence_mask[1]
    )
    if not (is_scaling or isinstance(expr, Let) or is_call_to(expr, add, subtract, negate)):
        return None
    operands = [
        find_linear_coefficient(arg, column, parameter) if is_dependent or not is_scaling else arg
        for arg, is_dependent in zip(expr.args, dependence_mask, strict=True)
    ]
    if None in operands:
        return None
    return expr.function(*filter(None, operands)) if isinstance(expr, CallExpr) else operands[0]


def match_imputed_column(expr: Expr) -> tuple[Data, Parameter] | None:
    """Return the observed data and the missing-value parameter if `expr` merges them into one column, else None."""
    if is_call_to(expr, take) and len(operands := expr.args[0].args) == 2:
        observed, missing = operands
        if (
            isinstance(observed, Data)
            and isinstance(missing, Parameter)
            and missing.shape
            and expr.args[0] is concatenate(operands)
        ):
            return observed, missing
    return None


def find_unbounded_terms(predictor: Predictor) -> list[PopulationTerm]:
    """Return the population-level terms of `predictor` whose coefficients are unbounded and whose columns are data."""
    terms = (term for term in predictor.terms if isinstance(term, PopulationTerm))
    return [term for term in terms if is_unbounded(term.coefficient) and not term.covariate.depends_on_parameters]


def count_term_columns(term: PopulationTerm) -> int:
    """Return the number of design matrix columns of `term`."""
    return get_concrete_shape(term.coefficient)[0] if term.coefficient.shape else 1


def stack_columns(covariates: Sequence[Expr], row_count: int) -> Array:
    """Evaluate `covariates` (constant scalars, vectors or matrices) and stack them in a matrix of `row_count` rows."""
    arrays = [np.asarray(evaluate_constant(covariate), dtype=float) for covariate in covariates]
    columns = [array if array.ndim == 2 else np.broadcast_to(array, row_count)[:, None] for array in arrays]
    return np.asfortranarray(np.concatenate([np.empty((row_count, 0)), *columns], axis=1))


def split_coefficients(vector: Expr, terms: Sequence[PopulationTerm]) -> list[Expr]:
    """Split `vector` into consecutive segments, one for the coefficient of each of `terms`."""
    return [
        take_constant(vector, range(segment.start, segment.stop) if term.coefficient.shape else segment.start)
        for term, segment in zip(terms, make_slices(map(count_term_columns, terms)), strict=True)
    ]


def concatenate_coefficients(values: Sequence[Expr]) -> Expr:
    """Concatenate the scalars and vectors in `values`. If `split_coefficients` produced them, return its `vector`."""
    # Each segment from `split_coefficients` is a named `take(vector, constant indices)`.
    take_args = [value.args[0].args if len(value.args) == 1 else () for value in values]
    if all(
        len(args) == 2 and args[0] is take_args[0][0] and isinstance(args[1], Const) and args[1].kind == "index"
        for args in take_args
    ):
        indices = np.hstack([args[1].value for args in take_args if isinstance(args[1], Const)])
        if np.array_equal(indices, np.arange(get_concrete_shape(take_args[0][0])[0])):
            return take_args[0][0]
    return values[0] if len(values) == 1 and values[0].shape else let("coefficients", concatenate(values))
