"""Group-level terms in predictions: their selection by `re_formula`, and the effects of new levels."""

import math

import numpy as np
import pandas as pd

from frmstan.data.design_matrix import build_design_matrix
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.parser import parse_expression
from frmstan.formula.term_algebra import GroupTerm, expand_terms, get_variable_name
from frmstan.ir.expr import Array
from frmstan.ir.model import GroupBlock, GroupLevelTerm, ModelIR, PredictorTerm
from frmstan.ir.prediction_hooks import HasNewLevelSampler, NewDataContext
from frmstan.terms.registry import get_group_varying_functions

NEW_LEVEL_METHODS = ("gaussian", "uncertainty", "old_levels")
_RE_FORMULA_HINT = 'Use None to include every group term, "~0" to include none, or a formula such as "~(1 | g)".'


def get_predictor_terms(ir: ModelIR) -> list[PredictorTerm]:
    return [term for predictor in ir.predictors for term in predictor.terms]


def get_group_effect_terms(ir: ModelIR) -> list[GroupLevelTerm]:
    return [term for term in get_predictor_terms(ir) if isinstance(term, GroupLevelTerm)]


def find_excluded_group_terms(ir: ModelIR, training_frame: ModelFrame, re_formula: object) -> list[GroupLevelTerm]:
    """Return the group-level terms of `ir` that `re_formula` omits. `training_frame` supplies the factor levels.

    As in brms, a term of `re_formula` includes the matching coefficients in the formula of every parameter.
    """
    if re_formula is None:
        return []
    model_terms = get_group_effect_terms(ir)
    labels_by_group: dict[str, dict[str, None]] = {}
    for group, label in map(_get_coefficient_key, model_terms):
        labels_by_group.setdefault(group, {})[label] = None
    included_keys = set()
    for term in _parse_re_formula(re_formula):
        if term.group_name not in labels_by_group:
            suggestion = format_suggestion(term.group_name, labels_by_group)
            raise term.node.build_error(f"The model has no group terms for '{term.group_name}'. {suggestion}")
        effects = term.effects.extract_special_terms({"mmc", *get_group_varying_functions()})
        design = build_design_matrix(training_frame, effects.population_terms, term.has_coding_intercept)
        intercept_labels = ["Intercept"] if effects.has_intercept else []
        special_labels = (
            sanitize_coef_label(":".join(map(get_variable_name, special_term)))
            for special_term in effects.special_terms
        )
        for label in (*intercept_labels, *design.labels, *special_labels):
            if label not in labels_by_group[term.group_name]:
                raise term.node.build_error(
                    f"'{label}' does not vary by {term.group_name} in the model. "
                    f"The coefficients that vary are {format_names(labels_by_group[term.group_name])}."
                )
            included_keys.add((term.group_name, label))
    return [term for term in model_terms if _get_coefficient_key(term) not in included_keys]


def _get_coefficient_key(term: GroupLevelTerm) -> tuple[str, str]:
    """Return the grouping factor and the coefficient label of `term`."""
    return term.block.group, term.block.coefficients[term.coefficient_index].label


def _parse_re_formula(re_formula: object) -> tuple[GroupTerm, ...]:
    """Return the group terms of `re_formula`. As in R, NA has none."""
    if re_formula is pd.NA or (isinstance(re_formula, float) and math.isnan(re_formula)):
        return ()
    if not isinstance(re_formula, str) or not (text := re_formula.strip().removeprefix("~").strip()):
        raise FrmstanError(f"re_formula cannot be {re_formula!r}. {_RE_FORMULA_HINT}")
    if text == "NA":
        return ()
    node = parse_expression(text)
    terms = expand_terms(node)
    if terms.population_terms or terms.offsets:
        raise node.build_error(f"re_formula accepts only group terms. {_RE_FORMULA_HINT}")
    return terms.group_terms


def raise_new_levels_error(block: GroupBlock, frame: ModelFrame) -> None:
    """Raise the error for levels of the grouping factor of `block` that are in `frame` but not in the training data."""
    new_levels = block.get_grouping(frame).new_levels
    if new_levels == ("NA",):
        cause = f"The grouping factor '{block.group}' is missing in some rows of the new data."
    else:
        cause = f"'{block.group}' has levels that the model was not fitted to: {format_names(new_levels)}."
    raise FrmstanError(
        f'{cause} Set allow_new_levels=True to predict for new groups, or re_formula="~0" to exclude group effects.'
    )


def append_new_level_effects(block: GroupBlock, context: NewDataContext, method: str) -> Array:
    """Return the fitted effects of `block`, followed by effects for the new levels in `context`.

    The `method` "gaussian" draws from the distribution of the effects. "uncertainty" copies a random training level
    in each draw, and "old_levels" copies the same random training level in all draws.
    """
    fitted_effects = context.evaluate_on_training(block.effects)
    new_level_count = len(block.get_grouping(context.frame).new_levels)
    fitted_effects = np.broadcast_to(fitted_effects, (context.ndraws, *fitted_effects.shape[1:]))
    if method != "gaussian":
        shape = (context.ndraws if method == "uncertainty" else 1, new_level_count)
        new_effects = fitted_effects[np.arange(context.ndraws)[:, None], _sample_training_levels(block, context, shape)]
    elif isinstance(block, HasNewLevelSampler):
        new_effects = block.draw_new_effects(context)
    else:
        scale = context.evaluate_on_training(block.scale)
        cholesky_factor = scale[:, None, None] if scale.ndim == 1 else scale
        # Levels are the outer axis, so that a level's effects do not depend on how many levels follow it.
        z = context.rng.standard_normal((new_level_count, context.ndraws, cholesky_factor.shape[2])).swapaxes(0, 1)
        new_effects = z @ cholesky_factor.swapaxes(1, 2)
        new_effects = new_effects.reshape(context.ndraws, new_level_count, *fitted_effects.shape[2:])
    return np.concatenate([fitted_effects, new_effects], axis=1)


def _sample_training_levels(block: GroupBlock, context: NewDataContext, shape: tuple[int, int]) -> Array:
    """Return random indices of training levels of `block`, in an array whose `shape` is draws by new levels."""
    candidate_masks = block.get_candidate_level_mask(context) if isinstance(block, HasNewLevelSampler) else None
    if candidate_masks is None:
        return context.rng.integers(len(block.levels), size=shape[::-1]).T
    return np.column_stack([context.rng.choice(np.flatnonzero(mask), shape[0]) for mask in candidate_masks])
