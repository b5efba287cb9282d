"""Measures the CPU time to build smooth and Gaussian process bases with frmstan's `Model` and brms's `standata`.

python benchmarks/bases.py [ROWS ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_cpu_seconds

import frmstan as fs

TERMS = ("s(x)", "s(x, z)", "s(x, bs = 'cr', by = f)", "t2(x, z)", "gp(x, k = 20)")
MAX_BRMS_GP_ROWS = 5000  # brms computes the distance between every pair of rows
R_SCRIPT = """
suppressMessages(library(brms))
arguments <- commandArgs(TRUE)
data <- read.csv(arguments[1], stringsAsFactors = TRUE)
invisible(standata(y ~ s(x), head(data, 50)))
for (term in arguments[-1]) cat(sum(system.time(standata(as.formula(paste("y ~", term)), data))[1:2]), "")
"""


def simulate_data(row_count):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({name: rng.uniform(size=row_count) for name in "xyz"})
    return data.assign(f=rng.choice(list("abcd"), row_count))


def measure_frmstan(data):
    """Return frmstan's CPU seconds on `data` for each term."""
    return {term: measure_cpu_seconds(fs.Model, f"y ~ {term}", data) for term in TERMS}


def measure_brms(data):
    """Return brms's CPU seconds on `data` for each term that is feasible at its size."""
    terms = [term for term in TERMS if not term.startswith("gp") or len(data) <= MAX_BRMS_GP_ROWS]
    with tempfile.TemporaryDirectory() as directory:
        script_path, data_path = Path(directory, "bases.R"), Path(directory, "data.csv")
        script_path.write_text(R_SCRIPT, encoding="utf-8")
        data.to_csv(data_path, index=False)
        command = ["Rscript", script_path, data_path, *terms]
        process = subprocess.run(command, capture_output=True, text=True, check=True)
    return dict(zip(terms, map(float, process.stdout.split()), strict=True))


def main():
    measure_frmstan(simulate_data(400))  # triggers the lazy import of SciPy
    for row_count in map(int, sys.argv[1:] or (1000, 100_000)):
        data = simulate_data(row_count)
        table = pd.DataFrame({"frmstan": measure_frmstan(data), "brms": measure_brms(data)})
        print(f"{row_count:,} rows", table.assign(ratio=table.brms / table.frmstan).round(3), sep="\n")


if __name__ == "__main__":
    main()
