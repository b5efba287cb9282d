"""Builders of model frames, design matrices and grouping factors from a formula's right-hand side and a table."""

from frmstan.data.design_matrix import build_design_matrix
from frmstan.data.grouping import build_grouping_factor
from frmstan.data.model_frame import ModelFrame
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.formula.parser import parse_expression
from frmstan.formula.term_algebra import expand_terms


def _expand_rhs(rhs):
    """Return the terms of `rhs`, which is text or a syntax tree."""
    return expand_terms(parse_expression(rhs) if isinstance(rhs, str) else rhs)


def build_training_frame(rhs, data, contrasts=None, transform_state=None):
    """Return the model frame of `data` for the expressions in `rhs`."""
    terms = _expand_rhs(rhs)
    nodes = [node for term in terms.population_terms for node in term] + list(terms.offsets)
    for group in terms.group_terms:
        nodes += [*group.grouping, *(node for term in group.effects.population_terms for node in term)]
    return ModelFrame.from_training_data(Table.from_data(data), nodes, transform_state or TransformState(), contrasts)


def build_design_from_frame(frame, rhs):
    """Return the population-level design matrix of `rhs` on the rows of `frame`."""
    terms = _expand_rhs(rhs)
    return build_design_matrix(frame, terms.population_terms, terms.has_intercept)


def build_design(rhs, data, newdata=None, contrasts=None):
    """Return the design matrix of `rhs` fitted on `data`, for the rows of `newdata` if it is provided."""
    frame = build_training_frame(rhs, data, contrasts)
    return build_design_from_frame(frame if newdata is None else frame.build_prediction_frame(newdata), rhs)


def build_grouping_from_data(name, data, newdata=None):
    """Return the grouping factor `name` fitted on `data`, for the rows of `newdata` if it is provided."""
    frame = build_training_frame(f"(1 | {name})", data)
    (term,) = expand_terms(parse_expression(f"(1 | {name})")).group_terms
    return build_grouping_factor(frame if newdata is None else frame.build_prediction_frame(newdata), term.grouping)
