"""A fast reader for CmdStan's CSV files that parses floats exactly."""

import math
import re
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array

_HEADER = re.compile(rb"(?:#.*\n)*(.*)\n(?:#.*\n)*")


def read_stan_csv(path: Path, row_count: int | None, has_timing_footer: bool = True) -> tuple[list[str], Array]:
    """Return the column names and the (draws, columns) table in `path`.

    Raise `FrmstanError` if the file is truncated: if it has other than `row_count` rows, where None accepts any number,
    or if `has_timing_footer` is true and the closing comments with the elapsed time are missing.
    """
    content = path.read_bytes()
    if header := _HEADER.match(content):
        names = header[1].decode().strip().split(",")
        body_end = content.find(b"#", header.end()) if has_timing_footer else content.rfind(b"\n") + 1
        values = parse_floats(content[header.end() : max(body_end, 0)])
        if values is not None and values.size == (row_count or values.size // len(names)) * len(names):
            return names, values.reshape(-1, len(names))
    raise FrmstanError(
        f"CmdStan's output in '{path.parent}' is incomplete. Free some space on that disk, or set TMPDIR."
    )


def parse_floats(body: bytes) -> Array | None:
    """Return all fields of the CSV rows in `body` as one vector, or None if any is not a number."""
    # Parse a single column, because Arrow's per-column overhead dominates with thousands of columns.
    try:
        table = csv.read_csv(
            pa.BufferReader(body.replace(b",", b"\n")),
            read_options=csv.ReadOptions(column_names=["value"], use_threads=False),
            parse_options=csv.ParseOptions(quote_char=False),
            convert_options=csv.ConvertOptions(column_types={"value": pa.float64()}, null_values=[]),
            memory_pool=pa.system_memory_pool(),
        )
    except pa.ArrowInvalid:
        return None
    return table["value"].to_numpy()


def split_variables(names: list[str], table: Array) -> dict[str, Array]:
    """Split the (chains, draws, columns) `table` by its column `names` into (chains, draws, *declared shape) views."""
    last_indices = {name.partition(".")[0]: index for index, name in enumerate(names)}
    variables = {}
    for variable, last_index in last_indices.items():
        # A variable's elements are in column-major order, and the indices in its last column's name are its shape.
        shape = [int(size) for size in names[last_index].split(".")[1:]]
        columns = table[:, :, last_index + 1 - math.prod(shape) : last_index + 1]
        transposed = columns.reshape(*table.shape[:2], *shape[::-1])
        variables[variable] = transposed.transpose(0, 1, *range(len(shape) + 1, 1, -1))
    return variables
