"""Counts correct results, warnings, and wrong results without a warning, on random problems with exact references.

    python benchmarks/robustness.py [--count 512] [--seed 1] [--methods default rewrite=False mle] [--kinds ...]

A sampled result is correct if it has no warning, and each checked variable's distribution function is within 0.1
of the reference everywhere. That is the 99.9% bound for 400 independent draws. An error counts as a warning.
"""

import argparse
import itertools
import json
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pandas as pd
from quadrature import InaccurateReferenceError, compute_cdf_distance
from robustness_problems import PROBLEM_GENERATORS

import frmstan as fs

MAX_CDF_DISTANCE = 0.1
REWRITE_BY_METHOD = {"default": True, "rewrite=False": False}
OUTCOMES = ["correct", "warning", "wrong without warning"]


def generate_problem(kind, seed):
    """Return the problem of `kind` for `seed`, and the number of candidates skipped for an inaccurate reference."""
    for skipped_count in itertools.count():
        try:
            return PROBLEM_GENERATORS[kind](np.random.default_rng([seed, skipped_count, *kind.encode()])), skipped_count
        except InaccurateReferenceError:
            continue


def get_ordered_draws(posterior, problem):
    """Return the draws of the problem's variables, with a mixture's components in the order of their intercepts."""
    draws = posterior.as_draws(list(problem.values))
    if problem.components:
        order = np.argsort(draws[[names[0] for names in problem.components]].to_numpy(), axis=1)
        for names in map(list, zip(*problem.components, strict=True)):
            draws[names] = np.take_along_axis(draws[names].to_numpy(), order, axis=1)
    return draws


def evaluate_problem(methods, kind, seed):
    """Return a record of the outcome of each of `methods` on one problem."""
    problem, skipped_count = generate_problem(kind, seed)
    records = []
    for method in methods:
        start, distance = time.process_time(), np.nan
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                model = fs.Model(*problem.arguments, rewrite=REWRITE_BY_METHOD[method])
                posterior = model.sample(seed=seed, backend="stanli", cores=1, progress=False)
                draws = get_ordered_draws(posterior, problem)
                pairs = problem.values.items()
                distance = max(compute_cdf_distance(draws[name], values, problem.weights) for name, values in pairs)
            except fs.FrmstanError as error:
                warnings.warn(str(error), stacklevel=1)
        outcome = "warning" if caught else "correct" if distance < MAX_CDF_DISTANCE else "wrong without warning"
        details = {"distance": distance, "message": str(caught[0].message)[:110] if caught else ""}
        details |= {"seconds": time.process_time() - start, "skipped": skipped_count}
        records.append({"method": method, "kind": kind, "seed": seed, "outcome": outcome, **details})
    return records


def run_sampling_benchmark(methods, options):
    """Return the outcomes. Each is also appended to `options.output`, from which an interrupted run resumes."""
    kinds = options.kinds
    problems = [
        (kinds[index % len(kinds)], 1000 * options.seed + index // len(kinds)) for index in range(options.count)
    ]
    records = []
    if options.output and options.output.exists():
        records = list(map(json.loads, options.output.read_text().splitlines()))
    finished = {(record["method"], record["kind"], record["seed"]) for record in records}
    with ProcessPoolExecutor(options.jobs) as pool:
        futures = [
            pool.submit(evaluate_problem, pending, *problem)
            for problem in problems
            if (pending := [method for method in methods if (method, *problem) not in finished])
        ]
        for future in as_completed(futures):
            records += future.result()
            if options.output:
                options.output.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return pd.DataFrame(records)


def print_report(method, results):
    """Print the count of each outcome in the `results` of `method`, by kind of problem."""
    counts = pd.crosstab(results["kind"], results["outcome"]).reindex(columns=OUTCOMES, fill_value=0)
    if "seconds" in results:
        counts["CPU seconds"] = results.groupby("kind")["seconds"].sum().round()
    counts.loc["all"] = counts.sum()
    print(f"\n{method}: {counts.loc['all', 'correct'] / len(results):.1%} correct\n{counts.astype(int).to_string()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=512, help="the number of problems per method")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--methods", nargs="+", choices=[*REWRITE_BY_METHOD, "mle"], default=[*REWRITE_BY_METHOD, "mle"]
    )
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=PROBLEM_GENERATORS,
        default=list(PROBLEM_GENERATORS),
        help="problem kinds to sample",
    )
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent problems")
    parser.add_argument("--output", type=Path, help="a JSON Lines file for the outcome of each sampled problem")
    options = parser.parse_args()
    if methods := [method for method in options.methods if method != "mle"]:
        results = run_sampling_benchmark(methods, options)
        for method, method_results in results.groupby("method"):
            print_report(method, method_results)
        skipped_count = results["skipped"].sum() // len(methods)
        print(f"\nProblems replaced before any fit because their reference was inaccurate: {skipped_count}")
    if "mle" in options.methods:
        import robustness_mle

        print_report("mle", robustness_mle.run_benchmark(options.count, options.seed))


if __name__ == "__main__":
    main()
