"""Dates and date-times: their factor labels, their numeric values in R, and their ISO 8601 text."""

import datetime
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from frmstan.data.columns import Factor, LabeledNumeric, merge_duplicate_levels

SECONDS_PER_DAY = 86_400
_UTC_OFFSET = r"(?:Z| ?UTC| ?[-+]\d\d(?::?\d\d)?)"
ISO_PATTERN = rf"^\d{{4}}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?{_UTC_OFFSET}?)?$"


@dataclass(frozen=True, eq=False)
class Dates(LabeledNumeric):
    """Dates or date-times. `values` count units of `unit_seconds` since 1970-01-01 UTC, as R's as.numeric() does."""

    timestamps: pd.DatetimeIndex
    unit_seconds: int

    @classmethod
    def from_timestamps(cls, timestamps: pd.DatetimeIndex, unit_seconds: int | None = None) -> Dates:
        """Build the column. By default it counts days if it has neither a time zone nor a time of day, else seconds."""
        if unit_seconds is None:
            unit_seconds = SECONDS_PER_DAY if timestamps.tz is None and timestamps.dropna().is_normalized else 1
        instants = (timestamps if timestamps.tz is None else timestamps.tz_convert(None)).to_numpy()
        values = (instants - np.datetime64(0, "s")) / np.timedelta64(unit_seconds, "s")
        return cls(values, timestamps, unit_seconds)

    @cached_property
    def factor(self) -> Factor:
        """A level for each distinct timestamp, in chronological order."""
        codes, unique_values = pd.factorize(self.timestamps, sort=True)
        return merge_duplicate_levels(codes, [format_date(timestamp) for timestamp in unique_values])


def format_date(value: Any) -> str:
    """Format a date or date-time as R's as.character() does, which omits a time of 00:00:00."""
    timestamp = pd.Timestamp(value)
    text = timestamp.tz_localize(None).isoformat(" ")
    text = text.rstrip("0") if "." in text else text.removesuffix(" 00:00:00")
    # The hour that repeats when daylight saving time ends must not share its labels.
    return text + timestamp.strftime("%z") if timestamp.fold else text


def convert_to_timestamps(values: "pd.Series[Any]") -> pd.DatetimeIndex | None:
    """Convert date objects, periods or ISO 8601 text. Return None if `values` holds anything else."""
    if isinstance(values.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(values).to_timestamp()
    if values.dtype.kind == "M":
        return pd.DatetimeIndex(values)
    codes, unique_values = pd.factorize(values.astype(object))
    if all(isinstance(value, str) for value in unique_values):
        if not unique_values.astype("str").str.match(ISO_PATTERN).all():
            return None
    elif not all(isinstance(value, datetime.date | np.datetime64) for value in unique_values):
        return None
    try:
        parsed = [pd.Timestamp(value) for value in unique_values]
    except ValueError:
        return None
    time_zones = {timestamp.tz for timestamp in parsed}
    if None in time_zones and len(time_zones) > 1:
        return None
    timestamps = pd.DatetimeIndex(pd.to_datetime(parsed, utc=len(time_zones) > 1))
    return timestamps.take(codes, allow_fill=True, fill_value=np.nan)


def convert_time_zone(timestamps: pd.DatetimeIndex, time_zone: datetime.tzinfo | None) -> pd.DatetimeIndex:
    """Express `timestamps` in `time_zone`. Where either side has no time zone, the clock time is kept."""
    if timestamps.tz is None or time_zone is None:
        return timestamps.tz_localize(time_zone, ambiguous=np.ones(len(timestamps), dtype=bool), nonexistent="NaT")
    return timestamps.tz_convert(time_zone)
