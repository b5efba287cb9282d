"""A uniform view of the user's table from any supported library. Rows are positional; the index only labels results."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import pandas as pd

from frmstan.data.columns import Factor, Numeric
from frmstan.data.dtypes import ConvertedColumn, align_dates, convert_column, format_level
from frmstan.errors import FrmstanError, MissingColumnError, format_names, format_suggestion

ROW_NAMES_COLUMN = ".row_names"
_SUPPORTED_TYPES_REMEDY = (
    "Pass a pandas or polars DataFrame, an Arrow table, a dict of columns, or frmstan.read_data(path)."
)


class Table:
    """A table whose columns are converted on first access, so an unused column may have any type.

    `fetch_column` returns the raw values of the column at an index. It is None if all columns are already loaded.
    """

    def __init__(
        self, names: Sequence[str], row_count: int, fetch_column: Callable[[int], Any] | None, index: Any = None
    ) -> None:
        self.column_names = tuple(names)
        self.index: pd.Index[Any] = pd.RangeIndex(row_count) if index is None else index.copy()
        self.row_names: Any = None  # of a file or an Arrow table: R's row names or a pandas index
        self._row_count = row_count
        self._fetch_column = fetch_column
        self._name_counts = Counter(self.column_names)
        self._column_cache: dict[str, ConvertedColumn] = {}

    @classmethod
    def from_data(cls, data: object) -> Table:
        """Wrap `data`: a pandas or polars DataFrame, an Arrow table, or a dict of columns."""
        if isinstance(data, Table):
            return data
        if isinstance(data, pd.DataFrame):
            return cls([str(name) for name in data.columns], len(data), partial(_get_pandas_column, data), data.index)
        if isinstance(data, Mapping):
            row_count = _count_dict_rows(data)
            return cls(
                [str(name) for name in data], row_count, partial(_get_dict_column, list(data.values()), row_count)
            )
        return cls._from_other_library(data)

    @classmethod
    def _from_other_library(cls, data: Any) -> Table:
        """Wrap `data`, an Arrow table or a data frame that narwhals supports."""
        if type(data).__module__.startswith("pyarrow") and hasattr(data, "drop_columns"):
            from frmstan.data.arrow_columns import read_index, restore_column

            # pandas stores an unnamed index as a column with this prefix.
            index_names = [name for name in data.column_names if name.startswith("__index_level_")]
            row_names, data = read_index(data, index_names), data.drop_columns(index_names)
            return cls(data.column_names, data.num_rows, partial(restore_column, data)).set_row_names(row_names)
        if hasattr(data, "column_names") and hasattr(data, "num_rows") and hasattr(data, "column"):
            return cls(data.column_names, data.num_rows, data.column)
        import narwhals as nw

        frame = nw.from_native(data, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            raise FrmstanError("The data is a lazy query. Run it first, with .collect().")
        if not isinstance(frame, nw.DataFrame):
            raise FrmstanError(f"The data is a {type(data).__name__}, not a table. {_SUPPORTED_TYPES_REMEDY}")
        return cls(frame.columns, len(frame), partial(_get_narwhals_column, frame))

    def __repr__(self) -> str:
        return f"<Table of {self._row_count:,} rows with columns {format_names(self.column_names, 20)}>"

    def __len__(self) -> int:
        return self._row_count

    def __contains__(self, name: str) -> bool:
        return name in self._name_counts

    def get_column(self, name: str) -> Numeric | Factor:
        """Return every row of the column `name`, including missing values."""
        return self._load_column(name).column

    def select_columns(self, names: Iterable[str]) -> Table:
        """Return a picklable copy of the columns `names`, unaffected by later changes to the user's table."""
        columns = {name: self._load_column(name) for name in names}
        table = Table(list(columns), self._row_count, None, self.index)
        table._column_cache = columns
        return table.set_row_names(self.row_names)

    def set_row_names(self, row_names: Any) -> Table:
        """Store `row_names`, which are any column's values or None, and return this table."""
        self.row_names = row_names
        return self

    def add_row_names_column(self) -> Table:
        """Return a view with the row names as the column `ROW_NAMES_COLUMN`, unless they are just row numbers."""
        if self.row_names is None or ROW_NAMES_COLUMN in self:
            return self
        labels = [format_level(value) for value in pd.Series(self.row_names).tolist()]
        if any(labels == [str(start + index) for index in range(self._row_count)] for start in (0, 1)):
            return self

        def fetch_column(index: int) -> Any:
            return self._load_column(self.column_names[index]) if index < len(self.column_names) else labels

        return Table((*self.column_names, ROW_NAMES_COLUMN), self._row_count, fetch_column, self.index)

    def select_loaded_columns(self) -> Table:
        """Return a copy of the columns that have been accessed so far."""
        return self.select_columns(name for name in self.column_names if name in self._column_cache)

    def align_dates_with(self, training: Table) -> Table:
        """Return a view of new data in which dates have the time zone, unit and labels that they have in `training`."""
        return Table(self.column_names, self._row_count, partial(self._load_aligned_column, training), self.index)

    def _load_aligned_column(self, training: Table, index: int) -> ConvertedColumn:
        """Load column `index`, with any dates aligned to the same column of `training`."""
        converted = self._load_column(name := self.column_names[index])
        return align_dates(training.get_column(name), converted) if name in training else converted

    def to_pandas(self) -> pd.DataFrame:
        """Return a copy of all columns as a DataFrame with a default index."""
        columns = {name: self._load_column(name).series for name in self.column_names}
        return pd.DataFrame(columns, index=pd.RangeIndex(self._row_count), copy=True)

    def _load_column(self, name: str) -> ConvertedColumn:
        """Return the column `name`, converting and caching it on first access."""
        if name not in self._column_cache:
            if name not in self or self._fetch_column is None:
                raise MissingColumnError(
                    f"The data has no column '{name}'. {format_suggestion(name, self.column_names)}"
                )
            if self._name_counts[name] > 1:
                raise FrmstanError(
                    f"The data has {self._name_counts[name]} columns named '{name}'. Rename all but one."
                )
            self._column_cache[name] = convert_column(name, self._fetch_column(self.column_names.index(name)))
        return self._column_cache[name]


def format_row_number(row_index: int) -> str:
    """Format the zero-based `row_index` in the user's table as the one-based row number that all messages use."""
    return f"row {row_index + 1}"


def _get_pandas_column(data: pd.DataFrame, index: int) -> Any:
    return data.iloc[:, index]


def _get_narwhals_column(frame: Any, index: int) -> Any:
    return frame.get_column(frame.columns[index]).to_native()


def _get_dict_column(columns: list[Any], row_count: int, index: int) -> Any:
    """Return `columns[index]`, with a scalar repeated `row_count` times."""
    values = columns[index]
    return [values] * row_count if _is_scalar(values) else values


def _is_scalar(values: Any) -> bool:
    return isinstance(values, str | bytes) or not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0


def _count_dict_rows(data: Mapping[Any, Any]) -> int:
    """Return the number of rows in the dict of columns `data`. Scalars are broadcast to any length."""
    names_by_length = {len(values): name for name, values in data.items() if not _is_scalar(values)}
    if len(names_by_length) > 1:
        (first_length, first_name), (second_length, second_name), *_ = names_by_length.items()
        raise FrmstanError(
            f"Columns must have the same length, but '{first_name}' has {first_length} values "
            f"and '{second_name}' has {second_length}."
        )
    return next(iter(names_by_length), 1 if data else 0)
