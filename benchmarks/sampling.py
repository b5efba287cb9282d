"""Measures ESS per CPU second for frmstan on both engines, brms on CmdStan, and Bambi on nutpie.

    python benchmarks/sampling.py OUTPUT_DIRECTORY [MODEL ...] [--suite research]

An interrupted run resumes from the results in OUTPUT_DIRECTORY.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from models import ALL_CASES, SUITES
from tools import BASELINE_PREFIX, ENGINE_NAMES, PEER_NAMES, build_argument_parser, run_tool


def compile_once(model_name, tool, options):
    """Fill the cache of `tool` unless an earlier run did, and return the CPU seconds that this took."""
    path = options.output_directory / f"{model_name}-{tool}.compile_seconds"
    if not path.exists():
        run_tool(tool, model_name, ALL_CASES[model_name], options.output_directory, options)
    return float(path.read_text())


def load_result(path):
    """Return the result at `path`. On the first call, replace its draws by their minimum ESS and maximum R-hat."""
    result = json.loads(path.read_text())
    if "ess" not in result:
        draws = np.fromfile(path.with_suffix(".bin")).reshape(-1, 4, 1000)
        result["ess"] = float(np.nanmin(array_stats.ess(draws, chain_axis=1, draw_axis=2, method="bulk")))
        result["rhat"] = float(np.nanmax(array_stats.rhat(draws, chain_axis=1, draw_axis=2)))
        path.write_text(json.dumps(result))
        path.with_suffix(".bin").unlink()
    return result


def measure_tool(model_name, tool, options):
    """Return one record per seed for `tool` on `model_name`, running only the seeds that have no stored result."""
    shared_fields = {"model": model_name, "tool": tool, "compile_seconds": compile_once(model_name, tool, options)}
    seeds = range(1, options.seeds + 1)
    paths = {seed: options.output_directory / f"{model_name}-{tool}-{seed}.json" for seed in seeds}
    if missing_seeds := [seed for seed, path in paths.items() if not path.exists()]:
        run_tool(tool, model_name, ALL_CASES[model_name], options.output_directory, options, missing_seeds)
    return [shared_fields | load_result(path) for path in paths.values()]


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def compute_speedups(speeds):
    """Return the ratios of each engine's column of `speeds` to brms, to the best peer and to the baseline."""
    engines, peers = ([tool for tool in group if tool in speeds] for group in (ENGINE_NAMES, PEER_NAMES))
    comparable_speeds = speeds[peers].copy()
    if "bambi" in peers:
        comparable_speeds.loc[[name for name in speeds.index if ALL_CASES[name].is_simpler_in_bambi], "bambi"] = np.nan
    ratios = {f"{engine}/brms": speeds[engine] / speeds["brms"] for engine in engines if "brms" in peers}
    ratios |= {f"{engine}/best": speeds[engine] / comparable_speeds.max(axis=1) for engine in engines if peers}
    for engine in engines:
        if BASELINE_PREFIX + engine in speeds:
            ratios[f"{engine}/baseline"] = speeds[engine] / speeds[BASELINE_PREFIX + engine]
    return pd.DataFrame(ratios)


def print_report(runs, model_names, tool_names):
    """Print tables of `runs`, with a row for each of `model_names` and a column for each of `tool_names`."""

    def aggregate_seeds(column, function):
        return runs.pivot_table(column, "model", "tool", aggfunc=function).loc[model_names, list(tool_names)]

    speeds = aggregate_seeds("speed", compute_geometric_mean)
    speedups = compute_speedups(speeds)
    tables = {
        "Minimum bulk ESS per CPU second, geometric mean over seeds": speeds.join(speedups).round(2),
        "Geometric mean over models": speedups.apply(compute_geometric_mean).round(2),
        "Divergences, summed over seeds": aggregate_seeds("divergences", "sum"),
        "Maximum R-hat": aggregate_seeds("rhat", "max").round(3),
        "CPU seconds for a short first fit, including compilation": aggregate_seeds("compile_seconds", "max").round(1),
    }
    print(*(f"{title}:\n{table.to_string()}" for title, table in tables.items()), sep="\n\n")


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("output_directory", type=lambda text: Path(text).resolve())
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join(ALL_CASES)}")
    parser.add_argument("--suite", choices=SUITES, default="small", help="the models to fit if none is named")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent fits")
    parser.set_defaults(cores=1)
    options = parser.parse_args()
    model_names, tool_names = options.models or list(SUITES[options.suite]), list(options.tools)
    if options.baseline_python:
        tool_names += [BASELINE_PREFIX + tool for tool in options.tools if tool in ENGINE_NAMES]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda job: measure_tool(*job, options), product(model_names, tool_names))
        runs = pd.DataFrame([record for records in results for record in records])
    print_report(runs.assign(speed=runs["ess"] / runs["seconds"]), model_names, tool_names)


if __name__ == "__main__":
    main()
