"""Marginalization of a prediction over the distribution of the group effects, by Gauss-Hermite quadrature.

Within a row, the group effects add one normal deviate to each linear predictor. The integral therefore has one
dimension per predictor with group terms, regardless of the number of terms, and the result has no Monte Carlo error.
"""

import math
from itertools import product

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Expr, const, get_dim_size, let, sum_exprs
from frmstan.ir.functions.arrays import matrix_entry
from frmstan.ir.functions.elementwise import fmax, greater, sqrt, where
from frmstan.ir.model import GroupEffectTerm, GroupLevelTerm, ModelIR, Predictor
from frmstan.ir.traversal import has_any_node, substitute

_NODE_COUNTS = (64, 24, 12, 8)  # quadrature nodes per dimension, for integrals of 1 to 4 dimensions
_MIN_WEIGHT = 1e-18


def marginalize_group_effects(ir: ModelIR, expr: Expr) -> Expr:
    """Return the expectation of `expr` over the group effects of `ir`. Evaluate it with every group term excluded."""
    loadings = {
        predictor.symbol: _compute_loadings(predictor)
        for predictor in ir.predictors
        if has_any_node(expr, {predictor.symbol})
    }
    loadings = {symbol: predictor_loadings for symbol, predictor_loadings in loadings.items() if predictor_loadings}
    if not loadings or expr in loadings:
        return expr
    if len(loadings) > len(_NODE_COUNTS):
        raise FrmstanError(
            f'groups="marginal" supports group effects in up to {len(_NODE_COUNTS)} predictors. Use groups="zero".'
        )
    cholesky_factor = _build_cholesky_factor(list(loadings.values()))
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODE_COUNTS[len(loadings) - 1])
    total: Expr = const(0)
    for point in product(zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True), repeat=len(loadings)):
        if (weight := math.prod(node_weight for _, node_weight in point)) > _MIN_WEIGHT:
            shifted_predictors: dict[Expr, Expr] = {
                symbol: sum((scale * node for scale, (node, _) in zip(row, point, strict=False)), start=symbol)
                for symbol, row in zip(loadings, cholesky_factor, strict=True)
            }
            total += weight * substitute(expr, shifted_predictors)
    return total


def _compute_loadings(predictor: Predictor) -> dict[object, Expr]:
    """Return the coefficient in `predictor` of each standardized group effect, keyed by block and column."""
    loadings: dict[object, Expr] = {}
    for term in (term for term in predictor.terms if isinstance(term, GroupLevelTerm)):
        if not isinstance(term, GroupEffectTerm):
            raise FrmstanError(
                f"The effects of {term.block.term_label} are not independent and normal with one covariance matrix, so "
                'they cannot be integrated out. Use groups="conditional", optionally with new levels in newdata, or '
                'groups="zero".'
            )
        scale = term.block.scale
        for column in range(get_dim_size(scale.shape[1]) if scale.shape else 1):
            entry = matrix_entry(scale, term.coefficient_index, column) if scale.shape else scale
            loadings[term.block, column] = loadings.get((term.block, column), 0) + entry * term.covariate
    return loadings


def _build_cholesky_factor(loadings: list[dict[object, Expr]]) -> list[list[Expr]]:
    """Return the rows of the lower Cholesky factor of the predictors' covariance, given their `loadings`.

    The covariance may be singular in some rows of the data, so a zero pivot gives a column of zeros.
    """
    factor: list[list[Expr]] = []
    for row_loadings in loadings:
        row: list[Expr] = []
        factor.append(row)
        for pivot_row, pivot_loadings in zip(factor, loadings, strict=False):
            residual = sum_exprs(
                row_loadings[key] * pivot_loadings[key] for key in row_loadings if key in pivot_loadings
            )
            residual -= sum_exprs(left * right for left, right in zip(row, pivot_row, strict=False))
            if pivot_row is row:
                entry = sqrt(fmax(residual, 0))
            else:
                entry = where(greater(pivot_row[-1], 0), residual / pivot_row[-1], 0)
            row.append(let("group_scale", entry))
    return factor
