"""Measures the CPU time of frmstan's and brms's summaries of the same draws, with few groups and with many."""

import argparse
import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_cpu_seconds
from tools import PEERS_DIRECTORY

import frmstan as fs

FORMULA, CHAIN_COUNT = "y ~ x + (x | g)", 4
TASKS = {
    "summary": lambda posterior, path: str(posterior.summary()),
    "ranef": lambda posterior, path: posterior.ranef(),
    "coef": lambda posterior, path: posterior.coef(),
    "hypothesis": lambda posterior, path: posterior.hypothesis("x > 0"),
    "rhat": lambda posterior, path: posterior.rhat(),
    "neff_ratio": lambda posterior, path: posterior.neff_ratio(),
    "save": lambda posterior, path: posterior.save(path),
    "load": lambda posterior, path: fs.load(path),
}


def build_synthetic_posterior(group_count, draw_count):
    """Return a posterior with `draw_count` uniform random draws for a model with `group_count` groups."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"y": rng.normal(size=4 * group_count), "x": rng.normal(size=4 * group_count)})
    model = fs.Model(FORMULA, data.assign(g=data.index // 4))
    labels = [label for variable in model.ir.variables for label in variable.labels]
    index = pd.MultiIndex.from_product([range(CHAIN_COUNT), range(draw_count // CHAIN_COUNT)], names=["chain", "draw"])
    return model.from_draws(pd.DataFrame(rng.uniform(0.1, 0.9, (len(index), len(labels))), index, labels, copy=False))


def measure_min_seconds(task, posterior, path):
    """Return the minimum CPU time of `task(posterior, path)` over five runs, or fewer once they total two seconds."""
    seconds = []
    while len(seconds) < 5 and sum(seconds) < 2:
        seconds.append(measure_cpu_seconds(task, posterior, path))
    return min(seconds)


def measure_brms(posterior, directory):
    """Return brms's CPU seconds for each task on the draws of `posterior`, which are passed through `directory`."""
    posterior.model.data.to_csv(directory / "data.csv", index=False)
    posterior.as_matrix().ravel(order="F").tofile(directory / "draws.bin")
    (directory / "names.json").write_text(json.dumps(posterior.variables))
    command = ["Rscript", PEERS_DIRECTORY / "summaries_brms.R", directory, FORMULA, str(CHAIN_COUNT)]
    project_directory = Path(__file__).resolve().parents[1]
    return json.loads(subprocess.run(command, cwd=project_directory, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, nargs="+", default=[18, 2000], help="group counts; two effects per group")
    parser.add_argument("--draws", type=int, default=4000)
    parser.add_argument("--no-brms", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", fs.FrmstanWarning)
    for group_count in options.groups:
        posterior = build_synthetic_posterior(group_count, options.draws)
        with tempfile.TemporaryDirectory() as directory:
            fit_path = Path(directory, "fit")
            seconds = {name: measure_min_seconds(task, posterior, fit_path) for name, task in TASKS.items()}
            table = pd.DataFrame({"frmstan": seconds})
            if not options.no_brms:
                table["brms"] = pd.Series(measure_brms(posterior, Path(directory)))
                table["ratio"] = table["brms"] / table["frmstan"]
        print(f"{2 * group_count:,} group effects, {posterior.ndraws:,} draws\n{table.round(3)}\n")


if __name__ == "__main__":
    main()
