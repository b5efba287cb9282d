"""Columns of codes with value labels, as Stata, SPSS, SAS and R's haven store them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from frmstan.data.columns import parse_number
from frmstan.data.dtypes import format_level
from frmstan.errors import FrmstanError, format_names
from frmstan.readers.options import ReadOptions

_MAX_SCALE_POINTS = 11


@dataclass(frozen=True)
class CodedColumn:
    """A column of `codes`, which `labels` maps to value labels.

    `missing_ranges` are the inclusive bounds of user-defined missing values.
    """

    codes: "pd.Series[Any]"
    labels: Mapping[Any, str]
    missing_ranges: Sequence[tuple[Any, Any]] = ()
    is_ordered: bool = False

    def decode(self, name: str, options: ReadOptions, is_factor: bool) -> "pd.Series[Any]":
        """Convert column `name` to a factor, with its levels in code order, if all codes are labeled or if `is_factor`.

        Return the codes if `options.numeric` has `name`, if no observed code is labeled, or if only the endpoints of a
        rating scale are. Raise an error for any other partly labeled numeric column.
        """
        is_numeric = self.codes.dtype.kind in "iuf"
        codes = self.codes.mask(self._is_missing(self.codes, options))
        # Stata's missing values .a to .z are labeled under their letters.
        labeled_codes = pd.Series(
            [code for code in self.labels if isinstance(code, str) != is_numeric and pd.notna(code)]
        )
        labels = {code: self.labels[code] for code in labeled_codes[~self._is_missing(labeled_codes, options)].tolist()}
        if name in options.numeric or not labels:
            return codes
        observed = set(codes.dropna().unique().tolist())
        if is_numeric and not is_factor and (unlabeled := observed - set(labels)):
            if observed.isdisjoint(labels) or _is_anchored_scale(set(labels), unlabeled):
                return codes
            raise _create_partial_labels_error(name, {code: labels[code] for code in sorted(observed - unlabeled)})
        categories = sorted(observed | set(labels))
        levels = [labels.get(code) or format_level(code) for code in categories]
        level_counts = Counter(levels)
        levels = [
            level if level_counts[level] == 1 else f"{level} [{format_level(code)}]"
            for level, code in zip(levels, categories, strict=True)
        ]
        scale_range = _find_scale_range(categories, observed) if is_numeric and observed else slice(None)
        indices = pd.Index(categories[scale_range]).get_indexer(pd.Index(codes))
        return pd.Series(pd.Categorical.from_codes(indices, pd.Index(levels[scale_range]), self.is_ordered))

    def _is_missing(self, codes: "pd.Series[Any]", options: ReadOptions) -> "pd.Series[bool]":
        """Flag the `codes` that are empty or user-defined missing values, or whose code or label is in `options.na`."""
        markers = [code for code, text in self.labels.items() if text in options.na]
        is_missing = codes.isin(["", *markers, *options.na, *map(parse_number, options.na)])
        for lower, upper in self.missing_ranges if len(codes) else ():
            is_missing |= codes.between(lower, upper).fillna(False).astype(bool)
        return is_missing


def _find_scale_range(codes: list[float], observed: set[float]) -> slice:
    """Return the range of the sorted `codes` that spans the `observed` ones and those consecutive with them.

    An unused code beyond it, such as 9 = "no answer", would add an empty category to an ordinal response.
    """
    start, stop = codes.index(min(observed)), codes.index(max(observed)) + 1
    while start > 0 and codes[start] - codes[start - 1] == 1:
        start -= 1
    while stop < len(codes) and codes[stop] - codes[stop - 1] == 1:
        stop += 1
    return slice(start, stop)


def _is_anchored_scale(labeled: set[float], unlabeled: set[float]) -> bool:
    """Test whether the `labeled` codes are the endpoints of a rating scale, with the `unlabeled` codes between them."""
    lowest, highest = min(labeled), max(labeled)
    if len(labeled) != 2 or highest - lowest >= _MAX_SCALE_POINTS:
        return False
    return unlabeled == {lowest + step for step in range(1, int(highest - lowest))}


def _create_partial_labels_error(name: str, labels: Mapping[float, str]) -> FrmstanError:
    """Create the error for column `name`, in which only the codes in `labels` are labeled."""
    pairs = format_names((f"{format_level(code)} = {text}" for code, text in labels.items()), 5)
    return FrmstanError(
        f"Column '{name}' has value labels for only some of its values: {pairs}. Pass --numeric {name} if all of its "
        f"values are quantities, --factor {name} if they are categories, or --na {format_level(max(labels))} for each "
        "code or label that marks a missing value."
    )
