"""The analysis of a user's statement, and its rewriting as code that has no effect outside a Stan function."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from frmstan.user_code.syntax import (
    ASSIGNMENT_OPERATORS,
    TYPE_KEYWORDS,
    Declaration,
    find_simple_statements,
    parse_declarations,
    split_statements,
)
from frmstan.user_code.tokens import Snippet, Token, Tokens, find_closing_index, find_top_level_indices, split_tokens

ACCUMULATOR_NAME = "target_"
SUM_FUNCTION_NAME = "sum_elements_"
_ACCUMULATORS = ("target", "lprior", "jacobian")
_KEYWORDS = frozenset(
    "for in while if else break continue return lower upper offset multiplier".split()  # noqa: SIM905
) | {*TYPE_KEYWORDS}
_DISCRETE_PREFIXES = (
    *("bernoulli", "binomial", "beta_binomial", "beta_neg_binomial", "categorical", "dirichlet_multinomial"),
    *("discrete_range", "hypergeometric", "multinomial", "neg_binomial", "ordered_", "poisson", "yule_simon"),
)
_SCALAR_SUFFIXES = ("_lpdf", "_lupdf", "_lpmf", "_lupmf", "_lcdf", "_lccdf", "log_mix")


class DensitySyntax(NamedTuple):
    """A statement that adds the log density `name` of `variate`, and then the terms in `remainder`, to the target."""

    name: str
    variate: Tokens
    arguments: list[Tokens]
    remainder: Tokens


@dataclass(frozen=True, eq=False)
class Statement:
    """A top-level statement: the `tokens` of `snippet`."""

    snippet: Snippet
    tokens: Tokens

    @property
    def text(self) -> str:
        return self.snippet.get_text(self.tokens)

    @property
    def location(self) -> str:
        """The statement's first line and its origin, for messages."""
        return f"'{self.text.partition('\n')[0]}' in {self.snippet.origin}"

    @cached_property
    def declarations(self) -> list[Declaration]:
        return parse_declarations(self.snippet, self.tokens)

    @cached_property
    def simple_statements(self) -> list[Tokens]:
        return list(find_simple_statements(self.snippet, self.tokens))

    @cached_property
    def local_names(self) -> set[str]:
        """The variables that the statement declares at any depth, including loop variables."""
        nested = (item for tokens in self.simple_statements for item in parse_declarations(self.snippet, tokens))
        loop_names = (name.text for name, keyword in itertools.pairwise(self.tokens) if keyword.text == "in")
        return {*(declaration.name.text for declaration in nested), *loop_names}

    @cached_property
    def increments(self) -> list[Tokens]:
        """The simple statements that add to the target."""
        return [tokens for tokens in self.simple_statements if _is_increment(tokens) or _find_tilde(tokens)]

    @cached_property
    def assigned_names(self) -> list[Token]:
        """The variables that the statement assigns to and does not declare."""
        return [
            tokens[0]
            for tokens in self.simple_statements
            if tokens[0].text not in (*TYPE_KEYWORDS, *self.local_names)
            and not _is_increment(tokens)
            and any(find_top_level_indices(tokens, *ASSIGNMENT_OPERATORS))
        ]

    @cached_property
    def free_names(self) -> list[Token]:
        """The variables that the statement uses and does not declare."""
        syntax_tokens = {tokens[0] for tokens in self.increments if _is_increment(tokens)}
        syntax_tokens |= {token for tokens in self.increments for token in _split_truncation(tokens)[1][:1]}
        names = find_variable_names(self.tokens)
        return [token for token in names if token not in syntax_tokens and token.text not in self.local_names]

    def parse_density(self) -> DensitySyntax | None:
        """Return the parts of `y ~ name(...);` or of `target += name_lpdf(y | ...) ...;`, or None for other code."""
        tokens = self.tokens[:-1]
        if self.increments != [tokens]:
            return None
        if index := _find_tilde(tokens):
            name, arguments, remainder = _split_call(tokens[index + 1 :])
            return None if remainder else DensitySyntax(name, tokens[:index], split_tokens(arguments, ","), ())
        name, arguments, remainder = _split_call(tokens[2:])
        if not (name.endswith(("_lpdf", "_lupdf")) and arguments) or (remainder and remainder[0].text not in "+-"):
            return None
        variate, *others = split_tokens(arguments, "|", ",")
        return DensitySyntax(name.rpartition("_")[0], variate, list(filter(None, others)), remainder)

    def format_pure_code(self, function_names: Container[str]) -> str:
        """Return the statement for a function body: it adds to a local variable, and declares no constraint.

        `function_names` are those that the user defines.
        """
        replacements = [(tokens, self._format_increment(tokens, function_names)) for tokens in self.increments]
        for declaration in self.declarations[:1]:
            dims = [self.snippet.get_text(dim) for dim in declaration.dims]
            array_dims, element_dims = (
                ", ".join(dims[: declaration.array_rank]),
                ", ".join(dims[declaration.array_rank :]),
            )
            text = (
                f"{array_dims and f'array[{array_dims}] '}{declaration.base_type}{element_dims and f'[{element_dims}]'}"
            )
            replacements.append((declaration.type_tokens, text))
        code, start = self.text, self.tokens[0].offset
        for tokens, text in reversed(replacements):
            code = code[: tokens[0].offset - start] + text + code[tokens[-1].end - start :]
        return code.replace("_lupdf", "_lpdf").replace("_lupmf", "_lpmf")

    def _format_increment(self, tokens: Tokens, function_names: Container[str]) -> str:
        """Return the increment or sampling statement `tokens` as an addition to the local accumulator."""
        get_text = self.snippet.get_text
        if _is_increment(tokens):
            terms = split_tokens(tokens[2:], "+", "-")
            calls = (_split_call(term) for term in terms if term)
            is_scalar = all(name.endswith(_SCALAR_SUFFIXES) and not remainder for name, _, remainder in calls)
            value = get_text(tokens[2:])
            return f"{ACCUMULATOR_NAME} += {value if is_scalar else f'{SUM_FUNCTION_NAME}({value})'}"
        index, (statement, truncation) = _find_tilde(tokens), _split_truncation(tokens)
        name, arguments, remainder = _split_call(statement[index + 1 :])
        is_discrete = f"{name}_lpmf" in function_names or (
            name.startswith(_DISCRETE_PREFIXES) and f"{name}_lpdf" not in function_names
        )
        bounds = [get_text(bound) for bound in split_tokens(truncation[2:-1], ",")] or ["", ""]
        if not name or remainder or len(bounds) != 2 or (truncation and is_discrete):
            raise self.snippet.build_error(
                tokens[index].offset, "Write y ~ distribution(...), with T[lower, upper] only for a real y."
            )

        def format_call(suffix: str, variate: str) -> str:
            return f"{name}_{suffix}({variate}{' | ' if arguments else ''}{get_text(arguments)})"

        variate, (lower, upper) = get_text(tokens[:index]), bounds
        value = format_call("lpmf" if is_discrete else "lpdf", variate)
        if lower and upper:
            value += f" - log_diff_exp({format_call('lcdf', upper)}, {format_call('lcdf', lower)})"
        elif lower or upper:
            value += f" - {format_call('lccdf', lower) if lower else format_call('lcdf', upper)}"
        conditions = [
            f"({variate}) {operator} ({bound})" for operator, bound in zip("<>", bounds, strict=True) if bound
        ]
        if conditions:
            value = f"{' || '.join(conditions)} ? negative_infinity() : {value}"
        return f"{ACCUMULATOR_NAME} += {value}"


def parse_statements(snippet: Snippet) -> list[Statement]:
    """Return the top-level statements of `snippet`."""
    return [Statement(snippet, tokens) for tokens in split_statements(snippet)]


def find_variable_names(tokens: Tokens) -> Iterator[Token]:
    """Yield the names in `tokens` that are neither keywords nor called."""
    for token, following in itertools.zip_longest(tokens, tokens[1:]):
        if token.kind == "name" and token.text not in _KEYWORDS and not (following and following.text == "("):
            yield token


def _is_increment(tokens: Tokens) -> bool:
    return len(tokens) > 2 and tokens[0].text in _ACCUMULATORS and tokens[1].text == "+="


def _find_tilde(tokens: Tokens) -> int:
    """Return the index of the `~` of the sampling statement `tokens`, or 0 for another statement."""
    return next(find_top_level_indices(tokens, "~"), 0)


def _split_call(tokens: Tokens) -> tuple[str, Tokens, Tokens]:
    """Return the name and the arguments of the call that starts `tokens`, and the remainder. No call has no name."""
    if len(tokens) < 3 or tokens[0].kind != "name" or tokens[1].text != "(":
        return "", (), tokens
    closing_index = find_closing_index(tokens, 1)
    return tokens[0].text, tokens[2:closing_index], tokens[closing_index + 1 :]


def _split_truncation(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """Split the simple statement `tokens` before the `T[...]` that ends a sampling statement, if there is one."""
    tilde_index = _find_tilde(tokens)
    index = next((index for index in find_top_level_indices(tokens, "T") if 0 < tilde_index < index), len(tokens))
    return tokens[:index], tokens[index:]
