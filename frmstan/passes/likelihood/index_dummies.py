"""Replaces the dummy columns of a factor with many levels by an index, so that each row costs one lookup."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from frmstan.ir.expr import Array, CallExpr, Data, Expr, Size, is_call_to, let, sum_exprs
from frmstan.ir.functions.arrays import matmul, take, take_constant
from frmstan.ir.traversal import find_nodes, substitute
from frmstan.passes.plan import Plan

CHOICE_KEY = "index dummies"
_MIN_COLUMNS = 12  # with fewer dummy columns, the matrix product is as fast
_MIN_ROWS_PER_LEVEL = 4


def index_dummy_columns(plan: Plan) -> Plan:
    """Rewrite each design matrix product in `plan` that contains a factor with at least `_MIN_COLUMNS` columns."""
    calls = find_nodes(CallExpr, *(density.expr for density in plan.target_densities))
    products = [call for call in calls if is_call_to(call, matmul)]
    replacements = {
        product: indexed for product in products if (indexed := _build_indexed_product(*product.args)) is not None
    }
    if not replacements:
        return plan
    reason = f"a factor has at least {_MIN_COLUMNS} dummy columns"
    return plan.apply_optional_rewrite(CHOICE_KEY, lambda expr: substitute(expr, replacements), reason)


def _build_indexed_product(design: Expr, coefficients: Expr) -> Expr | None:
    """Return `design @ coefficients` with a lookup for each factor that has many columns, or None if there is none."""
    if not isinstance(design, Data) or len(coefficients.shape) > 1 or not isinstance(design.shape[1], int):
        return None
    row_count, column_count = design.value.shape
    if column_count < _MIN_COLUMNS or row_count < _MIN_ROWS_PER_LEVEL * _MIN_COLUMNS:
        return None
    addends, other_columns, section = [], list(range(column_count)), design.section
    for columns, codes in _find_factor_columns(design.value):
        comment = f"levels of the factor in columns {columns.start + 1} to {columns.stop}"
        level_dim = Size("N_levels", int(codes.max()) + 1, comment)
        first_rows = np.unique(codes, return_index=True)[1]
        contrast_values = design.value[first_rows, columns.start : columns.stop]
        contrasts = Data(
            "coding",
            contrast_values,
            shape=(level_dim, len(columns)),
            comment="contrasts of the factor",
            section=section,
        )
        level_index = Data(
            "level",
            codes,
            shape=design.shape[:1],
            kind="index",
            upper=level_dim,
            comment="level of the factor in each row",
            section=section,
        )
        addends.append(take(let("level_effects", matmul(contrasts, take_constant(coefficients, columns))), level_index))
        other_columns = [column for column in other_columns if column not in columns]
    if addends and other_columns:
        shape = (design.shape[0], len(other_columns))
        other_design = Data(
            design.name,
            design.value[:, other_columns],
            shape=shape,
            comment=f"the other columns of the {design.comment}",
            section=section,
        )
        addends.append(matmul(other_design, take_constant(coefficients, other_columns)))
    return sum_exprs(addends) if addends else None


def _find_factor_columns(design: Array) -> Iterator[tuple[range, Array]]:
    """Yield each range of columns in `design` that encodes a factor, together with the level of each row.

    A range is extended while it has at most two more distinct rows than columns, which holds for any contrast coding
    in which each column adds one distinct row.
    """
    row_count, column_count = design.shape
    start = 0
    while start < column_count:
        stop, codes = start, np.zeros(row_count, dtype=np.int64)
        while stop < column_count:
            refined_codes, levels = pd.factorize(codes * row_count + pd.factorize(design[:, stop])[0])
            if len(levels) > stop - start + 3:
                break
            stop, codes = stop + 1, refined_codes
        if _MIN_COLUMNS <= stop - start <= row_count // _MIN_ROWS_PER_LEVEL:
            yield range(start, stop), codes
        start = max(stop, start + 1)
