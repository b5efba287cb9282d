"""A view of draws as one table with a labeled column for each scalar. Only the selected columns are copied."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.ir.expr import Array, Symbol
from frmstan.ir.model import Variable
from frmstan.stats.chunking import iterate_chunk_slices
from frmstan.validation import validate_boolean

type NameSelection = str | Iterable[str] | None


def make_extra_variable(class_: str, labels: Sequence[str], group: str = "") -> Variable:
    """Create a variable of `class_` for column `labels` that no expression of the model refers to, such as `lp__`."""
    return Variable(class_, Symbol(class_, shape=(len(labels),)), tuple(labels), group)


def to_name_list(names: str | Iterable[str], argument: str) -> list[str]:
    """Convert `names` to a non-empty list of strings. `argument` is the parameter's name in the error message."""
    name_list = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not name_list or not all(isinstance(name, str) for name in name_list):
        raise FrmstanError(f"{argument} must be a string or a list of strings, not {names!r}.")
    return name_list


class DrawColumns:
    """The scalar columns of `values`, in sequence. The elements of each variable are in column-major order."""

    def __init__(self, values: Mapping[Variable, Array], nchains: int) -> None:
        self.values, self.nchains = values, nchains
        self.labels = [label for variable in values for label in variable.labels]
        self._arrays = list(values.values())
        self._offsets = np.cumsum([0, *(len(variable.labels) for variable in values)])

    @cached_property
    def index_by_label(self) -> dict[str, int]:
        return dict(zip(self.labels, range(len(self.labels)), strict=True))

    def get_variable_indices(self, variables: Iterable[Variable]) -> Array:
        """Return the indices of the columns of `variables`."""
        offset_by_variable = dict(zip(self.values, self._offsets, strict=False))
        index_ranges = (offset_by_variable[variable] + np.arange(len(variable.labels)) for variable in variables)
        return np.concatenate([np.arange(0), *index_ranges])

    def find_indices(self, variable: NameSelection, regex: bool = False) -> Array:
        """Return the indices of the columns that `variable` names, in the requested order, or all indices for None.

        A name such as `r_g` selects every `r_g[...]`. If `regex` is true, the names are regular expressions.
        """
        if variable is None:
            return np.arange(len(self.labels))
        search = self._find_by_pattern if validate_boolean("regex", regex) else self._find_by_name
        indices_by_name = {name: search(name) for name in to_name_list(variable, "variable")}
        if unknown_names := [name for name, indices in indices_by_name.items() if not indices]:
            base_names = dict.fromkeys(label.partition("[")[0] for label in self.labels)
            verb = "matches" if regex else "is called"
            raise FrmstanError(
                f"No variable {verb} {format_names(unknown_names)}. {format_suggestion(unknown_names[0], base_names)}"
            )
        return np.array(list(dict.fromkeys(index for indices in indices_by_name.values() for index in indices)))

    def get_labels(self, indices: Array) -> list[str]:
        return [self.labels[index] for index in indices.tolist()]

    def take(self, indices: Array) -> Array:
        """Copy the columns at `indices` to a new array of shape (draws, columns), in which each is contiguous."""
        result = np.empty((len(indices), len(self._arrays[0])))
        array_indices = np.searchsorted(self._offsets, indices, side="right") - 1
        for array_index in np.unique(array_indices).tolist():
            value, rows = self._arrays[array_index], np.flatnonzero(array_indices == array_index)
            value = value if value.ndim > 1 else value[:, None]
            for chunk in self._split_into_chunks(rows):
                element_indices = np.unravel_index(
                    indices[chunk] - self._offsets[array_index], value.shape[1:], order="F"
                )
                result[chunk] = value[:, *element_indices].T
        return result.T

    def compute_statistics(self, indices: Array, *statistics: Callable[[Array], Array]) -> Array:
        """Apply `statistics` to the columns at `indices`, in chunks, and return a row of results for each column.

        Each statistic takes an array of shape (variables, chains, draws).
        """
        results = []
        for chunk in self._split_into_chunks(indices):
            chains = self.take(chunk).T.reshape(len(chunk), self.nchains, len(self._arrays[0]) // self.nchains)
            results.append(np.column_stack([statistic(chains) for statistic in statistics]))
        return np.concatenate(results)

    def _split_into_chunks(self, indices: Array) -> list[Array]:
        chunk_slices = iterate_chunk_slices(len(indices), len(self._arrays[0]))
        return [indices[chunk_slice] for chunk_slice in chunk_slices] or [indices]

    def _find_by_name(self, name: str) -> list[int]:
        if name in self.index_by_label:
            return [self.index_by_label[name]]
        return [index for index, label in enumerate(self.labels) if label.startswith(f"{name}[")]

    def _find_by_pattern(self, pattern: str) -> list[int]:
        """Return the indices of the columns whose labels contain a match of the regular expression `pattern`."""
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise FrmstanError(
                f"'{pattern}' is not a valid regular expression: {error}. Correct it, or pass regex=False."
            ) from None
        return [index for index, label in enumerate(self.labels) if search(label)]
