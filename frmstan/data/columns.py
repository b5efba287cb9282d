"""The values of data expressions: a numeric vector, a factor, or a numeric matrix.

During evaluation a missing value is NaN or the code -1, and a scalar has length 1. A column that
`ModelFrame.evaluate_column` returns has one value per row in use, and no missing values.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from frmstan.errors import FrmstanError
from frmstan.formula.deparse import deparse_number

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]

# From this magnitude on, float64 cannot distinguish consecutive integers.
MIN_UNSAFE_INTEGER = 2**53
# The prefix of every field in the third header row of a Qualtrics export.
QUALTRICS_IMPORT_ID = re.compile(r"""\{["']ImportId["']""")


@dataclass(frozen=True, eq=False)
class Numeric:
    """A numeric vector."""

    values: FloatArray


@dataclass(frozen=True, eq=False)
class Factor:
    """A categorical vector. `codes` are zero-based indices into `levels`.

    A logical column always has the levels FALSE and TRUE, even if only one of them occurs.
    """

    codes: IntArray
    levels: tuple[str, ...]
    is_ordered: bool = False
    is_logical: bool = False


@dataclass(frozen=True, eq=False)
class Matrix:
    """Several numeric columns with `labels`, such as a polynomial basis."""

    values: FloatArray
    labels: tuple[str, ...]


type Column = Numeric | Factor | Matrix


class TextFactor(Factor):
    """R's character vector. A design matrix treats it as a factor, but it has no declared codes or level order."""


class LabeledNumeric(Numeric):
    """A numeric vector whose factor labels are not its formatted numbers, such as dates."""

    @property
    def factor(self) -> Factor:
        """The values as a factor."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class LargeIntegers(Numeric):
    """Integers too large for float64 to distinguish. `exact_factor` has their exact labels."""

    exact_factor: Factor


@dataclass(frozen=True, eq=False)
class AmbiguousNumeric(Numeric):
    """Numbers from a file that writes one value in two ways, such as 007 and 7. They cannot be used as labels."""

    error_message: str


def make_logical_factor(values: FloatArray | BoolArray) -> Factor:
    """Convert `values` to a logical factor: zero is FALSE, NaN is missing, and anything else is TRUE."""
    return Factor(np.where(np.isnan(values), -1, values != 0), ("FALSE", "TRUE"), is_logical=True)


def make_text_factor(codes: IntArray, labels: Sequence[str]) -> TextFactor:
    """Return the text `labels[codes]` with distinct levels in code-point order, as R sorts in the C locale."""
    levels = tuple(sorted(set(labels)))
    return TextFactor(recode_levels(codes, labels, levels), levels)


def format_number_label(value: float | int) -> str:
    """Format `value` as a level. An integral value has no exponent or decimal point, so 7, 7.0 and "7" all match."""
    if isinstance(value, int) or (value.is_integer() and abs(value) < 1e22):
        return str(int(value))
    return deparse_number(value, exact=abs(value) >= MIN_UNSAFE_INTEGER)


def parse_number(level: str) -> float:
    """Parse `level` as R does, or return NaN. Python's `float` alone would accept '1_0' as ten."""
    try:
        return float(level) if level.isascii() and "_" not in level else math.nan
    except ValueError:
        return math.nan


def as_factor(column: Numeric | Factor) -> Factor:
    """Convert `column` to a factor, with numbers as levels in ascending order.

    As in R, non-integers that agree to 15 significant digits are one level.
    """
    if isinstance(column, Factor):
        return column
    if isinstance(column, LargeIntegers):
        return column.exact_factor
    if isinstance(column, LabeledNumeric):
        return column.factor
    if isinstance(column, AmbiguousNumeric):
        raise FrmstanError(column.error_message)
    codes, unique_values = pd.factorize(column.values + 0.0, sort=True)  # adding zero turns -0.0 into 0.0
    return merge_duplicate_levels(codes, [format_number_label(value) for value in unique_values.tolist()])


def merge_duplicate_levels(codes: IntArray, labels: Sequence[str], is_ordered: bool = False) -> Factor:
    """Return the factor `labels[codes]` with one level per distinct label, in the order of `labels`."""
    levels = tuple(dict.fromkeys(labels))
    return Factor(recode_levels(codes, labels, levels) if len(levels) < len(labels) else codes, levels, is_ordered)


def recode_levels(codes: IntArray, labels: Sequence[str], levels: Sequence[str]) -> IntArray:
    """Convert `codes` from indices into `labels` to indices into `levels`. A missing or unlisted label gets -1."""
    level_indices = dict(zip(levels, range(len(levels)), strict=True))
    return np.array([level_indices.get(label, -1) for label in labels] + [-1], dtype=np.intp)[codes]


def map_levels_to_rows(factor: Factor, level_values: Sequence[float] | FloatArray | IntArray) -> FloatArray:
    """Return the entry of `level_values` for each row of `factor`, or NaN where it is missing."""
    return np.append(level_values, np.nan)[factor.codes]


def find_used_levels(codes: IntArray, levels: Sequence[str]) -> list[str]:
    """Return the `levels` that occur in `codes`, in level order."""
    counts = np.bincount(codes + 1, minlength=len(levels) + 1)[1:]
    return [levels[code] for code in np.flatnonzero(counts).tolist()]


def is_missing(column: Numeric | Factor) -> BoolArray:
    """Return a mask of the missing values of `column`."""
    return column.codes < 0 if isinstance(column, Factor) else np.isnan(column.values)
