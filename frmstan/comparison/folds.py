"""Assignment of rows to cross-validation folds."""

import numpy as np
import pandas as pd

from frmstan.data.columns import as_factor
from frmstan.data.model_frame import ModelFrame
from frmstan.data.table import Table
from frmstan.errors import FrmstanError, format_suggestion
from frmstan.ir.expr import Array
from frmstan.validation import validate_choice, validate_integer

_DEFAULT_FOLD_COUNT = 10


def get_group_codes(frame: ModelFrame, group: object) -> Array:
    """Return consecutive zero-based codes for the levels of the column `group` in the rows of `frame`."""
    if not isinstance(group, str) or group not in frame.table:
        raise FrmstanError(
            f"group must name one of the model's columns. {format_suggestion(str(group), frame.table.column_names)}"
        )
    return np.unique(as_factor(frame.table.get_column(group)).codes[frame.row_indices], return_inverse=True)[1]


def assign_folds(
    row_count: int, fold_count: object, folds: object, group_codes: Array | None, rng: np.random.Generator
) -> Array:
    """Return the zero-based fold of each of `row_count` rows. `folds` is a method name, a label per row, or None.

    With `group_codes` and neither `folds` nor `fold_count`, each group is one fold.
    """
    if folds is not None and not isinstance(folds, str):
        return _encode_fold_labels(row_count, fold_count, folds)
    default_method = "random" if group_codes is None else "grouped"
    method = validate_choice(
        "folds, if it is not a sequence of fold labels,",
        folds or default_method,
        ("random", "stratified", "grouped", "loo"),
    )
    if method == "loo":
        return _encode_fold_labels(row_count, fold_count, np.arange(row_count))
    if method == "random":
        return rng.permutation(row_count) % _resolve_fold_count(fold_count, row_count)
    if group_codes is None:
        raise FrmstanError(f'folds="{method}" requires a grouping column. Pass its name as group=.')
    if method == "stratified":
        valid_count = _resolve_fold_count(fold_count, row_count)
        return np.argsort(np.lexsort((rng.random(row_count), group_codes))) % valid_count
    if folds is None and fold_count is None:
        return _encode_fold_labels(row_count, fold_count, group_codes)
    level_count = int(group_codes.max()) + 1
    valid_count = _resolve_fold_count(fold_count, level_count)
    return rng.permutation(level_count)[group_codes] % valid_count


def assign_series_folds(
    series_codes: Array, fold_count: object, folds: object, group_codes: Array | None, rng: np.random.Generator
) -> Array:
    """Return the fold of each row, as `assign_folds` does, but assign whole series, given by `series_codes`."""
    first_rows = np.unique(series_codes, return_index=True)[1]
    if group_codes is not None and (group_codes[first_rows][series_codes] != group_codes).any():
        raise FrmstanError(
            "group varies within a series, but the residuals of a series are correlated, so it must be held out as a "
            "whole. Omit group, or use a column that is constant in each series."
        )
    if folds is not None and not isinstance(folds, str):
        return _encode_fold_labels(len(series_codes), fold_count, folds)
    series_groups = None if group_codes is None else group_codes[first_rows]
    return assign_folds(len(first_rows), fold_count, folds, series_groups, rng)[series_codes]


def _resolve_fold_count(fold_count: object, max_count: int) -> int:
    """Return `fold_count`, or its default, as an integer from 2 to `max_count`."""
    return validate_integer(
        "K", min(_DEFAULT_FOLD_COUNT, max_count) if fold_count is None else fold_count, 2, max_count
    )


def _encode_fold_labels(row_count: int, fold_count: object, labels: object) -> Array:
    """Convert the fold `labels` to zero-based codes, and validate them against `row_count` and `fold_count`."""
    label_codes = as_factor(Table.from_data({"folds": labels}).get_column("folds")).codes
    if len(label_codes) != row_count or label_codes.min() < 0:
        raise FrmstanError(f"folds needs a label for each of the {row_count:,} rows of model.data.")
    fold_codes, distinct_labels = pd.factorize(label_codes, sort=True)
    if len(distinct_labels) < 2:
        raise FrmstanError(
            "Cross-validation needs at least two folds. Pass at least two distinct labels in folds or group."
        )
    if fold_count is not None and fold_count != len(distinct_labels):
        raise FrmstanError(f"K is {fold_count!r}, but there are {len(distinct_labels):,} folds. Omit K.")
    return fold_codes
