"""Measures the time to sample InstEval, and how time and memory scale up to a million rows.

python benchmarks/scaling.py [insteval] [build] [sample]
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from models import INSTEVAL

import frmstan as fs

FORMULA_BY_FAMILY = {"gaussian": "y ~ x + f + (1 | g)", "poisson": "count ~ x + f + (1 | g)"}


def simulate_data(row_count, group_count):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": rng.integers(group_count, size=row_count), "x": rng.normal(size=row_count)})
    data["f"] = pd.Categorical.from_codes(rng.integers(3, size=row_count), list("abc"))
    predictor = 0.3 * data["x"] + 0.2 * data["f"].cat.codes + 0.5 * rng.normal(size=group_count)[data["g"]]
    return data.assign(y=predictor + rng.normal(size=row_count), count=rng.poisson(np.exp(predictor)))


def measure_model(family, row_count, group_count, include_sampling):
    """Return the CPU seconds to build a model, and to sample it if `include_sampling`, and the peak memory in GB."""
    data = simulate_data(row_count, group_count)
    fs.Model(FORMULA_BY_FAMILY[family], data[:500], family).stancode()  # triggers lazy imports
    start = time.process_time()
    model = fs.Model(FORMULA_BY_FAMILY[family], data, family)
    model.stancode()
    model.standata()
    if include_sampling:
        model.sample(chains=2, draws=100, seed=1, backend="stanli", progress=False)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def benchmark_row_counts(include_sampling):
    """Print the result of `measure_model` for each family and row count, with a new process for each."""
    print("Two chains of 100 draws, 1,000 groups:" if include_sampling else "Program and data, ten rows per group:")
    for family in FORMULA_BY_FAMILY:
        for row_count in (10**4, 10**5, 10**6):
            group_count = 1000 if include_sampling else row_count // 10
            with ProcessPoolExecutor(1) as pool:
                seconds, memory = pool.submit(measure_model, family, row_count, group_count, include_sampling).result()
            print(f"  {family:9}{row_count:10,} rows {seconds:8.2f} CPU s {memory:6.2f} GB", flush=True)


def benchmark_insteval():
    """Print the wall-clock time and the convergence diagnostics of a default fit to InstEval."""
    data, start = INSTEVAL.load_data(), time.perf_counter()
    posterior = fs.Model(INSTEVAL.formula, data).sample(seed=1, cores=2, backend="stanli", progress=False)
    seconds = time.perf_counter() - start
    names = [name for name in posterior.variables if name not in ("lp__", "lprior")]
    rhat, ess = posterior.rhat()[names].max(), posterior.neff_ratio()[names].min() * posterior.ndraws
    print(f"InstEval: {seconds:.0f} s on two cores; maximum R-hat {rhat:.4f}; minimum bulk or tail ESS {ess:.0f}")


def main():
    benchmarks = {
        "build": partial(benchmark_row_counts, include_sampling=False),
        "sample": partial(benchmark_row_counts, include_sampling=True),
        "insteval": benchmark_insteval,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
