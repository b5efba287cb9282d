"""Serialization of a model to built-in types and arrays, independent of later changes to defaults or optimizations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.rebind import restore_model
from frmstan.binding.spec import ModelSpecification
from frmstan.data import state_keys
from frmstan.data.columns import Factor, LargeIntegers
from frmstan.data.dates import Dates
from frmstan.data.dtypes import format_level
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.priors.key import PRIOR_KEY_COLUMNS
from frmstan.priors.table import build_resolved_prior_records
from frmstan.priors.user_priors import set_prior


def serialize_model(model: BoundModel) -> dict[str, Any]:
    """Return the record of the specification, data, transform state and resolved priors of `model`."""
    arguments = {name: getattr(value, "text", value) for name, value in model.specification.merge_arguments({}).items()}
    if stanvars := arguments.pop("stanvars"):  # format 1 has no such key
        arguments["stanvars"] = stanvars.to_records()
    if arguments["contrasts"] is not None:
        arguments["contrasts"] = {
            str(key): _serialize_contrasts(coding) for key, coding in arguments["contrasts"].items()
        }
    table = model.frame.table
    return {
        "specification": arguments,
        "data": serialize_table(table),
        "index": _serialize_index(table.index),
        "learnt": dict(model.frame.transform_state.items()),
        "priors": _serialize_priors(model),
    }


def deserialize_model(record: Mapping[str, Any]) -> BoundModel:
    """Rebuild a model from the `record` that `serialize_model` returned, with the priors that it was saved with."""
    arguments = dict(record["specification"])
    if arguments["contrasts"] is not None:
        arguments["contrasts"] = {key: _deserialize_contrasts(coding) for key, coding in arguments["contrasts"].items()}
    table = deserialize_table(record["data"])
    if index := record.get("index"):
        levels = pd.MultiIndex.from_arrays(index["levels"], names=index["names"])
        table.index = levels if levels.nlevels > 1 else levels.get_level_values(0)
    state = {state_keys.REVISION: 1, **record["learnt"]}  # the first revision stored no number
    model = restore_model(ModelSpecification.from_record(arguments), table, TransformState(state))
    if _serialize_priors(model) == record["priors"]:
        return model
    # A default prior that has changed since the fit was saved is restored as a user prior. The first pass skips the
    # rows that inherit their prior ("vectorized"), and the second sets any that still differ.
    for rows in ([row for row in record["priors"] if row["source"] != "(vectorized)"], record["priors"]):
        if (spec := _restore_priors(rows, model)) is not None:
            model = restore_model(spec, table, TransformState(state))
    return model


def serialize_table(table: Table) -> dict[str, Any]:
    """Return the record of each column of `table`."""
    return {str(name): _serialize_column(series, table) for name, series in table.to_pandas().items()}


def deserialize_table(record: Mapping[str, Any]) -> Table:
    """Rebuild a table from the `record` that `serialize_table` returned."""
    return Table.from_data({name: _deserialize_column(column) for name, column in record.items()})


def _serialize_priors(model: BoundModel) -> list[dict[str, str]]:
    return build_resolved_prior_records(model.prior_resolver)


def _restore_priors(rows: list[dict[str, str]], model: BoundModel) -> ModelSpecification | None:
    """Return the specification of `model` with the priors in `rows` as user priors, or None if none of them differs."""
    spec, has_changed = model.specification, False
    current_rows = {tuple(row[name] for name in PRIOR_KEY_COLUMNS): row for row in _serialize_priors(model)}
    priors = {prior.prior_key: prior for prior in spec.priors.items}
    for row in rows:
        key_fields = tuple(row[name] for name in PRIOR_KEY_COLUMNS)
        if key_fields in current_rows and any(
            row[name] != current_rows[key_fields][name] for name in ("prior", "lb", "ub")
        ):
            class_, coef, group, resp, dpar, nlpar = key_fields
            lb, ub = (None, None) if coef else (row["lb"] or "-Inf", row["ub"] or "Inf")
            (prior,) = set_prior(row["prior"], class_, coef, group, resp, dpar, nlpar, lb, ub).items
            priors[prior.prior_key], has_changed = prior, True
    return replace(spec, priors=replace(spec.priors, items=tuple(priors.values()))) if has_changed else None


def _serialize_index(index: "pd.Index[Any]") -> dict[str, Any] | None:
    """Return the record of `index`, or None for the default index. Labels with no NumPy dtype are stored as text."""
    if index.equals(pd.RangeIndex(len(index))) and index.name is None:
        return None
    levels = (np.asarray(index.get_level_values(level)) for level in range(index.nlevels))
    return {
        "names": [None if name is None else str(name) for name in index.names],
        "levels": [list(map(str, level)) if level.dtype.hasobject else level for level in levels],
    }


def _serialize_contrasts(coding: Any) -> Any:
    """Return the record of `coding`, which is the name of a contrast type or a contrast matrix."""
    if isinstance(coding, str):
        return coding
    table = pd.DataFrame(coding)
    has_default_index = isinstance(table.index, pd.RangeIndex) and table.index.equals(pd.RangeIndex(len(table)))
    return {
        "data": table.to_numpy(float),
        "index": None if has_default_index else list(map(format_level, table.index)),
        "columns": None if isinstance(table.columns, pd.RangeIndex) else list(map(format_level, table.columns)),
    }


def _deserialize_contrasts(record: Any) -> Any:
    return record if isinstance(record, str) else pd.DataFrame(**record)


def _serialize_column(series: "pd.Series[Any]", table: Table) -> dict[str, Any]:
    """Return the record of `series`, which is a column of `table`. The record's "kind" identifies the column type."""
    column = table.get_column(str(series.name))
    if isinstance(column, LargeIntegers):
        return {"kind": "identifiers", "codes": column.exact_factor.codes, "levels": list(column.exact_factor.levels)}
    if isinstance(column, Dates):
        array = pa.array(column.timestamps)
        return {"kind": "dates", "values": array.to_numpy(zero_copy_only=False), "time_zone": array.type.tz}
    if not isinstance(column, Factor):
        return {"kind": "whole" if series.dtype.kind in "iu" else "real", "values": column.values}
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return {
            "kind": "logical" if column.is_logical else "text",
            "codes": column.codes,
            "levels": list(column.levels),
        }
    categories = series.cat.categories
    levels = categories.tolist() if categories.dtype.kind in "biuf" else list(column.levels)
    return {"kind": "ordered" if column.is_ordered else "factor", "codes": column.codes, "levels": levels}


def _deserialize_column(record: Mapping[str, Any]) -> Any:
    """Rebuild a column from the `record` that `_serialize_column` returned."""
    match record["kind"]:
        case "real":
            return record["values"]
        case "dates":
            timestamps, time_zone = pd.DatetimeIndex(record["values"]), record["time_zone"]
            return timestamps if time_zone is None else timestamps.tz_localize("UTC").tz_convert(time_zone)
        case "whole":
            return pd.Series(record["values"]).astype("Int64")
        case "logical":
            return pd.arrays.BooleanArray(record["codes"] == 1, record["codes"] < 0)
        case "text":
            return pd.array([*record["levels"], None], dtype="string").take(record["codes"])
        case "identifiers":
            return np.array([*map(int, record["levels"]), None], dtype=object)[record["codes"]]
    return pd.Categorical.from_codes(record["codes"], record["levels"], record["kind"] == "ordered")
