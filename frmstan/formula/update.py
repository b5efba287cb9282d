"""R's `update()` for formulas: `.` in the new formula refers to the corresponding part of the old one."""

from dataclasses import replace

from frmstan.errors import FrmstanError
from frmstan.formula.model_formula import Formula, MultivariateFormula, bf
from frmstan.formula.parser import parse_expression
from frmstan.formula.statements import parse_left_side, parse_statements
from frmstan.formula.syntax import Binary, Name, Node, Number, Unary, walk_tree
from frmstan.formula.term_algebra import ExpandedTerms, expand_terms

_DOT = Name(".")


def update_formula(old: Formula | MultivariateFormula, new: object) -> object:
    """Return the formula `old` updated by `new`.

    If `new` contains a `.`, it changes the parts that it names and keeps the others. Otherwise it replaces `old`.
    """
    if not isinstance(new, str):
        return new
    first, *others = parse_statements(new)
    first = Binary("~", _DOT, first.operand) if isinstance(first, Unary) and first.op == "~" else first
    if not any(_DOT in walk_tree(statement) for statement in (first, *others)):
        return new
    if not (isinstance(old, Formula) and isinstance(first, Binary) and first.op == "~"):
        raise FrmstanError("A '.' can change only a formula of one response, as in '. ~ . + z'. Write it in full.")
    response, additions = parse_left_side(first.left)
    if _DOT in walk_tree(response):
        response = old.response if response == _DOT else _substitute_dot(response, str(old.response))
        additions = tuple({call.function: call for call in (*old.additions, *additions)}.values())
    predictors = {**old.predictors, "mu": _update_right_side(first.right, old.predictors["mu"], old.is_nonlinear)}
    constants, other_statements = dict(old.constants), []
    for statement in others:
        match statement:
            case Binary("~", Name(name), right) if name != "mu":
                constants.pop(name, None)
                predictors[name] = _update_right_side(
                    right, predictors.get(name, Number(1)), name in old.nlf_parameters
                )
            case Binary("=", Name(name)) if name != "mu" and name in (*predictors, *constants):
                del (predictors if name in predictors else constants)[name]
                other_statements.append(statement.deparse(exact=True))
            case _:
                other_statements.append(statement.deparse(exact=True))
    return bf(
        replace(old, response=response, additions=additions, predictors=predictors, constants=constants),
        *other_statements,
    )


def _substitute_dot(node: Node, replacement: str) -> Node:
    """Return `node` with every `.` replaced by the source text `replacement`."""
    source = node.deparse(exact=True)
    dot_offsets = [descendant.span.start for descendant in walk_tree(parse_expression(source)) if descendant == _DOT]
    for start in sorted(dot_offsets, reverse=True):
        source = source[:start] + replacement + source[start + 1 :]
    return parse_expression(source)


def _update_right_side(new: Node, old: Node, is_nonlinear: bool) -> Node:
    """Return the right-hand side `new` with `old` substituted for `.`: `. + z - x` on `x + w` gives `w + z`.

    If `is_nonlinear`, `-` is subtraction and removes no term.
    """
    terms: list[tuple[str, Node]] = []
    for sign, term in _split_signed_terms(new):
        if (sign, term) == ("+", _DOT):
            terms += _split_signed_terms(old)
            continue
        updated = [*terms, (sign, _substitute_dot(term, f"({old.deparse(exact=True)})"))]
        if sign == "-" and not is_nonlinear:
            if _expand_signed_terms(updated) == _expand_signed_terms(terms):
                raise term.build_error(
                    f"The formula has no such term to remove. Its terms are: {_join_signed_terms(terms)}"
                )
            simplified = [signed_term for signed_term in terms if signed_term != ("+", term)]
            updated = simplified if _expand_signed_terms(simplified) == _expand_signed_terms(updated) else updated
        terms = updated
    return _join_signed_terms(terms)


def _split_signed_terms(node: Node) -> list[tuple[str, Node]]:
    """Split the sum `node` into pairs of a sign and a term."""
    terms = []
    while isinstance(node, Binary) and node.op in ("+", "-"):
        terms.append((node.op, node.right))
        node = node.left
    return [("+", node), *reversed(terms)]


def _join_signed_terms(terms: list[tuple[str, Node]]) -> Node:
    """Return the sum of the signed `terms`, or `1` if there are none."""
    return parse_expression(
        " ".join(f"{sign} {term.deparse(exact=True)}" for sign, term in terms).removeprefix("+ ") or "1"
    )


def _expand_signed_terms(terms: list[tuple[str, Node]]) -> ExpandedTerms:
    """Expand the sum of the signed `terms`, treating any `.` as one column."""
    return expand_terms(_join_signed_terms(terms), ["."])
