"""Recovery of the column types that pandas and polars record in the metadata of Arrow, Parquet and Feather tables."""

from typing import Any

import pandas as pd
import pyarrow as pa

from frmstan.errors import FrmstanError, print_notice


def get_index_names(table: Any) -> list[str]:
    """Return the names of the columns of `table` that were a pandas index."""
    return [name for name in (table.schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]


def read_index(table: Any, index_names: list[str]) -> Any:
    """Return the column of `table` in `index_names`, or None unless there is exactly one."""
    return table.column(index_names[0]) if len(index_names) == 1 else None


def restore_column(table: Any, index: int) -> Any:
    """Return column `index` of `table` with the type that it had in the data frame that was converted or written."""
    field, column = table.field(index), table.column(index)
    if pa.types.is_dictionary(field.type):
        if pa.types.is_nested(field.type.value_type):
            raise FrmstanError(f"The categories of '{field.name}' are intervals or lists. Rename them to text.")
        keys = list(field.metadata or ())
        if any(key.startswith(b"_PL_CATEGORICAL") for key in keys):  # its dictionary is in order of appearance
            return pd.Series(column.to_pandas(), dtype="string")
        if any(key.startswith(b"_PL_ENUM_VALUES") for key in keys):  # polars marks every Enum as ordered
            return column.to_pandas().cat.as_unordered()
        return column
    for description in (table.schema.pandas_metadata or {}).get("columns", ()):
        if description.get("field_name") != field.name:
            continue
        if description["pandas_type"] == "categorical":
            return _restore_categorical(field.name, column, description["metadata"])
        if description["numpy_type"].startswith("period[") and pa.types.is_integer(field.type):
            ordinals = column.fill_null(pd.NaT.value).to_numpy()
            return pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(description["numpy_type"]))
    return column


def _restore_categorical(name: str, column: Any, metadata: dict[str, Any]) -> pd.Categorical:
    """Rebuild a categorical that is not text. Parquet stores its values and the number of its categories only."""
    categorical = pd.Categorical(column.to_pandas(integer_object_nulls=True), ordered=metadata["ordered"])
    if metadata["ordered"] and len(categorical.categories) < metadata["num_categories"]:
        raise FrmstanError(
            f"Column '{name}' had {metadata['num_categories']} ordered categories, but Parquet stores only the "
            f"{len(categorical.categories)} that occur. List all, as in --ordered {name}=1,2,3, or save it as Feather."
        )
    print_notice(f"The levels of '{name}' are in ascending order: Parquet stores an order only for text categories.")
    return categorical
