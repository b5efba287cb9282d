"""The signatures of the user's Stan functions, and the code that passes IR values to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from frmstan.engines.expression import Argument
from frmstan.user_code.stanvars import StanVars
from frmstan.user_code.tokens import Snippet, Tokens, find_closing_index, find_top_level_indices, split_tokens

SCALAR_TYPES = ("real", "int")
# For each type of sequence: its literal with one element, and its conversion from a vector or an integer array.
_SEQUENCE_TEMPLATES = {
    "vector": ("[{}]'", "{}"),
    "row_vector": ("[{}]", "to_row_vector({})"),
    "array[] real": ("{{{{{}}}}}", "to_array_1d({})"),
    "array[] int": ("{{{{{}}}}}", "{}"),
}
SEQUENCE_TYPES = tuple(_SEQUENCE_TEMPLATES)
_DISTRIBUTION_SUFFIXES = ("_lpdf", "_lpmf", "_lcdf", "_lccdf", "_cdf")


@dataclass(frozen=True)
class FormalArgument:
    """A declared argument of a function. `stan_type` is unsized, such as "array[] int"."""

    stan_type: str
    is_data: bool

    @property
    def is_integer(self) -> bool:
        return self.stan_type.split()[-1] == "int"

    @property
    def is_sequence(self) -> bool:
        return self.stan_type in SEQUENCE_TYPES

    @property
    def argument(self) -> Argument:
        return Argument(self.is_integer, self.is_data)

    def format_element(self, index: int) -> str:
        """Return the template that passes the scalar at `index` of a call, as a sequence of length 1 if necessary."""
        placeholder = f"{{{index}}}"
        return _SEQUENCE_TEMPLATES[self.stan_type][0].format(placeholder) if self.is_sequence else placeholder

    def format_entire(self, index: int, has_integers: bool) -> str:
        """Return the template that passes the entire scalar or sequence at `index` of a call, which `has_integers`."""
        placeholder = f"to_vector({{{index}}})" if has_integers and self.stan_type == "vector" else f"{{{index}}}"
        return _SEQUENCE_TEMPLATES[self.stan_type][1].format(placeholder) if self.is_sequence else placeholder


@dataclass(frozen=True)
class Signature:
    """The declaration of the function `name`, which the user wrote as `text`."""

    name: str
    return_type: str
    arguments: tuple[FormalArgument, ...]
    text: str

    @property
    def has_sequences(self) -> bool:
        return any(formal.is_sequence for formal in self.arguments)

    @property
    def integer_count(self) -> int:
        return sum(formal.is_integer for formal in self.arguments)


def find_signatures(stanvars: StanVars, name: str) -> list[Signature]:
    """Return the signature of each overload of the function `name` in `stanvars`."""
    snippets = (item.snippet for item in stanvars.select_block("functions"))
    return [signature for snippet in snippets for signature in _parse_signatures(snippet) if signature.name == name]


def format_call(name: str, arguments: Sequence[str]) -> str:
    """Return the Stan call of the function `name` with `arguments`."""
    if name.endswith(_DISTRIBUTION_SUFFIXES) and len(arguments) > 1:
        return f"{name}({arguments[0]} | {', '.join(arguments[1:])})"
    return f"{name}({', '.join(arguments)})"


def _parse_signatures(snippet: Snippet) -> Iterator[Signature]:
    """Yield the signature of each function that `snippet` defines."""
    tokens, start = snippet.tokens, 0
    for index in find_top_level_indices(tokens, "{", ";"):
        header, start = tokens[start:index], find_closing_index(tokens, index) + 1
        opening_index = max(find_top_level_indices(header, "("), default=0)
        if tokens[index].text == "{" and opening_index > 1:
            declarations = filter(None, split_tokens(header[opening_index + 1 : -1], ","))
            yield Signature(
                header[opening_index - 1].text,
                _format_type(header[: opening_index - 1]),
                tuple(FormalArgument(_format_type(part[:-1]), part[0].text == "data") for part in declarations),
                " ".join(snippet.get_text(header).split()),
            )


def _format_type(tokens: Tokens) -> str:
    """Return the type that `tokens` spell, without a `data` qualifier."""
    return "".join(token.text for token in tokens if token.text != "data").replace("]", "] ") or "void"
