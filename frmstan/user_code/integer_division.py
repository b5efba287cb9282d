"""Rejects integer division of the user's data. In R, `stanvar(5)` is a real, whereas a Python `int` is a Stan `int`."""

import itertools
from collections.abc import Collection, Iterator

from frmstan.user_code.statements import Statement
from frmstan.user_code.tokens import Tokens, find_closing_index

_PRODUCT_OPERATORS = ("*", "/", "%", "%/%", ".*", "./", "^", ".^", "'")
_INTEGER_OPERATORS = ("+", "-", "*", "/", "%", "%/%", "(", ")")
_INTEGER_FUNCTIONS = ("size", "rows", "cols", "num_elements")


def reject_integer_division(statement: Statement, integer_names: Collection[str], data_names: Collection[str]) -> None:
    """Raise an error if `statement` divides two integers, and one of them reads a variable in `data_names`.

    `integer_names` are the variables from outside `statement` that are integers or arrays of them.
    """
    tokens = statement.tokens
    loop_names = (name.text for name, keyword in itertools.pairwise(tokens) if keyword.text == "in")
    integer_words = {*integer_names, *loop_names, *_INTEGER_OPERATORS, *_INTEGER_FUNCTIONS, "sum", "min", "max"}
    for index in (index for index, token in enumerate(tokens) if token.text == "/"):
        quotient = tokens[_find_dividend_start(tokens, index) : _find_divisor_end(tokens, index)]
        words = list(_iterate_typed_words(quotient))
        if all(word in integer_words or word.isdigit() for word in words) and any(word in data_names for word in words):
            raise statement.snippet.build_error(
                tokens[index].offset,
                f"{statement.snippet.get_text(quotient)} divides integers, so Stan would round it down. Pass the "
                "stanvar as a float, or write %/% for integer division.",
            )


def _find_dividend_start(tokens: Tokens, index: int) -> int:
    """Return the index in `tokens` at which the product starts that the operator at `index` divides."""
    depth = 0
    for start in range(index, 0, -1):
        token = tokens[start - 1]
        depth += (token.text in (")", "]")) - (token.text in ("(", "["))
        is_separator = token.kind == "operator" and token.text not in (*_PRODUCT_OPERATORS, *"()[]")
        if depth < 0 or (not depth and is_separator):
            return start
    return 0


def _find_divisor_end(tokens: Tokens, index: int) -> int:
    """Return the index in `tokens` after the right operand of the operator at `index`, or after its power operator."""
    end = find_closing_index(tokens, index + 1 + (tokens[index + 1].text == "-")) + 1
    while end < len(tokens) and tokens[end].text in ("(", "[", "^"):
        end = find_closing_index(tokens, end) + 1
    return end


def _iterate_typed_words(tokens: Tokens) -> Iterator[str]:
    """Yield the text of the `tokens` that determine their type, which excludes indices and the arguments of sizes."""
    index = 0
    while index < len(tokens):
        previous = tokens[index - 1] if index else None
        is_index = tokens[index].text == "[" and previous is not None and previous.kind == "name"
        if is_index or (previous and previous.text in _INTEGER_FUNCTIONS and tokens[index].text == "("):
            index = find_closing_index(tokens, index)
        else:
            yield tokens[index].text
        index += 1
