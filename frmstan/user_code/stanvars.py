"""`stanvar`, and the collection of its results that a model takes as `stanvars`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.ir.expr import Array
from frmstan.user_code.syntax import Declaration, find_function_names, parse_declarations, split_statements
from frmstan.user_code.tokens import Snippet

BLOCKS = ("functions", "data", "tdata", "parameters", "tparameters", "model", "likelihood", "genquant")
_POSITIONS = ("start", "end")
_MAX_STAN_INTEGER = 2**31 - 1


@dataclass(frozen=True, eq=False)
class StanVar:
    """Stan code for one `block`. In the data block, it declares the variable `name`, which holds `value`."""

    snippet: Snippet
    block: str
    position: str
    name: str = ""
    value: Array | None = None

    def parse_declarations(self) -> list[Declaration]:
        """Return the top-level declarations of the code."""
        statements = split_statements(self.snippet)
        return [declaration for tokens in statements for declaration in parse_declarations(self.snippet, tokens)]


@dataclass(frozen=True, eq=False)
class StanVars:
    """An ordered collection of `StanVar` items. `+` concatenates collections."""

    items: tuple[StanVar, ...] = ()

    def __post_init__(self) -> None:
        names = [item.name for item in self.select_block("data")]
        if duplicates := {name for name in names if names.count(name) > 1}:
            raise FrmstanError(f"There are two stanvars called {format_names(sorted(duplicates))}. Remove one.")

    def __add__(self, other: object) -> StanVars:
        return StanVars(self.items + as_stanvars(other).items)

    def __radd__(self, other: object) -> StanVars:
        return self if isinstance(other, int) and other == 0 else as_stanvars(other) + self  # sum() starts from 0

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        return "\n".join(f"// {item.block}\n{item.snippet.text}" for item in self.items) or "no stanvars"

    def select_block(self, block: str, positions: Sequence[str] = _POSITIONS) -> Iterator[StanVar]:
        """Yield the items of `block` that are at one of `positions`, in program order."""
        return (
            item for position in positions for item in self.items if (item.block, item.position) == (block, position)
        )

    @property
    def functions_source(self) -> str:
        """The code for the functions block."""
        return "\n".join(item.snippet.text for item in self.select_block("functions"))

    @property
    def function_names(self) -> tuple[str, ...]:
        """The names of the functions that `functions_source` defines."""
        return tuple(name for item in self.select_block("functions") for name in find_function_names(item.snippet))

    def to_records(self) -> list[dict[str, Any]]:
        """Return the arguments of `stanvar` for each item, which `as_stanvars` accepts. Saved fits store them."""
        return [
            {
                "x": item.value,
                "name": item.name or None,
                "scode": item.snippet.text,
                "block": item.block,
                "position": item.position,
            }
            for item in self.items
        ]


def stanvar(
    x: object = None,
    name: str | None = None,
    scode: str | None = None,
    block: str = "data",
    position: str = "start",
    pll_args: str | None = None,
) -> StanVars:
    """Add data or Stan code to a model, as in brms. Join the results with `+`, and pass them as `stanvars`.

    - `x`, `name`: a number or an array for the data block, and its name in Stan.
    - `scode`: Stan code. For data it is the declaration, which by default follows from the shape and dtype of `x`.
    - `block`: "data", "tdata" (transformed data), "parameters", "tparameters" (transformed parameters), "model",
      "likelihood", "genquant" (generated quantities) or "functions".
    - `position`: "start" or "end" of the block.
    - `pll_args`: the variables that brms passes to a threaded likelihood. frmstan infers them, so it has no effect.
    """
    for argument, choice, choices in (("block", block, BLOCKS), ("position", position, _POSITIONS)):
        if not isinstance(choice, str) or choice not in choices:
            raise FrmstanError(
                f"{argument} of stanvar() cannot be {choice!r}. {format_suggestion(str(choice), choices)}"
            )
    for argument, text in (("name", name), ("scode", scode), ("pll_args", pll_args)):
        if not isinstance(text, str | None):
            raise FrmstanError(f"{argument} of stanvar() must be a string, not {text!r}.")
    if block == "data":
        return StanVars((_build_data_item(x, name, scode, position),))
    if scode is None or x is not None:
        raise FrmstanError(
            f'stanvar(block="{block}") takes Stan code as scode, and no x. Pass x in a separate stanvar.'
        )
    snippet = Snippet.from_text(scode, f"the stanvar {f"'{name}' " if name else ''}for the {block} block")
    return StanVars((StanVar(snippet, block, position, name or ""),))


def as_stanvars(stanvars: object) -> StanVars:
    """Convert `stanvars`, which is None, `StanVars`, a dict of arguments of `stanvar`, or a list of these."""
    if stanvars is None:
        return StanVars()
    if isinstance(stanvars, StanVars):
        return stanvars
    if isinstance(stanvars, list | tuple):
        return sum(stanvars, StanVars())
    if isinstance(stanvars, Mapping) and stanvars.keys() <= {"x", "name", "scode", "block", "position"}:
        return stanvar(**stanvars)
    raise FrmstanError(
        f"stanvars cannot be this {type(stanvars).__name__}. Pass a result of stanvar(), a dict of its "
        "arguments (x, name, scode, block, position), or a sum or list of those."
    )


def _build_data_item(x: object, name: str | None, scode: str | None, position: str) -> StanVar:
    """Return the data item for the arguments of `stanvar`. One of `name` and `scode` is inferred if it is None."""
    if x is None or not (name or scode):
        raise FrmstanError(
            "A stanvar for the data block requires x and name, as in stanvar(2.5, 'scale'). For other code, set block."
        )
    if position != "start":
        raise FrmstanError('position="end" has no meaning in the data block. Remove it.')
    if name and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise FrmstanError(f"{name!r} is not a Stan name. Use a letter, followed by letters, digits and underscores.")
    value = _convert_value(x)
    origin = f"the stanvar '{name}'" if name else "the stanvar for the data block"
    snippet = Snippet.from_text(scode or f"{_infer_type(value)} {name};", origin)
    statements = list(split_statements(snippet))
    declarations = parse_declarations(snippet, statements[0]) if len(statements) == 1 else []
    if len(declarations) != 1 or declarations[0].value or name not in (None, declarations[0].name.text):
        raise snippet.build_error(0, f"scode must declare only the variable {name or 'for x'}, with no value.")
    if declarations[0].base_type == "int" and not np.all((value == np.rint(value)) & (abs(value) <= _MAX_STAN_INTEGER)):
        raise snippet.build_error(0, f"x must contain integers of at most {_MAX_STAN_INTEGER}. Declare it as real.")
    value = value.astype(int if declarations[0].base_type == "int" else float)
    value.flags.writeable = False
    return StanVar(snippet, "data", position, declarations[0].name.text, value)


def _convert_value(x: object) -> Array:
    """Return `x` as an array of integers or floats with no missing value."""
    try:
        value = np.asarray(x)
    except ValueError:  # a ragged list
        value = np.asarray(None)
    if value.dtype.kind not in "biuf":
        raise FrmstanError(f"x of stanvar() must be a number or a rectangular array of numbers, not {x!r:.60}.")
    if np.isnan(value).any():
        raise FrmstanError("x of stanvar() has missing values, which Stan does not allow. Remove or replace them.")
    return value.astype(float) if value.dtype.kind == "f" else value.astype(np.result_type(value, np.int64))


def _infer_type(value: Array) -> str:
    """Return the Stan type for `value`. As in brms, a two-dimensional array is a matrix."""
    sizes, element_type = ", ".join(map(str, value.shape)), "int" if value.dtype.kind == "i" else "real"
    if not value.ndim:
        return element_type
    if value.ndim == 2:
        return f"matrix[{sizes}]"
    return f"vector[{sizes}]" if (value.ndim, element_type) == (1, "real") else f"array[{sizes}] {element_type}"
