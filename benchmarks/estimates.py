"""Measures the CPU time of marginal means and effects in frmstan and in R's emmeans and marginaleffects.

A posterior has the same draws in both. A maximum likelihood fit is compared with glmmTMB's. Fitting is not timed.
"""

import argparse
import json
import subprocess
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_cpu_seconds
from tools import PEERS_DIRECTORY

import frmstan as fs

FORMULA, CHAIN_COUNT, DRAW_COUNT = "y ~ a * b + c + x * a + z + (1 | g)", 4, 4000
SIZES = {"small": (200, (3, 2, 2)), "large": (3000, (12, 6, 8))}  # the rows, and the levels of a, b and c
# The R code of each task, on the fit `m`, and its equivalent.
TASKS = {
    "summary(emmeans(m, ~ a | b, type = 'response'))": lambda m: m.emmeans("a | b", scale="response"),
    "summary(pairs(emmeans(m, ~ a | b)), infer = TRUE)": lambda m: m.emmeans("a | b").contrast("pairwise"),
    "summary(emtrends(m, ~ a, var = 'x'))": lambda m: m.emtrends("a", "x"),
    "avg_predictions(m, by = 'a')": lambda m: m.avg_predictions(by="a"),
    "avg_slopes(m, variables = 'x')": lambda m: m.avg_slopes("x"),
    "comparisons(m, variables = 'x')": lambda m: m.comparisons("x"),
    "slopes(m, variables = 'z', slope = 'eyex')": lambda m: m.slopes("z", slope="eyex"),
}


def build_fits(row_count, level_counts):
    """Return a posterior with random draws and an ML fit, for `row_count` rows and factors with `level_counts`."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.gamma(4, 0.5, row_count)})
    for name, count in zip("abcg", (*level_counts, 20), strict=True):
        data[name] = [f"{name}{level:02}" for level in rng.integers(count, size=row_count)]
    group_effects = rng.normal(0, 0.3, 20)[pd.factorize(data["g"])[0]]
    model = fs.Model(FORMULA, data.assign(y=rng.poisson(np.exp(1 + 0.2 * data["x"] + group_effects))), "poisson")
    labels = [label for variable in model.ir.variables if variable.class_ != "Intercept" for label in variable.labels]
    index = pd.MultiIndex.from_product([range(CHAIN_COUNT), range(DRAW_COUNT // CHAIN_COUNT)], names=["chain", "draw"])
    draws = pd.DataFrame(rng.uniform(0.01, 0.2, (DRAW_COUNT, len(labels))), index, labels)
    return {"posterior": model.from_draws(draws), "mle": model.mle()}


def measure_task(task, fit):
    """Return the peak memory in megabytes of `task(fit)`, and its minimum CPU time over two further runs."""
    tracemalloc.start()
    task(fit)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return {"peak MB": megabytes, "frmstan": min(measure_cpu_seconds(task, fit) for _ in range(2))}


def measure_r(posterior):
    """Return R's CPU seconds for each kind of fit and task, with the data and draws of `posterior`."""
    with tempfile.TemporaryDirectory() as directory:
        posterior.model.data.to_csv(Path(directory, "data.csv"), index=False)
        posterior.as_draws().to_csv(Path(directory, "draws.csv"), index=False)
        command = ["Rscript", PEERS_DIRECTORY / "estimates.R", directory, FORMULA, str(CHAIN_COUNT), *TASKS]
        output = subprocess.run(command, cwd=Path(__file__).resolve().parents[1], stdout=subprocess.PIPE, check=True)
    return {(kind, code): value for kind, row in json.loads(output.stdout).items() for code, value in row.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--no-r", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", fs.FrmstanWarning)
    for size in options.sizes:
        fits = build_fits(*SIZES[size])
        rows = {(kind, code): measure_task(task, fit) for kind, fit in fits.items() for code, task in TASKS.items()}
        table = pd.DataFrame(rows).T
        if not options.no_r:
            table["R"] = pd.Series(measure_r(fits["posterior"]))
            table["ratio"] = table["R"] / table["frmstan"]
        print(f"{size}: {SIZES[size][0]:,} rows, {DRAW_COUNT:,} draws\n{table.round(4).to_string()}\n")


if __name__ == "__main__":
    main()
