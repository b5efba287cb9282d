"""Reading of data frames and matrices written by R's saveRDS() or save(), with rdata. No R code is run."""

import io
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from frmstan.data.dates import SECONDS_PER_DAY
from frmstan.errors import FrmstanError, format_names
from frmstan.readers.value_labels import CodedColumn

R_SIGNATURES = (b"X\n\0\0\0", b"RDX2\n", b"RDX3\n")
type RAttributes = Mapping[str, Any]


class RDataFrame(NamedTuple):
    """An R data frame. If `names` has duplicates, `columns` has only the last column of each name."""

    names: list[str]
    columns: dict[str, Any]
    row_names: Any

    @property
    def row_count(self) -> int:
        # R stores the row names 1 to n as NA followed by n or -n.
        return abs(int(self.row_names[1])) if np.ma.is_masked(self.row_names) else len(self.row_names)


def read_r_object(content: bytes) -> Any:
    """Parse `content`, and return the object of an .rds file or the only data frame of an .RData file."""
    import rdata

    constructors: Any = {
        "data.frame": _build_data_frame,
        "factor": _build_factor,
        "Date": _build_dates,
        "POSIXct": _build_datetimes,
        "integer64": _build_integers,
        "haven_labelled": _build_coded_column,
    }
    is_workspace = content.startswith(b"RDX")
    read_file = rdata.read_rda if is_workspace else rdata.read_rds
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor")  # other classes, such as tibble's, add no values
        value = read_file(io.BytesIO(content), constructor_dict=constructors, default_encoding="utf-8")
    if not is_workspace:
        return value
    data_frames = [item for item in value.values() if isinstance(item, RDataFrame)]
    if len(data_frames) != 1:
        raise FrmstanError(
            f"It has {len(data_frames)} data frames among {format_names(value)}. Save one with saveRDS()."
        )
    return data_frames[0]


def _build_data_frame(columns: Any, attributes: RAttributes) -> RDataFrame:
    names = [str(name) for name in attributes["names"]]
    return RDataFrame(names, {str(name): _convert_vector(columns[name]) for name in columns}, attributes["row.names"])


def _convert_vector(vector: Any) -> Any:
    """Convert `vector` to a series if it is a vector or a one-column matrix, such as the result of scale()."""
    if hasattr(vector, "dims"):
        vector = vector.to_numpy()
    if not isinstance(vector, np.ndarray) or vector.size != len(vector):
        return vector
    return pd.Series(vector.ravel())


def _build_factor(codes: Any, attributes: RAttributes) -> "pd.Series[Any]":
    levels = ["NA" if level is None else str(level) for level in attributes["levels"]]  # addNA() makes such a level
    indices = _convert_vector(codes).fillna(0).to_numpy(np.intp) - 1
    return pd.Series(pd.Categorical.from_codes(indices, pd.Index(levels), "ordered" in attributes["class"]))


def _convert_seconds(seconds: "pd.Series[float]") -> "pd.Series[Any]":
    microseconds = (seconds.where(np.isfinite(seconds)) * 1e6).round()
    return pd.Series(microseconds.astype("Int64").to_numpy(np.int64, na_value=pd.NaT.value).view("datetime64[us]"))


def _build_dates(days: Any, _: RAttributes) -> "pd.Series[Any]":
    return _convert_seconds(_convert_vector(days).astype(float) // 1 * SECONDS_PER_DAY)


def _build_datetimes(seconds: Any, attributes: RAttributes) -> "pd.Series[Any]":
    time_zone = str(attributes.get("tzone", [""])[0]) or "UTC"
    return _convert_seconds(_convert_vector(seconds).astype(float)).dt.tz_localize("UTC").dt.tz_convert(time_zone)


def _build_integers(doubles: Any, _: RAttributes) -> "pd.Series[Any]":
    """Reinterpret the bits of `doubles` as 64-bit integers, which is how R's bit64 package stores them."""
    integers = np.asarray(doubles, dtype=np.float64).view(np.int64)
    return pd.Series(pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min))


def _build_coded_column(codes: Any, attributes: RAttributes) -> CodedColumn:
    """Combine the `codes` of a haven_labelled vector with the value labels and missing values in its `attributes`."""
    named_codes: Any = attributes.get("labels")
    labels = {code: str(text) for text, code in named_codes.to_series().items()} if hasattr(named_codes, "dims") else {}
    missing_ranges = [(code, code) for code in attributes.get("na_values", ())]
    if "na_range" in attributes:
        missing_ranges.append(tuple(attributes["na_range"]))
    return CodedColumn(_convert_vector(codes), labels, missing_ranges)
