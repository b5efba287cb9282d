"""Writing of results to standard output, or to a file that is replaced atomically."""

import errno
import os
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from frmstan.errors import FrmstanError
from frmstan.file_utils import reject_read_only, replace_atomically
from frmstan.markup import escape_spreadsheet_formula

if TYPE_CHECKING:
    import pandas as pd

OUTPUT_PATH_TYPE = click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path)
STDOUT_PATH = Path("-")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".feather")


text_output_option = click.option(
    "-o", "--output", type=OUTPUT_PATH_TYPE, help="Write to this file instead of standard output."
)
table_output_option = click.option(
    "-o",
    "--output",
    type=OUTPUT_PATH_TYPE,
    help="Write the table to this .csv, .tsv, .parquet or .feather file; - prints CSV.",
)


def validate_output_paths(
    input_paths: Iterable[Path], *output_paths: Path | None, table_paths: Iterable[Path | None] = ()
) -> None:
    """Raise an error if an output is not writable, or would overwrite one of `input_paths` or another output.

    The outputs are `output_paths` and `table_paths`, which must also have the suffix of a table format. Commands call
    this before any long computation.
    """
    table_paths = list(table_paths)
    if table_paths.count(STDOUT_PATH) > 1:
        raise FrmstanError("Only one table can go to standard output. Specify a file for the other.")
    role_by_file_key = {_get_file_key(path): "an input" for path in input_paths}
    for path in (*output_paths, *table_paths):
        if path is None or path == STDOUT_PATH or path.is_char_device() or path.is_fifo():
            continue
        if (key := _get_file_key(path)) in role_by_file_key:
            raise FrmstanError(
                f"Cannot write '{path}': it is {role_by_file_key[key]} of this command. Choose another path."
            )
        role_by_file_key[key] = "another output"
        if path in table_paths and path.suffix.lower() not in TABLE_SUFFIXES:
            raise FrmstanError(
                f"Cannot infer the format of '{path}'. Use one of the extensions {', '.join(TABLE_SUFFIXES)}."
            )
        directory = path.resolve().parent
        if not directory.is_dir():
            raise FrmstanError(f"Cannot write '{path}': there is no directory '{directory}'. Create it first.")
        if not os.access(directory, os.W_OK | os.X_OK):
            raise FrmstanError(f"Cannot write '{path}': permission denied. Choose another path.")
        reject_read_only(path)


def _get_file_key(path: Path) -> str:
    """Return the resolved `path`, normalized where the default file system ignores case or Unicode composition."""
    resolved_path = os.path.realpath(path)
    if sys.platform in ("darwin", "win32"):
        return unicodedata.normalize("NFD", resolved_path).casefold()
    return resolved_path


def write_text(text: str, path: Path | None = None) -> None:
    """Write `text`, with a final newline, to `path` or else to standard output."""
    _write_bytes((text.removesuffix("\n") + "\n").encode(), path)


def write_table(table: "pd.DataFrame", path: Path) -> None:
    """Write `table` to `path` in the format of its suffix, at full precision and without the index."""
    import pyarrow as pa

    suffix, sink = path.suffix.lower(), pa.BufferOutputStream()
    if suffix == ".parquet":
        table.to_parquet(sink, index=False)
    elif suffix == ".feather":
        table.reset_index(drop=True).to_feather(sink)
    else:
        import pyarrow.csv

        columns = [_convert_csv_column(column) for _, column in table.items()]
        arrow_table = pa.table(columns, names=[escape_spreadsheet_formula(str(name)) for name in table.columns])
        pyarrow.csv.write_csv(arrow_table, sink, pyarrow.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ","))
    _write_bytes(sink.getvalue(), path)


def _convert_csv_column(column: "pd.Series[Any]") -> Any:
    """Convert `column` to an Arrow array for CSV or TSV output. Non-numeric values become escaped text."""
    import pyarrow as pa

    if column.dtype.kind in "biuf":
        return pa.array(column, from_pandas=True)
    codes, labels = column.factorize()
    return pa.array([escape_spreadsheet_formula(str(label)) for label in labels], pa.string()).take(
        pa.array(codes, mask=codes < 0)
    )


def _write_stdout(content: memoryview) -> None:
    """Write all of `content` to standard output. Raise BrokenPipeError if the reader has closed the pipe."""
    try:
        while content:  # a write to a pipe that is closing may be partial without an error
            content = content[sys.stdout.buffer.write(content) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # the Windows errno for a closed pipe
            raise BrokenPipeError from error
        raise


def _write_bytes(content: Any, path: Path | None) -> None:
    """Write `content` to `path`, or to standard output if `path` is None. A regular file is replaced atomically."""
    if path is None or path in (STDOUT_PATH, Path("/dev/stdout")):
        _write_stdout(memoryview(content))
    elif path.is_char_device() or path.is_fifo():
        path.write_bytes(content)
    else:
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
