"""The statement-level parser of user-supplied Stan code. Expressions stay as tokens, and stanc checks them."""

from collections.abc import Iterator
from dataclasses import dataclass

from frmstan.user_code.tokens import Snippet, Token, Tokens, find_closing_index, find_top_level_indices, split_tokens

# The unconstrained type of each Stan type that a variable may have.
_UNCONSTRAINED_TYPES = {
    **{name: name for name in ("int", "real", "row_vector")},
    **dict.fromkeys(
        ("vector", "simplex", "ordered", "positive_ordered", "unit_vector", "sum_to_zero_vector"), "vector"
    ),
    **dict.fromkeys(("matrix", "cov_matrix", "corr_matrix", "cholesky_factor_cov", "cholesky_factor_corr"), "matrix"),
    **dict.fromkeys(("sum_to_zero_matrix", "row_stochastic_matrix", "column_stochastic_matrix"), "matrix"),
}
_UNSUPPORTED_TYPES = ("tuple", "complex", "complex_vector", "complex_row_vector", "complex_matrix")
TYPE_KEYWORDS = ("array", *_UNCONSTRAINED_TYPES, *_UNSUPPORTED_TYPES)
ASSIGNMENT_OPERATORS = ("=", "+=", "-=", "*=", "/=", ".*=", "./=")
RANKS_BY_TYPE = {"int": 0, "real": 0, "vector": 1, "row_vector": 1, "matrix": 2}


@dataclass(frozen=True, eq=False)
class Declaration:
    """The declaration of the variable `name` in `snippet`."""

    snippet: Snippet
    name: Token
    stan_type: str  # of an element of the array, such as "simplex"
    array_rank: int
    dims: tuple[Tokens, ...]  # those of the array, then those of its element
    modifiers: dict[str, Tokens]  # by "lower", "upper", "offset" or "multiplier"
    modifier_tokens: Tokens  # from "<" to ">"
    type_tokens: Tokens
    value: Tokens

    @property
    def base_type(self) -> str:
        """`stan_type` without its constraint: a key of `RANKS_BY_TYPE`."""
        return _UNCONSTRAINED_TYPES[self.stan_type]


def split_statements(snippet: Snippet) -> Iterator[Tokens]:
    """Yield the tokens of each top-level statement of `snippet`."""
    index = 0
    while index < len(snippet.tokens):
        end = _find_statement_end(snippet, index)
        yield snippet.tokens[index:end]
        index = end


def find_simple_statements(snippet: Snippet, statement: Tokens) -> Iterator[Tokens]:
    """Yield the statements within `statement` that contain no other statement, without their semicolons."""
    index = 0
    while index < len(statement):
        text = statement[index].text
        if text in ("for", "while", "if"):
            index = find_closing_index(statement, index + 1) + 1
        elif text in ("{", "}", "else", ";"):
            index += 1
        else:
            length = _find_semicolon(snippet, statement[index:])
            yield statement[index : index + length]
            index += length


def parse_declarations(snippet: Snippet, statement: Tokens) -> list[Declaration]:
    """Return the variables that `statement` declares, which are none if it is not a declaration."""
    if statement[0].text not in TYPE_KEYWORDS:
        return []
    tokens = statement[:-1] if statement[-1].text == ";" else statement
    array_dims, index = _parse_dims(tokens, 1) if tokens[0].text == "array" else ([], 0)
    if index == len(tokens) or tokens[index].text not in _UNCONSTRAINED_TYPES:
        raise snippet.build_error(
            tokens[0].offset, "A variable must be an int, a real, a vector, a matrix or an array of one of these."
        )
    stan_type, modifier_start = tokens[index].text, index + 1
    modifier_end = modifier_start
    if modifier_start < len(tokens) and tokens[modifier_start].text == "<":
        modifier_end += next(find_top_level_indices(tokens[modifier_start:], ">"), -1) + 1
    modifier_tokens = tokens[modifier_start:modifier_end]
    modifiers = {part[0].text: part[2:] for part in split_tokens(modifier_tokens[1:-1], ",") if part}
    element_dims, index = _parse_dims(tokens, modifier_end)
    rank = RANKS_BY_TYPE[_UNCONSTRAINED_TYPES[stan_type]]
    if rank == 2 and len(element_dims) == 1 and stan_type != "matrix":
        element_dims *= 2
    declarators = split_tokens(tokens[index:], ",")
    if (
        len(element_dims) != rank
        or not declarators
        or not all(map(_is_declarator, declarators))
        or not all((*array_dims, *element_dims, *modifiers.values()))
    ):
        raise snippet.build_error(
            tokens[0].offset,
            "Invalid declaration. Write it like 'real<lower=0> tau;', 'vector[K] m;' or 'array[N] int y;'.",
        )
    dims = (*array_dims, *element_dims)
    return [
        Declaration(
            snippet, part[0], stan_type, len(array_dims), dims, modifiers, modifier_tokens, tokens[:index], part[2:]
        )
        for part in declarators
    ]


def find_function_names(snippet: Snippet) -> list[str]:
    """Return the names of the functions that `snippet`, a part of the functions block, defines."""
    tokens, names = snippet.tokens, []
    for index in find_top_level_indices(tokens, "("):
        following = tokens[find_closing_index(tokens, index) + 1 :][:1]
        if index and following and following[0].text == "{":
            names.append(tokens[index - 1].text)
    return names


def _is_declarator(tokens: Tokens) -> bool:
    """Return whether `tokens` are a name, with or without an initial value."""
    return bool(tokens) and tokens[0].kind == "name" and (len(tokens) == 1 or tokens[1].text == "=")


def _parse_dims(tokens: Tokens, index: int) -> tuple[list[Tokens], int]:
    """Return the sizes in the square brackets at `index` of `tokens`, if any, and the index after them."""
    if index == len(tokens) or tokens[index].text != "[":
        return [], index
    closing_index = find_closing_index(tokens, index)
    return split_tokens(tokens[index + 1 : closing_index], ","), closing_index + 1


def _find_statement_end(snippet: Snippet, index: int) -> int:
    """Return the index after the last token of the statement that starts at `index` of the tokens of `snippet`."""
    tokens = snippet.tokens
    if index >= len(tokens):
        raise snippet.build_error(tokens[-1].offset, "This statement is incomplete.")
    text = tokens[index].text
    if text == "{":
        return find_closing_index(tokens, index) + 1
    if text not in ("for", "while", "if"):
        return index + _find_semicolon(snippet, tokens[index:]) + 1
    end = _find_statement_end(snippet, find_closing_index(tokens, index + 1) + 1)
    has_else = text == "if" and end < len(tokens) and tokens[end].text == "else"
    return _find_statement_end(snippet, end + 1) if has_else else end


def _find_semicolon(snippet: Snippet, tokens: Tokens) -> int:
    """Return the index of the semicolon that ends the first statement of `tokens`."""
    index = next(find_top_level_indices(tokens, ";", "}"), None)
    if index is None or tokens[index].text != ";":
        raise snippet.build_error(tokens[0].offset, "This statement must end with a semicolon.")
    return index
