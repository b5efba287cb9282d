"""Offsets: `offset(x)` adds a column to the predictor with the coefficient 1."""

from collections.abc import Sequence
from functools import partial

from frmstan.data.model_frame import ModelFrame
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import ExpandedTerms
from frmstan.ir.model import GenericTerm
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.term_kind import PredictorBuilder, TermKind


def get_offset_expressions(terms: ExpandedTerms) -> list[Node]:
    """Return the argument of each `offset()` call in `terms`."""
    return [call.bind_arguments("object")["object"] for call in terms.offsets]


def _add_offsets(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Add a term for each offset in the formulas of `predictor_builders`."""
    for predictor_builder in predictor_builders:
        for node in get_offset_expressions(predictor_builder.formula_terms):
            values = builder.make_row_data(
                str(node), partial(ModelFrame.evaluate_numeric, node=node), comment=f"offset({node})"
            )
            predictor_builder.terms.append(GenericTerm(values))


TERM_KINDS = (TermKind(order=30, get_data_expressions=get_offset_expressions, build=_add_offsets),)
