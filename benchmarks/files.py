"""Times reading a CSV file against `pandas.read_csv`, which does no validation, and times complete commands."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_cpu_seconds

from frmstan.readers.files import read_table
from frmstan.readers.options import ReadOptions

FORMULA = "y ~ x + arm + (1 | g)"
MODEL_COLUMNS = ["y", "x", "arm", "g"]


def simulate_data(row_count):
    rng = np.random.default_rng(1)
    group_count = max(10, row_count // 200)
    x, g = rng.normal(size=row_count), rng.integers(0, group_count, row_count)
    y = x + rng.normal(size=group_count)[g] + rng.normal(size=row_count)
    arm = rng.choice(["control", "low", "high"], row_count)
    return pd.DataFrame({"y": y, "x": x, "arm": arm, "g": g, "unused": rng.normal(size=row_count)}).round(6)


def read_model_columns(path):
    return read_table(path, ReadOptions(), MODEL_COLUMNS).select_columns(MODEL_COLUMNS)


def measure_command(*arguments):
    """Return the CPU seconds of a `frmstan` subprocess with `arguments`."""
    before = os.times()
    subprocess.run([sys.executable, "-m", "frmstan", *arguments], check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main():
    print(f"CPU seconds. --help: {measure_command('--help'):.2f}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.csv")
        for row_count in (200, 1_000_000):
            simulate_data(row_count).to_csv(path, index=False)
            seconds = measure_cpu_seconds(read_model_columns, path)
            pandas_seconds = measure_cpu_seconds(pd.read_csv, path)
            print(f"{row_count:,} rows: reading {seconds:.3f}, {seconds / pandas_seconds:.1f} times pandas.read_csv")
            for command in ("stancode", "standata", "mle", "sample"):
                print(f"  {command}: {measure_command(command, FORMULA, path):.2f}", flush=True)


if __name__ == "__main__":
    main()
