"""The syntax of tidybayes's variable specifications, such as `r_g[g, term] | term`."""

import re
from dataclasses import dataclass

from frmstan.errors import FrmstanError

WIDE_INDEX = ".."
_SPEC_PATTERN = re.compile(
    r"\s*(?P<names>.+?)\s*(?:\[(?P<indices>(?:`[^`]*`|[^\[\]`])*)\]\s*(?:\|(?P<wide>(?:`[^`]*`|[^\[\]`])*))?)?\s*",
    re.DOTALL,
)
_LIST_ITEM_PATTERN = re.compile(r"(?:^|,)((?:`[^`]*`|[^,])*)")


@dataclass(frozen=True)
class DrawSpec:
    """The parsed form of `text`: variable `names`, and a name for each of their indices, or "" for an omitted one.

    The indices at `wide_positions` become columns. `has_prefix` is whether those columns start with the variable.
    """

    text: str
    names: tuple[str, ...]
    index_names: tuple[str, ...] = ()
    wide_positions: tuple[int, ...] = ()
    has_prefix: bool = True


def parse_draw_spec(text: object) -> DrawSpec:
    """Parse the specification `text`. A name with only numbers as indices, such as `b[1]`, is one element."""
    if not isinstance(text, str) or not text.strip() or not (match := _SPEC_PATTERN.fullmatch(text)):
        raise FrmstanError(f'Each specification must be a string such as "b_x" or "r_g[g, term]", not {text!r}.')
    is_list = match["names"].startswith("c(") and match["names"].endswith(")")
    names = _split_names(match["names"][2:-1]) if is_list else (_unquote_name(match["names"]),)
    if match["indices"] is None:
        return DrawSpec(text, names)
    index_names = _split_names(match["indices"])
    if match["wide"] is None and all(map(str.isdecimal, index_names)):
        return DrawSpec(text, tuple(f"{name}[{','.join(index_names)}]" for name in names))
    column_names = [name for name in index_names if name not in ("", WIDE_INDEX)]
    if "." in column_names or len(set(column_names)) < len(column_names):
        raise FrmstanError(f"Each index in '{text}' needs its own name, or '..', or no name.")
    if match["wide"] is None:
        return DrawSpec(text, names, index_names, tuple(i for i, name in enumerate(index_names) if name == WIDE_INDEX))
    wide_name = _unquote_name(match["wide"])
    if wide_name not in column_names or WIDE_INDEX in index_names:
        raise FrmstanError(f"In '{text}', '|' must be followed by the name of one index, and cannot be used with '..'.")
    return DrawSpec(text, names, index_names, (index_names.index(wide_name),), has_prefix=False)


def _split_names(text: str) -> tuple[str, ...]:
    """Split `text` at the commas outside backticks."""
    return tuple(map(_unquote_name, _LIST_ITEM_PATTERN.findall(f" {text}")))


def _unquote_name(text: str) -> str:
    """Return `text` without surrounding whitespace and backticks."""
    return text.strip().removeprefix("`").removesuffix("`")
