"""The parser that turns the text of a hypothesis, such as `a:b - exp(c) > 0`, into an expression tree."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from frmstan.draws.columns import to_name_list
from frmstan.errors import FrmstanError
from frmstan.formula.deparse import NAME_PATTERN, deparse_name
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Name
from frmstan.formula.to_ir import to_expr
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Parameter

_QUOTED_NAME = r"`(?:\\.|[^`\\])*`"
_SUBSCRIPT = r"\[[^\[\]]*\]"
# Each regular expression also matches quoted names, so that their contents are skipped.
_WHITESPACE_REGEX = re.compile(rf"({_QUOTED_NAME})|\s+")
_OPERATOR_REGEX = re.compile(rf"{_QUOTED_NAME}|{_SUBSCRIPT}|([<>=])")
_VARIABLE_REGEX = re.compile(rf"{_QUOTED_NAME}|(?<![\w.])((?>{NAME_PATTERN}[\w.:]*(?:{_SUBSCRIPT})?))(?!\()")


@dataclass(frozen=True)
class ParsedHypothesis:
    """The hypothesis that `difference`, the left side minus the right side, compares to zero by `operator`."""

    label: str
    operator: str
    difference: Expr
    symbols_by_name: Mapping[str, Expr]

    def evaluate(self, draws: Mapping[str, Array]) -> Array:
        """Return `difference` from a matrix of `draws` for each name. A matrix with one column is broadcast."""
        return Evaluator({symbol: draws[name] for name, symbol in self.symbols_by_name.items()})(self.difference)


def parse_hypotheses(hypotheses: Any) -> list[ParsedHypothesis]:
    """Parse `hypotheses`, which is a string, a sequence of strings, or a mapping from labels to strings."""
    texts = to_name_list(list(hypotheses.values()) if isinstance(hypotheses, Mapping) else hypotheses, "hypothesis")
    labels = map(str, hypotheses) if isinstance(hypotheses, Mapping) else [""] * len(texts)
    return [_parse_hypothesis(text, label) for text, label in zip(texts, labels, strict=True)]


def _parse_hypothesis(text: str, label: str) -> ParsedHypothesis:
    """Parse the hypothesis `text`. An empty `label` is replaced by a normalized form of `text`."""
    compact_text = _WHITESPACE_REGEX.sub(lambda match: match[1] or "", text)
    matches = [match for match in _OPERATOR_REGEX.finditer(compact_text) if match[1]]
    if len(matches) != 1 or matches[0].start() == 0 or matches[0].end() == len(compact_text):
        raise FrmstanError(
            f"Cannot parse the hypothesis '{text}'. It needs exactly one of =, < and >, with an expression on each "
            "side, as in 'x - z > 0'. Enclose a name that contains these characters in backticks."
        )
    left, operator, right = compact_text[: matches[0].start()], matches[0][1], compact_text[matches[0].end() :]
    symbols_by_name: dict[str, Expr] = {}

    def resolve_name(name: Name) -> Expr:
        return symbols_by_name.setdefault(name.text, Parameter(name.text, REAL, shape=(1,)))

    def parse_side(side: str) -> Expr:
        quoted_side = _VARIABLE_REGEX.sub(lambda match: deparse_name(match[1]) if match[1] else match[0], side)
        return to_expr(parse_expression(quoted_side), resolve_name)

    difference = parse_side(left) - parse_side(right)
    if not difference.depends_on_parameters:
        raise FrmstanError(f"The hypothesis '{text}' does not depend on any variable. Include one, as in 'x > 0'.")
    difference_text = f"({left})" if right == "0" else f"({left})-({right})"
    return ParsedHypothesis(label or f"{difference_text} {operator} 0", operator, difference, symbols_by_name)
