"""Draws in long format, with a column for each index: `spread_draws`, `gather_draws` and labeled group effects.

All joins and pivots are done on tables with one row per element, so only the result has one row per draw.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import pandas as pd

from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.ir.expr import Array
from frmstan.ir.model import Variable
from frmstan.posterior.coefficients import get_group_levels, parse_effect_label, select_level_draws
from frmstan.posterior.draw_specs import DrawSpec, parse_draw_spec
from frmstan.prediction.arguments import select_draws
from frmstan.stats.chunking import iterate_chunk_slices
from frmstan.validation import validate_boolean

_DRAW_INDEX_NAMES = (".chain", ".iteration", ".draw")


class TidyOptions(TypedDict, total=False):
    """The keyword arguments of `spread_draws` and `gather_draws`."""

    regex: bool
    ndraws: int | None
    draw_ids: Any


class _Element(NamedTuple):
    """The scalar at `indices` of the variable `name`, which is the column `column_index` of the draws."""

    name: str
    indices: tuple[int | str, ...]
    column_index: int


class _ElementSelector:
    """Finds the elements of `draws` that specifications name. With `regex`, the names are regular expressions."""

    def __init__(self, draws: Draws, regex: bool) -> None:
        self._draws, self._regex = draws, validate_boolean("regex", regex)

    def select_elements(self, spec: DrawSpec) -> pd.DataFrame:
        """Return the column indices that `spec` selects, with its named indices, ".variable" and ".value"."""
        if reserved_names := {*_DRAW_INDEX_NAMES, ".variable", ".value"} & set(spec.index_names):
            raise FrmstanError(f"An index cannot be named {format_names(sorted(reserved_names))}. Use another name.")
        elements = list(dict.fromkeys(element for name in spec.names for element in self._find_elements(name, spec)))
        if not spec.has_prefix and len({element.name for element in elements}) > 1:
            raise FrmstanError(f"In '{spec.text}', '|' applies to several variables. Write '..' for that index.")
        key_positions = [i for i, name in enumerate(spec.index_names) if name and i not in spec.wide_positions]
        columns: dict[str, Any] = {
            spec.index_names[i]: [element.indices[i] for element in elements] for i in key_positions
        }
        columns[".variable"] = [
            ".".join([element.name] * spec.has_prefix + [str(element.indices[i]) for i in spec.wide_positions])
            for element in elements
        ]
        table = pd.DataFrame(columns, dtype=object)
        if table.duplicated().any():
            raise FrmstanError(f"An omitted index of '{spec.text}' has several values. Give each index a name.")
        return table.assign(**{".value": [element.column_index for element in elements]})

    def _find_elements(self, name: str, spec: DrawSpec) -> list[_Element]:
        """Return the elements that `name` matches, with as many indices as `spec` has."""
        columns, index_count = self._draws.columns, len(spec.index_names)
        try:
            is_match = re.compile(name if self._regex else re.escape(name)).fullmatch
        except re.error as error:
            raise FrmstanError(f"'{name}' is not a valid regular expression: {error}.") from None
        if not index_count and (indices := [i for i, label in enumerate(columns.labels) if is_match(label)]):
            return [_Element(columns.labels[index], (), index) for index in indices]
        matches = [element for key, elements in self._elements_by_name.items() if is_match(key) for element in elements]
        if elements := [element for element in matches if len(element.indices) == index_count]:
            return elements
        if matches:
            count = len(matches[0].indices)
            example = matches[0].name + (f"[{', '.join(f'i{k + 1}' for k in range(count))}]" if count else "")
            raise FrmstanError(f"'{spec.text}' has the wrong number of indices. Write it as '{example}'.")
        hint = "" if self._regex or not re.search(r"[*+?|]", name) else " For a regular expression, pass regex=True."
        raise FrmstanError(f"No variable matches '{name}'. {format_suggestion(name, self._elements_by_name)}{hint}")

    @cached_property
    def _elements_by_name(self) -> dict[str, list[_Element]]:
        elements_by_name: dict[str, list[_Element]] = {}
        parsed_labels = (parsed for variable in self._draws.columns.values for parsed in self._parse_labels(variable))
        for column_index, (name, indices) in enumerate(parsed_labels):
            elements_by_name.setdefault(name, []).append(_Element(name, indices, column_index))
        return elements_by_name

    def _parse_labels(self, variable: Variable) -> Iterator[tuple[str, tuple[int | str, ...]]]:
        """Yield the name and the indices of each element of `variable`."""
        if variable.class_ == "r" and variable.group:  # labels have dots for spaces, so levels come from the model
            levels = _get_typed_levels(self._draws, variable.group)
            for label in variable.labels[:: len(levels)]:
                qualifier, _, coefficient = parse_effect_label(label, variable.group)
                yield from ((f"r_{variable.group}{qualifier}", (level, coefficient)) for level in levels)
            return
        for label in variable.labels:
            if not (match := re.fullmatch(r"(.+?)\[(.*)\]", label, re.DOTALL)):
                yield label, ()
                continue
            # Only the first index can be a level, which may contain commas. A level of me() is the only index.
            max_splits = {"Xme": 0, "b": 1, "sbhaz": 1}.get(variable.class_, -1)
            texts = match[2].rsplit(",", max_splits)
            yield match[1], tuple(int(text) if re.fullmatch(r"0|[1-9][0-9]*", text) else text for text in texts)


def spread_draws(draws: Draws, specs: Sequence[object], options: TidyOptions) -> pd.DataFrame:
    """Return `draws` with a column for each variable in `specs`, which are joined on their common indices."""
    wide_tables, index_names, variable_names = [], [], []
    for table in _select_tables(draws, specs, options):
        keys, names = list(table.columns[:-2]), list(table[".variable"].unique())
        row_codes = table.groupby(keys, sort=False).ngroup().to_numpy() if keys else np.zeros(len(table), dtype=int)
        column_indices = np.full((row_codes.max() + 1, len(names)), -1)
        column_indices[row_codes, table[".variable"].factorize()[0]] = table[".value"]
        key_table = table[keys].take(np.unique(row_codes, return_index=True)[1]).reset_index(drop=True)
        wide_tables.append(pd.concat([key_table, pd.DataFrame(column_indices, columns=pd.Index(names))], axis=1))
        index_names += [key for key in keys if key not in index_names]
        variable_names += names
    all_names = pd.Index([*index_names, *_DRAW_INDEX_NAMES, *variable_names])
    if all_names.has_duplicates:
        raise FrmstanError(
            f"The result would have several columns named {format_names(all_names[all_names.duplicated()])}. Select "
            "each variable once, rename the index, or write '..' for an index instead of '|'."
        )
    joined = reduce(_join_tables, wide_tables)
    labels = _convert_labels(joined[index_names])
    order = labels.sort_values(index_names, kind="stable").index.to_numpy()
    draw_ids = _select_draw_ids(draws, options)
    values = _take_values(draws, joined[variable_names].to_numpy()[order].T.ravel(), draw_ids)
    columns = dict(zip(variable_names, values.reshape(len(variable_names), -1), strict=True))
    return _build_long_table(draws, labels.take(order), draw_ids, columns)


def gather_draws(draws: Draws, specs: Sequence[object], options: TidyOptions) -> pd.DataFrame:
    """Return `draws` of the variables in `specs`, with their names in ".variable" and their values in ".value"."""
    table = pd.concat(_select_tables(draws, specs, options), ignore_index=True)
    labels = _convert_labels(table.drop(columns=".value"))
    index_names = list(labels.columns.drop(".variable"))
    order = labels.sort_values([".variable", *index_names], kind="stable").index.to_numpy()
    draw_ids, variables = _select_draw_ids(draws, options), labels[".variable"].array.take(order)
    values = _take_values(draws, table[".value"].to_numpy()[order], draw_ids)
    columns = {".variable": variables.repeat(len(draw_ids)), ".value": values.ravel()}
    return _build_long_table(draws, labels[index_names].take(order), draw_ids, columns)


def gather_level_draws(
    draws: Draws, include_population: bool, pars: NameSelection, groups: NameSelection
) -> pd.DataFrame:
    """Return the draws of `select_level_draws` for `include_population`, `pars` and `groups`, in long format."""
    draws_by_group = select_level_draws(draws, include_population, pars, groups)
    levels = {group: get_group_levels(draws.model.ir, group) for group in draws_by_group}
    rows = [(group, level, name) for group in levels for name in draws_by_group[group] for level in levels[group]]
    values, offset = np.empty((len(rows), draws.ndraws)), 0
    for group, draws_by_name in draws_by_group.items():
        for matrix in draws_by_name.values():
            values[offset : (offset := offset + len(levels[group]))] = matrix.T
    labels = _convert_labels(pd.DataFrame(rows, columns=pd.Index(["group", "level", "term"]), dtype=object))
    return _build_long_table(draws, labels, np.arange(draws.ndraws), {".value": values.ravel()})


def _select_tables(draws: Draws, specs: Sequence[object], options: TidyOptions) -> list[pd.DataFrame]:
    """Return the table of `_ElementSelector.select_elements` in `draws` for each of `specs`."""
    if not specs:
        raise FrmstanError('Pass at least one specification, such as "b_Intercept" or "r_g[g, term]".')
    selector = _ElementSelector(draws, options.get("regex", False))
    return [selector.select_elements(parse_draw_spec(spec)) for spec in specs]


def _get_typed_levels(draws: Draws, group: str) -> list[int | str]:
    """Return the levels of `group`, as integers if its column in the data of `draws` has integers."""
    levels, data = list(get_group_levels(draws.model.ir, group)), draws.model.frame.data
    return list(map(int, levels)) if group in data and data[group].dtype.kind in "iu" else levels


def _join_tables(left: pd.DataFrame, right: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `left` and `right` that agree in their common columns, or all pairs if they have none."""
    common_names = [name for name in left.columns if name in right]
    joined = left.merge(right, on=common_names) if common_names else left.merge(right, how="cross")
    if not len(joined):
        raise FrmstanError(
            f"The specifications have no common values of {format_names(common_names)}. Give different indices "
            "different names."
        )
    return joined


def _convert_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Convert each column of `table` to integers, or else to categories in their order of appearance."""
    columns: dict[Any, Any] = {}
    for name, column in table.items():
        if all(isinstance(value, int) for value in column.dropna()):
            columns[name] = column.astype("Int64" if column.hasnans else "int64")
        else:
            codes, categories = column.dropna().astype(str).reindex(column.index).factorize()
            columns[name] = pd.Categorical.from_codes(codes, cast("pd.Index[str]", categories))
    return pd.DataFrame(columns, table.index)


def _select_draw_ids(draws: Draws, options: TidyOptions) -> Array:
    """Return the indices in `draws` that "ndraws" or "draw_ids" in `options` selects."""
    return np.arange(draws.ndraws)[select_draws(draws.ndraws, options.get("ndraws"), options.get("draw_ids"))]


def _take_values(draws: Draws, column_indices: Array, draw_ids: Array) -> Array:
    """Return a row with the draws `draw_ids` for each of `column_indices` in `draws`. The index -1 gives NaN."""
    values = np.empty((len(column_indices), len(draw_ids)))
    selection = slice(None) if np.array_equal(draw_ids, np.arange(draws.ndraws)) else draw_ids
    for chunk in iterate_chunk_slices(len(values), draws.ndraws):
        values[chunk] = draws.columns.take(np.maximum(column_indices[chunk], 0)).T[:, selection]
    values[column_indices < 0] = np.nan
    return values


def _build_long_table(draws: Draws, labels: pd.DataFrame, draw_ids: Array, values: Mapping[str, Any]) -> pd.DataFrame:
    """Return each row of `labels` repeated for the draws `draw_ids` of `draws`, with the columns `values`."""
    columns: dict[Any, Any] = {name: column.array.repeat(len(draw_ids)) for name, column in labels.items()}
    draw_indices = (*np.divmod(draw_ids, draws.ndraws // draws.nchains), draw_ids)
    for name, indices in zip(_DRAW_INDEX_NAMES, draw_indices, strict=True):
        columns[name] = np.tile(indices.astype(np.int32), len(labels))
    return pd.DataFrame(columns | dict(values), copy=False)
