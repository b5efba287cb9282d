"""The mapping between brms-style variable labels and the labeled arrays of an ArviZ tree, in both directions."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np

from frmstan.ir.expr import Array
from frmstan.ir.model import ModelIR, Variable
from frmstan.posterior import coefficients

SAMPLE_DIMS = ("chain", "draw")
RESERVED_NAMES = (*SAMPLE_DIMS, "sample")
METADATA_GROUP = "frmstan"
# ArviZ's name and dtype for each of Stan's sampler statistics.
SAMPLER_STATS: dict[str, tuple[str, type]] = {
    "lp__": ("lp", float),
    "accept_stat__": ("acceptance_rate", float),
    "stepsize__": ("step_size", float),
    "treedepth__": ("tree_depth", int),
    "n_leapfrog__": ("n_steps", int),
    "divergent__": ("diverging", bool),
    "energy__": ("energy", float),
}


class Dimension(NamedTuple):
    """A named axis of an array, with its coordinate labels."""

    name: str
    coords: Sequence[Any]


class ArrayLayout(NamedTuple):
    """One array of a tree. `labels` names its elements in C order over `dimensions`."""

    name: str
    labels: Sequence[str]
    dimensions: Sequence[Dimension] = ()


def escape_name(name: str) -> str:
    """Replace "/" in `name`, which a tree reads as a path separator, by brms's "D"."""
    return name.replace("/", "D")


def iterate_unused_names(name: str, used_names: Collection[str]) -> Iterator[str]:
    """Yield `name` with 0, 1, ... trailing underscores, skipping `used_names` and ArviZ's reserved names."""
    candidates = (escape_name(name) + "_" * suffix_length for suffix_length in count())
    return (candidate for candidate in candidates if candidate not in used_names and candidate not in RESERVED_NAMES)


def build_layouts(ir: ModelIR, variables: Collection[Variable]) -> list[ArrayLayout]:
    """Return the arrays that hold `variables`. Group effects have a level and a coefficient dimension."""
    labels = (label for variable in variables if variable.class_ != "r" for label in variable.labels)
    layouts = list(_build_indexed_layouts(labels))
    effects = [variable for variable in variables if variable.class_ == "r"]
    for group in dict.fromkeys(variable.group for variable in effects):
        group_labels = [label for variable in effects if variable.group == group for label in variable.labels]
        layouts += _build_effect_layouts(group_labels, Dimension(group, list(coefficients.get_group_levels(ir, group))))
    return _resolve_names(layouts)


def build_label_layouts(labels: Iterable[str]) -> list[ArrayLayout]:
    """Return the arrays that hold `labels`, with one array for all elements `x[...]` of a name."""
    return _resolve_names(list(_build_indexed_layouts(labels)))


def _build_effect_layouts(labels: Sequence[str], levels: Dimension) -> Iterator[ArrayLayout]:
    """Yield an array of `levels` by coefficients for each name, such as `r_g__sigma`, in the effects' `labels`."""
    prefix = f"r_{levels.name}"
    columns_by_name: dict[str, list[Array]] = {}
    for column in np.array(labels, dtype=object).reshape(-1, len(levels.coords)):
        columns_by_name.setdefault(prefix + column[0].removeprefix(prefix).partition("[")[0], []).append(column)
    for name, columns in columns_by_name.items():
        coefficient_names = [column[0].rpartition(",")[2].removesuffix("]") for column in columns]
        dimension = Dimension(f"{name.removeprefix('r_')}__coef", coefficient_names)
        yield ArrayLayout(name, np.column_stack(columns).ravel().tolist(), (levels, dimension))


def _build_indexed_layouts(labels: Iterable[str]) -> Iterator[ArrayLayout]:
    """Yield one array for the `labels` that share a name, or separate scalars if one of them has no subscript."""
    labels_by_name: dict[str, list[str]] = {}
    for label in labels:
        labels_by_name.setdefault(label.partition("[")[0], []).append(label)
    for name, elements in labels_by_name.items():
        if name in elements:
            yield from (ArrayLayout(label, [label]) for label in elements)
        else:
            yield _build_grid_layout(name, elements)


def _build_grid_layout(name: str, labels: list[str]) -> ArrayLayout:
    """Give each index of `labels` a dimension if they fill a grid, and otherwise use a single dimension."""
    subscripts = [label[len(name) + 1 : -1] for label in labels]
    label_by_index = {tuple(subscript.split(",")): label for subscript, label in zip(subscripts, labels, strict=True)}
    coords = [list(dict.fromkeys(indices)) for indices in zip(*label_by_index, strict=False)]
    if np.prod(list(map(len, coords))) == len(labels) and all(index in label_by_index for index in product(*coords)):
        labels = [label_by_index[index] for index in product(*coords)]
    else:
        coords = [subscripts]
    dimensions = [Dimension(f"{name}_dim_{axis}", _parse_indices(indices)) for axis, indices in enumerate(coords)]
    return ArrayLayout(name, labels, dimensions)


def _parse_indices(indices: list[str]) -> Sequence[Any]:
    """Return `indices` as integers if they count up from 1, and otherwise unchanged."""
    integers = range(1, len(indices) + 1)
    return integers if indices == list(map(str, integers)) else indices


def _resolve_names(layouts: Sequence[ArrayLayout]) -> list[ArrayLayout]:
    """Rename each dimension in `layouts` that has the name of an array, or of a dimension with other coordinates."""
    array_names = {escape_name(layout.name) for layout in layouts}
    coords_by_name: dict[str, Sequence[Any]] = {}

    def resolve_dimension(dimension: Dimension) -> Dimension:
        names, coords = iterate_unused_names(dimension.name, array_names), dimension.coords
        return Dimension(next(name for name in names if coords_by_name.setdefault(name, coords) == coords), coords)

    return [
        ArrayLayout(escape_name(layout.name), layout.labels, list(map(resolve_dimension, layout.dimensions)))
        for layout in layouts
    ]
