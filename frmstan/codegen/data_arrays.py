"""Merges the data symbols that are entries of one array into a single Stan variable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Data, Expr, Shape
from frmstan.ir.traversal import find_nodes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DataArray(Data):
    """A Stan array with the dimensions `array_shape`, whose entries are real and have the dimensions `shape`."""

    array_shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ArrayEntry(Expr):
    """The entry at the zero-based `index` of the `DataArray` in `args`."""

    index: tuple[int, ...]
    args: tuple[DataArray, ...] = ()
    shape: Shape = ()


def merge_array_entries(roots: Sequence[Expr]) -> dict[Expr, Expr]:
    """Map each symbol in `roots` that has an `array_index` to an entry of a new array. Unused entries are zero."""
    groups: dict[object, list[dict[tuple[int, ...], Data]]] = {}
    for symbol in (symbol for symbol in find_nodes(Data, *roots) if symbol.array_index):
        arrays = groups.setdefault((symbol.name, symbol.section, symbol.shape, len(symbol.array_index)), [])
        if all(symbol.array_index in entries for entries in arrays):
            arrays.append({})
        next(entries for entries in arrays if symbol.array_index not in entries)[symbol.array_index] = symbol
    replacements: dict[Expr, Expr] = {}
    for entries in (entries for arrays in groups.values() for entries in arrays):
        first, array_shape = entries[min(entries)], tuple(max(axis) + 1 for axis in zip(*entries, strict=True))
        values = np.zeros((*array_shape, *first.value.shape))
        array = DataArray(
            first.name, values, shape=first.shape, comment=first.comment, section=first.section, array_shape=array_shape
        )
        for index, symbol in entries.items():
            values[index] = symbol.value
            replacements[symbol] = ArrayEntry(index, (array,), symbol.shape)
    return replacements
