"""Measures the CPU time of the reporting tables and tidy draws, and of brms, bayestestR and performance.

Run it from the project root.
"""

import argparse
import json
import subprocess
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_cpu_seconds
from tools import PEERS_DIRECTORY

import frmstan as fs

FORMULA = "y ~ x1 + x2 + x3 + x4 + x5 + (1 | g)"
DRAW_COUNT = 4000


def make_posterior(level_count):
    """Return a logistic model's posterior with `level_count` random effects and synthetic draws."""
    rng, row_count = np.random.default_rng(1), 5 * level_count
    data = pd.DataFrame({f"x{k}": rng.normal(size=row_count) for k in range(1, 6)})
    data["g"] = np.arange(row_count) % level_count
    data["y"] = (rng.logistic(size=row_count) < data["x1"] + rng.normal(size=level_count)[data["g"]]).astype(int)
    model = fs.Model(FORMULA, data, "bernoulli")
    labels = [label for variable in model.ir.variables if variable.class_ != "Intercept" for label in variable.labels]
    draws = pd.DataFrame(rng.standard_normal((DRAW_COUNT, len(labels))), columns=labels, copy=False)
    draws["sd_g__Intercept"] = rng.uniform(0.5, 1.5, DRAW_COUNT)
    return model.from_draws(draws)


def measure_r(post):
    """Return the CPU seconds of R's functions on the data and draws of `post`."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        post.model.data.to_csv(directory / "data.csv", index=False)
        (directory / "formula.txt").write_text(FORMULA + "\n")
        (directory / "labels.txt").write_text("\n".join(post.variables) + "\n")
        post.as_matrix().T.tofile(directory / "draws.bin")
        command = ["Rscript", PEERS_DIRECTORY / "report_tables.R", directory]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def measure_peak_megabytes(function):
    """Return the peak memory that a call of `function` allocates, including its result."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", type=int, default=50)
    parser.add_argument("--no-r", action="store_true")
    options = parser.parse_args()
    post = make_posterior(options.levels)
    functions = {name: getattr(post, name) for name in ("ratios", "p_direction", "rope", "icc", "ranef_draws")}
    functions["ml_icc"] = post.model.mle().icc
    functions["spread_draws"] = lambda: post.spread_draws("r_g[g, term]")
    table = pd.DataFrame(index=list(functions))
    table["seconds"] = [min(measure_cpu_seconds(function) for _ in range(2)) for function in functions.values()]
    table["peak MB"] = list(map(measure_peak_megabytes, functions.values()))
    if not options.no_r:
        table["R"] = pd.Series(measure_r(post))
        table["ratio"] = table["R"] / table["seconds"]
    print(table.round(4))


if __name__ == "__main__":
    main()
