"""Labeled estimates, and the interface that turns their values into summaries, draws and tests."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from frmstan.binding.submodel import Submodel
from frmstan.families.links import LINKS
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Parameter
from frmstan.ir.functions.elementwise import exp
from frmstan.posterior.hypothesis import HypothesisResult
from frmstan.posterior.hypothesis_parser import ParsedHypothesis
from frmstan.prediction.context import PredictionContext
from frmstan.stats.chunking import iterate_slices

_MAX_BLOCK_SIZE = 2**21  # elements in a block of values
# The inverses of the links, and of the transformations of a response such as `log10(y)`.
INVERSE_LINKS: dict[str, Callable[[Expr], Expr]] = {
    **{name: link.inverse for name, link in LINKS.items()},
    "log2": lambda x: exp(x * math.log(2)),
    "log10": lambda x: exp(x * math.log(10)),
}


class DeferredValues(Protocol):
    """A matrix of evaluations by estimates that may be too large to store, so its columns are computed on demand."""

    def compute_columns(self, indices: Array) -> Array:
        """Return the columns `indices`."""


class Inference(Protocol):
    """The meaning of the rows of a matrix of values: posterior draws, or the steps of the delta method."""

    @property
    def evaluation_count(self) -> int:
        """The number of rows of a matrix of values."""

    def validate_context(self, context: PredictionContext) -> None:
        """Raise an error if this inference is invalid for the values that `context` has computed."""

    def summarize_estimates(self, estimates: Estimates) -> pd.DataFrame:
        """Return the statistics of each of `estimates`, with the names of `format_statistic_names`."""

    def validate_adjustment(self, adjust: str | None, default: str) -> str:
        """Return the multiplicity adjustment for the user's `adjust` and a contrast method's `default`."""

    def convert_to_draws(self, values: Array) -> Array:
        """Return draws of the quantities in the columns of `values`."""

    def compute_region_probabilities(self, values: Array, lower: Array, upper: Array, ci: float) -> Array:
        """Return the probabilities that each column of `values` is below `lower`, within the bounds, and above `upper`.

        They are the three rows of the result, and are conditional on the central interval of probability `ci`.
        """

    def build_draw_index(self) -> dict[str, Array]:
        """Return the columns ".chain", ".iteration" and ".draw" for the rows of `convert_to_draws`."""

    def test_hypotheses(self, hypotheses: Sequence[ParsedHypothesis], values: Array, alpha: float) -> HypothesisResult:
        """Test `hypotheses` at level `alpha`. Each has its left side minus its right side in a column of `values`."""

    def describe_estimates(self, estimates: Estimates) -> list[str]:
        """Return the notes on the intervals and tests of `estimates`."""


@dataclass(frozen=True, eq=False)
class _ColumnSubset:
    """The `DeferredValues` that are the columns `indices` of `estimates`."""

    estimates: Estimates
    indices: Array

    def compute_columns(self, indices: Array) -> Array:
        """Return the columns `indices` of the subset."""
        return self.estimates.get_values(self.indices[indices])


@dataclass(frozen=True, eq=False)
class Estimates:
    """Quantities with a row of `labels` and a column of `values` each.

    `variables` are the label columns whose levels a contrast compares, within each combination of the columns `by`.
    """

    labels: pd.DataFrame
    values: Array | DeferredValues
    inference: Inference
    value_name: str  # the axis label of a plot
    variables: tuple[str, ...]
    by: tuple[str, ...] = ()
    link: str | None = None  # its inverse is applied to `values` in summaries and draws, but not in contrasts
    is_link_scale: bool = False  # if true, only `regrid()` applies the inverse of `link`
    null_value: float | None = None  # the value of no effect on the scale of `values`, if there is one
    adjust: str = "none"  # the multiplicity adjustment within each combination of `by`
    is_pairwise: bool = False  # whether each `by` group holds all pairwise differences of some estimates
    comparison_error: str = ""  # why the rows cannot be compared, if their draws are not jointly valid
    is_row_level: bool = False  # whether `variables` only numbers the rows of the data
    notes: tuple[str, ...] = ()
    value_range: tuple[float, float] = (-math.inf, math.inf)  # that confidence limits must stay within
    curve_axis: str | None = None  # a column of `by`, such as the time, along which a plot draws curves
    ordered_levels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by label column, for a plot's colors

    def get_values(self, indices: Array) -> Array:
        """Return the columns `indices` of `values`."""
        values = self.values
        return values[:, indices] if isinstance(values, np.ndarray) else values.compute_columns(indices)

    def iterate_value_blocks(self) -> Iterator[Array]:
        """Yield all columns of `values`, in blocks of bounded size."""
        indices = np.arange(len(self.labels))
        for block in iterate_slices(len(indices), max(1, _MAX_BLOCK_SIZE // self.inference.evaluation_count)):
            yield self.get_values(indices[block])

    def apply_inverse_link(self, values: Array) -> Array:
        """Return `values` on the reported scale."""
        if self.link is None or self.is_link_scale:
            return values
        symbol = Parameter("values", REAL, shape=(1,))
        with np.errstate(all="ignore"):
            return Evaluator({symbol: values.reshape(-1, 1)})(INVERSE_LINKS[self.link](symbol)).reshape(values.shape)

    @property
    def reported_null_value(self) -> float | None:
        """The value of no effect on the reported scale, if there is one."""
        return None if self.null_value is None else float(self.apply_inverse_link(np.array([self.null_value]))[0])

    def select_rows(self, indices: Array, labels: pd.DataFrame) -> Self:
        """Return the estimates `indices` with the new `labels`."""
        is_pairwise = self.is_pairwise and len(indices) == len(self.labels)
        return replace(self, labels=labels, values=_ColumnSubset(self, indices), is_pairwise=is_pairwise)


def compute_group_codes(labels: pd.DataFrame, names: Sequence[str]) -> Array:
    """Number the distinct combinations of the columns `names` of `labels`, in order of first appearance."""
    codes = np.zeros(len(labels), dtype=int)
    for name in names:  # several times as fast as groupby on a small table
        column_codes, values = pd.factorize(labels[name].array, use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + column_codes)[0]
    return codes


def split_into_groups(labels: pd.DataFrame, names: Sequence[str]) -> list[Array]:
    """Return the row indices of each group of `compute_group_codes` for `labels` and `names`."""
    codes = compute_group_codes(labels, names)
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def make_unique_name(name: str, existing_names: Sequence[str] | pd.Index) -> str:
    """Return `name`, with trailing underscores until it is not among `existing_names`."""
    return make_unique_name(f"{name}_", existing_names) if name in existing_names else name


def cross_labels(tables: Sequence[pd.DataFrame]) -> tuple[pd.DataFrame, list[list[str]]]:
    """Return every combination of a row from each of `tables`, with the last varying fastest.

    The second result has the names of each table's columns there. A repeated name, such as that of a data column
    called "term", gets a trailing underscore.
    """
    shape = [len(table) for table in tables]
    columns: dict[str, Any] = {}
    names_by_table = []
    for table, indices in zip(tables, np.indices(shape).reshape(len(shape), -1), strict=True):
        for name, column in table.items():
            columns[make_unique_name(str(name), list(columns))] = column.array.take(indices)
        names_by_table.append(list(columns)[len(columns) - table.shape[1] :])
    return pd.DataFrame(columns, pd.RangeIndex(math.prod(shape)), copy=False), names_by_table


def find_ordered_levels(submodel: Submodel, category_column: str = "category") -> dict[str, list[str]]:
    """Return the levels of each ordered factor of `submodel`, and its ordinal categories under `category_column`."""
    dtypes = submodel.frame.data.dtypes.items()
    levels = {str(name): list(map(str, dtype.categories)) for name, dtype in dtypes if getattr(dtype, "ordered", False)}
    if submodel.family.support.is_ordinal:
        levels[category_column] = list(submodel.response.categories)
    return levels
