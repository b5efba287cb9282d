"""Errors for syntax that parses but is not supported in a data expression."""

from frmstan.formula.surv import format_surv_message
from frmstan.formula.syntax import Binary, Call, Index, Node, walk_tree


def reject_unsupported_syntax(expression: Node) -> None:
    """Raise a specific error if `expression` contains indexing, member access, or a misplaced special function."""
    for node in walk_tree(expression):
        match node:
            case Call("cbind"):
                raise node.build_error(
                    "cbind() can only be the response of a multinomial, dirichlet or logistic_normal model. "
                    "A binomial response is 'successes | trials(total)'."
                )
            case Call("gr" | "mm" | "mmc" as function):
                raise node.build_error(
                    f"{function}() belongs in a group term, as in (1 | gr(g)) or (mmc(a, b) | mm(g, h))."
                )
            case Call("mvbind"):
                raise node.build_error("mvbind() can only be the entire response, as in mvbind(y1, y2) ~ x.")
            case Call("Surv" | "survival::Surv"):
                raise node.build_error(format_surv_message(node))
            case Index():
                raise node.build_error(
                    "Indexing with [ ] is not supported in formulas. Compute it as a column of the data."
                )
            case Binary("$" | "@" | "::" | ":::" as op):
                raise node.build_error(f"'{op}' is not supported in formulas. Write the column's name alone.")
