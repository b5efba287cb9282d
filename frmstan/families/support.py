"""The `Support` class: the set of values that a response may take."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from frmstan.ir.expr import Array


@dataclass(frozen=True)
class Support:
    """The valid response values: an interval from `lower` to `upper`, optionally restricted to integers."""

    lower: float = -math.inf
    upper: float = math.inf
    includes_lower: bool = False
    includes_upper: bool = False
    is_integer: bool = False
    # A composition has a column for each category. The other categorical kinds number theirs from `lower`.
    kind: Literal["number", "binary", "ordinal", "nominal", "composition"] = "number"

    @property
    def is_ordinal(self) -> bool:
        return self.kind == "ordinal"

    def contains(self, y: Array) -> Array:
        """Return a mask of the elements of `y` that are in the support."""
        satisfies_lower = y >= self.lower if self.includes_lower else y > self.lower
        satisfies_upper = y <= self.upper if self.includes_upper else y < self.upper
        return satisfies_lower & satisfies_upper & ((y == np.round(y)) | (not self.is_integer))

    def __str__(self) -> str:
        if self.kind == "binary":
            return "0 and 1, or two labels"
        bound_texts = []
        if math.isfinite(self.lower):
            bound_texts.append(f"{'from' if self.includes_lower else 'above'} {self.lower:.10g}")
        if math.isfinite(self.upper):
            bound_texts.append(f"{'up to' if self.includes_upper else 'below'} {self.upper:.10g}")
        range_text = (" " if self.includes_lower and self.includes_upper else " and ").join(bound_texts)
        return f"{'integers' if self.is_integer else 'numbers'} {range_text}".strip()


REAL_NUMBERS = Support()
POSITIVE_NUMBERS = Support(0)
PROPORTIONS = Support(0, 1)
# Stan's integers have 32 bits.
COUNTS = Support(0, 2**31 - 1, includes_lower=True, includes_upper=True, is_integer=True)
INTEGERS = Support(-COUNTS.upper, COUNTS.upper, includes_lower=True, includes_upper=True, is_integer=True)
BINARY = Support(0, 1, includes_lower=True, includes_upper=True, is_integer=True, kind="binary")
NON_NEGATIVE_NUMBERS = Support(0, includes_lower=True)
CLOSED_PROPORTIONS = Support(0, 1, includes_lower=True, includes_upper=True)
# The Stan program has code for each category, and more than 100 categories indicate a mistake in the data.
CATEGORIES = Support(1, 100, includes_lower=True, includes_upper=True, is_integer=True, kind="nominal")
