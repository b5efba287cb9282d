"""Reading of Stata, SPSS and SAS data files, with pyreadstat."""

import io
import re
from typing import Any, NamedTuple

import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.readers.options import ReadOptions
from frmstan.readers.value_labels import CodedColumn


class StatisticalFormat(NamedTuple):
    """A file format. `signature` matches the start of a file, and pyreadstat's `reader_name` takes `arguments`."""

    description: str
    signature: bytes
    reader_name: str
    arguments: dict[str, Any]


_FORMATS = (
    StatisticalFormat("a Stata file", rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01", "read_dta", {}),
    # Without user_missing, the labels of missing values would be indistinguishable from those of unused categories.
    StatisticalFormat("an SPSS file", rb"\$FL[23]", "read_sav", {"user_missing": True}),
    StatisticalFormat("a SAS file", rb"\x00{12}\xc2\xea\x81\x60", "read_sas7bdat", {}),
    StatisticalFormat("a SAS transport file", rb"HEADER RECORD\*{7}LIB", "read_xport", {}),
)


def find_statistical_format(content: bytes) -> StatisticalFormat | None:
    """Return the format whose signature starts `content`, if there is one."""
    return next((file_format for file_format in _FORMATS if re.match(file_format.signature, content)), None)


def read_statistical_file(
    content: bytes, file_format: StatisticalFormat, options: ReadOptions
) -> dict[str, CodedColumn]:
    """Parse `content` as `file_format`, and return its columns by name. SAS value labels are in `options.catalog`."""
    catalog_fields = ["catalog"] if "SAS" in file_format.description else []
    options.reject_fields_except(file_format.description, "encoding", *catalog_fields, *ReadOptions.CODED_FIELDS)
    import pyreadstat

    try:
        read_file = getattr(pyreadstat, file_format.reader_name)
        data, metadata = read_file(io.BytesIO(content), encoding=options.encoding, **file_format.arguments)
        labels = metadata.variable_value_labels
        if options.catalog is not None:
            formats = pyreadstat.read_sas7bcat(options.catalog, encoding=options.encoding)[1].value_labels
            # A variable's format may end in a width, as in SEXFMT8.
            format_by_column = {
                name: re.sub(r"[\d.]*$", "", text or "") for name, text in metadata.original_variable_types.items()
            }
            labels = {name: formats[text] for name, text in format_by_column.items() if text in formats}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError) as error:
        raise FrmstanError(
            f"It has the signature of {file_format.description}, but cannot be read as one ({error}). "
            "Restore it from a backup, or pass --encoding if its text is not in the encoding that it declares."
        ) from None
    return {
        name: CodedColumn(
            _convert_integers(data[name]),
            labels.get(name, {}),
            [(bounds["lo"], bounds["hi"]) for bounds in metadata.missing_ranges.get(name, ())],
            is_ordered=metadata.variable_measure.get(name) == "ordinal",
        )
        for name in data.columns
    }


def _convert_integers(values: "pd.Series[Any]") -> "pd.Series[Any]":
    """Convert `values` to floats if they are integers with missing values, which pyreadstat returns as objects."""
    return values.astype(float) if values.dtype == object and pd.api.types.infer_dtype(values) == "integer" else values
