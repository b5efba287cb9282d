"""The bundled example data sets. SOURCES.md in this directory lists their authors and licences."""

import json
from pathlib import Path

import pandas as pd

from frmstan.errors import FrmstanError, format_suggestion

_DATA_DIRECTORY = Path(__file__).parent
SOURCES_PATH = _DATA_DIRECTORY / "SOURCES.md"


def get_dataset_path(name: str) -> Path:
    """Return the path of the CSV file of the data set `name`, ignoring case."""
    paths = sorted(_DATA_DIRECTORY.glob("*.csv"))
    for path in paths:
        if path.stem.lower() == str(name).lower():
            return path
    raise FrmstanError(f"There is no data set '{name}'. {format_suggestion(str(name), (path.stem for path in paths))}")


def load_dataset(name: str) -> pd.DataFrame:
    """Load the example data set `name`, with the same factor levels as in R.

    The data sets are apicounts, apistrat, bcg, BtheB, cbpp, ChickWeight, epilepsy, gbsg, inhaler, kidney, loss, mcycle,
    Salamanders, sleepstudy, VerbAgg and warpbreaks.
    """
    path = get_dataset_path(name)
    factors = json.loads((_DATA_DIRECTORY / "factors.json").read_text(encoding="utf-8"))[path.stem]
    table = pd.read_csv(path, dtype=dict.fromkeys(factors, str))
    return table.astype({column: pd.CategoricalDtype(**options) for column, options in factors.items()})
