"""The variances of the parts of a linear predictor over the rows, on the link scale, in each draw."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, sum_exprs
from frmstan.ir.model import DerivedBlock, DerivedGroupEffectTerm, EffectBlock, PopulationTerm, PredictorTerm
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.quantities import to_quantity
from frmstan.terms.group.blocks import SubsetGroupEffectTerm


def compute_row_mean(context: PredictionContext, expr: Expr) -> Array:
    """Return the mean of `expr`, a scalar or a vector over the rows of `context`, in each draw."""
    if not expr.shape:
        return np.broadcast_to(context.evaluate_full(expr), context.ndraws)
    return np.concatenate([block.mean(axis=1) for block in context.evaluator.iterate_draw_blocks(to_quantity(expr))])


def compute_fixed_variance(context: PredictionContext, terms: Sequence[PredictorTerm]) -> Array:
    """Return the sample variance of the sum of `terms` over the rows of `context`, in each draw."""
    terms = [term for term in terms if term.expr.shape]
    if not terms:
        return np.zeros(context.ndraws)
    linear_terms = [term for term in terms if isinstance(term, PopulationTerm)]
    if len(linear_terms) < len(terms) or any(term.covariate.depends_on_parameters for term in linear_terms):
        blocks = context.evaluator.iterate_draw_blocks(to_quantity(sum_exprs(term.expr for term in terms)))
        return np.concatenate([block.var(axis=1, ddof=1) for block in blocks])
    # The quadratic form avoids a value for each draw and row.
    design = np.column_stack([Evaluator()(term.covariate)[0] for term in linear_terms])
    values = (context.evaluate_full(term.coefficient) for term in linear_terms)
    coefficients = np.column_stack([np.broadcast_to(value, (context.ndraws, *value.shape[1:])) for value in values])
    return np.vecdot(coefficients @ np.atleast_2d(np.cov(design, rowvar=False)), coefficients)


def compute_random_variance(context: PredictionContext, block: EffectBlock, terms: Sequence[Any]) -> Array:
    """Return the variance that the `terms` of `block` add to a row of `context`, averaged over the rows, in each draw.

    This is the mean random-effect variance of Johnson (2014).
    """
    level_weights = dict.fromkeys(block.covariances, np.ones(len(block.levels)))
    if isinstance(block, DerivedBlock):
        if not block.is_standard_normal or (len(block.level_indices) > 1 and block.scale_factor is None):
            raise FrmstanError(f"icc() does not support {block.term_label}, because {block.noncentered_reason}.")
        level_weights = dict(block.level_weights)
    memberships = [(term.coefficient_index, *values) for term in terms for values in _list_memberships(term)]
    size, variance = len(block.coefficients), np.zeros(context.ndraws)
    for suffix, covariance in block.covariances.items():
        moments = np.zeros((size, size))
        for (i, levels, covariate), (j, other_levels, other_covariate) in product(memberships, repeat=2):
            weights = level_weights[suffix][levels] * (levels == other_levels)
            moments[i, j] += np.mean(weights * covariate * other_covariate)
        variance += context.evaluate_full(covariance).reshape(-1, size * size) @ moments.ravel()
    return variance


def is_observation_level(block: EffectBlock, terms: Sequence[Any]) -> bool:
    """Return whether each row has its own independent level of `block` in its `terms`, like a residual."""
    (levels, _), *other_memberships = _list_memberships(terms[0])
    has_independent_levels = not (isinstance(block, DerivedBlock) and block.has_correlated_levels)
    return has_independent_levels and not other_memberships and len(np.unique(levels)) == len(levels)


def _list_memberships(term: Any) -> list[tuple[Array, Array]]:
    """Return the level and the covariate of each row, for each membership of the group-level `term`."""
    if isinstance(term, DerivedGroupEffectTerm):
        pairs = list(zip(term.block.level_indices, term.covariates, strict=True))
    else:
        pairs = [(term.index if isinstance(term, SubsetGroupEffectTerm) else term.block.level_index, term.covariate)]
    if any(covariate.depends_on_parameters for _, covariate in pairs):
        raise FrmstanError(f"icc() does not support {term.block.term_label}, whose covariate is estimated.")
    return [(index.value, Evaluator()(covariate)[0]) for index, covariate in pairs]
