"""Measures the CPU time of moment matching, model weights, averaging and `anova`, and that of their R counterparts."""

import argparse
import json
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_cpu_seconds
from tools import PEERS_DIRECTORY

import frmstan as fs

BRMS_LOADER_PATH = Path(__file__).parents[1] / "tests" / "support" / "brms_with_draws.R"


def simulate_data(row_count):
    """Return `row_count` rows, of which the first is an outlier with high leverage."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["x", "z", "y"]).assign(g=np.arange(row_count) % 20)
    data["y"] += data["x"] + 1.5 * data["z"] / row_count**0.5 + 0.3 * rng.normal(size=20)[data["g"]]
    data.loc[0, ["x", "y"]] = [row_count**0.5, row_count**0.5 + 6]
    return data


def measure_r(data, posteriors, results):
    """Return R's CPU seconds and its elpd of the outlier, for `data` and the named `posteriors` and loo `results`."""
    tables = {name: post.as_draws() for name, post in posteriors.items()}
    tables |= {"data": data, "elpd": pd.DataFrame({name: loo.pointwise["elpd_loo"] for name, loo in results.items()})}
    with tempfile.TemporaryDirectory() as directory:
        for name, table in tables.items():
            table.to_csv(Path(directory) / f"{name}.csv", index=False)
        command = ["Rscript", PEERS_DIRECTORY / "comparison.R", directory, BRMS_LOADER_PATH]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 3000])
    warnings.simplefilter("ignore", fs.FrmstanWarning)
    for row_count in parser.parse_args().rows:
        data, formulas = simulate_data(row_count), {"small": "y ~ x", "large": "y ~ x + z"}
        models = {name: fs.Model(formula, data, prior="flat") for name, formula in formulas.items()}
        posteriors = {name: model.sample(seed=1, cores=1, progress=False) for name, model in models.items()}
        results = {name: post.loo(moment_match=True) for name, post in posteriors.items()}
        ml_fits = [fs.Model(f"{formula} + (1 | g)", data).mle() for formula in formulas.values()]
        tasks = {
            "moment_match": partial(posteriors["large"].loo, moment_match=True),
            "stacking": partial(fs.model_weights, results),
            "pseudobma": partial(fs.model_weights, results, weights="pseudobma"),
            "pp_average": partial(fs.pp_average, posteriors, weights=[1, 2]),
            "posterior_average": partial(fs.posterior_average, posteriors, weights=[1, 2], missing=0),
            "anova": partial(fs.anova, *ml_fits),
        }
        seconds = {name: min(measure_cpu_seconds(task) for _ in range(2)) for name, task in tasks.items()}
        reference = measure_r(data, posteriors, results)
        table = pd.DataFrame({"frmstan": seconds, "R": reference["seconds"]}).eval("ratio = R / frmstan")
        print(f"{row_count:,} rows\n{table.to_string(float_format='%.4f')}")
        print(f"elpd of the outlier: {results['large'].pointwise.iloc[0, 0]:.3f}, in R {reference['outlier_elpd']:.3f}")


if __name__ == "__main__":
    main()
