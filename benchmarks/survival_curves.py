"""Measures the CPU time of `survival()` and of flexsurv's `summary()`, with intervals from equally many draws."""

import argparse
import json
import subprocess
from functools import partial

import numpy as np
import pandas as pd
from timing import measure_cpu_seconds
from tools import PEERS_DIRECTORY

import frmstan as fs
from frmstan.datasets import get_dataset_path

FLEXSURV_NAMES = {"loglogistic": "llogis", "gompertz": "gompertz", "weibull": "weibull"}
KINDS = ("survival", "hazard", "cumhaz", "rmst")
SIZES = ((2, 20), (100, 20))  # curves and times
DRAW_COUNT = 1000


def measure_flexsurv(family, curve_count, time_count):
    """Return flexsurv's CPU seconds for each kind of curve, with `family`, `curve_count` and `time_count`."""
    arguments = [get_dataset_path("gbsg"), FLEXSURV_NAMES[family], curve_count, time_count, DRAW_COUNT]
    command = ["Rscript", PEERS_DIRECTORY / "survival_flexsurv.R", *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FLEXSURV_NAMES, default="loglogistic")
    parser.add_argument("--no-flexsurv", action="store_true")
    options = parser.parse_args()
    data = fs.load_dataset("gbsg").eval("years = rfstime / 365")
    model = fs.Model("years | cens(1 - status) ~ hormon + age + nodes", data, options.family)
    fits = {"posterior": model.sample(draws=DRAW_COUNT // 4, cores=1, seed=1, progress=False), "mle": model.mle()}
    for curve_count, time_count in SIZES:
        table, times = pd.DataFrame(index=KINDS), np.linspace(0, 7, time_count + 1)[1:]
        for name, fit in fits.items():
            compute_curves = partial(fit.survival, data.head(curve_count), times)
            table[name] = [min(measure_cpu_seconds(compute_curves, kind) for _ in range(3)) for kind in KINDS]
        if not options.no_flexsurv:
            table["flexsurv"] = pd.Series(measure_flexsurv(options.family, curve_count, time_count))
            table["ratio"] = table["flexsurv"] / table["posterior"]
        print(f"{curve_count} curves, {time_count} times\n{table.round(3)}\n")


if __name__ == "__main__":
    main()
