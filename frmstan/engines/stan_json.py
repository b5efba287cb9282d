"""Serialization of data and initial values in Stan's JSON format."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_stan_json(values: Mapping[str, Any]) -> str:
    """Serialize `values` in Stan's JSON format. Every float round-trips exactly."""
    return json.dumps({name: _to_builtin(value) for name, value in values.items()}, separators=(",", ":"))


def _to_builtin(value: Any) -> Any:
    """Convert `value` to a Python number or nested lists, with booleans as integers."""
    array = np.asarray(value)
    if array.size == 0:
        return []  # Stan accepts this for an empty container of any shape
    return (array.astype(int) if array.dtype == bool else array).tolist()
