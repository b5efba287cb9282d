"""The parser of R expressions.

The grammar matches brackets and leaves each sequence of operators flat; a precedence table then groups the sequence.
R allows a low-precedence prefix operator after a high-precedence infix one (`a * !b == c`), which a table handles and
a grammar with one rule per precedence level does not. The small grammar also compiles in a few milliseconds.
"""

import re
import sys
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from frmstan import limits
from frmstan.errors import FrmstanError
from frmstan.formula.deparse import ESCAPE_SEQUENCES, NAME_PATTERN, R_CONSTANTS
from frmstan.formula.python_syntax import normalize_call
from frmstan.formula.span import Span
from frmstan.formula.syntax import Binary, Call, Constant, Index, Logical, Name, Node, Number, Paren, String, Unary

_GRAMMAR = rf"""
start: argument (";" argument)*
argument: (expression (EQUALS expression)?)?
expression: _operand ((SIGN | INFIX) _operand)*
_operand: (SIGN | NOT)* (NAME | NUMBER | QUOTED | paren | list) (call | index | member)*
paren: OPEN expression CLOSE
list: LEFT _arguments RIGHT
call: OPEN _arguments CLOSE
index: LEFT _arguments RIGHT | DOUBLE_LEFT _arguments RIGHT RIGHT
member: MEMBER (NAME | QUOTED)
_arguments: argument ("," argument)*

MEMBER.3: /:::?|[$@]/
INFIX.2: /<<?-|->>?|[<>=!]=|\|[|>]?|&&?|\*\*?|%[^%\n]*%|[<>\/^:]/
SIGN: /[-+~?]/
NOT: "!"
EQUALS: "="
OPEN: "("
CLOSE: ")"
LEFT: "["
DOUBLE_LEFT: "[["
RIGHT: "]"
NAME: /{NAME_PATTERN}/
NUMBER: /(0[xX][0-9a-fA-F]+|([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?)L?/
QUOTED: /"(\\.|[^"\\])*"|'(\\.|[^'\\])*'|`(\\.|[^`\\])*`/s
%ignore /\s+|#[^\n]*/
"""

# Lowest precedence first. "u" marks a prefix (unary) operator, and "%" represents every %operator%.
_PRECEDENCE_LEVELS = (
    "? u?",
    "<- <<-",
    "-> ->>",
    "~ u~",
    "| ||",
    "& &&",
    "u!",
    "== != < > <= >=",
    "+ -",
    "* /",
    "% |>",
    ":",
)
_PRECEDENCE = {
    op: precedence for precedence, level in enumerate((*_PRECEDENCE_LEVELS, "u+ u-", "^ **")) for op in level.split()
}
_RIGHT_ASSOCIATIVE = frozenset({"^", "**", "<-", "<<-"})
_ESCAPE_PATTERN = re.compile(
    r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8}|[uU]\{[0-9a-fA-F]{1,8}\}|.)", re.DOTALL
)
_CONTROL_FLOW_PATTERN = re.compile(r"\b(if|for|while|function)\s*\(|[{\\]")
_NESTING_MESSAGE = (
    f"This is nested more than {limits.MAX_FORMULA_DEPTH} deep. Compute the inner part as a column of the data."
)


def parse_expression(text: str) -> Node:
    """Parse `text` as one expression. A top-level `name = value` is allowed, and becomes a `Binary`."""
    first, *others = parse_expression_list(text)
    if others:
        raise others[0].build_error("Expected one expression, but another follows the ';'.")
    return first


def parse_expression_list(text: str) -> list[Node]:
    """Parse `text` as one or more expressions separated by `;`."""
    if len(text) > limits.MAX_FORMULA_LENGTH:
        raise FrmstanError(
            f"The text has {len(text):,} characters, and the limit is {limits.MAX_FORMULA_LENGTH:,}. "
            "In a formula, '.' stands for all the other columns."
        )
    try:
        tree = _get_parser().parse(text)
    except UnexpectedInput as error:
        raise _build_syntax_error(text, error) from None
    builder = _NodeBuilder(text)
    expressions = [builder.build_argument(subtree, 0) for subtree in _get_subtrees(tree) if subtree.children]
    if not expressions:
        raise FrmstanError("Expected an expression, but the text is empty.")
    for expression in expressions:
        _check_nesting(expression)
    return expressions


@cache
def _get_parser() -> Lark:
    """Return the lark parser, which is built on first use."""
    return Lark(_GRAMMAR, parser="lalr", lexer="basic")


def _get_subtrees(tree: Tree[Token]) -> list[Tree[Token]]:
    """Return the children of `tree` that are not tokens."""
    return [child for child in tree.children if isinstance(child, Tree)]


class _NodeBuilder:
    """A converter from lark's parse tree of `text` to syntax nodes. Each `depth` counts the enclosing brackets."""

    def __init__(self, text: str) -> None:
        self.text = text

    def get_token_span(self, token: Any) -> Span:
        return Span(self.text, token.start_pos, token.end_pos)

    def build_argument(self, tree: Tree[Token], depth: int) -> Node:
        """Return the argument `tree`: an expression, a `name = value` pair, or `Constant("")` if it is empty."""
        sides = [self.build_expression(side, depth) for side in _get_subtrees(tree)]
        if len(sides) < 2:
            return sides[0] if sides else Constant("")
        return Binary("=", sides[0], sides[1], span=sides[0].span.extend_to(sides[1].span))

    def build_expression(self, tree: Tree[Token], depth: int) -> Node:
        """Group the operands and operators of `tree` by precedence, with the shunting-yard algorithm."""
        operand_stack: list[Node] = []
        operator_stack: list[tuple[int, Token, bool]] = []  # precedence, operator, and whether it is a prefix

        def apply_top_operator() -> None:
            _, op, is_prefix = operator_stack.pop()
            right = operand_stack.pop()
            if is_prefix:
                operand_stack.append(Unary(str(op), right, span=self.get_token_span(op).extend_to(right.span)))
            else:
                left = operand_stack.pop()
                operand_stack.append(
                    Binary("^" if op == "**" else str(op), left, right, span=left.span.extend_to(right.span))
                )

        follows_operand = False
        for child in tree.children:
            if isinstance(child, Tree):
                if child.data == "paren":
                    operand_stack.append(self.build_paren(child, depth))
                elif child.data == "list":
                    operand_stack.append(self.build_list(child, depth))
                else:
                    operand_stack.append(self.build_postfix(operand_stack.pop(), child, depth))
                follows_operand = True
            elif child.type in ("NAME", "NUMBER", "QUOTED"):
                operand_stack.append(self.build_atom(child))
                follows_operand = True
            elif follows_operand:
                precedence = _PRECEDENCE["%" if child.startswith("%") else child]
                while operator_stack and operator_stack[-1][0] >= precedence + (child in _RIGHT_ASSOCIATIVE):
                    if operator_stack[-1][0] == precedence == _PRECEDENCE["<"]:
                        raise self.get_token_span(child).build_error(
                            "Comparisons cannot be chained. Join them with '&'."
                        )
                    apply_top_operator()
                operator_stack.append((precedence, child, False))
                follows_operand = False
            else:
                operator_stack.append((_PRECEDENCE[f"u{child}"], child, True))
        while operator_stack:
            apply_top_operator()
        return operand_stack[0]

    def get_bracket_span(self, tree: Tree[Token], depth: int) -> Span:
        """Return the span of the bracketed `tree`. Raise an error if `depth` has reached the nesting limit."""
        span = self.get_token_span(tree.children[0]).extend_to(self.get_token_span(tree.children[-1]))
        if depth >= limits.MAX_FORMULA_DEPTH:
            raise span.build_error(_NESTING_MESSAGE)
        return span

    def build_paren(self, tree: Tree[Token], depth: int) -> Node:
        span = self.get_bracket_span(tree, depth)
        return Paren(self.build_expression(_get_subtrees(tree)[0], depth + 1), span=span)

    def build_list(self, tree: Tree[Token], depth: int) -> Node:
        """Return Python's `[a, b]` in `tree` as `c(a, b)`."""
        span = self.get_bracket_span(tree, depth)
        elements = [self.build_argument(element, depth + 1) for element in _get_subtrees(tree) if element.children]
        return _build_call(Name("c"), elements, span)

    def build_postfix(self, target: Node, tree: Tree[Token], depth: int) -> Node:
        """Apply the call, subscript or member access `tree` to `target`."""
        span = target.span.extend_to(self.get_bracket_span(tree, depth))
        if tree.data == "member":
            return Binary(str(tree.children[0]), target, self.build_atom(tree.children[1]), span=span)
        subtrees = _get_subtrees(tree)
        has_arguments = bool(subtrees[0].children or subtrees[1:])  # `f()` parses as one empty argument
        arguments = [self.build_argument(subtree, depth + 1) for subtree in subtrees] if has_arguments else []
        if tree.data == "index":
            return Index(target, tuple(arguments), tree.children[0] == "[[", span=span)
        return normalize_call(_build_call(target, arguments, span))

    def build_atom(self, token: Any) -> Node:
        """Return the name or literal that `token` holds."""
        text, span = str(token), self.get_token_span(token)
        if token.type == "NUMBER":
            digits = text.removesuffix("L")
            # float.fromhex() raises on overflow, so a literal of 250 or more characters is read as infinity.
            value = float.fromhex(digits if len(digits) < 250 else "inf") if "x" in digits.lower() else float(digits)
            return Number(value, span=span)
        if token.type == "QUOTED":
            content = _ESCAPE_PATTERN.sub(lambda match: _decode_escape(match, span), text[1:-1])
            if text == "``":
                raise span.build_error("A name in backticks cannot be empty.")
            return Name(content, span=span) if text[0] == "`" else String(content, span=span)
        if text in ("TRUE", "FALSE"):
            return Logical(text == "TRUE", span=span)
        if text == "Inf":
            return Number(float("inf"), span=span)
        return Constant(text, span=span) if text in R_CONSTANTS else Name(text, span=span)


def _build_call(target: Node, arguments: list[Node], span: Span) -> Call:
    """Return the call of `target`, with `arguments` separated into positional and keyword ones."""
    match target:
        case Name(function):
            pass
        case Binary("::", Name(package), Name(name)):
            function = f"{package}::{name}"
        case _:
            raise span.build_error("Only a function name can precede '('. Is a '+' or '*' missing?")
    args, keywords, keyword_indices = [], [], []
    for index, argument in enumerate(arguments):
        match argument:
            case Binary("=", Name(keyword) | String(keyword), value) if keyword:
                keywords.append((keyword, value))
                keyword_indices.append(index)
            case Binary("="):
                raise argument.build_error("Only an argument name can precede '='. To compare, write '=='.")
            case Constant(""):
                raise span.build_error(f"{function}() has an empty argument. Remove the extra comma.")
            case _:
                args.append(argument)
    keywords_are_last = not keyword_indices or keyword_indices[0] == len(args)
    return Call(function, tuple(args), tuple(keywords), () if keywords_are_last else tuple(keyword_indices), span=span)


def _decode_escape(match: re.Match[str], span: Span) -> str:
    """Return the character that the escape sequence `match` encodes. An error underlines `span`."""
    code = match[1]
    if len(code) > 1:
        code_point = int(code[1:].strip("{}"), 16)
        if code_point <= sys.maxunicode:
            return chr(code_point)
    elif code in ESCAPE_SEQUENCES or code in "'\"` ":
        return ESCAPE_SEQUENCES.get(code, code)
    raise span.build_error(f"'{match[0]}' is not a known escape. Write '\\\\' for a backslash.")


def _check_nesting(root: Node) -> None:
    """Raise an error if `root` is nested too deeply. The left operand of a `Binary` adds no depth."""
    stack = [(root, 0)]
    while stack:
        node, depth = stack.pop()
        if depth > limits.MAX_FORMULA_DEPTH:
            raise (node if node.span.source else root).build_error(_NESTING_MESSAGE)
        if isinstance(node, Binary):
            stack += [(node.left, depth), (node.right, depth + 1)]
        else:
            stack += [(child, depth + 1) for child in node.children]


def _build_syntax_error(text: str, error: UnexpectedInput) -> FrmstanError:
    """Convert lark's `error` for `text` into an error that underlines the unexpected input and suggests a fix."""
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        return _build_end_of_input_error(text)
    start = error.pos_in_stream or 0
    unexpected = str(error.token) if isinstance(error, UnexpectedToken) else text[start]
    if _CONTROL_FLOW_PATTERN.search(text, 0, start + 1):
        remedy = "R's if, loops and function definitions are not supported. For a conditional, use ifelse()."
    elif unexpected in ("'", '"', "`"):
        remedy = "The quote is never closed."
    elif unexpected == "=":
        remedy = "To compare, write '=='."
    elif isinstance(error, UnexpectedToken) and error.token.type in ("NAME", "NUMBER", "QUOTED"):
        remedy = "Is an operator missing before it? A name with spaces or symbols goes in backticks: `a b`."
    elif isinstance(error, UnexpectedToken):
        remedy = "Remove it, or add what is missing before it."
    else:
        remedy = "A name with spaces or symbols goes in backticks: `a b`."
    return Span(text, start, start + len(unexpected)).build_error(f"Unexpected {unexpected[:40]!r}. {remedy}")


def _build_end_of_input_error(text: str) -> FrmstanError:
    """Return the error for a `text` that ends with an unclosed bracket or a trailing operator."""
    tokens = list(_get_parser().lex(text))
    unclosed: list[Token] = []
    for token in tokens:
        if token.type in ("OPEN", "LEFT", "DOUBLE_LEFT"):
            unclosed += [token] * len(token)
        elif token.type in ("CLOSE", "RIGHT"):
            unclosed.pop()
    if unclosed:
        return _NodeBuilder(text).get_token_span(unclosed[-1]).build_error(f"This '{unclosed[-1]}' is never closed.")
    return _NodeBuilder(text).get_token_span(tokens[-1]).build_error(f"Expected an expression after '{tokens[-1]}'.")
