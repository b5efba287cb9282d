"""Checks of a formula that depend on which functions are terms."""

from frmstan.data.columns import Factor
from frmstan.data.model_frame import ModelFrame
from frmstan.formula.syntax import Call, Node, walk_tree
from frmstan.formula.term_algebra import ExpandedTerms
from frmstan.terms.registry import get_term_functions
from frmstan.terms.term_kind import find_calls


def reject_nested_terms(expression: Node) -> None:
    """Raise an error if `expression`, which is to be evaluated on the data, calls the function of a term."""
    kinds = get_term_functions()
    for node in walk_tree(expression):
        if isinstance(node, Call) and node.function in kinds:
            reason = kinds[node.function].nesting_error_reason
            detail = f": {reason}" if reason else ""
            raise node.build_error(
                f"{node.function}() is not allowed here{detail}. Add it to the formula as a separate term, with '+'."
            )


def reject_numeric_powers(terms: ExpandedTerms, frame: ModelFrame) -> None:
    """Raise an error if `terms` has `x^2` for a numeric `x`, which R's term algebra reduces to `x`."""
    for power, term in () if frame.transform_state.is_first_revision else terms.single_term_powers:
        if any(
            find_calls(node, *get_term_functions()) or not isinstance(frame.evaluate_column(node), Factor)
            for node in term
        ):
            raise power.build_error(
                f"In a formula, '^' sets the order of interactions, so {power} has no effect. For a power, write "
                f"I({power}); for the linear term, remove '^{power.right}'."
            )
